"""Two variants of which groups make up a step's batch.

By default, a step starts P problems, waits for every episode, and trains on them all.

The filter (--group-accuracy). Groups that are nearly always or never right are dropped, and new
problems are started until the batch is full, or --max-refills are used up. Where the reward is a
score, the groups that are dropped are those whose scores are all equal.

The asynchronous pipeline (--max-age). 2P groups are under way, and the step goes on as soon as P
have finished. The rest are paused, and carry on under the new weights:

    step      1        2        3
    group a   ooooo|                       trained in step 1, at age 0
    group b   oooooooo|oooooooo|ooo|       trained in step 3, at age 2

Each token keeps the log-prob of the weights that sampled it, so its ratio stays right. A group at
--max-age is waited for.
"""

import copy
import math
from dataclasses import asdict, dataclass
from typing import Any

from tqdm import tqdm

from nanotir.data import Problem, draw_problems
from nanotir.ranks import RANK, RANKS, share
from nanotir.recipes import Config
from nanotir.rl.grading import Group, Verdict, counted_accuracy, judge_all, scores_differ
from nanotir.rl.groups import sample_groups
from nanotir.rollout import Agent, Episode, Rollout, Sampling, ToolCall, new_episode


@dataclass
class _Entry:
    """A group in the pool."""

    number: int  # its problem's place in the endless stream of problems
    problem: Problem
    born: int  # the step that started it
    episodes: list[Episode]
    verdicts: list[Verdict]  # empty until all its episodes have ended

    def has_ended(self) -> bool:
        return all(episode.stop for episode in self.episodes)


class Pool:
    """The groups that are under way, alike on every rank. `saved` is an earlier pool's `state`."""

    def __init__(
        self,
        agent: Agent,
        problems: list[Problem],
        sampling: Sampling,
        cfg: Config,
        saved: dict[str, Any] | None = None,
    ) -> None:
        self._agent = agent
        self._problems = problems
        self._cfg = cfg
        self._sampling = sampling
        self._rollout = Rollout(agent, sampling)
        self.max_age = 0  # of the groups that the last `take` returned
        self._started = 0  # how many groups there have been
        self._entries: list[_Entry] = []
        if saved:
            self._started = saved["started"]
            self._entries = [_restore(entry) for entry in saved["entries"]]

    def state(self) -> dict[str, Any]:
        """Return the groups that carry over, as data for a checkpoint."""
        return {"started": self._started, "entries": [_as_data(entry) for entry in self._entries]}

    def take(self, step: int) -> tuple[list[Group], list[Group]]:
        """Sample until the step's batch is full. Return it, and the groups that were dropped."""
        size = self._cfg.problems_per_step
        dropped = self._fill(step)
        graded = self._graded()
        batch = graded[:size]  # the oldest go first
        dropped += [entry for entry in graded[size:] if self._is_at_max_age(entry, step)]
        self._remove(batch + dropped)

        if len(batch) < size:
            tqdm.write(
                f"warning: step {step} has only {len(batch)} of {size} groups. "
                f"--group-accuracy dropped {len(dropped)}, and --max-refills are used up."
            )
        self.max_age = max((step - entry.born for entry in batch), default=0)
        return _as_groups(batch), _as_groups(dropped)

    def _fill(self, step: int) -> list[_Entry]:
        """Sample until the groups fill a batch. Return those that the filter dropped."""
        cfg, size = self._cfg, self._cfg.problems_per_step
        dropped: list[_Entry] = []
        while True:
            graded = len(self._graded())
            may_refill = graded + len(dropped) < (1 + cfg.max_refills) * size
            missing = max(0, size - graded) if may_refill else 0
            must_wait = any(self._is_at_max_age(entry, step) for entry in self._ungraded())
            if missing == 0 and not must_wait:
                return dropped
            self._top_up(2 * size if cfg.max_age else size + graded, step)
            if cfg.max_age:
                self._play(missing, step)
            else:
                self._play_all()
            failed = [entry for entry in self._graded() if self._fails_filter(entry)]
            self._remove(failed)
            dropped += failed

    def _top_up(self, pool_size: int, step: int) -> None:
        """Start groups for the next problems, until the pool holds `pool_size`."""
        count = max(0, pool_size - len(self._entries))
        for problem in draw_problems(self._problems, self._started, count, self._cfg.seed):
            question = self._cfg.phrase(problem.question, problem.domain)
            start = new_episode(self._agent.chat, question, problem.system)
            episodes = [_copy(start) for _ in range(self._cfg.group_size)]
            self._entries.append(_Entry(self._started, problem, step, episodes, verdicts=[]))
            self._started += 1

    def _play_all(self) -> None:
        """Finish all groups. None carries over, so the ranks can share out the episodes."""
        new = self._ungraded()
        problems = [entry.problem for entry in new]
        cfg, problems_before = self._cfg, new[0].number
        groups = sample_groups(
            self._agent, problems, cfg.group_size, self._sampling, cfg, problems_before
        )
        for entry, group in zip(new, groups, strict=True):
            entry.episodes, entry.verdicts = group.episodes, group.verdicts

    def _play(self, missing: int, step: int) -> None:
        """Finish at least `missing` groups, and all that are too old to carry over."""
        graded = self._graded()
        unfinished = self._ungraded()
        # A group stays on one rank, where its calls may still be running.
        here = [entry for entry in unfinished if entry.number % RANKS == RANK]
        missing_here = math.ceil(missing * len(here) / len(unfinished))
        by_rank = share(RANKS, lambda _: [self._play_here(here, missing_here, step)])
        played = [entry for entries in by_rank for entry in entries]
        self._entries = sorted(graded + played, key=lambda entry: entry.number)

    def _play_here(self, entries: list[_Entry], missing: int, step: int) -> list[_Entry]:
        """Do this rank's part of `_play`. Then pause what is unfinished, and grade the rest."""
        for entry in entries:
            first_index = entry.number * self._cfg.group_size
            for index, episode in enumerate(entry.episodes, start=first_index):
                self._rollout.add(index, episode)

        for entry in entries:
            if self._is_at_max_age(entry, step):
                while not entry.has_ended():
                    self._rollout.step()
        # A look at every group after every token would be quadratic. So we look again only when
        # enough episodes have ended that `missing` groups could be whole.
        while to_go := _episodes_to_go(entries, missing):
            goal = len(self._rollout.running) - to_go
            while len(self._rollout.running) > goal:
                self._rollout.step()
        self._rollout.pause()

        ended = [entry for entry in entries if entry.has_ended()]
        asked = [(entry.problem, episode) for entry in ended for episode in entry.episodes]
        verdicts = iter(judge_all(asked, self._agent.sandbox, self._cfg))
        for entry in ended:
            entry.verdicts = [next(verdicts) for _ in entry.episodes]
        return entries

    def _graded(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.verdicts]

    def _ungraded(self) -> list[_Entry]:
        return [entry for entry in self._entries if not entry.verdicts]

    def _remove(self, entries: list[_Entry]) -> None:
        numbers = {entry.number for entry in entries}
        self._entries = [entry for entry in self._entries if entry.number not in numbers]

    def _is_at_max_age(self, entry: _Entry, step: int) -> bool:
        return step - entry.born >= self._cfg.max_age

    def _fails_filter(self, entry: _Entry) -> bool:
        if self._cfg.group_accuracy is None:
            return False
        differ = scores_differ(entry.verdicts)
        if differ is not None:
            return not differ
        low, high = self._cfg.group_accuracy
        accuracy = counted_accuracy(entry.verdicts)
        return accuracy is None or not low <= accuracy <= high


def _as_groups(entries: list[_Entry]) -> list[Group]:
    return [Group(entry.problem, entry.episodes, entry.verdicts) for entry in entries]


def _episodes_to_go(entries: list[_Entry], groups: int) -> int:
    """Return the fewest episodes that must yet end, for this many of the groups to have ended."""
    unfinished = [sum(episode.stop is None for episode in entry.episodes) for entry in entries]
    return sum(sorted(unfinished)[:groups])


def _copy(episode: Episode) -> Episode:
    """Return an episode that can grow while this one stays as it is. `deepcopy` is far slower."""
    fields = {name: copy.copy(value) for name, value in vars(episode).items()}
    return Episode(**fields)


def _as_data(entry: _Entry) -> dict[str, Any]:
    """Return an entry as JSON data. Episodes grow in place and the notes must not, so it copies."""
    episodes = []
    for episode in entry.episodes:
        calls = [asdict(call) for call in episode.calls]
        episodes.append(vars(_copy(episode)) | {"calls": calls})
    verdicts = [asdict(verdict) for verdict in entry.verdicts]
    problem = asdict(entry.problem)
    return vars(entry) | {"problem": problem, "episodes": episodes, "verdicts": verdicts}


def _restore(saved: dict[str, Any]) -> _Entry:
    """Turn what `_as_data` has returned back into an entry."""
    episodes = []
    for fields in saved["episodes"]:
        calls = [ToolCall(**call) for call in fields["calls"]]
        episodes.append(_copy(Episode(**fields | {"calls": calls})))
    verdicts = [Verdict(**fields) for fields in saved["verdicts"]]
    return _Entry(saved["number"], Problem(**saved["problem"]), saved["born"], episodes, verdicts)
