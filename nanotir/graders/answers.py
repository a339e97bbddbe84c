r"""answers.py: is the reply's last \boxed{} equal to the gold answer?

`same_answer` goes through these steps, and stops at the first that has a verdict:

    1. Respell both answers, so that \dfrac and \frac, or π and \pi, look alike.   _spelling.py
    2. If the gold answer is an option's letter, compare letters.                  _choices.py
    3. Compare times of day and words as text.                                     _text.py
    4. Take lists, points, unions and labels apart, and match the parts.           _structures.py
    5. Compare single values: refuse a number that is not worked out, if asked     _values.py
       to, take off the units, and allow for a rounded gold answer.
"""

import json
import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

from ._boxes import final_boxes, join_boxes
from ._choices import same_choice, strip_choice_labels
from ._helper import NoVerdict
from ._spelling import respell
from ._structures import same_structure, single_values
from ._text import differ_only_in_spacing, is_short_text
from ._values import is_readable_value, same_value

_Gold = str | float | Fraction | Sequence["_Gold"]
_OnFailure = Callable[[str], object]

_MAX_LENGTH = 2000  # a longer answer is an essay, and one that would make the patterns slow


def is_correct(
    response: str,
    answer: _Gold,
    *,
    tolerance: float = 0.0,
    finished: bool = False,
    on_failure: _OnFailure = warnings.warn,
) -> bool:
    """Say whether the reply's final answer equals `answer`, or one in a list of strings.

    `tolerance` is a relative error to allow, for measured quantities. With `finished`, a gold
    number must be worked out: 2^{10} is not 1024. If the comparison fails or runs out of time,
    `on_failure` is told why, and the answer counts as wrong.
    """
    boxes = final_boxes(response)
    if not boxes:
        return False
    same = partial(same_answer, tolerance=tolerance, finished=finished, on_failure=on_failure)
    contents = dict.fromkeys(box.content for box in boxes)
    for gold in accepted_answers(answer):
        if all(same(content, gold) for content in contents):  # one answer, perhaps said twice
            return True
        if len(boxes) > 1 and same(join_boxes(boxes), gold):
            return True
    return False


def final_answer(response: str) -> str | None:
    r"""Return the content of the last \boxed{}, or None if it is missing, empty or unfinished.

    Boxes side by side are one answer: "\boxed{4}, \boxed{9}" gives "4, 9".
    """
    boxes = final_boxes(response)
    if not boxes:
        return None
    if len({box.content for box in boxes}) == 1:
        return boxes[0].content
    return join_boxes(boxes)


def accepted_answers(answer: _Gold) -> list[str]:
    """Return the gold answers: the strings of a list or JSON list, or else `answer` alone."""
    if isinstance(answer, list) and answer and all(isinstance(gold, str) for gold in answer):
        return list(answer)
    text = _as_text(answer)
    if not text.startswith('["'):
        return [text]
    try:
        return [str(gold) for gold in json.loads(text)]
    except (ValueError, RecursionError):
        return [text]


def same_answer(
    given: str,
    gold: _Gold,
    *,
    tolerance: float = 0.0,
    finished: bool = False,
    on_failure: _OnFailure = warnings.warn,
) -> bool:
    r"""Say whether two answers have the same value, as 0.5 and \frac{1}{2} do."""
    given = " ".join(_as_text(given).split())
    gold = " ".join(_as_text(gold).split())
    if given == gold:
        return True
    if max(len(given), len(gold)) > _MAX_LENGTH:
        return differ_only_in_spacing(given, gold)
    given, gold = strip_choice_labels(respell(given), respell(gold))

    verdict = same_choice(given, gold)
    if verdict is not None:
        return verdict
    try:
        return same_structure(
            given, gold, partial(same_value, tolerance=tolerance, finished=finished)
        )
    except (NoVerdict, RecursionError) as cause:
        on_failure(f"no verdict on {given!r:.60} against {gold!r:.60}: {cause}")
        return False


def is_readable(gold: _Gold) -> bool:
    """Say whether the grader understands a gold answer, or else can only match it as a string.

    Numbers, expressions, lists of them, letters and a few words are readable. A worked solution
    or broken LaTeX is not. Of several accepted answers, one readable one is enough.
    """
    return any(_is_readable_answer(answer) for answer in accepted_answers(gold))


def _is_readable_answer(gold: str) -> bool:
    """Say whether one gold answer is a short text, or has only parts that can be read."""
    if len(gold) > _MAX_LENGTH:
        return False
    gold = respell(gold)
    if is_short_text(gold):
        return True
    try:
        return all(is_short_text(part) or is_readable_value(part) for part in single_values(gold))
    except (NoVerdict, RecursionError):
        return False


def _as_text(answer: _Gold) -> str:
    """Write a number or a list of them as a data file would: [2, Fraction(1, 2)] is "[2, 1/2]"."""
    if answer is None:
        raise TypeError("the gold answer is None. Pass a string, a number or a list.")
    if isinstance(answer, list):
        return "[" + ", ".join(map(_as_text, answer)) + "]"
    if isinstance(answer, tuple):
        return "(" + ", ".join(map(_as_text, answer)) + ")"
    return str(answer)
