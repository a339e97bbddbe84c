"""DemyAgent's stages on public word problems: train on GSM8K, and score on GSM-Hard.

    python experiments/gsm_hard.py --train train.jsonl --test gsm_hard.jsonl gsm8k_test.jsonl

    mix       drop the problems that are near a test problem, and set some aside for tuning
    collect   the model solves problems with examples in its prompt, and the right episodes are kept
    SFT       on those trajectories, up to half of which have a large number put in
    filter    keep the other problems that the SFT model solves only sometimes
    RL        on those problems

It ends with a table of greedy scores for each --test file. docs/results.md gives the downloads, and
any other problem files will do. The same command resumes. Other flags go to every stage that runs
the model, and win over the settings below. To choose settings, pass --dev, which scores the tuning
problems and no test problem.
"""

import argparse
import json
import random
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from launch import ROOT, evaluate, print_table, read_rows, run_once
from more_digits import with_large_number

from nanotir.files import write_json_lines
from nanotir.reporting.compare import (
    Scores,
    accuracy_by_problem,
    difference,
    mean_by_problem,
    percent_with_interval,
)
from nanotir.reward import is_correct
from nanotir.sandbox import Sandbox

# All other settings are the defaults. The learning rates follow the model.
EPISODE = ["--max-response-tokens", 320, "--max-calls", 2, "--tool-timeout", 2]
EXAMPLES = ["--examples", ROOT / "samples/gsm_examples.jsonl", "--max-prompt-tokens", 1024]
PROSE = ["--no-tool", "--max-response-tokens", 512]
SAMPLING = ["--temperature", 0.7]
SAVES = ["--save-every", "None", "--save-minutes", 10]  # a checkpoint takes 4 GB


def split(args: argparse.Namespace) -> tuple[Path, Path]:
    """Return the training problems, shuffled, and the tuning problems. No two sets overlap."""
    quotas = [f"{source}={args.dev_problems // len(args.train)}" for source in args.train]
    held_out = ["--eval-problems", *args.test]
    dev = run_once("curate.py", "mix", *quotas, *held_out, out=args.out / "dev.jsonl")
    train = run_once("curate.py", "mix", *args.train, *held_out, dev, out=args.out / "train.jsonl")
    return train, dev


def fine_tune(problems: Path, args: argparse.Namespace, flags: list[Any]) -> Path:
    """Collect the model's own right episodes on the first problems, and return the SFT model."""
    flags = ["--model", args.model, *EPISODE, *flags]
    collect = ["collect", "--problems", problems, "--limit", args.collect, "--temperature", 0.3]
    collected = run_once("curate.py", *collect, *EXAMPLES, *flags, out=args.out / "collected.jsonl")

    trajectories = args.out / "trajectories.jsonl"
    if not trajectories.exists():
        rows, rng = read_rows(collected), random.Random(0)
        with Sandbox() as sandbox:
            rows[1::2] = [with_large_number(row, sandbox, rng) or row for row in rows[1::2]]
        write_json_lines(trajectories, rows)

    # sft.py scores nothing. It reads the test sets only to drop any trajectory that is near one.
    sft = ["--trajectories", trajectories, "--eval-problems", *args.test, *SAVES]
    model = run_once("sft.py", *sft, *flags, out=args.out / "sft", writes_last="sft")
    shutil.rmtree(model.parent / "checkpoint", ignore_errors=True)  # gigabytes, of no more use
    return model


def reinforce(start: Path, problems: Path, args: argparse.Namespace, flags: list[Any]) -> Path:
    """Filter the problems that SFT has not had, and return the model after RL on those kept."""
    candidates = args.out / "candidates.jsonl"
    write_json_lines(candidates, read_rows(problems)[args.collect :][: args.candidates])
    flags = ["--model", start, *EPISODE, *SAMPLING, *flags]
    sweep = ["filter", "--problems", candidates, "--k", 4]
    kept = run_once("curate.py", *sweep, *flags, out=args.out / "filtered.jsonl")

    rl = ["--trajectories", "None", "--problems", kept, "--eval-problems", "None", *SAVES]
    rl += ["--steps", args.steps, "--tool-bonus", 0]  # this model calls the tool already
    return run_once("train.py", *rl, *flags, out=args.out / "rl", writes_last="model")


def print_scores(
    problems: str, trained: dict[str, Path], args: argparse.Namespace, flags: list[Any]
) -> None:
    """Print the greedy scores on one file, and each trained model's gain on both baselines."""

    def episodes(name: str, model: Path | str, *prompt: object) -> Path:
        greedy = ["--problems", problems, "--limit", args.test_rows, "--eval-temperature", 0]
        out = args.out / "scores" / f"{Path(problems).name}-{name}"
        return evaluate(model, *greedy, *EPISODE, *prompt, *flags, out=out)

    untrained = {
        "Untrained, in prose": lenient_accuracy(episodes("prose", args.model, *PROSE)),
        "Untrained, with examples": lenient_accuracy(episodes("examples", args.model, *EXAMPLES)),
    }
    sft, rl = (accuracy_by_problem([episodes(name, model)]) for name, model in trained.items())

    rows = {name: [percent_with_interval(right), "", "", ""] for name, right in untrained.items()}
    for name, right in (("After SFT", sft), ("After RL", rl)):
        gains = [difference(right, baseline) for baseline in untrained.values()]
        on_sft = percent_with_interval(difference(rl, sft)) if right is rl else ""
        rows[name] = [*map(percent_with_interval, (right, *gains)), on_sft]
    print(f"\n{len(sft)} problems of {problems}. Untrained, a last number also counts.")
    print_table(["Accuracy (%)", "Gain on prose", "Gain on examples", "Gain on SFT"], rows)


def lenient_accuracy(file: Path) -> Scores:
    """Score an untrained model, which seldom boxes its answer and may miscopy the tool's output."""
    return mean_by_problem(row | {"correct": is_nearly_right(row)} for row in read_rows(file))


def is_nearly_right(episode: dict[str, Any]) -> bool:
    """Say whether the answer is in the box, or ends the reply or the last call's output."""
    last_outputs = [call["output"] for call in episode["calls"][-1:] if call["ok"]]
    for text in (episode["response"], *last_outputs):
        numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?", text)
        if numbers and is_correct(rf"\boxed{{{numbers[-1]}}}", episode["answer"]):
            return True
    return episode["correct"]


def check_same_settings(args: argparse.Namespace, flags: list[str]) -> None:
    """Refuse to reuse what other settings have made, since finished stages are not run again."""
    settings = {name: value for name, value in vars(args).items() if name not in ("out", "dev")}
    settings["flags"] = flags
    file = args.out / "settings.json"
    if file.exists() and json.loads(file.read_text()) != settings:
        sys.exit(f"error: {file} holds other settings. Pass those, or a new --out.")
    write_json_lines(file, [settings])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--train", nargs="+", required=True, help="files of problems")
    parser.add_argument("--test", nargs="+", required=True, help="files of held-out problems")
    parser.add_argument("--test-rows", type=int, default=500, help="how many of each to score")
    parser.add_argument("--out", type=Path, default=Path("runs/gsm-hard"))
    parser.add_argument("--dev", action="store_true", help="score on OUT/dev.jsonl, not on --test")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--dev-problems", type=int, default=160, help="problems for tuning")
    parser.add_argument("--collect", type=int, default=600, help="problems for SFT")
    parser.add_argument("--candidates", type=int, default=400, help="problems for the filter")
    parser.add_argument("--steps", type=int, default=18, help="of RL")
    args, flags = parser.parse_known_args()
    if len({Path(file).name for file in args.test}) < len(args.test):
        parser.error("two --test files have the same name. Rename one.")

    train, dev = split(args)  # a wrong path shows here, before it is recorded
    if len(read_rows(train)) <= args.collect:
        parser.error("--collect leaves no problems for RL. Lower it, or add --train files.")
    check_same_settings(args, flags)
    start = fine_tune(train, args, flags)
    trained = {"sft": start, "rl": reinforce(start, train, args, flags)}
    for problems in [str(dev)] if args.dev else args.test:
        print_scores(problems, trained, args, flags)


if __name__ == "__main__":
    main()
