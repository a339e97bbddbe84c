"""The policy's scores, optimizer step and save, also in float16 and when they go wrong."""

import errno
import json
import math
import random
import resource
from functools import partial

import pytest
import torch
import torch._inductor.config
from helpers import (
    batch_of,
    drain,
    gradient,
    loss_scale,
    padded_logprobs,
    plain_logprobs,
    save_tiny_model,
    take_weighted_step,
    tiny_tokenizer,
    trajectory,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanotir.errors import TrainingError
from nanotir.grpo_tcr import token_logprobs
from nanotir.hardware import best_device
from nanotir.packing import micro_batches
from nanotir.policy import LoraPolicy, Policy
from nanotir.rl.models import Critic
from nanotir.sampler import Request, TransformersSampler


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


@pytest.mark.parametrize("kind", [Policy, partial(LoraPolicy, lora_rank=4)], ids=["full", "lora"])
def test_a_small_gradient_survives_only_with_the_scale(tiny_model, kind):
    exact = take_weighted_step(kind(tiny_model, torch.float32), 1e-7)
    assert take_weighted_step(kind(tiny_model, torch.float16), 1e-7) == pytest.approx(
        exact, rel=0.02, abs=0
    )
    unscaled = kind(tiny_model, torch.float16)
    unscaled.loss_scaler = torch.amp.GradScaler(enabled=False)
    assert take_weighted_step(unscaled, 1e-7) < exact / 2


def test_overflows_lower_the_scale_and_leave_the_weights_alone(tiny_model):
    policy, untouched = (Policy(tiny_model, torch.float16, weight_decay=0.1) for _ in range(2))
    exact = take_weighted_step(Policy(tiny_model, torch.float32), 1e4)
    skipped = 0
    while not math.isfinite(norm := take_weighted_step(policy, 1e4)):
        skipped += 1
        torch.testing.assert_close(policy.state(), untouched.state(), atol=0, rtol=0)
    assert skipped >= 3  # in another dtype, so many would end the run
    assert loss_scale(policy) == 4096 / 4**skipped
    assert norm == pytest.approx(exact, rel=0.02)


def test_a_gradient_that_no_scale_can_fix_ends_the_training(tiny_model):
    policy = Policy(tiny_model, torch.float16)
    with pytest.raises(TrainingError, match="--dtype float32"):
        for _ in range(9):
            take_weighted_step(policy, math.nan)
    assert loss_scale(policy) <= 1 and policy.is_sound()


def test_the_scale_rises_again(tiny_model):
    policy = Policy(tiny_model, torch.float16)
    take_weighted_step(policy, math.inf)
    for _ in range(200):
        assert loss_scale(policy) == 1024
        take_weighted_step(policy, 1e-3)
    assert loss_scale(policy) == 2048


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
    assert math.isfinite(take_weighted_step(LoraPolicy(model, torch.float16, lora_rank=4)))


@pytest.mark.parametrize("temperature", [0, 1])
def test_activations_that_overflow_are_named_and_not_sampled_from(tmp_path, temperature):
    model = qwen_with(tmp_path, 3e4, "self_attn.v_proj.bias", "self_attn.o_proj.weight")
    request = Request(0, [5, 6], 9, temperature)
    with pytest.raises(FloatingPointError, match="--dtype float32"):
        drain(TransformersSampler(model, torch.float16, best_device()), request)
    assert drain(TransformersSampler(model, torch.float32, best_device()), request)


def test_the_plain_scorer_gives_transformers_own_loss(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    tokens = torch.arange(20).view(2, 10)
    output = model(tokens, labels=tokens)
    logprobs, _ = token_logprobs(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), 1.0)
    torch.testing.assert_close(-logprobs.mean(), output.loss)
    torch.testing.assert_close(padded_logprobs(model, tokens)[:, 1:].flatten(), logprobs)


@pytest.mark.parametrize("seed", range(5))
def test_the_packed_scorer_equals_the_plain_one(tiny_model, policy, seed):
    rng, sequences = random.Random(seed), []
    for _ in range(8):  # from so few ids, they share prefixes and may even repeat
        length = rng.randint(2, 9)
        sequences.append(
            (rng.choices([3, 4], k=length), [0, 1, *rng.choices([0, 1], k=length - 2)])
        )
    plain_model = AutoModelForCausalLM.from_pretrained(tiny_model).to(policy.model.device)

    rows = [{"tokens": tokens, "mask": mask} for tokens, mask in sequences]
    for micro in micro_batches(rows, max_tokens=rng.choice([12, 999])):
        batch, tokens = micro.batch, micro.column("tokens")
        plain = padded_logprobs(plain_model, tokens, temperature=0.7) * batch.mask
        packed, _ = policy.score(batch, temperature=0.7)
        torch.testing.assert_close(packed, plain, atol=1e-4, rtol=0)
        plain.sum().backward()
        packed.sum().backward()
    expected = torch.cat([weight.grad.flatten() for weight in plain_model.parameters()])
    assert (gradient(policy) - expected).norm() < 1e-4 * expected.norm()


def test_tiny_updates_survive_bfloat16_compute(tiny_model):
    policy = Policy(tiny_model, torch.bfloat16)
    weight = policy.model.model.norm.weight
    weight.data.fill_(0.02)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        policy.step(1e-6, max_grad_norm=100)
    assert 0.02 - weight[0].item() == pytest.approx(1e-4, rel=0.01)


def test_entropy_is_that_of_the_whole_distribution(policy):
    batch = batch_of([([1, 2, 3], [0, 0, 1])])
    logits = policy.model(batch.tokens[None, :2]).logits[0, -1] / 0.5
    expected = torch.distributions.Categorical(logits=logits).entropy().item()
    assert policy.score(batch, 0.5, with_entropy=True)[1].tolist() == [
        [0, 0, pytest.approx(expected, abs=1e-4)]
    ]


def test_the_export_is_a_plain_model_that_stops_at_the_end_of_a_turn(taught):
    folder, chat, policy = taught
    model, tokens = (
        AutoModelForCausalLM.from_pretrained(folder),
        chat.encode(trajectory().messages)[0],
    )
    torch.testing.assert_close(plain_logprobs(model, tokens), plain_logprobs(policy.model, tokens))
    assert tokens[-1] in model.generation_config.eos_token_id
    assert AutoTokenizer.from_pretrained(folder).chat_template == chat.tokenizer.chat_template
