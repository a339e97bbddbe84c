"""Read trajectories as messages in the OpenAI style.

A reply with calls written inside it is split into calls and tool messages, so the rest of the code
sees one layout:

    user | assistant, with tool_calls | tool | ... | assistant
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .answers import read_answer
from .columns import Row, as_text, first_present, get_field, missing_field_error, parse_if_json
from .files import Source, convert_rows
from .questions import read_question, strip_instructions

_Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_ROLE_OF_SPEAKER = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}

# Three ways to write a call inside a reply. In each, (?:(?!END).)* is any text without END.
_TAGGED_CALL = re.compile(r"\n?<tool_call>((?:(?!<tool_call>).)*?)</tool_call>\s*", re.DOTALL)
_FENCED_CALL = re.compile(
    r"\n?```python[ \t]*\n(?P<code>(?:(?!\n```).)*)\n```\s*"
    r"```output[ \t]*\n(?P<output>.*?)\n?```\n?",
    re.DOTALL,
)
_RETOOL_CALL = re.compile(
    r"\n?<code>\s*```python[ \t]*\n(?P<code>(?:(?!</?code>).)*?)\n?```\s*</code>\s*"
    r"<interpreter>\n?(?P<output>.*?)\n?</interpreter>\n*",
    re.DOTALL,
)


def read_trajectories(source: Source, columns: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the messages and the gold answer, or None, of every trajectory in a source."""
    return convert_rows(source, columns, trajectory_from_row)


def trajectory_from_row(row: Row) -> dict[str, Any]:
    """Return the messages and the gold answer of one row."""
    answer = read_answer(row)
    stored_messages = parse_if_json(get_field(row, "messages"))
    if stored_messages is None:
        stored_messages = _question_and_reply(row)
    if not isinstance(stored_messages, list) or not stored_messages:
        raise ValueError("'messages' must be a list of objects with a 'role' and a 'content'.")

    messages = []
    for message in stored_messages:
        messages += _convert_message(message)
    return {"messages": messages, "answer": answer}


def _question_and_reply(row: Row) -> list[_Message]:
    """Make two messages of a row that has a question and a response or a worked solution."""
    reply = get_field(row, "response") or _worked_solution(row)
    if isinstance(reply, list) and len(reply) == 1:  # ToRA keeps its one sample in a list
        reply = reply[0]
    if not isinstance(reply, str):
        raise missing_field_error("messages", row)
    return [
        {"role": "user", "content": read_question(row)},
        {"role": "assistant", "content": reply},
    ]


def _worked_solution(row: Row) -> Any:
    """Return GSM8K's working with its "#### 72" put in a box, or else the "solution" column."""
    working, mark, answer = str(get_field(row, "answer")).rpartition("####")
    if mark:
        return f"{working}The answer is \\boxed{{{answer.strip()}}}."
    return row.get("solution")


def _convert_message(message: Any) -> list[_Message]:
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
        return [_call_message(text, calls)]
    return _split_reply(text)


def _split_reply(text: str) -> list[_Message]:
    """Turn a reply into messages, with each call that its text holds moved to `tool_calls`."""
    tagged_calls = [parse_if_json(call.strip()) for call in _TAGGED_CALL.findall(text)]
    if tagged_calls:
        prose = _TAGGED_CALL.sub("", text)
        try:
            return [_call_message(prose, tagged_calls)]
        except ValueError:
            pass  # a teacher's broken call stays text, for SFT to drop

    is_retool = "<interpreter>" in text
    pattern = _RETOOL_CALL if is_retool else _FENCED_CALL
    messages = []
    prose_start = 0
    for match in pattern.finditer(text):
        prose = text[prose_start : match.start()]
        call = {"name": "code_interpreter", "arguments": {"code": match["code"]}}
        messages.append(_call_message(prose, [call]))
        messages.append({"role": "tool", "content": match["output"]})
        prose_start = match.end()

    ending = text[prose_start:]
    if is_retool:  # its prompt asked for these tags, and ours does not
        ending = re.sub(r"</?answer>\n?", "", ending).rstrip()
    messages.append({"role": "assistant", "content": ending})
    return messages


def _call_message(prose: str, calls: Any) -> _Message:
    """Return an assistant message that makes these calls."""
    try:
        tool_calls = [_convert_call(call) for call in calls]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("each tool call needs a function 'name' and JSON 'arguments'.") from None
    return {"role": "assistant", "content": prose, "tool_calls": tool_calls}


def _convert_call(call: Any) -> dict[str, Any]:
    """Return a call in OpenAI's shape, but with its arguments as an object and not as JSON text."""
    function = call.get("function", call)
    arguments = function["arguments"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return {
        "type": "function",
        "function": {"name": function["name"], "arguments": dict(arguments)},
    }
