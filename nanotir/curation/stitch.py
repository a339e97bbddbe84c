"""`curate.py stitch`: splice tool calls into a solution that was written without a tool.

    She sold 48 / 2 = 24 clips.   ->   She sold 48 / 2 =  [print(48 / 2)]  [24.0]  24 clips.

This is the baseline that DemyAgent beats. Such a writer never chose to call, never read an output
and never met an error, so a student cannot learn any of that. ReTool's authors had a model rewrite
the steps; here a rule finds the arithmetic. The outputs are real.
"""

import argparse
import math
import re
from typing import Any

from tqdm import tqdm

from nanotir.chat import call_message
from nanotir.console import report_selection
from nanotir.curation.inputs import as_row, right_trajectories
from nanotir.curation.sweep import write_rows
from nanotir.recipes import Config
from nanotir.sandbox import Sandbox

_Message = dict[str, Any]

_NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"  # 1,000 or 12.5 or .5
_DOLLAR = r"\\?\$?"  # $ or \$ or nothing
_TERM = rf"\(*{_DOLLAR}{_NUMBER}\)*"  # 3 or ($3 or 3))
_OPERATOR = r" ?(?:[-+*/×÷]|\\times|\\cdot|\\div| x(?= )) ?"
_EXPRESSION = rf"{_TERM}(?:{_OPERATOR}{_TERM}){{1,20}}"  # 3 \times (1,000 + 2)

# GSM8K marks its arithmetic, as in "48/2 = <<48/2=24>>24".
_MARKED = r"<<(?P<marked>[-+*/().\d ]+)=[^<>]*>>"

# Other text has only "48/2 = 24". Such a match must not begin inside a longer expression, as
# "3 * 2" would in "2x + 3 * 2". And where a mark follows, the mark is used instead.
_NOT_MID_EXPRESSION = r"(?<![\w.,^/*+)}-])(?<![-+*/] )"
_NO_MARK_FOLLOWS = r"(?!\$?<<)"
_WRITTEN = rf"{_NOT_MID_EXPRESSION}(?P<written>{_EXPRESSION}) ?= ?{_NO_MARK_FOLLOWS}"

# The result is only looked ahead at, so a match ends just before it. The call goes there.
_RESULT = rf"(?={_DOLLAR}(?P<result>-?{_NUMBER}))"
_CALCULATION = re.compile(rf"(?:{_MARKED}|{_WRITTEN}){_RESULT}")


def stitch_file(args: argparse.Namespace, cfg: Config) -> None:
    """Splice calls into each correct solution of --trajectories, and write those that got one."""
    trajectories, dropped = right_trajectories(args.trajectories, args.limit, cfg)
    rows = []
    with Sandbox(1, cfg.tool_timeout) as sandbox:
        for trajectory in tqdm(trajectories, leave=False, delay=2):
            *earlier, reply = trajectory.messages
            if any(message["role"] == "tool" for message in earlier):
                dropped["it has calls already"] += 1
                continue
            stitched = stitch(reply["content"], sandbox, cfg.max_calls)
            if len(stitched) == 1:  # The reply is still in one piece.
                dropped["no arithmetic that Python confirms"] += 1
                continue
            rows.append(as_row(trajectory) | {"messages": earlier + stitched})
    report_selection(f"Solutions in {args.trajectories}", len(rows), dropped)
    write_rows(args.out, rows)


def stitch(reply: str, sandbox: Sandbox, max_calls: int) -> list[_Message]:
    """Split a reply into messages, with a call and its output before each calculated result.

    A calculation becomes a call only if Python gets the result that the text states.
    """
    messages: list[_Message] = []
    calls = 0
    used_up_to = 0  # The reply before this position is in `messages` already.
    for calculation in _CALCULATION.finditer(reply):
        if calls == max_calls:
            break
        expression = calculation["marked"] or calculation["written"]
        code = f"print({_to_python(expression)})"
        result = sandbox.run(code)
        stated = float(calculation["result"].replace(",", ""))
        if not result.ok or not _agrees(result.stdout, stated):
            continue

        prose = _without_marks(reply[used_up_to : calculation.end()]).strip()
        messages.append(call_message(prose, code))
        messages.append({"role": "tool", "content": result.stdout.removesuffix("\n")})
        calls += 1
        used_up_to = calculation.end()
    messages.append({"role": "assistant", "content": _without_marks(reply[used_up_to:])})
    return messages


def _to_python(expression: str) -> str:
    """Rewrite arithmetic as Python: "$1,000 x 2" becomes "1000 * 2"."""
    expression = re.sub(r"\\times|\\cdot|[×x]", "*", expression)
    expression = re.sub(r"\\div|÷", "/", expression)
    expression = re.sub(r"[\\$,]", "", expression)
    return expression.strip()


def _agrees(printed: str, stated: float) -> bool:
    """Say whether Python printed the stated number, up to floating-point error."""
    try:
        return math.isclose(float(printed), stated, abs_tol=1e-9)
    except ValueError:
        return False


def _without_marks(text: str) -> str:
    """Remove GSM8K's marks, such as "<<48/2=24>>"."""
    return re.sub(r"<<[^<>]*>>", "", text)
