"""What a step records of its episodes."""

from dataclasses import asdict, replace

import pytest
from helpers import random_episode

from nanotir.data import Problem
from nanotir.recipes import Config
from nanotir.rl.grading import Group, Verdict
from nanotir.rl.metrics import episode_record, rollout_metrics

fenced = pytest.mark.parametrize("chat", ["fenced"], indirect=True)


@fenced
def test_a_record_holds_a_copy_of_every_field(chat):
    episode = random_episode(5000)
    record = episode_record(chat, Problem("Q?", "1"), episode, Verdict(1))
    expected = asdict(episode) | {"logprobs": [round(value, 4) for value in episode.logprobs]}
    episode.tokens.append(1)
    episode.mask.append(1)
    assert list(record.items())[-len(expected) :] == list(expected.items())


@fenced
def test_a_void_episode_has_no_reward_and_no_calls_have_no_means(chat):
    scored, void = Verdict(-6, is_score=True), Verdict(-1, "outage", is_void=True)
    terms = [{"reward": reward} for reward in (-6, -6, -1)]
    group = Group(
        Problem("Q?", ""), [replace(random_episode(9), calls=[])] * 3, [scored, scored, void], terms
    )
    metrics = rollout_metrics([group], chat, Config())
    assert (metrics["reward"], metrics["zero_variance_groups"]) == (-6, 1)
    assert metrics["tool_success"] is None and metrics["tokens_before_call"] is None
