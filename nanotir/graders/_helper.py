"""_helper.py: have a helper process read and compare expressions.

sympy can compute for ever, as on 9^{9^{9^9}}, and neither a thread nor a Python signal handler can
stop it. So it works in a process that the kernel ends when its time is up. That process runs
_compare.py. It is slow to start, so it is kept for the next question. Its replies are cached, so a
majority vote among 32 answers takes about 32 questions, and not one for each pair.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
from functools import lru_cache
from typing import Any

_PROGRAM = os.path.join(os.path.dirname(__file__), "_compare.py")
_CPU_SECONDS = 3  # CPU time and not wall time, so that a busy machine does not lower the reward


class NoVerdict(Exception):
    """The comparison failed or ran out of time. The message says why."""


_Helper = subprocess.Popen[str]  # it reads a question on one line, and replies on one line
_idle_helpers: dict[int, list[_Helper]] = {}  # by our process id: a fork needs its own


def ask_helper(given: str, gold: str, tolerance: float) -> bool:
    """Say whether two expressions are equal. Check first that `can_parse` accepts both."""
    return bool(_ask("compare", given, gold, tolerance))


def can_parse(latex: str) -> bool:
    return _ask("describe", latex) is not None


def estimate(latex: str, allow_variables: bool = True) -> complex | None:
    """Return an expression's approximate value, or None. Each variable takes a fixed value."""
    description = _ask("describe", latex)
    if description is None or description["estimate"] is None:
        return None
    if description["has_variables"] and not allow_variables:
        return None
    return complex(*description["estimate"])


def _ask(*question: str | float) -> Any:
    """Return the helper's reply, or raise `NoVerdict`. Any thread may call this."""
    reply = _reply_to(json.dumps(question))
    if isinstance(reply, str):
        raise NoVerdict(reply)
    return reply


@lru_cache(maxsize=16384)
def _reply_to(question: str) -> Any:
    """Send a question to a helper and return its reply, which is cached.

    A reply that is a string says why there is no verdict.
    """
    idle = _idle_helpers.setdefault(os.getpid(), [])
    helper = _take_helper(idle)
    assert helper.stdout is not None
    reply = ""
    try:
        print(question, file=helper.stdin, flush=True)
        reply = helper.stdout.readline()  # empty if the process has ended
    except BrokenPipeError:
        pass
    finally:
        if reply:
            idle.append(helper)
        else:  # it has died, or we were interrupted and its reply would go to the next question
            _end_helper(helper)

    if reply:
        return json.loads(reply)
    if helper.returncode == -signal.SIGPROF:
        return f"it took over {_CPU_SECONDS} seconds"
    raise NoVerdict("the helper process crashed")  # an error is not cached, so we will ask again


def _take_helper(idle: list[_Helper]) -> _Helper:
    """Take an idle helper for this thread alone, or start a new one."""
    try:
        helper = idle.pop()  # with no check first, since another thread could come in between
    except IndexError:
        return _start_helper()
    if helper.poll() is None:  # it is still alive
        return helper
    return _start_helper()


def _start_helper() -> _Helper:
    """Start a helper process, and wait until it is ready for questions."""
    # The helper gets our `sys.path`, so it finds the same libraries. It runs its program by path,
    # because this folder's import name depends on the install. We avoid multiprocessing, which
    # would run the caller's script again.
    search_path = [entry for entry in sys.path if isinstance(entry, str)]
    program = (
        f"import sys; sys.path = {search_path!r}\n"
        f"import runpy; runpy.run_path({_PROGRAM!r})['main']({_CPU_SECONDS})"
    )
    helper = subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )
    assert helper.stdout is not None
    greeting = helper.stdout.readline()
    if not greeting:
        _end_helper(helper)
        raise RuntimeError(
            "the grader's helper did not start. Try: pip install latex2sympy2-extended"
        )
    return helper


def _end_helper(helper: _Helper) -> None:
    helper.kill()
    helper.communicate()


@atexit.register
def _end_idle_helpers() -> None:
    for helper in _idle_helpers.pop(os.getpid(), []):
        _end_helper(helper)
