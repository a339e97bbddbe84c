"""Problems in the layouts of the papers' data sets, on small files written here."""

import json

import pytest
from helpers import STDIN_TESTS, verl_row, write_jsonl, write_parquet

from nanotir.data import Problem, load_problems
from nanotir.reward import is_correct

DAPO = (
    "Solve the following math problem step by step. The last line of your response should be of "
    "the form Answer: $Answer.\n\nQ\n\nRemember to put your answer on its own line."
)
ASSERTS = {"import_prefix": "", "test_code": "def check(f): assert f()", "entry_point": "f"}


@pytest.mark.parametrize("nested_as_text", [False, True])
def test_open_agentrl_30k_and_dapo(tmp_path, nested_as_text):
    cases = [
        (verl_row("math_dapo", DAPO, "34"), Problem("Q", "34")),
        (verl_row("mega-science", "Q", "B"), Problem("Q", "B", "science")),
        (verl_row("train-math-x", "Q", '["12"]'), Problem("Q", "12")),
        (verl_row("train-math-x", "Q", "[1, 2]"), Problem("Q", "[1, 2]")),  # an interval
        (
            verl_row("train-code-x", "Q", json.dumps(STDIN_TESTS)),
            Problem("Q", "", "code", STDIN_TESTS),
        ),
        (verl_row("train-code-x", "Q", json.dumps(ASSERTS)), Problem("Q", "", "code", ASSERTS)),
    ]
    rows, expected = map(list, zip(*cases, strict=True))
    if nested_as_text:
        rows = [row | {k: json.dumps(row[k]) for k in ("prompt", "reward_model")} for row in rows]
    assert load_problems(write_parquet(tmp_path / "rl.parquet", rows)) == expected


def test_any_answer_of_a_skywork_list_is_right(tmp_path):
    rows = [verl_row("train-math-x", "Q", '["12", "-3"]')]
    (problem,) = load_problems(write_jsonl(tmp_path / "p.jsonl", rows))
    assert [is_correct(f"\\boxed{{{x}}}", problem.answer) for x in (12, -3, 3)] == [1, 1, 0]


def test_orz(tmp_path):
    pair = [{"from": "human", "value": "Q"}, {"from": "assistant", "ground_truth": {"value": "7"}}]
    (tmp_path / "orz.json").write_text(json.dumps([pair, pair]))
    assert load_problems(tmp_path / "orz.json") == [Problem("Q", "7")] * 2


def test_a_prompt_of_imports_is_no_question(tmp_path):
    row = {
        "prompt": "from typing import *\n",
        "problem_description": "Sum the list.",
        "starter_code": "class Solution:\n    def total(self, xs):",
        "entry_point": "Solution().total",
        "test": "def check(candidate):\n    assert candidate([1]) == 1",
    }
    (problem,) = load_problems(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert problem.question.startswith("Sum the list.") and "def total" in problem.question
    assert problem.tests["import_prefix"] == row["prompt"]
