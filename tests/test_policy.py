"""The policy's optimizer step and its save, also when they go wrong."""

import errno
import json
import math
import resource

import pytest
import torch
import torch._inductor.config
from helpers import batch_of, tiny_tokenizer

from nanotir.errors import TrainingError
from nanotir.policy import Policy
from nanotir.rl.models import Critic


def take_step(policy, scale=1.0):
    batch = batch_of([([5, 6, 7, 8], [1, 1, 1, 1])])
    policy.backward(scale * policy.score(batch)[0].sum())
    return policy.step(lr=1e-2, max_grad_norm=1.0)


@pytest.mark.parametrize("scale", [math.nan, math.inf, 1e30])  # the last overflows in the norm
def test_a_gradient_that_is_not_finite_leaves_no_trace(tiny_model, capsys, scale):
    policy, undisturbed = (Policy(tiny_model, torch.float32, weight_decay=0.1) for _ in range(2))
    for _ in range(2):
        assert take_step(policy) == take_step(undisturbed)
        assert not math.isfinite(take_step(policy, scale))
        assert not math.isfinite(take_step(policy, scale))
        torch.testing.assert_close(policy.state(), undisturbed.state(), atol=0, rtol=0)
    assert capsys.readouterr().out.count("warning:") == 4


@pytest.mark.parametrize("kind, flag", [(Policy, "--lr .*--sft-lr"), (Critic, "--critic-lr")])
def test_the_third_in_a_row_ends_the_training(tiny_model, kind, flag):
    policy = kind(tiny_model, torch.float32)
    take_step(policy, math.nan)
    take_step(policy, math.nan)
    with pytest.raises(TrainingError, match=f"3 times.*{flag}.*--dtype float32.*--temperature"):
        take_step(policy, math.nan)
    assert all(tensor.isfinite().all() for tensor in policy.state().values())


def test_settings_are_saved_with_the_model_and_a_failed_save_keeps_both(tiny_model, tmp_path):
    policy, tokenizer, folder = Policy(tiny_model, torch.float32), tiny_tokenizer(), tmp_path / "m"

    def settings(calls):
        return lambda path: (path / "nanotir.json").write_text(json.dumps({"max_calls": calls}))

    policy.save(folder, tokenizer, [2])
    assert not (folder / "nanotir.json").exists()
    policy.save(folder, tokenizer, [2], settings(3))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # as a disk that fills up
    try:
        with pytest.raises(OSError, match="File too large") as raised:
            policy.save(folder, tokenizer, [2], settings(4))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG and str(folder) in str(raised.value)
    assert json.loads((folder / "nanotir.json").read_text()) == {"max_calls": 3}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU compiles with Triton")
def test_a_missing_compiler_is_named_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with (
        torch._inductor.config.patch({"cpp.cxx": (None, str(tmp_path / "no-compiler"))}),
        pytest.raises(ValueError, match=r"C\+\+ compiler.*--no-compile"),
    ):
        Policy("no such folder", torch.float32, compile=True)
