"""Every loss and advantage: values worked by hand, and plain loops on seeded random batches."""

import math
import random
import statistics

import pytest
import torch
from helpers import batch_of, make_updates_once, plain_logprobs, random_episode, token_level_rows

from nanotir.data import Problem
from nanotir.grpo_tcr import group_advantages, policy_loss
from nanotir.packing import padded
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.rl.grading import Group, Verdict
from nanotir.rl.models import Critic, Models, score_rows
from nanotir.rollout import Episode
from nanotir.train import backward, make_row
from nanotir.variants.losses import episode_means
from nanotir.variants.ppo import (
    add_token_advantages,
    gae,
    rewards_to_go,
    token_rewards,
    value_loss,
    whiten,
)

SEEDS = range(25)


def close(actual, expected, tolerance=1e-4):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def draw(seed, count):
    """A mask, perhaps with empty rows, and tensors that hold NaN wherever it is 0."""
    torch.manual_seed(seed)
    mask = torch.rand(1 + seed % 5, 2 + seed % 7) < 0.6
    tensors = [torch.randn(mask.shape, dtype=torch.float64) for _ in range(count)]
    own = [[t for t, is_own in enumerate(row) if is_own] for row in mask.tolist()]
    return mask, own, *(tensor.masked_fill(~mask, math.nan) for tensor in tensors)


def clipped_term(ratio, advantage, low, high, dual):
    term = max(-advantage * ratio, -advantage * min(max(ratio, 1 - low), 1 + high))
    return min(term, -advantage * dual) if dual and advantage < 0 else term


def sequence_loss(*tensors, **clips):
    return policy_loss(*(episode_means(t, tensors[-1]) for t in tensors), dual_clip=None, **clips)


def whitened(table, own):
    values = [table[b][t] for b, row in enumerate(own) for t in row]
    result = [[0.0] * len(row) for row in table]
    for b, row in enumerate(own):
        for t in row:
            std = math.sqrt(max(statistics.pvariance(values), 1e-8))
            result[b][t] = (table[b][t] - statistics.fmean(values)) / std
    return result


def groups_of(rewards, lengths):
    lengths = iter(lengths)

    def episode(n):
        return Episode(list(range(1, n + 2)), [0] + [1] * n, [0.0] + [-1.0] * n, 1, stop="answer")

    return [
        Group(Problem("Q?", "1"), [episode(next(lengths)) for _ in own], list(map(Verdict, own)))
        for own in rewards
    ]


def test_the_worked_sequence_loss():
    logprobs = torch.tensor([[1.5, 1.0, 0.9], [0.5, 9.0, 9.0]]).log()
    mask, advantages = torch.tensor([[1, 1, 1], [1, 0, 0]]), torch.tensor([[1.0], [-1.0]])
    close(episode_means(logprobs, mask).exp(), [[1.1052], [0.5]])
    loss, _ = sequence_loss(logprobs, 0 * logprobs, advantages, mask, clip_low=3e-4, clip_high=4e-4)
    close(loss, -0.00035, 1e-6)


@pytest.mark.parametrize(
    "advantage, expected",
    [
        ("reinforce", [0.4472, -2.2361, 0.4472, 0.4472]),
        ("reinforce-baseline", [1.2127, -1.6977, -0.2425, -0.2425]),
    ],
)
def test_the_worked_reinforce_advantages(advantage, expected):
    lengths = [2, 1, 1, 2]
    groups = groups_of([[1.0, 0.0], [1.0, 1.0]], lengths)
    rows = token_level_rows(Models(None), groups, Config(advantage=advantage))
    for row, value, length in zip(rows, expected, lengths, strict=True):
        assert row["advantages"] == pytest.approx([0] + [value] * length, abs=1e-4)


@pytest.mark.parametrize("advantage", ["reinforce", "reinforce-baseline"])
def test_equal_rewards_give_exactly_zero(advantage):
    groups = groups_of([[0.35] * 7] * 2, range(1, 15))
    rows = token_level_rows(Models(None), groups, Config(advantage=advantage))
    assert not any(value for row in rows for value in row["advantages"])


@pytest.mark.parametrize(
    "lam, expected", [(1, [0.7, 0.6, 0, 0, 0.4, 0.3]), (0.5, [0.2625, 0.325, 0, 0, 0.25, 0.3])]
)
def test_the_worked_gae(lam, expected):
    mask = torch.tensor([[1, 1, 0, 0, 1, 1]])
    values = torch.tensor([[0.3, 0.4, 0.9, 0.9, 0.6, 0.7]])
    advantages, returns = gae(token_rewards(torch.ones(1), mask), values, mask, gamma=1, lam=lam)
    close(advantages, [expected])
    close(returns, (torch.tensor([expected]) + values) * mask)


@pytest.mark.parametrize("seed", SEEDS)
def test_group_advantages_against_a_loop(seed):
    rng = random.Random(seed)
    rewards = [[rng.choice([1, 0.5, -0.8]) for _ in range(2 + seed % 4)] for _ in range(5)]
    expected = [
        [(r - statistics.fmean(own)) / (statistics.stdev(own) + 1e-6) for r in own]
        for own in rewards
    ]
    close(group_advantages(torch.tensor(rewards, dtype=torch.float64)), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_token_loss_with_kl_against_a_loop(seed):
    mask, own, logprobs, old, ref, advantages = draw(seed, 4)
    terms, dual = [], [None, 3.0][seed % 2]
    for b, row in enumerate(own):
        for t in row:
            ratio, gap = math.exp(logprobs[b, t] - old[b, t]), float(ref[b, t] - logprobs[b, t])
            kl = min(math.exp(gap) - gap - 1, 10)
            terms.append(clipped_term(ratio, float(advantages[b, t]), 0.2, 0.2, dual) + 0.1 * kl)
    options = {"clip_high": 0.2, "dual_clip": dual, "ref_logprobs": ref, "kl_coef": 0.1}
    close(
        policy_loss(logprobs, old, advantages, mask, **options)[0], statistics.fmean(terms or [0])
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sequence_loss_against_a_loop(seed):
    mask, own, logprobs, old = draw(seed, 2)
    advantages, terms = torch.randn(len(mask), 1), []
    for b, row in enumerate(own):
        if row:
            ratio = math.exp(statistics.fmean(logprobs[b, t] - old[b, t] for t in row))
            terms.append(clipped_term(ratio, float(advantages[b]), 0.3, 0.4, None))
    loss, _ = sequence_loss(logprobs, old, advantages, mask, clip_low=0.3, clip_high=0.4)
    close(loss, statistics.fmean(terms or [0]))


@pytest.mark.parametrize("seed", SEEDS)
def test_reinforce_with_kl_against_a_loop(seed):
    mask, own, penalty = draw(seed, 1)
    rewards, table = torch.randn(len(mask), dtype=torch.float64), torch.zeros(mask.shape).tolist()
    for b, row in enumerate(own):
        for t in row:
            table[b][t] = float(rewards[b] - sum(penalty[b, u] for u in row if u >= t))
    by_token = token_rewards(rewards, mask) - torch.where(mask.bool(), penalty, 0)
    close(whiten(rewards_to_go(by_token), mask), whitened(table, own))


@pytest.mark.parametrize("seed", SEEDS)
def test_gae_against_a_sum_of_deltas(seed):
    mask, own, rewards, values = draw(seed, 2)
    gamma, lam = torch.rand(2).tolist()
    table = torch.zeros(mask.shape).tolist()
    for b, row in enumerate(own):
        after = [*(float(values[b, t]) for t in row[1:]), 0.0]
        deltas = [rewards[b, t] + gamma * after[i] - values[b, t] for i, t in enumerate(row)]
        for i, t in enumerate(row):
            table[b][t] = float(sum((gamma * lam) ** n * d for n, d in enumerate(deltas[i:])))
    advantages, returns = gae(rewards, values, mask, gamma=gamma, lam=lam)
    close(advantages, table)
    close(returns, torch.tensor(table) + values.nan_to_num())
    close(whiten(advantages, mask), whitened(table, own))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_value_loss_against_a_loop(seed):
    mask, own, values, old, returns = draw(seed, 3)
    terms = []
    for b, row in enumerate(own):
        for t in row:
            clipped = old[b, t] + min(max(values[b, t] - old[b, t], -0.2), 0.28)
            terms.append(max((v - returns[b, t]) ** 2 for v in (values[b, t], clipped)) / 2)
    loss = value_loss(values, old, returns, mask, total_tokens=len(terms))
    close(loss, statistics.fmean(terms or [0]))


@pytest.mark.parametrize("micro_batch_tokens", [1, 999])
def test_the_sequence_gradient_is_a_mean_of_episode_means(tiny_model, micro_batch_tokens):
    cfg = Config(sequence_ratio=True, micro_batch_tokens=micro_batch_tokens)
    policy = Policy(tiny_model, torch.float32)
    groups = groups_of([[1.0, 0.0], [1.0, 1.0]], [9, 2, 4, 5])
    rows = [make_row(episode, cfg) for group in groups for episode in group.episodes]
    loss = 0
    for row, advantage in zip(rows, [0.7, -0.7, 0.0, 0.0], strict=True):
        row["advantages"] = [advantage * by_model for by_model in row["mask"]]
        logprobs = plain_logprobs(policy.model, row["tokens"])
        row["old_logprobs"] = row["sampler_logprobs"] = [0.0, *logprobs.tolist()]
        loss -= row["advantages"][-1] * logprobs.mean() / 4
    expected = torch.autograd.grad(loss, list(policy.model.parameters()))
    backward(Models(policy), rows, cfg)
    torch.testing.assert_close([w.grad for w in policy.model.parameters()], list(expected))


def test_reinforce_takes_the_kl_from_the_reward_and_not_again_from_the_loss(tiny_model):
    cfg, policy = Config(advantage="reinforce", kl_coef=0.5), Policy(tiny_model, torch.float32)
    rows = token_level_rows(Models(policy, policy), groups_of([[1.0, 0.0]], [3, 3]), cfg)
    kl = (-1 - plain_logprobs(policy.model, rows[0]["tokens"])).tolist()
    table = [[0, *(reward - 0.5 * sum(kl[t:]) for t in range(3))] for reward in (1, 0)]
    close(torch.tensor([row["advantages"] for row in rows]), whitened(table, [[1, 2, 3]] * 2))
    assert backward(Models(policy, policy), rows, cfg)["kl"] == 0


def test_a_value_is_of_the_state_before_its_token(tiny_model):
    critic = Critic(tiny_model, torch.float32)
    torch.nn.init.normal_(critic.model.lm_head.weight)
    batch = batch_of([([1, 2, 3, 4], [0, 1, 1, 1]), ([1, 2, 9, 4], [0, 1, 1, 1])])
    one, other = critic.score(batch)[0].tolist()
    assert one[:3] == pytest.approx(other[:3]) and one[3] != pytest.approx(other[3])


def test_the_critic_learns_the_mean_reward_while_the_policy_waits(tiny_model):
    cfg = Config(advantage="ppo", critic_lr=3e-3, critic_warmup=40)
    models = Models(Policy(tiny_model, torch.float32), None, Critic(tiny_model, torch.float32))
    groups, before = (
        groups_of([[1.0, 0.0, 0.0, 0.0]], [3] * 4),
        models.policy.model.lm_head.weight.clone(),
    )
    for step in range(1, 42):
        assert models.policy.model.lm_head.weight.equal(before)
        rows = token_level_rows(models, groups, cfg)
        make_updates_once(models, [rows], cfg, step)
    assert rows[0]["old_values"] == pytest.approx([0, 0.25, 0.25, 0.25], abs=0.05)
    assert not models.policy.model.lm_head.weight.equal(before)


@pytest.mark.parametrize("advantage", ["reinforce", "ppo"])
def test_rows_equal_those_from_one_padded_table(tiny_model, advantage):
    cfg = Config(advantage=advantage, kl_coef=0.1, gamma=0.9, lam=0.8, mask_void=True)
    policy, critic = Policy(tiny_model, torch.float32), Critic(tiny_model, torch.float32)
    torch.nn.init.normal_(critic.model.lm_head.weight)
    episodes = [random_episode(length, seed=length) for length in (30, 2, 9, 17)]
    episodes[2].stop = "no_answer"
    rewards = torch.tensor([[1.0, -1.0], [0.5, 1.0]])
    models = Models(policy, policy, critic if advantage == "ppo" else None)
    rows = [make_row(episode, cfg) for episode in episodes]
    add_token_advantages(models, rows, rewards, cfg)

    def column(name):
        return padded([row[name] for row in rows]).cpu()

    mask = column("mask")
    gaps = column("sampler_logprobs") - padded(score_rows(policy, rows, cfg)).cpu()
    table = token_rewards(rewards.flatten(), mask) - 0.1 * gaps * mask
    expected = whiten(rewards_to_go(table), mask)
    if advantage == "ppo":
        values = padded(score_rows(critic, rows, cfg)).cpu()
        advantages, returns = gae(table, values, mask, gamma=0.9, lam=0.8)
        expected = whiten(advantages, mask)
        assert column("returns").equal(returns) and column("old_values").equal(values)
    assert column("advantages").equal(expected)
