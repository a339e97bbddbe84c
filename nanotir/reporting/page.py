"""Reads runs, which may still be going on, for report.html.jinja to lay out.

The page has no script and loads nothing. The template escapes all that comes from a run, because a
model that writes HTML must not get to run it in your browser.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

import jinja2

from nanotir.console import cut_off_note, mean_score
from nanotir.files import read_json_lines, read_json_object, write_atomically
from nanotir.recipes import Config
from nanotir.reporting import compare, stages
from nanotir.reporting.charts import all_charts
from nanotir.reporting.diagnose import diagnose, diagnose_sft
from nanotir.reporting.episodes import Record, read_groups, read_heads
from nanotir.settings.fields import fixed_settings, flag_name

_Line = dict[str, Any]  # a line of a JSON Lines file

_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_STAGES = ("base", "sft", "rl")
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #888888".split()


@dataclass(frozen=True, eq=False)
class _Run:
    """All that the page shows of one run."""

    name: str
    settings: dict[str, Any]  # config.json
    steps: list[_Line]  # metrics.jsonl
    evals: list[_Line]  # evals.jsonl
    starts: list[_Line]  # starts.jsonl
    scores: dict[str, Any]  # eval.json
    held_out: stages.Stages  # episodes/eval-STAGE.jsonl
    sft_steps: list[_Line]  # sft_metrics.jsonl
    sft: dict[str, Any]  # sft_held_out.json
    sft_findings: dict[str, str]  # by name
    findings: dict[str, _Line]  # RL's, by name
    groups: dict[int, list[list[Record]]]  # by step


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
    environment.filters |= {"mean_score": mean_score, "cut_off_note": cut_off_note}
    environment.filters |= {"flag": flag_name, "short": _short}

    alike: dict[str, list[_Run]] = {}
    for run in runs:
        alike.setdefault(_all_but_seed(run), []).append(run)
    variants = list(zip(alike.values(), cycle(_COLOURS)))

    baseline, _ = variants[0]
    charts = all_charts(
        steps=[([run.steps for run in seeds], colour) for seeds, colour in variants],
        held_out=[([_scores_by_step(run) for run in seeds], colour) for seeds, colour in variants],
        sft=[([run.sft_steps for run in seeds], colour) for seeds, colour in variants],
    )
    return environment.get_template(_TEMPLATE.name).render(
        runs=runs,
        variants=[_describe(seeds, colour, baseline) for seeds, colour in variants],
        charts=charts,
        stages=stages,
    )


def _short(value: Any) -> str:
    """Write a setting. Of an absolute path, only the last two names say anything to a reader."""
    if isinstance(value, list):
        return ", ".join(map(_short, value))
    if isinstance(value, str) and os.path.isabs(value):
        return "/".join(value.split("/")[-2:])
    return str(value)


def _scores_by_step(run: _Run) -> list[_Line]:
    """Return the held-out scores along RL. Step 0 is the model that RL started with."""
    by_step = {line["step"]: line for line in run.evals}
    if run.steps and (run.evals or "rl" in run.scores):
        by_step[0] = run.scores.get("sft") or run.scores.get("base", {})
        by_step.setdefault(run.steps[-1]["step"], run.scores.get("rl", {}))
    return [scores | {"step": step} for step, scores in by_step.items() if scores]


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
    gain = "" if runs is baseline else _gain_over(baseline, runs)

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


def _gain_over(baseline: list[_Run], runs: list[_Run]) -> str:
    """Write by how much these runs beat the baseline after RL: in accuracy, or else in score."""
    has_score = all("score" in run.scores.get("rl", ()) for run in baseline + runs)
    finals = {"baseline": _final_episodes(baseline), "variant": _final_episodes(runs)}
    gain = stages.last_gain(finals, has_score, runs[0].settings["wrong_reward"])
    if gain is None:
        return ""
    form, factor = ("{:.3g}", 1) if gain["is_score"] else ("{:.1f}", 100)
    mean, low, high = (form.format(factor * one) for one in (gain["mean"], *gain["interval"]))
    bounds = f" ({low} to {high})" if low != high else ""  # "0.0 to 0.0" would claim too much
    measure = " in mean score" if gain["is_score"] else ""
    return f"{mean}{bounds}{measure} on {gain['problems']} problems"


def _final_episodes(runs: list[_Run]) -> list[Record]:
    return [episode for run in runs for episode in run.held_out.get("rl", ())]


def _read_run(folder: Path, name: str, shown_steps: Sequence[int]) -> _Run:
    """Read a run's folder, with the episodes of `shown_steps` or of its first and last step."""
    settings = read_json_object(folder / "config.json")
    if settings.get("script") != "train":
        raise ValueError(f"{folder} is not a run of train.py. Pass the folder that --out named.")
    steps = read_json_lines(folder / "metrics.jsonl")
    if steps and not shown_steps:
        shown_steps = [int(steps[0]["step"]), int(steps[-1]["step"])]
    sft = read_json_object(folder / "sft_held_out.json")
    held_out = {stage: read_heads(folder / f"episodes/eval-{stage}.jsonl") for stage in _STAGES}
    groups = {}
    for step in sorted(set(shown_steps)):
        groups[step] = read_groups(
            folder / f"episodes/step-{step:04d}.jsonl", settings["group_size"]
        )
    return _Run(
        name=name,
        settings=settings,
        steps=steps,
        evals=read_json_lines(folder / "evals.jsonl"),
        starts=read_json_lines(folder / "starts.jsonl"),
        scores=read_json_object(folder / "eval.json"),
        held_out={stage: heads for stage, heads in held_out.items() if heads},
        sft_steps=read_json_lines(folder / "sft_metrics.jsonl"),
        sft=sft,
        sft_findings=diagnose_sft(sft, settings),
        findings=_findings(steps, settings),
        groups=groups,
    )


def _findings(steps: list[_Line], settings: dict[str, Any]) -> dict[str, _Line]:
    """Diagnose the run after each of its steps. Note when each finding first and last held."""
    findings: dict[str, _Line] = {}
    for count, line in enumerate(steps, 1):
        for name, text in diagnose(steps[:count], settings).items():
            finding = findings.setdefault(name, {"first_step": line["step"]})
            finding |= {"last_step": line["step"], "text": text}
    return findings
