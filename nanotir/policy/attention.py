"""Attention over a pack, in which sequences share their prefixes as a tree (see packing.py)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# cuDNN's attention makes a plan for each new length. On an H100, it wins from this length.
_CUDNN_MIN_TOKENS = 16_000
_HOPPER = (9, 0)  # the H100's compute capability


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


@torch.compiler.disable  # each pack has other branches, and would be compiled anew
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
    """Return the fastest attention kernels that take these tensors on this device."""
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
