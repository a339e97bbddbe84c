"""Turn a source into rows. A source is a file, a folder, or a Hub data set: id[:config][:split].

Each format's reader yields a row together with its place, such as "line 7", so that an error can
say where it is. For a row that it cannot read, it yields a ValueError and goes on.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .columns import WHOLE_ROW, RawRow, lookup, named_key, parse_columns
from .hub import read_hub
from .json_rows import read_json
from .tables import UnitsRow, read_table

Source = str | os.PathLike[str]
RowHook = Callable[[RawRow], None]

# The files of a folder that are read.
_SUFFIXES = tuple(".parquet .jsonl .json .ndjson .csv .tsv .jsonl.gz .json.gz .csv.gz".split())
_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_MAX_NESTING = 64

# Up to two bad rows, or up to 5%, may be typos. More suggest that the source is being misread.
_TOLERATED_BAD_ROWS = 2
_TOLERATED_BAD_SHARE = 0.05


def convert_rows(
    source: Source,
    columns: Sequence[str],
    convert: Callable[[RawRow], dict[str, Any]],
    skip_bad_rows: bool = False,
    on_row: RowHook | None = None,  # sees each row before it is converted
) -> Iterator[dict[str, Any]]:
    """Yield `convert(row)` for every row of a source, or raise a ValueError that names the row.

    `columns` holds entries such as "answer=Result". With `skip_bad_rows`, a few bad rows are left
    out and counted. Too many raise the error once all rows have been read.
    """
    named_columns = parse_columns(columns)
    unseen_columns = set(named_columns.values())
    converted: dict[int, dict[str, Any]] = {}  # a cache: DAPO-Math-17k has each row 100 times
    n_rows = 0
    n_bad = 0
    first_bad = ""
    for place, value in _read_source(source, named_columns):
        n_rows += 1
        try:
            row = _as_row(value)
            if on_row:
                on_row(row)
            if isinstance(value, UnitsRow):
                raise ValueError("this is a row of units, not of data. Remove the row.")
            chosen = {WHOLE_ROW: value if isinstance(value, dict) else row}
            for field, name in named_columns.items():
                if name.split(".")[0] in row:
                    chosen[named_key(field)] = lookup(row, name)
                    unseen_columns.discard(name)
            key = hash(repr(value))
            if not converted.get(key):
                converted[key] = convert(row | chosen)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            if not skip_bad_rows:
                raise ValueError(f"{place}: {_cause(error)}") from None
            n_bad += 1
            first_bad = first_bad or f"{place}: {_cause(error)}"
        else:
            yield converted[key]

    if n_rows == 0:
        raise ValueError(f"{source} holds no rows. Give a file that has some.")
    if n_bad:
        _report_bad_rows(n_bad, n_rows, first_bad)
    if unseen_columns:
        # Only a note: --columns serves all files of a command, and some may be in known layouts.
        name = min(unseen_columns)
        print(f"note: {source} has no column {name!r}; known names used", file=sys.stderr)


def _cause(error: Exception) -> str:
    """Say why a row is bad. Any error but a ValueError comes from a value of the wrong type."""
    if isinstance(error, ValueError):
        return str(error)
    return f"a value has the wrong form ({error!r:.100}). docs/data.md shows the layouts."


def _report_bad_rows(n_bad: int, n_rows: int, first_bad: str) -> None:
    """Print how many rows were left out, or raise a ValueError if they are too many."""
    is_tolerated = n_bad <= max(_TOLERATED_BAD_ROWS, _TOLERATED_BAD_SHARE * n_rows)
    if n_bad == n_rows or not is_tolerated:
        raise ValueError(
            f"too many bad rows to leave out: {n_bad} of {n_rows}. The first is {first_bad}"
        )
    noun = "row" if n_bad == 1 else "rows"
    print(
        f"note: left out {n_bad} bad {noun} of {n_rows}. The first is {first_bad}", file=sys.stderr
    )


def _as_row(value: Any) -> RawRow:
    """Check that a value can be a row, and return it with its column names in lower case."""
    if isinstance(value, ValueError):
        raise value
    if isinstance(value, list):  # ORZ: [the question's turn, the answer's turn]
        value = {str(index): turn for index, turn in enumerate(value)}
    if not isinstance(value, dict):
        raise ValueError('a row must be a JSON object, as in {"question": ...}.')
    _check_values(value, depth=1)
    return {name.strip().lower(): cell for name, cell in value.items()}


def _check_values(container: dict | list, depth: int) -> None:
    """Refuse a list or object that is nested too deep, or holds a value that was not readable."""
    if depth > _MAX_NESTING:
        raise ValueError(f"it is nested more than {_MAX_NESTING} deep. Flatten it.")
    children = container.values() if isinstance(container, dict) else container
    for child in children:
        if isinstance(child, dict | list):
            _check_values(child, depth + 1)
        elif isinstance(child, ValueError):
            raise child


def _read_source(source: Source, named_columns: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Yield the place and the content of each row of a file, a folder or a Hub data set."""
    path = Path(source).expanduser()
    if path.exists():
        for file in _data_files(path):
            try:
                for place, row in _read_file(file, named_columns):
                    yield f"{file}, {place}", row
            except MemoryError:
                raise ValueError(
                    f"{file} does not fit in memory. Split it into a folder."
                ) from None
        return

    name, *parts = str(source).split(":")
    is_local_data_set = bool(parts) and Path(name).is_dir()
    if not _is_hub_id(name) and not is_local_data_set:
        raise FileNotFoundError(f"{source} does not exist. Give a file, a folder or a Hub id.")
    for number, row in enumerate(read_hub(name, parts), 1):
        yield f"{source}, row {number}", _without_padding(row)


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
    return read_json(file)


def _read_parquet(file: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet  # slow to import, and needed only here

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256):
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", _without_padding(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{file} is not a whole parquet file ({error}). Get it again.") from None


def _without_padding(value: Any, in_arguments: bool = False) -> Any:
    """Drop the nulls in calls' arguments. Arrow gives each call the keys of all the others."""
    if isinstance(value, list):
        return [_without_padding(item, in_arguments) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if in_arguments and item is None:
            continue
        kept[key] = _without_padding(item, in_arguments or key in ("arguments", "input"))
    return kept
