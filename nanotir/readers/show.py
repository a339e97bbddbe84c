"""Print what is read from a source, one JSON object a line.

This is the command `python data.py FILE [--columns question=NAME answer=NAME]`.
"""

import argparse
import json
import signal
import sys
from typing import Any

from .columns import RawRow, get_field, named_key
from .files import convert_rows
from .messages import trajectory_from_row
from .problems import problem_from_row


def main() -> None:
    parser = argparse.ArgumentParser(description="Print what is read, one JSON object a line.")
    parser.add_argument("file", help="problems or trajectories: a file, a folder or a Hub id")
    parser.add_argument("--columns", nargs="+", default=(), metavar="FIELD=NAME")
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when piped into `head`

    try:
        rows = convert_rows(args.file, args.columns, _problem_or_trajectory, skip_bad_rows=True)
        items = list(rows)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")

    for item in items:
        # The source itself shows the row, and most problems have no system message.
        hidden = ("row",) if item.get("system") else ("row", "system")
        print(json.dumps({name: value for name, value in item.items() if name not in hidden}))
    n_trajectories = sum("messages" in item for item in items)
    n_problems = len(items) - n_trajectories
    print(f"{n_problems} problems, {n_trajectories} trajectories", file=sys.stderr)


def _problem_or_trajectory(row: RawRow) -> dict[str, Any]:
    """Read a row as a trajectory if it has messages or a reply, and as a problem if not."""
    if get_field(row, "messages") or _has_reply(row):
        return trajectory_from_row(row)
    return problem_from_row(row)


def _has_reply(row: RawRow) -> bool:
    """Say whether a row holds a model's reply to its question."""
    if "response" in row or named_key("response") in row:
        return True
    # ToRA keeps its replies under "code". In GSM-Hard and MBPP, "code" is a program and no reply.
    code = get_field(row, "response")
    return isinstance(code, list) or "```output" in str(code)
