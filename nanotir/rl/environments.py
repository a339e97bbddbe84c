"""--environment: take each episode's instance from its `reset` to its release.

An instance may hold a file or a connection. So the episodes are played in rounds, none larger than
a training step or than --sampler-batch, and each instance is released as soon as it is graded.
"""

import gc
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from nanotir.data import Problem
from nanotir.recipes import Config
from nanotir.rl.grading import Verdict, describe_failure, load_reward, too_slow, user_verdict, void
from nanotir.rollout import Agent, Episode, Sampling, rollout
from nanotir.user.environment import Environment, load_class
from nanotir.user.time_limits import user_thread

_SECONDS_TO_RELEASE = 2  # when a run stops early, its save waits no longer than this


@dataclass
class _Play:
    """One episode's environment, and what has become of it."""

    problem: Problem
    index: int
    environment: Environment
    observation: str = ""  # what `reset` has added to the question
    failure: Verdict | None = None  # if set, no reward is asked for

    def question(self, cfg: Config) -> str:
        return cfg.phrase(self.problem.question, self.problem.domain) + self.observation

    def fail(self, verdict: Verdict) -> None:
        self.failure = verdict
        self.environment.done = True


def play_environments(
    agent: Agent,
    problems: list[Problem],  # one for each episode
    indices: Sequence[int],
    k: int,
    sampling: Sampling,
    cfg: Config,
    progress: str | None,
) -> list[tuple[Episode, Verdict]]:
    """Sample and grade one episode of each problem, in an environment of its own."""
    size = min(cfg.sampler_batch, cfg.problems_per_step * cfg.group_size)
    judged: list[tuple[Episode, Verdict]] = []
    starts = range(0, len(problems), size)
    for start in tqdm(starts, progress, leave=False, unit="round", disable=progress is None):
        is_outage = judged and all(verdict == too_slow(cfg) for _, verdict in judged)
        plays = []
        for problem, index in zip(problems[start : start + size], indices[start:], strict=False):
            seed = f"{sampling.seed} {index // k}"  # a group shares one
            row = problem.row or {}
            environment = Environment(agent.toolbox, row, seed, index, cfg.reward_timeout)
            plays.append(_Play(problem, index, environment))
            if is_outage:  # waiting for the rest would take hours
                plays[-1].fail(too_slow(cfg))
        try:
            _reset(plays, agent, cfg)
            judged += _play(plays, agent, sampling, cfg)
        except BaseException:
            wait([play.environment.release() for play in plays], _SECONDS_TO_RELEASE)
            raise
        _finish_releases(plays)
    return judged


def _reset(plays: list[_Play], agent: Agent, cfg: Config) -> None:
    """Make and reset the instances. Where that fails, the episode ends before its first token."""
    make_instance = load_class(cfg.environment or "")
    made = [(play, play.environment.make(make_instance)) for play in plays if not play.failure]
    resets = []
    for play, future in made:
        if error := future.exception():
            play.fail(void(error, cfg))
        else:
            resets.append((play, play.environment.reset()))

    for play, reset in resets:
        error = reset.exception()
        if error is None:
            play.observation = reset.result()
            error = _why_unplayable(play, agent, cfg)
        if error is not None:
            play.observation = ""
            play.fail(void(error, cfg))


def _why_unplayable(play: _Play, agent: Agent, cfg: Config) -> ValueError | None:
    """Say what is wrong with the state and the text that `reset` has left, if anything is."""
    if play.environment.done:
        return ValueError("`done` is true after reset, so the model has nothing to do")
    try:
        play.observation.encode()
    except UnicodeEncodeError:
        return ValueError("reset's text has a lone surrogate, which no tokenizer takes")
    if len(agent.chat.prompt(play.question(cfg), play.problem.system)) > cfg.max_prompt_tokens:
        return ValueError("with reset's text, a prompt is over --max-prompt-tokens")
    return None


def _play(
    plays: list[_Play], agent: Agent, sampling: Sampling, cfg: Config
) -> list[tuple[Episode, Verdict]]:
    """Sample the episodes. Each is graded and released when it ends, while the others go on."""
    function = load_reward(cfg)
    rewards: dict[int, Future[Any]] = {}

    def grade(place: int, episode: Episode) -> None:
        play = plays[place]
        episode.observation = play.observation
        if tool := play.environment.slow_tool:  # the model made that call, so this is not void
            play.fail(Verdict(cfg.wrong_reward, f"{tool} took over --tool-timeout"))
        if play.failure:
            play.environment.release()
        else:
            rewards[place] = play.environment.reward(function, play.problem, episode)
            rewards[place].add_done_callback(lambda _: play.environment.release())

    episodes = rollout(
        agent,
        [play.question(cfg) for play in plays],
        seed=sampling.seed,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        indices=[play.index for play in plays],
        on_end=grade,
        systems=[play.problem.system for play in plays],
        toolboxes=[play.environment for play in plays],
    )
    verdicts = [play.failure or user_verdict(rewards[at], cfg) for at, play in enumerate(plays)]
    return list(zip(episodes, verdicts, strict=True))


def _finish_releases(plays: list[_Play]) -> None:
    """Wait until the instances are gone. A failed release changes no verdict."""
    errors = [error for play in plays if (error := play.environment.release().exception())]
    if errors:
        tqdm.write(
            f"warning: __exit__ failed in {len(errors)} episodes: {describe_failure(errors[0])}"
        )
    # An instance that refers to itself, or that an error refers to, waits for the collector.
    if errors or any(play.environment.lingers for play in plays):
        plays.clear()
        errors.clear()
        user_thread().submit(gc.collect).result()  # after a blocked __exit__, this stops the run
