"""Whether a boxed answer equals the gold one."""

import random
import re
from decimal import Decimal
from fractions import Fraction

import pytest
from helpers import ROOT, majority, read_jsonl

from nanotir.data import load_problems
from nanotir.graders import _helper
from nanotir.graders.answers import final_answer, is_correct, is_readable, same_answer
from nanotir.reward import grade

LINES = (ROOT / "tests" / "grader_rules.txt").read_text("utf-8").splitlines()
RULES = [line for line in LINES if line and not line.startswith("#")]


def is_paid(given, gold, **options):
    return is_correct(rf"So \boxed{{{given}}}.", gold, on_failure=pytest.fail, **options)


@pytest.mark.parametrize("case", RULES)
def test_each_rule_pays_the_right_answer_and_refuses_its_near_misses(case):
    given, gold, label = case.split(" | ")
    assert is_paid(given, gold, finished=True) is (label == "yes")


@pytest.mark.parametrize(
    "reply, gold, right",
    [
        (r"The roots are $\boxed{8}$ and $\boxed{3}$.", "3, 8", True),
        (r"\boxed{1}, \boxed{1}, and \boxed{5}", "1, 1, 5", True),
        (r"\[ x_1 = \boxed{3} \quad \text{and} \quad x_2 = \boxed{8} \]", "3, 8", True),
        (r"\( x = \boxed{3} \) or \( x = \boxed{8} \)", "3, 8", True),
        (r"$\boxed{x<1}$ or $\boxed{x>2}$", r"(-\infty,1)\cup(2,\infty)", True),
        (r"$y = \boxed{8}$, $x = \boxed{3}$", "(3, 8)", True),
        (r"$y = \boxed{3}$, $x = \boxed{8}$", "(3, 8)", False),
        (r"\boxed{3} and \boxed{8}", "8", False),
        (r"\boxed{3} or maybe \boxed{8}", "8", False),
        ("\\boxed{3}\n\n\\boxed{8}", "8", False),
        (r"\boxed{3}, \boxed{8}", "3", False),
        (r"\boxed{A} \boxed{C}", "C", False),
        (r"\boxed{1}, \boxed{3}, \boxed{8}", "3, 8", False),
        (r"\boxed{3} and \boxed{8}", '["3", "8"]', False),
        (r"\boxed{3} is too small, so \boxed{8}", "3, 8", False),
        (r"\boxed{3} is too small, so \boxed{8}", "8", True),
        (r"\boxed{\frac{1}{2}} or \boxed{0.5}", "0.5", True),
    ],
)
def test_boxes_side_by_side_are_one_answer_and_no_hedge(reply, gold, right):
    assert grade(reply, gold, on_failure=pytest.fail) is right


@pytest.mark.parametrize(
    "reply, answer",
    [
        (r"<think>Is it \boxed{6}? No.</think>It is five.", None),
        (r"<think>Is it \boxed{6}? Let me", None),
        (r"Use a ` here <think>\boxed{6} ` no</think> 17", None),
        (r"Use a ` here <think> ` \boxed{6}? Let me", None),
        (r"Use ``` here <think> ``` \boxed{6}? Let me", None),
        (r"`<think>` \boxed{6}? No.</think> 17", None),
        ("Use ```\n<think>\n```\n\\boxed{6}? No.</think> 17", None),
        ("Use ```\n<think>\\boxed{6}? No.</think>\n``` 17", None),
        (r"Well. <think>a</think> b <think>\boxed{6}</think>", None),
        (r"<think>I will write <answer>\boxed{6}</answer>, but", None),
        (r"<think>\boxed{6}? No. <answer>five</answer>", None),
        (r"<think>\boxed{6}? No.</think>\boxed{5}", "5"),
        (r"\boxed{5}<think>Or \boxed{6}?</think>", "5"),
        (r"\boxed{6}<think>No.</think>\boxed{5}", "5"),
        ("```python\nprint('<think>')\n```\nThe tag `<think>` has \\boxed{5} letters.", "5"),
        # ZeroTIR's prompt has opened the thought.
        (r"So it is \boxed{5}.", "5"),
        (r"So it is \boxed{5}.</think> <answer>five</answer>", "5"),
        (r"<think>So it is five. <answer>\boxed{5}</answer>", "5"),
    ],
)
def test_a_box_in_the_models_own_thought_is_not_its_answer(reply, answer):
    assert final_answer(reply) == answer
    assert grade(reply, "5") is (answer == "5")
    assert not grade(reply, "6")


def test_unclosed_thoughts_are_read_in_linear_time():
    assert final_answer(r"\boxed{7}" + "<think><answer>" * 100_000) == "7"
    assert final_answer(r"\boxed{7}" + "`<think>`" * 100_000) == "7"


def test_science_still_takes_any_value_that_rounds_to_the_gold_answer():
    for given, gold in [("1.64", "1.6"), ("38.23", "38.2")]:  # the first is off by over 1%
        assert grade(rf"\boxed{{{given}}}", gold, domain="science")
        assert not grade(rf"\boxed{{{given}}}", gold)


def test_the_final_answer_holds_boxes_side_by_side():
    assert final_answer(r"\boxed{1} fails. So $\boxed{3}$, $\boxed{8}$.") == "3, 8"
    assert final_answer(r"\boxed{8} \boxed{8}") == "8"


@pytest.mark.parametrize(
    "gold, right, wrong",
    [
        (72, "72", "73"),
        (2.5e-7, r"2.5 \times 10^{-7}", "2.5"),
        (Fraction(1, 3), r"\frac13", "0.3"),
        (Decimal("0.10"), "0.1", "1"),
        (True, r"\text{Yes}", "No"),
        ([2, Fraction(1, 2), 7], "[2, 0.5, 7]", "2"),
        ((1, 6), "(1,6)", "(6,1)"),
        (["0.125\n", "0.13\n"], r"\frac18", "0.12"),
        ('["0.125\\n", "0.13\\n"]', "0.13", "0.14"),
    ],
)
def test_a_gold_answer_need_not_be_a_string(gold, right, wrong):
    assert is_paid(right, gold) and not is_paid(wrong, gold)


def test_a_missing_gold_answer_is_an_error():
    with pytest.raises(TypeError, match="the gold answer is None"):
        is_correct(r"\boxed{None}", None)


READABLE = r"""
72; \$1,250.50; -2./7; 6.2 \times 10^{-8} \mathrm{C}; 101_2; (B); east; no real solutions; 4:30 pm;
4, 9; [2, 7]; x = 1 \pm \sqrt{2}; a + b = 7; \{x \mid x > 0\}; (0,1)\cup(2,3); ["\\frac{1", "2"]
"""
UNREADABLE = r"""
\frac{1}; 2\sqrt{3; (1, \frac{2}); 5 +; \unknown{3}; ; N/A?; The answer is 12;
3*4=<<3*4=12>>12 figs; she has more figs than he has in all; 7 \text{ or more}; so it is 4
"""


@pytest.mark.parametrize("golds, readable", [(READABLE, True), (UNREADABLE, False)], ids=[1, 0])
def test_a_gold_answer_is_readable_only_if_it_is_understood(golds, readable):
    assert [gold for gold in golds.split(";") if is_readable(gold.strip()) != readable] == []


def test_a_vote_asks_the_helper_once_for_each_answer_and_not_for_each_pair():
    answers = [rf"\sqrt{{{number}}} + 1" for number in range(901, 933)]
    before = _helper._reply_to.cache_info().misses
    assert majority([*answers, r"1 + 2\sqrt{226}"], r"1 + \sqrt{904}") == 1
    assert _helper._reply_to.cache_info().misses - before < 40


MARKUP = ["\\boxed{", "\\boxed", "{", "}", "\n", " ", "```python\n", "(1,", "\\text{", "\\", "1"]
MARKUP += ["`", "`x\n", "</think>", "<think>1</think>"]


@pytest.mark.parametrize("markup", MARKUP)
def test_repeated_markup_is_read_in_linear_time(markup):
    flood = markup * 100_000  # quadratic work on this would take hours
    assert is_correct(flood + r" so \boxed{7}", "7")
    assert not is_correct(r"\boxed{8" + flood + "}", "7")
    assert not same_answer("7", "8" + flood)


def test_repeated_boxes_are_read_in_linear_time():
    assert final_answer(r"$x = \boxed{7}$ and " * 20_000) == "7"


@pytest.mark.parametrize("markup", [r"\cdot ", r"\sqrt ", "x_{{}", "(1,", " m", "A, ", "^(", "1 "])
def test_no_pattern_backtracks_without_end_inside_a_box(markup):
    for gold in ("7.5", "B"):
        assert not same_answer("1" + markup * 40 + "?", gold, finished=True)


# Seeded properties.

FORMS = [
    "{a}",
    r"\frac{{{a}}}{{{b}}}",
    r"{a}\sqrt{{{b}}} - {c}",
    r"{a}.{b} \text{{ km}}",
    r"{a}.{b} \times 10^{{-{c}}}",
    r"{a}x^2 - {b}X + {c}",
    r"\frac{{{a} M - m}}{{{b} R}}",
    r"{a}, -{b}, {c}",
    r"({a}, -{b}, {c})",
    r"(-{a}, {b}] \cup \{{9{c}\}}",
    r"{a}x - {b}y = {c}",
    r"-{a} < t \le {b}",
    r"\sin {a}^\circ + {b}",
]


def near_misses(gold):
    """Yield the answer with one number raised by one, one sign turned or one variable changed."""
    yield "-" + gold
    for part in re.finditer(r"\\text\{[^{}]*\}|\\[A-Za-z]+(\{[a-z]+\})?|\d+|[-+]|[A-Za-z]+", gold):
        text = part[0]
        changes = []
        if text.isdigit():
            changes = [str(int(text) + 1).zfill(len(text))]
        elif text in "+-":
            changes = ["+" if text == "-" else "-"]
        elif len(text) == 1 and text != gold:  # a lone letter is a choice, in either case
            changes = [text.swapcase(), "w"]
        for change in changes:
            yield gold[: part.start()] + change + gold[part.end() :]


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_number_sign_or_variable_is_never_paid(form):
    rng = random.Random(form)
    for _ in range(2):
        a, b, c = rng.sample(range(2, 80), 3)
        gold = form.format(a=a, b=b, c=c)
        assert is_readable(gold)
        assert [miss for miss in near_misses(gold) if is_paid(miss, gold)] == []


def test_a_decimal_is_paid_within_the_stated_tolerance_and_never_beyond():
    rng = random.Random(0)
    for _ in range(300):
        step = Decimal(10) ** -rng.randint(1, 4)
        gold = rng.choice([-1, 1]) * (10 * rng.randint(10, 9999) + rng.randint(1, 9)) * step
        side = rng.choice([-1, 1])
        next_digit = gold + side * step * rng.randint(1, 4) / 10
        assert not is_paid(f"{next_digit:f}", f"{gold:f}")
        assert is_paid(f"{next_digit + side * step * rng.randint(1, 9) / 100:f}", f"{gold:f}")
        assert not is_paid(f"{gold + side * step * rng.randint(51, 999) / 100:f}", f"{gold:f}")
        assert is_paid(f"{gold + side * gold / 101:f}", f"{gold:f}", tolerance=0.01)
        assert not is_paid(f"{gold + side * gold / 99:f}", f"{gold:f}", tolerance=0.01)


# Public data.


def test_the_model_labelled_hard_pairs(public_data):
    for case in read_jsonl(public_data.parent / "faults" / "answers.jsonl"):
        assert is_correct(case["response"], case["answer"], finished=True) == case["correct"], case


def test_a_choice_with_its_own_text_is_right_on_mmlu(public_data):
    for row in read_jsonl(public_data / "problems" / "mmlu_stem_test.jsonl"):
        letter = "ABCD"[row["answer"]]
        assert is_paid(rf"\text{{{letter}. {row['choices'][row['answer']]}}}", letter), row


@pytest.mark.slow
def test_math500_is_readable_and_none_of_its_near_misses_is_paid(public_data):
    problems = load_problems(public_data / "problems" / "math500_test.jsonl")
    for gold in sorted({problem.answer for problem in problems} - {"0"}):
        assert is_readable(gold), gold
        assert [miss for miss in near_misses(gold) if is_paid(miss, gold)] == [], gold


@pytest.mark.parametrize(
    "words",
    "Millionen, Mrd, milliards, miliardi, miljoen, mila, bilhoes, Tausend, Dutzend, docenas, "
    "ou plus, o menos, of meer, oder weniger, und ein halb".split(", "),
)
def test_a_foreign_magnitude_or_hedge_is_no_unit(words):
    assert not is_correct(rf"\boxed{{6 \text{{ {words}}}}}", "6")


@pytest.mark.parametrize("words", ["miles", "bills", "cents", "milliliters", "bins", "triangles"])
def test_an_english_noun_that_looks_like_one_is(words):
    assert is_correct(rf"\boxed{{6 \text{{ {words}}}}}", "6")


@pytest.mark.parametrize(
    "given, gold",
    [("7{,}25", "7.25"), ("（3，4）", "(3,4)"), ("2alpha", r"2\alpha"), ("1⁄3", "1/3")],
)
def test_plain_forms(given, gold):
    assert is_correct(rf"\boxed{{{given}}}", gold)
