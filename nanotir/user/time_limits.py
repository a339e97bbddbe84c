"""Two ways to run the user's code with a time limit.

`user_thread` runs tools and environments, whose calls must not hold up sampling. On that one
thread they behave as in an ordinary script. It runs the user's file, and then each call, one at a
time. So a function need not be thread-safe, and a connection that the file opened works. Async
functions overlap, on one event loop, which runs on that thread between the plain calls. A second
thread hands it these jobs, and times them.

A call that takes too long is interrupted, and the others wait until it has ended. No other thread
can stand in, since a connection belongs to the thread that opened it. So if the call stays blocked,
every call raises `BlockedCall`, and the run saves and stops. Its resume does not make that call.

`main_thread_limit` is for --reward-function. Such a function often calls math-verify, whose parser
sets a signal handler, and so works only on the main thread.
"""

import asyncio
import contextlib
import ctypes
import gc
import inspect
import signal
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from nanotir.errors import TrainingError
from nanotir.files import append_json_line, read_json_lines
from nanotir.stopping import repeating_signal

_A_YEAR = 3e7  # seconds: a lock cannot wait for much longer
_LOOP_SECONDS = 0.02  # the event loop runs for this long at a time
_INTERRUPTIONS = 60  # a second apart; a call that outlasts them all is blocked

_blocked_file: Path | None = None  # where a blocked call is noted
_blocked_before: list[str] = []  # the calls that it held when the work began


class OutOfTime(BaseException):
    """A call ran past its timeout. It is no Exception, which a retry loop would catch."""


class BlockedCall(TrainingError):
    """A call of the user's code neither ends nor can be interrupted, so no other call can run."""


def note_blocked_calls_in(file: Path) -> None:
    """Name the file of the step or evaluation that begins. The calls in it time out at once."""
    global _blocked_file, _blocked_before
    _blocked_file = file
    _blocked_before = [line["call"] for line in read_json_lines(file)]


@contextlib.contextmanager
def main_thread_limit(seconds: float) -> Iterator[None]:
    """Raise OutOfTime in the block after this long. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_in_block = True

    def interrupt(_number: int, _frame: Any) -> None:
        if is_in_block:
            raise OutOfTime

    def is_due() -> bool:
        _interrupt_queries()
        return True

    # The function may use SIGALRM itself, as math-verify does. SIGURG is harmless if it is late.
    previous = signal.signal(signal.SIGURG, interrupt)
    try:
        with repeating_signal(signal.SIGURG, seconds, is_due):
            try:
                yield
            finally:
                is_in_block = False
    finally:
        signal.signal(signal.SIGURG, previous)


@dataclass
class _Call:
    """A queued call, with the future that will hold its result."""

    function: Callable[[], Any]
    timeout: float
    name: str
    future: Future[Any]
    awaited_for: float = 0.0  # seconds


class UserThread:
    """Runs calls of the user's functions on one thread, and interrupts any that take too long."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._tasks: dict[asyncio.Task[Any], _Call] = {}  # the async calls under way
        self._blocked: str | None = None  # the message of `BlockedCall`
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_DaemonThreads())
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._queue_job(partial(asyncio.set_event_loop, self._loop))
        self._thread = threading.Thread(target=_work, args=[self._jobs], daemon=True)
        self._thread.start()
        threading.Thread(target=self._dispatch, daemon=True).start()

    def submit(
        self,
        function: Callable[[], Any],
        timeout: float = _A_YEAR,
        name: str = "",
        episode: int | None = None,  # its number, if other episodes may make a call of this name
    ) -> Future[Any]:
        """Queue a call, whose value is awaited if it can be. Its time starts when it does.

        If the call blocks, the user is told its `name`, and a resumed run knows it by that.
        The resume skips it in that `episode` alone, or in all if it has blocked in two of them.
        """
        blocked_episodes = sum(one.startswith(f"{name}, in episode ") for one in _blocked_before)
        if episode is not None:
            name = f"{name}, in episode {episode}"
        call = _Call(function, min(timeout, _A_YEAR), name, Future())
        call.future.set_running_or_notify_cancel()
        if name in _blocked_before or blocked_episodes > 1:
            call.future.set_exception(OutOfTime())
        else:
            self._calls.put(call)
        return call.future

    def _dispatch(self) -> None:
        """Begin each call that is queued, and keep the async ones going. This never returns."""
        while True:
            with contextlib.suppress(Empty):
                self._begin(self._calls.get(block=not self._tasks))
            if self._tasks:
                self._advance_tasks()

    def _begin(self, call: _Call) -> None:
        """Run a plain call to its end, or start an async one as a task."""
        job = self._run(call.function, call.timeout, call.name)
        if job is None:
            call.future.set_exception(self._why_unfinished())
        elif job.exception() is None and inspect.isawaitable(job.result()):
            self._tasks[self._loop.create_task(_await(job.result()))] = call
        else:
            _settle(job.result, call.future)

    def _advance_tasks(self) -> None:
        """Run the event loop for a moment. Then end the async calls that are done or overdue."""
        moment = asyncio.wait(self._tasks, timeout=_LOOP_SECONDS, return_when="FIRST_COMPLETED")
        timeout = max(call.timeout for call in self._tasks.values()) + _LOOP_SECONDS
        started = time.monotonic()
        self._run(partial(self._loop.run_until_complete, moment), timeout)
        seconds = min(time.monotonic() - started, 2 * _LOOP_SECONDS)  # one may block the others

        for task, call in list(self._tasks.items()):
            call.awaited_for += seconds
            if task.done() or self._blocked:
                del self._tasks[task]
            if task.done():
                _settle(task.result, call.future)
            elif (self._blocked or call.awaited_for > call.timeout) and not call.future.done():
                self._loop.call_soon_threadsafe(task.cancel)
                call.future.set_exception(self._why_unfinished())

    def _run(
        self, function: Callable[[], Any], timeout: float, name: str = "an async task"
    ) -> Future[Any] | None:
        """Run a job on the thread. Return it when it is done, or None if it took too long."""
        if self._blocked:
            return None
        with contextlib.chdir("."):  # the job may change the folder that our paths start from
            job = self._queue_job(function)
            if wait([job], timeout).done:
                return job
            if not self._interrupt():
                task = asyncio.current_task(self._loop)
                self._give_up(self._tasks[task].name if task in self._tasks else name)
        return None

    def _queue_job(self, function: Callable[[], Any]) -> Future[Any]:
        job: Future[Any] = Future()
        self._jobs.put((function, job))
        return job

    def _interrupt(self) -> bool:
        """Try to end the job that is running, and say whether the thread is free again."""
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        for _ in range(_INTERRUPTIONS):
            # A thread cannot be killed. This raises an error in it, at its next line of Python.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(OutOfTime))
            self._queue_job(lambda: None)  # if the job has just ended, the error hits this one
            if wait([self._queue_job(lambda: None)], timeout=1).done:
                return True
            _interrupt_queries()
        return False

    def _give_up(self, name: str) -> None:
        """Fail every call from now on, and note the blocked one for a resume."""
        self._blocked = (
            f"the call {name:.999} is blocked and cannot be interrupted, so no other call can run. "
            "Give whatever it waits for a timeout."
        )
        if _blocked_file:
            with contextlib.suppress(OSError):  # the run must stop even so
                append_json_line(_blocked_file, {"call": name})
                self._blocked += " A resume, in a new process, skips that call."

    def _why_unfinished(self) -> BaseException:
        return BlockedCall(self._blocked) if self._blocked else OutOfTime()


@cache
def user_thread() -> UserThread:
    """Return the process's one `UserThread`, which starts at its first use."""
    return UserThread()


def then(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert what the user's function has returned. If it is async, that waits for its result."""

    async def awaited() -> Any:
        return convert(await value)

    return awaited() if inspect.isawaitable(value) else convert(value)


def _interrupt_queries() -> None:
    """End any SQLite query that is running. A model can write one that never returns to Python."""
    for value in gc.get_objects():
        if issubclass(type(value), sqlite3.Connection):
            with contextlib.suppress(sqlite3.Error):  # it is closed
                value.interrupt()


def _work(jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]]) -> None:
    """Run each job from the queue. This never returns."""
    while True:
        with contextlib.suppress(OutOfTime):  # an interruption that came too late
            _settle(*jobs.get())


def _settle(function: Callable[[], Any], future: Future[Any]) -> None:
    """Put the function's value, or its error, into the future."""
    try:
        future.set_result(function())
    except BaseException as error:  # sys.exit() too
        if not future.done():
            future.set_exception(error)


async def _await(value: Awaitable[Any]) -> Any:
    return await value


class _DaemonThreads(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. At exit, Python would wait for a real pool's hung threads."""

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        job = partial(function, *arguments, **options)
        threading.Thread(target=_settle, args=[job, future], daemon=True).start()
        return future
