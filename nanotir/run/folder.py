"""The run folder.

    config.json         every setting, package versions, the format version, the sandbox's guards
    starts.jsonl        the code of each start: its commit, uncommitted diff, and file hashes
    sft_metrics.jsonl   a line for each SFT update
    sft_held_out.json   the loss of the held-out trajectories, before and after SFT
    metrics.jsonl       a line for each RL step
    eval.json           held-out scores of each stage
    evals.jsonl         held-out scores along the way
    held_out.jsonl      the problems that --hold-out has kept out of training
    filtered.jsonl      the problems that --filter-k has kept
    blocked-*.jsonl     calls of the user's code that never returned, which a resume skips
    episodes/           sampled episodes, as JSON Lines
    report.html         all that as a page, by report.py

Every rank reads the folder, and only rank 0 writes to it.
"""

import math
import platform
import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nanotir import migration
from nanotir.data import load_problems, load_trajectories
from nanotir.files import (
    Digest,
    append_json_line,
    locked_folder,
    read_json_lines,
    read_json_object,
    write_json_lines,
    write_json_object,
)
from nanotir.ranks import RANK, gather, on_rank_zero
from nanotir.recipes import Config
from nanotir.reporting.step_line import show_step
from nanotir.run import trackers
from nanotir.run.starts import record_start
from nanotir.settings.fields import changed_settings, flag_name
from nanotir.user.loading import fingerprints

_PACKAGES = ("torch", "transformers", "accelerate", "latex2sympy2-extended")


class RunFolder:
    """Reads and writes the run folder `out`, or a new one under runs/ that is called after `name`.

    `out` must be empty, or hold a run of the same `script`, which is then resumed. Nothing is
    written in it until `start`.
    """

    def __init__(self, out: str | None, name: str, script: str | None = None) -> None:
        self._script = script
        self._lock = ExitStack()
        with ExitStack() as on_failure:
            on_failure.push(self._lock)
            # First the lock, so that what we then find in the folder stays true.
            self.path: Path = gather(on_rank_zero(lambda: self._take_folder(out, name)))[0]
            self.saved = read_json_object(self.path / "config.json")  # if resuming
            self._refuse_other_runs()
            on_failure.pop_all()
        self._shown_findings: set[str] = set()
        self.digests: dict[str, str] = {}  # of the raw rows of each file setting that was loaded
        self.trained_on: set[str] = set()  # the hashes of the policy's training questions so far
        self._code: dict[str, str] = {}  # a hash of each file of the user's functions
        self._trackers: list[Any] = []

    def _refuse_other_runs(self) -> None:
        """Refuse a folder that holds anything but a run that this script can resume."""
        if self.saved.get("format_version", 0) > migration.FORMAT_VERSION:
            raise ValueError(f"a newer nanotir wrote {self.path}. Upgrade, or pass a new --out.")
        is_resumed = self._script and self.saved.get("script") == self._script
        is_in_use = any(entry.suffix != ".partial" for entry in self.path.glob("*"))
        if is_in_use and not is_resumed:  # a .partial is only what a kill has left
            raise FileExistsError(
                f"{self.path} is in use, and a run is never overwritten. Pass a new --out."
            )

    def load(self, setting: str, cfg: Config) -> dict[str, list[Any]]:
        """Read the sources that "problems", "eval_problems" or "trajectories" names."""
        load: Any = partial(load_problems, for_environment=bool(cfg.environment))
        if setting == "trajectories":
            load = load_trajectories
        sources = getattr(cfg, setting) or ()
        digest = Digest()
        loaded = {}
        for source in [sources] if isinstance(sources, str) else dict.fromkeys(sources):
            loaded[source] = load(source, cfg.columns, skip_bad_rows=True, on_row=digest.add)
        self.digests[setting] = str(digest)

        if self.saved and migration.is_old(self.saved):
            former = migration.data_digest(self.saved["script"], setting, all_rows(loaded))
            what = f"the rows of {flag_name(setting)}"
            migration.check_digest(what, self.saved["data"][setting], former, cfg)
            self.saved["data"][setting] = str(digest)
        return loaded

    def check(self, cfg: Config) -> None:
        """Refuse to resume with other settings, other code, or other data than was loaded."""
        trackers.check_trackers(cfg)
        self._code = fingerprints(*cfg.tools, cfg.environment, cfg.reward_function)
        if not self.saved:
            return

        # A file counts by its rows and not by its path, so it may move but not change.
        changed = changed_settings(self.saved, cfg, ignore=self.digests)
        for setting, new_digest in self.digests.items():
            if new_digest != self.saved["data"][setting]:
                changed.append(f"{flag_name(setting)} held other rows")
        if changed:
            raise ValueError(
                f"cannot resume {self.path}: {'; '.join(changed)}. "
                "Use the run's own settings (see its config.json), or pass a new --out."
            )
        for entry, old_hash in self.saved.get("code", {}).items():
            if self._code.get(entry) != old_hash and not cfg.accept_edits:
                raise ValueError(
                    f"cannot resume {self.path}: the code of {entry} has changed. Undo that, or "
                    "pass --accept-edits to go on with the new code, or pass a new --out."
                )
        self.read_eval()  # if one of these is damaged, that should show before any work
        _read_steps(self.path / "evals.jsonl")
        if self._is_extended(cfg) and not any(self.path.glob("checkpoint/[0-9]*")):
            raise ValueError(
                f"{self.path} has lost its checkpoint, so it cannot go on. Start a new run from "
                f"it: --model {self.path / 'model'} --trajectories None, with a new --out."
            )

    def check_rewind(self, step: int) -> None:
        """Refuse to go back to this RL step, if the log shows that a later one had been saved."""
        steps = _read_steps(self.path / "metrics.jsonl")
        every, minutes = self.saved.get("save_every"), self.saved.get("save_minutes")
        if not steps or not (every or minutes):
            return
        most_steps = min(every or math.inf, self.saved["keep_every"] or math.inf)
        # The first of these may have begun before the save, and a kill may have cut off the last.
        between = [line for line in steps if line["step"] > step][1:-1]
        seconds = sum(line["rollout_seconds"] + line["update_seconds"] for line in between)
        if steps[-1]["step"] > step + most_steps or seconds > 60 * (minutes or math.inf):
            raise ValueError(
                f"{self.path} has reached RL step {steps[-1]['step']}, but the checkpoint of "
                "that is gone, and going on would overwrite those steps. Put checkpoint/ back, or "
                "start a new run, with a new --out, from a model that this one has kept."
            )

    def has_finished_rl(self, cfg: Config) -> bool:
        """Say whether the final model is saved, and `cfg` asks for no more steps than it had."""
        return (self.path / "model").exists() and not self._is_extended(cfg)

    def start(self, cfg: Config, guarded: dict[str, bool] | None = None) -> None:
        """Begin the run, or take it up again. Record the settings and the sandbox's guards."""
        gather(None)  # wait until every rank has checked the folder as it was
        if RANK == 0:
            (self.path / "episodes").mkdir(parents=True, exist_ok=True)
            if self._is_extended(cfg):
                self._keep_old_end(self.saved["steps"])
            before = self.saved.get("sandbox", {})  # a guard counts only if every start had it
            guards = {}
            for name, is_on in (guarded or {}).items():
                guards[name] = is_on and before.get(name, True)
            run_id = self.saved.get("id", uuid.uuid4().hex)
            versions = {package: version(package) for package in _PACKAGES}
            config = {
                "format_version": migration.FORMAT_VERSION,
                "versions": {"python": platform.python_version()} | versions,
                "data": self.digests,
                "code": self._code,
                "sandbox": guards,
                "script": self._script,
                "id": run_id,
                **asdict(cfg),
            }
            write_json_object(self.path / "config.json", config)
            record_start(self.path)
            if cfg.trackers:
                self._trackers = trackers.start_trackers(cfg, self.path, str(run_id))
        gather(None)  # wait until the folder is ready

    def expect_edit(self, *entries: str | None) -> None:
        """Let the run resume although the code of each "FILE.py:NAME" will have changed."""
        if RANK == 0:
            config = read_json_object(self.path / "config.json")
            for name in list(config["code"]):  # an entry, or a module that one imports
                if any(entry and entry in name for entry in entries):
                    del config["code"][name]
            write_json_object(self.path / "config.json", config)

    def rewind(self, step: int) -> None:
        """Forget the lines after `step`: a killed run does those steps again."""
        for file in (self.path / "metrics.jsonl", self.path / "evals.jsonl"):
            if RANK == 0 and file.exists():
                kept = [line for line in read_json_lines(file) if line["step"] <= step]
                write_json_lines(file, kept)

    def write_step(self, metrics: dict[str, Any], cfg: Config) -> None:
        """Add an RL step's line to metrics.jsonl, and print it."""
        self.track("rl", metrics["step"], metrics)
        if RANK == 0:
            append_json_line(self.path / "metrics.jsonl", metrics)
            show_step(read_json_lines(self.path / "metrics.jsonl"), cfg, self._shown_findings)

    def write_step_eval(self, step: int, scores: dict[str, Any]) -> None:
        """Add the held-out scores after an RL step to evals.jsonl."""
        self.track("eval", step, scores)
        if RANK == 0:
            append_json_line(self.path / "evals.jsonl", {"step": step, **scores})

    def track(self, section: str, step: int, values: dict[str, Any]) -> None:
        """Send the numbers among `values` to the --trackers, if there are any."""
        trackers.send(self._trackers, section, step, values)

    def read_eval(self) -> dict[str, Any]:
        """Return the held-out scores of each stage that has some."""
        return read_json_object(self.path / "eval.json")

    def write_eval(self, scores: dict[str, Any]) -> None:
        if RANK == 0:
            write_json_object(self.path / "eval.json", scores)

    def write_episodes(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        """Save records, as `episode_record` makes them, under `name`."""
        if RANK == 0:
            write_json_lines(self.path / "episodes" / f"{name}.jsonl", records)

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self._trackers:
            tracker.finish()
        self._lock.close()

    def _is_extended(self, cfg: Config) -> bool:
        """Say whether the folder holds a finished run, and `cfg` asks for more steps."""
        has_more_steps = cfg.steps > self.saved.get("steps", cfg.steps)
        return has_more_steps and ((self.path / "model").exists() or "rl" in self.read_eval())

    def _keep_old_end(self, step: int) -> None:
        """File the final scores, episodes and model of an extended run under their `step`."""
        # A kill may come between any two of these moves, so each can be done again.
        episodes = self.path / "episodes" / "eval-rl.jsonl"
        if episodes.exists():
            episodes.replace(episodes.with_name(f"eval-step-{step:04d}.jsonl"))

        scores = self.read_eval()
        if "rl" in scores:
            final_scores = scores.pop("rl")
            evals = read_json_lines(self.path / "evals.jsonl")
            if not any(line["step"] == step for line in evals):
                evals.append({"step": step, **final_scores})
                write_json_lines(self.path / "evals.jsonl", evals)
            self.write_eval(scores)

        model, kept_model = self.path / "model", self.path / f"step-{step}"
        if model.exists():
            shutil.rmtree(kept_model, ignore_errors=True)  # --keep-every saved the same weights
            model.rename(kept_model)

    def _take_folder(self, out: str | None, name: str) -> Path:
        """Lock `out`, or else a new runs/NAME-DATE-TIME, until `__exit__` or this process ends."""
        while True:
            folder = Path(out or time.strftime(f"runs/{name}-%Y%m%d-%H%M%S")).expanduser()
            try:
                if out or not folder.exists():
                    self._lock.enter_context(locked_folder(folder, owner=folder))
                    return folder
            except FileExistsError:
                if out:
                    raise
            time.sleep(0.2)  # another run has taken this second's name


def all_rows(rows_by_source: dict[str, list[Any]]) -> list[Any]:
    """Join what `RunFolder.load` has read from each source into one list."""
    return [row for rows in rows_by_source.values() for row in rows]


def _read_steps(file: Path) -> list[dict[str, Any]]:
    """Read a file that has a line for each RL step, and refuse it if it is damaged."""
    lines = read_json_lines(file)
    if not all(isinstance(line, dict) and "step" in line for line in lines):
        raise ValueError(f'{file} is damaged: a line has no "step". Delete that line.')
    return lines
