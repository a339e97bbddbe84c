"""Held-out scores: avg@k, pass@k and maj@k, which evaluate.py defines, with their intervals."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

from nanotir.data import Problem
from nanotir.graders import final_answer, same_answer
from nanotir.ranks import share
from nanotir.recipes import Config
from nanotir.rl.grading import Group, report_failures
from nanotir.rl.groups import sample_groups
from nanotir.rl.intervals import accuracy_interval
from nanotir.rl.metrics import episode_metrics, episode_record
from nanotir.rollout import Agent, Sampling


def evaluate(
    agent: Agent, sets: dict[str, list[Problem]], cfg: Config, title: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the scores over all sets, with each set's under "sets", and every episode's record."""
    sets = {name: problems[: cfg.eval_limit] for name, problems in sets.items()}
    # One rollout serves all sets, so that the ranks wait for the longest episodes only once.
    all_problems = [problem for problems in sets.values() for problem in problems]
    sampling = Sampling(cfg.seed, cfg.eval_temperature, cfg.eval_top_p)
    groups = sample_groups(agent, all_problems, cfg.eval_k, sampling, cfg, progress=title)
    report_failures([verdict for group in groups for verdict in group.verdicts], cfg)
    votes = share(len(groups), lambda part: [_vote(group) for group in groups[part]])

    scores_by_set = {}
    records = []
    start = 0
    for name, problems in sets.items():
        part = slice(start, start + len(problems))
        start = part.stop
        scores_by_set[name] = _scores(groups[part], votes[part])
        for group in groups[part]:
            for episode, verdict in group.judged:
                record = episode_record(agent.chat, group.problem, episode, verdict)
                records.append({"set": name} | record)
    return _scores(groups, votes) | {"sets": scores_by_set}, records


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Return the chance that k of the n samples include a right one: 1 - C(n - c, k) / C(n, k)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _vote(group: Group) -> float:
    """Return a group's maj@k: 1 if its commonest answer is right, and a share of 1 for a tie."""
    if group.problem.tests is not None or group.problem.domain == "environment":
        return fmean(group.correct)  # programs and final states cannot vote
    # The verdicts decide what is right, since --reward-function may refuse even the gold answer.
    right_votes = sum(group.correct)
    if right_votes == 0:
        return 0.0
    rivals: Counter[str] = Counter()
    for episode, verdict in group.judged:
        answer = final_answer(episode.reply)
        if answer and not verdict.correct:  # missing answers do not vote
            equal = (other for other in rivals if same_answer(answer, other, finished=True))
            rivals[next(equal, answer)] += 1  # so 1/2 and 0.5 vote together
    if right_votes < max(rivals.values(), default=0):
        return 0.0
    return 1 / (1 + list(rivals.values()).count(right_votes))  # ties share the win


def _scores(groups: list[Group], votes: list[float]) -> dict[str, Any]:
    """Sum up some groups, given each one's maj@k. docs/running.md explains the keys."""
    k = len(groups[0].episodes)
    right_counts = [sum(group.correct) for group in groups]
    passed = [pass_at_k(k, right, k) for right in right_counts]
    sizes = sorted({2**power for power in range(k.bit_length())} | {k})  # 1, 2, 4, ... k
    pass_at = {str(j): fmean(pass_at_k(k, right, j) for right in right_counts) for j in sizes}
    return {
        "avg": fmean(right_counts) / k,
        "pass": fmean(passed),
        "maj": fmean(votes),
        "k": k,
        "problems": len(groups),
        "interval": accuracy_interval([right / k for right in right_counts]),
        "pass_interval": accuracy_interval(passed),
        "maj_interval": accuracy_interval(votes),
        "pass_at": pass_at,
        **episode_metrics(groups),
    }
