"""programs.py: does the reply's last program pass the tests?"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

_Run = Callable[..., Any]
_Case = tuple[Any, Any]  # an input, and the output that is expected

_HARNESS = Path(__file__).with_name("_harness.py")
_MAX_OUTPUT_BYTES = 1 << 26
_NUMBER = re.compile(r"-?\d{1,99}(\.\d{1,99})?(e-?\d\d?)?")  # 12, -0.5 or 1.5e-07

# Test code for `cases`, a list of arguments with the results that are accepted for them.
# The cases have been through JSON, so `listed` gives the function's result the same form.
_CHECK_CASES = """
def listed(value):
    if isinstance(value, dict):
        return {str(key): listed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [listed(item) for item in value]
    return value

def check(candidate):
    for arguments, accepted in cases:
        value = listed(candidate(*arguments))
        if value not in accepted:
            assert isinstance(value, float)
            floats = [item for item in accepted if isinstance(item, float)]
            assert any(abs(value - item) <= 1e-6 * abs(item) for item in floats)
"""


def passes_tests(response: str, tests: Any, run: Callable[..., Any]) -> bool:
    """Say whether the reply's last python fence passes every test.

    `run` is sandbox.py's `run_python`. `tests` takes one of three forms:

    {"inputs": [...], "outputs": [...]}    stdin and stdout; each case is one call of `run`
    the same with "fn_name"                arguments and results of a function, or Solution's method
    {"test_code": "assert f(1) == 2"}      if there is an "entry_point", check(entry_point) is then
                                           called; an "import_prefix" comes before program and tests
    """
    if not tests:
        return False
    if not isinstance(tests, dict) or not ("test_code" in tests or "outputs" in tests):
        raise ValueError("tests must have 'inputs' and 'outputs', or 'test_code'.")
    program = _last_program(response)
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


def _last_program(response: str) -> str | None:
    """Return the code in the last python fence, or None if that is missing or unfinished.

    A fence that names no language counts only if no program came before it.
    """
    program = None
    language = None  # of the fence that is open
    lines: list[str] = []
    for line in response.replace("\r\n", "\n").split("\n"):
        if language is None:
            opening = re.search(r"```(\w*) *$", line)
            if opening:
                language = opening[1].lower()
                lines = []
        elif line.strip().startswith("```"):
            is_python = language in ("python", "python3", "py")
            if is_python or (language == "" and program is None):
                program = "\n".join(lines) + "\n"
            language = None
        else:
            lines.append(line)
    if language is not None and language.startswith("py"):
        return None
    return program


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
    """Compare two outputs line by line and word by word."""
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
    """Send the harness into the sandbox with the program, and say whether the tests passed."""
    prefix = tests.get("import_prefix") or ""
    script = _HARNESS.read_text("utf-8") + f"\n_run_tests({prefix!r}, {program!r})"
    # The tests go by stdin, so that the program's process can be forked before they are read.
    hidden_tests = json.dumps([tests["test_code"], tests.get("entry_point")])
    result = run(script, stdin=hidden_tests, echo=False, max_output=_MAX_OUTPUT_BYTES)
    return bool(result.ok and result.stdout.endswith("all passed\n"))


def _as_test_code(name: str, cases: list[_Case]) -> dict[str, str]:
    """Turn the arguments and results of the function `name` into tests with "test_code"."""
    if all(isinstance(arguments, str) for arguments, _ in cases):
        cases = [_parse_case(arguments, expected) for arguments, expected in cases]

    # APPS wraps each result in a list. A real result may look the same, so both are accepted.
    is_wrapped = all(isinstance(expected, list) and len(expected) == 1 for _, expected in cases)
    accepted_cases = []
    for arguments, expected in cases:
        accepted = [expected]
        if is_wrapped:
            accepted.append(expected[0])
        accepted_cases.append((arguments, accepted))

    cases_json = json.dumps(accepted_cases)
    return {
        "import_prefix": "from typing import *",
        "test_code": f"import json\ncases = json.loads({cases_json!r})\n{_CHECK_CASES}",
        "entry_point": f"Solution().{name} if 'Solution' in globals() else {name}",
    }


def _parse_case(arguments: str, expected: str) -> _Case:
    """Read a case as LiveCodeBench writes it: in JSON, with an argument on each line."""
    return [json.loads(line) for line in arguments.splitlines()], json.loads(expected)
