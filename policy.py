"""policy.py: the model under training. It scores a `Batch`, takes a step, and saves itself.

The weights stay in float32 even when the compute is bfloat16, whose 8 bits of precision would
round a typical RL update away. With several ranks, each holds a slice of every weight, of its
gradient and of its optimizer state, and a layer is put together only while it runs (FSDP).
"""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

# Programs import `pack`, `padded`, `compute_dtype` and `check_model` from here too.
from packing import Batch, MicroBatch, pack, padded, use_tree_attention  # noqa: F401
from ranks import RANK, RANKS, best_device, compute_dtype, gather  # noqa: F401
from readers.stored import write_atomically
from sampler import check_model  # noqa: F401

LOGITS_CHUNK = 512  # tokens whose logits exist at one time


class Scorer(nn.Module):
    """A forward pass that ends in log-probs, since 20,000 tokens' logits would take 12 GB."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
        """Return the log-prob and the entropy of each token in the mask, as flat tensors."""
        output = self.model.base_model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            branches=batch.branches,
            use_cache=False,
        )
        hidden = output.last_hidden_state[0]  # (N, hidden)

        # Only the M distinct nodes that the model wrote are scored, each from its parent's state.
        targets, target_of_token = batch.nodes[batch.mask].unique(return_inverse=True)
        parent_of_token = batch.nodes.roll(1, dims=1)[batch.mask]
        parents = targets.scatter(0, target_of_token, parent_of_token)
        states = hidden[parents]  # (M, hidden)
        tokens = batch.tokens[targets]  # (M,)

        read_out: Any = self.read_out
        if len(tokens) > LOGITS_CHUNK:  # drop each chunk's logits; the backward makes them again
            read_out = partial(checkpoint, self.read_out, use_reentrant=False)
        logprobs = []
        entropies = []
        for chunk in zip(states.split(LOGITS_CHUNK), tokens.split(LOGITS_CHUNK), strict=True):
            chunk_logprobs, chunk_entropies = read_out(*chunk, temperature)
            logprobs.append(chunk_logprobs)
            entropies.append(chunk_entropies)
        return torch.cat(logprobs)[target_of_token], torch.cat(entropies)[target_of_token]

    def read_out(self, states: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Turn hidden states into the log-probs of `tokens`, and the entropy at each."""
        head = self.model.get_output_embeddings()
        logprobs = (head(states).float() / temperature).log_softmax(-1)  # (chunk, vocabulary)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        with torch.no_grad():
            entropy = -logprobs.softmax(-1).mul_(logprobs).sum(-1)
        return chosen, entropy


class Policy:
    """A transformers model with its optimizer, sharded over the ranks."""

    scorer_type = Scorer

    def __init__(
        self,
        model: str,
        dtype: torch.dtype,
        weight_decay: float = 0.0,
        gradient_checkpointing: bool = False,
    ) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        use_tree_attention(self.model)
        self.model.eval()  # dropout would make the ratio differ from 1
        self._scorer = self.scorer_type(self.model)
        self._dtype = dtype
        self._weight_decay = weight_decay

        modules = self.model.modules()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        if gradient_checkpointing:  # the switch in transformers does nothing in eval mode
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if RANKS > 1:
            mesh = init_device_mesh(best_device(), (RANKS,))
            precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            for module in (*layers, self._scorer):
                fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        else:
            self.model.to(best_device())
        self.reset_optimizer()

    def reset_optimizer(self, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        """Start AdamW afresh, with no momentum."""
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=betas, weight_decay=self._weight_decay, fused=True
        )

    def score(self, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return each token's log-prob and entropy. Both are (B, T), and 0 where the mask is."""
        with torch.autocast(best_device(), self._dtype, enabled=self._dtype != torch.float32):
            logprobs, entropy = self._scorer(batch, temperature)
        zeros = torch.zeros_like(batch.mask, dtype=torch.float32)
        return zeros.masked_scatter(batch.mask, logprobs), zeros.masked_scatter(batch.mask, entropy)

    @torch.no_grad()
    def score_all(
        self, batches: Iterable[MicroBatch], lengths: Sequence[int], temperature: float
    ) -> list[list[float]]:
        """Score rows of these lengths with no gradient. Each rank does its share, and gets all."""
        scored_here: dict[int, list[float]] = {}
        for micro in batches:
            scores, _ = self.score(micro.batch, temperature)
            if micro.batch.mask.any():  # a rank that is left over has only repeated a batch
                scored_here.update(zip(micro.indices, scores.tolist(), strict=True))

        all_scores = [[0.0] * length for length in lengths]
        for scored in gather(scored_here):
            for index, padded_scores in scored.items():
                all_scores[index] = padded_scores[: lengths[index]]
        return all_scores

    def backward(self, loss: Tensor) -> None:
        """Add this loss's gradient to what has built up."""
        (loss * RANKS).backward()  # we want the sum over the ranks, and FSDP takes their mean

    def step(self, lr: float, max_grad_norm: float) -> float:
        """Apply the gradient that has built up, and return its norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(
            self.model.parameters(), max_grad_norm, error_if_nonfinite=True
        )
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(_whole(norm))

    def weights(self) -> Iterable[tuple[str, Tensor]]:
        """Yield each weight, put together from its slices. Every rank must read to the end."""
        for name, weight in self.model.named_parameters():
            yield name, _whole(weight.detach())

    def state(self) -> dict[str, Tensor]:
        """Return this rank's slices of the weights and of AdamW's state, to save or to fill."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self.model.named_parameters():
            adam = self._optimizer.state[weight]
            if not adam:  # AdamW would make these at its first step
                adam["step"] = torch.zeros((), device=weight.device)
                adam["exp_avg"] = torch.zeros_like(weight)
                adam["exp_avg_sq"] = torch.zeros_like(weight)
            tensors[name] = weight.detach()
            for key, tensor in adam.items():
                tensors[f"{name}/{key}"] = tensor
        return tensors

    def save(self, folder: Path, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        """Write a plain Hugging Face folder, whose `generate` stops where our turns do."""
        weights = {name: weight.cpu() for name, weight in self.weights() if RANK == 0}
        if RANK == 0:
            with torch.device("meta"):  # the model's shape alone, with no slices in it
                plain = AutoModelForCausalLM.from_config(self.model.config)
            plain.generation_config = GenerationConfig(
                eos_token_id=list(stop_ids), pad_token_id=tokenizer.pad_token_id
            )
            with write_atomically(folder) as unfinished:
                plain.save_pretrained(unfinished, state_dict=weights)
                tokenizer.save_pretrained(unfinished)
        gather(None)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
