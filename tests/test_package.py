"""Built into a wheel or installed as editable, the scripts are modules of the package `nanotir`."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from helpers import ROOT, write_jsonl

qualified_source = runpy.run_path(str(ROOT / "package/nanotir/_imports.py"))["qualified_source"]
RELEASED = json.loads((ROOT / "tests/released/interface.json").read_text())["modules"]
SCRIPTS = {file.stem for file in ROOT.glob("*.py")} - {"setup", "__main__"}


def python(*arguments, cwd, site="", typed=""):
    """Run Python with `site` on its path, as if pip had installed that folder's content."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        command, cwd=cwd, env=environment, input=typed, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def build(kind, source, out):
    """Call the build backend as pip does, and return the file that it made."""
    call = f"from setuptools import build_meta; build_meta.build_{kind}({str(out)!r})"
    python("-P", "-c", call, cwd=source)
    (file,) = out.iterdir()
    return file


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the project, since a build writes into its source."""
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "tests")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "nanotir", ignore=ignore)


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """The content of a wheel. It is built from the source archive, which must lack nothing."""
    folder = tmp_path_factory.mktemp("wheel")
    with tarfile.open(build("sdist", checkout, folder / "sdist")) as archive:
        archive.extractall(folder / "source", filter="data")
    (source,) = (folder / "source").iterdir()
    with zipfile.ZipFile(build("wheel", source, folder / "wheel")) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def editable(checkout, tmp_path_factory):
    """The folder that an editable install puts on the path."""
    with zipfile.ZipFile(build("editable", checkout, tmp_path_factory.mktemp("editable"))) as files:
        (path_file,) = [name for name in files.namelist() if name.endswith(".pth")]
        return files.read(path_file).decode().strip()


@pytest.fixture
def project(tmp_path):
    """A user's folder, with a file of their own for each of our names."""
    for name in SCRIPTS | {"tools", "agent", "run", "graders", "readers"}:
        (tmp_path / f"{name}.py").write_text("owner = 'user'\n")
    write_jsonl(tmp_path / "problems.jsonl", [{"question": "Q?", "answer": "42"}])
    return tmp_path


def test_only_imports_of_siblings_change(tmp_path):
    (tmp_path / "graders").mkdir()
    (tmp_path / "graders" / "__init__.py").touch()
    (tmp_path / "data.py").touch()
    lines = {
        "from data import Problem": "from nanotir.data import Problem",
        "from graders.units import (\n a,\n)": "from nanotir.graders.units import (\n a,\n)",
        "def f():\n    import data as d": "def f():\n    from nanotir import data as d",
        "if 'é': import data; from data import a": (
            "if 'é': from nanotir import data; from nanotir.data import a"
        ),
        "from dataclasses import field\nimport datasets": None,
        "'''\nfrom data import Problem\n'''": None,
    }
    script = tmp_path / "script.py"
    for before, after in lines.items():
        script.write_bytes(before.encode())
        assert qualified_source(script).decode() == (after or before)

    script.write_text("import os\nimport graders.units")
    with pytest.raises(ValueError, match="script.py, line 2"):
        qualified_source(script)


def test_the_wheel_claims_one_name_and_holds_every_file(wheel):
    assert [path.name for path in wheel.iterdir() if path.suffix != ".dist-info"] == ["nanotir"]
    assert not (wheel / "nanotir" / "setup.py").exists()
    for pattern in ("graders/**/*.py", "readers/**/*.py", "samples/*.jsonl", "templates/*"):
        for file in ROOT.glob(pattern):
            assert (wheel / "nanotir" / file.relative_to(ROOT)).read_bytes() == file.read_bytes()


def test_every_module_imports_beside_a_users_own(wheel, project):
    inner = [f"{file.parent.name}.{file.stem}" for file in ROOT.glob("*ers/[a-z]*.py")]
    program = f"""
import importlib, sys
for name in {sorted(SCRIPTS) + inner}:
    importlib.import_module("nanotir." + name)
assert not sys.modules.keys() & {SCRIPTS | {"graders", "readers"}}
import data, train
print(data.owner, train.owner)
"""
    assert python("-c", program, cwd=project, site=wheel) == "user user\n"


def test_an_editable_install_imports_from_the_checkout(editable, checkout, project):
    program = """
import nanotir.data, nanotir.reward, nanotir.report, data
print(data.owner, nanotir.reward.is_correct(r"\\boxed{42}", "42"), nanotir.data.__file__)
"""
    assert python("-c", program, cwd=project, site=editable) == f"user True {checkout}/data.py\n"
    # That must leave no changed code in the checkout's __pycache__.
    python("-c", "import data, reward, report", cwd=checkout)


@pytest.mark.parametrize("start", ["wheel", "editable", "resume command"])
def test_under_the_command_the_released_names_are_ours_and_no_others(start, project, request):
    site = request.getfixturevalue("editable" if start == "editable" else "wheel")
    command = [site / "nanotir/data.py"] if start == "resume command" else ["-m", "nanotir", "data"]
    # With -i this runs in the command's process, as a file given to --reward-function does.
    typed = f"""
import importlib.util, nanotir.reward, reward, tools, agent, run, graders
print(reward is nanotir.reward, tools.owner, agent.owner, run.owner, graders.owner)
files = {{name: str(importlib.util.find_spec(name).origin) for name in {sorted(SCRIPTS)}}}
print([name for name, file in files.items() if not file.startswith({str(project)!r})])
"""
    path = f"{project}{os.pathsep}{site}"
    output = python("-i", *command, "problems.jsonl", cwd=project, site=path, typed=typed)
    row, owners, ours = output.splitlines()
    assert json.loads(row)["answer"] == "42"
    assert owners == "True user user user user"
    assert ours == str(sorted(RELEASED))


def test_a_checkout_runs_as_a_command_with_no_install(checkout):
    problems = checkout / "samples" / "arithmetic_test.jsonl"
    assert '"question"' in python("-m", "nanotir", "data", problems, cwd=checkout.parent)
