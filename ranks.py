"""ranks.py: the processes of a run, and how they keep in step.

`accelerate launch` starts one process, a rank, for each GPU. All run the same script on the same
data. They part ways in two places only: each rolls out its own share of the problems (`share`),
and each trains on its own micro-batches (policy.py). A laptop is the case of one rank.

Ctrl-C and SIGTERM raise KeyboardInterrupt on all ranks at the same place, and never in the middle
of an optimizer step or a save.

Imports: torch; psutil to count cores.
"""

import contextlib
import ctypes
import os
import platform
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import psutil
import torch
import torch.distributed as dist

_Value = TypeVar("_Value")

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
_RANKS_HERE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # read now: vLLM overwrites it

_stop_signal = 0  # the signal that has asked this rank to stop
_stop_at_once = False


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def compute_dtype(name: str) -> torch.dtype:
    """The dtype called `name`. "auto" is bfloat16 unless the hardware would have to emulate it."""
    if name != "auto":
        return getattr(torch, name)
    if best_device() == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def own_cores() -> int:
    """This rank's share of the machine's cores."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, allowed // _RANKS_HERE)


def gather(value: _Value) -> list[_Value]:
    """Every rank's value, by rank. It waits for the slowest, so it also serves as a barrier."""
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


def share(count: int, work: Callable[[slice], list[_Value]]) -> list[_Value]:
    """Each rank does `work` on its own slice of `count` items, and gets the results of all.

    A stop cuts `work` short, so it must not change the model or talk to other ranks.
    """
    global _stop_at_once
    results = None
    try:
        _stop_at_once = True
        if not _stop_signal:
            results = work(slice(count * RANK // RANKS, count * (RANK + 1) // RANKS))
        _stop_at_once = False
    except KeyboardInterrupt:
        results = None
    finally:
        _stop_at_once = False
    parts = gather(results)
    if None in parts:
        raise KeyboardInterrupt
    return [result for part in parts for result in part or ()]


def stop_if_asked() -> None:
    if any(gather(_stop_signal)):
        raise KeyboardInterrupt


@contextlib.contextmanager
def stoppable(farewell: str) -> Iterator[None]:
    """In here, a stop waits for `share` or `stop_if_asked`. A second Ctrl-C does not."""

    def ask_to_stop(number: int, _frame: Any) -> None:
        global _stop_signal, _stop_at_once
        _stop_signal = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if _stop_at_once:
            _stop_at_once = False
            raise KeyboardInterrupt

    global _stop_signal
    previous = {n: signal.signal(n, ask_to_stop) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        print(farewell, flush=True)
        sys.exit(128 + max(signal.SIGINT, *gather(_stop_signal)))
    finally:
        _stop_signal = 0
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def joined(timeout: float, deterministic: bool = False) -> Iterator[None]:
    """Wraps a script's work. A rank waits `timeout` seconds for the others; only rank 0 prints."""
    _tune_process(deterministic)
    if RANKS == 1:
        yield
        return
    if best_device() == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if best_device() == "cuda" else "gloo"
    store, _, _ = next(dist.rendezvous("env://"))
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=RANK, world_size=RANKS, timeout=limit)
    if RANK > 0:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    try:
        yield
    except BaseException as error:
        _fail(error, store)
    if dist.is_initialized():  # vLLM takes the group down with it
        dist.destroy_process_group()


def _fail(error: BaseException, store: Any) -> NoReturn:
    """Exit with no clean-up, which would wait for the other ranks. The launcher then ends those."""
    sys.stdout.flush()
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        os._exit(error.code)
    own = f"[rank {RANK}] {error if isinstance(error, SystemExit) else traceback.format_exc()}"
    if "Timed out" in own:
        own += "If another rank was only slow, raise --collective-timeout."
    first = own  # The others fail too, on a broken connection. Only the first message is the cause.
    with contextlib.suppress(RuntimeError):
        first = store.compare_set("failure", "", own).decode()
    last_line = first.strip().splitlines()[-1]
    print(own if first == own else f"[rank {RANK}] ends too: {last_line}", file=sys.__stderr__)
    os._exit(1)


def _tune_process(deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    if sys.platform == "linux" and RANKS == _RANKS_HERE:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one machine needs no network
    if best_device() != "cpu":
        # cuDNN's attention makes a plan for each new shape, and here nearly every shape is new.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return
    if _launcher_chose_one_thread():
        physical = (psutil.cpu_count(logical=False) or 1) // _RANKS_HERE
        torch.set_num_threads(max(1, min(own_cores(), physical)))
    if platform.libc_ver()[0] == "glibc":
        # malloc gives each large tensor back to the system when it is freed, and the next one pays
        # for fresh pages, which is slow in a virtual machine. Keep the memory instead.
        mallopt, mmap_max, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def _launcher_chose_one_thread() -> bool:
    """accelerate launch sets OMP_NUM_THREADS=1, which suits a GPU, unless the user gave a count."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return False
    launcher = psutil.Process(os.getppid())
    given = "OMP_NUM_THREADS" in launcher.environ() or "cpu_threads" in str(launcher.cmdline())
    return not given
