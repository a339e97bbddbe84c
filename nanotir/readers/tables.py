"""Read the rows of a CSV or TSV file, and undo what a spreadsheet did to its answers."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .columns import KNOWN_NAMES, RawRow
from .text import read_text

_ASKING_COLUMNS = [*KNOWN_NAMES["question"], *KNOWN_NAMES["instruction"], *KNOWN_NAMES["messages"]]
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 20
_MAX_CELL_CHARS = 2**27
_FENCE = "```"  # Markdown's, around a table that was copied from a chat or a page

# A cell of a semicolon file whose comma or point can only be a decimal mark.
_CLEAR_DECIMAL = re.compile(
    r"""
    (?:^|;) "? -?
    (?: 0 ([.,]) \d+                                   # 0,125: no thousands begin with 0
      | \d [\d.,\ \xa0]{0,30} ([.,]) (?:\d\d?|\d{4,})  # 2,5: thousands have three digits
    )
    "? (?=;|\r?$)
    """,
    re.MULTILINE | re.VERBOSE,
)

# What a spreadsheet makes of an answer, beyond repair.
_MANGLED = re.compile(
    r"""
      \d\d?-[A-Z][a-z]{2}      # 2-Jan, a date made from 1/2
    | [A-Z][a-z]{2}-\d\d       # Jan-50, a date made from 1/50
    | \d[.,]\d{3,}E\+[1-9]\d   # 1.23457E+15, a long number that lost its last digits
    | \([\d.]+\)               # (7), which is -7 to an accountant
    | [\d.]+-                  # 7-, likewise
    """,
    re.VERBOSE,
)

_EUROPEAN_NUMBER = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+)(,\d+)?")  # 1.234,5 or 1 234,5
_THOUSANDS_OR_FRACTION = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # 1,234
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")  # 2,5

_NUMBER = re.compile(r"\s*-?[\d.,]*\d\s*")
_NO_QUESTION = re.compile(r"\W*|\W*(text|string|str)\W*|[(\[][^\W\d]*[)\]]", re.IGNORECASE)


class UnitsRow(dict[str, Any]):
    """A row under the header that gives each column's unit or type, as in ",kg,(m)"."""


def read_table(
    file: Path, named_columns: dict[str, str]
) -> Iterator[tuple[str, RawRow | ValueError]]:
    """Give the place and the content of each row under the header, except for empty rows.

    A row or an answer that cannot be read is a ValueError.
    """
    rows = _read_rows(file, named_columns)
    top = list(islice(rows, 2))
    readable = [row for _, row in top if isinstance(row, dict)]
    if [_has_data(row, named_columns) for row in readable] == [False, True]:
        top[0] = top[0][0], UnitsRow(readable[0])
    return chain(top, rows)


def _has_data(row: RawRow, named_columns: dict[str, str]) -> bool:
    """Say whether a row has a question or a number, which a row of units has not."""
    names = [*_ASKING_COLUMNS, named_columns.get("question", "question")]
    has_question = not all(_NO_QUESTION.fullmatch(str(row.get(name, ""))) for name in names)
    return has_question or any(_NUMBER.fullmatch(str(cell)) for cell in row.values())


def _read_rows(
    file: Path, named_columns: dict[str, str]
) -> Iterator[tuple[str, RawRow | ValueError]]:
    csv.field_size_limit(_MAX_CELL_CHARS)
    text = read_text(file)
    lines = io.StringIO(text, newline=None)
    header, delimiter, header_line = _find_header(lines, named_columns, file)
    for name in header:
        if name and header.count(name) > 1:
            raise ValueError(
                f"{file}, line {header_line}: two columns are called {name!r}. Rename one."
            )

    answer_columns = {*KNOWN_NAMES["answer"], named_columns.get("answer")}
    # Semicolons hint at a decimal comma.
    decimal_marks = _decimal_marks(text) if delimiter == ";" else {"."}

    is_fenced = _FENCE in text[: lines.tell()]  # in the lines up to the header

    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"line {header_line + 1}"
    try:
        for cells in reader:
            tidy_cells = _tidy(cells)
            if is_fenced and tidy_cells == [_FENCE]:
                if lines.read().strip():
                    print(f"note: {file}, {place}: all after this fence left out", file=sys.stderr)
                return
            if any(tidy_cells[len(header) :]):
                cause = f"more cells than the header has. Quote any that hold {delimiter!r}."
                yield place, ValueError(cause)
            elif tidy_cells == header:
                print(f"note: {file}, {place}: the header again, left out", file=sys.stderr)
            elif any(tidy_cells):
                row: RawRow = dict(zip(header, cells, strict=False))
                for name in row:
                    if name in answer_columns:
                        row[name] = _restore_answer(row[name], decimal_marks)
                yield place, row
            place = f"line {header_line + reader.line_num + 1}"  # a quoted cell may span lines
    except csv.Error as error:  # after a stray quote, nothing says where the next row starts
        raise ValueError(f"{file}, {place}: {error}. Check the quotes in this row.") from None


def _find_header(
    lines: io.StringIO, named_columns: dict[str, str], file: Path
) -> tuple[list[str], str, int]:
    """Read past the header, and return its column names, its delimiter and its line number.

    The header is the first line to name a question column, so a title may stand above it. An
    environment's table needs no such column. Its header is its first line, if that holds names.
    """
    wanted = {*_ASKING_COLUMNS, *named_columns.values()}
    first = None
    for number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
        splits = {}
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            splits[delimiter] = _tidy(cells)
        # The right delimiter brings out the most wanted names, or else the most cells.
        delimiter = max(splits, key=lambda one: (len(wanted & set(splits[one])), len(splits[one])))
        header = splits[delimiter]
        if wanted.intersection(header) and (len(header) > 1 or header == ["messages"]):
            # Under the header "kind,seed", the line "text,1" is data.
            is_data = first and all(first[0]) and len(first[0]) == len(header)
            if _are_names(header) or not is_data:
                return header, delimiter, number
        if not first and any(header) and _FENCE not in line:
            first = header, delimiter, number
            end_of_first = lines.tell()
    if not first or not _are_names(first[0]):
        raise ValueError(f"{file}: no header names a question column. Add one, or use --columns.")
    lines.seek(end_of_first)
    return first


def _are_names(cells: list[str]) -> bool:
    """Say whether a line could be a header: it has no number, and is not a title of some words."""
    if len(cells) == 1:
        return cells[0].isidentifier()
    return not any(_NUMBER.fullmatch(cell) for cell in cells)


def _tidy(cells: list[str]) -> list[str]:
    """Return the cells in the form that column names are compared in: trimmed, in lower case."""
    return [cell.strip().lower() for cell in cells]


def _decimal_marks(text: str) -> set[str]:
    """Return the decimal marks that a semicolon file clearly uses: ",", ".", both or neither.

    Cells like 2,5 or 0.125 settle it; 1,234 does not.
    """
    return {after_zero or other for after_zero, other in _CLEAR_DECIMAL.findall(text)}


def _restore_answer(cell: str, decimal_marks: set[str]) -> str | ValueError:
    """Return an answer as it was before a spreadsheet changed it, with a decimal point."""
    # People write ="042" or '042 to make a spreadsheet keep a number as text.
    answer = re.sub(r'^="(.*)"$|^\'(?=\d)', r"\1", cell.strip())
    if _MANGLED.fullmatch(answer):
        return ValueError(f"a spreadsheet has mangled the answer {answer}. Store answers as text.")
    if decimal_marks == {","} and _EUROPEAN_NUMBER.fullmatch(answer):
        ungrouped = re.sub(r"[.\s]", "", answer)
        return ungrouped.replace(",", ".")
    if decimal_marks != {"."} and _THOUSANDS_OR_FRACTION.fullmatch(answer):
        return ValueError(f"{answer} may or may not be a fraction. Write it with no comma.")
    if "," in decimal_marks and _DECIMAL_COMMA.fullmatch(answer):
        return answer.replace(",", ".")
    return answer
