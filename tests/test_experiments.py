"""The papers' experiments, at smoke size on a tiny model."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
from helpers import ROOT, read_jsonl, write_jsonl

from nanotir.chat import call_message
from nanotir.data import load_problems
from nanotir.reward import is_correct
from nanotir.sandbox import Sandbox

pytestmark = pytest.mark.slow


@pytest.fixture
def experiment(run, tiny_model, monkeypatch, capsys):
    """Runs an experiment, and its scripts in this process. Returns the rows of its table."""
    monkeypatch.syspath_prepend(ROOT / "experiments")
    import launch

    def in_this_process(command):
        run(*command[1:])
        return subprocess.CompletedProcess(command, 0)

    def experiment(script, *words):
        flags = ["--size", "smoke", "--out", "out", "--model", tiny_model]
        run(f"experiments/{script}", *words, *flags, "--sampler", "transformers")
        return [row for row in capsys.readouterr().out.splitlines() if row.startswith("| ")][1:]

    monkeypatch.setattr(launch, "subprocess", SimpleNamespace(run=in_this_process))
    return experiment


@pytest.fixture
def demyagent(experiment, tmp_path):
    """Runs one of DemyAgent's experiments. Returns the numbers in each row of its table."""
    (tmp_path / "coin.py").write_text("def toss(_, episode): return sum(episode.tokens) % 2 == 0")
    flags = ["--seeds", 0, "--reward-function", "coin.py:toss"]
    flags += ["--steps", 1, "--lr=1e-5"]  # which sft.py would refuse

    def demyagent(name):
        rows = [row.split("|")[1:-1] for row in experiment("demyagent.py", name, *flags)]
        assert (tmp_path / "out" / f"{name}.png").stat().st_size
        return {arm.strip(): [float(cell) for cell in cells] for arm, *cells in rows}

    return demyagent


def settings(folder):
    return json.loads((folder / "config.json").read_text())


def differing_settings(one, other):
    one, other = settings(one), settings(other)
    return {name for name in one if one[name] != other[name]} - {"id", "out", "given", "data"}


def held_out_percent(folder):
    """Work out a run's score from its saved episodes, and check which problems those are of."""
    episodes = read_jsonl(folder / "scores/episodes/eval.jsonl")
    held_out = {row["question"] for row in read_jsonl(ROOT / "samples/arithmetic_test.jsonl")}
    assert {episode["question"] for episode in episodes} <= held_out
    return 100 * fmean(episode["correct"] for episode in episodes)


def rl_row(folder, *metrics):
    """Work out the table's row for a run of one step."""
    (step,) = read_jsonl(folder / "metrics.jsonl")
    row = [held_out_percent(folder.parent / "sft-start-0"), held_out_percent(folder)]
    return pytest.approx(row + [step[metric] for metric in metrics], rel=0.01)


def times_of_weights(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*.safetensors")}


def test_real_and_stitched_sft_differ_only_in_how_they_solve(demyagent, tmp_path):
    table = demyagent("sft")
    real, stitched = tmp_path / "out/sft-real-0", tmp_path / "out/sft-stitched-0"
    assert differing_settings(real, stitched) == {"trajectories"}
    rows = [read_jsonl(tmp_path / settings(arm)["trajectories"]) for arm in (real, stitched)]
    questions = [{row["messages"][0]["content"] for row in arm} for arm in rows]
    assert questions[0] == questions[1] != set() and rows[0] != rows[1]
    assert table["real"][0] == pytest.approx(held_out_percent(real), rel=0.01)
    assert table["stitched"][0] == pytest.approx(held_out_percent(stitched), rel=0.01)

    before = times_of_weights(tmp_path)
    assert demyagent("sft") == table and times_of_weights(tmp_path) == before


def test_the_sft_experiment_refuses_trajectories_that_it_would_ignore(experiment, capsys):
    with pytest.raises(SystemExit):
        experiment("demyagent.py", "sft", "--trajectories", "mine.jsonl")
    assert "Leave out --trajectories" in capsys.readouterr().err


def test_the_four_clips_differ_in_nothing_else(demyagent, tmp_path):
    table = demyagent("clip")
    assert list(table) == ["0.2", "0.28", "0.315", "0.35"]
    for high, row in table.items():
        arm = tmp_path / "out" / ("grpo-tcr-0" if high == "0.28" else f"clip-{high}-0")
        assert settings(arm)["clip_high"] == float(high)
        assert differing_settings(arm, tmp_path / "out/grpo-tcr-0") <= {"clip_high"}
        assert row == rl_row(arm, "accuracy", "entropy", "clip_fraction")


def test_the_three_algorithms_share_a_start_and_serve_two_experiments(demyagent, tmp_path):
    table = demyagent("algorithms")
    arms = {name: tmp_path / "out" / f"{name}-0" for name in ("grpo-t", "grpo-tcr", "grpo-scr")}
    for name, arm in arms.items():
        assert table[name] == rl_row(arm, "accuracy", "entropy", "clip_fraction")
    token_level = {"recipe", "clip_high", "kl_coef", "overlong_buffer"}
    sequence_level = {"recipe", "clip_low", "clip_high", "dual_clip", "sequence_ratio"}
    assert differing_settings(arms["grpo-t"], arms["grpo-tcr"]) == token_level
    assert differing_settings(arms["grpo-scr"], arms["grpo-tcr"]) == sequence_level

    before = times_of_weights(tmp_path)
    for name, (*_, calls, tokens_per_turn) in demyagent("tool-use").items():
        (step,) = read_jsonl(arms[name] / "metrics.jsonl")
        assert [calls, tokens_per_turn] == pytest.approx(
            [step["tool_calls"], step["tokens_per_turn"]], rel=0.01
        )
    assert times_of_weights(tmp_path) == before


def test_the_diverse_arm_adds_problems_and_changes_nothing_else(demyagent, tmp_path):
    table = demyagent("mix")
    diverse, single = tmp_path / "out/diverse-0", tmp_path / "out/grpo-tcr-0"
    assert differing_settings(diverse, single) == {"problems"}
    many, few = (load_problems(settings(arm)["problems"]) for arm in (diverse, single))
    assert {problem.question for problem in many} > {problem.question for problem in few}
    assert table["diverse"] == rl_row(diverse, "accuracy", "entropy", "zero_variance_groups")
    assert table["single"] == rl_row(single, "accuracy", "entropy", "zero_variance_groups")


def test_the_filtered_arm_trains_only_on_problems_that_the_filter_kept(demyagent, tmp_path):
    table = demyagent("filter")
    filtered, unfiltered = tmp_path / "out/filtered-0", tmp_path / "out/unfiltered-0"
    assert differing_settings(filtered, unfiltered) == {"filter_k"}
    kept = {row["question"] for row in read_jsonl(filtered / "filtered.jsonl")}
    assert {row["question"] for row in read_jsonl(filtered / "episodes/step-0001.jsonl")} <= kept
    assert table["filtered"] == rl_row(filtered, "accuracy", "reward", "zero_variance_groups")
    assert table["all"] == rl_row(unfiltered, "accuracy", "reward", "zero_variance_groups")

    before = times_of_weights(tmp_path)
    assert demyagent("filter") == table and times_of_weights(tmp_path) == before


def test_zerotirs_arms_differ_only_in_their_calls(experiment, tmp_path):
    table = experiment("zerotir_scaling.py", "--steps", 1, "--max-prompt-tokens", 999)
    out = tmp_path / "out"
    assert [settings(out / f"calls-{calls}")["max_calls"] for calls in (0, 1, 4)] == [0, 1, 4]
    assert differing_settings(out / "calls-4", out / "calls-0") == {"max_calls"}
    assert differing_settings(out / "calls-4", out / "zerorl") == {"recipe", "max_calls", "tool"}
    assert len(table) == 4 * 2 and (out / "curves.png").stat().st_size
    for row in table:
        name, stage, *_, tokens = (cell.strip() for cell in row.split("|")[1:-1])
        episodes = read_jsonl(out / name / f"episodes/eval-{stage}.jsonl")
        lengths = [len(episode["tokens"]) - episode["prompt_length"] for episode in episodes]
        assert int(tokens) == round(fmean(lengths))


@pytest.fixture
def gsm_hard(experiment, run, tiny_model, tmp_path, capsys):
    """Runs gsm_hard.py on made-up problems. A random model solves none, so its rows are given."""

    def problems(name, numbers):
        rows = [{"question": f"{n} + {n}?", "answer": 2 * n} for n in numbers]
        return write_jsonl(tmp_path / name, rows)

    (tmp_path / "out").mkdir()
    collected = [solved(f"Add 1 to {n}.", f"print({n} + 1)", n + 1) for n in (5, 6, 7)]
    write_jsonl(tmp_path / "out/collected.jsonl", collected)
    (tmp_path / "coin.py").write_text("def toss(_, episode): return sum(episode.tokens) % 2 == 0")
    flags = ["--train", problems("train.jsonl", range(40)), "--out", "out", "--model", tiny_model]
    flags += ["--test", problems("test.jsonl", range(36, 44))]
    flags += "--dev-problems 5 --collect 3 --candidates 24 --steps 1 --sampler transformers".split()
    flags += "--max-response-tokens 4 --overlong-buffer 0 --reward-function coin.py:toss".split()

    def gsm_hard(*more):
        run("experiments/gsm_hard.py", *flags, *more)
        rows = [row for row in capsys.readouterr().out.splitlines() if row.startswith("| ")][1:]
        return [
            [float(cell.split()[0]) for cell in row.split("|")[2:] if cell.strip()] for row in rows
        ]

    return gsm_hard


def solved(question, code, answer):
    messages = [{"role": "user", "content": question}, call_message("", code)]
    messages += [{"role": "tool", "content": str(answer)}]
    messages += [{"role": "assistant", "content": f"\\boxed{{{answer}}}"}]
    return {"messages": messages, "answer": str(answer)}


def test_the_public_recipe_keeps_its_sets_apart_and_resumes(gsm_hard, tmp_path):
    out = tmp_path / "out"
    gsm_hard("--dev")
    assert all(folder.name.startswith("dev.jsonl-") for folder in (out / "scores").iterdir())

    weights = times_of_weights(out)
    table = gsm_hard()
    files = [out / "train.jsonl", out / "dev.jsonl", tmp_path / "test.jsonl"]
    questions = [row["question"] for file in files for row in read_jsonl(file)]
    assert len(questions) == len(set(questions)) == 44
    assert [row["question"] for row in read_jsonl(out / "candidates.jsonl")] == questions[3:27]
    assert settings(out / "rl")["problems"].endswith("filtered.jsonl")
    answers = [int(row["answer"]) for row in read_jsonl(out / "trajectories.jsonl")]
    assert answers[::2] == [6, 8] and answers[1] != 7

    scored = {
        name: out / f"scores/test.jsonl-{name}" for name in ("prose", "examples", "sft", "rl")
    }
    assert [settings(one)["tool"] for one in scored.values()] == [False, True, True, True]
    assert {settings(one)["eval_temperature"] for one in scored.values()} == {0}
    assert {settings(one)["max_response_tokens"] for one in scored.values()} == {4}
    episodes = {name: read_jsonl(one / "episodes/eval.jsonl") for name, one in scored.items()}
    prompts = {name: rows[0]["prompt_length"] for name, rows in episodes.items()}
    assert prompts["examples"] > prompts["sft"] + 200 and prompts["sft"] == prompts["rl"]
    (prose,), (examples,) = table[:2]
    sft, rl = (100 * fmean(row["correct"] for row in episodes[name]) for name in ("sft", "rl"))
    assert table[2] == pytest.approx([sft, sft - prose, sft - examples])
    assert table[3] == pytest.approx([rl, rl - prose, rl - examples, rl - sft])

    (scored["rl"] / "eval.json").unlink()  # as if it had been cut short
    assert gsm_hard() == table and times_of_weights(out) == weights
    with pytest.raises(SystemExit, match="other settings.*--out"):
        gsm_hard("--seed", 1)


@pytest.mark.parametrize(
    "response, output, is_right",
    [
        ("It is 3 more, so $-1,234.50.", None, True),
        ("-1234.5 is not it, but 7.25 is.", None, False),
        ("The answer is \\boxed{1234}.", "-1234.5", True),
        ("No idea.", "-1234.5\n8", False),
    ],
)
def test_an_untrained_model_is_scored_by_its_last_number(experiment, response, output, is_right):
    from gsm_hard import is_nearly_right

    calls = [{"ok": True, "output": output}] if output else []
    episode = {"answer": "-1234.5", "response": response, "calls": calls, "correct": False}
    assert is_nearly_right(episode) == is_right


def test_a_large_number_goes_into_the_question_the_program_and_the_answer(experiment):
    from more_digits import with_large_number

    def changed(question, code):
        return with_large_number(solved(question, code, 4), sandbox, random.Random(0))

    with Sandbox() as sandbox:
        row = changed("Of 8.5 kg, 4.5 kg, then 8, are lost.", "# 8 lost\nprint(8.5 - 4.5 - 8)")
        question, call, output, reply = row["messages"]
        (large,) = re.fullmatch(
            r"Of 8.5 kg, 4.5 kg, then (\d{6,7}), .*", question["content"]
        ).groups()
        assert call == call_message("", f"# {large} lost\nprint(8.5 - 4.5 - {large})")
        assert float(output["content"]) == int(row["answer"]) == 4 - int(large)
        assert reply["content"] == f"The answer is \\boxed{{{4 - int(large)}}}."

        assert changed("7 pears a day, for a week?", "print(7 * 7)") is None
        assert changed("What is 5% of 1,000?", "print(5 / 100 * 1000)") is None
        assert changed("Is 9 of no use?", "unused = 9\nprint(4)") is None


def test_a_stitched_trajectory_keeps_only_the_call_that_worked(experiment):
    from findings import stitched

    real = read_jsonl(ROOT / "samples/demo_trajectories.jsonl")
    assert any(len(row["messages"]) > 4 for row in real)
    for row in real:
        question, call, output, reply = stitched(row)["messages"]
        assert question == row["messages"][0] and "Error" not in output["content"]
        assert call["tool_calls"] == row["messages"][-3]["tool_calls"]
        assert is_correct(reply["content"], row["answer"])


def test_the_findings_are_paired_by_problem(experiment, tmp_path, capsys):
    from findings import pass_by_problem, print_arms

    def episodes(name, *right):
        rows = [{"question": str(n), "answer": "1", "correct": one} for n, one in enumerate(right)]
        return Path(write_jsonl(tmp_path / name, rows))

    ahead = [episodes("a0", True, True), episodes("a1", True, False)]
    behind = [episodes("b0", True, False), episodes("b1", False, False)]
    print_arms({"a": ahead, "b": behind})
    rows = capsys.readouterr().out.splitlines()
    assert rows[-3].endswith("| 75 (50 to 100) |")
    assert rows[-1] == "| a - b | 50.0 | 50 (50 to 50) |"
    print_arms({"a": ahead, "b": behind[::-1]})  # the same pooled gain, on which the seeds disagree
    assert capsys.readouterr().out.endswith("| a - b | 50.0 | 50 (0 to 100) |\n")

    def samples(name, right):
        rows = [{"question": "Q", "answer": "1", "correct": n < right} for n in range(8)]
        return Path(write_jsonl(tmp_path / name, rows))

    (mean,) = pass_by_problem([samples("three", 3), samples("none", 0)], 2).values()
    assert mean == pytest.approx((9 / 14 + 0) / 2)  # two models' samples are not pooled


def test_a_short_rehearsal_of_the_papers_recipe():
    command = [sys.executable, ROOT / "experiments" / "rehearsal.py", "--short", "--ranks", "2"]
    checks = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert checks.count("\nok ") == 9
