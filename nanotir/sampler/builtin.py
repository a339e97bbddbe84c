"""The built-in sampler: a transformers model with one KV cache for all requests.

A step is one forward pass over the tokens that are not cached yet, all in one row. A group's
prompt is computed once, and an episode that comes back from the tool finds its earlier turns.
That is right only for a model with plain attention, so model_checks.py refuses any other.
"""

import random
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoTokenizer

from nanotir.model_checks import check_layers, check_length, check_scores, load_model, packing_limit
from nanotir.sampler.prefix_cache import NO_SLOT, Job, PrefixCache, Span, cached_attention
from nanotir.sampler.protocol import Completion, Request
from nanotir.sampler.weights import free_weights, prepack

_NEW_TOKENS_PER_STEP = 1024  # past this many prompt tokens, the next request waits a step


class TransformersSampler:
    """A `Sampler` with a separate copy of the model. Its generation config plays no part."""

    def __init__(
        self,
        model: str,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        batch_size: int = 48,
    ) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self._model = _load_with_cached_attention(model, dtype, device)
        self._max_tokens = packing_limit(self._model.config)
        self._waiting: dict[int, Job] = {}  # by the request's id
        self._running: list[Job] = []
        self._recent: deque[Job] = deque(maxlen=batch_size)  # finished, and may get a next turn
        self._cache = PrefixCache(self._model.device)
        advice = "The built-in sampler cannot run it. Pass --sampler vllm."
        check_scores(model, self._model, "prefix_cache", self._sample_a_few_tokens, device, advice)
        prepack(self._model)
        self._batch_size = batch_size

    def add(self, request: Request) -> None:
        check_length(len(request.tokens) + request.max_tokens, self._max_tokens)
        job = Job(request, tokens=list(request.tokens), rng=random.Random(request.seed))
        self._waiting[request.id] = job

    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Run one forward pass, sample a token for each running job, and return those finished."""
        if not self.busy():
            return []
        spans = self._schedule()
        # Copy the sampling settings to the GPU now. A later copy would wait for the forward pass.
        draw = _Draw(
            [job.request for job in self._running],
            uniforms=[job.rng.random() for job in self._running],
            device=self._model.device,
        )
        tokens, logprobs = draw.from_logits(self._forward(spans))

        finished = []
        still_running = []
        for job, token, logprob in zip(self._running, tokens, logprobs, strict=True):
            job.tokens.append(token)
            job.logprobs.append(logprob)
            sampled = job.tokens[len(job.request.tokens) :]
            if job.request.is_finished(sampled, self._tokenizer):
                finished.append(job.completion())
                self._recent.append(job)
            else:
                still_running.append(job)
        self._running = still_running
        return finished

    def pause(self) -> list[Completion]:
        jobs = [*self._running, *self._waiting.values()]
        self._recent += self._running
        self._running = []
        self._waiting = {}
        return [job.completion() for job in jobs]

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy in new weights and clear the KV cache. Raise a ValueError if any are missing."""
        self.sleep()  # the cache was computed with the old weights
        # A tied weight has two names. Both are accepted, and the first is required.
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        missing = {name for name, _ in self._model.named_parameters()}
        for name, tensor in weights:
            parameter = parameters[name]
            parameter.data = parameter.new_empty(parameter.shape).copy_(tensor)
            missing.discard(name)
        if missing:
            raise ValueError(f"{len(missing)} tensors did not arrive, such as {min(missing)}")
        prepack(self._model)

    def sleep(self) -> None:
        """Free the memory of the KV cache and of the weights, until `load_weights`."""
        self._clear_cache()
        free_weights(self._model)

    def close(self) -> None:
        self._clear_cache()

    def _sample_a_few_tokens(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Continue all prompts in one batch. Return the longer sequences and the new log-probs."""
        self._batch_size = len(prompts)
        for index, prompt in enumerate(prompts.tolist()):
            self.add(Request(index, prompt, max_tokens=4, seed=index))
        for _ in range(4):  # all but the first read the cache
            completions = self.step()
        self._clear_cache()
        sampled = torch.tensor([completion.tokens for completion in completions])
        logprobs = torch.tensor([completion.logprobs for completion in completions])
        return torch.cat([prompts, sampled], dim=1), logprobs

    def _clear_cache(self) -> None:
        """Forget every slot. Running jobs queue again, to have their tokens computed anew."""
        self._cache = PrefixCache(self._model.device)
        for job in self._running:
            job.placed = 0
            job.last_slot = NO_SLOT
            self._waiting[job.request.id] = job
        self._running = []
        self._recent.clear()

    def _schedule(self) -> list[Span]:
        """Choose the running jobs, then waiting ones that fit. Return what they need computed."""
        cache = self._cache
        if cache.is_full():
            cache.keep_only([*self._running, *self._recent])
        self._running.sort(key=lambda job: job.request.id)  # neighbours tend to share a prompt
        spans = [cache.place(job) for job in self._running]

        free_seats = set(range(self._batch_size)) - {job.seat for job in self._running}
        prompt_tokens = 0
        for seat in sorted(free_seats):
            if not self._waiting or prompt_tokens >= _NEW_TOKENS_PER_STEP:
                break
            job = self._waiting.pop(min(self._waiting))
            job.seat = seat
            self._running.append(job)
            spans.append(cache.place(job))
            prompt_tokens += len(spans[-1].tokens) - 1  # beyond the one that each job needs
        return spans

    def _forward(self, spans: list[Span]) -> Tensor:
        """Run the model over the spans. Return each job's next logits, (running, vocabulary)."""
        spans = self._cache.plan(spans)
        tokens = [token for span in spans for token in span.tokens]
        positions = [position for span in spans for position in span.positions]
        slots = [slot for span in spans for slot in span.slots]
        row_of_slot = {slot: row for row, slot in enumerate(slots)}
        last_rows = torch.tensor([row_of_slot[job.last_slot] for job in self._running])
        # Jobs that have the same tokens so far share their logits too.
        distinct_rows, index_of_job = last_rows.unique(return_inverse=True)
        device = self._model.device
        index_of_job = index_of_job.to(device)
        output = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=distinct_rows.to(device),
            use_cache=False,  # our cache takes the place of transformers'
            prefix_cache=self._cache,
        )
        return output.logits[0].index_select(0, index_of_job)


class _Draw:
    """Samples one token for each of B requests, by inverse transform sampling.

    Each request has a uniform random number from its own seed. Its token is the first at which the
    cumulative probability exceeds that number.
    """

    def __init__(
        self, requests: list[Request], uniforms: list[float], device: torch.device
    ) -> None:
        greedy = [row for row, request in enumerate(requests) if request.temperature == 0]
        drawn = [row for row, request in enumerate(requests) if request.temperature != 0]
        cut = [row for row in drawn if requests[row].top_p < 1]
        # Greedy decoding reports the model's log-prob at temperature 1.
        temperatures = [request.temperature or 1.0 for request in requests]
        to_device = partial(torch.tensor, device=device)
        self._greedy_rows = to_device(greedy)
        self._cut_rows = to_device(cut)
        self._top_p = to_device([requests[row].top_p for row in cut])[:, None]
        self._temperatures = to_device(temperatures, dtype=torch.float32)[:, None]
        self._uniforms = to_device(uniforms, dtype=torch.float64)[:, None]

    def from_logits(self, logits: Tensor) -> tuple[list[int], list[float]]:
        """Return the tokens and their log-probs. `logits` is (B, vocabulary)."""
        probs = (logits / self._temperatures).softmax(-1)  # in float32, like the temperatures
        if len(self._cut_rows):
            probs[self._cut_rows] = _keep_top_p(probs[self._cut_rows], self._top_p)
        tokens = self._choose(probs)
        logprobs = probs.gather(1, tokens).log()
        # One copy brings back both, so a step waits for the GPU once.
        drawn = torch.cat([tokens.double(), logprobs.double()], dim=1).cpu()
        return drawn[:, 0].long().tolist(), drawn[:, 1].tolist()

    def _choose(self, probs: Tensor) -> Tensor:
        """Return each request's token, (B, 1), from its probabilities, (B, vocabulary)."""
        if len(self._greedy_rows) == len(probs):  # then the cumulative sum would be wasted
            return probs.max(-1, keepdim=True).indices
        cumulative = probs.double().cumsum_(-1)
        total = cumulative[:, -1:]  # rounding keeps it from being exactly 1
        tokens = torch.searchsorted(cumulative, self._uniforms * total, right=True)
        tokens.clamp_(max=probs.shape[1] - 1)  # NaN sorts past the end; `Completion` reports it
        if len(self._greedy_rows):
            tokens[self._greedy_rows] = probs[self._greedy_rows].argmax(-1, keepdim=True)
        return tokens


def _keep_top_p(probs: Tensor, top_p: Tensor) -> Tensor:
    """Apply top-p: drop a token if the likelier ones add up to top_p, and renormalise the rest."""
    ranked, order = probs.sort(descending=True, stable=True)
    likelier = ranked.cumsum(-1) - ranked
    kept = probs.scatter(1, order, ranked.masked_fill(likelier >= top_p, 0))
    return kept / kept.sum(-1, keepdim=True)


def _load_with_cached_attention(name: str, dtype: torch.dtype, device: str) -> Any:
    """Load a model whose layers attend through the `prefix_cache` given to each forward pass."""
    AttentionInterface.register("prefix_cache", cached_attention)
    check_layers(name, AutoConfig.from_pretrained(name))
    model = load_model(name, dtype)
    model.set_attn_implementation("prefix_cache")
    return model.to(device)
