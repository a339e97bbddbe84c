"""How far is a step from what this machine can do, and how does it grow with the batch?

    python experiments/speed_limits.py [--taught DIR] [--runs 3] [flags of train.py]

It uses the model and the one-call workload of speed.py.
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from speed import DEFAULTS, Step, contender, hardware, run_ours, taught_model
from speed_workload import Meter, clock, peak_gib, settings
from transformers import AutoConfig, AutoModelForCausalLM

from policy import Policy
from ranks import best_device, compute_dtype
from recipes import Config, parse_config
from update import Models, update


def matmul_rate(dtype: torch.dtype) -> float:
    """Return the operations a second in the fastest of ten large products."""
    size = 8192 if best_device() == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=dtype, device=best_device())
    seconds = []
    for _ in range(10):
        started = clock()
        torch.mm(matrix, matrix)
        seconds.append(clock() - started)
    return 2 * size**3 / min(seconds)


def update_operations(model: str, tokens: float, scored_tokens: float) -> float:
    """Count an update's operations, leaving out attention."""
    # There are 6 for each weight that a token meets: 2 forward and 4 backward.
    with torch.device("meta"):
        shapes: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    in_layers = sum(weight.numel() for weight in shapes.base_model.layers.parameters())
    return 6 * (in_layers * tokens + shapes.lm_head.weight.numel() * scored_tokens)


def median_step(runs: int, *arguments: Any) -> Step:
    """Do `runs` of our RL steps, and return the median of each figure."""
    with contender(run_ours, *arguments) as step:
        steps = [step() for _ in range(runs)]
    return {key: median(figures[key] for figures in steps) for key in steps[0]}


def update_alone(meter: Meter, cfg: Config, micro_batches: int) -> None:
    """Measure an update on random rows, in a process that holds no sampler."""
    models = Models(Policy(cfg.model, compute_dtype(cfg.dtype)))
    rng = random.Random(0)
    row = {"mask": [1] * 128, "advantages": [1.0] * 128, "sampler_logprobs": [-1.0] * 128}
    count = micro_batches * (cfg.micro_batch_tokens // 128)
    rows: Any = [row | {"tokens": rng.choices(range(200), k=128)} for _ in range(count)]
    models.policy.state()  # makes the optimizer's tensors
    before = peak_gib()
    meter.wait()
    update(models, rows, 1, cfg)
    meter.totals.update({"rise_gib": peak_gib() - before})
    meter.report()


def _print_use_of_machine(cfg: Config, runs: int) -> None:
    """Print how near the update comes to the machine's rate, and how busy the sampler is."""
    tool_seconds = 0.2
    step = median_step(runs, cfg, tool_seconds)
    rate = matmul_rate(compute_dtype(cfg.dtype))
    print(f"The machine multiplies matrices at {rate / 1e9:.0f} GFLOP/s. The update reaches")
    token_counts = {
        "episodes'": step["prompt_tokens"] + step["response_tokens"],
        "distinct": step["computed_tokens"],
    }
    for name, tokens in token_counts.items():
        reached = update_operations(cfg.model, tokens, step["trained_tokens"]) / step["update"]
        print(f"    {reached / rate:.0%} of that on the {name} {tokens:.0f} tokens")
    busy = step["sampling"] / (step["sampling"] + step["tool"])
    print(f"With a tool that takes 200 ms the sampler is busy for {busy:.0%} of the rollout")


def _print_growth(cfg: Config, runs: int) -> None:
    """Print how a step's time and an update's memory grow with the batch."""
    few = median_step(runs, replace(cfg, problems_per_step=1))
    many = median_step(runs, replace(cfg, problems_per_step=10))
    print(f"1 and 10 groups: {few['seconds']:.1f} and {many['seconds']:.1f} s a step")
    budget = cfg.micro_batch_tokens
    for tokens, count in [(budget, 2), (budget, 20), (2 * budget, 2)]:
        with contender(update_alone, replace(cfg, micro_batch_tokens=tokens), count) as run:
            rise = run()["rise_gib"]
        print(f"{count} micro-batches of {tokens} tokens: peak memory rises by {rise:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--taught", type=Path, help="the folder of speed.py's --taught")
    parser.add_argument("--runs", type=int, default=3)
    args, flags = parser.parse_known_args()
    cfg = parse_config(flags, DEFAULTS)
    print(hardware(cfg))
    with tempfile.TemporaryDirectory() as folder:
        cfg = taught_model(cfg, args.taught or Path(folder))
        cfg = settings(cfg, calls=1)
        _print_use_of_machine(cfg, args.runs)
        _print_growth(cfg, args.runs)


if __name__ == "__main__":
    main()
