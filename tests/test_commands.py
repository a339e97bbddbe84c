"""The scripts, as a user runs them."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict

import psutil
import pytest
import torch
from helpers import LAUNCH, ROOT, read_jsonl, run_script, write_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from nanotir.data import load_trajectories
from nanotir.hardware import cores_per_rank
from nanotir.recipes import Config
from nanotir.settings.fields import changed_settings
from nanotir.settings.flags import parse_config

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
        ("--updates-per-step 7", "more than --problems-per-step"),
        ("--max-response-tokens 10", "--overlong-buffer"),
        ("--max-response-tokens 9999", "sees 2048 tokens"),
        ("--max-prompt-tokens 5", "kept 0 of"),
        (f"--eval-problems {ROOT}/samples/train.jsonl", "in an evaluation set"),
        ("--adam-betas 0.9 1", "--adam-betas is 1.0. Pass a number that is below 1"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, tiny_model, tmp_path, flags, message):
    with pytest.raises(SystemExit) as stopped:
        run("train.py", "--model", tiny_model, *flags.split())
    assert message in stopped.value.code and "\n" not in stopped.value.code
    assert not list(tmp_path.iterdir())


def test_sft_refuses_the_rl_rate(run):
    with pytest.raises(SystemExit, match="--sft-lr"):
        run("sft.py", "--lr=1e-5")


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


def test_sft_then_evaluate_then_collect(run, tiny_model, tmp_path):
    reply = "```python\n6*7\n```\n```output\n42\n```\n\\boxed{42}"
    rows = [{"question": "Q?", "response": reply, "answer": 42}]
    one = write_jsonl(tmp_path / "one.jsonl", rows)
    two = write_jsonl(tmp_path / "two.jsonl", [{"question": "Q?", "answer": a} for a in (42, 41)])
    heavy = "--sft-epochs 150 --sft-max-steps None --sft-lr 1e-2 --save-every 99".split()
    heavy += ["--dtype", "float32"]
    style = ["--system-prompt", "", "--call-format", "hermes"]  # which the next two must pick up
    run("sft.py", "--model", tiny_model, "--trajectories", one, "--out", "a", *heavy, *style)

    flags = ["--model", "a/sft", "--k", 2, "--eval-temperature", 0]
    run("evaluate.py", *flags, "--problems", one, two, "--out", "b")
    scores = json.loads((tmp_path / "b" / "eval.json").read_text())
    assert (scores["avg"], scores["problems"]) == (pytest.approx(2 / 3), 3)
    assert [own["avg"] for own in scores["sets"].values()] == [1, 0.5]

    collect = ["collect", "--model", "a/sft", "--problems", two, "--out", "c.jsonl"]
    run("curate.py", *collect, "--temperature", 0.1)
    with pytest.raises(SystemExit, match="never overwritten"):
        run("curate.py", *collect)
    assert load_trajectories(tmp_path / "c.jsonl") == load_trajectories(one)


def test_a_reward_function_plugs_in_and_its_failures_are_counted(run, tiny_model, tmp_path, capsys):
    flags = ["--size", "smoke", "--model", tiny_model, "--trajectories", "None", "--steps", 1]
    flags += ["--reward-function", "own.py:score"]
    own = "def score(problem, episode):\n    return 2 / (episode.tokens[-1] % 2)"
    (tmp_path / "own.py").write_text(own)
    run("train.py", *flags, "--eval-problems", "None", "--out", "run")
    episodes = read_jsonl(tmp_path / "run" / "episodes" / "step-0001.jsonl")
    odd = [episode["tokens"][-1] % 2 for episode in episodes]
    assert [episode["outcome_reward"] for episode in episodes] == [2 if one else -1 for one in odd]
    (step,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert 0 < step["grader_failures"] == odd.count(0) == 8 - 8 * step["accuracy"]
    assert f"failed on {odd.count(0)} of 8 episodes: ZeroDivisionError" in capsys.readouterr().out

    (tmp_path / "own.py").write_text("def score(problem, episode): pass")
    with pytest.raises(SystemExit, match="failed on 4 of 4 episodes: TypeError"):
        run("train.py", *flags)


def test_flags_override_size_and_recipe():
    cfg = parse_config(["--recipe=smoke", "--size", "demo", "--group-size", "3"])
    assert (cfg.recipe, cfg.steps, cfg.group_size) == ("smoke", Config().steps, 3)


def test_data_prints_what_it_read(tmp_path):
    done = run_script("data.py", ROOT / "samples" / "teacher_examples.jsonl", cwd=tmp_path)
    assert [json.loads(line)["answer"] for line in done.stdout.splitlines()][0] == "45036"
    assert done.stderr == "0 problems, 3 trajectories\n"


@pytest.mark.skipif(
    torch.cuda.is_available() or min(cores_per_rank(), psutil.cpu_count(logical=False)) < 2,
    reason="needs a CPU with two cores",
)
def test_a_cpu_run_gets_every_core_unless_the_user_gives_a_count(tmp_path):
    script = tmp_path / "threads.py"
    script.write_text(
        "import torch\nfrom nanotir.process_group import joined\n"
        "with joined(60): print(torch.get_num_threads())"
    )
    env = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | {
        "PYTHONPATH": str(ROOT)
    }
    assert int(subprocess.check_output([*LAUNCH, "--num_processes=1", script], env=env)) > 1
    assert (
        int(
            subprocess.check_output(
                [*LAUNCH, "--num_processes=1", script], env=env | {"OMP_NUM_THREADS": "1"}
            )
        )
        == 1
    )


def test_a_missing_vllm_says_how_to_install_it(run, tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # how Python marks a module as absent
    with pytest.raises(SystemExit, match="not installed. `(make vllm|pip install)"):
        run("train.py", "--model", tiny_model, "--sampler", "vllm")


def test_a_run_from_before_a_setting_existed_has_its_default():
    assert changed_settings({}, Config(), ignore=()) == []
    assert changed_settings({}, Config(filter_k=4), ignore=()) == ["--filter-k was None, not 4"]


@pytest.mark.slow
def test_trackers_get_the_metrics_of_two_ranks(tiny_model, tmp_path):
    flags = ["--size", "smoke", "--model", tiny_model, "--out", "run", "--eval-every", "2"]
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    command = [*LAUNCH, "--multi_gpu", "--num_processes", "2", ROOT / "train.py", *flags]
    command += ["--trackers", "tensorboard", "wandb"]
    subprocess.run(command, cwd=tmp_path, env=env | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    entropies = [step["entropy"] for step in read_jsonl(tmp_path / "run" / "metrics.jsonl")]
    events = EventAccumulator(str(tmp_path / "run" / "nanotir")).Reload()
    assert [event.value for event in events.Scalars("rl/entropy")] == pytest.approx(entropies)
    assert [event.step for event in events.Scalars("eval/avg")] == [2]
    assert [event.step for event in events.Scalars("sft/loss")] == [1, 2, 3]
    for tag in ("scores-base/avg", "scores-sft/avg", "scores-rl-test.jsonl/avg"):
        assert len(events.Scalars(tag)) == 1
    (offline,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert all(repr(entropy).encode() in offline.read_bytes() for entropy in entropies)


@pytest.mark.parametrize("script", ["train.py", "sft.py", "evaluate.py", "curate.py"])
def test_windows_is_told_to_use_wsl(run, monkeypatch, script):
    for name in [name for name in sys.modules if name.startswith("nanotir")]:
        monkeypatch.delitem(sys.modules, name, raising=False)
    for name in ("fcntl", "resource"):
        monkeypatch.setitem(sys.modules, name, None)
    before = set(sys.modules)
    with pytest.raises(SystemExit, match="On Windows, run it in WSL"):
        run(script)
    for name in set(sys.modules) - before:
        if (ROOT / f"{name}.py").exists():
            del sys.modules[name]
