"""A row is read whole, or it is a bad row. SFT drops what RL could not repeat."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from helpers import write_jsonl

from nanotir.chat import Chat, call_message, named_call_message
from nanotir.data import Problem, choose_problems, load_problems, load_trajectories
from nanotir.readers.overlap import is_among, question_key

ASKS = {"role": "user", "content": "How many?"}


def says(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def prints(text):
    return {"role": "tool", "content": text}


@pytest.fixture
def read(tmp_path):
    def read(*messages, **columns):
        row = ({"messages": list(messages)} if messages else {}) | columns
        return load_trajectories(write_jsonl(tmp_path / "rows.jsonl", [row]))[0].messages

    return read


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_turn_of_weight_zero_is_masked(read, chat, mark):
    tokens, mask = chat.encode(read(ASKS, says("Nine.", **mark), ASKS, says("Ten.", weight=1)))
    trained = [text for by_model, text in chat.pieces(tokens, mask) if by_model]
    assert trained == ["Ten.<|im_end|>"] and "Nine." in chat.decode(tokens)


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_is_kept(read, name):
    expected = says("<think>\nCount.\n</think>\n\nTen.")
    assert read(ASKS, says("Ten.", **{name: "Count."}))[-1] == expected
    assert read(question="How many?", response="Ten.", **{name: "Count."})[-1] == expected


def test_a_system_column_is_kept(read):
    assert read(ASKS, says("Ten."), system="Be brief.")[0]["content"] == "Be brief."


@pytest.mark.parametrize(
    "stored, arguments", [("", {}), (None, {}), (json.dumps('{"row": 2}'), {"row": 2})]
)
def test_a_function_call_is_a_call(read, stored, arguments):
    call = says(None, function_call={"name": "seats", "arguments": stored})
    assert read(ASKS, call)[1] == named_call_message("", "seats", arguments)


@pytest.mark.parametrize(
    "messages, cause",
    [
        ([ASKS, says("Ten.", analysis="Count.")], "unknown field 'analysis'"),
        ([ASKS, says("Ten.", weight=0.5)], "weight 0.5"),
        ([ASKS, says([{"type": "thinking", "thinking": "Count."}])], "expected text"),
        ([ASKS | {"content": None}, says("Ten.")], "message is empty"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(read, messages, cause):
    with pytest.raises(ValueError, match=cause):
        read(*messages)


def test_empty_unknown_fields_do_no_harm(read):
    assert read(ASKS, says("Ten.", refusal=None, annotations=[]))[-1] == says("Ten.")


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
    assert read(ASKS, call_message("", "10"), output, says("Ten."))[2] == prints("10")


def test_parquet_gives_each_call_its_own_arguments(tmp_path):
    calls = [named_call_message("", "a", {"x": 1}), named_call_message("", "b", {"y": "z"})]
    table = pyarrow.Table.from_pylist([{"messages": [ASKS, call]} for call in calls])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert [one.messages[1] for one in load_trajectories(tmp_path / "rows.parquet")] == calls


def test_a_prompt_of_imports_is_no_question(tmp_path):
    row = {
        "prompt": "from typing import *\n",
        "problem_description": "Sum the list.",
        "starter_code": "class Solution:\n    def total(self, xs):",
        "entry_point": "Solution().total",
        "test": "def check(candidate):\n    assert candidate([1]) == 1",
    }
    (problem,) = load_problems(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert problem.question.startswith("Sum the list.") and "def total" in problem.question
    assert problem.tests["import_prefix"] == row["prompt"]


@pytest.mark.parametrize(
    "encoding, question",
    [
        ("cp1250", "Łucja ma pięć jabłek i kupuje jeszcze trzy. Ile jabłek ma teraz łącznie?"),
        ("cp1251", "У Маши было пять яблок, и она купила ещё три. Сколько яблок стало?"),
        ("gb18030", "小明有五个苹果，又买了三个。他现在一共有多少个苹果？"),
        ("cp932", "りんごが五つあります。さらに三つ買いました。全部でいくつですか。"),
        ("cp1252", "Zoé a cinq pommes et en achète trois à côté. Combien en a-t-elle ?"),
    ],
)
def test_a_windows_code_page(tmp_path, encoding, question):
    (tmp_path / "rows.csv").write_bytes(f'question,answer\n"{question}",8\n'.encode(encoding))
    assert load_problems(tmp_path / "rows.csv")[0].question == question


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


@pytest.mark.parametrize(
    "second, output, is_kept",
    [
        ("print(x + 1)", "3", False),
        ("x += 1", "", False),
        ("print(math.pi)", "3.14", False),
        ("print(x + 1)", "NameError: name 'x' is not defined", True),
        ("x = 5\nprint(x)", "5", True),
        ("print([x for x in 'ab'])", "['a', 'b']", True),
    ],
)
def test_calls_may_not_share_variables(chat, second, output, is_kept):
    first = [call_message("", "import math\nx = 2"), prints("")]
    messages = [ASKS, *first, call_message("", second), prints(output), says("Done.")]
    if is_kept:
        assert any(chat.encode(messages)[1])
    else:
        with pytest.raises(ValueError, match="earlier call's variables"):
            chat.encode(messages)


def test_a_draft_that_rl_would_run_is_refused(tiny_model):
    fenced, hermes = Chat(tiny_model, "fenced", ""), Chat(tiny_model, "hermes", "")
    draft = "<think>\nPerhaps:\n```python\nprint(1)\n```\nNo.\n</think>\n"
    for turns in ([call_message(draft, "2"), prints("2"), says("2")], [says(draft + "2")]):
        assert any(hermes.encode([ASKS, *turns])[1])
        with pytest.raises(ValueError, match="RL would run it"):
            fenced.encode([ASKS, *turns])
    tokens, _ = fenced.encode([ASKS, says("```python\nprint(1)\n```\n")])  # a program as the answer
    assert fenced.decode(tokens).endswith("```<|im_end|>")
