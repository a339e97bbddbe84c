"""What a row's gold answer and domain are, and what the grader then pays."""

import json

import pytest
from helpers import write_jsonl

from nanotir.data import Problem, load_problems, load_trajectories
from nanotir.reward import grade


def is_paid(problem, answer):
    return grade(f"\\boxed{{{answer}}}", problem.answer, domain=problem.domain)


@pytest.mark.parametrize(
    "stored, gold",
    [
        ([3, 5.0], "[3, 5]"),
        ([[1, 0], [0, 1e-5]], "[[1, 0], [0, 0.00001]]"),
        ([3], "3"),
        (["0.375\n", "0.380\n", ""], '["0.375", "0.38"]'),
        ("He buys 5*6=<<5*6=30>>30 eggs\nA: 30", "30"),
        ("5 * 6 = 30 eggs.\n**Answer:** 30", "30"),
        ("Five boxes of six. So the answer is 30.", "30"),
        ("Final Answer: The final answer is 2.5. I hope it is correct.", "2.5"),
        ("5 * 6 <answer>30</answer>", "30"),
        ("x = 2 + 3", "x = 2 + 3"),
        ("2x + 3 = 7", "2x + 3 = 7"),
        ("all odd primes other than 3 and 5", "all odd primes other than 3 and 5"),
    ],
)
def test_stored_answers(load_row, stored, gold):
    assert load_row(answer=stored).answer == gold


def test_any_accepted_answer_is_paid_but_no_part_of_a_whole(load_row):
    accepted = load_row(answer=["0.375\n", "0.38\n"])
    assert [is_paid(accepted, x) for x in ("0.375", "0.38", "0.5")] == [True, True, False]
    assert load_row(final_answer=["2", "3"], is_multiple_answer=True).answer == "2, 3"


@pytest.mark.parametrize(
    "working",
    ["He buys 5*6=<<5*6=30>>30 eggs", "There are 5 boxes of 6, so he has 30 eggs in all."],
)
def test_working_that_marks_no_result_is_refused(load_row, working):
    with pytest.raises(ValueError, match="line 1: the answer is a worked solution"):
        load_row(answer=working)
    assert load_row(answer=working, domain="essay").answer == working


@pytest.mark.parametrize(
    "question, solution, gold",
    [
        ("Q", r"They are $\boxed{2}$ and $\boxed{5}$.", "2, 5"),
        ("Q", r"$\boxed{1}$, $\boxed{1}$, and $\boxed{-3}$.", "1, 1, -3"),
        ("Q", r"D is \boxed{9}. So $x_1=\boxed{2} \text{ and } x_{2}=\boxed{5}$", "2, 5"),
        ("Q", r"$x = \boxed{2}$ and $y = \boxed{5}$", "(2, 5)"),
        ("Q", r"$x=\boxed{2}$ or $x=\boxed{5}$", "2, 5"),
        ("Q", r"$\boxed{2\frac14},$ or $\boxed{\frac{9}{4}}$", r"\frac{9}{4}"),
        ("Q", r"It is \boxed{7}. Another way also gives \boxed{7}.", "7"),
        ("Q", r"The radius is \boxed{3}, so the diameter is \boxed{6}.", "6"),
        ("Enter them separated by commas.", r"First \boxed{2}. Next, \boxed{5}.", "2, 5"),
        ("Find all roots.", r"One is \boxed{2}. One is \boxed{5}. So \boxed{2,5}.", "2,5"),
        ("Find all roots.", r"One is \boxed{2}. The other is \boxed{5}.", None),
        ("Q", r"\boxed{\sqrt8} or \boxed{2\sqrt2}", None),
    ],
)
def test_several_boxes(load_row, question, solution, gold):
    if gold is None:
        with pytest.raises(ValueError, match="one answer or several"):
            load_row(question=question, solution=solution)
    else:
        assert load_row(question=question, solution=solution).answer == gold


@pytest.mark.parametrize(
    "row, domain",
    [
        ({"final_answer": ["700"], "unit": None}, "math"),
        ({"answer": 700, "unit": " "}, "math"),
        ({"answer": 700, "unit": float("nan")}, "math"),
        ({"answer": 700, "unit": "None"}, "math"),
        ({"final_answer": ["700"], "unit": "minutes"}, "math"),
        ({"answer": 700, "unit": "cm", "subfield": "Geometry"}, "math"),
        ({"answer": 700, "data_source": "book.Logic_in_Computer_Science"}, "math"),
        ({"answer": 700, "data_source": "science-lab/sums"}, "math"),
        ({"answer": 700, "data_source": "book.Error_Correcting_Codes"}, "math"),
        ({"answer": 700, "data_source": "MegaScience/MegaScience"}, "science"),
        ({"answer": 700, "unit": "K"}, "science"),
        ({"answer_number": "700", "unit": " "}, "science"),
        ({"final_answer": ["700"], "unit": None, "subject": "Physics"}, "science"),
    ],
)
def test_only_science_has_slack(load_row, row, domain):
    problem = load_row(**row)
    assert problem.domain == domain
    assert is_paid(problem, 700) and is_paid(problem, 701) == (domain == "science")


@pytest.mark.parametrize(
    "unit, exponent, rest",
    [
        (r" $10^{-19} \mathrm{~J}$", -19, r"$\mathrm{~J}$"),
        (r"$\times 10^4 \mathrm{~N}$", 4, r"$\mathrm{~N}$"),
        ("$10^6$ m", 6, "m"),
        ("$10^{42}$", 42, ""),
        ("×10⁻³ s", -3, "s"),
        ("10^-3 s", -3, "s"),
    ],
)
def test_a_units_power_of_ten_joins_the_answer(load_row, unit, exponent, rest):
    question = f"Q\nGive the answer in {rest}." if rest else "Q"
    gold = rf"3.5 \times 10^{{{exponent}}}"
    assert load_row(answer_number="3.50", unit=unit) == Problem(question, gold, "science")


def test_the_full_value_is_paid_and_a_trajectory_asks_the_same(load_row, tmp_path):
    row = {"answer_number": "3.5", "unit": "$10^{-4} J$", "response": "R"}
    problem = load_row(**row)
    assert is_paid(problem, "0.00035") and not is_paid(problem, "3.5")
    (trajectory,) = load_trajectories(tmp_path / "p.jsonl")
    assert trajectory.messages[0]["content"] == problem.question
    assert trajectory.answer == problem.answer


def test_columns_a_b_c_may_be_a_problems_own_numbers(load_row):
    question = "Find 4 * 5 - 8."
    assert load_row(question=question, a=4, b=5, c=8, answer=12) == Problem(question, "12")
    assert load_row(question="Max of 4, 5, 8?", a="4", b="5", c="8", answer="8").answer == "8"
    with pytest.raises(ValueError, match="a value, or the index"):
        load_row(question="Find 4 + 5 - 8.", a=4, b=5, c=8, answer=1)
    as_choices = Problem("Q\nA. 0\nB. 5\nC. 8", "B", "science")
    assert load_row(A=0, B=5, C=8, answer="B") == load_row(A=0, B=5, C=8, answer=5) == as_choices


def test_public_golds_in_prose_are_those_of_gsm8k(public_data):
    in_prose = load_problems(public_data / "graded" / "gsm8k_model_solutions.jsonl")
    assert in_prose == load_problems(public_data / "problems" / "gsm8k_test.jsonl")[:400]


def test_public_solutions_box_their_own_answer(public_data, tmp_path):
    file = public_data / "problems" / "math500_test.jsonl"
    rows = [json.loads(line) | {"answer": None} for line in file.read_text().splitlines()]
    from_boxes = load_problems(write_jsonl(tmp_path / "p.jsonl", rows))
    assert [p.answer.strip() for p in from_boxes] == [
        json.loads(line)["answer"].strip() for line in file.read_text().splitlines()
    ]
