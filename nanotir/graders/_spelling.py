"""_spelling.py: rewrite the many ways to write an answer as one way."""

import re
from functools import lru_cache

from ._latex import NAME, bracket_pairs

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
_FUNCTIONS = "(arc)?(sin|cos|tan)h?|cot|sec|csc|exp|ln|log|sqrt"


@lru_cache(maxsize=4096)  # a vote compares each answer with every other
def respell(text: str) -> str:
    """Return the answer in standard LaTeX. Each step relies on the ones before it."""
    text = _strip_thousands_separators(text)
    text = _strip_layout(text)
    text = _unify_spaces(text)
    text = _unify_fonts(text)
    text = _unwrap_numbers(text)
    text = _unify_fractions(text)
    text = _unify_operators(text)
    text = _spell_python(text)
    text = _spell_functions(text)
    text = _brace_arguments(text)
    text = _unify_primes(text)
    text = _spell_pi(text)
    text = _spell_roots(text)
    text = _spell_symbols(text)
    text = _spell_infinity(text)
    text = _unify_subscripts(text)
    text = _unify_empty_set(text)
    text = _unify_degrees(text)
    text = _escape_percent(text)
    text = _expand_e_notation(text)
    text = _expand_repeating_decimals(text)
    text = _collapse_spaces(text)
    text = _spell_mixed_number(text)
    text = _trim(text)
    text = _unwrap_text(text)
    text = _strip_approximately(text)
    return _trim(text)


def _strip_thousands_separators(text: str) -> str:
    r"""Drop the commas that cannot be those of a list: 1{,}000 and 1,\!000 become 1000.

    So does a number that fills a pair of braces, as in \frac{1,250}{3}, or that has a group with
    a leading zero, as 1,050 does.
    """
    text = re.sub(r"(?<=\d)(\{,\}|,\\! ?)(?=\d{3}(?!\d))", "", text)
    number_in_braces = r"(?<!\\)\{\d{1,3}(,\d{3})+\}"
    with_leading_zero = r"(?<![\d,.])[1-9]\d{0,2}(,\d{3}){0,9},0\d\d(,\d{3}){0,9}(?!\d)"
    pattern = f"{number_in_braces}|{with_leading_zero}"
    return re.sub(pattern, lambda number: number[0].replace(",", ""), text)


def _strip_layout(text: str) -> str:
    r"""Drop what only changes the look: $\left(1\right)$ becomes (1). The currency \$ stays."""
    size = r"\\(displaystyle|left|middle|right|[bB]igg?[lmr]?)(?![a-zA-Z])"
    negative_space = r"\\!"
    math_delimiter = r"(?<!\\)(\$|\\[()])"
    return re.sub(f"{size}|{negative_space}|{math_delimiter}", "", text)


def _unify_spaces(text: str) -> str:
    r"""Write every kind of space as a plain one: 5\,m and 5~m become 5 m."""
    return re.sub(r"(?<!\\)\\[,;: ]|~|\\q?quad|\s", " ", text)


def _unify_fonts(text: str) -> str:
    r"""Write every font as \text: \mathrm{cm} and {\rm cm} become \text{cm}."""
    command = r"\\(text(bf|it|rm|normal)?|math(rm|it|bf|sf)|mbox) *\{"
    switch = r"\{ *\\(rm|bf) "
    return re.sub(f"{command}|{switch}", r"\\text{", text)


def _unwrap_numbers(text: str) -> str:
    r"""Take numbers and the constants i and e out of \text: 2\text{i} becomes 2i."""
    return re.sub(r"\\text\{ *([ie]|[\d.]+) *\}", r"\1", text)


def _unify_fractions(text: str) -> str:
    r"""Write every fraction alike: \dfrac{1}{2} and \frac12 become \frac{1}{2}."""
    text = re.sub(r"\\[dtc]frac", r"\\frac", text)
    argument = r" *(?:(\d)|\{ *(-?\d+) *\})"
    return re.sub(rf"\\frac{argument}{argument}", r"\\frac{\1\2}{\3\4}", text)


def _unify_operators(text: str) -> str:
    r"""Write Unicode's and Python's operators in LaTeX: −2×3**4 becomes -2\cdot 3^4."""
    text = re.sub("[−–]", "-", text)
    text = text.replace("**", "^")
    return re.sub("[×·]", r"\\cdot ", text)


def _spell_python(text: str) -> str:
    """Write Python's names and floats as in maths: np.log(2.) becomes ln(2), math.atan arctan."""
    module = r"\b(np|numpy|math|sympy|sp)\."
    text = re.sub(rf"{module}log\(", "ln(", text)
    text = re.sub(rf"({module}|\b)log(10|2)\(", r"\\log_{\3}(", text)
    text = re.sub(rf"{module}(?=[a-z]\w*\(|pi\b|e\b)", "", text)
    text = re.sub(r"\ba(?=(sin|cos|tan)\()", "arc", text)
    return re.sub(r"(?<=\d)\.(?= ?[-+*/^)]|e[-+]?\d)", "", text)


def _spell_functions(text: str) -> str:
    r"""Write functions in LaTeX: exp(7), ln 2 and \text{ln}(2) become \exp(7), \ln 2 and \ln(2)."""
    argument = r"(?= ?\(| ?\d| [a-z]\b|_)"
    text = re.sub(rf"\\(?:text|operatorname)\{{({_FUNCTIONS})\}}{argument}", r"\\\1", text)
    return re.sub(rf"(?<![\\a-zA-Z])({_FUNCTIONS}){argument}", r"\\\1", text)


def _brace_arguments(text: str) -> str:
    r"""Put roots and powers in braces: \sqrt(2^(1/3)) becomes \sqrt{2^{1/3}}, and x^-1 x^{-1}."""
    letters = list(text)
    for opening, closing in bracket_pairs(text):
        is_argument = text.endswith((r"\sqrt", "^"), 0, opening.start())
        if is_argument and opening[0] + closing[0] == "()":
            letters[opening.start()] = "{"
            letters[closing.start()] = "}"
    return re.sub(r"\^(-\d+(\.\d+)?)", r"^{\1}", "".join(letters))


def _unify_primes(text: str) -> str:
    r"""Write primes one way: z^{\prime\prime} and z″ become z''."""
    text = re.sub("[′’]", "'", text).replace("″", "''")
    primes = r"\^\{( *\\prime)+ *\}|\^\\prime"
    return re.sub(primes, lambda found: "'" * found[0].count("prime"), text)


def _spell_pi(text: str) -> str:
    r"""Write pi in LaTeX: 2π and 2pi become 2\pi."""
    return re.sub(r"π|(?<![\\a-zA-Z])pi\b", r"\\pi ", text)


def _spell_roots(text: str) -> str:
    r"""Write roots in LaTeX: √12 becomes \sqrt{12}, and √(x+1) becomes \sqrt{x+1}."""
    bare = r"√ *(\d+|[a-z])"
    in_brackets = r"√ *[({]([^(){}]*)[)}]"
    return re.sub(f"{bare}|{in_brackets}", r"\\sqrt{\1\2}", text)


def _spell_symbols(text: str) -> str:
    r"""Write the other Unicode symbols in LaTeX: x²≤4 becomes x^2\le 4."""
    for symbol, latex in _LATEX_FOR_SYMBOL.items():
        text = text.replace(symbol, latex)
    return text


def _spell_infinity(text: str) -> str:
    r"""Write infinity in LaTeX: -inf and -\text{infinity} become -\infty."""
    return re.sub(r"\\text\{ *[Ii]nfinity *\}|(?<![\\\w])([Ii]nfinity|inf)\b", r"\\infty ", text)


def _unify_subscripts(text: str) -> str:
    r"""Write a word in a subscript bare: v_{\max} and v_{\text{max}} become v_{max}."""
    word = r"(?:\\(max|min)|\\text\{ *([A-Za-z]+) *\})"
    return re.sub(rf"_\{{ *{word} *\}}|_{word}", r"_{\1\2\3\4}", text)


def _unify_empty_set(text: str) -> str:
    r"""Write the empty set one way: ∅, \varnothing and a lone \{\} become \emptyset."""
    return re.sub(r"\\varnothing|∅|^\\\{ *\\\}$", r"\\emptyset", text)


def _unify_degrees(text: str) -> str:
    r"""Write degrees one way: 30°, 30\degree and 30^{\circ} become 30^\circ."""
    return re.sub(r"°|\\degree|(\{ *\})?\^\{ *\\circ *\}", r"^\\circ", text)


def _escape_percent(text: str) -> str:
    r"""Write the percent sign in LaTeX: 35% becomes 35\%."""
    return re.sub(r"(?<!\\)%", r"\\%", text)


def _expand_e_notation(text: str) -> str:
    r"""Write 1e-05 as 1\cdot 10^{-05}, since LaTeX would take the e for Euler's number."""
    return re.sub(r"(?<=\d)[eE]\+?(-?\d+)\b", r"\\cdot 10^{\1}", text)


def _expand_repeating_decimals(text: str) -> str:
    r"""Write a repeating decimal as a fraction: 0.1\overline{6} becomes \frac{15}{90}."""

    def as_fraction(decimal: re.Match[str]) -> str:
        whole, fixed, cycle = decimal.groups()
        numerator = int(whole + fixed + cycle) - int(whole + fixed)
        denominator = "9" * len(cycle) + "0" * len(fixed)
        return rf"\frac{{{numerator}}}{{{denominator}}}"

    return re.sub(r"(?<!\d)(\d{1,99})\.(\d{0,99})\\overline\{(\d{1,99})\}", as_fraction, text)


def _collapse_spaces(text: str) -> str:
    """Shorten each run of spaces to one: "1   2" becomes "1 2"."""
    return re.sub(" +", " ", text)


def _spell_mixed_number(text: str) -> str:
    r"""Write a mixed number in LaTeX: 2 1/3 becomes 2\frac{1}{3}."""
    return re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)


def _trim(text: str) -> str:
    """Drop the outer spaces and a closing full stop: " 42. " becomes "42"."""
    return text.strip().rstrip(" .")


def _unwrap_text(text: str) -> str:
    r"""Unwrap an answer that is all text: \text{even} becomes even."""
    return re.sub(r"^\\text\{([^{}]*)\}$", r"\1", text)


def _strip_approximately(text: str) -> str:
    r"""Drop a leading "about": \approx 6.1 becomes 6.1, and x \approx 6.1 becomes x = 6.1."""
    about = r"(about|approx\.?|approximately)"
    sign = r"\\(approx|simeq|sim)(?![a-z])"
    text = re.sub(rf"^ ?({sign}|\\text\{{ ?{about} ?\}}|{about} (?=[-\d]))", "", text)
    not_a_constant = r"(?!\\pi|e[ \\])"
    return re.sub(rf"(?x) ^{not_a_constant} ({NAME}) [ ]? \\approx", r"\1 =", text)
