"""Run folders that are damaged or in use. No progress may be lost or overwritten."""

import json
import resource
import shutil

import pytest
import torch
from helpers import TROUBLED_REWARD, assert_same_model, contents, write_jsonl

from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.run.checkpoint import Checkpoint
from nanotir.run.folder import RunFolder


def test_rl_goes_on_without_its_sft_model(run, trouble_flags, stop_run, untroubled, capsys):
    folder = stop_run()
    shutil.rmtree(folder / "sft")
    (folder / "eval.json").unlink()
    shutil.copytree(folder / "checkpoint" / "1", folder / "checkpoint" / "3.bak")
    with open(folder / "metrics.jsonl", "a") as metrics:
        print(file=metrics)
    capsys.readouterr()

    run("train.py", *trouble_flags)
    output = capsys.readouterr().out
    assert "Resuming RL after step 2" in output and "SFT:" not in output
    assert_same_model(folder, untroubled)
    assert list(json.loads((folder / "eval.json").read_text())) == ["base", "rl"]
    assert (folder / "checkpoint" / "3.bak").exists()

    finished = contents(folder)
    run("train.py", *trouble_flags)
    changed = [file.name for file, content in contents(folder).items() if finished[file] != content]
    assert changed == ["starts.jsonl"]


def test_sft_never_writes_over_a_checkpoint_of_rl(tiny_model, untroubled):
    with pytest.raises(ValueError, match="RL's progress"):
        Checkpoint(untroubled, "sft", Policy(tiny_model, torch.float32))


@pytest.mark.parametrize(
    "more_flags, name, message",
    [
        ("--kl-coef 0.1", "sft", "sft is gone, and it is the model that RL began with"),
        ("--filter-k 4", "filtered.jsonl", "filtered.jsonl is gone"),
        ("--save-every 1", "checkpoint", "has reached RL step 2"),
    ],
)
def test_a_run_that_lacks_what_it_needs_is_refused(
    run, trouble_flags, stop_run, more_flags, name, message
):
    folder = stop_run(*more_flags.split())
    (folder / name).rename(folder.parent / name)
    before = contents(folder)
    with pytest.raises(SystemExit, match=message):
        run("train.py", *trouble_flags, *more_flags.split())
    assert contents(folder) == before


def test_a_lost_checkpoint_is_noticed_in_a_run_that_saves_by_the_clock(tmp_path):
    with RunFolder(str(tmp_path), "test", script="train") as folder:
        folder.start(Config(save_every=None, save_minutes=60))
    times = {"rollout_seconds": 900, "update_seconds": 400}
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": n + 1} | times for n in range(9)])
    with RunFolder(str(tmp_path), "test", script="train") as folder:
        folder.check_rewind(6)
        with pytest.raises(ValueError, match="has reached RL step 9"):
            folder.check_rewind(4)


def test_a_damaged_file_gets_one_line_that_names_it(run, trouble_flags, stop_run):
    folder = stop_run()
    files = [*(folder / "checkpoint" / "1").iterdir(), folder / "sft" / "model.safetensors"]
    files += [folder / name for name in ("config.json", "eval.json", "metrics.jsonl")]
    for file in files:
        whole = file.read_bytes()
        for damaged in (whole[: len(whole) // 3] + b"\n", b"[]\n"):
            file.write_bytes(damaged)
            with pytest.raises(SystemExit) as refused:
                run("train.py", *trouble_flags)
            name = "run/sft" if file.parent.name == "sft" else str(file.relative_to(folder))
            assert name in refused.value.code and "damaged" in refused.value.code
            assert "\n" not in refused.value.code
        file.write_bytes(whole)


@pytest.mark.parametrize("room", [100_000, 200_000], ids=["for no model", "for no checkpoint"])
def test_a_full_disk_gets_one_line_and_the_run_resumes(
    run, trouble_flags, untroubled, trouble, room
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(SystemExit, match="cannot write run/.*too large.*free some space"):
            run("train.py", *trouble_flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    folder = trouble.parent / "run"
    assert not list(folder.rglob("*.partial"))
    run("train.py", *trouble_flags)
    assert_same_model(folder, untroubled)


def test_an_edited_reward_file_is_noticed_unless_it_had_to_be_fixed(
    run, trouble_flags, stop_run, trouble
):
    stop_run()
    (trouble.parent / "mine.py").write_text(TROUBLED_REWARD + "# edited")
    with pytest.raises(SystemExit, match="mine.py:score has changed.*--accept-edits"):
        run("train.py", *trouble_flags)
    trouble.write_text("None")
    with pytest.raises(SystemExit, match="Fix --reward-function"):
        run("train.py", *trouble_flags, "--accept-edits")
    (trouble.parent / "mine.py").write_text("def score(problem, episode): return True")
    run("train.py", *trouble_flags)
    assert (trouble.parent / "run" / "model").exists()


def test_two_runs_that_start_in_one_second_get_two_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (RunFolder(None, "demo", script="train") for _ in range(2))
    with first, second:
        first.start(Config())
        second.start(Config())
    assert len(list(tmp_path.glob("runs/*/config.json"))) == 2
