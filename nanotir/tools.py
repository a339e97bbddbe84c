'''Your own functions as tools, which the model may call beside Python.

A tool is a plain function with type hints and a Google-style docstring:

    def price(item: str) -> int:
        """Look up what an item costs.

        Args:
            item: The item's name.
        """
        return PRICES[item]

`--tools shop.py:price` offers it. The model is shown a JSON schema made from the hints and the
docstring, and its arguments are checked against that schema. Whatever goes wrong in a call comes
back as text, as it does from the sandbox.

A tool is your code, and it runs OUTSIDE the sandbox: in this process, with your files and your
network, on arguments that the model chose. Each call has a thread, so many can run at once.
'''

import asyncio
import ctypes
import inspect
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from threading import TIMEOUT_MAX, Thread
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

from jsonschema import Draft202012Validator, validators
from transformers.utils import get_json_schema

from nanotir.chat import PYTHON
from nanotir.sandbox import Result
from nanotir.user_code import load_function, tool_name

_Function = Callable[..., Any]
_JSON_TYPES = (str, int, float, bool, list, tuple, dict, type(None), Any)


class Toolbox:
    """The named tools. A call may take `timeout` seconds, and `max_output` bytes of it are kept."""

    def __init__(
        self,
        functions: dict[str, _Function] | None = None,  # by the name that the model calls
        timeout: float = 10.0,
        max_output: int = 4096,
    ) -> None:
        self._functions = dict(functions or {})
        self._schemas = {name: _schema(name, tool) for name, tool in self._functions.items()}
        self._timeout = min(timeout, TIMEOUT_MAX)
        self._max_output = max_output

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """What the model is told of each tool."""
        return list(self._schemas.values())

    def submit(self, name: str, arguments: dict[str, Any]) -> Future[Result]:
        """Start a call and return at once. The future holds a Result even if the call fails."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        # A pool would not do: hung tools would fill it, and Python waits for a pool at exit.
        waiter = Thread(target=lambda: future.set_result(self._run(name, arguments)), daemon=True)
        try:
            waiter.start()
        except RuntimeError as error:  # the system has no more threads
            future.set_result(self._failure(_describe(error)))
        return future

    def _run(self, name: str, arguments: dict[str, Any]) -> Result:
        """Make the call in a thread of its own, and wait for it until the timeout."""
        results: list[Result] = []
        worker = Thread(target=lambda: results.append(self._call(name, arguments)), daemon=True)
        try:
            worker.start()
        except RuntimeError as error:
            return self._failure(_describe(error))
        worker.join(self._timeout)
        if results:
            return results[0]
        _interrupt(worker)
        message = f"TimeoutError: {name} ran for more than {self._timeout:g} seconds\n"
        return Result(stdout="", stderr=message, ok=False, timed_out=True)

    def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        """Check the arguments, call the function, and turn its value or its error into text."""
        try:
            if name not in self._functions:
                return self._failure(f"Unknown tool {name!r}. The named tools are {self.names}")
            if mistakes := _mistakes(arguments, self._schemas[name]):
                return self._failure(f"Bad arguments for {name}: {'; '.join(mistakes)}")
            value = self._functions[name](**deepcopy(arguments))  # the episode keeps the originals
            if inspect.isawaitable(value):
                value = asyncio.run(_await(value, 2 * self._timeout))
            return Result(stdout=self._cut(str(value)), stderr="", ok=True, timed_out=False)
        except BaseException as error:  # sys.exit() too
            return self._failure(_describe(error))

    def _failure(self, message: str) -> Result:
        return Result(stdout="", stderr=self._cut(message), ok=False, timed_out=False)

    def _cut(self, text: str) -> str:
        """Keep the two ends of a long text, as the sandbox does."""
        data = text.encode(errors="replace")  # no tokenizer takes a lone surrogate
        if len(data) > self._max_output:
            half = self._max_output // 2
            data = data[:half] + b"\n... output cut ...\n" + data[len(data) - half :]
        return data.decode(errors="replace")


def load_tools(
    entries: Sequence[str | _Function], *, timeout: float = 10.0, max_output: int = 4096
) -> Toolbox:
    """Load the tools that --tools names, or refuse one that no model could call."""
    functions = {}
    for tool in entries:
        entry = tool_name(tool)
        function = load_function("--tools", entry)
        _, _, name = entry.rpartition(":")
        if name in functions or name == PYTHON:
            raise ValueError(f"--tools {entry}: there is a tool named {name} already. Rename it.")
        functions[name] = function
    return Toolbox(functions, timeout, max_output)


# One call.


def _mistakes(arguments: dict[str, Any], schema: dict[str, Any]) -> list[str]:
    """List the arguments that are missing, extra or of the wrong type."""
    parameters = schema["function"]["parameters"] | {"additionalProperties": False}
    mistakes = []
    for error in _Validator(parameters).iter_errors(arguments):
        if error.instance is None and error.schema.get("nullable"):
            continue  # this is how transformers writes `int | None`, and jsonschema ignores it
        if error.path:
            mistakes.append(f"{error.json_path.removeprefix('$.')}: {error.message}")
        else:
            mistakes.append(error.message)
    return mistakes


# JSON Schema counts 2.0 as an integer, but a function that asks for an int cannot index with it.
_Validator = validators.extend(
    Draft202012Validator,
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine(
        "integer", lambda _, value: type(value) is int
    ),
)


async def _await(value: Awaitable[Any], limit: float) -> Any:
    """Wait for an async tool. `_interrupt` cannot wake it, so it is cancelled after `limit`."""
    return await asyncio.wait_for(value, limit)


def _describe(error: BaseException) -> str:
    """Give an error's type and message, as the last line of a traceback does."""
    return "".join(traceback.format_exception_only(error))


def _interrupt(thread: Thread) -> None:
    """Raise SystemExit in a thread, at its next line of Python.

    Threads cannot be killed. But one left in an endless loop would slow all others for good.
    """
    if thread.ident is not None and thread.is_alive():
        thread_id = ctypes.c_ulong(thread.ident)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))


# From a function to its schema.


def _schema(name: str, function: _Function) -> dict[str, Any]:
    """Describe a function to the model, or say why it cannot be a tool."""
    try:
        _check_signature(function)
        schema = get_json_schema(function)
    except Exception as error:
        raise ValueError(
            f"{name} cannot be a tool: {str(error).rstrip('.!')}. Write a function with a type "
            "hint on each argument, and a docstring that describes each under `Args:`."
        ) from None
    schema["function"]["name"] = name
    return schema


def _check_signature(function: _Function) -> None:
    """Refuse what transformers would describe, but a call with JSON arguments cannot serve."""
    inner = inspect.unwrap(function)  # under a decorator such as @cache
    if not inspect.isroutine(inner):
        raise ValueError(f"it is a {type(inner).__name__} object")
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise ValueError("it yields its result, and must return it")
    hints = get_type_hints(function)
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"its argument {name} cannot be passed by name")
        if name not in hints:
            raise ValueError(f"its argument {name} has no type hint")
        if not _is_json_type(hints[name]):
            raise ValueError(f"its argument {name} is a {hints[name]}, which JSON cannot hold")


def _is_json_type(hint: Any) -> bool:
    """Say whether a hint is made of JSON's types, like `list[str] | None` and unlike `Path`."""
    if get_origin(hint) is Literal or is_typeddict(hint):
        return True
    if get_origin(hint) is None:
        return hint in _JSON_TYPES
    return all(_is_json_type(part) for part in get_args(hint))
