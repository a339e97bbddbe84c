"""What goes on around the steps of `sft`: showing the loss, checkpoints and resuming."""

from pathlib import Path
from typing import Self

from tqdm import tqdm

from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.run.checkpoint import Checkpoint, is_due
from nanotir.run.trackers import Track


class SftProgress:
    """How far SFT has come. It resumes from the checkpoint. In a `with`, an early exit saves."""

    def __init__(
        self, policy: Policy, steps: int, cfg: Config, folder: Path, track: Track | None
    ) -> None:
        self._checkpoint = Checkpoint(folder, "sft", policy)
        self.losses: list[float] = self._checkpoint.notes.setdefault("losses", [])
        self._steps = steps
        self._save_every = cfg.save_every
        self._track = track
        self._bar = tqdm(desc="sft", initial=self.steps_done, total=steps, leave=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._bar.close()
        self._checkpoint.__exit__(error_type)

    @property
    def steps_done(self) -> int:
        return self._checkpoint.step

    def end_step(self, loss: float) -> None:
        """Count a finished step, show its loss, and save a checkpoint if one is due."""
        self._checkpoint.step += 1
        self.losses.append(loss)
        self._bar.set_postfix(loss=loss, refresh=False)
        self._bar.update()
        if self._track:
            self._track("sft", self.steps_done, {"loss": loss})
        # After the last step, the caller saves the model instead.
        if is_due(self.steps_done, self._save_every) and self.steps_done < self._steps:
            self._checkpoint.save()
