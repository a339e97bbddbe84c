"""The shape of the project: ten scripts, imports that go downwards, and a lesson that runs."""

import ast
import os
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from helpers import END, ROOT, ScriptedSampler, call_text, read_jsonl, trajectory, write_jsonl

from nanotir.chat import Chat
from nanotir.recipes import get_recipe
from nanotir.train import train

PACKAGE = ROOT / "nanotir"
LESSON = "train data sft rollout sandbox reward grpo_tcr".split()
SOURCES = [file for file in PACKAGE.rglob("*.py") if "samples" not in file.parts]
# Each part imports only from its own line and from those above it.
LAYERS = [
    "errors stopping files ranks hardware process_group model_checks packing isolation graders "
    "readers grpo_tcr sandbox data reward chat sampler policy __init__",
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
    assert readers <= {"train", "sft", "sandbox", "__main__", "script"}  # the last only sets it


class Solver(ScriptedSampler):
    """Makes a call, and then answers 42 or 43."""

    def __init__(self, chat):
        super().__init__(chat, [])

    def complete(self, request):
        has_output = self.chat.decode(request.tokens).endswith(
            "42" + END + "\n<|im_start|>assistant\n"
        )
        answer = f"\\boxed{{{42 + request.id % 2}}}{END}"
        self.scripts = {request.id: [answer if has_output else call_text(self.chat, "6 * 7")]}
        return super().complete(request)

    def load_weights(self, weights):
        assert list(weights)

    def sleep(self):
        pass

    close = sleep


@pytest.fixture(scope="module")
def traced_run(tiny_model, tmp_path_factory):
    """Run the paper's recipe. Return the (file, function) of every call."""
    folder = tmp_path_factory.mktemp("traced")
    cfg = get_recipe(
        "demyagent-4b",
        model=tiny_model,
        trajectories=write_jsonl(folder / "t.jsonl", [vars(trajectory())]),
        problems=write_jsonl(folder / "p.jsonl", [{"question": "Q?", "answer": 42}]),
        eval_problems=write_jsonl(folder / "e.jsonl", [{"question": "E?", "answer": 42}]),
        out=folder / "run",
        # Only the sizes differ from the paper's, and there is no compiling.
        **{"max_prompt_tokens": 600, "max_response_tokens": 200, "overlong_buffer": 50},
        **{"steps": 1, "problems_per_step": 4, "group_size": 2, "eval_k": 1, "compile": False},
    )
    chat = Chat(tiny_model, **cfg.prompting())
    chat.format = cfg.call_format
    sampler, calls = Solver(chat), set()

    def note_call(frame, event, _):
        if event == "call":
            calls.add((frame.f_code.co_filename, frame.f_code.co_name))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nanotir.rl.agent._load_sampler", lambda *_: sampler)
        sys.setprofile(note_call)
        try:
            train(cfg)
        finally:
            sys.setprofile(None)
    (step,) = read_jsonl(folder / "run" / "metrics.jsonl")
    assert (step["tool_calls"], step["accuracy"]) == (1, 0.5) and step["grad_norm"] > 0
    return calls


@pytest.mark.parametrize(
    "name, behind_a_flag",
    [
        ("train", set()),
        ("rl/groups", set()),
        ("sft", {"sft_alone"}),
        ("rollout", {"pause"}),
        ("grpo_tcr", {"_kl_estimate"}),
    ],
)
def test_the_papers_recipe_reaches_every_function_of_the_lesson(traced_run, name, behind_a_flag):
    file = PACKAGE / f"{name}.py"
    nodes = ast.walk(ast.parse(file.read_text()))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    reached = {function for where, function in traced_run if Path(where) == file}
    assert defined - reached == behind_a_flag
