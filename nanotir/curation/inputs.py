"""Load what a command of curate.py starts from. `limit` takes only a source's first rows."""

from collections import Counter
from typing import Any

from nanotir.console import report_selection
from nanotir.data import Problem, Trajectory, choose_problems, load_problems, load_trajectories
from nanotir.files import Digest
from nanotir.graders import is_correct
from nanotir.recipes import Config


def distinct_problems(source: str, limit: int | None, cfg: Config) -> tuple[list[Problem], str]:
    """Return the source's problems without repeats, and a hash of the inputs.

    A resumed command compares that hash with the saved one, to notice that its problems changed.
    """
    digest = Digest([limit, cfg.columns])
    problems = load_problems(
        source,
        cfg.columns,
        skip_bad_rows=True,
        on_row=digest.add,
        for_environment=bool(cfg.environment),
    )
    distinct, dropped = choose_problems(problems[:limit])
    report_selection(f"Problems in {source}", len(distinct), dropped)
    return distinct, str(digest)


def as_row(trajectory: Trajectory) -> dict[str, Any]:
    """Return a trajectory as a row of an output file, with the other columns that it came with."""
    return (trajectory.row or {}) | {"messages": trajectory.messages, "answer": trajectory.answer}


def right_trajectories(
    source: str, limit: int | None, cfg: Config
) -> tuple[list[Trajectory], Counter[str]]:
    """Return the trajectories that are finished and correct, and count the others by reason.

    A trajectory with no gold answer cannot be checked, and is kept.
    """
    kept = []
    dropped: Counter[str] = Counter()
    trajectories = load_trajectories(source, cfg.columns, skip_bad_rows=True)
    for trajectory in trajectories[:limit]:
        roles = [message["role"] for message in trajectory.messages]
        last = trajectory.messages[-1]
        answer = trajectory.answer
        if "user" not in roles or last["role"] != "assistant" or "tool_calls" in last:
            dropped["no question or no final reply"] += 1
        elif answer is not None and not is_correct(last["content"], answer, finished=True):
            dropped["the boxed answer is wrong or missing"] += 1
        else:
            kept.append(trajectory)
    return kept, dropped
