"""pool.py: which groups of episodes make up a step's batch.

Plainly, a step starts P problems, waits for every episode, and trains on them all. Two options
change that.

The filter (--group-accuracy). Groups that are nearly always or never right are dropped, and new
problems are started until the batch is full, or --max-refills are used up.

The asynchronous pipeline (--max-age). 2P groups are under way, and the step goes on as soon as P
have finished. The rest are paused, and carry on under the new weights:

    step      1        2        3
    group a   ooooo|                       trained in step 1, at age 0
    group b   oooooooo|oooooooo|ooo|       trained in step 3, at age 2

Each token keeps the log-prob of the weights that sampled it, so its ratio stays right. A group at
--max-age is waited for.

Imports: rollout.py to sample; judge.py to grade; data, ranks and recipes.
"""

import math
import random
from copy import deepcopy
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from tqdm import tqdm

from data import Problem
from judge import Group, Verdict, judge_all, report_failures
from ranks import RANK, RANKS, share
from recipes import Config
from rollout import Agent, Episode, Rollout, ToolCall, new_episode


@dataclass
class _Entry:
    """A group in the pool."""

    number: int  # its problem's place in the endless stream of problems
    born: int  # the step that started it
    episodes: list[Episode]
    verdicts: list[Verdict]  # empty until all its episodes have ended


class Pool:
    """Every rank holds the same pool. `saved` is an earlier pool's `state`."""

    def __init__(
        self, agent: Agent, problems: list[Problem], cfg: Config, saved: dict[str, Any] | None
    ) -> None:
        self._agent, self._problems, self._cfg = agent, problems, cfg
        self._rollout = Rollout(agent, f"{cfg.seed} rl", cfg.temperature, top_p=1.0)
        self._started: int = saved["started"] if saved else 0
        self._entries = [_restore(**entry) for entry in saved["entries"]] if saved else []
        self._epochs: dict[int, list[Problem]] = {}

    def state(self) -> dict[str, Any]:
        return {"started": self._started, "entries": list(map(asdict, self._entries))}

    def take(self, step: int) -> tuple[list[Group], list[Group], dict[str, int]]:
        """The step's batch, the groups that were dropped on the way, and some counts."""
        cfg, size = self._cfg, self._cfg.problems_per_step
        dropped: list[_Entry] = []
        while True:
            ready = [entry for entry in self._entries if entry.verdicts]
            may_refill = len(ready) + len(dropped) < (1 + cfg.max_refills) * size
            missing = max(0, size - len(ready)) if may_refill else 0
            if not missing and not any(self._must_wait(entry, step) for entry in self._entries):
                break
            self._top_up(2 * size if cfg.max_age else size + len(ready), step)
            self._play(missing, step)
            dropped += [entry for entry in self._entries if self._fails_filter(entry)]
            self._entries = [entry for entry in self._entries if not self._fails_filter(entry)]

        batch, spare = ready[:size], ready[size:]  # the oldest go first
        dropped += [entry for entry in spare if step - entry.born >= cfg.max_age]
        gone = {entry.number for entry in batch + dropped}
        self._entries = [entry for entry in self._entries if entry.number not in gone]
        report_failures([verdict for entry in batch + dropped for verdict in entry.verdicts], cfg)
        if len(batch) < size:
            tqdm.write(
                f"warning: step {step} has only {len(batch)} of {size} groups. "
                f"--group-accuracy dropped {len(dropped)}, and --max-refills are used up."
            )
        counts = {"trained_groups": len(batch), "dropped_groups": len(dropped)}
        counts["max_age"] = max((step - entry.born for entry in batch), default=0)
        return list(map(self._group, batch)), list(map(self._group, dropped)), counts

    def _top_up(self, groups: int, step: int) -> None:
        while len(self._entries) < groups:
            question = self._problem(self._started).question
            episodes = [
                new_episode(self._agent.chat, question) for _ in range(self._cfg.group_size)
            ]
            self._entries.append(_Entry(self._started, step, episodes, []))
            self._started += 1

    def _play(self, missing: int, step: int) -> None:
        """Finish at least `missing` groups, and all that are too old to carry over."""
        ready = [entry for entry in self._entries if entry.verdicts]
        unfinished = [entry for entry in self._entries if not entry.verdicts]
        # A group stays on one rank, where its calls may still be running.
        own = [entry for entry in unfinished if entry.number % RANKS == RANK]
        may_remain = len(own) - math.ceil(missing * len(own) / len(unfinished))

        def play(_: slice) -> list[_Entry]:
            for entry in own:
                first = entry.number * self._cfg.group_size
                for index, episode in enumerate(entry.episodes, first):
                    self._rollout.add(index, episode)
            left = own
            while len(left) > may_remain or any(self._must_wait(entry, step) for entry in left):
                self._rollout.step()
                left = [entry for entry in left if not _has_ended(entry)]
            self._rollout.pause()
            self._judge([entry for entry in own if _has_ended(entry)])
            return own

        self._entries = sorted(ready + share(RANKS, play), key=lambda entry: entry.number)

    def _judge(self, entries: list[_Entry]) -> None:
        asked = [(self._problem(e.number), episode) for e in entries for episode in e.episodes]
        verdicts = iter(judge_all(asked, self._agent.sandbox, self._cfg))
        for entry in entries:
            entry.verdicts = [next(verdicts) for _ in entry.episodes]

    def _must_wait(self, entry: _Entry, step: int) -> bool:
        return not entry.verdicts and step - entry.born >= self._cfg.max_age

    def _fails_filter(self, entry: _Entry) -> bool:
        low, high = self._cfg.group_accuracy or (0, 1)
        return bool(entry.verdicts) and not low <= fmean(v.correct for v in entry.verdicts) <= high

    def _problem(self, number: int) -> Problem:
        """The stream of problems is shuffled anew for each epoch."""
        epoch, at = divmod(number, len(self._problems))
        if epoch not in self._epochs:
            rng = random.Random(f"{self._cfg.seed} {epoch}")
            self._epochs[epoch] = rng.sample(self._problems, len(self._problems))
        return self._epochs[epoch][at]

    def _group(self, entry: _Entry) -> Group:
        return Group(self._problem(entry.number), entry.episodes, entry.verdicts)


def _has_ended(entry: _Entry) -> bool:
    return all(episode.stop for episode in entry.episodes)


def _restore(number: int, born: int, episodes: list[Any], verdicts: list[Any]) -> _Entry:
    """The inverse of asdict."""
    episodes = [
        Episode(**e | {"calls": [ToolCall(**call) for call in e["calls"]]}) for e in episodes
    ]
    return _Entry(number, born, deepcopy(episodes), [Verdict(**verdict) for verdict in verdicts])
