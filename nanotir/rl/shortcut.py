"""Find the rows that an update can leave out, without knowing what the loss is.

In a group whose rewards are equal, every advantage is 0. GRPO's loss then has no gradient, and the
model need not run. But a KL term, or one that you have added, may have one. So we try it out:
train.py's own `backward` runs on those rows, with random numbers in place of the model's log-probs.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanotir.packing import Batch, Row
from nanotir.ranks import gather
from nanotir.recipes import Config
from nanotir.rl.models import Models

_LOWEST_LOGPROB = -12.0


def mark_idle_rows(
    backward: Callable[[Models, list[Row], Config], Any],
    models: Models,
    rows: list[Row],
    cfg: Config,
) -> None:
    """Set "is_idle" in each row: it has no advantage, and the loss gives such rows no gradient."""
    generator = torch.Generator().manual_seed(0)
    scores: list[Tensor] = []
    needs_model: list[bool] = []

    def score(batch: Batch, temperature: float = 1.0, with_entropy: bool = False) -> Any:
        needs_model.append(with_entropy)
        draws = torch.rand(batch.mask.shape, generator=generator).to(batch.mask.device)
        scores.append((_LOWEST_LOGPROB * draws * batch.mask).requires_grad_())
        return scores[-1], -scores[-1]

    def differentiate(loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, scores, materialize_grads=True)
        needs_model.extend(bool(gradient.any()) for gradient in gradients)
        scores.clear()

    stand_in: Any = copy.copy(models.policy)
    stand_in.score, stand_in.backward = score, differentiate
    for row in rows:
        row["is_idle"] = any(row["advantages"])  # for the trial, leave out all the others
    backward(replace(models, policy=stand_in, reference=stand_in), rows, cfg)

    may_skip = not any(gather(any(needs_model)))
    for row in rows:
        row["is_idle"] = may_skip and not any(row["advantages"])


def without_idle(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row.get("is_idle")]
