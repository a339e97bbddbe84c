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

    def has_ended(self) -> bool:
        return all(episode.stop for episode in self.episodes)

    def is_graded(self) -> bool:
        return len(self.verdicts) > 0


class Pool:
    """The groups that are under way, alike on every rank. `saved` is an earlier pool's `state`."""

    def __init__(
        self, agent: Agent, problems: list[Problem], cfg: Config, saved: dict[str, Any] | None
    ) -> None:
        self._agent = agent
        self._problems = problems
        self._cfg = cfg
        self._rollout = Rollout(agent, f"{cfg.seed} rl", cfg.temperature, top_p=1.0)
        self._epochs: dict[int, list[Problem]] = {}  # the problems, in each epoch's order
        self._started = 0  # how many groups there have been
        self._entries: list[_Entry] = []
        if saved:
            self._started = saved["started"]
            self._entries = [_restore(entry) for entry in saved["entries"]]

    def state(self) -> dict[str, Any]:
        """Return the pool as JSON data, for a checkpoint."""
        return {"started": self._started, "entries": [asdict(entry) for entry in self._entries]}

    def take(self, step: int) -> tuple[list[Group], list[Group], dict[str, int]]:
        """Return the step's batch, the groups that were dropped on the way, and some counts."""
        cfg, size = self._cfg, self._cfg.problems_per_step
        dropped = self._fill(step)
        graded = self._graded()
        batch = graded[:size]  # the oldest go first
        dropped += [entry for entry in graded[size:] if self._is_at_max_age(entry, step)]
        self._remove(batch + dropped)

        report_failures([verdict for entry in batch + dropped for verdict in entry.verdicts], cfg)
        if len(batch) < size:
            tqdm.write(
                f"warning: step {step} has only {len(batch)} of {size} groups. "
                f"--group-accuracy dropped {len(dropped)}, and --max-refills are used up."
            )
        counts = {
            "trained_groups": len(batch),
            "dropped_groups": len(dropped),
            "max_age": max((step - entry.born for entry in batch), default=0),
        }
        return self._as_groups(batch), self._as_groups(dropped), counts

    def _fill(self, step: int) -> list[_Entry]:
        """Play until there are groups enough for a batch. Return those that the filter dropped."""
        cfg, size = self._cfg, self._cfg.problems_per_step
        dropped: list[_Entry] = []
        while True:
            graded = len(self._graded())
            may_refill = graded + len(dropped) < (1 + cfg.max_refills) * size
            missing = max(0, size - graded) if may_refill else 0
            if missing == 0 and not self._must_wait(self._entries, step):
                return dropped
            self._top_up(2 * size if cfg.max_age else size + graded, step)
            self._play(missing, step)
            failed = [entry for entry in self._graded() if self._fails_filter(entry)]
            self._remove(failed)
            dropped += failed

    def _top_up(self, pool_size: int, step: int) -> None:
        """Start new problems until the pool holds this many groups."""
        chat = self._agent.chat
        while len(self._entries) < pool_size:
            question = self._problem(self._started).question
            episodes = [new_episode(chat, question) for _ in range(self._cfg.group_size)]
            self._entries.append(_Entry(self._started, born=step, episodes=episodes, verdicts=[]))
            self._started += 1

    def _play(self, missing: int, step: int) -> None:
        """Finish at least `missing` groups, and all that are too old to carry over."""
        graded = self._graded()
        unfinished = [entry for entry in self._entries if not entry.is_graded()]
        # A group stays on one rank, where its calls may still be running.
        here = [entry for entry in unfinished if entry.number % RANKS == RANK]
        missing_here = math.ceil(missing * len(here) / len(unfinished))
        played = share(RANKS, lambda _: self._play_here(here, missing_here, step))
        self._entries = sorted(graded + played, key=lambda entry: entry.number)

    def _play_here(self, entries: list[_Entry], missing: int, step: int) -> list[_Entry]:
        """Do this rank's part of `_play`."""
        for entry in entries:
            first_index = entry.number * self._cfg.group_size
            for index, episode in enumerate(entry.episodes, start=first_index):
                self._rollout.add(index, episode)
        running = entries
        while len(entries) - len(running) < missing or self._must_wait(running, step):
            self._rollout.step()
            running = [entry for entry in running if not entry.has_ended()]
        self._rollout.pause()
        self._grade([entry for entry in entries if entry.has_ended()])
        return entries

    def _grade(self, entries: list[_Entry]) -> None:
        asked = []
        for entry in entries:
            problem = self._problem(entry.number)
            asked += [(problem, episode) for episode in entry.episodes]
        verdicts = iter(judge_all(asked, self._agent.sandbox, self._cfg))
        for entry in entries:
            entry.verdicts = [next(verdicts) for _ in entry.episodes]

    def _graded(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.is_graded()]

    def _remove(self, entries: list[_Entry]) -> None:
        numbers = {entry.number for entry in entries}
        self._entries = [entry for entry in self._entries if entry.number not in numbers]

    def _must_wait(self, entries: list[_Entry], step: int) -> bool:
        """Say whether one of these groups is unfinished, and too old to carry over."""
        return any(not entry.is_graded() and self._is_at_max_age(entry, step) for entry in entries)

    def _is_at_max_age(self, entry: _Entry, step: int) -> bool:
        return step - entry.born >= self._cfg.max_age

    def _fails_filter(self, entry: _Entry) -> bool:
        if self._cfg.group_accuracy is None:
            return False
        low, high = self._cfg.group_accuracy
        accuracy = fmean(verdict.correct for verdict in entry.verdicts)
        return not low <= accuracy <= high

    def _problem(self, number: int) -> Problem:
        """Return a problem of the stream, which is shuffled anew for each epoch."""
        epoch, index = divmod(number, len(self._problems))
        if epoch not in self._epochs:
            rng = random.Random(f"{self._cfg.seed} {epoch}")
            self._epochs[epoch] = rng.sample(self._problems, len(self._problems))
        return self._epochs[epoch][index]

    def _as_groups(self, entries: list[_Entry]) -> list[Group]:
        return [
            Group(self._problem(entry.number), entry.episodes, entry.verdicts) for entry in entries
        ]


def _restore(saved: dict[str, Any]) -> _Entry:
    """Rebuild an entry from what `asdict` made of it."""
    episodes = []
    for fields in deepcopy(saved["episodes"]):  # episodes grow in place, and the notes must not
        fields["calls"] = [ToolCall(**call) for call in fields["calls"]]
        episodes.append(Episode(**fields))
    verdicts = [Verdict(**fields) for fields in saved["verdicts"]]
    return _Entry(saved["number"], saved["born"], episodes, verdicts)
