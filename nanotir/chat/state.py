"""Find a conversation whose calls share variables, as a notebook's cells do. Ours never can."""

import ast
import builtins
from collections.abc import Sequence
from itertools import pairwise

from nanotir.chat.messages import PYTHON, Message, checked_arguments


def check_stateless(messages: Sequence[Message]) -> None:
    """Raise a ValueError if a call relies on a name that only an earlier call defines.

    Each of our calls runs in a new process, so SFT on such a trajectory would teach a habit that
    fails in RL. A call whose output is a NameError shows the true behaviour, and is allowed.
    """
    calls = []
    for message, output in pairwise(messages):
        for call in message.get("tool_calls") or ():
            if call["function"].get("name") == PYTHON:
                calls.append((call["function"].get("arguments"), output["content"]))
    if len(calls) < 2:
        return
    defined_earlier: set[str] = set()
    for arguments, printed in calls:
        defined, used = _names(checked_arguments(PYTHON, arguments)["code"])
        # After `from x import *` we cannot know what is defined.
        has_star_import = "*" in defined
        from_earlier = (used - defined) & defined_earlier
        if from_earlier and not has_star_import and "NameError" not in printed:
            raise ValueError("a call uses an earlier call's variables, which the sandbox forgets")
        defined_earlier |= defined


def _names(code: str) -> tuple[set[str], set[str]]:
    """Return the names that the code defines, and those that it uses, apart from the built-ins.

    Both sets are empty if the code does not parse.
    """
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError):
        return set(), set()
    # `x += 1` stores to x, and still needs an x from before.
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    defined: set[str] = set()
    used: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store) and node not in updated:
                defined.add(node.id)
            else:
                used.add(node.id)
        elif isinstance(node, ast.alias):
            defined.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.arg):
            defined.add(node.arg)
        elif isinstance(getattr(node, "name", None), str):  # def, class, except ... as
            defined.add(vars(node)["name"])
    return defined, used - set(dir(builtins))
