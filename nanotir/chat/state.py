"""Find a conversation whose calls share variables, as a notebook's cells do. Ours never can."""

import ast
import builtins
from collections.abc import Sequence
from itertools import pairwise

from nanotir.chat.messages import PYTHON, Message, checked_arguments


def check_stateless(messages: Sequence[Message]) -> None:
    """Refuse a call that got a result with a name which only an earlier call defines."""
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
        needs_earlier = (used - defined) & defined_earlier and "*" not in defined
        if needs_earlier and "NameError" not in printed:
            raise ValueError("a call uses an earlier call's variables, which the sandbox forgets")
        defined_earlier |= defined


def _names(code: str) -> tuple[set[str], set[str]]:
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
            is_definition = isinstance(node.ctx, ast.Store) and node not in updated
            (defined if is_definition else used).add(node.id)
        elif isinstance(node, ast.alias):
            defined.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.arg):
            defined.add(node.arg)
        elif isinstance(getattr(node, "name", None), str):  # def, class, except ... as
            defined.add(vars(node)["name"])
    return defined, used - set(dir(builtins))
