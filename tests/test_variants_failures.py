"""An episode on which the user's code fails is never reinforced, whatever the algorithm."""

import math

import pytest
import torch
from helpers import read_jsonl

from nanotir.data import Problem
from nanotir.grpo_tcr import group_advantages
from nanotir.recipes import Config
from nanotir.rl.grading import Group, Verdict
from nanotir.variants.failures import handle_failures
from nanotir.variants.pool import Pool, _Entry

NAN = math.nan
VOID = Verdict(-1, "OSError", is_void=True)
FLAKY = """
import itertools
TURNS = itertools.cycle([None, -4, -6, -8])
def score(problem, episode):
    return next(TURNS) + 0
"""


def test_a_missing_reward_is_left_out_of_its_group():
    rewards = torch.tensor([[NAN, -4, -6, -8], [0.35, NAN, 0.35, 0.35], [NAN] * 3 + [1], [NAN] * 4])
    expected = torch.tensor([[0.0, 1, 0, -1], [0] * 4, [0] * 4, [0] * 4])
    torch.testing.assert_close(group_advantages(rewards), expected)


def test_a_call_that_times_out_gets_the_lowest_reward_of_its_group():
    verdicts = [Verdict(-1, "slow"), Verdict(-3), Verdict(-7), VOID]
    rewards = torch.tensor([[-0.9, -3, -7, -9], [-0.9, 3, 7, -9]])
    rows = [{"mask": [0, 1]} for _ in range(8)]
    handle_failures([Group(Problem("", ""), [], verdicts)] * 2, rows, rewards)
    expected = torch.tensor([[-7, -3, -7, NAN], [-0.9, 3, 7, NAN]])
    torch.testing.assert_close(rewards, expected, equal_nan=True)
    assert [sum(row["mask"]) for row in rows] == [1, 1, 1, 0] * 2


@pytest.mark.parametrize(
    "flags",
    [
        "--kl-coef 0.1",
        "--sequence-ratio",
        "--advantage reinforce",
        "--advantage reinforce-baseline --kl-coef 0.1",
        "--advantage ppo",
        "--max-age 1",
    ],
)
def test_a_void_episode_is_not_trained_on(run, tiny_model, tmp_path, flags):
    (tmp_path / "flaky.py").write_text(FLAKY)
    flags += " --size smoke --trajectories None --eval-problems None --steps 1 --group-size 4"
    flags += " --max-response-tokens 3 --overlong-buffer 0 --sampler transformers --out run"
    run("train.py", *flags.split(), "--model", tiny_model, "--reward-function", "flaky.py:score")
    episodes = read_jsonl(tmp_path / "run" / "episodes" / "step-0001.jsonl")
    assert [episode["trained"] for episode in episodes[:4]] == [False, True, True, True]
    void, good, middling, bad = (episode["advantage"] for episode in episodes[:4])
    assert void == 0 and good > 0.9 and bad < -0.9 and abs(middling) < 0.1
    (step,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert step["skipped_updates"] == 0 and math.isfinite(step["grad_norm"])


@pytest.mark.parametrize(
    "outcomes, is_dropped", [([1, 1, None], True), ([None] * 3, True), ([1, -1, None], False)]
)
def test_the_filter_counts_no_void_episode(outcomes, is_dropped):
    pool = Pool(None, [], None, Config(group_accuracy=(0.4, 0.9)))
    verdicts = [VOID if outcome is None else Verdict(outcome) for outcome in outcomes]
    assert pool._fails_filter(_Entry(0, Problem("", ""), 1, [], verdicts)) == is_dropped


@pytest.mark.parametrize(
    "scores, is_dropped",
    [([0.1, 0.5, 0.9], False), ([5, 10], False), ([-2, -3], False), ([0.5, 0.5, None], True)],
)
def test_the_filter_keeps_a_group_whose_scores_differ(scores, is_dropped):
    pool = Pool(None, [], None, Config(group_accuracy=(0.4, 0.9)))
    verdicts = [VOID if score is None else Verdict(score, is_score=True) for score in scores]
    assert pool._fails_filter(_Entry(0, Problem("", ""), 1, [], verdicts)) == is_dropped
