"""_fences.py: which of a reply's fences holds its program?

The last one, unless that only shows how to use the program, or what it prints. The choice is made
from the text alone: to try several fences against the tests would reward hedging. A fence inside
the model's <think> does not count.

Every step takes time in proportion to the reply's length, since a model may repeat itself for long.
"""

import re
from dataclasses import dataclass, field

from ._thoughts import without_thoughts

_PYTHON_LABELS = ("python", "python3", "py", "py3")

_OPENING = re.compile(r"(?P<before>(?:[^`]|`{1,2}+(?!`))*+)(?P<backticks>`{3,}+)(?P<after>[^`]*+)")
_LIST_MARKER = re.compile(r"[ \t]*+(?:[-*+]|\d++[.)])?[ \t]*+")  # "  ", "- " or "1. "
_COMMENT = re.compile(r"#.*")
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*+")  # `f` and `x` in "f(x.y)"
_FUNCTION = re.compile(r"\b(?:def|class)[ \t]++(\w++)|^(\w++) *+= *+lambda\b", re.MULTILINE)
_ASSIGNMENT = re.compile(r"^[ \t]*+(\w++) *+[:=](?!=)", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput *+[(),]|\bstdin\b(?! *+=)|\bfileinput\b|\b(?:open|read)\(0")
# In a fence with no label, only such a line tells Python from a sample of input or output.
_PYTHON_LINE = re.compile(
    r"^(?:(?:def|class|import) \w|from \S++ import |print\(|(?:for|while|if) .*:|\w[\w, ]*+=.*\()",
    re.MULTILINE,
)


@dataclass
class _Fence:
    """One Markdown code block of a reply."""

    backticks: str  # three or more; as many close it
    label: str  # the language after them, or ""
    margin: str  # in a list, a fence is indented along with its code
    lines: list[str] = field(default_factory=list)
    is_closed: bool = False

    def code(self) -> str:
        """Return the block's text, without the indent that it has from standing in a list."""
        text = "\n".join(self.lines) + "\n"
        if _indent(text).startswith(self.margin):
            return _without_margin(text, self.margin)
        return text


def last_program(reply: str, tested_names: set[str], reads_stdin: bool) -> str | None:
    """Return the reply's last program, or None if that is missing or unfinished.

    `tested_names` are the functions that the tests call. `reads_stdin` says that they give input.
    """
    program = None
    known_names = tested_names  # these, and the functions that `program` defines
    for fence in _fences(without_thoughts(reply)):
        if fence.label not in (*_PYTHON_LABELS, ""):
            continue
        code = _COMMENT.sub("", fence.code())
        if fence.label and not fence.is_closed:
            program = None
        elif program is None or _replaces_program(code, fence.label, known_names, reads_stdin):
            program = fence.code() if fence.is_closed else None
            known_names = tested_names | _functions(code)
    return program


def is_indented(code: str) -> bool:
    """Say whether the first line that is not blank is indented, as that of a function's body is."""
    return bool(_indent(code))


def unindent(code: str) -> str:
    """Remove the first statement's indent from every line that has it."""
    return _without_margin(code, _indent(code))


def defined_names(code: str) -> set[str]:
    """Return the names that the code defines or assigns to."""
    return _functions(code) | set(_ASSIGNMENT.findall(code))


def _replaces_program(code: str, label: str, known_names: set[str], reads_stdin: bool) -> bool:
    """Say whether a fence is a new program, and not just a remark on the one before it."""
    used_names = set(_NAME.findall(code))
    if is_indented(code) and "return" in used_names:  # "    return 2 * x" is a function's body
        return True
    if not label and not _PYTHON_LINE.search(unindent(code)):  # "Output: 4"
        return False
    if defined_names(code) & known_names:  # "def double(x): ..." once more
        return True
    if reads_stdin and _READS_INPUT.search(code):
        return True
    if used_names & known_names:  # "print(double(2))" shows how to use it
        return False
    return bool(used_names - {"True", "False", "None"})  # "[2, 4]" is a result


def _functions(code: str) -> set[str]:
    """Return the names of the functions, classes and named lambdas that the code defines."""
    return {by_def or by_lambda for by_def, by_lambda in _FUNCTION.findall(code)}


def _fences(reply: str) -> list[_Fence]:
    """Return the reply's fences in order, including any that is never closed."""
    fences = []
    fence = None  # the one that is open
    for line in reply.replace("\r\n", "\n").split("\n"):
        text = line.strip()
        if fence is None or text.startswith(fence.backticks + "py"):  # the last was left open
            fence = _opened_by(line)
            if fence:
                fences.append(fence)
        elif text.startswith(fence.backticks):
            fence.is_closed = True
            fence = None
        elif text.endswith(fence.backticks) and "#" not in text:  # "print(x)```"
            fence.lines.append(line.rstrip().rstrip("`"))
            fence.is_closed = True
            fence = None
        else:
            fence.lines.append(line)
    return fences


def _opened_by(line: str) -> _Fence | None:
    """Return the fence that this line opens, or None if it opens none."""
    match = _OPENING.fullmatch(line)
    if match is None:
        return None
    words = match["after"].lower().split()
    label = words[0] if words else ""
    if _LIST_MARKER.fullmatch(match["before"]):
        margin = re.sub(r"\S", " ", match["before"])
        return _Fence(match["backticks"], label, margin)
    if len(words) > 1:  # "a ```python fence holds code"
        return None
    return _Fence(match["backticks"], label, margin="")  # "Here it is: ```python"


def _indent(code: str) -> str:
    """Return the indent of the first line that is not blank."""
    leading_space = code[: len(code) - len(code.lstrip())]
    return leading_space.rpartition("\n")[2]


def _without_margin(code: str, margin: str) -> str:
    return "\n".join(line.removeprefix(margin) for line in code.split("\n"))
