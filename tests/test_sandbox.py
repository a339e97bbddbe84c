import time

import psutil
import pytest

from sandbox import Sandbox, run_python


@pytest.mark.parametrize(
    "code, stdout",
    [
        ("x = 6\nx * 7", "42\n"),
        ("print(1)", "1\n"),
        ("x = 1", ""),
        ("", ""),
        ("for i in range(2):\n    print(i)", "0\n1\n"),
        ("if __name__ == '__main__': print('é')", "é\n"),
        ("import os\n_ = os.write(1, b'\\xff')", "\ufffd"),
        ("import numpy, sympy\nsympy.sqrt(int(numpy.sum([4, 5])))", "3\n"),
        ("print(1)\nexit()", "1\n"),
    ],
)
def test_output(code, stdout):
    result = run_python(code)
    assert (result.stdout, result.stderr, result.ok) == (stdout, "", True)


def test_stdin_and_no_echo():
    assert run_python("print(input())\n7", stdin="hi\n", echo=False).stdout == "hi\n"


def test_an_error_shows_the_models_line_and_no_path():
    result = run_python("import fractions\nprint('before')\nfractions.Fraction(1, 0)")
    assert (result.ok, result.stdout) == (False, "before\n")
    assert result.stderr == "Line 3: fractions.Fraction(1, 0)\nZeroDivisionError: Fraction(1, 0)\n"


@pytest.mark.parametrize(
    "code, message",
    [
        ("1 +", "SyntaxError"),
        ("input()", "EOFError"),
        ("x = 1\rx / 0", "ZeroDivisionError"),
        ("bytearray(2 << 30)", "MemoryError"),
        ("import os\nos.abort()", "killed"),
        ("raise SystemExit(3)", "status 3"),
        ("f = open('big', 'wb')\nwhile True: f.write(bytes(1 << 20))", "File too large"),
    ],
)
def test_failures_come_back_as_text(code, message):
    result = run_python(code, memory_mb=1024)
    assert not result.ok and not result.timed_out
    assert message in result.stderr and "<string>" not in result.stderr


@pytest.mark.parametrize("ending", ["", "while True: pass", "time.sleep(60)"])
def test_a_program_and_its_children_end_with_the_call(ending):
    start = "import subprocess, time\nprint(subprocess.Popen(['sleep', '60']).pid)\n"
    result = run_python(start + ending, timeout=1 if ending else 10)
    assert result.timed_out == bool(ending) == ("TimeoutError" in result.stderr)
    for _ in range(100):  # a signal takes a moment to arrive
        try:
            if psutil.Process(int(result.stdout)).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("the child of the program is still running")


def test_long_output_keeps_its_head_and_tail():
    result = run_python("print('start', 'x' * 100_000, 'end')", max_output=20)
    assert result.stdout == "start xxxx\n... output cut ...\nxxxxx end\n"


def test_an_endless_flood_is_ended():
    code = "import sys\nwhile True: print('x' * 9999); print('y' * 9999, file=sys.stderr)"
    result = run_python(code, max_output=100)
    assert not result.ok
    assert len(result.stdout) < 150 and len(result.stderr) < 200


def test_nothing_is_inherited(monkeypatch):
    monkeypatch.setenv("DUMMY_SECRET", "1")
    assert run_python("open('left', 'w').close()").ok
    result = run_python("import os\nos.listdir(), os.environ.get('DUMMY_SECRET')")
    assert result.stdout == "([], None)\n"


def test_waiting_in_the_queue_is_not_charged():
    with Sandbox(workers=1, timeout=1.5) as sandbox:
        futures = [sandbox.submit(f"import time\ntime.sleep(0.25)\n{i}") for i in range(8)]
        assert [future.result().stdout for future in futures] == [f"{i}\n" for i in range(8)]
        assert sandbox.run("while True: pass", timeout=0.2).timed_out
