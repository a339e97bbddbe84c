"""What a step records of its episodes."""

from dataclasses import asdict

import pytest
from helpers import random_episode

from nanotir.data import Problem
from nanotir.rl.grading import Verdict
from nanotir.rl.metrics import episode_record

fenced = pytest.mark.parametrize("chat", ["fenced"], indirect=True)


@fenced
def test_a_record_holds_a_copy_of_every_field(chat):
    episode = random_episode(5000)
    record = episode_record(chat, Problem("Q?", "1"), episode, Verdict(1))
    expected = asdict(episode) | {"logprobs": [round(value, 4) for value in episode.logprobs]}
    episode.tokens.append(1)
    episode.mask.append(1)
    assert list(record.items())[-len(expected) :] == list(expected.items())
