"""The layouts of a code problem's tests."""

import base64
import json
import pickle
import zlib

import pytest
from helpers import STDIN_TESTS, write_jsonl

from nanotir.data import Problem, load_problems
from nanotir.reward import grade
from nanotir.run.held_out import unseen_sets

STDIN = "print(int(input()) * 3)"
METHOD = "class Solution:\n    def thrice(self, n: Optional[int]):\n        return n * 3"
CALL = {"input": "2", "output": "6", "testtype": "functional"}


@pytest.mark.parametrize(
    "row, program",
    [
        ({"tests": [{"input": "2\n", "output": "6\n"}, {"input": "0", "output": "0"}]}, STDIN),
        ({"tests": {"input": ["2\n"], "output": ["6\n"]}, "data_source": "codeforces"}, STDIN),
        ({"reward_model": {"ground_truth": json.dumps([{"input": "2", "output": "6"}])}}, STDIN),
        (
            {"tests": {"functional": "def check(f):\n assert f(2) == 6\ncheck(Solution().thrice)"}},
            METHOD,
        ),
        ({"tests": json.dumps([CALL]), "metadata": {"func_name": "thrice"}}, METHOD),
        ({"tests": [{"fn_name": "thrice", "input": [2], "output": [6]}]}, METHOD),
        ({"tests": ["assert f(2) == 6"]}, "def f(n): return n * 3"),
    ],
)
def test_each_layout_of_tests_tells_right_from_wrong(load_row, sandbox, row, program):
    tests = load_row(**row).tests
    for code, is_right in ((program, True), (program.replace("* 3", "* 4"), False)):
        assert grade(f"```python\n{code}\n```", "", tests=tests, run=sandbox.run) == is_right


def test_a_leetcode_row_keeps_the_built_in_pow(load_row, sandbox):
    tests = load_row(
        prompt="from typing import *\nfrom math import *\n",
        test="def check(candidate):\n    assert candidate(n=10) == 24",
        entry_point="Solution().tail",
    ).tests
    reply = "```python\nclass Solution:\n    def tail(self, n): return pow(2, n, 100)\n```"
    assert grade(reply, "", tests=tests, run=sandbox.run)
    assert not grade(reply.replace("100", "10"), "", tests=tests, run=sandbox.run)


def test_tests_that_call_a_function_must_name_it(load_row):
    with pytest.raises(ValueError, match="name none"):
        load_row(tests=[CALL])
    problem = load_row(
        tests=[CALL | {"metadata": {"func_name": "thrice"}}], starter_code="def thrice("
    )
    assert problem.question.endswith("def thrice(")


def livecodebench_row(private, **columns):
    packed = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
    public = [{"input": "1", "output": "2", "testtype": columns.pop("testtype", "stdin")}]
    row = {"question_content": "Double it.", "starter_code": "", "metadata": "{}"}
    return row | {"public_test_cases": json.dumps(public), "private_test_cases": packed} | columns


def test_livecodebenchs_own_layout_has_its_hidden_tests(tmp_path, sandbox):
    cases = [
        [{"input": "21", "output": "42", "testtype": kind}] for kind in ("stdin", "functional")
    ]
    starter = "class Solution:\n    def double(self, x: int) -> int:"
    function = {"starter_code": starter, "metadata": '{"func_name": "double"}'}
    rows = [livecodebench_row(json.dumps(cases[0]))]
    rows.append(livecodebench_row(json.dumps(cases[1]), testtype="functional", **function))
    by_stdin, by_call = load_problems(write_jsonl(tmp_path / "test6.jsonl", rows))
    assert by_call.question.endswith(starter)

    def passes(problem, program):
        return grade(f"```python\n{program}\n```", "", tests=problem.tests, run=sandbox.run)

    assert passes(by_stdin, "print(2 * int(input()))") and not passes(by_stdin, "print(2)")
    assert passes(by_call, f"{starter} return 2 * x") and not passes(by_call, f"{starter} return 2")

    visible = Problem("1 gives 2.", "", "code", STDIN_TESTS)
    names = unseen_sets({"official": [by_stdin], "authors": [visible]}, "model", seen=set())
    assert list(names) == ["official", "authors (sample tests only, so not the benchmark's score)"]


def test_livecodebenchs_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(ValueError, match="its tests are damaged"):
        load_problems(write_jsonl(tmp_path / "p.jsonl", [livecodebench_row(Touch())]))
    assert not (tmp_path / "touched").exists()
