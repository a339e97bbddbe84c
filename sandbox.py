r"""sandbox.py: run a model's Python, and hand back what it printed.

Each call runs in a new process, so no variable survives to the next. That process is isolated
from your files and the network. On a system that cannot isolate it, we refuse to run code.

    >>> run_python("x = 6\nx * 7").stdout
    '42\n'

Code that fails raises nothing here. Its error comes back as text, which the model reads and can
act on. Code that runs too long is killed, and that comes back as text too. Either way, `ok` is
False, and what the code had printed by then is kept.

    >>> run_python("x = 0\n1 / x").stderr
    'Line 2: 1 / x\nZeroDivisionError: division by zero\n'
    >>> run_python("while True: pass", timeout=0.5).stderr
    'TimeoutError: the code ran for more than 0.5 seconds\n'

Starting Python and importing sympy would take most of a call's time, so a few servers do that ahead
of time, each with a different set of libraries. A server only forks workers. A call goes from the
trainer to a worker that has the call's libraries, and on to a child:

    trainer                `_run` sends the code to a worker, and reads the output afterwards
      server               this file, run as a script. It imports the large libraries
        worker             a fork of the server. `_supervise` forks a child, and kills it if late
          child            `_run_child` sets its resource limits, and runs the code

nanotir/isolation/ holds the server's plumbing, and what confines a process on each system.
"""

import ast
import contextlib
import marshal
import math
import os
import re
import resource
import signal
import sys
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO, Any, Self

from nanotir.isolation import script
from nanotir.isolation.client import Servers, nameless_file, shared_servers
from nanotir.isolation.linux import MAX_PROCESSES
from nanotir.isolation.server import Worker, exit_after, serve

_MB = 1 << 20
_MAX_FILE_BYTES = 64 * _MB  # output goes to files too, so this also ends an endless print


@dataclass(frozen=True)
class Result:
    stdout: str  # what the program printed, even if it then failed
    stderr: str  # its error, if it had one
    ok: bool  # it ended by itself, with exit status 0
    timed_out: bool  # it was killed for taking too long


@dataclass(frozen=True)
class Limits:
    """What one call may use."""

    timeout: float = 10.0  # seconds until the program is killed
    max_output: int = 4096  # bytes kept of stdout, and of stderr; the middle is cut out
    memory_mb: int = 2048  # past this, the program gets a MemoryError

    def __post_init__(self) -> None:
        if not (0 < self.timeout < math.inf and self.max_output >= 0 and self.memory_mb > 0):
            raise ValueError("timeout, max_output and memory_mb are limits. Pass numbers above 0.")


def run_python(
    code: str,
    *,
    stdin: str = "",  # what `input()` reads
    echo: bool = True,  # print the value of a last bare expression, as a notebook does
    timeout: float = Limits.timeout,
    max_output: int = Limits.max_output,
    memory_mb: int = Limits.memory_mb,
) -> Result:
    """Run `code` in a new process, and wait for its result. Training uses `Sandbox`, below."""
    servers = shared_servers(__file__, _run_probe)
    servers.require_confinement()
    return _run(servers, code, stdin, echo, Limits(timeout, max_output, memory_mb))


def protections() -> dict[str, bool]:
    """Say which of files, network, signals, processes, disk and memory are guarded here."""
    return shared_servers(__file__, _run_probe).protections()


class Sandbox:
    """Runs up to `workers` programs at once. The rest wait, which does not count as their time.

    `timeout` and `limits` are fields of `Limits`. A call may pass other values for itself.
    """

    def __init__(
        self, workers: int | None = None, timeout: float = Limits.timeout, **limits: Any
    ) -> None:
        self._limits = Limits(timeout, **limits)
        self._threads = ThreadPoolExecutor(workers or os.cpu_count())
        self._servers = Servers(__file__, _run_probe)
        self._servers.require_confinement()

    def submit(
        self, code: str, *, stdin: str = "", echo: bool = True, **limits: Any
    ) -> Future[Result]:
        """Start a call and return at once, so that the model can go on with other episodes."""
        call_limits = replace(self._limits, **limits)
        return self._threads.submit(_run, self._servers, code, stdin, echo, call_limits)

    def run(self, code: str, **options: Any) -> Result:
        """Start a call and wait for its result."""
        return self.submit(code, **options).result()

    def protections(self) -> dict[str, bool]:
        """Say what is guarded on this machine: files, the network, memory and so on."""
        return self._servers.protections()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # Queued calls are dropped. Running ones may finish, unless we leave because of an error.
        self._threads.shutdown(wait=error_type is None, cancel_futures=True)
        self._servers.close()


# In the trainer.


def _run(servers: Servers, code: str, stdin: str, echo: bool, limits: Limits) -> Result:
    """Hand a call to a worker, wait until its process is gone, and read what it printed."""
    job = marshal.dumps([str(code), bool(echo), int(limits.memory_mb)])
    for _attempt in range(2):  # if the worker itself has died, a new one tries once more
        # Output goes to files and not to pipes, so it never blocks, and it outlives a kill.
        with (
            nameless_file(job) as job_file,
            nameless_file(stdin.encode(errors="replace")) as stdin_file,
            nameless_file() as stdout_file,
            nameless_file() as stderr_file,
        ):
            files = [job_file, stdin_file, stdout_file, stderr_file]
            server = servers.for_code(code)  # one that has imported the libraries that it names
            reply = server.ask(limits.timeout, files)  # what a worker's `_supervise` returns
            if reply is None:
                continue
            status, timed_out = reply
            stdout = _truncated(stdout_file, limits.max_output)
            stderr = _truncated(stderr_file, limits.max_output)
            if max(_size(stdout_file), _size(stderr_file)) >= _MAX_FILE_BYTES:
                stderr += f"The code printed more than {_MAX_FILE_BYTES // _MB} MB\n"
            return _result(stdout, stderr, status, timed_out, limits.timeout)
    return Result("", "The sandbox died while it ran this code\n", ok=False, timed_out=False)


def _run_probe(servers: Servers, code: str, memory_mb: int) -> str:
    """Run our own test of the isolation like any other call, and return what it printed."""
    limits = Limits(timeout=60, memory_mb=memory_mb)
    result = _run(servers, code, stdin="", echo=False, limits=limits)
    return result.stdout + result.stderr


def _truncated(file: IO[bytes], limit: int) -> str:
    """Read a file. Of one over `limit` bytes, read the two ends and mark the cut."""
    size = _size(file)
    file.seek(0)
    if size <= limit:
        return file.read(size).decode(errors="replace")
    half = limit // 2
    head = file.read(half).decode(errors="replace")
    file.seek(size - half)
    tail = file.read(half).decode(errors="replace")
    return f"{head}\n... output cut ...\n{tail}"


def _size(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)


def _result(stdout: str, stderr: str, status: int, timed_out: bool, timeout: float) -> Result:
    """Build the Result once the process is gone. A killed process wrote no error, so add one."""
    if timed_out:
        stderr += f"TimeoutError: the code ran for more than {timeout:g} seconds\n"
    elif status < 0:  # it crashed, and the status is minus the number of the signal
        stderr += f"The process was killed: {signal.strsignal(-status)}\n"
    elif status > 0 and not stderr:
        stderr = f"The process exited with status {status}\n"
    ok = status == 0 and not timed_out
    return Result(stdout, stderr, ok=ok, timed_out=timed_out)


# In the worker.


def _supervise(worker: Worker, files: list[int], timeout: float) -> tuple[int, bool]:
    """Run one call in a new process. Return its exit status, and whether it timed out."""
    deadline = time.monotonic() + timeout
    child = os.fork()  # returns twice: 0 in the new process, and that process's id in this one
    if child == 0:
        exit_after(_run_child, worker, files, timeout)  # never returns

    status, timed_out = _wait_or_kill(worker, child, deadline)

    # The code may have started processes of its own. They are in the child's process group.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    worker.kill_orphans()  # and any that have left the group
    return status, timed_out


def _wait_or_kill(worker: Worker, child: int, deadline: float) -> tuple[int, bool]:
    """Wait for the child until the deadline. Then send SIGKILL, which no code can catch."""
    while True:
        has_ended, wait_status = os.waitpid(child, os.WNOHANG)  # looks, and does not block
        if has_ended:
            return os.waitstatus_to_exitcode(wait_status), False
        if not worker.wait_for_a_child(deadline):  # the time is up, or the trainer has gone
            os.kill(child, signal.SIGKILL)
            return 0, True  # the status is ignored after a timeout


# In the child.


def _run_child(worker: Worker, files: list[int], timeout: float) -> int:
    """Set up the call's streams and limits, run its code, and return the exit status."""
    job_file, *streams = files
    code, echo, memory_mb = marshal.loads(os.read(job_file, os.fstat(job_file).st_size))
    os.setsid()  # start a process group, which the worker can kill as a whole
    for number, stream in enumerate(streams):  # stdin is 0, stdout is 1 and stderr is 2
        os.dup2(stream, number)

    worker.confine_child()  # an empty folder to work in, and no way to your files
    _set_limits(timeout, memory_mb, worker.has_namespaces)

    variables = script.start()  # the globals of a new `__main__`
    status = _execute(code, echo, variables)
    script.end(variables)
    return status


def _set_limits(timeout: float, memory_mb: int, has_namespaces: bool) -> None:
    """Have the kernel limit this process's memory, CPU time, file size and processes."""
    limits = {
        resource.RLIMIT_AS: memory_mb * _MB,  # address space
        resource.RLIMIT_CPU: math.ceil(timeout) + 1,  # seconds; a backstop for the deadline
        resource.RLIMIT_FSIZE: _MAX_FILE_BYTES,
        resource.RLIMIT_CORE: 0,  # no core dumps
    }
    if has_namespaces:  # elsewhere, all of the user's processes would count
        limits[resource.RLIMIT_NPROC] = MAX_PROCESSES
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # the system has a stricter one, or does not offer it
            resource.setrlimit(kind, (limit, limit))


def _execute(code: str, echo: bool, variables: dict[str, Any]) -> int:
    """Run the code as a notebook runs a cell. Return its exit status, which is 0 for ok."""
    try:
        program = ast.parse(code, "<code>")
        # A model often ends with `x * 7` and no print. Set that aside, to print its value.
        last_expression = None
        if echo and program.body and isinstance(program.body[-1], ast.Expr):
            last_expression = ast.Expression(program.body[-1].value)
            program.body.pop()
        exec(compile(program, "<code>", "exec"), variables)
        if last_expression is not None:
            value = eval(compile(last_expression, "<code>", "eval"), variables)
            sys.displayhook(value)  # prints repr(value), or nothing for None
    except SystemExit as stop:  # the code called exit()
        return script.exit_status(stop)
    except BaseException as error:  # any error, a SyntaxError too, becomes text
        script.write_stderr(_short_traceback(error, code))
        return 1
    return 0


def _short_traceback(error: BaseException, code: str) -> str:
    """Show the program's last three lines that led to the error, and then the error."""
    line_numbers = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        in_program = frame.f_code.co_filename == "<code>"  # a library's lines would not help
        if in_program and number not in line_numbers:
            line_numbers.append(number)
    lines = re.split(r"\r\n|\r|\n", code)
    text = ""
    for number in line_numbers[-3:]:
        text += f"Line {number}: {lines[number - 1].strip()}\n"
    text += "".join(traceback.format_exception_only(error))
    text += script.note_on_limit(error)  # says so if one of our limits caused the error
    return script.without_host_paths(text)


if __name__ == "__main__":  # `Servers` has started this file as a server
    serve(_supervise, *sys.argv[1:])
