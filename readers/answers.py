"""Find a row's gold answer, and write it in one form: 42, 42.0 and "042" all become "42"."""

import json
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from .columns import GROUND_TRUTH, Row, as_text, get_field, lookup, parse_if_json

# What a spreadsheet or pandas writes in place of a value, such as #N/A, nan or #DIV/0!.
_NO_VALUE = re.compile(r"#?n/a|nan|#[a-z/0]+[!?]", re.IGNORECASE)
_UNIT_IN_BRACKETS = re.compile(r"(?<=\d) \([A-Za-z][A-Za-z ]+\)$")  # ASDiv: "9 (apples)"
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3})")  # the two no-break spaces
_NUMBER = re.compile(r"(?P<sign>[+-]?)(?P<whole>\d+)(?:\.(?P<fraction>\d*))?")


def read_answer(row: Row) -> str | None:
    """Return the gold answer, or None if the row has none."""
    answer = get_field(row, "answer")
    # AQuA's "correct" is the right letter. Elsewhere it is a verdict on a reply: true or false.
    is_verdict = isinstance(answer, bool) and answer is row.get("correct")
    if answer is None or is_verdict:
        return _answer_in_solution(row)

    ground_truth = lookup(row, GROUND_TRUTH)
    accepted = answer if isinstance(answer, list) else parse_if_json(ground_truth)
    if isinstance(accepted, list) and all(isinstance(option, str) for option in accepted):
        if len(accepted) == 1:
            answer = accepted[0]
        elif len(accepted) > 1 and ground_truth:  # Skywork lists all that it accepts
            return json.dumps(accepted)

    text = _answer_as_text(answer)
    text = text.split("####")[-1].strip()  # GSM8K: a worked solution, then "#### 72"
    text = _UNIT_IN_BRACKETS.sub("", text)
    return _plain_number(text) or _last_box(text) or text or None


def _answer_in_solution(row: Row) -> str | None:
    """Return the answer that the "solution" column holds, if there is one."""
    solution = str(row.get("solution")).strip()
    if re.fullmatch("[A-J]", solution):  # GPQA's is a letter
        return solution
    return _last_box(solution)  # MATH's is a worked one that ends in a box


def _answer_as_text(answer: Any) -> str:
    """Write a string or a number as text, and refuse anything else."""
    if isinstance(answer, float) and math.isfinite(answer):
        answer = format(Decimal(repr(answer)), "f")  # 1e-05 -> 0.00001
    if not isinstance(answer, str | int) or _NO_VALUE.fullmatch(str(answer)):
        raise ValueError(f"the answer must be a string or a number, not {answer!r:.60}.")
    return as_text(str(answer))


def _plain_number(text: str) -> str | None:
    """Write a number with no plus sign and no spare zeros. Return None for any other text."""
    text = _THOUSANDS_SPACE.sub("", text)
    text = text.replace("\N{MINUS SIGN}", "-")
    number = _NUMBER.fullmatch(text)
    if number is None:
        return None
    sign = number["sign"].removeprefix("+")
    # NFKC turns full-width digits into ordinary ones.
    whole = unicodedata.normalize("NFKC", number["whole"]).lstrip("0") or "0"
    fraction = unicodedata.normalize("NFKC", number["fraction"] or "").rstrip("0")
    if fraction:
        return f"{sign}{whole}.{fraction}"
    return f"{sign}{whole}"


def _last_box(text: str) -> str | None:
    r"""Return what the last \boxed{...} holds, or None if there is none or it never closes."""
    _, box, rest = text.rpartition("\\boxed{")
    if not box:
        return None
    depth = 1
    for token in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is one token, and not counted
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return rest[: token.start()]
    return None
