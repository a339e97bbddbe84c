"""advantages.py: rows for PPO and Reinforce++, in which each token has an advantage of its own.

The formulas are in ppo.py. GRPO, the default, needs none of this.
"""

from typing import Any

import torch
from torch import Tensor

from grpo_tcr import group_advantages
from judge import Group, episode_rewards, reward_terms  # noqa: F401 (programs import it from here)
from packing import padded
from ppo import gae, reinforce_advantages, token_rewards, whiten
from recipes import Config
from update import Models, Row, make_row, rows_with_advantages, score_rows


def token_level_rows(
    models: Models, groups: list[Group], rewards: Tensor, cfg: Config
) -> list[Row]:
    """Make a row of each episode from the (P, G) rewards, by the method that --advantage names."""
    if not groups:
        return []
    rows = [make_row(episode, cfg) for group in groups for episode in group.episodes]
    mask = padded([row["mask"] for row in rows]).cpu()

    if cfg.advantage == "reinforce-baseline":
        rewards = rewards - rewards[:, :1]  # makes equal rewards exactly 0, as in grpo_tcr.py
        rewards = rewards - rewards.mean(dim=1, keepdim=True)
    rewards = token_rewards(rewards.flatten(), mask, _kl_penalty(models, rows, cfg))  # (B, T)

    if models.critic is None:
        _set_column(rows, "advantages", reinforce_advantages(rewards, mask))
    else:
        values = padded(score_rows(models.critic, rows, cfg)).cpu()
        advantages, returns = gae(rewards, values, mask, gamma=cfg.gamma, lam=cfg.lam)
        _set_column(rows, "advantages", whiten(advantages, mask))
        _set_column(rows, "old_values", values)
        _set_column(rows, "returns", returns)
    return rows


def make_rows(models: Models, groups: list[Group], step: int, cfg: Config) -> list[Row]:
    """Go from graded groups to rows in one call: steps 2 and 3 of the loop in train.py."""
    rewards = episode_rewards(groups, step, cfg)
    if cfg.advantage == "grpo":
        return rows_with_advantages(groups, group_advantages(rewards), cfg)
    return token_level_rows(models, groups, rewards, cfg)


def _kl_penalty(models: Models, rows: list[Row], cfg: Config) -> Tensor:
    """Return what the KL takes from each token's reward. GRPO adds it to the loss instead."""
    if models.reference is None:
        return torch.zeros(())
    sampler_logprobs = padded([row["sampler_logprobs"] for row in rows])
    reference_logprobs = padded(score_rows(models.reference, rows, cfg))
    return cfg.kl_coef * (sampler_logprobs - reference_logprobs).cpu()


def _set_column(rows: list[Any], name: str, table: Tensor) -> None:
    """Give each row its line of a (B, T) table, without the padding."""
    for row, values in zip(rows, table.tolist(), strict=True):
        row[name] = values[: len(row["tokens"])]
