"""policy.py: the model under training. Pack tokens into a `Batch`, score them, step, save.

Sequences are packed end to end in one row, so no compute goes to padding:

    tokens      a0 a1 a2 a3 | b0 b1 b2
    positions   0  1  2  3  | 0  1  2      transformers starts a new sequence at each 0
    mask        0  0  1  1  | 0  1  1      only these tokens are scored

The weights stay in float32 even when the compute is bfloat16, whose 8 bits of precision would
round a typical RL update away.

Imports: torch and transformers.
"""

import copy
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Every field is (1, T)."""

    tokens: Tensor
    positions: Tensor
    mask: Tensor  # True where the model wrote the token
    owner: Tensor  # which of the sequences given to `pack` the token comes from

    def per_token(self, values: Sequence[Sequence[float]]) -> Tensor:
        """Lay out a list of values for each sequence in the way that its tokens are laid out."""
        owners = self.owner.unique_consecutive().tolist()
        row = [value for owner in owners for value in values[owner]]
        return torch.tensor([row], device=self.tokens.device)


def pack(sequences: Sequence[tuple[list[int], list[int]]], max_tokens: int) -> Iterator[Batch]:
    """Pack (tokens, mask) pairs into batches of up to `max_tokens`. A longer one goes alone."""
    rows: list[tuple[int, int, int, int]] = []
    for owner, (tokens, mask) in enumerate(sequences):
        if rows and len(rows) + len(tokens) > max_tokens:
            yield _batch(rows)
            rows = []
        rows += [(token, at, mask[at], owner) for at, token in enumerate(tokens)]
    if rows:
        yield _batch(rows)


def _batch(rows: list[tuple[int, int, int, int]]) -> Batch:
    tokens, positions, mask, owner = torch.tensor(rows, device=best_device()).T[:, None]
    return Batch(
        tokens, positions, mask.bool() & (positions > 0), owner
    )  # nothing predicts token 0


class Policy:
    def __init__(self, model: str, dtype: torch.dtype, weight_decay: float = 0.0) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.model.to(best_device()).eval()  # dropout would make the ratio differ from 1
        self._dtype, self._weight_decay = dtype, weight_decay
        self.reset_optimizer()

    def reset_optimizer(self, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=betas, weight_decay=self._weight_decay, fused=True
        )

    def score(self, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each token's log-prob, and the entropy it was drawn from. (1, T), 0 where masked out."""
        scored = batch.mask[0].nonzero()[:, 0]  # (N,)
        low_precision = self._dtype != torch.float32
        with torch.autocast(best_device(), self._dtype, enabled=low_precision):
            logits = self.model(
                input_ids=batch.tokens,
                position_ids=batch.positions,
                logits_to_keep=scored - 1,  # the logits at t - 1 predict token t
                use_cache=False,  # with a cache, transformers would not keep the sequences apart
            ).logits[0]
        all_logprobs = (logits.float() / temperature).log_softmax(-1)  # (N, vocabulary)
        logprobs = all_logprobs.gather(1, batch.tokens[0, scored, None])[:, 0]
        with torch.no_grad():
            entropy = -torch.linalg.vecdot(all_logprobs.exp(), all_logprobs)
        zeros = torch.zeros_like(batch.mask, dtype=torch.float32)
        return zeros.masked_scatter(batch.mask, logprobs), zeros.masked_scatter(batch.mask, entropy)

    def step(self, lr: float, max_grad_norm: float) -> float:
        """Apply the gradients that have built up, and return their norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(
            self.model.parameters(), max_grad_norm, error_if_nonfinite=True
        )
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm)

    def frozen_copy(self) -> "Policy":
        """The model as it is now, to score with but never to train."""
        frozen = copy.deepcopy(self)
        frozen.model.requires_grad_(False)
        return frozen

    def weights(self) -> Iterable[tuple[str, Tensor]]:
        return ((name, weight.detach()) for name, weight in self.model.named_parameters())

    def save(self, folder: Path, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        """Write a plain Hugging Face folder, whose `generate` stops where our turns do."""
        partial = folder.with_name(folder.name + ".partial")  # so that `folder` is whole or absent
        self.model.generation_config = GenerationConfig(
            eos_token_id=list(stop_ids), pad_token_id=tokenizer.pad_token_id
        )
        self.model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        partial.rename(folder)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def compute_dtype(name: str) -> torch.dtype:
    """The dtype called `name`. "auto" is bfloat16 unless the hardware would have to emulate it."""
    if name != "auto":
        return getattr(torch, name)
    if best_device() == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def check_model(model: str, episode_tokens: int = 0) -> int:
    """Refuse what cannot work, before any weights are loaded. Returns the context length."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("nanotir runs in one process. Use accelerate launch --num_processes 1.")
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the Hub client has an error type for each way to fail
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the model {model!r}. Pass --model a Hub id or a model folder. ({cause})"
        ) from None
    context = getattr(config, "max_position_embeddings", sys.maxsize)
    if episode_tokens > context:
        raise ValueError(
            f"{model} has a context of {context} tokens, but an episode may take {episode_tokens}. "
            "Lower --max-prompt-tokens or --max-response-tokens."
        )
    return context
