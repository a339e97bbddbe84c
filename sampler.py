"""sampler.py: tokens in, tokens and their log-probs out.

A sampler is an engine that the caller drives: `add` requests at any time, call `step` to move all
of them on by a token and collect those that finished, and `load_weights` after an update. So an
episode whose tool call is back joins the running batch at once.

The one for GPUs is in vllm_sampler.py. `TransformersSampler` serves where vLLM is not installed.
It keeps one cache for all requests, with a slot for each distinct prefix:

    request 1:  A B C D        slots   0:A  1:B  2:C  3:D  4:E
    request 2:  A B C E        request 1 attends to slots 0 1 2 3, request 2 to 0 1 2 4

A step is one forward pass over the tokens that have no slot yet, all in one row. A group's
prompt is computed once, and an episode that comes back from the tool finds its earlier turns.
That is right only for a model with plain attention, so the checks at the end refuse any other.
"""

import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

_NEW_TOKENS_PER_STEP = 1024  # past this many prompt tokens, the next request waits a step
_PROMPT_ROWS = 1024  # how many tokens of a prompt attend in one call
_SHARED_ROWS = {"cpu": 8}  # how many requests share one call's slots; other devices pad instead
_PADDED_SLOTS = 2**16  # how many slots one padded call may read
_SPARE_SLOTS = 4096  # the cache gains at least this many slots between two evictions
_FEW_ROWS = 256  # up to this many, a CPU multiplies by a weight in tiles
_TILE = 64  # how many of a linear layer's outputs a tile has
_NO_SLOT = -1  # what comes before a request's first token

_TOLERANCE = 1e-3  # how far packed and plain log-probs may differ, as a share of their std
_ADVICE = "Use a model like Llama, Qwen2.5 or Qwen3. This one can only be evaluated, on vLLM."

_Finish = Literal["stop_id", "stop_string", "length", "paused"]


@dataclass(frozen=True)
class Request:
    """Tokens to continue, how to sample, and when to stop."""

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
    """What was sampled for a request, and why it ended."""

    id: int
    tokens: list[int]  # includes the stop id, or the whole token that completed a stop string
    logprobs: list[float]  # under the distribution that was sampled: after temperature and top-p
    finish: _Finish

    def __post_init__(self) -> None:
        if math.isnan(sum(self.logprobs)):
            raise FloatingPointError(
                "the model's logits are not numbers. In float16, its activations may have "
                "overflowed: pass --dtype float32. Otherwise its weights are damaged."
            )


class Sampler(Protocol):
    def add(self, request: Request) -> None:
        """Queue a request."""

    def step(self) -> list[Completion]:
        """Do a token's worth of work, and return the requests that finished."""

    def busy(self) -> bool:
        """Say whether any request is unfinished."""

    def pause(self) -> list[Completion]:
        """End every unfinished request, and return what each has sampled so far."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Sample from these weights from now on. Every parameter must be given."""

    def sleep(self) -> None:
        """When no request is unfinished, give up memory to the trainer, until `load_weights`."""

    def close(self) -> None:
        """End the engine. With several ranks, call this last: vLLM ends their connection too."""


@dataclass
class _Job:
    """A request that is not finished yet."""

    request: Request
    tokens: list[int]  # the prompt, then what was sampled
    rng: random.Random
    logprobs: list[float] = field(default_factory=list)
    seat: int = 0  # while it runs: its row in the cache's table of slots
    placed: int = 0  # how many of its tokens have a slot
    last_slot: int = _NO_SLOT

    def completion(self, finish: _Finish) -> Completion:
        sampled = self.tokens[len(self.request.tokens) :]
        return Completion(self.request.id, sampled, self.logprobs, finish)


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
        self._waiting: dict[int, _Job] = {}  # by the request's id
        self._running: list[_Job] = []
        self._recent: deque[_Job] = deque(maxlen=batch_size)  # finished, and may get a next turn
        self._cache = _PrefixCache(self._model.device)
        advice = "The built-in sampler cannot run it. Pass --sampler vllm."
        check_scores(model, self._model, "prefix_cache", self._sample_two_tokens, device, advice)
        self._batch_size = batch_size

    def add(self, request: Request) -> None:
        if len(request.tokens) + request.max_tokens > self._max_tokens:
            raise ValueError(
                f"a request may not outgrow {self._max_tokens} tokens, the model's sliding window "
                "or the length at which its RoPE changes."
            )
        job = _Job(request, tokens=list(request.tokens), rng=random.Random(request.seed))
        self._waiting[request.id] = job

    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        if not self.busy():
            return []
        spans = self._schedule()
        # The draw's settings go to the device first. After the forward pass, a copy would wait.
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
            finish = self._why_finished(job)
            if finish:
                finished.append(job.completion(finish))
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
        return [job.completion("paused") for job in jobs]

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # A tied weight has two names. Both are accepted, and the first is required.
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

    def _sample_two_tokens(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Continue all prompts in one batch. Return the longer sequences and the new log-probs."""
        self._batch_size = len(prompts)
        for index, prompt in enumerate(prompts.tolist()):
            self.add(Request(index, prompt, max_tokens=2, seed=index))
        self.step()
        completions = self.step()  # this one reads the cache
        self._clear_cache()
        sampled = torch.tensor([completion.tokens for completion in completions])
        logprobs = torch.tensor([completion.logprobs for completion in completions])
        return torch.cat([prompts, sampled], dim=1), logprobs

    def _clear_cache(self) -> None:
        """Forget every slot. Running jobs queue again, to have their tokens computed anew."""
        self._cache = _PrefixCache(self._model.device)
        for job in self._running:
            job.placed = 0
            job.last_slot = _NO_SLOT
            self._waiting[job.request.id] = job
        self._running = []
        self._recent.clear()

    def _schedule(self) -> list["_Span"]:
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

    def _forward(self, spans: list["_Span"]) -> Tensor:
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

    def _why_finished(self, job: _Job) -> _Finish | None:
        """Say why the job's newest token ends it, or return None if it goes on."""
        request = job.request
        sampled_count = len(job.logprobs)
        if job.tokens[-1] in request.stop_ids:
            return "stop_id"
        for stop in request.stop_strings:
            # A token is a byte or more, so this many tokens hold the whole string.
            tail_length = min(len(stop.encode()) + 1, sampled_count)
            if stop in self._tokenizer.decode(job.tokens[-tail_length:]):
                return "stop_string"
        if sampled_count >= request.max_tokens:
            return "length"
        return None


class _Draw:
    """Draws a token for each of B requests: where its cumulative probability passes its uniform."""

    def __init__(
        self, requests: list[Request], uniforms: list[float], device: torch.device
    ) -> None:
        greedy = [row for row, request in enumerate(requests) if request.temperature == 0]
        drawn = [row for row, request in enumerate(requests) if request.temperature != 0]
        cut = [row for row in drawn if requests[row].top_p < 1]
        # A greedy draw reports the model's plain log-prob.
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
        cumulative = probs.double().cumsum_(-1)
        total = cumulative[:, -1:]  # rounding keeps it from being exactly 1
        tokens = torch.searchsorted(cumulative, self._uniforms * total, right=True)  # (B, 1)
        tokens.clamp_(max=probs.shape[1] - 1)  # NaN sorts past the end; `Completion` reports it
        if len(self._greedy_rows):
            tokens[self._greedy_rows] = probs[self._greedy_rows].argmax(-1, keepdim=True)
        logprobs = probs.gather(1, tokens).log()
        # One copy brings back both, so a step waits for the GPU once.
        drawn = torch.cat([tokens.double(), logprobs.double()], dim=1).cpu()
        return drawn[:, 0].long().tolist(), drawn[:, 1].tolist()


def _keep_top_p(probs: Tensor, top_p: Tensor) -> Tensor:
    """Drop each token if the likelier ones already add up to top_p, and scale the rest to 1."""
    ranked, order = probs.sort(descending=True, stable=True)
    likelier = ranked.cumsum(-1) - ranked
    kept = probs.scatter(1, order, ranked.masked_fill(likelier >= top_p, 0))
    return kept / kept.sum(-1, keepdim=True)


# The cache, and the attention that reads it. D is the size of a head.


class _Span(NamedTuple):
    """The last tokens of a job, which the next forward pass must compute."""

    seat: int
    tokens: list[int]
    positions: range
    slots: list[int]


class _Block(NamedTuple):
    """Rows of the forward pass that attend in one call, as N sets of R rows."""

    slots: Tensor  # (N, S) the slots that each set reads
    rows: int  # R
    mask: Tensor | None  # (N, 1, R, S) which row sees which slot; None in a prompt


class _PrefixCache:
    """Keys and values by slot, and the attention of one forward pass over them.

    A step calls `place` for each job, then `plan`, and then `attend` in each layer. A table lists
    each running job's slots, and gains one entry for each new token.
    """

    def __init__(self, device: torch.device) -> None:
        self.slot_of: dict[tuple[int, int], int] = {}  # (slot of the token before, token) -> slot
        self._kept = 0  # how many slots the last eviction left
        self._device = device
        self._table = torch.zeros(0, 0, dtype=torch.long, device=device)  # (seat, position) -> slot
        self._layers: dict[int, Tensor] = {}  # (slots, 2 for key and value, kv heads, D)
        self._blocks: list[_Block] = []
        self._slot_of_row = torch.zeros(0, dtype=torch.long)  # in the planned pass
        self._for_table: list[tuple[int, int, int]] = []  # (seat, position, slot), until `plan`

    def is_full(self) -> bool:
        """Say whether to evict. That copies the cache, so a large one waits longer."""
        return len(self.slot_of) > self._kept + self._kept // 4 + _SPARE_SLOTS

    def keep_only(self, jobs: list[_Job]) -> None:
        """Evict the slots that none of the jobs has, and number the rest from 0."""
        needed = {job.last_slot for job in jobs}
        for (before, _), slot in reversed(self.slot_of.items()):  # a slot is newer than its prefix
            if slot in needed:
                needed.add(before)
        kept = sorted(needed - {_NO_SLOT})

        for stored in self._layers.values():
            stored[: len(kept)] = stored[kept]
        renumbered = torch.zeros(len(self.slot_of), dtype=torch.long, device=self._device)
        renumbered[kept] = torch.arange(len(kept), device=self._device)
        self._table = renumbered[self._table]

        new_slot = {_NO_SLOT: _NO_SLOT} | {slot: number for number, slot in enumerate(kept)}
        self.slot_of = {
            (new_slot[before], token): new_slot[slot]
            for (before, token), slot in self.slot_of.items()
            if slot in new_slot
        }
        for job in jobs:
            job.last_slot = new_slot[job.last_slot]
        self._kept = len(kept)

    def place(self, job: _Job) -> _Span:
        """Give a slot to each of the job's tokens that has none. Return those to be computed."""
        first_new_slot = len(self.slot_of)
        slots = []
        for position in range(job.placed, len(job.tokens)):
            prefix = (job.last_slot, job.tokens[position])
            job.last_slot = self.slot_of.setdefault(prefix, len(self.slot_of))
            slots.append(job.last_slot)
            self._for_table.append((job.seat, position, job.last_slot))
        job.placed = len(job.tokens)
        # The last token is computed even if it had a slot, since logits are not cached.
        count = max(len(self.slot_of) - first_new_slot, 1)
        positions = range(job.placed - count, job.placed)
        return _Span(job.seat, job.tokens[-count:], positions, slots[-count:])

    def plan(self, spans: list[_Span]) -> list[_Span]:
        """Cut the spans into blocks. Return them in the order of the pass's rows, no slot twice."""
        self._update_table()
        prompts = [span for span in spans if len(span.slots) > 1]  # or a tool's output
        taken = {slot for span in prompts for slot in span.slots}
        singles = []  # one token each, as in every step after a job's first
        for span in spans:
            if span.slots[0] not in taken:
                taken.add(span.slots[0])
                singles.append(span)

        if self._device.type in _SHARED_ROWS:
            self._blocks = list(self._shared_blocks(singles))
        else:
            singles.sort(key=lambda span: span.positions.stop, reverse=True)
            self._blocks = list(self._padded_blocks(singles))
        for span in prompts:
            self._blocks += self._prompt_blocks(span)
        spans = singles + prompts
        slots = [slot for span in spans for slot in span.slots]
        self._slot_of_row = torch.tensor(slots, device=self._device)
        return spans

    def _update_table(self) -> None:
        """Write the slots that `place` has given out into the table, which stays on the device."""
        entries = torch.tensor(self._for_table)
        self._for_table = []
        last_seat, last_position, _ = entries.amax(0).tolist()
        self._table = _grow(self._table, 0, last_seat + 1)
        self._table = _grow(self._table, 1, last_position + 1)
        seats, positions, slots = entries.to(self._device).T
        self._table[seats, positions] = slots

    def _look_up(self, singles: list[_Span]) -> tuple[Tensor, Tensor]:
        """Return each one's slots, padded to the longest, and which are no padding. Both (N, S)."""
        lengths = [span.positions.stop for span in singles]
        slots = self._table[[span.seat for span in singles], : max(lengths)]
        columns = torch.arange(max(lengths), device=self._device)
        return slots, columns < torch.tensor(lengths, device=self._device)[:, None]

    def _padded_blocks(self, singles: list[_Span]) -> Iterator[_Block]:
        """Let many tokens attend side by side, each to its own slots: a GPU pays for each call."""
        while singles:
            longest = singles[0].positions.stop
            count = max(_PADDED_SLOTS // longest, 1)
            slots, is_seen = self._look_up(singles[:count])
            yield _Block(slots, rows=1, mask=is_seen[:, None, None])
            singles = singles[count:]

    def _shared_blocks(self, singles: list[_Span]) -> Iterator[_Block]:
        """Let a few tokens attend to their slots together, so that a CPU reads a prompt once.

        Tokens that see the slots [0, 2] and [0, 5] read [0, 2, 5], masked [[1, 1, 0], [1, 0, 1]].
        """
        count = _SHARED_ROWS[self._device.type]
        for start in range(0, len(singles), count):
            slots, is_seen = self._look_up(singles[start : start + count])
            distinct, columns = slots[is_seen].unique(return_inverse=True)
            rows = is_seen.nonzero()[:, 0]
            mask = torch.zeros(len(slots), len(distinct), dtype=torch.bool)
            mask[rows, columns] = True
            yield _Block(distinct[None], rows=len(slots), mask=mask[None, None])

    def _prompt_blocks(self, span: _Span) -> Iterator[_Block]:
        """Let a prompt attend in pieces. A CPU builds the causal mask, which must stay small."""
        for start in span.positions[::_PROMPT_ROWS]:
            end = min(start + _PROMPT_ROWS, span.positions.stop)
            yield _Block(self._table[None, span.seat, :end], rows=end - start, mask=None)

    def attend(self, layer: int, query: Tensor, key_value: Tensor, scale: float) -> Tensor:
        """Store the T rows' keys and values, and return their attention (T, heads, D).

        `query` is (T, heads, D), and `key_value` is (T, 2, kv heads, D).
        """
        stored = _grow(self._layers.get(layer, key_value[:0]), 0, len(self.slot_of))
        stored[self._slot_of_row] = key_value
        self._layers[layer] = stored

        attended = []
        sizes = [len(block.slots) * block.rows for block in self._blocks]
        for block, queries in zip(self._blocks, query.split(sizes), strict=True):
            seen = stored.index_select(0, block.slots.flatten()).unflatten(0, block.slots.shape)
            keys, values = seen.permute(2, 0, 3, 1, 4)  # each (N, kv heads, S, D)
            if block.mask is None:
                attended.append(_attend_causally(queries, keys, values, scale))
            else:
                attended.append(_attend_masked(queries, keys, values, block.mask, scale))
        return torch.cat(attended)


def _attend_causally(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Return the attention (R, heads, D) of the last R of a sequence's S tokens."""
    rows, heads, _ = queries.shape
    _, kv_heads, length, _ = keys.shape
    # With `enable_gqa`, a GPU that has no flash attention would hold all (heads, R, S) scores.
    keys = keys.repeat_interleave(heads // kv_heads, dim=1)
    values = values.repeat_interleave(heads // kv_heads, dim=1)
    queries = queries.transpose(0, 1)[None]
    mask = causal_lower_right(rows, length)
    output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    return output[0].transpose(0, 1)


def _attend_masked(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Return the attention (N * R, heads, D) of a block's rows."""
    sets, kv_heads, _, head_size = keys.shape
    rows = mask.shape[2]
    # Heads that share keys are stacked as more rows, so those keys are read once.
    by_key = queries.reshape(sets, rows, kv_heads, -1, head_size).transpose(1, 2)
    stacked = by_key.flatten(2, 3)  # (N, kv heads, R * heads per key, D)
    if rows > 1:
        mask = mask.repeat_interleave(by_key.shape[3], dim=2)
    output = scaled_dot_product_attention(stacked, keys, values, mask, scale=scale)
    return output.reshape(by_key.shape).transpose(1, 2).reshape(queries.shape)


def _grow(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Return the tensor, with zeros added if it is shorter than `size` along `dim`."""
    if tensor.shape[dim] >= size:
        return tensor
    room = list(tensor.shape)
    room[dim] = size + size // 4 - tensor.shape[dim]  # with some to spare, it is seldom copied
    return torch.cat([tensor, tensor.new_zeros(room)], dim)


def _load_with_cached_attention(name: str, dtype: torch.dtype, device: str) -> Any:
    """Load a model whose layers attend through the `prefix_cache` that a forward pass is given."""
    AttentionInterface.register("prefix_cache", _cached_attention)
    _check_layers(name, AutoConfig.from_pretrained(name))
    model = load_model(name, dtype)
    model.set_attn_implementation("prefix_cache")
    model.to(device)
    if device == "cpu" and dtype == torch.float32 and torch.backends.mkl.is_available():
        for module in model.modules():
            if type(module) is nn.Linear and module.out_features % _TILE == 0:
                module.forward = partial(_tiled_linear, module)  # type: ignore[method-assign]
    return model


def _cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Stand in for a layer's attention. transformers passes tensors of shape (1, heads, T, D)."""
    cache: _PrefixCache = options["prefix_cache"]
    attended = cache.attend(
        layer=module.layer_idx,
        query=query[0].transpose(0, 1),
        key_value=torch.cat([key, value]).permute(2, 0, 1, 3),
        scale=options["scaling"],
    )
    return attended[None], None


def _tiled_linear(layer: nn.Linear, rows: Tensor) -> Tensor:
    """Compute the layer's x W^T, a tile of its outputs at a time."""
    # With few rows, MKL spends up to half the time of one large product on rearranging W.
    flat = rows.reshape(-1, layer.in_features)  # (T, inputs), whatever the leading dimensions
    if not 1 < len(flat) <= _FEW_ROWS:
        return nn.Linear.forward(layer, rows)
    tiles = layer.weight.view(-1, _TILE, layer.in_features)  # (tiles, _TILE, inputs)
    by_tile = torch.bmm(flat.expand(len(tiles), -1, -1), tiles.mT)  # (tiles, T, _TILE)
    product = by_tile.transpose(0, 1).reshape(*rows.shape[:-1], layer.out_features)
    if layer.bias is None:
        return product
    return product + layer.bias


# Which models can be packed into one row, as both this sampler and the trainer do. The config
# tells of some that cannot. For the rest, a few sequences are scored both packed and alone.


def check_model(model: str, episode_tokens: int = 0, *, packed: bool = True) -> int:
    """Refuse a model that cannot work, before its weights load. Return its context length.

    The trainer and the built-in sampler pack sequences. Pass `packed=False` if only vLLM is to run.
    """
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the Hub client has an error type for each way to fail
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the model {model!r}. Pass --model a Hub id or a model folder. ({cause})"
        ) from None
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if packed:
        _check_layers(model, config)
        _check_logits(model, config)
        context = min(context, packing_limit(config))
    if episode_tokens > context:
        raise ValueError(
            f"{model} sees {context} tokens at once, but an episode may take {episode_tokens}. "
            "Lower --max-prompt-tokens or --max-response-tokens."
        )
    return context


def _check_logits(model: str, config: Any) -> None:
    """Refuse a model that rescales its logits. The trainer reads them straight off the head."""
    for name in ("final_logit_softcapping", "logit_scale", "logits_scaling"):
        if getattr(config.get_text_config(), name, None) not in (None, 1):
            raise ValueError(
                f"{model} rescales its logits. Use a model like Llama, Qwen2.5 or Qwen3."
            )


def _check_layers(name: str, config: Any) -> None:
    """Refuse a model whose config shows that it has more than plain attention."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is not a causal language model. Pass --model one that is.")
    refusal = f"so its sequences cannot be packed. {_ADVICE}"
    for setting in ("layer_types", "layers_block_type"):
        for kind in getattr(config.get_text_config(), setting, None) or ():
            if kind not in ("attention", "full_attention", "sliding_attention"):
                raise ValueError(f"{name} has layers of the type {kind!r}, {refusal}")
    try:
        with torch.device("meta"):  # shapes only, no memory
            AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    except ValueError:
        raise ValueError(f"{name} has its own kind of attention, {refusal}") from None


def load_model(name: str, dtype: torch.dtype) -> Any:
    """Load a model in eval mode, since dropout would make the importance ratio differ from 1."""
    # By default, newer transformers would download kernels from the Hub and swap them in.
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False).eval()


def packing_limit(config: Any) -> int:
    """Return the length up to which a sequence scores alike packed and alone."""
    text_config = config.get_text_config()  # a multimodal model nests it
    # The attention masks here know of no windows or chunks, so a sequence must fit into one.
    limits = [
        getattr(text_config, "sliding_window", None),
        getattr(text_config, "attention_chunk_size", None),
    ]
    # Two kinds of RoPE change the angles of a whole row once any position in it passes a length.
    rope = getattr(text_config, "rope_parameters", None) or {}
    ropes_by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in ropes_by_layer_type or [rope]:
        rope_type = parameters.get("rope_type", "default")
        if rope_type == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in rope_type:
            limits.append(text_config.max_position_embeddings)
    return min(limit or sys.maxsize for limit in limits)


def check_scores(
    name: str,
    model: Any,
    attention: str,  # the name under which our attention is registered with transformers
    score_packed: Callable[[Tensor], tuple[Tensor, Tensor]],
    device: str,
    advice: str = _ADVICE,
) -> None:
    """Refuse a model that scores differently packed than plain transformers scores it.

    `score_packed` takes tokens (B, T). It returns them, with any that it has added, and the
    log-probs (B, K) of the last K.
    """
    try:
        with torch.no_grad(), _in_float32(model, device):
            tokens, packed = score_packed(_sample_tokens(model))
            alone = _score_alone(model, tokens.to(device), attention)[:, -packed.shape[1] :]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a layer that we do not know of can fail in any way
        raise ValueError(f"{name} fails on packed sequences ({error!r}). {advice}") from error

    if not alone.isfinite().all():
        raise ValueError(f"{name} gives log-probs that are not finite. Its weights are damaged.")
    gaps = (packed.cpu() - alone.cpu()).abs().amax(dim=1)  # (B,)
    # A fault shows in most sequences. In one, rounding alone may have chosen another expert.
    gap = float(gaps.median())
    is_alike = gap <= _TOLERANCE * float(alone.std()) + 1e-5  # False for NaN
    if not is_alike:
        raise ValueError(
            f"{name} scores a sequence differently packed and alone: its log-probs are off by "
            f"{gap:.2g}. {advice}"
        )


def _sample_tokens(model: Any) -> Tensor:
    """Return two groups of four random sequences. Each group shares its first three tokens."""
    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)  # the global one must not move
    prompts = torch.randint(vocabulary, (2, 3), generator=generator)
    replies = torch.randint(vocabulary, (8, 5), generator=generator)
    return torch.cat([prompts.repeat_interleave(4, dim=0), replies], dim=1)


def _score_alone(model: Any, tokens: Tensor, attention: str) -> Tensor:
    """Return the log-probs of all tokens but the first, by the model's own code. (B, T - 1)."""
    model.set_attn_implementation("eager")
    logits = model(input_ids=tokens, use_cache=False).logits
    model.set_attn_implementation(attention)
    return logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[:, :, 0]


@contextmanager
def _in_float32(model: Any, device: str) -> Iterator[None]:
    """Compute in full float32 on `device`. The rounding of bfloat16 would hide a small fault."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backends = [library.matmul for library in libraries]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"  # a calling program may have asked for less
    try:
        with torch.autocast(torch.device(device).type, enabled=False), _CastWeights(model, device):
            yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


class _CastWeights(TorchFunctionMode):
    """Hands each operation a float32 copy of its weights, so that no whole second model is held."""

    def __init__(self, model: Any, device: str) -> None:
        super().__init__()
        self._weights = {*model.parameters(), *model.buffers()}
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor not in self._weights:
            return tensor
        tensor = tensor.to(self._device)
        return tensor.float() if tensor.is_floating_point() else tensor
