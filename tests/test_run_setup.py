"""A whole run of train.py, from its input to its results."""

import json
import shutil
import subprocess
from dataclasses import asdict

import pytest
import torch
from helpers import LAUNCH, ROOT, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

from nanotir.recipes import Config
from nanotir.run import setup

METRICS = (
    "step reward accuracy entropy response_tokens tool_calls tool_success code_ratio truncated "
    "zero_variance_groups clip_fraction logprob_gap grad_norm rollout_seconds update_seconds"
).split()


@pytest.mark.parametrize(
    "ranks, sampler",
    [
        pytest.param(1, "transformers", marks=pytest.mark.slow),
        pytest.param(2, "vllm", marks=pytest.mark.vllm),
    ],
)
def test_the_smoke_recipe_end_to_end(tmp_path, ranks, sampler):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip("needs a GPU for each rank, or none")
    command = [*LAUNCH, *["--multi_gpu"] * (ranks > 1), "--num_processes", str(ranks)]
    command += [ROOT / "train.py", "--recipe", "smoke", "--sampler", sampler]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("95% interval") == done.stdout.count(f"Sampler: {sampler}") == 1
    (folder,) = (tmp_path / "runs").iterdir()

    config = json.loads((folder / "config.json").read_text())
    assert set(config) == {
        *"format_version versions data code sandbox script id".split(),
        *asdict(Config()),
    }
    steps = read_jsonl(folder / "metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2]
    assert all(set(METRICS) <= set(step) and step["logprob_gap"] < 0.1 for step in steps)
    assert any(step["tool_calls"] for step in steps) and any(step["grad_norm"] for step in steps)
    assert list(json.loads((folder / "eval.json").read_text())) == ["base", "sft", "rl"]
    assert len(read_jsonl(folder / "episodes" / "step-0002.jsonl")) == 8

    before, after = (AutoModelForCausalLM.from_pretrained(folder / n) for n in ("sft", "model"))
    assert not before.lm_head.weight.equal(after.lm_head.weight)
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--problems nope.jsonl", "nope.jsonl does not exist"),
        ("--trajectories nope.jsonl", "nope.jsonl does not exist"),
        ("--eval-problems nope.jsonl", "nope.jsonl does not exist"),
        ("--recipe nope", "Choose from: demo, smoke"),
        ("--model ./nope", "cannot load the model './nope'"),
        ("--reward-function nope.py:f", "Write it as FILE.py:NAME"),
        (f"--reward-function {ROOT}/reward.py:nope", "has no function or class nope"),
        ("--group-size 1", "--group-size is 1. Pass a number that is at least 2"),
        ("--temperature 0", "--temperature is 0"),
        ("--lr nan", "--lr is nan"),
        ("--steps -1", "--steps is -1"),
        ("--updates-per-step 17", "more than --problems-per-step"),
        ("--max-response-tokens 10", "--overlong-buffer"),
        ("--max-response-tokens 9999", "sees 2048 tokens"),
        ("--max-prompt-tokens 5", "kept 0 of"),
        (f"--eval-problems {ROOT}/samples/demo_train.jsonl", "in an evaluation set"),
        ("--adam-betas 0.9 1", "--adam-betas is 1.0. Pass a number that is below 1"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, tiny_model, tmp_path, flags, message):
    with pytest.raises(SystemExit) as stopped:
        run("train.py", "--model", tiny_model, *flags.split())
    assert message in stopped.value.code and "\n" not in stopped.value.code
    assert not list(tmp_path.iterdir())


def test_own_files_twice_and_never_over_other_files(run, tiny_model, tmp_path):
    problems = write_jsonl(tmp_path / "own.jsonl", [{"problem": "1 + 1?", "answer": 2}])
    flags = ["--size", "smoke", "--model", tiny_model, "--problems", problems, "--kl-coef", "0.1"]
    flags += ["--trajectories", "None", "--eval-problems", "None", "--call-format", "hermes"]
    run("train.py", *flags)
    run("train.py", *flags)
    first, _ = (tmp_path / "runs").iterdir()
    names = "checkpoint config.json episodes metrics.jsonl model report.html starts.jsonl".split()
    assert sorted(path.name for path in first.iterdir()) == names
    with pytest.raises(SystemExit, match="never overwritten"):
        run("train.py", *flags, "--out", first / "model")


def test_a_shown_episode_has_no_control_characters(capsys):
    text = "a\x1b[2J\r\x9b\x07\n\tb"
    setup._show_solved([{"correct": True, "calls": [], "question": "Q", "response": text}])
    assert "a?[2J???\n\tb" in capsys.readouterr().out
