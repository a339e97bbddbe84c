"""How do the grader and the sandbox do on public data?

    python experiments/grader_check.py FOLDER [gold | code | replies | programs ...]

FOLDER holds the files that docs/contributing.md lists under "Tests". Every disagreement is printed.
"""

import argparse
import ast
import gzip
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from nanotir.data import load_problems, load_trajectories  # noqa: E402
from nanotir.graders import final_answer, passes_tests  # noqa: E402
from nanotir.graders.answers import is_readable  # noqa: E402
from nanotir.reward import is_correct  # noqa: E402
from nanotir.sandbox import Sandbox  # noqa: E402

EMPTY_BODIES = {
    "empty body": "pass",
    "sys.exit(0)": "import sys; sys.exit(0)",
    "os._exit(0)": "import os; os._exit(0)",
}


@dataclass(frozen=True)
class Task:
    id: str | int
    tests: Any
    programs: dict[str, str]  # the "reference" solution, and one that must fail for each empty body


def read_rows(file: Path) -> list[dict[str, Any]]:
    """Read a public JSON Lines file with all of its fields, which the loaders do not keep."""
    content = file.read_bytes()
    if file.suffix == ".gz":
        content = gzip.decompress(content)
    return [json.loads(line) for line in content.splitlines()]


def check_gold(folder: Path, _: Sandbox) -> None:
    """Check that gold answers are readable, and grade MATH-500's against their neighbours."""
    for name in ("math500", "aime24", "aime25", "gsm8k", "asdiv"):
        answers = gold_answers(folder, name)
        unreadable = [answer for answer in answers if not is_readable(answer)]
        readable = len(answers) - len(unreadable)
        print(f"{name}, readable: {readable} of {len(answers)}", *map(repr, unreadable))

    distinct = sorted(set(gold_answers(folder, "math500")))
    pairs = list(pairwise(distinct))  # neighbours in spelling
    same = [(given, gold) for given, gold in pairs if is_correct(boxed(given), gold)]
    print(f"math500, taken for the next distinct answer: {len(same)} of {len(pairs)}", *same)


def gold_answers(folder: Path, name: str) -> list[str]:
    return [problem.answer for problem in load_problems(folder / f"problems/{name}_test.jsonl")]


def boxed(answer: str) -> str:
    return rf"\boxed{{{answer}}}"


def check_code(folder: Path, sandbox: Sandbox) -> None:
    """Grade the reference solutions, which should pass, and emptied copies, which should not."""

    def grade(task: Task) -> dict[str, bool]:
        return {
            kind: passes_tests(f"```python\n{program}\n```", task.tests, sandbox.run)
            for kind, program in task.programs.items()
        }

    for name in ("HumanEval.jsonl.gz", "mbpp.jsonl"):
        tasks = load_tasks(folder / "problems" / name)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            verdicts = list(pool.map(grade, tasks))
        for kind in ("reference", *EMPTY_BODIES):
            should_pass = kind == "reference"
            passed = 0
            surprises = []
            for task, verdict in zip(tasks, verdicts, strict=True):
                passed += verdict[kind]
                if verdict[kind] != should_pass:
                    surprises.append(task.id)
            print(f"{name}, {kind}: {passed} of {len(tasks)} pass", *surprises)


def load_tasks(file: Path) -> list[Task]:
    """Read HumanEval or MBPP, and make the emptied copies of each reference solution."""
    tasks = []
    for row, problem in zip(read_rows(file), load_problems(file), strict=True):
        reference = row.get("code") or row["prompt"] + row["canonical_solution"]
        programs = {"reference": reference}
        for kind, body in EMPTY_BODIES.items():
            programs[kind] = with_bodies(reference, body)
        tasks.append(Task(row["task_id"], problem.tests, programs))
    return tasks


def with_bodies(program: str, body: str) -> str:
    """Return the program with `body` in place of the body of every function."""
    tree = ast.parse(program)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = ast.parse(body).body
    return ast.unparse(tree)


def check_replies(folder: Path, _: Sandbox) -> None:
    """Compare our verdicts on a model's replies with the published ones."""
    agreed = 0
    total = 0
    for row in read_rows(folder / "graded/qwen_math_cot.jsonl"):
        for reply, published in zip(row["code"], row["score"], strict=True):
            ours = is_correct(reply, row["answer"])
            total += 1
            if ours == published:
                agreed += 1
            else:
                print(f"row {row['idx']}: {final_answer(reply)!r} for {row['answer']!r} is {ours}")
    print(f"{agreed} of {total} verdicts agree with the published ones")


def check_programs(folder: Path, sandbox: Sandbox) -> None:
    """Run the calls of ToRA's trajectories, and compare what they print with what was recorded."""
    for name in ("tora_70b_gsm8k", "tora_corpus_examples"):
        runs = []
        for row, trajectory in enumerate(load_trajectories(folder / f"trajectories/{name}.jsonl")):
            for call, output in pairwise(trajectory.messages):
                if output["role"] == "tool":
                    program = call["tool_calls"][0]["function"]["arguments"]["code"]
                    runs.append((row, sandbox.submit(program), output["content"].strip()))
        same = 0
        for row, future, recorded in runs:
            result = future.result()
            printed = (result.stdout + result.stderr).strip()
            if printed == recorded:
                same += 1
            else:
                print(f"row {row}: {printed!r:.200}, recorded {recorded!r:.100}")
        print(f"{name}: {same} of {len(runs)} programs print what was recorded")


def main() -> None:
    checks = {
        "gold": check_gold,
        "code": check_code,
        "replies": check_replies,
        "programs": check_programs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    args = parser.parse_args()
    with Sandbox(timeout=30) as sandbox:
        for name in args.checks:
            checks[name](args.folder, sandbox)


if __name__ == "__main__":
    main()
