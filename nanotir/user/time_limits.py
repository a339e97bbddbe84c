"""Two ways to run the user's code with a time limit.

`user_thread` runs tools and environments, whose calls must not hold up sampling. On that one
thread they behave as in an ordinary script. It runs the user's file, and then each call, one at a
time. So a function need not be thread-safe, and a connection that the file opened works. Async
functions overlap, on one event loop, which runs on that thread between the plain calls. A second
thread hands it these jobs, and times them.

`main_thread_limit` is for --reward-function. Such a function often calls math-verify, whose parser
sets a signal handler, and so works only on the main thread.
"""

import asyncio
import contextlib
import ctypes
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

from nanotir.stopping import repeating_signal

FIRST_TIMEOUTS = 3  # if a batch begins with this many timeouts, its other episodes are not tried

_A_YEAR = 3e7  # seconds: a lock cannot wait for much longer
_LOOP_SECONDS = 0.02  # the event loop runs for this long at a time


class OutOfTime(BaseException):
    """A call ran past its timeout. It is no Exception, which a retry loop would catch."""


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

    # The function may use SIGALRM itself, as math-verify does. SIGURG is harmless if it is late.
    previous = signal.signal(signal.SIGURG, interrupt)
    try:
        with repeating_signal(signal.SIGURG, seconds, is_due=lambda: True):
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
    future: Future[Any]
    awaited_for: float = 0.0  # seconds


class UserThread:
    """Runs calls of the user's functions on one thread, and interrupts any that take too long."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._tasks: dict[asyncio.Task[Any], _Call] = {}  # the async calls under way
        self._start_thread()
        threading.Thread(target=self._dispatch, daemon=True).start()

    def submit(self, function: Callable[[], Any], timeout: float = _A_YEAR) -> Future[Any]:
        """Queue a call, whose value is awaited if it can be. Its time starts when it does."""
        call = _Call(function, min(timeout, _A_YEAR), Future())
        call.future.set_running_or_notify_cancel()
        self._calls.put(call)
        return call.future

    def _start_thread(self) -> None:
        """Start a thread for the calls, with its own queue of jobs and its own event loop."""
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=_work, args=[self._jobs], daemon=True)
        self._thread.start()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_DaemonThreads())
        self._jobs.put((partial(asyncio.set_event_loop, self._loop), Future()))

    def _dispatch(self) -> None:
        """Begin each call that is queued, and keep the async ones going. This never returns."""
        while True:
            with contextlib.suppress(Empty):
                self._begin(self._calls.get(block=not self._tasks))
            if self._tasks:
                self._advance_tasks()

    def _begin(self, call: _Call) -> None:
        """Run a plain call to its end, or start an async one as a task."""
        job = self._run(call.function, call.timeout)
        if job is None:
            call.future.set_exception(OutOfTime())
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
            is_left_behind = task.get_loop() is not self._loop
            if task.done() or is_left_behind:
                del self._tasks[task]
            if task.done():
                _settle(task.result, call.future)
            elif (is_left_behind or call.awaited_for > call.timeout) and not call.future.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
                call.future.set_exception(OutOfTime())

    def _run(self, function: Callable[[], Any], timeout: float) -> Future[Any] | None:
        """Run a job on the thread. Return it when it is done, or None if it took too long."""
        job: Future[Any] = Future()
        self._jobs.put((function, job))
        if wait([job], timeout).done:
            return job
        # A thread cannot be killed. This raises an error in it, at its next line of Python.
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(OutOfTime))
        if not wait([job], timeout).done:  # it is blocked, perhaps for ever, so we leave it behind
            self._start_thread()
        return None


@cache
def user_thread() -> UserThread:
    """Return the process's one `UserThread`, which starts at its first use."""
    return UserThread()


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
