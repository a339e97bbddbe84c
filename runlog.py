"""runlog.py: the run folder, and what a run prints.

    config.json     every setting, package versions, the format version
    metrics.jsonl   a line for each RL step
    eval.json       held-out scores
    episodes/       sampled episodes, as JSON Lines

Imports: tqdm, to print above a progress bar.
"""

import json
import platform
import time
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

_FORMAT_VERSION = 1
_PACKAGES = ("torch", "transformers", "accelerate", "math-verify")
_EPISODE_SETTINGS = (
    "call_format system_prompt max_prompt_tokens max_response_tokens overlong_buffer max_calls "
    "tool_timeout max_tool_output"
).split()
_STEP_LINE = (
    "step {step:3d}  reward {reward:+.2f}  accuracy {accuracy:4.0%}  entropy {entropy:.2f}  "
    "tokens {response_tokens:3.0f}  calls {tool_calls:.2f}  clipped {clip_fraction:.1%}  "
    "rollout {rollout_seconds:.0f}s  update {update_seconds:.0f}s"
)


class RunLog:
    """Checks `out` when made, and writes nothing until `start`. Without `out`, picks a new name."""

    def __init__(self, out: str | None, name: str) -> None:
        self.folder = Path(out).expanduser() if out else _new_folder_name(name)
        if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
            raise FileExistsError(
                f"{self.folder} is in use, and a run is never overwritten. Pass a new --out."
            )

    def start(self, settings: Any) -> None:
        """Create the folder, and record `settings` (a dataclass)."""
        self.folder.mkdir(parents=True, exist_ok=True)
        versions = {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES}
        config = {"format_version": _FORMAT_VERSION, "versions": versions, **asdict(settings)}
        with open(self.folder / "config.json", "x") as file:  # "x": two runs cannot share a folder
            json.dump(config, file, indent=2)

    def write_step(self, metrics: dict[str, Any]) -> None:
        with open(self.folder / "metrics.jsonl", "a") as file:
            print(json.dumps(metrics), file=file)
        tqdm.write(_STEP_LINE.format(**metrics))

    def write_eval(self, scores: dict[str, Any]) -> None:
        partial = self.folder / "eval.json.partial"
        partial.write_text(json.dumps(scores, indent=2))
        partial.replace(self.folder / "eval.json")

    def write_episodes(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        (self.folder / "episodes").mkdir(exist_ok=True)
        with open(self.folder / "episodes" / f"{name}.jsonl", "w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)


def _new_folder_name(name: str) -> Path:
    while (folder := Path("runs", time.strftime(f"{name}-%Y%m%d-%H%M%S"))).exists():
        time.sleep(0.2)
    return folder


def episode_settings(model: str) -> dict[str, Any]:
    """If `model` is in a run folder, the settings that shaped that run's episodes."""
    config = Path(model).resolve().parent / "config.json"
    saved = json.loads(config.read_text()) if Path(model).is_dir() and config.is_file() else {}
    return {name: saved[name] for name in _EPISODE_SETTINGS} if "recipe" in saved else {}


def episode_record(chat: Any, problem: Any, episode: Any, correct: bool) -> dict[str, Any]:
    """An `Episode` of a `Problem` as plain data: text to read first, then tokens to inspect."""
    return {
        "question": problem.question,
        "answer": problem.answer,
        "correct": correct,
        "response": chat.decode(episode.tokens[episode.prompt_length :]),
        **asdict(episode),
        "logprobs": [round(logprob, 4) for logprob in episode.logprobs],
    }


def results_table(rows: dict[str, dict[str, Any]]) -> str:
    """A line for each named set of scores, as `evaluate` returns them."""
    k, width = next(iter(rows.values()))["k"], max(map(len, rows))
    shown = ("avg", "pass", "maj") if k > 1 else ("avg",)  # with one try, the three are the same
    header = "".join(f"{f'{name}@{k}':>9}" for name in shown)
    lines = [f"{'':{width}}{header}   95% interval  problems  calls  calls ok"]
    for name, row in rows.items():
        scores = "".join(f"{row[score]:9.1%}" for score in shown)
        low, high = row["interval"]
        lines.append(
            f"{name:{width}}{scores}{f'{low:.1%} - {high:.1%}':>15}{row['problems']:10d}"
            f"{row['tool_calls']:7.2f}{row['tool_success']:10.0%}"
        )
    return "\n".join(lines)


def report_selection(what: str, kept: int, dropped: dict[str, int]) -> None:
    """Say how many rows a stage uses, and why it leaves out the rest. None kept is an error."""
    reasons = "".join(f"; dropped {count} ({reason})" for reason, count in dropped.items())
    summary = f"{what}: kept {kept} of {kept + sum(dropped.values())}{reasons}"
    if kept == 0:
        raise ValueError(f"{summary}. Fix that, or give another file.")
    print(summary)
