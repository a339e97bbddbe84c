"""grpo_tcr.py: from rewards and logits to a loss. These are pure tensor functions.

No one tells the model which of its tokens were good: an episode gets one reward. GRPO (group
relative policy optimization) compares it with the rewards of the other episodes of that problem.
All the model's tokens in a better episode are made more likely, and in a worse one less likely.

DemyAgent's recipe, GRPO-TCR, is named for three choices:

    Token-level loss   every token counts the same, whatever the length of its episode
    Clip-higher        a good token gets no gradient if the step's earlier updates have raised its
                       probability by 28%. A bad token gets none if they have lowered it by 20%
    Reward shaping     overlong episodes are penalised, which is in reward.py

Shapes: P problems with G episodes each; a batch of B episodes, padded to T tokens.
"""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor) -> Tensor:
    """Measure each reward against its group: A = (reward - mean) / std. (P, G) -> (P, G).

        rewards [1, -1, -1, -1]   ->   [1.5, -0.5, -0.5, -0.5]   (the variance divides by G - 1)
        rewards [1,  1,  1,  1]   ->   [0, 0, 0, 0], so this group teaches nothing

    To try another advantage, change this function. Nothing else depends on its formula.
    """
    if rewards.dtype != torch.float64:
        rewards = rewards.float()
    if len(rewards) == 0 or rewards.shape[1] <= 1:  # there is nothing to compare
        return torch.zeros_like(rewards)
    if rewards.isnan().any():  # NaN means no reward, as when your own reward function has failed
        return _advantages_without_nan(rewards)

    # Subtracting each group's first reward does not change A. It only guards against rounding:
    # equal rewards become exactly 0, so no tiny error is left to be divided by a tiny std.
    shifted = rewards - rewards[:, :1]
    mean = shifted.mean(dim=1, keepdim=True)
    std = shifted.std(dim=1, keepdim=True)
    return (shifted - mean) / (std + 1e-6)


def token_logprobs(
    logits: Tensor, tokens: Tensor, temperature: float, with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return each token's log-prob, and if asked the entropy at it. (M, vocabulary), (M,) -> (M,).

    `logits[i]` is the model's output one position before `tokens[i]`. `policy.score` lines the two
    up, and calls this on a few hundred of the model's tokens at a time, because logits are large.
    """
    logits = logits.float()
    if temperature != 1:  # the sampler divided by it, so we must too
        logits = logits / temperature
    all_logprobs = logits.log_softmax(dim=-1)
    del logits  # frees their memory
    logprobs = all_logprobs.gather(dim=1, index=tokens[:, None])[:, 0]
    if not with_entropy:  # it would cost another pass over the vocabulary
        return logprobs, None
    return logprobs, -(all_logprobs.exp() * all_logprobs).sum(dim=-1)


# Why a ratio? The plain policy gradient gives a token the loss -A * log p, where p is its
# probability. That is right only on-policy: for the very weights that sampled the token. But a step
# makes several updates, so its later minibatches meet weights that have moved. Importance sampling
# corrects for that. We keep each token's "old" probability, and use the loss -A * r, with the ratio
#
#     r = p / p_old
#
# p_old is a constant, so ∇r = r * ∇log p. Until the weights move, r is 1, and both losses have the
# same gradient. Once they move, a token that is now twice as likely has r = 2, and counts twice.
#
# Why a clip? -A * r falls without end as a good token's r grows, so a few lucky episodes could drag
# the policy far. Each token is trained on once, but earlier updates, on other episodes, move the
# weights and so its r. If r has already gone far in the direction of A, the token gets no gradient:
#
#     A > 0   the token is pushed up,   unless r is already above 1 + clip_high = 1.28
#     A < 0   the token is pushed down, unless r is already below 1 - clip_low  = 0.8
#
# In a step's first update r is 1, up to rounding, so the clip acts only from the second update on.
# The sign of A decides which limit applies: a good token whose r has fallen is still pushed up.
# And the clip only removes a gradient, so it cannot stop one update from overshooting the limits.
#
# Why is the upper limit 1.28 rather than 1.2? A likely token never meets it: from p_old = 0.9, r
# is at most 1 / 0.9. So the limit holds back only less likely tokens. Raising it lets a rare good
# token grow faster, which keeps the model trying new things.
#
# Why a dual clip? A bad token that has become far more likely has a huge loss, which could swamp
# the update. So with A < 0, the gradient also stops once r is above dual_clip = 10.


def policy_loss(
    logprobs: Tensor,  # (B, T) log p of each token, from the weights being trained
    old_logprobs: Tensor,  # (B, T) log p_old, from the weights at the step's start
    advantages: Tensor,  # (B,) for each episode, or (B, T) for each token
    mask: Tensor,  # (B, T) 1 where the model wrote the token
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    dual_clip: float | None = 10.0,
    total_tokens: int | None = None,  # N; train.py passes the count for the whole minibatch
    sampler_logprobs: Tensor | None = None,  # (B, T) as the sampler reported them
    max_weight: float = 2.0,
    ref_logprobs: Tensor | None = None,  # (B, T) for the KL term, which GRPO-TCR does not use
    kl_coef: float = 0.0,
) -> tuple[Tensor, dict[str, float]]:
    """Return the loss, and some numbers for the log. The sum is over the model's own tokens:

    loss = 1/N * sum of w * max(-A * r, -A * clip(r, 1 - clip_low, 1 + clip_high))

    Where A < 0, the dual clip also caps the max at -A * dual_clip. The importance weight w is
    min(p_old / p_sampler, max_weight).
    """
    # Keep only the model's tokens, so that no others get a gradient. (B, T) -> (tokens,)
    mask = mask.bool()
    if advantages.dim() == 1:
        advantages = advantages[:, None]
    advantages = advantages.expand_as(mask)[mask]
    logprobs = logprobs[mask]
    old_logprobs = old_logprobs[mask]

    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()  # this clamp only prevents overflow
    clipped_ratio = ratio.clamp(1 - clip_low, 1 + clip_high)  # has no gradient outside its range
    unclipped_losses = -advantages * ratio
    # Take the worse of the two losses. Where that is the clipped one, the gradient is 0.
    losses = torch.maximum(unclipped_losses, -advantages * clipped_ratio)
    if dual_clip is not None:
        capped_losses = torch.minimum(losses, -advantages * dual_clip)
        losses = torch.where(advantages < 0, capped_losses, losses)

    # Any number in `stats` is logged and plotted. Give a mean over this micro-batch's tokens.
    stats = {"clip_fraction": (losses != unclipped_losses).float().mean().item(), "kl": 0.0}

    # The sampler drew the tokens. If the trainer recomputed p_old, that differs a little from
    # p_sampler, and the weight w corrects for it. If p_old came from the sampler, w is 1.
    if sampler_logprobs is not None:
        importance = (old_logprobs - sampler_logprobs[mask]).exp()  # w = p_old / p_sampler
        losses = losses * importance.clamp(max=max_weight)

    # With --kl-coef: penalise the KL divergence from a frozen copy of the model that RL began with.
    if ref_logprobs is not None:
        kl = _kl_estimate(logprobs, ref_logprobs[mask])
        losses = losses + kl_coef * kl
        stats["kl"] = kl.mean().item()
    elif kl_coef:
        raise ValueError("kl_coef is above 0, so pass the frozen model's ref_logprobs too.")

    if total_tokens is None:  # then this batch is the whole update
        total_tokens = len(losses)
    return losses.sum() / max(1, total_tokens), stats


def _advantages_without_nan(rewards: Tensor) -> Tensor:
    """Compare only the episodes that have a reward. The others get an advantage of 0."""
    advantages = torch.zeros_like(rewards)
    for group, has_reward in enumerate(~rewards.isnan()):
        advantages[group, has_reward] = group_advantages(rewards[group, has_reward][None])[0]
    return advantages


def _kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Estimate the KL divergence at each token: 0 where the models agree, and more elsewhere."""
    gap = (ref_logprobs - logprobs).clamp(-20, 20)
    return (gap.exp() - gap - 1).clamp(max=10)
