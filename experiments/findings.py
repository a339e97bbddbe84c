"""Four of the papers' findings, tested on the demo.

    python experiments/findings.py [NAME ...] [--out runs/seeds] [--seeds 0 1 2]

    sft      real against stitched trajectories, on accuracy and on recovery from errors
    filter   RL with and without the model-aware filter, at equal samples in RL
    pass     pass@k and avg@k before and after RL
    calls    the first seed's trained model with no tool, and with 1, 2 and 4 calls

Each prints a Markdown table of scores on the demo's test set. With no NAME, all four run. The same
command resumes, and it shares the demo's runs with demo_seeds.py.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from demo_seeds import demo, print_recoveries, repeat_rl
from launch import ROOT, evaluate, print_table, read_rows, run_once

from nanotir.chat import call_message
from nanotir.files import write_json_lines
from nanotir.recipes import get_recipe
from nanotir.reporting.compare import (
    Scores,
    accuracy_by_problem,
    difference,
    mean_and_range,
    percent_with_interval,
)
from nanotir.rl.evaluation import pass_at_k

DEMO = get_recipe("demo")
FILTER_K = 4  # as many samples as a group of the demo has
PASS_K = 8


def real_against_stitched(folder: Path, seeds: list[int]) -> None:
    trajectories = folder / "stitched.jsonl"
    real = read_rows(ROOT / "samples/demo_trajectories.jsonl")
    write_json_lines(trajectories, map(stitched, real))

    # --trajectories changes the default length of SFT and the budgets. Both arms need the demo's.
    budgets = ["--max-response-tokens", DEMO.max_response_tokens, "--max-calls", DEMO.max_calls]
    budgets += ["--overlong-buffer", DEMO.overlong_buffer]
    arms: dict[str, list[Path]] = {"real": [], "stitched": []}
    for seed in seeds:
        arms["real"].append(demo(folder, seed) / "episodes/eval-sft.jsonl")
        out = folder / f"stitched-{seed}"
        flags = ["--recipe", "demo", "--trajectories", trajectories, "--seed", seed]
        flags += ["--sft-max-steps", DEMO.sft_max_steps, "--no-sft-hold-out"]
        model = run_once("sft.py", *flags, out=out, writes_last="sft")
        arms["stitched"].append(evaluate(model, *budgets, "--seed", seed, out=out / "eval"))
    print_arms(arms)
    print_recoveries(arms)


def stitched(real: dict[str, Any]) -> dict[str, Any]:
    """Splice a real trajectory's last call into a solution in text, which has no failed attempt.

    `curate.py stitch` handles only plain arithmetic. It would drop the roots, divisors and sums,
    and the comparison would then be about which problems SFT has seen.
    """
    question, *_attempts, call, output, _reply = real["messages"]
    code = call["tool_calls"][0]["function"]["arguments"]["code"]
    reply = {"role": "assistant", "content": f"So \\boxed{{{real['answer']}}}."}
    return real | {"messages": [question, call_message("We get", code), output, reply]}


def with_and_without_filter(folder: Path, seeds: list[int]) -> None:
    arms: dict[str, list[Path]] = {"filtered": [], "all problems": []}
    wasted: dict[str, list[float]] = {name: [] for name in arms}
    for seed in seeds:
        plain, filtered = demo(folder, seed), folder / f"filtered-{seed}"
        arms["all problems"].append(plain / "episodes/eval-rl.jsonl")
        arms["filtered"].append(
            repeat_rl(plain / "sft", seed, "--filter-k", FILTER_K, out=filtered)
        )
        for name, run in zip(arms, (filtered, plain), strict=True):
            steps = read_rows(run / "metrics.jsonl")
            wasted[name].append(100 * fmean(step["zero_variance_groups"] for step in steps))
    print_arms(arms)
    print_table(
        ["Groups without signal (%)"], {name: [mean_and_range(wasted[name])] for name in arms}
    )


def pass_before_and_after(folder: Path, seeds: list[int]) -> None:
    arms: dict[str, list[Path]] = {"after RL": [], "after SFT": []}
    for seed in seeds:
        for name, stage in zip(arms, ("model", "sft"), strict=True):
            out = folder / f"pass-{stage}-{seed}"
            arms[name].append(evaluate(demo(folder, seed) / stage, "--k", PASS_K, out=out))
    for k in (1, 2, 4, PASS_K):
        title = f"pass@{k}" if k > 1 else f"avg@{PASS_K}"
        print_arms(arms, title, partial(pass_by_problem, k=k))


def pass_by_problem(files: list[Path], k: int) -> Scores:
    """Return each problem's pass@k, as a mean over the models that wrote these files."""
    by_model = defaultdict(list)
    for file in files:
        for problem, share in accuracy_by_problem([file]).items():
            by_model[problem].append(pass_at_k(PASS_K, round(PASS_K * share), k))
    return {problem: fmean(scores) for problem, scores in by_model.items()}


def call_budgets(folder: Path, seeds: list[int]) -> None:
    model = demo(folder, seeds[0]) / "model"
    rows = {}
    fewer = None
    for calls in (0, 1, 2, 4):
        flags: list[object] = ["--max-calls", calls] if calls else ["--no-tool"]
        flags += ["--eval-temperature", 0]  # so that only the budget differs between two rows
        episodes = evaluate(model, *flags, out=folder / f"calls-{calls}-{seeds[0]}")
        right = accuracy_by_problem([episodes])
        gain = percent_with_interval(difference(right, fewer)) if fewer else ""
        rows[f"--max-calls {calls}" if calls else "--no-tool"] = [
            percent_with_interval(right),
            gain,
        ]
        fewer = right
    print_table(["Accuracy, greedy", "Gain on the row above"], rows)


def print_arms(
    arms: dict[str, list[Path]],
    title: str = "Accuracy",
    score: Callable[[list[Path]], Scores] = accuracy_by_problem,
) -> None:
    """Print two arms' scores and their difference. Each arm has a file of episodes per seed."""
    # The interval resamples only the problems. Seeds can disagree by far more, so show both.
    pooled, by_seed = {}, {}
    for name, files in arms.items():
        pooled[name] = score(files)
        by_seed[name] = [100 * fmean(score([file]).values()) for file in files]
    gain = " - ".join(arms)
    pooled[gain] = difference(*pooled.values())
    by_seed[gain] = [first - second for first, second in zip(*by_seed.values(), strict=True)]
    rows = {
        name: [percent_with_interval(pooled[name]), mean_and_range(by_seed[name])]
        for name in pooled
    }
    print_table([f"{title}, with its interval", "With its range over seeds"], rows)


FINDINGS = {
    "sft": real_against_stitched,
    "filter": with_and_without_filter,
    "pass": pass_before_and_after,
    "calls": call_budgets,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    if not set(args.names) <= FINDINGS.keys():
        parser.error(f"choose each NAME from: {', '.join(FINDINGS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names or FINDINGS:
        FINDINGS[name](args.out, args.seeds)


if __name__ == "__main__":
    main()
