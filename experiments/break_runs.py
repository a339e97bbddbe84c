"""Break RL on purpose, in one way for each diagnosis, and see which are made.

    python experiments/break_runs.py --model RUN/sft [--out runs/broken] [--only NAME ...] [flags]

RUN is a finished demo. Each broken run is short and small. Prints a Markdown table, and fails if a
fault goes undiagnosed. The same command resumes.
"""

import argparse
import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from diagnose import diagnose  # noqa: E402

ONE = str(ROOT / "samples" / "group.jsonl")  # its rows all hold one problem
SMALL = "--trajectories None --eval-problems None --steps 8 --problems-per-step 2 --save-every 99"
FAULTS = {
    "entropy collapse": "--lr 1e-4 --problems ONE --reward-function HERE:sure",
    "entropy runaway": "--lr 1e-3 --steps 4 --shuffle-rewards",
    "tool avoidance": "--lr 1e-4 --reward-function HERE:no_calls",
    "stagnant reward": "--lr 1e-9 --steps 20 --group-size 4",
    "groups without signal": "--temperature 0.01 --steps 4",
    "much truncation": "--max-response-tokens 24 --overlong-buffer 0 --steps 4",
    "sampler gap": "--lr 1e-4 --stale-sampler",
}


def sure(_problem: Any, episode: Any) -> float:
    """Pays for likely tokens, and never for being right."""
    return sum(episode.logprobs) / sum(episode.mask)


def no_calls(_problem: Any, episode: Any) -> float:
    return -float(len(episode.calls))


def train_with_a_stale_sampler() -> None:
    """train.py, with the fault that new weights never reach the sampler."""
    from sampler import TransformersSampler

    TransformersSampler.load_weights = lambda *_: None  # type: ignore[method-assign]
    sys.argv.remove("--stale-sampler")
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")


def first_findings(folder: Path) -> dict[str, int]:
    steps = list(map(json.loads, (folder / "metrics.jsonl").open()))
    settings, first = json.loads((folder / "config.json").read_text()), dict[str, int]()
    for count in range(1, len(steps) + 1):
        for sign in diagnose(steps[:count], settings):
            first.setdefault(sign, count)
    return first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/broken"))
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    args, flags = parser.parse_known_args()
    found = {}
    for sign in args.only:
        folder = args.out / sign.replace(" ", "-")
        words = f"{SMALL} {FAULTS[sign]}".split()
        own = [ONE if word == "ONE" else word.replace("HERE", __file__) for word in words]
        script = __file__ if "--stale-sampler" in own else ROOT / "train.py"
        command = [sys.executable, script, "--model", args.model, "--sampler", "transformers"]
        if status := subprocess.run([*command, "--out", folder, *own, *flags]).returncode:
            sys.exit(status)
        found[sign] = first_findings(folder)
    print("\n| Broken with | Diagnosed, and first at step |\n|---|---|")
    for sign, first in found.items():
        print(f"| `{FAULTS[sign]}` | {'; '.join(f'{s}, {n}' for s, n in first.items())} |")
    if missed := [sign for sign, first in found.items() if sign not in first]:
        sys.exit(f"error: not diagnosed: {', '.join(missed)}")


if __name__ == "__main__":
    train_with_a_stale_sampler() if "--stale-sampler" in sys.argv else main()
