import random
from collections import Counter

import pytest
import torch
from helpers import drain, plain_logprobs, save_tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

import sampler as sampler_module
from policy import Policy, pack
from rollout import Agent, rollout
from sampler import Request, TransformersSampler, _draw

PROMPT = [5, 6, 7, 8]


def assert_matches(model, request, completion):
    expected = plain_logprobs(model, request.tokens + completion.tokens, request.temperature)
    assert completion.logprobs == pytest.approx(
        expected[-len(completion.tokens) :].tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": False}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 64}),
        ("gpt2", {}),
    ],
)
def test_logprobs_match_a_plain_forward_pass(tmp_path, monkeypatch, kind, settings):
    """Requests share prefixes, join late and queue, while the cache overflows now and then."""
    monkeypatch.setattr(sampler_module, "_SPARE_SLOTS", 0)
    folder = save_tiny_model(tmp_path, kind, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder)
    sampler, rng = TransformersSampler(folder, batch_size=10), random.Random(0)
    requests, done, caches = [], [], []
    for i in range(80):
        prompt = rng.choices([1, 2], k=rng.randint(1, 12))
        requests.append(Request(i, prompt, rng.randint(1, 30), temperature=0.7, seed=i))
        sampler.add(requests[-1])
        done += sampler.step()
        caches.append(sampler._cache)
    done += drain(sampler)
    assert len(done) == 80 and caches[0] is not caches[-1]
    for completion in done:
        assert_matches(model, requests[completion.id], completion)

    # The trainer packs the same sequences into one tree.
    rows = [requests[c.id].tokens + c.tokens for c in done[:5]]
    (batch,) = pack([(row, [1] * len(row)) for row in rows], 9999)
    scored = Policy(folder, torch.float32).score(batch, 0.7)[0][batch.mask]
    expected = torch.cat([plain_logprobs(model, row, 0.7) for row in rows])
    torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)


def test_stops(tiny_model):
    sampler = TransformersSampler(tiny_model)
    (free,) = drain(sampler, Request(0, PROMPT, 40))
    assert (len(free.tokens), free.finish) == (40, "length")

    pairs = [tiny_tokenizer().decode(free.tokens[i : i + 2]) for i in range(39)]
    at = next(i for i, text in enumerate(pairs) if text.isascii())
    by_id, by_string = drain(
        sampler,
        Request(0, PROMPT, 40, stop_ids=(free.tokens[0],)),
        Request(1, PROMPT, 40, stop_strings=(pairs[at],)),
    )
    assert (by_id.tokens, by_id.finish) == (free.tokens[:1], "stop_id")
    assert (by_string.tokens, by_string.finish) == (free.tokens[: at + 2], "stop_string")


def test_new_weights_arrive_and_the_cache_is_dropped(tiny_model, tmp_path):
    sampler, request = TransformersSampler(tiny_model), Request(0, PROMPT, 10)
    drain(sampler, request)
    other = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, seed=1))
    sampler.load_weights(other.named_parameters())
    assert_matches(other, request, *drain(sampler, request))
    with pytest.raises(ValueError, match="did not arrive"):
        sampler.load_weights(list(other.named_parameters())[1:])


def test_draws_follow_temperature_and_top_p():
    logits = torch.tensor([0.0, 1.0])
    assert _draw(logits, Request(0, [], 1, 0.5), 0.9) == (1, pytest.approx(-0.1269, abs=1e-4))
    assert _draw(logits, Request(0, [], 1, 0.0), 0.0)[0] == 1
    logits = torch.tensor([0.2, 0.5, 0.3]).log()
    for top_p, expected in [(1.0, {0: 16, 1: 40, 2: 24}), (0.6, {1: 50, 2: 30})]:
        request = Request(0, [], 1, top_p=top_p)
        assert Counter(_draw(logits, request, (i + 0.5) / 80)[0] for i in range(80)) == expected


def test_episodes_differ_by_index_and_seed_though_the_model_ships_top_k_1(
    chat, tiny_model, sandbox
):
    agent = Agent(chat, TransformersSampler(tiny_model), sandbox, max_tokens=12, max_calls=1)
    first, again, other = (
        [tuple(episode.tokens) for episode in rollout(agent, ["Q?"] * 4, seed=seed)]
        for seed in (0, 0, 1)
    )
    assert first == again and len(set(first + other)) == 8
