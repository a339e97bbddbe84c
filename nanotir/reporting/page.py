"""Reads runs, which may still be going on, for report.html.jinja to lay out.

The page has no script and loads nothing. The template escapes all that comes from a run, because a
model that writes HTML must not get to run it in your browser.
"""

import io
import math
import os
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, groupby
from pathlib import Path
from typing import Any

import jinja2

from nanotir.console import cut_off_note
from nanotir.files import read_json_lines, read_json_object, write_atomically
from nanotir.recipes import Config
from nanotir.reporting.diagnose import diagnose
from nanotir.validation import as_saved, flag_name

_Line = dict[str, Any]  # a line of a JSON Lines file

_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_CURVES = {
    "reward": "Reward",
    "accuracy": "Accuracy",
    "entropy": "Entropy, nats",
    "response_tokens": "Response tokens",
    "tool_calls": "Calls per episode",
    "tool_success": "Share of calls that ran",
    "clip_fraction": "Clip fraction",
    "logprob_gap": "Sampler against trainer",
}
_STAGES = ("base", "sft", "rl")
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #888888".split()
_GROUPS_SHOWN = 8  # of each step


@dataclass(frozen=True)
class _Run:
    """All that the page shows of one run."""

    name: str
    colour: str
    settings: dict[str, Any]  # config.json
    steps: list[_Line]  # metrics.jsonl
    evals: list[_Line]  # evals.jsonl
    scores: list[str]  # held out: of the base model, after SFT and after RL
    held_out: list[str]  # the names of the sets that those scores are of
    findings: dict[str, _Line]  # by name
    groups: dict[int, list[list[_Line]]]  # by step


def write_report(
    folders: Sequence[Path], out: Path | None = None, steps: Sequence[int] = ()
) -> Path:
    """Write one page for the runs in `folders`, and return its path.

    It shows the episodes of `steps`; by default, those of each run's first and last step.
    """
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))  # each once, in order
    root = os.path.commonpath([folder.parent for folder in folders])
    runs = []
    for folder, colour in zip(folders, cycle(_COLOURS)):
        name = str(folder.relative_to(root))
        runs.append(_read_run(folder, name, colour, shown_steps=steps))
    page = _render(runs)

    if out is None:
        out = folders[0] / ("report.html" if len(folders) == 1 else "compared.html")
    with write_atomically(out) as unfinished:
        unfinished.write_text(page, encoding="utf-8", errors="replace")
    return out


def _render(runs: list[_Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,  # a missing value is an error, not a blank
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["signed"] = "{:+.2f}".format
    environment.tests["reward_term"] = lambda name: name.endswith("_reward")
    template = environment.get_template(_TEMPLATE.name)
    curves = dict(_CURVES)
    for run in runs:
        if run.settings.get("tools"):  # each tool's calls and success, as in "tool_calls/price"
            by_tool = {metric for line in run.steps for metric in line if "/" in metric}
            curves |= {metric: metric for metric in sorted(by_tool)}
    charts = {title: _chart(runs, metric, title) for metric, title in curves.items()}
    return template.render(runs=runs, charts=charts, differing_flags=_differing_flags)


def _read_run(folder: Path, name: str, colour: str, shown_steps: Sequence[int]) -> _Run:
    settings = read_json_object(folder / "config.json")
    if settings.get("script") != "train":
        raise ValueError(f"{folder} is not a run of train.py. Pass the folder that --out named.")
    steps = read_json_lines(folder / "metrics.jsonl")
    scores = read_json_object(folder / "eval.json")
    if steps and not shown_steps:
        shown_steps = [int(steps[0]["step"]), int(steps[-1]["step"])]
    return _Run(
        name=name,
        colour=colour,
        settings=settings,
        steps=steps,
        evals=read_json_lines(folder / "evals.jsonl"),
        scores=[_format_score(scores.get(stage)) for stage in _STAGES],
        held_out=sorted({name for stage in scores.values() for name in stage.get("sets", ())}),
        findings=_findings(steps, settings),
        groups={step: _read_groups(folder, step) for step in sorted(set(shown_steps))},
    )


def _format_score(scores: dict[str, Any] | None) -> str:
    """Return a stage's accuracy with its 95% interval and number of problems, if it has one."""
    if not scores:
        return ""
    low, high = scores["interval"]
    score = f"{scores['avg']:.0%} ({low:.0%} to {high:.0%}) of {scores['problems']}"
    return score + cut_off_note(scores)


def _differing_flags(run: _Run, first_run: _Run) -> str:
    """Return the settings in which `run` differs from `first_run`, written as flags."""
    # A setting may be newer than a run, which then had its default.
    defaults = as_saved(asdict(Config()))
    flags = []
    for name, default in defaults.items():
        value = run.settings.get(name, default)
        if value != first_run.settings.get(name, default) and name != "out":
            flags.append(f"{flag_name(name)} {value}")
    return " ".join(flags)


def _findings(steps: list[_Line], settings: dict[str, Any]) -> dict[str, _Line]:
    """Diagnose the run after each of its steps. Note when each finding first and last held."""
    findings: dict[str, _Line] = {}
    for count, line in enumerate(steps, 1):
        for name, text in diagnose(steps[:count], settings).items():
            finding = findings.setdefault(name, {"first_step": line["step"]})
            finding |= {"last_step": line["step"], "text": text}
    return findings


def _read_groups(folder: Path, step: int) -> list[list[_Line]]:
    """Return the groups of episodes that were saved at `step`."""
    records = read_json_lines(folder / "episodes" / f"step-{step:04d}.jsonl")
    groups = [list(episodes) for _, episodes in groupby(records, key=lambda one: one["group"])]
    return groups[:_GROUPS_SHOWN]


def _chart(runs: list[_Run], metric: str, title: str) -> str:
    """Draw `metric` over the steps of all runs, and return the picture as SVG in base64."""
    from matplotlib.figure import Figure  # slow to import, and train.py needs it only at its end

    figure = Figure(figsize=(3.6, 2.4))
    axes = figure.add_axes((0.17, 0.19, 0.8, 0.68), xlabel="step")
    axes.set_title(title, parse_math=False)
    for run in runs:
        step_numbers = [line["step"] for line in run.steps]
        values = [curve_value(line, metric) for line in run.steps]
        style = ".-" if len(values) < 50 else "-"  # more dots than that would hide the line
        axes.plot(step_numbers, values, style, color=run.colour)
        if metric == "accuracy" and run.evals:
            eval_steps = [line["step"] for line in run.evals]
            held_out_accuracies = [line["avg"] for line in run.evals]
            axes.plot(eval_steps, held_out_accuracies, "D", color=run.colour)
            axes.set_title("Accuracy; ◆ held out")
    axes.locator_params("x", integer=True, nbins=5)
    axes.spines[["top", "right"]].set_visible(False)

    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return b64encode(svg.getvalue()).decode()


def curve_value(step: _Line, metric: str) -> float:
    """Return the value to plot. Where there was nothing to average, NaN leaves a gap."""
    if metric == "tool_success" and not step["tool_calls"]:
        return math.nan
    if metric.startswith("tool_calls/"):  # a step need not list a tool that it never called
        return step.get(metric, 0.0)
    if metric.startswith("tool_success/"):
        return step.get(metric, math.nan)
    if step[metric] is None:
        return math.nan
    return step[metric]
