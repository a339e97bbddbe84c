"""DemyAgent's whole recipe on public word problems, scored on SVAMP.

    python experiments/svamp.py NAME --train svamp_python_sdp.json --test test.jsonl

    recipe    SFT on ReFT's programs, the filter, and RL
    untrained the recipe's model against the student as it comes, reasoning with no tool
    no-tool   the recipe with no tool, after SFT on a teacher's solutions
    tool      both of those with one teacher, and how far the first is ahead
    sft       a teacher's real against its stitched trajectories, with three seeds
    clip      --clip-high 0.2 against 0.315, with three seeds

docs/results.md gives the downloads. With --teacher, or with --train files that have no programs, a
teacher writes all trajectories.

Each prints a Markdown table. The same command resumes, and all share what is in one --out.
Other flags go to every run of the student. To choose settings, pass --dev and a new --name: the
scores then come from a part of the training sets, and SVAMP stays unseen.
"""

import argparse
import json
import re
import shutil
import sys
import time
from dataclasses import asdict, dataclass
from itertools import compress, pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
from launch import ROOT, draw, late_means, launch, print_table, read_rows
from programs import read_programs, run_programs

from nanotir.data import load_problems
from nanotir.files import write_json_lines
from nanotir.reporting.compare import (
    Scores,
    accuracy_by_problem,
    difference,
    mean_and_range,
    percent_with_interval,
)
from nanotir.reward import is_correct

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
STUDENT = "ibm-granite/granite-4.0-350m"
SMALL_STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for the comparisons, which take many runs

# All other settings are the demo's.
EPISODE = ["--max-response-tokens", 144, "--tool-timeout", 2, "--sampler", "transformers"]
COLLECT = ["--temperature", 0.5]
TRAIN = ["--save-every", 16]  # a checkpoint takes 4 GB
SFT = ["--sft-max-steps", "None", "--sft-batch", 16, *TRAIN]
FILTER = ["--k", 4]
BATCH = ["--problems-per-step", 8, "--group-size", 8, "--updates-per-step", 4]
RL = [*BATCH, "--clip-high", 0.315, *TRAIN]
# Adam's steps have the size of the learning rate, and Granite's weights are a tenth of SmolLM2's.
GRANITE_RATES = {"sft_lr": 1e-5, "lr": 2e-6}
OTHER_RATES = {"sft_lr": 1e-4, "lr": 1e-5}
DEV_PROBLEMS = 200  # in equal parts from the training sets
TEMPERATURES = {"temperature 1": 1, "greedy": 0}  # of the scores


@dataclass(frozen=True)
class Study:
    """Makes each file or folder that it is asked for, unless an earlier call has made it."""

    args: argparse.Namespace
    flags: list[str]  # for every run of the student

    def run(self, script: str, *flags: object, out: Path) -> None:
        started = time.monotonic()
        launch(script, "demo", *flags, "--out", out)
        print(f"{out} took {(time.monotonic() - started) / 60:.1f} minutes", flush=True)

    def curate(self, file: Path, *flags: object) -> Path:
        if not file.exists():
            self.run("curate.py", *flags, out=file)
        return file

    # The data, which all students share.

    def test(self) -> Path:
        """Return the first --test-rows problems of SVAMP."""
        file = self.args.out / "test.jsonl"
        if not file.exists():
            problems = load_problems(self.args.test)[: self.args.test_rows]
            write_json_lines(file, map(asdict, problems))
        return file

    def dev(self) -> Path:
        """Return the problems that settings are chosen on. Like SVAMP's, none is trained on."""
        quota = DEV_PROBLEMS // len(self.args.train)
        sources = [f"{source}={quota}" for source in self.args.train]
        flags = ["mix", *sources, "--eval-problems", self.test()]
        return self.curate(self.args.out / "dev.jsonl", *flags)

    def train(self) -> Path:
        """Return the other problems, shuffled, with no copy or rewording of a held-out one."""
        flags = ["mix", *self.args.train, "--eval-problems", self.test(), self.dev()]
        return self.curate(self.args.out / "train.jsonl", *flags)

    def held_out(self) -> Path:
        return self.dev() if self.args.dev else self.test()

    def trajectories(self) -> Path:
        """Return solutions with the tool to the first problems: the public ones, or a teacher's."""
        programs = read_programs(self.args.train)
        if self.args.teacher or not programs:
            return self.taught(tool=True)
        file = self.args.out / "programs.jsonl"
        if not file.exists():
            problems = load_problems(self.train())[: self.args.lessons]
            write_json_lines(file, run_programs(problems, programs))
        return file

    def taught(self, tool: bool) -> Path:
        """Return the teacher's right solutions to the first problems."""
        examples = "story_examples.jsonl" if tool else "story_examples_no_tool.jsonl"
        teacher = self.args.teacher or TEACHER
        flags = ["collect", "--model", teacher, "--examples", ROOT / "samples" / examples]
        flags += ["--problems", self.train(), "--limit", self.args.lessons, *COLLECT, *EPISODE]
        name = "taught.jsonl" if tool else "taught-no-tool.jsonl"
        return self.curate(self.args.out / name, *flags, tool_flag(tool))

    def candidates(self) -> Path:
        """Return the training problems that SFT has not had."""
        file = self.args.out / "candidates.jsonl"
        write_json_lines(file, read_rows(self.train())[self.args.lessons :])
        return file

    def real_and_stitched(self) -> dict[str, Path]:
        """Return two sets of trajectories, which one teacher wrote for the same problems."""
        flags = ["stitch", "--trajectories", self.taught(tool=False)]
        stitched = self.curate(self.args.out / "stitched.jsonl", *flags)
        by_question = {}
        for name, file in (("real", self.taught(tool=True)), ("stitched", stitched)):
            by_question[name] = {row["messages"][0]["content"]: row for row in read_rows(file)}
        shared = sorted(by_question["real"].keys() & by_question["stitched"].keys())
        print(f"{len(shared)} problems have both a real and a stitched trajectory")

        files = {}
        for name, rows in by_question.items():
            files[name] = self.args.out / f"{name}-shared.jsonl"
            write_json_lines(files[name], [rows[question] for question in shared])
        return files

    # The student's stages. Those that train return the folder of the new model.

    def folder(self, name: str) -> Path:
        return self.args.out / (self.args.name or Path(self.args.student).name) / name

    def sft(self, name: str, trajectories: Path, *more: object) -> Path:
        folder = self.folder(name)
        if not (folder / "sft").exists():
            flags = ["--model", self.args.student, "--trajectories", trajectories, *SFT, *EPISODE]
            flags += ["--eval-problems", self.test(), "--sft-lr", self.args.sft_lr]
            self.run("sft.py", *flags, *self.flags, *more, out=folder)
            shutil.rmtree(folder / "checkpoint", ignore_errors=True)  # gigabytes, of no more use
        return folder / "sft"

    def rl(self, name: str, start: Path, *more: object) -> Path:
        """Train on the problems that `start` solves in some samples, but not in all."""
        flags = ["filter", "--model", start, "--problems", self.candidates(), *FILTER, *EPISODE]
        flags += ["--limit", self.args.candidates, *self.flags]
        problems = self.curate(start.parent / "filtered.jsonl", *flags)

        folder = self.folder(name)
        has_ended = (folder / "model").exists()
        if not has_ended or len(read_rows(folder / "metrics.jsonl")) != self.args.steps:
            flags = ["--model", start, "--trajectories", "None", "--problems", problems]
            flags += ["--eval-problems", "None", "--steps", self.args.steps, "--lr", self.args.lr]
            self.run("train.py", *flags, *RL, *EPISODE, *more, *self.flags, out=folder)
        return folder / "model"

    def right(self, model: Path, temperature: int = 1) -> Scores:
        return accuracy_by_problem([self.episodes(model, temperature)])

    def episodes(self, model: Path, temperature: int = 1, seed: int = 0) -> Path:
        """Return the file with one episode of each held-out problem, and sample it if need be."""
        name = "dev" if self.args.dev else "test"
        folder = model.parent / f"{name}-temperature-{temperature}"
        scores = folder / "eval.json"
        if not scores.exists() or scores.stat().st_mtime < model.stat().st_mtime:
            shutil.rmtree(folder, ignore_errors=True)  # cut short, or from before more --steps
            flags = ["--model", model, "--problems", self.held_out(), *EPISODE, "--seed", seed]
            flags += ["--eval-temperature", temperature, *self.flags]
            self.run("evaluate.py", *flags, out=folder)
        return folder / "episodes" / "eval.jsonl"


def tool_flag(tool: bool) -> str:
    return "--tool" if tool else "--no-tool"


def train_student(study: Study, trajectories: Path, tool: bool) -> tuple[Path, Path]:
    """Return the model after SFT, and the model after RL."""
    suffix = "" if tool else "-no-tool"
    if trajectories.name == "taught.jsonl":  # `recipe` and `tool` may differ in their data
        suffix = "-taught"
    start = study.sft("sft" + suffix, trajectories, tool_flag(tool))
    study.right(start)  # a weak start should show before RL has taken its time
    return start, study.rl("rl" + suffix, start, tool_flag(tool))


def recipe(study: Study, tool: bool) -> None:
    trajectories = study.trajectories() if tool else study.taught(tool=False)
    start, trained = train_student(study, trajectories, tool)
    seen = [row["question"] for row in read_rows(study.train())]
    questions = [problem.question for problem in load_problems(study.held_out())]
    new = set(compress(questions, has_new_story(questions, seen)))
    parts = {f"all {len(questions)}": set(questions), f"{len(new)} new stories": new}

    rows = {}
    for title, temperature in TEMPERATURES.items():
        before, after = study.right(start, temperature), study.right(trained, temperature)
        for name, part in parts.items():
            cells = []
            for scores in (before, after, difference(after, before)):
                chosen = {problem: scores[problem] for problem in scores if problem[0] in part}
                cells.append(percent_with_interval(chosen) if chosen else "")
            rows[f"{title}, {name}"] = cells
    print_table(["SFT", "RL", "RL - SFT"], rows)


def trained_against_untrained(study: Study) -> None:
    """Print greedy scores. An untrained student seldom boxes, so its last number counts too."""
    folder = study.folder("untrained-dev" if study.args.dev else "untrained-test")
    if not (folder / "eval.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # cut short
        flags = ["--model", study.args.student, "--problems", study.held_out(), *EPISODE]
        flags += ["--no-tool", "--eval-temperature", 0, "--max-response-tokens", 512]
        study.run("evaluate.py", *flags, *study.flags, out=folder)
    boxed, lenient = folder / "episodes" / "eval.jsonl", folder / "last-number.jsonl"
    episodes = read_rows(boxed)
    for episode in episodes:
        episode["correct"] |= ends_on_answer(episode["response"], episode["answer"])
    write_json_lines(lenient, episodes)

    baseline = accuracy_by_problem([lenient])
    rows = {
        "untrained, boxed": [percent_with_interval(accuracy_by_problem([boxed])), ""],
        "untrained, last number": [percent_with_interval(baseline), ""],
    }
    models = train_student(study, study.trajectories(), tool=True)
    for stage, model in zip(("SFT", "RL"), models, strict=True):
        right = study.right(model, temperature=0)
        rows[stage] = [percent_with_interval(one) for one in (right, difference(right, baseline))]
    print_table(["greedy", "gain on the last number"], rows)


def ends_on_answer(reply: str, answer: str) -> bool:
    numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?", reply)
    return bool(numbers) and is_correct(rf"\boxed{{{numbers[-1]}}}", answer)


def tool_against_none(study: Study) -> None:
    students = [train_student(study, study.taught(tool), tool) for tool in (True, False)]
    stages = zip(*students, strict=True)
    rows = {}
    for stage, models in zip(("SFT", "RL"), stages, strict=True):
        for title, temperature in TEMPERATURES.items():
            with_tool, without = (study.right(model, temperature) for model in models)
            scores = (with_tool, without, difference(with_tool, without))
            rows[f"{stage}, {title}"] = [percent_with_interval(one) for one in scores]
    print_table(["tool", "no tool", "tool - no tool"], rows)


def has_new_story(questions: list[str], seen: list[str]) -> np.ndarray:
    """Say of each question whether its words, numbers aside, differ from those of all `seen`.

    SVAMP was made by varying ASDiv's problems. So a story can recur, with another answer.
    """

    def word_pairs(question: str) -> set[tuple[str, str]]:
        return set(pairwise(re.findall(r"[a-z]+", question.lower())))

    seen_pairs = [word_pairs(question) for question in seen]
    is_new = []
    for pairs in map(word_pairs, questions):
        shares_most = (len(pairs & old) > min(len(pairs), len(old)) / 2 for old in seen_pairs)
        is_new.append(not any(shares_most))
    return np.array(is_new)


def real_against_stitched(study: Study) -> None:
    arms = {}
    for name, trajectories in study.real_and_stitched().items():
        seeds = study.args.seeds
        arms[name] = [study.sft(f"{name}-{seed}", trajectories, "--seed", seed) for seed in seeds]
    print_scores(study, arms)


def clip(study: Study) -> None:
    start = study.sft("sft-for-clip", study.trajectories())
    arms: dict[str, list[Path]] = {"0.315": [], "0.2": []}
    for seed in study.args.seeds:  # the two runs of a seed draw the same problems
        for high, models in arms.items():
            flags = ["--clip-high", high, "--seed", seed]
            models.append(study.rl(f"clip-{high}-{seed}", start, *flags))
    print_scores(study, arms)

    runs = {high: [model.parent for model in models] for high, models in arms.items()}
    entropies = {high: [mean_and_range(late_means(runs[high], "entropy"))] for high in runs}
    print_table(["late entropy"], entropies)
    titles = {"accuracy": "accuracy", "entropy": "entropy", "clip_fraction": "clip fraction"}
    draw(runs, titles, study.folder("clip.png"))
    print(f"\nThe picture is in {study.folder('clip.png')}")


def print_scores(study: Study, arms: dict[str, list[Path]]) -> None:
    """Print each of two arms' accuracy, over seeds and over problems, and their difference."""
    rows = {}
    right = []
    for name, models in arms.items():
        pairs = zip(models, study.args.seeds, strict=True)
        files = [study.episodes(model, seed=seed) for model, seed in pairs]
        by_seed = [100 * fmean(accuracy_by_problem([file]).values()) for file in files]
        right.append(accuracy_by_problem(files))
        rows[name] = [mean_and_range(by_seed), percent_with_interval(right[-1])]
    rows[" - ".join(arms)] = ["", percent_with_interval(difference(*right))]
    print_table(["range over seeds", "interval over problems"], rows)


def check_same_study(study: Study) -> None:
    """Refuse to reuse what other settings have made, since finished stages are not run again."""
    args = study.args
    shared = ("train", "test", "test_rows", "teacher", "lessons")
    data = {name: getattr(args, name) for name in shared}
    student = {name: getattr(args, name) for name in ("student", "candidates", "sft_lr", "lr")}
    student["flags"] = study.flags
    for file, settings, remedy in (
        (args.out / "study.json", data, "--out"),
        (study.folder("study.json"), student, "--name"),
    ):
        if file.exists() and json.loads(file.read_text()) != settings:
            sys.exit(f"error: {file} holds other settings. Pass those, or a new {remedy}.")
        write_json_lines(file, [settings])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    names = ["recipe", "untrained", "no-tool", "tool", "sft", "clip"]
    parser.add_argument("experiment", choices=names)
    parser.add_argument("--train", nargs="+", required=True, help="ReFT's file, or any problems")
    parser.add_argument("--test", required=True, help="the file of SVAMP")
    parser.add_argument("--test-rows", type=int, default=700, help="how many of its 1,000 to score")
    parser.add_argument("--out", type=Path, default=Path("runs/svamp"))
    parser.add_argument("--dev", action="store_true", help="score on OUT/dev.jsonl, not on --test")
    parser.add_argument("--name", help="the student's folder in OUT; default: its model's name")
    parser.add_argument("--teacher", help=f"where one is needed, the default is {TEACHER}")
    parser.add_argument("--student", help=f"default: {STUDENT}; for sft and clip, the 135M")
    parser.add_argument("--lessons", type=int, default=480, help="problems for SFT")
    parser.add_argument("--candidates", type=int, default=360, help="problems for the filter")
    parser.add_argument("--steps", type=int, default=24, help="of RL")
    parser.add_argument("--sft-lr", type=float, help="the default depends on the student")
    parser.add_argument("--lr", type=float, help="of RL; so does this one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for sft and clip")
    args, flags = parser.parse_known_args()
    is_comparison = args.experiment in ("sft", "clip")
    args.student = args.student or (SMALL_STUDENT if is_comparison else STUDENT)
    rates = GRANITE_RATES if args.student == STUDENT else OTHER_RATES
    args.sft_lr = args.sft_lr or rates["sft_lr"]
    args.lr = args.lr or rates["lr"]

    study = Study(args, flags)
    study.train()  # a wrong path shows here, before it is recorded
    check_same_study(study)
    if args.experiment == "sft":
        real_against_stitched(study)
    elif args.experiment == "clip":
        clip(study)
    elif args.experiment == "untrained":
        trained_against_untrained(study)
    elif args.experiment == "tool":
        tool_against_none(study)
    else:
        recipe(study, tool=args.experiment == "recipe")


if __name__ == "__main__":
    main()
