"""The built-in sampler's KV cache, and the attention that reads it. D is the size of a head.

The cache has a slot for each distinct prefix:

    request 1:  A B C D        slots   0:A  1:B  2:C  3:D  4:E
    request 2:  A B C E        request 1 attends to slots 0 1 2 3, request 2 to 0 1 2 4
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from nanotir.sampler.protocol import Completion, Request

_PROMPT_ROWS = 1024  # how many tokens of a prompt attend in one call
_SHARED_ROWS = {"cpu": 8}  # how many requests share one call's slots; other devices pad instead
_PADDED_SLOTS = 2**16  # how many slots one padded call may read
_SPARE_SLOTS = 4096  # the cache gains at least this many slots between two evictions
NO_SLOT = -1  # what comes before a request's first token


@dataclass
class Job:
    """A request that is not finished yet."""

    request: Request
    tokens: list[int]  # the prompt, then what was sampled
    rng: random.Random
    logprobs: list[float] = field(default_factory=list)
    seat: int = 0  # while it runs: its row in the cache's table of slots
    placed: int = 0  # how many of its tokens have a slot
    last_slot: int = NO_SLOT

    def completion(self) -> Completion:
        """Return what has been sampled so far, without the prompt."""
        sampled = self.tokens[len(self.request.tokens) :]
        return Completion(self.request.id, sampled, self.logprobs)


class Span(NamedTuple):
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


class PrefixCache:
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
        """Say whether to evict now. Evicting copies the cache, so a large cache waits longer."""
        return len(self.slot_of) > self._kept + self._kept // 4 + _SPARE_SLOTS

    def keep_only(self, jobs: list[Job]) -> None:
        """Evict the slots that none of the jobs has, and number the rest from 0."""
        needed = {job.last_slot for job in jobs}
        for (before, _), slot in reversed(self.slot_of.items()):  # a slot is newer than its prefix
            if slot in needed:
                needed.add(before)
        kept = sorted(needed - {NO_SLOT})

        for stored in self._layers.values():
            stored[: len(kept)] = stored[kept]
        renumbered = torch.zeros(len(self.slot_of), dtype=torch.long, device=self._device)
        renumbered[kept] = torch.arange(len(kept), device=self._device)
        self._table = renumbered[self._table]

        new_slot = {NO_SLOT: NO_SLOT} | {slot: number for number, slot in enumerate(kept)}
        self.slot_of = {
            (new_slot[before], token): new_slot[slot]
            for (before, token), slot in self.slot_of.items()
            if slot in new_slot
        }
        for job in jobs:
            job.last_slot = new_slot[job.last_slot]
        self._kept = len(kept)

    def place(self, job: Job) -> Span:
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
        return Span(job.seat, job.tokens[-count:], positions, slots[-count:])

    def plan(self, spans: list[Span]) -> list[Span]:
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

    def _look_up(self, singles: list[Span]) -> tuple[Tensor, Tensor]:
        """Return each span's slots, padded to the longest, and a mask of the real ones: (N, S)."""
        lengths = [span.positions.stop for span in singles]
        slots = self._table[[span.seat for span in singles], : max(lengths)]
        columns = torch.arange(max(lengths), device=self._device)
        is_seen = columns < torch.tensor(lengths, device=self._device)[:, None]
        return slots, is_seen

    def _padded_blocks(self, singles: list[Span]) -> Iterator[_Block]:
        """Batch many tokens into one attention call, each with its own padded list of slots.

        This suits a GPU, where launching a call costs more than the padding does. `singles` must be
        sorted with the longest first.
        """
        while singles:
            longest = singles[0].positions.stop
            count = max(_PADDED_SLOTS // longest, 1)
            slots, is_seen = self._look_up(singles[:count])
            yield _Block(slots, rows=1, mask=is_seen[:, None, None])
            singles = singles[count:]

    def _shared_blocks(self, singles: list[Span]) -> Iterator[_Block]:
        """Let a few tokens attend to their slots together, so that a CPU reads a prompt once.

        Tokens that see the slots [0, 2] and [0, 5] read [0, 2, 5], masked [[1, 1, 0], [1, 0, 1]].
        Each token then pays for the others' slots, so tokens that share little attend apart.
        """
        count = _SHARED_ROWS[self._device.type]
        for start in range(0, len(singles), count):
            slots, is_seen = self._look_up(singles[start : start + count])
            distinct, columns = slots[is_seen].unique(return_inverse=True)
            if 2 * len(distinct) > slots.numel():
                yield _Block(slots, rows=1, mask=is_seen[:, None, None])
                continue
            rows = is_seen.nonzero()[:, 0]
            mask = torch.zeros(len(slots), len(distinct), dtype=torch.bool)
            mask[rows, columns] = True
            yield _Block(distinct[None], rows=len(slots), mask=mask[None, None])

    def _prompt_blocks(self, span: Span) -> Iterator[_Block]:
        """Let a prompt attend in pieces. A CPU builds the causal mask, which must stay small."""
        for start in span.positions[::_PROMPT_ROWS]:
            end = min(start + _PROMPT_ROWS, span.positions.stop)
            yield _Block(self._table[None, span.seat, :end], rows=end - start, mask=None)

    def attend(self, layer: int, query: Tensor, key_value: Tensor, scale: float) -> Tensor:
        """Store the T rows' keys and values, and return their attention (T, heads, D).

        `query` is (T, heads, D), and `key_value` is (T, 2, kv heads, D).
        """
        stored = self._layers.get(layer, key_value[:0])  # empty in a layer's first pass
        stored = _grow(stored, 0, len(self.slot_of))
        stored[self._slot_of_row] = key_value
        self._layers[layer] = stored

        attended = []
        sizes = [len(block.slots) * block.rows for block in self._blocks]
        for block, queries in zip(self._blocks, query.split(sizes), strict=True):
            seen = stored.index_select(0, block.slots.flatten())  # (N * S, 2, kv heads, D)
            seen = seen.unflatten(0, block.slots.shape)  # (N, S, 2, kv heads, D)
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
    by_row = output.reshape(by_key.shape).transpose(1, 2)  # (N, R, kv heads, heads per key, D)
    return by_row.reshape(queries.shape)


def _grow(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Return the tensor, with zeros added if it is shorter than `size` along `dim`."""
    if tensor.shape[dim] >= size:
        return tensor
    room = list(tensor.shape)
    room[dim] = size + size // 4 - tensor.shape[dim]  # with some to spare, it is seldom copied
    return torch.cat([tensor, tensor.new_zeros(room)], dim)


def cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Stand in for a layer's attention. transformers passes tensors of shape (1, heads, T, D)."""
    cache: PrefixCache = options["prefix_cache"]
    attended = cache.attend(
        layer=module.layer_idx,
        query=query[0].transpose(0, 1),
        key_value=torch.cat([key, value]).permute(2, 0, 1, 3),
        scale=options["scaling"],
    )
    return attended[None], None
