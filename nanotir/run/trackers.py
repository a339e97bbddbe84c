"""--trackers: send a run's numbers to TensorBoard or to Weights & Biases."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nanotir.recipes import Config

Track = Callable[[str, int, dict[str, Any]], None]  # takes a section, a step and some values


def check_trackers(cfg: Config) -> None:
    """Refuse a tracker whose package is not installed."""
    for tracker in cfg.trackers:
        if find_spec(tracker) is None:
            raise ValueError(f"--trackers {tracker} needs its package: pip install {tracker}")


def start_trackers(cfg: Config, folder: Path, run_id: str) -> list[Any]:
    """Return accelerate's tracker for each of --trackers. Their logs go into `folder`."""
    from accelerate import Accelerator  # slow to import, and most runs have no tracker

    wandb_options = {
        "name": folder.name,
        "id": run_id,  # a resumed run has the same id, so its curves go on
        "resume": "allow",
        "dir": folder,
        "config": asdict(cfg),
    }
    accelerator = Accelerator(log_with=list(cfg.trackers), project_dir=str(folder))
    accelerator.init_trackers("nanotir", init_kwargs={"wandb": wandb_options})
    return accelerator.trackers


def send(trackers: list[Any], section: str, step: int, values: dict[str, Any]) -> None:
    """Send the numbers among `values`, and those of each of their "sets"."""
    numbers = {}
    for name, value in (values | {"step": step}).items():
        if isinstance(value, int | float):
            numbers[f"{section}/{name}"] = value
    for tracker in trackers:
        if tracker.name == "wandb":  # its own step may never fall, and each stage counts anew
            tracker.run.define_metric(f"{section}/*", step_metric=f"{section}/step")
        tracker.log(numbers, step=None if tracker.name == "wandb" else step)
    for name, scores in values.get("sets", {}).items():
        send(trackers, f"{section}-{name.rpartition('/')[2]}", step, scores)
