"""The built-in sampler, against a plain forward pass."""

import copy
import math
import random
from collections import Counter
from itertools import product

import pytest
import torch
from helpers import assert_matches, batch_of, drain, plain_logprobs, save_tiny_model, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from nanotir.policy import Policy
from nanotir.rollout import Agent, rollout
from nanotir.sampler import Request, TransformersSampler, prefix_cache
from nanotir.sampler.builtin import _Draw
from nanotir.sampler.weights import prepack


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": False}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 64}),
        ("gpt2", {}),
        (
            "qwen2_moe",
            {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        ),
    ],
)
def test_logprobs_match_a_plain_forward_pass(tmp_path, monkeypatch, kind, settings):
    """Requests share prefixes, join late and queue, while the cache overflows now and then."""
    monkeypatch.setattr(prefix_cache, "_SPARE_SLOTS", 0)
    folder = save_tiny_model(tmp_path, kind, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder)
    sampler, rng = TransformersSampler(folder, batch_size=10), random.Random(0)
    requests, done, sizes = [], [], []
    for i in range(40):
        prompt = rng.choices([1, 2], k=rng.randint(1, 12))
        requests.append(Request(i, prompt, rng.randint(1, 30), temperature=0.7, seed=i))
        sampler.add(requests[-1])
        done += sampler.step()
        sizes.append(len(sampler._cache.slot_of))
    while sampler.busy():
        done += sampler.step()
        sizes.append(len(sampler._cache.slot_of))
    assert len(done) == 40 and sizes != sorted(sizes)
    for completion in done:
        assert_matches(model, requests[completion.id], completion)

    # The trainer packs the same sequences into one tree.
    rows = [requests[c.id].tokens + c.tokens for c in done[:5]]
    batch = batch_of([(row, [1] * len(row)) for row in rows])
    scored = Policy(folder, torch.float32).score(batch, 0.7)[0][batch.mask].cpu()
    expected = torch.cat([plain_logprobs(model, row, 0.7) for row in rows])
    torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shared_rows", [{"cpu": 3}, {}], ids=["as on a CPU", "as on a GPU"])
def test_every_kind_of_block_matches_a_plain_forward_pass(tiny_model, monkeypatch, shared_rows):
    """Prompts come in pieces, lie inside each other, and come back with a tool's output."""
    monkeypatch.setattr(prefix_cache, "_SHARED_ROWS", shared_rows)
    monkeypatch.setattr(prefix_cache, "_PROMPT_ROWS", 7)
    monkeypatch.setattr(prefix_cache, "_PADDED_SLOTS", 50)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    sampler, rng = TransformersSampler(tiny_model, batch_size=7), random.Random(0)
    text = rng.choices(range(100), k=60)
    prompts = [text[:length] for length in (30, 30, 12, 31, 60, 1, 30, 5, 45)]
    for _turn in range(2):
        requests = [Request(i, row, 2 + i, seed=i // 2) for i, row in enumerate(prompts)]
        done = drain(sampler, *requests)
        for request, completion in zip(requests, done, strict=True):
            assert_matches(model, request, completion)
        prompts = [prompts[c.id] + c.tokens + text[: 2 * c.id] for c in done]


def count_rows(sampler):
    """Return a list that gets the number of tokens in each forward pass."""
    rows = []
    embedding = sampler._model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].numel()))
    return rows


def test_a_prompt_is_computed_once_for_its_group_and_for_all_turns(tiny_model, monkeypatch):
    """Between the turns nothing is running, and the context is far longer than the spare slots."""
    monkeypatch.setattr(prefix_cache, "_SPARE_SLOTS", 0)
    sampler = TransformersSampler(tiny_model)
    rows = count_rows(sampler)
    prompt = list(range(100))
    done = drain(sampler, *[Request(i, prompt, 3, temperature=0) for i in range(4)])
    drain(sampler, Request(0, prompt + done[0].tokens + [7] * 10, 2))
    assert rows == [100, 1, 1, 11, 1]


def test_a_long_shared_prompt_does_not_make_the_cache_hoard(tiny_model, monkeypatch):
    """As in a collection with examples. Evicting must not cost a token's computation either."""
    monkeypatch.setattr(prefix_cache, "_SPARE_SLOTS", 0)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    sampler = TransformersSampler(tiny_model, batch_size=4)
    rows = count_rows(sampler)
    requests = [Request(i, [1] * 200 + [2 + i] * 10, 11, seed=i) for i in range(60)]
    for request in requests:
        sampler.add(request)
    done, most_slots = [], 0
    while sampler.busy():
        done += sampler.step()
        most_slots = max(most_slots, len(sampler._cache.slot_of))

    assert sum(rows) == 200 + 60 * 20
    needed = 200 + (4 + 4) * 20  # for four that run, and the last four that finished
    assert most_slots <= 1.25 * needed + 4 * 10  # and a step's new tokens
    for completion in done:
        assert_matches(model, requests[completion.id], completion)


def test_paused_requests_keep_their_slots_through_an_eviction(tiny_model, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_SPARE_SLOTS", 0)
    sampler = TransformersSampler(tiny_model)
    rows = count_rows(sampler)
    prompt = list(range(100))
    sampler.add(Request(0, prompt, 9))
    sampler.step()
    (paused,) = sampler.pause()
    drain(sampler, Request(0, prompt + paused.tokens, 1))
    assert rows == [100, 1]


class Work(TorchDispatchMode):
    """Notes the operations that run, and the most elements that any of them returns."""

    def __init__(self):
        super().__init__()
        self.operations = Counter()
        self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.operations[func] += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def test_no_tensor_grows_with_the_square_of_the_prompt(tiny_model, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_PROMPT_ROWS", 64)
    # torch cannot make its own causal mask under a dispatch mode, so this one is written out.
    monkeypatch.setattr(
        prefix_cache,
        "causal_lower_right",
        lambda rows, length: torch.ones(rows, length, dtype=torch.bool).tril(length - rows),
    )
    sampler = TransformersSampler(tiny_model)
    with Work() as work:
        drain(sampler, Request(0, [5] * 1500, 2))
    assert work.largest <= 64 * 1500  # the widest layer has 64 outputs too


def test_a_gpu_step_has_as_many_operations_for_few_requests_as_for_many(tiny_model, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_SHARED_ROWS", {})
    operations = []
    for count in (3, 40):
        sampler = TransformersSampler(tiny_model)
        for i in range(count):
            sampler.add(Request(i, [i] * 9, 5, top_p=0.9, seed=i))
        sampler.step()
        with Work() as work:
            sampler.step()
        operations.append(work.operations)
    assert operations[0] == operations[1]


def test_a_sleeping_sampler_holds_no_weights(tiny_model):
    sampler = TransformersSampler(tiny_model)
    sampler.sleep()
    assert {weight.untyped_storage().nbytes() for weight in sampler._model.parameters()} == {4}
    assert not any("forward" in vars(module) for module in sampler._model.modules())  # prepacked


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_prepacked_model_gives_what_a_plain_one_does(tiny_model, dtype):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(tiny_model, attention_bias=True)
    plain = AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False).eval()
    for weight in plain.parameters():  # biases start at 0, which would hide a missing one
        weight += 0.05 * torch.randn_like(weight)
    packed = copy.deepcopy(plain)
    prepack(packed)
    for shape in [(1, 1), (1, 5), (2, 3), (1, 300)]:
        tokens = torch.randint(100, shape)
        tolerance = 1e-4 if dtype == torch.float32 else 0.05
        expected = plain(tokens).logits
        torch.testing.assert_close(packed(tokens).logits, expected, atol=tolerance, rtol=0)


def draw(logits, requests, uniforms):
    return _Draw(requests, uniforms, logits.device).from_logits(logits.expand(len(requests), -1))


def test_draws_follow_temperature_and_top_p():
    logits = torch.tensor([0.0, 1.0])
    tokens, logprobs = draw(logits, [Request(0, [], 1, 0.5), Request(1, [], 1, 0.0)], [0.9, 0.0])
    assert (tokens, logprobs) == ([1, 1], pytest.approx([-0.1269, -0.3133], abs=1e-4))
    logits = torch.tensor([0.2, 0.5, 0.3]).log()
    uniforms = [(i + 0.5) / 80 for i in range(80)]
    for top_p, expected in [(1.0, {0: 16, 1: 40, 2: 24}), (0.6, {1: 50, 2: 30})]:
        tokens, _ = draw(logits, [Request(0, [], 1, top_p=top_p)] * 80, uniforms)
        assert Counter(tokens) == expected


def draw_alone(logits, request, uniform):
    probs = (logits.double() / (request.temperature or 1)).softmax(-1).tolist()
    ranked = sorted(range(len(probs)), key=lambda token: -probs[token])
    if request.temperature == 0:
        return ranked[0], math.log(probs[ranked[0]])
    kept, total = [], 0
    for token in ranked:
        if total < request.top_p:
            kept.append(token)
            total += probs[token]
    passed = 0
    for token in sorted(kept):
        passed += probs[token] / total
        if passed > uniform:
            return token, math.log(probs[token] / total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixed_batch_draws_what_each_request_would_alone(dtype):
    rng = random.Random(0)
    settings = list(product([0, 0.5, 1.0, 1.5], [0.1, 0.6, 1.0])) * 5
    requests = [Request(0, [], 1, temperature, top_p) for temperature, top_p in settings]
    uniforms = [rng.random() for _ in requests]
    logits = torch.randn(60, 200, generator=torch.Generator().manual_seed(0)).to(dtype)
    tokens, logprobs = zip(*map(draw_alone, logits, requests, uniforms), strict=True)
    assert draw(logits, requests, uniforms) == (list(tokens), pytest.approx(logprobs, abs=1e-5))


def test_a_stop_string_does_not_reach_back_into_the_prompt(tiny_model):
    sampler = TransformersSampler(tiny_model)
    prompt = tiny_tokenizer().encode("say stop")
    (completion,) = drain(sampler, Request(0, prompt, 3, stop_strings=("stop",)))
    assert len(completion.tokens) == 3


def test_episodes_differ_by_index_and_seed_though_the_model_ships_top_k_1(
    chat, tiny_model, sandbox
):
    agent = Agent(chat, TransformersSampler(tiny_model), sandbox, max_tokens=12, max_calls=1)
    first, again, other = (
        [tuple(episode.tokens) for episode in rollout(agent, ["Q?"] * 4, seed=seed)]
        for seed in (0, 0, 1)
    )
    assert first == again and len(set(first + other)) == 8
