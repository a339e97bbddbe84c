"""How much disk a run has yet to fill. A disk that is too small should show now, not in days."""

import math
import shutil

from transformers import AutoConfig

from nanotir.hardware import compute_dtype
from nanotir.model_checks import without_weights
from nanotir.ranks import on_rank_zero
from nanotir.recipes import Config
from nanotir.rl.metrics import GROUPS_SAVED
from nanotir.run.checkpoint import read_progress, replaced_by_next_save
from nanotir.run.cost import MEAN_LENGTHS
from nanotir.run.folder import RunFolder
from nanotir.run.memory import adapter_parameters

_FLOAT32 = 4  # bytes
_EPISODE_BYTES = 30  # roughly, for each token in episodes/: its text, id, mask and log-prob


def check_disk(cfg: Config, folder: RunFolder) -> None:
    """Refuse to start or resume a run for which the folder's disk has too little room."""

    def check() -> None:
        if not has_room(cfg, folder):
            raise ValueError(
                f"the disk is too small. {describe_disk(cfg, folder)} Free some space, or put "
                "--out on another disk."
            )

    on_rank_zero(check)


def has_room(cfg: Config, folder: RunFolder) -> bool:
    """Say whether the folder's disk has room for all that the run has yet to write."""
    return sum(_bytes_needed(cfg, folder).values()) <= _bytes_free(folder)


def describe_disk(cfg: Config, folder: RunFolder) -> str:
    """Say what the run has yet to write, and how much room there is."""
    needed = _bytes_needed(cfg, folder)
    parts = ", ".join(f"{size / 1e9:.1f} for {name}" for name, size in needed.items())
    return (
        f"The run needs {sum(needed.values()) / 1e9:.1f} GB more disk ({parts}), and "
        f"{folder.path} has {_bytes_free(folder) / 1e9:.1f} GB free."
    )


def _bytes_needed(cfg: Config, folder: RunFolder) -> dict[str, float]:
    """Return by how much each part of the folder will grow. Finished stages need no more."""
    if folder.has_finished_rl(cfg):
        return {"checkpoints": 0, "models": 0, "episodes": 0}

    model = without_weights(AutoConfig.from_pretrained(cfg.model).get_text_config())
    parameters = model.num_parameters()
    model_bytes = _FLOAT32 * parameters
    trained = parameters
    if cfg.lora_rank:
        model_bytes = compute_dtype(cfg.dtype).itemsize * parameters
        trained = adapter_parameters(model, cfg.lora_rank)

    progress = read_progress(folder.path)
    has_begun_rl = progress.get("stage") == "rl"
    models = 0
    if cfg.trajectories and not has_begun_rl and not (folder.path / "sft").exists():
        models += 1
    episodes = 0
    if cfg.problems:
        steps_done = progress["step"] if has_begun_rl else 0
        models += 1
        if cfg.keep_every:
            models += cfg.steps // cfg.keep_every - steps_done // cfg.keep_every
        if cfg.advantage == "ppo":
            trained += parameters  # the critic's
        groups = min(cfg.problems_per_step, GROUPS_SAVED)
        episodes = (cfg.steps - steps_done) * groups * cfg.group_size

    checkpoints = 0
    if cfg.saves_regularly and models > 0:  # a stage that has its model saves no more
        # A save has each trained weight and AdamW's two averages of it. The save before it is
        # deleted only once the new one is whole, so there must be room for two.
        checkpoints = 2 * 3 * _FLOAT32 * trained
        for save in replaced_by_next_save(folder.path):
            checkpoints -= sum(file.stat().st_size for file in save.iterdir())
    return {
        "checkpoints": max(0, checkpoints),
        "models": models * model_bytes,
        "episodes": episodes * max(MEAN_LENGTHS) * cfg.max_response_tokens * _EPISODE_BYTES,
    }


def _bytes_free(folder: RunFolder) -> float:
    """Return the room on the folder's disk. Some network file systems do not tell their size."""
    usage = shutil.disk_usage(folder.path)
    return usage.free if usage.total else math.inf
