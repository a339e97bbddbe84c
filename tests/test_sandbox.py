"""sandbox.py: running programs, and their output and limits."""

import doctest
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest
from helpers import ROOT

from nanotir import sandbox as sandbox_module
from nanotir.sandbox import Sandbox, run_python


def test_the_examples_in_the_docstring():
    failed, attempted = doctest.testmod(sandbox_module)
    assert attempted and not failed


@pytest.mark.parametrize("module", ["sandbox", "nanotir.sandbox"])
def test_it_works_alone_in_a_bare_python_from_a_script_with_no_main_guard(tmp_path, module):
    venv.create(tmp_path / "venv", symlinks=True)
    if module == "sandbox":  # copied into a project, with its folder
        shutil.copy(ROOT / "sandbox.py", tmp_path)
        shutil.copytree(ROOT / "nanotir/isolation", tmp_path / "nanotir/isolation")
        (tmp_path / "answers.jsonl").touch()
        answers = tmp_path / "answers.jsonl"
    else:  # installed
        (site_packages,) = tmp_path.glob("venv/lib/*/site-packages")
        shutil.copytree(ROOT / "nanotir", site_packages / "nanotir")
        answers = site_packages / "nanotir/samples/test.jsonl"
    assert answers.exists()
    read_answers = f"open({str(answers)!r})"
    (tmp_path / "script.py").write_text(
        f"from {module} import protections, run_python\n"
        "print(run_python('6 * 7').stdout, end='')\n"
        "if protections()['disk']:  # with namespaces, the answers are hidden\n"
        f"    assert 'FileNotFoundError' in run_python({read_answers!r}).stderr\n"
    )
    command = [tmp_path / "venv/bin/python", "script.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "42\n"


@pytest.mark.parametrize(
    "code, stdout",
    [
        ("x = 6\nx * 7", "42\n"),
        ("print(1)", "1\n"),
        ("x = 1", ""),
        ("x: int = 1\n__annotations__", "{'x': <class 'int'>}\n"),
        ("", ""),
        ("for i in range(2):\n    print(i)", "0\n1\n"),
        ("if __name__ == '__main__': print('é')", "é\n"),
        ("import os\n_ = os.write(1, b'\\xff')", "\ufffd"),
        ("import numpy, sympy\nsympy.sqrt(int(numpy.sum([4, 5])))", "3\n"),
        ("print(1)\nexit()", "1\n"),
        ("import threading\n_ = threading.Timer(0.05, print, [1]).start()", "1\n"),
        ("import atexit\n_ = atexit.register(print, 1)", "1\n"),
        ("out = open(1, 'w')\n_ = out.write('1')", "1"),
        ("import pickle\nclass A: pass\ntype(pickle.loads(pickle.dumps(A()))).__name__", "'A'\n"),
        ("open('f', 'w').write('1')\nopen('f').read()", "'1'\n"),
        ("import sys, subprocess\n_ = subprocess.run([sys.executable, '-c', 'print(1)'])", "1\n"),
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


def test_a_timeout_keeps_what_was_printed():
    result = run_python("print('before')\nwhile True: pass", timeout=0.5)
    assert (result.ok, result.timed_out, result.stdout) == (False, True, "before\n")


@pytest.mark.parametrize(
    "ending", ["", "1 / 0", "os._exit(0)", "os.abort()", "os.kill(os.getpid(), 9)", "sum(count())"]
)
def test_many_lines_are_all_kept_however_the_program_ends(ending):
    code = "import os\nfrom itertools import count\n"
    code += f"for i in range(20_000): print(i, flush=i == 5000)\n{ending}"
    result = run_python(code, timeout=1 if "count" in ending else 20, max_output=10**6)
    assert result.stdout.split() == [str(i) for i in range(20_000)]


def test_lines_keep_their_place_among_those_of_other_processes():
    code = """import os, sys
for i in range(2000): print(i)
if not os.fork():
    for i in range(2000, 4000): print(i)
    os._exit(0)
os.wait()
sys.stdout.buffer.write(b"4000 ")
print(4001, flush=True)
os.system("echo 4002")
print(4003)"""
    assert run_python(code, max_output=10**6).stdout.split() == [str(i) for i in range(4004)]


def test_scipy_runs_and_is_imported_ahead():
    code = "import sys\nprint('scipy.stats' in sys.modules)\nfrom scipy import stats\n"
    assert run_python(code + "print(stats.norm.cdf(0))").stdout == "True\n0.5\n"


def test_a_python_under_tmp_on_a_machine_with_many_cores():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        venv.create(folder, symlinks=True)
        (site_packages,) = Path(folder).glob("lib/*/site-packages")
        (site_packages / "cores.pth").write_text("import os; os.cpu_count = lambda: 256")
        (site_packages / "library.py").write_text("x = -42")
        code = "import library, multiprocessing\nmultiprocessing.Pool().map(abs, [library.x])"
        script = f"import sandbox; print(sandbox.run_python({code!r}).stdout, end='')"
        command = [f"{folder}/bin/python", "-Bc", script]
        assert subprocess.check_output(command, cwd=ROOT, text=True) == "[42]\n"


def test_an_error_shows_the_calls_that_led_to_it():
    result = run_python("def f(n):\n    return f(n - 1) if n else 1 / n\nf(50)")
    assert result.stderr.splitlines()[:-1] == [
        "Line 3: f(50)",
        "Line 2: return f(n - 1) if n else 1 / n",
    ]


@pytest.mark.parametrize("code", ["from sympy import nope", "import numpy\nnumpy.mean([])\n1 +'a'"])
def test_no_message_holds_a_path_of_the_host(code):
    result = run_python(code)
    assert not result.ok and "packages" not in result.stderr and sys.prefix not in result.stderr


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


def test_long_output_keeps_its_head_and_tail():
    result = run_python("print('start', 'x' * 100_000, 'end')", max_output=20)
    assert result.stdout == "start xxxx\n... output cut ...\nxxxxx end\n"


def test_an_endless_flood_is_ended():
    code = "import sys\nwhile True: print('x' * 9999); print('y' * 9999, file=sys.stderr)"
    result = run_python(code, max_output=100)
    assert not result.ok and "printed more than 64 MB" in result.stderr
    assert len(result.stdout) < 150 and len(result.stderr) < 200


def test_nothing_is_inherited(monkeypatch):
    monkeypatch.setenv("DUMMY_SECRET", "1")
    assert run_python("open('left', 'w').close()").ok
    result = run_python("import os\nos.listdir(), os.environ.get('DUMMY_SECRET')")
    assert result.stdout == "([], None)\n"


def test_no_state_and_no_random_seed_reaches_the_next_call():
    code = """import random, numpy, sympy
print(random.random(), numpy.random.rand(), sympy.randprime(1, 10**12), hasattr(sympy, 'mark'))
sympy.mark = random.seed(0), numpy.random.seed(0), sympy.core.random.seed(0)"""
    columns = zip(*(run_python(code).stdout.split() for _ in range(3)), strict=True)
    assert [len(set(column)) for column in columns] == [3, 3, 3, 1]


def test_calls_run_at_the_same_time():
    code = "import time\nstart = time.time()\ntime.sleep(1)\nprint(start, time.time())"
    with Sandbox(workers=8) as sandbox:
        futures = [sandbox.submit(code) for _ in range(8)]
        starts, ends = zip(*(map(float, f.result().stdout.split()) for f in futures), strict=True)
    assert max(starts) < min(ends)


def test_waiting_in_the_queue_is_not_charged():
    with Sandbox(workers=1, timeout=1.5) as sandbox:
        futures = [sandbox.submit(f"import time\ntime.sleep(0.25)\n{i}") for i in range(8)]
        assert [future.result().stdout for future in futures] == [f"{i}\n" for i in range(8)]
        assert sandbox.run("while True: pass", timeout=0.2).timed_out
