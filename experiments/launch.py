"""What the papers' experiments share: start a script at some size, and show the results."""

import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from nanotir.files import read_json_lines  # noqa: E402
from nanotir.reporting.page import curve_value  # noqa: E402
from nanotir.rl.evaluation import interval  # noqa: E402


def launch(script: str, size: str, *flags: object) -> None:
    """Run a script, on 8 GPUs at paper size and otherwise in one process. Exit if it fails."""
    command = [ROOT / script, *flags]
    if size == "paper":
        launcher = ["-m", "accelerate.commands.launch", "--config_file"]
        command = [*launcher, ROOT / "accelerate_8gpu.yaml", *command]
    else:
        command += ["--size", size]
    status = subprocess.run([sys.executable, *map(str, command)]).returncode
    if status:
        sys.exit(status)


def read_rows(file: Path) -> list[dict[str, Any]]:
    return read_json_lines(file)


def percent_with_interval(scores: np.ndarray) -> str:
    """Write the mean of a score for each problem, in percent, with its 95% interval."""
    low, high = interval(scores.tolist())
    return f"{100 * scores.mean():.1f} ({100 * low:.1f} to {100 * high:.1f})"


def print_table(titles: list[str], rows: dict[str, list[str]]) -> None:
    """Print a Markdown table whose first column names the rows."""
    print(f"\n| | {' | '.join(titles)} |")
    print("|---" * (len(titles) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def curves(folders: list[Path], metric: str) -> np.ndarray:
    """Return a metric at each step of each run, in the shape (runs, steps)."""
    values = []
    for folder in folders:
        steps = read_rows(folder / "metrics.jsonl")
        values.append([curve_value(step, metric) for step in steps])
    return np.array(values)


def draw(arms: dict[str, list[Path]], titles: dict[str, str], file: Path) -> None:
    """Draw a chart for each metric. A line is the mean of an arm's runs, and a band their range."""
    rows = math.ceil(len(titles) / 3)
    columns = min(3, len(titles))
    figure = Figure(figsize=(3 * columns, 2.5 * rows), layout="constrained")
    for number, (metric, title) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
        for name, folders in arms.items():
            values = curves(folders, metric)
            steps = range(1, values.shape[1] + 1)
            axes.plot(steps, values.mean(0), ".-", label=name)
            axes.fill_between(steps, values.min(0), values.max(0), alpha=0.15)
        axes.locator_params("x", integer=True)
    if len(arms) > 1:
        figure.axes[0].legend(fontsize="small")
    figure.savefig(file, dpi=90)
