"""Cut sequences into micro-batches, in which a shared prefix is computed once.

The episodes of a group begin alike, so a batch holds each distinct prefix once, as a tree laid out
in one row. A token attends to its ancestors only, and scores as if its sequence were alone:

    sequences   A B C D        row         A B C D E      nodes   0 1 2 3
                A B E          positions   0 1 2 3 2              0 1 4

This only saves time: the scores are those of the plain model on each sequence alone.

The ranks run one row each at a time, and wait for one another at every layer. So rows are filled
as far as they go, and those of like cost run together.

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
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from nanotir.ranks import RANK, RANKS, best_device, stop_if_asked

# A token's way through the weights takes as many operations as attending to this many others.
# The figure is Qwen3-4B's. It only decides which rows run together, so it need not be exact.
_PAIRS_PER_TOKEN = 13_600

# cuDNN's attention makes a plan for each new length. On an H100, it wins from this length.
_CUDNN_MIN_TOKENS = 16_000
_HOPPER = (9, 0)  # the H100's compute capability


class Row(TypedDict):
    """One sequence to train on. Every list has an entry for each token. SFT needs only two."""

    tokens: list[int]
    mask: list[int]  # 1 where the model wrote the token
    advantages: NotRequired[list[float]]
    sampler_logprobs: NotRequired[list[float]]  # log p of each token when it was sampled
    old_logprobs: NotRequired[list[float]]  # log p_old in the importance ratio
    is_idle: NotRequired[bool]  # it adds nothing to the gradient; see rl/shortcut.py
    old_values: NotRequired[list[float]]  # for PPO only
    returns: NotRequired[list[float]]  # for PPO only


@dataclass(frozen=True)
class Batch:
    """B sequences of up to T tokens, which share N distinct prefixes."""

    tokens: Tensor  # (N,) the row
    positions: Tensor  # (N,)
    branches: list[tuple[Tensor, int]]  # each sequence's nodes, and how many of the last are new
    nodes: Tensor  # (B, T) where each token of each sequence is in the row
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
    table: np.ndarray = np.zeros((len(arrays), max(map(len, arrays))), dtype)
    for line, array in zip(table, arrays, strict=True):
        line[: len(array)] = array
    return torch.from_numpy(table).to(best_device())


def _fill(sequences: Sequence[list[int]], max_tokens: int) -> tuple[list[int], list[slice]]:
    """Return an order of the sequences that fills the rows, and each row's span in that order.

    A row begins with the longest sequence that is left. Then, of those that still fit, it takes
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
        shared = np.zeros_like(lengths)  # how many tokens of each sequence the row holds already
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
    """Group the rows into passes, with one for each rank. Each pass waits for its slowest rank."""

    def cost(span: slice) -> float:
        return _cost(sequences[span])

    spans = list(spans)
    while len(spans) % ranks > 0:  # a rank would be left over, so halve a row for it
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
    """Estimate the work of a row, in tokens. Through attention, later tokens cost more."""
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
    row = []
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
        row += tokens[shared:]
        positions.append(np.arange(shared, len(tokens)))
        size += new_nodes

    mask = padded([sequence["mask"] for sequence in sequences]).bool()
    mask[:, 0] = False  # nothing predicts the first token
    return Batch(
        tokens=torch.from_numpy(np.array(row)).to(best_device()),
        positions=torch.from_numpy(np.concatenate(positions)).to(best_device()),
        branches=branches,
        nodes=_stacked(paths, np.int64),
        mask=mask,
    )


@dataclass
class Branches:
    """A batch's branches, on their way through the model to `_tree_attention`.

    torch.compile would look into a bare list, and compile again for each length of it.
    """

    paths: list[tuple[Tensor, int]]


def use_tree_attention(model: Any) -> None:
    """Teach a transformers model to take `branches`. Without them, it works as it did."""
    AttentionInterface.register("tree", _tree_attention)
    model.set_attn_implementation("tree")


@torch.compiler.disable  # each row has other branches, and would be compiled anew
def _tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Let each branch attend to the path that leads to it. The tensors are (1, heads, N, D).

    One (N, N) mask of ancestors would do the same, at a cost that grows with N squared.
    """
    branches = options.get("branches")
    if branches is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    queries_by_branch = query.split([new_nodes for _, new_nodes in branches.paths], dim=2)
    outputs = []
    for (path, _), queries in zip(branches.paths, queries_by_branch, strict=True):
        keys = key.index_select(2, path)
        values = value.index_select(2, path)
        outputs.append(_attend(queries, keys, values, options.get("scaling")))
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """Let the last tokens of a path attend to all of it, each up to itself."""
    # Under autocast, norms and rotation leave these two in float32. A kernel takes one dtype.
    queries = queries.to(values.dtype)
    keys = keys.to(values.dtype)

    kernels = _choose_kernels(queries, keys, values)
    if SDPBackend.FLASH_ATTENTION not in kernels:
        # The efficient kernel needs a key head for each query head. Without that, torch would
        # fall back on plain arithmetic, and keep all scores in float32.
        copies = queries.shape[1] // keys.shape[1]
        keys = keys.repeat_interleave(copies, dim=1)
        values = values.repeat_interleave(copies, dim=1)

    # A causal mask, moved right by the prefix that every query sees. Given as a rule and not as
    # a tensor, it lets a GPU use the flash kernel, and skip the scores that are masked.
    may_see = causal_lower_right(queries.shape[2], keys.shape[2])
    with sdpa_kernel([*kernels, SDPBackend.MATH]):  # the last is for shapes that no other takes
        return scaled_dot_product_attention(
            queries, keys, values, may_see, scale=scale, enable_gqa=True
        )


def _choose_kernels(queries: Tensor, keys: Tensor, values: Tensor) -> list[SDPBackend]:
    if not queries.is_cuda:
        return [SDPBackend.FLASH_ATTENTION]  # the CPU's own, which takes any dtype

    # The arguments after the tensors are the mask, dropout, is_causal and enable_gqa.
    if not can_use_flash_attention(SDPAParams(queries, keys, values, None, 0.0, False, True)):
        return [SDPBackend.EFFICIENT_ATTENTION]  # in float32, or on a GPU older than the A100

    is_whole = queries.shape[2] == keys.shape[2]  # torch gives cuDNN no branch with a prefix
    is_long = queries.shape[2] >= _CUDNN_MIN_TOKENS
    if is_whole and is_long and torch.cuda.get_device_capability() >= _HOPPER:
        return [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    return [SDPBackend.FLASH_ATTENTION]
