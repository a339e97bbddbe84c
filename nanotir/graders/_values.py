r"""_values.py: compare two single values, such as 80 mm and 8 cm, or \sqrt{8} and 2\sqrt{2}.

Plain numbers are compared here, and expressions in the helper process, which may raise
`NoVerdict`. The answers here have been respelled.
"""

import cmath
import re
from fractions import Fraction

from ._helper import NoVerdict, ask_helper, can_parse, estimate
from ._latex import INEQUALITY, has_prose, split_outside_brackets
from ._numbers import (
    is_close,
    is_decimal,
    last_place,
    read_decimal,
    read_fraction,
    rounded_digits,
    rounds_to,
)
from .units import bare_values, split_unit

_IN_BASE = re.compile(r"(?P<digits>-?\d[\dA-F.]*)_\{?(?P<base>\d+)\}?")  # 101_2
_IRRATIONAL = re.compile(r"\\(sqrt|pi|ln|log|exp|(arc)?(sin|cos|tan))|(?<![a-z\\])e(?![a-z])")


def same_value(given: str, gold: str, *, tolerance: float, finished: bool) -> bool:
    """Say whether two values are equal. With `finished`, a gold number must be worked out."""
    gold, *_ = split_outside_brackets(gold, r"\\approx")
    for claim in _claimed_values(given, gold):
        if finished and _is_unfinished(claim, gold):
            continue
        for given_value, gold_value in bare_values(claim, gold):
            if _same_bare_value(given_value, gold_value, tolerance):
                return True
    return False


def is_readable_value(answer: str) -> bool:
    """Say whether a single value is a number or an expression, with or without a unit."""
    value, _ = split_unit(answer)
    if _read_number(value) is not None or _IN_BASE.fullmatch(value):
        return True
    return not has_prose(value) and can_parse(value)


# What an answer claims. It may show its work, but may not make two guesses.


def _claimed_values(given: str, gold: str) -> list[str]:
    r"""Return what to grade: the 408 of 12 * 34 = 408, or both sides of 1/3 \approx 0.33."""
    exact, *rounded = split_outside_brackets(given, r"\\approx")
    if "=" not in gold:
        *steps, exact = split_outside_brackets(exact, "=")
        if steps and (_is_unsolved(steps[0]) or _equates_different_numbers([*steps, exact])):
            return []
    if not rounded:
        return [exact]
    if len(rounded) > 1:
        return []

    (approximation,) = rounded
    number, _ = split_unit(approximation)
    if _is_cut_short(exact, number):  # in 1/3 \approx 0.33 cm, the unit belongs to both
        return [approximation, exact + approximation.removeprefix(number)]
    if any(_is_cut_short(*pair) for pair in bare_values(exact, approximation)):
        return [approximation, exact]
    return []


def _is_unsolved(left_side: str) -> bool:
    """Say whether an equation's left side has yet to be solved, as the 2x of 2x = 6 has.

    The digits in x_1 + x_2 and f(2) are only part of a name, so they do not count.
    """
    if re.match(r"\\(sum|prod|int|lim)", left_side):  # its variable is not an unknown
        return False
    subscript = r"_\{?\w+\}?"
    arguments = r"(?<=[A-Za-z])\([^()]*\)"
    rest = re.sub(f"{subscript}|{arguments}", "", left_side)
    if re.search(INEQUALITY, rest):
        return True
    rest = re.sub(r"\\text\{[^{}]*\}|\\[a-z]+", "", rest)
    return bool(re.search(r"\d|^-", rest) and re.search("[A-Za-z]", rest))


def _equates_different_numbers(sides: list[str]) -> bool:
    """Say whether a chain of equals signs is false, as 3 = 4 is. 1/3 = 0.33 is allowed."""
    *steps, result = sides
    for step in steps:
        if "." in result and read_fraction(step) is not None and _is_cut_short(step, result):
            continue
        numbers = {_read_number(step), _read_number(result)}
        if None not in numbers and len(numbers) > 1:
            return True
    return False


def _is_cut_short(exact: str, short: str) -> bool:
    """Say whether two values agree to the last digit of `short`: 1/3 and 0.33, but not 7 and 8."""
    value = _real_value(exact)
    short_value = _real_value(short)
    if value is None or short_value is None:
        return False
    step = last_place(short) or abs(value) / 100
    return value == short_value or abs(value - short_value) < step


# Unfinished answers. 12 * 34 equals 408, but rewarding it teaches a model to box the question.


def _is_unfinished(given: str, gold: str) -> bool:
    """Say whether the gold answer is a decimal, and the given one has yet to be worked out."""
    gold_number, _ = split_unit(gold)
    if read_decimal(gold_number) is None:
        return False
    number, _ = split_unit(given, trust_letters=gold_number != gold)
    return not (_is_plain_number(number) or _is_proper_fraction(number) or _is_closed_form(number))


def _is_plain_number(text: str) -> bool:
    r"""Accept 408, 4.7 \times 10^{4}, 10^6 and 101_2."""
    is_power_of_ten = re.fullmatch(r"-?10\^\{?-?\d+\}?", text)
    return read_decimal(text) is not None or bool(is_power_of_ten or _IN_BASE.fullmatch(text))


def _is_proper_fraction(text: str) -> bool:
    r"""Accept \frac{13}{4}, but not \frac{816}{2}, which divides."""
    fraction = read_fraction(text)
    return fraction is not None and fraction.denominator > 1


def _is_closed_form(text: str) -> bool:
    r"""Accept \frac{\pi}{6} and \sqrt{2}, which no decimal can replace, but not \sqrt{144}."""
    arithmetic = r"[\d)}] ?([-+*(]|\\cdot|\\times|\\div) ?[-(]*\d+(?! ?[\d\\])"
    if not _IRRATIONAL.search(text) or "." in text or re.search(arithmetic, text):
        return False
    value = _real_value(text)
    if value is None:
        return False
    short_decimals = (round(value), Fraction(f"{float(value):.8g}"))
    return all(abs(value - short) > abs(value) / 10**13 for short in short_decimals)


# Values with no units.


def _same_bare_value(given: str, gold: str, tolerance: float) -> bool:
    """Compare two values that have no units: as numbers if both are, and else as expressions."""
    if given == gold:
        return True
    if _IN_BASE.fullmatch(given) or _IN_BASE.fullmatch(gold):
        return _same_in_base(given, gold)
    if has_prose(given) or has_prose(gold) or _is_row_of_numbers(given):
        return False
    if _rounds_to_gold(given, gold, tolerance):
        return True

    given_number = _read_number(given)
    gold_number = _read_number(gold)
    if given_number is None or gold_number is None:
        return _same_expression(given, gold, tolerance)
    return is_close(abs(given_number - gold_number), abs(gold_number), given, gold, tolerance)


def _same_in_base(given: str, gold: str) -> bool:
    """Compare numerals. For 101_2 the base may be left out, as a unit may, but 101_2 is not 101."""
    given_digits, given_base = _split_base(given)
    gold_digits, gold_base = _split_base(gold)
    same_digits = given_digits.lstrip("0") == gold_digits.lstrip("0")
    return same_digits and given_base in (None, gold_base or "10")


def _split_base(text: str) -> tuple[str, str | None]:
    """Split 101_2 into its digits and its base. The base is None if the text names none."""
    numeral = _IN_BASE.fullmatch(text)
    return (numeral["digits"], numeral["base"]) if numeral else (text, None)


def _is_row_of_numbers(given: str) -> bool:
    """Say whether this is several numbers, such as 1 2, which the parser would read as one."""
    return not is_decimal(given) and bool(re.fullmatch(r"-?[\d.]+( [\d.]+)+", given))


def _rounds_to_gold(given: str, gold: str, tolerance: float) -> bool:
    """Accept 45.585 for 45.6. A fraction or a root must match three digits: 5/11 is not 0.45."""
    is_in_digits = "." in given or read_decimal(given) is not None
    digits_needed = 2 if is_in_digits else 3
    if rounded_digits(gold) < digits_needed:
        return False
    value = _real_value(given)
    return value is not None and rounds_to(value, gold, is_measured=tolerance > 0)


def _same_expression(given: str, gold: str, tolerance: float) -> bool:
    """Say whether two expressions are equal.

    Their numerical estimates are cached, so those are compared first. Only a pair whose estimates
    are close, or missing, goes on to the slow algebra.
    """
    if not can_parse(gold):
        raise NoVerdict("the gold answer is not LaTeX that we can read")
    if not can_parse(given):
        return False
    given_estimate = estimate(given)
    gold_estimate = estimate(gold)
    if given_estimate is not None and gold_estimate is not None:
        margin = 2 * tolerance + 1e-4
        if not cmath.isclose(given_estimate, gold_estimate, rel_tol=margin, abs_tol=1e-100):
            return False
    return ask_helper(given, gold, tolerance)


def _read_number(text: str) -> Fraction | None:
    """Return the exact value of a decimal or a fraction, or None for any other text."""
    decimal = read_decimal(text)
    return read_fraction(text) if decimal is None else decimal


def _real_value(text: str) -> Fraction | None:
    """Return the value of a number, or to 15 digits that of an expression with no variables."""
    number = _read_number(text)
    if number is not None:
        return number
    value = estimate(text, allow_variables=False)
    if value is None or value.imag:
        return None
    return Fraction(f"{value.real:.15g}")
