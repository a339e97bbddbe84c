"""Read a file, plain or gzipped, as text."""

import gzip
import io
import json
import sys
import zlib
from pathlib import Path

from bs4 import UnicodeDammit

MAX_ROW_CHARS = 2**27

_MAX_FILE_BYTES = 2**31
_CHUNK_BYTES = 2**20

# The first bytes of a file give away its format.
_GZIP_START = b"\x1f\x8b"
_ZIP_START = b"PK\x03\x04"  # an .xlsx or .ods workbook is a zip archive
_XLS_START = b"\xd0\xcf\x11\xe0"


def read_text(file: Path) -> str:
    """Return the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    raw = _read_bytes(file)
    if not raw:
        return ""  # the library would warn of damage

    # The library takes the first encoding that fits every byte.
    encodings = [
        json.detect_encoding(raw),  # UTF-8, -16 or -32, even with no byte-order mark
        "windows-1252",  # what Excel writes, unless it is told not to
        "latin-1",  # fits any bytes, which keeps the library from guessing
    ]
    decoded = UnicodeDammit(raw, user_encodings=encodings)

    if decoded.unicode_markup is None or decoded.original_encoding == "latin-1":
        raise ValueError(f"{file} is damaged, or in an unknown encoding. Save the file as UTF-8.")
    if decoded.original_encoding == "windows-1252":
        print(f"note: {file} is not UTF-8, so it is read as Windows-1252", file=sys.stderr)
    return decoded.unicode_markup


def _read_bytes(file: Path) -> bytes:
    """Return the content of a file, unpacked if it is gzipped."""
    with open(file, "rb") as stream:
        start = stream.peek(4)
        if start.startswith((_ZIP_START, _XLS_START)):
            raise ValueError(f"{file} is a workbook or an archive. Save the rows as CSV.")
        if not start.startswith(_GZIP_START):
            return _read_up_to_limit(stream, file)
        try:
            return _read_up_to_limit(gzip.GzipFile(fileobj=stream), file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{file} is not a whole gzip file ({error}). Get it again.") from None


def _read_up_to_limit(stream: io.BufferedIOBase, file: Path) -> bytes:
    """Read a stream in chunks, since a small gzip file can unpack to more than memory holds."""
    chunks = []
    size = 0
    while chunk := stream.read(_CHUNK_BYTES):
        size += len(chunk)
        if size > _MAX_FILE_BYTES:
            raise ValueError(f"{file} is over 2 GB. Split it into a folder, or use parquet.")
        chunks.append(chunk)
    return b"".join(chunks)
