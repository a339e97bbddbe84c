"""mix.py: one RL set from several sources, with a quota for each.

DemyAgent found that a mix of maths, science and code keeps the policy's entropy up, and trains
faster than maths alone. Public sets borrow from each other and from benchmarks, so repeats and
held-out problems are taken out first.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from data import Problem, question_key
from runlog import selection_summary

_WordPairs = set[tuple[str, str]]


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
