"""The papers' experiments, at smoke size on a tiny model."""

import json
import subprocess
import sys
from statistics import fmean
from types import SimpleNamespace

import pytest
from helpers import ROOT, read_jsonl, trajectory, write_jsonl

from nanotir.data import load_problems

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
def svamp(experiment, run, tiny_model, tmp_path, capsys):
    """Runs svamp.py on made-up problems. A random teacher solves none, so its rows are given."""

    def problems(name, numbers):
        rows = [{"question": f"{n} + {n}?", "answer": 2 * n} for n in numbers]
        return write_jsonl(tmp_path / name, rows)

    def in_text(question):
        reply = {"role": "assistant", "content": "6 * 7 = 42, so \\boxed{42}"}
        return {"messages": [{"role": "user", "content": question}, reply], "answer": "42"}

    (tmp_path / "out").mkdir()
    write_jsonl(tmp_path / "out/taught.jsonl", [vars(trajectory(q)) for q in ("A?", "B?", "C?")])
    write_jsonl(tmp_path / "out/taught-no-tool.jsonl", [in_text(q) for q in ("B?", "C?", "D?")])
    (tmp_path / "coin.py").write_text("def toss(_, episode): return sum(episode.tokens) % 2 == 0")
    flags = ["--train", problems("train.jsonl", range(230)), "--out", "out"]
    flags += ["--test", problems("test.jsonl", range(226, 234)), "--student", tiny_model]
    flags += "--name tiny --lessons 3 --candidates 12 --steps 1 --seeds 0 1".split()
    flags += "--max-response-tokens 4 --overlong-buffer 0 --reward-function coin.py:toss".split()

    def svamp(name, *more):
        run("experiments/svamp.py", name, *flags, *more)
        return [row for row in capsys.readouterr().out.splitlines() if row.startswith("| ")][1:]

    return svamp


@pytest.mark.parametrize("name, suffix", [("recipe", "-taught"), ("no-tool", "-no-tool")])
def test_the_svamp_recipe_keeps_its_sets_apart_and_resumes(svamp, tmp_path, name, suffix):
    table = svamp(name)
    out, student = tmp_path / "out", tmp_path / "out" / "tiny"
    files = [out / "train.jsonl", out / "dev.jsonl", tmp_path / "test.jsonl"]
    questions = [row["question"] for file in files for row in read_jsonl(file)]
    assert len(questions) == len(set(questions)) == 234
    assert settings(student / f"rl{suffix}")["problems"].endswith(f"sft{suffix}/filtered.jsonl")
    for stage in (f"sft{suffix}", f"rl{suffix}"):
        for temperature, row in zip((1, 0), table[::2], strict=True):
            scores = student / stage / f"test-temperature-{temperature}"
            scored = settings(scores)
            assert (scored["eval_temperature"], scored["tool"]) == (temperature, name == "recipe")
            assert f"| {100 * json.loads((scores / 'eval.json').read_text())['avg']:.1f} " in row

    results = [*out.rglob("*.safetensors"), *out.rglob("eval.json")]
    times = [file.stat().st_mtime_ns for file in results]
    assert svamp(name) == table and times == [file.stat().st_mtime_ns for file in results]
    with pytest.raises(SystemExit, match="other settings.*--name"):
        svamp(name, "--lr", 1e-4)

    svamp(name, "--steps", 2)  # a longer run is scored again, and its start is not
    changed = [
        file for file, then in zip(results, times, strict=True) if file.stat().st_mtime_ns != then
    ]
    assert [file.relative_to(student).parts[0] for file in changed] == [f"rl{suffix}"] * 3


def reft_row(question, steps, answer):
    body = [f'"""{question}"""', *steps, "return result"]
    program = "\n    ".join(["def solution():", *body])
    return {"question": question, "answer_cot": program, "answer_value": str(float(answer))}


def test_the_svamp_recipe_learns_from_programs_and_scores_the_first_rows(svamp, tmp_path):
    rows = [reft_row(f"{n} + {n}?", [f"result = {n} + {n}"], 2 * n) for n in range(230)]
    (tmp_path / "reft.json").write_text(json.dumps(rows, indent=2))
    table = svamp("recipe", "--train", "reft.json", "--test-rows", 5)
    assert table[0].startswith("| temperature 1, all 5 |")

    learnt = read_jsonl(tmp_path / settings(tmp_path / "out/tiny/sft")["trajectories"])
    questions = [row["question"] for row in read_jsonl(tmp_path / "out/train.jsonl")]
    assert [row["messages"][0]["content"] for row in learnt] == questions[:3]
    candidates = read_jsonl(tmp_path / "out/candidates.jsonl")
    assert [row["question"] for row in candidates] == questions[3:]


def test_a_program_becomes_a_trajectory_only_if_it_prints_the_answer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    from programs import read_programs, run_programs

    rows = [
        reft_row("Eggs in 3 dozen?", ["eggs = 3 * 12", "result = eggs"], 36),
        reft_row("Wrong?", ["result = 1"], 2),
        reft_row("Fails?", ["result = 1 / 0"], 2),
        {"question": "No program?", "answer": "2"},
    ]
    file = write_jsonl(tmp_path / "reft.jsonl", rows)
    (kept,) = run_programs(load_problems(file), read_programs([file]))
    _, call, output, reply = kept["messages"]
    code = call["tool_calls"][0]["function"]["arguments"]["code"]
    assert code == "eggs = 3 * 12\nresult = eggs\nprint(result)"
    assert (output["content"], reply["content"]) == ("36", "The answer is \\boxed{36}.")


def test_the_student_with_the_tool_is_set_against_the_one_without(svamp, tmp_path):
    def percent(folder):
        file = tmp_path / "out/tiny" / folder / "test-temperature-1/eval.json"
        return 100 * json.loads(file.read_text())["avg"]

    table = svamp("tool")
    for row, stage in zip(table[::2], ("sft", "rl"), strict=True):
        tool, none = percent(f"{stage}-taught"), percent(f"{stage}-no-tool")
        means = [float(cell.split()[0]) for cell in row.split("|")[2:5]]
        assert means == pytest.approx([tool, none, tool - none])


def test_the_untrained_student_is_also_scored_by_its_last_number(svamp, tmp_path):
    svamp("untrained")
    folder = tmp_path / "out/tiny/untrained-test"
    assert (settings(folder)["tool"], settings(folder)["eval_temperature"]) == (False, 0)

    episodes = read_jsonl(folder / "episodes/eval.jsonl")
    for episode in episodes:
        episode |= {"correct": False, "response": f"{episode['answer']} is not it, but 7.25 is."}
    episodes[0] |= {"answer": "1234.5", "response": "It is 3 more, so $1,234.50."}
    write_jsonl(folder / "episodes/eval.jsonl", episodes)
    boxed, lenient = (float(row.split("|")[2].split()[0]) for row in svamp("untrained")[:2])
    assert (boxed, lenient) == (0, pytest.approx(100 / len(episodes), abs=0.05))


def test_real_and_stitched_trajectories_solve_the_same_problems(svamp, tmp_path):
    assert svamp("sft")[-1].startswith("| real - stitched |")
    for name in ("real", "stitched"):
        rows = read_jsonl(tmp_path / settings(tmp_path / "out/tiny" / f"{name}-1")["trajectories"])
        assert [row["messages"][0]["content"] for row in rows] == ["B?", "C?"]
        assert all(row["messages"][2]["role"] == "tool" for row in rows)


def test_the_two_clips_differ_in_nothing_else(svamp, tmp_path):
    assert sum(row.startswith("| 0.315 - 0.2 |") for row in svamp("clip")) == 1
    low, high = (settings(tmp_path / "out/tiny" / f"clip-{one}-1") for one in ("0.2", "0.315"))
    assert {name for name in low if low[name] != high[name]} == {"clip_high", "id", "out"}
    assert (low["clip_high"], high["clip_high"], low["seed"]) == (0.2, 0.315, 1)


def test_other_numbers_make_no_new_story(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    from svamp import has_new_story

    seen = ["Ann has 3 red hats and buys 4 more. How many has she?"]
    questions = ["Ann has 9 red hats and buys 12 more. Who has most?", "How many legs have 3 cats?"]
    assert has_new_story(questions, seen).tolist() == [False, True]


def test_a_short_rehearsal_of_the_papers_recipe():
    command = [sys.executable, ROOT / "experiments" / "rehearsal.py", "--short", "--ranks", "2"]
    checks = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert checks.count("\nok ") == 9
