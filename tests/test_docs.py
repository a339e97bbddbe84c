"""The docs' links, names, commands and snippets."""

import ast
import doctest
import re
import shlex
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest
from helpers import ROOT, save_tiny_model

from nanotir.recipes import Config, get_recipe
from nanotir.settings.flags import parse_config

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "samples/README.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], target


@each_page
def test_commands_name_real_scripts_and_flags(page):
    """Most take minutes or a GPU, so they are parsed here and not run."""
    text = re.sub(r"\\\n", " ", page.read_text())
    for line in re.findall(r"^ {4}((?:\w+=\S+ )?(?:python|accelerate) .*\.py\b.*)", text, re.M):
        words = shlex.split(line, comments=True)
        at = next(at for at, word in enumerate(words) if word.endswith(".py"))
        script, flags = words[at], words[at + 1 :]
        source = (ROOT / script).read_text()
        if script in ("train.py", "sft.py"):
            parse_config(flags)
        for flag in (word for word in flags if word.startswith("--")):
            field = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
            assert f'"{flag}"' in source or field in Config.__annotations__, line


def test_the_papers_tables_name_real_functions():
    named = re.findall(r"`([\w/]+\.py):([\w.]+)`", (ROOT / "docs" / "method.md").read_text())
    assert len(named) > 20
    for file, name in named:
        nodes = ast.walk(ast.parse((ROOT / file).read_text()))
        assert name.split(".")[-1] in {getattr(node, "name", None) for node in nodes}, name


def test_the_guides_settings_are_those_of_the_recipes():
    guide = (ROOT / "docs" / "guide.md").read_text()
    rows = re.findall(r"^\| `--([\w-]+)` \|.*\| (.*) \| (.*) \|$", guide, re.MULTILINE)
    assert len(rows) > 20
    for flag, *cells in rows:
        for recipe, cell in zip(("demyagent-4b", "demo"), cells, strict=True):
            value = getattr(get_recipe(recipe), flag.replace("-", "_"))
            if isinstance(value, str):
                assert value.endswith(cell), flag
            else:
                assert value == float(cell.split()[0].replace(",", "")), flag


def test_the_guides_route_takes_three_hours_and_has_an_exercise():
    guide = (ROOT / "docs" / "guide.md").read_text()
    route = guide.partition("## The files, in order")[2].partition("\n## ")[0]
    assert sum(map(int, re.findall(r"^\| (\d+) \|", route, re.MULTILINE))) == 180
    assert "(exercises.md#1-" in route


def test_make_class_installs_what_the_exercises_and_the_notebook_import():
    notebook = nbformat.read(ROOT / "docs" / "one_step.ipynb", as_version=4)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    code += [(ROOT / "tests" / name).read_text() for name in ("check_exercise.py", "helpers.py")]
    imported = set(re.findall(r"^(?:from|import) (\w+)", "\n".join(code), re.MULTILINE))
    with_transformers = {"safetensors", "tokenizers"}
    needed = imported - sys.stdlib_module_names - with_transformers - {"nanotir", "helpers"}

    plan = subprocess.check_output(["make", "-nB", "class"], cwd=ROOT, text=True)
    lists = [(ROOT / name).read_text() for name in re.findall(r"pip install -r (\S+)", plan)]
    installed = set(re.findall(r"^\w+", "".join(lists), re.MULTILINE))
    assert "pytest" in needed and needed | {"jupyterlab"} <= installed


def test_code_points_to_pages_that_exist():
    for file in [*ROOT.glob("nanotir/**/*.py"), *ROOT.glob("experiments/*.py")]:
        for page in re.findall(r"docs/\w+\.md", file.read_text()):
            assert (ROOT / page).exists(), f"{file} names {page}"


def test_the_readme_maps_every_file():
    readme = (ROOT / "README.md").read_text()
    assert [file.name for file in ROOT.glob("[a-z]*.py") if f"({file.name})" not in readme] == []


@pytest.mark.slow
def test_the_guides_episode(monkeypatch):
    monkeypatch.chdir(ROOT)
    sessions = "\n".join(blocks((ROOT / "docs" / "guide.md").read_text(), "pycon"))
    test = doctest.DocTestParser().get_doctest(sessions, {}, "guide.md", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert result.attempted > 20 and not result.failed


def library_snippets(title):
    sections = (ROOT / "docs" / "library.md").read_text().split("\n## ")
    (section,) = [section for section in sections if section.startswith(title)]
    return blocks(section, "python")


@pytest.mark.parametrize(
    "name, folder",
    [("sandbox", "isolation"), ("reward", "graders"), ("grpo_tcr", ""), ("data", "readers")],
)
def test_a_copied_file_works_in_another_project(tmp_path, name, folder):
    (snippet,) = [one for one in library_snippets("Copying") if f"from {name} import" in one]
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    if folder:
        shutil.copytree(ROOT / "nanotir" / folder, tmp_path / "nanotir" / folder)
    (tmp_path / "use.py").write_text(snippet)
    printed = subprocess.check_output([sys.executable, "-E", "use.py"], cwd=tmp_path, text=True)
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", snippet)


def run_snippet(title, *replacements):
    """Run it, and return its variables."""
    (snippet,) = library_snippets(title)
    for old, new in replacements:
        assert old in snippet
        snippet = snippet.replace(old, new)
    variables = {}
    exec(snippet, variables)
    return variables


@pytest.mark.slow
def test_the_librarys_pipeline(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_snippet("The whole", ("steps=1", f"steps=1, model={tiny_model!r}, sampler='transformers'"))
    assert capsys.readouterr().out.endswith("['base', 'sft', 'rl']\n")


def test_a_trained_model_in_a_users_program(tiny_model):
    names = run_snippet("A trained", ("runs/mine/model", tiny_model))
    assert names["episode"].stop and names["episode"].response_length


def test_rollout_in_a_users_loop(tiny_model):
    names = run_snippet("`rollout`", ("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model))
    start = type(names["model"]).from_pretrained(tiny_model)
    assert names["step"] == 1 and not names["model"].lm_head.weight.equal(start.lm_head.weight)


@pytest.mark.slow
def test_the_reward_and_the_sandbox_with_trl(tmp_path, monkeypatch):
    from trl.chat_template_utils import qwen2_5_chat_template

    monkeypatch.chdir(tmp_path)
    model = save_tiny_model(tmp_path / "model", template=qwen2_5_chat_template)
    names = run_snippet("The reward", ("Qwen/Qwen2.5-0.5B-Instruct", model))
    assert names["trainer"].state.log_history[0]["reward"] == -1  # a random model is never right
    assert names["code_interpreter"]("12 * 34") == "408\n"
    boxed = [[{"role": role, "content": "\\boxed{408}"}] for role in ("assistant", "tool")]
    assert names["reward"](boxed, ["408", "408"]) == [1, -1]


@pytest.mark.slow
def test_the_notebook_gets_the_trainers_gradient(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or its last cell would train for hours
    notebook = nbformat.read(ROOT / "docs" / "one_step.ipynb", as_version=4)
    place = {"metadata": {"path": ROOT / "docs"}}
    nbclient.NotebookClient(notebook, timeout=900, resources=place).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "The two gradients agree." in printed and "This part needs a GPU." in printed
