"""DemyAgent's six experiments, at the paper's size.

    python experiments/demyagent.py NAME --size paper|smoke [--seeds N ...] [--out DIR]

    sft          real against stitched trajectories
    clip         --clip-high 0.2, 0.28, 0.315 and 0.35
    algorithms   GRPO-T, GRPO-TCR and GRPO-SCR
    mix          diverse problems against those of one source
    filter       with and without the model-aware filter
    tool-use     tool success against calls and thinking length, in the runs of `algorithms`

Each prints a Markdown table, and draws DIR/NAME.png. The same command resumes, and experiments with
one DIR share their runs. Other flags go to every run. At paper size it launches 8 GPUs. Smoke size
only checks that an experiment runs. For what a laptop can decide, see findings.py.
"""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from launch import ROOT, draw, late_means, launch, print_table, read_rows
from matplotlib.figure import Figure

from nanotir.files import write_json_lines
from nanotir.reporting.compare import mean_and_range

SAMPLES = ROOT / "samples"
ARITHMETIC = SAMPLES / "arithmetic_train.jsonl"
HELD_OUT = SAMPLES / "arithmetic_test.jsonl"
TITLES = {
    "accuracy": "accuracy",
    "reward": "reward",
    "entropy": "entropy",
    "clip_fraction": "clip fraction",
    "zero_variance_groups": "groups without signal",
    "tool_success": "calls that ran",
    "tool_calls": "calls per episode",
    "tokens_per_turn": "tokens per turn",
}
Arms = dict[str, list[Path]]  # each arm's run folders, one for each seed


@dataclass(frozen=True)
class Lab:
    """The folder and settings that the runs of an experiment share."""

    out: Path
    size: str
    seeds: list[int]
    flags: list[str]

    def run(self, script: str, *extra_flags: object) -> None:
        """Run a script with the shared flags, and then `extra_flags`."""
        flags = self.flags
        if self.size != "paper":
            flags = ["--problems", str(ARITHMETIC), "--eval-problems", str(HELD_OUT), *flags]
        if script != "train.py":  # sft.py refuses RL's flags; evaluate.py would score its problems
            parser = argparse.ArgumentParser(allow_abbrev=False)
            parser.add_argument("--steps", "--lr", "--problems")
            _, flags = parser.parse_known_args(flags)
        launch(script, self.size, "--recipe", "grpo-tcr", *flags, *extra_flags)

    def score(self, model: Path, seed: int, *extra_flags: object) -> None:
        """Evaluate a model on the held-out problems, unless that has been done."""
        scores = model.parent / "scores"
        if not (scores / "eval.json").exists():
            shutil.rmtree(scores, ignore_errors=True)  # an evaluation that was cut short
            self.run("evaluate.py", "--model", model, "--seed", seed, "--out", scores, *extra_flags)

    def sft(self, name: str, seed: int, *extra_flags: object) -> Path:
        """Return the folder of an SFT model, and train it first if it is missing."""
        folder = self.out / f"sft-{name}-{seed}"
        if not (folder / "sft").exists():
            self.run("sft.py", "--seed", seed, "--out", folder, *extra_flags)
        return folder / "sft"

    def rl(self, name: str, *extra_flags: object, model: str | None = None) -> list[Path]:
        """Train and score a run for each seed, and return their folders."""
        # All runs start from one SFT model, and those with one seed draw the same problems.
        start = self.sft("weak", 0, "--model", model) if model else self.sft("start", 0)
        self.score(start, 0)
        flags = ["--model", start, "--trajectories", "None"]
        if self.size != "paper":  # or each run would score the start again
            flags += ["--eval-problems", "None"]
        folders = [self.out / f"{name}-{seed}" for seed in self.seeds]
        for seed, folder in zip(self.seeds, folders, strict=True):
            self.run("train.py", *flags, "--seed", seed, "--out", folder, *extra_flags)
            self.score(folder / "model", seed)
        return folders

    def save(self, name: str, rows: list[dict[str, Any]]) -> Path:
        write_json_lines(self.out / name, rows)
        return self.out / name


def sft(lab: Lab) -> Arms:
    data: dict[str, object] = {
        "real": "Gen-Verse/Open-AgentRL-SFT-3K",
        "stitched": "JoeYing/ReTool-SFT",
    }
    score_flags: list[object] = []
    if lab.size != "paper":
        data.update(_sample_trajectories(lab))
        score_flags += ["--k", 4]

    arms: Arms = {name: [] for name in data}
    for seed in lab.seeds:
        for name, source in data.items():
            model = lab.sft(name, seed, "--trajectories", source)
            lab.score(model, seed, *score_flags)
            arms[name].append(model.parent)
    return arms


def _sample_trajectories(lab: Lab) -> dict[str, Path]:
    """Save real and stitched trajectories that solve the same problems, and return their files."""
    stitched_file = lab.out / "stitched.jsonl"
    if not stitched_file.exists():
        solutions = SAMPLES / "solutions.jsonl"
        launch("curate.py", lab.size, "stitch", "--trajectories", solutions, "--out", stitched_file)
    real = read_rows(SAMPLES / "trajectories.jsonl")
    stitched = read_rows(stitched_file)
    shared = {_question(row) for row in real} & {_question(row) for row in stitched}

    files = {}
    for name, rows in (("real", real), ("stitched", stitched)):
        kept = [row for row in rows if _question(row) in shared]
        files[name] = lab.save(f"{name}-shared.jsonl", kept)
    return files


def _question(trajectory: dict[str, Any]) -> str:
    return trajectory["messages"][0]["content"]


def clip(lab: Lab) -> Arms:
    names = {"0.2": "clip-0.2", "0.28": "grpo-tcr", "0.315": "clip-0.315", "0.35": "clip-0.35"}
    return {high: lab.rl(name, "--clip-high", high) for high, name in names.items()}


def algorithms(lab: Lab) -> Arms:
    return {name: lab.rl(name, "--recipe", name) for name in ("grpo-t", "grpo-tcr", "grpo-scr")}


def mix(lab: Lab) -> Arms:
    if lab.size == "paper":
        maths = "BytedTsinghua-SIA/DAPO-Math-17k"
        return {"diverse": lab.rl("grpo-tcr"), "single": lab.rl("single", "--problems", maths)}
    both = lab.save("diverse.jsonl", read_rows(ARITHMETIC) + read_rows(SAMPLES / "train.jsonl"))
    return {"diverse": lab.rl("diverse", "--problems", both), "single": lab.rl("grpo-tcr")}


def model_aware_filter(lab: Lab) -> Arms:
    weak = None
    few: list[object] = []
    if lab.size == "paper":
        weak = "Qwen/Qwen2.5-7B-Instruct"
    else:
        # As for the paper's weak model, many problems are out of reach: these need a loop.
        loops = [row for row in read_rows(SAMPLES / "train.jsonl") if row["kind"] == "square_sum"]
        few = ["--problems", lab.save("few.jsonl", read_rows(ARITHMETIC)[:6] + loops[:6])]
    return {
        "all": lab.rl("unfiltered", *few, model=weak),
        "filtered": lab.rl("filtered", *few, "--filter-k", 8, model=weak),
    }


EXPERIMENTS = {  # how to run it, and the metrics to show
    "sft": (sft, ""),
    "clip": (clip, "accuracy entropy clip_fraction"),
    "algorithms": (algorithms, "accuracy entropy clip_fraction"),
    "mix": (mix, "accuracy entropy zero_variance_groups"),
    "filter": (model_aware_filter, "accuracy reward zero_variance_groups"),
    "tool-use": (algorithms, "tool_success tool_calls tokens_per_turn"),
}


def read_scores(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "scores" / "eval.json").read_text())


def results(folders: list[Path], metrics: list[str]) -> dict[str, list[float]]:
    """Return the held-out scores in percent, and each metric's late mean, a value for each seed."""
    scores = [read_scores(folder) for folder in folders]
    table = {}
    if not metrics:
        k = scores[0]["k"]
        for name in ("avg", "pass", "maj"):
            table[f"{name}@{k}"] = [100 * score[name] for score in scores]
        return table

    settings = json.loads((folders[0] / "config.json").read_text())
    start = Path(settings["model"]).parent
    table["held out, before"] = [100 * read_scores(start)["avg"]]
    table["held out, after"] = [100 * score["avg"] for score in scores]
    for metric in metrics:
        table[TITLES[metric]] = late_means(folders, metric)
    return table


def draw_scores(table: dict[str, dict[str, list[float]]], file: Path) -> None:
    figure = Figure(figsize=(9, 2.5), layout="constrained")
    for axes, score in zip(figure.subplots(1, 3, sharey=True), table["real"], strict=True):
        for name, row in table.items():
            by_seed = row[score]
            axes.bar(name, np.mean(by_seed))
            axes.plot([name] * len(by_seed), by_seed, "k.")  # a dot for each seed
        axes.set_title(f"{score}, %")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("--size", choices=["paper", "smoke"], required=True)
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 0; for sft and clip 0 1 2")
    parser.add_argument("--out", type=Path, help="default: runs/demyagent-SIZE")
    args, flags = parser.parse_known_args()
    if args.name == "sft" and any(flag.startswith("--trajectories") for flag in flags):
        parser.error("sft compares its own two sets of trajectories. Leave out --trajectories.")
    default_seeds = [0, 1, 2] if args.name in ("sft", "clip") else [0]
    default_out = Path(f"runs/demyagent-{args.size}")
    lab = Lab(
        out=args.out or default_out, size=args.size, seeds=args.seeds or default_seeds, flags=flags
    )
    lab.out.mkdir(parents=True, exist_ok=True)

    experiment, shown = EXPERIMENTS[args.name]
    arms = experiment(lab)
    metrics = shown.split()
    picture = lab.out / f"{args.name}.png"
    table = {name: results(folders, metrics) for name, folders in arms.items()}
    if metrics:
        draw(arms, {metric: TITLES[metric] for metric in metrics}, picture)
    else:
        draw_scores(table, picture)

    first_row = next(iter(table.values()))
    cells = {name: list(map(mean_and_range, row.values())) for name, row in table.items()}
    print_table(list(first_row), cells)
    print(f"\nThe picture is in {picture}")


if __name__ == "__main__":
    main()
