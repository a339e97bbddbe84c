"""Describe what the user docs show as plain data, and write that of a release to a file.

    python tests/released/interface.py CHECKOUT

CHECKOUT is a clone at a7ad0ee.
"""

import dataclasses
import importlib
import inspect
import json
import operator
import re
import sys
import typing
from pathlib import Path

SNAPSHOT = Path(__file__).resolve().with_name("interface.json")

# The names in the user docs, by module. A class stands for its constructor and any fields.
DOCUMENTED = {
    "train": "train backward make_row",
    "rl.models": "Models",
    "recipes": "get_recipe Config.prompting",
    "rollout": "Agent rollout Episode Episode.turns ToolCall",
    "chat": "Chat Chat.prompt Chat.decode Chat.pieces",
    "sampler": "TransformersSampler TransformersSampler.load_weights",
    "sandbox": "Sandbox Sandbox.run Sandbox.submit Result run_python protections",
    "reward": "grade is_correct outcome_reward episode_reward",
    "graders": "is_readable passes_tests",
    "grpo_tcr": "group_advantages policy_loss",
    "data": "Problem load_problems load_trajectories",
    "tools": "load_tools Toolbox.submit",
    "packing": "padded",
    "policy": "Policy LoraPolicy",
}

# Values for the flags whose default suggests no other.
EXAMPLES = {
    "recipe": ["smoke"],
    "eval_problems": ["a.jsonl b.jsonl"],
    "columns": ["question=Task answer=Result"],
    "group_accuracy": ["0.1 0.9"],
    "tools": ["shop.py:price"],
    "environment": ["orders.py:Orders"],
    "question_templates": ["math={question}"],
    "tool_text": ["Runs. Code."],
    "adam_betas": ["0.5 0.6"],
    "card_gb": ["16 --dry-run"],
    "trackers": ["tensorboard wandb"],
}


def plain(value, root):
    """Return `value` as JSON data, with paths relative to the checkout at `root`."""
    text = json.dumps(value, default=lambda other: getattr(other, "__name__", repr(other)))
    return json.loads(text.replace(f"{root}/", ""))


def parameters(function, root):
    """Return a function's parameters in order, each as `name` or `name=default`, by kind."""
    by_kind = {}
    for parameter in inspect.signature(function).parameters.values():
        text = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            text = "any"  # no caller can use this one's name
        elif parameter.default is not parameter.empty:
            text += f"={plain(parameter.default, root)!r}"
        by_kind.setdefault(parameter.kind.name.lower(), []).append(text)
    return by_kind


def describe(module, name, root):
    """Describe what a caller can rely on in a module's function, class or method."""
    value = operator.attrgetter(name)(module)
    described = parameters(value, root)
    if dataclasses.is_dataclass(value):
        described["fields"] = [field.name for field in dataclasses.fields(value)]
    return described


def example_flags(field):
    """Return command lines that show each form of a setting's flag."""
    flag = field.name.replace("_", "-")
    if field.type is bool:
        return [f"--{flag}", f"--no-{flag}"]

    types = [field.type, *typing.get_args(field.type)]
    literals = [kind for kind in types if typing.get_origin(kind) is typing.Literal]
    if field.name in EXAMPLES:
        values = EXAMPLES[field.name]
    elif literals:
        values = typing.get_args(literals[0])
    elif int in types:
        values = [(field.default or 1) + 1]
    elif float in types:
        values = [(field.default or 1) / 2]
    else:
        values = ["text"]
    if type(None) in types:
        values = [*values, None]
    return [f"--{flag} {value}" for value in values]


def snapshot(root):
    sys.path.insert(0, str(root))
    from nanotir.flags import parse_config

    from nanotir.recipes import RECIPES, Config

    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("docs/*.ipynb")]
    shown = set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))
    modules = {}
    for module_name, names in DOCUMENTED.items():
        module = importlib.import_module(f"nanotir.{module_name}")
        assert module.__file__.startswith(str(root))
        modules[module_name] = {name: describe(module, name, root) for name in names.split()}
        for described in modules[module_name].values():  # a keyword that no doc shows is not pinned
            keywords = described.get("keyword_only", [])
            keywords[:] = [text for text in keywords if text.partition("=")[0] in shown]

    settings = {}
    for field in dataclasses.fields(Config):
        for line in example_flags(field):
            value = getattr(parse_config(line.split()), field.name)
            settings[line] = {field.name: plain(value, root)}

    # Each recipe is stored as its difference from the defaults.
    defaults = plain(dataclasses.asdict(Config()), root)
    recipes = {}
    for name in RECIPES:
        for size in ("", " --size gpu", " --size demo", " --size smoke"):
            line = f"--recipe {name}{size}"
            values = plain(dataclasses.asdict(parse_config(line.split())), root)
            recipes[line] = {key: value for key, value in values.items() if value != defaults[key]}

    return {"modules": modules, "settings": settings, "defaults": defaults, "recipes": recipes}


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    SNAPSHOT.write_text(json.dumps(snapshot(Path(sys.argv[1]).resolve()), indent=1) + "\n")
