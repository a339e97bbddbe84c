"""The dry run's estimate of the GPU-hours that a run takes on A100s. None of it was measured.

Training is bound by arithmetic, so its time is the number of operations over the GPU's speed.
Sampling is bound by memory: to write a token, a GPU reads the weights and the episode's KV cache.

How long the model's episodes will be is the great unknown, so the estimate is a range.
"""

from nanotir.ranks import RANKS
from nanotir.recipes import Config
from nanotir.run.memory import Workload
from nanotir.sampler.vllm_setup import cache_bytes_per_token

MEAN_LENGTHS = (0.15, 0.35)  # of an episode, as a share of its budget: the two ends of the range
_FLOPS = 0.35 * 312e12  # a second: the share of an A100's peak that we assume, times that peak
_BANDWIDTH = 0.7 * 2.04e12  # bytes a second, likewise
_GPUS = 8  # as the papers' recipes have


def describe_cost(workload: Workload, cfg: Config, eval_episodes: int) -> str:
    """Describe the whole run's time. One evaluation samples `eval_episodes`."""
    gpus = RANKS if RANKS > 1 or cfg.lora_rank else _GPUS
    short, long = (round(share * cfg.max_response_tokens) for share in MEAN_LENGTHS)
    most_batches = 1 + cfg.max_refills if cfg.group_accuracy else 1  # the filter samples again
    low = _gpu_seconds(workload, cfg, gpus, eval_episodes, short, batches=1) / 3600
    high = _gpu_seconds(workload, cfg, gpus, eval_episodes, long, most_batches) / 3600
    if high < 1:
        return "Estimated time, not measured: under 1 GPU-hour on A100s."
    return (
        f"Estimated time, not measured: {_rounded(low)} to {_rounded(high)} GPU-hours, or "
        f"{_rounded(low / gpus)} to {_rounded(high / gpus)} hours on {gpus} x A100.\n"
        f"    That is for episodes of {short:,} to {long:,} tokens on average. It may be off by a "
        "factor of two."
    )


def _rounded(number: float) -> str:
    """Write a number to two digits, as in 1,300 or 4.2, since an estimate has no more."""
    return f"{float(f'{number:.2g}'):,g}"


def _gpu_seconds(
    workload: Workload, cfg: Config, gpus: int, eval_episodes: int, length: int, batches: int
) -> float:
    """Add up the stages, if episodes have this mean `length`, and a step samples `batches`."""
    # A backward pass costs as much as two forward passes. Checkpointing adds one more.
    passes = 4.0 if cfg.gradient_checkpointing else 3.0
    examples = workload.example_lengths
    epochs: float = cfg.sft_epochs
    if examples and cfg.sft_max_steps:
        epochs = min(epochs, cfg.sft_max_steps * cfg.sft_batch / len(examples))
    sft = epochs * passes * sum(_forward_seconds(workload, tokens) for tokens in examples)

    if cfg.advantage == "ppo":  # the critic is trained too, after a pass for its values
        passes += passes + 1
    if cfg.recompute_old_logprobs:  # for every minibatch but the first
        passes += 1 - 1 / cfg.updates_per_step
    if cfg.kl_coef:
        passes += 1
    episodes = cfg.problems_per_step * cfg.group_size
    update = passes * episodes * _forward_seconds(workload, workload.mean_prompt + length)
    rollout = batches * _sampling_seconds(workload, cfg, gpus, episodes, length)
    steps = cfg.steps if cfg.problems else 0

    evaluations = 1 + bool(examples) + bool(cfg.problems)  # at the start, and after each stage
    if cfg.eval_every:
        evaluations += steps // cfg.eval_every
    evaluation = _sampling_seconds(workload, cfg, gpus, eval_episodes, length)
    return sft + steps * (rollout + update) + evaluations * evaluation


def _forward_seconds(workload: Workload, tokens: int) -> float:
    """Return the GPU-seconds of a forward pass over one sequence."""
    config = workload.model.config
    head_size = getattr(config, "head_dim", None)
    width = config.num_attention_heads * head_size if head_size else config.hidden_size
    # A token multiplies and adds once for each weight. It does so twice for each token before it,
    # with that token's key and with its value, and on average half of the sequence lies before it.
    in_weights = 2 * workload.model.num_parameters()
    in_attention = 4 * config.num_hidden_layers * width * tokens / 2
    return tokens * (in_weights + in_attention) / _FLOPS


def _sampling_seconds(
    workload: Workload, cfg: Config, gpus: int, episodes: int, length: int
) -> float:
    """Return the GPU-seconds that it takes to sample these episodes."""
    if episodes == 0:
        return 0.0
    tokens = episodes * length
    # One reading of the weights serves a whole batch, but all GPUs wait for the longest episode.
    readings = max(tokens / cfg.sampler_batch, gpus * cfg.max_response_tokens)
    weights = readings * workload.model.num_parameters() * workload.dtype.itemsize
    # Most tokens are in the long episodes. If lengths are spread exponentially, the average token
    # has a whole mean length before it, and not half of one.
    context = workload.mean_prompt + length
    cache = tokens * context * cache_bytes_per_token(workload.model.config, workload.dtype)
    return (weights + cache) / _BANDWIDTH
