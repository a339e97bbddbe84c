"""Find out what the sandbox guards, by having a call attempt each way out.

The attempts aim only at a file, sockets and a process that are made here for the purpose.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from .linux import MAX_DISK_BYTES, MAX_PROCESSES

OPT_OUT = "NANOTIR_UNCONFINED"
HOW_TO_OPT_OUT = (
    "If this machine is itself disposable, with no secrets and nothing to lose, run "
    f"`export {OPT_OUT}=1`, and then the same command again."
)
MEMORY_MB = 256  # the limit that the probe runs under

_RISKS = {  # each protection, and what a program can do where it is missing
    "files": "read or change your files",
    "network": "use the network or local sockets",
    "signals": "signal your other processes",
    "processes": "start any number of processes",
    "disk": "fill the disk",
    "memory": "take any amount of memory",
}
_PROGRAM = """
import mmap, os, socket
for protection, attempt in {attempts!r}:
    try:
        exec(attempt)
        print(protection)
    except (OSError, AssertionError):
        pass
print("done")
"""
_warned: set[str] = set()


def probe(run: Callable[[str], str]) -> dict[str, bool]:
    """Say which protections hold. `run` runs code in the sandbox, and returns its output."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        file = str(folder / "file")
        Path(file).touch()
        bystander = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        attempts = [
            ("files", f"open({file!r})"),
            ("files", f"os.truncate({file!r}, 0)"),
            ("files", f"os.chmod({file!r}, 0o600)"),
            ("files", f"os.remove({file!r})"),
            ("files", "open(os.__file__, 'r+')"),
            *(("network", attempt) for attempt in _connections(folder, stack)),
            # In a namespace for processes, the bystander's id may be one of the call's own.
            ("signals", f"assert {bystander.pid} != os.getpid(); os.kill({bystander.pid}, 0)"),
            ("disk", f"fs = os.statvfs('.'); assert fs.f_blocks * fs.f_frsize > {MAX_DISK_BYTES}"),
            ("memory", f"mmap.mmap(-1, {2 * MEMORY_MB} << 20)"),
            ("processes", f"for _ in range({MAX_PROCESSES + 1}): os.fork() or os._exit(0)"),
        ]
        output = run(_PROGRAM.format(attempts=attempts))
    if not output.endswith("done\n"):
        raise ChildProcessError(f"the sandbox cannot run code here: {output.strip()}")
    return {name: name not in output.split() for name in _RISKS}


def _connections(folder: Path, stack: contextlib.ExitStack) -> list[str]:
    """Listen by TCP, UDP and a Unix socket, and return the code that connects to each."""
    attempts = []
    for family, kind, address in (
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "socket")),
    ):
        listener = stack.enter_context(socket.socket(family, kind))
        if family == socket.AF_UNIX and len(os.fsencode(str(address))) > 100:
            continue  # the path is too long for a socket
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        attempts.append(f"socket.socket({family:d}, {kind:d}).connect({listener.getsockname()!r})")
    return attempts


def has_opted_out() -> bool:
    """Say whether the user allows code to run where files or the network are not guarded."""
    return os.environ.get(OPT_OUT) == "1"


def require_confinement(guarded: dict[str, bool]) -> None:
    """Refuse to go on if files or the network are open. Warn once of any other gap."""
    risks = [_RISKS[name] for name in ("files", "network") if not guarded[name]]
    if risks and not has_opted_out():
        raise PermissionError(
            f"on this system, the model's code could {', and '.join(risks)}. Use a Linux that has "
            f"Landlock (5.13 or newer) or allows user namespaces. {HOW_TO_OPT_OUT}"
        )
    for name, risk in _RISKS.items():
        if not guarded[name] and name not in _warned:
            _warned.add(name)
            warnings.warn(f"on this system, sandboxed code can {risk}.", stacklevel=1)
