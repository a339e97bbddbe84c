"""units.py: take the units off two answers, so that 80 mm can be found equal to 8 cm.

Each name stands for a multiple of a base unit. Values convert only within one base unit, so feet
do not become metres. A word that is in no table, such as "apples", is a base unit of its own.
The functions here take answers that have been respelled.
"""

import re
from dataclasses import dataclass
from fractions import Fraction

_PREFIXES = {  # each with its power of ten
    "G": 9,
    "M": 6,
    "k": 3,
    "d": -1,
    "c": -2,
    "m": -3,
    "µ": -6,
    "n": -9,
    "p": -12,
    "": 0,
    "kilo": 3,
    "centi": -2,
    "milli": -3,
}
_METRIC_UNITS = {  # each base unit with its other names; any name can take a prefix
    "m": ["meter", "metre"],
    "g": ["gram"],
    "s": ["sec", "second"],
    "L": ["l", "liter", "litre"],
    "mol": ["mole"],
    "J": ["joule"],
    "N": ["newton"],
    "Pa": [],
    "W": ["watt"],
    "V": ["volt"],
    "A": [],
    "Hz": [],
    "K": ["kelvin"],
    "eV": [],
    "cal": [],
    "Ω": ["ohm"],
}
_OTHER_UNITS = {  # these take no prefix
    "ft": ["foot", "feet"],
    "in": ["inch", "inches"],
    "yd": ["yard"],
    "mi": ["mile"],
    "lb": ["pound"],
    "oz": ["ounce"],
    "atm": [],
    "bar": [],
    "mph": [],
    "°": ["degree", "deg"],
    "%": ["percent"],
    "$": ["dollar"],
    "°C": ["celsius"],
    "°F": ["fahrenheit"],
}
_MULTIPLES = {
    "min": (Fraction(60), "s"),
    "minute": (Fraction(60), "s"),
    "h": (Fraction(3600), "s"),
    "hr": (Fraction(3600), "s"),
    "hour": (Fraction(3600), "s"),
    "cent": (Fraction(1, 100), "$"),
}


def _list_units() -> dict[str, tuple[Fraction, str]]:
    """Return every name with its size and its base unit: "km" is 1000 of "m"."""
    units = {}
    for base, other_names in _METRIC_UNITS.items():
        for name in [base, *other_names]:
            for prefix, power in _PREFIXES.items():
                units[prefix + name] = (Fraction(10) ** power, base)
    for base, other_names in _OTHER_UNITS.items():
        for name in [base, *other_names]:
            units[name] = (Fraction(1), base)
    return units | _MULTIPLES


_UNITS = _list_units()

_MONEY = re.compile(  # \$1,250.50, -\$5 \text{ dollars}
    r"(?P<sign>-?)\\\$ ?(?P<amount>[-\d., ]+)(\\text\{ ?dollars ?\})?"
)
_VALUE_AND_LATEX_UNIT = re.compile(  # 8 \text{ cm}, \frac{1}{2}\%
    r"""
    (?P<value> .*? [\d})ie] )   # ends in a digit, a bracket, \pi or e
    [ ]?
    (?P<unit> (\\text\{ | \^\\circ | \\% | \\mu | \\Omega) .* )
    """,
    re.VERBOSE,
)
_NUMBER_AND_LETTERS = re.compile(  # 8 cm, but also 8 x
    r"""
    (?P<value> [-\d.,/]+ (\\cdot [ ]? 10\^\{-?\d+\})? )
    (?P<unit> [ ]? [A-Za-z] .* )
    """,
    re.VERBOSE,
)
_UNIT_WORD = re.compile(  # km, /s^2, per square foot, meters squared
    r"""
    (?P<per> / | per[ ] )? [ ]?
    (?P<shape> square[ ] | sq[ ] | cubic[ ] )?
    (?P<name> [A-Za-zµΩ°%$]+ )
    (\^ (?P<exponent> -?\d ))?
    (?P<squared> [ ]squared )? [ ]?
    """,
    re.VERBOSE,
)
_NOT_A_UNIT = re.compile(  # words that would change the number before them, or hedge on it
    r"""
    \b(
        or | and | not | no | to | if | at | but | than | more | less | fewer
      | maybe | perhaps | probably | possibly | unless | wrong | incorrect
      | plus | minus | times[ ]\w+ | over | below | negative | factorial | cubed
      | half | halves | thirds? | quarters? | dozens?
      | hundred\w* | thousand\w* | [a-z]+illion\w*
    )\b
    | ^squared
    """,
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class _Unit:
    """A multiple of base units: km/s has the scale 1000 and the powers {"m": 1, "s": -1}."""

    scale: Fraction
    powers: dict[str, int]
    is_known: bool = True  # every word of it is in the tables


def bare_values(given: str, gold: str) -> list[tuple[str, str]]:
    """Return pairs of values without units. The answer is right if the two of any pair are equal.

    A unit that only one side names is taken for the one that the question asked for. Percentages
    and degrees may also be converted then: 35% is right for both 35 and 0.35.
    """
    given, given_unit = split_unit(given)
    gold, gold_unit = split_unit(gold)

    if given_unit and gold_unit:
        if given_unit.powers != gold_unit.powers:
            return []
        ratio = given_unit.scale / gold_unit.scale
        if ratio == 1:
            return [(given, gold)]
        return [(_times(given, str(ratio)), gold)]

    if _is_in(given_unit, "%"):
        as_share = (_times(given, "1/100"), gold)
        if re.match(r"0?\.|\\frac", gold):  # the gold answer is a share, and 0.5% is not 0.5
            return [as_share]
        return [(given, gold), as_share]
    if _is_in(gold_unit, "%"):
        return [(given, gold), (given, _times(gold, "1/100"))]
    if _is_in(given_unit, "°"):
        return [(given, gold), (_times(given, r"\pi/180"), gold)]
    if _is_in(gold_unit, "°"):
        return [(given, gold), (given, _times(gold, r"\pi/180"))]
    return [(given, gold)]


def _is_in(unit: _Unit | None, base: str) -> bool:
    return unit is not None and list(unit.powers) == [base]


def _times(value: str, factor: str) -> str:
    return rf"({value}) \cdot {factor}"


def split_unit(text: str) -> tuple[str, _Unit | None]:
    r"""Split 8 \text{ cm} into 8 and its unit. An answer that has no unit comes back whole."""
    money = _MONEY.fullmatch(text)
    if money:
        return money["sign"] + money["amount"].strip(), _Unit(Fraction(1), {"$": 1})

    in_latex = _VALUE_AND_LATEX_UNIT.fullmatch(text)
    parts = in_latex or _NUMBER_AND_LETTERS.fullmatch(text)
    if not parts:
        return text, None
    unit = _parse_unit(_as_words(parts["unit"]))
    if unit is None:
        return text, None
    if not in_latex and _is_algebra(parts["unit"], unit):
        return text, None

    value = parts["value"].strip()
    if not unit.powers or "unit" in unit.powers:  # "5 square units" names no unit
        return value, None
    return value, unit


def _is_algebra(letters: str, unit: _Unit) -> bool:
    """Tell the algebra in "2 x" and "2m" from the units in "2 m", "2cm" and "2 apples"."""
    if re.fullmatch(r" [a-z]{4,}", letters):
        return False
    return len(letters) == 1 or not unit.is_known


def _as_words(latex: str) -> str:
    r"""Write a unit without LaTeX: \text{ m}/\text{s}^{2} becomes m/s^2."""
    words = _strip_markup(latex)
    words = _spell_unit_symbols(words)
    return _close_up_spaces(words)


def _strip_markup(latex: str) -> str:
    r"""Keep the words of a unit, with spaces between: \text{N}\cdot\text{m} becomes N m."""
    words = re.sub(r"\\text\{|\\cdot|[.]", " ", latex)
    words = words.replace(r"\%", "%")
    return re.sub(r"[{}]", "", words)


def _spell_unit_symbols(words: str) -> str:
    r"""Write symbols as the tables do: \mu m becomes µm, and "degrees Celsius" becomes °C."""
    words = words.replace(r"\Omega", "Ω")
    words = words.replace(r"^\circ", "°")
    words = re.sub(r"(°|degrees?) *([CF])(elsius|ahrenheit)?\b", r"°\2", words)
    return re.sub(r"\\mu *|μ", "µ", words)  # the Greek letter becomes the micro sign


def _close_up_spaces(words: str) -> str:
    """Leave one space between words, and none before ^ or after /: "m/ s ^2" becomes "m/s^2"."""
    words = " ".join(words.split())
    return re.sub(r" +(?=\^)|(?<=/) +", "", words)


def _parse_unit(words: str) -> _Unit | None:
    """Read words such as "km per hour" as a unit, or return None if they cannot be one."""
    left_over = _UNIT_WORD.sub("", words)
    if left_over or len(words.split()) > 5 or _NOT_A_UNIT.search(words):
        return None

    scale = Fraction(1)
    powers: dict[str, int] = {}
    is_known = True
    sign = 1
    for word in _UNIT_WORD.finditer(words):
        if word["per"]:
            sign = -1  # and for all that follows: J/mol K is J/(mol K)
        power = sign * _exponent(word)
        singular = _singular(word["name"])
        entry = _UNITS.get(word["name"]) or _UNITS.get(singular)
        if entry is None:
            is_known = False
            entry = (Fraction(1), singular)
        size, base = entry
        scale *= size**power
        powers[base] = powers.get(base, 0) + power
    return _Unit(scale, powers, is_known)


def _exponent(word: re.Match[str]) -> int:
    """Return the power that a word is raised to: 2 for m^2, "square m" and "m squared"."""
    if word["exponent"]:
        return int(word["exponent"])
    if word["shape"] == "cubic ":
        return 3
    if word["shape"] or word["squared"]:
        return 2
    return 1


def _singular(name: str) -> str:
    """Turn "Meters" into "meter". In a symbol such as "ms", the case and the s both matter."""
    if len(name) <= 2:
        return name
    return name.lower().removesuffix("s")
