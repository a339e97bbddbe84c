"""Tokens in, tokens and their log-probs out.

protocol.py      what a sampler is
vllm.py          the one for GPUs; vllm_setup.py starts its engine
builtin.py       the one for CPUs, and for where vLLM is not installed; prefix_cache.py serves it
"""

from nanotir.sampler.builtin import TransformersSampler
from nanotir.sampler.protocol import Completion, Request, Sampler
from nanotir.sampler.vllm import VllmSampler

__all__ = ["Completion", "Request", "Sampler", "TransformersSampler", "VllmSampler"]
