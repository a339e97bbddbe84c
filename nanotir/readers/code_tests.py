"""Read a code problem's tests, in one of the forms that `passes_tests` takes."""

import base64
import json
import pickletools
import re
import zlib
from typing import Any

from .answers import is_list_of_texts
from .columns import GROUND_TRUTH, RawRow, as_text, get_field, lookup, parse_if_json
from .domains import data_source

_Tests = dict[str, Any]

_MAX_TEST_BYTES = 2**30  # of one problem, unpacked
_KEY_OF_TESTS = re.compile(r"""["'](inputs?|test_code|functional)["']: ?["'\[]""")


def read_tests(row: RawRow) -> _Tests | None:
    """Return a code problem's tests, or None for any other problem."""
    tests: _Tests
    if row.get("test_list"):  # MBPP
        if not isinstance(row["test_list"], list):
            raise ValueError("'test_list' must be a list of assertions.")
        lines = [*(row.get("test_imports") or ()), row.get("test_setup_code") or ""]
        lines += [str(assertion) for assertion in row["test_list"]]
        if row.get("test"):  # MBPP+ adds many more
            lines.append(row["test"])
        tests = {"test_code": "\n".join(lines)}
    elif row.get("test") and row.get("entry_point"):  # HumanEval
        tests = {
            "test_code": row["test"],
            "entry_point": row["entry_point"],
            "import_prefix": row.get("prompt") or "",  # its prompt has the imports
        }
    elif row.get("private_test_cases"):  # LiveCodeBench
        cases = _unpacked(row.get("public_test_cases") or []) + _unpacked(row["private_test_cases"])
        tests = _from_cases(cases, row)
    else:
        stored = _stored_tests(row)
        if stored is None:
            return None
        tests = _convert(parse_if_json(stored), row)
    _check(tests)
    return tests


def example_test(row: RawRow) -> str:
    """Return what to add to a question of MBPP, where only a test names the function."""
    if not row.get("test_list"):
        return ""
    return f"\nIt must pass tests like this one:\n{row['test_list'][0]}"


def starter_code(row: RawRow, question: str, tests: _Tests) -> str:
    """Return what to add to a question that does not name the function that its tests call."""
    name = tests.get("fn_name") or tests.get("entry_point")
    if not name or name in question or not row.get("starter_code"):
        return ""
    return f"\nStart from this code:\n{as_text(row['starter_code'])}"


def _unpacked(stored: Any) -> Any:
    """Read LiveCodeBench's tests: JSON, or base64 of zlib of a pickle that holds a JSON string."""
    if isinstance(cases := parse_if_json(stored), list):
        return cases
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(stored), _MAX_TEST_BYTES)
        # Loading a pickle could run code. Listing its contents cannot.
        (text,) = (value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))
        return json.loads(text)
    except (ValueError, zlib.error):
        raise ValueError("its tests are damaged, or over 1 GB. Get the file again.") from None


def _stored_tests(row: RawRow) -> Any:
    """Return the tests as the row holds them, or None. verl keeps them in place of an answer."""
    ground_truth = lookup(row, GROUND_TRUTH)
    is_code = "code" in data_source(row) or _KEY_OF_TESTS.search(str(ground_truth))
    if is_code and ground_truth is not None:
        return ground_truth
    return parse_if_json(get_field(row, "tests")) or None


def _convert(tests: Any, row: RawRow) -> Any:
    """Turn the layouts of rllm's sets into ours. Leave any other as it is."""
    if is_list_of_texts(tests) and all(line.startswith("assert") for line in tests):
        return {"test_code": "\n".join(tests)}
    if isinstance(tests, list):
        return _from_cases(tests, row)
    if not isinstance(tests, dict) or tests.get("inputs") or tests.get("test_code"):
        return tests
    if tests.get("functional"):  # LeetCode, whose signatures use List and Optional unimported
        return {"test_code": tests["functional"], "import_prefix": "from typing import *"}
    return {"inputs": tests.get("input"), "outputs": tests.get("output")}  # CodeContests


def _from_cases(cases: list[Any], row: RawRow) -> _Tests:
    """Turn [{"input": ..., "output": ...}, ...] into lists of inputs and outputs."""
    for case in cases:
        if not isinstance(case, dict) or case.get("input") is None or "output" not in case:
            raise ValueError("each of its tests needs an 'input' and an 'output'.")
    tests: _Tests = {
        "inputs": [case["input"] for case in cases],
        "outputs": [case["output"] for case in cases],
    }

    names = {_function_name(case, row) for case in cases}
    if len(names) > 1:
        raise ValueError("its tests must all call one function, or all give standard input.")
    if any(names):
        tests["fn_name"] = names.pop()
    return tests


def _function_name(case: dict[str, Any], row: RawRow) -> str | None:
    """Return the function that a case calls, or None if its input goes to standard input."""
    name = case.get("fn_name") or lookup(case, "metadata.func_name")
    is_call = case.get("testtype") == "functional" or case.get("type") == "function_call"
    if is_call and not name:
        name = lookup(row, "metadata.func_name")  # LiveCodeBench
        if not name:
            raise ValueError("its tests call a function, but name none. Add 'fn_name' to each.")
    return name or None


def _check(tests: Any) -> None:
    """Raise a ValueError for tests that could not be run."""
    if not isinstance(tests, dict) or not (tests.get("inputs") or tests.get("test_code")):
        raise ValueError("a code problem's tests need 'inputs' and 'outputs', or 'test_code'.")
    inputs = tests.get("inputs") or []
    outputs = tests.get("outputs") or []
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise ValueError("its tests need one of 'outputs' for each of 'inputs', in two lists.")
    for name in ("test_code", "entry_point", "import_prefix", "fn_name"):
        if not isinstance(tests.get(name) or "", str):
            raise ValueError(f"the {name!r} of its tests must be text.")
