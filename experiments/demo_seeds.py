"""Does RL beat SFT, and is it the reward that does it?

    python experiments/demo_seeds.py [--out runs/seeds] [--seeds 0 1 2] [--control-seeds 0]

Runs the demo with each seed. The control repeats RL from a seed's SFT model with the rewards
shuffled within each group. Finished runs are reused. Prints two Markdown tables: by seed,
and by kind of problem.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from evaluate import interval  # noqa: E402


def run(script: str, out: Path, last_file: str, *flags: object) -> Path:
    """Run a script into `out`, unless the last file that it writes is already there."""
    if not (out / last_file).exists():
        command = [sys.executable, ROOT / script, "--out", out, *flags]
        if status := subprocess.run(list(map(str, command))).returncode:
            sys.exit(status)
    return out / last_file


def right_by_problem(folder: Path, seed: int, with_control: bool) -> dict[str, np.ndarray]:
    demo, control = folder / f"seed-{seed}", folder / f"control-{seed}"
    run("train.py", demo, "episodes/eval-rl.jsonl", "--seed", seed)
    files = {stage: demo / f"episodes/eval-{stage}.jsonl" for stage in ("base", "sft", "rl")}
    if with_control:
        flags = ["--trajectories", "None", "--eval-problems", "None", "--shuffle-rewards"]
        model = run("train.py", control, "model", "--seed", seed, "--model", demo / "sft", *flags)
        files["control"] = run(
            "evaluate.py", control / "eval", "episodes/eval.jsonl", "--seed", seed, "--model", model
        )
    right = {
        stage: np.array([float(json.loads(line)["correct"]) for line in file.open()])
        for stage, file in files.items()
    }
    return right | {f"{stage} - sft": right[stage] - right["sft"] for stage in list(right)[2:]}


def cell(scores: np.ndarray) -> str:
    low, high = interval(scores.tolist())
    return f"{100 * scores.mean():.1f} ({100 * low:.1f} to {100 * high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--control-seeds", type=int, nargs="*", default=[0])
    args = parser.parse_args()
    runs = [right_by_problem(args.out, seed, seed in args.control_seeds) for seed in args.seeds]
    print("| |", " | ".join([*(f"seed {seed}" for seed in args.seeds), "mean"]), "|")
    print("|---" * (len(runs) + 2) + "|")
    for stage in max(runs, key=len):
        cells = [cell(right[stage]) if stage in right else "" for right in runs]
        in_all = all(stage in right for right in runs)
        mean = cell(np.mean([right[stage] for right in runs], axis=0)) if in_all else ""
        print(f"| {stage} |", " | ".join([*cells, mean]), "|")

    kinds = np.array([json.loads(line)["kind"] for line in (ROOT / "samples/test.jsonl").open()])
    print("\n| Kind | Episodes | Right after SFT | Right after RL |\n|---|---|---|---|")
    for kind in dict.fromkeys(kinds):
        sft, rl = (np.array([right[s][kinds == kind] for right in runs]) for s in ("sft", "rl"))
        print(f"| {kind} | {rl.size} | {sft.sum():.0f} | {rl.sum():.0f} |")


if __name__ == "__main__":
    main()
