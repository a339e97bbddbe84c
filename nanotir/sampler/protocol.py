"""A sampler is an engine that the caller drives.

`add` requests at any time, call `step` to move all of them on by a token and collect those that
finished, and `load_weights` after an update. So an episode whose tool call is back joins the
running batch at once.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Request:
    """Tokens to continue, how to sample, and when to stop."""

    id: int  # unique among the unfinished requests; lower ids are served first
    tokens: list[int]
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    seed: int = 0

    def is_finished(self, sampled: list[int], tokenizer: Any) -> bool:
        """Say whether the newest of the `sampled` tokens ends this request."""
        for stop in self.stop_strings:
            # A token is a byte or more, so this many tokens hold the whole string.
            n_tokens = len(stop.encode()) + 1
            if stop in tokenizer.decode(sampled[-n_tokens:]):
                return True
        return sampled[-1] in self.stop_ids or len(sampled) >= self.max_tokens


@dataclass(frozen=True)
class Completion:
    """What was sampled for a request."""

    id: int
    tokens: list[int]  # includes the stop id, or the whole token that completed a stop string
    logprobs: list[float]  # under the distribution that was sampled: after temperature and top-p

    def __post_init__(self) -> None:
        if math.isnan(sum(self.logprobs)):
            raise FloatingPointError(
                "the model's logits are not numbers. In float16, its activations may have "
                "overflowed: pass --dtype float32. Otherwise its weights are damaged."
            )


class Sampler(Protocol):
    """What a rollout needs of an inference engine."""

    def add(self, request: Request) -> None:
        """Queue a request."""

    def step(self) -> list[Completion]:
        """Do a token's worth of work, and return the requests that finished."""

    def busy(self) -> bool:
        """Say whether any request is unfinished."""

    def pause(self) -> list[Completion]:
        """End every unfinished request, and return what each has sampled so far."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Sample from these weights from now on. Every parameter must be given."""

    def sleep(self) -> None:
        """When no request is unfinished, give up memory to the trainer, until `load_weights`."""

    def close(self) -> None:
        """End the engine. With several ranks, call this last: vLLM ends their connection too."""
