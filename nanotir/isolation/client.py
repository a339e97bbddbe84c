"""The trainer's side of the sandbox: it starts the servers, and hands each call to a worker.

Servers and workers end when the trainer's sockets close, as they do even on SIGKILL.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from . import macos, probe
from .server import MAX_MESSAGE_BYTES

_RunProbe = Callable[["Servers", str, int], str]

_MATHS = ["numpy", "sympy"]
_SCIPY = ["scipy.integrate", "scipy.optimize", "scipy.stats"]  # these bring most of the rest
_WORKER_GRACE_SECONDS = 60  # a worker that is silent this long after the timeout counts as dead
_ENVIRONMENT = {
    "PATH": os.defpath,
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONHASHSEED": "0",  # a set prints in the same order in every run
    # BLAS reserves memory for each thread, which would use up the memory limit on a large machine.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",  # macOS's BLAS, whose threads may also not survive a fork
}
# For each Python that has run a server: how that confines a call, and what the probe found.
_greetings: dict[str, bytes] = {}
_protections: dict[str, dict[str, bool]] = {}


class Servers:
    """Three servers, which run `script` and differ in what they preload. Threads may share them.

    `run_probe` is the script's `_run_probe`, which sends the probe through like any other call.
    """

    def __init__(self, script: str, run_probe: _RunProbe) -> None:
        script = os.path.abspath(script)
        self._run_probe = run_probe
        # A small process forks in half the time, so code that needs no library has its own server.
        self._small = Server(script, [])
        self._with_maths = Server(script, _MATHS)
        self._with_scipy = Server(script, _MATHS + _SCIPY)

    def protections(self) -> dict[str, bool]:
        """Say what is guarded. The first time, find out."""
        if sys.executable not in _protections:
            _protections[sys.executable] = probe.probe(self._output_of)
        return dict(_protections[sys.executable])

    def require_confinement(self) -> None:
        """Raise PermissionError if code could reach files or the network."""
        probe.require_confinement(self.protections())

    def _output_of(self, code: str) -> str:
        return self._run_probe(self, code, probe.MEMORY_MB)

    def close(self) -> None:
        self._small.close()
        self._with_maths.close()
        self._with_scipy.close()

    def for_code(self, code: str) -> "Server":
        """Choose the smallest server that has imported the libraries that the code names."""
        if "scipy" in code:
            return self._with_scipy
        if any(name in code for name in _MATHS):
            return self._with_maths
        return self._small


def shared_servers(script: str, run_probe: _RunProbe) -> Servers:
    """Return the servers that every `run_python` in this process uses."""
    if script not in _shared:
        _shared.setdefault(script, Servers(script, run_probe))  # two threads must get the same
    return _shared[script]


def _close_shared() -> None:
    for servers in _shared.values():
        servers.close()


_shared: dict[str, Servers] = {}
os.register_at_fork(after_in_child=_shared.clear)  # a fork must not use its parent's sockets
atexit.register(_close_shared)


class Server:
    """Starts a server when it is first needed, and again if it has died."""

    def __init__(self, script: str, preload: list[str]) -> None:
        self._script = script
        self._preload = preload
        self._lock = threading.RLock()
        self._closed = False
        self._process: subprocess.Popen[bytes] | None = None
        # We know a worker by its socket. Each is kept with the server process that forked it.
        self._workers: dict[socket.socket, object] = {}
        self._idle: list[socket.socket] = []

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._drop(list(self._workers))
            self._stop(at_once=False)

    def ask(self, timeout: float, files: list[IO[bytes]]) -> tuple[int, bool] | None:
        """Run a call. Return its status and whether it timed out, or None if the worker died."""
        with self._lock:
            worker = self._idle.pop() if self._idle else self._new_worker()
        reply = b""
        try:
            with contextlib.suppress(OSError):
                worker.settimeout(timeout + _WORKER_GRACE_SECONDS)
                descriptors = [file.fileno() for file in files]
                socket.send_fds(worker, [str(timeout).encode()], descriptors)
                reply = worker.recv(MAX_MESSAGE_BYTES)
        finally:
            with self._lock:
                if reply:
                    self._idle.append(worker)
                else:
                    self._clear_up_after(worker)
        return json.loads(reply) if reply else None

    def _new_worker(self) -> socket.socket:
        """Ask the server for a worker, by sending it the socket that the worker is to listen on."""
        self._start()
        worker, their_end = socket.socketpair()
        with their_end, contextlib.suppress(OSError):  # if this fails, `worker` reads as dead
            socket.send_fds(self._socket, [b"w"], [their_end.fileno()])
            # macOS can lose a socket that is closed in transit, so wait until the server has it.
            self._socket.settimeout(_WORKER_GRACE_SECONDS)
            self._socket.recv(1)
        self._workers[worker] = self._process
        return worker

    def _clear_up_after(self, dead_worker: socket.socket) -> None:
        """Give up a dead worker, and with it the idle ones and its server."""
        # What killed it may have killed the others, and be killing the server.
        if self._workers.get(dead_worker) is self._process:
            self._stop(at_once=True)
        self._drop([dead_worker, *self._idle])

    def _drop(self, workers: list[socket.socket]) -> None:
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.shutdown(socket.SHUT_RDWR)  # wakes a thread that is waiting on it
            worker.close()
            self._workers.pop(worker, None)
        self._idle = [worker for worker in self._idle if worker in self._workers]

    def _start(self) -> None:
        if self._closed:
            raise RuntimeError("this Sandbox is closed. Make a new one.")
        if self._process and self._process.poll() is None:
            return
        self._stop(at_once=True)
        self._socket, their_end = socket.socketpair()
        with their_end:
            self._process = _launch_server(self._script, their_end.fileno(), self._preload)
        greeting = self._socket.recv(4096)
        if not greeting:
            self._stop(at_once=True)
            advice = probe.HOW_TO_OPT_OUT if sys.platform == "darwin" else ""
            raise ChildProcessError(f"the sandbox did not start, for the error above. {advice}")
        if _greetings.setdefault(sys.executable, greeting) != greeting:  # the probe saw another
            self._stop(at_once=True)
            raise PermissionError("the sandbox can no longer confine code as it did. Start again.")

    def _stop(self, at_once: bool) -> None:
        """End the server. Unless `at_once`, it first waits for its workers."""
        if self._process:
            self._socket.close()
            if at_once:
                self._process.kill()
            self._process.wait()
        self._process = None


def _launch_server(script: str, descriptor: int, preload: list[str]) -> "subprocess.Popen[bytes]":
    """Start a new Python that runs `script`, whether that is installed, cloned or copied."""
    # The script imports this package, whose parent folder must not stay on the programs' path.
    root = str(Path(__file__).resolve().parents[2])
    start = (
        f"import runpy, sys; sys.path.insert(0, {root!r}); import {__package__}; "
        f"del sys.path[0]; runpy.run_path({script!r}, run_name='__main__')"
    )
    # -s and -P keep the user's packages and the current folder out of the program's imports.
    # -u saves what a killed program had printed, and -B writes no .pyc files.
    python = [sys.executable, "-sPuB", "-X", "utf8"]
    if sys.platform == "darwin" and not probe.has_opted_out():
        python = macos.sandbox_exec(script, tempfile.gettempdir()) + python
    environment = dict(_ENVIRONMENT)
    if "LD_LIBRARY_PATH" in os.environ:  # Python itself may need it
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return subprocess.Popen(
        [*python, "-c", start, str(descriptor), tempfile.gettempdir(), *preload],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd="/",
        env=environment,
        pass_fds=[descriptor],
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def nameless_file(content: bytes = b"") -> IO[bytes]:
    """Open a file with no name, so that nothing is left of it however we end."""
    file: IO[bytes]
    if hasattr(os, "memfd_create"):
        file = open(os.memfd_create("sandbox"), "w+b")  # noqa: SIM115 (it lies in memory)
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
