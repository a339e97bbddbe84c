"""vllm_sampler.py: the `Sampler` of sampler.py, on a vLLM engine inside the training process.

Each rank has its own engine with the whole model, and takes turns with the trainer on one GPU:

    load_weights -> add, step, step, ... -> sleep -> (the trainer works) -> load_weights -> ...

Asleep, the engine holds neither weights nor cache. New weights are copied in a tensor at a time.
On a CPU the same calls run, but sleep frees no memory.

Imports: sampler.py for the request types; vllm, only once an engine is made.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from sampler import Completion, Request

_CPU_CACHE_TOKENS = 16384  # left to itself, vLLM would take most of the machine's memory


def why_not_vllm(model: str) -> str | None:
    """What keeps vLLM from running `model` here, if anything does."""
    on_gpu = torch.cuda.is_available()
    if find_spec("vllm") is None:
        command = "pip install -r requirements-gpu.txt" if on_gpu else "make vllm"
        return f"vLLM is not installed. `{command}` in the nanotir folder installs it"
    if not on_gpu and _head_size(AutoConfig.from_pretrained(model)) < 32:
        return "vLLM's CPU kernels need attention heads of size 32 or more"
    return None


def cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """A key and a value for each of a layer's key-value heads."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * _head_size(config) * dtype.itemsize


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class VllmSampler:
    """`max_tokens` bounds prompt plus response. `gpu_memory` is the engine's share while awake."""

    def __init__(
        self,
        model: str,
        dtype: torch.dtype,
        max_tokens: int,
        batch_size: int = 48,
        gpu_memory: float = 0.6,
        seed: int = 0,
    ) -> None:
        on_gpu, config = torch.cuda.is_available(), AutoConfig.from_pretrained(model)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the weights must be in this process
        os.environ["VLLM_NO_USAGE_STATS"] = os.environ["DO_NOT_TRACK"] = "1"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # engines do not talk to each other
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if on_gpu else "ERROR")
        from vllm import LLM

        options: dict[str, Any] = {"enable_sleep_mode": True, "gpu_memory_utilization": gpu_memory}
        if not on_gpu:
            room = max(_CPU_CACHE_TOKENS, 2 * max_tokens) * cache_bytes_per_token(config, dtype)
            options = {"enforce_eager": True, "kv_cache_memory_bytes": room}
        if torch.distributed.is_initialized():
            options["distributed_executor_backend"] = "external_launcher"
        self._llm = LLM(
            model,
            dtype=str(dtype).removeprefix("torch."),
            seed=seed,
            max_model_len=max_tokens,
            max_num_seqs=batch_size,
            enable_prefix_caching=True,
            generation_config="vllm",  # not the model's, which may add top-k or a penalty
            logprobs_mode="processed_logprobs",  # the default leaves out the temperature
            use_tqdm_on_load=False,
            **options,
        )
        with torch.device("meta"):
            shapes = AutoModelForCausalLM.from_config(config)
        self._weight_names = {name for name, _ in shapes.named_parameters()}
        self._engine, self._dtype, self._max_tokens = self._llm.llm_engine, dtype, max_tokens
        self._asleep = False
        self._so_far: dict[int, Completion] = {}  # of each unfinished request

    def add(self, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if self._asleep:  # vLLM would take the request and never finish it
            raise RuntimeError("the sampler is asleep. Call load_weights first.")
        if len(request.tokens) + request.max_tokens > self._max_tokens:
            raise ValueError(f"a request may not outgrow the engine's {self._max_tokens} tokens.")
        settings = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            stop_token_ids=list(request.stop_ids),
            ignore_eos=True,  # only the request's own stop ids count
            stop=list(request.stop_strings),
            detokenize=bool(request.stop_strings),
            skip_special_tokens=False,  # a stop string may hold one
            logprobs=0,  # the sampled token's alone
            output_kind=RequestOutputKind.DELTA,  # an aborted request would return nothing
        )
        prompt: Any = {"prompt_token_ids": list(request.tokens)}
        self._engine.add_request(str(request.id), prompt, settings)
        self._so_far[request.id] = Completion(request.id, [], [], "paused")

    def busy(self) -> bool:
        return self._engine.has_unfinished_requests()

    def step(self) -> list[Completion]:
        finished = []
        for output in self._engine.step() if self.busy() else ():
            (new,), so_far = output.outputs, self._so_far[int(output.request_id)]
            for token, logprobs in zip(new.token_ids, new.logprobs, strict=True):
                so_far.tokens.append(token)
                so_far.logprobs.append(logprobs[token].logprob)
            if output.finished:
                finished.append(replace(self._so_far.pop(so_far.id), finish=_finish(new)))
        return finished

    def pause(self) -> list[Completion]:
        paused, self._so_far = self._so_far, {}
        self._engine.abort_request(list(map(str, paused)))
        return list(paused.values())

    def sleep(self) -> None:
        if self.busy():  # vLLM would drop the requests, yet go on reporting them as unfinished
            raise RuntimeError("the sampler cannot sleep while requests are unfinished.")
        if not self._asleep:
            self._llm.sleep(level=2)
        self._asleep = True

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # vLLM joins q, k and v into one tensor, and calls it loaded once any of them has come.
        missing = set(self._weight_names)

        def arriving() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                missing.discard(name)
                yield name, tensor.detach().to(self._dtype)

        def load(model: Any) -> set[str]:
            loaded = model.load_weights(arriving())
            return {name for name, _ in model.named_parameters()} - loaded

        self._wake("weights")
        (untouched,) = self._llm.apply_model(load)
        if absent := missing or untouched:
            raise ValueError(f"{len(absent)} tensors did not arrive, such as {min(absent)}")
        self._wake("kv_cache")
        self._asleep = False
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM kept a prefix cache that the old weights had computed.")

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _wake(self, part: str) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # what the trainer has freed, torch still holds
            self._llm.wake_up(tags=[part])


def _finish(sample: Any) -> Any:
    if sample.finish_reason == "length":
        return "length"
    if sample.finish_reason != "stop":
        raise RuntimeError(f"vLLM ended a request with {sample.finish_reason!r}.")
    return "stop_string" if isinstance(sample.stop_reason, str) else "stop_id"
