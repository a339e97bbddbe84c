"""Tools behave as they would in an ordinary script, however many episodes call at once."""

import subprocess
import sys
import threading
import time

import pytest
from helpers import ROOT

from nanotir.data import Problem
from nanotir.recipes import Config
from nanotir.rl.grading import judge_all
from nanotir.rollout import Episode
from nanotir.tools import load_tools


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


@pytest.mark.parametrize("name", ["blocked", "blocks_the_loop", "spins", "waits"])
def test_a_call_that_never_ends_stalls_no_other(load_script_tools, name):
    toolbox = load_script_tools(name, "own_loop", "limited", timeout=0.3)
    assert toolbox.submit(name, {"n": 1}).result(timeout=60).timed_out
    for other in ("own_loop", "limited"):
        assert toolbox.submit(other, {"n": 1}).result(timeout=60).stdout == "1"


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
    assert "--reward-timeout" in verdicts[1].failure
