"""The pipeline, called from a program."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from nanotir.recipes import get_recipe
from nanotir.train import train


@pytest.fixture
def recipe(tiny_model, tmp_path):
    def recipe(**settings):
        place = {"model": tiny_model, "out": str(tmp_path / "run"), "sampler": "transformers"}
        return get_recipe("smoke", **place, max_response_tokens=20, steps=1, **settings)

    return recipe


def test_train_returns_the_scores_and_a_second_call_repeats_no_work(recipe, capsys):
    cfg = recipe(deterministic=True)
    scores = train(cfg)
    assert list(scores) == ["base", "sft", "rl"] and scores["rl"]["problems"] == 4
    assert scores == json.loads(Path(cfg.out, "eval.json").read_text())
    assert f"call train again, with out={cfg.out!r}" in capsys.readouterr().out
    assert not torch.are_deterministic_algorithms_enabled()

    with ThreadPoolExecutor(1) as thread:  # as a server or a notebook's widget would call it
        assert thread.submit(train, cfg).result() == scores
    assert "Held-out accuracy" not in capsys.readouterr().out


def test_bad_input_raises_and_does_not_end_the_callers_program(recipe, tmp_path):
    with pytest.raises((ValueError, OSError), match="nope.jsonl does not exist"):
        train(recipe(problems="nope.jsonl"))
    assert train(recipe(dry_run=True)) == {}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "body, error",
    [("return None", RuntimeError), ("signal.raise_signal(signal.SIGINT)", KeyboardInterrupt)],
)
def test_a_run_that_ends_early_raises_and_can_be_resumed(recipe, tmp_path, body, error):
    file = tmp_path / "mine.py"
    cfg = recipe(reward_function=f"{file}:score", trajectories=None, eval_problems=None)
    file.write_text(f"import signal\ndef score(problem, episode): {body}")
    with pytest.raises(error):
        train(cfg)
    file.write_text("def score(problem, episode): return True")
    train(replace(cfg, accept_edits=True))
    assert Path(cfg.out, "model", "model.safetensors").exists()


@pytest.mark.slow
def test_evaluation_imports_nothing_of_training():
    code = "import sys, evaluate; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {
        "nanotir.variants.ppo",
        "nanotir.sft",
        "nanotir.run.progress",
        "nanotir.train",
    } & set(imported)
