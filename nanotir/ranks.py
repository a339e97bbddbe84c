"""The processes of a run, and how they keep in step.

`accelerate launch` starts one process, a rank, for each GPU. All run the same script on the same
data. They part ways in two places only: each rolls out its own share of the episodes (`share`),
and each trains on its own micro-batches (packing.py). A laptop is the case of one rank.

Ctrl-C, SIGTERM and SIGHUP (a dropped terminal) raise KeyboardInterrupt on all ranks at the same
place, and never in the middle of an optimizer step or a save.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil
import torch
import torch.distributed as dist
import torch.utils.deterministic

from nanotir.errors import FORESEEN, Stopped, TrainingError, describe

# Every script that runs a model imports this file before any that Windows cannot import.
if find_spec("fcntl") is None:
    sys.exit("error: nanotir needs Linux or macOS. On Windows, run it in WSL (wsl --install).")

_Value = TypeVar("_Value")

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
_RANKS_HERE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # read now: vLLM overwrites it

# On a CPU, each large tensor takes fresh pages, which is slow in a virtual machine. Huge pages are
# ten times faster. torch reads this when it makes its first tensor.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_DEVICES = Path("/dev")

_stop_signal = 0  # the signal that has asked this rank to stop
_stop_at_once = False
_work_seconds = 0.0  # in `share`, since the last `take_imbalance`


def best_device() -> str:
    """Return "cuda" if there is a GPU, and else "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_gpu() -> None:
    """Refuse to fall back on the CPU beside an NVIDIA GPU, unless the user has hidden that."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if best_device() == "cuda" or is_hidden or not any(_DEVICES.glob("nvidia[0-9]*")):
        return
    if torch.version.cuda is None:
        cause = "it is a build for CPUs. Install one for CUDA"
    else:
        cause = (
            f"it needs a driver for CUDA {torch.version.cuda} (580 or newer for CUDA 13). Compare "
            "that with nvidia-smi, and upgrade the driver or install another build of torch"
        )
    raise ValueError(
        f"this machine has an NVIDIA GPU that torch {torch.__version__} cannot use: {cause}. "
        'To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
    )


def compute_dtype(name: str) -> torch.dtype:
    """Return the dtype called `name`. "auto" is bfloat16, unless that would be emulated."""
    if name != "auto":
        return getattr(torch, name)
    if best_device() == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16  # as on a T4 or a V100
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def own_cores() -> int:
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))  # those that this process may use
    return max(1, cores // _RANKS_HERE)


def gather(value: _Value) -> list[_Value]:
    """Return every rank's value. This waits for the slowest, so `gather(None)` is a barrier."""
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


def share(count: int, work: Callable[[slice], list[_Value]]) -> list[_Value]:
    """Do `work` on every R-th of `count` items, and return the results of all R ranks, in order.

    A stop cuts `work` short, so it must not change the model or talk to other ranks. If it fails
    on one of several ranks, all raise TrainingError.
    """
    global _stop_at_once, _work_seconds
    started = time.perf_counter()
    results: list[_Value] | TrainingError | None = None  # stays None on a rank that is stopped
    try:
        _stop_at_once = True
        if not _stop_signal:
            results = work(slice(RANK, count, RANKS))
    except KeyboardInterrupt:
        results = None
    except Exception:
        _stop_at_once = False  # a stop from here on would skip the `gather` below
        if RANKS == 1:
            raise
        results = TrainingError(f"rank {RANK} failed. {traceback.format_exc()}")
    finally:
        _stop_at_once = False
    _work_seconds += time.perf_counter() - started

    all_results: list[Any] = [None] * count
    # After a stop no result counts: a reward function may have caught it, and made up a score.
    for rank, part in enumerate(gather(None if _stop_signal else results)):
        if part is None:
            raise KeyboardInterrupt
        if isinstance(part, TrainingError):
            raise part
        all_results[rank::RANKS] = part
    return all_results


def take_imbalance() -> float:
    """Return the slowest rank's time in `share` over the mean, and start counting afresh."""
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
    signals = [_stop_signal] if _stop_at_once else gather(_stop_signal)  # `share` tells the others
    if any(signals):
        raise KeyboardInterrupt


@contextlib.contextmanager
def stoppable(farewell: str) -> Iterator[None]:
    """Make a stop wait for `share` or `stop_if_asked`. A second Ctrl-C does not wait."""

    def ask_to_stop(number: int, _frame: Any) -> None:
        global _stop_signal
        _stop_signal = _stop_signal or number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        _discard_unread_output()  # on any signal, since a second can cut SIGHUP's handler short
        is_cleaning_up = type(sys.exception()) is KeyboardInterrupt  # not an earlier run's Stopped
        if _stop_at_once and not is_cleaning_up:
            raise KeyboardInterrupt

    def keep_asking(thread_id: int) -> None:
        """Repeat the stop, since a finalizer or a bare `except:` swallows a KeyboardInterrupt."""
        while not is_over.wait(0.1):
            if _stop_signal and _stop_at_once:
                signal.pthread_kill(thread_id, signal.SIGTERM)

    global _stop_signal
    is_over = threading.Event()
    asker = threading.Thread(target=keep_asking, args=[threading.get_ident()], daemon=True)
    asker.start()
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other can take signals
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, ask_to_stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run goes on
            previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, ask_to_stop)
    try:
        yield
    except KeyboardInterrupt:
        print(farewell, flush=True)
        raise Stopped(max(gather(_stop_signal)) or signal.SIGINT) from None
    finally:
        is_over.set()
        asker.join()  # with the old handlers back, a late SIGTERM would kill the process
        _stop_signal = 0
        for number, handler in previous.items():
            signal.signal(number, handler)


def _discard_unread_output() -> None:
    """Point stdout and stderr at /dev/null if their terminal or pipe is gone, or a print fails."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, event in streams.poll(0):
        if event != select.POLLNVAL:  # macOS cannot poll some terminals
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextlib.contextmanager
def joined(timeout: float, deterministic: bool = False) -> Iterator[None]:
    """Join the other ranks for this block. One waits `timeout` seconds; only rank 0 prints."""
    _tune_process()
    with _deterministic_algorithms(deterministic):
        if RANKS == 1:
            yield
        else:
            with _process_group(timeout):
                yield


@contextlib.contextmanager
def _process_group(timeout: float) -> Iterator[None]:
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
    if isinstance(error, Stopped):
        os._exit(error.exit_status)
    cause = describe(error) if isinstance(error, FORESEEN) else traceback.format_exc()
    message = f"[rank {RANK}] {cause}"
    if "Timed out" in message:
        message += "If another rank was only slow, raise --collective-timeout."

    # The others fail too, on a broken connection. Only the first message gives the cause.
    first_message = message
    with contextlib.suppress(RuntimeError):
        first_message = store.compare_set("failure", "", message).decode()
    if first_message != message:
        last_line = first_message.strip().splitlines()[-1]
        message = f"[rank {RANK}] ends too: {last_line}"
    print(message, file=sys.__stderr__)
    os._exit(1)


@contextlib.contextmanager
def _deterministic_algorithms(deterministic: bool) -> Iterator[None]:
    """Set torch's switch for this block only, since a calling program may have set it too."""
    memory: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = memory.fill_uninitialized_memory
    if deterministic:
        # Or torch would write NaN all over the large, unused tensor behind each attention rule.
        memory.fill_uninitialized_memory = False
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        memory.fill_uninitialized_memory = was_filling


def _tune_process() -> None:
    if sys.platform == "linux" and RANKS == _RANKS_HERE:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one machine needs no network
    if best_device() != "cpu":
        # cuDNN's attention makes a plan for each new shape, and here nearly every shape is new.
        # packing.py allows it again for the longest episodes, where the plan pays off.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif _launcher_chose_one_thread():
        physical = (psutil.cpu_count(logical=False) or 1) // _RANKS_HERE
        torch.set_num_threads(max(1, min(own_cores(), physical)))


def _launcher_chose_one_thread() -> bool:
    """Say whether OMP_NUM_THREADS=1 is only accelerate's default, which is meant for GPUs."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return False
    launcher = psutil.Process(os.getppid())
    given = "OMP_NUM_THREADS" in launcher.environ() or "cpu_threads" in str(launcher.cmdline())
    return not given
