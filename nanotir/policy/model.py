"""The model under training. It scores a `Batch`, takes an optimizer step, and saves itself.

The weights stay in float32 even when the compute is bfloat16, whose 8 bits of precision would
round a typical RL update away.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from nanotir import model_checks
from nanotir.errors import TrainingError
from nanotir.files import read_json_object, write_atomically, write_json_object
from nanotir.hardware import best_device
from nanotir.packing import Batch
from nanotir.policy import fsdp
from nanotir.policy.attention import use_tree_attention
from nanotir.policy.scorer import Scorer, check_compiler, compile_parts, score_packed
from nanotir.ranks import RANK, on_rank_zero

_MAX_SKIPS = 3  # this many gradients in a row that are not finite end the training


class Policy:
    """A transformers model with its optimizer, sharded over the ranks.

    `compile` makes its first passes slow and the later ones faster, which is worth it on a GPU.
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
            check_compiler()
        self.model: Any = self._load_model(model, dtype)
        self.stored_in: str | None = model  # where these very weights are, if anywhere
        self._is_stepping = False
        self._skips_in_a_row = 0
        # In float16, small gradients would round to 0, so the loss is scaled up. An overflow wastes
        # an update's episodes, so the scale starts low and falls fast.
        self.loss_scaler = torch.amp.GradScaler(
            best_device(),
            init_scale=2.0**12,
            backoff_factor=0.25,
            growth_interval=200,
            enabled=dtype == torch.float16,
        )
        self._scorer = self.scorer_type(self.model)
        self._max_tokens = model_checks.packing_limit(self.model.config)
        self._dtype = dtype
        self._weight_decay = weight_decay

        modules = self.model.modules()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        if compile:
            compile_parts(layers, self._scorer)
        if gradient_checkpointing:  # the switch in transformers does nothing in eval mode
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        fsdp.shard(self._scorer, layers, dtype)
        self.reset_optimizer()

    def _load_model(self, name: str, dtype: torch.dtype) -> Any:
        return load_checked(name, torch.float32)

    def _trained(self) -> dict[str, nn.Parameter]:
        """Return the weights that the optimizer updates, by name."""
        return dict(self.model.named_parameters())

    def reset_optimizer(self, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        """Start a new AdamW, with no momentum. That also frees the memory of the old one."""
        self._optimizer = torch.optim.AdamW(
            self._trained().values(), betas=betas, weight_decay=self._weight_decay, fused=True
        )

    def set_betas(self, betas: tuple[float, float]) -> None:
        """Change AdamW's betas, and keep its moments."""
        self._optimizer.param_groups[0]["betas"] = betas

    def score(
        self, batch: Batch, temperature: float = 1.0, with_entropy: bool = False
    ) -> tuple[Tensor, Any]:
        """Return each token's log-prob, and its entropy or None: (B, T), 0 where the mask is."""
        model_checks.check_length(batch.mask.shape[1], self._max_tokens)
        with torch.autocast(best_device(), self._dtype, enabled=self._dtype != torch.float32):
            logprobs, entropy = self._scorer(batch, temperature, with_entropy)
        zeros = torch.zeros_like(batch.mask, dtype=torch.float32)
        if with_entropy:
            entropy = zeros.masked_scatter(batch.mask, entropy)
        return zeros.masked_scatter(batch.mask, logprobs), entropy

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this rank's `loss` to the gradient so far."""
        fsdp.backward(self.loss_scaler.scale(loss))

    def step(self, lr: float, max_grad_norm: float) -> float:
        """Apply the gradient that has built up, and return its norm before clipping.

        A gradient that is not finite is dropped. The third in a row raises a `TrainingError`; in
        float16, they count only once the loss scale has fallen to 1.
        """
        if all(weight.grad is None for weight in self.model.parameters()):
            return 0.0  # there is no gradient, as while PPO's critic warms up
        scale = self.loss_scaler.get_scale()
        self.loss_scaler.unscale_(self._optimizer)
        norm = float(fsdp.whole(nn.utils.clip_grad_norm_(self.model.parameters(), max_grad_norm)))
        self.loss_scaler.update()
        if not math.isfinite(norm):  # the norm is of all shards, so the ranks agree
            self._skip_update(norm, scale)
            return norm
        self._skips_in_a_row = 0
        self._optimizer.param_groups[0]["lr"] = lr
        self.stored_in = None
        self._is_stepping = True
        self._optimizer.step()
        self._is_stepping = False
        self._optimizer.zero_grad()
        return norm

    def is_sound(self) -> bool:
        """Say whether this rank's weights are finite, and no error has left a step half done."""
        weights = (fsdp.local_shard(weight) for weight in self._trained().values())
        return not self._is_stepping and all(weight.isfinite().all() for weight in weights)

    def _skip_update(self, norm: float, scale: float) -> None:
        """Drop a gradient that is not finite, and give up if that keeps happening."""
        self._optimizer.zero_grad()
        if scale > max(1, self.loss_scaler.get_scale()):
            print(
                f"note: the {self._name}'s gradient overflowed float16, so this update is skipped, "
                f"and the loss scale falls to {self.loss_scaler.get_scale():g}."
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
        """Yield each weight, put together from its shards. Every rank must read to the end."""
        return fsdp.whole_weights(self.model)

    def state(self) -> dict[str, Tensor]:
        """Return this rank's shards of the weights and of AdamW's state, to save or to fill."""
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

    def save(
        self,
        folder: Path,
        tokenizer: Any,
        stop_ids: Sequence[int],
        amend: Callable[[Path], None] | None = None,
    ) -> None:
        """Write a plain Hugging Face folder, whose `generate` stops at `stop_ids`.

        `amend` may add to the folder before it gets its name. A full disk raises OSError.
        """
        weights = self._weights_to_save()

        def write() -> None:
            plain = model_checks.without_weights(self.model.config)  # with no shards in it
            plain.generation_config = GenerationConfig(
                eos_token_id=list(stop_ids), pad_token_id=tokenizer.pad_token_id
            )
            with write_atomically(folder) as unfinished, _as_os_error(folder):
                plain.save_pretrained(unfinished, state_dict=weights)
                tokenizer.save_pretrained(unfinished)
                _suit_transformers_4(unfinished)
                if amend is not None:
                    amend(unfinished)

        on_rank_zero(write)
        self.stored_in = str(folder)

    def _weights_to_save(self) -> dict[str, Tensor]:
        """Gather every weight into rank 0's memory. The other ranks help, and get {}."""
        return {name: weight.cpu() for name, weight in self.weights() if RANK == 0}


def _suit_transformers_4(folder: Path) -> None:
    """Add the older names of a few settings. Without them, version 4 takes another RoPE base."""
    config = read_json_object(folder / "config.json")
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if rope["rope_type"] != "default":
            config["rope_scaling"] = config["rope_parameters"]  # version 5 takes this first
    write_json_object(folder / "config.json", config)

    config = read_json_object(folder / "tokenizer_config.json")
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json_object(folder / "tokenizer_config.json", config)


def load_checked(name: str, dtype: torch.dtype) -> Any:
    """Load and check a model on rank 0. The other ranks get it with empty weights."""
    on_rank_zero(lambda: model_checks.check_model(name))
    model = fsdp.send_empty_model(on_rank_zero(lambda: model_checks.load_model(name, dtype)))
    use_tree_attention(model)
    score = partial(score_packed, model)
    on_rank_zero(lambda: model_checks.check_scores(name, model, "tree", score, best_device()))
    return model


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
