"""The papers' experiments, at smoke size on a tiny model."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
OTHER_HIGHS = ("0.2", "0.315", "0.35")


@pytest.fixture
def experiment(run, tiny_model, monkeypatch, capsys):
    """Runs an experiment, and its scripts in this process. Returns the rows of its table."""
    monkeypatch.syspath_prepend(ROOT / "experiments")
    import launch

    def in_this_process(command):
        run(*command[1:])
        return subprocess.CompletedProcess(command, 0)

    def experiment(script, *words):
        flags = ["--size", "smoke", "--out", "out", "--model", tiny_model]
        run(f"experiments/{script}", *words, *flags, "--sampler", "transformers")
        return [row for row in capsys.readouterr().out.splitlines() if row.startswith("| ")][1:]

    monkeypatch.setattr(launch, "subprocess", SimpleNamespace(run=in_this_process))
    return experiment


@pytest.mark.parametrize(
    "name, setting, arms",
    [
        ("sft", "trajectories", {"sft-real-0": "real-shared", "sft-stitched-0": "stitched-shared"}),
        ("clip", "clip_high", {"grpo-tcr-0": "0.28"} | {f"clip-{h}-0": h for h in OTHER_HIGHS}),
        ("tool-use", "clip_high", {"grpo-t-0": "0.2", "grpo-tcr-0": "0.28", "grpo-scr-0": "0004"}),
        ("mix", "problems", {"grpo-tcr-0": "arithmetic_train.jsonl", "diverse-0": "diverse.jsonl"}),
        ("filter", "filter_k", {"unfiltered-0": "None", "filtered-0": "8"}),
    ],
)
def test_demyagent(experiment, tmp_path, name, setting, arms):
    (tmp_path / "coin.py").write_text("def toss(_, episode): return sum(episode.tokens) % 2 == 0")
    command = ["demyagent.py", name, "--seeds", 0, "--reward-function", "coin.py:toss"]
    command += ["--steps", 1, "--lr=1e-5"]  # which sft.py would refuse
    table = experiment(*command)
    assert len(table) == len(arms) and (tmp_path / "out" / f"{name}.png").stat().st_size
    for arm, value in arms.items():
        assert value in str(
            json.loads((tmp_path / "out" / arm / "config.json").read_text())[setting]
        )
        scored = json.loads((tmp_path / "out" / arm / "scores" / "config.json").read_text())
        assert scored["eval_problems"] == [str(ROOT / "samples" / "arithmetic_test.jsonl")]
    if name in ("sft", "filter"):  # a second call trains nothing
        weights = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.safetensors")}
        assert experiment(*command) == table
        assert weights == {file: file.stat().st_mtime_ns for file in weights}


def test_zerotir_scaling(experiment, tmp_path):
    table = experiment("zerotir_scaling.py", "--steps", 1, "--max-prompt-tokens", 999)
    assert len(table) == 4 * 2 and (tmp_path / "out" / "curves.png").stat().st_size
