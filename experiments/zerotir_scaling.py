"""Does a base model take up the tool by itself, and does a larger call budget help?

    python experiments/zerotir_scaling.py [--size demo|smoke|paper] [--out DIR] [flags of train.py]

Trains `zerotir-reinforce` with N_max of 0, 1 and 4, and `zerorl`. Prints a Markdown table, and
draws the curves into DIR/curves.png. The same command resumes. At paper size it launches 8 GPUs.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
RUNS = {f"calls-{n}": ["--recipe", "zerotir-reinforce", "--max-calls", str(n)] for n in (4, 1, 0)}
RUNS["zerorl"] = ["--recipe", "zerorl"]
CURVES = {
    "accuracy": "accuracy",
    "code_ratio": "share of episodes with a call",
    "tool_success": "share of calls that ran",
    "accuracy_with_code": "accuracy with a call",
    "accuracy_without_code": "accuracy without one",
    "response_tokens": "response tokens",
}


def train(folder: Path, size: str, flags: list[str]) -> None:
    command: list[Any] = [ROOT / "train.py", "--out", folder, *flags]
    if size == "paper":
        launcher = ["-m", "accelerate.commands.launch", "--config_file"]
        command = [*launcher, ROOT / "accelerate_8gpu.yaml", *command]
    else:
        command += ["--size", size]
    if status := subprocess.run([sys.executable, *command]).returncode:
        sys.exit(status)


def draw(steps: dict[str, list[dict[str, Any]]], file: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(2, 3).flat, CURVES.items(), strict=True):
        for name, lines in steps.items():
            if metric == "tool_success":
                lines = [line for line in lines if line["tool_calls"]]
            values = [math.nan if line[metric] is None else line[metric] for line in lines]
            axes.plot([line["step"] for line in lines], values, ".-", label=name)
        axes.set(title=title, xlabel="step")
        axes.set_ylim((0, None) if metric == "response_tokens" else (-0.03, 1.03))
    figure.axes[2].legend(*figure.axes[0].get_legend_handles_labels())
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=["demo", "smoke", "paper"], default="demo")
    parser.add_argument("--out", type=Path, default=Path("runs/zerotir"))
    args, flags = parser.parse_known_args()
    for name, own in RUNS.items():
        train(args.out / name, args.size, own + flags)

    files = {name: args.out / name / "metrics.jsonl" for name in RUNS}
    steps = {name: list(map(json.loads, file.open())) for name, file in files.items()}
    draw(steps, args.out / "curves.png")
    print("| Run | Stage | Right, held out | With a call | Calls | Tokens |\n" + "|---" * 6 + "|")
    for name in RUNS:
        for stage, row in json.loads((args.out / name / "eval.json").read_text()).items():
            right = "{:.0%} ({:.0%} to {:.0%})".format(row["avg"], *row["interval"])
            use = "{code_ratio:.0%} | {tool_calls:.2f} | {response_tokens:.0f}".format(**row)
            print(f"| {name} | {stage} | {right} | {use} |")


if __name__ == "__main__":
    main()
