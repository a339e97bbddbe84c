"""The shape of the project: ten scripts, and imports that go downwards."""

import ast
import os
from graphlib import TopologicalSorter

from helpers import ROOT

PACKAGE = ROOT / "nanotir"
LESSON = "train data sft rollout sandbox reward grpo_tcr".split()
SOURCES = [file for file in PACKAGE.rglob("*.py") if "samples" not in file.parts]
# Each part imports only from its own line and from those above it.
LAYERS = [
    "errors stopping stand_in files ranks hardware process_group model_checks packing isolation "
    "graders readers grpo_tcr sandbox data reward chat sampler policy __init__",
    "recipes settings console migration user tools rollout",
    "rl",
    "variants",
    "reporting",
    "curation",
    "run",
    "sft",
    "train evaluate curate report __main__",
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts.split()}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_modules(file):
    """Return the project's modules that a file imports, apart from those for type checking."""
    modules = set(map(module_name, SOURCES))
    tree = ast.parse(file.read_text())
    tree.body = [node for node in tree.body if "if TYPE_CHECKING" not in ast.unparse(node)[:20]]
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 0:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in modules else node.module)
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & modules


def test_the_root_has_ten_scripts_and_the_package_links_to_each():
    scripts = sorted(file.name for file in ROOT.glob("*.py"))
    assert scripts == sorted(f"{name}.py" for name in [*LESSON, "evaluate", "curate", "report"])
    for name in [*scripts, "samples"]:
        assert os.readlink(PACKAGE / name) == f"../{name}"


def test_imports_go_downwards():
    for file in SOURCES:
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imported_modules(file):
            assert LAYER_OF[module.split(".")[1]] <= LAYER_OF[part], f"{file} imports {module}"
            assert part not in ("grpo_tcr", "isolation", "graders", "readers"), file


def test_imports_form_no_circle():
    graph = {module_name(file): imported_modules(file) for file in SOURCES}
    assert "nanotir.rl.groups" in graph["nanotir.train"]
    TopologicalSorter(graph).prepare()  # it raises CycleError, which names the circle


def test_only_commands_read_the_command_line():
    readers = {file.stem for file in SOURCES if "sys.argv" in file.read_text()}
    commands = {"train", "sft", "sandbox", "stand_in", "__main__"}
    assert readers <= commands | {"script"}  # which only sets it
