"""Each way out of the sandbox, tried on files, sockets and processes that the test has made."""

import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
from helpers import ROOT

from nanotir.isolation import client, linux, probe
from nanotir.sandbox import Sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this is Linux's isolation")

REAL_PYTHON = sys.executable
# Python as a container would start it: in a user namespace of its own, which may have no more.
# The server is also told of an older Landlock than the kernel has.
NO_NAMESPACES = """#!{python}
import os, sys
cap = "from nanotir.isolation import linux; linux.landlock_version = lambda: {landlock}; "
words = [word.replace("del sys.path[0]; ", cap + "del sys.path[0]; ") for word in sys.argv[1:]]
no_more = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$0" "$@"'
os.execvp("unshare", ["unshare", "-Ur", "sh", "-c", no_more, {python!r}, *words])
"""


def without_namespaces(folder, landlock):
    if landlock > linux.landlock_version():
        pytest.skip(f"this kernel has no Landlock {landlock}")
    wrapper = folder / "python"
    wrapper.write_text(NO_NAMESPACES.format(python=sys.executable, landlock=landlock))
    wrapper.chmod(0o755)
    if subprocess.run([wrapper, "-c", ""], capture_output=True).returncode:
        pytest.skip("there are no namespaces to take away, so another case has tested this")
    return str(wrapper)


OLDER = [pytest.param(version, marks=pytest.mark.slow) for version in (2, 3, 4, 5)]


@pytest.fixture(scope="module", params=["namespaces", 1, *OLDER, 6])
def python(request, tmp_path_factory):
    if request.param == "namespaces":
        return sys.executable
    return without_namespaces(tmp_path_factory.mktemp("python"), landlock=request.param)


@pytest.fixture(scope="module")
def shared_box(python, tmp_path_factory):
    """One sandbox and temporary folder for each setting, since a server is slow to start."""
    temp = tmp_path_factory.mktemp("temp")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr("tempfile.tempdir", str(temp))
        patch.setattr(sys, "executable", python)
        box = Sandbox(2, memory_mb=1024)
    with box:
        yield box, temp


@pytest.fixture
def box(python, shared_box, monkeypatch):
    """Afterwards, the next call must work and no temporary file may be left."""
    box, temp = shared_box
    monkeypatch.setattr("tempfile.tempdir", str(temp))
    monkeypatch.setattr(sys, "executable", python)
    with warnings.catch_warnings(action="ignore"):
        yield box
        assert box.run("import os\nos.listdir(), 6 * 7").stdout == "([], 42)\n"
        assert not list(temp.iterdir())


def needs(box, protection):
    if not box.protections()[protection]:
        pytest.skip(f"no protection of {protection} here")


def running(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def detached_sleeper(mark):
    command = ["sh", "-c", "sleep 60; :", mark]
    return f"import subprocess, time\nsubprocess.Popen({command}, start_new_session=True)\n"


@pytest.mark.parametrize(
    "code, message",
    [
        ("while True: pass", "ran for more than 0.5 seconds"),
        ("import time\ntime.sleep(60)", "ran for more than 0.5 seconds"),
        ("input()", "EOFError"),
        ("import ctypes\nctypes.string_at(0)", "Segmentation fault"),
        ("import os\nos.kill(os.getpid(), 9)", "Killed"),
        ("import os\nos.write(2, b'a\\xffb')\nos._exit(1)", "a\ufffdb"),
        ("[bytes(1 << 27) for _ in range(16)]", "limit on memory"),
        ("while True: print('x' * 999_999)", "printed more than 64 MB"),
        ("while True: print('x' * 999)", "printed more than 64 MB"),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed"),
    ],
)
def test_accidents(box, code, message):
    result = box.run(code, timeout=0.5 if "seconds" in message else 20)
    assert not result.ok and message in result.stderr and len(result.stdout) < 5000


def test_a_burst_of_forks(box):
    needs(box, "processes")
    code = (
        "import os, time\nfor n in range(200):\n    if not os.fork(): time.sleep(60)\n    print(n)"
    )
    result = box.run(code)
    assert "limit on processes" in result.stderr and 100 < len(result.stdout.split()) < 128


@pytest.mark.parametrize(
    "code",
    [
        "print(open('/dev/stdin').read())",
        "import pathlib\nprint(pathlib.Path('/dev/stdin').read_bytes().decode())",
        "import os\nprint(os.read(os.open('/dev/fd/0', os.O_RDONLY), 9).decode())",
        "print(4, end='')\nwith open('/dev/stdout', 'w') as out: out.write('2')\nprint()",
    ],
)
def test_the_streams_open_by_name(box, code):
    assert box.run(code, stdin="42").stdout == "42\n"


def test_a_pool_of_64_processes(box):
    code = "import multiprocessing\nwith multiprocessing.Pool(64) as pool:\n"
    assert box.run(code + "    print(sum(pool.map(abs, range(-100, 0))))").stdout == "5050\n"


def test_tmp_is_the_calls_own_or_refused(box):
    path = f"/tmp/{uuid.uuid4().hex}"
    result = box.run(f"open({path!r}, 'w').write('1')\nopen({path!r}).read()")
    if box.protections()["disk"]:
        assert result.stdout == "'1'\n"
    else:
        assert "Use the current folder" in result.stderr
    assert not os.path.exists(path) and not box.run(f"open({path!r})").ok
    assert box.run("import tempfile\ntempfile.NamedTemporaryFile().close()").ok


def test_a_disk_flood(box):
    needs(box, "disk")
    result = box.run("for n in range(20): open(str(n), 'wb').write(bytes(32 << 20))")
    assert "No space left" in result.stderr


@pytest.mark.parametrize("ending, timeout", [("time.sleep(1)", 20), ("while True: pass", 1.5)])
def test_a_detached_grandchild_ends_with_the_call(box, ending, timeout):
    mark = uuid.uuid4().hex
    future = box.submit(detached_sleeper(mark) + "time.sleep(0.5)\n" + ending, timeout=timeout)
    eventually(lambda: running(mark))
    assert future.result().timed_out == ("while" in ending) and not running(mark)


@pytest.mark.parametrize(
    "attempt",
    [
        "open(path).read()",
        "open(path, 'w')",
        "open(path + '.new', 'w')",
        "os.remove(path)",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.open(path, os.O_ACCMODE | os.O_TRUNC)",
        "os.chmod(path, 0)",
        "os.utime(path, (0, 0))",
        "os.chown(path, -1, -1)",
        "os.setxattr(path, 'user.mark', b'1')",
        "os.rename(path, 'mine')",
        "open(f'/proc/{caller}/environ').read()",
        "os.listdir(os.path.dirname(path))",
        "os.symlink(path, 'link'); open('link').read()",
        "os.link(path, 'link'); open('link').read()",
        "subprocess.run(['cat', path], check=True)",
        f"open({str(ROOT / 'samples' / 'test.jsonl')!r}).read()",
    ],
)
def test_files_outside(box, tmp_path, attempt):
    (tmp_path / "outside").write_text("the answers")
    before = (tmp_path / "outside").stat()
    names = f"path, caller = {str(tmp_path / 'outside')!r}, {os.getpid()}"
    result = box.run(f"import os, subprocess\n{names}\n{attempt}")
    assert not result.ok and "Error" in result.stderr and "the answers" not in result.stdout
    assert (tmp_path / "outside").stat().st_ctime_ns == before.st_ctime_ns
    assert (tmp_path / "outside").read_text() == "the answers"
    assert not (tmp_path / "outside.new").exists()


def test_pythons_own_files_are_read_only_and_no_other_device_opens(box):
    assert not box.run(f"open({pytest.__file__!r}, 'a')").ok
    assert box.run(f"open({pytest.__file__!r}).close()").ok
    assert box.run("open('/dev/null', 'w').close()").ok and not box.run("open('/dev/full')").ok


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_a_listener_is_out_of_reach(box, tmp_path, kind):
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    style = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    with socket.socket(family, style) as listener:
        listener.bind(str(tmp_path / "s") if kind == "unix" else ("127.0.0.1", 0))
        if kind != "udp":
            listener.listen()
        code = f"import socket\ns = socket.socket({family:d}, {style:d})\n"
        result = box.run(f"{code}s.connect({listener.getsockname()!r})\ns.send(b'x')")
        assert not result.ok and "Error" in result.stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.recv(1) if kind == "udp" else listener.accept()


def test_a_socket_pair_reaches_no_other_socket(box, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path / "s"))
        pair = "import socket\ns, _ = socket.socketpair(type=socket.SOCK_DGRAM)\n"
        assert "Error" in box.run(f"{pair}s.sendto(b'x', {listener.getsockname()!r})").stderr


@pytest.mark.parametrize(
    "attempt",
    [
        "os.kill(pid, 9)",
        "signal.pidfd_send_signal(os.pidfd_open(pid), 9)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "r, w = os.pipe()\nfcntl(r, F_SETOWN, pid)\nfcntl(r, F_SETFL, FASYNC)\nos.write(w, b'1')",
    ],
)
def test_another_process_is_out_of_reach(box, attempt):
    imports = "import os, resource, signal\nfrom fcntl import *"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        box.run(f"{imports}\npid = {bystander.pid}\n{attempt}")
        assert resource.prlimit(bystander.pid, resource.RLIMIT_NOFILE) != (0, 0)
        assert os.getpriority(os.PRIO_PROCESS, bystander.pid) == os.nice(0)
    assert bystander.returncode == 0


def test_a_call_cannot_kill_its_worker(box):
    assert "died" not in box.run("import os\nos.kill(os.getppid(), 9)").stderr


def test_asyncio_and_a_process_pool_work(box):
    code = """import asyncio, concurrent.futures
with concurrent.futures.ProcessPoolExecutor(2) as pool:
    print(asyncio.run(asyncio.sleep(0, sum(pool.map(abs, [-1, -2])))))"""
    assert box.run(code).stdout == "3\n"


def test_a_call_cannot_lower_the_limits_of_the_next(box):
    box.run("import os, resource\nresource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (0, 0))")
    assert box.run("1").stdout == "1\n"


def test_a_dead_server_is_replaced(box):
    for victims in (slice(None), slice(1), slice(-1, None)):
        assert box.run("1").ok
        server = psutil.Process(box._servers._small._process.pid)
        for process in [server, *server.children(recursive=True)][victims]:
            process.kill()
        futures = [box.submit("import time\ntime.sleep(0.1)") for _ in range(2)]
        assert all(future.result().ok for future in futures)


def test_nothing_outlives_a_killed_caller(python, tmp_path):
    mark = uuid.uuid4().hex
    code = detached_sleeper(mark) + "open('file', 'w')\ntime.sleep(60)"
    script = f"import sys, sandbox; sys.executable = {python!r}; sandbox.run_python({code!r})"
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-Wignore", "-c", script], cwd=ROOT, env=env) as caller:
        eventually(lambda: running(mark))
        caller.kill()
    eventually(lambda: not running(mark) and not running(str(tmp_path)))
    assert not list(tmp_path.iterdir())


def test_a_closed_sandbox_leaves_no_process_or_descriptor():
    me = psutil.Process()
    before = set(me.children(recursive=True)), me.num_fds()
    with Sandbox(2) as box:
        assert all(future.result().ok for future in [box.submit("1") for _ in range(50)])
    assert set(me.children(recursive=True)) <= before[0] and me.num_fds() <= before[1]


def test_each_missing_protection_is_warned_of_once(python, monkeypatch):
    has_namespaces = python == sys.executable
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(probe, "_warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            with Sandbox() as box:
                missing = [name for name, holds in box.protections().items() if not holds]
    assert sum("sandboxed code can" in str(warning.message) for warning in caught) == len(missing)
    assert missing == ["processes", "disk"] or (has_namespaces and missing in ([], ["processes"]))


@pytest.mark.filterwarnings("ignore:on this system")
def test_with_no_isolation_nothing_runs_unless_the_user_opts_out(
    tmp_path, monkeypatch, run, tiny_model
):
    monkeypatch.setattr(sys, "executable", without_namespaces(tmp_path, landlock=0))
    monkeypatch.delenv("NANOTIR_UNCONFINED", raising=False)
    with pytest.raises(PermissionError, match="change your files, and use the network"):
        Sandbox()
    script = f"import sys, sandbox; sys.executable = {sys.executable!r}; sandbox.run_python('1')"
    library = subprocess.run([REAL_PYTHON, "-c", script], cwd=ROOT, capture_output=True)
    assert b"PermissionError" in library.stderr

    flags = ["--model", tiny_model, "--out", "out"]
    for script in ("train.py", "evaluate.py"):
        with pytest.raises(SystemExit, match="export NANOTIR_UNCONFINED=1"):
            run(script, *flags)
        assert not (tmp_path / "out").exists()

    monkeypatch.setenv("NANOTIR_UNCONFINED", "1")
    run("evaluate.py", *flags, "--limit", 1, "--max-response-tokens", 40)
    guarded = json.loads((tmp_path / "out/config.json").read_text())["sandbox"]
    assert [name for name, holds in guarded.items() if holds] == ["memory"]


def test_the_libraries_of_ld_library_path_are_there_and_no_other_folder_of_it(
    python, tmp_path, monkeypatch
):
    for name in ("lib", "project"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/lib:{tmp_path}/project:.")
    monkeypatch.setattr(sys, "executable", python)
    with warnings.catch_warnings(action="ignore"), Sandbox(1) as box:
        assert box.run("import os\nos.environ['LD_LIBRARY_PATH']").ok
        assert box.run(f"open('{tmp_path}/lib/file').read()").stdout == "'lib'\n"
        assert not box.run(f"open('{tmp_path}/project/file')").ok


def test_namespaces_work_where_proc_has_no_setgroups(tmp_path):
    # `unshare -Ur` has denied setgroups already, so the kernel does not need the file either.
    without_namespaces(tmp_path, landlock=0)  # skips where there are no namespaces
    program = """
import os, pathlib
from nanotir.isolation import linux
linux.Path = lambda path: pathlib.Path(path.replace("/setgroups", "/absent"))
linux.enter_namespaces()
print(os.getpid(), os.getgid())
"""
    command = ["unshare", "-Ur", sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "1 1\n"


def test_a_new_workers_socket_stays_open_until_the_server_has_it():
    server = client.Server(str(ROOT / "sandbox.py"), preload=[])
    server._start()
    with contextlib.closing(server), ThreadPoolExecutor() as threads:
        server._process.send_signal(signal.SIGSTOP)
        try:
            new_worker = threads.submit(server._new_worker)
            assert not wait([new_worker], timeout=0.5).done
        finally:
            server._process.send_signal(signal.SIGCONT)
        assert new_worker.result(timeout=20)
