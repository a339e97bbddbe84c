"""Read problems: a question with its gold answer, or with the tests that a program must pass."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from .answers import read_answer
from .columns import GROUND_TRUTH, Row, get_field, lookup, missing_field_error, parse_if_json
from .files import Source, convert_rows
from .questions import CHOICE_LETTERS, read_choices, read_question


def read_problems(source: Source, columns: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the question, answer, domain and tests of every problem in a source."""
    return convert_rows(source, columns, problem_from_row)


def problem_from_row(row: Row) -> dict[str, Any]:
    """Return the question, answer, domain and tests of one row."""
    question = read_question(row)

    tests = _read_tests(row)
    if tests:
        if row.get("test_list"):  # in MBPP, only a test says what the function is called
            question += f"\nIt must pass tests like this one:\n{row['test_list'][0]}"
        return {"question": question, "answer": "", "domain": "code", "tests": tests}

    answer = read_answer(row)
    if answer is None:
        raise missing_field_error("answer", row)
    choices = read_choices(row)
    if choices:
        answer = _choice_letter(row, answer, choices)
    domain = _read_domain(row, has_choices=bool(choices))
    return {"question": question, "answer": answer, "domain": domain, "tests": None}


def _data_source(row: Row) -> str:
    """Return the name of the data set that a row of a verl mixture came from."""
    return str(row.get("data_source")).lower()


def _read_tests(row: Row) -> dict[str, Any] | None:
    """Return a code problem's tests, in the form that `passes_tests` takes. Others have none."""
    if row.get("test_list"):  # MBPP
        lines = [row.get("test_setup_code") or ""]
        lines += [str(assertion) for assertion in row["test_list"]]
        return {"test_code": "\n".join(lines)}

    if row.get("test") and row.get("entry_point"):  # HumanEval
        return {
            "test_code": row["test"],
            "entry_point": row["entry_point"],
            "import_prefix": row.get("prompt") or "",  # its prompt has the imports
        }

    if "code" in _data_source(row):
        tests = parse_if_json(lookup(row, GROUND_TRUTH))
    else:
        tests = parse_if_json(get_field(row, "tests"))
        if not tests:
            return None
    if not isinstance(tests, dict) or not (tests.get("inputs") or tests.get("test_code")):
        raise ValueError("a code problem's tests need 'inputs' and 'outputs', or 'test_code'.")
    inputs = tests.get("inputs") or []
    outputs = tests.get("outputs") or []
    if len(inputs) != len(outputs):
        raise ValueError("its tests need one of 'outputs' for each of 'inputs'.")
    return tests


def _choice_letter(row: Row, answer: str, choices: list[str]) -> str:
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


def _read_domain(row: Row, has_choices: bool) -> str:
    """Return the domain of a problem that has no tests, in lower case."""
    data_source = _data_source(row)
    if "science" in data_source or "gpqa" in data_source:
        return "science"
    domain = get_field(row, "domain")
    if domain:
        return unicodedata.normalize("NFKC", str(domain)).strip(" .").lower()
    if has_choices or "unit" in row:
        return "science"
    return "math"
