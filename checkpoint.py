"""checkpoint.py: save a stage's progress, so that the same command goes on where it stopped.

    checkpoint/7/    the seventh save: each rank's slices of the weights and of AdamW's state, in
                     files that any number of ranks can read, and progress.json

A save is written under another name and then renamed, and the one before it is deleted last. So
the highest number is always whole.

No random state is saved, because there is none: the order of the data, the learning rate and
every draw are functions of the seed and of counts in progress.json.

Imports: policy.py and ranks.py; torch.distributed.checkpoint for the tensors.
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


class Checkpoint:
    """Restores the models, if `stage` was saved in this run folder. In a `with`, a stop saves."""

    def __init__(
        self, run_folder: Path, stage: str, policy: Policy, critic: Policy | None = None
    ) -> None:
        self.step = 0  # how many are finished
        self.notes: dict[str, Any] = {}  # whatever else the stage must remember, as JSON data
        self._folder, self._stage = run_folder / "checkpoint", stage
        self._policy, self._critic = policy, critic
        self._number = max((int(path.name) for path in self._folder.glob("[0-9]*")), default=0)
        newest = self._folder / str(self._number)
        progress = json.loads((newest / "progress.json").read_text()) if self._number else {}
        if progress.get("stage") == stage:
            self._transfer(load, checkpoint_id=newest)
            self.step, self.notes = progress["step"], progress["notes"]
            print(f"Resuming {stage.upper()} after step {self.step}")

    def save(self, hurry: bool = False) -> None:
        """With `hurry`, the save counts once it is written, before it has reached the disk."""
        unfinished = self._folder / "partial"
        if RANK == 0:
            shutil.rmtree(unfinished, ignore_errors=True)  # left by a kill
        gather(None)
        self._transfer(save, storage_writer=FileSystemWriter(unfinished, sync_files=not hurry))
        self._number += 1
        if RANK == 0:
            progress = {"stage": self._stage, "step": self.step, "notes": self.notes}
            with open(unfinished / "progress.json", "w") as file:
                print(json.dumps(progress), file=file, flush=True)
                os.fsync(file.fileno())
            newest = unfinished.rename(self._folder / str(self._number))
            if hurry:
                os.sync()
            for older in set(self._folder.glob("[0-9]*")) - {newest}:
                shutil.rmtree(older)
        gather(None)

    def _transfer(self, save_or_load: Callable[..., Any], **place: Any) -> None:
        state = self._policy.state() | ({"critic": self._critic.state()} if self._critic else {})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # as we asked
            save_or_load(state, no_dist=RANKS == 1, **place)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is KeyboardInterrupt:
            print("\nSaving. If the launcher cuts that short, the last save holds.", flush=True)
            self.save(hurry=True)  # accelerate kills a single process 5 seconds after a stop
