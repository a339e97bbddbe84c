"""Sample every problem k times and make a file of the results, in a way that resumes.

That is how a teacher's trajectories are collected, and how problems are filtered. GRPO compares
episodes of one problem, so a problem that is always or never solved teaches next to nothing.
Where the reward is a score, the same goes for a problem whose scores are all equal.

Until it is finished, a sweep keeps its work in a progress file, OUT.partial. The first line holds
the settings, and each further line holds one chunk of problems:

    {"model": ..., "inputs": a hash of what was asked, "files": a hash of each tool or reward file}
    {"done": how many problems are finished so far, "rows": the rows of this chunk}
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from nanotir import migration
from nanotir.console import report_selection, tally
from nanotir.data import Problem, is_worth_training_on
from nanotir.files import Digest, append_json_line, read_json_lines, write_json_lines
from nanotir.ranks import RANK, RANKS, gather
from nanotir.recipes import Config
from nanotir.rl.grading import Group, counted_accuracy, report_failures, scores_differ
from nanotir.rl.groups import sample_groups
from nanotir.rollout import Agent, Sampling
from nanotir.settings.fields import changed_settings, tagged
from nanotir.user.loading import fingerprints
from nanotir.user.time_limits import note_blocked_calls_in

Record = dict[str, Any]  # a line of a JSON Lines file

_BATCHES_PER_CHUNK = 4  # Each rank samples about this many full batches between two saves.

# A resumed sweep must have the same values of these. The others are for training, or for speed.
_SHAPING_SETTINGS = tagged(Config, "prompt", "budget", "sampling")


def sweep(
    command: str,  # "collect" or "filter"
    agent: Agent,
    problems: list[Problem],
    source_digest: str,  # of the raw rows that the problems come from
    k: int,
    cfg: Config,
    out: Path,
    to_rows: Callable[[Group], list[Record]],
) -> list[Record]:
    """Sample each problem k times, and return the rows that `to_rows` makes of each group.

    The progress file stays until the caller ends the sweep with `write_rows`.
    """
    prompt = agent.chat.prompt("")
    inputs = str(Digest([command, k, prompt, source_digest]))
    former_inputs = migration.sweep_inputs(command, k, prompt, problems)
    progress = ProgressFile(out, cfg, inputs, former_inputs)

    already_done = progress.entries[-1]["done"] if progress.entries else 0
    if already_done:
        print(f"Resuming after problem {already_done}")
    problems_per_rank = max(1, _BATCHES_PER_CHUNK * cfg.sampler_batch // k)
    chunk_size = problems_per_rank * RANKS
    sampling = Sampling(f"{cfg.seed} sweep", cfg.temperature)
    for start in range(already_done, len(problems), chunk_size):
        chunk_problems = problems[start : start + chunk_size]
        title = f"from problem {start} of {len(problems)}"
        note_blocked_calls_in(out.with_name(f"{out.name}.blocked-{start}"))
        groups = sample_groups(agent, chunk_problems, k, sampling, cfg, start, title)
        report_failures([verdict for group in groups for verdict in group.verdicts], cfg)
        rows = [row for group in groups for row in to_rows(group)]
        progress.append({"done": start + len(chunk_problems), "rows": rows})
    return [row for chunk in progress.entries for row in chunk["rows"]]


def write_rows(out: Path, rows: Iterable[Record], keep_progress: bool = False) -> None:
    """Write the finished file, and delete its progress file."""
    _write_on_first_rank(out, rows)
    if RANK == 0 and not keep_progress:
        _progress_file(out).unlink(missing_ok=True)
    print(f"Saved in {out}")


def saved_settings(out: Path) -> Record:
    """Return the settings of an unfinished sweep into `out`, or {} if it has done no work."""
    lines = read_json_lines(_progress_file(out))
    return migration.sweep_settings(lines[0]) if len(lines) > 1 else {}


def _progress_file(out: Path) -> Path:
    return out.with_name(out.name + ".partial")


class ProgressFile:
    """The progress file of `out`, ready for appending. `entries` are its lines after the first.

    A file that was begun with other settings, `inputs` or tools is refused. So is one begun with
    another reward function, if the file `holds_grades`. `former_inputs` is the hash that an older
    release would have made of the same inputs.
    """

    def __init__(
        self, out: Path, cfg: Config, inputs: str, former_inputs: str, holds_grades: bool = True
    ) -> None:
        self.file = _progress_file(out)
        saved = read_json_lines(self.file)
        self.entries: list[Record] = saved[1:]

        recorded = ["recipe", "size", "given", *_SHAPING_SETTINGS]
        self._header = {name: getattr(cfg, name) for name in recorded}
        self._header["files"] = fingerprints(*cfg.tools, cfg.environment, cfg.reward_function)
        self._header["inputs"] = inputs
        self._header["format_version"] = migration.FORMAT_VERSION
        if self.entries:  # With no work in it, the file binds nobody.
            self._check_settings(saved[0], cfg, holds_grades)
            if migration.is_old(saved[0]):
                what = f"the inputs of {self.file}"
                migration.check_digest(what, saved[0].get("inputs"), former_inputs, cfg)
            elif saved[0].get("inputs") != inputs:
                self.refuse("the command, the problems, the examples or --k differ")

        # A kill may have left the last line cut short, or whole but for its newline. The next entry
        # would be glued to that line, so the file is written afresh first.
        _write_on_first_rank(self.file, [self._header, *self.entries])

    def append(self, entry: Record) -> None:
        self.entries.append(entry)
        if RANK == 0:
            append_json_line(self.file, entry)

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"cannot resume {self.file}: {reason}. Undo that, or delete the file.")

    def _check_settings(self, saved: Record, cfg: Config, holds_grades: bool) -> None:
        """Refuse to resume with other settings, or with edits to the user's code."""
        ignored = set(asdict(cfg)) - set(_SHAPING_SETTINGS)
        ignored |= set(tagged(cfg, "budget")) - saved.keys()  # an older file has only some
        if not holds_grades:
            ignored.add("reward_function")
        if changed := changed_settings(saved, cfg, ignore=ignored):
            self.refuse("; ".join(changed))

        saved_files = saved.get("files", {})  # Older progress files have none.
        for entry, content in self._header["files"].items():
            if cfg.accept_edits or saved_files.get(entry, content) == content:
                continue
            if holds_grades or any(tool in entry for tool in cfg.tools):
                self.refuse(f"the file of {entry} has changed, and --accept-edits is not set")
            print(f"The file of {entry} has changed. It grades the saved episodes too.")


def _write_on_first_rank(file: Path, rows: Iterable[Record]) -> None:
    gather(None)  # Wait until every rank has read what was there.
    if RANK == 0:
        write_json_lines(file, rows)
    gather(None)  # Wait until the new file is whole.


def filter_problems(
    agent: Agent, problems: list[Problem], source_digest: str, k: int, cfg: Config, out: Path
) -> None:
    """Write the problems that the agent can learn from, each with its difficulty."""
    kept = []
    dropped: Counter[str] = Counter()
    for row in sweep("filter", agent, problems, source_digest, k, cfg, out, _rated):
        differ = row.pop("scores_differ", None)
        if differ or is_worth_training_on(row["accuracy"]):
            kept.append(row)
        elif differ is not None:
            dropped["always the same score"] += 1
        elif row["accuracy"] == 0:
            dropped["never solved"] += 1
        else:
            dropped["always solved"] += 1
    report_selection(f"Problems, after {k} samples of each", len(kept), dropped)
    print(f"Kept by difficulty: {tally(kept, 'difficulty')}; by domain: {tally(kept, 'domain')}")
    write_rows(out, kept)


def _rated(group: Group) -> list[Record]:
    """Return one row: the group's problem, its accuracy, its difficulty and `scores_differ`."""
    accuracy = counted_accuracy(group.verdicts) or 0.0
    if accuracy >= 0.75:
        difficulty = "easy"
    elif accuracy <= 0.25:
        difficulty = "hard"
    else:
        difficulty = "medium"
    row = asdict(group.problem) | {"accuracy": accuracy, "difficulty": difficulty}
    return [row | {"scores_differ": scores_differ(group.verdicts)}]
