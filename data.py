"""data.py: load problems and trajectories from JSON Lines, JSON, CSV, parquet or the Hub.

    problem      {"question": "What is 12 * 34?", "answer": "408"}
    trajectory   {"messages": [...], "answer": "408"}

A source is a file, a folder, or a Hub data set written as id[:config][:split]. Loaders return every
row or raise a ValueError that names it; choosing among the rows is the job of the stage that uses
them. The parsing is in readers/.

    python data.py FILE [--columns question=NAME answer=NAME]    prints what was read
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from readers.files import Source
from readers.messages import read_trajectories
from readers.problems import read_problems
from readers.show import main


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str  # empty for a code problem
    domain: str = "math"
    tests: Any = None  # the test cases of a code problem, as plain JSON data


@dataclass(frozen=True)
class Trajectory:
    messages: list[dict[str, Any]]
    answer: str | None = None  # the gold answer, where the file has one


def load_problems(source: Source, columns: Sequence[str] = ()) -> list[Problem]:
    """Return every problem in a source. `columns` holds entries such as "answer=Result"."""
    return [Problem(**fields) for fields in read_problems(source, columns)]


def load_trajectories(source: Source, columns: Sequence[str] = ()) -> list[Trajectory]:
    """Return every trajectory in a source."""
    return [Trajectory(**fields) for fields in read_trajectories(source, columns)]


def question_key(question: str) -> str:
    """Return a key that two questions share if they differ only in spacing, case or $...$."""
    return re.sub(r"\s|\$|\\[][()]", "", unicodedata.normalize("NFC", question).casefold())


if __name__ == "__main__":
    main()
