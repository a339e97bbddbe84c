"""The advantages of Reinforce++ and PPO, which ZeroTIR uses in place of GRPO's.

The policy loss stays that of grpo_tcr.py. What changes is what a reward is compared with:

    GRPO                    the group's mean, in units of the group's std
    Reinforce++             the mean over all tokens of the batch, in units of their std
    Reinforce++ baseline    the group's mean first, then as Reinforce++
    PPO                     what a critic expected before each token, then as Reinforce++

Tensors are (B, T), and `mask` is 1 where the model wrote the token.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from nanotir.packing import Row, micro_batches
from nanotir.ranks import sum_over_ranks
from nanotir.recipes import Config
from nanotir.rl.models import Models, score_rows


def add_token_advantages(models: Models, rows: list[Row], rewards: Tensor, cfg: Config) -> None:
    """Give the rows their advantages from the (P, G) rewards, by the method of --advantage.

    Each episode goes through the formulas by itself, as a (1, T) tensor. One table of a whole step
    would be mostly padding, since its longest episode is several times the average.

    A void episode has the reward NaN and an empty mask, so none of its tokens takes part.
    """
    if not rows:
        return
    masks = [_tensor(row["mask"]).bool() for row in rows]

    if cfg.advantage == "reinforce-baseline":
        first = rewards.isnan().int().argmin(dim=1, keepdim=True)  # of each group, that has one
        rewards = rewards - rewards.gather(1, first)  # makes equal rewards 0, as in grpo_tcr.py
        rewards = rewards - rewards.nanmean(dim=1, keepdim=True)
    rewards_by_token = list(map(token_rewards, rewards.reshape(-1, 1), masks))
    if models.reference is not None:  # the KL is taken from each token's reward
        for index, reference_logprobs in enumerate(score_rows(models.reference, rows, cfg)):
            gaps = _tensor(rows[index]["sampler_logprobs"]) - _tensor(reference_logprobs)
            rewards_by_token[index] -= cfg.kl_coef * gaps * masks[index]

    if models.critic is None:
        advantages = [rewards_to_go(row_rewards) for row_rewards in rewards_by_token]
    else:
        advantages = []
        for index, values in enumerate(score_rows(models.critic, rows, cfg)):
            row_advantages, returns = gae(
                rewards_by_token[index], _tensor(values), masks[index], gamma=cfg.gamma, lam=cfg.lam
            )
            advantages.append(row_advantages)
            rows[index]["old_values"] = values
            rows[index]["returns"] = returns[0].tolist()

    # Only the whitening looks at all episodes, so for that they are laid end to end.
    whitened = whiten(torch.cat(advantages, dim=1), torch.cat(masks, dim=1))[0]
    lengths = [len(row["tokens"]) for row in rows]
    for row, row_advantages in zip(rows, whitened.split(lengths), strict=True):
        row["advantages"] = row_advantages.tolist()


def update_critic(models: Models, rows: list[Row], step: int, cfg: Config) -> float:
    """Take the critic's optimizer step on a minibatch, and return its loss.

    During --critic-warmup this also drops the policy's gradient, so that the policy stays as it is.
    """
    assert models.critic is not None
    total_tokens = sum(sum(row["mask"]) for row in rows)
    total_loss = 0.0
    for micro in micro_batches(rows, cfg.micro_batch_tokens):
        values, _ = models.critic.score(micro.batch)
        loss = value_loss(
            values,
            old_values=micro.column("old_values"),
            returns=micro.column("returns"),
            mask=micro.batch.mask,
            clip_low=cfg.clip_low,
            clip_high=cfg.clip_high,
            total_tokens=total_tokens,
        )
        models.critic.backward(loss)
        total_loss += loss.item()
    # A stop takes effect only between micro-batches, so both optimizers step or neither does.
    models.critic.step(cfg.critic_lr, cfg.max_grad_norm)
    if step <= cfg.critic_warmup:  # a new critic's advantages are noise, so the policy waits
        models.policy.model.zero_grad()
    return sum_over_ranks(total_loss)


def token_rewards(rewards: Tensor, mask: Tensor) -> Tensor:
    """Put each episode's reward (B,) on the model's last token."""
    mask = mask.bool()
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return rewards[:, None] * is_last


def rewards_to_go(rewards: Tensor) -> Tensor:
    """Give each token the sum of the token rewards from there on."""
    return rewards.flip(1).cumsum(1).flip(1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Shift and scale the values, so that over all the model's tokens the mean is 0 and std 1."""
    mask = mask.bool()
    whitened = torch.zeros_like(values)
    if mask.any():
        chosen = values[mask]
        chosen = chosen - chosen[0]  # makes equal values exactly 0, as in grpo_tcr.py
        std = chosen.var(correction=0).clamp(min=1e-8).sqrt()
        whitened[mask] = (chosen - chosen.mean()) / std
    return whitened


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Return PPO's generalized advantage estimates A, and the critic's targets A + V.

        A_t = r_t + gamma V_t' - V_t + gamma lam A_t'

    t' is the model's next token. Tool output is stepped over: starting afresh at it would keep
    the reward from ever reaching the call.
    """
    mask = mask.bool()
    advantages = torch.zeros_like(values)
    for row, is_model_token in enumerate(mask):
        value = values[row, is_model_token]  # V_t
        next_value = nn.functional.pad(value, (0, 1))[1:]  # V_t', and 0 after the last token
        surprises = rewards[row, is_model_token] + gamma * next_value - value
        advantages[row, is_model_token] = _discounted_sums(surprises, gamma * lam)
    return advantages, torch.where(mask, advantages + values, 0)


def _discounted_sums(terms: Tensor, discount: float) -> Tensor:
    """Return x_t + discount x_(t+1) + discount^2 x_(t+2) + ... for each t."""
    sums = accumulate(reversed(terms.tolist()), lambda later, term: term + discount * later)
    return terms.new_tensor(list(sums)[::-1])


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    total_tokens: int,  # of the whole update, as in policy_loss
) -> Tensor:
    """Return the critic's squared error, clipped as the policy's loss is.

    loss = 1/N * sum of max((V - return)^2, (V_old + clip(V - V_old, -low, high) - return)^2) / 2
    """
    mask = mask.bool()
    values = values[mask]
    old_values = old_values[mask]
    returns = returns[mask]
    clipped_values = old_values + (values - old_values).clamp(-clip_low, clip_high)
    losses = torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2) / 2
    return losses.sum() / max(1, total_tokens)


def _tensor(numbers: Sequence[float]) -> Tensor:
    """Turn one field of a row into a (1, T) tensor. numpy reads a list far faster than torch."""
    return torch.from_numpy(np.array([numbers], dtype=np.float32))
