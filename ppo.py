"""ppo.py: the advantages of Reinforce++ and PPO, which ZeroTIR uses in place of GRPO's.

The policy loss stays that of grpo_tcr.py. What changes is what a reward is compared with:

    GRPO                    the group's mean, in units of the group's std
    Reinforce++             the mean over all tokens of the batch, in units of their std
    Reinforce++ baseline    the group's mean first, then as Reinforce++
    PPO                     what a critic expected before each token, then as Reinforce++

Tensors are (B, T), and `mask` is 1 where the model wrote the token.

Imports: policy.py, since the critic is sharded, stepped and saved as the policy is.
"""

from typing import Any

import torch
from torch import Tensor, nn

from policy import Policy, Scorer


def token_rewards(rewards: Tensor, mask: Tensor, penalty: Tensor | float = 0.0) -> Tensor:
    """Each episode's reward (B,) on the model's last token, less `penalty` on each of its own."""
    mask = mask.bool()
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return torch.where(mask, rewards[:, None] * is_last - penalty, 0)


def reinforce_advantages(rewards: Tensor, mask: Tensor) -> Tensor:
    """A_t = the sum of the token rewards from t on, whitened."""
    return whiten(rewards.flip(1).cumsum(1).flip(1), mask)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """(A - mean) / sqrt(max(var, 1e-8)) over all the model's tokens, with the population var."""
    mask, whitened = mask.bool(), torch.zeros_like(values)
    if mask.any():
        own = values[mask] - values[mask][0]  # makes equal values exactly 0, as in grpo_tcr.py
        whitened[mask] = (own - own.mean()) / own.var(correction=0).clamp(min=1e-8).sqrt()
    return whitened


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """A_t = r_t + gamma V_t' - V_t + gamma lam A_t'. Returns A, and the critic's targets A + V.

    t' is the model's next token. Tool output is stepped over: starting afresh at it would keep
    the reward from ever reaching the call.
    """
    mask, advantages = mask.bool(), torch.zeros_like(values)
    next_value = next_advantage = values.new_zeros(len(values))  # (B,)
    for t in reversed(range(values.shape[1])):
        advantage = rewards[:, t] + gamma * next_value - values[:, t] + gamma * lam * next_advantage
        advantages[:, t] = torch.where(mask[:, t], advantage, 0)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        next_advantage = torch.where(mask[:, t], advantage, next_advantage)
    return advantages, torch.where(mask, advantages + values, 0)


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    total_tokens: int | None = None,  # of the whole update, as in policy_loss
) -> Tensor:
    """L = 1/N sum_t max((V - T)^2, (V_old + clip(V - V_old, -low, high) - T)^2) / 2"""
    value, old, target = (tensor[mask.bool()] for tensor in (values, old_values, returns))
    clipped = old + (value - old).clamp(-clip_low, clip_high)
    loss = torch.maximum((value - target) ** 2, (clipped - target) ** 2) / 2
    return loss.sum() / max(1, len(value) if total_tokens is None else total_tokens)


class _ValueScorer(Scorer):
    def __init__(self, model: Any) -> None:
        head = nn.Linear(model.config.hidden_size, 1, bias=False)
        nn.init.zeros_(head.weight)  # the same on every rank, and no opinion yet
        model.set_output_embeddings(head)
        super().__init__(model)

    def read_out(self, states: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        values = self.model.get_output_embeddings()(states).float()[:, 0]
        return values, torch.zeros_like(values)


class Critic(Policy):
    """The same model with one output. Its `score` is the value of the state before each token."""

    scorer_type = _ValueScorer
