"""Tools behave as they would in an ordinary script, however many episodes call at once."""

import subprocess
import sys
import threading
import time

import pytest
from helpers import ROOT

from nanotir.chat import Chat
from nanotir.tools import load_tools

TOOLS = """
import asyncio, sqlite3, time
from typing import TypedDict

DATABASE = sqlite3.connect(":memory:")
THREE_AT_A_TIME = asyncio.Semaphore(3)
ALL_HERE = asyncio.Barrier(24)
scratch = None

def tool(function):
    function.__doc__ = "Work.\\n\\nArgs:\\n    n (int): A number."
    return function

@tool
def query(n: int):
    return DATABASE.execute("select ?", [n]).fetchone()[0]

@tool
async def query_async(n: int):
    return query(n)

@tool
def unsafe(n: int):
    global scratch
    scratch = n
    time.sleep(0.05)  # 24 of these take longer than the timeout
    return scratch

@tool
async def limited(n: int):
    async with THREE_AT_A_TIME:
        return await asyncio.sleep(0.01, n)

@tool
async def meet(n: int):
    await ALL_HERE.wait()
    return n

@tool
def own_loop(n: int):
    return asyncio.run(asyncio.sleep(0, n))

@tool
def blocked(n: int):
    time.sleep(3600)

@tool
async def blocks_the_loop(n: int):
    time.sleep(3600)

@tool
async def spins(n: int):
    while True: pass

@tool
async def waits(n: int):
    await asyncio.to_thread(time.sleep, 3600)

class Size(TypedDict):
    rows: int
    columns: int

@tool
def cells(n: list[Size]):
    return sum(size["rows"] * size["columns"] for size in n)

@tool
def echo(n: str | list[str] = "nothing"):
    return repr(n)
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)
    return lambda *names, **options: load_tools(
        [f"{tmp_path}/mine.py:{name}" for name in names], **options
    )


def outputs(toolbox, name):
    calls = [toolbox.submit(name, {"n": n}) for n in range(24)]
    return [call.result().stdout + call.result().stderr for call in calls]


@pytest.mark.parametrize("name", "query query_async unsafe limited meet own_loop".split())
def test_many_calls_at_once_all_get_their_own_value(load, name):
    assert outputs(load(name, timeout=1), name) == [str(n) for n in range(24)]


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
def test_a_call_that_never_ends_stalls_no_other(load, name):
    toolbox = load(name, "own_loop", "limited", timeout=0.3)
    assert toolbox.submit(name, {"n": 1}).result(timeout=60).timed_out
    for other in ("own_loop", "limited"):
        assert toolbox.submit(other, {"n": 1}).result(timeout=60).stdout == "1"


@pytest.mark.slow
def test_a_hung_thread_of_asyncio_does_not_hold_up_the_exit(load, tmp_path):
    program = (
        f"from nanotir.tools import *\nbox = load_tools(['{tmp_path}/mine.py:waits'], timeout=1)"
    )
    program += "\nassert box.submit('waits', {'n': 1}).result().timed_out"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, timeout=300, check=True)


def test_a_typed_dict_shows_its_keys(load, tiny_model):
    toolbox = load("cells")
    chat = Chat(tiny_model, "hermes", "", tools=toolbox.schemas)
    assert '"required": ["columns", "rows"]' in chat.decode(chat.prompt("?"))
    assert toolbox.submit("cells", {"n": [{"rows": 2, "columns": 3}]}).result().stdout == "6"
    assert "Bad arguments" in toolbox.submit("cells", {"n": [{"rows": 2}]}).result().stderr


def test_a_call_needs_no_arguments_and_xml_keeps_a_string(load, tiny_model):
    from nanotir.chat import hermes

    schemas = load("echo").schemas
    bare = hermes.find_call('<tool_call>{"name": "echo"}</tool_call>', schemas, False, False)
    assert (bare.error, bare.arguments) == (None, {})
    for value in ("1999", "true", ["a"]):
        turn = hermes.write_xml_call("", "echo", {"n": value})
        assert hermes.find_call(turn, schemas, True, False).arguments == {"n": value}
