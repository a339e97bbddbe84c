"""--environment: tools with state. Each episode has its own instance of your class.

`reset(**row)` starts it, `get_reward()` grades its final state, and its other public methods are
the tools. That is TRL's convention. Here, a true `done` also ends the episode. See docs/tools.md.
"""

import copy
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from nanotir.data import Problem
from nanotir.recipes import Config
from nanotir.rollout import Agent
from nanotir.tools import Toolbox
from nanotir.user.loading import load_function
from nanotir.user.time_limits import FIRST_TIMEOUTS, OutOfTime, user_thread

_Function = Callable[..., Any]


def _load_class(entry: str) -> _Function:
    """Load the class on the user's thread, where its instances will live."""
    return user_thread().submit(partial(load_function, "--environment", entry)).result()


def declared_tools(entry: str, needs_reward: bool) -> dict[str, _Function]:
    """Return the tools of a trial instance, or refuse a class that cannot be an environment."""
    try:
        instance = user_thread().submit(_load_class(entry)).result()
    except Exception as error:
        raise ValueError(f"--environment {entry} cannot be made ({error!r}). Fix it.") from None
    for method in ("reset", "get_reward") if needs_reward else ("reset",):
        if not hasattr(instance, method):
            raise ValueError(f"--environment {entry} has no method {method}. See docs/tools.md.")
    return _tools_of(instance)


def _tools_of(instance: Any) -> dict[str, _Function]:
    """Return the public methods of an instance, which are its tools."""
    # The names come from the class, since a property may fail before `reset`.
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isroutine)]
    public = [name for name in names if name[0] != "_" and name not in ("reset", "get_reward")]
    return {name: getattr(instance, name) for name in public}


class Environment(Toolbox):
    """One episode's toolbox: that of the run, with the methods of an instance of its own."""

    has_state = True

    def __init__(self, shared: Toolbox, seed: str, timeout: float) -> None:
        vars(self).update(vars(shared))
        self.observation = ""  # what `reset` has returned for the model
        self.failure: BaseException | None = None  # why it could not start
        self._instance: Any = None
        self._seconds = timeout  # for `reset` and for the reward
        rng = random.Random(seed)
        python_state = rng.getstate()
        numpy_state = np.random.RandomState(rng.getrandbits(32)).get_state()
        self._random_states = python_state, numpy_state

    def reset(self, make_instance: _Function, row: dict[str, Any]) -> None:
        """Make the episode's instance, and start it on a row. An error fails the episode."""
        try:
            self._instance = self._run(make_instance)
            text = self._run(partial(self._instance.reset, **copy.deepcopy(row)))
        except (Exception, SystemExit, OutOfTime) as error:
            self.fail(error)
            return
        methods = _tools_of(self._instance).items()
        tools = {name: partial(self._call, method) for name, method in methods}
        self._functions = self._functions | tools
        self.observation = "" if text is None else str(text)

    def fail(self, error: BaseException) -> None:
        """End the episode before its first token. It counts as a failure of the grader."""
        self.failure = error
        self.done = True

    def reward(self, function: _Function | None, problem: Any, episode: Any) -> Any:
        """Return the outcome: that of a reward `function`, or else the instance's own."""
        if self.failure:
            raise self.failure
        if function is None:
            return self._run(self._instance.get_reward)
        episode = copy.copy(episode)  # the original goes to other ranks, and the instance cannot
        episode.environment = self._instance
        return self._run(partial(function, problem, episode))

    def _run(self, function: Callable[[], Any]) -> Any:
        """Call the user's code, and wait for it for up to --reward-timeout."""
        return user_thread().submit(partial(self._call, function), self._seconds).result()

    def _call(self, function: _Function, /, **arguments: Any) -> Any:
        """Call the user's code, on the user's thread, with this episode's random state."""

        async def awaited(value: Awaitable[Any]) -> Any:
            with self._noting_done():
                return await value

        with self._episodes_randomness(), self._noting_done():
            value = function(**arguments)
        return awaited(value) if inspect.isawaitable(value) else value

    @contextmanager
    def _noting_done(self) -> Iterator[None]:
        """After the block, copy the instance's `done` to this toolbox, where rollout.py looks."""
        try:
            yield
        finally:
            done = getattr(self._instance, "done", False)
            self.done = not callable(done) and bool(done)  # a tool may have that name

    @contextmanager
    def _episodes_randomness(self) -> Iterator[None]:
        """Swap this episode's state into the global generators, so that no other draws from it."""
        others = random.getstate(), np.random.get_state()
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])
        try:
            yield
        finally:
            self._random_states = random.getstate(), np.random.get_state()
            random.setstate(others[0])
            np.random.set_state(others[1])


def open_environments(
    agent: Agent, problems: list[Problem], seeds: list[str], cfg: Config
) -> list[Environment]:
    """Return an environment for each problem, reset to that problem's row."""
    make_instance = _load_class(cfg.environment or "")
    environments = [Environment(agent.toolbox, seed, cfg.reward_timeout) for seed in seeds]
    for problem, environment in zip(problems, environments, strict=True):
        if all(isinstance(one.failure, OutOfTime) for one in environments[:FIRST_TIMEOUTS]):
            environment.fail(OutOfTime())  # an outage, and the rest would take hours
            continue
        environment.reset(make_instance, problem.row or {})
        question = cfg.phrase(problem.question, problem.domain) + environment.observation
        if len(agent.chat.prompt(question)) > cfg.max_prompt_tokens:
            environment.fail(ValueError("with reset's text, a prompt is over --max-prompt-tokens"))
    return environments
