"""Held-out scores: avg@k, pass@k and maj@k, which evaluate.py defines, with their intervals."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

from nanotir.data import Problem
from nanotir.environment import Environment, load_class
from nanotir.graders import final_answer, same_answer
from nanotir.ranks import share
from nanotir.recipes import Config
from nanotir.rl.compare import interval
from nanotir.rl.grading import FIRST_TIMEOUTS, Grader, Group, Verdict, as_groups, report_failures
from nanotir.rl.metrics import episode_metrics, episode_record
from nanotir.rollout import Agent, Episode, rollout
from nanotir.user_thread import OutOfTime


def evaluate(
    agent: Agent, sets: dict[str, list[Problem]], cfg: Config, title: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the scores over all sets, with each set's under "sets", and every episode's record."""
    sets = {name: problems[: cfg.eval_limit] for name, problems in sets.items()}
    # One rollout serves all sets, so that the ranks wait for the longest episodes only once.
    groups = sample_k_each(
        agent,
        [problem for problems in sets.values() for problem in problems],
        cfg.eval_k,
        cfg,
        seed=cfg.seed,
        temperature=cfg.eval_temperature,
        top_p=cfg.eval_top_p,
        progress=title,
    )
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


def sample_k_each(
    agent: Agent,
    problems: list[Problem],
    k: int,
    cfg: Config,
    skipped: int = 0,  # so many problems come before these: a list's draws ignore how it is cut
    **options: Any,  # for `rollout`
) -> list[Group]:
    """Sample and grade k episodes of each problem, on all ranks."""
    asked = [problem for problem in problems for _ in range(k)]

    def sample_my_part(part: slice) -> list[tuple[Episode, Verdict]]:
        questions = [cfg.phrase(problem.question, problem.domain) for problem in asked[part]]
        indices = range(skipped * k, skipped * k + len(asked))[part]
        environments = []
        if cfg.environment:  # the episodes of a group get one seed, and so start alike
            seeds = [f"{options['seed']} {index // k}" for index in indices]
            environments = _open_environments(agent, asked[part], seeds, cfg)
            for place, environment in enumerate(environments):
                questions[place] += environment.observation

        options.update(first_index=indices.start, stride=indices.step, toolboxes=environments)
        with Grader(asked[part], agent.sandbox, cfg, environments) as grader:
            episodes = rollout(agent, questions, on_end=grader.add, **options)
            for episode, environment in zip(episodes, environments, strict=False):
                episode.observation = environment.observation
            return grader.results()

    return as_groups(problems, share(len(asked), sample_my_part))


def _open_environments(
    agent: Agent, problems: list[Problem], seeds: list[str], cfg: Config
) -> list[Environment]:
    make_instance = load_class(cfg.environment or "")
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


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Return the chance that k of the n samples include a right one: 1 - C(n - c, k) / C(n, k)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _vote(group: Group) -> float:
    if group.problem.tests is not None or group.problem.row is not None:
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
        "interval": _accuracy_interval([right / k for right in right_counts]),
        "pass_interval": _accuracy_interval(passed),
        "maj_interval": _accuracy_interval(votes),
        "pass_at": pass_at,
        **episode_metrics(groups),
    }


def _accuracy_interval(scores: list[float]) -> list[float]:
    """Resampling 0 of 30 gives only 0. So allow for what the problems may all have missed."""
    low, high = interval(scores)
    missed = 1 - 0.025 ** (1 / len(scores))  # Clopper and Pearson's bound
    return [min(low, 1 - missed), max(high, missed)]
