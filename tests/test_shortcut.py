"""Rows with no advantage are skipped only where the loss gives them no gradient."""

import threading

import pytest
import torch
from helpers import END, ScriptedSampler, make_updates_once

from nanotir import train
from nanotir.data import Problem
from nanotir.grpo_tcr import policy_loss
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.rl import grading
from nanotir.rl.metrics import update_metrics
from nanotir.rl.models import Models
from nanotir.rollout import Agent, Episode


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


def rows_scored(model, minibatches, cfg, reference=False):
    """Count the rows that the policy's layers see during a step's updates."""
    policy, seen = Policy(model, torch.float32), []
    policy._scorer.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0].mask)))
    models = Models(policy, Policy(model, torch.float32) if reference else None)
    return make_updates_once(models, minibatches, cfg), sum(seen)


@pytest.mark.parametrize("variant", [{}, {"sequence_ratio": True}])
def test_by_default_they_take_no_forward_pass(tiny_model, variant):
    cfg = Config(recompute_old_logprobs=True, **variant)
    stats, scored = rows_scored(tiny_model, [rows_with(0, 0), rows_with(0, 1, 0)], cfg)
    assert scored == 2  # one row, for p_old and for the gradient
    assert [one["tokens"] for one in stats] == [4, 6] and stats[0]["grad_norm"] == 0


def test_a_kl_term_keeps_them(tiny_model):
    assert rows_scored(tiny_model, [rows_with(0, 1)], Config(kl_coef=0.1), reference=True)[1] == 2


@pytest.mark.parametrize(
    "term",
    [lambda logprobs: -logprobs, lambda logprobs: (-4 - logprobs).relu()],
    ids=["sft", "hinge"],
)
def test_a_students_term_keeps_them_and_its_number_is_logged(tiny_model, monkeypatch, term):
    def with_term(logprobs, mask, **arguments):
        loss, stats = policy_loss(logprobs, mask=mask, **arguments)
        stats["mine"] = (0 * logprobs + 7)[mask].mean()
        return loss + term(logprobs)[mask].sum(), stats

    monkeypatch.setattr(train, "policy_loss", with_term)
    stats, scored = rows_scored(tiny_model, [rows_with(0, 0, 0)], Config(micro_batch_tokens=1))
    assert scored == 3 and stats[0]["grad_norm"] > 0
    assert update_metrics(stats)["mine"] == pytest.approx(7)  # a mean, however the rows are cut


def test_an_episode_gives_the_span_of_each_turn():
    assert Episode(mask=[0, 0, 1, 1, 0, 1]).turns() == [range(2, 4), range(5, 6)]


@pytest.mark.parametrize("chat", ["fenced"], indirect=True)
def test_an_episode_is_graded_while_another_is_generated(chat, sandbox, monkeypatch):
    has_graded, judge = threading.Event(), grading.judge
    monkeypatch.setattr(grading, "judge", lambda *a, **k: has_graded.set() or judge(*a, **k))

    class OneAtATime(ScriptedSampler):
        def step(self):
            request = self.queue.pop(0)
            assert request.id == 0 or has_graded.wait(30)
            return [self.complete(request)]

    sampler = OneAtATime(chat, [[f"\\boxed{{{answer}}}{END}"] for answer in (1, 2)])
    cfg = Config(problems_per_step=1, group_size=2, updates_per_step=1)
    (group,) = train.sample_groups(
        Agent(chat, sampler, sandbox, 99, 1), [Problem("Q", "2")], 1, cfg
    )
    assert group.correct == [False, True]
