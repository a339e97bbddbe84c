"""What the papers' experiments share: start a script at some size, and show the results."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from nanotir.files import read_json_lines  # noqa: E402
from nanotir.reporting import compare  # noqa: E402


def launch(script: str, size: str, *flags: object) -> None:
    """Run a script, on 8 GPUs at paper size and otherwise in one process. Exit if it fails."""
    command = [ROOT / script, *flags]
    if size == "paper":
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "900")  # seconds to wait for a save
        launcher = ["-m", "accelerate.commands.launch", "--config_file"]
        command = [*launcher, ROOT / "accelerate_8gpu.yaml", *command]
    else:
        command += ["--size", size]
    _run_to_its_end(command)


def run_once(script: str, *flags: object, out: Path, writes_last: str = "") -> Path:
    """Run a script with this --out, unless it has finished. Return what it writes last."""
    if not (out / writes_last).exists():
        started = time.monotonic()
        _run_to_its_end([ROOT / script, *flags, "--out", out])
        print(f"{out} took {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
    return out / writes_last


def evaluate(model: Path | str, *flags: object, out: Path) -> Path:
    """Score a model, unless that has been done. Return the file of its episodes."""
    if not (out / "eval.json").exists():
        shutil.rmtree(out, ignore_errors=True)  # an evaluation that was cut short
    run_once("evaluate.py", "--model", model, *flags, out=out, writes_last="eval.json")
    return out / "episodes" / "eval.jsonl"


def _run_to_its_end(arguments: list[object]) -> None:
    """Run Python, and exit if it fails. Pass a stop on to it, and wait for its save.

    Left to itself, `subprocess.run` kills its child a quarter of a second after Ctrl-C.
    """
    stops = []
    others = psutil.Process().children()

    def pass_on(number: int, _frame: object) -> None:
        stops.append(number)
        for child in psutil.Process().children():
            if child not in others:
                child.terminate()  # never SIGINT, which would count as a second Ctrl-C

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        status = subprocess.run([sys.executable, *map(str, arguments)]).returncode
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if stops or status:
        sys.exit(128 + stops[0] if stops else status)


def read_rows(file: Path) -> list[dict[str, Any]]:
    return read_json_lines(file)


def print_table(titles: list[str], rows: dict[str, list[str]]) -> None:
    """Print a Markdown table whose first column names the rows."""
    print(f"\n| | {' | '.join(titles)} |")
    print("|---" * (len(titles) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def late_means(folders: list[Path], metric: str) -> list[float]:
    """Return each run's mean of a metric over the last quarter of the steps."""
    values = compare.curves([read_rows(folder / "metrics.jsonl") for folder in folders], metric)
    return values[:, 3 * values.shape[1] // 4 :].mean(axis=1).filled(math.nan).tolist()


def print_by_kind(problems: Path, before: compare.Scores, after: compare.Scores) -> None:
    """Print the accuracy after SFT and after RL, for each "kind" of problem in a file."""
    kind_of = {row["question"]: row["kind"] for row in read_rows(problems)}
    rows = {}
    for kind in dict.fromkeys(kind_of.values()):
        chosen = [problem for problem in after if kind_of[problem[0]] == kind]
        if chosen:
            means = [fmean(scores[problem] for problem in chosen) for scores in (before, after)]
            rows[kind] = [str(len(chosen)), *(f"{mean:.0%}" for mean in means)]
    print_table(["Problems", "After SFT", "After RL"], rows)


def print_stages(run: Path) -> dict[str, compare.Scores]:
    """Print a run's held-out accuracy at each stage, with the gain. Return it by problem."""
    right: dict[str, compare.Scores] = {}
    rows = {}
    before = None
    for stage in ("base", "sft", "rl"):
        right[stage] = scores = compare.accuracy_by_problem([run / f"episodes/eval-{stage}.jsonl"])
        gain = compare.percent_with_interval(compare.difference(scores, before)) if before else ""
        rows[stage] = [compare.percent_with_interval(scores), gain]
        before = scores
    print_table(["Accuracy (%)", "Gain, paired by problem"], rows)
    return right


def draw(arms: dict[str, list[Path]], titles: dict[str, str], file: Path) -> None:
    """Draw a chart for each metric. A line is the mean of an arm's runs, and a band their range."""
    rows = math.ceil(len(titles) / 3)
    columns = min(3, len(titles))
    figure = Figure(figsize=(3 * columns, 2.5 * rows), layout="constrained")
    for number, (metric, title) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
        for name, folders in arms.items():
            runs = [read_rows(folder / "metrics.jsonl") for folder in folders]
            compare.draw(axes, runs, metric, label=name)
    if len(arms) > 1:
        figure.axes[0].legend(fontsize="small")
    figure.savefig(file, dpi=90)
