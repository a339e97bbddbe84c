"""The report's numbers and choices, on episodes that are made by hand."""

import math

import pytest
from helpers import write_jsonl

from nanotir.reporting import stages
from nanotir.reporting.charts import all_charts
from nanotir.reporting.episodes import Span, read_groups, read_heads, read_whole


def episode(question="Q?", correct=True, row=None, outcome=1, **rest):
    head = {"question": question, "answer": "1", "row": row, "correct": correct, "outcome": outcome}
    body = {"pieces": [[0, question], [1, "a"]], "tokens": [0, 1], "prompt_length": 1}
    return head | {"grader_failure": None} | body | rest


@pytest.fixture
def saved(tmp_path):
    def save_and_read(name, episodes):
        write_jsonl(tmp_path / name, episodes)
        return read_heads(tmp_path / name)

    return save_and_read


def test_only_a_lines_head_is_parsed_whatever_the_problem_holds(saved):
    tricky = [episode('a, "grader_failure": b'), episode(row={"a": 1, "grader_failure": 2})]
    heads = saved("file", tricky)
    assert "tokens" not in heads[0] and heads[0]["question"] == tricky[0]["question"]
    assert read_whole(heads[1])["row"] == tricky[1]["row"] and heads[1]["correct"]


def test_a_damaged_line_is_named(tmp_path):
    (tmp_path / "file").write_text("\n{oops\n")
    with pytest.raises(ValueError, match="damaged from line 2"):
        read_heads(tmp_path / "file")


def test_tokens_are_cut_by_their_probability_and_the_sign_of_their_advantage(saved):
    tokens = {
        "token_texts": ["Q?", "a", "b", "", "€", "out", "c"],
        "mask": [0, 1, 1, 1, 1, 0, 1],
        "logprobs": [math.log(p) for p in (1, 1, 0.95, 0.5, 0.5, 1, 0.8)],
        "advantage": 0.6,
        "token_advantages": [0, 1, 1, 1, 1, 0, -1],
    }
    whole = read_whole(saved("file", [episode(**tokens)])[0])
    euro = Span("€", "up", pytest.approx(0.5 * 0.5))
    last = Span("c", "down", pytest.approx(0.8))
    assert whole["spans"] == [Span("ab", "up"), euro, Span("out", "masked"), last]
    assert whole["least_sure"] == euro


def test_an_older_episode_is_shaded_by_its_advantage_alone(saved):
    whole = read_whole(saved("file", [episode(advantage=-1)])[0])
    assert whole["spans"] == [Span("a", "down")] and whole["least_sure"] is None


def test_a_group_with_right_and_wrong_episodes_comes_first(tmp_path):
    verdicts = zip("AABBCC", [1, 1, 0, 0, 1, 0], strict=True)
    file = tmp_path / "file"
    write_jsonl(file, [episode(*pair) for pair in verdicts])
    assert [group[0]["question"] for group in read_groups(file, 2)] == ["C", "A", "B"]


def test_stages_are_compared_problem_by_problem(saved):
    def stage(name, right):
        rows = [{"kind": kind, "id": number} for number, kind in enumerate("xxyy")]
        return saved(name, [episode(*one) for one in zip("ABCD", right, rows, strict=False)])

    rights = {"base": [0, 0, 1], "sft": [1, 0, 0, 0], "rl": [1, 1, 1, 0]}
    held_out = {name: stage(name, right) for name, right in rights.items()}
    gain = stages.last_gain(held_out, has_score=False, wrong_reward=-1)
    assert (gain["before"], gain["mean"], gain["problems"]) == ("sft", 0.5, 4)
    assert [one["question"] for one in stages.most_improved(held_out).values()] == ["B"] * 3
    assert [one["question"] for one in stages.final_failures(held_out)] == ["D"]
    tables = stages.accuracy_by_column(held_out)
    assert list(tables) == ["kind"]  # each problem has its own id
    assert list(tables["kind"]["y"]["rl"].values()) == [1, 0]


def test_the_gain_of_a_score_gives_a_failure_the_lowest_score():
    before = [episode("A", outcome=0.25), episode("B", outcome=0.5)]
    after = [episode("A", outcome=-3), episode("B", outcome=None)]
    gain = stages.last_gain({"sft": before, "rl": after}, has_score=True, wrong_reward=-1)
    assert gain["is_score"] and gain["mean"] == (-3.25 - 3.5) / 2


def test_the_line_is_smoother_than_its_points_and_skips_gaps():
    values = [0, 1] * 10 + [None, math.nan, math.inf]
    log = [{"step": n, "stops": {}, "accuracy": value} for n, value in enumerate(values, 1)]
    ((chart,),) = all_charts([([log], "blue")], [], []).values()
    (curve,) = chart["curves"]
    assert chart["y_ticks"] == [0, 20, 40, 60, 80, 100]
    assert [point.split(",")[1] for point in curve["points"]] == ["140.0", "0.0"] * 10
    assert {point.split(",")[1] for point in curve["line"][2:-2]} == {"70.0"}
