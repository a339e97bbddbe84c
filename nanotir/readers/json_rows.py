"""Read the rows of a JSON Lines or JSON file.

Both are a series of JSON values, and each value is a row or a list of rows.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .columns import KNOWN_NAMES, first_present, lookup
from .text import read_text

_WRAPPER_KEYS = ("data", "rows", "examples", "items")
_NOT_BLANK = re.compile(r"\S")
# How a file begins whose rows are all in one value: with a list, or with an object over many lines.
_ONE_DOCUMENT = re.compile(r'\s*+(\[(?!\{"from")|\{\s*\n)')


def read_json(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield the place and the content of each row. That of a broken line is a ValueError."""
    text = read_text(file)
    if text.startswith("```"):  # copied from a chat or a page, with its Markdown fence
        text = re.sub(r"(?m)^```\w*", "", text)
    for line, value in _read_values(text, file):
        if _is_list_of_rows(value):
            for number, row in enumerate(value, 1):
                yield f"row {number}", row
        else:
            yield f"line {line}", value


def _read_values(text: str, file: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value of a text, after the number of the line that it starts on."""
    line = 1
    previous_start = 0
    is_first = True
    next_value = _NOT_BLANK.search(text)
    while next_value:
        start = next_value.start()
        line += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if is_first and _ONE_DOCUMENT.match(text):  # nothing says where its next row starts
                raise ValueError(f"{file}, line {line}: {_not_json(str(error))}") from None
            yield from _read_line_by_line(text[start:], line)
            return
        next_value = _NOT_BLANK.search(text, end)
        is_first = False

        is_whole_file = line == 1 and next_value is None
        if is_whole_file and isinstance(value, dict):
            value = _unwrap(value)
        yield line, value


def _read_line_by_line(text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Yield the value on each line, so that a broken line cannot take the next one with it."""
    for number, line in enumerate(text.split("\n"), first_line):
        if not line.strip():
            continue
        try:
            value = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            value = _not_json(f"{error.msg}: column {error.colno} of {line!a:.40}")
        except RecursionError as error:
            value = _not_json(str(error))
        yield number, value


def _not_json(cause: str) -> ValueError:
    return ValueError(
        f"not valid JSON ({cause}). Write one JSON object a line, or one list of objects."
    )


def _parse_integer(digits: str) -> int | ValueError:
    """Return an integer. One too long for Python becomes an error, which spoils only its row."""
    try:
        return int(digits)
    except ValueError:
        return ValueError(f"an integer has {len(digits)} digits. Write it as a string.")


_DECODER = json.JSONDecoder(parse_int=_parse_integer)


def _unwrap(value: dict[str, Any]) -> Any:
    """Return the rows inside a wrapper such as {"data": [...]}, or the value if it is a row."""
    names = {name.lower() for name in value}
    is_row = "messages" in names or not names.isdisjoint(KNOWN_NAMES["question"])
    rows = first_present(value, _WRAPPER_KEYS)
    if isinstance(rows, list) and not is_row:
        return rows
    return value


def _is_list_of_rows(value: Any) -> bool:
    """Tell a list of rows from ORZ's single row, which is a list of turns that each have "from"."""
    if not isinstance(value, list):
        return False
    return not value or lookup(value[0], "from") is None
