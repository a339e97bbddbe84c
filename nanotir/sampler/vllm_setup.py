"""What vLLM needs before it starts: whether it can run here, its environment, and its memory."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoConfig

_CPU_CACHE_TOKENS = 16384  # left to itself, vLLM would take most of the machine's memory


def why_not_vllm(model: str) -> str | None:
    """Say what keeps vLLM from running `model` here, or return None if nothing does."""
    on_gpu = torch.cuda.is_available()
    if find_spec("vllm") is None:
        command = "pip install -r requirements-gpu.txt" if on_gpu else "make vllm"
        return f"vLLM is not installed. `{command}` in the nanotir folder installs it"
    if not on_gpu and _head_size(AutoConfig.from_pretrained(model)) < 32:
        return "vLLM's CPU kernels need attention heads of size 32 or more"
    return None


def cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """Return how many bytes one token takes in the KV cache, over all layers."""
    config = config.get_text_config()  # a multimodal model nests it
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    vectors = 2 * config.num_hidden_layers * kv_heads  # a key and a value for each head
    return vectors * _head_size(config) * dtype.itemsize


def _head_size(config: Any) -> int:
    config = config.get_text_config()
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def cpu_options(config: Any, dtype: torch.dtype, max_tokens: int) -> dict[str, Any]:
    """Return the engine's options for a CPU: no compilation, and a KV cache of a fixed size."""
    cache_tokens = max(_CPU_CACHE_TOKENS, 2 * max_tokens)
    cache_bytes = cache_tokens * cache_bytes_per_token(config, dtype)
    return {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes}


def set_environment(on_gpu: bool) -> None:
    """Set the environment variables that vLLM reads. Call this before importing it."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the weights must be in this process
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["DO_NOT_TRACK"] = "1"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # engines do not talk to each other
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if on_gpu else "ERROR")
