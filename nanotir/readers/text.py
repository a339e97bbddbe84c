"""Read a file, plain or gzipped, as text."""

import gzip
import io
import sys
import zlib
from pathlib import Path

import chardet

_MAX_FILE_BYTES = 2**31
_CHUNK_BYTES = 2**20

# Given a free choice, chardet takes the one accent of a short file for a letter of another script.
_UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be".split()
_CODE_PAGES = "cp1252 cp1250 cp1251 gb18030 cp932 cp949".split()  # Excel's, unless told otherwise

# The first bytes of a file give away its format.
_GZIP_START = b"\x1f\x8b"
_ZIP_START = b"PK\x03\x04"  # an .xlsx or .ods workbook is a zip archive
_XLS_START = b"\xd0\xcf\x11\xe0"


def read_text(file: Path) -> str:
    """Return the text of a file in Unicode, or in one of the common Windows code pages."""
    try:
        raw = _read_bytes(file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{file} is not a whole gzip file ({error}). Get it again.") from None
    encoding = chardet.detect(
        raw,
        include_encodings=_UNICODE + _CODE_PAGES,
        max_bytes=_MAX_FILE_BYTES,  # the first accent may be on the last line
        no_match_encoding="utf-8",
        compat_names=False,  # Python's names for the encodings
    )["encoding"]
    if encoding in _CODE_PAGES:
        print(f"note: {file} is not UTF-8, so it is read as {encoding}", file=sys.stderr)
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} cannot be decoded ({error}). Save it as UTF-8.") from None


def _read_bytes(file: Path) -> bytes:
    """Return the content of a file, unpacked if it is gzipped."""
    with open(file, "rb") as stored:
        start = stored.peek(4)
        if start.startswith((_ZIP_START, _XLS_START)):
            raise ValueError(f"{file} is a workbook or an archive. Save the rows as CSV.")
        stream = gzip.GzipFile(fileobj=stored) if start.startswith(_GZIP_START) else stored

        # Read in chunks, since a small gzip file can unpack to more than memory holds.
        content = io.BytesIO()
        while chunk := stream.read(_CHUNK_BYTES):
            content.write(chunk)
            if content.tell() > _MAX_FILE_BYTES:
                raise ValueError(f"{file} is over 2 GB. Split it into a folder, or use parquet.")
        return content.getvalue()
