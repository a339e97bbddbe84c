"""Cut sequences into micro-batches, in which a shared prefix is computed once.

The episodes of a group begin alike, so a batch holds each distinct prefix once, as a tree laid out
in one line of tokens, called a pack. A token attends to its ancestors only (policy/attention.py),
and so it scores as if its sequence were alone:

    sequences   A B C D        pack        A B C D E      nodes   0 1 2 3
                A B E          positions   0 1 2 3 2              0 1 4

This only saves time: the scores are those of the plain model on each sequence alone.

The ranks run one pack each at a time, and wait for one another at every layer. So packs are filled
as far as they go, and packs of like cost run together.

It is right only for a model whose tokens meet in plain attention and nowhere else: a recurrent or
convolutional layer would read E as coming after D. model_checks.py refuses such a model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from nanotir.hardware import best_device
from nanotir.ranks import RANK, RANKS, stop_if_asked

# A token's way through the weights takes as many operations as attending to this many others.
# The figure is Qwen3-4B's. It only decides which packs run together, so it need not be exact.
_PAIRS_PER_TOKEN = 13_600


class Row(TypedDict):
    """One sequence to train on. Every list has an entry for each token. SFT needs only two."""

    tokens: list[int]
    mask: list[int]  # 1 where the model wrote the token
    advantages: NotRequired[list[float]]
    sampler_logprobs: NotRequired[list[float]]  # log p of each token when it was sampled
    old_logprobs: NotRequired[list[float]]  # log p_old in the importance ratio
    old_values: NotRequired[list[float]]  # for PPO only
    returns: NotRequired[list[float]]  # for PPO only


@dataclass(frozen=True)
class Batch:
    """B sequences of up to T tokens, which share N distinct prefixes."""

    tokens: Tensor  # (N,) the pack
    positions: Tensor  # (N,)
    branches: list[tuple[Tensor, int]]  # each sequence's nodes, and how many of the last are new
    nodes: Tensor  # (B, T) where each token of each sequence is in the pack
    mask: Tensor  # (B, T) True where the model wrote the token


@dataclass(frozen=True)
class MicroBatch:
    """Some of an update's rows, and the batch that holds their tokens."""

    batch: Batch
    rows: Sequence[Mapping[str, Any]]
    indices: list[int]  # where these rows are among all those of the update

    def column(self, name: str) -> Tensor:
        """Return one field of the rows as a (B, T) tensor."""
        return padded([row[name] for row in self.rows])


def micro_batches(rows: Sequence[Row], max_tokens: int) -> Iterator[MicroBatch]:
    """Yield this rank's share of the rows. Each batch holds up to `max_tokens`, or one longer row.

    All ranks pass the same rows. They must also run equally many batches, since they fetch each
    layer from one another, so a rank that is left over repeats a batch with an empty mask.

    Before each batch, the ranks also check together for a stop, such as Ctrl-C. So this raises
    KeyboardInterrupt on all of them, at a point where the weights are whole and can be saved.
    """
    indices, spans = _fill([row["tokens"] for row in rows], max_tokens)
    sequences = [rows[index]["tokens"] for index in indices]
    for spans_of_pass in _passes(sequences, spans, RANKS):
        stop_if_asked()
        is_left_over = len(spans_of_pass) <= RANK
        chosen = indices[spans_of_pass[-1 if is_left_over else RANK]]
        chosen_rows = [rows[index] for index in chosen]
        batch = make_batch(chosen_rows)
        if is_left_over:
            batch.mask.zero_()
        yield MicroBatch(batch, chosen_rows, chosen)


def padded(rows: Sequence[Sequence[float]]) -> Tensor:
    """Stack lists into a (B, T) tensor, with zeros after the end of each shorter one."""
    arrays = [np.array(row) for row in rows]
    is_whole = all(array.dtype.kind != "f" for array in arrays if len(array))
    return _stacked(arrays, np.int64 if is_whole else np.float32)


def _stacked(arrays: list[np.ndarray], dtype: type) -> Tensor:
    """Pad the arrays with zeros to one length, and return them as a tensor on the device."""
    table: np.ndarray = np.zeros((len(arrays), max(map(len, arrays))), dtype)
    for line, array in zip(table, arrays, strict=True):
        line[: len(array)] = array
    return torch.from_numpy(table).to(best_device())


def _fill(sequences: Sequence[list[int]], max_tokens: int) -> tuple[list[int], list[slice]]:
    """Return an order of the sequences that fills the packs, and each pack's span in that order.

    A pack begins with the longest sequence that is left. Then, of those that still fit, it takes
    the one that shares the longest prefix with it, and of several such the longest.
    """
    # In dictionary order, the prefix that any two share follows from those that neighbours share.
    sorted_indices = sorted(range(len(sequences)), key=lambda index: sequences[index])
    sorted_sequences = [sequences[index] for index in sorted_indices]
    overlaps = np.array([_shared_length(*pair) for pair in pairwise(sorted_sequences)], dtype=int)
    lengths = np.array([len(tokens) for tokens in sorted_sequences], dtype=int)

    order: list[int] = []
    spans = []
    is_left = np.ones(len(sequences), dtype=bool)
    while is_left.any():
        start = len(order)
        room = max_tokens
        shared = np.zeros_like(lengths)  # how many tokens of each sequence the pack holds already
        fits = is_left  # the first may have any length
        while fits.any():
            shares_most = fits & (shared == shared[fits].max())
            chosen = int(np.where(shares_most, lengths, -1).argmax())
            order.append(sorted_indices[chosen])
            is_left[chosen] = False
            room -= lengths[chosen] - shared[chosen]
            shared = np.maximum(shared, _shared_with(chosen, overlaps))
            fits = is_left & (lengths - shared <= room)
        spans.append(slice(start, len(order)))
    return order, spans


def _shared_length(first: list[int], second: list[int]) -> int:
    """Return the length of the prefix that two sequences share."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def _shared_with(index: int, overlaps: np.ndarray) -> np.ndarray:
    """Return how many tokens each other sequence shares with one: the least overlap on the way."""
    before = np.minimum.accumulate(overlaps[:index][::-1])[::-1]
    after = np.minimum.accumulate(overlaps[index:])
    return np.concatenate([before, [0], after])


def _passes(sequences: Sequence[list[int]], spans: list[slice], ranks: int) -> list[list[slice]]:
    """Group the packs into passes, with one for each rank. Each pass waits for its slowest rank."""

    def cost(span: slice) -> float:
        return _cost(sequences[span])

    spans = list(spans)
    while len(spans) % ranks > 0:  # a rank would be left over, so halve a pack for it
        divisible = [span for span in spans if span.stop - span.start > 1]
        if not divisible:
            break
        whole = max(divisible, key=cost)
        middle = (whole.start + whole.stop) // 2
        spans.remove(whole)
        spans += [slice(whole.start, middle), slice(middle, whole.stop)]

    spans.sort(key=cost, reverse=True)  # so a pass that is not full is the cheapest
    return [spans[first : first + ranks] for first in range(0, len(spans), ranks)]


def _cost(sequences: Sequence[list[int]]) -> float:
    """Estimate the work of a pack, in tokens. Through attention, later tokens cost more."""
    cost = 0.0
    for previous, tokens in pairwise([[], *sorted(sequences)]):
        shared = _shared_length(previous, tokens)
        pairs = (len(tokens) ** 2 - shared**2) / 2
        cost += len(tokens) - shared + pairs / _PAIRS_PER_TOKEN
    return cost


def make_batch(sequences: Sequence[Row]) -> Batch:
    """Put all these sequences into one batch, in their order. No other rank takes part."""
    placed: list[list[int]] = []  # the tokens of the sequences so far
    paths: list[np.ndarray] = []  # and their nodes
    pack = []
    positions = []
    branches = []
    size = 0
    for sequence in sequences:
        tokens = sequence["tokens"]
        overlaps = [_shared_length(tokens, other) for other in placed]
        shared = max(overlaps, default=0)
        new_nodes = len(tokens) - shared
        path = np.arange(size, size + new_nodes)
        if shared > 0:
            path = np.concatenate([paths[overlaps.index(shared)][:shared], path])
        if new_nodes > 0:
            branches.append((torch.from_numpy(path).to(best_device()), new_nodes))
        placed.append(tokens)
        paths.append(path)
        pack += tokens[shared:]
        positions.append(np.arange(shared, len(tokens)))
        size += new_nodes

    mask = padded([sequence["mask"] for sequence in sequences]).bool()
    mask[:, 0] = False  # nothing predicts the first token
    return Batch(
        tokens=torch.from_numpy(np.array(pack)).to(best_device()),
        positions=torch.from_numpy(np.concatenate(positions)).to(best_device()),
        branches=branches,
        nodes=_stacked(paths, np.int64),
        mask=mask,
    )
