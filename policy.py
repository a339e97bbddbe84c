"""policy.py: the model under training. Pack tokens into a `Batch`, score them, step, save.

The episodes of a group begin alike, so a batch holds each distinct prefix once, as a tree laid out
in one row. A token attends to its ancestors only, and scores as if its sequence were alone:

    sequences   A B C D        row         A B C D E      nodes   0 1 2 3
                A B E          positions   0 1 2 3 2              0 1 4

The weights stay in float32 even when the compute is bfloat16, whose 8 bits of precision would
round a typical RL update away. With several ranks, each holds a slice of every weight, of its
gradient and of its optimizer state, and a layer is put together only while it runs (FSDP).

Imports: ranks.py; torch and transformers.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM, GenerationConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_layers import GradientCheckpointingLayer

from ranks import RANK, RANKS, best_device, gather, stop_if_asked
from ranks import compute_dtype as compute_dtype
from sampler import check_model as check_model

LOGITS_CHUNK = 512  # tokens whose logits exist at one time

_Sequence = tuple[list[int], list[int]]  # tokens, and a mask that is 1 on the model's own


@dataclass(frozen=True)
class Batch:
    """One micro-batch: B sequences of up to T tokens, which share N distinct prefixes."""

    tokens: Tensor  # (N,) the row
    positions: Tensor  # (N,)
    branches: list[tuple[Tensor, int]]  # each sequence's nodes, and how many of the last are new
    nodes: Tensor  # (B, T) where each token of each sequence is in the row
    mask: Tensor  # (B, T) True where the model wrote the token
    span: slice  # which of the sequences given to `pack` these are


def pack(sequences: Sequence[_Sequence], max_tokens: int) -> Iterator[Batch]:
    """This rank's micro-batches: rows of up to `max_tokens`, or of one longer sequence.

    All ranks pass the same sequences. They must also run equally many batches, since they fetch
    each layer from one another, so a rank that is left over repeats a batch with an empty mask.
    """
    spans = [span for _, span in sorted(_cut(sequences, max_tokens))]  # like sizes run together
    for turn in range(0, len(spans), RANKS):
        stop_if_asked()
        left_over = turn + RANK >= len(spans)
        batch = _batch(sequences, spans[0 if left_over else turn + RANK])
        if left_over:
            batch.mask.zero_()
        yield batch


def _cut(sequences: Sequence[_Sequence], max_tokens: int) -> Iterator[tuple[int, slice]]:
    """The size and span of each run of neighbours that fits in a row."""
    start = 0
    tree: dict[tuple[int, int], int] = {}
    for end, (tokens, _) in enumerate(sequences):
        size = len(tree)
        _grow(tree, tokens)
        if size and len(tree) > max_tokens:
            yield size, slice(start, end)
            start, tree = end, {}
            _grow(tree, tokens)
    if tree:
        yield len(tree), slice(start, len(sequences))


def _grow(tree: dict[tuple[int, int], int], tokens: list[int]) -> list[int]:
    """Add a sequence to a tree of (node of the token before, token) -> node. Returns its nodes."""
    path = [-1]
    for token in tokens:
        path.append(tree.setdefault((path[-1], token), len(tree)))
    return path[1:]


def _batch(sequences: Sequence[_Sequence], span: slice) -> Batch:
    tree: dict[tuple[int, int], int] = {}
    paths, branches, positions = [], [], list[int]()
    for tokens, _ in sequences[span]:
        paths.append(_grow(tree, tokens))
        if new := len(tree) - len(positions):
            branches.append((torch.tensor(paths[-1], device=best_device()), new))
            positions += range(len(tokens) - new, len(tokens))
    row, places = padded([[token for _, token in tree], positions])
    masks = [[0, *mask[1:]] for _, mask in sequences[span]]  # nothing predicts the first token
    return Batch(row, places, branches, padded(paths), padded(masks).bool(), span)


def _tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """A layer's attention, on tensors (1, heads, N, D). Each branch attends to its own path.

    One (N, N) mask of ancestors would do the same, at a cost that grows with N squared.
    """
    if (branches := options.get("branches")) is None:  # the model is called as a plain one
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    attended, queries = [], query.split([new for _, new in branches], dim=2)
    attend = partial(scaled_dot_product_attention, scale=options.get("scaling"))
    # With fewer key heads than query heads, a GPU would keep all (N, N) scores in float32.
    copies = query.shape[1] // key.shape[1]
    for (path, new), own in zip(branches, queries, strict=True):
        keys, values = (t.index_select(2, path).repeat_interleave(copies, 1) for t in (key, value))
        sees = None
        if shared := len(path) - new:
            sees = own.new_ones(new, len(path), dtype=torch.bool).tril(shared)
        attended.append(attend(own, keys, values, sees, is_causal=sees is None))
    return torch.cat(attended, dim=2).transpose(1, 2).contiguous(), None


def padded(rows: Sequence[Sequence[float]]) -> Tensor:
    """(B, T), with zeros after the end of each shorter row."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(best_device())


class Scorer(nn.Module):
    """A forward pass that ends in log-probs. 20,000 tokens' logits would take 12 GB a copy."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
        hidden = self.model.base_model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            branches=batch.branches,
            use_cache=False,
        ).last_hidden_state[0]
        # Only the M nodes that the model wrote are scored, each from the state of the node before.
        targets, which = batch.nodes[batch.mask].unique(return_inverse=True)
        parents = targets.scatter(0, which, batch.nodes.roll(1, dims=1)[batch.mask])
        states, tokens = hidden[parents], batch.tokens[targets]  # (M, hidden), (M,)
        score: Any = self.read_out
        if len(tokens) > LOGITS_CHUNK:  # drop each chunk's logits; the backward makes them again
            score = partial(checkpoint, self.read_out, use_reentrant=False)
        chunks = zip(states.split(LOGITS_CHUNK), tokens.split(LOGITS_CHUNK), strict=True)
        logprobs, entropy = zip(*(score(*chunk, temperature) for chunk in chunks), strict=True)
        return torch.cat(logprobs)[which], torch.cat(entropy)[which]

    def read_out(self, states: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        head = self.model.get_output_embeddings()
        logprobs = (head(states).float() / temperature).log_softmax(-1)  # (chunk, vocabulary)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        with torch.no_grad():
            return chosen, -logprobs.softmax(-1).mul_(logprobs).sum(-1)


class Policy:
    scorer_type = Scorer

    def __init__(
        self,
        model: str,
        dtype: torch.dtype,
        weight_decay: float = 0.0,
        gradient_checkpointing: bool = False,
    ) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        AttentionInterface.register("tree", _tree_attention)
        self.model.set_attn_implementation("tree")
        self.model.eval()  # dropout would make the ratio differ from 1
        self._scorer = self.scorer_type(self.model)
        layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        if gradient_checkpointing:  # transformers' own switch does nothing in eval mode
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if RANKS > 1:
            mesh = init_device_mesh(best_device(), (RANKS,))
            precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            for module in (*layers, self._scorer):
                fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        else:
            self.model.to(best_device())
        self._dtype, self._weight_decay = dtype, weight_decay
        self.reset_optimizer()

    def reset_optimizer(self, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=betas, weight_decay=self._weight_decay, fused=True
        )

    def score(self, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each token's log-prob, and the entropy it was drawn from. (B, T), 0 where masked out."""
        with torch.autocast(best_device(), self._dtype, enabled=self._dtype != torch.float32):
            logprobs, entropy = self._scorer(batch, temperature)
        zeros = torch.zeros_like(batch.mask, dtype=torch.float32)
        return zeros.masked_scatter(batch.mask, logprobs), zeros.masked_scatter(batch.mask, entropy)

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient. Each rank's loss is a part of one sum, but FSDP takes their mean."""
        (loss * RANKS).backward()

    def step(self, lr: float, max_grad_norm: float) -> float:
        """Apply the gradients that have built up, and return their norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(
            self.model.parameters(), max_grad_norm, error_if_nonfinite=True
        )
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(_whole(norm))

    def weights(self) -> Iterable[tuple[str, Tensor]]:
        """Each weight in turn, put together from its slices. Every rank must read to the end."""
        return ((name, _whole(weight.detach())) for name, weight in self.model.named_parameters())

    def state(self) -> dict[str, Tensor]:
        """This rank's slices of the weights and of AdamW's state, to save or to fill in place."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self.model.named_parameters():
            adam = self._optimizer.state[weight]
            if not adam:  # AdamW would make these at its first step
                adam["step"] = torch.zeros((), device=weight.device)
                adam["exp_avg"], adam["exp_avg_sq"] = (torch.zeros_like(weight) for _ in range(2))
            tensors |= {name: weight.detach()} | {f"{name}/{key}": adam[key] for key in adam}
        return tensors

    def save(self, folder: Path, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        """Write a plain Hugging Face folder, whose `generate` stops where our turns do."""
        weights = {name: weight.cpu() for name, weight in self.weights() if RANK == 0}
        if RANK == 0:
            unfinished = folder.with_name(folder.name + ".partial")  # `folder` is whole or absent
            shutil.rmtree(unfinished, ignore_errors=True)
            with torch.device("meta"):  # the model's shape alone, with no slices in it
                plain = AutoModelForCausalLM.from_config(self.model.config)
            plain.generation_config = GenerationConfig(
                eos_token_id=list(stop_ids), pad_token_id=tokenizer.pad_token_id
            )
            plain.save_pretrained(unfinished, state_dict=weights)
            tokenizer.save_pretrained(unfinished)
            shutil.rmtree(folder, ignore_errors=True)
            unfinished.rename(folder)
        gather(None)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
