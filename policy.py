"""policy.py: the model under training. Pack tokens into a `Batch`, score them, step, save.

The episodes of a group begin alike, so a batch holds each distinct prefix once, as a tree laid out
in one row. A token attends to its ancestors only, and scores as if its sequence were alone:

    sequences   A B C D        row         A B C D E      nodes   0 1 2 3
                A B E          positions   0 1 2 3 2              0 1 4

The weights stay in float32 even when the compute is bfloat16, whose 8 bits of precision would
round a typical RL update away.

Imports: torch and transformers; psutil to count cores.
"""

import copy
import ctypes
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig


@dataclass(frozen=True)
class Batch:
    """One micro-batch: B sequences of up to T tokens, which share N distinct prefixes."""

    tokens: Tensor  # (N,) the row
    positions: Tensor  # (N,)
    attention: Tensor | None  # (1, 1, N, N) 0 at a token's ancestors, else -inf; None if B is 1
    nodes: Tensor  # (B, T) where each token of each sequence is in the row
    mask: Tensor  # (B, T) True where the model wrote the token
    span: slice  # which of the sequences given to `pack` these are


def pack(sequences: Sequence[tuple[list[int], list[int]]], max_tokens: int) -> Iterator[Batch]:
    """Pack (tokens, mask) pairs, in order, into rows of up to `max_tokens`, or one longer pair."""
    start = 0
    while start < len(sequences):
        tree: dict[tuple[int, int], int] = {}  # (node of the token before, token) -> node
        paths: list[list[int]] = []
        for tokens, _ in sequences[start:]:
            path = [-1]
            for token in tokens:
                path.append(tree.setdefault((path[-1], token), len(tree)))
            if paths and len(tree) > max_tokens:
                break
            paths.append(path[1:])
        span = slice(start, start + len(paths))
        yield _batch([token for _, token in tree], paths, [m for _, m in sequences[span]], span)
        start = span.stop


def _batch(row: list[int], paths: list[list[int]], masks: list[list[int]], span: slice) -> Batch:
    size = max(path[-1] for path in paths) + 1  # leaves out the sequence that did not fit
    with torch.device(best_device()):
        positions, in_sequence = torch.zeros(size, dtype=torch.long), torch.zeros(len(paths), size)
        for index, path in enumerate(paths):
            positions[path], in_sequence[index, path] = torch.arange(len(path)), 1
        attention = None
        if len(paths) > 1:  # an ancestor is an earlier node of the same sequence
            attention = torch.where((in_sequence.T @ in_sequence).tril() > 0, 0, -torch.inf)
            attention = attention[None, None]
        mask = padded([[0, *own[1:]] for own in masks]).bool()  # nothing predicts the first token
        return Batch(torch.tensor(row[:size]), positions, attention, padded(paths), mask, span)


def padded(rows: Sequence[Sequence[float]]) -> Tensor:
    """(B, T), with zeros after the end of each shorter row."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(best_device())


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
        """Each token's log-prob, and the entropy it was drawn from. (B, T), 0 where masked out."""
        targets = batch.tokens[batch.nodes[batch.mask]]
        # The logits at t - 1 predict token t. Only the M nodes that predict a target need any.
        predictors, which = batch.nodes.roll(1, dims=1)[batch.mask].unique(return_inverse=True)
        with torch.autocast(best_device(), self._dtype, enabled=self._dtype != torch.float32):
            logits = self.model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                attention_mask=batch.attention,
                logits_to_keep=predictors,
                use_cache=False,
            ).logits[0]
        logits = logits.float() / temperature  # (M, vocabulary)
        all_logprobs = logits.log_softmax(-1)
        with torch.no_grad():
            entropy = -torch.linalg.vecdot(logits.softmax(-1), all_logprobs)
        zeros = torch.zeros_like(batch.mask, dtype=torch.float32)
        logprobs = zeros.masked_scatter(batch.mask, all_logprobs[which, targets])
        return logprobs, zeros.masked_scatter(batch.mask, entropy[which])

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


def prepare_process() -> None:
    """Process-wide set-up, for a script to call first."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("nanotir runs in one process. Use accelerate launch --num_processes 1.")
    transformers.logging.disable_progress_bar()
    if best_device() != "cpu":
        return
    if _launcher_chose_one_thread():
        allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else sys.maxsize
        torch.set_num_threads(min(allowed, psutil.cpu_count(logical=False) or 1))
    if platform.libc_ver()[0] == "glibc":
        # malloc gives each large tensor back to the system when it is freed, and the next one pays
        # for fresh pages, which is slow in a virtual machine. Keep the memory instead.
        mallopt, mmap_max, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def _launcher_chose_one_thread() -> bool:
    """accelerate launch sets OMP_NUM_THREADS=1, which suits a GPU, unless the user gave a count."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return False
    launcher = psutil.Process(os.getppid())
    given = "OMP_NUM_THREADS" in launcher.environ() or "cpu_threads" in str(launcher.cmdline())
    return not given


def check_model(model: str, episode_tokens: int = 0) -> int:
    """Refuse what cannot work, before any weights are loaded. Returns the context length."""
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the Hub client has an error type for each way to fail
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the model {model!r}. Pass --model a Hub id or a model folder. ({cause})"
        ) from None
    # The attention masks here know of no sliding window, so nothing may be longer than one.
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window")]
    context = min(limit or sys.maxsize for limit in limits)
    if episode_tokens > context:
        raise ValueError(
            f"{model} sees {context} tokens at once, but an episode may take {episode_tokens}. "
            "Lower --max-prompt-tokens or --max-response-tokens."
        )
    return context
