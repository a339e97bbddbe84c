"""The models of an RL run: the policy, and for some recipes a reference model or a critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nanotir.chat import Chat
from nanotir.hardware import compute_dtype
from nanotir.model_checks import naming_damaged_weights
from nanotir.packing import Row, make_batch, micro_batches
from nanotir.policy import LoraPolicy, Policy
from nanotir.policy.scorer import Scorer
from nanotir.ranks import gather
from nanotir.recipes import Config


class _ValueScorer(Scorer):
    """The critic's forward pass, whose output layer gives one value in place of the logits."""

    def __init__(self, model: Any) -> None:
        head = nn.Linear(model.config.get_text_config().hidden_size, 1, bias=False)
        nn.init.zeros_(head.weight)  # the same on every rank, and no opinion yet
        model.set_output_embeddings(head)
        super().__init__(model)

    def read_out(self, states: Tensor, *_: Any) -> tuple[Tensor, None]:
        return self.model.get_output_embeddings()(states).float()[:, 0], None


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
    """Load the model that is to be trained, with a LoRA adapter if `cfg` asks for one."""
    settings = (model, compute_dtype(cfg.dtype), cfg.weight_decay, cfg.gradient_checkpointing)
    with naming_damaged_weights(model):
        if cfg.lora_rank:
            return LoraPolicy(*settings, compile=cfg.compile, lora_rank=cfg.lora_rank)
        return Policy(*settings, compile=cfg.compile)


@torch.no_grad()
def check_can_stop(policy: Policy, chat: Chat) -> None:
    """Refuse LoRA if the frozen output layer cannot tell the end token from some other tokens.

    In a base model, the tokens that pretraining never saw have all but the same output weights.
    """
    if not isinstance(policy, LoraPolicy):
        return
    turns = [{"role": "user", "content": "What is 1 + 1?"}, {"role": "assistant", "content": "2."}]
    tokens, mask = chat.encode(turns)
    weight = policy.model.get_output_embeddings().weight
    distances = torch.cat([(part - weight[tokens[-1]]).norm(dim=1) for part in weight.split(4096)])
    twins = (distances < 0.1 * weight[tokens[-1]].norm()).nonzero().flatten().tolist()
    # Score a few of them in the end token's place. A model that has learnt it prefers it by far.
    others = [twin for twin in twins if twin not in chat.stop_ids][:8]
    rows = [Row(tokens=[*tokens[:-1], last], mask=mask) for last in (tokens[-1], *others)]
    if not others:
        return
    logprobs, _ = policy.score(make_batch(rows))
    end_tokens_share = logprobs[:, -1].softmax(dim=0)[0]
    if end_tokens_share < 0.9:
        raise ValueError(
            f"this model was never trained on {chat.decode(tokens[-1:])}, which ends a turn, and "
            "LoRA cannot teach it. Pass --plain-dialogue or --lora-rank None."
        )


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
    for micro in micro_batches(rows, cfg.micro_batch_tokens):
        scores, _ = model.score(micro.batch, cfg.temperature)
        if micro.batch.mask.any():  # a rank that is left over has only repeated a batch
            for index, padded_scores in zip(micro.indices, scores.cpu().numpy(), strict=True):
                scored_here[index] = padded_scores[: len(rows[index]["tokens"])].copy()

    all_scores = [[0.0] * len(row["tokens"]) for row in rows]
    for scored in gather(scored_here):
        for index, row_scores in scored.items():
            all_scores[index] = row_scores.tolist()
    return all_scores
