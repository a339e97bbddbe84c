"""sandbox.py: run a model's Python in a subprocess, with limits on time, memory and output.

    >>> run_python("x = 6\\nx * 7").stdout
    '42\\n'

Each call gets a fresh interpreter, an empty scratch folder and none of our environment variables.
A program that fails raises nothing here: its error comes back as text that the model can act on.

This contains accidents, not attacks. The program runs as you: it can reach your files and the
network. macOS does not enforce the memory limit.

Imports: the standard library only.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_MAX_FILE_BYTES = 64 << 20  # output goes to files too, so this also ends an endless print
_ENVIRONMENT = {
    "PATH": os.defpath,
    "CUDA_VISIBLE_DEVICES": "",
    # BLAS reserves memory for each thread, which would use up the memory limit on a large machine.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

# The child runs this. `_ast` is `ast` without its helpers, whose import would slow every call.
_RUNNER = """
import _ast, resource, sys

path, echo, *limits = sys.argv[1:]
del sys.argv[1:]
for name, limit in zip(("CPU", "AS", "FSIZE", "CORE"), map(int, limits)):
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    except ValueError:  # the system has a stricter limit, or does not offer this one
        pass
with open(path, encoding="utf-8") as file:
    source = file.read()
try:
    tree = compile(source, "<code>", "exec", _ast.PyCF_ONLY_AST)
    echoes = echo == "True" and tree.body and isinstance(tree.body[-1], _ast.Expr)
    last = tree.body.pop() if echoes else None
    scope = sys.modules["__main__"] = type(sys)("__main__")
    exec(compile(tree, "<code>", "exec"), vars(scope))
    if last:
        sys.displayhook(eval(compile(_ast.Expression(last.value), "<code>", "eval"), vars(scope)))
except Exception as error:
    import traceback
    own = [n for f, n in traceback.walk_tb(error.__traceback__) if f.f_code.co_filename == "<code>"]
    for number in own[-1:]:  # library frames would cost tokens and tell the model nothing
        print(f"Line {number}:", source.split("\\n")[number - 1].strip(), file=sys.stderr)
    sys.exit("".join(traceback.format_exception_only(error)).rstrip())
"""


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    ok: bool  # the program ended by itself with status 0
    timed_out: bool


def run_python(
    code: str,
    *,
    stdin: str = "",
    timeout: float = 10.0,
    echo: bool = True,
    max_output: int = 4096,
    memory_mb: int = 2048,
) -> Result:
    """Run `code`. With `echo`, a last bare expression is printed, as in a notebook.

    Of each stream, `max_output` bytes are kept: the head and the tail, around a note of the cut.
    """
    with (
        tempfile.TemporaryDirectory(prefix="sandbox-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as out,
        tempfile.TemporaryFile() as err,
    ):
        program, scratch = Path(folder, "program.py"), Path(folder, "scratch")
        program.write_text(code, encoding="utf-8", errors="replace")
        scratch.mkdir()
        given.write(stdin.encode(errors="replace"))
        given.seek(0)
        # The CPU limit ends a busy child even if we are killed before our timer fires.
        limits = [math.ceil(timeout) + 1, memory_mb << 20, _MAX_FILE_BYTES, 0]
        python = [sys.executable, "-I", "-u", "-X", "utf8"]
        child = subprocess.Popen(
            [*python, "-c", _RUNNER, *map(str, [program, echo, *limits])],
            stdin=given,
            stdout=out,
            stderr=err,
            cwd=scratch,
            env={**_ENVIRONMENT, "HOME": str(scratch), "TMPDIR": str(scratch)},
            start_new_session=True,  # its own process group, so one signal ends its children too
        )
        timed_out = _wait_then_kill(child, timeout)
        stdout, stderr = _head_and_tail(out, max_output), _head_and_tail(err, max_output)
    if timed_out:
        stderr += f"TimeoutError: the code ran for more than {timeout:g} seconds\n"
    elif child.returncode < 0:
        stderr += f"The process was killed: {signal.strsignal(-child.returncode)}\n"
    elif child.returncode and not stderr:
        stderr = f"The process exited with status {child.returncode}\n"
    return Result(stdout, stderr, ok=child.returncode == 0 and not timed_out, timed_out=timed_out)


def _wait_then_kill(child: subprocess.Popen[bytes], timeout: float) -> bool:
    """Wait for the child, end all that it started, and say whether its time ran out."""
    expired = threading.Event()

    def kill_group() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)

    def expire() -> None:
        expired.set()
        kill_group()

    timer = threading.Timer(timeout, expire)  # wait(timeout) would poll, and notice the end late
    timer.start()
    try:
        child.wait()
    finally:
        timer.cancel()
        kill_group()
    return expired.is_set()


def _head_and_tail(file: IO[bytes], limit: int) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= limit:
        return file.read(size).decode(errors="replace")
    head = file.read(limit // 2).decode(errors="replace")
    file.seek(size - limit // 2)
    tail = file.read(limit // 2).decode(errors="replace")
    return f"{head}\n... output cut ...\n{tail}"


class Sandbox:
    """Runs up to `workers` programs at once. Time spent in the queue is not charged to a program.

    `timeout` and `defaults` are arguments of `run_python`; a single call may override them.
    """

    def __init__(self, workers: int | None = None, timeout: float = 10.0, **defaults: Any) -> None:
        self._pool = ThreadPoolExecutor(workers or os.cpu_count())
        self._defaults = {"timeout": timeout, **defaults}

    def submit(self, code: str, **options: Any) -> Future[Result]:
        return self._pool.submit(run_python, code, **(self._defaults | options))

    def run(self, code: str, **options: Any) -> Result:
        return self.submit(code, **options).result()

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
