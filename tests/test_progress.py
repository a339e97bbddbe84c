"""The time left, and the settings that only some recipes turn on."""

import json
import re
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from helpers import write_jsonl

from nanotir.flags import parse_config
from nanotir.migration import as_begun
from nanotir.policy import model as policy
from nanotir.recipes import RECIPES, get_recipe
from nanotir.rl.models import load_models, load_policy
from nanotir.run import pipeline, steps
from nanotir.validation import changed_settings


@pytest.mark.parametrize(
    "flags, limit",
    [
        ("", 28),
        ("--seed 1 --steps 3", 28),
        ("--model mine", None),
        ("--model=mine --size demo", None),
        ("--model mine --base-eval-limit 5", 5),
        ("--base-eval-limit None", None),
        ("--eval-problems mine.jsonl", None),
        ("--problems mine.jsonl", None),
        ("--no-tool", None),
        *((f"--recipe {name}", None) for name in RECIPES if name != "demo"),
        *((f"--recipe {name} --size demo", None) for name in ("grpo-tcr", "zerotir-ppo")),
    ],
)
def test_only_the_demo_as_it_is_scores_its_base_on_fewer_problems(flags, limit):
    assert parse_config(flags.split()).base_eval_limit == limit


def test_a_run_resumes_with_the_base_limit_that_it_began_with():
    assert get_recipe(model="mine").base_eval_limit is None
    saved = asdict(get_recipe())
    assert as_begun(saved, get_recipe()).base_eval_limit == 28
    del saved["base_eval_limit"]
    resumed = as_begun(saved, get_recipe())
    assert resumed.base_eval_limit is None and not changed_settings(saved, resumed, ignore=())


def test_only_new_runs_for_gpus_compile_unasked():
    for name in RECIPES:
        assert get_recipe(name).compile == (name not in ("demo", "smoke", "exercise"))
        assert not get_recipe(name, size="demo").compile
    cfg = get_recipe("grpo-tcr")
    saved = asdict(cfg)
    assert as_begun(saved, cfg).compile
    del saved["compile"]
    assert not as_begun(saved, cfg).compile
    assert as_begun(saved, cfg, {"compile"}).compile and not changed_settings(saved, cfg, ignore=())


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
    pipeline._show_solved([{"correct": True, "calls": [], "question": "Q", "response": text}])
    assert "a?[2J???\n\tb" in capsys.readouterr().out


def test_a_run_shows_the_time_left(run, tiny_model, tmp_path, capsys, monkeypatch):
    ticks = iter(range(0, 10**9, 3600))  # so an evaluation takes an hour
    monkeypatch.setattr(steps, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    held_out = write_jsonl(tmp_path / "h.jsonl", [{"question": q, "answer": 1} for q in "ABCD"])
    flags = ["--recipe", "smoke", "--model", tiny_model, "--sampler", "transformers", "--out", "r"]
    flags += ["--trajectories", "None", "--max-response-tokens", 17, "--eval-every", 2]
    run("train.py", *flags, "--eval-problems", held_out, "--base-eval-limit", 1)
    shown = capsys.readouterr().out

    # A step's rollout and two updates take an hour each, and one step remains after the first.
    assert re.findall(r"(\S+) of RL left", shown) == ["3:00:00"]
    scores = json.loads((tmp_path / "r" / "eval.json").read_text())
    assert (scores["base"]["problems"], scores["rl"]["problems"]) == (1, 4)
