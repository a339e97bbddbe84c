"""The layouts of the papers' data sets, on small files written here. The real ones are not read."""

import json

import datasets
import pyarrow.parquet
import pytest
from helpers import write_jsonl

from nanotir.chat import call_message
from nanotir.data import Problem, load_problems, load_trajectories
from nanotir.reward import is_correct

DAPO = (
    "Solve the following math problem step by step. The last line of your response should be of "
    "the form Answer: $Answer.\n\nQ\n\nRemember to put your answer on its own line."
)
STDIN = {"inputs": ["1\n"], "outputs": ["2\n"]}
ASSERTS = {"import_prefix": "", "test_code": "def check(f): assert f()", "entry_point": "f"}


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return str(path)


def verl_row(source, question, truth):
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": question}],
        "ability": "any",
        "reward_model": {"ground_truth": truth, "style": "rule"},
    }


@pytest.mark.parametrize("nested_as_text", [False, True])
def test_open_agentrl_30k_and_dapo(tmp_path, nested_as_text):
    cases = [
        (verl_row("math_dapo", DAPO, "34"), Problem("Q", "34")),
        (verl_row("mega-science", "Q", "B"), Problem("Q", "B", "science")),
        (verl_row("train-math-x", "Q", '["12"]'), Problem("Q", "12")),
        (verl_row("train-math-x", "Q", "[1, 2]"), Problem("Q", "[1, 2]")),  # an interval
        (verl_row("train-code-x", "Q", json.dumps(STDIN)), Problem("Q", "", "code", STDIN)),
        (verl_row("train-code-x", "Q", json.dumps(ASSERTS)), Problem("Q", "", "code", ASSERTS)),
    ]
    rows, expected = map(list, zip(*cases, strict=True))
    if nested_as_text:
        rows = [row | {k: json.dumps(row[k]) for k in ("prompt", "reward_model")} for row in rows]
    assert load_problems(write_parquet(tmp_path / "rl.parquet", rows)) == expected


def test_any_answer_of_a_skywork_list_is_right(tmp_path):
    rows = [verl_row("train-math-x", "Q", '["12", "-3"]')]
    (problem,) = load_problems(write_jsonl(tmp_path / "p.jsonl", rows))
    assert [is_correct(f"\\boxed{{{x}}}", problem.answer) for x in (12, -3, 3)] == [1, 1, 0]


def test_orz(tmp_path):
    pair = [{"from": "human", "value": "Q"}, {"from": "assistant", "ground_truth": {"value": "7"}}]
    (tmp_path / "orz.json").write_text(json.dumps([pair, pair]))
    assert load_problems(tmp_path / "orz.json") == [Problem("Q", "7")] * 2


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


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    """`datasets` reads a folder as it reads a repository on the Hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return tmp_path / "set"


def test_open_agentrl_eval_has_a_folder_for_each_benchmark(data_set):
    grading = json.dumps({"ground_truth": json.dumps(STDIN)})
    folders = {
        "aime2024": ({"Problem": "Q", "Answer": 204}, Problem("Q", "204")),
        "aime2025": ({"problem": "Q", "answer": "70"}, Problem("Q", "70")),
        "gpqa-diamond": (
            {"problem": "Q", "solution": "C", "domain": "Physics"},
            Problem("Q", "C", "science"),
        ),
        "livecodebench-v6": (
            {"problem": "Q", "reward_model": grading},
            Problem("Q", "", "code", STDIN),
        ),
    }
    for name, (row, _) in folders.items():
        write_parquet(data_set / name / f"{name}.parquet", [row | {"data_source": name}])
    for name, (_, problem) in folders.items():
        assert load_problems(f"{data_set}:{name}") == [problem]


def test_configs_and_splits(data_set):
    for split in ("train", "test"):
        write_parquet(data_set / "main" / f"{split}.parquet", [{"question": split, "answer": 1}])
    (data_set / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: main\n---")
    for parts in ("main:test", "test"):
        assert load_problems(f"{data_set}:{parts}") == [Problem("test", "1")]
    for parts, message in [("main", "Name one"), ("main:dev", "Name one"), ("nope", "cannot load")]:
        with pytest.raises(ValueError, match=message):
            load_problems(f"{data_set}:{parts}")


def test_a_cut_parquet_file_is_named(tmp_path):
    write_parquet(tmp_path / "p.parquet", [{"question": "Q", "answer": 1}])
    (tmp_path / "p.parquet").write_bytes((tmp_path / "p.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match="p.parquet is not a whole parquet file"):
        load_problems(tmp_path / "p.parquet")
