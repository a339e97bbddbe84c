"""Does a base model take up the tool by itself, and does a larger call budget help?

    python experiments/zerotir_scaling.py [--size demo|smoke|paper] [--out DIR] [flags of train.py]

Trains `zerotir-reinforce` with N_max of 0, 1 and 4, and `zerorl`. Prints a Markdown table, and
draws the curves into DIR/curves.png. The same command resumes. At paper size it launches 8 GPUs.
"""

import argparse
import json
from pathlib import Path

from launch import draw, launch

RUNS = {
    "calls-4": ["--recipe", "zerotir-reinforce", "--max-calls", "4"],
    "calls-1": ["--recipe", "zerotir-reinforce", "--max-calls", "1"],
    "calls-0": ["--recipe", "zerotir-reinforce", "--max-calls", "0"],
    "zerorl": ["--recipe", "zerorl"],
}
CURVES = {
    "accuracy": "accuracy",
    "code_ratio": "share of episodes with a call",
    "tool_success": "share of calls that ran",
    "accuracy_with_code": "accuracy with a call",
    "accuracy_without_code": "accuracy without one",
    "response_tokens": "response tokens",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=["demo", "smoke", "paper"], default="demo")
    parser.add_argument("--out", type=Path, default=Path("runs/zerotir"))
    args, flags = parser.parse_known_args()
    for name, run_flags in RUNS.items():
        launch("train.py", args.size, "--out", args.out / name, *run_flags, *flags)
    draw({name: [args.out / name] for name in RUNS}, CURVES, args.out / "curves.png")

    print("| Run | Stage | Right, held out | With a call | Calls | Tokens |")
    print("|---|---|---|---|---|---|")
    for name in RUNS:
        scores = json.loads((args.out / name / "eval.json").read_text())
        for stage, row in scores.items():
            low, high = row["interval"]
            right = f"{row['avg']:.0%} ({low:.0%} to {high:.0%})"
            use = "{code_ratio:.0%} | {tool_calls:.2f} | {response_tokens:.0f}".format(**row)
            print(f"| {name} | {stage} | {right} | {use} |")


if __name__ == "__main__":
    main()
