"""checkpoint.py: save a stage's progress, so that the same command goes on where it stopped.

    checkpoint/7/    the seventh save: each rank's slices of the weights and of AdamW's state, in
                     files that any number of ranks can read, and progress.json

A save is written under another name and then renamed, and the one before it is deleted last. So
the highest number is always whole.

No random state is saved, because there is none: the order of the data, the learning rate and
every draw are functions of the seed and of counts in progress.json.
"""

import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from policy import Policy
from ranks import RANK, RANKS, gather
from readers.stored import unfinished_path, write_atomically


class Checkpoint:
    """Restores the models, if `stage` was saved in this run folder. In a `with`, a stop saves."""

    def __init__(
        self, run_folder: Path, stage: str, policy: Policy, critic: Policy | None = None
    ) -> None:
        self.step = 0  # how many steps are finished
        self.notes: dict[str, Any] = {}  # whatever else the stage must remember, as JSON data
        self._folder = run_folder / "checkpoint"
        self._stage = stage
        self._policy = policy
        self._critic = critic
        self._number = max((int(path.name) for path in self._folder.glob("[0-9]*")), default=0)
        if self._number > 0:
            self._restore(self._folder / str(self._number))

    def save(self, hurry: bool = False) -> None:
        """Write the next save. In a `hurry`, it counts before it has reached the disk."""
        self._number += 1
        newest = self._folder / str(self._number)
        if RANK == 0:
            with write_atomically(newest) as unfinished:
                self._write_tensors(unfinished, hurry)
                self._write_progress(unfinished)
            if hurry:
                os.sync()
            self._delete_all_but(newest)
        else:
            self._write_tensors(unfinished_path(newest), hurry)
        gather(None)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is KeyboardInterrupt:
            print("\nSaving. If the launcher cuts that short, the last save holds.", flush=True)
            self.save(hurry=True)  # accelerate kills a single process 5 seconds after a stop

    def _restore(self, folder: Path) -> None:
        progress = json.loads((folder / "progress.json").read_text())
        if progress.get("stage") == self._stage:
            self._transfer(load, checkpoint_id=folder)
            self.step = progress["step"]
            self.notes = progress["notes"]
            print(f"Resuming {self._stage.upper()} after step {self.step}")

    def _write_tensors(self, folder: Path, hurry: bool) -> None:
        gather(None)  # rank 0 has cleared away what a kill may have left there
        self._transfer(save, storage_writer=FileSystemWriter(folder, sync_files=not hurry))

    def _write_progress(self, folder: Path) -> None:
        progress = {"stage": self._stage, "step": self.step, "notes": self.notes}
        with open(folder / "progress.json", "w") as file:
            print(json.dumps(progress), file=file, flush=True)
            os.fsync(file.fileno())

    def _delete_all_but(self, newest: Path) -> None:
        """Delete the earlier saves, and any that a kill left unfinished."""
        for folder in (*self._folder.glob("[0-9]*"), *self._folder.glob("*partial")):
            if folder != newest:
                shutil.rmtree(folder)

    def _transfer(self, save_or_load: Callable[..., Any], **place: Any) -> None:
        state: dict[str, Any] = self._policy.state()
        if self._critic is not None:
            state["critic"] = self._critic.state()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # as we asked
            save_or_load(state, no_dist=RANKS == 1, **place)
