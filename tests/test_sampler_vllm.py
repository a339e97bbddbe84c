"""Finding, starting and closing vLLM, with no real engine."""

import sys

import pytest
import torch
from helpers import save_tiny_model

from nanotir.recipes import get_recipe
from nanotir.rl import agent
from nanotir.sampler import VllmSampler


def test_a_missing_vllm_says_how_to_install_it(run, tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # how Python marks a module as absent
    with pytest.raises(SystemExit, match="not installed. `(make vllm|pip install)"):
        run("train.py", "--model", tiny_model, "--sampler", "vllm")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU compiles with Triton")
def test_on_a_gpu_a_missing_compiler_is_named_before_vllm_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "best_device", lambda: "cuda")
    monkeypatch.setattr(agent, "why_not_vllm", lambda model: None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": (None, str(tmp_path / "no-compiler"))}):
        with pytest.raises(ValueError, match="build-essential python3-dev.*--sampler transformers"):
            agent.choose_sampler(get_recipe(compile=False))
        assert agent.choose_sampler(get_recipe(sampler="transformers")) == "transformers"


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
