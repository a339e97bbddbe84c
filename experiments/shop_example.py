"""Do SFT and then RL teach a small model to use tools of your own?

    python experiments/shop_example.py [--out runs/shop] [--split dev] [flags of train.py]

Runs train.py on the problems of samples/make_shop.py, with the tools of samples/shop.py. A stopped
run is resumed, and a finished one reused. Prints two Markdown tables: by stage, and by kind.
"""

import argparse
from pathlib import Path

from launch import ROOT, launch, print_by_kind, print_stages

SAMPLES = ROOT / "samples"
FLAGS = [
    *("--tools", f"{SAMPLES}/shop.py:price", f"{SAMPLES}/shop.py:stock"),
    *("--call-format", "hermes"),
    *("--trajectories", SAMPLES / "shop_trajectories.jsonl"),
    *("--problems", SAMPLES / "shop_train.jsonl"),
    *("--max-response-tokens", 176, "--overlong-buffer", 16),
    *("--sft-batch", 3, "--sft-max-steps", 24, "--sft-lr", 2e-4, "--lr", 2e-5),
    *("--steps", 8, "--problems-per-step", 6, "--group-size", 4, "--updates-per-step", 1),
    *("--sampler", "transformers", "--micro-batch-tokens", 768),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/shop"))
    parser.add_argument("--split", choices=["test", "dev"], default="test", help="tune on dev")
    args, other_flags = parser.parse_known_args()
    problems = SAMPLES / f"shop_{args.split}.jsonl"
    launch("train.py", "demo", *FLAGS, "--eval-problems", problems, "--out", args.out, *other_flags)

    right = print_stages(args.out)
    print_by_kind(problems, right["sft"], right["rl"])


if __name__ == "__main__":
    main()
