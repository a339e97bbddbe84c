"""What the papers' experiments share: start a script at some size, and draw runs' curves."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from report import curve_value  # noqa: E402


def launch(script: str, size: str, *flags: object) -> None:
    """At paper size on 8 GPUs, and otherwise in one process. If it fails, so do we."""
    command = [ROOT / script, *flags]
    if size == "paper":
        launcher = ["-m", "accelerate.commands.launch", "--config_file"]
        command = [*launcher, ROOT / "accelerate_8gpu.yaml", *command]
    else:
        command += ["--size", size]
    if status := subprocess.run([sys.executable, *map(str, command)]).returncode:
        sys.exit(status)


def read_rows(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().splitlines()))


def curves(folders: list[Path], metric: str) -> np.ndarray:
    """(runs, steps)"""
    runs = [read_rows(folder / "metrics.jsonl") for folder in folders]
    return np.array([[curve_value(step, metric) for step in steps] for steps in runs])


def draw(arms: dict[str, list[Path]], titles: dict[str, str], file: Path) -> None:
    """A chart for each metric. A line is the mean of an arm's runs, and its band is their range."""
    rows, columns = math.ceil(len(titles) / 3), min(3, len(titles))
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
