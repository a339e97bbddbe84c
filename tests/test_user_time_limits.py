"""Tools behave as they would in an ordinary script, however many episodes call at once."""

import os
import subprocess
import sys
import threading
import time

import pytest
from helpers import ROOT, read_jsonl

from nanotir.data import Problem
from nanotir.recipes import Config
from nanotir.rl.agent import load_toolbox
from nanotir.rl.grading import judge_all
from nanotir.rollout import Episode
from nanotir.tools import load_tools
from nanotir.user import time_limits


def outputs(toolbox, name):
    calls = [toolbox.submit(name, {"n": n}) for n in range(24)]
    return [call.result().stdout + call.result().stderr for call in calls]


@pytest.mark.parametrize("name", "query query_async unsafe limited meet own_loop".split())
def test_many_calls_at_once_all_get_their_own_value(load_script_tools, name):
    assert outputs(load_script_tools(name, timeout=1), name) == [str(n) for n in range(24)]


def test_a_function_from_python_takes_one_call_at_a_time():
    busy = threading.Lock()

    def alone(n: int) -> int:
        """Work.

        Args:
            n: A number.
        """
        assert busy.acquire(blocking=False)
        time.sleep(0.05)
        busy.release()
        return n

    assert outputs(load_tools([alone], timeout=1), "alone") == [str(n) for n in range(24)]


@pytest.mark.parametrize("name", ["spins", "waits"])
def test_a_call_that_never_ends_stalls_no_other(load_script_tools, name):
    toolbox = load_script_tools(name, "own_loop", "limited", timeout=0.3)
    assert toolbox.submit(name, {"n": 1}).result(timeout=60).timed_out
    for other in ("own_loop", "limited"):
        assert toolbox.submit(other, {"n": 1}).result(timeout=60).stdout == "1"


ARCHIVE = '''
import asyncio, os, sqlite3, time

BOOKS = sqlite3.connect(":memory:")
ENDLESS = "WITH RECURSIVE r(n) AS (VALUES(0) UNION ALL SELECT n FROM r) SELECT count(*) FROM r"

def fetch(how: str) -> int:
    """Fetch.

    Args:
        how: A line of Python.
    """
    exec(how)
    return BOOKS.execute("SELECT 8").fetchone()[0]

def score(problem, episode):
    return fetch(problem.question)
'''


@pytest.fixture
def archive(tmp_path):
    (tmp_path / "archive.py").write_text(ARCHIVE)
    return f"{tmp_path}/archive.py"


@pytest.mark.parametrize(
    "how",
    [
        "time.sleep(1.5)",
        "BOOKS.execute(ENDLESS).fetchall()",
        "try: time.sleep(0.5)\nexcept: pass\nwhile True: pass",
        "os.chdir('/')\nwhile True: pass",
    ],
)
def test_a_slow_call_fails_alone_and_leaks_nothing(archive, how):
    toolbox = load_tools([f"{archive}:fetch"], timeout=0.3)
    before = set(threading.enumerate()), os.getcwd()
    calls = [toolbox.submit("fetch", {"how": line}) for line in ("", how, "", "")]
    assert [call.result(60).stdout for call in calls] == ["8", "", "8", "8"]
    assert calls[1].result().timed_out
    assert set(threading.enumerate()) <= before[0] and os.getcwd() == before[1]


@pytest.mark.parametrize("name", ["blocked", "blocks_the_loop"])
def test_a_call_that_stays_blocked_is_named_and_later_skipped(
    load_script_tools, name, tmp_path, monkeypatch
):
    for setting, value in {
        "_INTERRUPTIONS": 1,
        "_blocked_file": None,
        "_blocked_before": [],
    }.items():
        monkeypatch.setattr(time_limits, setting, value)
    time_limits.note_blocked_calls_in(tmp_path / "blocked.jsonl")
    toolbox = load_script_tools(name, "limited", timeout=0.3)
    try:
        for tool in (name, "limited"):
            with pytest.raises(time_limits.BlockedCall, match=rf"{name}\(.'n': 1.\) is blocked"):
                toolbox.submit(tool, {"n": 1}).result(60)
    finally:
        time_limits.user_thread.cache_clear()  # as in a new process
    assert len(read_jsonl(tmp_path / "blocked.jsonl")) == 1
    time_limits.note_blocked_calls_in(tmp_path / "blocked.jsonl")
    assert toolbox.submit(name, {"n": 1}).result(0).timed_out
    assert toolbox.submit("limited", {"n": 1}).result(60).ok


def outcomes(cfg, sandbox, *questions):
    asked = [(Problem(question, ""), Episode()) for question in questions]
    return [verdict.outcome for verdict in judge_all(asked, sandbox, cfg)]


@pytest.mark.parametrize("reward_file", ["archive.py", "judge.py"])
def test_a_reward_shares_the_connection_of_a_tool(archive, sandbox, tmp_path, reward_file):
    (tmp_path / "judge.py").write_text("from archive import score")
    (tmp_path / "desk.py").write_text("from archive import fetch")
    tool_file = archive if reward_file == "archive.py" else tmp_path / "desk.py"
    reward = f"{tmp_path / reward_file}:score"
    cfg = Config(tools=(f"{tool_file}:fetch",), reward_function=reward, call_format="hermes")
    try:
        assert load_toolbox(cfg).submit("fetch", {"how": ""}).result().stdout == "8"
        assert outcomes(cfg, sandbox, "", "") == [8, 8]
    finally:
        sys.modules.pop("archive", None)


def test_a_reward_that_needs_signals_stays_on_the_main_thread(archive, sandbox):
    with open(archive, "a") as file:
        file.write("def alarmed(problem, episode):\n    import signal\n")
        file.write("    signal.signal(signal.SIGUSR2, signal.SIG_DFL)\n    return 3\n")
    cfg = Config(
        tools=(f"{archive}:fetch",), reward_function=f"{archive}:alarmed", call_format="hermes"
    )
    assert load_toolbox(cfg).submit("fetch", {"how": ""}).result().stdout == "8"
    assert outcomes(cfg, sandbox, "") == [3]


def test_a_rewards_endless_query_fails_alone_and_its_folder_is_put_back(archive, sandbox):
    cfg, folder = Config(reward_function=f"{archive}:score", reward_timeout=0.5), os.getcwd()
    assert outcomes(cfg, sandbox, "BOOKS.execute(ENDLESS)", "os.chdir('/')") == [-1, 8]
    assert os.getcwd() == folder


def test_async_rewards_overlap(tmp_path, sandbox):
    source = "import asyncio\nALL = asyncio.Barrier(12)\n"
    (tmp_path / "meet.py").write_text(source + "async def score(p, e): return await ALL.wait()")
    cfg = Config(reward_function=f"{tmp_path}/meet.py:score", reward_timeout=5)
    assert sorted(outcomes(cfg, sandbox, *"abcdefghijkl")) == list(range(12))


@pytest.mark.slow
def test_a_hung_thread_of_asyncio_does_not_hold_up_the_exit(load_script_tools, tmp_path):
    program = (
        f"from nanotir.tools import *\nbox = load_tools(['{tmp_path}/mine.py:waits'], timeout=1)"
    )
    program += "\nassert box.submit('waits', {'n': 1}).result().timed_out"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, timeout=300, check=True)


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
    assert "--reward-timeout" in verdicts[1].failure and verdicts[1].is_void
