"""From "FILE.py:NAME" to the user's code, for --tools, --environment and --reward-function."""

import ast
import contextlib
import hashlib
import importlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import resolve_name
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any, Self

_Function = Callable[..., Any]
_NO_FILE = "<python>"  # stands for the file of a function that was passed from Python
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}

_added_folders: list[Path] = []  # those that the user's files have put on sys.path as they loaded


class _PassedFunction(str):
    """A function passed from Python. It reads as "<python>:NAME", so a Config can be saved."""

    function: _Function

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a method would copy its object


def tool_name(tool: str | _Function) -> str:
    """Return the entry of `Config.tools` that stands for a function. An entry stays as it is."""
    if isinstance(tool, str):
        return tool
    name = getattr(tool, "__name__", "")
    if not name.isidentifier():
        raise ValueError(f"{tool!r} has no name for the model to call. Define it with `def`.")
    entry = _PassedFunction(f"{_NO_FILE}:{name}")
    entry.function = tool
    return entry


def load_function(flag: str, entry: str) -> _Function:
    """Return the function that "FILE.py:NAME" names. Errors quote the `flag` that gave it."""
    if isinstance(entry, _PassedFunction):
        return entry.function
    file, _, name = entry.rpartition(":")
    if file == _NO_FILE:
        raise ValueError(
            f"{flag} {entry} was passed from Python, and is in no file. Pass the function again, "
            "or put it in a file and write FILE.py:NAME."
        )
    path = Path(file).absolute()
    if not path.is_file():
        raise ValueError(f"{flag} {entry} names no file. Write it as FILE.py:NAME.")
    try:
        module = _run_once(path.resolve(), path.read_bytes())
    except (Exception, SystemExit) as error:
        raise ValueError(f"{file} fails to load ({error!r}). Run it alone to see where.") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise ValueError(
            f"{file} has no function or class {name}, which {flag} names. Define it there."
        )
    return function


def fingerprint(entry: str) -> str:
    """Hash an entry's file, or a passed function's source. A resume notices an edit by this."""
    if isinstance(entry, _PassedFunction):
        content = _source(entry.function).encode()
    else:
        file = Path(entry.rpartition(":")[0])
        content = file.read_bytes() if file.is_file() else b""  # `load_function` names the mistake
    return hashlib.sha256(content).hexdigest()[:16]


def fingerprints(*entries: str | None) -> dict[str, str]:
    """Map each entry that is not None to its hash, and so each of the user's files it imports."""
    hashes = {}
    for entry in filter(None, entries):
        hashes[entry] = fingerprint(entry)
        for module, file in imported_modules(entry).items():
            if file:
                hashes[f"{module} (imported by {entry})"] = fingerprint(f"{file}:")
    return hashes


def imported_modules(entry: str) -> dict[str, Path | None]:
    """Map each module that an entry's file imports to its file, or to None for a library.

    The user's own modules lie in that file's folder, in the current one, or in one that the user's
    code adds to sys.path, which is known only once that code is loaded. Their imports count too.
    """
    start = file_of(entry)
    modules: dict[str, Path | None] = {}
    unread = [(start, "")] if start.is_file() else []
    while unread:
        for name in _imports(*unread.pop()):
            if name in modules or name.partition(".")[0] == "nanotir":
                continue
            modules[name] = file = _find_module(name, [start.parent, Path.cwd(), *_added_folders])
            if file:
                package = name if file.name == "__init__.py" else name.rpartition(".")[0]
                unread.append((file, package))
    return modules


def file_of(entry: str) -> Path:
    return Path(entry.rpartition(":")[0]).resolve()


def _imports(file: Path, package: str) -> Iterator[str]:
    """Yield whatever may be a module in a file's imports: for `from a import b`, a and a.b."""
    names = []
    with contextlib.suppress(SyntaxError, ValueError, ImportError):  # loading names the mistake
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
    for name in names:
        yield from accumulate(name.split("."), "{}.{}".format)


def _find_module(name: str, folders: list[Path]) -> Path | None:
    """Return a module's file in these folders. Of several, take the one that Python has loaded."""
    files = []
    for folder in folders:
        place = folder.joinpath(*name.split("."))
        for file in (place / "__init__.py", place.with_suffix(".py")):
            if file.is_file():
                files.append(file.resolve())
    if not files:
        return None
    loaded = Path(getattr(sys.modules.get(name), "__file__", None) or "").resolve()
    return loaded if loaded in files else files[0]


def _source(function: _Function) -> str:
    """Return a function's source or, where Python has kept none, what it was compiled to."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # it was typed at the prompt
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None:
            return function.__name__
        constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
        return repr((code.co_code, code.co_names, code.co_varnames, constants))


@cache
def _run_once(path: Path, content: bytes) -> ModuleType:
    """Run a file as a module. The content is in the cache's key, so an edit counts."""
    importlib.invalidate_caches()

    # The name is its own, since the file may well be called tools.py.
    module = ModuleType(f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
    # While it loads, its neighbours come first, as for any script. Later they hide no library.
    sys.path.insert(0, str(path.parent))
    folders_before = Counter(sys.path)
    try:
        with contextlib.chdir("."):  # it may change the folder that our paths start from
            exec(compile(content, path, "exec"), vars(module))
            for folder in map(Path, Counter(sys.path) - folders_before):
                if _LIBRARY_FOLDERS.isdisjoint(folder.parts):
                    _added_folders.append(folder.resolve())
    finally:
        sys.path.remove(str(path.parent))
        sys.path.append(str(path.parent))
    return module
