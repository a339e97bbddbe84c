"""advantages.py: from a batch of graded groups to the rows that an update trains on.

This is where --advantage chooses among GRPO, Reinforce++ and PPO. The formulas are in grpo_tcr.py
and ppo.py.

Imports: those two; reward.py for the reward's terms; update.py to score tokens.
"""

import random

import torch
from torch import Tensor

from grpo_tcr import group_advantages
from judge import Group, Verdict
from policy import padded
from ppo import gae, reinforce_advantages, token_rewards, whiten
from recipes import Config
from reward import overlong_penalty, tool_reward
from rollout import Episode
from update import Models, Row, make_row, score_rows


def reward_terms(episode: Episode, verdict: Verdict, cfg: Config) -> dict[str, float]:
    terms = {
        "outcome_reward": verdict.outcome,
        "tool_reward": tool_reward(
            verdict.correct,
            len(episode.calls),
            bonus=cfg.tool_bonus,
            cap=cfg.tool_bonus_cap,
            when_right=cfg.tool_bonus_when_right,
        ),
        "overlong_reward": overlong_penalty(
            episode.response_length, cfg.max_response_tokens, cfg.overlong_buffer
        ),
    }
    return {"reward": sum(terms.values()), **terms}


def make_rows(models: Models, groups: list[Group], step: int, cfg: Config) -> list[Row]:
    """A row for each episode, in order, with an advantage for each of its tokens."""
    if not groups:
        return []
    rewards = [[reward_terms(*pair, cfg)["reward"] for pair in group.judged] for group in groups]
    if cfg.shuffle_rewards:
        rng = random.Random(f"{cfg.seed} {step}")
        rewards = [rng.sample(group, len(group)) for group in rewards]
    rows = [make_row(episode, cfg) for group in groups for episode in group.episodes]
    estimates = _estimate(models, rows, torch.tensor(rewards), cfg)
    for name, table in estimates.items():
        for row, values in zip(rows, table.tolist(), strict=True):
            row[name] = values[: len(row["tokens"])]
    return rows


def _estimate(models: Models, rows: list[Row], rewards: Tensor, cfg: Config) -> dict[str, Tensor]:
    """From (P, G) rewards to (B, T) advantages, and for PPO what the critic trains on."""
    mask = padded([row["mask"] for row in rows]).cpu()
    if cfg.advantage == "grpo":
        return {"advantages": group_advantages(rewards).view(-1, 1) * mask}

    if cfg.advantage == "reinforce-baseline":
        rewards = rewards - rewards[:, :1]  # equal rewards must give exactly 0
        rewards = rewards - rewards.mean(1, keepdim=True)
    penalty = torch.zeros(())
    if models.reference:  # these two take the KL from the reward; GRPO adds it to the loss
        sampled = padded([row["sampler_logprobs"] for row in rows])
        penalty = cfg.kl_coef * (sampled - padded(score_rows(models.reference, rows, cfg))).cpu()
    rewards = token_rewards(rewards.flatten(), mask, penalty)
    if models.critic is None:
        return {"advantages": reinforce_advantages(rewards, mask)}

    values = padded(score_rows(models.critic, rows, cfg)).cpu()
    advantages, returns = gae(rewards, values, mask, gamma=cfg.gamma, lam=cfg.lam)
    return {"advantages": whiten(advantages, mask), "old_values": values, "returns": returns}
