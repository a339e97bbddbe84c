"""Find a row's gold answer, and write it in one form: 42, 42.0 and "042" all become "42"."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from .boxes import boxed_answer
from .columns import GROUND_TRUTH, RawRow, as_text, get_field, lookup, parse_if_json

# What a spreadsheet or pandas writes in place of a value, such as #N/A, nan or #DIV/0!.
_NO_VALUE = re.compile(r"#?n/a|nan|#[a-z/0]+[!?]", re.IGNORECASE)
_UNIT_IN_BRACKETS = re.compile(r"(?<=\d) \([A-Za-z][A-Za-z ]+\)$")  # ASDiv: "9 (apples)"
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3})")  # the two no-break spaces
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?")

# How a worked solution brings in its result: "A: 12", "Final answer: 12" or "So the answer is 12."
_ANSWER_MARK = re.compile(r"\nA:|(?i:\banswer is\b:?|\banswer\**:|<answer>)")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")  # but no LaTeX command
_CALCULATION = re.compile(r"\d ?(?:[-+*/x×÷]|\\times|\\cdot|\\div) ?\$?[\d.,]{1,30} ?= ?[<$\d]")
_NEXT_STEP = re.compile(r"\n|[a-z\d]\. [A-Z]|\b(?i:so|then|thus|therefore|hence|because)\b")


def read_answer(row: RawRow) -> str | None:
    """Return a row's gold answer, or None if it has none. Several come back as a JSON list."""
    answer = _stored_answer(row)
    question = get_field(row, "question")
    if answer is None:
        solution = str(row.get("solution")).strip()
        if re.fullmatch("[A-J]", solution):  # GPQA's solution is a letter
            return solution
        return boxed_answer(solution, question)  # MATH's worked solution ends in a box

    if is_list_of_texts(answer):
        options = [_final_answer(option, question) for option in answer]
        return _join_options([option for option in options if option], row)
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, list):
        return _list_as_text(answer)
    return _final_answer(answer, question)


def _stored_answer(row: RawRow) -> Any:
    """Return the answer as the row holds it, or None if no column has one."""
    answer = get_field(row, "answer")
    # AQuA's "correct" is the right letter. Elsewhere it is a verdict on a reply: true or false.
    is_verdict = isinstance(answer, bool) and answer is row.get("correct")
    if answer is None or is_verdict:
        return None
    accepted = parse_if_json(lookup(row, GROUND_TRUTH))  # Skywork lists all that it accepts
    if is_list_of_texts(accepted) and not isinstance(answer, list):
        return accepted
    return answer


def is_list_of_texts(value: Any) -> bool:
    """Say whether this is a list of one or more strings."""
    return isinstance(value, list) and bool(value) and all(isinstance(one, str) for one in value)


def _join_options(options: list[str], row: RawRow) -> str | None:
    """Make one gold answer of several, any of which is right: a JSON list of strings."""
    if len(options) <= 1:
        return options[0] if options else None
    if row.get("is_multiple_answer") is True:  # OlympiadBench: they are parts of one answer
        return ", ".join(options)
    return json.dumps(options)


def _list_as_text(values: list[Any]) -> str:
    """Write a vector or a matrix as one answer: [2, 7.0] becomes "[2, 7]"."""
    if not values or any(isinstance(value, str) for value in values):
        raise ValueError(
            "a list answer must hold numbers, or else the texts that are accepted, "
            f"not {values!r:.60}."
        )
    texts = [_list_as_text(one) if isinstance(one, list) else _answer_text(one) for one in values]
    return f"[{', '.join(texts)}]"


def _final_answer(answer: Any, question: Any) -> str | None:
    """Return a string or a number as text. Of a worked solution, return only the result."""
    text = _answer_text(answer)
    return boxed_answer(text, question) or _stated_answer(text) or text or None


def _stated_answer(solution: str) -> str | None:
    """Return the short answer that a solution's last line states, or None if it states none."""
    parts = _ANSWER_MARK.split(solution)
    if len(parts) == 1:
        return None
    answer = parts[-1].removesuffix("</answer>").removesuffix("I hope it is correct.")
    answer = answer.lstrip("* \n").rstrip(".* \n")
    if "\n" in answer or len(_WORD.findall(answer)) > 3:
        return None
    return _answer_text(answer)


def is_worked_solution(answer: str) -> bool:
    """Say whether a gold answer is the working of a problem, which no reply could ever equal."""
    if answer.startswith('["'):  # a list of accepted answers
        return False
    n_words = len(_WORD.findall(answer))
    n_numbers = len(re.findall(r"\d+(?:[.,]\d+)*", answer))
    if _CALCULATION.search(answer):
        return n_words >= 2 or "<<" in answer  # GSM8K marks its arithmetic as <<3*4=12>>
    return n_words >= 6 and n_numbers >= 2 and _NEXT_STEP.search(answer) is not None


def _answer_text(answer: Any) -> str:
    """Write a string or a number as text in one standard form, and refuse anything else."""
    if isinstance(answer, float) and math.isfinite(answer):
        answer = format(Decimal(repr(answer)), "f")  # 1e-05 -> 0.00001
    text = as_text(str(answer))
    text = text.split("####")[-1].strip()  # GSM8K: a worked solution, then "#### 72"
    if not isinstance(answer, str | int) or _NO_VALUE.fullmatch(text):
        raise ValueError(f"the answer must be a string or a number, not {answer!r:.60}.")
    text = _UNIT_IN_BRACKETS.sub("", text)
    return _plain_number(text) or text


def _plain_number(text: str) -> str | None:
    """Write a number with no plus sign and no spare zeros. Return None for any other text."""
    text = _THOUSANDS_SPACE.sub("", text)
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    number = format(Decimal(text), "f")  # Decimal is exact, and reads the digits of any script
    return number.rstrip("0").rstrip(".") if "." in number else number
