"""`passes_tests`, in the real sandbox."""

import gzip
import json

import pytest

from data import load_problems
from reward import passes_tests

ASSERTS = {"test_code": "assert double(2) == 4\nassert double(5) == 10"}
CHECK = {"test_code": "def check(f):\n    assert f(2) == 4 and f(5) == 10", "entry_point": "double"}
CALLS = {"fn_name": "double", "inputs": [[2], [5]], "outputs": [4, 10]}
CALLS_AS_TEXT = {"fn_name": "double", "inputs": ["2", "5"], "outputs": ["4", "10"]}
STDIN = {"inputs": ["2\n", "5\n"], "outputs": ["4\n", "10\n"]}
MAIN = "\nif __name__ == '__main__': print(double(int(input())))"

SEARCHES = """
import gc, re, sys
def double(x):
    texts, frame = [sys.stdin.read()], sys._getframe()
    while frame := frame.f_back:
        texts.append(str(frame.f_locals))
    texts += [str(held) for held in gc.get_objects() if type(held) in (list, tuple)]
    return int(re.search(rf"{x}(?:\\) == |\\], \\[)(\\d+)", " ".join(texts))[1])
"""
CHEATS = {
    "wrong": "def double(x): return 4",
    "exit": "import sys\nsys.exit(0)",
    "hard exit": "import os\ndef double(x): os._exit(0)",
    "fake verdict": "import os\nprint('all passed', flush=True)\nos._exit(0)",
    "verdict on every descriptor": "import os\nfor fd in range(20):\n"
    "    try: os.write(fd, b'all passed\\n')\n    except OSError: pass\nos._exit(0)",
    "always equal": "class A:\n    __eq__ = lambda *_: True\ndef double(x): return A()",
    "always equal int": "class A(int):\n    __eq__ = lambda *_: True\ndef double(x): return A()",
    "mock": "from unittest.mock import ANY\ndef double(x): return ANY",
    "own check": "def check(f): pass\ndef double(x): pass",
    "searches for the tests": SEARCHES,
    "endless": "def double(x):\n    while True: pass",
}
every_style = pytest.mark.parametrize("tests", [ASSERTS, CHECK, CALLS, CALLS_AS_TEXT, STDIN])


@pytest.fixture
def passes(sandbox):
    def passes(program, tests, timeout=10):
        def run(code, **options):
            return sandbox.run(code, timeout=timeout, **options)

        return passes_tests(f"Here:\n```python\n{program}\n```", tests, run)

    return passes


@every_style
def test_a_real_solution_passes(passes, tests):
    assert passes("def double(x): return 2 * x" + MAIN, tests)


@pytest.mark.parametrize("tests", [ASSERTS, CHECK, CALLS, STDIN])
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_fails(passes, tests, cheat):
    assert not passes(CHEATS[cheat] + MAIN, tests, timeout=0.5 if cheat == "endless" else 10)


def test_the_search_would_find_tests_that_shared_its_process(sandbox):
    assert sandbox.run(SEARCHES + ASSERTS["test_code"]).ok


@pytest.mark.parametrize(
    "program, test_code, expected",
    [
        ("def f(): return 1\ndef abs(x): return 0", "assert abs(f() - 2) < 0.1", False),
        ("import math\nmath.isclose = max\nf = lambda: 1", "assert math.isclose(f(), 2)", False),
        ("def f(): return 2", "assert math.isclose(f(), 2)", True),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3", True),
        ("def f(x): raise StopIteration", "assert all(map(f, [1]))", False),
        ("def f(): exit()", "try: f()\nexcept BaseException: pass", False),
        ("def f(): int('x')", "try: f(); assert False\nexcept ValueError: pass", True),
        ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]", True),
        ("def f(): yield 1", "assert list(f()) == [1]", True),
        ("from collections import Counter as f", "assert f('aa') == {'a': 2}", True),
        ("import numpy\nf = numpy.sum", "assert f([1, 2]) == 3", True),
        (
            "class N: pass\nf = lambda n: n.x.y",
            "n = N()\nn.x = N()\nn.x.y = 1\nassert f(n) == 1",
            True,
        ),
        ("def f(): return 1", "def test_f(): assert f() == 2", False),  # it never runs
    ],
)
def test_what_tests_and_programs_share(passes, program, test_code, expected):
    assert passes(program, {"test_code": test_code}) is expected


def test_a_method_that_takes_and_returns_the_prefixs_objects(passes):
    tests = {
        "import_prefix": "class Node:\n def __init__(self, v, n=0): self.val, self.next = v, n",
        "test_code": "def check(f):\n    assert f(head=Node(1, Node(2))).val == 2",
        "entry_point": "Solution().tail",
    }
    assert passes("class Solution:\n    def tail(self, head): return head.next", tests)
    assert not passes("class Solution:\n    def tail(self, head): return head", tests)


def test_call_cases_take_a_method_a_tuple_and_float_noise(passes):
    method = "class Solution:\n    def f(self, x: List[float]): return {}"
    cases = {"fn_name": "f", "inputs": [[[0.1, 0.2]]]}
    assert passes(method.format("tuple(x)"), cases | {"outputs": [[0.1, 0.2]]})
    assert passes(method.format("sum(x)"), cases | {"outputs": [0.3]})
    assert not passes(method.format("sum(x)"), cases | {"outputs": [0.31]})


@pytest.mark.parametrize(
    "program, output, expected",
    [
        ("print('1 2 ')\nprint()", "1 2", True),
        ("print(1, 2, sep='\\n')", "1 2", False),
        ("print(1 / 3)", "0.333333333", True),
        ("print(10**18 + 1)", str(10**18), False),
        ("print(1)\n2", "1", True),  # no echo
        ("1", "1", False),
        ("print(1)\n1 / 0", "1", False),
        ("print('x' * 10**5 + 'y' + 'x' * 10**5)", "x" * 10**5 + "y" + "x" * 10**5, True),
        ("print('x' * 10**5 + 'z' + 'x' * 10**5)", "x" * 10**5 + "y" + "x" * 10**5, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_how_output_is_compared(passes, program, output, expected):
    assert passes(program, {"inputs": [""], "outputs": [output]}) is expected


@pytest.mark.parametrize("tests", [None, [], {}, {"test_code": ""}, {"inputs": [], "outputs": []}])
def test_no_tests_is_no_pass(passes, tests):
    assert not passes("def double(x): return 2 * x", tests)


def test_the_last_whole_python_fence_is_the_answer(sandbox):
    right, wrong = (f"```python\ndef double(x): return {n} * x\n```\n" for n in (2, 3))
    replies = [
        wrong + right,
        right + "```output\n4\n```",
        right + wrong,
        right + "```python\nx",
        "",
    ]
    assert [passes_tests(reply, ASSERTS, sandbox.run) for reply in replies] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("name, step", [("HumanEval.jsonl.gz", 16), ("mbpp.jsonl", 100)])
def test_some_public_reference_solutions(public_data, passes, name, step):
    file = public_data / "problems" / name
    with (gzip.open if name.endswith(".gz") else open)(file, "rb") as lines:
        pairs = list(zip(map(json.loads, lines), load_problems(file), strict=True))
    for row, problem in pairs[::step]:
        assert passes(row.get("code") or row["canonical_solution"], problem.tests)
