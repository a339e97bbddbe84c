"""--lora-rank: train a small adapter, and leave the model's own weights frozen."""

import copy
import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nanotir.hardware import best_device
from nanotir.policy.model import Policy, load_checked
from nanotir.ranks import RANKS

_LORA_ALPHA = 32  # an adapter is scaled by this over its rank, so one lr suits every rank
_ADAPTER = "default"  # peft's name for a model's only adapter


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
        """Load the frozen weights in `dtype`, and put an adapter beside each linear layer."""
        from peft import LoraConfig, inject_adapter_in_model  # it takes seconds to import

        model = load_checked(name, dtype)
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

    def score(self, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        """Score as `Policy` does. A policy from `without_adapter` switches the adapter off."""
        if self._uses_adapter:
            return super().score(*arguments, **options)
        for layer in self._adapted.values():
            layer.enable_adapters(False)
        try:
            return super().score(*arguments, **options)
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
