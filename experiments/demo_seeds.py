"""Does RL beat SFT, and is it the reward that does it?

    python experiments/demo_seeds.py [--out runs/seeds] [--seeds 0 1 2] [--control-seeds 0]

Runs the demo with each seed. The control repeats RL from a seed's SFT model with the rewards
shuffled within each group. Finished runs are reused. Prints two Markdown tables: by seed,
and by kind of problem.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from launch import ROOT, percent_with_interval

from nanotir.files import read_json_lines


def run(script: str, out: Path, last_file: str, *flags: object) -> Path:
    """Run a script into `out`, unless the last file that it writes is already there."""
    if not (out / last_file).exists():
        command = [sys.executable, ROOT / script, "--out", out, *flags]
        status = subprocess.run([str(word) for word in command]).returncode
        if status:
            sys.exit(status)
    return out / last_file


def right_by_problem(folder: Path, seed: int, with_control: bool) -> dict[str, np.ndarray]:
    """Return each stage's score on each problem, and the later stages' gains over SFT."""
    demo = folder / f"seed-{seed}"
    control = folder / f"control-{seed}"
    run("train.py", demo, "episodes/eval-rl.jsonl", "--seed", seed, "--base-eval-limit", "None")
    files = {stage: demo / f"episodes/eval-{stage}.jsonl" for stage in ("base", "sft", "rl")}
    if with_control:
        flags = ["--trajectories", "None", "--eval-problems", "None", "--shuffle-rewards"]
        flags += ["--size", "demo"]  # the demo's budgets, although the model is named
        model = run("train.py", control, "model", "--seed", seed, "--model", demo / "sft", *flags)
        files["control"] = run(
            "evaluate.py", control / "eval", "episodes/eval.jsonl", "--seed", seed, "--model", model
        )

    right = {}
    for stage, file in files.items():
        right[stage] = np.array([float(episode["correct"]) for episode in read_json_lines(file)])
    for stage in ("rl", "control"):
        if stage in right:
            right[f"{stage} - sft"] = right[stage] - right["sft"]
    return right


def print_by_seed(runs: list[dict[str, np.ndarray]], seeds: list[int]) -> None:
    titles = [f"seed {seed}" for seed in seeds]
    print("| |", " | ".join([*titles, "mean"]), "|")
    print("|---" * (len(runs) + 2) + "|")
    stages = max(runs, key=len)  # a seed with a control has the most
    for stage in stages:
        cells = [percent_with_interval(right[stage]) if stage in right else "" for right in runs]
        mean = ""
        if all(stage in right for right in runs):
            mean = percent_with_interval(np.mean([right[stage] for right in runs], axis=0))
        print(f"| {stage} |", " | ".join([*cells, mean]), "|")


def print_by_kind(runs: list[dict[str, np.ndarray]]) -> None:
    problems = read_json_lines(ROOT / "samples/test.jsonl")
    kinds = np.array([problem["kind"] for problem in problems])
    print("\n| Kind | Episodes | Right after SFT | Right after RL |\n|---|---|---|---|")
    for kind in dict.fromkeys(kinds):  # each kind once, in the file's order
        is_of_kind = kinds == kind
        sft = np.array([right["sft"][is_of_kind] for right in runs])
        rl = np.array([right["rl"][is_of_kind] for right in runs])
        print(f"| {kind} | {rl.size} | {sft.sum():.0f} | {rl.sum():.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--control-seeds", type=int, nargs="*", default=[0])
    args = parser.parse_args()
    runs = [right_by_problem(args.out, seed, seed in args.control_seeds) for seed in args.seeds]
    print_by_seed(runs, args.seeds)
    print_by_kind(runs)


if __name__ == "__main__":
    main()
