"""Finding, starting and closing vLLM, with no real engine."""

import sys

import pytest
import torch
from helpers import save_tiny_model

from nanotir.sampler import VllmSampler


def test_a_missing_vllm_says_how_to_install_it(run, tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # how Python marks a module as absent
    with pytest.raises(SystemExit, match="not installed. `(make vllm|pip install)"):
        run("train.py", "--model", tiny_model, "--sampler", "vllm")


@pytest.mark.vllm
@pytest.mark.parametrize("half_awake", [False, True])
def test_vllm_is_awake_when_it_is_closed(tmp_path, half_awake):
    model = save_tiny_model(tmp_path, head_dim=32, hidden_size=128)
    sampler = VllmSampler(model, torch.float32, max_tokens=512, gpu_memory=0.2)
    executor = sampler._engine.engine_core.engine_core.model_executor
    sampler.sleep()
    if half_awake:
        with pytest.raises(ValueError, match="did not arrive"):
            sampler.load_weights([])
    assert executor.is_sleeping
    sampler.close()
    assert not executor.is_sleeping
