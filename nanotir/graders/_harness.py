"""_harness.py: run test code against a program, inside the sandbox.

A program that shared a process with its tests could read them, end them early, or return an object
that equals everything. So it gets its own, and only plain data comes back from it. Any other
object stays there, and the tests hold a `_Remote` in its place.

    the tests' process  -- (function, arguments, keywords) ---->  the program's process
                        <-- (error, value, changed arguments) --

programs.py sends this file's text into the sandbox, followed by a call of `_run_tests`. So it may
import only the standard library, and nothing from `__future__`, which `exec` would pass on.
"""

import ast
import builtins
import contextlib
import ctypes
import functools
import importlib
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from types import CoroutineType, GeneratorType, ModuleType
from typing import IO, Any

_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

_PR_SET_DUMPABLE = 4
_RECURSION_LIMIT = 50_000  # as in LiveCodeBench's judge. Pickle, too, recurses along a linked list
_SCOPE = 0  # the number of the `_Remote` for the program's global variables
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)
_CAN_FAIL = re.compile(r"assert|raise|fail|exit")  # test code with none of these checks nothing
_STARTS_A_RUNNER = re.compile(r"((sys\.)?exit\()?(unittest|pytest)\.main\(")


def _run_tests(prefix: str, program: str) -> None:
    """Fork the program's process, run the tests on stdin, and print "all passed" if they did."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # no process may read our memory
    # A real module, so that pickle can find the prefix's classes in both processes.
    scope = vars(sys.modules.setdefault("solution", ModuleType("solution")))
    sys.setrecursionlimit(_RECURSION_LIMIT)
    with _blaming_the_tests():
        _run_prefix(prefix, scope)

    read_requests, write_requests = os.pipe()
    read_replies, write_replies = os.pipe()
    if os.fork() == 0:
        try:
            # The program must not read the tests on stdin, or print a verdict of its own.
            for descriptor in (0, 1, 2, write_requests, read_replies):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            if re.match(r"\s*[ \t]\S", program):  # a body, whose `def` line ends the prefix
                _run_prefix(prefix + program, scope)
            else:
                exec(program, scope)
            _kept[_SCOPE] = scope
            with open(read_requests, "rb") as requests, open(write_replies, "wb") as replies:
                _answer_requests(requests, replies)
        finally:
            os._exit(0)

    os.close(read_requests)
    os.close(write_replies)
    with open(write_requests, "wb") as requests, open(read_replies, "rb") as replies:
        connection = _Connection(requests, replies)
        test_code, entry_point = json.load(sys.stdin)
        with _blaming_the_tests():
            scope.update(_names_for_tests(test_code, entry_point, set(scope), connection))
            ran_to_the_end = _run_test_code(test_code, entry_point, scope, connection)

    # Tests that never call the program, or that cannot fail, prove nothing.
    if not (ran_to_the_end and connection.has_called and _CAN_FAIL.search(prefix + test_code)):
        sys.exit(1)
    print("all passed")


def _run_prefix(prefix: str, scope: dict[str, Any]) -> None:
    """Run a prefix, and take back each name with which its `import *` has hidden a built-in.

    LeetCode's prefix has `from math import *`, and math's `pow` refuses pow(a, b, modulus).
    """
    code = compile(prefix, "<prefix>", "exec")
    exec(code, scope)
    for name in dir(builtins):
        if name not in code.co_names and not name.startswith("_"):  # the prefix does not name it
            scope.pop(name, None)


@contextlib.contextmanager
def _blaming_the_tests() -> Iterator[None]:
    """Print a note if the tests do not compile or lack a package, since no program could pass."""
    try:
        yield
    except (ImportError, SyntaxError) as error:
        # An error that has come from the program's process has only its message.
        if getattr(error, "name", None) or getattr(error, "lineno", None):
            print(f"\nthe tests cannot run: {error}")
        raise


# Finding and running the tests. A test that fails raises an error, which ends the process.


def _run_test_code(
    test_code: str, entry_point: str | None, scope: dict[str, Any], connection: "_Connection"
) -> bool:
    """Run the code as a script, then the tests that it defines. Say whether none was left out."""
    tree = ast.parse(test_code)
    for node in ast.walk(tree):  # drop `unittest.main()` and the like, since we run the tests
        if isinstance(node, ast.Expr) and _STARTS_A_RUNNER.match(ast.unparse(node)):
            node.value = ast.copy_location(ast.Constant(None), node)

    scope["__name__"] = "__main__"
    sys.modules["__main__"] = sys.modules["solution"]  # unittest looks there for `setUpModule`
    before = dict(scope)
    exited = False
    try:
        exec(compile(tree, "<tests>", "exec"), scope)
    except SystemExit as stop:  # as after a run of unittest
        if stop.code:
            raise
        exited = True
    defined = {name: value for name, value in scope.items() if value is not before.get(name)}

    if entry_point and "def check(" in test_code:
        defined.pop("check")(connection.ask(eval, entry_point, connection.scope))
    tests = _collect_tests(defined, tree)
    for test in tests:
        test()
    return bool(tests) or not exited


def _collect_tests(defined: dict[str, Any], tree: ast.Module) -> list[Callable[[], None]]:
    """Return a callable for each test among the functions and classes that the tests define."""
    used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    functions = {node.name: node for node in ast.walk(tree) if isinstance(node, _FunctionNode)}
    unittest = sys.modules.get("unittest")
    tests: list[Callable[[], None]] = []
    test_cases = []
    for name, value in defined.items():
        if name in functions:
            if _is_test(functions[name], is_used=name in used_names):
                tests.append(functools.partial(_run_function, value))
        elif not isinstance(value, type) or value.__module__ != "__main__":  # it was imported
            continue
        elif unittest and issubclass(value, unittest.TestCase):
            test_cases.append(value)
        elif name.startswith("Test"):
            for method in dir(value):
                if method.startswith("test") and callable(getattr(value, method)):
                    tests.append(functools.partial(_run_method, value, method))
    if test_cases:
        tests.append(functools.partial(_run_test_cases, test_cases))
    return tests


def _is_test(function: _FunctionNode, is_used: bool) -> bool:
    """Say whether a function is a test for us to run, and not a helper of the other tests."""
    needs_arguments = len(function.args.args) > len(function.args.defaults)
    if function.name.startswith("test"):
        return not (is_used and needs_arguments)
    if is_used:
        return False
    if needs_arguments:  # nothing calls `check(candidate)`, so it fails for lack of its argument
        return function.name == "check"
    return "assert" in ast.unparse(function)  # such as a `main` that nothing calls


def _run_function(function: Callable[..., Any]) -> None:
    """Run a test function, once for each case if it has pytest's `parametrize`."""
    for arguments in _parametrized_cases(function):
        result = function(**arguments)
        if isinstance(result, CoroutineType):
            result = importlib.import_module("asyncio").run(result)
        if result is False or isinstance(result, GeneratorType):  # a generator's body has not run
            raise AssertionError(function.__name__)


def _parametrized_cases(function: Callable[..., Any]) -> list[dict[str, Any]]:
    """Return the arguments of each run of a test function. A plain one has one run, with none."""
    cases: list[dict[str, Any]] = [{}]
    for mark in getattr(function, "pytestmark", []):
        if mark.name != "parametrize":
            continue
        names, rows = mark.args
        if isinstance(names, str):
            names = re.findall(r"\w+", names)
            if len(names) == 1:
                rows = [[row] for row in rows]
        new_cases = [dict(zip(names, row, strict=True)) for row in rows]
        cases = [case | new_case for case in cases for new_case in new_cases]
    assert cases
    return cases


def _run_method(test_class: type, name: str) -> None:
    """Run one test of a pytest-style class on a new instance, after its `setup_method`."""
    instance = test_class()
    method = getattr(instance, name)
    set_up = getattr(instance, "setup_method", None)
    if set_up and set_up.__code__.co_argcount == 1:
        set_up()
    elif set_up:
        set_up(method)
    _run_function(method)


def _run_test_cases(classes: list[type]) -> None:
    """Run unittest's classes. At least one test must run, and none may fail."""
    unittest = sys.modules["unittest"]
    suites = map(unittest.TestLoader().loadTestsFromTestCase, classes)
    result = unittest.TestResult()
    unittest.TestSuite(suites).run(result)
    assert result.wasSuccessful() and result.testsRun > len(result.skipped)


# The tests' process.


class _Connection:
    """The pipes through which the tests' process talks to the program's process."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests = requests
        self._replies = replies
        self._remotes: dict[int, _Remote] = {}
        self.scope = self.remote(_SCOPE)
        self.has_called = False

    def ask(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function in the program's process. Return its result, or raise its error."""
        _RequestWriter(self._requests).dump((function, arguments, keywords))
        self._requests.flush()
        try:
            error, value, changed_arguments = _ReplyReader(self._replies, self).load()
        except BaseException:  # the program has ended, or sent nonsense; no test may catch that
            os._exit(1)

        if isinstance(function, _Remote):
            self.has_called = True
            for argument, changed in zip(arguments, changed_arguments, strict=True):
                if type(argument) is list and type(changed) is list:  # as by an in-place sort
                    argument[:] = changed
        if error:
            raise _exception_named(*error)
        return value

    def remote(self, number: int) -> "_Remote":
        """Return the one stand-in for the program's object with this number."""
        return self._remotes.setdefault(number, _Remote(self, number))


class _Remote:
    """A proxy for an object in the program's process.

    It equals only itself, and supports no arithmetic, so the program cannot fake a result with it.
    """

    def __init__(self, connection: _Connection, number: int) -> None:
        vars(self).update(_ask=connection.ask, _number=number)  # `__setattr__` would send them

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._ask(self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or it could pose as an array, say
            raise AttributeError(name)
        return self._ask(getattr, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask(setattr, self, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ask(list, self))

    def __bool__(self) -> bool:
        return self._ask(bool, self) is True


class _RequestWriter(pickle.Pickler):
    """Writes a `_Remote` as its number."""

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, _Remote):
            return value._number
        return None


class _ReplyReader(pickle.Unpickler):
    """Reads plain data, and a `_Remote` for each object that stayed with the program."""

    def __init__(self, replies: IO[bytes], connection: _Connection) -> None:
        super().__init__(replies)
        self._connection = connection

    def persistent_load(self, number: int) -> _Remote:
        return self._connection.remote(number)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("builtins", "complex"):  # any other could run the program's code
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return complex


def _exception_named(name: str, message: str) -> Exception:
    """Rebuild the program's error as the built-in exception of that name, or as `Exception`."""
    if name == "StopIteration":  # it would end a test's loop early
        return Exception()
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        return kind(message)
    return Exception(message)


def _names_for_tests(
    test_code: str, entry_point: str | None, prefix_names: set[str], connection: _Connection
) -> dict[str, Any]:
    """Return values for the names that the tests use and the prefix does not define.

    The program supplies what the tests lack, but may not swap `abs` or `math` for its own.
    """
    used = set()
    used_before_a_dot = set()
    for node in ast.walk(ast.parse(test_code)):
        if isinstance(node, ast.Name):
            used.add(node.id)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            used_before_a_dot.add(node.value.id)

    importable = sys.stdlib_module_names - {"this", "antigravity"}  # these two act on import
    modules = (used_before_a_dot & importable) - prefix_names

    program_names = set(connection.ask(list, connection.scope))
    offered = (used & program_names) - modules
    wanted = offered - prefix_names - set(dir(builtins))
    if not wanted and not entry_point:  # then the task is to write a function called `sum`, say
        wanted = offered
    if entry_point and entry_point in used:
        wanted.add(entry_point)

    values = {name: connection.ask(eval, name, connection.scope) for name in wanted}
    for name in modules:
        values[name] = importlib.import_module(name)
    return values


# The program's process.

_kept: dict[int, Any] = {}  # the objects that the tests hold a `_Remote` for, by its number


def _answer_requests(requests: Any, replies: IO[bytes]) -> None:
    """Make each call that the tests ask for and send back its result, until the pipe closes."""
    while requests.peek():
        function, arguments, keywords = _RequestReader(requests).load()
        error = None
        value = None
        try:
            value = function(*arguments, **keywords)
        except Exception as raised:
            error = (_builtin_name(raised), str(raised))

        changed_arguments = []
        for argument in arguments:
            changed_arguments.append(_as_plain(argument) if type(argument) is list else None)
        _ReplyWriter(replies).dump((error, _as_plain(value), changed_arguments))
        replies.flush()


class _RequestReader(pickle.Unpickler):
    """Reads the number of a `_Remote` as the object that it stands for."""

    def persistent_load(self, number: int) -> Any:
        return _kept[number]


class _ReplyWriter(pickle.Pickler):
    """Writes plain data as it is. It keeps any other object, and writes a number for it."""

    def persistent_id(self, value: Any) -> int | None:
        if value is None or type(value) in _PLAIN_TYPES:
            return None
        if value is complex:  # pickle writes a complex number as a call of this class
            return None
        _kept[id(value)] = value
        return id(value)


def _builtin_name(error: Exception) -> str:
    """Return the name of the error's nearest built-in class, which the tests' process knows too."""
    builtin_classes = [kind for kind in type(error).__mro__ if kind.__module__ == "builtins"]
    return builtin_classes[0].__name__


def _as_plain(value: Any) -> Any:
    """Turn a Counter into a dict, a numpy integer into an int, and so on. Leave other objects."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {_as_plain(key): _as_plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(_as_plain, value))
    return value
