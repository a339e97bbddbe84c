"""Compare runs: means and ranges over seeds, differences by problem, and changes to the code."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from nanotir.reporting.episodes import read_heads
from nanotir.rl.intervals import interval

Scores = dict[tuple[str, str], float]  # by problem: its question, and the rest of it
_Steps = list[dict[str, Any]]  # the lines of a run's metrics.jsonl


def accuracy_by_problem(files: Iterable[Path]) -> Scores:
    """Return each problem's share of right episodes, over these files of evaluation episodes."""
    return mean_by_problem(head for file in files for head in read_heads(file))


def mean_by_problem(episodes: Iterable[dict[str, Any]], field: str = "correct") -> Scores:
    """Average a field of these episodes over each problem."""
    values = defaultdict(list)
    for episode in episodes:
        values[problem_of(episode)].append(episode[field])
    return {problem: fmean(own) for problem, own in values.items()}


def problem_of(episode: dict[str, Any]) -> tuple[str, str]:
    """Return what the episodes of one problem share. An environment's rows may ask alike."""
    state = episode.get("row") if episode.get("domain") == "environment" else None
    return episode["question"], f"{episode['answer']} {state}"


def difference(scores: Scores, baseline: Scores) -> Scores:
    """Subtract problem by problem. That cancels how hard each is, and narrows the interval."""
    return {
        problem: scores[problem] - baseline[problem] for problem in scores if problem in baseline
    }


def percent_with_interval(scores: Scores) -> str:
    """Write the mean, with its 95% interval. That covers the choice of problems, not of seeds."""
    low, high = interval(list(scores.values()))
    # Scores that are all equal would give "0.0 to 0.0", which claims too much.
    bounds = f" ({100 * low:.1f} to {100 * high:.1f})" if low < high else ""
    return f"{100 * fmean(scores.values()):.1f}{bounds}"


def mean_and_range(by_seed: Sequence[float]) -> str:
    """Write the mean over seeds, and their range if there are several."""
    spread = f" ({min(by_seed):.3g} to {max(by_seed):.3g})" if len(by_seed) > 1 else ""
    return f"{fmean(by_seed):.3g}{spread}"


def curves(runs: list[_Steps], metric: str) -> np.ma.MaskedArray:
    """Return a metric at each step of each run, (runs, steps), masked where there is none."""
    values = np.full((len(runs), max(map(len, runs))), math.nan)
    for row, steps in zip(values, runs, strict=True):
        row[: len(steps)] = [value_at(step, metric) for step in steps]  # None becomes NaN
    return np.ma.masked_invalid(values)


def value_at(step: dict[str, Any], metric: str) -> float | None:
    """Return a step's value of a metric, or None where a curve should have a gap."""
    if metric == "tool_success" and not step["tool_calls"]:
        return None
    if metric.startswith("stops/"):
        return step["stops"].get(metric.removeprefix("stops/"), 0)
    return step.get(metric, 0.0 if metric.startswith("tool_calls/") else None)


def draw(axes: Any, runs: list[_Steps], metric: str, **style: Any) -> None:
    """Draw the mean of the runs as a line, and their range as a band."""
    values = curves(runs, metric)
    steps = range(1, values.shape[1] + 1)
    (line,) = axes.plot(steps, values.mean(0), ".-" if len(steps) < 50 else "-", **style)
    axes.fill_between(steps, values.min(0), values.max(0), color=line.get_color(), alpha=0.15)
    axes.locator_params("x", integer=True, nbins=5)


def changed_files(start: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """Name the source files that differ between two lines of starts.jsonl."""
    differing = start["files"].items() ^ other["files"].items()
    return sorted({name for name, _hash in differing})
