"""A score is of the data that it names, and of the model's own prompt, format and budgets."""

import json
import shutil

import pytest
from helpers import read_jsonl, trajectory, write_jsonl

from nanotir.data import Problem
from nanotir.recipes import get_recipe
from nanotir.run.held_out import _draw_tenth
from nanotir.train import train

QUICK = "--size smoke --sampler transformers --max-response-tokens 4 --overlong-buffer 0".split()


def own_problems(folder, count):
    rows = [{"question": f"What is {n} + 0?", "answer": n} for n in range(count)]
    write_jsonl(folder / "mine.jsonl", rows)
    return [row["question"] for row in rows]


def test_own_problems_give_up_a_part_that_no_stage_trains_on(run, tiny_model, tmp_path, capsys):
    questions = own_problems(tmp_path, 60)
    write_jsonl(tmp_path / "sft.jsonl", [vars(trajectory(question)) for question in questions])
    flags = [*QUICK, "--model", tiny_model, "--problems", "mine.jsonl"]
    flags += ["--trajectories", "sft.jsonl"]
    whole_epoch = "--steps 7 --problems-per-step 8 --group-size 2 --eval-limit None".split()
    run("train.py", *flags, *whole_epoch, "--out", "run")

    def asked(pattern):
        files = (tmp_path / "run").glob(pattern)
        return {row["question"] for file in files for row in read_jsonl(file)}

    held_out = asked("held_out.jsonl")
    assert len(held_out) == 6 and asked("episodes/eval-*") == held_out
    assert asked("episodes/step-*") == set(questions) - held_out
    output = capsys.readouterr().out
    assert "Held out 6 of the 60 problems in mine.jsonl" in output
    assert output.count(" the held-out part of mine.jsonl") == 4  # three stages, and the table
    assert "kept 54 of 60; dropped 6 (in an evaluation set)" in output
    assert "the held-out part of mine.jsonl" in (tmp_path / "run" / "report.html").read_text()

    run("sft.py", *flags, "--dry-run")
    assert "kept 54 of 60; dropped 6 (in an evaluation set)" in capsys.readouterr().out


def test_a_resumed_run_keeps_its_split_if_the_rule_changes(run, tiny_model, tmp_path, monkeypatch):
    own_problems(tmp_path, 60)
    flags = [*QUICK, "--model", tiny_model, "--problems", "mine.jsonl", "--trajectories", "None"]
    run("train.py", *flags, "--out", "run", "--steps", 1)
    before = read_jsonl(tmp_path / "run" / "held_out.jsonl")
    monkeypatch.setattr("nanotir.run.held_out._FEWEST_HELD_OUT", 30)
    run("train.py", *flags, "--out", "run", "--steps", 2)
    assert len(before) == 6 and read_jsonl(tmp_path / "run" / "held_out.jsonl") == before


def test_too_few_problems_get_no_score_at_all(run, tiny_model, tmp_path, capsys):
    own_problems(tmp_path, 10)
    flags = ["--model", tiny_model, "--problems", "mine.jsonl", "--trajectories", "None"]
    run("train.py", *QUICK, *flags, "--out", "run")
    assert "Nothing is evaluated" in capsys.readouterr().out
    assert not (tmp_path / "run" / "eval.json").exists()


def test_the_part_is_small_and_does_not_depend_on_the_order():
    for count, expected in ((39, 0), (40, 5), (1000, 100), (5000, 200)):
        problems = [Problem(f"{n}?", "1") for n in range(count)]
        held_out = _draw_tenth(problems, "mine")
        assert len(held_out) == expected and _draw_tenth(problems[::-1], "mine") == held_out


def test_a_copied_model_keeps_its_prompt_format_and_budgets(run, tiny_model, tmp_path, capsys):
    own_problems(tmp_path, 1)
    style = ["--call-format", "hermes", "--system-prompt", "Be brief.", "--max-calls", 7]
    data = ["--trajectories", "None", "--eval-problems", "None", "--steps", 1]
    run("train.py", *QUICK, *style, *data, "--model", tiny_model, "--out", "run")
    shutil.move(tmp_path / "run" / "model", tmp_path / "copy")

    flags = ["--problems", "mine.jsonl", "--sampler", "transformers"]
    run("evaluate.py", "--model", "copy", *flags, "--out", "scores")
    used = json.loads((tmp_path / "scores" / "config.json").read_text())
    names = ("call_format", "system_prompt", "max_calls", "max_response_tokens")
    assert [used[name] for name in names] == ["hermes", "Be brief.", 7, 4]

    capsys.readouterr()
    run("evaluate.py", "--model", tiny_model, *QUICK, *flags)
    assert "budgets: the defaults" in capsys.readouterr().out
    run("train.py", "--model", "copy", *data, "--dry-run")
    assert "copy was trained with --call-format 'hermes'" in capsys.readouterr().out

    (tmp_path / "copy" / "nanotir.json").write_text('{"max_calls": "many"}')
    with pytest.raises(SystemExit, match="nanotir.json of copy is damaged"):
        run("evaluate.py", "--model", "copy", *flags)


QUESTIONS = [f"What is {number} + 1?" for number in range(100)]


def problems_file(path, questions):
    return write_jsonl(path, [{"question": question, "answer": 1} for question in questions])


def test_no_later_score_calls_a_training_question_held_out(tiny_model, tmp_path, run, capsys):
    taught = [vars(trajectory(f"{question} Use Python.")) for question in QUESTIONS[:50]]
    sft_data = write_jsonl(tmp_path / "taught.jsonl", taught)
    everything = problems_file(tmp_path / "all.jsonl", QUESTIONS)
    run(
        "sft.py",
        "--recipe",
        "smoke",
        "--model",
        tiny_model,
        "--trajectories",
        sft_data,
        "--out",
        "a",
    )

    settings = dict(trajectories=None, steps=1, max_response_tokens=20, out=tmp_path / "b")
    train(get_recipe("smoke", model=tmp_path / "a/sft", problems=everything, **settings))
    held_out = {row["question"] for row in read_jsonl(tmp_path / "b/held_out.jsonl")}
    assert len(held_out) == 5 and held_out <= set(QUESTIONS[50:])
    assert "the held-out part" in json.dumps(json.loads((tmp_path / "b/eval.json").read_text()))

    # The second model has seen the first one's questions, and its own RL problems.
    run("evaluate.py", "--model", "b/model", "--problems", everything, "--out", "c")
    assert {row["question"] for row in read_jsonl(tmp_path / "c/episodes/eval.jsonl")} == held_out
    assert "was trained on 95 of the 100 problems" in capsys.readouterr().out
    seen = problems_file(tmp_path / "seen.jsonl", QUESTIONS[:2])
    run("evaluate.py", "--model", "b/model", "--problems", seen, "--out", "d")
    assert "seen.jsonl (trained on)" in capsys.readouterr().out
