"""A trajectory is read whole, or it is a bad row."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from helpers import QUESTION, prints, says, write_jsonl, write_parquet

from nanotir.chat import call_message, named_call_message
from nanotir.data import load_trajectories


@pytest.fixture
def read(tmp_path):
    def read(*messages, **columns):
        row = ({"messages": list(messages)} if messages else {}) | columns
        return load_trajectories(write_jsonl(tmp_path / "rows.jsonl", [row]))[0].messages

    return read


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_turn_of_weight_zero_is_masked(read, chat, mark):
    tokens, mask = chat.encode(
        read(QUESTION, says("Nine.", **mark), QUESTION, says("Ten.", weight=1))
    )
    trained = [text for by_model, text in chat.pieces(tokens, mask) if by_model]
    assert trained == ["Ten.<|im_end|>"] and "Nine." in chat.decode(tokens)


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_is_kept(read, name):
    expected = says("<think>\nCount.\n</think>\n\nTen.")
    assert read(QUESTION, says("Ten.", **{name: "Count."}))[-1] == expected
    assert read(question="How many?", response="Ten.", **{name: "Count."})[-1] == expected


def test_a_system_column_is_kept(read):
    assert read(QUESTION, says("Ten."), system="Be brief.")[0]["content"] == "Be brief."


@pytest.mark.parametrize(
    "stored, arguments", [("", {}), (None, {}), (json.dumps('{"row": 2}'), {"row": 2})]
)
def test_a_function_call_is_a_call(read, stored, arguments):
    call = says(None, function_call={"name": "seats", "arguments": stored})
    assert read(QUESTION, call)[1] == named_call_message("", "seats", arguments)


@pytest.mark.parametrize(
    "messages, cause",
    [
        ([QUESTION, says("Ten.", analysis="Count.")], "unknown field 'analysis'"),
        ([QUESTION, says("Ten.", weight=0.5)], "weight 0.5"),
        ([QUESTION, says([{"type": "thinking", "thinking": "Count."}])], "expected text"),
        ([QUESTION | {"content": None}, says("Ten.")], "message is empty"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(read, messages, cause):
    with pytest.raises(ValueError, match=cause):
        read(*messages)


def test_empty_unknown_fields_do_no_harm(read):
    assert read(QUESTION, says("Ten.", refusal=None, annotations=[]))[-1] == says("Ten.")


@pytest.mark.parametrize(
    "role, framed",
    [
        ("tool", "<tool_response>\n10\n</tool_response>"),
        ("user", "<tool_response>\n10\n</tool_response>\n"),
        ("tool", "```output\n10\n```"),
    ],
)
def test_an_output_loses_the_frame_that_it_came_in(read, role, framed):
    output = {"role": role, "content": framed}
    assert read(QUESTION, call_message("", "10"), output, says("Ten."))[2] == prints("10")


def run_result(stdout, stderr="", status="Finished", return_code=0):
    result = {"status": status, "execution_time": 0.02, "return_code": return_code}
    return json.dumps(result | {"stdout": stdout, "stderr": stderr})


@pytest.mark.parametrize(
    "stored, shown",
    [
        (run_result("10\n"), "10"),
        (run_result("9\n", "NameError: x\n", return_code=1), "9\nNameError: x"),
        (
            run_result(None, None, "TimeLimitExceeded", None),
            "TimeoutError: the code ran for too long",
        ),
        (run_result(""), ""),
        ('{"status": "open", "stdout": "10"}', '{"status": "open", "stdout": "10"}'),
    ],
)
def test_a_run_result_in_json_becomes_the_text_that_rl_would_show(read, stored, shown):
    call, framed = call_message("", "10"), f"<tool_response>\n{stored}\n</tool_response>"
    assert read(QUESTION, call, prints(stored), says("Ten."))[2] == prints(shown)
    assert read(QUESTION, call, QUESTION | {"content": framed}, says("Ten."))[2] == prints(shown)
    inline = f"```python\n10\n```\n```output\n{stored}\n```\nTen."
    assert read(QUESTION, says(inline))[2] == prints(shown)


def test_parquet_gives_each_call_its_own_arguments(tmp_path):
    calls = [named_call_message("", "a", {"x": 1}), named_call_message("", "b", {"y": "z"})]
    table = pyarrow.Table.from_pylist([{"messages": [QUESTION, call]} for call in calls])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert [one.messages[1] for one in load_trajectories(tmp_path / "rows.parquet")] == calls


def test_open_agentrl_sft_and_retool_read_alike(tmp_path):
    expected = [
        {"role": "user", "content": "Q"},
        call_message("Try.", "6*7"),
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "\\boxed{42}"},
    ]
    function = expected[1]["tool_calls"][0]["function"]
    inline = {
        "role": "assistant",
        "content": f"Try.\n<tool_call>{json.dumps(function)}</tool_call>",
    }
    retool = (
        "Try.\n<code>\n```python\n6*7\n```\n</code>\n<interpreter>42</interpreter>\n\n"
        "<answer>\n\\boxed{42}\n</answer>"
    )
    asked = "Use code.\n*user question:*\nQ\n\nRemember to place the final answer in the last part"
    for messages in (
        expected,
        [expected[0], inline, *expected[2:]],
        [{"role": "user", "content": asked}, {"role": "assistant", "content": retool}],
    ):
        for stored in (messages, json.dumps(messages)):
            file = write_parquet(tmp_path / "sft.parquet", [{"messages": stored, "tools": "[]"}])
            assert [trajectory.messages for trajectory in load_trajectories(file)] == [expected]
