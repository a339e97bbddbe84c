"""Read the rows of a CSV or TSV file, and undo what a spreadsheet did to its answers."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .columns import KNOWN_NAMES, Row
from .text import MAX_ROW_CHARS, read_text

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 20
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


def read_table(file: Path, named_columns: dict[str, str]) -> Iterator[tuple[str, Row | ValueError]]:
    """Yield the place and the content of each row under the header, except for empty rows.

    The content of a row that cannot be read is a ValueError.
    """
    csv.field_size_limit(MAX_ROW_CHARS)
    text = read_text(file)
    lines = io.StringIO(text, newline=None)
    header, delimiter, header_line = _find_header(lines, named_columns, file)
    for name in header:
        if name and header.count(name) > 1:
            raise ValueError(
                f"{file}, line {header_line}: two columns are called {name!r}. Rename one."
            )

    answer_names = [*KNOWN_NAMES["answer"], named_columns.get("answer")]
    answer_columns = [name for name in header if name in answer_names]
    # Semicolons hint at a decimal comma.
    decimal_marks = _decimal_marks(text) if delimiter == ";" else {"."}

    is_fenced = _FENCE in text[: lines.tell()]  # in the lines up to the header

    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"line {header_line + 1}"
    try:
        for cells in reader:
            if is_fenced and _as_names(cells) == [_FENCE]:
                if lines.read().strip():
                    print(f"note: {file}, {place}: all after this fence left out", file=sys.stderr)
                return
            if not _are_blank(cells[len(header) :]):
                cause = f"more cells than the header has. Quote any that hold {delimiter!r}."
                yield place, ValueError(cause)
            elif _as_names(cells) == header:
                print(f"note: {file}, {place}: the header again, left out", file=sys.stderr)
            elif not _are_blank(cells):
                row = dict(zip(header, cells, strict=False))
                yield place, _restore_answers(row, answer_columns, decimal_marks)
            place = f"line {header_line + reader.line_num + 1}"  # a quoted cell may span lines
    except csv.Error as error:  # after a stray quote, nothing says where the next row starts
        raise ValueError(f"{file}, {place}: {error}. Check the quotes in this row.") from None


def _find_header(
    lines: Iterator[str], named_columns: dict[str, str], file: Path
) -> tuple[list[str], str, int]:
    """Read past the header, and return its column names, its delimiter and its line number.

    The header is the first line to name a question column, so a title may stand above it.
    """
    wanted = {*KNOWN_NAMES["question"], *KNOWN_NAMES["messages"], *named_columns.values()}
    for number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
        splits = {}
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            splits[delimiter] = _as_names(cells)
        # The right delimiter brings out the most wanted names.
        delimiter = max(splits, key=lambda option: len(wanted.intersection(splits[option])))
        header = splits[delimiter]
        if wanted.intersection(header) and (len(header) > 1 or header == ["messages"]):
            return header, delimiter, number
    raise ValueError(f"{file}: no header names a question column. Add one, or use --columns.")


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _decimal_marks(text: str) -> set[str]:
    """Return the decimal marks that a semicolon file clearly uses: ",", ".", both or neither.

    Cells like 2,5 or 0.125 settle it; 1,234 does not.
    """
    return {after_zero or other for after_zero, other in _CLEAR_DECIMAL.findall(text)}


def _restore_answers(row: Row, columns: list[str], decimal_marks: set[str]) -> Row | ValueError:
    """Return the row with its answers restored, or the error that says why one cannot be."""
    try:
        for name in columns:
            if name in row:
                row[name] = _restore_answer(row[name], decimal_marks)
    except ValueError as error:
        return error
    return row


def _restore_answer(cell: str, decimal_marks: set[str]) -> str:
    """Return an answer as it was before a spreadsheet changed it, with a decimal point."""
    # People write ="042" or '042 to make a spreadsheet keep a number as text.
    answer = re.sub(r'^="(.*)"$|^\'(?=\d)', r"\1", cell.strip())
    if _MANGLED.fullmatch(answer):
        raise ValueError(f"a spreadsheet has mangled the answer {answer}. Store answers as text.")
    if decimal_marks == {","} and _EUROPEAN_NUMBER.fullmatch(answer):
        ungrouped = re.sub(r"[.\s]", "", answer)
        return ungrouped.replace(",", ".")
    if decimal_marks != {"."} and _THOUSANDS_OR_FRACTION.fullmatch(answer):
        raise ValueError(f"{answer} may or may not be a fraction. Write it with no comma.")
    if "," in decimal_marks and _DECIMAL_COMMA.fullmatch(answer):
        return answer.replace(",", ".")
    return answer
