"""programs.py: does the reply's last program pass the tests?"""

import builtins
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._fences import defined_names, is_indented, last_program, unindent

_Run = Callable[..., Any]
_Case = tuple[Any, Any]  # an input, and the output that is expected

_HARNESS = Path(__file__).with_name("_harness.py")
_MAX_OUTPUT_BYTES = 1 << 26
_NUMBER = re.compile(r"-?\d{1,99}(\.\d{1,99})?(e-?\d\d?)?")  # 12, -0.5 or 1.5e-07

_CALLED_NAME = re.compile(r"(?<![\w.])(\w++)\(")  # `f` in "f(2)", but not in "x.f(2)"

# With "fn_name", LiveCodeBench's judge, and so DemyAgent's, imports these modules and all of their
# names. Later names win, so `Counter` is that of collections.
_SUPPLIED_MODULES = (
    "typing string re datetime collections heapq bisect copy math random statistics itertools "
    "functools operator io sys json builtins"
).split()

# Test code for `cases`, a list of arguments with their results. These have been through JSON,
# which has no tuples, and only strings as keys.
_CHECK_CASES = """
import math

def same(value, expected):
    if isinstance(value, list | tuple) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(same, value, expected))
    if isinstance(value, dict) and isinstance(expected, dict):
        value = {str(key): item for key, item in value.items()}
        if value.keys() != expected.keys():
            return False
        return all(same(value[key], expected[key]) for key in expected)
    if isinstance(value, float) and isinstance(expected, float):
        if abs(expected) < 1e12 and abs(value - expected) >= 0.5:  # 2000001.0 is not 2000000.0
            return False
        noise = 1e-12 if expected == 0 else 0
        return math.isclose(value, expected, rel_tol=1e-6, abs_tol=noise)
    return value == expected

def check(candidate):
    # APPS wraps each result in a list. A real result may look the same, so both are accepted.
    is_wrapped = all(isinstance(expected, list) and len(expected) == 1 for _, expected in cases)
    for arguments, expected in cases:
        value = candidate(*arguments)
        assert same(value, expected) or (is_wrapped and same(value, expected[0]))
"""


def passes_tests(response: str, tests: Any, run: Callable[..., Any]) -> bool:
    """Say whether the reply's last program passes every test.

    `run` is sandbox.py's `run_python`. `tests` takes one of three forms:

    {"inputs": [...], "outputs": [...]}    stdin and stdout; each case is one call of `run`
    the same with "fn_name"                arguments and results of a function, or Solution's method
    {"test_code": "assert f(1) == 2"}      if there is an "entry_point", check(entry_point) is then
                                           called; an "import_prefix" comes before program and tests

    The test functions and unittest classes that a "test_code" defines are run too. Tests
    that cannot run, as for lack of a package, raise ValueError.
    """
    if not tests:
        return False
    if not isinstance(tests, dict) or not ("test_code" in tests or "outputs" in tests):
        raise ValueError("tests must have 'inputs' and 'outputs', or 'test_code'.")
    program = _find_program(response, tests)
    if program is None:
        return False

    if tests.get("test_code"):
        return _passes_test_code(program, tests, run)
    cases = list(zip(tests.get("inputs", ()), tests.get("outputs", ()), strict=True))
    if not cases:
        return False
    if tests.get("fn_name"):
        return _passes_test_code(program, _as_test_code(tests["fn_name"], cases), run)
    return _passes_stdin_cases(program, cases, run)


def _find_program(response: str, tests: dict[str, Any]) -> str | None:
    """Return the code that is to be tested, or None if the reply has none."""
    tested_names = _tested_names(tests)
    program = last_program(response, tested_names, reads_stdin=not tested_names)
    if program is None or not is_indented(program):
        return program
    # HumanEval's prefix ends in a `def` line, so there the body alone is an answer.
    defines_tested_name = bool(defined_names(program) & tested_names)
    is_body = tests.get("import_prefix") and not defines_tested_name
    return program if is_body else unindent(program)


def _tested_names(tests: dict[str, Any]) -> set[str]:
    """Return the names of the functions and classes that the tests expect a program to define."""
    test_code = tests.get("test_code")
    if not test_code:
        return {tests["fn_name"], "Solution"} if tests.get("fn_name") else set()
    if tests.get("entry_point"):  # such as "double" or "Solution().double"
        return set(re.findall(r"\w+", tests["entry_point"]))
    called = set(_CALLED_NAME.findall(test_code)) - defined_names(test_code)
    not_built_in = called - set(dir(builtins))
    return not_built_in or called  # if all are built in, the task is to write `sum`, say


# Tests of what a program prints.


def _passes_stdin_cases(program: str, cases: list[_Case], run: _Run) -> bool:
    """Run the program on each input, and say whether it always prints what is expected."""
    for stdin, expected in cases:
        result = run(program, stdin=_as_text(stdin), echo=False, max_output=_MAX_OUTPUT_BYTES)
        if not result.ok or not _same_output(result.stdout, _as_text(expected)):
            return False
    return True


def _as_text(value: Any) -> str:
    """Return a case's input or output as text. A list holds its lines."""
    if isinstance(value, list):
        return "".join(f"{line}\n" for line in value)
    return str(value)


def _same_output(printed: str, expected: str) -> bool:
    """Compare two outputs line by line and word by word, so that spacing does not count."""
    printed_lines = printed.strip().splitlines()
    expected_lines = expected.strip().splitlines()
    if len(printed_lines) != len(expected_lines):
        return False
    for printed_line, expected_line in zip(printed_lines, expected_lines, strict=True):
        printed_words = printed_line.split()
        expected_words = expected_line.split()
        if len(printed_words) != len(expected_words):
            return False
        if not all(map(_same_word, printed_words, expected_words)):
            return False
    return True


def _same_word(printed: str, expected: str) -> bool:
    """Compare two words exactly, or to six places where a decimal is expected."""
    if "." in expected and _NUMBER.fullmatch(printed) and _NUMBER.fullmatch(expected):
        gap = abs(float(printed) - float(expected))
        return gap <= 1e-6 * max(1, abs(float(expected)))
    return printed == expected


# Tests that call a program's functions.


def _passes_test_code(program: str, tests: dict[str, Any], run: _Run) -> bool:
    """Run the program and its tests through the harness, and say whether the tests passed."""
    prefix = tests.get("import_prefix") or ""
    script = _HARNESS.read_text("utf-8") + f"\n_run_tests({prefix!r}, {program!r})"
    # The tests go by stdin, so that the program's process can be forked before they are read.
    hidden_tests = json.dumps([tests["test_code"], tests.get("entry_point")])
    result = run(script, stdin=hidden_tests, echo=False, max_output=_MAX_OUTPUT_BYTES)
    last_line = result.stdout.rstrip().rpartition("\n")[2]
    if last_line.startswith("the tests cannot run"):
        raise ValueError(last_line)
    return bool(result.ok and result.stdout.endswith("all passed\n"))


def _as_test_code(name: str, cases: list[_Case]) -> dict[str, str]:
    """Turn the arguments and results of the function `name` into tests with "test_code"."""
    if all(isinstance(arguments, str) for arguments, _ in cases):
        cases = [_parse_case(arguments, expected) for arguments, expected in cases]
    cases_json = json.dumps(cases)
    return {
        "import_prefix": _supplied_imports(name),
        "test_code": f"import json\ncases = json.loads({cases_json!r})\n{_CHECK_CASES}",
        "entry_point": f"Solution().{name} if 'Solution' in globals() else globals()[{name!r}]",
    }


def _supplied_imports(name: str) -> str:
    """Return the imports that a program for the function `name` may take for granted."""
    lines = [f"from {module} import *" for module in _SUPPLIED_MODULES]
    lines += [f"import {module}" for module in _SUPPLIED_MODULES]
    lines.append(f"globals().pop({name!r}, None)")  # or math's `gcd` would solve the task of `gcd`
    return "\n".join(lines) + "\n"


def _parse_case(arguments: str, expected: str) -> _Case:
    """Read a case as LiveCodeBench writes it: in JSON, with an argument on each line."""
    return [json.loads(line) for line in arguments.splitlines()], json.loads(expected)
