"""Read problems: a question with its gold answer, or with the tests that a program must pass."""

import re
from typing import Any

from .answers import is_worked_solution, read_answer
from .code_tests import example_test, read_tests, starter_code
from .columns import (
    WHOLE_ROW,
    RawRow,
    as_json_values,
    check_storable,
    get_field,
    missing_field_error,
)
from .domains import read_domain
from .questions import (
    CHOICE_LETTERS,
    question_as_written,
    read_choices,
    read_question,
    read_system,
    with_instruction,
)
from .units import move_power_of_ten, read_unit

# What a spreadsheet calls the row that sums up its columns: "Total", "Grand total (12 rows):".
_SUMMARY_LABEL = re.compile(
    r"""
    (grand [ ] | sub [- ]?)? (totals? | totale | sum | summe | gesamt | average | mean | count)
    ([ ] (rows | questions | problems | answers))? ([ ]? \( \d+ [a-z ]* \))? (: [ ]? \d*)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_HOLDS_TESTS = re.compile("test|input_output|reward_model", re.IGNORECASE)  # a column's name
_MAX_TEST_CHARS = 10_000  # of a column that is kept; every saved episode has a copy of the row


def problem_from_row(row: RawRow) -> dict[str, Any]:
    """Return the fields of one row's `Problem`."""
    fields = check_storable(_question_and_gold(row) | {"system": read_system(row)})
    columns = _original_columns(row)
    if fields["tests"]:
        columns = {
            name: cell for name, cell in columns.items() if not _is_large_test(row, name, cell)
        }
    return fields | {"row": as_json_values(columns)}


def _question_and_gold(row: RawRow) -> dict[str, Any]:
    """Return the question, answer, domain and tests of one row."""
    choices = read_choices(row)
    unit = read_unit(row)
    question = read_question(row, choices, unit)
    _refuse_summary_row(row)

    tests = read_tests(row)
    if tests:
        question += example_test(row) + starter_code(row, question, tests)
        return {"question": question, "answer": "", "domain": "code", "tests": tests}

    answer = read_answer(row)
    if answer is None:
        raise missing_field_error("answer", row)
    if choices:
        answer = _choice_letter(row, answer, choices)
    elif unit:
        answer, unit = move_power_of_ten(answer, unit)
        question = read_question(row, choices, unit)

    domain = read_domain(row, has_choices=bool(choices))
    if domain == "math" and is_worked_solution(answer):
        raise ValueError(
            f"the answer is a worked solution: {answer!r:.60}. End it with a line such as "
            '"Answer: 12". If your own reward function reads it whole, give the row a "domain" '
            'other than "math".'
        )
    return {"question": question, "answer": answer, "domain": domain, "tests": None}


def task_from_row(row: RawRow) -> dict[str, Any]:
    """Return an environment's problem. Only its question is shown, and `reset` may supply that."""
    _refuse_summary_row(row)
    question = with_instruction(row, question_as_written(row))
    fields = {"question": question, "answer": str(row.get("answer", "")), "domain": "environment"}
    return check_storable(fields | {"row": _original_columns(row), "system": read_system(row)})


def _original_columns(row: RawRow) -> dict[str, Any]:
    """Return a row's columns, named as they were written. curate.py keeps those under "row"."""
    is_curated = "domain" in row and isinstance(row.get("row"), dict)
    whole = row["row"] if is_curated else row[WHOLE_ROW]
    return {name: cell for name, cell in whole.items() if name}


def _is_large_test(row: RawRow, name: str, cell: Any) -> bool:
    """Say whether a code problem's column holds so much test data that only `tests` keeps it."""
    holds_tests = _HOLDS_TESTS.search(name) or cell is get_field(row, "tests")
    return bool(holds_tests) and len(str(cell)) > _MAX_TEST_CHARS


def _refuse_summary_row(row: RawRow) -> None:
    """Raise a ValueError for the row of totals under a spreadsheet's problems."""
    label = get_field(row, "question") or get_field(row, "instruction")
    if isinstance(label, str) and label.strip().isdigit():  # a count, with the label further left
        label = next(iter(row.values()))
    if isinstance(label, str) and _SUMMARY_LABEL.fullmatch(label.strip()):
        raise ValueError(f"{label!r} heads a row of totals, not a problem. Remove the row.")


def _choice_letter(row: RawRow, answer: str, choices: list[str]) -> str:
    """Return the right choice's letter. `answer` is that letter, its text, or its index from 0."""
    letters = list(CHOICE_LETTERS[: len(choices)])
    if answer.strip("()") in letters:
        return answer.strip("()")

    by_index = set()
    by_text = set()
    for index, choice in enumerate(choices):
        if answer == str(index):
            by_index.add(letters[index])
        if answer == choice:
            by_text.add(letters[index])

    # The integer 1 is an index. The string "1" may as well be the text of a choice.
    is_index = bool(by_index) and type(get_field(row, "answer")) is int
    readings = by_index if is_index else by_index | by_text
    if len(readings) != 1:
        raise ValueError(f"the answer {answer!r} names no single choice. Give its capital letter.")
    return readings.pop()
