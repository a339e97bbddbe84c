"""Gives each metric a title and a subject, and works out the shapes of its chart.

The template draws them as SVG. With matplotlib, forty charts would take seconds and megabytes.
"""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from nanotir.reporting.compare import value_at

_Log = list[dict[str, Any]]  # a line for each step of one run
Logs = list[tuple[list[_Log], str]]  # for each variant: the logs of its seeds, and its colour

# A name that ends in "_" or "/" stands for all that begin so. A share's title ends in ", %".
_TITLES = {
    "Learning": {
        "accuracy": "Accuracy on the training problems, %",
        "reward": "Mean reward of an episode",
    },
    "The reward's terms": {
        "outcome_reward": "Reward for the answer",
        "tool_reward": "Bonus for calling a tool",
        "overlong_reward": "Penalty for running long",
        "zero_variance_groups": "Groups with all rewards equal, %",
        "grader_failures": "Episodes that got no verdict",
    },
    "Tool use": {
        "tool_calls": "Calls per episode",
        "tool_success": "Calls that ran without an error, %",
        "code_ratio": "Episodes with a call, %",
        "accuracy_with_code": "Accuracy with a call, %",
        "accuracy_without_code": "Accuracy without a call, %",
        "tool_calls/": "Calls of {} per episode",
        "tool_success/": "Calls of {} that ran, %",
    },
    "Length": {
        "response_tokens": "Tokens in a response",
        "tokens_per_turn": "Tokens in a turn",
        "tokens_before_call": "Tokens before the first call",
        "truncated": "Episodes out of tokens, %",
        "stops/": "Episodes with the stop “{}”",
    },
    "The policy's updates": {
        "entropy": "Entropy of a token, nats",
        "kl": "KL from RL's start (0 without --kl-coef)",
        "clip_fraction": "Tokens clipped, %",
        "grad_norm": "Gradient norm",
        "logprob_gap": "Log-prob gap, sampler to trainer",
        "value_loss": "The critic's loss",
        "skipped_updates": "Updates skipped",
    },
    "Batches and time": {
        "trained_tokens": "Tokens trained on",
        "trained_groups": "Groups trained on",
        "dropped_groups": "Groups dropped",
        "max_age": "Age of the oldest group, steps",
        "rollout_seconds": "Seconds of sampling",
        "update_seconds": "Seconds of updates",
        "rank_imbalance": "Slowest process's time over the mean",
    },
    "Accuracy by domain": {"accuracy_": "Accuracy on {}, %"},
    "Your own metrics": {"": "{}"},
}
_HELD_OUT_TITLES = {
    "avg": "Accuracy on the held-out problems, %",
    "score": "Mean score on the held-out problems",
    "pass": "Held out: any sample is right, %",
    "maj": "Held out: the majority is right, %",
}
_WIDTH, _HEIGHT = 300, 140  # of the plot, in the SVG's units
_MOST_POINTS = 500


def all_charts(steps: Logs, held_out: Logs, sft: Logs) -> dict[str, list[dict[str, Any]]]:
    """Return the charts of each subject, from the logs of RL, of its evaluations, and of SFT."""
    charts: dict[str, Any] = {subject: [] for subject in _TITLES}
    has_many_samples = any(line["k"] > 1 for line in _lines(held_out))
    for metric, title in _HELD_OUT_TITLES.items():
        if has_many_samples or metric in ("avg", "score"):
            charts["Learning"].append(_chart(held_out, metric, title))

    remaining = _metrics_in(_lines(steps))
    for subject, titles in _TITLES.items():
        for name, title in titles.items():
            is_prefix = name.endswith(("_", "/")) or not name
            matching = [
                one for one in remaining if one == name or is_prefix and one.startswith(name)
            ]
            remaining = [one for one in remaining if one not in matching]
            if is_prefix and name and len(matching) == 1:
                continue  # the only tool or domain would repeat the chart of the total
            for metric in matching:
                charts[subject].append(
                    _chart(steps, metric, title.format(metric.removeprefix(name)))
                )
    charts["Learning"].append(_chart(sft, "loss", "SFT's training loss", x_label="SFT update"))
    return {subject: list(filter(None, own)) for subject, own in charts.items() if any(own)}


def _lines(logs: Logs) -> _Log:
    return [line for seeds, _ in logs for log in seeds for line in log]


def _metrics_in(lines: _Log) -> list[str]:
    """Name every number in these lines of metrics.jsonl."""
    names = set()
    for line in lines:
        names |= {name for name, value in line.items() if isinstance(value, int | float)}
        names |= {f"stops/{stop}" for stop in line["stops"]}
    return sorted(names - {"step"})


def _chart(logs: Logs, metric: str, title: str, x_label: str = "RL step") -> dict[str, Any] | None:
    """Return a chart's ticks and curves, or only the value of a metric that never changed."""
    is_share = title.endswith(", %")
    factor = 100 if is_share else 1
    variants = [(_by_step(seeds, metric, factor), colour) for seeds, colour in logs]
    values = [value for by_step, _ in variants for own in by_step.values() for value in own]
    if not values:
        return None
    chart = {"metric": metric, "title": title, "x_label": x_label}
    if math.isclose(min(values), max(values)):
        return chart | {"constant": values[0]}

    last_step = max(step for by_step, _ in variants for step in by_step)
    x_ticks = _ticks(0, max(last_step, 4))
    y_ticks = _ticks(0 if is_share else min(values), max(values))

    def place(steps: Any, heights: Any) -> list[str]:
        xs = np.interp(steps, [0, x_ticks[-1]], [0, _WIDTH])
        ys = np.interp(heights, [y_ticks[0], y_ticks[-1]], [_HEIGHT, 0])
        points = [f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True)]
        return points[:: 1 + len(points) // _MOST_POINTS]

    curves = []
    for by_step, colour in variants:
        steps = sorted(by_step)
        means = [fmean(by_step[step]) for step in steps]
        lows = [min(by_step[step]) for step in steps]
        highs = [max(by_step[step]) for step in steps]
        curve = {"colour": colour, "points": place(steps, means)}
        curve["line"] = place(steps, _smoothed(means))
        curve["band"] = place(steps, lows) + place(steps, highs)[::-1] if lows != highs else []
        curves.append(curve)
    return chart | {"curves": curves, "x_ticks": x_ticks, "y_ticks": y_ticks}


def _by_step(seeds: list[_Log], metric: str, factor: int) -> dict[int, list[float]]:
    """Return the seeds' values of a metric, times `factor`, at each step that has any."""
    values = defaultdict(list)
    for log in seeds:
        for line in log:
            value = value_at(line, metric)
            if value is not None and math.isfinite(value):
                values[line["step"]].append(factor * value)
    return values


def _smoothed(values: list[float]) -> Any:
    """Average each value with its neighbours, in a bell that is about a quarter of the run wide."""
    if len(values) < 10:
        return values
    bell = np.hanning(2 * (len(values) // 8) + 3)
    return np.convolve(values, bell, "same") / np.convolve(np.ones(len(values)), bell, "same")


def _ticks(low: float, high: float) -> list[float]:
    """Return a few evenly spaced round numbers that span `low` to `high`."""
    least_gap = (high - low) / 5
    power = 10 ** math.floor(math.log10(least_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_gap)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
