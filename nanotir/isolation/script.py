"""What lets an ordinary program run in a forked, confined process as it would outside."""

import atexit
import builtins
import contextlib
import ctypes
import functools
import importlib
import io
import mmap
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .linux import FIRST_LANDLOCK_WITH_SIGNALS, libc

STDERR = 2

_MAX_CORES = 8  # the most that a program is told of
_STREAM_PATHS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_STREAM_PATHS |= {f"/dev/fd/{number}": number for number in range(3)}
_SEMAPHORE_BYTES = 64  # room for C's sem_t


def start() -> dict[str, Any]:
    """Make this process look like a Python that has just started. Return its global variables."""
    for name in ("numpy.random", "sympy.core.random"):  # `random` does this by itself on a fork
        if name in sys.modules:
            sys.modules[name].seed()
    main = ModuleType("__main__")
    sys.modules["__main__"] = main
    sys.argv = ["<code>"]
    warnings.formatwarning = lambda text, kind, *_: f"{kind.__name__}: {text}\n"  # with no path
    return vars(main)


def end(variables: dict[str, Any]) -> None:
    """Do what Python does when a script ends, since a forked process skips that."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()  # waits for the program's threads
    atexit._run_exitfuncs()
    with contextlib.suppress(ValueError, AttributeError, OSError):  # it may be closed, or full
        sys.stdout.flush()
    variables.clear()  # flushes the files that it left open


def exit_status(stop: SystemExit) -> int:
    """Turn the argument of exit() into a status, as Python does. A message is printed."""
    if stop.code is None:
        return 0
    if isinstance(stop.code, int):
        return stop.code & 0xFF  # a status is one byte
    write_stderr(f"{stop.code}\n")
    return 1


def note_on_limit(error: BaseException) -> str:
    """Name the limit of ours that lies behind this error, if one does."""
    if isinstance(error, MemoryError):
        return "The sandbox's limit on memory was reached\n"
    if isinstance(error, BlockingIOError):
        return "The sandbox's limit on processes was reached\n"
    if isinstance(error, PermissionError) and str(error.filename).startswith("/tmp/"):
        return "This sandbox has no /tmp. Use the current folder\n"
    return ""


def without_host_paths(text: str) -> str:
    """Cut Python's folders and the scratch folder out of the paths in a message."""
    folders = [folder for folder in sys.path if folder]
    folders.append(os.environ.get("HOME", "~"))
    for folder in sorted(folders, reverse=True):  # a folder comes before those that hold it
        text = text.replace(folder + "/", "")
    return text


def write_stderr(text: str) -> None:
    os.write(STDERR, text.encode(errors="replace"))


def adapt_python(landlock: int) -> None:
    """Change the few parts of Python that would run into a child's isolation."""
    # Pool() starts a process for each core, which on a large machine is more than a call may have.
    cores = min(os.cpu_count() or 1, _MAX_CORES)
    for name in ("cpu_count", "process_cpu_count"):  # the second came with Python 3.13
        if hasattr(os, name):
            setattr(os, name, lambda: cores)

    # /dev/stdin is a link into /proc, which would show a program far more than its streams.
    open_file = functools.partial(_open_file, io.open)
    vars(builtins).update(open=open_file)
    vars(io).update(open=open_file)
    vars(os).update(open=functools.partial(_open_descriptor, os.open))

    if landlock:
        _keep_semaphores_in_memory()
    if 0 < landlock < FIRST_LANDLOCK_WITH_SIGNALS:
        # Here seccomp stops a program from signalling its children, so a Pool would wait for ever
        # on those it terminates. We mark such a child as dead. It is killed when the call ends.
        process: Any = importlib.import_module("multiprocessing.popen_fork").Popen
        process._send_signal = lambda self, number: setattr(self, "returncode", -number)
    if sys.platform == "darwin" or sys.version_info >= (3, 14):
        # There, multiprocessing would by default import the program again, and it is in no file.
        multiprocessing: Any = importlib.import_module("multiprocessing")
        set_method = functools.partial(multiprocessing.set_start_method, force=True)
        multiprocessing.set_start_method = set_method  # the program may call it too
        set_method("fork")


def _open_file(real_open: Callable[..., Any], /, file: Any, *arguments: Any, **options: Any) -> Any:
    """Replace `open`, so that a path such as /dev/stdin opens the stream that it names."""
    stream = _STREAM_PATHS.get(str(file))
    if stream is not None:
        file = os.dup(stream)
    return real_open(file, *arguments, **options)


def _open_descriptor(
    real_open: Callable[..., int], /, path: Any, *rest: Any, **options: Any
) -> int:
    """Replace `os.open`, so that a path such as /dev/stdin opens the stream that it names."""
    stream = _STREAM_PATHS.get(str(path))
    if stream is not None:
        return os.dup(stream)
    return real_open(path, *rest, **options)


def _keep_semaphores_in_memory() -> None:
    """Give multiprocessing locks that need no file in /dev/shm, which the trainer uses too."""
    module: Any = importlib.import_module("_multiprocessing")
    memories = []  # a semaphore lasts only as long as its memory is held

    class SemLock(module.SemLock):
        def __new__(cls, kind: int, value: int, max_value: int, name: str, unlink: bool) -> Any:
            if not unlink:  # a process that is no fork would have to find it by its name
                return super().__new__(cls, kind, value, max_value, name, unlink)
            memory = mmap.mmap(-1, _SEMAPHORE_BYTES)  # shared with the processes forked later
            memories.append(memory)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            libc("sem_init", address, True, value)  # True: for use between processes
            return cls._rebuild(address, kind, max_value, None)

    module.SemLock = SemLock
