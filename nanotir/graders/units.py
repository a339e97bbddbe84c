"""units.py: take the units off two answers, so that 80 mm can be found equal to 8 cm.

Each name stands for a multiple of a base unit. Values convert only within one base unit, so feet
do not become metres. A word that is in no table, such as "apples", is a base unit of its own.
The functions here take answers that have been respelled.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import product

from ._latex import is_word
from ._numbers import read_decimal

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
# Each base unit is followed by its other names. Those of a metric one can take a prefix.
_METRIC_UNITS = """
    m meter metre, g gram, s sec second, L l liter litre, mol mole, M molar, K kelvin, Hz,
    N newton, Pa, J joule, eV, cal, W watt, V volt, A, Ω ohm, C coulomb, F farad, H henry, T tesla
"""
_OTHER_UNITS = """
    ft foot feet, in inch inches, yd yard, mi mile, lb pound, oz ounce, mph, atm, bar,
    ° degree deg, °C celsius, °F fahrenheit, % percent, M☉, L☉, R☉,
    $ dollar, € euro, £, ¥ yen yuan, ₹ rupee
"""
_MULTIPLES = {
    "min": (Fraction(60), "s"),
    "minute": (Fraction(60), "s"),
    "h": (Fraction(3600), "s"),
    "hr": (Fraction(3600), "s"),
    "hour": (Fraction(3600), "s"),
    "cent": (Fraction(1, 100), "$"),
    "¢": (Fraction(1, 100), "$"),
    "Å": (Fraction(1, 10**10), "m"),
    "angstrom": (Fraction(1, 10**10), "m"),
}


def _list_units() -> dict[str, tuple[Fraction, str]]:
    """Return every name with its size and its base unit: "km" is 1000 of "m"."""
    units = {}
    for table, prefixes in ((_METRIC_UNITS, _PREFIXES), (_OTHER_UNITS, {"": 0})):
        for names in map(str.split, table.split(",")):
            for name, (prefix, power) in product(names, prefixes.items()):
                units[prefix + name] = (Fraction(10) ** power, names[0])
    return units | _MULTIPLES


_UNITS = _list_units()

_SIGNS = {  # units with a sign of their own, and the ways to write each
    "Å": r"\\AA\b|\u212b|\\mathring\{A\}|\\overset\{\\circ\}\{A\}",
    "€": r"\\(text)?euro\b(\{\})?",
    "£": r"\\(pounds|textsterling)\b(\{\})?",
    "¥": r"\\(text)?yen\b(\{\})?",
    "☉": r"_(\\odot|\{ ?(\\odot|☉|sun) ?\}|☉)",
}
_MONEY = re.compile(  # \$1,250.50, -€5, \$5 \text{ dollars}
    r"""
    (?P<sign>-?) (\\text\{)? \\? (?P<currency>[$€£¥₹]) (?(2) [ ]?\} ) [ ]?
    (?P<amount> [-\d., ]+ | \\frac\{\d+\}\{\d+\} ) (\\text\{[ ]?(dollars|euros)[ ]?\})?
    """,
    re.VERBOSE,
)
_VALUE_AND_LATEX_UNIT = re.compile(  # 8 \text{ cm}, \frac{1}{2}\%
    r"""
    (?P<value> .*? [\d})iec] )   # ends in a digit, a bracket, \pi, e or \circ
    [ ]?
    (?P<unit> ( (\\mu[ ]?)? \\text\{ | \^\\circ | \\% | \\Omega | [Å€£¥₹¢] | [MLR]☉ ) .* )
    """,
    re.VERBOSE,
)
_NUMBER_AND_LETTERS = re.compile(  # 8 cm and 14\sqrt{3} cm, but also 8 x
    r"""
    (?P<value> ( [-+\d.,/{}^] | [ ]? \\(frac | sqrt | pi | (cdot | times) ([ ]\d)?) )+ )
    (?P<unit> [ ]? ([A-Za-zµμΩ] | \\mu) .* )
    """,
    re.VERBOSE,
)
_DEGREES_OF_FUNCTION = re.compile(  # the 40^\circ of \cos 40^\circ is no unit of the answer
    r"\\(sin|cos|tan|cot|sec|csc) .* \^\\circ", re.VERBOSE
)
_COMMON_SYMBOLS = "mm cm km kg ml mL ft in oz lb Hz Pa eV kJ kW".split()
_SYMBOLS_LIKE_VARIABLES = "m m^2 m^3 g s h l L J N W V A K g/L N/m N/C V/m J/K W/m^2".split()
_UNIT_WORD = re.compile(  # km, /s^2, per square foot, meters squared
    r"""
    (?P<per> / | per[ ] )? [ ]?
    (?P<shape> square[ ] | sq[ ] | cubic[ ] )?
    (?P<name> [A-Za-zµΩ°%$€£¥₹¢Å☉]+ )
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
      | plus | minus | pi | mod | modulo | base | binary | octal | hex | hexadecimal | repeating
      | recurring | doubled? | tripled? | twice | root | times[ ]\w+ | over | below
      | negative | factorial | cubed
      | half | halves | thirds? | quarters? | (four|fif|six|seven|eigh|nin|ten)ths?
      | tens | dozens?
      | hundred\w* | thousand\w* | [a-z]+illion\w* | bn | mil | mille | lakhs? | crores?
      # The same in the other languages that use Latin letters. Any other script is refused anyway.
      | (mi|bi|tri) l+ [hijy]* (on|oe|ao|ard|ar|un)\w* | mil+i?(a|er|ier)s? | mrd | mio | mld | mln
      | \w*(tausend|duizend|tusen|tusind|hundert|honderd|hundra)\w* | tys\w* | tisic\w*
      | cien | cientos | cent(o|ain|en|ina)\w* | juta | ribu | ratus
      | dutzend\w* | do(uzain|cen|zzin|zijn)\w* | duzias? | halb\w* | demie?s? | medi[oa]s?
      | oder | ou | o | oppure | of[ ](meer|minder) | eller | lub | atau | und | et | y | en
      | mehr | weniger | moins | mas | menos | mais | piu | meno | nicht | pas | non | nao
      | vielleicht | quizas? | forse | talvez | hoch | mal[ ]\w+ | fois[ ]\w+ | negati[fv]\w*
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
    given_has_unit = split_unit(given)[1] is not None
    gold_has_unit = split_unit(gold)[1] is not None
    given, given_unit = split_unit(given, trust_letters=gold_has_unit)
    gold, gold_unit = split_unit(gold, trust_letters=given_has_unit)

    if given_unit and gold_unit:
        if given_unit.powers != gold_unit.powers:
            return []
        ratio = given_unit.scale / gold_unit.scale
        if ratio == 1:
            return [(given, gold)]
        return [(_times(given, str(ratio)), gold)]

    if _is_in(given_unit, "%") and re.match(r"0?\.|\\frac", gold):
        return [(_times(given, "1/100"), gold)]  # the gold answer is a share, and 0.5% is not 0.5
    for base, factor in (("%", "1/100"), ("°", r"\pi/180")):
        if _is_in(given_unit, base):
            return [(given, gold), (_times(given, factor), gold)]
        if _is_in(gold_unit, base):
            return [(given, gold), (given, _times(gold, factor))]
    return [(given, gold)]


def _is_in(unit: _Unit | None, base: str) -> bool:
    """Say whether `base` is the only base unit of `unit`."""
    return unit is not None and list(unit.powers) == [base]


def _times(value: str, factor: str) -> str:
    """Return the LaTeX for a value multiplied by a factor."""
    return rf"({value}) \cdot {factor}"


def split_unit(text: str, trust_letters: bool = False) -> tuple[str, _Unit | None]:
    r"""Split 8 \text{ cm} into 8 and its unit. An answer that has no unit comes back whole.

    With `trust_letters`, the m of 2m is metres. That is safe if the other answer has a unit.
    """
    spelled = _spell_signs(text)
    money = _MONEY.fullmatch(spelled)
    if money:
        return money["sign"] + money["amount"].strip(), _Unit(Fraction(1), {money["currency"]: 1})

    angle = _DEGREES_OF_FUNCTION.search(spelled)
    search_from = angle.end() - 1 if angle else 0  # a unit can only come after a function's angle
    in_latex = _VALUE_AND_LATEX_UNIT.fullmatch(spelled, search_from)
    parts = in_latex or _NUMBER_AND_LETTERS.fullmatch(spelled)
    if not parts:
        return text, None
    value = spelled[: parts.start("unit")].strip()
    words = _as_words(parts["unit"])
    unit = _parse_unit(words)
    if unit is None or value.count("{") != value.count("}") or not re.search(r"\w", value):
        return text, None

    if len(words) == 1 and not unit.is_known:  # the x of 2\mathrm{x}
        return text, None
    is_trusted = in_latex or (trust_letters and unit.is_known)
    if not is_trusted and _is_algebra(value, parts["unit"], unit):
        return text, None
    if not unit.powers or "unit" in unit.powers:  # "5 square units" names no unit
        return value, None
    return value, unit


def _spell_signs(text: str) -> str:
    r"""Write each unit that has a sign as that sign: \AA becomes Å, and M_\odot becomes M☉."""
    for sign, spellings in _SIGNS.items():
        text = re.sub(spellings, sign, text)
    return text


def _is_algebra(value: str, letters: str, unit: _Unit) -> bool:
    """Say whether the plain letters after a value are variables, and not a unit."""
    words = _as_words(letters)
    names = [word["name"] for word in _UNIT_WORD.finditer(words)]
    is_set_apart = letters.startswith(" ") and (read_decimal(value) is not None or "/" in value)

    if not unit.is_known:  # "2 apples", but not "2 x" or "3 abcd"
        are_nouns = all(len(name) >= 4 and name.islower() and is_word(name) for name in names)
        return not (letters.startswith(" ") and are_nouns)
    if any(len(name) > 2 or name in _COMMON_SYMBOLS for name in names):  # "2cm", "2 kg m/s"
        return False
    if unit.powers.get("s", 0) < 0 and len(names) > 1:  # "2 m/s"
        return False
    is_one_symbol = len(words) == 2 and words.isalpha()
    if is_one_symbol or words in _SYMBOLS_LIKE_VARIABLES:  # "2 mg" and "2 m", but not "2m"
        return not is_set_apart
    return True  # "4 m g h", "2 m^5"


def _as_words(latex: str) -> str:
    r"""Write a unit without LaTeX: \text{ m}/\text{s}^{2} becomes m/s^2."""
    # Keep the words, with spaces between: \text{N}\cdot\text{m} becomes N m.
    words = re.sub(r"\\text\{|\\cdot|[.]", " ", latex).replace("}☉", "☉")
    words = words.replace(r"\%", "%")
    words = re.sub(r"[{}]", "", words)

    # Write symbols as the tables do: \mu m becomes µm, and "degrees Celsius" becomes °C.
    words = re.sub(r"(\b[kmM])? *\\Omega", r" \1Ω", words)
    words = words.replace(r"^\circ", "°")
    words = re.sub(r"(°|degrees?) *([CF])(elsius|ahrenheit)?\b", r"°\2", words)
    words = re.sub(r"\\mu *|μ", "µ", words)  # the Greek letter becomes the micro sign

    # Leave one space between words, and none before ^ or after /: "m/ s ^2" becomes "m/s^2".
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
