"""A score is of the data that it names, and of the model's own prompt, format and budgets."""

import json
import shutil
from types import SimpleNamespace

import pytest
from helpers import ROOT, read_jsonl, trajectory, write_jsonl

from nanotir.data import Problem, load_problems, load_trajectories
from nanotir.readers.overlap import shows_held_out
from nanotir.recipes import Config, get_recipe
from nanotir.run.folder import RunFolder
from nanotir.run.held_out import (
    _draw_tenth,
    keys_for_sft,
    rl_hashes,
    sft_hashes,
    split_problems,
    unseen_sets,
)
from nanotir.sft import make_examples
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
    assert output.count(" the held-out part of mine.jsonl") == 5  # the plan, 3 stages, the table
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
    assert "pool" in json.loads((tmp_path / "run" / "config.json").read_text())["data"]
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


@pytest.fixture
def split(tmp_path):
    """Split problems as a run in tmp_path/run does, with a part held out unless a set is given."""

    def split(problems, held_out=(), **settings):
        cfg = Config(hold_out=not held_out, **settings)
        chat = SimpleNamespace(prompt=lambda *_: [])
        with RunFolder(str(tmp_path / "run"), "", script="train") as folder:
            return split_problems(problems, list(held_out), chat, cfg, folder)

    return split


def stories(count):
    """Return each problem in three wordings, of which only the middle one is like both others."""
    problems = []
    for n in range(count):
        words = [f"{n}{letter}" for letter in "abcdefghijkl"]
        problems += [Problem(" ".join(words[i : i + 6]), str(n)) for i in (0, 2, 4)]
    return problems


def test_twins_stay_on_one_side_and_no_row_is_lost(split):
    trained, held_out = split(stories(100))
    assert (len(trained), len(held_out)) == (270, 30)
    assert {one.answer for one in trained}.isdisjoint(one.answer for one in held_out)


def test_the_twins_of_an_evaluation_set_are_dropped_and_counted(split, capsys):
    first, _, last, *others = stories(2)
    assert split(stories(2), [first])[0] == [last, *others]
    counts = "kept 4 of 6; dropped 1 (in an evaluation set); dropped 1 (nearly one in an evaluation"
    assert counts in capsys.readouterr().out


def test_a_row_that_contains_a_held_out_question_is_counted(split, capsys):
    problems = [Problem(f"Double {n}.", str(2 * n)) for n in range(100)]
    problems += [Problem(f"Double {n}. Then add 1.", str(2 * n + 1)) for n in range(100)]
    trained, held_out = split(problems)
    assert len(held_out) == 20 and len(trained) < 180
    assert f"{180 - len(trained)} more contain a held-out question" in capsys.readouterr().out


def tasks(seeds):
    rows = [{"question": f"Open door {n}.", "seed": seed} for n in range(60) for seed in seeds]
    return [Problem(row["question"], "", "environment", row=row) for row in rows]


def test_an_environments_other_seeds_are_other_problems(split):
    assert [len(part) for part in split(tasks(range(5)))] == [270, 30]
    assert len(split(tasks(range(5)), tasks([9]))[0]) == 300
    assert len(split(tasks(range(5)), tasks([4]))[0]) == 240
    sets = {"new": tasks([9]), "old": tasks([4])}
    assert list(unseen_sets(sets, "model", rl_hashes(tasks(range(5))))) == ["new"]


def test_the_hashes_are_those_of_released_models():
    task = Problem("Go.", "", "environment", row={"question": "Go.", "seed": 1})
    seen = {"c9c96f5a5f10", "450943baec61"}
    assert not unseen_sets({"both": [Problem("What is $2+3$?", "5"), task]}, "model", seen)


def test_a_run_of_an_earlier_release_keeps_its_pool(split, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.json").write_text('{"script": "train", "data": {}}')
    assert len(split(stories(2), stories(2)[:1])[0]) == 5
    trained, held_out = split(stories(100))  # sft.py stores no split, and draws it again
    assert not {one.answer for one in trained}.isdisjoint(one.answer for one in held_out)

    write_jsonl(tmp_path / "run" / "held_out.jsonl", [vars(tasks([0])[0])])
    assert len(split(tasks(range(5)))[0]) == 295  # it left out the other seeds of that question
    rows = [{"system": s, "Instruction": s, "input": "2", "answer": 1} for s in ("Halve.", "Log.")]
    assert split(load_problems(write_jsonl(tmp_path / "p", rows)))[0] == [Problem("2", "1")]


@pytest.mark.parametrize("prefix", ["", "arithmetic_", "shop_", "orders_"])
def test_the_sample_pools_keep_their_size(split, prefix):
    pool, held_out = (
        load_problems(ROOT / f"samples/{prefix}{name}.jsonl", for_environment=prefix == "orders_")
        for name in ("train", "test")
    )
    assert split(pool, held_out)[0] == pool


def test_sft_leaves_out_a_rewording_of_an_evaluation_problem(run, tiny_model, tmp_path, capsys):
    story = "A ferry takes 6 cars on each of its 7 trips across the lake. How many cars {}?"
    test = [{"question": story.format("cross in all"), "answer": 42}]
    rows = [trajectory(story.format("does it carry"), gold=None), trajectory("What is 6 times 7?")]
    flags = ["--trajectories", write_jsonl(tmp_path / "sft.jsonl", map(vars, rows))]
    flags += ["--eval-problems", write_jsonl(tmp_path / "test.jsonl", test)]
    run("sft.py", "--model", tiny_model, *flags, "--dry-run")
    assert "kept 1 of 2; dropped 1 (in an evaluation set)" in capsys.readouterr().out


def test_sft_knows_an_environments_rows(chat, tiny_model, tmp_path):
    lamps = [Problem("Go.", "", "environment", row={"question": "Go.", "n": n}) for n in range(5)]
    messages = trajectory("Go.").messages
    rows = [{"messages": messages, "domain": "environment", "row": lamp.row} for lamp in lamps]
    collected = load_trajectories(write_jsonl(tmp_path / "collected.jsonl", rows))

    keys = keys_for_sft(collected, lamps[:2], lamps[2:], SimpleNamespace(saved=None, digests={}))
    assert len(make_examples(collected, chat, keys, Config(model=str(tiny_model)))) == 3
    assert unseen_sets({"all": lamps}, "model", sft_hashes(collected, keys)) == {"all": lamps[:2]}

    keys = keys_for_sft(collected, lamps[:2], lamps[2:], SimpleNamespace(saved={"data": {}}))
    assert not any(shows_held_out(one, keys) for one in collected)  # a run of an earlier release


def test_a_saved_model_knows_a_question_with_other_punctuation():
    question = "Ann's well-fed hens lay 1,200 eggs. She sells 2 - 1, so how many remain?"
    retyped = "ann 's well fed hens lay 1200.0 eggs she sells 2 - 1 so how many remain"
    new = [Problem(retyped, "7"), Problem(retyped.replace("-", "+"), "1199")]
    sets = {"test": [Problem(retyped, "1199"), *new]}
    by_rl = rl_hashes([Problem(question, "1199")])
    by_sft = sft_hashes([trajectory(question, box="1199", gold=None)], set())
    assert unseen_sets(sets, "model", by_rl) == unseen_sets(sets, "model", by_sft) == {"test": new}


def test_a_run_says_that_a_reward_functions_columns_make_no_new_problem(split, capsys):
    problems = [Problem("Name a fish.", "1", row={"banned": word}) for word in ("cod", "eel")]
    assert len(split(problems, reward_function="mine.py:reward")[0]) == 1
    assert "even if their other columns differ" in capsys.readouterr().out
