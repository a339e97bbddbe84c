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
from readers.stored import read_json_lines  # noqa: E402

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
    """Pay for likely tokens, and never for being right."""
    return sum(episode.logprobs) / sum(episode.mask)


def no_calls(_problem: Any, episode: Any) -> float:
    """Charge for each call."""
    return -float(len(episode.calls))


def train_with_a_stale_sampler() -> None:
    """Run train.py, with the fault that new weights never reach the sampler."""
    from sampler import TransformersSampler

    TransformersSampler.load_weights = lambda *_: None  # type: ignore[method-assign]
    sys.argv.remove("--stale-sampler")
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")


def first_findings(folder: Path) -> dict[str, int]:
    """Return each diagnosis of a run, with the step at which it was first made."""
    steps = read_json_lines(folder / "metrics.jsonl")
    settings = json.loads((folder / "config.json").read_text())
    first: dict[str, int] = {}
    for count in range(1, len(steps) + 1):
        for sign in diagnose(steps[:count], settings):
            first.setdefault(sign, count)
    return first


def train_with_fault(sign: str, model: str, folder: Path, flags: list[str]) -> None:
    """Run RL with the fault that should show as `sign`, and exit if the run fails."""
    fault_flags = []
    for word in f"{SMALL} {FAULTS[sign]}".split():
        if word == "ONE":
            fault_flags.append(ONE)
        else:
            fault_flags.append(word.replace("HERE", __file__))
    script = __file__ if "--stale-sampler" in fault_flags else str(ROOT / "train.py")
    command = [sys.executable, script, "--model", model, "--sampler", "transformers"]
    command += ["--out", str(folder), *fault_flags, *flags]
    status = subprocess.run(command).returncode
    if status:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/broken"))
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    args, flags = parser.parse_known_args()

    found = {}
    for sign in args.only:
        folder = args.out / sign.replace(" ", "-")
        train_with_fault(sign, args.model, folder, flags)
        found[sign] = first_findings(folder)

    print("\n| Broken with | Diagnosed, and first at step |\n|---|---|")
    for sign, first in found.items():
        findings = "; ".join(f"{finding}, {step}" for finding, step in first.items())
        print(f"| `{FAULTS[sign]}` | {findings} |")
    missed = [sign for sign, first in found.items() if sign not in first]
    if missed:
        sys.exit(f"error: not diagnosed: {', '.join(missed)}")


if __name__ == "__main__":
    if "--stale-sampler" in sys.argv:
        train_with_a_stale_sampler()
    else:
        main()
