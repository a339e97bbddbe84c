r"""_boxes.py: find the \boxed{} answer at the end of a reply.

The last box counts, together with any that stand right before it. So "\boxed{4} and \boxed{9}" is
the list 4, 9: right if both are roots, and wrong if the answer is 9 alone. A box inside the
model's <think> does not count.
"""

import re
from dataclasses import dataclass

from ._latex import NAME, closing_brace
from ._thoughts import without_thoughts

_MAX_GAP = 80  # characters between two boxes of one answer
_LAYOUT = re.compile(r"\$|\*\*|\\[()\[\],;: \\]|\\q?quad|\\text\{(?= ?(and|or))|(?<=[dr ])\}|\s")
_LABEL = re.compile(rf"(?<![\w\\+\-*/^]) {NAME} [ ]* = [ ]* \Z", re.VERBOSE)
_CONJUNCTION = re.compile(r"[,;&]? (?P<word> and | or )? (maybe | perhaps | possibly)?", re.VERBOSE)


@dataclass(frozen=True)
class Box:
    r"""The pieces of "or $x = \boxed{9}$" are the conjunction "or", the label "x =" and 9."""

    conjunction: str | None  # "and", "or" or ","; None if no box stands right before this one
    label: str
    content: str


def final_boxes(response: str) -> list[Box]:
    """Return the boxes of the final answer, or none if the last one is empty or unfinished."""
    boxes: list[Box] = []
    text_before = ""
    for number, piece in enumerate(re.split(r"\\boxed\s*\{", without_thoughts(response))):
        end = closing_brace(piece) if number > 0 else None
        if end is None or not piece[:end].strip():
            boxes = []
            text_before = piece
            continue
        box = _read_box(text_before, piece[:end].strip())
        if box.conjunction is None:
            boxes = []
        boxes.append(box)
        text_before = piece[end + 1 :]
    return boxes


def join_boxes(boxes: list[Box]) -> str:
    """Write two or more boxes as one answer: "4 and 9", or with their labels "x =4, y =9"."""
    first, *others = boxes
    parts = [first.label + first.content]
    for box in others:
        parts.append(f"{box.conjunction} {box.label}{box.content}")
    return " ".join(parts).replace(" ,", ",")


def _read_box(text_before: str, content: str) -> Box:
    """Read a box's label and conjunction from the text since the box before it."""
    text_before = " ".join(text_before.split())
    gap = text_before[-_MAX_GAP:]
    found = _LABEL.search(gap)
    label = found[0] if found else ""
    conjunction = _CONJUNCTION.fullmatch(_LAYOUT.sub("", gap.removesuffix(label)))
    if conjunction is None or len(text_before) > _MAX_GAP:
        return Box(None, label, content)
    return Box(conjunction["word"] or ",", label, content)
