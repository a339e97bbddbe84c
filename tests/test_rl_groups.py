"""nanotir/rl/groups.py: sampling and grading the episodes of some problems."""

import threading

import pytest
from helpers import END, ScriptedSampler

from nanotir.data import Problem
from nanotir.recipes import Config
from nanotir.rl import grading
from nanotir.rl.groups import sample_groups
from nanotir.rollout import Agent, Sampling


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
    agent = Agent(chat, sampler, sandbox, 99, 1)
    (group,) = sample_groups(agent, [Problem("Q", "2")], 2, Sampling(seed=0), Config())
    assert group.correct == [False, True]


@pytest.mark.parametrize("chat", ["fenced"], indirect=True)
def test_an_episodes_index_counts_from_the_start_of_the_run(chat, sandbox):
    sampler = ScriptedSampler(chat, [[f"\\boxed{{{index}}}{END}"] for index in range(10)])
    problems = [Problem("A", "7"), Problem("B", "8")]
    agent = Agent(chat, sampler, sandbox, 99, 1)
    groups = sample_groups(agent, problems, 2, Sampling(seed=0), Config(), problems_before=3)
    assert [index for index, _ in sampler.requests] == [6, 7, 8, 9]
    assert [group.correct for group in groups] == [[False, True], [True, False]]


def test_a_problems_system_message_is_in_its_prompt(chat, sandbox):
    agent = Agent(chat, ScriptedSampler(chat, [[END]] * 2), sandbox, 99, 1)
    problems = [Problem("A", "7", system="Count in octal."), Problem("B", "8")]
    groups = sample_groups(agent, problems, 1, Sampling(seed=0), Config())
    assert ["octal" in chat.decode(group.episodes[0].tokens) for group in groups] == [True, False]
