"""Save a stage's progress, so that the same command goes on where it stopped.

    checkpoint/7/    the seventh save: each rank's shards of the weights and of AdamW's state, in
                     files that any number of ranks can read; progress.json, with the stage and
                     the step; and notes.pt, with whatever else the stage must remember

A save is written under another name and then renamed, and the one before it is deleted last. So
the highest number is always whole.

No random state is saved, because there is none: the order of the data, the learning rate and
every draw are functions of the seed and of counts in those two files.

Whatever ends a stage early, be it a signal or an error, it saves first if the weights are sound.
"""

import contextlib
import io
import json
import os
import shutil
import time
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from nanotir import migration
from nanotir.errors import TrainingError
from nanotir.files import read_json_lines, unfinished_path, write_atomically
from nanotir.policy import LoraPolicy, Policy
from nanotir.ranks import RANK, RANKS, gather, is_raised_on_all_ranks
from nanotir.stopping import saving

STEP_LOGS = {"sft": "sft_metrics.jsonl", "rl": "metrics.jsonl"}  # a line for each finished step


class Checkpoint:
    """Restores the models, if `stage` was saved in this run folder. In a `with`, an exit saves."""

    def __init__(
        self, run_folder: Path, stage: str, policy: Policy, critic: Policy | None = None
    ) -> None:
        self.step = 0  # how many steps are finished
        self.notes: dict[str, Any] = {}  # whatever else the stage must remember, as JSON data
        self._folder = run_folder / "checkpoint"
        self._stage = stage
        self._policy = policy
        self._critic = critic
        self._models = [policy] if critic is None else [policy, critic]
        self._number = max(_saves(run_folder), default=0)
        self._is_saving = False
        progress = read_progress(run_folder)
        if progress.get("stage") == stage:
            self._restore(progress)
        elif progress.get("stage") == "rl":
            raise ValueError(
                f"{self._folder} holds RL's progress, which {stage.upper()} would overwrite. "
                "Use another folder."
            )
        if isinstance(policy, LoraPolicy):  # a save holds only its adapter
            frozen_hash = policy.frozen_hash()
            if self.notes.setdefault("frozen_hash", frozen_hash) != frozen_hash:
                raise TrainingError(
                    f"{self._folder} holds a LoRA adapter for other weights than these. Load the "
                    f"model that {stage.upper()} began with, at the same --dtype."
                )
        self._warn_of_repeats(run_folder / STEP_LOGS[stage])
        self._saved_at = self._step_began = time.monotonic()

    def save_if_due(self, every: int | None, minutes: float | None) -> None:
        """Call this after a step. Save `every` so many steps, and before `minutes` are at risk."""
        now = time.monotonic()
        end_of_next_step = now + (now - self._step_began)  # if it takes as long as the last one
        self._step_began = now
        is_late = minutes is not None and end_of_next_step - self._saved_at > 60 * minutes
        if is_due(self.step, every) or any(gather(is_late)):  # each rank has a clock of its own
            self.save()

    @saving()
    def save(self) -> None:
        """Write the next save."""
        self._is_saving = True
        if not self._is_sound():
            raise TrainingError(
                f"the weights are not finite, so they were not saved in {self._folder}. Start a "
                "new run with a lower --lr or --sft-lr."
            )
        self._number += 1
        newest = self._folder / str(self._number)
        if RANK == 0:
            with write_atomically(newest) as unfinished:
                self._write_tensors(unfinished)
                self._write_progress(unfinished)
            self._delete_all_but(newest)
        else:
            self._write_tensors(unfinished_path(newest))
        gather(None)
        self._is_saving = False
        self._saved_at = self._step_began = time.monotonic()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None or self._is_saving:  # if a save has failed, so would the next
            return
        if is_raised_on_all_ranks(error_type) and self._is_sound():
            with contextlib.suppress(OSError):  # the error may be that nobody reads our output
                print("\nSaving. That goes on even if the launcher exits first.", flush=True)
            self.save()

    def _warn_of_repeats(self, log: Path) -> None:
        """Say which steps the log has and the save lacks, as after a kill or a power failure."""
        reached = max((line["step"] for line in read_json_lines(log)), default=0)
        first = self.step + 1
        if "work" in self.notes and not self.notes["work"]["todo"]:
            first += 1  # RL was stopped after that step's last update, so the save has them all
        if reached >= first:
            steps = f"steps {first} to {reached}" if reached > first else f"step {first}"
            print(
                f"warning: the run ended before it could save {self._stage.upper()} {steps}, and "
                "now repeats that work. A lower --save-every or --save-minutes would lose less."
            )

    def _is_sound(self) -> bool:
        """Say whether every rank's weights are fit to be saved."""
        return all(gather(all(model.is_sound() for model in self._models)))

    def _restore(self, progress: dict[str, Any]) -> None:
        """Load the newest save into the models, and take its step and notes."""
        folder = self._folder / str(self._number)
        self.notes = _read_notes(folder)
        for damage in gather(_find_damage(folder)):
            if damage:
                raise TrainingError(damage)
        try:
            self._transfer(load, checkpoint_id=folder)
        except CheckpointException as error:
            raise TrainingError(_damaged(folder, _cause(error))) from error
        # --dtype auto may mean float16 on one machine and not on the next, so these may be absent.
        for model, scale in zip(self._models, self.notes.pop("loss_scales", []), strict=False):
            model.loss_scaler.load_state_dict(model.loss_scaler.state_dict() | scale)
        self._policy.stored_in = None
        self.step = progress["step"]
        print(f"Resuming {self._stage.upper()} after step {self.step}")

    def _write_tensors(self, folder: Path) -> None:
        """Write this rank's shards of the weights and of the optimizer's state."""
        gather(None)  # rank 0 has cleared away what a kill may have left there
        try:
            self._transfer(save, storage_writer=FileSystemWriter(folder))
        except CheckpointException as error:
            raise OSError(_cause(error)) from error

    def _write_progress(self, folder: Path) -> None:
        """Write notes.pt and progress.json, and wait until they have reached the disk."""
        scales = [model.loss_scaler.state_dict() for model in self._models]
        notes = io.BytesIO()  # on a full disk, torch's own writer would raise no OSError
        torch.save(self.notes | {"loss_scales": scales}, notes)
        progress = json.dumps({"stage": self._stage, "step": self.step})
        for name, content in (("notes.pt", notes.getvalue()), ("progress.json", progress.encode())):
            with open(folder / name, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

    def _delete_all_but(self, newest: Path) -> None:
        for folder in replaced_by_next_save(self._folder.parent):
            if folder != newest:
                shutil.rmtree(folder)

    def _transfer(self, save_or_load: Callable[..., Any], **place: Any) -> None:
        """Call torch's `save` or `load` on this rank's shards of every model."""
        state: dict[str, Any] = self._policy.state()
        if self._critic is not None:
            state["critic"] = self._critic.state()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # as we asked
            save_or_load(state, no_dist=RANKS == 1, **place)


def is_due(step: int, every: int | None) -> bool:
    """Say whether something that happens `every` so many steps, or never, happens at this one."""
    return every is not None and step % every == 0


def read_progress(run_folder: Path) -> dict[str, Any]:
    """Return the "stage" and "step" of the newest save, or {} if there is none.

    If one of its files is missing or cut short, raise a ValueError that names it.
    """
    saves = _saves(run_folder)
    if not saves:
        return {}
    folder = saves[max(saves)]
    file = folder / "progress.json"
    try:
        saved = json.loads(file.read_text())
        progress = {"stage": saved["stage"], "step": saved["step"]}

        if not migration.old_notes_file(folder):
            file = folder / "notes.pt"
            zipfile.ZipFile(file).close()  # reads only the index at the archive's end

        file = folder / ".metadata"  # it says where in which file each tensor lies
        for place in FileSystemReader(folder).read_metadata().storage_data.values():
            file = folder / place.relative_path
            if file.stat().st_size < place.offset + place.length:
                raise ValueError("it is cut short")
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(_damaged(file, str(error))) from None
    return progress


def _find_damage(folder: Path) -> str | None:
    """Check this rank's share of the tensors. Each is a zip archive, whose checksum torch skips."""
    places = list(FileSystemReader(folder).read_metadata().storage_data.values())
    for place in places[RANK::RANKS]:
        file = folder / place.relative_path
        try:
            with open(file, "rb") as stream:
                stream.seek(place.offset)
                _check_archive(io.BytesIO(stream.read(place.length)))
        except Exception as error:  # a damaged archive can raise anything
            return _damaged(file, str(error))
    return None


def _check_archive(file: Path | io.BytesIO) -> None:
    """Raise ValueError if a checksum in this zip archive is wrong."""
    with zipfile.ZipFile(file) as archive:
        if archive.testzip():
            raise ValueError("its checksum is wrong")


def _read_notes(folder: Path) -> dict[str, Any]:
    """Read a save's notes, in today's format or in an older one."""
    old_file = migration.old_notes_file(folder)
    file = old_file or folder / "notes.pt"
    try:
        if old_file:
            return migration.read_notes(old_file)
        _check_archive(file)
        return torch.load(file, weights_only=True)
    except Exception as error:  # each of these readers has errors of its own
        raise TrainingError(_damaged(file, str(error))) from None


def _saves(run_folder: Path) -> dict[int, Path]:
    """Return the saves by number. Anything else, such as a copy called 3.bak, is the user's."""
    paths = (run_folder / "checkpoint").glob("*")
    return {int(path.name): path for path in paths if path.name.isdecimal()}


def replaced_by_next_save(run_folder: Path) -> list[Path]:
    """Return the saves, and any unfinished one that a kill has left."""
    return [*_saves(run_folder).values(), *run_folder.glob("checkpoint/*partial")]


def _damaged(path: Path, cause: str) -> str:
    """Return the message for a damaged file of a checkpoint."""
    return (
        f"{path} is damaged ({cause}). Restore it from a copy. Or start a new run, with a new "
        "--out, and as --model the newest model that this run has kept."
    )


def _cause(error: CheckpointException) -> str:
    """Return the first rank's own error, which torch wraps in every rank's traceback."""
    failure, _traceback = next(iter(error.failures.values()))
    return str(failure.__context__ or failure)
