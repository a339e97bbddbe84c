"""_helper.py: have a helper process compare two expressions.

sympy can compute for ever, as on 9^{9^{9^9}}, and neither a thread nor a Python signal handler can
stop it. So it works in a process that the kernel ends when its time is up. That process runs
_compare.py. It is slow to start, so it is kept for the next question.
"""

import atexit
import json
import os
import subprocess
import sys

from . import _compare


class NoVerdict(Exception):
    """The comparison failed or ran out of time. The message says why."""


class _Helper:
    """A process that reads a question on one line, and replies on one line."""

    def __init__(self) -> None:
        # It finds math-verify where the caller would. It runs its program by path, because this
        # folder's import name depends on the install, and multiprocessing would rerun the
        # caller's script.
        search_path = [entry for entry in sys.path if isinstance(entry, str)]
        program = (
            f"import sys; sys.path = {search_path!r}\n"
            f"import runpy; runpy.run_path({_compare.__file__!r}, run_name='__main__')"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        greeting = self._read_line()
        if not greeting:
            self.end()
            raise RuntimeError("the grader's helper did not start. Try: pip install math-verify")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: str) -> str:
        """Send a line and return the reply, which is empty if the process has ended."""
        try:
            print(question, file=self._process.stdin, flush=True)
        except BrokenPipeError:
            return ""
        return self._read_line()

    def end(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _read_line(self) -> str:
        assert self._process.stdout is not None
        return self._process.stdout.readline()


_idle_helpers: dict[int, list[_Helper]] = {}  # by our process id: a fork needs its own


def ask_helper(given: str, gold: str, places: int, tolerance: float) -> bool:
    """Say whether two expressions are equal, or raise `NoVerdict`. Any thread may call this."""
    idle = _idle_helpers.setdefault(os.getpid(), [])
    helper = _take_helper(idle)
    reply = ""
    try:
        reply = helper.ask(json.dumps([given, gold, places, tolerance]))
    finally:
        if reply:
            idle.append(helper)
        else:  # it has died, or we were interrupted and its reply would go to the next question
            helper.end()

    if not reply:
        raise NoVerdict(f"it took over {_compare.CPU_SECONDS} seconds, or crashed")
    verdict = json.loads(reply)
    if isinstance(verdict, str):
        raise NoVerdict(verdict)
    return bool(verdict)


def _take_helper(idle: list[_Helper]) -> _Helper:
    """Take an idle helper for this thread alone, or start a new one."""
    try:
        helper = idle.pop()  # with no check first, since another thread could come in between
    except IndexError:
        return _Helper()
    if helper.is_alive():
        return helper
    return _Helper()


@atexit.register
def _end_idle_helpers() -> None:
    for helper in _idle_helpers.pop(os.getpid(), []):
        helper.end()
