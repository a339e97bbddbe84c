"""dry_run.py: what `train.py --dry-run` shows, in place of training.

The memory plan is worked out from the model's config; no weights are loaded. It counts tensors
only. Leave a few GiB for CUDA itself and for gaps between allocations.

Imports: evaluate, policy, reward and vllm_sampler, to ask what they would do.
"""

import random
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from chat import Chat
from data import Problem
from evaluate import choose_sampler, episode_tokens
from policy import LOGITS_CHUNK, compute_dtype
from ranks import RANKS
from recipes import Config
from reward import accepted_answers, is_correct
from vllm_sampler import cache_bytes_per_token

_GOLD_SAMPLE = 200


def dry_run(
    cfg: Config,
    chat: Chat,
    problems: list[Problem],
    held_out: list[Problem],
    examples: Sequence[tuple[list[int], list[int]]],
) -> None:
    episode = episode_tokens(cfg, chat, held_out)
    choose_sampler(cfg)
    print(f"\nOne prompt:\n\n{chat.decode(chat.prompt(problems[0].question))}\n")
    for name, own in (("RL", problems), ("held-out", held_out)):
        _check_gold(name, [problem.answer for problem in own if problem.tests is None])

    # Without a GPU at hand, "auto" is planned as on one.
    dtype = torch.bfloat16 if cfg.dtype == "auto" else compute_dtype(cfg.dtype)
    longest = max([episode, cfg.micro_batch_tokens, *(len(tokens) for tokens, _ in examples)])
    config, counts = AutoConfig.from_pretrained(cfg.model), sorted({1, 8, RANKS})
    plans = [_memory_plan(config, cfg, dtype, episode, longest, ranks) for ranks in counts]
    title = f"GiB on each GPU, in {str(dtype).removeprefix('torch.')}"
    print(f"\n{title:62}" + "".join(f"{f'{ranks} GPU':>8}" for ranks in counts))
    for name in plans[0]:
        print(f"{name:62}" + "".join(f"{plan[name] / 2**30:8.1f}" for plan in plans))
    print(
        f"\nvLLM takes {cfg.sampler_memory:.0%} of the GPU (--sampler-memory), and fills what its "
        "weights leave with KV cache.\nThat must hold one episode; the more it holds, the fewer "
        "have to wait. Nothing was trained or written."
    )


def _check_gold(name: str, answers: list[str]) -> None:
    """A gold answer that fails against itself can never be matched."""
    sample = random.Random(0).sample(answers, min(len(answers), _GOLD_SAMPLE))
    failed = [gold for gold in sample if not is_correct(_boxed(gold), gold)]
    if sample:
        passed = f"{len(sample) - len(failed)} of {len(sample)}"
        examples = f"; not, for one, {failed[0]!r:.80}" if failed else ""
        print(f"Gold {name} answers that are right when boxed: {passed}{examples}")


def _boxed(gold: str) -> str:
    return rf"\boxed{{{accepted_answers(gold)[0]}}}"


def _memory_plan(
    config: Any, cfg: Config, dtype: torch.dtype, episode: int, longest: int, ranks: int
) -> dict[str, float]:
    """Bytes on one GPU. `episode` and `longest` are the most tokens in an episode and in a row."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    parameters, size = model.num_parameters(), dtype.itemsize
    in_layers = model.num_parameters(exclude_embeddings=True)
    if not config.tie_word_embeddings:
        in_layers -= model.get_output_embeddings().weight.numel()
    # FSDP holds the embeddings and two layers whole, with their gradient and its float32 copy.
    # One rank has no slices to gather, but casts every weight.
    gathered = (parameters - in_layers + 2 * in_layers / config.num_hidden_layers) * (2 * size + 4)
    held = {
        "weights, float32": 4 * parameters / ranks,
        "optimizer": 8 * parameters / ranks,
        "frozen model for the KL term": 4 * parameters / ranks if cfg.kl_coef else 0,
    }
    has_critic = cfg.advantage == "ppo"
    if has_critic:
        held["critic, with its optimizer"] = 12 * parameters / ranks
    training = {
        "gradients": 4 * (1 + has_critic) * parameters / ranks,
        "layers in use": gathered if ranks > 1 else size * parameters * (size < 4),
        f"activations, {longest} tokens": _activations(config, cfg, size, longest),
        "attention mask of a micro-batch": 12 * cfg.micro_batch_tokens**2,
        f"logits, {LOGITS_CHUNK} tokens at a time": 16 * LOGITS_CHUNK * config.vocab_size,
    }
    cache = cache_bytes_per_token(config, dtype) * episode
    sampling = {"sampler's weights": size * parameters, f"KV cache, {episode} tokens": cache}
    return {
        **held,
        **training,
        "= while training": sum((held | training).values()),
        **sampling,
        "= while sampling, at least": sum((held | sampling).values()),
        f"(KV cache for {cfg.sampler_batch} such episodes at once)": cache * cfg.sampler_batch,
    }


def _activations(config: Any, cfg: Config, size: int, tokens: int) -> float:
    """What the forward pass keeps for the backward pass."""
    hidden, layers = config.hidden_size, config.num_hidden_layers
    queries = config.num_attention_heads * (getattr(config, "head_dim", None) or 0) or hidden
    mlp = getattr(config, "intermediate_size", None) or 4 * hidden
    # Norms work in float32: two on the hidden state, and in Qwen3 on queries and keys too.
    layer = 16 * hidden + 8 * queries + size * (5 * hidden + 6 * queries + 4 * mlp)
    if cfg.gradient_checkpointing:  # each layer's input, and one layer's insides with gradients
        return tokens * (4 * hidden * layers + 2 * layer)
    return tokens * layer * layers
