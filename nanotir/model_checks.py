"""Load a model, and refuse one whose sequences cannot be packed into one row.

Both the trainer and the built-in sampler pack. The config tells of some models that cannot be
packed. For the rest, a few sequences are scored both packed and alone.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

# How far packed and plain log-probs may differ, as a share of their std. Qwen2.5's attention scores
# are so large that float32's rounding alone may reach 3e-3.
_TOLERANCE = 8e-3
_ADVICE = "Use a model like Llama, Qwen2.5 or Qwen3. This one can only be evaluated, on vLLM."


def check_model(model: str, episode_tokens: int = 0, *, packed: bool = True) -> int:
    """Refuse a model that cannot work, before its weights load. Return its context length.

    The trainer and the built-in sampler pack sequences. Pass `packed=False` if only vLLM is to run.
    """
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the Hub client has an error type for each way to fail
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the model {model!r}. Pass --model a Hub id or a model folder. ({cause})"
        ) from None
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if packed:
        check_layers(model, config)
        _check_logits(model, config)
        context = min(context, packing_limit(config))
    if episode_tokens > context:
        raise ValueError(
            f"{model} sees {context} tokens at once, but an episode may take {episode_tokens}. "
            "Lower --max-prompt-tokens or --max-response-tokens."
        )
    return context


def _check_logits(model: str, config: Any) -> None:
    """Refuse a model that rescales its logits in a way that the trainer's `read_out` does not."""
    for name in ("final_logit_softcapping", "logit_scale"):
        if getattr(config.get_text_config(), name, None) not in (None, 1):
            raise ValueError(
                f"{model} rescales its logits. Use a model like Llama, Qwen2.5 or Qwen3."
            )


def check_layers(name: str, config: Any) -> None:
    """Refuse a model whose config shows that it has more than plain attention."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is not a causal language model. Pass --model one that is.")
    refusal = f"so its sequences cannot be packed. {_ADVICE}"
    for setting in ("layer_types", "layers_block_type"):
        for kind in getattr(config.get_text_config(), setting, None) or ():
            if kind not in ("attention", "full_attention", "sliding_attention"):
                raise ValueError(f"{name} has layers of the type {kind!r}, {refusal}")
    try:
        without_weights(config, attn_implementation="sdpa")
    except ValueError:
        raise ValueError(f"{name} has its own kind of attention, {refusal}") from None


def without_weights(config: Any, **options: Any) -> Any:
    """Build a model that has the shapes of its weights, but takes no memory for them."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, **options)


def load_model(name: str, dtype: torch.dtype) -> Any:
    """Load a model in eval mode, since dropout would make the importance ratio differ from 1."""
    # By default, newer transformers would download kernels from the Hub and swap them in.
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False).eval()


@contextmanager
def naming_damaged_weights(model: str) -> Iterator[None]:
    """If this block cannot read a file of weights, raise an error that names the model."""
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"the weights in {model} are damaged ({error}). Restore them.") from None


def packing_limit(config: Any) -> int:
    """Return the length up to which a sequence scores alike packed and alone."""
    text_config = config.get_text_config()  # a multimodal model nests it
    # The attention masks here know of no windows or chunks, so a sequence must fit into one.
    limits = [
        getattr(text_config, "sliding_window", None),
        getattr(text_config, "attention_chunk_size", None),
    ]
    # Two kinds of RoPE change the angles of a whole row once any position in it passes a length.
    rope = getattr(text_config, "rope_parameters", None) or {}
    ropes_by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in ropes_by_layer_type or [rope]:
        rope_type = parameters.get("rope_type", "default")
        if rope_type == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in rope_type:
            limits.append(text_config.max_position_embeddings)
    return min(limit or sys.maxsize for limit in limits)


def check_length(tokens: int, limit: int) -> None:
    """Refuse a sequence that is longer than the `packing_limit` of its model."""
    if tokens > limit:
        raise ValueError(
            f"a sequence may not outgrow {limit} tokens, the model's sliding window or the length "
            "at which its RoPE changes."
        )


def check_scores(
    name: str,
    model: Any,
    attention: str,  # the name under which our attention is registered with transformers
    score_packed: Callable[[Tensor], tuple[Tensor, Tensor]],
    device: str,
    advice: str = _ADVICE,
) -> None:
    """Refuse a model that scores differently packed than plain transformers scores it.

    `score_packed` takes tokens (B, T). It returns them, with any that it has added, and the
    log-probs (B, K) of the last K.
    """
    try:
        with torch.no_grad(), _in_float32(model, device):
            tokens, packed = score_packed(_sample_tokens(model))
            alone = _score_alone(model, tokens.to(device), attention)[:, -packed.shape[1] :]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a layer that we do not know of can fail in any way
        raise ValueError(f"{name} fails on packed sequences ({error!r}). {advice}") from error

    if not alone.isfinite().all():
        raise ValueError(f"{name} gives log-probs that are not finite. Its weights are damaged.")
    gaps = (packed.cpu() - alone.cpu()).abs().amax(dim=1)  # (B,)
    # A fault shows in most sequences. In one, rounding alone may have chosen another expert.
    gap = float(gaps.median())
    is_alike = gap <= _TOLERANCE * float(alone.std()) + 1e-5  # False for NaN
    if not is_alike:
        raise ValueError(
            f"{name} scores a sequence differently packed and alone: its log-probs are off by "
            f"{gap:.2g}. {advice}"
        )


def _sample_tokens(model: Any) -> Tensor:
    """Return two groups of four random sequences. Each group shares its first three tokens."""
    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)  # the global one must not move
    prompts = torch.randint(vocabulary, (2, 3), generator=generator)
    replies = torch.randint(vocabulary, (8, 5), generator=generator)
    return torch.cat([prompts.repeat_interleave(4, dim=0), replies], dim=1)


def _score_alone(model: Any, tokens: Tensor, attention: str) -> Tensor:
    """Return the log-probs of all tokens but the first, by the model's own code. (B, T - 1)."""
    model.set_attn_implementation("eager")
    logits = model(input_ids=tokens, use_cache=False).logits
    model.set_attn_implementation(attention)
    return logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[:, :, 0]


@contextmanager
def _in_float32(model: Any, device: str) -> Iterator[None]:
    """Compute in full float32 on `device`. The rounding of bfloat16 would hide a small fault."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backends = [library.matmul for library in libraries]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"  # a calling program may have asked for less
    try:
        with torch.autocast(torch.device(device).type, enabled=False), _CastWeights(model, device):
            yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


class _CastWeights(TorchFunctionMode):
    """Hands each operation a float32 copy of its weights, so that no whole second model is held."""

    def __init__(self, model: Any, device: str) -> None:
        super().__init__()
        self._weights = {*model.parameters(), *model.buffers()}
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor not in self._weights:
            return tensor
        tensor = tensor.to(self._device)
        return tensor.float() if tensor.is_floating_point() else tensor
