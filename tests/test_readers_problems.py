"""Problems in the layouts of the papers' data sets, on small files written here."""

import json
import math
from datetime import date

import pytest
from helpers import STDIN_TESTS, verl_row, write_jsonl, write_parquet

from nanotir.data import Problem, load_problems, load_trajectories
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


RULES = {"role": "system", "content": "Work in base 8."}


@pytest.mark.parametrize("for_environment", [False, True])
@pytest.mark.parametrize(
    "row, question, system",
    [
        ({"prompt": [RULES, {"role": "user", "content": "Q"}]}, "Q", "Work in base 8."),
        ({"prompt": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}]}, "Q", "S"),
        ({"System_Prompt": "S", "question": "Q"}, "Q", "S"),
        ({"instruction": "Halve it.", "input": "18"}, "Halve it.\n\n18", ""),
        ({"instruction": "Halve 18.", "input": ""}, "Halve 18.", ""),
        ({"instruction": "Halve 18."}, "Halve 18.", ""),
        ({"instruction": "Halve it.", "prompt": "Halve it. 18"}, "Halve it. 18", ""),
        ({"instruction": None, "system": 3, "question": "Q"}, "Q", ""),
    ],
)
def test_a_problem_keeps_its_system_message_its_instruction_and_its_columns(
    tmp_path, row, question, system, for_environment
):
    row = row | {"answer": 9, "Extra": {"rule": [1]}}
    file = write_jsonl(tmp_path / "p.jsonl", [row])
    (problem,) = load_problems(file, for_environment=for_environment)
    assert (problem.question, problem.system, problem.row) == (question, system, row)


def test_a_trajectory_keeps_its_prompts_system_message_and_its_instruction(tmp_path):
    row = {"prompt": [RULES, {"role": "user", "content": "18"}], "instruction": "Halve it."}
    (one,) = load_trajectories(write_jsonl(tmp_path / "t.jsonl", [row | {"response": "9"}]))
    assert one.messages[:2] == [RULES, {"role": "user", "content": "Halve it.\n\n18"}]


def test_a_column_that_json_cannot_hold_makes_no_row_bad(tmp_path):
    row = {"question": "Q", "answer": "1", "day": date(2020, 1, 2), "system": math.nan}
    row["image"] = {"bytes": b"\xff", "path": "a.png"}
    (problem,) = load_problems(write_parquet(tmp_path / "p.parquet", [row]))
    stored = {"day": "2020-01-02", "system": None, "image": {"bytes": None, "path": "a.png"}}
    assert problem == Problem("Q", "1") and problem.row == row | stored


def test_only_large_test_data_is_left_out_of_the_row(tmp_path):
    tests = {"inputs": ["1 " * 9999], "outputs": ["2"]}
    kept = {"question": "Q", "test_level": 2, "notes": "long " * 9999}
    file = write_jsonl(tmp_path / "p.jsonl", [kept | {"checks": tests, "more_tests": tests}])
    (problem,) = load_problems(file, ["tests=checks"])
    assert (problem.tests, problem.row) == (tests, kept)


@pytest.mark.parametrize("for_environment", [False, True])
@pytest.mark.parametrize("units", [",kg,m", ",-,-", "(text),(kg),[m]", "string,int,int"])
def test_a_row_of_units_is_no_problem(tmp_path, capsys, units, for_environment):
    (tmp_path / "p.csv").write_text(f"question,answer,height\n{units}\nLift.,3,4\nDrop.,5,6\n")
    problems = load_problems(
        tmp_path / "p.csv", skip_bad_rows=True, for_environment=for_environment
    )
    assert [problem.question for problem in problems] == ["Lift.", "Drop."]
    assert "line 2: this is a row of units" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [",easy\n,hard", ",1\nGo.,2", "Go.,easy\nGo.,2"])
def test_an_environments_first_row_needs_no_question_or_no_number(tmp_path, rows):
    (tmp_path / "p.csv").write_text(f"question,level\n{rows}\n")
    assert len(load_problems(tmp_path / "p.csv", for_environment=True)) == 2


def test_a_total_under_the_instructions_is_no_problem(tmp_path):
    (tmp_path / "p.csv").write_text("instruction,input,answer\nHalve it.,8,4\nTotal,,4\n")
    assert load_problems(tmp_path / "p.csv", skip_bad_rows=True) == [Problem("Halve it.\n\n8", "4")]
