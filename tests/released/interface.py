"""Describe nanotir's public interface as plain data, and write that of the release to a file.

python tests/released/interface.py CHECKOUT
"""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import sys
import typing
from pathlib import Path

SNAPSHOT = Path(__file__).resolve().with_name("interface.json")

# Values for the flags whose default suggests no other.
EXAMPLES = {
    "recipe": ["smoke"],
    "eval_problems": ["a.jsonl b.jsonl"],
    "columns": ["question=Task answer=Result"],
    "group_accuracy": ["0.1 0.9"],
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


def members(cls, root):
    """Describe the public methods and attributes that a class has from the project's own code."""
    names = set()
    for base in cls.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        if file.startswith(f"{root}/") and "site-packages" not in file:
            names |= set(vars(base))
            names |= set(re.findall(r"\bself\.(\w+)", inspect.getsource(base)))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}

    described = {}
    for name in sorted(names):
        member = getattr(cls, name, None)
        if name in ("__enter__", "__exit__"):
            described[name] = {"kind": "with"}
        elif name.startswith("_"):
            continue
        elif inspect.isroutine(member):
            described[name] = {"kind": "method", "parameters": parameters(member, root)}
        else:
            described[name] = {"kind": "attribute"}
    return described


def describe(value, root):
    """Describe what a caller can rely on in a module's function, class, alias or constant."""
    if typing.get_origin(value) is typing.Literal:
        return {"kind": "choices", "value": sorted(typing.get_args(value))}
    if typing.get_origin(value) or typing.is_typeddict(value):
        return {"kind": "alias"}
    if inspect.isclass(value):
        described = {"kind": "class", "parameters": parameters(value, root)}
        if dataclasses.is_dataclass(value):
            described["fields"] = [field.name for field in dataclasses.fields(value)]
            described["frozen"] = value.__dataclass_params__.frozen
        return described | {"members": members(value, root)}
    if callable(value):
        return {"kind": "function", "parameters": parameters(value, root)}
    if isinstance(value, dict):
        return {"kind": "dict"}  # RECIPES, whose values are described on their own
    return {"kind": "constant", "value": plain(value, root)}


def defined_names(file):
    """Return the public names that a file defines itself, leaving out those that it imports."""
    names = []
    for statement in ast.parse(file.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.append(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = getattr(statement, "targets", None) or [statement.target]
            for target in targets:
                names += [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
    return [name for name in names if not name.startswith("_")]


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
        values = [field.default / 2 or 0.5]
    else:
        values = ["text"]
    if type(None) in types:
        values = [*values, None]
    return [f"--{flag} {value}" for value in values]


def snapshot(root):
    sys.path.insert(0, str(root))
    from recipes import RECIPES, Config, parse_config

    modules = {}
    for file in sorted(root.glob("[a-z]*.py")):
        module = importlib.import_module(file.stem)
        assert module.__file__ == str(file)
        names = defined_names(file)
        modules[file.stem] = {name: describe(getattr(module, name), root) for name in names}

    settings = {}
    for field in dataclasses.fields(Config):
        for line in example_flags(field):
            value = getattr(parse_config(line.split()), field.name)
            settings[line] = {field.name: plain(value, root)}

    # Each recipe is stored as its difference from the defaults.
    defaults = plain(dataclasses.asdict(Config()), root)
    recipes = {}
    for name in RECIPES:
        for size in ("", " --size demo", " --size smoke"):
            line = f"--recipe {name}{size}"
            values = plain(dataclasses.asdict(parse_config(line.split())), root)
            recipes[line] = {key: value for key, value in values.items() if value != defaults[key]}

    return {"modules": modules, "settings": settings, "defaults": defaults, "recipes": recipes}


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    SNAPSHOT.write_text(json.dumps(snapshot(Path(sys.argv[1]).resolve()), indent=1) + "\n")
