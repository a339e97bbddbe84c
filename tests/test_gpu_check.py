"""`make gpu-check` at toy size, and the estimate of its memory at full size."""

import subprocess
import sys
from importlib import import_module

import pytest
import torch
from helpers import ROOT
from transformers.integrations import sdpa_attention


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return import_module("gpu_check")


@pytest.fixture
def estimate(gpu_check):
    if torch.cuda.is_available():
        pytest.skip("the estimate is for a machine with no GPU")
    return import_module("gpu_check_memory")


def passing_table(*checks):
    command = [sys.executable, ROOT / "experiments" / "gpu_check.py", "--shape", "toy"]
    done = subprocess.run([*command, "--only", *checks], stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1].startswith("No check failed. Not checked: ")
    return done.stdout


@pytest.mark.slow
def test_the_checks_without_vllm_pass():
    checks = "kernels compilation lora sharding update_speed memory_plan".split()
    table = passing_table(*checks)
    for row in ("gradient, compiled", "LoRA, merged", "times plain", "memory while training"):
        assert row in table
    assert "vllm; sampling_speed; recipe;" in table.splitlines()[-1]


@pytest.mark.vllm
def test_the_checks_with_vllm_pass():
    table = passing_table("vllm", "sampling_speed", "recipe")
    for row in ("after a weight sync", "| vLLM, 8 x 8 tokens", "a resume", "against the trainer"):
        assert row in table


def test_a_missing_vllm_fails_the_checks_that_need_it(gpu_check, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)  # Python then finds no such package
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # so that the script's own change is undone
    monkeypatch.setattr(sys, "argv", "gpu_check.py --shape toy --only vllm recipe".split())
    with pytest.raises(SystemExit) as stop:
        gpu_check.main()
    output = capsys.readouterr().out
    assert stop.value.code == 1
    assert output.count("vLLM is not installed") == 2
    assert output.splitlines()[-1].startswith("FAILED: vllm, recipe. Not checked: ")


@pytest.mark.parametrize(
    "on_gpu, processes, first_unchecked",
    [(False, 2, "anything on a GPU"), (True, 1, "FSDP and NCCL"), (True, 8, "the real model")],
)
def test_the_last_line_says_what_this_machine_cannot_check(
    gpu_check, monkeypatch, on_gpu, processes, first_unchecked
):
    monkeypatch.setattr(gpu_check, "ON_GPU", on_gpu)
    monkeypatch.setattr(gpu_check, "PROCESSES", processes)
    assert f"Not checked: {first_unchecked}" in gpu_check.last_line([], gpu_check.NAMES)


def test_the_estimate_counts_the_tensors_that_are_alive_at_one_time(estimate):
    with estimate.Counter() as counter:
        weight = torch.ones(10**9, requires_grad=True)  # 4 GB
        weight.view(1000, -1).exp().sum().backward()
        # `exp` keeps its 4 GB result until the backward pass has made the 4 GB gradient from it.
        assert (counter.peak, counter.alive) == (12 * 10**9, 8 * 10**9)


@pytest.mark.slow
def test_the_float32_reference_fits_80_gb_only_with_its_keys_repeated(
    gpu_check, estimate, monkeypatch
):
    assert estimate.peak_bytes("kernels", "4b") < 0.9 * 80e9

    load_plain, gqa_rule = gpu_check.load_plain, sdpa_attention.use_gqa_in_sdpa

    def load_with_shared_keys(*args):
        model = load_plain(*args)
        sdpa_attention.use_gqa_in_sdpa = gqa_rule
        return model

    monkeypatch.setattr(gpu_check, "load_plain", load_with_shared_keys)
    peak = estimate.peak_bytes("kernels", "4b")
    print(f"With shared keys, the peak is {peak / 1e9:.1f} GB.")
    assert peak > 80e9
