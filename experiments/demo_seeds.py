"""Does RL beat SFT, and is it the reward that does it?

    python experiments/demo_seeds.py [--out runs/seeds] [--seeds 0 1 2] [--control-seeds 0]

Runs the demo with each seed, and scores its models with greedy decoding too. The control repeats RL
from a seed's SFT model with the rewards shuffled within each group. Finished runs are reused.
Prints three Markdown tables: by seed, by kind of problem, and what follows a failed call. Draws
the training curves into OUT/demo.png.
"""

import argparse
from pathlib import Path

from launch import ROOT, draw, evaluate, print_by_kind, print_table, read_rows, run_once

from nanotir.reporting.compare import accuracy_by_problem, difference, percent_with_interval

CURVES = {"accuracy": "training accuracy", "reward": "reward", "entropy": "entropy"}
GAINS = [("rl", "sft"), ("greedy rl", "greedy sft"), ("control", "sft")]


def demo(folder: Path, seed: int) -> Path:
    """Run the demo, unless that has been done, and return its run folder."""
    out = folder / f"seed-{seed}"
    run_once("train.py", "--seed", seed, out=out, writes_last="episodes/eval-rl.jsonl")
    return out


def repeat_rl(start: Path, seed: int, *flags: object, out: Path) -> Path:
    """Run the demo's RL from an SFT model, with more flags. Return the held-out episodes' file."""
    flags = ("--model", start, "--trajectories", "None", "--eval-problems", "None", *flags)
    flags += ("--size", "demo")  # the demo's data and budgets, although the model is named
    model = run_once("train.py", *flags, "--seed", seed, out=out, writes_last="model")
    return evaluate(model, "--seed", seed, out=out / "eval")


def episode_files(folder: Path, seed: int, with_control: bool) -> dict[str, Path]:
    """Return the file of each stage's held-out episodes."""
    run = demo(folder, seed)
    files = {stage: run / f"episodes/eval-{stage}.jsonl" for stage in ("sft", "rl")}
    for stage, model in (("sft", run / "sft"), ("rl", run / "model")):
        out = folder / f"greedy-{stage}-{seed}"
        files[f"greedy {stage}"] = evaluate(model, "--eval-temperature", 0, out=out)
    if with_control:
        out = folder / f"control-{seed}"
        files["control"] = repeat_rl(run / "sft", seed, "--shuffle-rewards", out=out)
    return files


def column(runs: list[dict[str, Path]]) -> dict[str, str]:
    """Return the scores of the stages that all these runs have, and the gains over SFT."""
    stages = [stage for stage in runs[0] if all(stage in files for files in runs)]
    right = {stage: accuracy_by_problem(files[stage] for files in runs) for stage in stages}
    for after, before in GAINS:
        if after in right:
            right[f"{after} - {before}"] = difference(right[after], right[before])
    return {name: percent_with_interval(scores) for name, scores in right.items()}


def print_recoveries(arms: dict[str, list[Path]]) -> None:
    """Print what follows a failed first call, in each arm's files of episodes."""
    counts = {name: recoveries(files) for name, files in arms.items()}
    print_table(["Episodes", "First call failed", "Called again", "Then right"], counts)


def recoveries(files: list[Path]) -> list[str]:
    """Count the episodes, those whose first call failed, those that retried, and those right."""
    episodes = [episode for file in files for episode in read_rows(file)]
    failed = [episode for episode in episodes if episode["calls"] and not episode["calls"][0]["ok"]]
    retried = [episode for episode in failed if len(episode["calls"]) > 1]
    right = [episode for episode in retried if episode["correct"]]
    return [str(len(chosen)) for chosen in (episodes, failed, retried, right)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--control-seeds", type=int, nargs="*", default=[0])
    args = parser.parse_args()
    runs = [episode_files(args.out, seed, seed in args.control_seeds) for seed in args.seeds]
    columns = [*(column([files]) for files in runs), column(runs)]
    rows = {name: [cells.get(name, "") for cells in columns] for name in max(columns, key=len)}
    print_table([*(f"seed {seed}" for seed in args.seeds), "mean"], rows)
    sft, rl = (accuracy_by_problem(files[stage] for files in runs) for stage in ("sft", "rl"))
    print_by_kind(ROOT / "samples/test.jsonl", sft, rl)
    print_recoveries({stage: [files[stage] for files in runs] for stage in ("sft", "rl")})
    demos = [args.out / f"seed-{seed}" for seed in args.seeds]
    draw({"demo": demos}, CURVES, args.out / "demo.png")


if __name__ == "__main__":
    main()
