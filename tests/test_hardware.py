"""The device and the cores that a run gets."""

import os
import subprocess
import sys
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


@pytest.mark.parametrize(
    "capability, is_refused", [((7, 0), True), ((7, 5), False), ((12, 1), False)]
)
def test_a_gpu_that_is_older_than_torchs_kernels_is_refused(monkeypatch, capability, is_refused):
    monkeypatch.setattr(hardware, "best_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_75", "sm_90a"])
    if is_refused:
        with pytest.raises(ValueError, match="need compute capability 7.5, and the GPU has 7.0"):
            hardware.check_gpu()
    else:
        hardware.check_gpu()


@pytest.mark.parametrize(
    "files, cores",
    [
        ({}, 48),
        ({"cpu.max": "max 100000"}, 48),
        ({"cpu.max": "765000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "20000000 100000"}, 48),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "50000"}, 4),
    ],
)
def test_two_ranks_share_the_quota_of_a_container_on_96_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr(hardware, "RANKS_HERE", 2)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    assert cores_per_rank() == cores


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux")
def test_freed_tensors_leave_no_holes_in_memory():
    program = """
import nanotir.hardware, psutil, torch
torch.ones(30 * 2**18)  # by default, freeing this would send all smaller tensors to the heap
tensors = [torch.ones(8 * 2**18) for _ in range(20)]
before = psutil.Process().memory_info().rss
del tensors[::2]
print((before - psutil.Process().memory_info().rss) // 2**20)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)
    assert int(output) >= 70  # MiB, of the 80 that were freed
