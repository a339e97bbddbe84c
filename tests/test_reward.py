from concurrent.futures import ThreadPoolExecutor

import pytest

from reward import final_answer, is_correct, outcome_reward, overlong_penalty, tool_reward


@pytest.mark.parametrize(
    "correct, calls, length, expected",
    [(True, 2, 1000, 1), (True, 0, 18432, 0.5), (False, 2, 16384, -0.8), (False, 7, 20480, -1.6)],
)
def test_worked_rewards(correct, calls, length, expected):
    terms = outcome_reward(correct), tool_reward(correct, calls)
    assert sum(terms) + overlong_penalty(length, 20480, 4096) == pytest.approx(expected)


def test_reward_options():
    assert tool_reward(True, 2, when_right=True) == pytest.approx(0.2)
    assert tool_reward(False, 2, bonus=0) == 0
    assert overlong_penalty(100, 100, buffer=0) == 0
    assert overlong_penalty(500, 100, buffer=10) == -1


@pytest.mark.parametrize(
    "response, expected",
    [
        (r"\boxed{1}, no: \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\right.}", r"\{1, 2\right."),
        (r"\boxed{1}, no: \boxed{2", None),
        (r"\boxed{ }", None),
        ("The answer is 4.", None),
    ],
)
def test_only_the_last_whole_box_counts(response, expected):
    assert final_answer(response) == expected


@pytest.mark.parametrize(
    "given, gold, expected",
    [
        ("5300.0", "5300", True),
        ("25", "025", True),
        ("1250000", "1,250,000", True),
        ("7.500000000000001", "7.5", True),
        ("0.375", r"\frac{3}{8}", True),
        (r"\sqrt{18}", r"3\sqrt{2}", True),
        ("1e-05", "0.00001", True),
        ("3", r"3\sqrt{2}", False),
        ("12345678.5", "12345678", False),
        ("9007199254740993", "9007199254740992", False),
        ("0.0000004", "0.0000002", False),
        ("-4", "4", False),
        ("9" * 5000, "4", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_answers_are_compared_by_value(given, gold, expected):
    assert is_correct(rf"So \boxed{{{given}}}.", gold) is expected


def test_grading_works_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(is_correct, r"\boxed{\frac{1}{2}}", "0.5").result()
