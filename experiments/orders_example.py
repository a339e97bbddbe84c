"""Do SFT and then RL teach a small model to work in an environment with state?

    python experiments/orders_example.py [--out runs/orders] [--split dev] [flags of train.py]

Runs train.py on the problems of samples/make_orders.py, in the environment of samples/orders.py. A
stopped run is resumed, and a finished one reused. Prints the held-out success of each stage.
"""

import argparse
from pathlib import Path

from launch import ROOT, launch, print_stages

SAMPLES = ROOT / "samples"
FLAGS = [
    *("--environment", f"{SAMPLES}/orders.py:Orders"),
    *("--trajectories", SAMPLES / "orders_trajectories.jsonl"),
    *("--problems", SAMPLES / "orders_train.jsonl"),
    *("--max-response-tokens", 176, "--overlong-buffer", 0, "--base-eval-limit", 20),
    *("--sft-batch", 4, "--sft-max-steps", 24, "--sft-lr", 2e-4, "--lr", 2e-5),
    *("--steps", 12, "--problems-per-step", 6, "--group-size", 8),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/orders"))
    parser.add_argument("--split", choices=["test", "dev"], default="test", help="tune on dev")
    args, other_flags = parser.parse_known_args()
    problems = SAMPLES / f"orders_{args.split}.jsonl"
    launch("train.py", "demo", *FLAGS, "--eval-problems", problems, "--out", args.out, *other_flags)
    print_stages(args.out)


if __name__ == "__main__":
    main()
