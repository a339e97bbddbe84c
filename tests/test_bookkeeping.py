"""Notes on disk, and the quick ways to the same rows, against the plain ways."""

import json
import math
import random
from dataclasses import asdict

import pytest
import torch
from test_pool import make_pool, some_are_slow

from nanotir.data import Problem
from nanotir.errors import TrainingError
from nanotir.packing import padded
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.rl.grading import Verdict
from nanotir.rl.metrics import episode_record
from nanotir.rl.models import Critic, Models, score_rows
from nanotir.rollout import Episode, ToolCall
from nanotir.run.checkpoint import Checkpoint, read_progress
from nanotir.train import make_row
from nanotir.variants.ppo import add_token_advantages, gae, rewards_to_go, token_rewards, whiten

fenced = pytest.mark.parametrize("chat", ["fenced"], indirect=True)


def random_episode(length, seed=0, vocabulary=200):
    torch.manual_seed(seed)
    mask = torch.rand(length) < 0.7
    mask[:2] = torch.tensor([False, True])
    tokens = torch.randint(vocabulary, (length,)).tolist()
    logprobs = (-torch.rand(length) * mask).tolist()
    calls = [ToolCall("So", "6*7", "42", True, arguments={"tokens": [1, 2.0]})]
    return Episode(tokens, mask.int().tolist(), logprobs, 1, calls, "reply", "answer")


def test_notes_come_back_exactly(tiny_model, tmp_path):
    numbers = [0, -1, 2**31, 2**63, True, None, -0.0, 0.1, 1e300, 1e-300, math.inf, math.nan]
    notes = {"numbers": numbers, "text": "é\ud800", "episode": asdict(random_episode(99))}
    policy = Policy(tiny_model, torch.float32)
    checkpoint = Checkpoint(tmp_path, "rl", policy)
    checkpoint.notes.update(notes)
    checkpoint.save()
    assert json.dumps(Checkpoint(tmp_path, "rl", policy).notes) == json.dumps(notes)


def test_a_changed_byte_in_the_notes_is_found_and_named(tiny_model, tmp_path):
    policy = Policy(tiny_model, torch.float32)
    checkpoint = Checkpoint(tmp_path, "rl", policy)
    checkpoint.notes["tokens"] = "A" * 99
    checkpoint.save()
    assert Checkpoint(tmp_path, "rl", policy).notes == checkpoint.notes

    file = tmp_path / "checkpoint" / "1" / "notes.pt"
    file.write_bytes(file.read_bytes().replace(b"A" * 99, b"A" * 98 + b"B"))
    assert read_progress(tmp_path) == {"stage": "rl", "step": 0}  # it does not read the arrays
    with pytest.raises(TrainingError, match="1/notes.pt is damaged"):
        Checkpoint(tmp_path, "rl", policy)
    file.unlink()
    with pytest.raises(ValueError, match="1/notes.pt is damaged"):
        read_progress(tmp_path)


@fenced
def test_a_pools_state_is_a_snapshot(chat, sandbox):
    first, _ = make_pool(chat, sandbox, some_are_slow, count=4, max_age=2)
    first.take(1)
    state = first.state()
    assert state["entries"] == [asdict(entry) for entry in first._entries]
    assert any(episode["stop"] is None for e in state["entries"] for episode in e["episodes"])
    before = json.dumps(state)
    resumed, _ = make_pool(chat, sandbox, some_are_slow, 4, state, max_age=2)
    for step in (2, 3):
        assert first.take(step) == resumed.take(step)
    assert json.dumps(state) == before


@fenced
@pytest.mark.parametrize("seed", range(3))
def test_a_step_ends_at_the_token_that_completes_its_batch(chat, sandbox, seed):
    def length(question, episode):
        return random.Random(f"{seed} {question} {episode}").randrange(1, 200)

    one, sampler = make_pool(
        chat, sandbox, lambda *key: "x" * (length(*key) - 1) + "<|im_end|>", count=4, max_age=3
    )
    one.take(1)
    group_ends = sorted(max(length(str(n), at) for at in range(4)) for n in range(4))
    assert sampler.steps == group_ends[1]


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


@fenced
def test_a_record_holds_a_copy_of_every_field(chat):
    episode = random_episode(5000)
    record = episode_record(chat, Problem("Q?", "1"), episode, Verdict(1))
    expected = asdict(episode) | {"logprobs": [round(value, 4) for value in episode.logprobs]}
    episode.tokens.append(1)
    episode.mask.append(1)
    assert list(record.items())[-len(expected) :] == list(expected.items())
