"""Do SFT and then RL teach a small model to use tools of your own?

    python experiments/shop_example.py [--out runs/shop] [--split dev] [flags of train.py]

Runs train.py on the problems of samples/make_shop.py, with the tools of samples/shop.py. A stopped
run is resumed, and a finished one reused. Prints two Markdown tables: by stage, and by kind.
"""

import argparse
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
from launch import ROOT, launch, percent_with_interval, read_rows

SAMPLES = ROOT / "samples"
STAGES = ("base", "sft", "rl")
FLAGS = [
    *("--tools", f"{SAMPLES}/shop.py:price", f"{SAMPLES}/shop.py:stock"),
    *("--call-format", "hermes"),
    *("--trajectories", SAMPLES / "shop_trajectories.jsonl"),
    *("--problems", SAMPLES / "shop_train.jsonl"),
    *("--max-response-tokens", 176, "--overlong-buffer", 16),
    *("--sft-batch", 3, "--sft-max-steps", 24, "--sft-lr", 2e-4),
    *("--steps", 8, "--group-size", 4, "--updates-per-step", 1),
    *("--sampler", "transformers", "--micro-batch-tokens", 768),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/shop"))
    parser.add_argument("--split", choices=["test", "dev"], default="test", help="tune on dev")
    args, other_flags = parser.parse_known_args()
    problems = SAMPLES / f"shop_{args.split}.jsonl"
    launch("train.py", "demo", *FLAGS, "--eval-problems", problems, "--out", args.out, *other_flags)

    kind_of = {problem["question"]: problem["kind"] for problem in read_rows(problems)}
    right = {}  # for each stage, each problem's share of right episodes
    for stage in STAGES:
        verdicts = defaultdict(list)
        for episode in read_rows(args.out / "episodes" / f"eval-{stage}.jsonl"):
            verdicts[episode["question"]].append(episode["correct"])
        right[stage] = np.mean(list(verdicts.values()), axis=1)
    kinds = np.array([kind_of[question] for question in verdicts])

    print("\n| Stage | Accuracy (%) | Gain, paired by problem |\n|---|---|---|")
    print(f"| base | {percent_with_interval(right['base'])} | |")
    for before, stage in pairwise(STAGES):
        score, gain = right[stage], right[stage] - right[before]
        print(f"| {stage} | {percent_with_interval(score)} | {percent_with_interval(gain)} |")

    print("\n| Kind | Problems | Right after SFT | Right after RL |\n|---|---|---|---|")
    for kind in dict.fromkeys(kinds):  # each kind once, in the file's order
        sft, rl = right["sft"][kinds == kind], right["rl"][kinds == kind]
        print(f"| {kind} | {rl.size} | {sft.sum():g} | {rl.sum():g} |")


if __name__ == "__main__":
    main()
