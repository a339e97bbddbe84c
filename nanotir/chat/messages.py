"""Calls and conversations, apart from any call format. Messages are in the OpenAI style."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Schema = dict[str, Any]  # describes a tool, as transformers' get_json_schema does

PYTHON = "code_interpreter"
_PYTHON_TEXT = ("Run a Python program and return what it prints.", "The program to run.")

_TURN_OF_ROLE = {"system": "system", "user": "question", "tool": "output", "assistant": "answer"}
_MAY_FOLLOW = {
    "start": ("system", "question"),
    "system": ("question",),
    "question": ("call", "answer", "end"),
    "call": ("output",),
    "output": ("call", "answer", "end"),  # an environment may end the episode
    "answer": ("question", "end"),
}
_FENCED_CODE = re.compile(r"```(?:python3?|py)?(?:[ \t]*\n|[ \t])(?P<code>.*)```", re.DOTALL | re.I)


@dataclass(frozen=True)
class Call:
    """A call found in a turn."""

    prose: str  # what the model wrote before it
    code: str
    error: str | None = None  # if the call is malformed, what to tell the model
    name: str = PYTHON  # of the tool; with an error, it may be one that the model made up
    arguments: dict[str, Any] = field(default_factory=dict)  # a named tool's, in place of code
    notice: str = ""  # what to tell the model after the call's output


def python_tool(text: tuple[str, str] | None = None) -> Schema:
    """Return the Python tool's schema. `text` replaces the tool's and the code's descriptions."""
    description, code_description = text or _PYTHON_TEXT
    code = {"type": "string", "description": code_description}
    parameters = {"type": "object", "properties": {"code": code}, "required": ["code"]}
    function = {"name": PYTHON, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call_message(prose: str, code: str) -> Message:
    """Return an assistant message that calls Python with this code."""
    return named_call_message(prose, PYTHON, {"code": code})


def named_call_message(prose: str, name: str, arguments: dict[str, Any]) -> Message:
    """Return an assistant message that calls the tool `name`."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": prose, "tool_calls": [call]}


def tool_names(tools: Sequence[Schema]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def dedent(code: str) -> str:
    """Take the first statement's indent off each line that has it."""
    # textwrap.dedent would give up at a long string whose lines start further left.
    lines = code.split("\n")
    first = next((line for line in lines if line.strip()), "")
    indent = first.removesuffix(first.lstrip())
    return "\n".join(line.removeprefix(indent) for line in lines)


def checked_arguments(name: str, arguments: Any) -> dict[str, Any]:
    """Return a call's arguments, or raise a ValueError. A named tool checks its own further."""
    if name != PYTHON:
        if not isinstance(arguments, dict):
            raise ValueError('"arguments" must be an object')
        return arguments
    if not isinstance(arguments, dict) or not isinstance(arguments.get("code"), str):
        raise ValueError('"arguments" must be an object with a string "code"')
    code = arguments["code"]
    fenced = _FENCED_CODE.fullmatch(code.strip())  # models often fence it anyway
    if fenced:
        code = dedent(fenced["code"].rstrip(" \t").removesuffix("\n"))
    return {"code": code}


def system_messages(prompt: str, own: str = "") -> list[Message]:
    """Return the system message, or [] for none: the run's `prompt`, then a problem's `own` one."""
    texts = [text for text in (prompt, own) if text]
    return [{"role": "system", "content": "\n\n".join(texts)}] if texts else []


def check_order(messages: Sequence[Message]) -> None:
    """Refuse a conversation that no rollout could produce, and say which turn is out of place."""
    if any(len(message.get("tool_calls") or ()) > 1 for message in messages):
        raise ValueError("it makes several calls in one turn")
    kinds = [kind_of_turn(message) for message in messages]
    previous = "start"
    for number, kind in enumerate([*kinds, "end"], start=1):
        if kind not in _MAY_FOLLOW[previous]:
            # SFT counts what it drops by the error's text, so the turn is named in a note.
            error = ValueError("its turns are not in the order question, (call, output)..., answer")
            expected = " or ".join(_MAY_FOLLOW[previous])
            error.add_note(f"At turn {number}: expected {expected}, found {kind}.")
            raise error
        previous = kind


def kind_of_turn(message: Message) -> str:
    """Name a message's part in the conversation, in the words of _MAY_FOLLOW."""
    role = message["role"]
    if role not in _TURN_OF_ROLE:
        raise ValueError(f"it has the role {role!r}, not system, user, assistant or tool")
    if role == "assistant" and message.get("tool_calls"):
        return "call"
    return _TURN_OF_ROLE[role]
