"""`curate.py mix`: one RL set from several sources, with a quota for each.

DemyAgent found that a mix of maths, science and code keeps the policy's entropy up, and trains
faster than maths alone. Public sets borrow from each other and from benchmarks, so repeats and
held-out problems are taken out first.
"""

import argparse
import random
from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import Any

from nanotir.console import selection_summary, tally
from nanotir.curation.sweep import write_rows
from nanotir.data import Problem, choose_problems, load_problems
from nanotir.readers.overlap import (
    A_TWIN,
    Seen,
    is_repeat,
    mark_as_seen,
    question_keys,
    without_twins,
)
from nanotir.recipes import Config


def mix_files(args: argparse.Namespace, cfg: Config) -> None:
    """Load the sources and the held-out problems, mix the sources, and write the result."""
    load = partial(load_problems, skip_bad_rows=True, for_environment=bool(cfg.environment))
    sources = []
    for argument in args.sources:
        name, quota = _name_and_quota(argument)
        sources.append((name, load(name, cfg.columns), quota))

    held_out_names = cfg.eval_problems or ["nothing"]
    print(f"Held out: {', '.join(held_out_names)} (--eval-problems)")
    held_out = []
    for source in cfg.eval_problems or ():
        held_out += load(source, cfg.columns)

    rows = mix(sources, held_out, cfg.seed)
    if not rows:
        raise ValueError("every problem is held out. Give other sources.")
    print(f"The mix: {tally(rows, 'domain')}")
    write_rows(args.out, rows)


def _name_and_quota(argument: str) -> tuple[str, int | None]:
    """Split SOURCE[=QUOTA]. An "=" that no number follows is part of the source's name."""
    name, _, quota = argument.rpartition("=")
    if not name or not quota.isdigit():
        return argument, None
    if int(quota) == 0:
        raise ValueError(f"{argument} takes nothing. Give a quota of 1 or more, or none.")
    return name, int(quota)


def mix(
    sources: list[tuple[str, list[Problem], int | None]], held_out: list[Problem], seed: int
) -> list[dict[str, Any]]:
    """Draw problems from each source, and return them as shuffled rows that name their source.

    A source is a name, its problems, and its quota or None for all of them. A problem that is in
    several sources comes from the first one that draws it.
    """
    rng = random.Random(seed)
    taken: Seen = set()  # of the problems that are in the mix so far
    rows = []
    for name, problems, quota in sources:
        candidates, dropped = _candidates(problems, taken, held_out)
        wanted = quota or len(candidates)
        chosen = rng.sample(candidates, min(wanted, len(candidates)))
        for problem in chosen:
            mark_as_seen(problem, taken)
            rows.append(asdict(problem) | {"source": name})

        if len(candidates) > wanted:
            dropped["over the quota"] = len(candidates) - wanted
        summary = selection_summary(name, len(chosen), dropped)
        if len(candidates) < wanted:
            summary += f"; {wanted - len(candidates)} short of the quota"
        print(summary)
    return rng.sample(rows, len(rows))


def _candidates(
    problems: list[Problem], taken: Seen, held_out: list[Problem]
) -> tuple[list[Problem], Counter[str]]:
    """Return the problems that may join the mix, and count the others by the reason why not."""
    distinct, dropped = choose_problems(problems, question_keys(held_out))
    new = [problem for problem in distinct if not is_repeat(problem, taken)]
    candidates = without_twins(new, held_out)
    dropped["repeated"] += len(distinct) - len(new)
    dropped[A_TWIN] = len(new) - len(candidates)
    return candidates, +dropped  # without the counts of 0
