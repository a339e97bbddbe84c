"""The files that a run stores and reads back. A kill at any moment must leave them readable."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_locks: set[int] = set()  # the descriptors of the folders that this process has locked


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Give a path to write a file or folder at, and rename it to `target` once it is whole."""
    unfinished = unfinished_path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(unfinished, ignore_errors=True)  # a kill may have left one
    try:
        yield unfinished
    except OSError as error:
        shutil.rmtree(unfinished, ignore_errors=True)  # on a full disk, the next try needs the room
        with suppress(OSError):
            unfinished.unlink()
        raise _cannot_write(target, error) from error
    if unfinished.is_dir():
        shutil.rmtree(target, ignore_errors=True)  # a rename replaces a file, but no full folder
    unfinished.replace(target)


@contextmanager
def locked_folder(folder: Path, owner: Path) -> Iterator[None]:
    """Keep other processes out of `owner`, by a lock on `folder`, until the block or we end.

    The folder is made if it is missing, and removed again if it is then still empty. If a
    process that was told to stop still holds the lock, wait for it: it ends with its save.
    """
    if folder.is_file():
        raise FileExistsError(f"{folder} is in use, and is never overwritten. Pass a new --out.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    descriptor = _try_to_lock(folder, owner)
    if descriptor is None:
        print(f"Waiting for the stopped run in {owner} to finish its save.", flush=True)
    while descriptor is None:
        time.sleep(0.2)
        descriptor = _try_to_lock(folder, owner)
    _locks.add(descriptor)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        _locks.remove(descriptor)
        os.close(descriptor)


def _try_to_lock(folder: Path, owner: Path) -> int | None:
    """Return a descriptor that holds the folder's lock, or None if its holder is about to end."""
    import fcntl  # not at the top, so that stopping.py can first advise Windows users

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), folder.stat()):  # or it was removed and made anew
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError:
        return descriptor  # some network file systems have no locks
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # see `mark_locks_as_ending`
    except BlockingIOError:
        raise FileExistsError(f"a run is going on in {owner}. Stop it first.") from None
    finally:
        os.close(descriptor)
    return None


def mark_locks_as_ending() -> None:
    """Make our locks shared ones. They still keep others out, but tell them to wait for us."""
    import fcntl

    for descriptor in list(_locks):
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def unfinished_path(target: Path) -> Path:
    """Return the hidden name under which `target` is written until it is whole."""
    return target.with_name(f".{target.name}.partial")


def read_json_object(file: Path) -> dict[str, Any]:
    """Return the object in a JSON file. A file that does not exist yet holds an empty one."""
    if not file.is_file():
        return {}
    try:
        value = json.loads(file.read_text(encoding="utf-8"))
        if not isinstance(value, dict):
            raise ValueError("it holds no object")
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}). Fix it, or pass a new --out.") from None
    return value


def write_json_object(file: Path, value: dict[str, Any]) -> None:
    with write_atomically(file) as unfinished:
        unfinished.write_text(json.dumps(value, indent=2))


def append_json_line(file: Path, row: Any) -> None:
    try:
        with open(file, "a", encoding="utf-8") as stream:
            stream.write(json.dumps(row) + "\n")
    except OSError as error:
        raise _cannot_write(file, error) from error


def _cannot_write(file: Path, error: OSError) -> OSError:
    """Return the same error, with the name of the file and the likely fix."""
    named = OSError(f"cannot write {file} ({error}). If the disk is full, free some space.")
    named.errno = error.errno
    return named


def write_json_lines(file: Path, rows: Iterable[Any]) -> None:
    with write_atomically(file) as unfinished, open(unfinished, "w", encoding="utf-8") as stream:
        for row in rows:
            stream.write(json.dumps(row) + "\n")


def read_json_lines(file: Path) -> list[Any]:
    """Return the value on each line. A file that does not exist yet has none.

    A last line that lacks its newline and does not parse is left out: it is still being written,
    or a kill has cut it short.
    """
    if not file.is_file():
        return []
    lines = file.read_text(encoding="utf-8", errors="replace").split("\n")
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            rows.append(json.loads(line))
        except ValueError:
            if number < len(lines):
                raise ValueError(f"{file} is damaged from line {number} on. Fix it.") from None
    return rows


class Digest:
    """A short hash of JSON values, by which a resumed run knows its inputs again."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._hash = hashlib.sha256()
        for value in values:
            self.add(value)

    def add(self, value: Any) -> None:
        self._hash.update(json.dumps(value, default=str).encode())  # parquet has dates, too

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]
