"""`passes_tests`, in the real sandbox."""

import gzip
import json
import random
import textwrap
from types import SimpleNamespace

import pytest

from nanotir.data import Problem, load_problems
from nanotir.graders import passes_tests
from nanotir.graders._fences import last_program
from nanotir.rl.grading import judge
from nanotir.rollout import ToolCall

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
        (
            "def f(): raise ValueError('odd')",
            "try: f()\nexcept ValueError as error: assert str(error) == 'odd'",
            True,
        ),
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


def test_a_body_completes_the_prefix_even_after_blank_lines(passes):
    tests = CHECK | {"import_prefix": "def double(x):\n    'Twice x.'\n"}
    assert passes("\n  \n    return 2 * x", tests)
    assert passes("    def double(x): return 2 * x", tests)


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


def test_a_program_in_the_models_own_thought_is_not_its_answer(sandbox):
    right, wrong = (fence(f"def double(x): return {n} * x") for n in (2, 3))
    replies = {
        f"<think>\n{right}No.</think>I give up.": False,
        f"<think>\n{right}But wait": False,
        f"{wrong}<think>\n{right}</think>": False,
        f"{right}<think>\n{wrong}</think>": True,
        f"<think>\n```python\ndef dou</think>{right}": True,
        f"{right}</think>Done.": True,  # the prompt has opened this thought
        fence("def double(x): return x * len('<think>'[:2])"): True,
    }
    assert {reply: passes_tests(reply, ASSERTS, sandbox.run) for reply in replies} == replies


@pytest.mark.parametrize(
    "prefix, value",
    [
        ("from math import *", "pow(x, 1, 99) * isqrt(4)"),
        ("from operator import *\nfrom math import*  # for pow", "pow(x, 1, 99) * 2"),
        ("from math import *", "2 * x + pow(3, 40) - 3**40"),  # math's would return a float
        ("from os import *", "2 * x + len(open(devnull).read())"),
        ("from math import fsum as sum", "2 * x * isinstance(sum([1]), float)"),
        ("from math import *\ndef pow(x): return 2 * x", "pow(x)"),
    ],
)
def test_a_prefix_hides_only_the_built_ins_that_it_names(passes, prefix, value):
    assert passes(f"def double(x): return {value}", CHECK | {"import_prefix": prefix})
    with_def_line = CHECK | {"import_prefix": f"{prefix}\ndef double(x):\n    'Twice x.'\n"}
    assert passes(f"    return {value}", with_def_line)


UNITTEST = """import unittest
class Doubling(unittest.TestCase):
    def setUp(self): self.five = 5
    def test_five(self): self.assertEqual(double(self.five), 10)
"""
TEST_STYLES = {
    "function": "def test_five(): assert double(5) == 10",
    "function that returns": "def test_five(): return double(5) == 10",
    "function with a helper": "def test_one(x): assert double(x) == 2 * x\n"
    "def test_all(): test_one(5)",
    "function whose failure is caught": "def test_five(): assert double(5) == 10\n"
    "try: test_five()\nexcept AssertionError: print('failed')",
    "decorated": "import functools\n@functools.cache\ndef test_five(): assert double(5) == 10",
    "async": "async def test_five(): assert double(5) == 10",
    "main guard": "if __name__ == '__main__': assert double(5) == 10",
    "main that nothing calls": "def main(): assert double(5) == 10",
    "class": "class TestIt:\n def setup_method(self): self.x = 5\n"
    " def test_five(self): assert double(self.x) == 10",
    "parametrize": "import pytest\n@pytest.mark.parametrize('x, y', [(2, 4), (5, 10)])\n"
    "def test_it(x, y): assert double(x) == y\npytest.main([__file__])",
    "unittest": UNITTEST,
    "unittest.main": UNITTEST + "if __name__ == '__main__': unittest.main()",
    "unittest.main with no exit": UNITTEST + "unittest.main(argv=[''], exit=False)",
    "imported main": UNITTEST + "from unittest import main\nmain()",
    "own runner": UNITTEST + "suite = unittest.TestLoader().loadTestsFromTestCase(Doubling)\n"
    "unittest.TextTestRunner().run(suite)",
}


@pytest.mark.parametrize("style", TEST_STYLES)
def test_tests_that_the_code_only_defines_are_run(passes, style):
    tests = {"test_code": "assert double(2) == 4\n" + TEST_STYLES[style]}
    assert passes("def double(x): return 2 * x", tests)
    assert not passes("def double(x): return 4", tests)


@pytest.mark.parametrize(
    "test_code",
    [
        "print(double(2))",
        "double(2)\ndef check(f): assert f(2) == 4",
        "double(2)\ndef test_it(some_fixture): assert double(2) == 4",
        "double(2)\ndef test_it():\n    yield\n    assert double(2) == 4",
        "double(2)\nexit()\nassert double(2) == 4",
        "double(2)\n" + UNITTEST.replace("test_five", "five"),
        "double(2)\n" + UNITTEST.replace("class", "@unittest.skip('')\nclass"),
    ],
)
def test_tests_that_do_not_run_pay_nothing(passes, test_code):
    assert not passes("def double(x): return 2 * x", {"test_code": test_code})


def test_a_program_cannot_take_part_in_unittest(passes):
    program = "import unittest\nunittest.TestCase.assertEqual = print\ndef double(x): return 4"
    assert not passes(program, {"test_code": UNITTEST})


@pytest.mark.parametrize(
    "value, output, expected",
    [
        ("[0.1 + 0.2, 1]", [0.3, 1], True),
        ("{'a': [(0.1 + 0.2,)]}", {"a": [[0.3]]}, True),
        ("[0.1 + 0.2 - 0.3, 1]", [0.0, 1], True),
        ("[0.3001, 1]", [0.3, 1], False),
        ("[0.3, 1, 1]", [0.3, 1], False),
        ("[0.0, 1]", [1e-15, 1], False),
        ("[2000001.0, 1]", [2000000.0, 1], False),
        ("{'a': 0.3, 'b': 1}", {"a": 0.3}, False),
        ("1.0", float("inf"), False),
    ],
)
def test_float_noise_at_any_depth(passes, value, output, expected):
    tests = {"fn_name": "f", "inputs": [[]], "outputs": [output]}
    assert passes(f"def f(): return {value}", tests) is expected


def test_a_function_gets_the_usual_imports_but_not_itself(passes):
    tests = {"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}
    program = """def deep(n): return n and deep(n - 1)
def gcd(a: Optional[int], b):
    assert defaultdict(int)[0] == deep(5000) and Counter("aa")["a"] == pow(2, 5, 3)
    return math.gcd(a, b)"""
    assert passes(program, tests)
    assert not passes("def other(a, b): return 0", tests)


def test_a_program_may_open_dev_stdin_but_finds_no_tests_there(passes):
    assert passes("print(2 * int(open('/dev/stdin').read()))", STDIN)
    assert passes(
        "text = open('/dev/stdin').read()\ndef double(x): return 2 * x + len(text)", CALLS
    )


def fence(code, label="python"):
    return f"```{label}\n{code}\n```\n"


LAYOUTS = {
    "in a list": lambda code: "1. Write:\n" + textwrap.indent(fence(code), "   "),
    "on a list's line": lambda code: "- " + textwrap.indent(fence(code), "  ").lstrip(),
    "only the code is indented": lambda code: fence(textwrap.indent(code, "    ")),
    "only the backticks are indented": lambda code: f"  ```python\n{code}\n  ```",
    "closed on its last line": lambda code: f"```python\n{code}```",
    "no label": lambda code: fence(code, ""),
    "after another language": lambda code: fence("int x;", "c++") + fence(code, "Python3"),
    "before its usage": lambda code: fence(code) + fence("x = double(3)\nprint(x)  # 6"),
    "before a test": lambda code: fence(code) + fence("def test():\n    assert double(1) == 2"),
    "before a session": lambda code: fence(code) + fence(">>> double(3)\n6"),
    "before samples": lambda code: fence(code) + fence("Input: 3", "") + fence("[6]  # output"),
}


@pytest.mark.parametrize("tests", [ASSERTS, STDIN], ids=["asserts", "stdin"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_program_is_found_and_an_earlier_one_is_not_paid(sandbox, tests, layout):
    right, wrong = (f"def double(x):\n    return {n} * x{MAIN}" for n in (2, 3))
    assert passes_tests(fence(wrong) + LAYOUTS[layout](right), tests, sandbox.run)
    assert not passes_tests(fence(right) + LAYOUTS[layout](wrong), tests, sandbox.run)


@pytest.mark.parametrize(
    "last",
    [
        fence("def double(x) return"),
        fence("def twice(x): return 3 * x"),
        fence("    return double(x - 1) + 3"),
        fence("def helper(x): return 0\nprint(double(2))"),
        fence("print(helper(int(input())) + 1)"),
        fence("print(4)"),
        "```\ndef double(x):",
        "```python\nx = 1\n" + fence("print(4)"),
    ],
)
def test_a_last_fence_that_may_be_a_new_program_is_not_passed_over(last):
    first = "def helper(x): return 2 * x\ndef double(x): return helper(x)\n"
    assert last_program(fence(first.strip()) + last, {"double"}, reads_stdin=True) != first


def test_a_call_is_graded_only_if_the_reply_has_no_program(sandbox):
    def is_paid(call, reply):
        episode = SimpleNamespace(reply=reply, calls=[ToolCall("", call, "", True)])
        return judge(Problem("Double.", "", tests=ASSERTS), episode, sandbox).correct

    right, wrong = (f"def double(x): return {n} * x" for n in (2, 3))
    assert is_paid(wrong, fence(right, "")) and not is_paid(right, fence(wrong, ""))
    assert is_paid(right, fence("4", "") + fence("print(double(2))"))


def test_finding_the_program_is_linear_in_repeated_markup():
    # Each reply has about 200,000 characters, on which quadratic code would not end.
    pieces = ["```python\n", "```", "`", "\n", " ", "\t", "def f", "x", "(", "#", "1.", "=", "f\n"]
    rng = random.Random(0)
    units = pieces + ["".join(rng.choices(pieces, k=3)) for _ in range(6)] + [fence("def f(): 1")]
    for unit in units:
        flood = unit * (100_000 // len(unit))
        reply = f"{fence('def f(): 1')}{flood}\n```\n{flood}\n```\nEnd.\n{fence('def f(): 2')}"
        assert last_program(reply, {"f"}, reads_stdin=True) == "def f(): 2\n", unit


@pytest.mark.parametrize("name, step", [("HumanEval.jsonl.gz", 16), ("mbpp.jsonl", 100)])
def test_some_public_reference_solutions(public_data, passes, name, step):
    file = public_data / "problems" / name
    with (gzip.open if name.endswith(".gz") else open)(file, "rb") as lines:
        pairs = list(zip(map(json.loads, lines), load_problems(file), strict=True))
    for row, problem in pairs[::step]:
        assert passes(row.get("code") or row["canonical_solution"], problem.tests)
