"""Connect the ranks at the start of a command, and end them all if one of them fails."""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from nanotir import stand_in, stopping
from nanotir.errors import FORESEEN, Stopped, describe
from nanotir.hardware import RANKS_HERE, best_device, deterministic_algorithms, tune_torch
from nanotir.ranks import RANK, RANKS

# accelerate sets the first of these variables for every rank, and torchrun sets the second.
_IS_LAUNCHED = "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def outlive_launcher() -> None:
    """Under a launcher, start this program anew where a save is not killed. See stand_in.py.

    Call this before any work, since all that comes before the call is done twice.
    """
    if not _IS_LAUNCHED or stand_in.LIFELINE in os.environ:
        return
    tune_torch()  # only the launcher's own child can tell who chose the number of threads
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    command = [sys.executable, *sys.orig_argv[1:]]
    os.execv(sys.executable, [sys.executable, "-I", stand_in.__file__, *command])


@functools.cache
def _watch_launcher() -> None:
    """Start the one thread that stops this process when its launcher ends."""
    lifeline = os.environ.pop(stand_in.LIFELINE, None)  # our children do not have that pipe
    arguments = int(lifeline) if lifeline else None, RANKS == 1
    threading.Thread(target=stopping.stop_with_launcher, args=arguments, daemon=True).start()


@contextlib.contextmanager
def joined(timeout: float, deterministic: bool = False) -> Iterator[None]:
    """Join the other ranks for this block. One waits `timeout` seconds; only rank 0 prints."""
    if sys.platform == "linux" and RANKS == RANKS_HERE:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one machine needs no network
    if _IS_LAUNCHED:
        _watch_launcher()
    tune_torch()
    with deterministic_algorithms(deterministic):
        if RANKS == 1:
            yield
        else:
            with _process_group(timeout):
                yield


@contextlib.contextmanager
def _process_group(timeout: float) -> Iterator[None]:
    """Set up torch's connections between the ranks for this block."""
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
    # FSDP's mesh keeps gloo's threads alive, and they need the GIL to free the last collective's
    # tensors. If Python is exiting by then, the process aborts. torch offers no way to wait for it.
    time.sleep(0.2)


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
