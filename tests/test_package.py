"""Built into a wheel or installed as editable, the scripts are modules of the package `nanotir`."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from helpers import ROOT, write_jsonl

from nanotir.recipes import Config
from nanotir.run.base import _resume_command

SCRIPTS = {file.stem for file in ROOT.glob("*.py")}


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
    folder = tmp_path_factory.mktemp("source") / "nanotir"
    return shutil.copytree(ROOT, folder, symlinks=True, ignore=ignore)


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
    """A folder with what an editable install puts into site-packages."""
    folder = tmp_path_factory.mktemp("editable")
    with zipfile.ZipFile(build("editable", checkout, folder / "wheel")) as archive:
        archive.extractall(folder / "site")
    (folder / "site" / "sitecustomize.py").write_text(
        "import os, site; site.addsitedir(os.path.dirname(__file__))"
    )
    return folder / "site"


@pytest.fixture
def project(tmp_path):
    """A user's folder, with a file of their own for each of our names."""
    for name in SCRIPTS | {"tools", "agent", "run", "graders", "readers"}:
        (tmp_path / f"{name}.py").write_text("owner = 'user'\n")
    write_jsonl(tmp_path / "problems.jsonl", [{"question": "Q?", "answer": "42"}])
    return tmp_path


def test_the_wheel_claims_one_name_and_holds_every_file(wheel):
    assert [path.name for path in wheel.iterdir() if path.suffix != ".dist-info"] == ["nanotir"]
    for pattern in ("**/*.py", "**/*.jinja", "samples/*.jsonl", "samples/*.py"):
        for file in (ROOT / "nanotir").glob(pattern):
            assert (wheel / file.relative_to(ROOT)).read_bytes() == file.read_bytes()


def test_every_module_imports_beside_a_users_own(wheel, project):
    program = f"""
import importlib, pkgutil, sys, nanotir
for module in pkgutil.walk_packages(nanotir.__path__, "nanotir."):
    importlib.import_module(module.name)
assert not sys.modules.keys() & {SCRIPTS | {"graders", "readers", "tools"}}
import data, train
print(data.owner, train.owner)
"""
    assert python("-c", program, cwd=project, site=wheel) == "user user\n"


def test_an_editable_install_imports_from_the_checkout(editable, checkout, project, tmp_path):
    program = """
import os, nanotir.data, nanotir.reward, data
print(data.owner, nanotir.reward.is_correct(r"\\boxed{42}", "42"))
print(os.path.realpath(nanotir.data.__file__))
"""
    assert python("-c", program, cwd=project, site=editable) == f"user True\n{checkout}/data.py\n"
    program = "import importlib.util; print(importlib.util.find_spec('train'))"
    assert python("-P", "-c", program, cwd=project, site=editable) == "None\n"


def test_under_the_command_a_users_modules_stay_theirs(wheel, project):
    # With -i this runs in the command's process, as a file given to --reward-function does.
    typed = "import reward, tools, agent; print(reward.owner, tools.owner, agent.owner)\n"
    command = ["-i", "-m", "nanotir", "data", "problems.jsonl"]
    row, owners = python(*command, cwd=project, site=wheel, typed=typed).splitlines()
    assert json.loads(row)["answer"] == "42" and owners == "user user user"


def test_the_installed_command_prints_itself_as_the_way_to_resume(tmp_path):
    command = _resume_command(["nanotir train", "--seed", "1"], Config(), tmp_path)
    assert command.endswith(f" --num_processes 1 -m nanotir train --seed 1 --out {tmp_path}")


def test_a_clone_with_no_symbolic_links_gets_one_line(checkout, tmp_path):
    clone = shutil.copytree(checkout, tmp_path / "clone", symlinks=True)
    for link in [path for path in (clone / "nanotir").iterdir() if path.is_symlink()]:
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)  # as git does with core.symlinks=false
    done = subprocess.run([sys.executable, "train.py"], cwd=clone, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "core.symlinks=true" in done.stderr


@pytest.mark.parametrize("script", ["train.py", "sft.py", "evaluate.py", "curate.py"])
def test_windows_is_told_to_use_wsl(run, monkeypatch, script):
    for name in [name for name in sys.modules if name.startswith("nanotir")]:
        monkeypatch.delitem(sys.modules, name, raising=False)
    for name in ("fcntl", "resource"):
        monkeypatch.setitem(sys.modules, name, None)
    before = set(sys.modules)
    with pytest.raises(SystemExit, match="On Windows, run it in WSL"):
        run(script)
    for name in set(sys.modules) - before:
        if (ROOT / f"{name}.py").exists():
            del sys.modules[name]
