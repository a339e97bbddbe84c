"""SFT and the RL update, on a tiny real model."""

import math
import random
from dataclasses import replace

import pytest
import torch
from helpers import (
    END,
    batch_of,
    call_text,
    ids,
    make_updates_once,
    padded_logprobs,
    plain_logprobs,
    play,
    read_jsonl,
    trajectory,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanotir.data import Problem, Trajectory, choose_problems
from nanotir.grpo_tcr import token_logprobs
from nanotir.packing import micro_batches, padded
from nanotir.policy import Policy, scorer
from nanotir.readers.overlap import question_key
from nanotir.recipes import Config
from nanotir.rl.models import Models
from nanotir.rollout import Agent, rollout
from nanotir.run.folder import RunFolder
from nanotir.sampler import TransformersSampler
from nanotir.sft import make_examples, sft
from nanotir.train import backward, make_row, train_rl

ANSWER = "\\boxed{42}" + END


def gradient(policy):
    flat = torch.cat([weight.grad.flatten() for weight in policy.model.parameters()])
    policy.model.zero_grad()
    return flat


def row_of(episode, advantage, cfg):
    return make_row(episode, cfg) | {"advantages": [advantage] * len(episode.tokens)}


def backward_of(policy, reference, episodes, advantages, cfg):
    rows = [row_of(*pair, cfg) for pair in zip(episodes, advantages.tolist(), strict=True)]
    return backward(Models(policy, reference), rows, cfg)


@pytest.fixture
def policy(tiny_model):
    return Policy(tiny_model, torch.float32)


@pytest.fixture
def episodes(chat, sandbox, policy):
    """Four episodes of unequal length, with the policy's own log-probs."""
    call = call_text(chat, "6 * 7")
    scripts = [call, ANSWER], [ANSWER], [call, call, ANSWER], ["No idea." + END]
    episodes, _ = play(chat, sandbox, *scripts)
    for episode in episodes:
        episode.logprobs = [0.0, *plain_logprobs(policy.model, episode.tokens).tolist()]
    return episodes


@pytest.mark.parametrize("micro_batch_tokens", [1, 400, 9999])
def test_the_gradient_is_the_token_mean_however_it_is_cut(policy, episodes, micro_batch_tokens):
    advantages = torch.tensor([1.0, -0.5, 0.7, 0.0])
    total = sum(
        -advantage * (plain_logprobs(policy.model, e.tokens) * torch.tensor(e.mask[1:])).sum()
        for e, advantage in zip(episodes, advantages, strict=True)
    )
    (total / sum(sum(episode.mask) for episode in episodes)).backward()
    expected = gradient(policy)
    backward_of(policy, None, episodes, advantages, Config(micro_batch_tokens=micro_batch_tokens))
    torch.testing.assert_close(gradient(policy), expected, atol=1e-5, rtol=0)
    assert expected.abs().max() > 1e-2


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


def test_the_trained_ids_are_the_sampled_ids_and_tool_tokens_get_no_gradient(chat, sandbox, policy):
    split = ids(chat, "a") + ids(chat, "b")
    assert len(ids(chat, chat.decode(split))) == 1  # encoding the text again would merge them
    first, second = split + ids(chat, call_text(chat, "6 * 7", "\n")), split + ids(chat, ANSWER)
    (episode,), sampler = play(chat, sandbox, [first, second])
    assert sampler.requests[1][1] == chat.prompt("Q?") + first + chat.tool_reply("42")

    seen = {}

    def watch_input(_module, inputs):
        seen["tokens"] = inputs[0][0].tolist()

    def watch_output(_module, _inputs, hidden):
        hidden.register_hook(lambda grad: seen.update(grad=grad[0]))

    policy.model.model.embed_tokens.register_forward_pre_hook(watch_input)
    policy.model.model.norm.register_forward_hook(watch_output)
    backward_of(policy, None, [episode], torch.ones(1), Config())
    predicted = (seen["grad"].abs().sum(1) > 0).nonzero()[:, 0] + 1
    assert seen["tokens"] == episode.tokens
    assert [seen["tokens"][at] for at in predicted] == first + second


def test_the_kl_term_pulls_towards_the_frozen_model(tiny_model, policy, episodes):
    reference, cfg = Policy(tiny_model, torch.float32), Config(kl_coef=1.0)
    with torch.no_grad():
        policy.model.model.norm.weight *= 1.5
    before = backward_of(policy, reference, episodes, torch.zeros(4), cfg)["kl"]
    policy.step(1e-3, 1.0)
    assert 0 < backward_of(policy, reference, episodes, torch.zeros(4), cfg)["kl"] < before


def test_an_update_without_signal_changes_nothing(policy, episodes):
    before = [weight.clone() for _, weight in policy.weights()]
    assert backward_of(policy, None, episodes, torch.zeros(4), Config())["tokens"] > 0
    assert policy.step(1.0, 1.0) == 0
    assert all(map(torch.equal, before, (weight for _, weight in policy.weights())))


def test_void_episodes_can_be_masked(policy, episodes):
    stats = backward_of(policy, None, episodes[3:], torch.ones(1), Config(mask_void=True))
    assert stats["tokens"] == 0 and not gradient(policy).any()


def test_tiny_updates_survive_bfloat16_compute(tiny_model):
    policy = Policy(tiny_model, torch.bfloat16)
    weight = policy.model.model.norm.weight
    weight.data.fill_(0.02)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        policy.step(1e-6, max_grad_norm=100)
    assert 0.02 - weight[0].item() == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_chunks_and_checkpointing_change_no_number(tiny_model, policy, monkeypatch, checkpointing):
    monkeypatch.setattr(scorer, "LOGITS_CHUNK", 7)
    monkeypatch.setattr(scorer, "_MAX_KEPT_LOGITS", 0)
    tokens = list(range(40))
    expected = plain_logprobs(policy.model, tokens, 0.7)
    expected.mean().backward()

    chunked, kept = Policy(tiny_model, torch.float32, gradient_checkpointing=checkpointing), []
    batch = batch_of([(tokens, [1] * 40)])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        logprobs = chunked.score(batch, 0.7)[0][batch.mask].cpu()
    logprobs.mean().backward()
    torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradient(chunked), gradient(policy), atol=1e-5, rtol=0)
    widths, config = {tensor.shape[-1] for tensor in kept if tensor.dim()}, policy.model.config
    assert config.vocab_size not in widths  # no logits wait for the backward pass
    assert (config.intermediate_size in widths) != checkpointing


def test_few_logits_are_made_once_and_change_no_number(policy, monkeypatch):
    monkeypatch.setattr(scorer, "LOGITS_CHUNK", 7)
    tokens, chunks = list(range(22)), []
    plain_logprobs(policy.model, tokens).sum().backward()
    expected = gradient(policy)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: chunks.append(len(logits)))
    batch = batch_of([(tokens, [1] * 22)])
    policy.backward(policy.score(batch)[0].sum())
    assert chunks == [7, 7, 7]
    torch.testing.assert_close(gradient(policy), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("earlier_updates", [[], [[]]])  # the first needs no pass of its own
def test_recomputed_logprobs_start_the_ratio_at_1_and_weigh_by_the_gap(
    policy, episodes, earlier_updates, monkeypatch
):
    cfg = Config(recompute_old_logprobs=True, micro_batch_tokens=400)
    rows = [row_of(episode, 1.0, cfg) for episode in episodes]
    backward(Models(policy), rows, cfg)
    plain = gradient(policy)
    monkeypatch.setattr(policy, "step", lambda *_: 0.0)  # so that the gradient stays
    for ratio, weight in [(1.5, 1.5), (5.0, 2.0)]:  # trainer over sampler; both are past the clip
        for row, episode in zip(rows, episodes, strict=True):
            shifted = [logprob - math.log(ratio) for logprob in episode.logprobs]
            row["sampler_logprobs"] = row["old_logprobs"] = shifted
        *_, stats = make_updates_once(Models(policy), [*earlier_updates, rows], cfg)
        assert stats["clip_fraction"] == 0
        assert stats["logprob_gap"] == pytest.approx(math.log(ratio), abs=1e-4)
        torch.testing.assert_close(gradient(policy), weight * plain, atol=1e-5, rtol=0)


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


def test_sampler_and_trainer_agree_over_multi_turn_episodes(taught, sandbox):
    folder, chat, policy = taught
    agent = Agent(chat, TransformersSampler(folder), sandbox, max_tokens=150, max_calls=2)
    episodes = rollout(agent, ["Q?"] * 12, seed=0, temperature=1.3)
    assert any(episode.calls and episode.reply for episode in episodes)
    batch = batch_of([(episode.tokens, episode.mask) for episode in episodes])
    sampled = padded([episode.logprobs for episode in episodes])
    assert (policy.score(batch, 1.3)[0] - sampled).abs().max() < 1e-3
    assert (policy.score(batch, 1.0)[0] - sampled).abs().max() > 1e-2


def run_rl(taught, sandbox, folder, policy=None, **settings):
    model, chat, _ = taught
    policy = policy or Policy(model, torch.float32)
    cfg = replace(Config(problems_per_step=2, group_size=8, lr=1e-3), **settings)
    agent = Agent(chat, TransformersSampler(model), sandbox, max_tokens=150, max_calls=2)
    log = RunFolder(str(folder), "rl")
    log.start(cfg)
    torch.manual_seed(0)
    train_rl(policy, agent, [Problem("Q?", "42")], {}, log, cfg)
    return read_jsonl(folder / "metrics.jsonl")


def test_rl_learns_the_rewarded_answer(taught, sandbox, tmp_path):
    model, chat, _ = taught
    policy = Policy(model, torch.float32)
    tokens, mask = chat.encode(trajectory().messages)

    def chance_of_the_right_episode():  # exact, where a step's accuracy is 32 noisy draws
        return (plain_logprobs(policy.model, tokens) * torch.tensor(mask[1:])).sum().exp()

    assert chance_of_the_right_episode() < 0.55
    steps = run_rl(taught, sandbox, tmp_path, policy, steps=6, group_size=16, lr=3e-4)
    assert chance_of_the_right_episode() > 0.85
    assert max(step["logprob_gap"] for step in steps) < 1e-4  # the sampler gets each step's weights


def test_the_clip_acts_only_with_several_updates(taught, sandbox, tmp_path):
    for updates in (1, 2):
        folder = tmp_path / str(updates)
        (step,) = run_rl(taught, sandbox, folder, steps=1, updates_per_step=updates, lr=1e-2)
        assert (step["clip_fraction"] > 0) == (updates > 1)


def test_the_control_shuffles_within_groups(taught, sandbox, tmp_path):
    run_rl(taught, sandbox, tmp_path, steps=1, shuffle_rewards=True)
    records = read_jsonl(tmp_path / "episodes" / "step-0001.jsonl")
    for group in (records[:8], records[8:]):
        rewards = torch.tensor([record["reward"] for record in group])
        true = ((rewards - rewards.mean()) / rewards.std()).tolist()
        used = [record["advantage"] for record in group]
        assert sorted(used) == pytest.approx(sorted(true), abs=1e-4)
        assert used != pytest.approx(true, abs=1e-4)


def test_sft_counts_what_it_drops(chat, tiny_model, capsys):
    good = trajectory()
    rows = [
        good,
        trajectory(gold=None),
        trajectory(box=r"6 \times 7"),
        trajectory(box="41"),
        trajectory("held  OUT"),
    ]
    rows += [trajectory("x" * 500), Trajectory(good.messages[:1]), Trajectory(good.messages[1:])]
    cfg = Config(model=tiny_model, sft_max_tokens=400)
    examples = make_examples(rows, chat, {question_key("Held out")}, cfg)
    printed = capsys.readouterr().out
    assert [(row["tokens"], row["mask"]) for row in examples] == [chat.encode(good.messages)] * 2
    assert "kept 2 of 8" in printed and printed.count("dropped 1 ") == 4
    assert "dropped 2 (the boxed answer is wrong" in printed


def test_rl_counts_what_it_drops():
    problems = [Problem(q, "1") for q in ("A b?", "A  b?", "a $b$? ", "Held out", "x" * 600)]
    kept, dropped = choose_problems(
        problems, {question_key("held out")}, is_too_long=lambda one: len(one.question) > 99
    )
    assert kept == problems[:1]
    assert dropped == {"repeated": 2, "in an evaluation set": 1, "over --max-prompt-tokens": 1}


def test_sft_warms_up_and_then_decays(policy, tmp_path, monkeypatch):
    rates = []
    monkeypatch.setattr(policy, "step", lambda lr, max_grad_norm: rates.append(lr))
    cfg = Config(sft_epochs=20, sft_max_steps=None, sft_lr=4.0, save_every=99)
    sft(policy, [{"tokens": [1, 2], "mask": [0, 1]}], cfg, tmp_path)
    assert [rates[step] for step in (0, 1, 2, 11)] == pytest.approx([2, 4, 4, 2])
