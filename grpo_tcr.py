"""grpo_tcr.py: advantages and the clipped loss, as pure tensor functions.

GRPO needs no critic. It samples a group of episodes for each problem, and makes those that beat
their group's mean reward more likely. DemyAgent's "TCR" names three choices:

    T   a token-level loss: every token counts the same, whatever the length of its episode
    C   clip-higher: the ratio may rise further than it may fall, which keeps entropy up
    R   overlong reward shaping: that one is a term of the reward, so it is not in this file

Its two rivals in the paper are the same loss with other inputs. GRPO-T has a symmetric clip and a
KL term. GRPO-SCR has one ratio for each episode: see `episode_means`.

Imports: torch.
"""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor) -> Tensor:
    """A = (R - mean) / (std + 1e-6) within each row of (groups, samples), with the sample std."""
    # Subtracting one member first makes equal rewards exactly 0. A mean of equal floats can be
    # off by a rounding error, which the tiny std would blow up into a real advantage.
    shifted = (rewards - rewards[:, :1]).to(torch.promote_types(rewards.dtype, torch.float32))
    if rewards.shape[1] == 1:
        return shifted
    return (shifted - shifted.mean(1, keepdim=True)) / (shifted.std(1, keepdim=True) + 1e-6)


def policy_loss(
    logprobs: Tensor,  # (B, T) from the weights being trained
    old_logprobs: Tensor,  # (B, T) from the weights that sampled
    advantages: Tensor,  # (B,) or (B, T)
    mask: Tensor,  # (B, T) 1 where the model wrote the token
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    dual_clip: float | None = 10.0,
    ref_logprobs: Tensor | None = None,  # (B, T) from the frozen model, for the KL term
    kl_coef: float = 0.0,
    total_tokens: int | None = None,
    sampler_logprobs: Tensor | None = None,  # (B, T) if old_logprobs are the trainer's own
    max_weight: float = 2.0,
) -> tuple[Tensor, dict[str, float]]:
    """L = 1/N sum_t [max(-A r, -A clip(r, 1 - low, 1 + high)) + kl_coef KL],  r = pi / pi_old

    N is the mask's sum. For a micro-batch, pass the whole update's as `total_tokens`: the losses
    and stats of the micro-batches then add up to those of the update, however it is cut.

    The sampler rounds differently from the trainer, so it drew from a slightly different policy.
    With `sampler_logprobs`, each max(...) is weighted by min(pi_old / pi_sampler, max_weight).
    """
    mask = mask.bool()
    if advantages.dim() == 1:
        advantages = advantages[:, None]
    # Select before exp: an inf or NaN that is masked afterwards would still poison the gradient.
    logp, advantage = logprobs[mask], advantages.expand_as(mask)[mask]  # (tokens,)
    ratio = (logp - old_logprobs[mask]).clamp(-20, 20).exp()

    plain = -advantage * ratio
    loss = torch.maximum(plain, -advantage * ratio.clamp(1 - clip_low, 1 + clip_high))
    if dual_clip is not None:  # with A < 0 the clip above leaves a large ratio unbounded
        loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * dual_clip), loss)

    count = max(1, len(logp) if total_tokens is None else total_tokens)
    stats = {"clip_fraction": int((loss != plain).sum()) / count, "kl": 0.0}
    if sampler_logprobs is not None:
        loss = loss * (old_logprobs[mask] - sampler_logprobs[mask]).exp().clamp(max=max_weight)
    if ref_logprobs is not None:
        gap = (ref_logprobs[mask] - logp).clamp(-20, 20)
        kl = (gap.exp() - gap - 1).clamp(max=10)  # estimates KL(pi || ref), and is never negative
        loss = loss + kl_coef * kl
        stats["kl"] = kl.sum().item() / count
    elif kl_coef:
        raise ValueError("kl_coef is above 0, so pass the frozen model's ref_logprobs too.")
    return loss.sum() / count, stats


def episode_means(values: Tensor, mask: Tensor) -> Tensor:
    """(B, T) -> (B, 1), which makes each episode one "token".

    Pass every tensor of `policy_loss` through this, the mask too, for the sequence-level loss:
    the ratio becomes exp(mean log-ratio), and N counts episodes.
    """
    mask = mask.bool()
    return torch.where(mask, values, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(1)
