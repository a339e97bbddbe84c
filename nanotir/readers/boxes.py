r"""Find the gold answer in a worked solution, which has it in one \boxed{} or in several."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_MATHS_MARKS = re.compile(r"\\(?:q?quad|text|mbox)|\\[][(),; ]|[$~{}]")
_NAME = r"(?P<name>\b[A-Za-z])(?:_\w)? ?= ?"  # x = or x_1 =
_AND = re.compile(rf"(?:[a-z]+ ?)??(?:[,;]|[,;]? ?\band) ?(?:{_NAME})?")  # "," or "cm and y ="
_OR = re.compile(rf",? ?or ?(?:{_NAME})?")
_ASKS_FOR_LIST = re.compile(r"separated by (a )?comma|comma-separated", re.IGNORECASE)
_ASKS_FOR_ALL = re.compile(r"\b(find|enter|list|give|determine|compute) all\b", re.IGNORECASE)
_FRACTION = re.compile(  # -2\frac{1}{4}
    r"(?P<sign>-?)(?P<whole>\d{0,9}) ?\\[dt]?frac"
    r"(?P<top>\d|\{\d{1,9}\})(?P<bottom>[1-9]|\{[1-9]\d{0,8}\})"
)


@dataclass(frozen=True)
class _Box:
    r"""One \boxed{}, with the text that stands between it and the box before."""

    before: str
    content: str  # empty if the box never closes


def boxed_answer(solution: str, question: Any) -> str | None:
    r"""Return the answer that a solution boxes, or None if its last box is missing or unfinished.

    Boxes that are listed together make one answer: "\boxed{4} and \boxed{9}" gives "4, 9". Earlier
    boxes hold steps on the way, unless the question asks for a list.
    """
    boxes = _find_boxes(solution)
    if not boxes or not boxes[-1].content:
        return None
    last = boxes[-1].content
    contents = [box.content.strip() for box in boxes if box.content]
    distinct = list(dict.fromkeys(contents))  # each once, in order
    if _last_lists_the_rest(distinct):
        return last

    listed = _listed_together(boxes)
    if _ASKS_FOR_LIST.search(str(question)):
        is_complete = len({box.content for box in listed}) >= len(distinct)
        return _join(listed) if is_complete else ", ".join(distinct)
    if len(listed) == 1:
        if _ASKS_FOR_ALL.search(str(question)):
            raise _unclear_boxes(distinct)
        return last
    if not any(_OR.fullmatch(_words(box.before)) for box in listed[1:]):
        return _join(listed)

    # "4 or 9" names two answers, and "0.5 or 1/2" names one twice.
    values = {_value(box.content) for box in listed}
    if None in values:
        raise _unclear_boxes(distinct)
    return last if len(values) == 1 else _join(listed)


def _find_boxes(text: str) -> list[_Box]:
    r"""Return every \boxed{} of a text, in order."""
    before, *pieces = text.split("\\boxed{")
    boxes = []
    for piece in pieces:
        content, after = _split_at_closing_brace(piece)
        boxes.append(_Box(before, content))
        before = after
    return boxes


def _split_at_closing_brace(text: str) -> tuple[str, str]:
    """Return a box's content and the text after it. The content is "" if the box never closes."""
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text):  # an escaped brace is one token, and not counted
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return text[: token.start()], text[token.end() :]
    return "", text


def _last_lists_the_rest(contents: list[str]) -> bool:
    """Say whether the last box repeats all others, as "4, 9" does after "4" and "9"."""
    parts = {part.strip() for part in contents[-1].split(",")}
    return parts.issuperset(contents[:-1])


def _listed_together(boxes: list[_Box]) -> list[_Box]:
    """Return the last box, and those that only a comma, an "and" or an "or" keeps apart from it."""
    first = len(boxes) - 1
    while first > 0 and boxes[first - 1].content:
        gap = _words(boxes[first].before)
        if not (_AND.fullmatch(gap) or _OR.fullmatch(gap)):
            break
        first -= 1
    return boxes[first:]


def _words(latex: str) -> str:
    r"""Return the text without its maths marks: "$ \text{ and } $" becomes "and"."""
    return " ".join(_MATHS_MARKS.sub(" ", latex.replace("_{", "_")).split())


def _join(boxes: list[_Box]) -> str:
    """Write boxes as a list, or as a tuple if they are the values of different variables."""
    text = ", ".join(box.content.strip() for box in boxes)
    labels = [re.search(f"{_NAME}$", _words(box.before)) for box in boxes]
    names = {label["name"] for label in labels if label}
    if len(names) > 1:  # x = 3 and y = 8, where the order matters
        return f"({text})"
    return text


def _value(latex: str) -> Fraction | None:
    """Return the value of a decimal, a fraction or a mixed number. Anything else has none."""
    latex = latex.strip()
    if re.fullmatch(r"-?(\d{1,30}(/[1-9]\d{0,30})?|\d{0,30}\.\d{1,30})", latex):
        return Fraction(latex)
    parts = _FRACTION.fullmatch(latex)
    if parts is None:
        return None
    fraction = Fraction(int(parts["top"].strip("{}")), int(parts["bottom"].strip("{}")))
    size = int(parts["whole"] or 0) + fraction
    return -size if parts["sign"] else size


def _unclear_boxes(contents: list[str]) -> ValueError:
    """Return the error for a solution whose boxes may be one answer or several."""
    return ValueError(
        f"the solution boxes {contents!r:.80}, which may be one answer or several. "
        'Put the answer in one box, or in a column "answer".'
    )
