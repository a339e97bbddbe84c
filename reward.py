r"""reward.py: is the answer right, and what reward does the episode earn?

DemyAgent's reward is a sum of three terms:

    outcome    +1 if the answer is right, else -1
    tool       +0.1 a call, up to 0.4, so a wrong try with the tool beats one without
    overlong   0, falling to -1 as the response uses the last tokens of its budget

They come first. Then `is_correct` grades the last \boxed{}, and `passes_tests` the last program.
Give them the model's final turn only: a box in tool output is not the model's answer.

RL finds every way to be paid for a wrong answer, so where in doubt, the verdict is "wrong".

Imports: the standard library. A helper process imports math-verify, to compare expressions.
"""

import ast
import atexit
import builtins
import contextlib
import ctypes
import importlib
import json
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

_OnFailure = Callable[[str], object]


def outcome_reward(correct: bool, wrong: float = -1.0) -> float:
    """ZeroTIR's whole reward is this, with wrong=0."""
    return 1.0 if correct else wrong


def tool_reward(
    correct: bool, calls: int, *, bonus: float = 0.1, cap: float = 0.4, when_right: bool = False
) -> float:
    """min(cap, bonus * calls). The paper's formula pays it always; its code, only when wrong."""
    return min(cap, bonus * calls) if when_right or not correct else 0.0


def overlong_penalty(length: int, max_length: int, buffer: int) -> float:
    """clip((max_length - buffer - length) / buffer, -1, 0). A buffer of 0 turns it off."""
    if buffer == 0:
        return 0.0
    return max(-1.0, min(0.0, (max_length - buffer - length) / buffer))


# Boxed answers.

_BOX = re.compile(r"\\boxed\s*\{")
_DECIMAL = re.compile(r"[-+]?(([1-9]\d{0,2}([, ]\d{3}){1,99}|\d{1,999})(\.\d{0,999})?|\.\d{1,999})")
_CLOCK = re.compile(r"0?(\d\d?:[0-5]\d) ?([ap]m)?")
_CHOICE = re.compile(r"\(?([A-J])(\)|[.:)] (?!.*(\bor\b|\band\b|\b[A-J][.:)])).*)?", re.IGNORECASE)
_SPELLINGS = {  # many ways to write one thing -> one way
    r"(?<=\d)(\{,\}|,\\! ?)(?=\d{3}(?!\d))": "",
    r"(?<!\\)\{\d{1,3}(,\d{3})+\}": lambda m: m[0].replace(",", ""),
    r"\\(displaystyle|left|right|[bB]igg?)(?![a-zA-Z])|\\!|(?<!\\)\$": "",
    r"(?<!\\)\\[,;: ]|~|\\q?quad|\s": " ",
    r"\\(text(bf|it|rm|normal)?|math(rm|it|bf|sf)|mbox) *\{|\{ *\\(rm|bf) ": r"\\text{",
    r"\\text\{ *([ie]|[\d.]+) *\}": r"\1",
    r"\\[dtc]frac": r"\\frac",
    r"[−–]": "-",
    r"\*\*": "^",
    r"[×·]": r"\\cdot ",
    r"π|(?<![\\a-zA-Z])pi\b": r"\\pi ",
    r"√ *(\d+|[a-z])|√ *[({]([^(){}]*)[)}]": r"\\sqrt{\1\2}",
    "∞": r"\\infty ",
    "≤": r"\\le ",
    "≥": r"\\ge ",
    "±": r"\\pm ",
    "∪": r"\\cup ",
    "²": "^2",
    "³": "^3",
    r"\\varnothing|∅|^\\\{ *\\\}$": r"\\emptyset",
    r"°|\\degree|(\{ *\})?\^\{ *\\circ *\}": r"^\\circ",
    r"(?<!\\)%": r"\\%",
    r"(?<=\d)[eE]\+?(-?\d+)\b": r"\\cdot 10^{\1}",  # in 1e-05, LaTeX would see Euler's number
    r"(\d+)\.(\d*)\\overline\{(\d{1,99})\}": lambda m: _repeating(*m.groups()),
    " +": " ",
    r"^(-?\d+) (\d+)/(\d+)$": r"\1\\frac{\2}{\3}",
}


def is_correct(
    response: str,
    answer: str,
    *,
    tolerance: float = 0.0,
    finished: bool = False,
    on_failure: _OnFailure = warnings.warn,
) -> bool:
    """Does the reply's final answer equal the gold `answer`, or one in a JSON list of strings?

    `tolerance` is a relative error to allow, for measured quantities. With `finished`, a gold
    number must be worked out: 2^{10} is not 1024. If the comparison fails or runs out of time,
    `on_failure` is told why, and the answer counts as wrong.
    """
    given = final_answer(response)
    return given is not None and any(
        same_answer(given, gold, tolerance=tolerance, finished=finished, on_failure=on_failure)
        for gold in accepted_answers(answer)
    )


def final_answer(response: str) -> str | None:
    r"""The content of the last \boxed{...}; None if that box is missing, empty or unfinished."""
    boxes = list(_BOX.finditer(response))
    if not boxes:
        return None
    rest, depth = response[boxes[-1].end() :], 1
    for brace in re.finditer(r"\\.|[{}]", rest):  # `\\.` steps over an escaped brace
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip() or None
    return None


def accepted_answers(answer: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if answer.startswith('["'):
            return list(map(str, json.loads(answer)))
    return [answer]


def same_answer(
    given: str,
    gold: str,
    *,
    tolerance: float = 0.0,
    finished: bool = False,
    on_failure: _OnFailure = warnings.warn,
) -> bool:
    r"""Do two answers have the same value, as 0.5 and \frac{1}{2} do?"""
    if given.strip() == gold.strip():
        return True
    if len(given) > 1000 + 2 * len(gold):  # an essay, and one that would make the patterns slow
        return False
    given, gold = _respell(given), _respell(gold)
    if (verdict := _same_text(given, gold)) is not None:
        return verdict
    if finished and _is_unfinished(given, gold):
        return False
    try:
        return any(_same_value(*pair, tolerance) for pair in _without_units(given, gold))
    except _NoVerdict as cause:
        on_failure(f"no verdict on {given!r:.60} against {gold!r:.60}: {cause}")
        return False


def _respell(text: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return re.sub(r"^\\text\{([^{}]*)\}$", r"\1", text.strip().rstrip(" .")).strip().rstrip(" .")


def _repeating(whole: str, fixed: str, cycle: str) -> str:
    numerator = int(whole + fixed + cycle) - int(whole + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


def _same_text(given: str, gold: str) -> bool | None:
    """The verdict on what maths would misread, taking "listen" for a product equal to "silent"."""
    both = [" ".join(re.sub(r"\\text\{([^{}]*)\}", r"\1", t).split()) for t in (given, gold)]
    if len({re.sub(r"(?<!\d) | (?!\d)", "", text) for text in both}) == 1:
        return True
    if (letter := re.fullmatch(r"\(?([A-J])\)?", both[1])) and (said := _CHOICE.fullmatch(both[0])):
        return said[1].upper() == letter[1]
    folded = [text.casefold().replace(".", "") for text in both]
    if (mine := _CLOCK.fullmatch(folded[0])) and (theirs := _CLOCK.fullmatch(folded[1])):
        return mine[1] == theirs[1] and theirs[2] in (None, mine[2])
    if any(re.fullmatch(r"no|(?!infinity)[a-z]{2}[a-z ']+|[a-z]{5,} \d+", text) for text in folded):
        return folded[0].replace(" ", "") == folded[1].replace(" ", "")
    return None


def _is_unfinished(given: str, gold: str) -> bool:
    """12 * 34 equals 408, but a model that is paid for it learns to box the question."""
    number, gold = _split_unit(given.split("=")[-1].strip())[0], _split_unit(gold)[0]
    number = re.sub(r" ?(\\cdot|\\times|\*) ?10\^\{?[-+]?\d+\}?$", "", number)  # 4.7 x 10^4 is done
    if not _DECIMAL.fullmatch(gold):
        return False
    if re.fullmatch(r"[^.]*(\.0*)?", gold):  # a whole number leaves no fraction or root to keep
        return not re.fullmatch(rf"{_DECIMAL.pattern}(_\{{?\d+\}}?)?|10\^\{{?\d+\}}?", number)
    return bool(re.search(r"[\d)}] ?([-+*(]|\\cdot|\\times) ?[-(]*\d", number))


# Units. Each name stands for a multiple of a base unit.

_PREFIXES = {"G": 9, "M": 6, "k": 3, "d": -1, "c": -2, "m": -3, "µ": -6, "n": -9, "p": -12, "": 0}
_PREFIXES |= {"kilo": 3, "centi": -2, "milli": -3}
_METRIC = "m meter metre, g gram, s sec second, L l liter litre, mol mole, J joule, N newton, Pa, "
_METRIC += "W watt, V volt, A, Hz, K kelvin, eV, cal, Ω ohm"
_OTHER = "ft foot feet, in inch inches, yd yard, mi mile, lb pound, oz ounce, atm, bar, mph, "
_OTHER += "° degree deg, % percent, $ dollar, °C celsius, °F fahrenheit"
_UNITS = {
    prefix + name: (Fraction(10) ** power, names.split()[0])
    for table, prefixes in ((_METRIC, _PREFIXES), (_OTHER, {"": 0}))
    for names in table.split(", ")
    for name in names.split()
    for prefix, power in prefixes.items()
}
_UNITS |= {name: (Fraction(60), "s") for name in ("min", "minute")}
_UNITS |= {name: (Fraction(3600), "s") for name in ("h", "hr", "hour")}
_UNITS |= {"cent": (Fraction(1, 100), "$")}
_UNIT_WORD = re.compile(
    r"(/|per )? ?(square |sq |cubic )?([A-Za-zµΩ°%$]+)(?:\^(-?\d))?( squared)? ?"
)
_NOT_UNITS = re.compile(  # words that would change the number before them, or hedge on it
    r"\b(or|and|not|no|to|if|at|but|than|more|less|fewer|maybe|perhaps|probably|possibly|unless|"
    r"plus|minus|times \w+|over|below|negative|factorial|cubed|half|halves|thirds?|quarters?|"
    r"dozens?|hundred\w*|thousand\w*|[a-z]+illion\w*|wrong|incorrect)\b|^squared",
    re.IGNORECASE,
)
_Unit = tuple[Fraction, dict[str, int]]  # km/s is 1000, {"m": 1, "s": -1}


def _without_units(given: str, gold: str) -> Iterator[tuple[str, str]]:
    """The pairs of bare values whose equality would make the answer right."""
    (given, mine), (gold, theirs) = _split_unit(given), _split_unit(gold)
    if mine and theirs:
        if mine[1] == theirs[1]:
            ratio = mine[0] / theirs[0]
            yield given if ratio == 1 else rf"({given}) \cdot {ratio}", gold
        return
    bases = list((mine or theirs or (1, {}))[1])
    if not (mine and bases == ["%"] and re.match(r"0?\.|\\frac", gold)):  # 0.5% is not 0.5
        yield given, gold  # a unit that only one side names is the one that the question asked for
    if factor := {"%": "1/100", "°": r"\pi/180"}.get("".join(bases)):
        yield (rf"({given}) \cdot {factor}", gold) if mine else (given, rf"({gold}) \cdot {factor}")


def _split_unit(text: str) -> tuple[str, _Unit | None]:
    if money := re.fullmatch(r"(-?)\\\$ ?([-\d., ]+)(\\text\{ ?dollars ?\})?", text):
        return money[1] + money[2].strip(), (Fraction(1), {"$": 1})
    marked = re.fullmatch(r"(.*?[\d})ie]) ?((?:\\text\{|\^\\circ|\\%|\\mu|\\Omega).*)", text)
    plain = re.fullmatch(r"([-\d.,/]+(?:\\cdot ?10\^\{-?\d+\})?)( ?[A-Za-z].*)", text)
    if not (found := marked or plain):
        return text, None
    words = re.sub(r"\\text\{|\\cdot|[.]", " ", found[2]).replace("\\%", "%")
    words = re.sub(r"[{}]", "", words).replace("\\Omega", "Ω").replace("^\\circ", "°")
    words = re.sub(r"(°|degrees?) *([CF])(elsius|ahrenheit)?\b", r"°\2", words)
    words = re.sub(r" +(?=\^)|(?<=/) +", "", " ".join(re.sub(r"\\mu *|μ", "µ", words).split()))
    unit, is_known = _parse_unit(words)
    # With no \text{}, "2 x" and "2m" are algebra, while "2 m", "2cm" and "2 apples" are not.
    is_unit = marked or re.fullmatch(r" [a-z]{4,}", found[2]) or (is_known and len(found[2]) > 1)
    if unit is None or not is_unit or _NOT_UNITS.search(words):
        return text, None
    return found[1].strip(), unit if unit[1] and "unit" not in unit[1] else None


def _parse_unit(words: str) -> tuple[_Unit | None, bool]:
    """The unit, if the words can be one, and whether all are in the table."""
    if _UNIT_WORD.sub("", words) or len(words.split()) > 5:
        return None, False
    scale, bases, is_known, sign = Fraction(1), Counter[str](), True, 1
    for per, shape, name, exponent, squared in _UNIT_WORD.findall(words):
        sign = -1 if per else sign
        power = sign * int(exponent or (3 if shape == "cubic " else 2 if shape or squared else 1))
        singular = name.lower().removesuffix("s") if len(name) > 2 else name
        known = _UNITS.get(name) or _UNITS.get(singular)
        factor, base = known or (Fraction(1), singular)
        scale, is_known = scale * factor**power, is_known and bool(known)
        bases[base] += power
    return (scale, dict(bases)), is_known


# Values. sympy can compute for ever, as on 9^{9^{9^9}}, and neither a thread nor a Python signal
# handler can stop it. So it works in a helper process, which the kernel ends when its time is up.

_CPU_SECONDS = 3
_idle_helpers: dict[int, list["subprocess.Popen[str]"]] = {}  # by our pid: a fork needs its own


class _NoVerdict(Exception):
    pass


def _same_value(given: str, gold: str, tolerance: float) -> bool:
    places = min(map(len, re.findall(r"\.(\d{6,})", f"{given} {gold}")), default=0)
    if _DECIMAL.fullmatch(given) and _DECIMAL.fullmatch(gold):
        mine, theirs = (Fraction(re.sub("[, ]", "", text)) for text in (given, gold))
        return _is_close(abs(mine - theirs), abs(theirs), places, tolerance)
    if given == gold:
        return True
    return not _would_mislead(given, gold) and _ask_helper([given, gold, places, tolerance])


def _would_mislead(given: str, gold: str) -> bool:
    """Wrong answers that math-verify lets through."""
    brackets = {text[:2].rstrip("-0123456789 ") for text in (given, gold)}
    bases = {found[1] for text in (given, gold) if (found := re.search(r"\d_\{?(\d+)", text))}
    *sides, _ = given.split("=") if "=" not in gold else [given]
    left = re.sub(r"_\{?\w+\}?|(?<=[A-Za-z])\([^()]*\)|\\[a-z]+", "", "".join(sides[:1]))
    numbers = {side.strip() for side in given.split("=") if _DECIMAL.fullmatch(side.strip())}
    return bool(
        brackets == {"(", "\\{"}  # the set {1, 4} for the point (1, 4)
        or len(bases) > 1  # 101_2 for 101_3
        or (re.search(r"\d", left) and re.search("[a-z]", left))  # 2x = 6 for 6
        or (len(numbers) > 1 and "," not in given)  # x = 3 = 4 for 4
        or re.fullmatch(r"[-\d.]+( [\d.]+)+", given)  # 1 2 for 12
    )


def _is_close(gap: Any, size: Any, places: int, tolerance: float) -> bool:
    """Allow the noise of floats, and a rounding to six `places` or more that loses little."""
    noise = min(size / 10**12, Fraction(1, 10**6))
    rounded = places and gap < Fraction(1, 10**places) and gap <= size / 10**5
    return bool(gap <= noise or rounded or gap <= size * Fraction(tolerance))


def _ask_helper(question: list[Any]) -> bool:
    idle = _idle_helpers.setdefault(os.getpid(), [])
    helper = None
    with contextlib.suppress(IndexError):
        helper = idle.pop()  # each thread takes one for itself
    if helper is None or helper.poll() is not None:
        helper = _start_helper()
    reply = ""
    try:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(question), file=helper.stdin, flush=True)
            reply = helper.stdout.readline() if helper.stdout else ""
    finally:
        idle.append(helper) if reply else _end_helper(helper)
    verdict = json.loads(reply) if reply else f"it took over {_CPU_SECONDS} seconds, or crashed"
    if isinstance(verdict, str):
        raise _NoVerdict(verdict)
    return bool(verdict)


def _start_helper() -> "subprocess.Popen[str]":
    program = f"import sys; sys.path = {sys.path!r}\n"
    program += f"import runpy; runpy.run_path({__file__!r})['_compare']()"
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    helper = subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes)
    if not (helper.stdout and helper.stdout.readline()):
        _end_helper(helper)
        raise RuntimeError("the grader's helper did not start. Try: pip install math-verify")
    return helper


def _end_helper(helper: "subprocess.Popen[str]") -> None:
    helper.kill()
    helper.communicate()


atexit.register(lambda: list(map(_end_helper, _idle_helpers.pop(os.getpid(), []))))


def _compare() -> None:
    """The helper's whole life: a verdict for each line of stdin."""
    import logging

    import math_verify
    import sympy

    def same_number(theirs: Any, mine: Any, *options: Any) -> bool:
        """In place of math-verify's test, to which all tiny numbers are equal."""
        if not all(isinstance(one, sympy.Expr) and one.is_scalar for one in (theirs, mine)):
            return bool(by_math_verify(theirs, mine, *options))  # a matrix; its entries come back
        floats = {
            f: sympy.Rational(str(f)) for one in (theirs, mine) for f in one.atoms(sympy.Float)
        }
        theirs, mine = (one.xreplace(floats).doit() for one in (theirs, mine))
        gap, size = abs(theirs - mine), abs(theirs)
        if not all(one.is_number and one.is_finite is not False for one in (gap, size)):
            return bool(gap == 0)  # math-verify goes on to simplify the difference
        gap, size = (one if one.is_Rational else one.evalf(60) for one in (gap, size))
        exact = gap <= min(size, 1) / 10**40
        return bool(exact or (floats or tolerance) and _is_close(gap, size, places, tolerance))

    logging.disable()  # its warnings that the time limit is ours to set
    by_math_verify = math_verify.grader.sympy_numeric_eq
    math_verify.grader.sympy_numeric_eq = same_number
    cleaning = replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
    only_the_box = math_verify.LatexExtractionConfig(False, 0, cleaning)
    reading: dict[str, Any] = {
        "extraction_config": [only_the_box],
        "extraction_mode": "first_match",
    }
    reading |= {"fallback_mode": "no_fallback", "parsing_timeout": None}
    comparing = {"allow_set_relation_comp": True, "timeout_seconds": None, "raise_on_error": True}
    print("ready", flush=True)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    for line in sys.stdin:
        given, gold, places, tolerance = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # a busy machine must not cost reward
        try:
            theirs, mine = (math_verify.parse(rf"\boxed{{{t}}}", **reading) for t in (gold, given))
            same = bool(math_verify.verify(theirs, mine, **comparing))
            verdict = same if theirs else "the gold answer is not LaTeX that we can read"
        except Exception as error:
            verdict = repr(error)
        print(json.dumps(verdict), flush=True)


# Programs.

_CASES = """
def listed(value):
    if isinstance(value, dict):
        return {str(key): listed(item) for key, item in value.items()}
    return [listed(item) for item in value] if isinstance(value, list | tuple) else value

def check(candidate):
    for arguments, accepted in cases:
        value = listed(candidate(*arguments))
        floats = [one for one in accepted if isinstance(one, float) and isinstance(value, float)]
        assert value in accepted or any(abs(value - one) <= 1e-6 * abs(one) for one in floats)
"""


def passes_tests(response: str, tests: Any, run: Callable[..., Any]) -> bool:
    """Does the reply's last python fence pass every test? `run` is sandbox.py's `run_python`.

    {"inputs": [...], "outputs": [...]}    stdin and stdout; each case is one call of `run`
    the same with "fn_name"                arguments and results of a function, or Solution's method
    {"test_code": "assert f(1) == 2"}      if there is an "entry_point", check(entry_point) is then
                                           called; an "import_prefix" comes before program and tests
    """
    if not isinstance(tests, dict) or not ("test_code" in tests or "outputs" in tests):
        if not tests:
            return False
        raise ValueError("tests must have 'inputs' and 'outputs', or 'test_code'.")
    if (program := _last_program(response)) is None:
        return False
    limits = {"echo": False, "max_output": 1 << 26}
    if not tests.get("test_code"):
        cases = list(zip(tests.get("inputs", ()), tests.get("outputs", ()), strict=True))
        if not (cases and tests.get("fn_name")):
            runs = ((run(program, stdin=_lines(given), **limits), want) for given, want in cases)
            return bool(cases) and all(r.ok and _same_output(r.stdout, _lines(w)) for r, w in runs)
        tests = _as_test_code(tests["fn_name"], cases)
    # The tests go by stdin, so that the program's process can be forked before they are read.
    start = f"\n_run_tests({tests.get('import_prefix') or ''!r}, {program!r})"
    secret = json.dumps([tests["test_code"], tests.get("entry_point")])
    result = run(Path(__file__).read_text("utf-8") + start, stdin=secret, **limits)
    return bool(result.ok and result.stdout.endswith("all passed\n"))


def _last_program(response: str) -> str | None:
    program, language = None, None
    lines: list[str] = []
    for line in response.replace("\r\n", "\n").split("\n"):
        if language is None and (fence := re.search(r"```(\w*) *$", line)):
            language, lines = fence[1].lower(), []
        elif language is not None and line.strip().startswith("```"):
            if language in ("python", "python3", "py") or (not language and program is None):
                program = "\n".join(lines) + "\n"
            language = None
        else:
            lines.append(line)
    return None if language and language.startswith("py") else program  # an unfinished one is last


def _lines(text: Any) -> str:
    return "".join(f"{line}\n" for line in text) if isinstance(text, list) else str(text)


def _same_output(printed: str, expected: str) -> bool:
    """Line by line and word by word. Where a fraction is expected, to six places."""

    def same(mine: str, theirs: str) -> bool:
        if "." in theirs and re.fullmatch(
            r"(-?\d{1,99}(\.\d{1,99})?(e-?\d\d?)? ?){2}", f"{mine} {theirs}"
        ):
            return abs(float(mine) - float(theirs)) <= 1e-6 * max(1, abs(float(theirs)))
        return mine == theirs

    got, want = ([line.split() for line in t.strip().splitlines()] for t in (printed, expected))
    if list(map(len, got)) != list(map(len, want)):
        return False
    return all(all(map(same, mine, theirs)) for mine, theirs in zip(got, want, strict=True))


def _as_test_code(name: str, cases: list[tuple[Any, Any]]) -> dict[str, str]:
    if all(isinstance(given, str) for given, _ in cases):  # LiveCodeBench: JSON, an argument a line
        cases = [(list(map(json.loads, g.splitlines())), json.loads(want)) for g, want in cases]
    wrapped = all(isinstance(want, list) and len(want) == 1 for _, want in cases)  # as in APPS
    accepted = json.dumps([(given, [want, *want] if wrapped else [want]) for given, want in cases])
    return {
        "import_prefix": "from typing import *",
        "test_code": f"import json\ncases = json.loads({accepted!r})\n{_CASES}",
        "entry_point": f"Solution().{name} if 'Solution' in globals() else {name}",
    }


# The rest runs in the sandbox. A program that shared a process with its tests could read them, end
# them early, or return an object that equals everything. So it gets its own, and only plain data
# comes back from it. Any other object stays there, and the tests hold a `_Remote` in its place.

_Ask = Callable[..., Any]


def _run_tests(prefix: str, program: str) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not "dumpable": no process may read our memory
    scope = vars(sys.modules.setdefault("solution", type(sys)("solution")))
    exec(prefix, scope)
    requests, replies = os.pipe(), os.pipe()
    if os.fork() == 0:
        try:
            for taken in (0, 1, 2, requests[1], replies[0]):  # the tests, and the verdict's way out
                os.dup2(os.open(os.devnull, os.O_RDWR), taken)
            exec(prefix + program if re.match(r"\n*[ \t]+\S", program) else program, scope)
            _answer_calls(scope, open(requests[0], "rb"), open(replies[1], "wb"))  # noqa: SIM115
        finally:
            os._exit(0)
    os.close(requests[0])
    os.close(replies[1])
    with open(requests[1], "wb") as outbox, open(replies[0], "rb") as inbox:
        ask, calls = _caller(outbox, inbox)
        test_code, entry_point = json.load(sys.stdin)
        scope |= _names_for_tests(test_code, entry_point, scope, ask)
        exec(test_code, scope)
        if entry_point and "def check(" in test_code:
            scope["check"](ask("eval", entry_point))
    if calls:  # tests that never call the program prove nothing
        print("all passed")


def _names_for_tests(
    code: str, entry: str | None, own: dict[str, Any], ask: _Ask
) -> dict[str, Any]:
    """The program supplies what the tests lack, but may not swap `abs` or `math` for its own."""
    nodes = list(ast.walk(ast.parse(code)))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    dotted = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    modules = dotted & sys.stdlib_module_names - {"this", "antigravity"} - set(own)
    offered = used & set(ask("eval", "list(globals())")) - modules
    wanted = offered - set(own) - set(dir(builtins))
    if not wanted and not entry:  # then the task is to write a function called `sum`, say
        wanted = offered
    wanted |= used & {entry or ""}
    names = {name: ask("eval", name) for name in wanted}
    return names | {name: importlib.import_module(name) for name in modules}


class _Remote:
    """An object of the program's. It equals nothing but itself, and takes part in no arithmetic."""

    def __init__(self, ask: _Ask, number: int) -> None:
        vars(self).update(_ask=ask, _number=number)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._ask("call", self, arguments, named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or it could pose as an array, say
            raise AttributeError(name)
        return self._ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", self, name, value)

    def __iter__(self) -> Any:
        return iter(self._ask("list", self))

    def __bool__(self) -> bool:
        return self._ask("bool", self) is True


def _caller(outbox: Any, inbox: Any) -> tuple[_Ask, list[str]]:
    """`ask(action, ...)` has the program's process do something. The list records its calls."""
    remotes: dict[int, _Remote] = {}
    calls: list[str] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return value._number if isinstance(value, _Remote) else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> _Remote:
            return remotes.setdefault(number, _Remote(ask, number))

        def find_class(self, module: str, name: str) -> Any:
            return {("builtins", "complex"): complex}[module, name]  # any other could run its code

    def ask(action: str, *operands: Any) -> Any:
        Writer(outbox).dump((action, operands))
        outbox.flush()
        try:
            error, value, changed = Reader(inbox).load()
        except BaseException:  # the program has ended, or sent nonsense; no test may catch that
            os._exit(1)
        if action == "call":
            calls.append(action)
            for argument, now in zip(operands[1], changed, strict=True):
                if type(argument) is list and type(now) is list:  # as by an in-place sort
                    argument[:] = now
        if error:  # StopIteration would end a test's loop early
            kind = getattr(builtins, error, None) if error != "StopIteration" else None
            raise kind() if isinstance(kind, type) and issubclass(kind, Exception) else Exception()
        return value

    return ask, calls


def _answer_calls(scope: dict[str, Any], inbox: Any, outbox: Any) -> None:
    kept: dict[int, Any] = {}
    actions: dict[str, Any] = {"getattr": getattr, "setattr": setattr, "list": list, "bool": bool}
    actions |= {"eval": lambda code: eval(code, scope), "call": lambda f, a, named: f(*a, **named)}

    class Reader(pickle.Unpickler):
        persistent_load = staticmethod(kept.__getitem__)

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if value is None or value is complex or type(value) in _PLAIN:
                return None
            kept[id(value)] = value
            return id(value)

    while inbox.peek():
        (action, operands), error, value = Reader(inbox).load(), None, None
        try:
            value = actions[action](*operands)
        except Exception as raised:
            error = next(k.__name__ for k in type(raised).__mro__ if k.__module__ == "builtins")
        changed = (
            [_plain(one) if type(one) is list else None for one in operands[1]]
            if action == "call"
            else []
        )
        Writer(outbox).dump((error, _plain(value), changed))
        outbox.flush()


_PLAIN = (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)


def _plain(value: Any) -> Any:
    """A Counter as a dict, a numpy integer as an int, and so on. Other objects stay as they are."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    return value
