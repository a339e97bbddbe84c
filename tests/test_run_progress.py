"""Around the steps of RL: the time left, and the save before an early end."""

import json
import re
from types import SimpleNamespace

import pytest
from helpers import Job, assert_same_model, read_jsonl, write_jsonl
from safetensors.torch import load_file

from nanotir.run import progress
from nanotir.run.checkpoint import read_progress


def test_a_run_shows_the_time_left(run, tiny_model, tmp_path, capsys, monkeypatch):
    ticks = iter(range(0, 10**9, 3600))  # so an evaluation takes an hour
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    held_out = write_jsonl(tmp_path / "h.jsonl", [{"question": q, "answer": 1} for q in "ABCD"])
    flags = ["--recipe", "smoke", "--model", tiny_model, "--sampler", "transformers", "--out", "r"]
    flags += ["--trajectories", "None", "--max-response-tokens", 17, "--eval-every", 2]
    run("train.py", *flags, "--eval-problems", held_out, "--base-eval-limit", 1)
    shown = capsys.readouterr().out

    # A step's rollout and its updates take an hour each, and one step remains after the first.
    assert re.findall(r"(\S+) of RL left", shown) == ["2:00:00"]
    scores = json.loads((tmp_path / "r" / "eval.json").read_text())
    assert (scores["base"]["problems"], scores["rl"]["problems"]) == (1, 4)


@pytest.mark.parametrize(
    "action, message",
    [
        ("1 / 0", "failed on 8 of 8 episodes: ZeroDivisionError"),
        ("sys.exit()", "failed on 8 of 8 episodes: SystemExit"),
        ("time.sleep(999)", "failed on 8 of 8 episodes: it took over --reward-timeout 0.3"),
        ("signal.raise_signal(signal.SIGHUP)", "129"),
    ],
)
def test_an_early_end_saves_first(
    run, trouble_flags, untroubled, trouble, tmp_path, action, message
):
    trouble.write_text(action)
    with pytest.raises(SystemExit, match=message):
        run("train.py", *trouble_flags, "--reward-timeout", 0.3)
    assert read_progress(tmp_path / "run")["step"] == 2

    trouble.unlink()
    run("train.py", *trouble_flags)
    assert_same_model(tmp_path / "run", untroubled)


def test_an_unforeseen_error_saves_first(run, trouble_flags, trouble, tmp_path):
    trouble.write_text("os.makedirs('run/episodes/step-0003.jsonl', exist_ok=True) or True")
    with pytest.raises(SystemExit, match="step-0003.jsonl.*To resume: accelerate"):
        run("train.py", *trouble_flags)
    assert read_progress(tmp_path / "run")["step"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "action, message",
    [
        ("1 / 0", "Fix --reward-function"),
        ("1e300", "--lr"),
        # This breaks rank 1 outside the reward function, in its next batch.
        (
            "os.environ['RANK'] == '1' and "
            "vars(sys.modules['nanotir.rollout']).pop('new_episode', 0) == 0",
            "rank 1 failed",
        ),
    ],
)
def test_two_ranks_save_together(trouble_flags, trouble, tmp_path, action, message):
    trouble.write_text(action)
    assert message in Job("train.py", *trouble_flags, cwd=tmp_path, ranks=2).finish(status=1)
    assert read_progress(tmp_path / "run")["step"] >= 2


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(
    run, trouble_flags, trouble, tmp_path
):
    trouble.write_text("trouble.unlink() or 1e300")  # once; in float32 this reward is infinite
    run("train.py", *trouble_flags)
    steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [step["skipped_updates"] for step in steps] == [0, 0, 1, 0, 0]
    weights = load_file(tmp_path / "run" / "model" / "model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


def test_if_that_goes_on_the_run_saves_and_stops(run, trouble_flags, trouble, tmp_path):
    trouble.write_text("1e300")
    with pytest.raises(SystemExit, match="error: .*--lr"):
        run("train.py", *trouble_flags)
    assert read_progress(tmp_path / "run")["step"] == 3
