"""reward.py: the verdict on an episode, and its reward."""

import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import ROOT, episode_that_ran, majority, read_jsonl, write_jsonl

from nanotir.data import Problem, load_problems
from nanotir.graders import final_answer, same_answer
from nanotir.reward import is_correct, outcome_reward, overlong_penalty, tool_reward
from nanotir.rl.grading import judge
from nanotir.rollout import Episode


@pytest.mark.parametrize(
    "correct, calls, length, expected",
    [(True, 2, 1000, 1), (True, 0, 18432, 0.5), (False, 2, 16384, -0.8), (False, 7, 20480, -1.6)],
)
def test_worked_rewards(correct, calls, length, expected):
    terms = outcome_reward(correct), tool_reward(correct, calls)
    assert sum(terms) + overlong_penalty(length, 20480, 4096) == pytest.approx(expected)


def test_reward_options():
    assert tool_reward(True, 2, when_right=True) == pytest.approx(0.2)
    assert tool_reward(False, 2, bonus=0) == 0
    assert overlong_penalty(100, 100, buffer=0) == 0
    assert overlong_penalty(500, 100, buffer=10) == -1


@pytest.mark.parametrize(
    "response, expected",
    [
        (r"\boxed{1}, no: \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\right.}", r"\{1, 2\right."),
        (r"\boxed{1}, no: \boxed{2", None),
        (r"\boxed{ }", None),
        ("The answer is 4.", None),
    ],
)
def test_only_the_last_whole_box_counts(response, expected):
    assert final_answer(response) == expected


CASES = (ROOT / "tests" / "grader_cases.txt").read_text("utf-8").splitlines()[1:]


@pytest.mark.parametrize("case", CASES)
def test_answers_are_compared_by_value(case):
    given, gold, label = case.split(" | ")
    assert is_correct(rf"So \boxed{{{given}}}.", gold, on_failure=pytest.fail) is (label == "yes")


def test_a_tolerance_is_relative():
    for gold in ("50.7", r"5.07 \times 10^{1} \text{ atm}"):
        verdicts = [is_correct(rf"\boxed{{{x}}}", gold, tolerance=0.01) for x in (50.3, 51.5)]
        assert verdicts == [True, False] and not is_correct(r"\boxed{50.3}", gold)


def test_seeded_junk_is_never_right_and_never_raises():
    rng = random.Random(0)
    pieces = r"1 0 . , \frac \text{ } { } ^ _ = ( ) cm / % \overline{3} x - e \ $ ² √ or".split()
    for _ in range(150):
        junk = "".join(rng.choices([*pieces, " "], k=rng.randint(1, 9)))
        assert not same_answer(junk, "73", on_failure=len)
        assert not same_answer(r"73 \text{ kg}", junk, on_failure=len)
    assert not same_answer("9" * 5000, "4")


def test_an_unreadable_gold_answer_is_reported():
    with pytest.warns(match="the gold answer is not LaTeX"):
        assert not is_correct(r"\boxed{1}", r"\frac{1}")


def test_the_time_limit_holds_in_a_thread_and_is_reported():
    failures, before = [], set(psutil.Process().children())
    with ThreadPoolExecutor() as pool:
        tower = pool.submit(is_correct, r"\boxed{8^{8^{8^{8}}}}", "5", on_failure=failures.append)
        assert tower.result(timeout=60) is False
        assert pool.submit(is_correct, r"\boxed{\sqrt[3]{125}}", "5").result()
    assert len(failures) == 1 and "no verdict" in failures[0]
    folder = str(ROOT / "nanotir/graders")
    helpers = [child for child in psutil.Process().children() if folder in str(child.cmdline())]
    assert helpers and all(helper.cpu_percent(0.2) < 20 for helper in helpers)
    assert len(set(helpers) - before) <= 1


SCRIPT_WITH_NO_MAIN_GUARD = r"""
import os, pathlib, sys
{imports}
from sandbox import run_python

os.chdir("/")
sys.path.append(pathlib.Path("/"))  # not a string, so Python ignores it
print(is_correct(r"\boxed{{\frac{{160}}{{2}} \text{{ mm}}}}", "8 cm"), end=" ")
tests = {{"test_code": "assert f(-1) == 1"}}
print(passes_tests("```python\nf = abs\n```", tests, run_python), end=" ")
print("sympy" in sys.modules or "math_verify" in sys.modules)
"""


def assert_grades_in_a_script(folder, imports, library=""):
    shutil.copy(ROOT / "sandbox.py", folder)
    shutil.copytree(ROOT / "nanotir/isolation", (library or folder) / "nanotir/isolation")
    script = folder / "use.py"
    script.write_text(SCRIPT_WITH_NO_MAIN_GUARD.format(imports=imports))
    environment = os.environ | {"PYTHONPATH": str(library)}
    command = [sys.executable, script]
    printed = subprocess.check_output(command, cwd=folder.parent, env=environment, text=True)
    assert printed == "True True False\n"


def test_reward_and_graders_work_when_copied(tmp_path):
    shutil.copy(ROOT / "reward.py", tmp_path)
    shutil.copytree(ROOT / "nanotir/graders", tmp_path / "nanotir" / "graders")
    assert_grades_in_a_script(tmp_path, "from reward import is_correct, passes_tests")


def test_graders_work_inside_a_package_beside_a_users_own_modules(tmp_path):
    library, project = tmp_path / "library", tmp_path / "project"
    shutil.copytree(ROOT / "nanotir/graders", library / "nanotir" / "graders")
    (library / "nanotir" / "__init__.py").touch()
    project.mkdir()
    for name in ("graders", "answers", "units", "data"):
        (project / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    imports = (
        "from nanotir.graders.answers import is_correct\n"
        "from nanotir.graders.programs import passes_tests"
    )
    assert_grades_in_a_script(project, imports, library)


@pytest.mark.slow
def test_the_model_labelled_public_cases(public_data):
    cases = read_jsonl(public_data.parent / "grader_cases.jsonl")
    quiet = {"on_failure": len}  # three are towers of powers
    assert [
        c for c in cases if is_correct(c["response"], c["answer"], **quiet) != c["correct"]
    ] == []


UNFINISHED = r"""
12 * 34 | 408; 34 \times 12 | 408; 12 \cdot 34 \text{ pens} | 408; x = 400 + 8 | 408; 53 - 25 | 28;
\frac{816}{2} | 408.0; 13^3 | 2197; \sqrt{144} | 12; \gcd(12, 18) | 6; 5! | 120;
\sum_{n=1}^{10} n | 55; 2.5 \times 1.3 | 3.25; 400 + 8 | 408 \text{ cm}
"""
FINISHED = r"""
12 \times 34 = 408 | 408; 408.0 | 408; 1,250 | 1250; \frac{13}{4} | 3.25; 10^6 | 1000000;
4.7 \times 10^{4} | 47000; 6.5e-3 | 0.0065; 80 mm | 8 cm; -7 | -7.0; \$18 | 18; 35\% | 35
"""


@pytest.mark.parametrize("cases, right", [(UNFINISHED, False), (FINISHED, True)], ids=["no", "yes"])
def test_training_pays_only_for_a_number_that_is_worked_out(cases, right):
    for given, gold in (case.strip().split(" | ") for case in cases.split(";")):
        episode = Episode(reply=rf"\boxed{{{given}}}")
        assert is_correct(episode.reply, gold), given
        assert judge(Problem("Q?", gold), episode, None).correct == right, given
        assert majority([given], gold) == right, given


def test_a_call_that_only_tries_the_function_is_not_the_program(sandbox):
    problem = Problem("", "", "code", {"test_code": "assert half(4) == 2"})
    right, wrong = "def half(n): return n // 2", "def half(n): return n"
    assert judge(problem, episode_that_ran(right, "print(half(8))"), sandbox).correct
    assert not judge(problem, episode_that_ran(right, wrong, "print(half(8))"), sandbox).correct


def test_the_extra_tests_of_mbpp_plus_count(sandbox, tmp_path):
    row = {"prompt": "Write odd.", "test_list": ["assert odd(1)"], "test": "assert odd(3)"}
    (problem,) = load_problems(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert judge(problem, episode_that_ran("def odd(n): return n % 2"), sandbox).correct
    assert not judge(problem, episode_that_ran("def odd(n): return n == 1"), sandbox).correct


@pytest.mark.parametrize(
    "tests, program, is_failure",
    [
        ({"import_prefix": "import not_here\n", "test_code": "assert f()"}, "f = lambda: 1", True),
        ({"test_code": "import not_here\nassert f()"}, "f = lambda: 1", True),
        ({"test_code": "assert f("}, "f = lambda: 1", True),
        ({"test_code": "assert f()"}, "def f(): import not_here", False),
        ({"test_code": "assert f()"}, "def f(): eval('1 +')", False),
    ],
)
def test_tests_that_cannot_run_are_a_failure_of_the_grader(sandbox, tests, program, is_failure):
    verdict = judge(Problem("", "", "code", tests), episode_that_ran(program), sandbox)
    assert not verdict.correct and bool(verdict.failure) == is_failure


def test_a_long_linked_list(sandbox):
    prefix = "class Node:\n    def __init__(self, rest): self.rest = rest\n"
    test_code = "head = None\nfor _ in range(1000): head = Node(head)\nassert size(head) == 1000"
    problem = Problem("", "", "code", {"import_prefix": prefix, "test_code": test_code})
    assert judge(
        problem, episode_that_ran("def size(n): return 1 + size(n.rest) if n else 0"), sandbox
    ).correct
