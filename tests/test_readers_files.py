"""Files become rows. A bad row is named or left out, and spoils no other row."""

import json
import random

import pytest
from helpers import run_script, write_jsonl

from nanotir.data import Problem, load_problems, load_trajectories

GOOD = [{"question": f"Q{n}", "answer": n} for n in range(3)]
EXPECTED = [Problem(f"Q{n}", str(n)) for n in range(3)]
HUGE = "9" * 5000


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"question": "Q", "answer": ""}', "no answer"),
        ('{"question": "Q", "answer": " N/A "}', "the answer must be"),
        ('{"question": "Q", "answer": []}', "a list answer"),
        ('{"question": "Q", "answer": [1, "x"]}', "a list answer"),
        ('{"question": "Q", "answer": ' + HUGE + "}", "5000 digits"),
        ('{"question": "Q \\ud83d", "answer": 1}', "half of a character"),
        ('{"question": "Q", "tests": {"test_code": "\\ude00"}}', "half of a character"),
        ('{"question": "Q", "tests": {"inputs": ["1"], "outputs": []}}', "one of 'outputs'"),
        ('{"question": "Q", "tests": {"inputs": 5, "outputs": 5}}', "one of 'outputs'"),
        ('{"question": "Q", "tests": [{"input": "1"}]}', "an 'input' and an 'output'"),
        ('{"question": "Q", "test_list": 5}', "list of assertions"),
        ('{"question": "Q", "test_list": ["assert 1"], "test_setup_code": 5}', "wrong form"),
        ('{"question": "Q", "answer": ', "not valid JSON"),  # must not take the next line as value
        ('{"question": "Q', "not valid JSON"),
        ("[1, 2", "not valid JSON"),
        ("null", "a row must be"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_line_is_refused_or_left_out(tmp_path, capsys, line, cause):
    first, *rest = map(json.dumps, GOOD)
    file = tmp_path / "p.jsonl"
    file.write_text("\n".join([first, line, *rest]))
    with pytest.raises(ValueError, match=f"p.jsonl, line 2: .*{cause}"):
        load_problems(file)
    assert load_problems(file, skip_bad_rows=True) == EXPECTED
    (note,) = capsys.readouterr().err.splitlines()
    assert "1 bad row of 4" in note and "line 2" in note and cause in note


@pytest.mark.parametrize(
    "n_good, n_bad, loads",
    [(1, 2, True), (0, 1, False), (40, 3, False), (57, 3, True), (57, 4, False)],
)
def test_more_than_two_rows_and_five_percent_stop_the_load(tmp_path, n_good, n_bad, loads):
    file = write_jsonl(tmp_path / "p.jsonl", [{"question": "Q"}] * n_bad + GOOD[:1] * n_good)
    if loads:
        assert len(load_problems(file, skip_bad_rows=True)) == n_good
    else:
        with pytest.raises(ValueError, match=f"{n_bad} of {n_good + n_bad}.*line 1: no answer"):
            load_problems(file, skip_bad_rows=True)


def test_a_huge_integer_in_its_tests_spoils_only_that_row_of_a_list(tmp_path, capsys):
    truth = '{"inputs": [[' + HUGE + ']], "outputs": [1]}'
    in_tests = {"question": "Q", "reward_model": {"ground_truth": truth}}
    (tmp_path / "p.json").write_text(json.dumps([*GOOD, in_tests]))
    assert load_problems(tmp_path / "p.json", skip_bad_rows=True) == EXPECTED
    assert "1 bad row of 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, text",
    [
        ("p.json", '[\n{"question": "Q", "answer": 1}\n{"question": "R", "answer": 2}\n]'),
        ("p.json", '[{"question": "Q", "answer": 1}, {"question": "R", "answer": ' + HUGE + "}]"),
        ("p.json", "\n".join(json.dumps(row, indent=2) for row in GOOD)),
        ("p.csv", 'question,answer\nQ,1\n"R,2\nS,3\nT,4\n'),
    ],
    ids=lambda value: value[:50],
)
def test_damage_that_hides_where_rows_end_is_never_skipped(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}, line"):
        load_problems(tmp_path / name, skip_bad_rows=True)


@pytest.mark.parametrize(
    "line, cause",
    [
        (",Total,3", "row of totals"),
        (",Grand total:,3", "row of totals"),
        ("TOTAL,3,3", "row of totals"),
        ("Total,,3", "no question"),
        ("9,Q,2-Jan", "mangled"),
        ("9,One, two?,3", "more cells"),
    ],
)
def test_a_bad_row_of_a_table(tmp_path, line, cause):
    (tmp_path / "p.csv").write_text(f"id,question,answer\n0,Q0,0\n1,Q1,1\n{line}\n2,Q2,2\n")
    with pytest.raises(ValueError, match=f"line 4: .*{cause}"):
        load_problems(tmp_path / "p.csv")
    assert load_problems(tmp_path / "p.csv", skip_bad_rows=True) == EXPECTED


def test_a_question_about_a_total_is_a_problem(tmp_path):
    (tmp_path / "p.csv").write_text("kind,question,answer\nsum,Total of 2 and 3?,5\nsum,2+3,5\n")
    assert len(load_problems(tmp_path / "p.csv")) == 2


@pytest.mark.parametrize(
    "name, text",
    [
        ("p.csv", "```csv\nquestion,answer\nQ0,0\nQ1,1\nQ2,2\n```\n"),
        ("p.csv", "Here:\n\n```\nquestion,answer\nQ0,0\nQ1,1\nQ2,2\n```\nHope it helps, bye\n"),
        ("p.json", f"```json\n{json.dumps(GOOD, indent=2)}\n```\n"),
    ],
)
def test_rows_in_a_markdown_fence(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert load_problems(tmp_path / name) == EXPECTED


def test_trajectories_and_the_command_skip_too(tmp_path):
    good = {"question": "Q", "response": "R"}
    file = write_jsonl(tmp_path / "t.jsonl", [good, good | {"response": "\ud83d"}, good])
    with pytest.raises(ValueError, match="line 2"):
        load_trajectories(file)
    assert len(load_trajectories(file, skip_bad_rows=True)) == 2
    shown = run_script("data.py", file, cwd=tmp_path)
    assert shown.returncode == 0 and "left out 1 bad row of 3" in shown.stderr


def test_a_row_of_any_shape_loads_or_is_named(tmp_path):
    rng = random.Random(0)
    names = (
        "answer solution unit domain tests choices context test_list messages response a".split()
    )
    values = [None, "", 0, 2.5, True, "x", [], [None], [[1]], {}, {"inputs": 1}, [{"role": 1}]]
    values += [
        [{"role": "tool_call", "content": "[]"}],
        [{"input": [], "output": 1, "fn_name": []}],
    ]
    n_refused = 0
    for _ in range(300):
        row = {"question": "Q"} | {name: rng.choice(values) for name in rng.sample(names, 3)}
        file = write_jsonl(tmp_path / "p.jsonl", [row])
        for load in (load_problems, load_trajectories):
            try:
                load(file)
            except ValueError as error:
                assert "p.jsonl, line 1: " in str(error)
                n_refused += 1
    assert 0 < n_refused < 600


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
