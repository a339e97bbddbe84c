"""Runs that are killed, stopped, moved to other ranks and extended, against an unbroken one."""

import json
import os
import random
import shlex
import shutil
import signal
import time

import pytest
import torch
from helpers import Job, read_jsonl, trajectory, write_jsonl
from safetensors.torch import load_file

pytestmark = pytest.mark.parametrize("taught", ["fenced"], indirect=True)


@pytest.fixture(scope="module")
def flags(taught, tmp_path_factory):
    """Five problems at two a step, so steps end both inside an epoch and at its end."""
    folder = tmp_path_factory.mktemp("data")
    problems = [{"question": f"{letter}?", "answer": 42} for letter in "QRSTUVWX"]
    solved = [vars(trajectory(f"{q}?", box, box)) for q in "QRS" for box in ("42", "43")]
    files = {"problems": problems[:5], "eval-problems": problems[5:], "trajectories": solved}
    words = (
        "--sampler transformers --deterministic --dtype float32 --sft-epochs 4 --sft-batch 2 "
        "--sft-lr 1e-3 --steps 6 --problems-per-step 2 --group-size 4 --lr 1e-4 --kl-coef 0.01 "
        "--recompute-old-logprobs --save-every 2 --eval-every 3 --keep-every 5 --out run"
    ).split()
    for name, rows in files.items():
        words += [f"--{name}", write_jsonl(folder / f"{name}.jsonl", rows)]
    return [*words, "--model", taught[0], "--system-prompt", ""]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    Job("train.py", *flags, cwd=folder).finish()
    assert sum(step["grad_norm"] > 0.1 for step in metrics(folder / "run")) >= 4
    return folder / "run"


def metrics(run):
    lines = read_jsonl(run / "metrics.jsonl")
    return [{key: line[key] for key in line if not key.endswith("_seconds")} for line in lines]


def steps_logged(run):
    return (
        (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0
    )


def assert_same_run(run, other):
    assert metrics(run) == metrics(other)
    for name in ("sft", "step-5", "model"):
        weights = (load_file(folder / name / "model.safetensors") for folder in (run, other))
        torch.testing.assert_close(*weights, atol=0, rtol=0)
    for name in ("eval.json", "evals.jsonl", "episodes/step-0006.jsonl"):
        assert (run / name).read_text() == (other / name).read_text()


def assert_close(run, other, model, episodes):
    for name in episodes:
        ours, theirs = (read_jsonl(f / "episodes" / f"{name}.jsonl") for f in (run, other))
        assert [row["tokens"] for row in ours] == [row["tokens"] for row in theirs]
    weights = (load_file(folder / model / "model.safetensors") for folder in (run, other))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_five_kills_change_nothing(flags, unbroken, tmp_path):
    run, rng = tmp_path / "run", random.Random(0)
    moments = [
        lambda: any(run.glob("checkpoint/[0-9]*")),  # in SFT
        lambda: (run / "sft").exists(),
        lambda: steps_logged(run) >= 1,
        lambda: steps_logged(run) >= 3 and any(run.glob("checkpoint/*.partial/*.distcp")),
        lambda: steps_logged(run) >= 5,
    ]
    for index, moment in enumerate(moments):
        job, in_a_save = Job("train.py", *flags, cwd=tmp_path), index == 3
        if in_a_save:
            job.freeze_when(moment)
        else:
            job.wait_until(moment)
            time.sleep(rng.uniform(0, 0.15))
        job.ranks[0].kill()
        job.finish(status=-signal.SIGKILL)
        assert any(run.glob("checkpoint/*.partial")) or not in_a_save
    output = Job("train.py", *flags, cwd=tmp_path).finish()
    assert "Resuming RL after step" in output and "SFT:" not in output and ", base:" not in output
    assert_same_run(run, unbroken)
    assert len(list((run / "checkpoint").iterdir())) == 1


def test_ctrl_c_and_sigterm_save_and_lose_no_step(flags, unbroken, tmp_path):
    run, flags = tmp_path / "run", [*flags, "--save-every", 99]
    job = Job("train.py", *flags, cwd=tmp_path)
    job.wait_until(lambda: "sft:" in job.output())
    os.kill(job.ranks[0].pid, signal.SIGINT)
    command = shlex.split(job.finish(status=130).split("Stopped. To resume:")[1])
    assert command[:2] == ["accelerate", "launch"] and command[5:] == list(map(str, flags))

    # While it samples, then while it updates.
    for moment in (lambda: steps_logged(run) >= 1, (run / "episodes/step-0004.jsonl").exists):
        job = Job("train.py", *flags, cwd=tmp_path)
        job.wait_until(moment)
        job.ranks[0].terminate()
        assert "Resuming" in job.finish(status=143)
    output = Job("train.py", *flags, cwd=tmp_path).finish()
    assert "Resuming RL" in output and "step   3" not in output
    assert_same_run(run, unbroken)


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_one(flags, unbroken, tmp_path):
    run, job = tmp_path / "run", Job("train.py", *flags, cwd=tmp_path, ranks=2)
    job.wait_until(lambda: steps_logged(run) >= 3)
    job.ranks[1].terminate()  # one is enough
    job.finish(status=143)
    assert len(list(run.glob("checkpoint/*/*.distcp"))) == 2
    assert "Resuming RL" in Job("train.py", *flags, cwd=tmp_path).finish()

    # One rank takes sums in another order, and over a whole run AdamW magnifies those last bits
    # until a draw changes. So the end is compared with a run that shared the first steps exactly.
    (tmp_path / "twin").mkdir()
    Job("train.py", *flags, cwd=tmp_path / "twin", ranks=2).finish()
    assert_close(run, tmp_path / "twin" / "run", "model", episodes=["step-0006", "eval-rl"])
    assert_close(run, unbroken, "sft", episodes=["eval-sft", "step-0001"])


@pytest.mark.slow
def test_more_steps_extend_a_finished_run(flags, unbroken, tmp_path):
    Job("train.py", *flags, "--steps", 3, cwd=tmp_path).finish()
    Job("train.py", *flags, cwd=tmp_path).finish()
    assert_same_run(tmp_path / "run", unbroken)
    assert [line["step"] for line in read_jsonl(unbroken / "evals.jsonl")] == [3, 6]
    assert (tmp_path / "run" / "step-3" / "model.safetensors").exists()  # what was its end


def test_sft_alone_resumes(flags, unbroken, tmp_path):
    flags = list(flags)
    for rl_only in ("--lr", "--steps"):
        del flags[flags.index(rl_only) : flags.index(rl_only) + 2]
    job = Job("sft.py", *flags, cwd=tmp_path)
    job.wait_until(lambda: any(tmp_path.glob("run/checkpoint/[0-9]*")))
    job.ranks[0].kill()
    job.finish(status=-signal.SIGKILL)
    assert "Resuming SFT" in Job("sft.py", *flags, cwd=tmp_path).finish()
    weights = (load_file(f / "sft/model.safetensors") for f in (tmp_path / "run", unbroken))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_other_settings_are_refused_by_name(run, flags, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path / "run")
    other = write_jsonl(tmp_path / "other.jsonl", [{"question": "Q?", "answer": 43}])
    with pytest.raises(SystemExit) as refused:
        run("train.py", *flags, "--lr", 0.5, "--steps", 2, "--problems", other)
    for reason in ("--lr was 0.0001, not 0.5", "--steps was 6, not 2", "--problems held other"):
        assert reason in refused.value.code
    assert json.loads((tmp_path / "run" / "config.json").read_text())["lr"] == 1e-4
    assert_same_run(tmp_path / "run", unbroken)


def test_a_folder_with_a_live_run_is_refused(run, flags, tmp_path):
    job = Job("train.py", *flags, "--steps", 9999, cwd=tmp_path)
    job.wait_until((tmp_path / "run" / "config.json").exists)
    with pytest.raises(SystemExit, match="a run is going on"):
        run("train.py", *flags, "--steps", 9999)
    job.ranks[0].kill()
