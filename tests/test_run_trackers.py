"""--trackers: the metrics reach TensorBoard and Weights & Biases."""

import os
import subprocess

import pytest
from helpers import LAUNCH, ROOT, read_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.mark.slow
def test_trackers_get_the_metrics_of_two_ranks(tiny_model, tmp_path):
    flags = ["--size", "smoke", "--model", tiny_model, "--out", "run", "--eval-every", "2"]
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    command = [*LAUNCH, "--multi_gpu", "--num_processes", "2", ROOT / "train.py", *flags]
    command += ["--trackers", "tensorboard", "wandb"]
    subprocess.run(command, cwd=tmp_path, env=env | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    entropies = [step["entropy"] for step in read_jsonl(tmp_path / "run" / "metrics.jsonl")]
    events = EventAccumulator(str(tmp_path / "run" / "nanotir")).Reload()
    assert [event.value for event in events.Scalars("rl/entropy")] == pytest.approx(entropies)
    assert [event.step for event in events.Scalars("eval/avg")] == [2]
    assert [event.step for event in events.Scalars("sft/loss")] == [1, 2, 3]
    for tag in ("scores-base/avg", "scores-sft/avg", "scores-rl-test.jsonl/avg"):
        assert len(events.Scalars(tag)) == 1
    (offline,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert all(repr(entropy).encode() in offline.read_bytes() for entropy in entropies)
