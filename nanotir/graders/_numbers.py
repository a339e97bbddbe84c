"""_numbers.py: read plain numbers exactly, and say which gold answers are rounded."""

import re
from fractions import Fraction
from typing import Any

_DECIMAL = r"""
    [-+]? [ ]?
    (
        ( [1-9]\d{0,2} ([, ]\d{3}){1,99} | \d{1,999} )  # 1,250 or 1 250 or 1250
        ( \.\d{0,999} )?                                # and perhaps decimal places
      | \.\d{1,999}                                     # or .5
    )
"""
_SCIENTIFIC = re.compile(  # 4.7 \times 10^{4}, or the 4.7 alone
    rf"""
    (?P<decimal> {_DECIMAL} )
    ( [ ]? (\\cdot | \\times | \*) [ ]? 10\^ \{{? (?P<power> [-+]?\d{{1,3}} ) \}}? )?
    """,
    re.VERBOSE,
)
_FRACTION = re.compile(  # -\frac{13}{4} or 3\frac{1}{4}
    r"""
    (?P<sign>[-+]?) [ ]? (?P<whole>\d{0,99}) [ ]?
    \\frac\{ (?P<top>-?\d{1,99}) \}\{ (?P<bottom>-?[1-9]\d{0,99}) \}
    """,
    re.VERBOSE,
)


def is_decimal(text: str) -> bool:
    """Say whether this is a number in digits alone, as 408 and -1,250.5 are."""
    return bool(re.fullmatch(_DECIMAL, text, re.VERBOSE))


def read_decimal(text: str) -> Fraction | None:
    r"""Read a decimal exactly, with any power of ten: 1,250.5 or 1.2505 \cdot 10^3."""
    number = _SCIENTIFIC.fullmatch(text)
    if number is None:
        return None
    digits = re.sub("[, ]", "", number["decimal"])
    return Fraction(digits) * Fraction(10) ** int(number["power"] or 0)


def read_fraction(text: str) -> Fraction | None:
    r"""Read a fraction of whole numbers: 13/4, \frac{13}{4} or 3\frac{1}{4}."""
    in_latex = re.sub(r"^([-+]? ?)(\d+) ?/ ?(\d+)$", r"\1\\frac{\2}{\3}", text)
    parts = _FRACTION.fullmatch(in_latex)
    if parts is None:
        return None
    share = Fraction(int(parts["top"]), int(parts["bottom"]))
    if parts["whole"] and share < 0:
        return None
    value = int(parts["whole"] or 0) + share
    return -value if parts["sign"] == "-" else value


def last_place(text: str) -> Fraction | None:
    r"""Return the place value of the last digit: 1/10 for 45.6, and 100 for 4.5 \cdot 10^3."""
    number = _SCIENTIFIC.fullmatch(text)
    if number is None:
        return None
    _, _, places = number["decimal"].partition(".")
    return Fraction(10) ** (int(number["power"] or 0) - len(places))


def rounded_digits(gold: str) -> int:
    """Return how many digits of a gold answer may have come from rounding: 3 for 45.6.

    It is 0 for one that looks exact: 46 or 46.0, or a half or quarter such as 0.25 or 2.50.
    """
    number = _SCIENTIFIC.fullmatch(gold)
    if number is None or not re.search(r"\.0*[1-9]", number["decimal"]):
        return 0
    digits = re.sub(r"\D", "", number["decimal"]).strip("0")
    is_half_or_quarter = bool(re.search(r"\.(5|25|75)0*$", gold))
    if is_half_or_quarter and len(digits) <= 2:
        return 0
    return len(digits)


def rounds_to(value: Fraction, gold: str, *, is_measured: bool) -> bool:
    """Say whether a gold decimal may be this value, rounded: 45.6 may be 45.585 or 45.6333.

    A value with just one more digit, such as 45.63, is not plainly unrounded. It is as likely a
    wrong answer for $45.60, so it passes only for a measured quantity.
    """
    number = read_decimal(gold)
    step = last_place(gold)
    if number is None or step is None or value * number < 0:
        return False
    next_digits = round((value - number) / step * 10, 4)  # 3 for 45.63, and for 45.629999999
    if next_digits != 0 and next_digits.denominator == 1 and not is_measured:
        return False
    return abs(number) - step / 2 <= abs(value) < abs(number) + step / 2


def is_close(gap: Any, size: Any, given: str, gold: str, tolerance: float) -> bool:
    """Say whether an answer may be off by `gap`, where the gold value's magnitude is `size`.

    Both are Fractions or sympy numbers. The answers as written say if either may be rounded.
    """
    if "." not in given + gold and not tolerance:
        return bool(gap == 0)
    float_noise = min(size / 10**12, Fraction(1, 10**6))
    if gap <= float_noise:
        return True
    long_decimals = re.findall(r"\.(\d{6,})", f"{given} {gold}")  # 0.666667, but not 0.667
    is_rounding = any(gap < Fraction(1, 10 ** len(places)) for places in long_decimals)
    if is_rounding and gap <= size / 10**5:  # rounding a tiny number would lose too much
        return True
    return bool(gap <= size * Fraction(tolerance))
