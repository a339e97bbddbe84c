"""Read the unit that a problem's answer is in."""

import json
import re

from .answers import is_list_of_texts
from .columns import RawRow, as_text, get_field, parse_if_json

_NO_UNIT = ("None", "none", "null", "NULL", "nan", "NaN", "N/A", "n/a", "-")
_DECIMAL = re.compile(r"-?\d*\.?\d+")
_SUPERSCRIPTS = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹−", "-+0123456789-")
_POWER_OF_TEN = re.compile(
    r"""
    (?P<dollar> \$? ) \s*+ (?: \\times | \\cdot | [×x*] )? \s*+
    (?: 10 [ ]? \^ [ ]? [{(]? [ ]? (?P<exponent> [-+−]? \d{1,3} ) [ ]? [})]?
      | 10 (?P<raised> [⁻⁺]? [⁰¹²³⁴⁵⁶⁷⁸⁹]{1,3} )
      | 1e (?P<after_e> [-+]? \d{1,3} )
    )
    (?! [.\d] ) (?: \s | ~ | \\[,; ] | \\cdot )*
    """,
    re.VERBOSE,
)


def read_unit(row: RawRow) -> str:
    """Return the row's unit, or "" if it has none."""
    unit = get_field(row, "unit")
    if str(unit).strip() in _NO_UNIT:  # such as pandas' empty cell, the float nan
        return ""
    return as_text(unit).strip()


def move_power_of_ten(answer: str, unit: str) -> tuple[str, str]:
    r"""Move a unit's power of ten into the answer, since a model boxes the full value.

    SciBench's "6.2" in "$10^{-8} C$" becomes "6.2 \times 10^{-8}" in "$C$".
    """
    power = _POWER_OF_TEN.match(unit)
    accepted = parse_if_json(answer)
    numbers = accepted if is_list_of_texts(accepted) else [answer]
    if power is None or not all(_DECIMAL.fullmatch(number) for number in numbers):
        return answer, unit

    digits = power["exponent"] or power["raised"] or power["after_e"]
    exponent = int(digits.translate(_SUPERSCRIPTS))
    values = [rf"{number} \times 10^{{{exponent}}}" for number in numbers]
    full_answer = values[0] if len(values) == 1 else json.dumps(values)

    rest = unit[power.end() :]
    if power["dollar"] and rest.startswith("$"):  # "$10^6$ m": the maths held only the power
        return full_answer, rest[1:].strip()
    return full_answer, power["dollar"] + rest
