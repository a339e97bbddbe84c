"""sweep.py: try every problem k times and make a file of the results, in a way that resumes.

That is how a teacher's trajectories are collected, and how problems are filtered. GRPO compares
episodes of one problem, so a problem that is always or never solved teaches next to nothing.

Until it is finished, a sweep keeps its work in a progress file, OUT.partial. The first line holds
the settings, and each further line holds one chunk of problems:

    {"model": ..., "inputs": a hash of what was asked}
    {"done": how many problems are finished so far, "rows": the rows of this chunk}
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from data import Problem, is_worth_training_on
from evaluate import sample_groups
from judge import Group
from ranks import RANK, RANKS, gather
from readers.stored import read_json_lines, write_json_lines
from recipes import Config, changed_settings
from rollout import Agent
from runlog import digest, report_selection

Row = dict[str, Any]

_BATCHES_PER_CHUNK = 4  # Each rank samples about this many full batches between two saves.


def sweep(
    agent: Agent,
    problems: list[Problem],
    k: int,
    cfg: Config,
    out: Path,
    to_rows: Callable[[Group], list[Row]],
) -> list[Row]:
    """Try each problem k times, and return the rows that `to_rows` makes of each group.

    The progress file stays until the caller ends the sweep with `write_rows`.
    """
    # The name of `to_rows` tells one command's progress from another's. So renaming such a
    # function keeps its unfinished sweeps from resuming.
    inputs = digest([to_rows.__name__, k, agent.chat.prompt(""), *problems])
    progress_file = _progress_file(out)
    chunks = _start_or_resume(progress_file, inputs, cfg)
    already_done = chunks[-1]["done"] if chunks else 0

    problems_per_rank = max(1, _BATCHES_PER_CHUNK * cfg.sampler_batch // k)
    chunk_size = problems_per_rank * RANKS
    for start in range(already_done, len(problems), chunk_size):
        chunk_problems = problems[start : start + chunk_size]
        groups = sample_groups(
            agent,
            chunk_problems,
            k,
            cfg,
            skipped=start,
            seed=f"{cfg.seed} sweep",
            temperature=cfg.temperature,
            progress=f"from problem {start} of {len(problems)}",
        )
        rows = [row for group in groups for row in to_rows(group)]
        chunk = {"done": start + len(chunk_problems), "rows": rows}
        _append_chunk(progress_file, chunk)
        chunks.append(chunk)
    return [row for chunk in chunks for row in chunk["rows"]]


def write_rows(out: Path, rows: Iterable[Row]) -> None:
    """Write the finished file, and remove the progress file if there is one."""
    _write_on_first_rank(out, rows)
    if RANK == 0:
        _progress_file(out).unlink(missing_ok=True)
    print(f"Saved in {out}")


def _progress_file(out: Path) -> Path:
    return out.with_name(out.name + ".partial")


def _start_or_resume(progress_file: Path, inputs: str, cfg: Config) -> list[Row]:
    """Make the progress file ready for appending, and return the chunks that it already holds."""
    saved = read_json_lines(progress_file)
    if saved:
        settings, *chunks = saved
        _check_same_sweep(progress_file, settings, inputs, cfg)
    else:
        settings = asdict(cfg) | {"inputs": inputs}
        chunks = []
    if chunks:
        print(f"Resuming after problem {chunks[-1]['done']}")

    # A kill may have left the last line cut short, or whole but for its newline. The next chunk
    # would be glued to that line, so the file is written afresh first.
    _write_on_first_rank(progress_file, [settings, *chunks])
    return chunks


def _check_same_sweep(progress_file: Path, settings: Row, inputs: str, cfg: Config) -> None:
    """Refuse to go on from a sweep that had other settings or other inputs."""
    changed = changed_settings(settings, cfg, ignore=["problems"])  # `inputs` covers the problems.
    if changed:
        reason = "; ".join(changed)
    elif settings["inputs"] != inputs:
        reason = "the command, the problems, the examples or --k differ"
    else:
        return
    raise ValueError(f"cannot resume {progress_file}: {reason}. Undo that, or delete the file.")


def _append_chunk(progress_file: Path, chunk: Row) -> None:
    if RANK == 0:
        with open(progress_file, "a", encoding="utf-8") as stream:
            stream.write(json.dumps(chunk) + "\n")


def _write_on_first_rank(file: Path, rows: Iterable[Row]) -> None:
    """Replace `file` with these rows, while the other ranks wait."""
    gather(None)  # Wait until every rank has read what was there.
    if RANK == 0:
        write_json_lines(file, rows)
    gather(None)  # Wait until the new file is whole.


def filter_problems(agent: Agent, problems: list[Problem], k: int, cfg: Config, out: Path) -> None:
    """Write the problems that the agent solves sometimes, each with its difficulty."""
    kept = []
    dropped: Counter[str] = Counter()
    for row in sweep(agent, problems, k, cfg, out, to_rows=_rated):
        if is_worth_training_on(row["accuracy"]):
            kept.append(row)
        elif row["accuracy"] == 0:
            dropped["never solved"] += 1
        else:
            dropped["always solved"] += 1
    report_selection(f"Problems, after {k} tries of each", len(kept), dropped)
    print(f"Kept by difficulty: {tally(kept, 'difficulty')}; by domain: {tally(kept, 'domain')}")
    write_rows(out, kept)


def _rated(group: Group) -> list[Row]:  # Keep this name: `sweep` hashes it.
    """Return one row: the group's problem, with its accuracy and its difficulty."""
    accuracy = fmean(group.correct)
    if accuracy >= 0.75:
        difficulty = "easy"
    elif accuracy <= 0.25:
        difficulty = "hard"
    else:
        difficulty = "medium"
    return [asdict(group.problem) | {"accuracy": accuracy, "difficulty": difficulty}]


def tally(rows: Sequence[Row], key: str) -> str:
    """Count the rows by their value for `key`, commonest first, as in "7 math, 2 code"."""
    counts = Counter(row[key] for row in rows)
    return ", ".join(f"{count} {value}" for value, count in counts.most_common())
