"""What every sampler must do. The vLLM cases run the real engine."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import (
    assert_matches,
    drain,
    gap,
    save_tiny_model,
    tiny_tokenizer,
    train_once,
    whole_batch,
)
from transformers import AutoModelForCausalLM

from nanotir.hardware import best_device
from nanotir.policy import LoraPolicy
from nanotir.sampler import Request, TransformersSampler, VllmSampler

PROMPT = [5, 6, 7, 8]
LONG_PROMPT = list(range(200))  # vLLM caches whole blocks only, of 128 tokens on a CPU
# Each is (architecture, tied embeddings). vLLM has separate code for each architecture. The
# built-in sampler does not, and test_sampler.py tries it on more of them.
MODELS = {
    "transformers": [("qwen2", False), ("qwen3", True)],
    "vllm": [("llama", True), ("qwen2", True), ("qwen2", False), ("qwen3", True), ("qwen3", False)],
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, *model), marks=marks, id=f"{name}-{model[0]}-tied={model[1]}")
        for name, marks in [("transformers", ()), ("vllm", pytest.mark.vllm)]
        for model in MODELS[name]
    ],
)
def engine(request, tmp_path_factory):
    name, kind, tied = request.param
    shape = {"tie_word_embeddings": tied, "head_dim": 32, "hidden_size": 128}
    shape |= {"initializer_range": 0.1, "eos_token_id": 0}
    folders = [save_tiny_model(tmp_path_factory.mktemp(kind), kind, s, **shape) for s in (0, 1)]
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    with torch.no_grad():  # these start out the same in both, and would hide a failed update
        for weight in models[1].parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.dim() == 1)
    if name == "vllm":
        sampler = VllmSampler(folders[0], torch.float32, max_tokens=512, gpu_memory=0.2)
    else:
        sampler = TransformersSampler(folders[0], device=best_device())
    yield sampler, *models
    sampler.close()


@pytest.fixture
def sampler(engine):
    sampler, old, _ = engine
    sampler.load_weights(old.named_parameters())
    return sampler


def test_stops(sampler):
    (free,) = drain(sampler, Request(0, PROMPT, 60))
    assert (len(free.tokens), len(free.logprobs)) == (60, 60)

    pairs = [tiny_tokenizer().decode(free.tokens[i : i + 2]) for i in range(59)]
    at = next(i for i, text in enumerate(pairs) if text.isascii())
    by_id, by_string, at_the_limit = drain(
        sampler,
        Request(0, PROMPT, 60, stop_ids=(free.tokens[0],)),
        Request(1, PROMPT, 60, stop_strings=("never said", pairs[at])),
        Request(2, PROMPT, 1, stop_ids=(free.tokens[0],)),
    )
    assert by_id.tokens == free.tokens[:1]
    assert by_string.tokens == free.tokens[: at + 2]
    assert at_the_limit.tokens == free.tokens[:1]


@pytest.mark.parametrize("temperature", [0.0, 0.5, 1.5])
def test_logprobs_include_the_temperature(engine, sampler, temperature):
    request = Request(0, PROMPT, 20, temperature)
    assert_matches(engine[1], request, *drain(sampler, request))


@pytest.mark.parametrize("temperature, top_p", [(0.3, 1.0), (0.5, 0.3)])
def test_draws_follow_the_distribution_not_the_models_top_k_1(engine, sampler, temperature, top_p):
    logits = engine[1](torch.tensor([PROMPT])).logits[0, -1].detach()
    probs, order = (logits / temperature).softmax(-1).sort(descending=True)
    probs = probs[probs.cumsum(0) - probs < top_p]
    requests = [Request(i, PROMPT, 1, temperature, top_p, seed=i) for i in range(400)]
    counts = Counter(completion.tokens[0] for completion in drain(sampler, *requests))
    assert set(counts) <= set(order[: len(probs)].tolist())
    assert counts[int(order[0])] / 400 == pytest.approx(float(probs[0] / probs.sum()), abs=0.08)


def test_a_request_joins_a_running_batch_and_keeps_its_own_seed(sampler):
    long, short = Request(0, PROMPT, 40, seed=1), Request(1, PROMPT, 5, seed=2)
    sampler.add(long)
    assert sampler.step() == []
    sampler.add(short)
    while not (done := sampler.step()):
        pass
    assert [completion.id for completion in done] == [1] and sampler.busy()
    assert drain(sampler)[0].tokens[:5] != done[0].tokens == drain(sampler, short)[0].tokens


@pytest.mark.parametrize("sleeps", [False, True])
def test_logprobs_follow_the_new_weights_also_for_a_cached_prompt(engine, sampler, sleeps):
    request, (_, old, new) = Request(0, LONG_PROMPT, 10), engine
    for before, after in [(old, new), (new, old)]:
        assert_matches(before, request, *drain(sampler, request))
        assert cached_tokens(sampler, request) >= 128
        if sleeps:
            sampler.sleep()
        sampler.load_weights(after.named_parameters())
        (completion,) = drain(sampler, request)
        assert gap(after, request, completion) < 1e-4 and gap(before, request, completion) > 0.1


def test_logprobs_follow_a_lora_adapter_through_its_updates(engine, sampler):
    request, (_, old, _) = Request(0, LONG_PROMPT, 10), engine
    policy = LoraPolicy(old.name_or_path, torch.float32, lora_rank=4)
    for _ in range(3):
        train_once(policy)
        sampler.sleep()
        sampler.load_weights(policy.weights())
        (completion,) = drain(sampler, request)
        tokens = request.tokens + completion.tokens
        logprobs, _ = policy.score(whole_batch(tokens))
        assert logprobs[0, -len(completion.tokens) :].tolist() == pytest.approx(
            completion.logprobs, abs=1e-4
        )
        assert gap(old, request, completion) > 0.1


def cached_tokens(sampler, request):
    if isinstance(sampler, TransformersSampler):
        return len(sampler._cache.slot_of)
    sampler.add(replace(request, max_tokens=1))
    while not (outputs := sampler._engine.step()):
        pass
    return outputs[0].num_cached_tokens


@pytest.mark.parametrize("lost", ["embed_tokens", "1.self_attn.k_proj.weight", "0.mlp.up_proj"])
def test_a_tensor_that_does_not_arrive_is_an_error(engine, sampler, lost):
    weights = [pair for pair in engine[1].named_parameters() if lost not in pair[0]]
    with pytest.raises(ValueError, match=f"did not arrive.*{lost}"):
        sampler.load_weights(weights)


def test_a_pause_returns_what_was_sampled_and_frees_the_sampler(engine, sampler):
    model = engine[1]
    request = Request(0, [5, 6, 7], 50)
    sampler.add(request)
    assert not [completion for _ in range(6) for completion in sampler.step()]
    sampler.add(Request(1, [5, 6], 50))
    begun, waiting = sorted(sampler.pause(), key=lambda completion: completion.id)
    assert begun.tokens and (waiting.tokens, sampler.busy()) == ([], False)
    assert 3 <= len(begun.tokens) <= 6
    assert_matches(model, request, begun)
    sampler.sleep()
    sampler.load_weights(model.named_parameters())
    again = Request(0, request.tokens + begun.tokens, 5)
    (rest,) = drain(sampler, again)
    assert len(rest.tokens) == 5
    assert_matches(model, again, rest)
