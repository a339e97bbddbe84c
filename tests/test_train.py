"""train.py: the loop as written is the loop that trains, so an edit does what it says."""

import random
from types import SimpleNamespace

import pytest
import torch
from check_exercise import RIGHT, WRONG, Sampler
from helpers import make_updates_once, plain_logprobs, read_jsonl
from transformers import AutoModelForCausalLM

from nanotir import train
from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.grpo_tcr import group_advantages, policy_loss
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.rl.metrics import update_metrics
from nanotir.rl.models import Models
from nanotir.rollout import Agent, Episode
from nanotir.run.folder import RunFolder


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

    for gradient, coefficient in zip(gradients, [0.0, 0.5, 1.0], strict=True):
        expected = plain_gradient(tiny_model, rows_with(0, 0), [-coefficient / 4] * 2)  # N is 4
        torch.testing.assert_close(gradient, expected)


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
