"""Turn ReFT's solution programs into trajectories: one call, its real output, and a boxed answer.

def solution():                           eggs = 3 * 12
    "How many eggs are 3 dozen?"    ->    result = eggs       36       The answer is \\boxed{36}.
    eggs = 3 * 12                         print(result)
    result = eggs
    return result
"""

import ast
from typing import Any

from nanotir.chat import call_message
from nanotir.console import report_selection
from nanotir.data import Problem, load_problems
from nanotir.graders import is_correct
from nanotir.readers.overlap import question_key
from nanotir.sandbox import Sandbox


def read_programs(sources: list[str]) -> dict[str, str]:
    """Return the program of each problem that has one, by the key of its question."""
    rows: list[dict[str, Any]] = []
    for source in sources:
        load_problems(source, skip_bad_rows=True, on_row=rows.append)
    solved = [row for row in rows if str(row.get("answer_cot")).startswith("def solution():")]
    return {question_key(row["question"]): row["answer_cot"] for row in solved}


def as_script(program: str) -> str:
    """Return the function's body, with a print for its return. Its docstring is the question."""
    function: Any = ast.parse(program).body[0]
    _docstring, *steps, last = function.body
    return "\n".join([*map(ast.unparse, steps), f"print({ast.unparse(last.value)})"])


def run_programs(problems: list[Problem], programs: dict[str, str]) -> list[dict[str, Any]]:
    """Return a trajectory for each problem whose program prints the right answer."""
    trajectories = []
    with Sandbox() as sandbox:
        for problem in problems:
            program = programs.get(question_key(problem.question))
            if program is None:
                continue
            code = as_script(program)
            output = sandbox.run(code).stdout.strip()
            reply = f"The answer is \\boxed{{{output}}}."
            if is_correct(reply, problem.answer):
                messages = [
                    {"role": "user", "content": problem.question},
                    call_message("", code),
                    {"role": "tool", "content": output},
                    {"role": "assistant", "content": reply},
                ]
                trajectories.append({"messages": messages, "answer": problem.answer})
    dropped = {"no program, or a wrong output": len(problems) - len(trajectories)}
    report_selection("Problems for SFT", len(trajectories), dropped)
    return trajectories
