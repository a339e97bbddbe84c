"""The policy's forward pass: from a packed batch to the log-prob of each of the model's tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanotir.grpo_tcr import token_logprobs
from nanotir.hardware import best_device
from nanotir.packing import Batch, Row, make_batch
from nanotir.policy.attention import Branches
from nanotir.ranks import gather

LOGITS_CHUNK = 512  # tokens whose logits are made at one time
_MAX_KEPT_LOGITS = 2**26  # so few (256 MiB) may all wait for the backward pass


class Scorer(nn.Module):
    """A forward pass that ends in log-probs, since 20,000 tokens' logits would take 12 GB."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._logits_scaling = getattr(model.config, "logits_scaling", 1)  # Granite divides by it

    def forward(self, batch: Batch, temperature: float, with_entropy: bool) -> tuple[Tensor, Any]:
        """Return the log-prob of each token in the mask, and its entropy or None. Both are flat."""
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
            chunk_logprobs, chunk_entropies = read_out(*chunk, temperature, with_entropy)
            logprobs.append(chunk_logprobs)
            entropies.append(chunk_entropies)
        entropy = torch.cat(entropies)[target_of_token] if with_entropy else None
        return torch.cat(logprobs)[target_of_token], entropy

    def read_out(self, states: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """Turn hidden states into logits, and those into log-probs by `token_logprobs`."""
        logits = self.model.get_output_embeddings()(states / self._logits_scaling)
        return token_logprobs(logits, *arguments)


def score_packed(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens (B, T), and the log-probs that training would give all but the first."""
    batch = make_batch([Row(tokens=row, mask=[1] * len(row)) for row in tokens.tolist()])
    logprobs, _ = Scorer(model)(batch, temperature=1.0, with_entropy=False)
    return tokens, logprobs.view(len(tokens), -1)


def check_compiler() -> None:
    """Compile a tiny function, and raise a ValueError on every rank if that fails on any.

    This needs no model, so a missing compiler shows before any long work, and in the dry run.
    """
    failure = None
    try:
        torch.compile(lambda numbers: numbers + 1)(torch.zeros(2, device=best_device()))
    except Exception as error:  # Triton and the C++ compiler each have their own kinds
        failure = str(error).strip().partition("\n")[0]
    for cause in gather(failure):
        if cause is not None:
            raise ValueError(
                f"torch.compile does not work here ({cause}). It needs a C++ compiler, and on a "
                "GPU also Triton and Python's headers. Install them (on Debian or Ubuntu: apt "
                "install build-essential python3-dev), or pass --no-compile. On a GPU, vLLM always "
                "compiles, so there you would also need --sampler transformers."
            )


def compile_parts(layers: Sequence[nn.Module], scorer: Scorer) -> None:
    """Fuse the small operations between the matrix products: norms, rotation, softmax and so on.

    Each part is compiled in place, so the weights keep their names and other models stay as they
    are. FSDP and gradient checkpointing wrap whole layers, and so stay outside the compiled code.
    """
    # Inductor would use this reduction in the norms' backward pass of long rows only. It has given
    # wrong gradients elsewhere, with no error (pytorch#193061).
    options: Any = {"triton.mix_order_reduction": False}
    for layer in layers:
        for part in layer.children():  # the layers are alike, so they share the compiled code
            part.compile(dynamic=True, options=options)  # for rows of any length
    compiled = torch.compile(scorer.read_out, dynamic=True, options=options)
    scorer.read_out = compiled  # type: ignore[method-assign]
