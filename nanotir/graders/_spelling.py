"""_spelling.py: rewrite the many ways to write an answer as one way."""

import re
from collections.abc import Callable
from functools import lru_cache

from ._latex import NAME, bracket_pairs

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]  # a pattern, and what replaces it

_LATEX_FOR_SYMBOL = {
    "∞": r"\infty ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "±": r"\pm ",
    "∓": r"\mp ",
    "∪": r"\cup ",
    "∈": r"\in ",
    "≈": r"\approx ",
    "≠": r"\ne ",
    "÷": r"\div ",
    "<=": r"\le ",
    ">=": r"\ge ",
    r"\leqslant": r"\le ",
    r"\geqslant": r"\ge ",
    r"\lbrace": r"\{",
    r"\rbrace": r"\}",
    "²": "^2",
    "³": "^3",
}
_GREEK = "pi|alpha|beta|gamma|delta|theta|lambda|sigma|phi|omega"
_FUNCTIONS = "(arc)?(sin|cos|tan)h?|cot|sec|csc|exp|ln|log|sqrt"
_BEFORE_ARGUMENT = r"(?= ?\(| ?\d| [a-z]\b|_)"
_MODULE = r"\b(np|numpy|math|sympy|sp)\."
_FRACTION_PART = r" *(?:(\d)|\{ *(-?\d+) *\})"
_SUBSCRIPT_WORD = r"(?:\\(max|min)|\\text\{ *([A-Za-z]+) *\})"
_ABOUT = r"(about|approx\.?|approximately)"


@lru_cache(maxsize=4096)  # a majority vote compares each answer with every other
def respell(text: str) -> str:
    """Return the answer in standard LaTeX. Each rule relies on the ones before it."""
    text = _rewrite(text, _NOTATION)
    text = _brace_arguments(text)
    text = _trim(_rewrite(text, _SYMBOLS))
    return _trim(_rewrite(text, _WHOLE_ANSWER))


def _rewrite(text: str, rules: list[_Rule]) -> str:
    """Apply each rule to the whole text, in order."""
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _trim(text: str) -> str:
    """Drop the outer spaces and a closing full stop: " 42. " becomes "42"."""
    return text.strip().rstrip(" .")


def _brace_arguments(text: str) -> str:
    r"""Put roots and powers in braces: \sqrt(2^(1/3)) becomes \sqrt{2^{1/3}}, and x^-1 x^{-1}."""
    letters = list(text)
    for opening, closing in bracket_pairs(text):
        is_argument = text.endswith((r"\sqrt", "^"), 0, opening.start())
        if is_argument and opening[0] + closing[0] == "()":
            letters[opening.start()] = "{"
            letters[closing.start()] = "}"
    return re.sub(r"\^(-\d+(\.\d+)?)", r"^{\1}", "".join(letters))


def _without_commas(number: re.Match[str]) -> str:
    return number[0].replace(",", "")


def _as_fraction(repeating_decimal: re.Match[str]) -> str:
    r"""Write a repeating decimal as a fraction: 0.1\overline{6} becomes \frac{15}{90}."""
    whole, fixed, cycle = repeating_decimal.groups()
    numerator = int(whole + fixed + cycle) - int(whole + fixed)
    denominator = "9" * len(cycle) + "0" * len(fixed)
    return rf"\frac{{{numerator}}}{{{denominator}}}"


_NOTATION: list[_Rule] = [
    ("[！-～]", lambda wide: chr(ord(wide[0]) - 0xFEE0)),  # full-width forms: （ is (
    # Commas that cannot be those of a list: 1{,}000 and 1,\!000, 4{,}2, {1,250}, and 1,050.
    (r"(?<=\d)(\{,\}|,\\! ?)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d\d?(?!\d))", "."),
    (r"(?<!\\)\{\d{1,3}(,\d{3})+\}", _without_commas),
    (r"(?<![\d,.])[1-9]\d{0,2}(,\d{3}){0,9},0\d\d(,\d{3}){0,9}(?!\d)", _without_commas),
    # What only changes the look: $\left(1\right)$ becomes (1). The currency \$ stays.
    (r"\\(displaystyle|left|middle|right|[bB]igg?[lmr]?)(?![a-zA-Z])|\\!|(?<!\\)(\$|\\[()])", ""),
    (r"(?<!\\)\\[,;: ]|~|\\q?quad|\s", " "),
    # Every font becomes \text, and numbers and the constants i and e come out of that.
    (r"\\(text(bf|it|rm|normal)?|math(rm|it|bf|sf)|mbox) *\{|\{ *\\(rm|bf) ", r"\\text{"),
    (r"\\text\{ *([ie]|[\d.]+) *\}", r"\1"),
    # \dfrac{1}{2} and \frac12 become \frac{1}{2}.
    (r"\\[dtc]frac", r"\\frac"),
    (rf"\\frac{_FRACTION_PART}{_FRACTION_PART}", r"\\frac{\1\2}{\3\4}"),
    # Unicode's and Python's operators: −2×3**4 becomes -2\cdot 3^4.
    ("[−–]", "-"),
    ("\N{FRACTION SLASH}", "/"),
    (r"\*\*", "^"),
    ("[×·]", r"\\cdot "),
    # Python's names and floats: np.log(2.) becomes ln(2), and math.atan becomes arctan.
    (rf"{_MODULE}log\(", "ln("),
    (rf"({_MODULE}|\b)log(10|2)\(", r"\\log_{\3}("),
    (rf"{_MODULE}(?=[a-z]\w*\(|pi\b|e\b)", ""),
    (r"\ba(?=(sin|cos|tan)\()", "arc"),
    (r"(?<=\d)\.(?= ?[-+*/^)]|e[-+]?\d)", ""),
    # Functions: \text{ln}(2) and exp(7) become \ln(2) and \exp(7).
    (rf"\\(?:text|operatorname)\{{({_FUNCTIONS})\}}{_BEFORE_ARGUMENT}", r"\\\1"),
    (rf"(?<![\\a-zA-Z])({_FUNCTIONS}){_BEFORE_ARGUMENT}", r"\\\1"),
]
_SYMBOLS: list[_Rule] = [
    # Primes: z″ and z^{\prime\prime} become z''.
    ("[′’]", "'"),
    ("″", "''"),
    (r"\^\{( *\\prime)+ *\}|\^\\prime", lambda primes: "'" * primes[0].count("prime")),
    # Letters and symbols in LaTeX: π, theta, √12, √(x+1), ≤, inf, ∅, ° and %.
    ("π", r"\\pi "),
    (rf"(?<![\\a-zA-Z])({_GREEK})\b", r"\\\1 "),
    (r"√ *(\d+|[a-z])|√ *[({]([^(){}]*)[)}]", r"\\sqrt{\1\2}"),
    ("|".join(map(re.escape, _LATEX_FOR_SYMBOL)), lambda symbol: _LATEX_FOR_SYMBOL[symbol[0]]),
    (r"\\text\{ *[Ii]nfinity *\}|(?<![\\\w])([Ii]nfinity|inf)\b", r"\\infty "),
    (r"\\varnothing|∅|^\\\{ *\\\}$", r"\\emptyset"),
    (r"°|\\degree|(\{ *\})?\^\{ *\\circ *\}", r"^\\circ"),
    (r"(?<!\\)%", r"\\%"),
    # v_{\max} and v_{\text{max}} become v_{max}.
    (rf"_\{{ *{_SUBSCRIPT_WORD} *\}}|_{_SUBSCRIPT_WORD}", r"_{\1\2\3\4}"),
    # 1e-05 becomes 1\cdot 10^{-05}, since LaTeX would take the e for Euler's number.
    (r"(?<=\d)[eE]\+?(-?\d+)\b", r"\\cdot 10^{\1}"),
    # 0.1\overline{6} becomes \frac{15}{90}, and 2 1/3 becomes 2\frac{1}{3}.
    (r"(?<!\d)(\d{1,99})\.(\d{0,99})\\overline\{(\d{1,99})\}", _as_fraction),
    (" +", " "),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
]
_WHOLE_ANSWER: list[_Rule] = [
    (r"^\\text\{([^{}]*)\}$", r"\1"),  # \text{even} becomes even
    # \approx 6.1 and "about 6.1" become 6.1, and x \approx 6.1 becomes x = 6.1, but \pi stays.
    (rf"^ ?(\\(approx|simeq|sim)(?![a-z])|\\text\{{ ?{_ABOUT} ?\}}|{_ABOUT} (?=[-\d]))", ""),
    (rf"(?x) ^(?!\\pi|e[ \\]) ({NAME}) [ ]? \\approx", r"\1 ="),
]
