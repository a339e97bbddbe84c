"""The folders, configs and splits of Hub data sets, with no network."""

import json
import os
import subprocess
import sys

import datasets
import pytest
from helpers import ROOT, STDIN_TESTS, write_parquet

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


def test_a_cached_data_set_loads_by_its_parts_offline(tmp_path):
    cached = tmp_path / "hub" / "datasets--owner--set"
    write_parquet(
        cached / "snapshots" / ("a" * 40) / "part" / "x.parquet", [{"problem": "Q", "answer": 1}]
    )
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    environment["HF_HUB_CACHE"] = str(tmp_path / "hub")
    command = [sys.executable, ROOT / "data.py", "owner/set:part"]
    assert json.loads(subprocess.check_output(command, env=environment))["question"] == "Q"
