"""The sampler for GPUs: a vLLM engine inside the training process.

Each rank has its own engine, with the whole model. Engine and trainer are colocated: they share one
GPU, and take turns with most of its memory.

                      the engine holds                  the trainer holds
    while sampling    the model, and the KV cache       its shard of the weights and of AdamW
    while training    nothing: it sleeps                those, and gradients and activations

The KV cache keeps attention's keys and values for every token so far, so that each new token needs
only its own forward pass. It fills whatever the weights leave of `--sampler-memory`.

So a step calls `load_weights`, then `add` and `step` many times, and then `sleep`. If you run vLLM
on a CPU, `sleep` frees no memory. vLLM is optional, so it is imported late.
"""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from nanotir.model_checks import without_weights
from nanotir.sampler.protocol import Completion, Request
from nanotir.sampler.vllm_setup import cpu_options, set_environment


class VllmSampler:
    """A `Sampler` that runs a vLLM engine in this process."""

    def __init__(
        self,
        model: str,
        dtype: torch.dtype,
        max_tokens: int,  # of prompt plus response
        batch_size: int = 48,  # --sampler-batch
        gpu_memory: float = 0.6,  # --sampler-memory: its share of the GPU while it is awake
        seed: int = 0,
    ) -> None:
        on_gpu = torch.cuda.is_available()
        config = AutoConfig.from_pretrained(model)
        set_environment(on_gpu)
        from vllm import LLM

        options: dict[str, Any]
        if on_gpu:
            options = {"enable_sleep_mode": True, "gpu_memory_utilization": gpu_memory}
        else:
            options = cpu_options(config, dtype, max_tokens)
        if torch.distributed.is_initialized():  # accelerate has started the ranks; vLLM starts none
            options["distributed_executor_backend"] = "external_launcher"
        self._llm = LLM(
            model,
            dtype=str(dtype).removeprefix("torch."),
            seed=seed,
            max_model_len=max_tokens,
            max_num_seqs=batch_size,
            enable_prefix_caching=True,  # reuses the KV cache of a prompt, and of earlier turns
            generation_config="vllm",  # not the model's, which may add top-k or a penalty
            logprobs_mode="processed_logprobs",  # the default leaves out the temperature
            use_tqdm_on_load=False,
            **options,
        )
        self._engine = self._llm.llm_engine
        self._weight_names = {name for name, _ in without_weights(config).named_parameters()}
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._dtype = dtype
        self._max_tokens = max_tokens
        self._asleep = False
        self._requests: dict[int, Request] = {}  # the unfinished ones, by their id
        self._so_far: dict[int, Completion] = {}  # what each of them has sampled

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up, and copy in the policy's weights. They come unsharded, one tensor at a time."""
        never_sent = set(self._weight_names)

        def arriving() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                never_sent.discard(name)
                yield name, tensor.detach().to(self._dtype)

        def load(model: Any) -> set[str]:
            """Fill vLLM's own model, and return the names of the weights that got nothing."""
            loaded = model.load_weights(arriving())
            return {name for name, _ in model.named_parameters()} - loaded

        self._wake("weights")  # memory for them, with nothing in it yet
        (never_loaded,) = self._llm.apply_model(load)  # one result for each worker; we have one
        # A missing weight would be garbage, with no error. `never_loaded` can miss one: vLLM fuses
        # q, k and v, and calls them loaded once any has come. `never_sent` catches that.
        absent = never_sent or never_loaded
        if absent:
            raise ValueError(f"{len(absent)} tensors did not arrive, such as {min(absent)}")
        self._wake("kv_cache")  # only now, since gathering the weights needed some room
        self._asleep = False
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM kept a prefix cache that the old weights had computed.")

    def _wake(self, part: str) -> None:
        """Give a sleeping engine back the memory for its "weights" or its "kv_cache"."""
        if self._asleep:
            torch.cuda.empty_cache()  # what the trainer has freed, torch still holds
            self._llm.wake_up(tags=[part])

    def sleep(self) -> None:
        """Give the GPU's memory to the trainer."""
        if self.busy():  # vLLM would drop the requests, yet go on reporting them as unfinished
            raise RuntimeError("the sampler cannot sleep while requests are unfinished.")
        if not self._asleep:
            self._llm.sleep(level=2)  # discards the weights and the KV cache
        self._asleep = True

    def add(self, request: Request) -> None:
        """Queue a request. It joins the running batch at the next `step`."""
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
            detokenize=False,  # that would double the engine's CPU time; `step` finds stop strings
            logprobs=0,  # return the sampled token's log-prob, and that of 0 others
            output_kind=RequestOutputKind.DELTA,  # each step's new tokens, which `pause` needs
        )
        prompt: Any = {"prompt_token_ids": list(request.tokens)}
        self._engine.add_request(str(request.id), prompt, settings)
        self._requests[request.id] = request
        self._so_far[request.id] = Completion(request.id, tokens=[], logprobs=[])

    def busy(self) -> bool:
        return self._engine.has_unfinished_requests()

    def step(self) -> list[Completion]:
        """Sample a token for each running request, and return the requests that finished."""
        if not self.busy():
            return []
        finished = []
        for output in self._engine.step():
            request_id = int(output.request_id)
            request = self._requests[request_id]
            so_far = self._so_far[request_id]
            (new,) = output.outputs  # a request has one sample, and this is what the step added
            for token, logprobs in zip(new.token_ids, new.logprobs, strict=True):
                so_far.tokens.append(token)
                so_far.logprobs.append(logprobs[token].logprob)
                if request.is_finished(so_far.tokens, self._tokenizer):
                    del self._requests[request_id], self._so_far[request_id]
                    # vLLM knows our stop ids, but not our stop strings, so it might go on.
                    self._engine.abort_request([output.request_id])
                    # `replace` builds a new `Completion`, whose constructor refuses NaN log-probs.
                    finished.append(replace(so_far))
                    break
            if output.finished and request_id in self._requests:
                raise RuntimeError(f"vLLM ended a request with {new.finish_reason!r}.")
        return finished

    def pause(self) -> list[Completion]:
        """End every unfinished request, and return what each has sampled so far."""
        paused = list(self._so_far.values())
        self._requests = {}
        self._so_far = {}
        self._engine.abort_request([str(completion.id) for completion in paused])
        return paused

    def close(self) -> None:
        """Shut the engine down and free its memory."""
        if self._asleep:  # on CUDA, the shutdown would free the sleeping memory a second time
            # If there is no room to wake, an error is ending the run, and this must not hide it.
            with contextlib.suppress(RuntimeError):
                self._llm.wake_up()  # with no tags it wakes what sleeps, and needs no weights
            self._asleep = False
        self._engine.engine_core.shutdown()
        del self._llm, self._engine  # only then is all its memory free for a later engine
        gc.collect()
