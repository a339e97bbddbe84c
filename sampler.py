"""sampler.py: tokens in, tokens and their log-probs out.

A sampler is an engine that the caller drives: `add` requests at any time, call `step` to move all
of them on by a token and collect those that finished, and `load_weights` after an update. So an
episode whose tool call is back joins the running batch at once.

The one for GPUs is in vllm_sampler.py. `TransformersSampler` serves where vLLM is not installed.
It keeps one cache for all requests, with a slot for each distinct prefix:

    request 1:  A B C D        slots   0:A  1:B  2:C  3:D  4:E
    request 2:  A B C E        request 1 attends to slots 0 1 2 3, request 2 to 0 1 2 4

A step is one forward pass over the tokens that have no slot yet. Nothing is padded, a group's
prompt is computed once, and an episode that comes back from the tool finds its earlier turns.

Imports: torch and transformers.
"""

import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from typing import Any, Literal, Protocol

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer

_NEW_TOKENS_PER_STEP = 1024  # past this many prompt tokens, the next request waits a step
_REQUESTS_PER_BLOCK = {"cpu": 8, "cuda": 64}  # how many attend together; a GPU pays for each call
_SPARE_SLOTS = 8192  # finished requests keep their slots for a next turn, up to about this many


@dataclass(frozen=True)
class Request:
    id: int  # unique among the unfinished requests; lower ids are served first
    tokens: list[int]
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    id: int
    tokens: list[int]  # includes the stop id, or the whole token that completed a stop string
    logprobs: list[float]  # under the distribution that was sampled: after temperature and top-p
    finish: Literal["stop_id", "stop_string", "length", "paused"]


class Sampler(Protocol):
    def add(self, request: Request) -> None:
        """Queue a request."""

    def step(self) -> list[Completion]:
        """Do a token's worth of work, and return the requests that finished."""

    def busy(self) -> bool:
        """Is any request unfinished?"""

    def pause(self) -> list[Completion]:
        """End every unfinished request, and return what each has sampled so far."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Sample from these weights from now on. Every parameter must be given."""

    def sleep(self) -> None:
        """When no request is unfinished, give up memory to the trainer, until `load_weights`."""

    def close(self) -> None:
        """End the engine. With several ranks, call this last: vLLM ends their connection too."""


def check_model(model: str, episode_tokens: int = 0) -> int:
    """Refuse what cannot work, before any weights are loaded. Returns the context length."""
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the Hub client has an error type for each way to fail
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the model {model!r}. Pass --model a Hub id or a model folder. ({cause})"
        ) from None
    rescales = ("final_logit_softcapping", "logit_scale", "logits_scaling")
    if any(getattr(config, name, None) not in (None, 1) for name in rescales):
        raise ValueError(f"{model} rescales its logits. Use a model like Llama, Qwen2.5 or Qwen3.")
    # The attention masks here know of no sliding window, so nothing may be longer than one.
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window")]
    context = min(limit or sys.maxsize for limit in limits)
    if episode_tokens > context:
        raise ValueError(
            f"{model} sees {context} tokens at once, but an episode may take {episode_tokens}. "
            "Lower --max-prompt-tokens or --max-response-tokens."
        )
    return context


@dataclass
class _Job:
    request: Request
    tokens: list[int]  # the prompt, then what was sampled
    rng: random.Random
    logprobs: list[float] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # where each token is in the cache

    def completion(self, finish: Any) -> Completion:
        sampled = self.tokens[len(self.request.tokens) :]
        return Completion(self.request.id, sampled, self.logprobs, finish)


class _PrefixCache:
    """Keys and values by slot, and the attention of one forward pass over them."""

    def __init__(self) -> None:
        self.slot_of: dict[tuple[int, int], int] = {}  # (slot of the token before, token) -> slot
        self.todo: dict[int, tuple[int, list[int]]] = {}  # slot -> (token, the slots it sees)
        self._layers: dict[int, Tensor] = {}  # (slots, 2 for key and value, kv heads, head size)
        self._blocks: list[tuple[slice, Tensor, Tensor]] = []  # rows of todo, S slots, (rows, S)

    def place(self, job: _Job) -> None:
        """Give each of the job's tokens a slot, and note those that this pass must compute."""
        for token in job.tokens[len(job.slots) :]:
            prefix = (job.slots[-1] if job.slots else -1, token)
            is_new = prefix not in self.slot_of
            job.slots.append(self.slot_of.setdefault(prefix, len(self.slot_of)))
            if is_new or len(job.slots) == len(job.tokens):  # the last token yields the logits
                self.todo[job.slots[-1]] = (token, job.slots.copy())

    def plan(self, ends: list[int], device: torch.device) -> None:
        """Cut `todo` into blocks at `ends`, and work out who in each block sees which slots.

        One mask over all slots would be right too, but nearly all of it would be wasted.
        """
        self._new_slots = torch.tensor(list(self.todo), device=device)
        paths, self._blocks = [seen for _, seen in self.todo.values()], []
        for start, end in pairwise(sorted({0, *ends, len(paths)})):
            block = paths[start:end]
            slots, columns = torch.tensor(list(chain(*block))).unique(return_inverse=True)
            mask = torch.zeros(len(block), len(slots), dtype=torch.bool)
            mask[torch.repeat_interleave(torch.tensor(list(map(len, block)))), columns] = True
            self._blocks.append((slice(start, end), slots.to(device), mask.to(device)))

    def attend(self, layer: int, query: Tensor, key_value: Tensor, scale: float) -> Tensor:
        """query (T, heads, D) and key_value (T, 2, kv heads, D) are those of the T `todo` slots."""
        stored = self._layers.get(layer, key_value[:0])
        if len(stored) < len(self.slot_of):
            room = key_value.new_empty(len(self.slot_of), *key_value.shape[1:])
            stored = self._layers[layer] = torch.cat([stored, room])
        stored[self._new_slots] = key_value
        attended = []
        for rows, slots, mask in self._blocks:
            keys, values = stored.index_select(0, slots).permute(1, 2, 0, 3)[:, None]
            queries = query[rows].transpose(0, 1)  # (heads, rows, D)
            # Heads that share keys are stacked as more rows, so those keys are read once.
            stacked = queries.reshape(*keys.shape[:2], -1, keys.shape[-1])
            block = scaled_dot_product_attention(
                stacked, keys, values, mask.repeat(stacked.shape[2] // len(mask), 1), scale=scale
            )
            attended.append(block.reshape(queries.shape).transpose(0, 1))
        return torch.cat(attended)


def _cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """transformers calls this in place of a layer's attention, with tensors (1, heads, T, D)."""
    attended = options["prefix_cache"].attend(
        module.layer_idx,
        query[0].transpose(0, 1),
        torch.cat([key, value]).permute(2, 0, 1, 3),
        options["scaling"],
    )
    return attended[None], None


def _few_rows_linear(layer: nn.Linear, rows: Tensor) -> Tensor:
    """x W^T as (W x^T)^T. With few rows, a CPU spends half of the first on rearranging W."""
    product = (layer.weight @ rows[0].T).T.contiguous()[None]
    return product if layer.bias is None else product + layer.bias


class TransformersSampler:
    """A `Sampler` with its own copy of the model. The model's generation config plays no part."""

    def __init__(
        self,
        model: str,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        batch_size: int = 48,
    ) -> None:
        AttentionInterface.register("prefix_cache", _cached_attention)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        layers = set(getattr(self._model.config, "layer_types", None) or ())
        plain_attention = layers <= {"full_attention", "sliding_attention"}
        if not (plain_attention and self._model.is_backend_compatible()):
            raise ValueError(
                f"{model} has layers that the sampler cannot cache. Use a model with plain "
                "attention, such as SmolLM2, Llama, Qwen2.5 or Qwen3."
            )
        self._model.set_attn_implementation("prefix_cache")
        self._model.to(device).eval()
        for module in self._model.modules():
            if type(module) is nn.Linear and (device, dtype) == ("cpu", torch.float32):
                module.forward = partial(_few_rows_linear, module)  # type: ignore[method-assign]
        self._batch_size = batch_size
        self._waiting: dict[int, _Job] = {}
        self._running: list[_Job] = []
        self._cache = _PrefixCache()

    def add(self, request: Request) -> None:
        window = getattr(self._model.config, "sliding_window", None)
        if window and len(request.tokens) + request.max_tokens > window:
            raise ValueError(f"a request may not outgrow the model's sliding window of {window}.")
        self._waiting[request.id] = _Job(request, list(request.tokens), random.Random(request.seed))

    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        if not self.busy():
            return []
        self._schedule()
        todo, device = self._cache.todo, self._model.device
        row_of = {slot: row for row, slot in enumerate(todo)}
        tokens = [token for token, _ in todo.values()]
        positions = [len(seen) - 1 for _, seen in todo.values()]
        last_rows = [row_of[job.slots[-1]] for job in self._running]
        logits = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(last_rows, device=device),
            use_cache=False,  # transformers' own
            prefix_cache=self._cache,
        ).logits[0]  # (running, vocabulary)

        jobs = zip(self._running, logits, strict=True)
        draws = [_draw(own, job.request, job.rng.random()) for job, own in jobs]
        # One copy for all, since each would make the CPU wait for the GPU.
        drawn, logprobs = (torch.cat(column).tolist() for column in zip(*draws, strict=True))
        finished, still_running = [], []
        for job, token, logprob in zip(self._running, drawn, logprobs, strict=True):
            job.tokens.append(token)
            job.logprobs.append(logprob)
            if completion := self._completion(job):
                finished.append(completion)
            else:
                still_running.append(job)
        self._running = still_running
        return finished

    def pause(self) -> list[Completion]:
        jobs, self._running, self._waiting = [*self._running, *self._waiting.values()], [], {}
        return [job.completion("paused") for job in jobs]

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        missing = {name for name, _ in self._model.named_parameters()}
        for name, tensor in weights:
            parameters[name].copy_(tensor)
            missing.discard(name)
        self._clear_cache()  # it was computed with the old weights
        if missing:
            raise ValueError(f"{len(missing)} tensors did not arrive, such as {min(missing)}")

    def sleep(self) -> None:
        self._clear_cache()

    def close(self) -> None:
        self._clear_cache()

    def _clear_cache(self) -> None:
        """Forget every slot. Running jobs queue again, to have their tokens computed anew."""
        self._cache = _PrefixCache()
        for job in self._running:
            job.slots = []
            self._waiting[job.request.id] = job
        self._running = []

    def _schedule(self) -> None:
        """Choose this step's jobs and tokens."""
        in_use = sum(len(job.tokens) for job in self._running)
        if len(self._cache.slot_of) > 2 * in_use + _SPARE_SLOTS:
            self._clear_cache()
        cache, ends = self._cache, []
        cache.todo = {}
        self._running.sort(key=lambda job: job.request.id)  # neighbours tend to share a prompt
        for index in range(self._batch_size):
            if index == len(self._running):
                if not self._waiting or len(cache.todo) >= index + _NEW_TOKENS_PER_STEP:
                    break
                self._running.append(self._waiting.pop(min(self._waiting)))
            if index % _REQUESTS_PER_BLOCK[self._model.device.type] == 0:
                ends.append(len(cache.todo))
            cache.place(self._running[index])
        cache.plan(ends, self._model.device)

    def _completion(self, job: _Job) -> Completion | None:
        request, sampled = job.request, job.tokens[len(job.request.tokens) :]
        if sampled[-1] in request.stop_ids:
            return job.completion("stop_id")
        for stop in request.stop_strings:
            # A token is a byte or more, so this many tokens hold the whole string.
            if stop in self._tokenizer.decode(sampled[-len(stop.encode()) - 1 :]):
                return job.completion("stop_string")
        if len(sampled) >= request.max_tokens:
            return job.completion("length")
        return None


def _draw(logits: Tensor, request: Request, uniform: float) -> tuple[Tensor, Tensor]:
    """The token at which the cumulative probability passes `uniform`, and its log-prob."""
    probs = (logits.float() / (request.temperature or 1.0)).softmax(-1)
    if request.temperature == 0:
        return probs.argmax()[None], probs.max().log()[None]
    if request.top_p < 1:
        ranked, order = probs.sort(descending=True)
        probs[order[ranked.cumsum(-1) - ranked >= request.top_p]] = 0
        probs /= probs.sum()
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    token = torch.searchsorted(cumulative, uniform * cumulative[-1:], right=True)
    return token, probs[token].log()
