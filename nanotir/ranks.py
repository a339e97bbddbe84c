"""The processes of a run, and how they keep in step.

`accelerate launch` starts one process, a rank, for each GPU. All run the same script on the same
data. They part ways in two places only: each rolls out its own share of the episodes (`share`),
and each trains on its own micro-batches (packing.py). A laptop is the case of one rank.

A function that all ranks must call together is a collective. This file holds ours, apart from
FSDP's. If one rank skips such a call, the others wait for it until they time out.
"""

import contextlib
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from nanotir import stopping
from nanotir.errors import Stopped, TrainingError

_Value = TypeVar("_Value")

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))

_work_seconds = 0.0  # spent in `share` since the last `imbalance_since_last_call`


def gather(value: _Value) -> list[_Value]:
    """Return every rank's value. This waits for the slowest, so `gather(None)` is a barrier."""
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


def sum_over_ranks(value: float) -> float:
    """Return the sum of every rank's value."""
    return sum(gather(value))


def share(count: int, work: Callable[[slice], list[_Value]]) -> list[_Value]:
    """Do `work` on every R-th of `count` items, and return the results of all R ranks, in order.

    A stop cuts `work` short, so it must not change the model or talk to other ranks. If it fails
    on one of several ranks, all raise TrainingError.
    """
    global _work_seconds
    started = time.perf_counter()
    results: list[_Value] | TrainingError | None  # None on a rank that is stopped
    try:
        results = stopping.run_until_stopped(lambda: work(slice(RANK, count, RANKS)))
    except Exception:
        if RANKS == 1:
            raise
        results = TrainingError(f"rank {RANK} failed. {traceback.format_exc()}")
    _work_seconds += time.perf_counter() - started

    all_results: list[Any] = [None] * count
    # After a stop no result counts: a reward function may have caught it, and made up a score.
    for rank, part in enumerate(gather(None if stopping.received_signal() else results)):
        if part is None:
            raise KeyboardInterrupt
        if isinstance(part, TrainingError):
            raise part
        all_results[rank::RANKS] = part
    return all_results


def imbalance_since_last_call() -> float:
    """Return the slowest rank's time in `share`, divided by the mean of all ranks' times."""
    global _work_seconds
    seconds, _work_seconds = gather(_work_seconds), 0.0
    return max(seconds) * RANKS / sum(seconds) if any(seconds) else 1.0


def on_rank_zero(work: Callable[[], Any]) -> Any:
    """Return `work()` on rank 0, and None on the others. Bad input or a bad disk raises on all."""
    result = None
    try:
        if RANK == 0:
            result = work()
    except (ValueError, OSError) as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        gather(kind(str(error)))  # a library's own error type may not pickle
        raise
    failure = gather(None)[0]
    if failure is not None:
        raise failure
    return result


def is_raised_on_all_ranks(error_type: type[BaseException]) -> bool:
    """Say whether the ranks are still in step after this error, and so can save together."""
    return RANKS == 1 or issubclass(error_type, KeyboardInterrupt | TrainingError)


def stop_if_asked() -> None:
    """Raise KeyboardInterrupt on every rank, if any has had a signal to stop."""
    if any(gather(stopping.received_signal())):
        raise KeyboardInterrupt


@contextlib.contextmanager
def stoppable(farewell: str) -> Iterator[None]:
    """Let a signal stop all ranks together in this block, as stopping.py describes."""
    with stopping.catching_signals():
        try:
            yield
        except KeyboardInterrupt:
            print(farewell, flush=True)
            raise Stopped(max(gather(stopping.received_signal())) or signal.SIGINT) from None
