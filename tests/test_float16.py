"""--dtype float16: the loss is scaled, so that small gradients survive."""

import math
from functools import partial

import pytest
import torch
from helpers import drain, save_tiny_model, whole_batch
from transformers import AutoModelForCausalLM

from nanotir.errors import TrainingError
from nanotir.hardware import best_device
from nanotir.policy import LoraPolicy, Policy
from nanotir.rl.models import Critic
from nanotir.run.checkpoint import Checkpoint
from nanotir.sampler import Request, TransformersSampler


def take_step(policy, weight=1.0):
    logprobs, _ = policy.score(whole_batch(list(range(20, 40))))
    policy.backward(weight * logprobs.mean())
    return policy.step(lr=1e-3, max_grad_norm=1.0)


def factor(policy):
    return policy.loss_scaler.get_scale()


@pytest.mark.parametrize("kind", [Policy, partial(LoraPolicy, lora_rank=4)], ids=["full", "lora"])
def test_a_small_gradient_survives_only_with_the_scale(tiny_model, kind):
    exact = take_step(kind(tiny_model, torch.float32), 1e-7)
    assert take_step(kind(tiny_model, torch.float16), 1e-7) == pytest.approx(exact, rel=0.02, abs=0)
    unscaled = kind(tiny_model, torch.float16)
    unscaled.loss_scaler = torch.amp.GradScaler(enabled=False)
    assert take_step(unscaled, 1e-7) < exact / 2


def test_overflows_lower_the_scale_and_leave_the_weights_alone(tiny_model):
    policy, untouched = (Policy(tiny_model, torch.float16, weight_decay=0.1) for _ in range(2))
    exact = take_step(Policy(tiny_model, torch.float32), 1e4)
    skipped = 0
    while not math.isfinite(norm := take_step(policy, 1e4)):
        skipped += 1
        torch.testing.assert_close(policy.state(), untouched.state(), atol=0, rtol=0)
    assert skipped >= 3  # in another dtype, so many would end the run
    assert factor(policy) == 4096 / 4**skipped
    assert norm == pytest.approx(exact, rel=0.02)


def test_a_gradient_that_no_scale_can_fix_ends_the_training(tiny_model):
    policy = Policy(tiny_model, torch.float16)
    with pytest.raises(TrainingError, match="--dtype float32"):
        for _ in range(9):
            take_step(policy, math.nan)
    assert factor(policy) <= 1 and policy.is_sound()


def test_the_scale_rises_again(tiny_model):
    policy = Policy(tiny_model, torch.float16)
    take_step(policy, math.inf)
    for _ in range(200):
        assert factor(policy) == 1024
        take_step(policy, 1e-3)
    assert factor(policy) == 2048


def test_a_checkpoint_keeps_each_models_scale(tiny_model, tmp_path):
    saved, restored = ([kind(tiny_model, torch.float16) for kind in (Policy, Critic)] for _ in "ab")
    take_step(saved[0])
    take_step(saved[1], math.inf)
    Checkpoint(tmp_path, "rl", *saved).save()
    assert Checkpoint(tmp_path, "rl", *restored).notes == {}
    for before, after in zip(saved, restored, strict=True):
        assert after.loss_scaler.state_dict() == before.loss_scaler.state_dict()
    assert list(map(factor, restored)) == [4096, 1024]


@pytest.mark.parametrize(
    "then, now", [(torch.float32, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_a_run_resumes_where_auto_means_another_dtype(tiny_model, tmp_path, then, now):
    saved, restored = Policy(tiny_model, then), Policy(tiny_model, now)
    take_step(saved)
    Checkpoint(tmp_path, "rl", saved).save()
    Checkpoint(tmp_path, "rl", restored)
    assert take_step(restored) == pytest.approx(take_step(saved), rel=0.05)


def qwen_with(folder, value, *weight_names):
    """Save a tiny Qwen2 in which these weights of the first layer are all `value`."""
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(folder, "qwen2"))
    for name in weight_names:
        model.model.layers[0].get_parameter(name).data.fill_(value)
    model.save_pretrained(folder)
    return str(folder)


def test_attention_scores_may_pass_the_range_of_float16(tmp_path):
    """Those of Qwen2's first layer do, because of its large biases."""
    model = qwen_with(tmp_path, 300.0, "self_attn.q_proj.bias", "self_attn.k_proj.bias")
    (done,) = drain(TransformersSampler(model, torch.float16, best_device()), Request(0, [5, 6], 9))
    assert math.isfinite(sum(done.logprobs))
    assert math.isfinite(take_step(LoraPolicy(model, torch.float16, lora_rank=4)))


@pytest.mark.parametrize("temperature", [0, 1])
def test_activations_that_overflow_are_named_and_not_sampled_from(tmp_path, temperature):
    model = qwen_with(tmp_path, 3e4, "self_attn.v_proj.bias", "self_attn.o_proj.weight")
    request = Request(0, [5, 6], 9, temperature)
    with pytest.raises(FloatingPointError, match="--dtype float32"):
        drain(TransformersSampler(model, torch.float16, best_device()), request)
    assert drain(TransformersSampler(model, torch.float32, best_device()), request)
