"""Each solution in docs/exercises.md, applied to a copy of the project."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, read_jsonl

PAGE = (ROOT / "docs" / "exercises.md").read_text()
SOLUTIONS = dict(re.findall(r"check_exercise\.py (\w+)\n.*?```diff\n(.*?)```", PAGE, re.DOTALL))
METRICS = "brevity_reward advantage_size capped_fraction exact_entropy failed_turns".split()


@pytest.fixture
def clone(tmp_path):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    for folder in ("samples", "nanotir", "tests"):
        unused = shutil.ignore_patterns("released")
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=unused)
    return tmp_path


def code_of(line):
    return line.partition("  # ")[0].rstrip()


def apply(diff, folder):
    """Make a solution's edits. A line is found by its code, whatever comment it has."""
    for hunk in diff.split("--- ")[1:]:
        name, *changes = hunk.splitlines()
        file = folder / name
        lines = file.read_text().splitlines()
        code = [code_of(line) for line in lines]
        old = [code_of(line[1:]) for line in changes if line[0] != "+"]
        assert all(old), f"a comment or an empty line marks the place of this hunk:\n{hunk}"
        (start,) = [at for at in range(len(code)) if code[at : at + len(old)] == old]
        lines[start : start + len(old)] = [line[1:] for line in changes if line[0] != "-"]
        file.write_text("\n".join(lines) + "\n")


def python(folder, *arguments, status=0):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def test_the_solutions_apply_together_to_code_that_has_no_comments(clone):
    files = [clone / name for name in "train.py reward.py grpo_tcr.py nanotir/recipes.py".split()]
    for file in files:
        file.write_text(re.sub(r"  # .*", "", file.read_text()))
    assert len(SOLUTIONS) == 6
    for diff in SOLUTIONS.values():
        apply(diff, clone)
    for file in files:
        compile(file.read_text(), file, "exec")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["brevity", "dr_grpo", "cispo", "entropy", "turn_penalty", "mask"])
def test_a_solution_is_short_and_gives_the_gradient_worked_by_hand(clone, name):
    assert len(re.findall(r"^\+", SOLUTIONS[name], re.MULTILINE)) <= 10
    apply(SOLUTIONS[name], clone)
    assert "Right." in python(clone, "tests/check_exercise.py", name)


@pytest.mark.slow
def test_a_wrong_solution_fails_its_check(clone):
    apply(SOLUTIONS["cispo"].replace(".detach()", ""), clone)
    assert "should be" in python(clone, "tests/check_exercise.py", "cispo", status=1)


@pytest.mark.slow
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
    assert ", brevity " in report
    assert [name for name in METRICS if name not in report] == []


@pytest.mark.slow
def test_one_tagged_field_is_saved_with_the_model_checked_and_kept_by_size(clone, tiny_model):
    field = '+    greeting: str = setting("", prompt=True)\n     sequence_ratio: bool = False\n'
    recipe = '+    "mine": replace(_GRPO_TCR, recipe="mine", greeting="Hi"),\n'
    recipe += '     "demo": Config(),\n'
    apply(f"--- nanotir/recipes.py\n{field}--- nanotir/recipes.py\n{recipe}", clone)
    train = ["train.py", "--recipe", "mine", "--size", "smoke", "--model", tiny_model]
    train += ["--sampler", "transformers", "--trajectories", "None", "--steps", 1, "--out", "run"]
    python(clone, *train)

    assert json.loads((clone / "run/model/nanotir.json").read_text())["greeting"] == "Hi"
    assert "--greeting was 'Hi', not 'Ho'" in python(clone, *train, "--greeting", "Ho", status=1)
    python(clone, "evaluate.py", "--model", "run/model", "--limit", 1, "--out", "scores")
    assert json.loads((clone / "scores/config.json").read_text())["greeting"] == "Hi"


@pytest.mark.slow
def test_the_pages_commands_run(clone):
    apply(SOLUTIONS["cispo"], clone)
    commands = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    for line in commands.splitlines():
        shorter = "--steps 1 --eval-limit 4 --sampler transformers".split() * ("train.py" in line)
        python(clone, *shlex.split(line)[1:], *shorter)
    assert "cispo" in (clone / "runs/base/compared.html").read_text()
    assert sum(file.stat().st_size for file in (clone / "runs/base").rglob("*")) < 1e9
    shutil.rmtree(clone / "runs")  # or pytest would keep it
