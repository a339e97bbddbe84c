"""The device and the cores that a run gets."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from helpers import LAUNCH, ROOT

from nanotir import hardware
from nanotir.hardware import cores_per_rank
from nanotir.recipes import get_recipe
from nanotir.train import train


@pytest.mark.skipif(
    torch.cuda.is_available() or min(cores_per_rank(), psutil.cpu_count(logical=False)) < 2,
    reason="needs a CPU with two cores",
)
def test_a_cpu_run_gets_every_core_unless_the_user_gives_a_count(tmp_path):
    script = tmp_path / "threads.py"
    script.write_text(
        "import torch\nfrom nanotir.process_group import joined\n"
        "with joined(60): print(torch.get_num_threads())"
    )
    env = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | {
        "PYTHONPATH": str(ROOT)
    }
    assert int(subprocess.check_output([*LAUNCH, "--num_processes=1", script], env=env)) > 1
    assert (
        int(
            subprocess.check_output(
                [*LAUNCH, "--num_processes=1", script], env=env | {"OMP_NUM_THREADS": "1"}
            )
        )
        == 1
    )


def test_a_gpu_that_torch_cannot_use_stops_the_run(tiny_model, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(hardware, "_DEVICES", Path(tmp_path))
    cfg = get_recipe("smoke", model=tiny_model, dry_run=True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ValueError, match="NVIDIA GPU that torch .* cannot use"):
        train(cfg)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert train(cfg) == {}
