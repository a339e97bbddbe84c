"""Does a base model take up the tool by itself, and does a larger call budget help?

    python experiments/zerotir_scaling.py [--size demo|smoke|paper] [--out DIR] [flags of train.py]

Trains `zerotir-reinforce` with N_max of 0, 1 and 4, and `zerorl`. Prints a Markdown table, and
draws the curves into DIR/curves.png. The same command resumes. At paper size it launches 8 GPUs.
"""

import argparse
import json
from pathlib import Path

from launch import draw, launch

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=["demo", "smoke", "paper"], default="demo")
    parser.add_argument("--out", type=Path, default=Path("runs/zerotir"))
    args, flags = parser.parse_known_args()
    for name, own in RUNS.items():
        launch("train.py", args.size, "--out", args.out / name, *own, *flags)
    draw({name: [args.out / name] for name in RUNS}, CURVES, args.out / "curves.png")
    print("| Run | Stage | Right, held out | With a call | Calls | Tokens |\n" + "|---" * 6 + "|")
    for name in RUNS:
        for stage, row in json.loads((args.out / name / "eval.json").read_text()).items():
            right = "{:.0%} ({:.0%} to {:.0%})".format(row["avg"], *row["interval"])
            use = "{code_ratio:.0%} | {tool_calls:.2f} | {response_tokens:.0f}".format(**row)
            print(f"| {name} | {stage} | {right} | {use} |")


if __name__ == "__main__":
    main()
