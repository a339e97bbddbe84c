"""The layouts of the papers' data sets, on small files written here. The real ones are not read."""

import base64
import json
import os
import pickle
import subprocess
import sys
import zlib

import datasets
import pyarrow.parquet
import pytest
from helpers import ROOT, trajectory, write_jsonl

from nanotir.chat import Chat, call_message
from nanotir.data import Problem, load_problems, load_trajectories
from nanotir.readers.overlap import is_among, question_key
from nanotir.recipes import get_recipe
from nanotir.reward import grade, is_correct
from nanotir.run.held_out import unseen_sets
from nanotir.sft import make_examples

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


def test_open_agentrls_instructions_stay_and_hide_no_held_out_question(tmp_path):
    question = "Analyze and solve the following math problem step by step. \n\nWhat is 6 * 7?"
    question += "\n\nThe tool could be used for more precise work. A. B. C. D. Use \\boxed{'this'}."
    file = write_jsonl(tmp_path / "p.jsonl", [verl_row("math_dapo", question, "42")])
    assert load_problems(file) == [Problem(question, "42")]
    assert is_among(question, {question_key("What is 6 * 7?")})
    assert get_recipe("demyagent-4b").phrase(question) == question


def test_a_question_gets_the_template_of_its_domain_in_rl_and_in_sft(tiny_model):
    templates = ["math=M {question} \\boxed{}", "code=C {question}"]
    cfg = get_recipe(model=tiny_model, question_templates=templates, system_prompt="")
    assert [cfg.phrase("{x}", domain) for domain in ("physics", "code")] == [
        "M {x} \\boxed{}",
        "C {x}",
    ]
    chat = Chat(tiny_model, **cfg.prompting())
    (example,) = make_examples([trajectory()], chat, set(), cfg)
    assert chat.decode(example["tokens"]).startswith(chat.decode(chat.prompt("M Q? \\boxed{}")))
    with pytest.raises(ValueError, match="DOMAIN=TEXT"):
        get_recipe(question_templates="math=no place for it")

    worded = Chat(tiny_model, "hermes", "", plain=True, tool_text=("Runs it.", "The code."))
    assert "code_interpreter(code: string): Runs it." in worded.decode(worded.prompt("Q?"))


def livecodebench_row(private, **columns):
    packed = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
    public = [{"input": "1", "output": "2", "testtype": columns.pop("testtype", "stdin")}]
    row = {"question_content": "Double it.", "starter_code": "", "metadata": "{}"}
    return row | {"public_test_cases": json.dumps(public), "private_test_cases": packed} | columns


def test_livecodebenchs_own_layout_has_its_hidden_tests(tmp_path, sandbox):
    cases = [
        [{"input": "21", "output": "42", "testtype": kind}] for kind in ("stdin", "functional")
    ]
    starter = "class Solution:\n    def double(self, x: int) -> int:"
    function = {"starter_code": starter, "metadata": '{"func_name": "double"}'}
    rows = [livecodebench_row(json.dumps(cases[0]))]
    rows.append(livecodebench_row(json.dumps(cases[1]), testtype="functional", **function))
    by_stdin, by_call = load_problems(write_jsonl(tmp_path / "test6.jsonl", rows))
    assert by_call.question.endswith(starter)

    def passes(problem, program):
        return grade(f"```python\n{program}\n```", "", tests=problem.tests, run=sandbox.run)

    assert passes(by_stdin, "print(2 * int(input()))") and not passes(by_stdin, "print(2)")
    assert passes(by_call, f"{starter} return 2 * x") and not passes(by_call, f"{starter} return 2")

    visible = Problem("1 gives 2.", "", "code", STDIN)
    names = unseen_sets({"official": [by_stdin], "authors": [visible]}, "model", seen=set())
    assert list(names) == ["official", "authors (sample tests only, so not the benchmark's score)"]


def test_livecodebenchs_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(ValueError, match="its tests are damaged"):
        load_problems(write_jsonl(tmp_path / "p.jsonl", [livecodebench_row(Touch())]))
    assert not (tmp_path / "touched").exists()


def test_a_cached_data_set_loads_by_its_parts_offline(tmp_path):
    cached = tmp_path / "hub" / "datasets--owner--set"
    write_parquet(
        cached / "snapshots" / ("a" * 40) / "part" / "x.parquet", [{"problem": "Q", "answer": 1}]
    )
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    environment["HF_HUB_CACHE"] = str(tmp_path / "hub")
    command = [sys.executable, ROOT / "data.py", "owner/set:part"]
    assert json.loads(subprocess.check_output(command, env=environment))["question"] == "Q"
