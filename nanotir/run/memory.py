"""The dry run's plan of a GPU's memory, and its verdict on whether the run fits.

The plan is worked out from the model's config; no weights are loaded. It counts tensors only, so
the verdict leaves a tenth of the GPU for CUDA itself and for gaps between allocations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nanotir.hardware import best_device, compute_dtype
from nanotir.policy.scorer import LOGITS_CHUNK
from nanotir.ranks import RANKS
from nanotir.recipes import Config
from nanotir.sampler.vllm_setup import cache_bytes_per_token

_FLOAT32 = 4  # bytes
_LOGIT_BYTES = 16  # a logit, with the copies that a softmax and its gradient make of it
_GIB = 2**30
_USABLE = 0.9  # the share of a GPU that tensors may take
_VLLM_WORK_SPACE = _GIB  # a guess at its activations and CUDA graphs
_TRAINING = "= while training"
_SAMPLING = "= while sampling, at least"
_SAVINGS = (
    "At a cost in speed, pass --gradient-checkpointing, or lower --micro-batch-tokens, "
    "--sampler-batch or --sampler-memory. Otherwise pass --lora-rank 16 on one GPU, lower "
    "--max-response-tokens or --sft-max-tokens, or take a smaller --model."
)


@dataclass(frozen=True)
class Workload:
    """What the memory of a run depends on, apart from its settings. Lengths are in tokens."""

    model: Any  # with shapes, but no weights
    dtype: torch.dtype
    sampler: str
    longest_prompt: int
    mean_prompt: int
    example_lengths: Sequence[int] = ()  # SFT's


def print_verdict(workload: Workload, cfg: Config) -> None:
    """Say whether the run fits on the GPU that --card-gb names, or else on this machine's."""
    if cfg.card_gb is not None:
        name, gpu_bytes = f"a GPU of {cfg.card_gb:g} GB", cfg.card_gb * 1e9
    elif best_device() == "cuda":
        properties = torch.cuda.get_device_properties()
        name, gpu_bytes = properties.name, properties.total_memory
    else:
        print("\nFor a verdict, name a GPU by its size, as in --card-gb 16.")
        return

    print(f"\nVerdict for {name}, where tensors may take {_USABLE * gpu_bytes / _GIB:.1f} GiB:")
    for ranks in _rank_counts(cfg):
        gpus = "1 GPU" if ranks == 1 else f"{ranks} GPUs"
        plan = _memory_plan(workload, cfg, ranks)
        sampler_bytes = sum(_sampler_items(workload, cfg, ranks).values())
        if workload.sampler == "vllm":  # it takes its whole share, whatever it needs
            plan[_SAMPLING] += cfg.sampler_memory * gpu_bytes - sampler_bytes
        peak = max(plan[_TRAINING], plan[_SAMPLING])
        if workload.sampler == "vllm" and cfg.sampler_memory * gpu_bytes < sampler_bytes:
            share = sampler_bytes / gpu_bytes
            print(f"On {gpus} it does not fit: vLLM needs a --sampler-memory above {share:.2f}.")
        elif peak > _USABLE * gpu_bytes:
            print(f"On {gpus} it does not fit, with a peak of {peak / _GIB:.1f} GiB. {_SAVINGS}")
        else:
            print(f"On {gpus} it fits, with a peak of {peak / _GIB:.1f} GiB.")


def planned_dtype(name: str) -> torch.dtype:
    """Return the dtype that a run on a GPU would compute in."""
    if name == "auto" and best_device() != "cuda":
        return torch.bfloat16  # float16, on a T4, takes the same memory
    return compute_dtype(name)


def _rank_counts(cfg: Config) -> list[int]:
    """Return the numbers of GPUs to plan for: 1, 8, and as many as this run has."""
    return [1] if cfg.lora_rank else sorted({1, 8, RANKS})


def print_memory_plans(workload: Workload, cfg: Config) -> None:
    """Print a table of what takes memory on each GPU, with a column for each number of GPUs."""
    dtype_name = str(workload.dtype).removeprefix("torch.")
    header = f"GiB on each GPU, in {dtype_name}".ljust(62)
    plans = []
    for ranks in _rank_counts(cfg):
        header += f"{ranks} GPU".rjust(8)
        plans.append(_memory_plan(workload, cfg, ranks))

    print("\n" + header)
    for item in plans[0]:
        cells = [f"{plan[item] / _GIB:8.1f}" for plan in plans]
        print(item.ljust(62) + "".join(cells))


def _memory_plan(workload: Workload, cfg: Config, ranks: int) -> dict[str, float]:
    """Return the bytes that each item takes on one GPU, with the totals among them."""
    model, dtype_bytes = workload.model, workload.dtype.itemsize
    parameters = model.num_parameters()
    shard = _FLOAT32 * parameters / ranks  # one rank's shard of one float32 copy of the model
    has_critic = cfg.advantage == "ppo"

    always = {
        "weights, float32": shard,
        "optimizer": 2 * shard,  # AdamW keeps two averages for each weight
        "frozen model for the KL term": shard if cfg.kl_coef else 0,
    }
    trained = shard
    layers_in_use = _layers_in_use(model, dtype_bytes, ranks)
    if cfg.lora_rank:
        trained = _FLOAT32 * adapter_parameters(model, cfg.lora_rank)
        always = {
            "frozen weights": dtype_bytes * parameters,
            "adapter, with its optimizer": 3 * trained,
        }
        layers_in_use = layers_in_use if has_critic else 0  # frozen weights need no cast
    if has_critic:
        always["critic, with its optimizer"] = 3 * shard

    sampling = _sampler_items(workload, cfg, ranks)  # all of it is freed while the model trains
    longest_episode = workload.longest_prompt + cfg.max_response_tokens
    longest_row = max(longest_episode, cfg.micro_batch_tokens, *workload.example_lengths)
    activations = _activations(model.config, cfg, dtype_bytes, longest_row)
    logits = _LOGIT_BYTES * LOGITS_CHUNK * model.config.vocab_size
    training = {
        "gradients": trained + shard if has_critic else trained,
        "layers in use": layers_in_use,
        f"activations, {longest_row} tokens": activations,
        f"logits, {LOGITS_CHUNK} tokens at a time": logits,
    }
    return {
        **always,
        "= at all times": sum(always.values()),
        **training,
        _TRAINING: sum(always.values()) + sum(training.values()),
        **sampling,
        _SAMPLING: sum(always.values()) + sum(sampling.values()),
    }


def _sampler_items(workload: Workload, cfg: Config, ranks: int) -> dict[str, float]:
    """Return the bytes that each part of the sampler takes while it is awake."""
    config = workload.model.config
    token_bytes = cache_bytes_per_token(config, workload.dtype)
    weights = workload.dtype.itemsize * workload.model.num_parameters()
    if workload.sampler == "vllm":  # it makes episodes wait if its cache is full
        longest_episode = workload.longest_prompt + cfg.max_response_tokens
        return {
            "sampler's weights": weights,
            f"KV cache, one episode of {longest_episode} tokens": token_bytes * longest_episode,
            "sampler's work space": _VLLM_WORK_SPACE,
        }

    at_once = cfg.sampler_batch
    if not (cfg.eval_problems or cfg.hold_out or cfg.filter_k):  # only RL's steps are sampled
        at_once = min(at_once, math.ceil(cfg.problems_per_step * cfg.group_size / ranks))
    tokens = workload.mean_prompt + cfg.max_response_tokens
    return {
        "sampler's weights": weights,
        f"KV cache, a batch of episodes of {tokens} tokens": token_bytes * tokens * at_once,
        "sampler's logits": _LOGIT_BYTES * at_once * config.vocab_size,
    }


def adapter_parameters(model: Any, rank: int) -> int:
    """Count LoRA's parameters: rank * (inputs + outputs) for each matrix in the layers."""
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    matrices = [weight for weight in set(model.parameters()) - embeddings if weight.dim() == 2]
    return sum(rank * sum(matrix.shape) for matrix in matrices)


def _layers_in_use(model: Any, dtype_bytes: int, ranks: int) -> float:
    """Return the bytes of the working copies that are made of the weights, to compute with."""
    parameters = model.num_parameters()
    if ranks == 1:  # it has no shards to gather, but casts every weight
        return dtype_bytes * parameters if dtype_bytes < _FLOAT32 else 0

    in_layers = model.num_parameters(exclude_embeddings=True)
    if not model.config.tie_word_embeddings:
        in_layers -= model.get_output_embeddings().weight.numel()
    in_embeddings = parameters - in_layers
    in_one_layer = in_layers / model.config.num_hidden_layers
    # FSDP holds the embeddings and two layers whole, with their gradient and its float32 copy.
    return (in_embeddings + 2 * in_one_layer) * (2 * dtype_bytes + _FLOAT32)


def _activations(config: Any, cfg: Config, dtype_bytes: int, tokens: int) -> float:
    """Return the bytes that a forward pass over `tokens` keeps for the backward pass."""
    layers = config.num_hidden_layers
    hidden = config.hidden_size
    head_size = getattr(config, "head_dim", None)
    queries = config.num_attention_heads * head_size if head_size else hidden
    mlp = getattr(config, "intermediate_size", None) or 4 * hidden

    # Norms work in float32: two on the hidden state, and in Qwen3 on queries and keys too.
    in_norms = _FLOAT32 * (4 * hidden + 2 * queries)
    in_the_rest = dtype_bytes * (5 * hidden + 6 * queries + 4 * mlp)
    in_one_layer = in_norms + in_the_rest  # for one token
    if cfg.gradient_checkpointing:  # each layer's input, and one layer's insides with gradients
        return tokens * (_FLOAT32 * hidden * layers + 2 * in_one_layer)
    return tokens * in_one_layer * layers
