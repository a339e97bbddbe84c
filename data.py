"""data.py: read problems and trajectories from JSON Lines or JSON files, gzipped or not.

    problem      {"question": "What is 12 * 34?", "answer": "408"}
    trajectory   {"messages": [...], "answer": "408"}

Messages are in the OpenAI style. A reply that holds python and output fences is split into calls
and tool messages, so the rest of the code sees one layout. Loaders return every row or raise a
ValueError that names it; choosing among the rows is the job of the stage that uses them.

    python data.py FILE    prints what was read

Imports: the standard library only.
"""

import argparse
import gzip
import json
import os
import re
import signal
import sys
import unicodedata
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

_Row = dict[str, Any]
_Item = TypeVar("_Item")
_Source = str | os.PathLike[str]

# Column names, in any letter case. The first that a row has is used.
_QUESTION = ("question", "problem", "input", "prompt")
_ANSWER = ("answer", "target", "gt", "final_answer")
_TRANSCRIPT = ("response", "code")
_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonl.gz", ".json.gz")
_FENCED_CALL = re.compile(
    r"\n?```python[ \t]*\n((?:(?!\n```).)*)\n```\s*```output[ \t]*\n(.*?)\n?```\n?", re.DOTALL
)


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str
    domain: str = "math"
    tests: Any = None  # the test cases of a code problem, as plain JSON data


@dataclass(frozen=True)
class Trajectory:
    messages: list[dict[str, Any]]
    answer: str | None = None  # the gold answer, where the file has one


def load_problems(source: _Source) -> list[Problem]:
    """Every problem in a file, or in the files of a folder."""
    return _load(source, _problem)


def load_trajectories(source: _Source) -> list[Trajectory]:
    """Every trajectory in a file, or in the files of a folder."""
    return _load(source, _trajectory)


def question_key(question: str) -> str:
    """Two questions with the same key are the same problem: spacing and case do not count."""
    return "".join(unicodedata.normalize("NFC", question).casefold().split())


def _load(source: _Source, convert: Callable[[_Row], _Item]) -> list[_Item]:
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{source} does not exist. Give the path of a file or a folder.")
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.glob("[!.]*") if file.name.lower().endswith(_SUFFIXES))
    items = []
    for file in files:
        for place, row in _read_rows(file):
            try:
                if not isinstance(row, dict):
                    raise ValueError('a row must be a JSON object, as in {"question": ...}.')
                items.append(convert({key.strip().lower(): value for key, value in row.items()}))
            except ValueError as error:
                raise ValueError(f"{file}, {place}: {error}") from None
    if not items:
        raise ValueError(f"{source} holds no rows. Give a JSON Lines or JSON file that has some.")
    return items


def _read_rows(file: Path) -> list[tuple[str, Any]]:
    """Each row with its place in the file. JSON Lines and JSON are both a series of JSON values."""
    text = _read_text(file)
    decoder, not_blank = json.JSONDecoder(), re.compile(r"\S")
    rows: list[tuple[str, Any]] = []
    line, previous, end = 1, 0, 0
    while found := not_blank.search(text, end):
        start = found.start()
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{file}, line {line}: not valid JSON ({error}). Write one JSON object a line, "
                "or one list of objects."
            ) from None
        if isinstance(value, list):
            rows += [(f"row {number}", row) for number, row in enumerate(value, 1)]
        else:
            rows.append((f"line {line}", value))
    return rows


def _read_text(file: Path) -> str:
    if file.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise ValueError(f"{file}: {file.suffix} files are not read. Save the rows as JSON Lines.")
    raw = file.read_bytes()
    try:
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
        return raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a mark
    except (UnicodeDecodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{file} cannot be read as text ({error}). Save it as UTF-8.") from None


def _first(row: _Row, names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def _missing(what: str, names: tuple[str, ...], row: _Row) -> ValueError:
    return ValueError(f"no {what}. Put it under one of {list(names)}; this row has {list(row)}.")


def _question(row: _Row) -> str:
    question = _first(row, _QUESTION)
    if not isinstance(question, str) or not question.strip():
        raise _missing("question text", _QUESTION, row)
    if row.get("choices") or row.get("options"):
        raise ValueError("write the choices into the question, and give a letter as the answer.")
    # SVAMP and ASDiv keep the story apart from the question about it.
    return f"{row.get('body') or ''} {question}".strip()


def _answer(row: _Row) -> str | None:
    answer = _first(row, _ANSWER)
    if answer is None:
        return None
    if isinstance(answer, float) and Decimal(answer).is_finite():
        return f"{Decimal(repr(answer)).normalize():f}"  # 43.0 -> 43, 1e-05 -> 0.00001
    if not isinstance(answer, str | int):
        raise ValueError(f"the answer must be a string or a number, not {answer!r:.60}.")
    text = str(answer).split("####")[-1].strip()  # GSM8K: a worked solution, then "#### 72"
    return re.sub(r"(?<=\d) \([A-Za-z][A-Za-z ]+\)$", "", text) or None  # ASDiv: "9 (apples)"


def _problem(row: _Row) -> Problem:
    question, answer = _question(row), _answer(row)
    if answer is None:
        raise _missing("answer", _ANSWER, row)
    return Problem(question, answer, domain=str(row.get("domain") or "math"))


def _trajectory(row: _Row) -> Trajectory:
    messages = row.get("messages")
    if messages is None:
        reply = _first(row, _TRANSCRIPT)
        if isinstance(reply, list) and len(reply) == 1:  # ToRA keeps its one sample in a list
            reply = reply[0]
        if not isinstance(reply, str):
            raise _missing("conversation", ("messages", *_TRANSCRIPT), row)
        messages = [
            {"role": "user", "content": _question(row)},
            {"role": "assistant", "content": reply},
        ]
    if not isinstance(messages, list) or not messages:
        raise ValueError("'messages' must be a list of objects with a 'role' and a 'content'.")
    return Trajectory([part for message in messages for part in _split(message)], _answer(row))


def _split(message: Any) -> list[_Row]:
    """One checked message, or several if it is a reply with python and output fences inside."""
    role = message.get("role") if isinstance(message, dict) else None
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError("each message needs a 'role': system, user, assistant or tool.")
    text = "" if message.get("content") is None else message["content"]
    if not isinstance(text, str):
        raise ValueError(f"a message's 'content' must be a string, not {text!r:.60}.")
    if role != "assistant":
        return [{"role": role, "content": text}]
    if message.get("reasoning_content"):
        text = f"<think>\n{message['reasoning_content']}\n</think>\n\n{text}"
    if message.get("tool_calls"):
        return [{"role": role, "content": text, "tool_calls": _calls(message["tool_calls"])}]
    # split() gives: prose, code, output, prose, code, output, ..., prose
    *rounds, last = _FENCED_CALL.split(text.replace("\r\n", "\n"))
    messages: list[_Row] = []
    for prose, code, output in zip(rounds[::3], rounds[1::3], rounds[2::3], strict=True):
        calls = _calls([{"name": "code_interpreter", "arguments": {"code": code}}])
        messages.append({"role": role, "content": prose, "tool_calls": calls})
        messages.append({"role": "tool", "content": output})
    return [*messages, {"role": role, "content": last}]


def _calls(tool_calls: Any) -> list[_Row]:
    """Calls in one shape, with the arguments as an object even where the file has a JSON string."""
    calls = []
    try:
        for call in tool_calls:
            function = call.get("function", call)
            name, arguments = function["name"], function["arguments"]
            arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
            calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("each tool call needs a function 'name' and JSON 'arguments'.") from None
    return calls


def _either(row: _Row) -> Problem | Trajectory:
    has_reply = "messages" in row or "```output" in str(_first(row, _TRANSCRIPT))
    is_tora = isinstance(row.get("code"), list)
    return _trajectory(row) if has_reply or is_tora or "response" in row else _problem(row)


def _main() -> None:
    parser = argparse.ArgumentParser(description="Print what is read, one JSON object a line.")
    parser.add_argument("file", help="problems or trajectories: a file or a folder")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when piped into `head`
    try:
        items = _load(parser.parse_args().file, _either)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    for item in items:
        print(json.dumps(asdict(item)))
    problems = sum(isinstance(item, Problem) for item in items)
    print(f"{problems} problems, {len(items) - problems} trajectories", file=sys.stderr)


if __name__ == "__main__":
    _main()
