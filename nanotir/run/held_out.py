"""Which problems a run trains on, and which it holds out for evaluation."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from nanotir.chat import Chat
from nanotir.console import report_selection
from nanotir.data import Problem, Trajectory, choose_problems
from nanotir.files import read_json_lines
from nanotir.readers.overlap import identity, inner_keys, is_among, question_key, squeezed
from nanotir.recipes import Config
from nanotir.run.folder import RunFolder

_Sets = dict[str, list[Problem]]

_FEWEST_TO_SPLIT = 40  # problems
_FEWEST_HELD_OUT = 5
_MOST_HELD_OUT = 200


def question_keys(problems: list[Problem]) -> set[str]:
    """Return the keys by which training data is checked against these evaluation problems."""
    return set().union(*_keys_of_each(problems))


def _keys_of_each(problems: list[Problem]) -> list[set[str]]:
    """A problem is known by its identity, and by its question too if no other has that."""
    counts = Counter(problem.question for problem in problems)
    keys = []
    for problem in problems:
        texts = {identity(problem)}
        if counts[problem.question] == 1:
            texts.add(problem.question)
        keys.append({question_key(text) for text in texts})
    return keys


def _question_hashes(questions: Iterable[str]) -> set[str]:
    """Return the hashes by which a saved model knows its training questions."""
    return {_hash(key) for question in questions for key in inner_keys(question)}


def rl_hashes(problems: list[Problem]) -> set[str]:
    """Return the hashes of the problems that RL may train on."""
    texts = [text for problem in problems for text in {problem.question, identity(problem)}]
    return _question_hashes(texts)


def sft_hashes(trajectories: list[Trajectory], held_out: set[str]) -> set[str]:
    """Return the hashes of the questions that SFT may train on."""
    turns = [turn for trajectory in trajectories for turn in trajectory.messages]
    questions = [turn["content"] for turn in turns if turn["role"] == "user"]
    return _question_hashes(question for question in questions if not is_among(question, held_out))


def _unseen(problems: list[Problem], seen: set[str]) -> list[Problem]:
    """Return the problems that have none of these hashes."""
    pairs = zip(problems, _keys_of_each(problems), strict=True)
    return [problem for problem, keys in pairs if seen.isdisjoint(map(_hash, keys))]


def unseen_sets(sets: _Sets, model: str, seen: set[str]) -> _Sets:
    """Leave out of each evaluation set the questions that `model` has `seen`, and say so."""
    kept_sets = {}
    for name, problems in sets.items():
        kept = _unseen(problems, seen)
        if len(kept) < len(problems):
            count = f"{len(problems) - len(kept)} of the {len(problems)} problems in {name}"
            print(f"{model} was trained on {count}, so those are not held out.")
        if sum(map(_has_only_visible_tests, kept)) > len(kept) / 2:
            name += " (sample tests only, so not the benchmark's score)"
        if kept:
            kept_sets[name] = kept
    return kept_sets


def _has_only_visible_tests(problem: Problem) -> bool:
    """Say whether a program could pass by printing what the question's samples show."""
    if not problem.tests or not problem.tests.get("inputs"):
        return False
    question = squeezed(problem.question)
    inputs = problem.tests["inputs"]
    return len(inputs) == 1 or all(squeezed(str(one)) in question for one in inputs)


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:12]


def read_stored_problems(file: Path) -> list[Problem]:
    """Read problems that a run wrote, as they are, whatever the readers have learnt since."""
    names = {field.name for field in fields(Problem)}
    rows = read_json_lines(file)
    return [Problem(**{name: row[name] for name in names & row.keys()}) for row in rows]


def split_problems(
    problems: list[Problem], held_out: list[Problem], chat: Chat, cfg: Config, folder: RunFolder
) -> tuple[list[Problem], list[Problem]]:
    """Return the problems that RL trains on, and those that --hold-out takes from them."""

    def is_too_long(problem: Problem) -> bool:
        question = cfg.phrase(problem.question, problem.domain)
        return len(chat.prompt(question, problem.system)) > cfg.max_prompt_tokens

    chosen, dropped = choose_problems(problems, question_keys(held_out), is_too_long)
    report_selection(f"Problems in {cfg.problems}", len(chosen), dropped)
    if not cfg.hold_out:
        return chosen, []
    held_out_part = read_stored_problems(folder.path / "held_out.jsonl")  # a run keeps its split
    if not held_out_part:
        held_out_part = _draw_tenth(_unseen(chosen, folder.trained_on), cfg.problems)
    trained_part, _ = choose_problems(chosen, question_keys(held_out_part))
    return trained_part, held_out_part


def _draw_tenth(problems: list[Problem], source: str) -> list[Problem]:
    """Choose the problems to hold out: a tenth of them, within bounds, or none of too few."""
    if len(problems) < _FEWEST_TO_SPLIT:
        print(
            f"Nothing is evaluated: {source} has under {_FEWEST_TO_SPLIT} problems that are new to "
            "the model, too few to hold some out. Pass --eval-problems FILE for a score."
        )
        return []

    count = min(max(len(problems) // 10, _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    print(
        f"Held out {count} of the {len(problems)} problems in {source}, for evaluation. To train "
        "on all of them, pass --eval-problems FILE or --eval-problems None."
    )
    # The draw is not by --seed, so that runs can be compared.
    return sorted(problems, key=lambda problem: _hash(question_key(identity(problem))))[:count]
