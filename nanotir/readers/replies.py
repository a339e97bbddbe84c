"""Split a reply into messages, where its text holds calls and their output.

    Let me compute it.      assistant: "Let me compute it.", with the call print(8 * 9)
    ```python
    print(8 * 9)
    ```
    ```output               tool: "72"
    72
    ```
    It is \\boxed{72}.       assistant: "It is \\boxed{72}."

The outputs are found first, and each becomes a tool message, so that none is ever trained on. One
with no call before it leaves the turns out of order, and SFT drops that trajectory.

A pattern here either cannot fail once its opening mark has matched, or gives up at the next such
mark. That keeps the search linear on a reply that repeats one mark thousands of times.
"""

import json
import re
import textwrap
from typing import Any

from .columns import parse_if_json

Message = dict[str, Any]

_FLAGS = re.VERBOSE | re.DOTALL | re.MULTILINE

# In these patterns, (?:(?!END).)* is any text without END.
_OUTPUT = re.compile(
    r"""
    # A fence called "output", or one under the word "Output:" right after the code.
      (?: (?: ^(?P<indent>[ \t]++) )? ```(?i:output)
        | (?<=```\n) \n? \**Output:\** \n\n? ```(?:text|plaintext)?
      ) [ \t]*\n
      (?P<fenced> .*? )
      (?: \n? ^(?P=indent)? ``` \n? | ```$ \n? | \Z )
    # ReTool's tags, or those of the hermes format.
    | <(?P<tag>interpreter|tool_response)> \n?
      (?P<tagged> (?:(?!<(?P=tag)>).)*? )
      \n? </(?P=tag)> \n*
    # The same tags right after a call, in a reply that was cut off before they closed.
    | (?: (?<=</code>) | (?<=</tool_call>) ) \s*+ <(?:interpreter|tool_response)> \n?
      (?P<cut> (?:(?!</?(?:interpreter|tool_response)>).)*+ ) \Z
    """,
    _FLAGS,
)
_PYTHON_FENCE = re.compile(
    r"""
    \n? (?: <code>\s*+ | ^(?P<indent>[ \t]++) )? ```(?i:python3?|py) [ \t]*\n
    (?P<code> .*? )
    (?: (?=\n```py)                  # it never closed, and the next one opens
      | \n? ^(?P=indent)? ```
      | ``` (?=\s*+(?:</code>|\Z))   # it closes on its last line
      | \n? \Z
    )
    """,
    _FLAGS,
)
_THOUGHT_OR_CALL = re.compile(
    r"""
      <think> .*? (?: </think> | \Z )
    | (?P<thought_end> </think> )   # of a thought that the chat template opened
    | \n? <tool_call> (?P<call> (?:(?!<tool_call>).)*? ) </tool_call> \s*
    """,
    _FLAGS,
)


def split_reply(text: str) -> list[Message]:
    """Turn a reply into messages, with each call that its text holds moved to `tool_calls`."""
    messages = []
    turn_start = 0
    # An episode's turn ends with its call. So words between a fenced call and its output begin the
    # next turn. Before the call, "That prints 72" would teach a model to make results up.
    carried = ""
    for output in _OUTPUT.finditer(text, _end_of_drafts(text)):
        turn = text[turn_start : output.start()]
        if turn.strip():  # or else this is the output of a turn's second call
            message, carried = _split_turn(carried + turn)
            messages.append(message)
        printed = output["fenced"] or output["tagged"] or output["cut"] or ""
        if output["indent"]:
            printed = textwrap.dedent(printed)
        messages.append({"role": "tool", "content": printed})
        turn_start = output.end()

    ending = carried + text[turn_start:]
    if "<interpreter>" in text:  # ReTool's prompt asked for <answer> tags, and ours does not
        ending = re.sub(r"</?answer>\n?", "", ending).rstrip()
    return [*messages, _tagged_call_message(ending)]


def unframed_output(text: str) -> str | None:
    """Return what is inside the fence or tags, if the text is just one tool output, or None."""
    output = _OUTPUT.match(text.strip())
    if output is None or output.end() < len(text.strip()):
        return None
    return output["fenced"] or output["tagged"] or ""


def _end_of_drafts(text: str) -> int:
    """Return where the thought before a <tool_call> ends, or 0. Nothing in it has been run."""
    calls = _tagged_calls(text)
    if not calls:
        return 0
    return max(0, text.rfind("</think>", 0, calls[0].start()))


def _split_turn(turn: str) -> tuple[Message, str]:
    """Return the message of a turn before an output, and any words after its fenced call."""
    fences = list(_PYTHON_FENCE.finditer(turn))
    after = turn[fences[-1].end() :] if fences else ""
    if not fences or "```" in after or "<tool_call>" in after:
        return _tagged_call_message(turn), ""
    fence = fences[-1]  # only the last one ran
    code = textwrap.dedent(fence["code"]) if fence["indent"] else fence["code"]
    call = {"name": "code_interpreter", "arguments": {"code": code}}
    words = after.replace("</code>", "").strip()
    return call_message(turn[: fence.start()], [call]), words and f"{words}\n"


def _tagged_calls(turn: str) -> list[re.Match[str]]:
    """Return each <tool_call> that stands outside <think>. One inside is only a draft."""
    calls: list[re.Match[str]] = []
    for match in _THOUGHT_OR_CALL.finditer(turn):
        if match["thought_end"]:
            calls.clear()
        elif match["call"] is not None:
            calls.append(match)
    return calls


def _tagged_call_message(turn: str) -> Message:
    """Return the message of a turn, with the calls that it makes in <tool_call> tags, if any."""
    calls = []
    prose = []
    prose_start = 0
    for match in _tagged_calls(turn):
        calls.append(parse_if_json(match["call"].strip()))
        prose.append(turn[prose_start : match.start()])
        prose_start = match.end()
    prose.append(turn[prose_start:])

    if calls:
        try:
            return call_message("".join(prose), calls)
        except ValueError:
            pass  # a teacher's broken call stays text, for SFT to drop
    return {"role": "assistant", "content": turn}


def call_message(prose: str, calls: Any) -> Message:
    """Return an assistant message that makes these calls, or raise if one is malformed."""
    try:
        tool_calls = [_convert_call(call) for call in calls]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("each tool call needs a function 'name' and JSON 'arguments'.") from None
    return {"role": "assistant", "content": prose, "tool_calls": tool_calls}


def _convert_call(call: Any) -> dict[str, Any]:
    """Return a call in OpenAI's shape, but with its arguments as an object and not as JSON text."""
    function = call.get("function", call)
    arguments = function.get("arguments") or function.get("parameters") or {}
    while isinstance(arguments, str):  # some servers encode them twice
        arguments = json.loads(arguments)
    return {
        "type": "function",
        "function": {"name": function["name"], "arguments": dict(arguments)},
    }
