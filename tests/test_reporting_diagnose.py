"""What a run's metrics say is wrong with it."""

import re
from dataclasses import asdict

import pytest
from helpers import ROOT, read_jsonl

from nanotir.recipes import Config
from nanotir.reporting.diagnose import diagnose

SETTINGS = asdict(Config())
HEALTHY = {"entropy": 0.5, "accuracy": 0.5, "code_ratio": 0.9, "zero_variance_groups": 0.3}
HEALTHY |= {"truncated": 0.05, "logprob_gap": 0.01}


def steps(count=8, **later):
    """A rising reward. From the third step on, `later` holds."""
    return [HEALTHY | {"reward": n / 50} | (later if n > 1 else {}) for n in range(count)]


@pytest.mark.parametrize(
    "sign, broken, evidence, flag",
    [
        ("entropy collapse", steps(entropy=0.05), "from 0.50 to 0.05", "--clip-high above 0.28"),
        ("entropy runaway", steps(entropy=2.0), "from 0.50 to 2.00", "--lr below 1e-05"),
        ("tool avoidance", steps(code_ratio=0.3), "30% of the episodes", "--tool-bonus"),
        ("accuracy collapse", steps(accuracy=0.02), "from 26% to 2%", "--lr below 1e-05"),
        ("stagnant reward", steps(20, reward=0.0), "+0.00 in the last 10", "--lr above"),
        ("groups without signal", steps(zero_variance_groups=0.9), "90%", "--filter-k"),
        ("much truncation", steps(truncated=0.5), "50%", "--max-response-tokens above 224"),
        ("sampler gap", steps(logprob_gap=0.08), "0.080 a token, and did by 0.010", "--dtype"),
    ],
)
def test_each_sign_alone(sign, broken, evidence, flag):
    found = diagnose(broken, SETTINGS)
    assert list(found) == [sign] and evidence in found[sign] and flag in found[sign]
    assert diagnose(broken[:3], SETTINGS) == {}


def test_a_runaway_from_the_second_step_on():
    broken = [HEALTHY | {"entropy": entropy} for entropy in (0.37, 1.67, 1.69, 1.83)]
    assert list(diagnose(broken, SETTINGS)) == ["entropy runaway"]


def test_what_is_no_fault():
    assert diagnose(steps(40), SETTINGS) == {}
    assert diagnose(steps(accuracy=0.2), SETTINGS) == {}  # harder problems, or a small batch's luck
    assert diagnose(steps(40, accuracy=0.95, entropy=0.01, reward=0.0), SETTINGS) == {}
    assert diagnose(steps(code_ratio=0.0), SETTINGS | {"tool": False}) == {}
    assert diagnose(steps(code_ratio=0.0), SETTINGS | {"max_calls": 0}) == {}
    assert diagnose(steps(logprob_gap=0.08), SETTINGS | {"max_age": 2}) == {}
    assert diagnose(steps(entropy=None, logprob_gap=None), SETTINGS) == {}


def test_nothing_fires_at_any_step_of_a_recorded_demo():
    recorded = read_jsonl(ROOT / "tests" / "demo_metrics.jsonl")
    assert len(recorded) == Config.steps
    assert not any(diagnose(recorded[: n + 1], SETTINGS) for n in range(len(recorded)))


def test_every_flag_that_it_names_exists():
    flags = re.findall(r"--([a-z-]+)", (ROOT / "nanotir/reporting/diagnose.py").read_text())
    assert flags and {flag.replace("-", "_") for flag in flags} <= set(SETTINGS)


def test_a_broken_run_is_told_once_and_in_its_report(run, tiny_model, tmp_path, capsys):
    flags = "--size smoke --trajectories None --eval-problems None --steps 5 --out run".split()
    run("train.py", *flags, "--model", tiny_model, "--max-response-tokens", 17)
    printed = capsys.readouterr().out
    assert printed.count("diagnosis: much truncation") == 1
    assert printed.index("step   4") < printed.index("much truncation") < printed.index("step   5")
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<b>much truncation</b>, first at step 4 and last at step 5" in page


def test_python_that_always_fails_is_diagnosed():
    names = "reward accuracy entropy code_ratio zero_variance_groups truncated logprob_gap".split()
    step = dict.fromkeys(names, 0.03) | {"tool_success/code_interpreter": 0.0}
    assert "code_interpreter" in diagnose([step] * 4, vars(Config()))["failing tool"]


def test_a_model_that_never_calls_has_no_failing_tool():
    names = "reward accuracy entropy code_ratio zero_variance_groups truncated logprob_gap".split()
    step = dict.fromkeys(names, 0.03) | {"tool_success": 0.0}
    assert "failing tool" not in diagnose([step] * 4, vars(Config()))
