"""Text for the terminal."""

from nanotir.console import results_table


def test_truncation_stands_beside_the_score():
    row = dict.fromkeys(["avg", "problems", "tool_calls", "tool_success", "tokens_per_turn"], 0)
    row |= {"k": 1, "interval": [0, 0]}
    table = results_table({"cut": row | {"truncated": 0.5}, "whole": row | {"truncated": 0}})
    assert ["50% of episodes ran out" in line for line in table.split("\n")] == [0, 1, 0]


def test_a_mean_score_gets_a_column_and_no_calls_have_no_success_rate():
    row = {"k": 1, "avg": 0, "interval": [0, 0.2], "problems": 9, "tokens_per_turn": 5}
    row |= {"tool_calls": 0, "tool_success": None}
    assert "mean score" not in results_table({"base": row})
    header, line = results_table({"rl": row | {"score": -2.5, "score_interval": [-3, -2]}}).split(
        "\n"
    )
    assert "mean score" in header and "-2.5 (-3 to -2)" in line
    assert line.split()[-3:] == ["0.00", "-", "5"]
