"""Work out the peak GPU memory of each check in gpu_check.py, on a machine with no GPU.

    python experiments/gpu_check_memory.py {4b,0.6b}

Each check runs at full size on the CPU, but no operation on a large tensor is computed. Meta
tensors give the shape of each result, and we count the bytes that are alive at one time. As in the
dry run, tensors may take 90% of the GPU. The exit status is 1 if a check needs more.

This is an estimate. vLLM cannot run on meta tensors, so it counts as the share of the GPU that it
reserves. Compiled code counts as if it were not compiled.
"""

import argparse
import contextlib
import mmap
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gpu_check
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import sdpa_attention

from nanotir.model_checks import without_weights
from nanotir.recipes import get_recipe
from nanotir.run import memory
from nanotir.sampler import Completion, Request

GPUS = {"4b": (80 * 10**9, torch.bfloat16), "0.6b": (16 * 10**9, torch.float16)}  # an A100, a T4
META = torch.device("meta")
LARGE = 2**16  # a floating-point tensor with this many numbers is counted, and never computed


def is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() >= LARGE


class Counter(TorchDispatchMode):
    """In this block, large tensors are all zeros and take no memory, but their bytes are counted.

    Small tensors stay real, so code that looks at token ids and masks runs as it always does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.alive = 0
        self.peak = 0
        self._results: dict[str, Any] = {}  # on the meta device; the layers repeat each operation
        with tempfile.TemporaryFile() as file:  # nothing is stored in it, so it takes no disk
            file.truncate(2**38)
            self._zeros = mmap.mmap(file.fileno(), 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._can_decompose():  # count its steps, since they may make tensors of their own
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        inputs = tree_leaves((args, kwargs))
        if any(getattr(one, "is_meta", False) for one in inputs) or kwargs.get("device") == META:
            return func(*args, **kwargs)

        has_large_input = any(map(is_large, inputs))
        if func._schema.is_mutable:  # it works in place, so it allocates nothing
            if not has_large_input:
                return func(*args, **kwargs)
            return kwargs.get("out", args[0]) if func._schema.returns else None
        result = self._on_meta(func, args, kwargs, inputs)
        if result is None or not (has_large_input or any(map(is_large, tree_leaves(result)))):
            return func(*args, **kwargs)
        return tree_map_only(Tensor, self._allocate, result)

    def _on_meta(self, func: Any, args: Any, kwargs: Any, inputs: list[Any]) -> Any:
        """Return an operation's result as meta tensors, or None if its shape depends on values."""
        layouts = [(t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in inputs]
        key = f"{func} {layouts} {torch.get_default_dtype()}"
        if key not in self._results:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = "meta"
            try:
                self._results[key] = func(*args, **kwargs)
            except (NotImplementedError, RuntimeError):  # as for `unique` and `item`
                if any(map(is_large, inputs)):
                    raise
                self._results[key] = None
        return self._results[key]

    def _allocate(self, meta: Tensor) -> Tensor:
        """Return zeros with this layout. If they are large, count them until they are freed."""
        if not is_large(meta):
            return torch.zeros_like(meta, device="cpu")
        size = meta.untyped_storage().nbytes()
        flat = torch.frombuffer(self._zeros, dtype=meta.dtype, count=size // meta.itemsize)
        self._add(size)
        weakref.finalize(flat.untyped_storage(), self._add, -size)
        return flat.as_strided_(meta.shape, meta.stride())

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


class ReservedShare:
    """Stands in for vLLM, which takes its share of the GPU whenever it is awake."""

    def __init__(self, size: float) -> None:
        self._size = int(size)
        self._requests: list[Request] = []
        self.load_weights([])

    def load_weights(self, _weights: Iterable[Any]) -> None:
        self._held: Tensor | None = torch.empty(self._size // 4)

    def sleep(self) -> None:
        self._held = None

    close = sleep

    def add(self, request: Request) -> None:
        self._requests.append(request)

    def busy(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[Completion]:
        request = self._requests.pop()
        return [Completion(request.id, [0] * request.max_tokens, [0.0] * request.max_tokens)]


def attend_as_on_a_gpu(query: Tensor, key: Tensor, *args: Any, **options: Any) -> Tensor:
    """Keep all attention scores where CUDA would: for shared key heads with no flash kernel."""
    keeps_scores = query.shape[1] != key.shape[1] and key.dtype != torch.bfloat16
    with sdpa_kernel(SDPBackend.MATH if keeps_scores else SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(query, key, *args, **options)


def kernels_of_a_gpu(query: Tensor, *_: Tensor) -> list[SDPBackend]:
    has_flash = query.dtype == torch.bfloat16
    return [SDPBackend.FLASH_ATTENTION if has_flash else SDPBackend.EFFICIENT_ATTENTION]


def load_without_reading(folder: Path, dtype: torch.dtype, **_: Any) -> Any:
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()


@contextlib.contextmanager
def imagined_gpu(gpu_bytes: int, dtype: torch.dtype) -> Iterator[Counter]:
    """Have gpu_check.py act as on this GPU, and count its tensors. Nothing is compiled."""
    counter = Counter()
    stand_ins = {
        "gpu_check.ON_GPU": True,
        "gpu_check.DTYPE": dtype,
        "gpu_check.why_not_vllm": lambda _: None,
        "gpu_check.start_vllm": lambda *_, share: ReservedShare(share * gpu_bytes),
        "torch.cuda.synchronize": lambda: None,
        "torch.cuda.mem_get_info": lambda: (gpu_bytes - counter.alive, gpu_bytes),
        "torch.cuda.reset_peak_memory_stats": lambda: None,
        "torch.cuda.max_memory_allocated": lambda: counter.peak,
        # Only a model's config is saved. Its weights are zeros, so there are no scores to check.
        "transformers.PreTrainedModel.save_pretrained": lambda m, to: m.config.save_pretrained(to),
        "transformers.AutoModelForCausalLM.from_pretrained": load_without_reading,
        "nanotir.sampler.builtin.check_scores": lambda *_: None,
        # A GPU applies the causal rule with no mask in its memory.
        "nanotir.policy.attention.causal_lower_right": lambda *_: None,
        "nanotir.sampler.prefix_cache.causal_lower_right": lambda *_: None,
        "nanotir.policy.attention._choose_kernels": kernels_of_a_gpu,
        "nanotir.policy.attention.scaled_dot_product_attention": attend_as_on_a_gpu,
        "torch.nn.functional.scaled_dot_product_attention": attend_as_on_a_gpu,
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        # `load_plain` changes this for its process, and here the checks share one process.
        gqa_rule = sdpa_attention.use_gqa_in_sdpa
        stack.callback(setattr, sdpa_attention, "use_gqa_in_sdpa", gqa_rule)
        with torch.compiler.set_stance("force_eager"), counter:
            yield counter


def recipe_peak(folder: Path, gpu_bytes: int, dtype: torch.dtype) -> float:
    """Return the dry run's plan for the check `recipe`, which runs train.py in other processes."""
    cfg = get_recipe("demyagent-4b")  # the check's episodes are shorter
    model = without_weights(AutoConfig.from_pretrained(folder / "chat"))
    workload = memory.Workload(model, dtype, "vllm", cfg.max_prompt_tokens, cfg.max_prompt_tokens)
    plan = memory._memory_plan(workload, cfg, ranks=1)
    return max(plan["= while training"], plan["= at all times"] + cfg.sampler_memory * gpu_bytes)


def peak_bytes(check: str, shape_name: str) -> float:
    """Return the most bytes that one check's tensors take. `sharding` is counted on one rank."""
    shape = gpu_check.SHAPES[shape_name]
    with tempfile.TemporaryDirectory() as place:
        with imagined_gpu(*GPUS[shape_name]):
            gpu_check.save_models(Path(place), shape)
        if check == "recipe":
            return recipe_peak(Path(place), *GPUS[shape_name])
        with imagined_gpu(*GPUS[shape_name]) as counter:
            list(getattr(gpu_check, check)(Path(place), shape))
    return counter.peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=GPUS)
    args = parser.parse_args()
    gpu_bytes, dtype = GPUS[args.shape]
    limit = memory._USABLE * gpu_bytes
    print(f"Shape {args.shape}, {dtype}. Tensors may take {limit / 1e9:.1f} GB.\n")
    print("| Check | Peak, GB | Fits |\n|---|---|---|")
    all_fit = True
    for check in gpu_check.NAMES:
        peak = peak_bytes(check, args.shape)
        fits = peak <= limit
        print(f"| {check} | {peak / 1e9:.1f} | {'yes' if fits else '**NO**'} |", flush=True)
        all_fit &= fits
    sys.exit(not all_fit)


if __name__ == "__main__":
    main()
