"""--environment: tools with state. Each episode has its own instance of your class.

`reset(**row)` starts it, `get_reward()` grades its final state, and its other public methods are
the tools. That is TRL's convention. Here, a true `done` also ends the episode. See docs/tools.md.

    make it, __enter__, reset   ->   the model's calls   ->   the reward   ->   __exit__, drop it

All of that runs on the user's thread. nanotir/rl/environments.py takes episodes through it.
"""

import copy
import inspect
import math
import os
import random
import sys
import threading
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from types import MethodType, coroutine
from typing import Any

import numpy as np

from nanotir.sandbox import Result
from nanotir.tools import Toolbox
from nanotir.user.loading import load_function
from nanotir.user.time_limits import OutOfTime, then, user_thread

_Function = Callable[..., Any]


def load_class(entry: str) -> _Function:
    """Load the class on the user's thread, where its instances will live."""
    return user_thread().submit(partial(load_function, "--environment", entry)).result()


def declared_tools(entry: str, needs_reward: bool) -> dict[str, _Function]:
    """Return the tools of a trial instance, or refuse a class that cannot be an environment."""
    trial = Environment(Toolbox(), row={}, seed="trial", episode=0, timeout=math.inf)
    try:
        if error := trial.make(load_class(entry)).exception():
            raise ValueError(f"--environment {entry} cannot be made ({error!r}). Fix it.")
        for name in ("reset", "get_reward") if needs_reward else ("reset",):
            if not hasattr(trial.instance, name):
                raise ValueError(f"--environment {entry} has no method {name}. See docs/tools.md.")
        return _tools_of(trial.instance)
    finally:
        wait([trial.release()])  # this may well fail, since `reset` has not run


def _tools_of(instance: Any) -> dict[str, _Function]:
    """Return the public methods of an instance, to be described but never called."""
    tools = {}
    # The names come from the class, since a property may fail before `reset`.
    for name, _ in inspect.getmembers(type(instance), inspect.isroutine):
        if name[0] != "_" and name not in ("reset", "get_reward"):
            tools[name] = method = getattr(instance, name)
            if inspect.ismethod(method):  # bind it to the class, or it keeps the instance alive
                tools[name] = MethodType(method.__func__, type(instance))
    return tools


class Environment(Toolbox):
    """One episode's toolbox: that of the run, with the methods of an instance of its own.

    Each stage of its life is queued for the user's thread, and may take `timeout` seconds.
    """

    has_state = True

    def __init__(
        self, shared: Toolbox, row: dict[str, Any], seed: str, episode: int, timeout: float
    ) -> None:
        vars(self).update(vars(shared))
        self.instance: Any = None  # our only reference to it
        self.slow_tool: str | None = None  # the method whose timeout has ended the episode
        self.lingers = False  # once we had dropped the instance, something still referred to it
        self._row = row
        cells = ", ".join(f"{column}={value!r:.80}" for column, value in row.items())
        self._group_name = f"the row ({cells}) of group {seed!r}"
        self._episode = episode
        self._seconds = timeout
        self._released: Future[None] | None = None
        self._lock = threading.Lock()
        self._folder = os.getcwd()
        rng = random.Random(seed)
        python_state = rng.getstate()
        numpy_state = np.random.RandomState(rng.getrandbits(32)).get_state()
        self._random_states = python_state, numpy_state

    def make(self, make_instance: _Function) -> Future[None]:
        """Make the instance and, if it is a context manager, enter it."""

        def make() -> Any:
            self.instance = make_instance()
            entered = _call_if_defined(self.instance, ["__enter__", "__aenter__"])
            return then(entered, lambda _: None)  # the future must not hold the instance

        return self._queue("__init__()", make)

    def reset(self) -> Future[str]:
        """Start the instance on its row. The future holds the text that it adds to the question."""

        def reset() -> Any:
            value = self.instance.reset(**copy.deepcopy(self._row))
            return then(value, lambda text: "" if text is None else str(text))

        return self._queue("reset()", reset)

    def reward(self, function: _Function | None, problem: Any, episode: Any) -> Future[Any]:
        """Ask for the outcome: that of a reward `function`, or else the instance's own."""

        def reward() -> Any:
            if function is None:
                return self.instance.get_reward()
            seen = copy.copy(episode)  # the original goes to other ranks, and the instance cannot
            seen.environment = self.instance
            return function(problem, seen)

        return self._queue("get_reward()" if function is None else "--reward-function", reward)

    def release(self) -> Future[None]:
        """Call the instance's `__exit__` if it has one, and drop it. That happens only once."""

        def release() -> Any:
            instance, self.instance = self.instance, None
            # Two references are ours: that variable, and the argument of `getrefcount`.
            self.lingers = instance is not None and sys.getrefcount(instance) > 2
            return _call_if_defined(instance, ["__exit__", "__aexit__"], None, None, None)

        with self._lock:
            self._released = self._released or self._queue("__exit__()", release)
        return self._released

    def _start(self, name: str, arguments: dict[str, Any]) -> Future[str]:
        if name not in self.methods:  # it is one of --tools
            return super()._start(name, arguments)

        def call() -> Any:
            return then(getattr(self.instance, name)(**arguments), str)

        return self._queue(f"{name}({arguments})", call, self._timeout)

    def _result(self, name: str, done: Future[str]) -> Result:
        # An interrupted method may leave its state half changed, which must not earn a reward.
        if isinstance(done.exception(), OutOfTime) and name in self.methods:
            self.slow_tool = name
            self.done = True
        return super()._result(name, done)

    def _queue(self, name: str, function: Callable[[], Any], timeout: float = 0) -> Future[Any]:
        """Queue a call of the user's code, which runs with this episode's own state."""

        def call() -> Any:
            with self._own_state():
                value = function()
            return self._in_own_state(value) if inspect.isawaitable(value) else value

        name = f"{name:.300} for {self._group_name}"
        return user_thread().submit(call, timeout or self._seconds, name, self._episode)

    @coroutine
    def _in_own_state(self, value: Awaitable[Any]) -> Generator[Any, None, Any]:
        """Await a value. Other episodes run whenever it waits, so each stretch swaps the state."""
        stretches = value.__await__()
        go_on: Callable[[], Any] = stretches.__next__
        while True:
            try:
                with self._own_state():
                    waits_for = go_on()
            except StopIteration as end:
                return end.value
            try:
                yield waits_for
                go_on = stretches.__next__
            except BaseException as error:  # as when it is cancelled
                go_on = partial(stretches.throw, error)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """Swap in this episode's random state and current folder, which belong to the process.

        Afterwards, copy the instance's `done` to this toolbox, where rollout.py looks.
        """
        others = random.getstate(), np.random.get_state()
        others_folder = os.getcwd()
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])
        with suppress(OSError):  # the episode may have deleted its folder
            os.chdir(self._folder)
        try:
            yield
        finally:
            with suppress(OSError):
                self._folder = os.getcwd()
            os.chdir(others_folder)
            self._random_states = random.getstate(), np.random.get_state()
            random.setstate(others[0])
            np.random.set_state(others[1])
            done = getattr(self.instance, "done", False)
            is_done = not callable(done) and bool(done)  # a tool may have that name
            self.done = is_done or self.slow_tool is not None


def _call_if_defined(instance: Any, names: list[str], *arguments: Any) -> Any:
    """Call the first of these methods that the instance has, if it has any."""
    for name in names:
        if hasattr(instance, name):
            return getattr(instance, name)(*arguments)
    return None
