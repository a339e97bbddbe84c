"""Grading a run's episodes, also with the user's reward function."""

import pytest
from helpers import episode_that_ran, read_jsonl

from nanotir.data import Problem
from nanotir.recipes import Config, get_recipe
from nanotir.rl.agent import load_toolbox
from nanotir.rl.grading import judge, judge_all
from nanotir.rollout import Episode, ToolCall
from nanotir.train import reward_terms


def test_a_reward_function_plugs_in_and_its_failures_are_counted(run, tiny_model, tmp_path, capsys):
    flags = ["--size", "smoke", "--model", tiny_model, "--trajectories", "None", "--steps", 1]
    flags += ["--reward-function", "own.py:score"]
    own = "def score(problem, episode):\n    return 2 / (episode.tokens[-1] % 2)"
    (tmp_path / "own.py").write_text(own)
    run("train.py", *flags, "--eval-problems", "None", "--out", "run")
    episodes = read_jsonl(tmp_path / "run" / "episodes" / "step-0001.jsonl")
    odd = [episode["tokens"][-1] % 2 for episode in episodes]
    assert [episode["outcome_reward"] for episode in episodes] == [2 if one else -1 for one in odd]
    (step,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert 0 < step["grader_failures"] == odd.count(0) == 8 - 8 * step["accuracy"]
    assert f"failed on {odd.count(0)} of 8 episodes: ZeroDivisionError" in capsys.readouterr().out

    (tmp_path / "own.py").write_text("def score(problem, episode): pass")
    with pytest.raises(SystemExit, match="failed on 4 of 4 episodes: TypeError"):
        run("train.py", *flags)


def test_the_tool_bonus_keeps_the_order_of_your_own_scores(sandbox, tmp_path):
    (tmp_path / "mine.py").write_text("async def score(_, episode): return eval(episode.reply)")
    cfg = Config(reward_function=f"{tmp_path}/mine.py:score")
    episodes = [episode_that_ran("1", "2", "3"), episode_that_ran(), episode_that_ran("1")]
    for episode, reply in zip(episodes, ["0.9", "1.0", "False"], strict=True):
        episode.reply = reply
    verdicts = judge_all([(Problem("", ""), episode) for episode in episodes], sandbox, cfg)
    rewards = [reward_terms(*pair, cfg)["reward"] for pair in zip(episodes, verdicts, strict=True)]
    assert rewards == [0.9, 1.0, -0.9]


def test_the_last_program_is_graded_although_another_tool_came_after_it(sandbox):
    calls = [ToolCall("", "def f(): return 7", "", True), ToolCall("", "", "7", True, "price")]
    problem = Problem("Q?", "", "code", {"test_code": "assert f() == 7"})
    assert judge(problem, Episode(calls=calls, reply="Done."), sandbox).correct


@pytest.mark.parametrize("arguments", ["environments, **more", "completions, answer", "a, b, c"])
def test_a_reward_for_a_whole_batch_is_refused_at_once(tmp_path, arguments):
    (tmp_path / "batch.py").write_text(f"def score({arguments}): return []")
    with pytest.raises(ValueError, match=r"--reward-function .* must take \(problem, episode\)"):
        load_toolbox(Config(reward_function=f"{tmp_path}/batch.py:score"))


def test_only_a_failure_of_the_users_code_is_void(sandbox, tmp_path):
    (tmp_path / "mine.py").write_text("def score(_, episode): return eval(episode.reply)")
    replies = ["1 / 0", "None", "float('nan')", "int('\\ud800')", "False"]
    asked = [(Problem("", ""), Episode(reply=reply)) for reply in replies]
    verdicts = judge_all(asked, sandbox, Config(reward_function=f"{tmp_path}/mine.py:score"))
    assert [verdict.is_void for verdict in verdicts] == [True] * 4 + [False]
    assert not any(verdict.correct for verdict in verdicts)

    broken = Problem("", "", "code", {"no": "tests"})
    (ours,) = judge_all([(broken, episode_that_ran("1"))], sandbox, Config())
    assert ours.failure and not ours.is_void


@pytest.mark.parametrize(
    "recipe, before_call, reply, is_right",
    [
        ("demo", "<think>Let me try.", "Maybe \\boxed{42}. No.</think> It is 17.", False),
        ("demo", "<think>Let me try.", "So it is 42.</think> \\boxed{42}", True),
        ("demo", "<think>Easy.</think>", "\\boxed{42}", True),
        ("zerotir-reinforce", "Let me try.", "\\boxed{42}</think> Done.", True),
        ("zerotir-reinforce", "<think>Let me try.", "<think>It is \\boxed{42}", True),
    ],
)
def test_a_thought_that_the_model_opened_may_span_a_call(recipe, before_call, reply, is_right):
    episode = Episode(calls=[ToolCall(before_call, "6*7", "42", True)], reply=reply)
    (verdict,) = judge_all([(Problem("Q?", "42"), episode)], None, get_recipe(recipe))
    assert verdict.correct == is_right


def test_the_module_that_caused_an_outage_may_be_fixed(run, tiny_model, tmp_path):
    flags = ["--size", "smoke", "--model", tiny_model, "--trajectories", "None", "--steps", 1]
    flags += ["--reward-function", "own.py:score", "--eval-problems", "None", "--out", "run"]
    (tmp_path / "own.py").write_text("def score(problem, episode):\n import rule\n return rule.ok")
    (tmp_path / "rule.py").write_text("1 / 0")
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        run("train.py", *flags)
    (tmp_path / "rule.py").write_text("ok = True")
    run("train.py", *flags)
    assert read_jsonl(tmp_path / "run" / "metrics.jsonl")[0]["accuracy"] == 1
