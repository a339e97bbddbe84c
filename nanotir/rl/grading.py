"""Apply reward.py to many episodes, and keep count of the grader's failures.

`--reward-function FILE.py:NAME` puts your `NAME(problem, episode)` in place of our grader.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tqdm import tqdm

from nanotir.chat import PYTHON
from nanotir.data import Problem
from nanotir.errors import TrainingError
from nanotir.hardware import cores_per_rank
from nanotir.recipes import Config
from nanotir.reward import grade, outcome_reward
from nanotir.rollout import Episode
from nanotir.sandbox import Sandbox
from nanotir.stopping import received_signal
from nanotir.user.environment import Environment
from nanotir.user.loading import load_function
from nanotir.user.time_limits import FIRST_TIMEOUTS, OutOfTime, main_thread_limit, user_thread

RewardFunction = Callable[[Problem, Episode], bool | float]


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
    The user's function waits for `results`, since it must run on the main thread.
    """

    def __init__(
        self,
        problems: list[Problem],
        sandbox: Sandbox,
        cfg: Config,
        environments: Sequence[Environment] = (),
    ) -> None:
        self._problems = problems
        self._sandbox = sandbox
        self._cfg = cfg
        self._user_rewards = _user_rewards(len(problems), environments, cfg)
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
        if not self._user_rewards:
            self._verdicts[place] = self._threads.submit(
                judge, self._problems[place], episode, self._sandbox, wrong=self._cfg.wrong_reward
            )

    def results(self) -> list[tuple[Episode, Verdict]]:
        """Wait for every verdict, and return each episode with its verdict, in order."""
        places = range(len(self._problems))
        episodes = [self._episodes[place] for place in places]
        if not self._user_rewards:
            verdicts = [self._verdicts[place].result() for place in places]
        else:
            asked = list(zip(self._problems, episodes, self._user_rewards, strict=True))
            verdicts = _judge_in_turn(asked, self._sandbox, self._cfg)
        return list(zip(episodes, verdicts, strict=True))


def _user_rewards(
    episodes: int, environments: Sequence[Environment], cfg: Config
) -> list[RewardFunction]:
    """Return the user's function that grades each episode, or [] if our grader does that."""
    function = None
    if cfg.reward_function:
        function = load_function("--reward-function", cfg.reward_function)
    if environments:
        return [partial(environment.reward, function) for environment in environments]
    if function:
        return [partial(_awaited, function, cfg.reward_timeout)] * episodes
    return []


def judge_all(asked: list[tuple[Problem, Episode]], sandbox: Sandbox, cfg: Config) -> list[Verdict]:
    """Grade episodes that have all ended already."""
    with Grader([problem for problem, _ in asked], sandbox, cfg) as grader:
        for place, (_, episode) in enumerate(asked):
            grader.add(place, episode)
        return [verdict for _, verdict in grader.results()]


def _judge_in_turn(
    asked: list[tuple[Problem, Episode, RewardFunction]], sandbox: Sandbox, cfg: Config
) -> list[Verdict]:
    """Call the user's function, which may not be thread-safe, on one episode after another."""
    too_slow = Verdict(cfg.wrong_reward, f"it took over --reward-timeout {cfg.reward_timeout:g}")
    verdicts: list[Verdict] = []
    for problem, episode, reward_function in asked:
        if received_signal():  # the last call may have caught the KeyboardInterrupt
            raise KeyboardInterrupt
        if verdicts == [too_slow] * FIRST_TIMEOUTS:  # an outage, and the rest would take hours
            return [too_slow] * len(asked)
        try:
            with main_thread_limit(cfg.reward_timeout):
                verdict = judge(problem, episode, sandbox, reward_function, cfg.wrong_reward)
        except OutOfTime:
            verdict = too_slow
        verdicts.append(verdict)
    return verdicts


def judge(
    problem: Problem,
    episode: Episode,
    sandbox: Sandbox,
    user_reward: RewardFunction | None = None,
    wrong: float = -1.0,
) -> Verdict:
    """Return a verdict on one episode. If the grader fails, the episode counts as wrong."""
    if user_reward is None and problem.tests is None:
        return _judge_answer(problem, episode, wrong)
    try:
        if user_reward is not None:
            return _as_verdict(user_reward(problem, episode), wrong)
        return _judge_program(problem, episode, sandbox, wrong)
    except (Exception, SystemExit) as error:  # one odd row must not end a run of days
        return Verdict(wrong, f"{type(error).__name__}: {error}")


def report_failures(verdicts: list[Verdict], cfg: Config) -> None:
    """Warn of failures of the grader, and stop if the user's function failed every time."""
    failures = [verdict.failure for verdict in verdicts if verdict.failure]
    if not failures:
        return
    summary = f"the grader failed on {len(failures)} of {len(verdicts)} episodes: {failures[0]}"
    if (cfg.reward_function or cfg.environment) and len(failures) == len(verdicts):
        flag = "--environment" if cfg.environment else "--reward-function"
        raise RewardOutage(f"{summary}. Fix {flag}, and run this again.")
    tqdm.write(f"warning: {summary}. They count as wrong.")


def _awaited(function: RewardFunction, timeout: float, problem: Problem, episode: Episode) -> Any:
    """Call the user's reward function, and wait for its result if it is async."""
    score = function(problem, episode)
    if inspect.isawaitable(score):
        return user_thread().submit(lambda: score, timeout).result()
    return score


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


def _as_verdict(score: Any, wrong: float) -> Verdict:
    """Read what the user's reward function has returned: right or wrong, or a score."""
    if type(score).__name__ in ("bool", "bool_"):  # numpy has a bool type too
        return Verdict(outcome_reward(bool(score), wrong))
    if not math.isfinite(score):
        raise ValueError(f"the reward function returned {score}")
    return Verdict(float(score), is_score=True)
