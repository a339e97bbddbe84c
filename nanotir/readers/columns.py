"""Find a field in a row, under any of the names that data sets give its column."""

import json
from collections.abc import Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

RawRow = dict[str, Any]

WHOLE_ROW = "=row"  # under this key a row holds itself, with its column names as they were written
GROUND_TRUTH = "reward_model.ground_truth"  # where verl keeps an answer or a program's tests

# Column names match in any letter case, and a dot steps into a nested value. The first name that a
# row has wins. "0" and "1" are the two turns of an ORZ row.
KNOWN_NAMES = {
    "question": [
        *"question problem problem_text problem_description question_content".split(),
        *"prompt input query text 0.value".split(),  # LeetCodeDataset's prompt is its imports
    ],
    "instruction": ["instruction"],
    "system": "system system_prompt".split(),
    "context": "context body passage table".split(),
    "choices": "choices options question.choices".split(),
    "answer": [
        "answer",
        "final_answer",
        "answer_number",
        "answer_value",
        GROUND_TRUTH,
        "target",
        "gt",
        "gt_answer",
        "ground_truth",
        "expected_answer",
        "answerkey",
        "correct",
        "1.ground_truth.value",
    ],
    "unit": ["unit"],
    "domain": ["domain"],
    "tests": ["tests", "input_output"],
    "messages": "messages conversations traj".split(),
    "response": "response code".split(),
}

_MAX_TEXT_CHARS = 2**20
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def parse_columns(columns: Sequence[str]) -> dict[str, str]:
    """Map each field to the column that --columns names for it, as in "answer=Result"."""
    named_columns = {}
    for entry in columns:
        field, _, name = entry.partition("=")
        named_columns[field] = name.strip().lower()
    for field, name in named_columns.items():
        if field not in KNOWN_NAMES or not name:
            fields = ", ".join(KNOWN_NAMES)
            raise ValueError(f"write --columns as FIELD=NAME, with a field of {fields}.")
    return named_columns


def named_key(field: str) -> str:
    """Return the key under which a row holds the value that --columns chose for `field`."""
    return f"={field}"


def get_field(row: RawRow, field: str) -> Any:
    """Return a field from the column that --columns named, or else from a known column."""
    key = named_key(field)
    if key in row:
        return row[key]
    return first_present(row, KNOWN_NAMES[field])


def first_present(row: RawRow, names: Sequence[str]) -> Any:
    """Return the first value under one of `names` that is not None, or else None."""
    for name in names:
        value = lookup(row, name) if "." in name else row.get(name)
        if value is not None:  # an empty string counts, so that no other column replaces it
            return value
    return None


def lookup(value: Any, name: str) -> Any:
    """Follow a dotted name into a nested value. Return None if a step is missing."""
    for key in name.split("."):
        value = parse_if_json(value)
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def parse_if_json(value: Any) -> Any:
    """Return a nested value, which data sets store either as it is or as a JSON string."""
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def as_text(value: Any) -> str:
    """Return a value as text with Unix line ends. None is the empty text."""
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(lookup(part, "text"), str) for part in value):
        value = "".join(part["text"] for part in value)  # OpenAI's content parts
    if not isinstance(value, str):
        raise ValueError(f"expected text, not {value!r:.60}.")
    if len(value) > _MAX_TEXT_CHARS:
        raise ValueError(f"a text has over {_MAX_TEXT_CHARS} characters. Shorten it.")
    return value.replace("\r\n", "\n")


def check_storable(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a row's fields, or refuse them if they cannot be tokenized, or written as JSON."""
    try:
        _ENCODER.encode(fields).encode("utf-8")
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ValueError(f"{half!a} is only half of a character. Remove it.") from None
    return fields


def as_json_values(columns: RawRow) -> RawRow:
    """Return columns that JSON can hold. A date becomes text; NaN, bytes and images become None."""

    def stand_in(value: Any) -> str | None:
        return str(value) if isinstance(value, date | time | timedelta | Decimal | UUID) else None

    return json.loads(json.dumps(columns, default=stand_in), parse_constant=lambda _: None)


def missing_field_error(field: str, row: RawRow) -> ValueError:
    """Return the error for a row that lacks `field`, which says how to supply it."""
    columns = [name for name in row if name != WHOLE_ROW]
    return ValueError(
        f"no {field}. Put it under one of {KNOWN_NAMES[field][:5]}, or name its column with "
        f"--columns {field}=NAME. This row has {columns}; docs/data.md shows how to convert one."
    )
