"""`curate.py mix`: one RL set from several sources, with a quota for each.

DemyAgent found that a mix of maths, science and code keeps the policy's entropy up, and trains
faster than maths alone. Public sets borrow from each other and from benchmarks, so repeats and
held-out problems are taken out first.
"""

import argparse
import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from nanotir.console import selection_summary, tally
from nanotir.data import Problem, load_problems, question_key
from nanotir.recipes import Config
from nanotir.rl.sweep import write_rows

_WordPairs = set[tuple[str, str]]


def mix_files(args: argparse.Namespace, cfg: Config) -> None:
    """Join the sources into one set of problems, leaving out all that is in --eval-problems."""
    sources = []
    for argument in args.sources:
        name, quota = _name_and_quota(argument)
        sources.append((name, load_problems(name, cfg.columns, skip_bad_rows=True), quota))

    held_out_names = cfg.eval_problems or ["nothing"]
    print(f"Held out: {', '.join(held_out_names)} (--eval-problems)")
    held_out = []
    for source in cfg.eval_problems or ():
        held_out += load_problems(source, cfg.columns, skip_bad_rows=True)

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
    sources: list[tuple[str, list[Problem], int | None]], held_out: Iterable[Problem], seed: int
) -> list[dict[str, Any]]:
    """Draw problems from each source, and return them as shuffled rows that name their source.

    A source is a name, its problems, and its quota or None for all of them. A problem that is in
    several sources comes from the first one that draws it.
    """
    rng = random.Random(seed)
    evaluation_problems = _HeldOut(held_out)
    taken: set[str] = set()  # These are the keys of the questions that are in the mix so far.
    rows = []
    for name, problems, quota in sources:
        candidates, dropped = _candidates(problems, taken, evaluation_problems)
        wanted = quota or len(candidates)
        chosen_keys = rng.sample(list(candidates), min(wanted, len(candidates)))
        taken.update(chosen_keys)
        for key in chosen_keys:
            rows.append(asdict(candidates[key]) | {"source": name})

        if len(candidates) > wanted:
            dropped["over the quota"] = len(candidates) - wanted
        summary = selection_summary(name, len(chosen_keys), dropped)
        if len(candidates) < wanted:
            summary += f"; {wanted - len(candidates)} short of the quota"
        print(summary)
    return rng.sample(rows, len(rows))


class _HeldOut:
    """The evaluation problems, indexed so that a copy or a rewording of one is found quickly."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.keys: set[str] = set()
        self._pairs_by_answer: dict[str, list[_WordPairs]] = {}
        for problem in problems:
            self.keys.add(question_key(problem.question))
            same_answer = self._pairs_by_answer.setdefault(problem.answer, [])
            same_answer.append(_word_pairs(problem.question))

    def has_rewording_of(self, problem: Problem) -> bool:
        """Say whether a held-out problem has the same answer and mostly the same words."""
        if problem.answer not in self._pairs_by_answer:
            return False
        pairs = _word_pairs(problem.question)
        for held_out_pairs in self._pairs_by_answer[problem.answer]:
            shared = len(pairs & held_out_pairs)
            in_the_shorter = min(len(pairs), len(held_out_pairs))
            if shared > in_the_shorter / 2:
                return True
        return False


def _candidates(
    problems: list[Problem], taken: set[str], held_out: _HeldOut
) -> tuple[dict[str, Problem], Counter[str]]:
    """Return the problems that may join the mix, by question key, and why the others may not."""
    candidates: dict[str, Problem] = {}
    dropped: Counter[str] = Counter()
    for problem in problems:
        key = question_key(problem.question)
        if key in taken or key in candidates:
            dropped["repeated"] += 1
        elif key in held_out.keys:
            dropped["in an evaluation set"] += 1
        elif held_out.has_rewording_of(problem):
            dropped["nearly one in an evaluation set"] += 1
        else:
            candidates[key] = problem
    return candidates, dropped


def _word_pairs(question: str) -> _WordPairs:
    """Return each pair of neighbouring words, ignoring case, punctuation and LaTeX commands."""
    without_commands = re.sub(r"\\[a-zA-Z]+", " ", question)
    words = re.findall(r"[^\W_]+", without_commands.casefold())
    return set(pairwise(words))
