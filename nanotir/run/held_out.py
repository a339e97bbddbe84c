"""Which problems a run trains on, and which it holds out for evaluation."""

import hashlib
from dataclasses import replace
from pathlib import Path

from nanotir.chat import Chat
from nanotir.console import report_selection
from nanotir.data import Problem, choose_problems, question_key
from nanotir.files import read_json_lines
from nanotir.recipes import Config
from nanotir.sizes import is_sample

_FEWEST_TO_SPLIT = 40  # problems
_FEWEST_HELD_OUT = 5
_MOST_HELD_OUT = 200


def without_stand_ins(cfg: Config) -> Config:
    """With --hold-out, drop the demo's test set from --eval-problems."""
    if not cfg.hold_out:
        return cfg
    sources = tuple(source for source in cfg.eval_problems or () if not is_sample(source))
    return replace(cfg, eval_problems=sources or None)


def question_keys(problems: list[Problem]) -> set[str]:
    return {question_key(problem.question) for problem in problems}


def read_stored_problems(file: Path) -> list[Problem]:
    """Read problems that a run wrote, as they are, whatever the readers have learnt since."""
    rows = read_json_lines(file)
    return [Problem(row["question"], row["answer"], row["domain"], row["tests"]) for row in rows]


def split_problems(
    problems: list[Problem], held_out: list[Problem], chat: Chat, cfg: Config, run_folder: Path
) -> tuple[list[Problem], list[Problem]]:
    """Return the problems that RL trains on, and those that --hold-out takes from them."""

    def is_too_long(problem: Problem) -> bool:
        return len(chat.prompt(problem.question)) > cfg.max_prompt_tokens

    chosen, dropped = choose_problems(problems, question_keys(held_out), is_too_long)
    report_selection(f"Problems in {cfg.problems}", len(chosen), dropped)
    if not cfg.hold_out:
        return chosen, []
    own_part = read_stored_problems(run_folder / "held_out.jsonl")  # a run keeps its split
    own_part = own_part or _draw_tenth(chosen, cfg.problems)
    keys = question_keys(own_part)
    return [problem for problem in chosen if question_key(problem.question) not in keys], own_part


def _draw_tenth(problems: list[Problem], source: str) -> list[Problem]:
    """Choose the problems to hold out, and say so."""
    if len(problems) < _FEWEST_TO_SPLIT:
        print(
            f"Nothing is evaluated: {source} has under {_FEWEST_TO_SPLIT} problems, too few to "
            "hold some out. Pass --eval-problems FILE for a score."
        )
        return []

    def lot(problem: Problem) -> bytes:  # not by --seed, so that runs can be compared
        return hashlib.sha256(question_key(problem.question).encode()).digest()

    count = min(max(len(problems) // 10, _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    print(
        f"Held out {count} of the {len(problems)} problems in {source}, for evaluation. To train "
        "on all of them, pass --eval-problems FILE or --eval-problems None."
    )
    return sorted(problems, key=lot)[:count]
