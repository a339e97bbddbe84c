"""Turn a source into rows. A source is a file, a folder, or a Hub data set: id[:config][:split].

Each format's reader yields a row together with its place, such as "line 7", so that an error can
say where it is.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .columns import KNOWN_NAMES, Row, first_present, lookup, named_key, parse_columns
from .hub import read_hub
from .tables import read_table
from .text import MAX_ROW_CHARS, read_text

Source = str | os.PathLike[str]

# The files of a folder that are read.
_SUFFIXES = tuple(".parquet .jsonl .json .ndjson .csv .tsv .jsonl.gz .json.gz .csv.gz".split())
_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_WRAPPER_KEYS = ("data", "rows", "examples", "items")
_MAX_NESTING = 64
_NOT_BLANK = re.compile(r"\S")


def convert_rows(
    source: Source, columns: Sequence[str], convert: Callable[[Row], dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Yield `convert(row)` for every row of a source, or raise a ValueError that names the row.

    `columns` holds entries such as "answer=Result".
    """
    named_columns = parse_columns(columns)
    unseen_columns = set(named_columns.values())
    is_empty = True
    for place, value in _read_source(source, named_columns):
        is_empty = False
        try:
            row = _as_row(value)
            chosen = {}
            for field, name in named_columns.items():
                if name.split(".")[0] in row:
                    chosen[named_key(field)] = lookup(row, name)
                    unseen_columns.discard(name)
            converted = convert(row | chosen)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None
        yield converted

    if is_empty:
        raise ValueError(f"{source} holds no rows. Give a file that has some.")
    if unseen_columns:
        # Only a note: --columns serves all files of a command, and some may be in known layouts.
        name = min(unseen_columns)
        print(f"note: {source} has no column {name!r}; known names used", file=sys.stderr)


def _as_row(value: Any) -> Row:
    """Check that a value can be a row, and return it with its column names in lower case."""
    if isinstance(value, list):  # ORZ: [the question's turn, the answer's turn]
        value = {str(index): turn for index, turn in enumerate(value)}
    if not isinstance(value, dict):
        raise ValueError('a row must be a JSON object, as in {"question": ...}.')
    _check_nesting(value, depth=1)
    return {name.strip().lower(): cell for name, cell in value.items()}


def _check_nesting(container: dict | list, depth: int) -> None:
    """Refuse a list or object that holds others more than `_MAX_NESTING` levels deep."""
    if depth > _MAX_NESTING:
        raise ValueError(f"it is nested more than {_MAX_NESTING} deep. Flatten it.")
    children = container.values() if isinstance(container, dict) else container
    for child in children:
        if isinstance(child, dict | list):
            _check_nesting(child, depth + 1)


def _read_source(source: Source, named_columns: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Yield the place and the content of each row of a file, a folder or a Hub data set."""
    path = Path(source).expanduser()
    if path.exists():
        for file in _data_files(path):
            for place, row in _read_file(file, named_columns):
                yield f"{file}, {place}", row
        return

    name, *parts = str(source).split(":")
    is_local_data_set = bool(parts) and Path(name).is_dir()
    if not _is_hub_id(name) and not is_local_data_set:
        raise FileNotFoundError(f"{source} does not exist. Give a file, a folder or a Hub id.")
    for number, row in enumerate(read_hub(name, parts), 1):
        yield f"{source}, row {number}", row


def _is_hub_id(name: str) -> bool:
    """Say whether a name has the form owner/data-set."""
    if name.lower().endswith(_SUFFIXES):
        return False  # "data/train.jsonl" has that form too, but is surely a mistyped path
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None


def _data_files(path: Path) -> list[Path]:
    """Return the file itself, or a folder's data files in order, without the hidden ones."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.glob("[!.]*") if file.name.lower().endswith(_SUFFIXES))


def _read_file(file: Path, named_columns: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Read a file in the format that its name ends in. Any other name is taken for JSON."""
    if file.suffix.lower() == ".parquet":
        return _read_parquet(file)
    if file.name.lower().endswith(_TABLE_SUFFIXES):
        return read_table(file, named_columns)
    return _read_json(file)


def _read_parquet(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield the place and the content of each row of a parquet file."""
    import pyarrow.parquet  # slow to import, and needed only here

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256):
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{file} is not a whole parquet file ({error}). Get it again.") from None


def _read_json(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield the place and the content of each row of a JSON Lines or JSON file.

    Both are a series of JSON values, and each value is a row or a list of rows.
    """
    text = read_text(file)
    decoder = json.JSONDecoder()
    line = 1
    previous_start = 0
    next_value = _NOT_BLANK.search(text)
    while next_value:
        start = next_value.start()
        line += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{file}, line {line}: not valid JSON ({error}). Write one JSON object a line, "
                "or one list of objects."
            ) from None
        next_value = _NOT_BLANK.search(text, end)

        is_whole_file = line == 1 and next_value is None
        if is_whole_file and isinstance(value, dict):
            value = _unwrap(value)
        if _is_list_of_rows(value):
            for number, row in enumerate(value, 1):
                yield f"row {number}", row
        elif end - start > MAX_ROW_CHARS:
            raise ValueError(f"{file}, line {line}: over {MAX_ROW_CHARS} characters. Shorten it.")
        else:
            yield f"line {line}", value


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
