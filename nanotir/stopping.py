"""How Ctrl-C, SIGTERM or SIGHUP (a dropped terminal) stops a run without losing its work.

    1. The signal reaches one rank or all of them. Its handler only notes it, because an optimizer
       step or a save must never be cut in two.
    2. Sampling is the exception: it changes no weights, and can take long. So while it runs, the
       handler raises KeyboardInterrupt at once, and again until the sampling has ended.
    3. The ranks tell one another at the end of `ranks.share`, and in `ranks.stop_if_asked` before
       each micro-batch. There, all of them raise KeyboardInterrupt together.
    4. On its way up, that passes the `with` of the stage's `Checkpoint`, which saves.
    5. `ranks.stoppable` prints how to resume, and raises `Stopped`, which sets the exit status.

A second Ctrl-C waits for nothing. A launcher would not wait for the save either, so the work is
kept out of its reach (stand_in.py), and stops by itself once the launcher is gone.

This file is one process's part, and talks to no other rank.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, TypeVar

from nanotir.files import mark_locks_as_ending

# Every script that runs a model imports this file before any that Windows cannot import.
if find_spec("fcntl") is None:
    sys.exit("error: nanotir needs Linux or macOS. On Windows, run it in WSL (wsl --install).")

_Value = TypeVar("_Value")

_PATIENCE = 300  # the seconds that one of several ranks gets to end, apart from those in a save

_stop_signal = 0  # the signal that has asked this process to stop
_stop_at_once = False
_is_saving = False


def received_signal() -> int:
    """Return the number of the signal that has asked this process to stop, or 0."""
    return _stop_signal


def run_until_stopped(work: Callable[[], _Value]) -> _Value | None:
    """Return `work()`, or None if a stop has cut it short."""
    global _stop_at_once
    try:
        _stop_at_once = True
        return None if _stop_signal else work()
    except KeyboardInterrupt:
        return None
    finally:
        _stop_at_once = False


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Give this block as long as it needs, even after the launcher is gone."""
    global _is_saving
    try:
        _is_saving = True
        yield
    finally:
        _is_saving = False


def stop_with_launcher(lifeline: int | None, is_alone: bool) -> None:
    """Wait until the stand-in closes the `lifeline`, or else until the launcher is gone. Then stop.

    This runs on a thread of its own, so it acts even while the main thread is busy inside torch.
    """
    if lifeline is None:
        launcher = os.getppid()
        while os.getppid() == launcher:
            time.sleep(0.1)
    else:
        os.read(lifeline, 1)
    if is_alone:
        os.dup2(1, 2)  # a single rank's stderr is a pipe to the launcher, and ends with it
    mark_locks_as_ending()
    os.kill(os.getpid(), signal.SIGTERM)

    # A rank can hang in a collective with one that has died, and now nobody else would kill it.
    waited = 0.0
    while is_alone or waited < _PATIENCE:
        _discard_unread_output()
        time.sleep(0.1)
        if not _is_saving:
            waited += 0.1
    os._exit(1)


@contextlib.contextmanager
def catching_signals() -> Iterator[None]:
    """Handle the signals to stop in this block, and afterwards put the old handlers back."""
    global _stop_signal
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other can take signals
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, _note_stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run goes on
            previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, _note_stop)
    try:
        with repeating_signal(signal.SIGTERM, 0.1, lambda: bool(_stop_signal) and _stop_at_once):
            yield
    finally:
        _stop_signal = 0
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def repeating_signal(number: int, seconds: float, is_due: Callable[[], bool]) -> Iterator[None]:
    """Send this thread a signal every so many `seconds` of the block, whenever it `is_due`.

    One signal would not do: a finalizer or a bare `except:` swallows what its handler raises.
    """
    thread_id = threading.get_ident()
    is_over = threading.Event()

    def repeat() -> None:
        while not is_over.wait(seconds):
            if is_due():
                signal.pthread_kill(thread_id, number)

    sender = threading.Thread(target=repeat, daemon=True)
    try:
        sender.start()
        yield
    finally:
        is_over.set()
        sender.join()  # once the caller has put the old handler back, a late signal could kill


def _note_stop(number: int, _frame: Any) -> None:
    """Handle a signal to stop: note it, and interrupt the work if that is safe now."""
    global _stop_signal
    _stop_signal = _stop_signal or number
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    mark_locks_as_ending()
    _discard_unread_output()  # on any signal, since a second can cut SIGHUP's handler short
    is_cleaning_up = type(sys.exception()) is KeyboardInterrupt  # not an earlier run's Stopped
    if _stop_at_once and not is_cleaning_up:
        raise KeyboardInterrupt


def _discard_unread_output() -> None:
    """Point stdout and stderr at /dev/null if their terminal or pipe is gone, or a print fails."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, event in streams.poll(0):
        if event != select.POLLNVAL:  # macOS cannot poll some terminals
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
