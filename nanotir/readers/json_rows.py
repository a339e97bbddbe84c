"""Read the rows of a JSON Lines or JSON file.

A file holds one JSON value, or one on each line. Each value is a row or a list of rows.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .columns import KNOWN_NAMES, first_present, lookup
from .text import read_text

_WRAPPER_KEYS = ("data", "rows", "examples", "items")
# How a file begins whose rows are all in one value: with a list, or with an object over many lines.
_ONE_DOCUMENT = re.compile(r'\s*+(\[(?!\{"from")|\{\s*\n)')


def read_json(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield the place and the content of each row. A broken line's content is a ValueError."""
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
    """Yield (line number, value): once if the text is one JSON value, and else for each line."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        has_more_values = str(error).startswith("Extra data")
        if _ONE_DOCUMENT.match(text) and not has_more_values:  # nothing says where a row starts
            raise ValueError(f"{file}, line 1: {_not_json(str(error))}") from None
        yield from _read_line_by_line(text)
    else:
        if isinstance(document, dict):
            document = _unwrap(document)
        yield 1, document


def _read_line_by_line(text: str) -> Iterator[tuple[int, Any]]:
    """Yield the value on each line, so that a broken line cannot take the next one with it."""
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            value = _not_json(f"{error.msg}: column {error.colno} of {line!a:.40}")
        except (ValueError, RecursionError) as error:  # an integer too long, or nesting too deep
            value = _not_json(str(error))
        yield number, value


def _not_json(cause: str) -> ValueError:
    return ValueError(
        f"not valid JSON ({cause}). Write one JSON object a line, or one list of objects."
    )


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
