"""Compares a run's stages on the held-out problems: the gain, examples, and accuracy by column."""

from collections import defaultdict
from itertools import chain
from statistics import fmean
from typing import Any

from nanotir.reporting.compare import Scores, difference, mean_by_problem, problem_of
from nanotir.reporting.episodes import Record, read_whole
from nanotir.rl.intervals import interval

Stages = dict[str, list[Record]]  # the heads of each evaluated stage's episodes, in order

_FAILURES_SHOWN = 3
_MOST_VALUES = 24  # of a column by which accuracy is shown


def last_gain(stages: Stages, has_score: bool, wrong_reward: float) -> dict[str, Any] | None:
    """Return what the last stage added to the one before, paired by problem, with its interval.

    The gain is in accuracy, or in the score if the run has one. Older runs saved only its mean.
    """
    if len(stages) < 2:
        return None
    (before, old), (after, new) = list(stages.items())[-2:]
    is_score = has_score and all("outcome" in episode for episode in old + new)
    if is_score:
        paired = difference(_scores(new, wrong_reward), _scores(old, wrong_reward))
    else:
        paired = difference(mean_by_problem(new), mean_by_problem(old))
    if not paired:
        return None
    gains = list(paired.values())
    summary = {"mean": fmean(gains), "interval": interval(gains), "problems": len(gains)}
    return summary | {"before": before, "after": after, "is_score": is_score}


def _scores(episodes: list[Record], wrong_reward: float) -> Scores:
    """Return each problem's mean score. As in the evaluation, a failure gets the lowest one."""
    scored = [episode for episode in episodes if episode["outcome"] is not None]
    lowest = min([wrong_reward, *(episode["outcome"] for episode in scored)])
    failed = [episode | {"outcome": lowest} for episode in episodes if episode["outcome"] is None]
    return mean_by_problem(scored + failed, "outcome")


def most_improved(stages: Stages) -> dict[str, Record]:
    """Pick the problem that training helped most, and return a typical episode of each stage."""
    if not stages:
        return {}
    accuracies = [mean_by_problem(episodes) for episodes in stages.values()]
    *earlier, last = accuracies
    shared = [problem for problem in last if all(problem in stage for stage in earlier)]
    if not shared:
        return {}
    best = max(shared, key=lambda one: sum(last[one] - stage[one] for stage in earlier))
    typical = {}
    for (stage, episodes), accuracy in zip(stages.items(), accuracies, strict=True):
        own = [episode for episode in episodes if problem_of(episode) == best]
        head = min(own, key=lambda episode: abs(episode["correct"] - accuracy[best]))
        typical[stage] = read_whole(head) | {
            "samples": len(own),
            "problem_accuracy": accuracy[best],
        }
    return typical


def final_failures(stages: Stages) -> list[Record]:
    """Return a few wrong episodes of the last stage, from problems spread over the whole set."""
    episodes = next(reversed(stages.values()), [])
    wrong = list({problem_of(one): one for one in episodes if not one["correct"]}.values())
    spread = wrong[:: max(1, len(wrong) // _FAILURES_SHOWN)]
    return [read_whole(head) for head in spread[:_FAILURES_SHOWN]]


def accuracy_by_column(stages: Stages) -> dict[str, dict[str, dict[str, Scores]]]:
    """Return the problems' accuracies by column, value and stage, for columns with a few values."""
    tables: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for stage, episodes in stages.items():
        for episode in episodes:
            columns = {"set": episode.get("set"), "domain": episode.get("domain")}
            for column, value in (columns | (episode.get("row") or {})).items():
                if isinstance(value, str | int | float) and column not in ("question", "answer"):
                    tables[column][str(value)][stage].append(episode)

    problems = len({problem_of(episode) for episode in chain(*stages.values())})
    useful: dict[str, Any] = defaultdict(dict)
    for column, table in tables.items():
        if 2 <= len(table) <= min(_MOST_VALUES, problems / 2):
            for value in sorted(table):
                by_stage = table[value].items()
                useful[column][value] = {stage: mean_by_problem(own) for stage, own in by_stage}
    return useful
