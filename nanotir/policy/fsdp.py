"""One model on several GPUs, by fully sharded data parallelism (FSDP).

Training takes 16 bytes a parameter: its float32 value, its gradient and AdamW's two moments. So
each of the R ranks keeps only a shard, 1/R of every tensor. Such a tensor is a `DTensor`.

The ranks run different micro-batches at the same time, and meet at each layer:

    forward     all-gather: each rank gets the whole layer, runs it, and frees it again
    backward    all-gather again, and then reduce-scatter: the ranks' gradients of the layer are
                averaged, and each rank keeps its shard of that average
    optimizer   each rank updates its own shards. The gradient's norm is taken over all of them

`Policy`, in model.py, holds a Hugging Face model and its AdamW, and calls `shard` after loading
the model. With one rank nothing is sharded, and the same code runs.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from nanotir.hardware import best_device
from nanotir.ranks import RANK, RANKS, gather


def shard(model: nn.Module, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
    """Spread rank 0's weights over the ranks, in place. The model then computes in `dtype`."""
    if RANKS == 1:
        model.to(best_device())
        return
    mesh = init_device_mesh(best_device(), (RANKS,))  # a 1-D mesh of all ranks
    precision = MixedPrecisionPolicy(
        param_dtype=dtype,  # of a gathered layer; the shards stay in float32
        reduce_dtype=torch.float32,  # of the gradients while they are averaged
        cast_forward_inputs=False,
    )
    # Each layer is gathered by itself. `model` comes last, and takes the rest, such as embeddings.
    for module in (*layers, model):
        _broadcast_weights(module)
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)


def backward(loss: Tensor) -> None:
    """Add the gradient of the sum of all ranks' losses to the shards.

    Each rank's loss is already divided by N, the tokens of the whole minibatch, so the right
    gradient is the sum over the ranks. FSDP takes their mean, so we multiply by R. For two ranks
    with 30 and 10 tokens, where g1 and g2 are each rank's sum of its tokens' gradients:

        (2 * g1 / 40  +  2 * g2 / 40) / 2  =  (g1 + g2) / 40,  just as on one rank

    Had each rank divided by its own count, a token of the second would weigh three times as much.
    All ranks must join each all-gather, so a rank with no work left gets a dummy micro-batch,
    whose mask is all 0.
    """
    (loss * RANKS).backward()


def whole_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight with its name, gathered from its shards. This is `policy.weights()`.

    It is a generator, so only one whole tensor is held at a time, while the sampler copies it.
    Every rank takes part in each gather, so every rank must read to the end.
    """
    for name, weight in model.named_parameters():
        yield name, whole(weight.detach())


def whole(tensor: Tensor) -> Tensor:
    """All-gather a sharded tensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a sharded tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


# Loading. Only rank 0 reads the weights, or R whole copies would fill the machine's RAM.


def send_empty_model(model: Any) -> Any:
    """Return rank 0's model there, and on the other ranks a copy with no values in its weights."""
    if RANKS == 1:
        return model
    empty_model = None
    if RANK == 0:
        # A tensor on the "meta" device has a shape and no memory.
        # `memo` tells deepcopy to put such empty tensors in place of the real weights.
        empty = {}
        for weight in model.parameters():
            empty[id(weight)] = nn.Parameter(weight.to("meta"), weight.requires_grad)
        empty_model = copy.deepcopy(model, memo=empty)
    from_rank_0 = gather(empty_model)[0]
    return model if RANK == 0 else from_rank_0


def _broadcast_weights(module: nn.Module) -> None:
    """Broadcast the module's unsharded weights from rank 0."""
    for weight in module.parameters():
        if isinstance(weight, DTensor):
            continue
        if weight.is_meta:
            values = torch.empty_like(weight, device=best_device())
        else:
            values = weight.detach().to(best_device())
        dist.broadcast(values, src=0)
        # A swap keeps the object, and so a tied weight stays tied.
        torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad))
