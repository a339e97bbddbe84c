"""Runs that end badly, and run folders that are damaged. No progress may be lost or overwritten."""

import contextlib
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Job, read_jsonl, trajectory, write_jsonl
from safetensors.torch import load_file

from nanotir import hardware, ranks
from nanotir.data import Problem
from nanotir.errors import Stopped, TrainingError
from nanotir.policy import Policy
from nanotir.recipes import Config, get_recipe
from nanotir.rl.agent import load_agent, load_chat
from nanotir.rl.grading import judge_all
from nanotir.rollout import Episode
from nanotir.run.checkpoint import Checkpoint, read_progress
from nanotir.run.folder import RunFolder
from nanotir.sft import make_examples, sft
from nanotir.train import train, train_rl

# From its third step on, the reward function does what the file `trouble` says.
REWARD = """
import os, pathlib, signal, sys, time

def score(problem, episode):
    trouble, metrics = pathlib.Path("trouble"), pathlib.Path("run/metrics.jsonl")
    if trouble.exists() and metrics.exists() and metrics.read_text().count("\\n") >= 2:
        return eval(trouble.read_text())
    return episode.tokens[-1] % 2 == 0
"""


@pytest.fixture(scope="module")
def flags(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    problems = [{"question": f"{letter}?", "answer": 42} for letter in "QRSTUV"]
    files = {
        "problems": problems[:5],
        "eval-problems": problems[5:],
        "trajectories": [vars(trajectory())],
    }
    words = (
        "--sampler transformers --deterministic --dtype float32 --max-response-tokens 6 "
        "--overlong-buffer 0 --steps 5 --problems-per-step 2 --group-size 4 --lr 1e-3 "
        "--save-every 99 --reward-function mine.py:score --out run"
    ).split()
    for name, rows in files.items():
        words += [f"--{name}", write_jsonl(folder / f"{name}.jsonl", rows)]
    return [*words, "--model", tiny_model]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "mine.py").write_text(REWARD)
    Job("train.py", *flags, cwd=folder).finish()
    assert any(step["grad_norm"] for step in read_jsonl(folder / "run" / "metrics.jsonl")[2:])
    return folder / "run"


@pytest.fixture(autouse=True)
def one_thread():
    """Round as `unbroken` does, whose Job has one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def trouble(tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    return tmp_path / "trouble"


@pytest.fixture
def stop(run, flags, trouble):
    """Start a run, and stop it in its third RL step."""

    def stop(*more_flags):
        trouble.write_text("signal.raise_signal(signal.SIGTERM)")
        with pytest.raises(SystemExit, match="143"):
            run("train.py", *flags, *more_flags)
        trouble.unlink()
        return trouble.parent / "run"

    return stop


def assert_same_model(run, other):
    weights = (load_file(folder / "model" / "model.safetensors") for folder in (run, other))
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".html"]
    return {file: file.read_bytes() for file in files}


@pytest.mark.parametrize(
    "action, message",
    [
        ("1 / 0", "failed on 8 of 8 episodes: ZeroDivisionError"),
        ("sys.exit()", "failed on 8 of 8 episodes: SystemExit"),
        ("time.sleep(999)", "failed on 8 of 8 episodes: it took over --reward-timeout 0.3"),
        ("signal.raise_signal(signal.SIGHUP)", "129"),
    ],
)
def test_an_early_end_saves_first(run, flags, unbroken, trouble, tmp_path, action, message):
    trouble.write_text(action)
    with pytest.raises(SystemExit, match=message):
        run("train.py", *flags, "--reward-timeout", 0.3)
    assert read_progress(tmp_path / "run")["step"] == 2

    trouble.unlink()
    run("train.py", *flags)
    assert_same_model(tmp_path / "run", unbroken)


def test_an_unforeseen_error_saves_first(run, flags, trouble, tmp_path):
    trouble.write_text("os.makedirs('run/episodes/step-0003.jsonl', exist_ok=True) or True")
    with pytest.raises(SystemExit, match="step-0003.jsonl.*To resume: accelerate"):
        run("train.py", *flags)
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
def test_two_ranks_save_together(flags, trouble, tmp_path, action, message):
    trouble.write_text(action)
    assert message in Job("train.py", *flags, cwd=tmp_path, ranks=2).finish(status=1)
    assert read_progress(tmp_path / "run")["step"] >= 2


@pytest.mark.slow
def test_a_terminal_that_is_really_gone(flags, trouble, tmp_path):
    # Short naps: Python sits on a signal that lands just before a sleep until that sleep ends.
    trouble.write_text("open('waiting', 'w') and [time.sleep(0.1) for _ in range(9999)]")
    terminal, ours = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *flags]
    process = subprocess.Popen(command, cwd=tmp_path, preexec_fn=lambda: os.login_tty(ours))
    os.close(ours)
    os.set_blocking(terminal, False)
    with open(terminal, "rb", buffering=0) as screen:
        while not (tmp_path / "waiting").exists():
            assert process.poll() is None
            screen.read(4096)
    assert process.wait(60) == 128 + signal.SIGHUP
    assert read_progress(tmp_path / "run")["step"] == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_stop_that_a_finalizer_swallows_comes_again(number):
    class Litter:
        def __del__(self):
            signal.raise_signal(number)

    def work(_part):
        Litter()
        time.sleep(20)
        pytest.fail("the work went on")

    with pytest.raises(Stopped) as stop, ranks.stoppable("stopped"):
        ranks.share(1, work)
    assert stop.value.exit_status == 128 + number


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_after_any_stop_output_that_nobody_reads_is_no_error(number, capfd):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)  # `capfd` restores it
    os.close(writer)
    with ranks.stoppable("stopped"):
        signal.raise_signal(number)
        assert os.write(1, b"Saving") == 6


def test_a_stop_ends_the_grading_although_the_reward_catches_it(tmp_path, sandbox):
    (tmp_path / "greedy.py").write_text(
        "import signal\n"
        "def score(problem, episode):\n"
        "    episode.reply = 'graded'\n"
        "    try: signal.raise_signal(signal.SIGTERM)\n"
        "    except: return 0\n"
    )
    cfg = Config(reward_function=f"{tmp_path}/greedy.py:score")
    asked = [(Problem("?", "1"), Episode()) for _ in range(3)]
    with pytest.raises(Stopped), ranks.stoppable("stopped"):
        ranks.share(3, lambda _: judge_all(asked, sandbox, cfg))
    assert [episode.reply for _, episode in asked] == ["graded", "", ""]


def test_a_result_from_after_a_stop_does_not_count():
    def work(_part):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        return ["made up"]

    with pytest.raises(Stopped), ranks.stoppable("stopped"):
        ranks.share(1, work)


def test_a_stop_leaves_clean_up_to_finish():
    cleaned = []

    def work(_part):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            time.sleep(0.5)
            cleaned.append(True)

    with pytest.raises(Stopped), ranks.stoppable("stopped"):
        ranks.share(1, work)
    assert cleaned


def test_a_reward_that_swallows_the_stop_is_not_trained_on(run, flags, unbroken, trouble, tmp_path):
    trouble.write_text("exec('try: signal.raise_signal(signal.SIGTERM)\\nexcept: pass') or False")
    with pytest.raises(SystemExit, match="143"):
        run("train.py", *flags)
    trouble.unlink()
    run("train.py", *flags)
    assert_same_model(tmp_path / "run", unbroken)


def test_under_nohup_the_run_goes_on():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with ranks.stoppable("stopped"):
            assert ranks.share(1, lambda _: [signal.raise_signal(signal.SIGHUP)]) == [None]
    finally:
        signal.signal(signal.SIGHUP, before)


def test_one_slow_episode_is_a_counted_failure_even_in_a_retry_loop(tmp_path, sandbox):
    (tmp_path / "slow.py").write_text(
        "import time\n"
        "def score(problem, episode):\n"
        "    while problem.question == 'slow':\n"
        "        try: time.sleep(999)\n"
        "        except Exception: pass\n"
        "    return True"
    )
    cfg = Config(reward_function=f"{tmp_path}/slow.py:score", reward_timeout=0.3)
    asked = [(Problem(question, "1"), Episode()) for question in ("quick", "slow", "quick")]
    verdicts = judge_all(asked, sandbox, cfg)
    assert [verdict.outcome for verdict in verdicts] == [1, -1, 1]
    assert "--reward-timeout" in verdicts[1].failure


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(run, flags, trouble, tmp_path):
    trouble.write_text("trouble.unlink() or 1e300")  # once; in float32 this reward is infinite
    run("train.py", *flags)
    steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [step["skipped_updates"] for step in steps] == [0, 0, 1, 0, 0]
    weights = load_file(tmp_path / "run" / "model" / "model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


def test_if_that_goes_on_the_run_saves_and_stops(run, flags, trouble, tmp_path):
    trouble.write_text("1e300")
    with pytest.raises(SystemExit, match="error: .*--lr"):
        run("train.py", *flags)
    assert read_progress(tmp_path / "run")["step"] == 3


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


def test_rl_goes_on_without_its_sft_model(run, flags, stop, unbroken, capsys):
    folder = stop()
    shutil.rmtree(folder / "sft")
    (folder / "eval.json").unlink()
    shutil.copytree(folder / "checkpoint" / "1", folder / "checkpoint" / "3.bak")
    with open(folder / "metrics.jsonl", "a") as metrics:
        print(file=metrics)
    capsys.readouterr()

    run("train.py", *flags)
    output = capsys.readouterr().out
    assert "Resuming RL after step 2" in output and "SFT:" not in output
    assert_same_model(folder, unbroken)
    assert list(json.loads((folder / "eval.json").read_text())) == ["base", "rl"]
    assert (folder / "checkpoint" / "3.bak").exists()

    finished = contents(folder)
    run("train.py", *flags)
    changed = [file.name for file, content in contents(folder).items() if finished[file] != content]
    assert changed == ["starts.jsonl"]


def test_sft_never_writes_over_a_checkpoint_of_rl(tiny_model, unbroken):
    with pytest.raises(ValueError, match="RL's progress"):
        Checkpoint(unbroken, "sft", Policy(tiny_model, torch.float32))


@pytest.mark.parametrize(
    "more_flags, name, message",
    [
        ("--kl-coef 0.1", "sft", "sft is gone, and it is the model that RL began with"),
        ("--filter-k 4", "filtered.jsonl", "filtered.jsonl is gone"),
        ("--save-every 1", "checkpoint", "has reached RL step 2"),
    ],
)
def test_a_run_that_lacks_what_it_needs_is_refused(run, flags, stop, more_flags, name, message):
    folder = stop(*more_flags.split())
    (folder / name).rename(folder.parent / name)
    before = contents(folder)
    with pytest.raises(SystemExit, match=message):
        run("train.py", *flags, *more_flags.split())
    assert contents(folder) == before


def test_a_damaged_file_gets_one_line_that_names_it(run, flags, stop):
    folder = stop()
    files = [*(folder / "checkpoint" / "1").iterdir(), folder / "sft" / "model.safetensors"]
    files += [folder / name for name in ("config.json", "eval.json", "metrics.jsonl")]
    for file in files:
        whole = file.read_bytes()
        for damaged in (whole[: len(whole) // 3] + b"\n", b"[]\n"):
            file.write_bytes(damaged)
            with pytest.raises(SystemExit) as refused:
                run("train.py", *flags)
            name = "run/sft" if file.parent.name == "sft" else str(file.relative_to(folder))
            assert name in refused.value.code and "damaged" in refused.value.code
            assert "\n" not in refused.value.code
        file.write_bytes(whole)


@pytest.mark.parametrize("room", [100_000, 200_000], ids=["for no model", "for no checkpoint"])
def test_a_full_disk_gets_one_line_and_the_run_resumes(run, flags, unbroken, trouble, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(SystemExit, match="cannot write run/.*too large.*free some space"):
            run("train.py", *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    folder = trouble.parent / "run"
    assert not list(folder.rglob("*.partial"))
    run("train.py", *flags)
    assert_same_model(folder, unbroken)


def test_an_edited_reward_file_is_noticed_unless_it_had_to_be_fixed(run, flags, stop, trouble):
    stop()
    (trouble.parent / "mine.py").write_text(REWARD + "# edited")
    with pytest.raises(SystemExit, match="mine.py:score has changed.*--accept-edits"):
        run("train.py", *flags)
    trouble.write_text("None")
    with pytest.raises(SystemExit, match="Fix --reward-function"):
        run("train.py", *flags, "--accept-edits")
    (trouble.parent / "mine.py").write_text("def score(problem, episode): return True")
    run("train.py", *flags)
    assert (trouble.parent / "run" / "model").exists()


def test_two_runs_that_start_in_one_second_get_two_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (RunFolder(None, "demo", script="train") for _ in range(2))
    with first, second:
        first.start(Config())
        second.start(Config())
    assert len(list(tmp_path.glob("runs/*/config.json"))) == 2


def test_the_reference_is_the_policy_that_rl_was_given(tiny_model, tmp_path):
    settings = {"max_response_tokens": 6, "overlong_buffer": 0, "sft_lr": 0.01, "kl_coef": 0.1}
    settings |= {"model": tiny_model, "sampler": "transformers", "dtype": "float32"}
    for steps in (1, 2):  # the second call resumes
        cfg = get_recipe("smoke", steps=steps, lr=1e-7, **settings)
        policy, chat = Policy(tiny_model, torch.float32), load_chat(cfg)
        with RunFolder(str(tmp_path), "mine", script="mine") as log:
            log.start(cfg)
            if steps == 1:
                sft(policy, make_examples([trajectory()], chat, set(), cfg), cfg, log.path)
            agent = load_agent(cfg, chat)
            with agent.sandbox:
                train_rl(policy, agent, [Problem("Q?", "1")], {}, log, cfg)
    assert [step["kl"] < 1e-6 for step in read_jsonl(tmp_path / "metrics.jsonl")] == [True, True]


def test_a_gpu_that_torch_cannot_use_stops_the_run(tiny_model, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(hardware, "_DEVICES", Path(tmp_path))
    cfg = get_recipe("smoke", model=tiny_model, dry_run=True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ValueError, match="NVIDIA GPU that torch .* cannot use"):
        train(cfg)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert train(cfg) == {}


def test_rl_steps_with_the_recipes_betas(run, flags, trouble, monkeypatch):
    seen, step = [], torch.optim.AdamW.step

    def watched_step(optimizer):
        seen.append(optimizer.param_groups[0]["betas"])
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched_step)
    run(
        "train.py",
        *flags,
        "--steps",
        1,
        "--advantage",
        "ppo",
        "--critic-warmup",
        0,
        "--adam-betas",
        0.8,
        0.7,
    )
    assert seen == [(0.9, 0.95)] + [(0.8, 0.7)] * 4  # SFT, then policy and critic twice
