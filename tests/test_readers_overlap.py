"""Repeated, reworded and held-out questions are recognised."""

import pytest
from helpers import verl_row, write_jsonl

from nanotir.data import Problem, choose_problems, load_problems
from nanotir.readers.overlap import group_repeats, is_among, question_key, without_twins
from nanotir.recipes import get_recipe


def test_open_agentrls_instructions_stay_and_hide_no_held_out_question(tmp_path):
    question = "Analyze and solve the following math problem step by step. \n\nWhat is 6 * 7?"
    question += "\n\nThe tool could be used for more precise work. A. B. C. D. Use \\boxed{'this'}."
    file = write_jsonl(tmp_path / "p.jsonl", [verl_row("math_dapo", question, "42")])
    assert load_problems(file) == [Problem(question, "42")]
    assert is_among(question, {question_key("What is 6 * 7?")})
    assert get_recipe("demyagent-4b").phrase(question) == question


def test_rl_counts_what_it_drops():
    problems = [Problem(q, "1") for q in ("A b?", "A  b?", "a $b$? ", "Held out", "x" * 600)]
    kept, dropped = choose_problems(
        problems, {question_key("held out")}, is_too_long=lambda one: len(one.question) > 99
    )
    assert kept == problems[:1]
    assert dropped == {"repeated": 2, "in an evaluation set": 1, "over --max-prompt-tokens": 1}


def test_questions_that_look_alike_are_repeats_only_with_one_answer():
    pairs = [("Double 2 1/4", "4.5"), ("Double 21/4", "10.5"), ("double  2 1/4", "4.5")]
    pairs += [("Name NO", "a gas"), ("Name No", "a metal"), ("Name No", "nobelium")]
    kept, dropped = choose_problems([Problem(*pair) for pair in pairs])
    assert [one.answer for one in kept] == ["4.5", "10.5", "a gas", "a metal"]
    assert dropped == {"repeated": 2}


@pytest.mark.parametrize(
    "wrapped",
    [
        "{} Put your final answer in \\boxed{{}}.",
        "Solve this with Python.\n\n{}\nBe brief. Give 2 decimals.",
        "Question: {}",
    ],
)
def test_a_held_out_question_is_known_inside_instructions(wrapped):
    question = "Ann has 3 hens. Each lays 2 eggs. How many eggs?"
    assert is_among(wrapped.format(question), {question_key(question)})
    assert is_among(wrapped.format(question), {question_key(question + " Think step by step.")})
    assert not is_among(wrapped.format(question), {question_key(question.replace("3", "4"))})


HENS = Problem("Ann has 3 hens, and each hen lays 1,200 eggs. How many eggs does Ann get?", "3600")


@pytest.mark.parametrize(
    "question, answer, is_twin",
    [
        ("ann has 3.0 hens and each hen lays 1200 eggs how many eggs does ann get", "3600", True),
        ("Bo has 3 hens, and each hen lays 1,200 eggs. What is the total?", "3600", True),
        (
            "Ann has 4 hens, and each hen lays 1,200 eggs. How many eggs does Ann get?",
            "4800",
            False,
        ),
        ("How many seconds are there in an hour?", "3600", False),
    ],
)
def test_a_twin_has_the_same_answer_and_most_of_the_words(question, answer, is_twin):
    assert bool(without_twins([Problem(question, answer)], [HENS] * 32)) != is_twin


def test_a_shared_instruction_makes_no_twins_and_hides_none():
    asked = "Say whether the number below is even. Reply with one word and nothing else. "
    pool = [Problem(f"{asked}{2 * n}", "yes") for n in range(50)]
    held_out = [Problem(f"{asked}1000", "yes"), Problem(asked.replace(".", ";") + "0", "yes")]
    assert without_twins(pool, held_out) == pool[1:]


def test_another_system_message_or_seed_makes_another_problem():
    problems = [Problem("Add 7 and 7.", "16", system=f"Base {base}.") for base in (8, 9, 8)]
    problems += [Problem("Go.", "", "environment", row={"seed": seed}) for seed in (1, 2, 1)]
    assert group_repeats(problems) == [[0, 2], [1], [3, 5], [4]]
    assert without_twins(problems[3:4], problems[4:5])


TASK = "Read the review with care, and count the complaints that the customer makes in it."
REVIEWS = ["Lid cracked.", "Came late.", "Smells odd.", "Too loud.", "Zip broke.", "Paint peels."]


@pytest.mark.parametrize("column", ["instruction", "system"])
def test_an_instruction_in_a_column_makes_no_twins_and_hides_none(tmp_path, column):
    reviews = ["Came late.", "The lid is cracked.", "The lid is cracked, sadly."]
    rows = [{column: TASK, "input": review, "answer": 1} for review in reviews]
    *pool, held_out = load_problems(write_jsonl(tmp_path / "p.jsonl", rows))
    assert without_twins(pool, [held_out]) == pool[:1]


@pytest.mark.parametrize(
    "tasks", [[f"{TASK} "], [f"{TASK} ", "Say how many stars it earns.\n"], [f"In 1 word, {TASK} "]]
)
def test_an_instruction_typed_into_a_small_file_makes_no_twins(tasks):
    *pool, held_out = [Problem(task + review, task) for task in tasks for review in REVIEWS]
    assert without_twins(pool, [held_out]) == pool
