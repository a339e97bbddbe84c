"""Held-out scores: avg@k, pass@k and maj@k, which evaluate.py defines, with their intervals.

Each is a mean over problems. A row that repeats another is no new problem: its episodes are more
samples of the same one. Counting it again would make the intervals far too narrow.
"""

import math
from collections import Counter
from itertools import chain
from statistics import fmean
from typing import Any

from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.graders import final_answer, same_answer
from nanotir.ranks import share
from nanotir.readers.overlap import group_repeats
from nanotir.recipes import Config
from nanotir.rl.grading import Group, graded_reply, report_failures
from nanotir.rl.groups import sample_groups
from nanotir.rl.intervals import accuracy_interval, interval
from nanotir.rl.metrics import episode_metrics, episode_record
from nanotir.rollout import Agent, Sampling


def evaluate(
    agent: Agent, sets: dict[str, list[Problem]], cfg: Config, title: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the scores over all sets, with each set's under "sets", and every episode's record."""
    sets = {name: _first_problems(problems, cfg.eval_limit) for name, problems in sets.items()}
    # One rollout serves all sets, so that the ranks wait for the longest episodes only once.
    all_problems = [problem for problems in sets.values() for problem in problems]
    sampling = Sampling(cfg.seed, cfg.eval_temperature, cfg.eval_top_p)
    groups = sample_groups(agent, all_problems, cfg.eval_k, sampling, cfg, progress=title)
    report_failures([verdict for group in groups for verdict in group.verdicts], cfg)
    votes = share(len(groups), lambda part: [_vote(group, cfg) for group in groups[part]])
    lowest = _score_of_a_failure(groups, cfg)

    scores_by_set = {}
    records = []
    start = 0
    for name, problems in sets.items():
        part = slice(start, start + len(problems))
        start = part.stop
        scores_by_set[name] = _scores(groups[part], votes[part], lowest, agent.chat)
        for group in groups[part]:
            for episode, verdict in group.judged:
                record = episode_record(agent.chat, group.problem, episode, verdict)
                records.append({"set": name} | record)
    return _scores(groups, votes, lowest, agent.chat) | {"sets": scores_by_set}, records


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Return the chance that k of the n samples include a right one: 1 - C(n - c, k) / C(n, k)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _first_problems(rows: list[Problem], limit: int | None) -> list[Problem]:
    """Return all the rows of the first `limit` problems, in their order."""
    places = chain.from_iterable(group_repeats(rows)[:limit])
    return [rows[place] for place in sorted(places)]


def _score_of_a_failure(groups: list[Group], cfg: Config) -> float | None:
    """Return a score so low that no failure raises a mean, or None if there are no scores."""
    verdicts = [verdict for group in groups for verdict in group.verdicts]
    scores = [verdict.outcome for verdict in verdicts if verdict.is_score and not verdict.failure]
    return min(cfg.wrong_reward, *scores) if scores else None


def _vote(group: Group, cfg: Config) -> float:
    """Return a group's maj@k: 1 if its commonest answer is right, and a share of 1 for a tie."""
    if group.problem.tests is not None or group.problem.domain == "environment":
        return fmean(group.correct)  # programs and final states cannot vote
    # The verdicts decide what is right, since --reward-function may refuse even the gold answer.
    right_votes = sum(group.correct)
    if right_votes == 0:
        return 0.0
    rivals: Counter[str] = Counter()
    for episode, verdict in group.judged:
        answer = final_answer(graded_reply(episode, cfg))
        if answer and not verdict.correct:  # missing answers do not vote
            equal = (other for other in rivals if same_answer(answer, other, finished=True))
            rivals[next(equal, answer)] += 1  # so 1/2 and 0.5 vote together
    if right_votes < max(rivals.values(), default=0):
        return 0.0
    return 1 / (1 + list(rivals.values()).count(right_votes))  # ties share the win


def _scores(
    groups: list[Group], votes: list[float], lowest: float | None, chat: Chat
) -> dict[str, Any]:
    """Sum up some groups, given each one's maj@k, and the score of a failure if there are scores.

    docs/running.md explains the keys.
    """
    k = len(groups[0].episodes)
    samples = []  # the verdicts of each problem: k for each of its rows
    majorities = []
    for places in group_repeats([group.problem for group in groups]):
        samples.append([verdict for place in places for verdict in groups[place].verdicts])
        majorities.append(fmean(votes[place] for place in places))
    counts = [(len(own), sum(verdict.correct for verdict in own)) for own in samples]
    accuracies = [right / n for n, right in counts]
    passed = [pass_at_k(n, right, k) for n, right in counts]
    most = min(map(len, samples))  # that every problem has
    sizes = sorted({2**power for power in range(most.bit_length())} | {k, most})  # 1, 2, 4, ...
    scores = {
        "avg": fmean(accuracies),
        "pass": fmean(passed),
        "maj": fmean(majorities),
        "k": k,
        "problems": len(samples),
        "interval": accuracy_interval(accuracies),
        "pass_interval": accuracy_interval(passed),
        "maj_interval": accuracy_interval(majorities),
        "pass_at": {str(j): fmean(pass_at_k(n, right, j) for n, right in counts) for j in sizes},
        **episode_metrics(groups, chat),
    }
    if lowest is not None:
        means = [fmean(lowest if one.failure else one.outcome for one in own) for own in samples]
        scores |= {"score": fmean(means), "score_interval": interval(means)}
    return scores
