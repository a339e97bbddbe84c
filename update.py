"""update.py: one RL update, with its gradient built up over micro-batches and ranks.

The loss is a mean over all the model's tokens in the update. Each micro-batch divides its sum by
that one count, so neither the size of a micro-batch nor the number of ranks changes the gradient.

Imports: grpo_tcr.py and ppo.py for the losses; policy, ranks, recipes and rollout.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_tcr import episode_means, policy_loss
from policy import Batch, Policy, compute_dtype, pack, padded
from ppo import Critic, value_loss
from ranks import gather
from recipes import Config
from rollout import Episode

# What an update needs of an episode: lists with an entry for each token, so a checkpoint can hold
# them. "tokens", "mask", "advantages" and "sampler_logprobs"; for PPO "old_values" and "returns";
# and "old_logprobs", which the ratio divides by, unless those are simply the present weights'.
Row = dict[str, list[Any]]


@dataclass(frozen=True)
class Models:
    policy: Policy
    reference: Policy | None = None  # frozen, for the KL
    critic: Critic | None = None


def load_models(policy: Policy, start: str, cfg: Config) -> Models:
    """`policy`, and what else the algorithm needs, made from the model `start`."""
    settings = start, compute_dtype(cfg.dtype), cfg.weight_decay, cfg.gradient_checkpointing
    reference = Policy(*settings) if cfg.kl_coef else None
    return Models(policy, reference, Critic(*settings) if cfg.advantage == "ppo" else None)


def make_row(episode: Episode, cfg: Config) -> Row:
    void = cfg.mask_void and episode.stop == "no_answer"
    return {
        "tokens": episode.tokens,
        "mask": [0] * len(episode.mask) if void else episode.mask,
        "sampler_logprobs": episode.logprobs,
        "old_logprobs": episode.logprobs,
    }


def update(models: Models, rows: list[Row], step: int, cfg: Config) -> dict[str, float]:
    """A stop can come only in a backward pass, so both optimizers step or neither does."""
    policy, critic = models.policy, models.critic
    # A new critic's advantages are noise, so the policy waits for it to learn.
    frozen = critic is not None and step <= cfg.critic_warmup
    stats = backward(policy, models.reference, rows, cfg, frozen)
    if critic:
        stats["value_loss"] = _critic_backward(critic, rows, cfg)
        critic.step(cfg.critic_lr, cfg.max_grad_norm)
    return stats | {"grad_norm": policy.step(cfg.lr, cfg.max_grad_norm)}


def backward(
    policy: Policy, reference: Policy | None, rows: list[Row], cfg: Config, frozen: bool = False
) -> dict[str, float]:
    """Leave the gradient in `policy`. The stats are means over the tokens."""
    total_tokens = sum(sum(row["mask"]) for row in rows)
    terms = sum(any(row["mask"]) for row in rows) if cfg.sequence_ratio else total_tokens
    stats = Counter[str]()
    for batch, indices, learns in _micro_batches(rows, cfg):
        own, learns = [rows[index] for index in indices], learns and not frozen
        with torch.set_grad_enabled(learns):
            logprobs, entropy = policy.score(batch, cfg.temperature)
        sampler_logprobs = _column(own, "sampler_logprobs")
        old = _column(own, "old_logprobs") if "old_logprobs" in own[0] else logprobs.detach()
        inputs = {"logprobs": logprobs, "old_logprobs": old, "mask": batch.mask}
        inputs["advantages"] = _column(own, "advantages")
        if cfg.recompute_old_logprobs:
            inputs["sampler_logprobs"] = sampler_logprobs
        if reference and _kl_in_loss(cfg):
            with torch.no_grad():
                inputs["ref_logprobs"] = reference.score(batch, cfg.temperature)[0]
        if cfg.sequence_ratio:
            inputs = {name: episode_means(own, batch.mask) for name, own in inputs.items()}
        loss, loss_stats = policy_loss(
            **inputs,
            clip_low=cfg.clip_low,
            clip_high=cfg.clip_high,
            dual_clip=cfg.dual_clip,
            kl_coef=_kl_in_loss(cfg),
            total_tokens=terms,
            max_weight=cfg.max_importance_weight,
        )
        if learns:
            policy.backward(loss)
        sums = {"logprob_gap": (logprobs - sampler_logprobs)[batch.mask].abs(), "entropy": entropy}
        stats.update({name: own.sum().item() / max(1, total_tokens) for name, own in sums.items()})
        stats.update(loss_stats)
    by_rank = gather(stats)
    return {"tokens": total_tokens} | {name: sum(own[name] for own in by_rank) for name in stats}


def _critic_backward(critic: Critic, rows: list[Row], cfg: Config) -> float:
    total_tokens, own_loss = sum(sum(row["mask"]) for row in rows), 0.0
    for batch in pack([(row["tokens"], row["mask"]) for row in rows], cfg.micro_batch_tokens):
        loss = value_loss(
            critic.score(batch)[0],
            _column(rows[batch.span], "old_values"),
            _column(rows[batch.span], "returns"),
            batch.mask,
            clip_low=cfg.clip_low,
            clip_high=cfg.clip_high,
            total_tokens=total_tokens,
        )
        critic.backward(loss)
        own_loss += loss.item()
    return sum(gather(own_loss))


@torch.no_grad()
def score_rows(model: Policy, rows: list[Row], cfg: Config) -> list[list[float]]:
    """Each token's log-prob under a policy, or its value under a critic. All ranks get all."""
    scored: dict[int, list[float]] = {}
    for batch, indices, _ in _micro_batches(rows, cfg):
        scores, _ = model.score(batch, cfg.temperature)
        if batch.mask.any():
            scored.update(zip(indices, scores.tolist(), strict=True))
    scored = {index: scores for own in gather(scored) for index, scores in own.items()}
    lengths = [len(row["tokens"]) for row in rows]
    return [scored.get(index, [0.0] * length)[:length] for index, length in enumerate(lengths)]


def recompute_old_logprobs(policy: Policy, updates: list[list[Row]], cfg: Config) -> None:
    """Use the trainer's log-probs as the old ones, so that the ratio starts at exactly 1."""
    for rows in updates[1:]:
        for row, logprobs in zip(rows, score_rows(policy, rows, cfg), strict=True):
            row["old_logprobs"] = logprobs
    for row in updates[0] if updates else ():  # its own forward pass will compute just those
        row.pop("old_logprobs", None)


def _micro_batches(rows: list[Row], cfg: Config) -> Iterator[tuple[Batch, list[int], bool]]:
    """Each of this rank's batches, the indices of its rows, and whether it has a gradient.

    A zero advantage gives none: those rows count in the mean, but skip the backward pass.
    """
    has_gradient = [bool(any(row.get("advantages", ())) or _kl_in_loss(cfg)) for row in rows]
    for learns in (True, False):
        chosen = [index for index, own in enumerate(has_gradient) if own == learns]
        sequences = [(rows[index]["tokens"], rows[index]["mask"]) for index in chosen]
        for batch in pack(sequences, cfg.micro_batch_tokens):
            yield batch, chosen[batch.span], learns


def _column(rows: list[Row], name: str) -> Tensor:
    return padded([row[name] for row in rows])


def _kl_in_loss(cfg: Config) -> float:
    return cfg.kl_coef if cfg.advantage == "grpo" else 0.0
