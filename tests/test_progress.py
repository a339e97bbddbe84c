"""The time left, and the settings that only some recipes turn on."""

import json
import re
from types import SimpleNamespace

import pytest
from helpers import write_jsonl

from nanotir.policy import model as policy
from nanotir.recipes import get_recipe
from nanotir.rl.models import load_models, load_policy
from nanotir.run import progress, setup


@pytest.mark.parametrize("is_on", [False, True])
def test_compile_reaches_the_policy_the_reference_and_the_critic(tiny_model, monkeypatch, is_on):
    compiled = []
    monkeypatch.setattr(policy, "check_compiler", lambda: None)
    monkeypatch.setattr(policy, "compile_parts", lambda *parts: compiled.append(parts))
    cfg = get_recipe(advantage="ppo", kl_coef=0.1, compile=is_on)
    load_models(load_policy(tiny_model, cfg), tiny_model, cfg)
    assert len(compiled) == 3 * is_on


def test_a_shown_episode_has_no_control_characters(capsys):
    text = "a\x1b[2J\r\x9b\x07\n\tb"
    setup._show_solved([{"correct": True, "calls": [], "question": "Q", "response": text}])
    assert "a?[2J???\n\tb" in capsys.readouterr().out


def test_a_run_shows_the_time_left(run, tiny_model, tmp_path, capsys, monkeypatch):
    ticks = iter(range(0, 10**9, 3600))  # so an evaluation takes an hour
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    held_out = write_jsonl(tmp_path / "h.jsonl", [{"question": q, "answer": 1} for q in "ABCD"])
    flags = ["--recipe", "smoke", "--model", tiny_model, "--sampler", "transformers", "--out", "r"]
    flags += ["--trajectories", "None", "--max-response-tokens", 17, "--eval-every", 2]
    run("train.py", *flags, "--eval-problems", held_out, "--base-eval-limit", 1)
    shown = capsys.readouterr().out

    # A step's rollout and its updates take an hour each, and one step remains after the first.
    assert re.findall(r"(\S+) of RL left", shown) == ["2:00:00"]
    scores = json.loads((tmp_path / "r" / "eval.json").read_text())
    assert (scores["base"]["problems"], scores["rl"]["problems"]) == (1, 4)
