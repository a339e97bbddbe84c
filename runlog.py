"""runlog.py: the run folder, and what a run prints.

    config.json     every setting, package versions, the format version
    metrics.jsonl   a line for each RL step
    eval.json       held-out scores of each stage
    evals.jsonl     held-out scores along the way
    filtered.jsonl  the problems that --filter-k has kept
    episodes/       sampled episodes, as JSON Lines
    report.html     all that as a page, by report.py

Every rank reads the folder, and only rank 0 writes to it.

Imports: diagnose, ranks and recipes; accelerate for trackers; tqdm, to print above a progress bar.
"""

import fcntl
import hashlib
import json
import math
import os
import platform
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from diagnose import diagnose
from ranks import RANK, RANKS, gather
from recipes import Config, changed_settings

_FORMAT_VERSION = 1
_PACKAGES = ("torch", "transformers", "accelerate", "math-verify")
_EPISODE_SETTINGS = (
    "call_format system_prompt max_prompt_tokens max_response_tokens overlong_buffer max_calls "
    "tool_timeout max_tool_output tool no_tool_prompt plain_dialogue reply_start budget_notice"
).split()
_STEP_LINE = (
    "step {step:3d}  reward {reward:+.2f}  accuracy {accuracy:4.0%}  entropy {entropy:.2f}  "
    "tokens {response_tokens:3.0f}  calls {tool_calls:.2f}  clipped {clip_fraction:.1%}  "
    "rollout {rollout_seconds:.0f}s  update {update_seconds:.0f}s"
)


class RunLog:
    """Checks `out` when made, and writes nothing until `start`. Without `out`, picks a new name.

    `out` must be empty, or hold a run of the same `script`, which is then resumed.
    """

    def __init__(self, out: str | None, name: str, script: str | None = None) -> None:
        self.folder = gather(Path(out).expanduser() if out else _new_folder_name(name))[0]
        self._script, self._saved = script, _read_json(self.folder / "config.json")
        self._data: dict[str, str] = {}
        self._trackers: list[Any] = []
        self._settings: dict[str, Any] = {}
        self._diagnosed: set[str] = set()
        self._lock: int | None = None
        if self._saved.get("format_version", 0) > _FORMAT_VERSION:
            raise ValueError(f"a newer nanotir wrote {self.folder}. Upgrade, or pass a new --out.")
        if script and self._saved.get("script") == script:
            self._take_lock()
        elif self.folder.is_file() or {p.suffix for p in self.folder.glob("*")} - {".partial"}:
            raise FileExistsError(
                f"{self.folder} is in use, and a run is never overwritten. Pass a new --out."
            )

    def check(self, cfg: Config, **data: Any) -> None:
        """Refuse to resume with other settings. `data` is what each file setting was read into."""
        for tracker in cfg.trackers:
            if find_spec(tracker) is None:
                raise ValueError(f"--trackers {tracker} needs its package: pip install {tracker}")
        # A file counts by its rows, so it may move but not change.
        self._data = {name: digest(rows) for name, rows in data.items()}
        if not self._saved:
            return
        changed = changed_settings(self._saved, cfg, ignore=self._data)
        other_rows = [name for name in self._data if self._data[name] != self._saved["data"][name]]
        changed += [f"--{name.replace('_', '-')} held other rows" for name in other_rows]
        if changed:
            raise ValueError(
                f"cannot resume {self.folder}: {'; '.join(changed)}. "
                "Use the run's own settings (see its config.json), or pass a new --out."
            )
        if self._is_extended(cfg) and not any(self.folder.glob("checkpoint/[0-9]*")):
            raise ValueError(
                f"{self.folder} has lost its checkpoint, so it cannot go on. Start a new run from "
                f"it: --model {self.folder / 'model'} --trajectories None, with a new --out."
            )

    def start(self, cfg: Config) -> None:
        """Create the folder, or take it up again, and record the settings."""
        gather(None)  # every rank has checked the folder as it was
        self._settings = asdict(cfg)
        if RANK == 0:
            (self.folder / "episodes").mkdir(parents=True, exist_ok=True)
            self._take_lock()
            if self._is_extended(cfg):
                self._keep_the_end(self._saved["steps"])
            versions = {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES}
            config = {"format_version": _FORMAT_VERSION, "versions": versions, "data": self._data}
            config |= {"script": self._script, "id": self._saved.get("id", uuid.uuid4().hex)}
            self._replace("config.json", json.dumps(config | asdict(cfg), indent=2))
            if cfg.trackers:
                self._trackers = _start_trackers(cfg, self.folder, str(config["id"]))
        gather(None)

    def resume_command(self) -> str:
        launch = ["--multi_gpu"] * (RANKS > 1) + ["--num_processes", str(RANKS)]
        has_out = any(word.partition("=")[0] == "--out" for word in sys.argv)
        out = [] if has_out else ["--out", str(self.folder)]
        return shlex.join(["accelerate", "launch", *launch, *sys.argv, *out])

    def rewind(self, step: int) -> None:
        """Forget the lines after `step`: a killed run does those steps again."""
        for name in ("metrics.jsonl", "evals.jsonl"):
            if RANK == 0 and (self.folder / name).exists():
                kept = [line for line in _read_lines(self.folder / name) if line["step"] <= step]
                self._replace(name, "".join(json.dumps(line) + "\n" for line in kept))

    def write_step(self, metrics: dict[str, Any]) -> None:
        self._append("metrics.jsonl", metrics, "rl")
        tqdm.write(
            _STEP_LINE.format(**{n: math.nan if v is None else v for n, v in metrics.items()})
        )
        steps = _read_lines(self.folder / "metrics.jsonl") if RANK == 0 else []
        for sign, finding in diagnose(steps, self._settings).items():
            if sign not in self._diagnosed:
                self._diagnosed.add(sign)
                tqdm.write(f"diagnosis: {sign}. {finding}")

    def write_step_eval(self, step: int, scores: dict[str, Any]) -> None:
        self._append("evals.jsonl", {"step": step} | scores, "eval")

    def read_eval(self) -> dict[str, Any]:
        return _read_json(self.folder / "eval.json")

    def write_eval(self, scores: dict[str, Any]) -> None:
        self._replace("eval.json", json.dumps(scores, indent=2))

    def read_episodes(self, name: str) -> list[dict[str, Any]]:
        return _read_lines(self.folder / "episodes" / f"{name}.jsonl")

    def write_episodes(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        if RANK == 0:
            self._replace(f"episodes/{name}.jsonl", "".join(json.dumps(r) + "\n" for r in records))

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self._trackers:
            tracker.finish()
        if self._lock is not None:
            os.close(self._lock)

    def _is_extended(self, cfg: Config) -> bool:
        return cfg.steps > self._saved.get("steps", cfg.steps) and (self.folder / "model").exists()

    def _keep_the_end(self, step: int) -> None:
        """A finished run gets more steps: what was its end becomes a point on the way."""
        scores, episodes = self.read_eval(), self.folder / "episodes"
        if "rl" in scores:
            evals = self.folder / "evals.jsonl"
            if not evals.exists() or f'{{"step": {step},' not in evals.read_text():
                self.write_step_eval(step, scores["rl"])
            self.write_eval({stage: own for stage, own in scores.items() if stage != "rl"})
            (episodes / "eval-rl.jsonl").replace(episodes / f"eval-step-{step:04d}.jsonl")
        kept = self.folder / f"step-{step}"
        if kept.exists():  # --keep-every has saved the same weights
            shutil.rmtree(kept)
        (self.folder / "model").rename(kept)

    def _take_lock(self) -> None:
        if RANK > 0 or self._lock is not None:
            return
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # lasts as long as the process
        except BlockingIOError:
            raise FileExistsError(f"a run is going on in {self.folder}. Stop it first.") from None
        except OSError:
            pass  # some network file systems have no locks

    def _append(self, name: str, line: dict[str, Any], section: str) -> None:
        if RANK == 0:
            with open(self.folder / name, "a") as file:
                file.write(json.dumps(line) + "\n")
        numbers = {f"{section}/{key}": v for key, v in line.items() if isinstance(v, float)}
        for tracker in self._trackers:
            tracker.log(numbers, step=line["step"])

    def _replace(self, name: str, text: str) -> None:
        if RANK == 0:
            unfinished = self.folder / f"{name}.partial"
            unfinished.write_text(text)
            unfinished.replace(self.folder / name)


def _start_trackers(cfg: Config, folder: Path, run_id: str) -> list[Any]:
    from accelerate import Accelerator  # slow to import, and most runs have no tracker

    accelerator = Accelerator(log_with=list(cfg.trackers), project_dir=str(folder))
    wandb = {"name": folder.name, "id": run_id, "resume": "allow", "dir": folder}
    accelerator.init_trackers("nanotir", init_kwargs={"wandb": wandb | {"config": asdict(cfg)}})
    return accelerator.trackers


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_text()) if file.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}). Mend it, or pass a new --out.") from None


def _read_lines(file: Path) -> list[dict[str, Any]]:
    lines = file.read_text().split("\n")[:-1] if file.exists() else []  # the last may be torn
    return list(map(json.loads, lines))


def digest(rows: Iterable[Any] | None) -> str:
    hashed = hashlib.sha256()
    for row in rows or ():
        hashed.update(json.dumps(row, default=vars).encode())
    return hashed.hexdigest()[:16]


def _new_folder_name(name: str) -> Path:
    while (folder := Path("runs", time.strftime(f"{name}-%Y%m%d-%H%M%S"))).exists():
        time.sleep(0.2)
    return folder


def episode_settings(model: str) -> dict[str, Any]:
    """If `model` is in a run folder, the settings that shaped that run's episodes."""
    config = Path(model).resolve().parent / "config.json"
    saved = json.loads(config.read_text()) if Path(model).is_dir() and config.is_file() else {}
    return {n: saved[n] for n in _EPISODE_SETTINGS if n in saved and "recipe" in saved}


def episode_record(chat: Any, problem: Any, episode: Any, verdict: Any) -> dict[str, Any]:
    """An `Episode` of a `Problem` as plain data: text to read first, then tokens to inspect."""
    return {
        "question": problem.question,
        "answer": problem.answer,
        "domain": problem.domain,
        "correct": verdict.correct,
        "grader_failure": verdict.failure,
        "response": chat.decode(episode.tokens[episode.prompt_length :]),
        "pieces": chat.pieces(episode.tokens, episode.mask),
        **asdict(episode),
        "logprobs": [round(logprob, 4) for logprob in episode.logprobs],
    }


def results_table(rows: dict[str, dict[str, Any]]) -> str:
    """A line for each named set of scores, as `evaluate` returns them."""
    k, width = next(iter(rows.values()))["k"], max(map(len, rows))
    shown = ("avg", "pass", "maj") if k > 1 else ("avg",)  # with one try, the three are the same
    header = "".join(f"{f'{name}@{k}':>9}" for name in shown)
    lines = [f"{'':{width}}{header}   95% interval  problems  calls  calls ok  tokens/turn"]
    for name, row in rows.items():
        scores = "".join(f"{row[score]:9.1%}" for score in shown)
        low, high = row["interval"]
        lines.append(
            f"{name:{width}}{scores}{f'{low:.1%} - {high:.1%}':>15}{row['problems']:10d}"
            f"{row['tool_calls']:7.2f}{row['tool_success']:10.0%}{row['tokens_per_turn']:13.0f}"
        )
    return "\n".join(lines)


def selection_summary(what: str, kept: int, dropped: dict[str, int]) -> str:
    reasons = "".join(f"; dropped {count} ({reason})" for reason, count in dropped.items())
    return f"{what}: kept {kept} of {kept + sum(dropped.values())}{reasons}"


def report_selection(what: str, kept: int, dropped: dict[str, int]) -> None:
    """Say how many rows a stage uses, and why it leaves out the rest. None kept is an error."""
    summary = selection_summary(what, kept, dropped)
    if kept == 0:
        raise ValueError(f"{summary}. Fix that, or give another file.")
    print(summary)
