"""_compare.py: the helper process's program, which reads and compares expressions.

Each line of stdin is a question in JSON: ["describe", answer], or ["compare", given, gold,
tolerance]. Each line of stdout is a reply in JSON, or a string that says why there is none.

LaTeX is read by latex2sympy2_extended, which is math-verify's parser, and sympy does the algebra.
math-verify itself is not used: to it H is h, all tiny numbers are equal, and so are all equations
with no real solution.

_helper.py runs this file by its path, so it cannot import its neighbours in the usual way.
"""

import cmath
import contextlib
import json
import random
import re
import resource
import runpy
import signal
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

is_close = runpy.run_path(str(Path(__file__).with_name("_numbers.py")))["is_close"]

_MEMORY_BYTES = 2 << 30

_Same = Callable[[Any, Any], bool]


def main(cpu_seconds: float) -> None:
    """Answer each question on stdin. The process is killed if one takes over `cpu_seconds`."""
    print("ready", flush=True)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))

    for line in sys.stdin:
        question, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends this process
        reply: Any
        try:
            reply = _describe(*arguments) if question == "describe" else _compare(*arguments)
        except Exception as error:
            reply = repr(error)
        print(json.dumps(reply), flush=True)


# Reading.


@lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    """Read the whole of `latex` as a sympy value with exact decimals, or return None."""
    latex = _spell_out_products(_name_variables(latex))
    if re.search(r"""['"]|\\ldots|\d_|\\approx|\\pm""", latex):  # the parser would drop these
        return None
    try:
        value = latex2sympy(
            latex,
            is_real=True,
            convert_degrees=True,
            normalization_config=NormalizationConfig(
                malformed_operators=True, nits=True, boxed="none"
            ),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except Exception:  # the parser raises nothing narrower
        return None
    return value if isinstance(value, sympy.Basic | sympy.MatrixBase) else None


def _name_variables(latex: str) -> str:
    r"""Rename what the parser would misread. To it z' is z, and I and \gamma are constants."""
    # Each gets a subscript: z'' becomes z_{pp0}, \gamma becomes g_{m0}, and I becomes I_{c0}.
    latex = re.sub(r"(?<=[A-Za-z])'+", lambda primes: f"_{{{'p' * len(primes[0])}0}}", latex)
    latex = re.sub(r"\\([gG])amma(?! ?[(_a-z])", r"\1_{m0}", latex)
    return re.sub(r"\\[A-Za-z]+|I(?!_)", lambda x: "I_{c0}" if x[0] == "I" else x[0], latex)


def _spell_out_products(latex: str) -> str:
    r"""Write 2(3) as 2 \cdot (3). The parser would add the two, as it does for 2\frac{1}{2}."""
    left_factor = r"((?<![_^\d])\d+|\))"
    number_follows = r"(?=\([\d ]+\)|\(\\frac\{\d+\}\{\d+\}\)|\\binom|(?<=\))\d)"
    return re.sub(f"{left_factor} ?{number_follows}", r"\1 \\cdot ", latex)


def _exact(value: Any) -> Any:
    """Evaluate an expression, with each decimal as the exact fraction that was written."""
    decimals = {decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)}
    return value.xreplace(decimals).doit()


def _describe(latex: str) -> dict[str, Any] | None:
    """Return an expression's "estimate" and whether it "has_variables", or None if unreadable."""
    value = _parse(latex)
    if value is None:
        return None
    estimate = _estimate(value) if _is_scalar(value) else None
    return {"estimate": estimate, "has_variables": bool(value.free_symbols)}


def _estimate(value: Any, seed: int = 0) -> tuple[float, float] | None:
    """Return a value's real and imaginary parts, with each variable at a point set by its name."""
    point = {}
    for variable in value.free_symbols:
        point[variable] = sympy.Rational(random.Random(f"{variable} {seed}").uniform(1, 2))
    try:
        number = complex(_exact(value).evalf(20, subs=point))
    except (TypeError, ValueError, ArithmeticError, AttributeError):  # f(x), say, has no value
        return None
    return (number.real, number.imag) if cmath.isfinite(number) else None


# Comparing.


def _compare(given_latex: str, gold_latex: str, tolerance: float) -> bool:
    """Say whether two expressions are equal: as scalars, as matrices, as relations or as sets."""
    given = _parse(given_latex)
    gold = _parse(gold_latex)
    near = partial(is_close, given=given_latex, gold=gold_latex, tolerance=tolerance)
    same = partial(_same_scalar, near=near)

    if _is_scalar(given) and _is_scalar(gold):
        return same(given, gold)
    if getattr(given, "is_Matrix", False) and getattr(gold, "is_Matrix", False):
        given = sympy.Matrix(_exact(given))
        gold = sympy.Matrix(_exact(gold))
        return given.shape == gold.shape and all(map(same, given, gold))
    if _relations(given) and _relations(gold):
        if _same_relations(_relations(given), _relations(gold), same):
            return True
        if given.free_symbols != gold.free_symbols:
            return False
    return _same_set(_as_set(given), _as_set(gold))


def _is_scalar(value: Any) -> bool:
    """Say whether a value is a number or a formula, and not a matrix, a set or a relation."""
    return isinstance(value, sympy.Expr) and bool(value.is_scalar) and not value.is_Matrix


def _same_scalar(given: Any, gold: Any, near: Callable[[Any, Any], bool]) -> bool:
    """Compare numbers to 60 digits or by `near`, and the rest by simplifying their difference."""
    if not (_is_scalar(given) and _is_scalar(gold)):
        return False
    given = _exact(given)
    gold = _exact(gold)
    if given.has(sympy.nan, sympy.zoo):  # 1/0 is not 2/0
        return False
    if given == gold:
        return True

    gap = abs(gold - given)
    size = abs(gold)
    if not (_is_finite_number(gap) and _is_finite_number(size)):
        return bool(_as_constant(gold - given) == 0)
    if not gap.is_Rational:
        gap = gap.evalf(60)
    if not size.is_Rational:
        size = size.evalf(60)
    if gap <= min(size, 1) / 10**40:  # equal, as far as 60 digits can tell
        return True
    if size == 0:
        return bool(_as_constant(given) == 0)
    return near(gap, size)


def _as_constant(value: Any) -> Any:
    """Return the number that an expression simplifies to, or NaN if it depends on a variable."""
    here = _estimate(value, seed=0)
    there = _estimate(value, seed=1)
    if here and there and not cmath.isclose(complex(*here), complex(*there), abs_tol=1e-30):
        return sympy.nan  # it differs between two points, so the slow `simplify` is not needed
    value = sympy.simplify(value)
    return value if value.is_number else sympy.nan


def _is_finite_number(value: Any) -> bool:
    return bool(value.is_number) and value.is_finite is not False  # None means "cannot tell"


def _relations(value: Any) -> list[Any]:
    """Return the links of a chain, each pointing one way: p > q > r gives q < p and r < q."""
    links = value.args if isinstance(value, sympy.And) else [value]
    if not all(isinstance(link, sympy.Rel) for link in links):
        return []
    return [link.reversed if link.rel_op in (">", ">=") else link for link in links]


def _same_relations(given: list[Any], gold: list[Any], same: _Same) -> bool:
    """Say whether each link of either chain is a link of the other."""
    matches = [[_same_relation(link, other, same) for other in gold] for link in given]
    each_given_matches = all(any(row) for row in matches)
    each_gold_matches = all(any(column) for column in zip(*matches, strict=True))
    return each_given_matches and each_gold_matches


def _same_relation(given: Any, gold: Any, same: _Same) -> bool:
    """Accept a multiple of an equation, and a positive multiple of an inequality."""
    if given.rel_op != gold.rel_op or not all(map(_is_scalar, given.args + gold.args)):
        return False
    if same(given.lhs, gold.lhs) and same(given.rhs, gold.rhs):
        return True
    given_gap = _exact(given.lhs) - _exact(given.rhs)
    gold_gap = _exact(gold.lhs) - _exact(gold.rhs)
    if not gold_gap.free_symbols:
        return False
    if gold.rel_op in ("<", "<="):
        return bool(_as_constant(given_gap / gold_gap).is_positive)
    # Clear denominators, so that y = 1/x is xy = 1.
    given_numerator, _ = given_gap.as_numer_denom()
    gold_numerator, _ = gold_gap.as_numer_denom()
    return bool(_as_constant(given_numerator / gold_numerator).is_nonzero)


def _as_set(value: Any) -> Any:
    """Return a set of numbers, or the one that an inequality in one variable allows, or None."""
    if isinstance(value, sympy.Set):
        return _exact(value)
    links = _relations(value)
    if not links or len(value.free_symbols) != 1 or any(link.rel_op == "==" for link in links):
        return None
    allowed = sympy.S.Reals
    for link in links:
        allowed &= _allowed_by(link)
    return None if allowed.is_empty else allowed


@lru_cache(maxsize=1024)
def _allowed_by(link: Any) -> Any:
    r"""Solve one inequality. The x < \infty of 0 < x < \infty allows every number."""
    link = _exact(link)
    if link == sympy.true:
        return sympy.S.Reals
    try:
        return link.as_set()
    except NotImplementedError:
        return sympy.S.EmptySet


def _same_set(given: Any, gold: Any) -> bool:
    """Say whether two sets have the same members. None, which is not a set, equals nothing."""
    if given is None or gold is None:
        return False
    return bool(given == gold or given.symmetric_difference(gold).is_empty)
