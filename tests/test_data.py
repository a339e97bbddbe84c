"""data.py: loading problems and trajectories."""

import csv
import gzip
import io
import json
import random
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, read_jsonl, run_script, write_jsonl

from nanotir.chat import call_message
from nanotir.data import Problem, load_problems, load_trajectories
from nanotir.readers.overlap import question_key
from nanotir.reward import is_correct

ROWS = [{"question": "Café?\u2028Yes", "answer": "1"}, {"question": "Two?", "answer": 2}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n\r\n").encode(),
        json.dumps(ROWS, indent=2).encode(),
        gzip.compress(LINES.encode()),
        json.dumps({"version": 1, "data": ROWS}).encode(),
    ],
    ids=["plain", "crlf", "list", "gzip", "wrapped"],
)
def test_ways_to_save_a_file(tmp_path, content):
    (tmp_path / "p.jsonl").write_bytes(content)
    expected = [Problem("Café?\u2028Yes", "1"), Problem("Two?", "2")]
    assert load_problems(tmp_path / "p.jsonl") == load_problems(tmp_path) == expected


@pytest.mark.parametrize(
    "encoding", "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le cp1252".split()
)
@pytest.mark.parametrize(
    "name, layout",
    [("p.csv", "question,answer\n%s,1\n"), ("p.jsonl", '{"question": "%s", "answer": 1}')],
    ids=["csv", "jsonl"],
)
def test_a_short_file_keeps_its_one_special_character(tmp_path, capsys, encoding, name, layout):
    for character in "eéÀñßŸ¡°½×€™–’":
        question = f"Caf{character}?"
        (tmp_path / name).write_bytes((layout % question).encode(encoding))
        assert load_problems(tmp_path / name) == [Problem(question, "1")]
        has_note = "read as cp125" in capsys.readouterr().err
        assert has_note == (encoding == "cp1252" and character != "e")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_be_on_the_last_line_of_a_long_file(tmp_path, encoding):
    long_question = "How many? " * 50_000
    text = f"answer,question\n1,{long_question}\n2,Café\n"
    (tmp_path / "p.csv").write_bytes(text.encode(encoding))
    assert load_problems(tmp_path / "p.csv")[1] == Problem("Café", "2")


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "holds no rows"),
        (LINES.encode() + b"\n\x81\n", "line 3: not valid JSON"),
        (LINES.encode("utf-16")[:-1], "truncated data"),
        (gzip.compress(LINES.encode())[:-9], "not a whole gzip file"),
        (b"PK\x03\x04", "a workbook or an archive"),
        (bytes(range(256)), "Save it as UTF-8"),
    ],
    ids=["empty", "stray byte", "cut utf-16", "cut gzip", "workbook", "binary"],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=f"p.jsonl.*{message}"):
        load_problems(tmp_path / "p.jsonl")


@pytest.mark.parametrize("start", ["", "GIF89a,", "%PDF-,"])
def test_text_that_looks_binary_is_still_text(tmp_path, start):
    text = f"{start}question,answer\n{start}A \x01\x02 é?,1\n"
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    assert load_problems(tmp_path / "p.csv") == [Problem("A \x01\x02 é?", "1")]


def test_the_readers_work_alone_inside_another_package(tmp_path):
    shutil.copytree(ROOT / "nanotir/readers", tmp_path / "other" / "readers")
    (tmp_path / "p.csv").write_text("question,answer\nQ,042\n")
    command = [sys.executable, "-c", "from other.readers.show import main; main()", "p.csv"]
    printed = subprocess.check_output(command, cwd=tmp_path)
    assert Problem(**json.loads(printed)) == Problem("Q", "42")


@pytest.mark.parametrize(
    "row, question, answer",
    [
        ({"input": "Q", "target": 430.0}, "Q", "430"),
        ({"problem": "Q", "answer": 0}, "Q", "0"),
        ({"problem": "Q", "answer": 1e-5}, "Q", "0.00001"),
        ({"question": "Q", "answer": "48 + 24 = 72\n#### 72"}, "Q", "72"),
        ({"Body": "Story.", "Question": "Q", "Answer": 0.5}, "Story. Q", "0.5"),
        ({"question": "Q", "answer": "9 (apples)"}, "Q", "9"),
        ({"question": "Q", "answer": "042"}, "Q", "42"),
        ({"Question": "Q", "answer": 1, "examples": ROWS}, "Q", "1"),
        ({"question": "Q", "answer": "-0.50"}, "Q", "-0.5"),
        ({"question": "Q", "answer": "000"}, "Q", "0"),
        ({"question": "Q", "final_answer": ["1/2"]}, "Q", "1/2"),
        ({"problem": "Q", "solution": r"So $\boxed{\frac{1}{2}}$."}, "Q", r"\frac{1}{2}"),
        (
            {
                "query": "Q Let's think step by step and output the final answer within \\boxed{}.",
                "gt": 1,
            },
            "Q",
            "1",
        ),
    ],
)
def test_layouts(tmp_path, row, question, answer):
    assert load_problems(write_jsonl(tmp_path / "p.jsonl", [row])) == [Problem(question, answer)]


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"question": "Q"', "line 3: not valid JSON"),
        ('{"question": "Q", "answer": " "}', "line 3: no answer"),
        ('{"question": "Q", "answer": NaN}', "line 3: the answer must be"),
        ('{"question": "Q", "answer": "#N/A"}', "line 3: the answer must be"),
        ('{"question": "Q", "answer": 2, "choices": ["a", "b"]}', "line 3: .* no single choice"),
        ('{"question": "Q", "answer": "1", "choices": [1, 2]}', "line 3: .* no single choice"),
        ('{"question": "%s", "answer": 1}' % ("Q" * 2**21), "line 3: a text has over"),
        ('{"question": "Q", "answer": 1, "x": %s}' % ("[" * 99 + "]" * 99), "line 3: it is nested"),
        ("[" * 10**5, "line 3: not valid JSON"),
        ('{"words": "Q", "answer": 1}', "line 3: no question"),
        ("7", "line 3: a row must be"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    (tmp_path / "p.jsonl").write_text(f"{LINES}\n{line}\n", encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        load_problems(tmp_path / "p.jsonl")


def test_question_keys_ignore_how_a_question_was_typed():
    assert (
        question_key("Café\u00a0 1?") == question_key("cafe\u0301 1? ") != question_key("Café 2?")
    )


def test_fenced_text_and_openai_messages_read_alike(tmp_path):
    text = "Try.\n```python\nf(\n```\n```output\nError\n```\n"
    text += "```python\n1\n2\n```\n```output\n```\nDone"
    expected = [
        {"role": "user", "content": "Q"},
        call_message("Try.", "f("),
        {"role": "tool", "content": "Error"},
        call_message("", "1\n2"),
        {"role": "tool", "content": ""},
        {"role": "assistant", "content": "Done"},
    ]
    function = {"name": "code_interpreter", "arguments": json.dumps({"code": "1\n2"})}
    from_api = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    rows = [
        {"question": "Q", "code": [text]},
        {"messages": [expected[0], {"role": "assistant", "content": text}]},
        {"messages": [*expected[:3], from_api, *expected[4:]], "correct": True},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": text}]},
    ]
    loaded = load_trajectories(write_jsonl(tmp_path / "t.jsonl", rows))
    assert [trajectory.messages for trajectory in loaded] == [expected] * 4 and not loaded[2].answer


PUBLIC_PROBLEMS = (
    "HumanEval.jsonl.gz 164, aime24_test.jsonl 30, aime25_test.jsonl 30, asdiv_test.jsonl 1108, "
    "code_contests_test.json 40, gsm8k_test.jsonl 1319, gsm8k_train.jsonl 2000, "
    "gsm_hard_test.jsonl 500, math500_test.jsonl 500, mawps_test.jsonl 1033, mbpp.jsonl 974, "
    "mmlu_stem_test.jsonl 604, orz_aime2024.json 30, orz_math500.json 500, "
    "scibench_atkins.json 105, svamp_test.jsonl 700, verl_aime25.parquet 30, "
    "verl_simplelr_math_train.parquet 1000"
).split(", ")


@pytest.mark.parametrize("name, rows", [entry.split() for entry in PUBLIC_PROBLEMS])
def test_public_problems(public_data, name, rows):
    problems = load_problems(public_data / "problems" / name)
    assert len(problems) == int(rows)
    assert not any("<|im_start|>" in problem.question for problem in problems)


@pytest.mark.parametrize(
    "one, other",
    [("math500_test.jsonl", "orz_math500.json"), ("aime25_test.jsonl", "verl_aime25.parquet")],
)
def test_two_public_layouts_of_one_set_agree(public_data, one, other):
    sets = [load_problems(public_data / "problems" / name) for name in (one, other)]
    assert sorted(p.answer for p in sets[0]) == sorted(p.answer for p in sets[1])


def test_public_openai_messages_parse_and_an_unknown_layout_is_refused(public_data):
    trajectories = load_trajectories(public_data / "trajectories" / "taubench_gpt4o_airline.json")
    calls = [call for t in trajectories for m in t.messages for call in m.get("tool_calls", ())]
    assert len(trajectories) == 25 and calls[0]["function"]["name"] == "get_user_details"
    with pytest.raises(ValueError, match="line 1: no messages.*how to convert"):
        load_trajectories(public_data / "trajectories" / "mint_gpt4_math.jsonl")


@pytest.mark.parametrize("name, rows", [("tora_70b_gsm8k", 600), ("tora_corpus_examples", 30)])
def test_public_trajectories(public_data, name, rows):
    trajectories = load_trajectories(public_data / "trajectories" / f"{name}.jsonl")
    assert len(trajectories) == rows
    assert [m["role"] for m in trajectories[0].messages] == "user assistant tool assistant".split()


def test_the_sample_problems_are_what_their_script_writes_and_never_repeat(tmp_path):
    assert run_script("samples/make_problems.py", tmp_path, cwd=tmp_path).returncode == 0
    keys = []
    names = "demo_teacher demo_train teacher train dev test arithmetic_train arithmetic_test"
    for name in names.split():
        rows = read_jsonl(ROOT / "samples" / f"{name}.jsonl")
        assert rows == read_jsonl(tmp_path / f"{name}.jsonl")
        keys += [question_key(row["question"]) for row in rows]
    assert len(keys) == len(set(keys))


@pytest.mark.parametrize("prefix, recoveries", [("", 22), ("demo_", 34)])
def test_the_sample_trajectories_are_real(sandbox, prefix, recoveries):
    problems = load_problems(ROOT / "samples" / f"{prefix}teacher.jsonl")
    gold = {problem.question: problem.answer for problem in problems}
    runs, recovered = [], 0
    for trajectory in load_trajectories(ROOT / "samples" / f"{prefix}trajectories.jsonl"):
        question, *rounds, reply = trajectory.messages
        assert is_correct(reply["content"], gold[question["content"]])
        recovered += "Error" in rounds[1]["content"]
        for call, output in zip(rounds[::2], rounds[1::2], strict=True):
            code = call["tool_calls"][0]["function"]["arguments"]["code"]
            runs.append((sandbox.submit(code, max_output=256), output["content"]))
    for future, recorded in runs:
        printed = (future.result().stdout + future.result().stderr).rstrip()
        assert (
            printed.split(". Did you ")[0] == recorded.split(". Did you ")[0]
        )  # newer Pythons hint
    assert recovered == recoveries  # as samples/README.md says


def test_code_layouts(tmp_path):
    cases = {"inputs": ["1"], "outputs": ["2"]}
    rows = [
        {"prompt": "def f():", "test": "T", "entry_point": "f"},
        {"text": "Q", "test_setup_code": "S", "test_list": ["assert f()", "assert g()"]},
        {"problem": "Q", "tests": cases},
    ]
    human_eval, mbpp, contest = load_problems(write_jsonl(tmp_path / "p.jsonl", rows))
    assert human_eval.tests == {"test_code": "T", "entry_point": "f", "import_prefix": "def f():"}
    assert mbpp.tests == {"test_code": "S\nassert f()\nassert g()"}
    assert mbpp.question.endswith("assert f()")
    assert contest == Problem("Q", "", "code", cases)
    with pytest.raises(ValueError, match="one of 'outputs' for each"):
        load_problems(write_jsonl(tmp_path / "p.jsonl", [rows[2] | {"tests": {"inputs": ["1"]}}]))


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "choices": ["x", "y", "z"], "answer": 1},
        {"question": "Q", "options": ["A)x", "B)y", "C)z"], "correct": "B"},
        {"question": "Q", "options": "A) x B) y C) z", "answer": "y"},
        {"question": "Q", "A": "x", "B": "y", "C": "z", "answer": "(B)"},
        {"question": "Q", "choices": {"text": ["x", "y", "z"]}, "answerKey": "B"},
        {"question": {"stem": "Q", "choices": [{"text": t} for t in "xyz"]}, "answerKey": "B"},
    ],
)
def test_multiple_choice(tmp_path, row):
    expected = Problem("Q\nA. x\nB. y\nC. z", "B", "science")
    assert load_problems(write_jsonl(tmp_path / "p.jsonl", [row])) == [expected]


def test_a_unit_goes_into_the_question(tmp_path):
    rows = [{"problem_text": "Q", "answer_number": "+7.30", "unit": "$J$ "}]
    expected = Problem("Q\nGive the answer in $J$.", "7.3", "science")
    assert load_problems(write_jsonl(tmp_path / "p.jsonl", rows)) == [expected]


def test_columns_can_be_named(tmp_path, capsys):
    rows = [{"Task": {"text": "Q"}, "question": "other", "answer": 1, "Result": 2}]
    file, columns = write_jsonl(tmp_path / "p.jsonl", rows), ["question=Task.text", "answer=Result"]
    (tmp_path / "p.csv").write_text("Task;Result\nQ;2\n")
    assert load_problems(file, columns) == [Problem("Q", "2")]
    assert load_problems(tmp_path / "p.csv", ["question=task", columns[1]]) == [Problem("Q", "2")]
    assert load_problems(file, ["answer=nope"]) == [Problem("other", "1")]
    assert "no column 'nope'" in capsys.readouterr().err
    with pytest.raises(ValueError, match="FIELD=NAME"):
        load_problems(file, ["anser=Result"])


@pytest.mark.parametrize("seed", range(40))
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, seed):
    rng = random.Random(seed)
    questions = ["Q" + "".join(rng.choices('a é,;|"\t\n', k=9)) + "?" for _ in range(4)]
    delimiter, text = rng.choice(",;\t"), io.StringIO()
    answers = [rng.choice(["42", "42.0", "042", " 42", '="042"']) for _ in questions]
    answers[0] = "42,0" if delimiter == ";" else answers[0]
    rows = [
        [rng.choice(["Question", " PROBLEM "]), "Answer"],
        *zip(questions, answers, strict=True),
    ]
    rows.insert(rng.randrange(5), rng.choice([[], ["", ""]]))
    quoting, ending = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), rng.choice(["\n", "\r\n"])
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(rows)
    title = rng.choice(["", f"sep={delimiter}\n", "My problem set, 2026\n\n"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    (tmp_path / "p.csv").write_bytes((title + text.getvalue()).encode(encoding))
    assert load_problems(tmp_path / "p.csv") == [Problem(q, "42") for q in questions]


@pytest.mark.parametrize(
    "text, message",
    [
        ("question,answer\nQ,1\nOne, two?,3\n", "line 3: more cells"),
        ('question,answer\n"Two\nlines",1\nQ,\n', "line 4: no answer"),
        ('question,answer\n"Q,1\nR,2\n', "line 2: unexpected end"),
        ("question;answer\nQ;1,234\n", "line 2: 1,234 may or may not"),
        ("question,answer\nQ,2-Jan\n", "line 2: a spreadsheet has mangled"),
        ("question,answer,Answer\nQ,1,2\n", "line 1: two columns"),
        ("question,answer\nQ,(7)\n", "line 2: a spreadsheet has mangled"),
        ("Q,1\n", "no header"),
        ("My quiz\nTask,Result\nQ,1\n", "no header"),
        ("Task,Result\nQ,1\n", "line 2: no question"),
    ],
)
def test_a_broken_table_is_named(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(ValueError, match=f"p.csv.*{message}"):
        load_problems(tmp_path / "p.csv")


@pytest.mark.parametrize(
    "cells, expected",
    [("2,5 1.234 1,234", "2.5 1234 1.234"), ("2.5 1.234", "2.5 1.234"), ("−7 ４２", "-7 42")],
)
def test_a_semicolon_file_shows_its_decimal_mark(tmp_path, cells, expected):
    lines = ["question;answer", *(f"Q;{cell}" for cell in cells.split())]
    (tmp_path / "p.csv").write_text("\r\n".join(lines), "utf-8")
    assert [problem.answer for problem in load_problems(tmp_path / "p.csv")] == expected.split()


def test_the_teachers_examples_are_real(sandbox):
    for name in ("teacher_examples", "mixed_examples"):
        for trajectory in load_trajectories(ROOT / "samples" / f"{name}.jsonl"):
            for call, output in zip(
                trajectory.messages[1::2], trajectory.messages[2::2], strict=False
            ):
                result = sandbox.run(call["tool_calls"][0]["function"]["arguments"]["code"])
                assert (result.stdout + result.stderr).rstrip() == output["content"]


def test_the_docs_convert_mint(public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(public_data / "trajectories" / "mint_gpt4_math.jsonl", "results.jsonl")
    exec((ROOT / "docs" / "data.md").read_text().split("\n```python\n")[1].split("\n```\n")[0], {})
    trajectories = load_trajectories("converted.jsonl")
    assert sum(any(m["role"] == "tool" for m in one.messages) for one in trajectories) > 20
    assert all("\\boxed{" in one.messages[-1]["content"] for one in trajectories)
    assert not any("Assistant:" in m["content"] for one in trajectories for m in one.messages)


def test_data_prints_what_it_read(tmp_path):
    done = run_script("data.py", ROOT / "samples" / "teacher_examples.jsonl", cwd=tmp_path)
    assert [json.loads(line)["answer"] for line in done.stdout.splitlines()][0] == "45036"
    assert done.stderr == "0 problems, 3 trajectories\n"


@pytest.mark.parametrize(
    "text, rows",
    [
        ("seed\n1\n2\n", [{"seed": "1"}, {"seed": "2"}]),
        ("Mass;Height\n2;3\n", [{"mass": "2", "height": "3"}]),
        ("```csv\nkind,seed\ntext,1\n```\n", [{"kind": "text", "seed": "1"}]),
    ],
)
def test_an_environments_table_needs_no_question_column(tmp_path, text, rows):
    (tmp_path / "p.csv").write_text(text)
    assert [one.row for one in load_problems(tmp_path / "p.csv", for_environment=True)] == rows
