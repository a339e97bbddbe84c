"""Two variants of the loss, for DemyAgent's rivals of GRPO-TCR: GRPO-T and GRPO-SCR."""

import torch
from torch import Tensor

from nanotir.grpo_tcr import policy_loss
from nanotir.packing import MicroBatch, Row
from nanotir.recipes import Config
from nanotir.rl.models import Models


@torch.no_grad()
def reference_logprobs(models: Models, micro: MicroBatch, cfg: Config) -> Tensor | None:
    """For --kl-coef: score a micro-batch under the model that RL began with."""
    if models.reference is None or cfg.kl_in_loss == 0:
        return None
    logprobs, _ = models.reference.score(micro.batch, cfg.temperature)
    return logprobs


def sequence_loss(
    logprobs: Tensor, old_logprobs: Tensor, micro: MicroBatch, all_rows: list[Row], cfg: Config
) -> tuple[Tensor, dict[str, float]]:
    """For --sequence-ratio: treat each episode as one token, whose log-prob is its mean."""
    mask = micro.batch.mask
    return policy_loss(
        logprobs=episode_means(logprobs, mask),
        old_logprobs=episode_means(old_logprobs, mask),
        advantages=episode_means(micro.column("advantages"), mask),
        mask=mask.any(dim=1, keepdim=True),
        clip_low=cfg.clip_low,
        clip_high=cfg.clip_high,
        dual_clip=cfg.dual_clip,
        total_tokens=sum(any(row["mask"]) for row in all_rows),
        sampler_logprobs=episode_means(micro.column("sampler_logprobs"), mask),
        max_weight=cfg.max_importance_weight,
    )


def episode_means(values: Tensor, mask: Tensor) -> Tensor:
    """Average over the model's tokens of each episode. (B, T) -> (B, 1)."""
    mask = mask.bool()
    sums = torch.where(mask, values, 0).sum(dim=1, keepdim=True)
    return sums / mask.sum(dim=1, keepdim=True).clamp(min=1)
