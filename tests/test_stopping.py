"""Ctrl-C, SIGTERM and SIGHUP stop a run without losing its work."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, assert_same_model

from nanotir import ranks
from nanotir.data import Problem
from nanotir.errors import Stopped
from nanotir.recipes import Config
from nanotir.rl.grading import judge_all
from nanotir.rollout import Episode
from nanotir.run.checkpoint import read_progress


@pytest.mark.slow
def test_a_terminal_that_is_really_gone(trouble_flags, trouble, tmp_path):
    # Short naps: Python sits on a signal that lands just before a sleep until that sleep ends.
    trouble.write_text("open('waiting', 'w') and [time.sleep(0.1) for _ in range(9999)]")
    terminal, ours = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *trouble_flags]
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

    with pytest.raises(Stopped) as stop_run, ranks.stoppable("stopped"):
        ranks.share(1, work)
    assert stop_run.value.exit_status == 128 + number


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


def test_a_reward_that_swallows_the_stop_is_not_trained_on(
    run, trouble_flags, untroubled, trouble, tmp_path
):
    trouble.write_text("exec('try: signal.raise_signal(signal.SIGTERM)\\nexcept: pass') or False")
    with pytest.raises(SystemExit, match="143"):
        run("train.py", *trouble_flags)
    trouble.unlink()
    run("train.py", *trouble_flags)
    assert_same_model(tmp_path / "run", untroubled)


def test_under_nohup_the_run_goes_on():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with ranks.stoppable("stopped"):
            assert ranks.share(1, lambda _: [signal.raise_signal(signal.SIGHUP)]) == [None]
    finally:
        signal.signal(signal.SIGHUP, before)
