"""Reads runs, which may still be going on, for report.html.jinja to lay out.

The page has no script and loads nothing. The template escapes all that comes from a run, because a
model that writes HTML must not get to run it in your browser.
"""

import io
import json
import os
import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, groupby, pairwise
from pathlib import Path
from typing import Any

import jinja2

from nanotir.console import cut_off_note, mean_score
from nanotir.files import read_json_lines, read_json_object, write_atomically
from nanotir.recipes import Config
from nanotir.reporting import compare
from nanotir.reporting.diagnose import diagnose, diagnose_sft
from nanotir.settings.fields import fixed_settings, flag_name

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
# Any other number in metrics.jsonl is plotted too, such as one that you have added.
_NOT_PLOTTED = re.compile(
    r"step|kl|max_age|truncated|grader_failures|rank_imbalance|stops"
    r"|(outcome|tool|overlong)_reward|(rollout|update)_seconds|accuracy_\w+|skipped_updates"
    r"|trained_tokens|tokens_per_turn|tokens_before_call|(trained|dropped)_groups"
)
_STAGES = ("base", "sft", "rl")
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #888888".split()
_GROUPS_SHOWN = 8  # of each step


@dataclass(frozen=True)
class _Run:
    """All that the page shows of one run."""

    name: str
    folder: Path
    settings: dict[str, Any]  # config.json
    steps: list[_Line]  # metrics.jsonl
    evals: list[_Line]  # evals.jsonl
    starts: list[_Line]  # starts.jsonl
    scores: dict[str, Any]  # eval.json
    sft: dict[str, Any]  # sft_held_out.json
    sft_findings: dict[str, str]  # by name
    findings: dict[str, _Line]  # RL's, by name
    groups: dict[int, list[list[_Line]]]  # by step


def write_report(
    folders: Sequence[Path], out: Path | None = None, steps: Sequence[int] = ()
) -> Path:
    """Write one page for the runs in `folders`, and return its path.

    It shows the episodes of `steps`; by default, those of each run's first and last step.
    """
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))  # each once, in order
    root = os.path.commonpath([folder.parent for folder in folders])
    runs = [_read_run(folder, str(folder.relative_to(root)), steps) for folder in folders]
    page = _render(runs)

    if out is None:
        out = folders[0] / ("report.html" if len(folders) == 1 else "compared.html")
    with write_atomically(out) as unfinished:
        unfinished.write_text(page, encoding="utf-8", errors="replace")
    return out


def _render(runs: list[_Run]) -> str:
    """Return the page's HTML. Runs that differ only in their seed are shown as one variant."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,  # a missing value is an error, not a blank
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["signed"] = "{:+.2f}".format
    environment.tests["reward_term"] = lambda name: name.endswith("_reward")
    environment.filters["score"] = _format_score

    alike: dict[str, list[_Run]] = {}
    for run in runs:
        alike.setdefault(_all_but_seed(run), []).append(run)
    variants = list(zip(alike.values(), cycle(_COLOURS)))

    curves = dict(_CURVES)
    for run in runs:
        logged = {metric for line in run.steps for metric in line}
        has_only_python = not (run.settings.get("tools") or run.settings.get("environment"))
        for metric in sorted(logged - set(curves)):
            # A metric for one tool, such as "tool_success/NAME", adds nothing if there is one tool.
            is_redundant = has_only_python and "/" in metric
            if not (_NOT_PLOTTED.fullmatch(metric) or is_redundant):
                curves[metric] = metric
    baseline, _ = variants[0]
    return environment.get_template(_TEMPLATE.name).render(
        runs=runs,
        variants=[_describe(seeds, colour, baseline) for seeds, colour in variants],
        charts={title: _chart(variants, metric, title) for metric, title in curves.items()},
    )


def _all_but_seed(run: _Run) -> str:
    """Return what the runs of one variant share: their settings, data and code."""
    code = list(dict.fromkeys(json.dumps(start["files"]) for start in run.starts))
    settings = fixed_settings(run.settings, Config) | {"seed": None}
    return json.dumps([settings, run.settings["data"], run.settings.get("code"), code])


def _describe(runs: list[_Run], colour: str, baseline: list[_Run]) -> dict[str, Any]:
    """Summarise the seeds of one variant, and compare them with those of the `baseline`."""
    means = []
    for stage in _STAGES:
        by_seed = [100 * run.scores[stage]["avg"] for run in runs if stage in run.scores]
        mean = compare.mean_and_range(by_seed) if by_seed else ""
        scores = [
            run.scores[stage]["score"] for run in runs if "score" in run.scores.get(stage, ())
        ]
        if scores:
            mean += f"; mean score {compare.mean_and_range(scores)}"
        means.append(mean)
    gain = ""
    if runs is not baseline:
        paired = compare.difference(_final(runs), _final(baseline))
        if paired:
            gain = f"{compare.percent_with_interval(paired)} on {len(paired)} problems"

    ours = fixed_settings(runs[0].settings, Config)
    theirs = fixed_settings(baseline[0].settings, Config)
    flags = [f"{flag_name(name)} {ours[name]}" for name in ours if ours[name] != theirs[name]]

    # Compare this run's code with the baseline's, and then each resume's with the start before it.
    code_changes = []
    for before, start in pairwise(baseline[0].starts[:1] + runs[0].starts):
        if files := compare.changed_files(before, start):
            is_resume = start is not runs[0].starts[0]
            code_changes.append(start | {"files": files, "before": before, "is_resume": is_resume})
    return {
        "runs": runs,
        "colour": colour,
        "means": means,
        "gain": gain,
        "flags": " ".join(flag for flag in flags if not flag.startswith("--seed ")),
        "code_changes": code_changes,
    }


def _final(runs: list[_Run]) -> compare.Scores:
    """Return the accuracy on each held-out problem after RL, averaged over these runs."""
    return compare.accuracy_by_problem(run.folder / "episodes" / "eval-rl.jsonl" for run in runs)


def _read_run(folder: Path, name: str, shown_steps: Sequence[int]) -> _Run:
    """Read a run's folder, with the episodes of `shown_steps` or of its first and last step."""
    settings = read_json_object(folder / "config.json")
    if settings.get("script") != "train":
        raise ValueError(f"{folder} is not a run of train.py. Pass the folder that --out named.")
    steps = read_json_lines(folder / "metrics.jsonl")
    if steps and not shown_steps:
        shown_steps = [int(steps[0]["step"]), int(steps[-1]["step"])]
    sft = read_json_object(folder / "sft_held_out.json")
    return _Run(
        name=name,
        folder=folder,
        settings=settings,
        steps=steps,
        evals=read_json_lines(folder / "evals.jsonl"),
        starts=read_json_lines(folder / "starts.jsonl"),
        scores=read_json_object(folder / "eval.json"),
        sft=sft,
        sft_findings=diagnose_sft(sft, settings),
        findings=_findings(steps, settings),
        groups={step: _read_groups(folder, step) for step in sorted(set(shown_steps))},
    )


def _format_score(scores: dict[str, Any] | None) -> str:
    """Write a stage's accuracy with its 95% interval and number of problems, or "" for none."""
    if not scores:
        return ""
    low, high = scores["interval"]
    score = f"{scores['avg']:.0%} ({low:.0%} to {high:.0%}) of {scores['problems']}"
    if "score" in scores:
        score = f"mean score {mean_score(scores)}; right: {score}"
    return score + cut_off_note(scores)


def _findings(steps: list[_Line], settings: dict[str, Any]) -> dict[str, _Line]:
    """Diagnose the run after each of its steps. Note when each finding first and last held."""
    findings: dict[str, _Line] = {}
    for count, line in enumerate(steps, 1):
        for name, text in diagnose(steps[:count], settings).items():
            finding = findings.setdefault(name, {"first_step": line["step"]})
            finding |= {"last_step": line["step"], "text": text}
    return findings


def _read_groups(folder: Path, step: int) -> list[list[_Line]]:
    """Return the first few groups of episodes that were saved at `step`."""
    records = read_json_lines(folder / "episodes" / f"step-{step:04d}.jsonl")
    groups = [list(episodes) for _, episodes in groupby(records, key=lambda one: one["group"])]
    return groups[:_GROUPS_SHOWN]


def _chart(variants: list[tuple[list[_Run], str]], metric: str, title: str) -> str:
    """Draw `metric` for each variant in its colour, and return the picture as SVG in base64."""
    from matplotlib.figure import Figure  # slow to import, and train.py needs it only at its end

    figure = Figure(figsize=(3.6, 2.4))
    axes = figure.add_axes((0.17, 0.19, 0.8, 0.68), xlabel="step")
    axes.set_title(title, parse_math=False)
    for runs, colour in variants:
        compare.draw(axes, [run.steps for run in runs], metric, color=colour)
        evals = [line for run in runs for line in run.evals]
        if metric == "accuracy" and evals:
            held_out_accuracies = [line["avg"] for line in evals]
            axes.plot([line["step"] for line in evals], held_out_accuracies, "D", color=colour)
            axes.set_title("Accuracy; ◆ held out")
    axes.spines[["top", "right"]].set_visible(False)

    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return b64encode(svg.getvalue()).decode()
