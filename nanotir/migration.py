"""Opens what earlier releases stored.

    version 1   a checkpoint's notes are in progress.json, and a saved model has no nanotir.json
    version 2   the notes are in notes.npz

In both, data is known by a hash of its rows as they were read, and not of the raw rows; a group
that carries over has only the index of its problem; and float16's loss scale has other names.

The first folders of version 3, like all older ones, do not record which settings the user gave.

Two other files know of old formats. run/held_out.py gives a resumed run the problems that it began
with, and chat/template.py unwraps the chat template of an old model.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nanotir.data import Problem, draw_problems
from nanotir.errors import InputError
from nanotir.files import Digest, read_json_object
from nanotir.readers.overlap import squeezed
from nanotir.readers.questions import without_instruction
from nanotir.recipes import Config
from nanotir.settings.fields import Settings, as_saved, defaults, tagged

FORMAT_VERSION = 3

_PROBLEM_FIELDS = ("question", "answer", "domain", "tests")  # as versions 1 and 2 had them
_TRAJECTORY_FIELDS = ("messages", "answer")

# No recipe of those releases set these, so any value but the default came from a flag.
_ONLY_FROM_FLAGS = (
    "out accept_edits sampler trackers eval_every keep_every tools environment reward_function"
).split()


def is_old(saved: dict[str, Any]) -> bool:
    """Say whether an earlier release wrote this config.json, or this progress file's header."""
    return saved.get("format_version", 1) < FORMAT_VERSION


def run_settings(saved: Settings) -> Settings:
    """Complete the settings in a run's config.json. One newer than the run had its default."""
    if not saved:
        return {}
    unset = as_saved(defaults(Config))
    settings = unset | saved
    given = [name for name in _ONLY_FROM_FLAGS if settings[name] != unset[name]]
    settings = {"given": given} | settings
    if "save_every" in settings["given"] and "save_minutes" not in saved:
        # Without its flag, such a run gets today's default for both, or it might never save.
        settings["given"] = [*settings["given"], "save_minutes"]
    return settings


def sweep_settings(header: Settings) -> Settings:
    """Do the same for the header of a progress file, which holds only what shapes the episodes."""
    if not header:
        return {}
    recorded = {"given", *header, *tagged(Config, "prompt", "sampling")}
    settings = {name: value for name, value in run_settings(header).items() if name in recorded}
    # Old headers lack the buffer. Only RL uses it, but it must fit into the recorded budget.
    return {"overlong_buffer": 0} | settings


def data_digest(script: str, setting: str, rows: Sequence[Any]) -> str:
    """Return the hash that an old run of `script` has for these problems or trajectories."""
    if script == "sft" and setting == "eval_problems":  # it needed only their questions
        return str(Digest(sorted({squeezed(problem.question) for problem in rows})))
    return str(Digest(map(_old_fields, rows)))


def sweep_inputs(command: str, k: int, prompt: list[int], problems: Sequence[Problem]) -> str:
    """Return the hash that an old progress file of curate.py or --filter-k has for its inputs."""
    old_name = {"collect": "trajectories", "filter": "_rated"}[command]
    return str(Digest([old_name, k, prompt, *map(_old_fields, problems)]))


def _old_fields(row: Any) -> dict[str, Any]:
    """Return a problem or a trajectory with only the fields that versions 1 and 2 hashed."""
    names = _PROBLEM_FIELDS if isinstance(row, Problem) else _TRAJECTORY_FIELDS
    return {name: getattr(row, name) for name in names}


def problem_as_read_before(problem: Problem) -> Problem:
    """Return a problem as an old run read it, without its system message and its instruction."""
    return replace(problem, question=without_instruction(problem.question, problem.row), system="")


def check_digest(what: str, saved: str | None, today: str, cfg: Config) -> None:
    """Refuse an old hash that differs. It cannot tell an edited file from a corrected reader."""
    if saved != today and not cfg.accept_edits:
        raise InputError(
            f"cannot resume: {what} differ from those that an earlier release began with. Undo any "
            "edit. If there was none, a row is read more correctly now: pass --accept-edits."
        )


def old_notes_file(save: Path) -> Path | None:
    """Return the file with the notes of an old checkpoint, or None if it is of today's format."""
    if "notes" in json.loads((save / "progress.json").read_text()):
        return save / "progress.json"
    return save / "notes.npz" if (save / "notes.npz").exists() else None


def read_notes(file: Path) -> dict[str, Any]:
    """Read an old checkpoint's notes, and give the loss scale today's names."""
    notes = _read_npz(file) if file.suffix == ".npz" else json.loads(file.read_text())["notes"]
    for scale in notes.get("loss_scales", ()):
        if scale:
            scale["scale"] = scale.pop("factor")
            scale["_growth_tracker"] = scale.pop("clean_updates")
    return notes


def _read_npz(file: Path) -> dict[str, Any]:
    """Read JSON data whose long lists of numbers were taken out into one array of each type."""
    with np.load(file, allow_pickle=False) as stored:
        arrays = dict(stored)
    contents = json.loads(arrays["json"].tobytes())
    data = contents["rest"]
    for entry in contents["lists"]:
        numbers = arrays[entry["dtype"]][entry["start"] : entry["stop"]].tolist()
        for *steps, last_step in entry["places"]:
            holder = data
            for step in steps:
                holder = holder[step]
            holder[last_step] = numbers
    return data


def add_problems(pool: dict[str, Any], problems: list[Problem], chat: Any, seed: int) -> None:
    """Give each group in a saved pool its problem, if it has only an index.

    If the index now leads to another question, the episodes would be graded against the wrong
    answer. Such a group is sampled again.
    """
    for entry in pool["entries"]:
        if "problem" in entry:
            continue
        (problem,) = draw_problems(problems, entry["number"], 1, seed)
        entry["problem"] = vars(problem)
        prompt = chat.prompt(problem.question)
        first = entry["episodes"][0]
        if first["tokens"][: first["prompt_length"]] != prompt:
            start = {"tokens": prompt, "prompt_length": len(prompt), "calls": []}
            start |= {"mask": [0] * len(prompt), "logprobs": [0.0] * len(prompt)}
            entry["episodes"] = [start] * len(entry["episodes"])
            entry["verdicts"] = []


def settings_of_model(model: str) -> dict[str, Any]:
    """Return the settings of a model with no nanotir.json, from the run folder that it lies in."""
    run_config = Path(model).resolve().parent / "config.json"
    saved = read_json_object(run_config) if Path(model).is_dir() else {}
    is_ours = "recipe" in saved  # or some other program wrote this config.json
    return saved | {"tools": {}, "environment": {}} if is_ours else {}
