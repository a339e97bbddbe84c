"""Repeated and held-out questions are recognised."""

import pytest
from helpers import verl_row, write_jsonl

from nanotir.data import Problem, choose_problems, load_problems
from nanotir.readers.overlap import is_among, question_key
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
