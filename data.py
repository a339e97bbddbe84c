"""data.py: the two kinds of data, and which problems are worth training on.

RL needs only problems: a question, and an answer to check against. Nobody shows the model how to
solve them. SFT needs trajectories: whole solutions, with their calls and the tool's outputs.

A source is a file (JSON Lines, JSON, CSV or parquet), a folder of such files, or a Hugging Face
data set written as id[:config][:split]. The parsing is in nanotir/readers/. To check a source:

    python data.py FILE [--columns question=NAME answer=NAME]
"""

import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanotir.readers import show
from nanotir.readers.files import RowHook, Source, convert_rows
from nanotir.readers.messages import trajectory_from_row
from nanotir.readers.overlap import Seen, is_held_out, is_repeat, mark_as_seen
from nanotir.readers.problems import problem_from_row, task_from_row


@dataclass(frozen=True)
class Problem:
    """What RL trains on, and evaluation scores: Problem("What is 12 * 34?", "408")."""

    question: str
    answer: str  # the gold answer, which the model never sees; empty for a code problem
    domain: str = "math"  # "math", "science" or "code"
    tests: Any = None  # what a code problem has in place of an answer
    # All the columns that it was read from, for your reward function or your environment.
    # With compare=False, they play no part in whether two problems are equal.
    row: dict[str, Any] | None = field(default=None, compare=False)
    system: str = ""  # its own system message, if it has one; that follows the run's system prompt


@dataclass(frozen=True)
class Trajectory:
    """What SFT imitates: a conversation in which a problem gets solved. Its messages run:

        user        What is 12 * 34?
        assistant   some reasoning, then a call with the code print(12 * 34)
        tool        408
        assistant   The answer is \\boxed{408}.

    DemyAgent finds that real trajectories, in which a strong model used the tool as it worked,
    teach far more than worked solutions that had calls stitched into them afterwards.
    """

    messages: list[dict[str, Any]]  # each has a "role" and a "content", and may have "tool_calls"
    answer: str | None = None  # the gold answer, where the file has one
    row: dict[str, Any] | None = field(default=None, compare=False)  # the file's other columns


def load_problems(
    source: Source,
    columns: Sequence[str] = (),  # for unusual column names, entries such as "answer=Result"
    *,
    skip_bad_rows: bool = False,  # skip and count bad rows: up to 2, or 5% if that is more
    on_row: RowHook | None = None,  # sees each raw row; a run hashes them, to notice an edit
    for_environment: bool = False,  # keep each row whole, and ask for no answer
) -> list[Problem]:
    """Return every problem in a source, or raise a ValueError that names the bad row."""
    convert = task_from_row if for_environment else problem_from_row
    rows = convert_rows(source, columns, convert, skip_bad_rows, on_row)
    return [Problem(**fields) for fields in rows]


def load_trajectories(
    source: Source,
    columns: Sequence[str] = (),
    *,
    skip_bad_rows: bool = False,
    on_row: RowHook | None = None,
) -> list[Trajectory]:
    """Return every trajectory in a source. The arguments are those of `load_problems`."""
    rows = convert_rows(source, columns, trajectory_from_row, skip_bad_rows, on_row)
    return [Trajectory(**fields) for fields in rows]


def choose_problems(
    problems: Sequence[Problem],
    held_out: Collection[str] = (),  # the evaluation questions, without case or spacing
    is_too_long: Callable[[Problem], bool] | None = None,
) -> tuple[list[Problem], Counter[str]]:
    """Return the problems to train on, and how many were dropped for each reason."""
    kept = []
    seen: Seen = set()
    dropped: Counter[str] = Counter()
    for problem in problems:
        if is_repeat(problem, seen):
            dropped["repeated"] += 1
        elif is_held_out(problem, held_out):
            dropped["in an evaluation set"] += 1  # or evaluation would be a test of memory
        elif is_too_long is not None and is_too_long(problem):
            dropped["over --max-prompt-tokens"] += 1
        else:
            kept.append(problem)
            mark_as_seen(problem, seen)
    return kept, dropped


def draw_problems(problems: list[Problem], start: int, count: int, seed: int) -> list[Problem]:
    """Return the next `count` problems for RL, after the first `start`.

    RL goes through all the problems in a random order, then through all in a new order, and so on.
    """
    epoch, offset = divmod(start, len(problems))
    stream: list[Problem] = []
    while len(stream) < offset + count:
        rng = random.Random(f"{seed} {epoch}")  # no state to save, so a resume draws the same
        stream += rng.sample(problems, len(problems))
        epoch += 1
    return stream[offset : offset + count]


def is_worth_training_on(accuracy: float) -> bool:
    """Say whether a problem can teach this model, given the model's accuracy on it.

    RL learns from the difference between good and bad episodes of one problem. If all are right,
    or all are wrong, they differ only in calls and length, which says nothing about the answer.
    `--filter-k 8` samples each problem 8 times before RL, and keeps those that pass this test.
    """
    return 0 < accuracy < 1


if __name__ == "__main__":
    show.main()
