"""The models of an RL run: the policy, and for some recipes a reference model or a critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from nanotir.packing import Row, micro_batches
from nanotir.policy import LoraPolicy, Policy
from nanotir.policy.scorer import Scorer
from nanotir.ranks import compute_dtype, gather
from nanotir.recipes import Config


class _ValueScorer(Scorer):
    def __init__(self, model: Any) -> None:
        head = nn.Linear(model.config.get_text_config().hidden_size, 1, bias=False)
        nn.init.zeros_(head.weight)  # the same on every rank, and no opinion yet
        model.set_output_embeddings(head)
        super().__init__(model)

    def read_out(self, states: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        values = self.model.get_output_embeddings()(states).float()[:, 0]
        return values, torch.zeros_like(values)


class Critic(Policy):
    """The same model with one output. Its `score` is the value of the state before each token."""

    scorer_type = _ValueScorer
    _name = "critic"
    _lr_flags = "--critic-lr"


@dataclass(frozen=True)
class Models:
    """The models of an RL run. The default recipe has only the policy."""

    policy: Policy
    reference: Policy | None = None  # the model as it was when RL began, for --kl-coef
    critic: Critic | None = None  # predicts the reward, for PPO


def load_policy(model: str, cfg: Config) -> Policy:
    settings = (model, compute_dtype(cfg.dtype), cfg.weight_decay, cfg.gradient_checkpointing)
    try:
        if cfg.lora_rank:
            return LoraPolicy(*settings, compile=cfg.compile, lora_rank=cfg.lora_rank)
        return Policy(*settings, compile=cfg.compile)
    except SafetensorError as error:
        raise ValueError(f"the weights in {model} are damaged ({error}). Restore them.") from None


def load_models(policy: Policy, start: str, cfg: Config) -> Models:
    """Load the reference and the critic, if the recipe uses them.

    `start` is the folder of the model that RL begins with: the SFT model, if there was SFT.
    """
    settings = (start, compute_dtype(cfg.dtype), cfg.weight_decay, cfg.gradient_checkpointing)
    reference = None
    critic = None
    if cfg.kl_coef and isinstance(policy, LoraPolicy):
        # With LoRA, RL changes only a small adapter. Switch it off, and the start is still there.
        reference = policy.without_adapter()
    elif cfg.kl_coef:
        reference = Policy(*settings, compile=cfg.compile)
    if cfg.advantage == "ppo":
        critic = Critic(*settings, compile=cfg.compile)
    return Models(policy, reference, critic)


@torch.no_grad()
def score_rows(model: Policy, rows: Sequence[Row], cfg: Config) -> list[list[float]]:
    """Return each token's log-prob under a policy, or its value under a critic, on every rank."""
    scored_here = {}  # arrays with no padding, since they go to every other rank
    for micro in micro_batches(rows, cfg.micro_batch_tokens, has_kl=cfg.kl_in_loss > 0):
        scores, _ = model.score(micro.batch, cfg.temperature)
        if micro.batch.mask.any():  # a rank that is left over has only repeated a batch
            for index, padded_scores in zip(micro.indices, scores.cpu().numpy(), strict=True):
                scored_here[index] = padded_scores[: len(rows[index]["tokens"])].copy()

    all_scores = [[0.0] * len(row["tokens"]) for row in rows]
    for scored in gather(scored_here):
        for index, row_scores in scored.items():
            all_scores[index] = row_scores.tolist()
    return all_scores
