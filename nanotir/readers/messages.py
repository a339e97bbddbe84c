"""Read trajectories as messages in the OpenAI style.

A reply with calls written inside it is split into calls and tool messages, so the rest of the code
sees one layout:

    user | assistant, with tool_calls | tool | ... | assistant
"""

from typing import Any

from .answers import read_answer
from .columns import (
    Row,
    as_text,
    check_storable,
    first_present,
    get_field,
    missing_field_error,
    parse_if_json,
)
from .questions import read_choices, read_question, strip_instructions
from .replies import Message, call_message, split_reply
from .units import move_power_of_ten, read_unit

_ROLES = ("system", "user", "assistant", "tool")
_ROLE_OF_SPEAKER = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}


def trajectory_from_row(row: Row) -> dict[str, Any]:
    """Return the messages and the gold answer of one row."""
    answer = read_answer(row)
    stored_messages = parse_if_json(get_field(row, "messages"))
    if stored_messages is None:
        reply = _read_reply(row)
        unit = read_unit(row)
        if answer is not None:
            answer, unit = move_power_of_ten(answer, unit)
        stored_messages = [
            {"role": "user", "content": read_question(row, read_choices(row), unit)},
            {"role": "assistant", "content": reply},
        ]
    messages = _convert_messages(stored_messages)
    return check_storable({"messages": messages, "answer": answer})


def _read_reply(row: Row) -> str:
    """Return the response or the worked solution of a row that has no messages."""
    reply = get_field(row, "response") or _worked_solution(row)
    if isinstance(reply, list) and len(reply) == 1:  # ToRA keeps its one sample in a list
        reply = reply[0]
    if not isinstance(reply, str):
        raise missing_field_error("messages", row)
    return reply


def _worked_solution(row: Row) -> Any:
    """Return GSM8K's working with its "#### 72" put in a box, or else the "solution" column."""
    working, mark, answer = str(get_field(row, "answer")).rpartition("####")
    if mark:
        return f"{working}The answer is \\boxed{{{answer.strip()}}}."
    return row.get("solution")


def _convert_messages(stored_messages: Any) -> list[Message]:
    """Return a row's messages in one layout."""
    if not isinstance(stored_messages, list) or not stored_messages:
        raise ValueError("'messages' must be a list of objects with a 'role' and a 'content'.")
    messages: list[Message] = []
    for message in stored_messages:
        if isinstance(message, dict) and message.get("role") == "tool_call":
            _add_call(messages, parse_if_json(message.get("content")))
        else:
            messages += _convert_message(message)
    return messages


def _add_call(messages: list[Message], call: Any) -> None:
    """Add a call to the assistant's turn. ms-swift stores each as a message after the prose."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    calls = messages[-1].setdefault("tool_calls", [])
    calls += call_message("", [call])["tool_calls"]


def _convert_message(message: Any) -> list[Message]:
    """Return one checked message, or several for a reply with calls and their output inside."""
    # "from" and "value" are ShareGPT's words for "role" and "content".
    speaker = ""
    if isinstance(message, dict):
        speaker = str(first_present(message, ("role", "from")))
    role = _ROLE_OF_SPEAKER.get(speaker, speaker)
    if role not in _ROLES:
        raise ValueError("each message needs a 'role': system, user, assistant or tool.")
    text = as_text(first_present(message, ("content", "value")))

    if role == "user":
        text = strip_instructions(text)
    if role != "assistant":
        return [{"role": role, "content": text}]

    if speaker == "function_call":
        text = f"<tool_call>{text}</tool_call>"
    if message.get("reasoning_content"):
        text = f"<think>\n{message['reasoning_content']}\n</think>\n\n{text}"
    calls = parse_if_json(message.get("tool_calls"))
    if calls:
        return [call_message(text, calls)]
    return split_reply(text)
