"""One RL step with a tool, here and in TRL's GRPOTrainer.

    pip install trl==1.21.0
    python experiments/speed.py --out FILE [--runs 5] [flags of train.py]

Teaches the model a workload, then starts a process for TRL and one for each of our samplers. They
take turns to do a step. FILE gets every step, their medians, and under "speedup" TRL's seconds for
a trained token over ours, by sampler and workload.
"""

import argparse
import json
import multiprocessing
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from speed_workload import WORKLOADS, Meter, problems, settings, teach

from nanotir.errors import checking_input, exit_on_error
from nanotir.hardware import compute_dtype, cores_per_rank
from nanotir.policy import Policy
from nanotir.process_group import joined
from nanotir.recipes import Config
from nanotir.rl import grading
from nanotir.rl.agent import load_agent, load_chat
from nanotir.run.folder import RunFolder
from nanotir.sampler.vllm_setup import why_not_vllm
from nanotir.settings.flags import parse_flags
from nanotir.settings.resolve import resolve
from nanotir.train import train_rl

Step = dict[str, float]
PARTS = ("sampling", "tool", "grading", "update", "weight_sync")
DEFAULTS = {
    "call_format": "hermes",
    "problems_per_step": 4,
    "group_size": 8,
    "updates_per_step": 1,
    "lr": 1e-6,
    "tool_bonus": 0.0,
    "steps": 999,
    "save_every": 999,
    "sft_batch": 4,
    "sft_lr": 3e-4,
    "sft_max_steps": 40,  # with fewer, the model often stops before its fourth call
    "micro_batch_tokens": 4096 if torch.cuda.is_available() else 1280,
}
_PART_OF_SAMPLER_METHOD = {
    "add": "sampling",
    "step": "sampling",
    "load_weights": "weight_sync",
    "sleep": "weight_sync",
}


def run_ours(meter: Meter, cfg: Config) -> None:
    """Run the real `train_rl`, with clocks around its parts."""
    chat = load_chat(cfg)
    agent: Any = load_agent(cfg, chat)
    policy = Policy(cfg.model, compute_dtype(cfg.dtype))
    episodes = cfg.problems_per_step * cfg.group_size

    for method, part in _PART_OF_SAMPLER_METHOD.items():
        setattr(agent.sampler, method, meter.timed(part, getattr(agent.sampler, method)))
    grader: Any = grading.Grader
    grader.results = meter.timed("grading", grader.results)  # what sampling did not hide

    class Log(RunFolder):
        def write_episodes(self, name: str, records: Any) -> None:
            records = list(records)
            super().write_episodes(name, records)
            prompt = sum(record["prompt_length"] for record in records) / len(records)
            meter.totals["prompt_tokens"] += round(prompt * cfg.problems_per_step * cfg.group_size)

        def write_step(self, metrics: dict[str, Any], *_: Any) -> None:
            totals = meter.totals
            totals["calls"] += round(metrics["tool_calls"] * episodes)
            totals["response_tokens"] += round(metrics["response_tokens"] * episodes)
            totals["trained_tokens"] += metrics["trained_tokens"]
            totals["rollout"] += metrics["rollout_seconds"] - totals["grading"]
            meter.report()

    with agent.sandbox, tempfile.TemporaryDirectory() as folder, Log(folder, "") as log:
        log.start(cfg)
        meter.wait()
        train_rl(policy, agent, problems(cfg.max_calls), {}, log, cfg)


def _work(function: Callable[..., None], *arguments: Any) -> None:
    with joined(60):  # the same threads for all
        function(*arguments)


@contextmanager
def contender(function: Callable[..., None], *arguments: Any) -> Iterator[Callable[[], Step]]:
    """Start `function(meter, *arguments)` in a process, and yield what makes it do a step."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_work, args=(function, Meter(theirs), *arguments)
    )
    process.start()
    theirs.close()

    def step() -> Step:
        ours.send(True)
        done = dict.fromkeys(["rollout", *PARTS], 0.0) | ours.recv()
        # Tool time is what sampling did not hide, with the loop's own work.
        done["tool"] = done["rollout"] - done["sampling"] - done["weight_sync"]
        done["update"] = done["seconds"] - done["rollout"] - done["grading"]
        return done

    try:
        ours.recv()
        yield step
        ours.send(False)
        process.join(30)
    except EOFError:
        raise SystemExit(f"error: {function.__name__} failed; its message is above.") from None
    finally:
        process.kill()


def taught_model(cfg: Config, folder: Path) -> Config:
    """Return `cfg` with the taught model of `folder`, and teach it first if it is missing."""
    if not (folder / "sft").exists():
        process = multiprocessing.get_context("spawn").Process(
            target=_work, args=(teach, cfg, folder)
        )
        process.start()
        process.join()
    if not (folder / "sft").exists():
        raise SystemExit("error: the SFT failed; its message is above.")
    return replace(cfg, model=str(folder / "sft"))


def hardware(cfg: Config) -> dict[str, Any]:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    return {
        "device": device,
        "cores": cores_per_rank(),
        "dtype": str(compute_dtype(cfg.dtype)),
        "torch": version("torch"),
        "transformers": version("transformers"),
    }


def race(cfg: Config, args: argparse.Namespace) -> dict[str, list[Step]]:
    """Have TRL and each of our samplers take turns to do a step, and return the steps of each."""
    from speed_trl import run_trl

    contenders = {"trl": contender(run_trl, cfg, args.trl_generation, args.trl_micro_batch)}
    for name in args.samplers:
        contenders[name] = contender(run_ours, replace(cfg, sampler=name))

    with ExitStack() as stack:
        sides = {name: stack.enter_context(side) for name, side in contenders.items()}
        steps: dict[str, list[Step]] = {name: [] for name in sides}
        for _ in range(args.runs):
            for name, do_step in sides.items():
                step = do_step()
                steps[name].append(step)
                print(name, {key: round(value, 2) for key, value in step.items()}, flush=True)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--samplers", nargs="*", choices=["transformers", "vllm"])
    parser.add_argument("--taught", type=Path, help="keep the taught model here, for another run")
    parser.add_argument(
        "--trl-generation", choices=["generate", "continuous", "vllm"], default="generate"
    )
    parser.add_argument(
        "--trl-micro-batch", type=int, default=32 if torch.cuda.is_available() else 4
    )
    args, flags = parser.parse_known_args()
    with exit_on_error(), checking_input():
        cfg = resolve(*parse_flags(flags), of_model=DEFAULTS)
        try:
            from speed_trl import trl_settings
        except ImportError as error:
            raise ValueError(f"{error}. This needs TRL: pip install trl==1.21.0") from None
        args.out.parent.mkdir(parents=True, exist_ok=True)
    if args.samplers is None:
        args.samplers = ["transformers"]
        if not why_not_vllm(cfg.model):
            args.samplers.append("vllm")

    result: dict[str, Any] = {
        "machine": hardware(cfg) | {"trl": version("trl")},
        "flags": flags,
        "speedup": {},
        "speedup_range": {},
        "median": {},
        "trl_settings": {},
        "steps": {},
    }
    with tempfile.TemporaryDirectory() as folder:
        cfg = taught_model(cfg, args.taught or Path(folder))
        for workload in args.workloads:
            workload_cfg = settings(cfg, WORKLOADS[workload])
            trl = trl_settings(workload_cfg, args.trl_generation, args.trl_micro_batch)
            result["trl_settings"][workload] = trl
            summarise(result, workload, race(workload_cfg, args))
            args.out.write_text(json.dumps(result, indent=2))
    print(json.dumps({key: result[key] for key in ("speedup", "speedup_range")}))


def summarise(result: dict[str, Any], workload: str, steps: dict[str, list[Step]]) -> None:
    """Add a workload's steps, their medians and our speedups to `result`."""
    result["steps"][workload] = steps
    result["median"][workload] = {name: _medians(steps[name]) for name in steps}

    costs = {}  # the seconds for a trained token, in each step
    for name in steps:
        costs[name] = [step["seconds"] / step["trained_tokens"] for step in steps[name]]
    theirs = costs.pop("trl")
    for name, ours in costs.items():
        ratios = [slow / fast for slow, fast in zip(theirs, ours, strict=True)]
        result["speedup"].setdefault(name, {})[workload] = median(ratios)
        result["speedup_range"].setdefault(name, {})[workload] = [min(ratios), max(ratios)]


def _medians(steps: list[Step]) -> Step:
    """Return the median of each figure. The peak memory only grows, so the last step has it."""
    medians = {}
    for key in steps[0]:
        medians[key] = median(step.get(key, 0) for step in steps)
    medians["peak_gib"] = steps[-1]["peak_gib"]
    return medians


if __name__ == "__main__":
    main()
