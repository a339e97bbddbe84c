"""Checkpoints, and runs that are killed, moved or extended, against an unbroken one."""

import json
import math
import os
import random
import shlex
import shutil
import signal
import time
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    Job,
    contents,
    data_flags,
    loss_scale,
    random_episode,
    read_jsonl,
    take_weighted_step,
    trajectory,
    write_jsonl,
)
from safetensors.torch import load_file

from nanotir.errors import TrainingError
from nanotir.policy import Policy
from nanotir.rl.models import Critic
from nanotir.run.checkpoint import STEP_LOGS, Checkpoint, read_progress

fenced = pytest.mark.parametrize("taught", ["fenced"], indirect=True)


@pytest.fixture(scope="module")
def flags(taught, tmp_path_factory):
    """Five problems at two a step, so steps end both inside an epoch and at its end."""
    folder = tmp_path_factory.mktemp("data")
    solved = [trajectory(f"{q}?", box, box) for q in "QRS" for box in ("42", "43")]
    words = (
        "--sampler transformers --deterministic --dtype float32 --sft-epochs 4 --sft-batch 2 "
        "--sft-lr 1e-3 --steps 6 --problems-per-step 2 --group-size 4 --lr 1e-4 --kl-coef 0.01 "
        "--recompute-old-logprobs --save-every 2 --eval-every 3 --keep-every 5 --out run"
    ).split()
    words += data_flags(folder, "QRSTUVWX", solved)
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


def steps_logged(run, stage="rl"):
    log = run / STEP_LOGS[stage]
    return log.read_text().count("\n") if log.exists() else 0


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


@fenced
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


@fenced
def test_ctrl_c_and_sigterm_save_and_lose_no_step(flags, unbroken, tmp_path):
    run, flags = tmp_path / "run", [*flags, "--save-every", 99]
    job = Job("train.py", *flags, cwd=tmp_path)
    job.freeze_when(lambda: steps_logged(run, "sft") >= 1)  # before that, there is nothing to save
    os.kill(job.ranks[0].pid, signal.SIGINT)
    os.kill(job.ranks[0].pid, signal.SIGCONT)
    command = shlex.split(job.finish(status=130).split("Stopped. To resume:")[1])
    assert command[:2] == ["accelerate", "launch"] and command[5:] == list(map(str, flags))

    # While it samples, then while it updates.
    for moment in (lambda: steps_logged(run) >= 1, (run / "episodes/step-0004.jsonl").exists):
        job = Job("train.py", *flags, cwd=tmp_path)
        job.wait_until(moment)
        job.ranks[0].terminate()
        assert "Resuming" in job.finish(status=143)
    output = Job("train.py", *flags, cwd=tmp_path).finish()
    assert "Resuming RL" in output and "step   3" not in output and "repeats" not in output
    assert_same_run(run, unbroken)


@pytest.mark.slow
@fenced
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
@fenced
def test_more_steps_extend_a_finished_run(flags, unbroken, tmp_path):
    Job("train.py", *flags, "--steps", 3, cwd=tmp_path).finish()
    Job("train.py", *flags, cwd=tmp_path).finish()
    assert_same_run(tmp_path / "run", unbroken)
    assert [line["step"] for line in read_jsonl(unbroken / "evals.jsonl")] == [3, 6]
    assert (tmp_path / "run" / "step-3" / "model.safetensors").exists()  # what was its end


@fenced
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


@fenced
def test_other_settings_are_refused_by_name(run, flags, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path / "run")
    other = write_jsonl(tmp_path / "other.jsonl", [{"question": "Q?", "answer": 43}])
    with pytest.raises(SystemExit) as refused:
        run("train.py", *flags, "--lr", 0.5, "--steps", 2, "--problems", other)
    for reason in ("--lr was 0.0001, not 0.5", "--steps was 6, not 2", "--problems held other"):
        assert reason in refused.value.code
    assert json.loads((tmp_path / "run" / "config.json").read_text())["lr"] == 1e-4
    assert_same_run(tmp_path / "run", unbroken)


@fenced
def test_a_folder_with_a_live_run_is_refused(run, flags, tmp_path):
    job = Job("train.py", *flags, "--steps", 9999, cwd=tmp_path)
    job.wait_until((tmp_path / "run" / "config.json").exists)
    with pytest.raises(SystemExit, match="a run is going on"):
        run("train.py", *flags, "--steps", 9999)
    job.ranks[0].kill()


@pytest.mark.parametrize(
    "stage, saved, todo, logged, repeated",
    [
        ("rl", None, None, 3, "RL steps 1 to 3"),
        ("sft", None, None, 1, "SFT step 1,"),
        ("sft", 4, None, 7, "SFT steps 5 to 7"),
        ("rl", 4, None, 4, None),
        ("rl", 4, [], 5, None),  # stopped in the evaluation after step 5
        ("rl", 4, [["a minibatch"]], 5, "RL step 5,"),
    ],
)
def test_a_resume_names_the_steps_that_it_repeats(
    policy, tmp_path, capsys, stage, saved, todo, logged, repeated
):
    checkpoint = Checkpoint(tmp_path, stage, policy)
    if todo is not None:
        checkpoint.notes["work"] = {"todo": todo}
    if saved:
        checkpoint.step = saved
        checkpoint.save()
    write_jsonl(tmp_path / STEP_LOGS[stage], [{"step": step + 1} for step in range(logged)])
    Checkpoint(tmp_path, stage, policy)
    output = capsys.readouterr().out
    assert repeated in output if repeated else "repeats" not in output


def test_a_run_that_is_killed_before_any_save_says_so(
    run, trouble_flags, trouble, tmp_path, capsys
):
    trouble.write_text("signal.raise_signal(signal.SIGKILL)")
    Job("train.py", *trouble_flags, cwd=tmp_path).finish(status=-signal.SIGKILL)
    trouble.unlink()
    run("train.py", *trouble_flags)
    assert "RL steps 1 to 2, and now repeats" in capsys.readouterr().out


@pytest.mark.parametrize(
    "step_minutes, saved_steps", [(7, [8, 16]), (22, [2, 4, 6]), (35, [1, 2, 3]), (90, [1])]
)
def test_saves_by_the_clock_put_at_most_an_hour_at_risk(
    policy, tmp_path, monkeypatch, step_minutes, saved_steps
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("nanotir.run.checkpoint.time", clock)
    checkpoint, seen = Checkpoint(tmp_path, "rl", policy), set()
    for checkpoint.step in range(1, saved_steps[-1] + 1):
        clock.now += 60 * step_minutes
        checkpoint.save_if_due(every=None, minutes=60)
        seen.add(read_progress(tmp_path).get("step"))
    assert sorted(seen - {None}) == saved_steps


@pytest.mark.parametrize("minutes, saves", [(60, 1), (1e-9, 2 + 5)])
def test_both_stages_go_by_the_clock(run, trouble_flags, trouble, tmp_path, minutes, saves):
    """With no limit reached, the only save is at the end of RL, so that the run can be extended."""
    flags = ["--sft-epochs", 3, "--save-every", "None", "--save-minutes", minutes]
    run("train.py", *trouble_flags, *flags)
    assert [save.name for save in (tmp_path / "run" / "checkpoint").iterdir()] == [str(saves)]


def test_notes_come_back_exactly(tiny_model, tmp_path):
    numbers = [0, -1, 2**31, 2**63, True, None, -0.0, 0.1, 1e300, 1e-300, math.inf, math.nan]
    notes = {"numbers": numbers, "text": "é\ud800", "episode": asdict(random_episode(99))}
    policy = Policy(tiny_model, torch.float32)
    checkpoint = Checkpoint(tmp_path, "rl", policy)
    checkpoint.notes.update(notes)
    checkpoint.save()
    assert json.dumps(Checkpoint(tmp_path, "rl", policy).notes) == json.dumps(notes)


def test_a_changed_byte_in_the_notes_is_found_and_named(tiny_model, tmp_path):
    policy = Policy(tiny_model, torch.float32)
    checkpoint = Checkpoint(tmp_path, "rl", policy)
    checkpoint.notes["tokens"] = "A" * 99
    checkpoint.save()
    assert Checkpoint(tmp_path, "rl", policy).notes == checkpoint.notes

    file = tmp_path / "checkpoint" / "1" / "notes.pt"
    file.write_bytes(file.read_bytes().replace(b"A" * 99, b"A" * 98 + b"B"))
    assert read_progress(tmp_path) == {"stage": "rl", "step": 0}  # it does not read the arrays
    with pytest.raises(TrainingError, match="1/notes.pt is damaged"):
        Checkpoint(tmp_path, "rl", policy)
    file.unlink()
    with pytest.raises(ValueError, match="1/notes.pt is damaged"):
        read_progress(tmp_path)


def test_a_checkpoint_keeps_each_models_scale(tiny_model, tmp_path):
    saved, restored = ([kind(tiny_model, torch.float16) for kind in (Policy, Critic)] for _ in "ab")
    take_weighted_step(saved[0])
    take_weighted_step(saved[1], math.inf)
    Checkpoint(tmp_path, "rl", *saved).save()
    assert Checkpoint(tmp_path, "rl", *restored).notes == {}
    for before, after in zip(saved, restored, strict=True):
        assert after.loss_scaler.state_dict() == before.loss_scaler.state_dict()
    assert list(map(loss_scale, restored)) == [4096, 1024]


@pytest.mark.parametrize(
    "then, now", [(torch.float32, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_a_run_resumes_where_auto_means_another_dtype(tiny_model, tmp_path, then, now):
    saved, restored = Policy(tiny_model, then), Policy(tiny_model, now)
    take_weighted_step(saved)
    Checkpoint(tmp_path, "rl", saved).save()
    Checkpoint(tmp_path, "rl", restored)
    assert take_weighted_step(restored) == pytest.approx(take_weighted_step(saved), rel=0.05)


def test_broken_weights_never_replace_a_sound_save(tiny_model, tmp_path):
    policy = Policy(tiny_model, torch.float32)
    with pytest.raises(ZeroDivisionError), Checkpoint(tmp_path, "rl", policy) as checkpoint:
        checkpoint.save()
        saved = contents(tmp_path)
        next(policy.model.parameters()).data[0, 0] = torch.nan
        raise ZeroDivisionError
    with pytest.raises(TrainingError, match="not finite"):
        checkpoint.save()
    assert contents(tmp_path) == saved
