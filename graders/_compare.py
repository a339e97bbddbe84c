"""_compare.py: the helper process's program, which compares expressions by math-verify.

Each line of stdin is a question in JSON: [given, gold, places, tolerance]. Each line of stdout is
a reply in JSON: true, false, or a string that says why there is no verdict.

The helper runs this file by its path, so it can import nothing else of this folder. The caller
imports it for `is_close`, so math-verify and sympy, which are slow to load, are imported only
inside the functions that the helper runs.
"""

import contextlib
import json
import logging
import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

CPU_SECONDS = 3  # not seconds on the clock: a busy machine must not cost reward
_MEMORY_BYTES = 2 << 30


def is_close(gap: Any, size: Any, places: int, tolerance: float) -> bool:
    """Say whether an answer may be off by `gap`, where the gold value's magnitude is `size`.

    Both are Fractions or sympy numbers. `places` is how many decimal places one of the answers
    was rounded to, if six or more, and otherwise 0.
    """
    float_noise = min(size / 10**12, Fraction(1, 10**6))
    if gap <= float_noise:
        return True
    is_rounding = places > 0 and gap < Fraction(1, 10**places)
    if is_rounding and gap <= size / 10**5:  # rounding a tiny number would lose too much
        return True
    return bool(gap <= size * Fraction(tolerance))


def _main() -> None:
    """Reply to each question on stdin, until the caller closes it."""
    import math_verify

    logging.disable()  # math-verify warns that the time limit is ours to set
    library_test = math_verify.grader.sympy_numeric_eq
    print("ready", flush=True)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))

    for line in sys.stdin:
        given, gold, places, tolerance = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends this process
        math_verify.grader.sympy_numeric_eq = partial(
            _same_number, places=places, tolerance=tolerance, library_test=library_test
        )
        try:
            verdict = _verdict(given, gold)
        except Exception as error:
            verdict = repr(error)
        print(json.dumps(verdict), flush=True)


def _verdict(given: str, gold: str) -> bool | str:
    """Say whether two expressions are equal, or why that cannot be told."""
    import math_verify

    parsed_gold = _parse(gold)
    parsed_given = _parse(given)
    if not parsed_gold:
        return "the gold answer is not LaTeX that we can read"
    same = math_verify.verify(
        parsed_gold,
        parsed_given,
        allow_set_relation_comp=True,
        timeout_seconds=None,
        raise_on_error=True,
    )
    return bool(same)


def _parse(latex: str) -> list[Any]:
    """Read the whole of `latex` as one expression. The list is empty if that fails."""
    import math_verify

    usual_cleaning = math_verify.LatexExtractionConfig().normalization_config
    only_the_box = math_verify.LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=replace(usual_cleaning, units=False),  # units.py has seen to them
    )
    return math_verify.parse(
        rf"\boxed{{{latex}}}",
        extraction_config=[only_the_box],
        extraction_mode="first_match",
        fallback_mode="no_fallback",
        parsing_timeout=None,
    )


def _same_number(
    gold: Any,
    given: Any,
    *options: Any,
    places: int,
    tolerance: float,
    library_test: Callable[..., Any],
) -> bool:
    """Compare two numbers in place of math-verify's test, to which all tiny numbers are equal."""
    import sympy

    if not (_is_scalar(gold) and _is_scalar(given)):
        return bool(library_test(gold, given, *options))  # a matrix; its entries come back here

    # Read each decimal as the exact fraction that was written.
    decimals = gold.atoms(sympy.Float) | given.atoms(sympy.Float)
    as_fractions = {decimal: sympy.Rational(str(decimal)) for decimal in decimals}
    gold = gold.xreplace(as_fractions).doit()
    given = given.xreplace(as_fractions).doit()

    gap = abs(gold - given)
    size = abs(gold)
    if not (_is_finite_number(gap) and _is_finite_number(size)):
        return bool(gap == 0)  # math-verify goes on to simplify the difference
    if not gap.is_Rational:
        gap = gap.evalf(60)
    if not size.is_Rational:
        size = size.evalf(60)

    if gap <= min(size, 1) / 10**40:  # equal, as far as 60 digits can tell
        return True
    if decimals or tolerance:
        return is_close(gap, size, places, tolerance)
    return False


def _is_scalar(value: Any) -> bool:
    import sympy

    return isinstance(value, sympy.Expr) and bool(value.is_scalar)


def _is_finite_number(value: Any) -> bool:
    return bool(value.is_number) and value.is_finite is not False  # None means "cannot tell"


if __name__ == "__main__":
    _main()
