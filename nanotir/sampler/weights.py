"""How the built-in sampler holds its weights: prepacked on an x86 CPU, and freed while it sleeps.

A CPU multiplies by a weight in a blocked layout. `nn.Linear` rearranges its weight at every call,
and with the few rows of a decoding step, that takes as long as the product. The sampler's weights
change only once per RL step, so it rearranges them once, with the oneDNN operators that
`torch.compile` uses for frozen weights.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32  # oneDNN chooses the layout for this many rows, and it works for any number


def prepack(model: Any) -> None:
    """Move each linear layer's weight into oneDNN's layout, where this CPU supports that."""
    if model.device.type != "cpu" or not _is_supported(model.dtype):
        return
    layers = [module for module in model.modules() if type(module) is nn.Linear]
    for layer in layers:
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data, _TYPICAL_ROWS)
        layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]
        if layer.weight is not model.get_input_embeddings().weight:  # a tied one is still read
            _free(layer.weight)


def free_weights(model: nn.Module) -> None:
    """Free the memory of all weights, prepacked or not."""
    for module in model.modules():
        if type(module) is nn.Linear:
            vars(module).pop("forward", None)
    for weight in model.parameters():
        _free(weight)


def _is_supported(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


def _linear(packed: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")  # no activation


def _free(weight: Tensor) -> None:
    """Keep only the shape. Whatever still reads the weight gets NaN, and so cannot go unnoticed."""
    weight.data = weight.new_full((), torch.nan).expand(weight.shape)
