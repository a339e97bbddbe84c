"""_thoughts.py: take the model's reasoning out of its reply.

A box or a program inside <think> is a draft, which the model may go on to reject. Only a thought
that opens in the reply is taken out. ZeroTIR's prompt opens one for the model, and the paper grades
all that follows, so a </think> with no <think> before it changes nothing.
"""

import re

# Code is matched only to step over it, since a <think> in a program or in backticks opens nothing.
_CODE_OR_THOUGHT = re.compile(
    r"(?P<code> ```.*?``` | `[^`\n]*` ) | <think> .*? (?: </think> | \Z )",
    re.DOTALL | re.VERBOSE,
)


def without_thoughts(reply: str) -> str:
    """Empty each <think> of a reply. One that is never closed takes the rest of the text."""
    return _CODE_OR_THOUGHT.sub(_what_remains, reply)


def _what_remains(match: re.Match[str]) -> str:
    text = match[0]
    if match["code"]:
        return text
    # Under ZeroTIR's prompt, a model may repeat our <think>, and then answer without closing it.
    if "<answer>" in text and text.rstrip().endswith("</answer>"):
        return text[text.rindex("<answer>") :]
    return "<think></think>"  # the tags keep apart what stands before and after them
