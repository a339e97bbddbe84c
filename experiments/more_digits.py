"""Put a large number into a solved word problem, and run its program again for the new answer.

    How many eggs are 3 dozen?          print(3 * 12)          36
    How many eggs are 5130874 dozen?    print(5130874 * 12)    61570488

GSM8K's numbers are small, so its trajectories never show how to copy a long, negative or fractional
output. GSM-Hard was made from GSM8K's test problems in this same way.
"""

import random
import re
from typing import Any

from nanotir.chat import call_message
from nanotir.sandbox import Sandbox

_WHOLE_NUMBER = re.compile(r"(?<![\w.,/])\d+(?![\w%/]|[.,]\d)")  # not in 1.5, 1,000, 5% or 3/4
_OUTPUT = re.compile(r"-?\d+(\.\d+)?")


def with_large_number(
    row: dict[str, Any], sandbox: Sandbox, rng: random.Random
) -> dict[str, Any] | None:
    """Return a one-call trajectory with one random number made large, or None if that fails."""
    if [message["role"] for message in row["messages"]] != [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]:
        return None
    user, call, tool, _reply = row["messages"]
    question, code = user["content"], call["tool_calls"][0]["function"]["arguments"]["code"]

    # A number that occurs twice may mean two things, such as 7 pears and the 7 days of a week.
    asked = _WHOLE_NUMBER.findall(question)
    used = re.findall(r"(?<![\w.])\d+(?![\w.])", re.sub(r"#.*", "", code))
    candidates = [number for number in asked if asked.count(number) == used.count(number) == 1]
    if not candidates:
        return None
    small = re.compile(rf"(?<![\w.])(?<!\d,){rng.choice(candidates)}(?!\w|[.,]\d)")
    large = str(rng.randrange(10**5, 10**7))
    if len(small.findall(question)) > 1:  # it is also in a percentage or a fraction
        return None

    code = small.sub(large, code)
    output = sandbox.run(code).stdout.strip()
    if not _OUTPUT.fullmatch(output) or output == tool["content"].strip():
        return None
    answer = output.removesuffix(".0")
    messages = [
        {"role": "user", "content": small.sub(large, question)},
        call_message("", code),
        {"role": "tool", "content": output},
        {"role": "assistant", "content": f"The answer is \\boxed{{{answer}}}."},
    ]
    return {"messages": messages, "answer": answer}
