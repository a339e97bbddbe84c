"""How fast is the sandbox, and does it leak?

python experiments/sandbox_load.py speed    calls a second, against a fresh `python -c`
python experiments/sandbox_load.py cpu      CPU seconds to print much and to use scipy, likewise
python experiments/sandbox_load.py soak     20,000 mixed calls; exits with 1 if anything grows
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from nanotir.sandbox import Sandbox  # noqa: E402

PLAIN = "print(sum(range(1000)))"
SYMPY = "import sympy\nx = sympy.Symbol('x')\nprint(sympy.factor(x**2 - 1))"
HEAVY = {
    "200,000 numbers": "for i in range(200_000): print(i)",
    "200,000 lines of three words": "for i in range(200_000): print('line', i, i * i)",
    "200,000 flushed lines": "for i in range(200_000): print(i, flush=True)",
    "scipy": "from scipy import optimize, stats\noptimize.brentq(stats.norm.ppf, 0.1, 0.9)",
}
MIX = {  # code: its weight, and what it must print or report
    PLAIN: (600, "499500"),
    SYMPY: (50, "(x - 1)*(x + 1)"),
    "import numpy\nprint(numpy.ones(10**5).sum())": (50, "100000.0"),
    "1 / 0": (100, "ZeroDivisionError"),
    "input()": (30, "EOFError"),
    "print(open('f', 'w').write('x' * 10**5))": (60, "100000"),
    "print('x' * 10**6)": (30, "output cut"),
    "import os\nfor i in range(2000): print(i)\nos._exit(0)": (30, "1999"),
    "bytes(1 << 32)": (30, "MemoryError"),
    "import os\nos.abort()": (20, "Aborted"),
    "import os, time\nif not os.fork(): os.setsid(); time.sleep(60)\nprint('left')": (25, "left"),
    "while True: pass": (5, "TimeoutError"),
}


def fresh(code: str) -> str:
    """Run the code in a new interpreter, and return what it prints."""
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


def rate(run: Callable[[str], str], code: str, workers: int) -> float:
    """Return the calls a second that `workers` threads make in two seconds."""
    _, expected = MIX[code]

    def loop(_thread: int) -> float:
        started = time.perf_counter()
        calls = 0
        while True:
            seconds = time.perf_counter() - started
            if seconds >= 2:
                return calls / seconds
            assert run(code).strip() == expected
            calls += 1

    with ThreadPoolExecutor(workers) as pool:
        return sum(pool.map(loop, range(workers)))


def speed(sandbox: Sandbox, workers: int) -> None:
    """Print the calls a second of the sandbox and of fresh interpreters, which take turns."""

    def sandboxed(code: str) -> str:
        return sandbox.run(code).stdout

    for name, code in (("plain", PLAIN), ("sympy", SYMPY)):
        rounds = [(rate(sandboxed, code, workers), rate(fresh, code, workers)) for _ in range(8)]
        rounds = rounds[1:]  # the first only warms up
        ours = median(sandbox_rate for sandbox_rate, _ in rounds)
        theirs = median(fresh_rate for _, fresh_rate in rounds)
        ratios = [sandbox_rate / fresh_rate for sandbox_rate, fresh_rate in rounds]
        print(
            f"{name}: sandbox {ours:.0f}/s, fresh {theirs:.1f}/s, {ours / theirs:.1f} times "
            f"(rounds: {min(ratios):.1f} to {max(ratios):.1f})"
        )


def cpu(sandbox: Sandbox) -> None:
    """Print the CPU seconds that each heavy program takes, in the sandbox and in plain Python."""
    for name, body in HEAVY.items():
        code = (
            f"import sys, time\nstart = time.process_time()\n{body}\nsys.stdout.flush()\n"
            "print(time.process_time() - start, file=sys.stderr)"
        )
        ours = []
        theirs = []
        for _ in range(5):
            ours.append(float(sandbox.run(code).stderr))
            command = [sys.executable, "-E", "-c", code]  # -E ignores PYTHONUNBUFFERED
            theirs.append(float(subprocess.run(command, capture_output=True).stderr))
        print(f"{name}: sandbox {median(ours):.3f} s, plain {median(theirs):.3f} s")


def held() -> dict[str, int]:
    """Count what this process and its descendants hold."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "processes": len(family),
        "descriptors": sum(process.num_fds() for process in family),
        "temp files": len(list(Path(tempfile.gettempdir()).rglob("*"))),
        "MB": sum(process.memory_info().rss for process in family) >> 20,
    }


def soak(sandbox: Sandbox, workers: int) -> None:
    """Make 20,000 mixed calls. Exit with an error if anything grows or a result is wrong."""
    for code in ("", "import numpy"):  # start every worker before the first count
        wait([sandbox.submit(f"{code}\nimport time; time.sleep(3)") for _ in range(workers)])

    rng = random.Random(0)
    weights = [weight for weight, _ in MIX.values()]
    counts = []
    surprises: Counter[str] = Counter()
    for done in range(2000, 20001, 2000):
        codes = rng.choices(list(MIX), weights, k=2000)
        for start in range(0, len(codes), 100):
            surprises.update(_surprising(sandbox, codes[start : start + 100]))
        counts.append(held())
        print(f"{done:6d} calls: {counts[-1]}, {surprises.total()} unexpected results", flush=True)

    first = counts[0]
    last = counts[-1]
    slack = {"MB": 2}
    grown = [name for name in first if last[name] > first[name] + slack.get(name, 0)]
    if grown or surprises:
        sys.exit(f"grown: {grown}; unexpected: {surprises}")


def _surprising(sandbox: Sandbox, codes: list[str]) -> list[str]:
    """Run the programs side by side, and return those that did not print what they must."""
    calls = []
    for code in codes:
        timeout = 0.1 if "while" in code else 10
        calls.append(sandbox.submit(code, timeout=timeout))
    surprising = []
    for code, call in zip(codes, calls, strict=True):
        _, expected = MIX[code]
        result = call.result()
        if expected not in result.stdout + result.stderr:
            surprising.append(code)
    return surprising


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "cpu", "soak"])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder  # so that `held` counts only the sandbox's files
        with Sandbox(args.workers) as sandbox:
            print(f"{args.workers} workers; protections: {sandbox.protections()}")
            if args.what == "speed":
                speed(sandbox, args.workers)
            elif args.what == "cpu":
                cpu(sandbox)
            else:
                soak(sandbox, args.workers)


if __name__ == "__main__":
    main()
