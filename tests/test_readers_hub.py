"""The folders, configs and splits of Hub data sets, with no network."""

import json
import subprocess
import sys

import datasets
import pytest
from helpers import ROOT, STDIN_TESTS, save_tiny_model, write_parquet

from nanotir.data import Problem, load_problems


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    """`datasets` reads a folder as it reads a repository on the Hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return tmp_path / "set"


def test_open_agentrl_eval_has_a_folder_for_each_benchmark(data_set):
    grading = json.dumps({"ground_truth": json.dumps(STDIN_TESTS)})
    folders = {
        "aime2024": ({"Problem": "Q", "Answer": 204}, Problem("Q", "204")),
        "aime2025": ({"problem": "Q", "answer": "70"}, Problem("Q", "70")),
        "gpqa-diamond": (
            {"problem": "Q", "solution": "C", "domain": "Physics"},
            Problem("Q", "C", "science"),
        ),
        "livecodebench-v6": (
            {"problem": "Q", "reward_model": grading},
            Problem("Q", "", "code", STDIN_TESTS),
        ),
    }
    for name, (row, _) in folders.items():
        write_parquet(data_set / name / f"{name}.parquet", [row | {"data_source": name}])
    for name, (_, problem) in folders.items():
        assert load_problems(f"{data_set}:{name}") == [problem]


def test_configs_and_splits(data_set):
    for split in ("train", "test"):
        write_parquet(data_set / "main" / f"{split}.parquet", [{"question": split, "answer": 1}])
    (data_set / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: main\n---")
    for parts in ("main:test", "test"):
        assert load_problems(f"{data_set}:{parts}") == [Problem("test", "1")]
    for parts, message in [("main", "Name one"), ("main:dev", "Name one"), ("nope", "cannot load")]:
        with pytest.raises(ValueError, match=message):
            load_problems(f"{data_set}:{parts}")


def test_a_cut_parquet_file_is_named(tmp_path):
    write_parquet(tmp_path / "p.parquet", [{"question": "Q", "answer": 1}])
    (tmp_path / "p.parquet").write_bytes((tmp_path / "p.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match="p.parquet is not a whole parquet file"):
        load_problems(tmp_path / "p.parquet")


def test_the_documented_fetch_lets_the_papers_data_load_offline(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    import local_hub
    import rehearsal

    recipe, hub = rehearsal.RECIPE, tmp_path / "hub"
    rehearsal.save_data(hub, longest_output=3)
    save_tiny_model(hub / recipe.model, max_position_embeddings=32768)
    offline = local_hub.fetch_as_documented(hub, tmp_path / "cache")

    def run_offline(script, *flags):
        command = [sys.executable, ROOT / script, *flags]
        return subprocess.run(command, env=offline, cwd=tmp_path, capture_output=True, text=True)

    plan = run_offline("train.py", "--recipe", recipe.recipe, "--no-compile", "--dry-run")
    assert "kept 64 of 64" in plan.stdout and "Nothing was trained" in plan.stdout, plan.stderr
    first = run_offline("data.py", recipe.trajectories).stdout.splitlines()[0]
    assert {"role": "tool", "content": "42"} in json.loads(first)["messages"]
    refusal = run_offline("data.py", "not/fetched").stderr
    assert "hf download --repo-type dataset not/fetched" in refusal
