r"""answers.py: is the reply's last \boxed{} equal to the gold answer?

`same_answer` goes through these steps, and stops at the first that has a verdict:

    1. Respell both answers, so that \dfrac and \frac, or π and \pi, look alike.
    2. Compare choices, times of day and words as text.
    3. If asked to, refuse a number that is not worked out.
    4. Take off the units.
    5. Compare the values: decimals here, and expressions by math-verify in a helper process.
"""

import json
import re
import warnings
from collections.abc import Callable
from fractions import Fraction

from ._compare import is_close
from ._helper import NoVerdict, ask_helper
from ._spelling import respell
from .units import bare_values, split_unit

_OnFailure = Callable[[str], object]

_DECIMAL = re.compile(
    r"""
    [-+]?
    (
        ( [1-9]\d{0,2} ([, ]\d{3}){1,99} | \d{1,999} )  # 1,250 or 1 250 or 1250
        ( \.\d{0,999} )?                                # and perhaps decimal places
      | \.\d{1,999}                                     # or .5
    )
    """,
    re.VERBOSE,
)


def is_correct(
    response: str,
    answer: str,
    *,
    tolerance: float = 0.0,
    finished: bool = False,
    on_failure: _OnFailure = warnings.warn,
) -> bool:
    """Say whether the reply's final answer equals `answer`, or one in a JSON list of strings.

    `tolerance` is a relative error to allow, for measured quantities. With `finished`, a gold
    number must be worked out: 2^{10} is not 1024. If the comparison fails or runs out of time,
    `on_failure` is told why, and the answer counts as wrong.
    """
    given = final_answer(response)
    if given is None:
        return False
    for gold in accepted_answers(answer):
        if same_answer(given, gold, tolerance=tolerance, finished=finished, on_failure=on_failure):
            return True
    return False


def final_answer(response: str) -> str | None:
    r"""Return the content of the last \boxed{}, or None if it is missing, empty or unfinished."""
    boxes = list(re.finditer(r"\\boxed\s*\{", response))
    if not boxes:
        return None
    rest = response[boxes[-1].end() :]
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):  # `\\.` steps over an escaped brace
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            content = rest[: brace.start()].strip()
            return content or None
    return None


def accepted_answers(answer: str) -> list[str]:
    """Return the gold answers: the strings of a JSON list, or else `answer` alone."""
    if not answer.startswith('["'):
        return [answer]
    try:
        return [str(gold) for gold in json.loads(answer)]
    except ValueError:
        return [answer]


def same_answer(
    given: str,
    gold: str,
    *,
    tolerance: float = 0.0,
    finished: bool = False,
    on_failure: _OnFailure = warnings.warn,
) -> bool:
    r"""Say whether two answers have the same value, as 0.5 and \frac{1}{2} do."""
    if given.strip() == gold.strip():
        return True
    if len(given) > 1000 + 2 * len(gold):  # an essay, and one that would make the patterns slow
        return False
    given = respell(given)
    gold = respell(gold)

    verdict = _same_text(given, gold)
    if verdict is not None:
        return verdict
    if finished and _is_unfinished(given, gold):
        return False
    try:
        for given_value, gold_value in bare_values(given, gold):
            if _same_value(given_value, gold_value, tolerance):
                return True
    except NoVerdict as cause:
        on_failure(f"no verdict on {given!r:.60} against {gold!r:.60}: {cause}")
    return False


# Text. Maths would misread it, and take "listen" for a product equal to "silent".
# Each rule returns None for answers that are not of its kind.

_GOLD_CHOICE = re.compile(r"\(?([A-J])\)?")  # C or (C)
_GIVEN_CHOICE = re.compile(
    r"""
    \(? ([A-J])
    (
        \)                                              # (C)
      | [.:)][ ]                                        # or C. and the option's text,
        (?! .* (\bor\b | \band\b | \b[A-J][.:)]) ) .*   # if that brings in no second option
    )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TIME_OF_DAY = re.compile(r"0?(?P<time>\d\d?:[0-5]\d) ?(?P<am_pm>[ap]m)?")  # 4:30 or 04:30 pm
_WORDS = re.compile(
    r"""
      no
    | (?!infinity) [a-z]{2} [a-z ']+   # three letters or more, since xy is a product
    | [a-z]{5,} [ ] \d+                # march 3
    """,
    re.VERBOSE,
)


def _same_text(given: str, gold: str) -> bool | None:
    """Compare the answers as text, or return None if they must be compared by value."""
    given = _as_plain_text(given)
    gold = _as_plain_text(gold)
    if _differ_only_in_spacing(given, gold):
        return True
    for rule in (_same_choice, _same_time_of_day, _same_words):
        verdict = rule(given, gold)
        if verdict is not None:
            return verdict
    return None


def _as_plain_text(text: str) -> str:
    r"""Unwrap every \text: 4:30 \text{ p.m.} becomes 4:30 p.m."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text)
    return " ".join(text.split())


def _differ_only_in_spacing(given: str, gold: str) -> bool:
    """Accept x + 1 for x+1. A space between digits counts, since 1 2 is not 12."""
    idle_space = r"(?<!\d) | (?!\d)"
    return re.sub(idle_space, "", given) == re.sub(idle_space, "", gold)


def _same_choice(given: str, gold: str) -> bool | None:
    """Compare the letters of a multiple-choice answer: (c) and "C. ethanol" are both C."""
    given_choice = _GIVEN_CHOICE.fullmatch(given)
    gold_choice = _GOLD_CHOICE.fullmatch(gold)
    if not (given_choice and gold_choice):
        return None
    return given_choice[1].upper() == gold_choice[1]


def _same_time_of_day(given: str, gold: str) -> bool | None:
    """Compare times of day: 04:30 P.M. is 4:30 pm. Only a gold answer's am or pm must match."""
    given_time = _TIME_OF_DAY.fullmatch(_fold(given))
    gold_time = _TIME_OF_DAY.fullmatch(_fold(gold))
    if not (given_time and gold_time):
        return None
    if gold_time["am_pm"] and gold_time["am_pm"] != given_time["am_pm"]:
        return False
    return given_time["time"] == gold_time["time"]


def _same_words(given: str, gold: str) -> bool | None:
    """Compare letter by letter if either answer is in words: "East" is "east", but not "seat"."""
    given = _fold(given)
    gold = _fold(gold)
    if not (_WORDS.fullmatch(given) or _WORDS.fullmatch(gold)):
        return None
    return given.replace(" ", "") == gold.replace(" ", "")


def _fold(text: str) -> str:
    """Drop letter case and full stops: P.M. becomes pm."""
    return text.casefold().replace(".", "")


# Unfinished answers. 12 * 34 equals 408, but a model paid for it learns to box the question.


def _is_unfinished(given: str, gold: str) -> bool:
    """Say whether the gold answer is a number, and the given one has yet to be worked out."""
    gold_number, _ = split_unit(gold)
    if not _DECIMAL.fullmatch(gold_number):
        return False
    last_side = given.split("=")[-1].strip()  # 12 * 34 = 408 is finished
    given_number, _ = split_unit(last_side)
    given_number = _strip_power_of_ten(given_number)
    if _is_whole(gold_number):  # a whole number leaves no fraction or root to keep
        return not _is_plain_number(given_number)
    return _has_arithmetic(given_number)


def _strip_power_of_ten(number: str) -> str:
    r"""Turn 4.7 \times 10^{4} into 4.7, since scientific notation counts as worked out."""
    return re.sub(r" ?(\\cdot|\\times|\*) ?10\^\{?[-+]?\d+\}?$", "", number)


def _is_whole(decimal: str) -> bool:
    """Say whether a decimal is a whole number, as 408 and 408.0 are."""
    return bool(re.fullmatch(r"[^.]*(\.0*)?", decimal))


def _is_plain_number(text: str) -> bool:
    """Say whether this is a decimal (408), perhaps with a base (101_2), or 10^6 and the like."""
    without_base = re.sub(r"_\{?\d+\}?\Z", "", text)
    return bool(_DECIMAL.fullmatch(without_base) or re.fullmatch(r"10\^\{?\d+\}?", text))


def _has_arithmetic(text: str) -> bool:
    r"""Say whether a sum, difference or product is left to do: 2.5 * 1.3, but not \frac{13}{4}."""
    left_operand = r"[\d)}]"
    operator = r"([-+*(]|\\cdot|\\times)"
    right_operand = r"[-(]*\d"
    return bool(re.search(f"{left_operand} ?{operator} ?{right_operand}", text))


# Values.


def _same_value(given: str, gold: str, tolerance: float) -> bool:
    """Compare two values that have no units. This may raise `NoVerdict`."""
    places = _rounded_places(given, gold)
    if _DECIMAL.fullmatch(given) and _DECIMAL.fullmatch(gold):
        given_number = _as_fraction(given)
        gold_number = _as_fraction(gold)
        gap = abs(given_number - gold_number)
        return is_close(gap, abs(gold_number), places, tolerance)
    if given == gold:
        return True
    if _would_mislead(given, gold):
        return False
    return ask_helper(given, gold, places, tolerance)


def _rounded_places(given: str, gold: str) -> int:
    """Return the fewest places of any decimal with six or more: 6 for 0.666667, but 0 for 0.667."""
    long_decimals = re.findall(r"\.(\d{6,})", f"{given} {gold}")
    return min((len(digits) for digits in long_decimals), default=0)


def _as_fraction(decimal: str) -> Fraction:
    """Read a decimal exactly: 1,250.5 is 2501/2."""
    return Fraction(re.sub("[, ]", "", decimal))


def _would_mislead(given: str, gold: str) -> bool:
    """Say whether this is one of the wrong answers that math-verify lets through."""
    return (
        _mixes_set_and_point(given, gold)
        or _has_another_base(given, gold)
        or _is_unsolved_equation(given, gold)
        or _equates_different_numbers(given)
        or _is_row_of_numbers(given)
    )


def _mixes_set_and_point(given: str, gold: str) -> bool:
    r"""Catch the set \{1, 4\} for the point (1, 4), and the reverse."""
    brackets = {text[:2].rstrip("-0123456789 ") for text in (given, gold)}
    return brackets == {"(", r"\{"}


def _has_another_base(given: str, gold: str) -> bool:
    """Catch 101_2 for 101_3."""
    base = r"\d_\{?(\d+)"
    given_base = re.search(base, given)
    gold_base = re.search(base, gold)
    if not (given_base and gold_base):
        return False
    return given_base[1] != gold_base[1]


def _is_unsolved_equation(given: str, gold: str) -> bool:
    """Catch 2x = 6 for 6. The digits in x_1 = 6 and f(2) = 6 are only part of a name."""
    if "=" not in given or "=" in gold:
        return False
    subscript = r"_\{?\w+\}?"
    arguments = r"(?<=[A-Za-z])\([^()]*\)"
    command = r"\\[a-z]+"
    left_side = re.sub(f"{subscript}|{arguments}|{command}", "", given.split("=")[0])
    return bool(re.search(r"\d", left_side) and re.search("[a-z]", left_side))


def _equates_different_numbers(given: str) -> bool:
    """Catch x = 3 = 4 for 4. With a comma, the answer may be a list of equations."""
    if "," in given:
        return False
    sides = {side.strip() for side in given.split("=")}
    numbers = [side for side in sides if _DECIMAL.fullmatch(side)]
    return len(numbers) > 1


def _is_row_of_numbers(given: str) -> bool:
    """Catch 1 2 for 12."""
    return bool(re.fullmatch(r"[-\d.]+( [\d.]+)+", given))
