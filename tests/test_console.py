"""Text for the terminal."""

from nanotir.console import results_table


def test_truncation_stands_beside_the_score():
    row = dict.fromkeys(["avg", "problems", "tool_calls", "tool_success", "tokens_per_turn"], 0)
    row |= {"k": 1, "interval": [0, 0]}
    table = results_table({"cut": row | {"truncated": 0.5}, "whole": row | {"truncated": 0}})
    assert ["50% of episodes ran out" in line for line in table.split("\n")] == [0, 1, 0]
