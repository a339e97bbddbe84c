"""The docs' links, names, commands and snippets."""

import ast
import doctest
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from recipes import Config, parse_config

PAGES = [ROOT / "README.md", ROOT / "samples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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
    named = re.findall(r"`([a-z_]+)\.(?!py`)([\w.]+)`", (ROOT / "docs" / "papers.md").read_text())
    assert len(named) > 20
    for module, name in named:
        nodes = ast.walk(ast.parse((ROOT / f"{module}.py").read_text()))
        assert name.split(".")[-1] in {getattr(node, "name", None) for node in nodes}, name


def test_the_guide_lists_every_file_and_its_minutes_add_up():
    guide = (ROOT / "docs" / "guide.md").read_text()
    assert all(f"(../{file.name})" in guide for file in ROOT.glob("[a-z]*.py"))
    minutes = sum(map(int, re.findall(r"^\| (\d+) \|", guide, re.MULTILINE)))
    assert f"{minutes} minutes" in guide


@pytest.mark.slow
def test_the_guides_episode(monkeypatch):
    monkeypatch.chdir(ROOT)
    sessions = "\n".join(blocks((ROOT / "docs" / "guide.md").read_text(), "pycon"))
    test = doctest.DocTestParser().get_doctest(sessions, {}, "guide.md", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert result.attempted > 20 and not result.failed


def test_the_guides_snippets_work_beside_their_one_file(tmp_path):
    snippets = blocks((ROOT / "docs" / "guide.md").read_text(), "python")
    assert len(snippets) == 4
    for snippet in snippets:
        (name,) = re.findall(r"^from (\w+) import", snippet, re.MULTILINE)
        (folder := tmp_path / name).mkdir()
        shutil.copy(ROOT / f"{name}.py", folder)
        (folder / "use.py").write_text(snippet)
        printed = subprocess.check_output([sys.executable, "-E", "use.py"], cwd=folder, text=True)
        assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", snippet)


def apply(diff, folder):
    header, *lines = diff.splitlines(keepends=True)
    file = folder / header.split()[1]
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert file.read_text().count(old) == 1, diff
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
def test_the_exercises_solutions_pass_their_checks(tmp_path):
    text = (ROOT / "docs" / "exercises.md").read_text()
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    for diff in blocks(text, "diff"):
        apply(diff, tmp_path)
    (command,) = blocks(text, "sh")
    flags = [*shlex.split(command)[1:], "--sampler", "transformers"]
    subprocess.run([sys.executable, *flags], cwd=tmp_path, check=True)
    checks = [[sys.executable, "-c", check] for check in blocks(text, "python")]
    assert [subprocess.check_output(check, cwd=tmp_path) for check in checks] == [b"True\n"] * 5
    assert "<th>brevity</th>" in (tmp_path / "runs" / "try" / "report.html").read_text()
    shutil.rmtree(tmp_path / "runs")  # gigabytes, which pytest would keep
