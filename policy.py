"""policy.py: the model under training. It scores a `Batch`, takes a step, and saves itself.

The weights stay in float32 even when the compute is bfloat16, whose 8 bits of precision would
round a typical RL update away. With several ranks, each holds a slice of every weight, of its
gradient and of its optimizer state, and a layer is put together only while it runs (FSDP).
Only rank 0 ever holds the whole model: it loads it, and sends the others a layer at a time.

`LoraPolicy`, for --lora-rank, trains a small adapter and leaves the model's own weights frozen.
"""

import copy
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

# Programs import `pack`, `padded`, `compute_dtype` and `check_model` from here too.
from packing import Batch, Branches, MicroBatch, pack, pack_whole, padded, use_tree_attention  # noqa: F401
from ranks import RANK, RANKS, TrainingError, best_device, compute_dtype, gather  # noqa: F401
from readers.stored import write_atomically
from sampler import check_model, check_scores, load_model, packing_limit

LOGITS_CHUNK = 512  # tokens whose logits are made at one time
_MAX_KEPT_LOGITS = 2**26  # so few (256 MiB) may all wait for the backward pass
_MAX_SKIPS = 3  # this many gradients in a row that are not finite end the training
_LORA_ALPHA = 32  # an adapter is scaled by this over its rank, so one rate suits every rank
_ADAPTER = "default"  # peft's name for a model's only adapter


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
            branches=Branches(batch.branches),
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
        logit_count = len(tokens) * self.model.config.get_text_config().vocab_size
        if len(tokens) > LOGITS_CHUNK and logit_count > _MAX_KEPT_LOGITS:
            # Drop each chunk's logits. The backward pass makes them again.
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
        logits = head(states).float()  # (chunk, vocabulary)
        if temperature != 1:  # the usual case saves two passes over a large tensor
            logits = logits / temperature
        logprobs = logits.log_softmax(-1)
        del logits  # the entropy can use their memory
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        with torch.no_grad():
            entropy = -logprobs.softmax(-1).mul_(logprobs).sum(-1)
        return chosen, entropy


@dataclass
class _LossScale:
    """What the loss is multiplied by in float16, whose numbers reach only from 6e-8 to 65,504.

    Unscaled, small gradients would round to 0 on their way back. Scaled too far, large ones
    overflow. So the factor falls after an overflow, and rises again after a long time without one.
    An overflow wastes an update's episodes, so the factor starts low and falls fast.
    """

    factor: float = 2.0**12
    clean_updates: int = 0  # since the factor last changed

    def after_overflow(self) -> None:
        self.factor = max(self.factor / 4, 1.0)
        self.clean_updates = 0

    def after_clean_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates == 200:
            self.factor = min(self.factor * 2, 2.0**16)
            self.clean_updates = 0


class Policy:
    """A transformers model with its optimizer, sharded over the ranks.

    `compile` makes its first passes slow and the later ones faster, which pays off on a GPU.
    """

    scorer_type = Scorer
    _name = "policy"  # these two are for messages
    _lr_flags = "--lr (in SFT, --sft-lr)"

    def __init__(
        self,
        model: str,
        dtype: torch.dtype,
        weight_decay: float = 0.0,
        gradient_checkpointing: bool = False,
        compile: bool = False,
    ) -> None:
        if compile:
            _check_compiler()
        self.model: Any = self._load_model(model, dtype)
        self.stored_in: str | None = model  # where these very weights are, if anywhere
        self._is_stepping = False
        self.skipped_updates = 0  # those whose gradient was not finite
        self._skips_in_a_row = 0
        self._loss_scale = _LossScale() if dtype == torch.float16 else None
        self._scorer = self.scorer_type(self.model)
        self._max_tokens = packing_limit(self.model.config)
        self._dtype = dtype
        self._weight_decay = weight_decay

        modules = self.model.modules()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        if compile:
            _compile(layers, self._scorer)
        if gradient_checkpointing:  # the switch in transformers does nothing in eval mode
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if RANKS > 1:
            mesh = init_device_mesh(best_device(), (RANKS,))
            precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            for module in (*layers, self._scorer):
                _broadcast_weights(module)
                fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        else:
            self.model.to(best_device())
        self.reset_optimizer()

    def _load_model(self, name: str, dtype: torch.dtype) -> Any:
        return _load(name, torch.float32)

    def _trained(self) -> dict[str, nn.Parameter]:
        """Return the weights that the optimizer changes, by name."""
        return dict(self.model.named_parameters())

    def reset_optimizer(self, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        """Start AdamW afresh, with no momentum."""
        self._optimizer = torch.optim.AdamW(
            self._trained().values(), betas=betas, weight_decay=self._weight_decay, fused=True
        )

    def set_betas(self, betas: tuple[float, float]) -> None:
        """Change AdamW's betas, and keep its state."""
        self._optimizer.param_groups[0]["betas"] = betas

    def score(self, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return each token's log-prob and entropy. Both are (B, T), and 0 where the mask is."""
        if batch.mask.shape[1] > self._max_tokens:
            raise ValueError(
                f"a sequence may not outgrow {self._max_tokens} tokens, the model's sliding window "
                "or the length at which its RoPE changes."
            )
        with torch.autocast(best_device(), self._dtype, enabled=self._dtype != torch.float32):
            logprobs, entropy = self._scorer(batch, temperature)
        zeros = torch.zeros_like(batch.mask, dtype=torch.float32)
        return zeros.masked_scatter(batch.mask, logprobs), zeros.masked_scatter(batch.mask, entropy)

    @torch.no_grad()
    def score_all(
        self, batches: Iterable[MicroBatch], lengths: Sequence[int], temperature: float
    ) -> list[list[float]]:
        """Score rows of these lengths with no gradient. Each rank does its share, and gets all."""
        scored_here = {}  # arrays with no padding, since they go to every other rank
        for micro in batches:
            scores, _ = self.score(micro.batch, temperature)
            if micro.batch.mask.any():  # a rank that is left over has only repeated a batch
                for index, padded_scores in zip(micro.indices, scores.cpu().numpy(), strict=True):
                    scored_here[index] = padded_scores[: lengths[index]].copy()

        all_scores = [[0.0] * length for length in lengths]
        for scored in gather(scored_here):
            for index, row_scores in scored.items():
                all_scores[index] = row_scores.tolist()
        return all_scores

    def backward(self, loss: Tensor) -> None:
        """Add this loss's gradient to what has built up."""
        if self._loss_scale:
            loss = loss * self._loss_scale.factor
        (loss * RANKS).backward()  # we want the sum over the ranks, and FSDP takes their mean

    def step(self, lr: float, max_grad_norm: float) -> float:
        """Apply the gradient that has built up, and return its norm before clipping.

        A gradient that is not finite is dropped. The third in a row raises a `TrainingError`; in
        float16, they count only once the loss scale can fall no further.
        """
        if self._loss_scale:  # the gradients are float32, so nothing is lost here
            for weight in self._trained().values():
                if weight.grad is not None:
                    weight.grad /= self._loss_scale.factor
        norm = float(_whole(nn.utils.clip_grad_norm_(self.model.parameters(), max_grad_norm)))
        if not math.isfinite(norm):  # the norm is of all slices, so the ranks agree
            self._skip_update(norm)
            return norm
        self._skips_in_a_row = 0
        self._optimizer.param_groups[0]["lr"] = lr
        self.stored_in = None
        self._is_stepping = True
        self._optimizer.step()
        self._is_stepping = False
        self._optimizer.zero_grad()
        if self._loss_scale:
            self._loss_scale.after_clean_update()
        return norm

    def is_sound(self) -> bool:
        """Say whether this rank's weights are finite, and no error has left a step half done."""
        weights = (_local(weight) for weight in self._trained().values())
        return not self._is_stepping and all(weight.isfinite().all() for weight in weights)

    def _skip_update(self, norm: float) -> None:
        """Drop the gradient, and leave the weights and AdamW's state as they are."""
        self._optimizer.zero_grad()
        self.skipped_updates += 1
        if self._loss_scale and self._loss_scale.factor > 1:
            self._loss_scale.after_overflow()
            print(
                f"note: the {self._name}'s gradient overflowed float16, so this update is skipped, "
                f"and the loss scale falls to {self._loss_scale.factor:.0f}."
            )
            return
        self._skips_in_a_row += 1
        print(f"warning: the {self._name}'s gradient norm is {norm}, so this update is skipped.")
        if self._skips_in_a_row >= _MAX_SKIPS:
            raise TrainingError(
                f"the {self._name}'s gradient was not finite {self._skips_in_a_row} times in a "
                f"row. If a resume fails too, start a new run with a lower {self._lr_flags}, with "
                "--dtype float32, or with a --temperature that is further from 0."
            )

    def weights(self) -> Iterable[tuple[str, Tensor]]:
        """Yield each weight, put together from its slices. Every rank must read to the end."""
        for name, weight in self.model.named_parameters():
            yield name, _whole(weight.detach())

    def state(self) -> dict[str, Tensor]:
        """Return this rank's slices of the weights and of AdamW's state, to save or to fill."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self._trained().items():
            adam = self._optimizer.state[weight]
            if not adam:  # AdamW would make these at its first step
                adam["step"] = torch.zeros((), device=weight.device)
                adam["exp_avg"] = torch.zeros_like(weight)
                adam["exp_avg_sq"] = torch.zeros_like(weight)
            tensors[name] = weight.detach()
            for key, tensor in adam.items():
                tensors[f"{name}/{key}"] = tensor
        return tensors

    def loss_scale_state(self) -> dict[str, float]:
        """Return the loss scale's numbers, to save or to update. Only float16 has any."""
        return vars(self._loss_scale) if self._loss_scale else {}

    def save(
        self,
        folder: Path,
        tokenizer: Any,
        stop_ids: Sequence[int],
        settings: dict[str, Any] | None = None,
    ) -> None:
        """Write a plain Hugging Face folder, whose `generate` stops where our turns do.

        `settings` go into its nanotir.json. A full disk raises OSError, on every rank.
        """
        weights = self._weights_to_save()

        def write() -> None:
            with torch.device("meta"):  # the model's shape alone, with no slices in it
                plain = AutoModelForCausalLM.from_config(self.model.config)
            plain.generation_config = GenerationConfig(
                eos_token_id=list(stop_ids), pad_token_id=tokenizer.pad_token_id
            )
            with write_atomically(folder) as unfinished, _as_os_error(folder):
                plain.save_pretrained(unfinished, state_dict=weights)
                tokenizer.save_pretrained(unfinished)
                if settings is not None:
                    (unfinished / "nanotir.json").write_text(json.dumps(settings, indent=2) + "\n")

        _on_rank_zero(write)
        self.stored_in = str(folder)

    def _weights_to_save(self) -> dict[str, Tensor]:
        return {name: weight.cpu() for name, weight in self.weights() if RANK == 0}


class LoraPolicy(Policy):
    """A policy that trains only small matrices beside its layers: low-rank adaptation, or LoRA.

    Each linear layer, except the output layer, computes with the weight

        W + (32 / r) * B A      W is (outputs, inputs), B (outputs, r) and A (r, inputs)

    where r is `lora_rank`. W is frozen. The As and Bs train, and together are called the adapter.
    B starts at 0, so the policy starts as the model was. Gradients, optimizer state and float32
    weights take most of a policy's memory, and the frozen weights need none of them.
    """

    def __init__(
        self,
        model: str,
        dtype: torch.dtype,
        weight_decay: float = 0.0,
        gradient_checkpointing: bool = False,
        compile: bool = False,
        *,
        lora_rank: int,
    ) -> None:
        if RANKS > 1:
            raise ValueError("LoRA runs in one process. Launch it with --num_processes 1.")
        self._lora_rank = lora_rank
        self._uses_adapter = True
        super().__init__(model, dtype, weight_decay, gradient_checkpointing, compile)

    def _load_model(self, name: str, dtype: torch.dtype) -> Any:
        from peft import LoraConfig, inject_adapter_in_model  # it takes seconds to import

        model = _load(name, dtype)
        # Keep the original names: peft, the LoRA library, renames the weights that it wraps.
        self._frozen = dict(model.named_parameters())
        linear_layers = {
            layer_name: layer
            for layer_name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
        }
        config = LoraConfig(
            r=self._lora_rank,
            lora_alpha=_LORA_ALPHA,
            target_modules=list(linear_layers),
            # GPT-2's kind of linear layer holds W transposed.
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear_layers.values()),
        )
        with torch.random.fork_rng(devices=[]):  # peft's draws must not move the caller's seed
            inject_adapter_in_model(config, model)
        self._adapted = {f"{layer}.weight": model.get_submodule(layer) for layer in linear_layers}
        for layer in self._adapted.values():
            layer.lora_A.float()  # what trains stays in float32, as in `Policy`
            layer.lora_B.float()
        self._start_adapter()
        return model.eval()

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if ".lora_" in name}

    def _start_adapter(self) -> None:
        """Set each B to 0 and draw each A. The seed is fixed, so a resumed run draws the same."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for layer in self._adapted.values():
                layer.reset_lora_parameters(_ADAPTER, init_lora_weights=True)

    def weights(self) -> Iterable[tuple[str, Tensor]]:
        """Yield each weight under its original name. An adapted one is a new tensor, the sum.

        Adding B A in place, and taking it off again, would leave rounding errors to pile up in W.
        """
        # The seed is fixed, so the same adapter always gives the same weights.
        generator = torch.Generator(best_device()).manual_seed(0)
        for name, weight in self._frozen.items():
            merged = weight.detach()
            if name in self._adapted:
                change = self._adapted[name].get_delta_weight(_ADAPTER).detach()  # B A, scaled
                merged = _round_without_bias(merged + change, weight.dtype, generator)
            yield name, merged

    def _weights_to_save(self) -> dict[str, Tensor]:
        # Take all the room first. Between the temporary tensors of each sum, it would leave holes.
        saved = {name: torch.empty_like(old, device="cpu") for name, old in self._frozen.items()}
        for name, merged in self.weights():
            saved[name].copy_(merged)
        return saved

    @torch.no_grad()
    def absorb_adapter(self) -> None:
        """Add the adapter to the frozen weights for good, and start a new one.

        RL begins with this. The policy is then just what saving it and loading it again would give.
        """
        for name, merged in self.weights():
            self._frozen[name].copy_(merged)
        self._start_adapter()
        self.reset_optimizer()

    def without_adapter(self) -> Policy:
        """Return a policy that scores with the frozen weights alone. It shares their memory."""
        reference = copy.copy(self)  # the layers are not copied, so `score` must switch them
        reference._uses_adapter = False
        return reference

    def score(self, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        if self._uses_adapter:
            return super().score(batch, temperature)
        for layer in self._adapted.values():
            layer.enable_adapters(False)
        try:
            return super().score(batch, temperature)
        finally:
            for layer in self._adapted.values():
                layer.enable_adapters(True)

    def frozen_hash(self) -> str:
        """Hash a sample of the frozen weights, to tell whether a saved adapter belongs to them.

        They are rounded to bfloat16 first, so that float32 gives the same hash.
        """
        sample = torch.cat([weight.flatten()[::101].bfloat16() for weight in self._frozen.values()])
        return hashlib.sha256(sample.float().cpu().numpy().data).hexdigest()[:16]


def _round_without_bias(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round float32 numbers up or down at random, so that on average they stay as they are.

    A frozen weight plus a small change is nearest to that same weight, so plain rounding would
    drop the change. Here a change of a tenth of the gap to the next number moves one weight in ten.
    """
    if dtype == torch.float32:
        return exact
    # Read as integers, the numbers that `dtype` can hold are the multiples of `gap`.
    gap = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    bits = exact.view(torch.int32)
    noisy = bits + torch.empty_like(bits).random_(gap, generator=generator)  # 0 to gap - 1
    rounded_down = noisy & ~(gap - 1)  # `gap` is a power of 2, so this clears the low bits
    return rounded_down.view(torch.float32).to(dtype)


def _load(name: str, dtype: torch.dtype) -> Any:
    """Load and check a model on rank 0. The other ranks get it with empty weights."""
    model = _on_rank_zero(lambda: _load_whole(name, dtype))
    if RANKS > 1:
        empty_model = gather(_without_weights(model) if RANK == 0 else None)[0]
        if RANK > 0:
            model = empty_model
    use_tree_attention(model)
    score_packed = partial(_score_packed, model)
    _on_rank_zero(lambda: check_scores(name, model, "tree", score_packed, best_device()))
    return model


def _load_whole(name: str, dtype: torch.dtype) -> Any:
    check_model(name)
    return load_model(name, dtype)


def _check_compiler() -> None:
    """Compile a trifle, so that a missing compiler shows before the first rollout."""
    failure = None
    try:
        torch.compile(lambda numbers: numbers + 1)(torch.zeros(2, device=best_device()))
    except Exception as error:  # Triton and the C++ compiler each have their own kinds
        failure = str(error).strip().partition("\n")[0]
    for cause in gather(failure):
        if cause is not None:
            raise ValueError(
                f"torch.compile does not work here ({cause}). It needs a C++ compiler, and on a "
                "GPU also Triton and Python's headers. Install them, or pass --no-compile."
            )


def _compile(layers: Sequence[nn.Module], scorer: Scorer) -> None:
    """Fuse the small operations between the matrix products: norms, rotation, softmax and so on.

    Each part is compiled in place, so the weights keep their names and other models stay as they
    are. FSDP and gradient checkpointing wrap whole layers, and so stay outside the compiled code.
    """
    for layer in layers:
        for part in layer.children():  # the layers are alike, so they share the compiled code
            part.compile(dynamic=True)  # for rows of any length
    scorer.read_out = torch.compile(scorer.read_out, dynamic=True)  # type: ignore[method-assign]


def _score_packed(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens (B, T), and the log-probs that training would give all but the first."""
    logprobs, _ = Scorer(model)(pack_whole(tokens.tolist()), temperature=1.0)
    return tokens, logprobs.view(len(tokens), -1)


def _without_weights(model: Any) -> Any:
    """Copy a model with its buffers and its ties, but with weights that take no memory."""
    replacements = {}
    for weight in model.parameters():
        replacements[id(weight)] = nn.Parameter(weight.to("meta"), weight.requires_grad)
    return copy.deepcopy(model, memo=replacements)


def _broadcast_weights(module: nn.Module) -> None:
    """Give every rank those of rank 0's weights in `module` that are not sharded yet."""
    for weight in module.parameters():
        if isinstance(weight, DTensor):
            continue
        if weight.is_meta:
            values = torch.empty_like(weight, device=best_device())
        else:
            values = weight.detach().to(best_device())
        dist.broadcast(values, src=0)
        # A swap keeps the object, and so a tied weight stays tied.
        torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad))


def _on_rank_zero(work: Callable[[], Any]) -> Any:
    """Return `work()` on rank 0, and None on the others. Bad input or a bad disk raises on all."""
    result = None
    try:
        if RANK == 0:
            result = work()
    except (ValueError, OSError) as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        gather(kind(str(error)))  # a library's own error type may not pickle
        raise
    failure = gather(None)[0]
    if failure is not None:
        raise failure
    return result


@contextmanager
def _as_os_error(path: Path) -> Iterator[None]:
    """Turn a failed write of safetensors or tokenizers, which are in Rust, into an OSError."""
    try:
        yield
    except Exception as error:
        found = re.search(r"\(os error (\d+)\)", str(error))
        if found is None:
            raise
        number = int(found[1])
        raise OSError(number, os.strerror(number), str(path)) from error


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
