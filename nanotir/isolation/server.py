"""The sandbox's server and its workers. What a worker does for one call is in sandbox.py.

Only a child reads a call's code, so no call leaves a trace in the next.
"""

import _signal
import contextlib
import gc
import importlib
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from . import linux, script, seccomp

MAX_MESSAGE_BYTES = 64  # between trainer and worker: a timeout one way, a status the other

_FILES_PER_CALL = 4  # the job, stdin, stdout and stderr
_MAX_WORKER_DESCRIPTORS = 64  # a worker holds fewer than this
_LIMIT_KINDS = 16 if linux.ON_LINUX else 0  # Linux numbers its RLIMIT_* from 0 to 15

_Supervise = Callable[["Worker", list[int], float], tuple[int, bool]]


def serve(supervise: _Supervise, descriptor: str, temp_folder: str, *preload: str) -> None:
    """Run the server: tell the trainer how calls are confined, then fork workers when it asks."""
    trainer = socket.socket(fileno=int(descriptor))
    has_namespaces = linux.ON_LINUX and _namespaces_work()
    landlock = 0
    if linux.ON_LINUX and not has_namespaces and seccomp.is_available():
        landlock = linux.landlock_version()
    script.adapt_python(landlock)
    _import_ahead(preload)
    with contextlib.suppress(OSError):  # if memory runs out, end us and not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.freeze()  # or a collection would touch, and so copy, every page that a child shares with us
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # workers that end need no waiting for
    trainer.send(json.dumps([has_namespaces, landlock]).encode())
    while connection := _receive_socket(trainer):
        with connection:
            if os.fork() == 0:
                trainer.close()
                worker = Worker(connection, temp_folder, has_namespaces, landlock)
                exit_after(worker.work, supervise)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all of them, so that none is left when `close` returns


def _receive_socket(trainer: socket.socket) -> socket.socket | None:
    """Wait for the socket of a new worker, and confirm it. Return None if the trainer has gone."""
    with contextlib.suppress(ConnectionError):
        _, descriptors, _, _ = socket.recv_fds(trainer, bufsize=1, maxfds=1)
        if descriptors:
            trainer.send(b"k")  # only now may the trainer close its copy
            return socket.socket(fileno=descriptors[0])
    return None


class Worker:
    """A process that takes one call after another.

    `landlock` is the version of Landlock to use where there are no namespaces, or 0 for none.
    """

    def __init__(
        self, trainer: socket.socket, temp_folder: str, has_namespaces: bool, landlock: int
    ) -> None:
        self.has_namespaces = has_namespaces
        self._trainer = trainer
        self._landlock = landlock
        self._scratch = linux.SCRATCH
        if not has_namespaces:
            self._scratch = f"{temp_folder}/sandbox-{os.urandom(8).hex()}"
        # When a child ends, its signal makes `_child_ended` readable, so `select` can wait for it.
        self._child_ended, self._signal_writer = socket.socketpair()

    def work(self, supervise: _Supervise) -> None:
        """Run each call that the trainer sends, and clean up after it."""
        self._set_up()
        # A child can lower our limits, and the next would inherit that. Then this worker ends.
        limits_at_start = _current_limits()
        while _current_limits() == limits_at_start:
            timeout, files, _, _ = socket.recv_fds(
                self._trainer, MAX_MESSAGE_BYTES, _FILES_PER_CALL
            )
            if not timeout:  # the trainer has gone
                break
            if not self.has_namespaces:
                os.mkdir(self._scratch, 0o700)
            reply = supervise(self, files, float(timeout))
            for file in files:
                os.close(file)
            if not self.has_namespaces:
                _remove_folder(self._scratch)
            self._trainer.send(json.dumps(reply).encode())

    def wait_for_a_child(self, deadline: float) -> bool:
        """Sleep until some child ends. Return False if the time is up or the trainer has gone."""
        seconds_left = max(0, deadline - time.monotonic())
        readable, _, _ = select.select([self._trainer, self._child_ended], [], [], seconds_left)
        if readable != [self._child_ended] or seconds_left == 0:
            return False
        self._child_ended.recv(4096)
        return True

    def kill_orphans(self) -> None:
        """Kill every process that is left of a call, and wait until all are gone."""
        with contextlib.suppress(ChildProcessError):  # which says that none is left
            while True:
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    if self.has_namespaces and os.getpid() == 1:
                        os.kill(-1, signal.SIGKILL)  # every other process of our namespace
                    else:
                        for orphan in Path("/proc/thread-self/children").read_text().split():
                            os.kill(int(orphan), signal.SIGKILL)
                os.wait()

    def confine_child(self) -> None:
        """In a child: give up the worker's signal handling and files, and all other access."""
        signal.set_wakeup_fd(-1)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # `signal` copies 30 pages for its enums
        os.closerange(script.STDERR + 1, _MAX_WORKER_DESCRIPTORS)
        if self.has_namespaces:
            linux.mount_scratch()
        os.chdir(self._scratch)
        if linux.ON_LINUX:
            linux.drop_capabilities()
        if self._landlock:
            linux.enter_landlock(self._scratch, self._landlock)
            seccomp.enter_seccomp(self._landlock)

    def _set_up(self) -> None:
        """Enter the namespaces, and take charge of every process that a call may start."""
        signal.signal(signal.SIGCHLD, lambda *_: None)  # the server ignored it, but we wait for it
        if self.has_namespaces:
            linux.enter_namespaces()
        if linux.ON_LINUX:
            linux.become_supervisor()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only signals that it handles
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        os.environ["HOME"] = self._scratch
        os.environ["TMPDIR"] = self._scratch


def exit_after(function: Callable[..., int | None], *arguments: Any) -> NoReturn:
    """Run a function in a forked process, and exit with its status, whatever it raises."""
    status = 1
    try:
        status = function(*arguments) or 0
    except ConnectionError:
        pass  # the trainer has gone
    except Exception as error:
        script.write_stderr(f"The sandbox failed: {error!r}\n")
    finally:
        os._exit(status)


def _namespaces_work() -> bool:
    """Find out whether this machine allows the namespaces, by trying them in a spare process."""
    if os.fork() == 0:
        exit_after(_try_namespaces)
    _, wait_status = os.wait()
    return wait_status == 0


def _try_namespaces() -> None:
    """Enter the namespaces as a worker and its child would, and raise if any step fails."""
    os.close(script.STDERR)  # fail silently, since the probe reports what is missing
    linux.enter_namespaces()
    linux.mount_scratch()


def _import_ahead(names: tuple[str, ...]) -> None:
    """Import those of the libraries that are installed, so that every child starts with them."""
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    sympy = sys.modules.get("sympy")
    if sympy:  # it imports much of itself only when it is first used
        roots = sympy.solve(sympy.Symbol("x") ** 2 - 2)
        sympy.simplify(roots[0] + 1)


def _current_limits() -> list[tuple[int, int]]:
    """Return this process's resource limits, each as (soft, hard). Only Linux lists any."""
    return [resource.getrlimit(kind) for kind in range(_LIMIT_KINDS)]


def _remove_folder(folder: str) -> None:
    """Delete a scratch folder, whatever the program has left in it."""
    try:
        os.rmdir(folder)
    except OSError:  # the program may have locked folders, or nested them too deep for Python
        os.spawnlp(os.P_WAIT, "sh", "sh", "-c", 'chmod -R u+rwx "$0"; rm -rf "$0"', folder)
