"""Which problems a run trains on, and which it holds out for evaluation."""

import hashlib
from collections.abc import Iterable, Iterator, Set
from dataclasses import fields
from itertools import compress
from pathlib import Path

from nanotir import migration
from nanotir.chat import Chat
from nanotir.console import report_selection
from nanotir.data import Problem, Trajectory, choose_problems
from nanotir.files import read_json_lines
from nanotir.graders import final_answer
from nanotir.readers.overlap import (
    A_TWIN,
    Twins,
    asked_in,
    group_repeats,
    identity,
    inner_keys,
    is_among,
    keys_of_each,
    known_by,
    question_key,
    question_keys,
    shows_held_out,
    squeezed,
    without_twins,
    wording_key,
)
from nanotir.recipes import Config
from nanotir.run.folder import RunFolder

_Sets = dict[str, list[Problem]]

_FEWEST_TO_SPLIT = 40  # problems
_FEWEST_HELD_OUT = 5
_MOST_HELD_OUT = 200


def _question_hashes(questions: Iterable[str]) -> set[str]:
    """Return the hashes by which a saved model knows its training questions."""
    return {_hash(key) for question in questions for key in inner_keys(question)}


def _wording_hashes(problems: Iterable[Problem]) -> set[str]:
    """Return the hashes by which a saved model knows a problem that is punctuated differently."""
    return {_hash(wording_key(text, one.answer)) for one in problems for text in known_by(one)}


def rl_hashes(problems: list[Problem]) -> set[str]:
    """Return the hashes of the problems that RL may train on."""
    texts = [text for problem in problems for text in known_by(problem)]
    return _question_hashes(texts) | _wording_hashes(problems)


def sft_hashes(trajectories: list[Trajectory], held_out: set[str]) -> set[str]:
    """Return the hashes of the questions that SFT may train on."""
    kept = [trajectory for trajectory in trajectories if not shows_held_out(trajectory, held_out)]
    texts = [text for trajectory in kept for text in asked_in(trajectory)]
    return _question_hashes(texts) | _wording_hashes(_solved_problems(kept))


def _solved_problems(trajectories: list[Trajectory]) -> set[Problem]:
    """Return the problem of each trajectory that has a gold answer or a boxed one."""
    solved = set()
    for trajectory in trajectories:
        questions = [turn["content"] for turn in trajectory.messages if turn["role"] == "user"]
        answer = trajectory.answer or final_answer(trajectory.messages[-1]["content"])
        if questions and answer:
            solved.add(Problem(questions[0], answer, row=trajectory.row))
    return solved


def keys_for_sft(
    trajectories: list[Trajectory], held_out: list[Problem], pool: list[Problem], folder: RunFolder
) -> set[str]:
    """Return the keys of the questions that SFT must leave out: those held out, and their twins.

    A question that also stands in RL's `pool`, with another seed, gives no problem away.
    """
    if _began_without_twins(folder):  # such a run goes on with the examples that it had
        rows = {identity(problem) for problem in held_out if problem.domain == "environment"}
        return question_keys(held_out) - rows
    solved = _solved_problems(trajectories)
    twins = solved - set(without_twins(list(solved), held_out))
    return question_keys(held_out, pool) | {question_key(twin.question) for twin in twins}


def _are_unseen(problems: list[Problem], seen: Set[str]) -> Iterator[bool]:
    """Say of each problem whether it has none of these hashes."""
    for problem, keys in zip(problems, keys_of_each(problems), strict=True):
        if problem.domain == "environment":  # with another seed, its question is a new problem
            keys = {question_key(identity(problem))}
        keys.add(wording_key(identity(problem), problem.answer))
        yield seen.isdisjoint(map(_hash, keys))


def unseen_sets(sets: _Sets, model: str, seen: set[str]) -> _Sets:
    """Leave out of each evaluation set the questions that `model` has `seen`, and say so."""
    kept_sets = {}
    for name, problems in sets.items():
        kept = list(compress(problems, _are_unseen(problems, seen)))
        if len(kept) < len(problems):
            total = len(group_repeats(problems))
            count = f"{total - len(group_repeats(kept))} of the {total} problems in {name}"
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

    source = str(cfg.problems)
    is_old = _began_without_twins(folder)
    if is_old:
        problems = [migration.problem_as_read_before(problem) for problem in problems]

    keys = question_keys(held_out)
    distinct, dropped = choose_problems(problems, keys, is_too_long)
    chosen = _without_questions(distinct, keys) if is_old else without_twins(distinct, held_out)
    dropped[A_TWIN] = len(distinct) - len(chosen)
    report_selection(f"Problems in {source}", len(chosen), +dropped)
    if cfg.reward_function and dropped["repeated"]:
        print(
            "Rows with the same question are repeats even if their other columns differ, since the "
            "model cannot see those. To train on each row, put what differs into its question."
        )
    if not cfg.hold_out:
        return chosen, []

    held_out_part = read_stored_problems(folder.path / "held_out.jsonl")  # a run keeps its split
    if not held_out_part:
        held_out_part = _draw_tenth(chosen, source, folder.trained_on, with_twins=not is_old)
    keys = question_keys(held_out_part, [] if is_old else chosen)
    trained_part, _ = choose_problems(chosen, keys)
    if is_old:
        trained_part = _without_questions(trained_part, keys)
    if held_out_part:
        _report_split(len(chosen), len(held_out_part), len(trained_part), source)
    return trained_part, held_out_part


def _draw_tenth(
    problems: list[Problem], source: str, seen: Set[str] = frozenset(), with_twins: bool = True
) -> list[Problem]:
    """Choose the problems to hold out: a tenth of them, within bounds, or none of too few.

    A problem is held out with all its twins, and only if the model has `seen` none of them.
    """
    # The draw is not by --seed, so that runs can be compared.
    problems = sorted(problems, key=lambda problem: _hash(question_key(identity(problem))))
    free = {place for place, is_new in enumerate(_are_unseen(problems, seen)) if is_new}
    count = min(max(len(free) // 10, _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    drawn: list[int] = []
    if len(free) >= _FEWEST_TO_SPLIT:
        twins = Twins(problems)
        for place in sorted(free):
            if place in free and len(drawn) < count:
                family = twins.family(place) if with_twins else {place}
                if family <= free and len(drawn) + len(family) <= count:
                    drawn += sorted(family)
                free -= family
    if not drawn:
        print(
            f"Nothing is evaluated: {source} has under {_FEWEST_TO_SPLIT} different problems that "
            "are new to the model, too few to hold some out. Pass --eval-problems FILE for a score."
        )
    return [problems[place] for place in drawn]


def _report_split(total: int, held_out: int, trained: int, source: str) -> None:
    """Account for every problem: it is held out, trained on, or holds a held-out question."""
    left_out = total - held_out - trained
    others = f" {left_out} more contain a held-out question, and are left out." if left_out else ""
    print(
        f"Held out {held_out} of the {total} problems in {source}, for evaluation.{others} The "
        f"other {trained} are for training. To train on all of them, pass --eval-problems FILE or "
        "--eval-problems None."
    )


def _began_without_twins(folder: RunFolder) -> bool:
    """Say whether a resumed run began before twins were known, and mark any other run.

    RL draws problems by their places in the pool, so such a run must go on with the pool it had.
    """
    if folder.saved and "pool" not in folder.saved["data"]:
        return True
    folder.digests["pool"] = "without twins"  # this goes into config.json
    return False


def _without_questions(problems: list[Problem], keys: set[str]) -> list[Problem]:
    """Leave out what such a run did: also an environment's other rows with a held-out question."""
    return [problem for problem in problems if not is_among(problem.question, keys)]
