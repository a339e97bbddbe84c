"""Apply reward.py to many episodes, and keep count of the grader's failures.

`--reward-function FILE.py:NAME` puts your `NAME(problem, episode)` in place of our grader.

An episode with a failure counts as wrong. If it is the user's reward or `reset` that has failed,
the verdict is also void, and RL leaves the episode out: see variants/failures.py.
"""

import contextlib
import inspect
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from nanotir.chat import PYTHON
from nanotir.chat.hermes import ends_in_think
from nanotir.data import Problem
from nanotir.errors import TrainingError
from nanotir.hardware import cores_per_rank
from nanotir.recipes import Config
from nanotir.reward import grade, outcome_reward
from nanotir.rollout import Episode
from nanotir.sandbox import Sandbox
from nanotir.stopping import received_signal
from nanotir.user.loading import file_of, imported_modules, load_function
from nanotir.user.time_limits import BlockedCall, OutOfTime, main_thread_limit, user_thread

_FIRST_TIMEOUTS = 3  # if a batch begins with this many timeouts, its other episodes are not tried
_NEED_THE_MAIN_THREAD = {"math_verify", "signal"}
_ARGUMENTS_IN_TRL = {"prompts", "completions", "environments"}


class RewardOutage(TrainingError):
    """The user's reward function or environment has failed on every episode of a batch."""


@dataclass(frozen=True)
class Verdict:
    """What the grader made of one episode."""

    outcome: float  # the reward's first term
    failure: str | None = None  # why there was no real verdict; the episode then counts as wrong
    is_score: bool = False  # the outcome is a number from --reward-function, not right or wrong
    is_void: bool = False  # the user's code failed, so the episode is no evidence for RL

    @property
    def correct(self) -> bool:
        return self.outcome >= 1


@dataclass
class Group:
    """A problem's episodes with their verdicts, which are kept because grading can be slow."""

    problem: Problem
    episodes: list[Episode]
    verdicts: list[Verdict]
    # In RL, each episode's "reward" and its terms. They are computed once, and logged from here.
    reward_terms: list[dict[str, float]] = field(default_factory=list)

    @property
    def judged(self) -> list[tuple[Episode, Verdict]]:
        """Each episode with its verdict."""
        return list(zip(self.episodes, self.verdicts, strict=True))

    @property
    def correct(self) -> list[bool]:
        return [verdict.correct for verdict in self.verdicts]


def counted_accuracy(verdicts: list[Verdict]) -> float | None:
    """Return a group's accuracy without its void episodes, or None if all of them are void."""
    correct = [verdict.correct for verdict in verdicts if not verdict.is_void]
    return fmean(correct) if correct else None


def scores_differ(verdicts: list[Verdict]) -> bool | None:
    """Say whether a group's scores differ, so that RL can learn from it. None: it has no scores."""
    if not any(verdict.is_score for verdict in verdicts):
        return None
    return len({verdict.outcome for verdict in verdicts if not verdict.is_void}) > 1


def as_groups(problems: list[Problem], judged: list[tuple[Episode, Verdict]]) -> list[Group]:
    """Sort episodes into groups. They come problem by problem, equally many of each."""
    groups = []
    for number, problem in enumerate(problems):
        size = len(judged) // len(problems)
        episodes, verdicts = zip(*judged[number * size : (number + 1) * size], strict=True)
        groups.append(Group(problem, list(episodes), list(verdicts)))
    return groups


class Grader:
    """Grades one episode of each of `problems`.

    Our grader starts on an episode as soon as it is added, while others are still being sampled.
    The user's function waits for `results`, since it may need the main thread.
    """

    def __init__(self, problems: list[Problem], sandbox: Sandbox, cfg: Config) -> None:
        self._problems = problems
        self._sandbox = sandbox
        self._cfg = cfg
        self._threads = ThreadPoolExecutor(cores_per_rank())  # our graders wait for other processes
        self._episodes: dict[int, Episode] = {}
        self._verdicts: dict[int, Future[Verdict]] = {}

    def __enter__(self) -> "Grader":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def add(self, place: int, episode: Episode) -> None:
        """Take the finished episode of `problems[place]`."""
        self._episodes[place] = episode
        if not self._cfg.reward_function:
            graded = replace(episode, reply=graded_reply(episode, self._cfg))
            self._verdicts[place] = self._threads.submit(
                judge, self._problems[place], graded, self._sandbox, wrong=self._cfg.wrong_reward
            )

    def results(self) -> list[tuple[Episode, Verdict]]:
        """Wait for every verdict, and return each episode with its verdict, in order."""
        places = range(len(self._problems))
        episodes = [self._episodes[place] for place in places]
        if self._cfg.reward_function:
            verdicts = _judge_in_turn(self._problems, episodes, self._cfg)
        else:
            verdicts = [self._verdicts[place].result() for place in places]
        return list(zip(episodes, verdicts, strict=True))


def graded_reply(episode: Episode, cfg: Config) -> str:
    """Return the last turn in a form that shows the grader where the model was only thinking."""
    if ends_in_think(cfg.reply_start):  # we open ZeroTIR's thought, and a box anywhere counts
        return episode.reply.replace("<think>", "")
    if ends_in_think("".join(call.prose for call in episode.calls)):  # a thought may span calls
        return "<think>" + episode.reply
    return episode.reply


def judge_all(asked: list[tuple[Problem, Episode]], sandbox: Sandbox, cfg: Config) -> list[Verdict]:
    """Grade episodes that have all ended already."""
    with Grader([problem for problem, _ in asked], sandbox, cfg) as grader:
        for place, (_, episode) in enumerate(asked):
            grader.add(place, episode)
        return [verdict for _, verdict in grader.results()]


def judge(problem: Problem, episode: Episode, sandbox: Sandbox, wrong: float = -1.0) -> Verdict:
    """Return our grader's verdict on one episode. If it fails, the episode counts as wrong."""
    if problem.tests is None:
        return _judge_answer(problem, episode, wrong)
    try:
        return _judge_program(problem, episode, sandbox, wrong)
    except Exception as error:  # one odd row must not end a run of days
        return Verdict(wrong, describe_failure(error))


def describe_failure(error: BaseException) -> str:
    """Return an error as one line that can be printed and saved, even with a lone surrogate."""
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode()


def report_failures(verdicts: list[Verdict], cfg: Config) -> None:
    """Warn of failures of the grader, and stop if the user's code failed every time."""
    failures = [verdict.failure for verdict in verdicts if verdict.failure]
    if not failures:
        return
    summary = f"the grader failed on {len(failures)} of {len(verdicts)} episodes: {failures[0]}"
    own_code = {"--environment": cfg.environment, "--reward-function": cfg.reward_function}
    flags = " or ".join(flag for flag, entry in own_code.items() if entry)
    if flags and len(failures) == len(verdicts):
        raise RewardOutage(f"{summary}. Fix {flags}, and run this again.")
    voids = sum(verdict.is_void for verdict in verdicts)
    left_out = f", and RL leaves {voids} of them out" if voids else ""
    tqdm.write(f"warning: {summary}. They count as wrong{left_out}.")


def _judge_answer(problem: Problem, episode: Episode, wrong: float) -> Verdict:
    """Grade the boxed answer of a maths or science problem."""
    failures: list[str] = []
    correct = grade(
        episode.reply, problem.answer, domain=problem.domain, on_failure=failures.append
    )
    if failures and not correct:
        return Verdict(wrong, failures[0])
    return Verdict(outcome_reward(correct, wrong))


def _judge_program(problem: Problem, episode: Episode, sandbox: Sandbox, wrong: float) -> Verdict:
    """Run a code problem's tests on the episode's program."""
    # If the reply holds no program, the last that the model ran is graded. As among the reply's own
    # blocks, a call that only uses an earlier one's function is no new program.
    blocks = [f"```python\n{call.code}\n```\n" for call in episode.calls if call.name == PYTHON]
    reply = "".join(blocks) + episode.reply
    correct = grade(reply, problem.answer, tests=problem.tests, run=sandbox.run)
    return Verdict(outcome_reward(correct, wrong))


# The user's reward.


def load_reward(cfg: Config) -> Callable[..., Any] | None:
    """Load any --reward-function on the thread that will call it, and check its arguments."""
    if not cfg.reward_function:
        return None
    load = partial(load_function, "--reward-function", cfg.reward_function)
    function = user_thread().submit(load).result() if _runs_with_tools(cfg) else load()
    if not _takes_one_episode(function):
        raise ValueError(
            f"--reward-function {cfg.reward_function} must take (problem, episode), and return "
            "that one episode's reward. See docs/grading.md."
        )
    return function


def _takes_one_episode(function: Callable[..., Any]) -> bool:
    """Say whether a function takes two arguments, and is not written for one of TRL's batches."""
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind("problem", "episode")
    except TypeError:
        return False
    return not _ARGUMENTS_IN_TRL & bound.arguments.keys()


def _runs_with_tools(cfg: Config) -> bool:
    """Say whether the reward runs on the tools' thread, where a connection of theirs works."""
    if cfg.environment:
        return True
    entry = cfg.reward_function or ""
    if not cfg.tools or _NEED_THE_MAIN_THREAD & imported_modules(entry).keys():
        return False
    return any(_own_files(entry) & _own_files(tool) for tool in cfg.tools)


def _own_files(entry: str) -> set[Path]:
    files = [file_of(entry), *imported_modules(entry).values()]
    return {file for file in files if file and file.is_file()}


def _judge_in_turn(problems: list[Problem], episodes: list[Episode], cfg: Config) -> list[Verdict]:
    """Call the user's function, which may not be thread-safe, on one episode after another."""
    function = load_reward(cfg)
    assert function is not None
    runs_with_tools = _runs_with_tools(cfg)
    rewards: list[Future[Any]] = []
    timeouts = 0
    for place, (problem, episode) in enumerate(zip(problems, episodes, strict=True)):
        if received_signal():  # the last call may have caught the KeyboardInterrupt
            raise KeyboardInterrupt
        if timeouts == len(rewards) == _FIRST_TIMEOUTS:  # an outage, and the rest would take hours
            return [too_slow(cfg)] * len(episodes)
        call = partial(function, problem, episode)
        name = f"{cfg.reward_function} for {problem.question!r}, on {episode.reply!r}"
        if runs_with_tools:
            reward = user_thread().submit(call, cfg.reward_timeout, name, place)
        else:
            reward = _call_here(call, cfg.reward_timeout, name, place)
        rewards.append(reward)
        if timeouts == len(rewards) - 1 and not inspect.iscoroutinefunction(function):
            timeouts += isinstance(reward.exception(), OutOfTime)
    return [user_verdict(reward, cfg) for reward in rewards]


def _call_here(call: Callable[[], Any], timeout: float, name: str, place: int) -> Future[Any]:
    """Make a call on this thread. If it is async, it goes on beside others, on the user's."""
    reward: Future[Any] = Future()
    try:
        with contextlib.chdir("."), main_thread_limit(timeout):
            score = call()
    except (Exception, SystemExit, OutOfTime) as error:  # one odd row must not end a run of days
        reward.set_exception(error)
        return reward
    if inspect.isawaitable(score):
        return user_thread().submit(lambda: score, timeout, name, place)
    reward.set_result(score)
    return reward


def user_verdict(reward: Future[Any], cfg: Config) -> Verdict:
    """Wait for the user's reward, and read it: right or wrong, a score, or a failure."""
    if (error := reward.exception()) is not None:
        return void(error, cfg)
    score = reward.result()
    if type(score).__name__ in ("bool", "bool_"):  # numpy has a bool type too
        return Verdict(outcome_reward(bool(score), cfg.wrong_reward))
    try:
        if not math.isfinite(score):
            raise ValueError(f"the reward function returned {score}")
    except Exception as mistake:  # or it is no number
        return void(mistake, cfg)
    return Verdict(float(score), is_score=True)


def void(error: BaseException, cfg: Config) -> Verdict:
    """Return the verdict for an error in the user's code. A blocked call stops the run instead."""
    if isinstance(error, BlockedCall):
        raise error
    if isinstance(error, OutOfTime):
        return too_slow(cfg)
    return Verdict(cfg.wrong_reward, describe_failure(error), is_void=True)


def too_slow(cfg: Config) -> Verdict:
    cause = f"it took over --reward-timeout {cfg.reward_timeout:g}"
    return Verdict(cfg.wrong_reward, cause, is_void=True)
