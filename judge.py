"""judge.py: pick the grader for a problem, and keep count of its failures.

    maths      the boxed answer must equal the gold one, and a number must be worked out
    science    the same, but a number may be off by 1%: constants and gold answers are rounded
    code       the last program must pass every test, in the sandbox

`--reward-function FILE.py:NAME` puts your own `NAME(problem, episode)` in place of all three.

Imports: reward.py; ranks.py to count cores; data, recipes, rollout and sandbox for their types.
"""

import math
import runpy
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data import Problem
from ranks import own_cores
from recipes import Config
from reward import is_correct, outcome_reward, passes_tests
from rollout import Episode
from sandbox import Sandbox

_SCIENCE_TOLERANCE = 0.01

RewardFunction = Callable[[Problem, Episode], bool | float]


@dataclass(frozen=True)
class Verdict:
    outcome: float  # the reward's first term
    failure: str | None = None  # why there was no real verdict; the episode then counts as wrong

    @property
    def correct(self) -> bool:
        return self.outcome >= 1


@dataclass(frozen=True)
class Group:
    """A problem's episodes with their verdicts, kept because a comparison can take seconds."""

    problem: Problem
    episodes: list[Episode]
    verdicts: list[Verdict]

    @property
    def judged(self) -> list[tuple[Episode, Verdict]]:
        return list(zip(self.episodes, self.verdicts, strict=True))

    @property
    def correct(self) -> list[bool]:
        return [verdict.correct for verdict in self.verdicts]


def judge_all(asked: list[tuple[Problem, Episode]], sandbox: Sandbox, cfg: Config) -> list[Verdict]:
    own = load_reward_function(cfg.reward_function)
    with ThreadPoolExecutor(own_cores()) as threads:  # our graders wait for other processes
        mapped: Any = map if own else threads.map
        return list(
            mapped(lambda one: judge(one[0], one[1], sandbox, own, cfg.wrong_reward), asked)
        )


def report_failures(verdicts: list[Verdict], cfg: Config) -> None:
    if failures := [verdict.failure for verdict in verdicts if verdict.failure]:
        summary = f"the grader failed on {len(failures)} of {len(verdicts)} episodes: {failures[0]}"
        if cfg.reward_function and len(failures) == len(verdicts):
            sys.exit(f"error: {summary}. Mend --reward-function, and run this again.")
        tqdm.write(f"warning: {summary}. They count as wrong.")


def judge(
    problem: Problem,
    episode: Episode,
    sandbox: Sandbox,
    own: RewardFunction | None = None,
    wrong: float = -1.0,
) -> Verdict:
    failures: list[str] = []
    try:
        if own:
            return Verdict(_as_outcome(own(problem, episode), wrong))
        if problem.tests is not None:
            # A reply that holds no program stands by the last one that the model ran.
            ran = "".join(f"```python\n{call.code}\n```\n" for call in episode.calls[-1:])
            passed = passes_tests(ran + episode.reply, problem.tests, sandbox.run)
            return Verdict(outcome_reward(passed, wrong))
    except Exception as error:  # one odd row must not end a run of days
        return Verdict(wrong, f"{type(error).__name__}: {error}")
    slack = _SCIENCE_TOLERANCE if problem.domain == "science" else 0.0
    right = is_correct(
        episode.reply, problem.answer, tolerance=slack, finished=True, on_failure=failures.append
    )
    return Verdict(outcome_reward(right, wrong), failures[0] if failures and not right else None)


def _as_outcome(score: bool | float, wrong: float) -> float:
    if type(score).__name__ in ("bool", "bool_"):  # numpy has its own
        return outcome_reward(bool(score), wrong)
    if not math.isfinite(score):
        raise ValueError(f"the reward function returned {score}")
    return float(score)


def load_reward_function(name: str | None) -> RewardFunction | None:
    if name is None:
        return None
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise ValueError(f"--reward-function {name} names no file. Write it as FILE.py:NAME.")
    try:
        found = _run_once(file, Path(file).read_bytes()).get(function)
    except Exception as error:
        raise ValueError(f"{file} fails to load ({error!r}). Run it alone to see where.") from None
    if not callable(found):
        raise ValueError(f"{file} has no function {function}(problem, episode). Define it there.")
    return found


@cache
def _run_once(file: str, _content: bytes) -> dict[str, Any]:
    return runpy.run_path(file)
