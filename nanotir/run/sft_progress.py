"""What goes on around the steps of `sft`: the held-out loss, checkpoints and resuming."""

import hashlib
import math
from pathlib import Path
from typing import Self

import torch
from tqdm import tqdm

from nanotir.files import append_json_line, write_json_lines, write_json_object
from nanotir.packing import Row, micro_batches
from nanotir.policy import Policy
from nanotir.ranks import RANK, sum_over_ranks
from nanotir.recipes import Config
from nanotir.reporting.diagnose import diagnose_sft
from nanotir.run.checkpoint import STEP_LOGS, Checkpoint
from nanotir.run.trackers import Track

_FEWEST_TO_SPLIT = 20  # different prompts
_MOST_HELD_OUT = 32


def split_examples(examples: list[Row], cfg: Config) -> tuple[list[Row], list[Row]]:
    """Return the examples to train on, and those that --sft-hold-out takes: about a tenth.

    Examples with the same prompt stay on one side. The draw is not by --seed, so that runs can be
    compared.
    """
    if not cfg.sft_hold_out:
        return examples, []
    prompts = [example["tokens"][: example["mask"].index(1)] for example in examples]
    hashes = [hashlib.sha256(str(prompt).encode()).digest() for prompt in prompts]
    distinct = sorted(set(hashes))
    if len(distinct) < _FEWEST_TO_SPLIT:
        return examples, []
    chosen = distinct[: min(math.ceil(len(distinct) / 10), _MOST_HELD_OUT)]
    trained = [example for example, key in zip(examples, hashes, strict=True) if key not in chosen]
    held_out = [example for example, key in zip(examples, hashes, strict=True) if key in chosen]
    return trained, held_out


class SftProgress:
    """How far SFT has come. It resumes from the checkpoint. In a `with`, an early exit saves."""

    def __init__(
        self,
        policy: Policy,
        steps: int,
        held_out: list[Row],
        cfg: Config,
        folder: Path,
        track: Track | None,
    ) -> None:
        self._checkpoint = Checkpoint(folder, "sft", policy)
        self._notes = self._checkpoint.notes
        self._notes.setdefault("losses", [])
        self._policy = policy
        self._steps = steps
        self._held_out = held_out
        self._cfg = cfg
        self._folder = folder
        self._track = track
        self._log = folder / STEP_LOGS["sft"]
        if RANK == 0:  # this forgets any steps after the checkpoint, which are now done again
            losses = enumerate(self._notes["losses"], start=1)
            write_json_lines(self._log, ({"step": step, "loss": loss} for step, loss in losses))
        if held_out and self.steps_done == 0:
            self._notes["held_out_before"] = self._held_out_loss()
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
        self._notes["losses"].append(loss)
        if RANK == 0:
            append_json_line(self._log, {"step": self.steps_done, "loss": loss})
        self._bar.set_postfix(loss=loss, refresh=False)
        self._bar.update()
        if self._track:
            self._track("sft", self.steps_done, {"loss": loss})
        if self.steps_done < self._steps:  # after the last step, the caller saves the model instead
            self._checkpoint.save_if_due(self._cfg.save_every, self._cfg.save_minutes)

    def show_result(self) -> None:
        """Say whether SFT has helped, and record the held-out loss if there is one."""
        losses = self._notes["losses"]
        tqdm.write(f"SFT: {self._steps} updates; training loss {losses[0]:.2f} -> {losses[-1]:.2f}")
        if not self._held_out:
            return
        before, after = self._notes["held_out_before"], self._held_out_loss()
        count = len(self._held_out)
        tqdm.write(f"Loss on {count} held-out trajectories: {before:.2f} -> {after:.2f}")
        result = {"trajectories": count, "before": before, "after": after}
        for name, finding in diagnose_sft(result, vars(self._cfg)).items():
            tqdm.write(f"diagnosis: {name}. {finding}")
        if RANK == 0:
            write_json_object(self._folder / "sft_held_out.json", result)

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        """Return the mean cross-entropy of the assistant's tokens in the held-out examples."""
        total = 0.0
        for micro in micro_batches(self._held_out, self._cfg.micro_batch_tokens):
            logprobs, _ = self._policy.score(micro.batch)
            total -= logprobs.sum().item()
        return sum_over_ranks(total) / sum(sum(row["mask"]) for row in self._held_out)
