"""Ctrl-C, SIGTERM and SIGHUP stop a run without losing its work."""

import contextlib
import os
import pty
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from helpers import LAUNCH, ROOT, assert_same_model, read_jsonl

from nanotir import ranks, stand_in
from nanotir.data import Problem
from nanotir.errors import Stopped
from nanotir.files import locked_folder
from nanotir.recipes import Config
from nanotir.rl.grading import judge_all
from nanotir.rollout import Episode
from nanotir.run import base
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


# Launchers. Each of them, left to itself, kills a save that takes long.

# In the third step, this reward waits to be stopped. The save that follows takes `slow` seconds.
SLOW_SAVE = """
import os, pathlib, time
from nanotir.run.checkpoint import Checkpoint

write_tensors = Checkpoint._write_tensors

def write_slowly(*arguments):
    Checkpoint._write_tensors = write_tensors
    time.sleep(float(pathlib.Path("slow").read_text()))
    write_tensors(*arguments)

def score(problem, episode):
    metrics = pathlib.Path("run/metrics.jsonl")
    if metrics.exists() and metrics.read_text().count("\\n") == 2 and not os.path.exists("stopped"):
        Checkpoint._write_tensors = write_slowly
        open(f"waiting-{os.getpid()}", "w").close()
        while True:
            time.sleep(0.1)
    return episode.tokens[-1] % 2 == 0
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def start(tmp_path):
    """Start a command as a shell would, in a process group of its own. All output goes to `log`."""
    started = []

    def start(*command, **variables):
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)} | variables
        with open(tmp_path / "log", "a") as log:
            place = {"cwd": tmp_path, "env": env, "stdout": log, "stderr": log}
            started.append(subprocess.Popen(map(str, command), **place, process_group=0))
        return started[-1]

    yield start
    for process in started:
        process.terminate()


def waiting_ranks(folder, launcher, count=1):
    """Wait until so many ranks have come to the place for the stop, and return their ids."""
    wait_until(lambda: len(list(folder.glob("waiting-*"))) == count or launcher.poll() is not None)
    assert launcher.poll() is None, (folder / "log").read_text()
    (folder / "stopped").touch()
    return [int(file.name.removeprefix("waiting-")) for file in folder.glob("waiting-*")]


def has_traceback(log):
    """Say whether anything raised, apart from accelerate's thread that copies stderr.

    A SIGTERM to the group reaches the launcher twice, since make passes it on. The second can close
    that thread's pipe, and the launcher may exit in mid-traceback. So only the heading is certain.
    """
    return log.count("Traceback") > log.count("(copy_stderr):")


def slow_down_the_save(folder, seconds):
    (folder / "mine.py").write_text(SLOW_SAVE)
    (folder / "slow").write_text(str(seconds))


def two_ranks(*flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--num_processes", 2, "--main_process_port", port, *flags
    return [*LAUNCH, "--config_file", ROOT / "accelerate_8gpu.yaml", *flags]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    "send, number",
    [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "sigterm-to-all", "sigterm-to-make"],
)
def test_make_demo_keeps_a_slow_save_and_can_be_repeated_at_once(
    start, trouble_flags, untroubled, tmp_path, send, number
):
    slow_down_the_save(tmp_path, 20)
    (tmp_path / "train.py").symlink_to(ROOT / "train.py")
    command = ["make", "-f", ROOT / "Makefile", "-o", ".venv/installed", "demo"]
    command += [f"BIN={Path(sys.executable).parent}", f"ARGS={shlex.join(trouble_flags)}"]
    first = start(*command, OMP_NUM_THREADS="1")
    (trainer,) = waiting_ranks(tmp_path, first)
    send(first.pid, number)
    assert first.wait(60) != 0
    assert start(*command, OMP_NUM_THREADS="1").wait(300) == 0
    log = (tmp_path / "log").read_text()
    assert "Resuming RL after step 2" in log and "repeats" not in log and not has_traceback(log)
    assert is_gone(trainer)
    assert_same_model(tmp_path / "run", untroubled)


@pytest.mark.slow
@pytest.mark.parametrize(
    "count, number", [(1, signal.SIGKILL), (2, signal.SIGKILL), (2, signal.SIGINT)]
)
def test_ranks_save_and_end_after_their_launcher(start, trouble_flags, tmp_path, count, number):
    slow_down_the_save(tmp_path, 8)
    launch = two_ranks() if count == 2 else [*LAUNCH, "--num_processes", 1]
    launcher = start(*launch, ROOT / "train.py", *trouble_flags, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1")
    trainers = waiting_ranks(tmp_path, launcher, count)
    launcher.send_signal(number)
    wait_until(lambda: all(map(is_gone, trainers)), 60)
    assert read_progress(tmp_path / "run") == {"stage": "rl", "step": 2}
    assert len(read_jsonl(tmp_path / "run" / "metrics.jsonl")) == 2
    log = (tmp_path / "log").read_text()
    assert "Stopped. To resume:" in log and not has_traceback(log)


@pytest.mark.slow
def test_a_stop_on_one_machine_saves_on_both(start, trouble_flags, tmp_path):
    slow_down_the_save(tmp_path, 8)
    with open(tmp_path / "mine.py", "a") as file:  # the other machine's rank is not held up
        file.write(
            "if os.environ['RANK'] == '1': score = lambda _, episode: episode.tokens[-1] % 2"
        )
    launch = two_ranks("--num_machines", 2, "--main_process_ip", "127.0.0.1")
    variables = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1", "GLOO_SOCKET_IFNAME": "lo"}
    first, second = (
        start(*launch, "--machine_rank", rank, ROOT / "train.py", *trouble_flags, **variables)
        for rank in (0, 1)
    )
    (trainer,) = waiting_ranks(tmp_path, first)
    first.terminate()
    second.wait(120)
    wait_until(lambda: is_gone(trainer), 60)
    assert read_progress(tmp_path / "run") == {"stage": "rl", "step": 2}
    assert "repeat the command on every machine, with --out run" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("send, number", [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_experiment_waits_for_the_save(start, tmp_path, send, number):
    (tmp_path / "saves.py").write_text(
        "import os, time\n"
        "from nanotir import stopping\n"
        "with stopping.catching_signals():\n"
        "    open(f'waiting-{os.getpid()}', 'w')\n"
        "    while not stopping.received_signal(): time.sleep(0.05)\n"
        "    time.sleep(1)\n"
        "    open('saved', 'w')\n"
    )
    program = f"from launch import launch; launch({str(tmp_path / 'saves.py')!r}, 'smoke')"
    path = f"{ROOT}:{ROOT / 'experiments'}"
    experiment = start(sys.executable, "-c", program, PYTHONPATH=path)
    waiting_ranks(tmp_path, experiment)
    send(experiment.pid, number)
    assert experiment.wait(60) == 128 + number and (tmp_path / "saved").exists()


@pytest.mark.slow
def test_the_ranks_of_any_script_end_with_their_launcher(start, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, time\n"
        "from nanotir.process_group import joined\n"
        "with joined(60):\n"
        "    open(f'waiting-{os.getpid()}', 'w')\n"
        "    time.sleep(120)\n"
    )
    launcher = start(*two_ranks(), "mine.py")
    processes = waiting_ranks(tmp_path, launcher, 2)
    launcher.kill()
    wait_until(lambda: all(map(is_gone, processes)), 20)


@pytest.mark.slow
def test_a_stand_in_leaves_the_run_its_threads(start, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import sys, torch\n"
        "from nanotir.process_group import joined, outlive_launcher\n"
        "if sys.argv[1] == 'with': outlive_launcher()\n"
        "with joined(60): open(sys.argv[1], 'w').write(str(torch.get_num_threads()))\n"
    )
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for case in ("with", "without"):
        assert start(*LAUNCH, "--num_processes", 1, "mine.py", case).wait(120) == 0
    assert (tmp_path / "with").read_text() == (tmp_path / "without").read_text()


@pytest.mark.parametrize("end, status", [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_a_stand_in_passes_on_input_output_and_status(end, status):
    command = [sys.executable, "-I", stand_in.__file__, "sh", "-c", f"cat; {end}"]
    done = subprocess.run(command, input=b"typed", capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (status, b"typed", b"")


def test_a_rank_that_hangs_after_a_stop_ends_but_not_in_a_save():
    program = (
        "import os, threading, time\n"
        "from nanotir import stopping\n"
        "stopping._PATIENCE = 0.3\n"
        "lifeline, other_end = os.pipe()\n"
        "threading.Thread(target=stopping.stop_with_launcher, args=(lifeline, False)).start()\n"
        "with stopping.catching_signals():\n"
        "    with stopping.saving():\n"
        "        os.close(other_end)\n"
        "        time.sleep(1)\n"
        "        print('saved', flush=True)\n"
        "    time.sleep(600)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (1, b"saved\n")


@pytest.mark.parametrize("is_empty", [False, True])  # an empty folder is removed by its holder
def test_a_stopped_holder_is_waited_for_and_a_live_one_is_not(tmp_path, capsys, is_empty):
    folder, events = tmp_path / "run", []

    def come_second():
        with locked_folder(folder, folder):
            events.append("second")
            with pytest.raises(FileExistsError), locked_folder(folder, folder):
                pass
            events.append("third refused")

    second = threading.Thread(target=come_second, daemon=True)
    with locked_folder(folder, folder), ranks.stoppable("stopped"):
        if not is_empty:
            (folder / "config.json").touch()
        with pytest.raises(FileExistsError, match="going on"), locked_folder(folder, folder):
            pass
        signal.raise_signal(signal.SIGTERM)
        second.start()
        time.sleep(0.5)
        events.append("saved")
    second.join(10)
    assert events == ["saved", "second", "third refused"]
    assert capsys.readouterr().out.count("Waiting for the stopped run") == 1


def test_the_command_that_resumes_several_ranks_waits_for_a_save(monkeypatch):
    monkeypatch.setattr(base, "RANKS", 4)
    monkeypatch.setattr(base, "RANKS_HERE", 4)
    assert base._resume_command(["train.py"], Config(), Path("runs/a b")) == (
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=900 accelerate launch --multi_gpu --num_processes 4 "
        "train.py --out 'runs/a b'"
    )
