"""The filter and the asynchronous pipeline, on the real rollout loop."""

import json
import random
from dataclasses import asdict, replace

import pytest
import torch
from helpers import END, call_text, ids, plain_logprobs

from nanotir.data import Problem
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.rollout import Agent, Sampling
from nanotir.sampler import Completion, TransformersSampler
from nanotir.variants.pool import Pool

pytestmark = pytest.mark.parametrize("chat", ["fenced"], indirect=True)
SAMPLING = Sampling("0 rl")


class Typist:
    """A sampler that types a token a step. `reply(question, episode)` is an episode's text."""

    def __init__(self, chat, reply):
        self.chat, self.reply, self.jobs, self.steps = chat, reply, [], 0

    def add(self, request):
        prompt, _, written = self.chat.decode(request.tokens).partition("assistant\n")
        question = prompt.split("user\n")[1].split(END)[0]
        todo = self.reply(question, request.id % 4).removeprefix(written.split("42\n```\n")[-1])
        if "```output" in written:
            todo = "\\boxed{1}" + END
        self.jobs.append((request, ids(self.chat, todo), []))

    def busy(self):
        return bool(self.jobs)

    def step(self):
        self.steps += 1
        for _, todo, typed in self.jobs:
            typed.append(todo.pop(0))
        done = [job for job in self.jobs if not job[1]]
        self.jobs = [job for job in self.jobs if job[1]]
        return [Completion(r.id, typed, [-1.0] * len(typed)) for r, _, typed in done]

    def pause(self):
        jobs, self.jobs = self.jobs, []
        return [Completion(r.id, typed, [-1.0] * len(typed)) for r, _, typed in jobs]


def make_pool(chat, sandbox, reply, count=10, saved=None, **settings):
    cfg = Config(problems_per_step=2, group_size=4, **settings)
    agent = Agent(chat, Typist(chat, reply), sandbox, 2000, 3)
    problems = [Problem(str(n), "1") for n in range(count)]
    return Pool(agent, problems, SAMPLING, cfg, saved), agent.sampler


def questions(groups):
    return [int(group.problem.question) for group in groups]


def right_in(question, episode):
    """Problem n is right in n % 5 of its four episodes."""
    return f"\\boxed{{{int(episode < int(question) % 5)}}}{END}"


def some_are_slow(question, episode):
    return "é" * (100 if int(question) % 3 == episode == 0 else 1) + "\\boxed{1}" + END


def test_each_epoch_has_every_problem_once_in_a_new_order(chat, sandbox):
    pool, _ = make_pool(chat, sandbox, right_in, count=7)
    seen = [n for step in range(1, 12) for n in questions(pool.take(step)[0])]
    epochs = [tuple(seen[start : start + 7]) for start in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and len(set(epochs)) == 3


def test_the_filter_includes_its_ends_and_fills_the_batch(chat, sandbox):
    pool, _ = make_pool(chat, sandbox, right_in, group_accuracy=(0.25, 0.5), max_refills=9)
    steps = [pool.take(step) for step in range(1, 9)]
    assert all(len(batch) == 2 for batch, _ in steps)
    assert {sum(group.correct) for batch, _ in steps for group in batch} == {1, 2}
    assert {sum(group.correct) for _, dropped in steps for group in dropped} >= {0, 3, 4}


@pytest.mark.parametrize("max_age", [0, 2])
def test_refills_are_bounded(chat, sandbox, max_age):
    settings = {"group_accuracy": (0.01, 0.8), "max_refills": 3, "max_age": max_age}
    pool, _ = make_pool(chat, sandbox, lambda *_: END, **settings)
    batch, dropped = pool.take(1)
    assert (batch, len(dropped)) == ([], 8)


@pytest.mark.parametrize("max_age", [1, 2])
def test_slow_groups_carry_over_within_the_age_bound_and_none_is_lost(chat, sandbox, max_age):
    plain, plain_sampler = make_pool(chat, sandbox, some_are_slow, count=99)
    pool, sampler = make_pool(chat, sandbox, some_are_slow, count=99, max_age=max_age)
    order = [n for step in range(1, 15) for n in questions(plain.take(step)[0])]
    trained, ages, steps = [], [], 0
    for step in range(1, 13):
        batch, dropped = pool.take(step)
        assert len(batch) == 2 and not dropped and not sampler.busy()
        for group in batch:  # pauses in the middle of a character leave no trace
            for at, episode in enumerate(group.episodes):
                assert episode.reply + END == some_are_slow(group.problem.question, at)
        trained, ages = trained + questions(batch), [*ages, pool.max_age]
        steps, saved = steps + sampler.steps, json.loads(json.dumps(pool.state()))
        pool, sampler = make_pool(chat, sandbox, some_are_slow, 99, saved, max_age=max_age)
    carried = [int(entry["problem"]["question"]) for entry in saved["entries"]]
    assert sorted(trained + carried) == sorted(order[: saved["started"]])
    assert max(ages) == max_age and steps / 12 < 0.8 * plain_sampler.steps / 14


@pytest.mark.parametrize("resumed", [False, True])
def test_a_running_call_carries_over(chat, sandbox, monkeypatch, resumed):
    def reply(question, episode):
        slow = call_text(chat, "import time; time.sleep(1); print(42)")
        return slow if (question, episode) == ("0", 0) else "x" * 70 + "\\boxed{1}" + END

    submitted, submit = [], sandbox.submit
    monkeypatch.setattr(sandbox, "submit", lambda code: submitted.append(code) or submit(code))
    pool, _ = make_pool(chat, sandbox, reply, count=4, max_age=1)
    assert 0 not in questions(pool.take(1)[0]) and len(submitted) == 1
    if resumed:
        pool, _ = make_pool(chat, sandbox, reply, 4, pool.state(), max_age=1)
    (slow,) = [group for group in pool.take(2)[0] if group.problem.question == "0"]
    assert [call.output for call in slow.episodes[0].calls] == ["42"] and all(slow.correct)
    assert len(submitted) == 1 + resumed


def test_each_token_keeps_the_logprob_of_the_weights_that_sampled_it(chat, sandbox, tiny_model):
    policy, sampler = Policy(tiny_model, torch.float32), TransformersSampler(tiny_model)
    cfg = replace(Config(), problems_per_step=2, group_size=2, max_age=1)
    pool = Pool(Agent(chat, sampler, sandbox, 150, 3), [Problem("Q?", "1")], SAMPLING, cfg)
    older, spanning = Policy(tiny_model, torch.float32), 0
    for step in range(1, 5):
        before = {e["number"]: e["episodes"] for e in pool.state()["entries"]}
        sampler.load_weights(policy.weights())
        for group, number in zip(pool.take(step)[0], before, strict=False):
            for episode, then in zip(group.episodes, before[number], strict=True):
                old, new = (plain_logprobs(p.model, episode.tokens) for p in (older, policy))
                cut = len(then["tokens"]) - 1
                expected = torch.cat([old[:cut], new[cut:]]) * torch.tensor(episode.mask[1:])
                assert episode.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
                spanning += episode.prompt_length < cut < len(episode.tokens) - 1
        older.model.load_state_dict(policy.model.state_dict())
        policy.model.model.norm.weight.data *= 1.2
    assert spanning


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
