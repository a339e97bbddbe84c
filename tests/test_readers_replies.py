"""Calls and outputs inside a stored reply become messages, and no output is left to train on."""

import json
import random

import pytest
from helpers import write_jsonl

from nanotir.chat import call_message
from nanotir.data import load_problems, load_trajectories

USER = {"role": "user", "content": "Q"}
OUTPUT = {"role": "tool", "content": "42"}
DONE = {"role": "assistant", "content": "Done"}


def tagged(code):
    call = {"name": "code_interpreter", "arguments": {"code": code}}
    return f"<tool_call>{json.dumps(call)}</tool_call>"


@pytest.fixture
def load(tmp_path):
    def load(*messages):
        stored = [
            {"role": "assistant", "content": m} if isinstance(m, str) else m for m in messages
        ]
        file = write_jsonl(tmp_path / "t.jsonl", [{"messages": [USER, *stored]}])
        return load_trajectories(file)[0].messages[1:]

    return load


@pytest.mark.parametrize(
    "middle",
    [
        "```py\n6*7\n```\n\nOutput:\n```\n42\n```\n",
        "```python\n6*7```\n```Output\n42```\n",
        "  ```python\n  6*7\n  ```\n  ```output\n  42\n  ```\n",
        "<code>\n```python\n6*7\n```\n</code>\n<interpreter>42</interpreter>\n",
        tagged("6*7") + "\n<tool_response>\n42\n</tool_response>\n",
        tagged("6*7") + "\n```output\n42\n```\n",
    ],
)
def test_a_call_and_its_output(load, middle):
    assert load(f"Try.\n{middle}Done") == [call_message("Try.", "6*7"), OUTPUT, DONE]


@pytest.mark.parametrize(
    "middle",
    [
        "```python\n6*7\n```\nThat prints:\n```output\n42\n```\n",
        "<code>\n```python\n6*7\n```\n</code>\nThat prints:\n<interpreter>42</interpreter>\n",
    ],
)
def test_words_between_a_call_and_its_output_begin_the_next_turn(load, middle):
    calls = [
        call_message("Try.", "6*7"),
        OUTPUT,
        call_message("That prints:\nAgain.", "6*7"),
        OUTPUT,
    ]
    ending = {"role": "assistant", "content": "That prints:\nDone"}
    assert load(f"Try.\n{middle}Again.\n{middle}Done") == [*calls, ending]


def test_only_the_last_fence_before_an_output_ran(load):
    draft = "```python\n6+7\n```\nNo."
    reply = f"{draft}\n```python\n6*7\n```\n```output\n42\n```\nDone"
    assert load(reply) == [call_message(draft, "6*7"), OUTPUT, DONE]


@pytest.mark.parametrize(
    "reply",
    [
        "I ran it.\n```output\n42\n```\nDone",
        "```python\n6*7\n```\n```bash\nls\n```\n```output\n42\n```\nDone",
        "<tool_call>{broken</tool_call><tool_response>42</tool_response>Done",
    ],
)
def test_an_output_with_no_call_is_not_trained_on(load, chat, reply):
    messages = load(reply)
    assert messages[1:] == [OUTPUT, DONE] and "tool_calls" not in messages[0]
    with pytest.raises(ValueError):
        chat.encode([USER, *messages])


@pytest.mark.parametrize(
    "reply", ["```python\n1\n```\n```output\n42", tagged("1") + "<tool_response>42"]
)
def test_an_output_that_was_cut_off_is_still_one(load, reply):
    assert load(reply)[:2] == [call_message("", "1"), OUTPUT]


@pytest.mark.parametrize(
    "thought",
    [
        f"<think>\nPerhaps {tagged('6+7')}? No.\n</think>",
        f"Perhaps {tagged('6+7')}? No.\n</think>",  # the template opened it
        "<think>I write <tool_call>, and get <tool_response>.</think>",
        "<think>```python\n6+7\n```\n```output\n13\n```\nNo.</think>",
    ],
)
def test_a_draft_in_a_thought_is_no_call(load, thought):
    messages = load(f"{thought}\n{tagged('6*7')}", OUTPUT, DONE)
    assert messages == [call_message(thought, "6*7"), OUTPUT, DONE]


def test_a_thought_may_hold_the_only_tags_and_a_call_may_name_them(load):
    reply = f"<think>{tagged('1')}</think>Done"
    assert load(reply) == [{"role": "assistant", "content": reply}]
    assert load(tagged("print('<think>')")) == [call_message("", "print('<think>')")]


def test_ms_swift_keeps_prose_names_and_parallel_calls(load):
    python = {"name": "code_interpreter", "arguments": {"code": "6*7"}}
    lookup = {"name": "price_of", "arguments": {"items": ["fig"], "count": 2}}
    calls = [{"role": "tool_call", "content": json.dumps(call)} for call in (python, lookup)]
    response = {"role": "tool_response", "content": "42"}
    assert load("Try.", calls[0], response, DONE) == [call_message("Try.", "6*7"), OUTPUT, DONE]
    turn, *rest = load(*calls, response, response, DONE)
    assert [call["function"] for call in turn["tool_calls"]] == [python, lookup]
    assert rest == [OUTPUT, OUTPUT, DONE]


def test_public_named_calls_keep_their_names_and_arguments(public_data):
    file = public_data / "trajectories" / "taubench_gpt4o_airline.json"
    for row, trajectory in zip(json.loads(file.read_text()), load_trajectories(file), strict=True):
        for stored, message in zip(row["traj"], trajectory.messages, strict=True):
            functions = [call["function"] for call in stored.get("tool_calls") or ()]
            expected = [
                {"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions
            ]
            assert [call["function"] for call in message.get("tool_calls", ())] == expected
            assert message["content"] == (stored["content"] or "")


def test_no_output_stays_in_an_assistant_message(load):
    rng = random.Random(0)
    calls = ["```python\n1\n```\n", "```python\n1\n", tagged("1"), "<tool_call>{", "Words.\n", ""]
    outputs = ["```output\nSEEN\n```\n", "<tool_response>SEEN</tool_response>"]
    outputs.append("<interpreter>SEEN</interpreter>")
    for _ in range(200):
        rounds = [rng.choice(calls) + rng.choice(calls) + rng.choice(outputs) for _ in range(3)]
        messages = load("".join(rounds))
        assert [m["role"] for m in messages if "SEEN" in json.dumps(m)] == ["tool"] * 3


MARKS = ["```python\n", "```python\n1\n```\n", "<code>\n```python\n", "</code><interpreter>"]
MARKS += ["<tool_call>", "<tool_response>", "<think>", "\n", " ", "\\boxed{"]


@pytest.mark.parametrize("mark", MARKS)
def test_half_a_megabyte_of_one_mark_loads(tmp_path, mark):
    """A search that is quadratic would take from minutes to hours."""
    text = "Remember" + mark * (500_000 // len(mark)) + "x"
    reply = f"{text}\n```output\n1\n```"
    file = write_jsonl(tmp_path / "t.jsonl", [{"question": text, "answer": 1, "response": reply}])
    assert load_problems(file)[0].question == text
    assert load_trajectories(file)[0].messages[-2]["role"] == "tool"
