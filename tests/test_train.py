"""train.py: the RL update, the loop as written, and `train` called from a program."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from check_exercise import RIGHT, WRONG, Sampler
from helpers import (
    END,
    batch_of,
    call_text,
    gradient,
    ids,
    make_updates_once,
    plain_logprobs,
    play,
    read_jsonl,
    trajectory,
)
from transformers import AutoModelForCausalLM

from nanotir import train
from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.grpo_tcr import group_advantages, policy_loss
from nanotir.packing import padded
from nanotir.policy import Policy, scorer
from nanotir.recipes import Config, get_recipe
from nanotir.rl.metrics import update_metrics
from nanotir.rl.models import Models
from nanotir.rollout import Agent, Episode, rollout
from nanotir.run.folder import RunFolder
from nanotir.sampler import TransformersSampler
from nanotir.train import backward, make_row, train_rl


def rows_with(*advantages):
    return [
        {
            "tokens": [1, 10 + number, 3, 4],
            "mask": [0, 1, 0, 1],
            "advantages": [0, advantage, 0, advantage],
            "sampler_logprobs": [0, -5.0, 0, -5.0],
            "old_logprobs": [0, -5.0, 0, -5.0],
        }
        for number, advantage in enumerate(advantages)
    ]


def gradients_of_updates(model, minibatches, cfg, monkeypatch, reference=None):
    """Return the weights' gradient in each update, with the stats. The weights do not move."""
    policy, gradients = Policy(model, torch.float32), []

    def note_gradient(*_):
        gradients.append(flat_gradient(policy.model))
        policy.model.zero_grad()
        return 1.0

    monkeypatch.setattr(policy, "step", note_gradient)
    stats = make_updates_once(Models(policy, reference), minibatches, cfg)
    return gradients, stats


def flat_gradient(model):
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


def plain_gradient(model, rows, weights):
    """The gradient of the sum of weight * log p over each row's own tokens, by transformers."""
    plain = AutoModelForCausalLM.from_pretrained(model)
    for row, weight in zip(rows, weights, strict=True):
        logprobs = plain_logprobs(plain, row["tokens"]) * torch.tensor(row["mask"][1:])
        (weight * logprobs.sum()).backward()
    return flat_gradient(plain)


def add_term(monkeypatch, term):
    """Add `term(logprobs, mask).sum() / N` to the loss, as the guide says to."""

    def with_term(logprobs, mask, total_tokens, **arguments):
        loss, stats = policy_loss(logprobs, mask=mask, total_tokens=total_tokens, **arguments)
        return loss + term(logprobs, mask).sum() / total_tokens, stats | {"mine": 7}

    monkeypatch.setattr(train, "policy_loss", with_term)


def test_a_thresholded_term_gets_its_gradient_where_the_advantage_is_0(tiny_model, monkeypatch):
    rows = rows_with(0, 0, 0)
    policy = Policy(tiny_model, torch.float32)
    sums = [sum(scores) for scores in train.score_rows(policy, rows, Config())]
    lowest, middle, _ = sorted(sums)
    floor = (lowest + middle) / 2
    add_term(monkeypatch, lambda logprobs, mask: (floor - logprobs.sum(dim=1)).relu())

    cfg = Config(micro_batch_tokens=1)
    (gradient,), stats = gradients_of_updates(tiny_model, [rows], cfg, monkeypatch)

    # Only the episode below the floor is pushed up, with d loss / d log p = -1 / N, and N is 6.
    weights = [-1 / 6 if one == lowest else 0 for one in sums]
    torch.testing.assert_close(gradient, plain_gradient(tiny_model, rows, weights))
    assert update_metrics(stats)["mine"] == pytest.approx(7)  # a mean, however the rows are cut


def test_a_stateful_term_runs_once_an_update_and_gets_its_gradient(tiny_model, monkeypatch):
    warm_up = iter([0.0, 0.5, 1.0])  # a fourth call would raise
    add_term(monkeypatch, lambda logprobs, mask: -next(warm_up) * logprobs[mask])
    minibatches = [rows_with(0, 0) for _ in range(3)]

    cfg = Config(recompute_old_logprobs=True)
    gradients, _ = gradients_of_updates(tiny_model, minibatches, cfg, monkeypatch)

    for grad, coefficient in zip(gradients, [0.0, 0.5, 1.0], strict=True):
        expected = plain_gradient(tiny_model, rows_with(0, 0), [-coefficient / 4] * 2)  # N is 4
        torch.testing.assert_close(grad, expected)


def test_a_minibatch_with_no_advantage_still_takes_an_optimizer_step(tiny_model):
    policy = Policy(tiny_model, torch.float32, weight_decay=0.5)
    before = policy.model.lm_head.weight.detach().clone()
    (stats,) = make_updates_once(Models(policy), [rows_with(0, 0)], Config(lr=0.1))
    assert stats["grad_norm"] == 0
    torch.testing.assert_close(policy.model.lm_head.weight, before * (1 - 0.1 * 0.5))


def test_editing_a_row_leaves_its_episode_as_it_is():
    episode = Episode(tokens=[1, 2], mask=[0, 1], logprobs=[0.0, -1.0])
    row = train.make_row(episode, Config())
    row["old_logprobs"][1] = -9.0
    assert row["sampler_logprobs"] == [0.0, -1.0]
    for column in row.values():
        column.clear()
    assert episode == Episode(tokens=[1, 2], mask=[0, 1], logprobs=[0.0, -1.0])


@pytest.fixture
def run_rl(tiny_model, sandbox, tmp_path):
    """Run the real `train_rl` on scripted episodes. Each group has one right and one wrong."""

    def run_rl(**settings):
        shape = {"steps": 1, "problems_per_step": 2, "group_size": 2, "max_response_tokens": 500}
        cfg = Config(model=tiny_model, save_every=None, **shape | settings)
        chat, policy = Chat(tiny_model, **cfg.prompting()), Policy(tiny_model, torch.float32)
        sampler = Sampler(chat, [RIGHT, WRONG] * 4, policy.model, ratio=1.0)
        with RunFolder(str(tmp_path / "run"), "") as folder:
            folder.start(cfg)
            agent = Agent(chat, sampler, sandbox, cfg.max_response_tokens, cfg.max_calls)
            train.train_rl(policy, agent, [Problem("Q?", "1")], {}, folder, cfg)
        return SimpleNamespace(
            steps=read_jsonl(folder.path / "metrics.jsonl"),
            episodes=read_jsonl(folder.path / "episodes" / "step-0001.jsonl"),
        )

    return run_rl


@pytest.mark.parametrize("variant", [{}, {"group_accuracy": (0.1, 0.9)}])
def test_a_random_reward_is_logged_as_it_was_trained_on(run_rl, monkeypatch, variant):
    rng, drawn, trained = random.Random(0), [], []

    def random_reward(**_):
        drawn.append(rng.random())
        return {"reward": drawn[-1]}

    def watched_advantages(rewards):
        trained.extend(rewards.flatten().tolist())
        return group_advantages(rewards)

    monkeypatch.setattr(train, "episode_reward", random_reward)
    monkeypatch.setattr(train, "group_advantages", watched_advantages)
    run = run_rl(**variant)

    assert len(drawn) == 4 and trained == pytest.approx(drawn)
    assert [episode["reward"] for episode in run.episodes] == drawn
    assert run.steps[0]["reward"] == pytest.approx(sum(drawn) / 4)


def test_a_new_advantage_keeps_the_kl_term(run_rl, monkeypatch):
    coefficients = []

    def watched_loss(kl_coef, ref_logprobs, **arguments):
        coefficients.append(kl_coef if ref_logprobs is not None else None)
        return policy_loss(kl_coef=kl_coef, ref_logprobs=ref_logprobs, **arguments)

    monkeypatch.setattr(train, "policy_loss", watched_loss)
    run = run_rl(advantage="mine", kl_coef=0.25, lr=1e-2)

    assert coefficients == [0.25, 0.25] and run.steps[0]["kl"] > 0
    # The KL is not in the reward as well, so these are GRPO's advantages.
    advantages = [episode["advantage"] for episode in run.episodes]
    assert advantages == pytest.approx([0.7071, -0.7071] * 2, abs=1e-4)


@pytest.fixture
def recipe(tiny_model, tmp_path):
    def recipe(**settings):
        place = {"model": tiny_model, "out": str(tmp_path / "run"), "sampler": "transformers"}
        return get_recipe("smoke", **place, max_response_tokens=20, steps=1, **settings)

    return recipe


def test_train_returns_the_scores_and_a_second_call_repeats_no_work(recipe, capsys):
    cfg = recipe(deterministic=True)
    scores = train.train(cfg)
    assert list(scores) == ["base", "sft", "rl"] and scores["rl"]["problems"] == 4
    assert scores == json.loads(Path(cfg.out, "eval.json").read_text())
    assert f"call train again, with out={cfg.out!r}" in capsys.readouterr().out
    assert not torch.are_deterministic_algorithms_enabled()

    with ThreadPoolExecutor(1) as thread:  # as a server or a notebook's widget would call it
        assert thread.submit(train.train, cfg).result() == scores
    assert "Held-out accuracy" not in capsys.readouterr().out


def test_bad_input_raises_and_does_not_end_the_callers_program(recipe, tmp_path):
    with pytest.raises((ValueError, OSError), match="nope.jsonl does not exist"):
        train.train(recipe(problems="nope.jsonl"))
    assert train.train(recipe(dry_run=True)) == {}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "body, error",
    [("return None", RuntimeError), ("signal.raise_signal(signal.SIGINT)", KeyboardInterrupt)],
)
def test_a_run_that_ends_early_raises_and_can_be_resumed(recipe, tmp_path, body, error):
    file = tmp_path / "mine.py"
    cfg = recipe(reward_function=f"{file}:score", trajectories=None, eval_problems=None)
    file.write_text(f"import signal\ndef score(problem, episode): {body}")
    with pytest.raises(error):
        train.train(cfg)
    file.write_text("def score(problem, episode): return True")
    train.train(replace(cfg, accept_edits=True))
    assert Path(cfg.out, "model", "model.safetensors").exists()


ANSWER = "\\boxed{42}" + END


def row_of(episode, advantage, cfg):
    return make_row(episode, cfg) | {"advantages": [advantage] * len(episode.tokens)}


def backward_of(policy, reference, episodes, advantages, cfg):
    rows = [row_of(*pair, cfg) for pair in zip(episodes, advantages.tolist(), strict=True)]
    return backward(Models(policy, reference), rows, cfg)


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


def test_sampler_and_trainer_agree_over_multi_turn_episodes(taught, sandbox):
    folder, chat, policy = taught
    agent = Agent(chat, TransformersSampler(folder), sandbox, max_tokens=150, max_calls=2)
    episodes = rollout(agent, ["Q?"] * 12, seed=0, temperature=1.3)
    assert any(episode.calls and episode.reply for episode in episodes)
    batch = batch_of([(episode.tokens, episode.mask) for episode in episodes])
    sampled = padded([episode.logprobs for episode in episodes])
    assert (policy.score(batch, 1.3)[0] - sampled).abs().max() < 1e-3
    assert (policy.score(batch, 1.0)[0] - sampled).abs().max() > 1e-2


def train_taught(taught, sandbox, folder, policy=None, **settings):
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
    steps = train_taught(taught, sandbox, tmp_path, policy, steps=6, group_size=16, lr=3e-4)
    assert chance_of_the_right_episode() > 0.85
    assert max(step["logprob_gap"] for step in steps) < 1e-4  # the sampler gets each step's weights


def test_the_clip_acts_only_with_several_updates(taught, sandbox, tmp_path):
    for updates in (1, 2):
        folder = tmp_path / str(updates)
        (step,) = train_taught(taught, sandbox, folder, steps=1, updates_per_step=updates, lr=1e-2)
        assert (step["clip_fraction"] > 0) == (updates > 1)


def test_the_control_shuffles_within_groups(taught, sandbox, tmp_path):
    train_taught(taught, sandbox, tmp_path, steps=1, shuffle_rewards=True)
    records = read_jsonl(tmp_path / "episodes" / "step-0001.jsonl")
    for group in (records[:8], records[8:]):
        rewards = torch.tensor([record["reward"] for record in group])
        true = ((rewards - rewards.mean()) / rewards.std()).tolist()
        used = [record["advantage"] for record in group]
        assert sorted(used) == pytest.approx(sorted(true), abs=1e-4)
        assert used != pytest.approx(true, abs=1e-4)
