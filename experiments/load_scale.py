"""Does loading grow in step with the file?

    python experiments/load_scale.py

Loads 30,000 and 300,000 problems from each kind of file, each time in a new process. Prints the
best CPU time of three, and how far the peak memory rose.
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet

ROOT = Path(__file__).resolve().parent.parent
MEASURE = """
import re, sys, time, pyarrow.parquet, data
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before, started = peak(), time.process_time()
assert len(data.load_problems(sys.argv[1])) == int(sys.argv[2])
print(time.process_time() - started, (peak() - before) / 1024)
"""


def write(file: Path, count: int) -> None:
    """Write `count` problems, in the format that the file's suffix names."""
    story = "A shop sells {} boxes of pens a day, and each box holds twelve pens. " * 3
    rows = [{"question": story.format(n, n, n) + "How many?", "answer": n} for n in range(count)]
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        return
    with open(file, "w", newline="") as stream:
        if file.suffix == ".csv":
            writer = csv.writer(stream)
            writer.writerow(rows[0].keys())
            writer.writerows(row.values() for row in rows)
        elif file.suffix == ".json":
            json.dump(rows, stream)
        else:
            stream.writelines(json.dumps(row) + "\n" for row in rows)


def measure(file: Path, count: int) -> list[float]:
    """Return the CPU seconds and the megabytes of the fastest of three loads."""
    write(file, count)
    command = [sys.executable, "-c", MEASURE, str(file), str(count)]
    runs = []
    for _ in range(3):
        seconds, megabytes = subprocess.check_output(command, cwd=ROOT).split()
        runs.append([float(seconds), float(megabytes)])
    return min(runs)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("jsonl", "json", "csv", "parquet"):
            file = Path(folder, f"p.{suffix}")
            small = measure(file, 30_000)
            large = measure(file, 300_000)
            cells = [
                f"{few:.1f} -> {many:.1f} {unit} ({many / few:.1f} times)"
                for few, many, unit in zip(small, large, ("s", "MB"), strict=True)
            ]
            print(f"{suffix:8}", "   ".join(cells))


if __name__ == "__main__":
    main()
