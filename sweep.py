"""sweep.py: try every problem k times and make a file of the results, in a way that resumes.

That is how a teacher's trajectories are collected, and how problems are filtered. GRPO compares
episodes of one problem, so a problem that is always or never solved teaches next to nothing.

Until it is finished, a sweep keeps its work in OUT.partial: a line of settings, then a line for
each chunk of problems.

Imports: evaluate.py to sample and grade; data, ranks, recipes, rollout and runlog.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from data import Problem
from evaluate import sample_groups
from judge import Group
from ranks import RANK, RANKS, gather
from recipes import Config, changed_settings
from rollout import Agent
from runlog import digest, report_selection

Row = dict[str, Any]


def sweep(
    agent: Agent,
    problems: list[Problem],
    k: int,
    cfg: Config,
    out: Path,
    to_rows: Callable[[Group], list[Row]],
) -> list[Row]:
    """The rows that `to_rows` makes of each problem's episodes. `write_rows` ends the sweep."""
    inputs = digest([to_rows.__name__, k, agent.chat.prompt(""), *problems])
    chunks = _saved_chunks(_progress_file(out), inputs, cfg)
    size = max(1, 4 * cfg.sampler_batch // k) * RANKS
    for start in range(chunks[-1]["done"] if chunks else 0, len(problems), size):
        some, title = problems[start : start + size], f"from problem {start} of {len(problems)}"
        options = {"seed": f"{cfg.seed} sweep", "temperature": cfg.temperature, "progress": title}
        groups = sample_groups(agent, some, k, cfg, start, **options)
        chunks.append({"done": start + len(some), "rows": [r for g in groups for r in to_rows(g)]})
        if RANK == 0:
            with open(_progress_file(out), "a") as file:
                print(json.dumps(chunks[-1]), file=file)
    return [row for chunk in chunks for row in chunk["rows"]]


def _progress_file(out: Path) -> Path:
    return out.with_name(out.name + ".partial")


def _saved_chunks(file: Path, inputs: str, cfg: Config) -> list[Row]:
    lines = file.read_text().split("\n")[:-1] if file.exists() else []  # the last may be torn
    settings, *chunks = list(map(json.loads, lines)) or [asdict(cfg) | {"inputs": inputs}]
    changed = changed_settings(settings, cfg, ignore=["problems"])
    if changed or settings["inputs"] != inputs:
        what = "; ".join(changed) or "the command, the problems, the examples or --k differ"
        raise ValueError(f"cannot resume {file}: {what}. Undo that, or delete the file.")
    if chunks:
        print(f"Resuming after problem {chunks[-1]['done']}")
    _write_whole(file, [settings, *chunks])
    return chunks


def write_rows(out: Path, rows: Iterable[Row]) -> None:
    _write_whole(out, rows)
    if RANK == 0:
        _progress_file(out).unlink(missing_ok=True)
    print(f"Saved in {out}")


def _write_whole(file: Path, rows: Iterable[Row]) -> None:
    gather(None)  # every rank has read what was there
    if RANK == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_name(f".{file.name}.writing")
        with open(unfinished, "w") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows)
        unfinished.replace(file)
    gather(None)


def filter_problems(agent: Agent, problems: list[Problem], k: int, cfg: Config, out: Path) -> None:
    """Write the problems that the agent solves sometimes, each with its difficulty."""
    rows = sweep(agent, problems, k, cfg, out, _rated)
    kept = [row for row in rows if 0 < row["accuracy"] < 1]
    names = {0: "never solved", 1: "always solved"}
    dropped = Counter(names[row["accuracy"]] for row in rows if row["accuracy"] in names)
    report_selection(f"Problems, after {k} tries of each", len(kept), dropped)
    print(f"Kept by difficulty: {tally(kept, 'difficulty')}; by domain: {tally(kept, 'domain')}")
    write_rows(out, kept)


def _rated(group: Group) -> list[Row]:
    accuracy = fmean(group.correct)
    difficulty = "easy" if accuracy >= 0.75 else "hard" if accuracy <= 0.25 else "medium"
    return [asdict(group.problem) | {"accuracy": accuracy, "difficulty": difficulty}]


def tally(rows: Sequence[Row], key: str) -> str:
    return ", ".join(f"{n} {name}" for name, n in Counter(row[key] for row in rows).most_common())
