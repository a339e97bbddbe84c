"""A score means what it says: on unseen problems, with fitting limits, and by all of the tests."""

import json

import pytest
from helpers import read_jsonl, trajectory, write_jsonl

from nanotir.console import results_table
from nanotir.data import Problem, load_problems
from nanotir.recipes import Config, get_recipe
from nanotir.reporting.diagnose import diagnose
from nanotir.reward import is_correct
from nanotir.rl.grading import judge, judge_all
from nanotir.rollout import Episode, ToolCall
from nanotir.train import reward_terms, train

QUESTIONS = [f"What is {number} + 1?" for number in range(100)]


def problems_file(path, questions):
    return write_jsonl(path, [{"question": question, "answer": 1} for question in questions])


def test_no_later_score_calls_a_training_question_held_out(tiny_model, tmp_path, run, capsys):
    taught = [vars(trajectory(f"{question} Use Python.")) for question in QUESTIONS[:50]]
    sft_data = write_jsonl(tmp_path / "taught.jsonl", taught)
    everything = problems_file(tmp_path / "all.jsonl", QUESTIONS)
    run(
        "sft.py",
        "--recipe",
        "smoke",
        "--model",
        tiny_model,
        "--trajectories",
        sft_data,
        "--out",
        "a",
    )

    settings = dict(trajectories=None, steps=1, max_response_tokens=20, out=tmp_path / "b")
    train(get_recipe("smoke", model=tmp_path / "a/sft", problems=everything, **settings))
    held_out = {row["question"] for row in read_jsonl(tmp_path / "b/held_out.jsonl")}
    assert len(held_out) == 5 and held_out <= set(QUESTIONS[50:])
    assert "the held-out part" in json.dumps(json.loads((tmp_path / "b/eval.json").read_text()))

    # The second model has seen the first one's questions, and its own RL problems.
    run("evaluate.py", "--model", "b/model", "--problems", everything, "--out", "c")
    assert {row["question"] for row in read_jsonl(tmp_path / "c/episodes/eval.jsonl")} == held_out
    assert "was trained on 95 of the 100 problems" in capsys.readouterr().out
    seen = problems_file(tmp_path / "seen.jsonl", QUESTIONS[:2])
    run("evaluate.py", "--model", "b/model", "--problems", seen, "--out", "d")
    assert "seen.jsonl (trained on)" in capsys.readouterr().out


def test_truncation_stands_beside_the_score():
    row = dict.fromkeys(["avg", "problems", "tool_calls", "tool_success", "tokens_per_turn"], 0)
    row |= {"k": 1, "interval": [0, 0]}
    table = results_table({"cut": row | {"truncated": 0.5}, "whole": row | {"truncated": 0}})
    assert ["50% of episodes ran out" in line for line in table.split("\n")] == [0, 1, 0]


def ran(*programs):
    return Episode(calls=[ToolCall("", code, "", ok=True) for code in programs], reply="Done.")


def test_a_call_that_only_tries_the_function_is_not_the_program(sandbox):
    problem = Problem("", "", "code", {"test_code": "assert half(4) == 2"})
    right, wrong = "def half(n): return n // 2", "def half(n): return n"
    assert judge(problem, ran(right, "print(half(8))"), sandbox).correct
    assert not judge(problem, ran(right, wrong, "print(half(8))"), sandbox).correct


def test_the_extra_tests_of_mbpp_plus_count(sandbox, tmp_path):
    row = {"prompt": "Write odd.", "test_list": ["assert odd(1)"], "test": "assert odd(3)"}
    (problem,) = load_problems(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert judge(problem, ran("def odd(n): return n % 2"), sandbox).correct
    assert not judge(problem, ran("def odd(n): return n == 1"), sandbox).correct


@pytest.mark.parametrize(
    "tests, program, is_failure",
    [
        ({"import_prefix": "import not_here\n", "test_code": "assert f()"}, "f = lambda: 1", True),
        ({"test_code": "import not_here\nassert f()"}, "f = lambda: 1", True),
        ({"test_code": "assert f("}, "f = lambda: 1", True),
        ({"test_code": "assert f()"}, "def f(): import not_here", False),
        ({"test_code": "assert f()"}, "def f(): eval('1 +')", False),
    ],
)
def test_tests_that_cannot_run_are_a_failure_of_the_grader(sandbox, tests, program, is_failure):
    verdict = judge(Problem("", "", "code", tests), ran(program), sandbox)
    assert not verdict.correct and bool(verdict.failure) == is_failure


def test_a_long_linked_list(sandbox):
    prefix = "class Node:\n    def __init__(self, rest): self.rest = rest\n"
    test_code = "head = None\nfor _ in range(1000): head = Node(head)\nassert size(head) == 1000"
    problem = Problem("", "", "code", {"import_prefix": prefix, "test_code": test_code})
    assert judge(problem, ran("def size(n): return 1 + size(n.rest) if n else 0"), sandbox).correct


def test_the_tool_bonus_keeps_the_order_of_your_own_scores(sandbox, tmp_path):
    (tmp_path / "mine.py").write_text("async def score(_, episode): return eval(episode.reply)")
    cfg = Config(reward_function=f"{tmp_path}/mine.py:score")
    episodes = [ran("1", "2", "3"), ran(), ran("1")]
    for episode, reply in zip(episodes, ["0.9", "1.0", "False"], strict=True):
        episode.reply = reply
    verdicts = judge_all([(Problem("", ""), episode) for episode in episodes], sandbox, cfg)
    rewards = [reward_terms(*pair, cfg)["reward"] for pair in zip(episodes, verdicts, strict=True)]
    assert rewards == [0.9, 1.0, -0.9]


@pytest.mark.parametrize(
    "words",
    "Millionen, Mrd, milliards, miliardi, miljoen, mila, bilhoes, Tausend, Dutzend, docenas, "
    "ou plus, o menos, of meer, oder weniger, und ein halb".split(", "),
)
def test_a_foreign_magnitude_or_hedge_is_no_unit(words):
    assert not is_correct(rf"\boxed{{6 \text{{ {words}}}}}", "6")


@pytest.mark.parametrize("words", ["miles", "bills", "cents", "milliliters", "bins", "triangles"])
def test_an_english_noun_that_looks_like_one_is(words):
    assert is_correct(rf"\boxed{{6 \text{{ {words}}}}}", "6")


@pytest.mark.parametrize(
    "given, gold",
    [("7{,}25", "7.25"), ("（3，4）", "(3,4)"), ("2alpha", r"2\alpha"), ("1⁄3", "1/3")],
)
def test_plain_forms(given, gold):
    assert is_correct(rf"\boxed{{{given}}}", gold)


def test_python_that_always_fails_is_diagnosed():
    names = "reward accuracy entropy code_ratio zero_variance_groups truncated logprob_gap".split()
    step = dict.fromkeys(names, 0.03) | {"tool_success/code_interpreter": 0.0}
    assert "code_interpreter" in diagnose([step] * 4, vars(Config()))["failing tool"]


def test_a_model_that_never_calls_has_no_failing_tool():
    names = "reward accuracy entropy code_ratio zero_variance_groups truncated logprob_gap".split()
    step = dict.fromkeys(names, 0.03) | {"tool_success": 0.0}
    assert "failing tool" not in diagnose([step] * 4, vars(Config()))
