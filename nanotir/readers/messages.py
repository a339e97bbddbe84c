"""Read trajectories as messages in the OpenAI style.

A reply with calls written inside it is split into calls and tool messages, so the rest of the code
sees one layout:

    user | assistant, with tool_calls | tool | ... | assistant
"""

from typing import Any

from .answers import read_answer
from .columns import (
    KNOWN_NAMES,
    WHOLE_ROW,
    RawRow,
    as_json_values,
    as_text,
    check_storable,
    first_present,
    get_field,
    missing_field_error,
    parse_if_json,
)
from .questions import read_choices, read_question, read_system, strip_instructions
from .replies import Message, call_message, split_reply, unframed_output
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
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_FIELDS = ("weight", "loss", "train", "training")  # 0 or false: do not train on this turn
# Any other field may hold text that we would drop, so it makes a bad row, unless it is empty.
_KNOWN_FIELDS = {
    *"role from content value tool_calls function_call".split(),
    *"name id tool_call_id index timestamp".split(),  # no template shows these
    *_REASONING_FIELDS,
    *_WEIGHT_FIELDS,
}
_REWRITTEN = {"", "answer", "response", *KNOWN_NAMES["messages"], *KNOWN_NAMES["system"]}  # columns
_RUN_RESULT_FIELDS = {"status", "execution_time", "return_code", "stdout", "stderr"}


def trajectory_from_row(row: RawRow) -> dict[str, Any]:
    """Return the "messages", the gold "answer" and the other columns of one row.

    A row that has a question and a reply in place of messages becomes a conversation of those two.
    """
    answer = read_answer(row)
    stored_messages = parse_if_json(get_field(row, "messages"))
    system_prompt = as_text(get_field(row, "system"))
    if stored_messages is None:
        system_prompt = read_system(row) or system_prompt
        reply = _read_reply(row)
        unit = read_unit(row)
        if answer is not None:
            answer, unit = move_power_of_ten(answer, unit)
        stored_messages = [
            {"role": "user", "content": read_question(row, read_choices(row), unit)},
            {
                "role": "assistant",
                "content": reply,
                "reasoning": first_present(row, _REASONING_FIELDS),
            },
        ]
    messages = _convert_messages(stored_messages)
    system = {"role": "system", "content": system_prompt}
    if system_prompt and messages[0] != system:
        if messages[0]["role"] == "system":
            raise ValueError("its 'system' column and its system message differ. Keep one.")
        messages.insert(0, system)
    return check_storable({"messages": messages, "answer": answer}) | {"row": _other_columns(row)}


def _other_columns(row: RawRow) -> dict[str, Any]:
    """Return the columns that curate.py writes again beside a trajectory's messages and answer."""
    others = {}
    for name, cell in row.get(WHOLE_ROW, {}).items():
        holds_messages = cell and cell is get_field(row, "messages")  # --columns may have named it
        if name.strip().lower() not in _REWRITTEN and not holds_messages:
            others[name] = cell
    return as_json_values(others)


def _read_reply(row: RawRow) -> str:
    """Return the response or the worked solution of a row that has no messages."""
    reply = get_field(row, "response") or _worked_solution(row)
    if isinstance(reply, list) and len(reply) == 1:  # ToRA keeps its one sample in a list
        reply = reply[0]
    if not isinstance(reply, str):
        raise missing_field_error("messages", row)
    return reply


def _worked_solution(row: RawRow) -> Any:
    """Return GSM8K's working with its "#### 72" put in a box, or else the "solution" column."""
    working, mark, answer = str(get_field(row, "answer")).rpartition("####")
    if mark:
        return f"{working}The answer is \\boxed{{{answer.strip()}}}."
    return row.get("solution")


def _convert_messages(stored_messages: Any) -> list[Message]:
    """Check a row's messages, and return them in the OpenAI style."""
    if not isinstance(stored_messages, list) or not stored_messages:
        raise ValueError("'messages' must be a list of objects with a 'role' and a 'content'.")
    messages: list[Message] = []
    for message in stored_messages:
        if isinstance(message, dict) and message.get("role") == "tool_call":
            _add_call(messages, parse_if_json(message.get("content")))
        else:
            messages += _convert_message(message)
    for message in messages:
        if message["role"] == "tool":
            message["content"] = _printed_text(message["content"])
    return messages


def _printed_text(output: str) -> str:
    """Return what the program printed, if a tool's output is a SandboxFusion result in JSON.

    DemyAgent's SFT data stores its outputs so. In RL the model gets plain text, and SFT should show
    it the same. Any other output stays as it is.
    """
    result = parse_if_json(output.strip())
    if not isinstance(result, dict) or result.keys() != _RUN_RESULT_FIELDS:
        return output
    printed = as_text(result["stdout"]) + as_text(result["stderr"])
    if result["status"] == "TimeLimitExceeded":  # a killed program has written no error
        printed += "TimeoutError: the code ran for too long"
    return printed.rstrip()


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
    for name, value in message.items():
        if name not in _KNOWN_FIELDS and value not in (None, "", [], {}):
            raise ValueError(f"a message has the unknown field {name!r}. Convert it, or remove it.")
    text = as_text(first_present(message, ("content", "value")))

    output = unframed_output(text)
    if output is not None and (role == "tool" or text.startswith("<tool_response>")):
        return [{"role": "tool", "content": output}]  # the call format adds a frame of its own
    if role == "user":
        text = strip_instructions(text)
        if not text.strip():
            raise ValueError("a user's message is empty. Give it its question.")
    if role != "assistant":
        return [{"role": role, "content": text}]

    if speaker == "function_call":
        text = f"<tool_call>{text}</tool_call>"
    turns = _assistant_turns(message, text)
    weight = first_present(message, _WEIGHT_FIELDS)
    if weight not in (None, 0, 1):
        raise ValueError(f"a message has the weight {weight!r}. Only 0 and 1 can be trained on.")
    if weight == 0:
        return [turn | {"weight": 0} for turn in turns]
    return turns


def _assistant_turns(message: Message, text: str) -> list[Message]:
    """Put the reasoning before an assistant's text, and find its calls."""
    for name in _REASONING_FIELDS:
        if message.get(name):
            text = f"<think>\n{as_text(message[name])}\n</think>\n\n{text}"
            break
    calls = parse_if_json(message.get("tool_calls"))
    if not calls and message.get("function_call"):  # OpenAI's older form
        calls = [parse_if_json(message["function_call"])]
    if calls:
        return [call_message(text, calls)]
    return split_reply(text)
