"""_thoughts.py: take the model's reasoning out of its reply.

A box or a program inside <think> is a draft, which the model may go on to reject. Only a thought
that opens in the reply is taken out. ZeroTIR's prompt opens one for the model, and the paper grades
all that follows, so a </think> with no <think> before it changes nothing.
"""

import re

_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
# Code is matched only to step over it, since a <think> in a code block, or alone in backticks,
# opens nothing. Any other backticks may be strays.
_CODE_OR_THOUGHT = re.compile(
    rf"(?P<code> ```[^`<\n]*\n .*? ``` | `<think>` ) | {_THOUGHT.pattern}",
    re.DOTALL | re.VERBOSE,
)


def without_thoughts(reply: str) -> str:
    """Empty each <think> of a reply. One that is never closed takes the rest of the text."""
    last_close = reply.rfind("</think>")
    pieces = []
    position = 0
    while match := _CODE_OR_THOUGHT.search(reply, position):
        before, tag, after = match[0].partition("<think>")
        is_closed_later = "</think>" not in after and last_close >= match.end()
        if match["code"] and tag and (is_closed_later or "\\boxed" in after):  # so it is no code
            match = _THOUGHT.match(reply, match.start() + len(before)) or match
        pieces += [reply[position : match.start()], _what_remains(match)]
        position = match.end()
    return "".join(pieces) + reply[position:]


def _what_remains(match: re.Match[str]) -> str:
    text = match[0]
    if match.lastgroup == "code":
        return text
    # Under ZeroTIR's prompt, a model may repeat our <think>, and then answer without closing it.
    if "<answer>" in text and text.rstrip().endswith("</answer>"):
        return text[text.rindex("<answer>") :]
    return "<think></think>"  # the tags keep apart what stands before and after them
