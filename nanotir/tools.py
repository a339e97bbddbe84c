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
network, on arguments that the model chose. user/time_limits.py says how its calls take turns.
'''

import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial, wraps
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from jsonschema import Draft202012Validator, validators
from transformers.utils import get_json_schema

from nanotir.chat import PYTHON
from nanotir.sandbox import Result
from nanotir.user.loading import load_function, tool_name
from nanotir.user.time_limits import BlockedCall, OutOfTime, then, user_thread

_Function = Callable[..., Any]
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_JSON_TYPES |= {list: "array", tuple: "array", dict: "object"}
_TYPE_IN_DOCSTRING = re.compile(r"^(\s+\w+) \(.*?\):", re.MULTILINE)  # as in "peak (str): ..."


class Toolbox:
    """The named tools. A call may take `timeout` seconds, and `max_output` bytes of it are kept."""

    # These two are for user/environment.py, where each episode has a toolbox of its own.
    has_state = False
    done = False

    def __init__(
        self,
        functions: dict[str, _Function] | None = None,  # by the name that the model calls
        timeout: float = 10.0,
        max_output: int = 4096,
        methods: Sequence[str] = (),  # the names that belong to an environment
    ) -> None:
        self.methods = methods
        self._functions = dict(functions or {})
        self._schemas = {name: _schema(name, tool) for name, tool in self._functions.items()}
        self._timeout = timeout
        self._max_output = max_output

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return list(self._schemas.values())

    def submit(self, name: str, arguments: dict[str, Any]) -> Future[Result]:
        """Start a call and return at once. Only a `BlockedCall` gives the future no Result."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        if name not in self._functions:
            future.set_result(
                self._failure(f"Unknown tool {name!r}. The named tools are {self.names}")
            )
        elif mistakes := _mistakes(arguments, self._schemas[name]):
            future.set_result(self._failure(f"Bad arguments for {name}: {'; '.join(mistakes)}"))
        else:
            running = self._start(name, deepcopy(arguments))  # the episode keeps the originals
            running.add_done_callback(partial(self._finish, name, future))
        return future

    def _start(self, name: str, arguments: dict[str, Any]) -> Future[str]:
        """Queue a call whose arguments have been checked."""
        call = partial(self._functions[name], **arguments)
        label = f"{name}({arguments})"
        return user_thread().submit(lambda: then(call(), str), self._timeout, label)

    def _finish(self, name: str, future: Future[Result], done: Future[str]) -> None:
        """Hand a finished call to the future that `submit` has returned."""
        if isinstance(done.exception(), BlockedCall):
            future.set_exception(done.exception())
        else:
            future.set_result(self._result(name, done))

    def _result(self, name: str, done: Future[str]) -> Result:
        """Turn a finished call into what the model reads: its value, its error or a timeout."""
        error = done.exception()
        if isinstance(error, OutOfTime):
            message = f"TimeoutError: {name} ran for more than {self._timeout:g} seconds\n"
            return Result(stdout="", stderr=message, ok=False, timed_out=True)
        if error is not None:  # its type and message, as in the last line of a traceback
            return self._failure("".join(traceback.format_exception_only(error)))
        return Result(stdout=self._cut(done.result()), stderr="", ok=True, timed_out=False)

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
    entries: Sequence[str | _Function],
    *,
    timeout: float = 10.0,
    max_output: int = 4096,
    methods: dict[str, _Function] | None = None,  # an environment's, by name
) -> Toolbox:
    """Load the tools that --tools names, or refuse one that no model could call."""
    functions = dict(methods or {})
    for tool in entries:
        entry = tool_name(tool)
        function = user_thread().submit(partial(load_function, "--tools", entry)).result()
        _, _, name = entry.rpartition(":")
        if name in functions or name == PYTHON:
            raise ValueError(f"--tools {entry}: there is a tool named {name} already. Rename it.")
        functions[name] = function
    return Toolbox(functions, timeout, max_output, list(methods or {}))


# One call.


def _mistakes(arguments: dict[str, Any], schema: dict[str, Any]) -> list[str]:
    """Describe each way in which the model's arguments break the tool's schema."""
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


# From a function to its schema.


def _schema(name: str, function: _Function) -> dict[str, Any]:
    """Describe a function as the JSON schema that the model is shown, or refuse it."""
    try:
        _check_signature(function)
        untyped = wraps(function)(lambda: None)  # transformers reads no types in a docstring
        untyped.__doc__ = _TYPE_IN_DOCSTRING.sub(r"\1:", function.__doc__ or "")
        schema = get_json_schema(untyped)
        hints = get_type_hints(function)
        for argument, described in schema["function"]["parameters"]["properties"].items():
            full = _type_schema(hints[argument])
            if "required" in str(full):  # transformers leaves out the keys of a TypedDict
                described.pop("type", None)
                described |= full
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
        try:
            _type_schema(hints[name])
        except KeyError:
            cause = f"its argument {name} is a {hints[name]}, which JSON cannot hold"
            raise ValueError(cause) from None


def _type_schema(hint: Any) -> dict[str, Any]:
    """Describe a hint that is made of JSON's types. Any other, such as `Path`, is a KeyError."""
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if is_typeddict(hint):
        keys = {key: _type_schema(part) for key, part in get_type_hints(hint).items()}
        return {"type": "object", "properties": keys, "required": sorted(hint.__required_keys__)}
    if kind is Literal:
        return {"enum": list(parts)}
    schemas = [_type_schema(part) for part in parts]
    if kind in (Union, UnionType):
        return {"anyOf": schemas}
    if kind is list and parts:
        return {"type": "array", "items": schemas[0]}
    if kind is dict and parts:
        return {"type": "object", "additionalProperties": schemas[1]}
    return {} if hint is Any else {"type": _JSON_TYPES[kind]}
