"""A model is scored right, or it is refused before any work."""

import random

import pytest
import torch
from helpers import assert_matches, batch_of, drain, plain_logprobs, save_tiny_model, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP

from nanotir.model_checks import check_model
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.rl.agent import choose_sampler
from nanotir.rl.models import Critic
from nanotir.sampler import Request, TransformersSampler
from nanotir.sampler.vllm_setup import cache_bytes_per_token

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}


def save_config(folder, kind, **settings):
    AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "kind, settings, cause",
    [
        ("qwen3_5", {}, "linear_attention"),  # in its nested text config
        ("qwen3_next", {}, "linear_attention"),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "conv"),
        ("falcon_h1", {}, "hybrid"),
        ("llama4", {}, "chunked_attention"),
        ("recurrent_gemma", {}, "layers of the type"),
        ("gpt_oss", {}, "its own kind of attention"),
        ("bloom", {}, "its own kind of attention"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "rescales its logits"),
    ],
)
def test_the_config_alone_refuses_a_model_except_for_vllm(tmp_path, kind, settings, cause):
    folder = save_config(tmp_path, kind, **settings)
    with pytest.raises(ValueError, match=cause):
        check_model(folder)
    with pytest.raises(ValueError, match=cause):
        Policy(folder, torch.float32)
    assert check_model(folder, 2048, packed=False) >= 2048


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("gemma3", {"text_config": {"sliding_window": 100}}),
        ("phi3", {"original_max_position_embeddings": 100, "rope_parameters": LONGROPE}),
        ("llama", {"attention_chunk_size": 100}),
    ],
)
def test_an_episode_must_end_before_the_attention_changes(tmp_path, kind, settings):
    folder = save_config(tmp_path, kind, **settings)
    assert check_model(folder, 100) == 100
    with pytest.raises(ValueError, match="sees 100 tokens at once"):
        check_model(folder, 101)
    assert check_model(folder, 101, packed=False) > 100


def test_trainer_and_sampler_hold_to_that_length_themselves(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    folder = save_tiny_model(tmp_path, max_position_embeddings=20, rope_parameters=rope)
    batch = batch_of([([5] * 21, [1] * 21)])
    with pytest.raises(ValueError, match="outgrow 20 tokens"):
        Policy(folder, torch.float32).score(batch)
    with pytest.raises(ValueError, match="outgrow 20 tokens"):
        TransformersSampler(folder).add(Request(0, [5] * 20, 1))


def test_a_multimodal_model_is_right_within_its_window(tmp_path):
    text = AutoConfig.from_pretrained(save_tiny_model(tmp_path, "gemma3_text", sliding_window=16))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    plain = AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path)
    request = Request(0, [5, 6, 7], 13)
    (completion,) = drain(TransformersSampler(str(tmp_path)), request)
    assert_matches(plain, request, completion)

    tokens = request.tokens + completion.tokens
    batch = batch_of([(tokens, [1] * 16)])
    policy = Policy(str(tmp_path), torch.float32)
    torch.testing.assert_close(policy.score(batch)[0][0, 1:].cpu(), plain_logprobs(plain, tokens))
    assert not Critic(str(tmp_path), torch.float32).score(batch)[0].any()
    assert cache_bytes_per_token(config, torch.float32) == 2 * 2 * 2 * 8 * 4
    policy.save(tmp_path / "saved", tiny_tokenizer(), [2])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), plain.state_dict())


def test_granite_divides_its_logits_in_the_trainer_and_in_the_sampler(tmp_path):
    folder = save_tiny_model(tmp_path, "granite", logits_scaling=4, attention_multiplier=0.1)
    plain = AutoModelForCausalLM.from_pretrained(folder).eval()
    request = Request(0, [5, 6, 7], 13)
    (completion,) = drain(TransformersSampler(folder), request)
    assert_matches(plain, request, completion)

    tokens = request.tokens + completion.tokens
    logprobs, _ = Policy(folder, torch.float32).score(batch_of([(tokens, [1] * len(tokens))]))
    torch.testing.assert_close(logprobs[0, 1:].cpu(), plain_logprobs(plain, tokens))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("load", [Policy, Critic, TransformersSampler])
def test_a_leak_that_no_config_shows_is_refused(tiny_model, monkeypatch, load, dtype):
    """Each token gets 1% of the one before it in the row, which is within bfloat16's noise."""
    forward = LlamaMLP.forward

    def leaky_forward(self, states):
        return forward(self, states + 0.01 * states.roll(1, dims=1))

    load(tiny_model, dtype)
    monkeypatch.setattr(LlamaMLP, "forward", leaky_forward)
    with pytest.raises(ValueError, match="differently packed and alone"):
        load(tiny_model, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("load", [Policy, TransformersSampler])
def test_attention_scores_as_large_as_qwen2_5s_are_no_fault(tmp_path, monkeypatch, load):
    """Its first layer has biases that make q . k several 1e5, where float32 rounds coarsely."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attention_bias=True)
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data.view(-1, 64)[:, [31, 63]] = (1.5e6 / 2) ** 0.5  # RoPE's slowest pair
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    eager = modeling_llama.eager_attention_forward

    def summed_in_another_order(module, query, key, *arguments, **options):  # as by another kernel
        return eager(module, query.flip(-1), key.flip(-1), *arguments, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", summed_in_another_order)
    load(str(tmp_path), torch.float32)
    monkeypatch.setattr("nanotir.model_checks._TOLERANCE", 1e-4)  # so the rounding does show
    with pytest.raises(ValueError, match="packed and alone"):
        load(str(tmp_path), torch.float32)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize("load", [Policy, TransformersSampler])
def test_a_model_that_ignores_our_attention_is_refused(tmp_path, load):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("falcon", vocab_size=300, initializer_range=0.2, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="packed"):
        load(str(tmp_path), torch.float32)


@pytest.mark.parametrize(
    "device, kind, asked, chosen",
    [
        ("cpu", "llama", "auto", "transformers"),
        ("cpu", "llama", "vllm", "vllm"),
        ("cpu", "qwen3_next", "auto", "vllm"),
        ("cuda", "llama", "auto", "vllm"),
    ],
)
def test_auto_takes_the_faster_sampler_that_can_run_the_model(
    tmp_path, monkeypatch, device, kind, asked, chosen
):
    monkeypatch.setattr("nanotir.rl.agent.best_device", lambda: device)
    monkeypatch.setattr("nanotir.rl.agent.why_not_vllm", lambda _model: None)
    assert choose_sampler(Config(model=save_config(tmp_path, kind), sampler=asked)) == chosen


def test_a_model_that_only_the_built_in_sampler_cannot_run_still_trains(tmp_path):
    shape = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
    shape |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}  # keys are longer than values
    folder = save_tiny_model(tmp_path, "deepseek_v3", **shape)
    Policy(folder, torch.float32)
    with pytest.raises(ValueError, match="fails on packed sequences.*--sampler vllm"):
        TransformersSampler(folder)


def test_the_check_leaves_no_trace(tiny_model):
    torch.set_float32_matmul_precision("medium")
    try:
        before = torch.get_rng_state().tolist(), random.getstate()
        policy = Policy(tiny_model, torch.bfloat16)
        sampler = TransformersSampler(tiny_model, torch.bfloat16, batch_size=1)
        assert (torch.get_rng_state().tolist(), random.getstate()) == before
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(weight.grad is None for weight in policy.model.parameters())
    assert {weight.dtype for weight in sampler._model.parameters()} == {torch.bfloat16}
    assert (sampler.busy(), sampler._cache.slot_of, sampler._batch_size) == (False, {}, 1)
