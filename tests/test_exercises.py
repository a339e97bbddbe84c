"""Each solution in docs/exercises.md, applied to a copy of the project."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, read_jsonl

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "exercises.md").read_text()
SOLUTIONS = dict(re.findall(r"check_exercise\.py (\w+)\n.*?```diff\n(.*?)```", PAGE, re.DOTALL))
METRICS = "brevity_reward advantage_size capped_fraction exact_entropy failed_turns".split()


@pytest.fixture
def clone(tmp_path):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    for folder in ("samples", "nanotir", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    return tmp_path


def apply(diff, folder):
    for hunk in diff.split("--- ")[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        file = folder / name.strip()
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert file.read_text().count(old) == 1, hunk
        file.write_text(file.read_text().replace(old, new))


def python(folder, *arguments, status=0):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", ["brevity", "dr_grpo", "cispo", "entropy", "turn_penalty", "mask"])
def test_a_solution_is_short_and_gives_the_gradient_worked_by_hand(clone, name):
    assert len(re.findall(r"^\+", SOLUTIONS[name], re.MULTILINE)) <= 10
    apply(SOLUTIONS[name], clone)
    assert "Right." in python(clone, "tests/check_exercise.py", name)


def test_a_wrong_solution_fails_its_check(clone):
    apply(SOLUTIONS["cispo"].replace(".detach()", ""), clone)
    assert "should be" in python(clone, "tests/check_exercise.py", "cispo", status=1)


def test_new_settings_and_numbers_need_no_other_edit(clone, tiny_model):
    """They leave the baseline alone, survive --size and a resume, and reach the report."""
    for name in ("dr_grpo", "cispo", "entropy", "turn_penalty"):
        apply(SOLUTIONS[name], clone)
    assert "Right." in python(clone, "tests/check_exercise.py", "baseline")

    recipe = '+    "mine": replace(_GRPO_TCR, recipe="mine", cispo=True),\n     "demo": Config(),\n'
    apply(f"--- nanotir/recipes.py\n{recipe}", clone)
    train = ["train.py", "--recipe", "mine", "--size", "smoke", "--model", tiny_model]
    train += ["--dr-grpo", "--entropy-coef", 0.01, "--sampler", "transformers", "--out", "run"]
    python(clone, *train, "--steps", 1)
    apply(SOLUTIONS["brevity"], clone)
    assert "its code has changed: reward.py" in python(clone, *train)
    assert "--entropy-coef" in python(clone, *train, "--entropy-coef", 0.5, status=1)

    assert json.loads((clone / "run/config.json").read_text())["cispo"] is True
    assert set(METRICS) <= read_jsonl(clone / "run/metrics.jsonl")[-1].keys()
    report = (clone / "run/report.html").read_text()
    assert "<th>brevity</th>" in report
    assert [name for name in METRICS if name not in report] == []


def test_the_pages_commands_run(clone):
    apply(SOLUTIONS["cispo"], clone)
    (commands,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    for line in commands.splitlines():
        shorter = "--steps 1 --eval-limit 4 --sampler transformers".split() * ("train.py" in line)
        python(clone, *shlex.split(line)[1:], *shorter)
    assert "cispo" in (clone / "runs/base/compared.html").read_text()
    assert sum(file.stat().st_size for file in (clone / "runs/base").rglob("*")) < 1e9
    shutil.rmtree(clone / "runs")  # or pytest would keep it
