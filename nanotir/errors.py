"""The errors that we foresee. A program can catch them; a command shows each as one line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A flag or a file is wrong. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """Work cannot go on. All ranks raise this at the same place, so they can still save."""


class Stopped(KeyboardInterrupt):
    """A signal has stopped the work, which is saved."""

    def __init__(self, signal_number: int) -> None:
        self.exit_status = 128 + signal_number


FORESEEN = (InputError, TrainingError, OSError, FloatingPointError)


@contextmanager
def checking_input() -> Iterator[None]:
    """Blame the input for a ValueError in this block. Elsewhere, one is a bug with a traceback."""
    try:
        yield
    except ValueError as error:
        raise InputError(" ".join(str(error).split())) from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Wrap a whole command, to turn a foreseen error into its message and exit status."""
    try:
        yield
    except Stopped as stop:
        sys.exit(stop.exit_status)
    except FORESEEN as error:
        sys.exit(describe(error))


def describe(error: BaseException) -> str:
    """Return the one line that a command shows for a foreseen error."""
    return " ".join([f"error: {error}", *getattr(error, "__notes__", ())])
