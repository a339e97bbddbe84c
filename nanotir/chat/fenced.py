"""The fenced format: a call is a Markdown block of Python."""

import re

from nanotir.chat.messages import Call, dedent

_OPENING_FENCE = re.compile(r"```python[ \t]*\n")
_ANY_FENCE = re.compile(r"^(?P<indent>[ \t]*)```", re.MULTILINE)
_BARE_FENCE = re.compile(r"^(?P<indent>[ \t]*)```(?=\n)", re.MULTILINE)
_INDENT_AND_BULLET = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)])[ \t]+)?")  # "  ", "- " or "1. "


def write_call(prose: str, code: str) -> str:
    """Return a turn's text: the prose, and then the code in a python block."""
    if prose:
        prose += "\n"
    return f"{prose}```python\n{code}\n```\n"


def find_call(turn: str) -> Call | None:
    """Return the turn's first python block as a call, or None if it is missing or still open."""
    opening = _OPENING_FENCE.search(turn)
    if opening is None:
        return None
    closing = _closing_fence(turn, opening.start(), _ANY_FENCE)
    if closing is None:
        return None
    prose = turn[: opening.start()]
    code = turn[opening.end() : closing.start()].removesuffix("\n")
    if _indent_at(turn, opening.start()) or closing["indent"]:
        prose = prose.rstrip(" \t")
        code = dedent(code)
    return Call(prose.removesuffix("\n"), code)


def outside_code(turn: str) -> tuple[str, bool]:
    """Return the text outside python blocks, and whether the last block is still open."""
    prose = []
    position = 0
    while (opening := turn.find("```python", position)) >= 0:
        prose.append(turn[position:opening])
        closing = _closing_fence(turn, opening, _BARE_FENCE)
        if closing is None:
            return "".join(prose), True
        position = closing.end()
    return "".join(prose) + turn[position:], False


def _closing_fence(turn: str, opening: int, fence: re.Pattern[str]) -> re.Match[str] | None:
    """Find the fence that closes the block at the position `opening`, or return None."""
    # As in Markdown, a fence that is indented by four more spaces is part of the code.
    too_deep = _indent_at(turn, opening) + 4
    for match in fence.finditer(turn, opening + 1):
        if len(match["indent"].expandtabs(4)) < too_deep:
            return match
    return None


def _indent_at(turn: str, position: int) -> int:
    """Measure the indent of the line that holds this position. A list's bullet counts."""
    line_start = turn.rfind("\n", 0, position) + 1
    indent = _INDENT_AND_BULLET.match(turn, line_start)
    return len(indent[0].expandtabs(4)) if indent else 0
