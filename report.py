"""report.py: run folders to one HTML page, with curves, a diagnosis and episodes.

    python report.py RUN [RUN ...] [--steps N ...] [--out FILE.html]

A run may still be going on. The page has no script and loads nothing, and all that comes from a
run goes through `escape`: a model that writes HTML must not get to run it in your browser.

Imports: diagnose.py; matplotlib to draw.
"""

import argparse
import io
import json
import math
import os
import sys
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from diagnose import diagnose

_Line = dict[str, Any]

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
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #888888".split()
_GROUPS_SHOWN = 8
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>nanotir report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1200px; margin: auto; padding: 12px;
  color: #1a1a1a; background: white; overflow-wrap: anywhere }
.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)) }
img { width: 100% }
.wide { overflow-x: auto; font-size: 13px }
th, td { padding: 2px 7px 2px 0; text-align: left; white-space: nowrap }
details { margin: 4px 0; padding-left: 8px; border-left: 3px solid #ddd }
summary { cursor: pointer }
pre { white-space: pre-wrap; font-size: 13px }
.trained { background: #d7f0dc }
.masked { background: #eee; color: #555; font-style: italic }
.finding { background: #fff3d6; padding: 6px 10px }
</style>"""


@dataclass(frozen=True)
class _Run:
    folder: Path
    name: str
    colour: str
    settings: _Line
    steps: list[_Line]


def write_report(
    folders: Sequence[Path], out: Path | None = None, steps: Sequence[int] = ()
) -> Path:
    """Shows the episodes of `steps`; by default, of each run's first and last."""
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    root = os.path.commonpath([folder.parent for folder in folders])
    runs = [
        _read_run(folder, root, _COLOURS[n % len(_COLOURS)]) for n, folder in enumerate(folders)
    ]
    curves = "".join(_chart(runs, *curve) for curve in _CURVES.items())
    page = [
        _HEAD,
        "<h1>nanotir report</h1>",
        _overview(runs),
        f'<div class="curves">{curves}</div>',
    ]
    page += ["<h2>Diagnosis</h2>", *map(_diagnosis, runs), "<h2>Episodes</h2>"]
    page += ['<p><span class="trained">Trained on</span>: the model wrote it. ']
    page += ['<span class="masked">Masked</span>: the prompt, tool output and template.</p>']
    page += [_episodes(run, steps) for run in runs]

    out = out or folders[0] / ("report.html" if len(folders) == 1 else "compared.html")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("\n".join(page), encoding="utf-8", errors="replace")
    return out


def _read_run(folder: Path, root: str, colour: str) -> _Run:
    settings = _read(folder / "config.json")
    if not settings or settings[0].get("script") != "train":
        raise ValueError(f"{folder} is not a run of train.py. Pass the folder that --out named.")
    name = str(folder.relative_to(root))
    return _Run(folder, name, colour, settings[0], _read(folder / "metrics.jsonl"))


def _read(file: Path) -> list[_Line]:
    """The object in a .json file, or those in a .jsonl file, whose last line may be under way."""
    if not file.is_file():
        return []
    text = file.read_text(encoding="utf-8", errors="replace")
    lines, rows = text.split("\n") if file.suffix == ".jsonl" else [text, ""], list[_Line]()
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            if number < len(lines):
                raise ValueError(f"{file} is damaged from line {number} on. Mend it.") from None
    return rows


def _overview(runs: list[_Run]) -> str:
    """Each run's held-out scores, and the settings in which it differs from the first."""
    rows, differences = [], []
    for run in runs:
        scores = (_read(run.folder / "eval.json") or [{}])[0]
        cells = [_name(run), f"{len(run.steps)} of {escape(str(run.settings['steps']))}"]
        rows.append(cells + [_score(scores.get(stage)) for stage in ("base", "sft", "rl")])
        flags = [
            f"--{name.replace('_', '-')} {value}"
            for name, value in run.settings.items()
            if value != runs[0].settings.get(name) and name not in ("id", "out", "data", "versions")
        ]
        if flags:
            differences.append(f"<p>{_name(run)}: <code>{escape(' '.join(flags))}</code></p>")
    header = ["Run", "Steps", "Held out: base", "after SFT", "after RL"]
    return _table(header, rows) + "".join(differences)


def _score(scores: _Line | None) -> str:
    return "{:.0%} ({:.0%} to {:.0%})".format(scores["avg"], *scores["interval"]) if scores else ""


def _chart(runs: list[_Run], metric: str, title: str) -> str:
    from matplotlib.figure import Figure  # slow to import, and train.py needs it only at its end

    figure = Figure(figsize=(3.6, 2.4))
    axes = figure.add_axes((0.17, 0.19, 0.8, 0.68), title=title, xlabel="step")
    for run in runs:
        values = [curve_value(step, metric) for step in run.steps]
        style = ".-" if len(values) < 50 else "-"
        axes.plot([step["step"] for step in run.steps], values, style, color=run.colour)
        if metric == "accuracy" and (evals := _read(run.folder / "evals.jsonl")):
            axes.plot([e["step"] for e in evals], [e["avg"] for e in evals], "D", color=run.colour)
            axes.set_title("Accuracy; ◆ held out")
    axes.locator_params("x", integer=True, nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(svg := io.BytesIO(), format="svg")
    return (
        f'<img alt="{title}" src="data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}">'
    )


def curve_value(step: _Line, metric: str) -> float:
    """NaN leaves a gap in the curve, where there was nothing to average."""
    no_calls = metric == "tool_success" and not step["tool_calls"]
    return math.nan if step[metric] is None or no_calls else step[metric]


def _diagnosis(run: _Run) -> str:
    latest: dict[str, tuple[int, int, str]] = {}  # sign -> first step, last step, last finding
    for count, step in enumerate(run.steps, 1):
        for sign, finding in diagnose(run.steps[:count], run.settings).items():
            latest[sign] = latest.get(sign, [step["step"]])[0], step["step"], finding
    findings = [
        f'<p class="finding">{_name(run)}: <b>{sign}</b>, '
        + escape(f"first at step {first} and last at step {last}. {finding}")
        + "</p>"
        for sign, (first, last, finding) in latest.items()
    ]
    return "".join(findings) or f"<p>{_name(run)}: nothing found in {len(run.steps)} steps.</p>"


def _episodes(run: _Run, steps: Sequence[int]) -> str:
    page = []
    for step in sorted({*steps} or {int(line["step"]) for line in run.steps[:1] + run.steps[-1:]}):
        records = _read(run.folder / "episodes" / f"step-{step:04d}.jsonl")
        groups = islice(groupby(records, key=lambda record: record["group"]), _GROUPS_SHOWN)
        page.append(f"<h3>{_name(run)}, step {step}</h3>")
        page += [_group(list(group)) for _, group in groups] or ["<p>No episodes are saved.</p>"]
    return "\n".join(page)


def _group(episodes: list[_Line]) -> str:
    question, right = episodes[0]["question"], sum(episode["correct"] for episode in episodes)
    question = question if len(question) < 200 else question[:200] + "…"
    columns = ["advantage", "reward", *(name for name in episodes[0] if name.endswith("_reward"))]
    header = ["#", *(escape(name.removesuffix("_reward")) for name in columns)]
    rows = [[str(n), *(f"{e[name]:+.2f}" for name in columns)] for n, e in enumerate(episodes, 1)]
    body = f"<p>Gold answer: {escape(episodes[0]['answer'] or 'its tests pass')}</p>"
    body += _table(header, rows) + "".join(_episode(*own) for own in enumerate(episodes, 1))
    return _folded(f"{right} of {len(episodes)} right. {question}", body, is_open=False)


def _episode(number: int, episode: _Line) -> str:
    title = f"#{number}: {'right' if episode['correct'] else 'wrong'}, advantage "
    title += f"{episode['advantage']:+.2f}, calls {len(episode['calls'])}, stop: {episode['stop']}"
    kinds = ["masked", "trained" if episode["trained"] else "masked"]  # see --mask-void
    spans = [f'<span class="{kinds[own]}">{escape(text)}</span>' for own, text in episode["pieces"]]
    return _folded(title, f"<pre>{''.join(spans)}</pre>", is_open=number == 1)


def _folded(title: str, body: str, is_open: bool) -> str:
    return f"<details{' open' * is_open}><summary>{escape(title)}</summary>{body}</details>"


def _name(run: _Run) -> str:
    return f'<b style="color: {run.colour}">● {escape(run.name)}</b>'


def _table(header: list[str], rows: list[list[str]]) -> str:
    """The cells are HTML."""
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _main() -> None:
    parser = argparse.ArgumentParser(description="Make a page of one or more runs of train.py.")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN")
    add("--steps", nargs="+", type=int, default=(), help="whose episodes (default: first and last)")
    add("--out", type=Path, help="default: report.html in the first run; compared.html for several")
    args = parser.parse_args()
    try:
        if args.out and args.out.suffix != ".html":
            raise ValueError(f"--out {args.out} would be overwritten. Pass a name ending in .html.")
        print(f"Saved in {write_report(args.runs, args.out, args.steps)}")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (KeyError, TypeError, AttributeError) as error:
        sys.exit(
            f"error: a run's files are not as train.py writes them ({error!r}). Undo any edit."
        )


if __name__ == "__main__":
    _main()
