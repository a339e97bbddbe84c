"""run/plan.py: what a run says that it will do, and whether it then does that."""

import json
import shutil

import pytest
import torch
from helpers import save_tiny_model, trajectory, write_jsonl
from trl.chat_template_utils import qwen3_chat_template

from nanotir.policy import Policy
from nanotir.recipes import RECIPES, get_recipe
from nanotir.rl.agent import load_chat
from nanotir.run.plan import describe_episodes, weight_rms
from nanotir.run.saved_model import check_budget, config_for_model, save_model

SHORT = "--max-response-tokens 4 --overlong-buffer 0 --steps 1 --out out".split()
SAMPLING_COMMANDS = [
    "train.py --problems {}",
    "train.py --problems {} --dry-run",
    "evaluate.py --problems {}",
    "evaluate.py --ask Why?",
    "evaluate.py --chat",
    "curate.py filter --problems {} --out new",
    "curate.py collect --problems {} --out new",
]


@pytest.fixture
def problems(tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(32)]
    return write_jsonl(tmp_path / "problems.jsonl", rows)


@pytest.fixture
def trajectories(tmp_path):
    return write_jsonl(tmp_path / "sft.jsonl", [vars(trajectory(f"Q{n}?")) for n in range(4)])


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_rms_is_that_of_the_layers_matrices(tmp_path, kind):
    model = save_tiny_model(tmp_path, kind, initializer_range=0.03)  # while its norms are all 1
    assert weight_rms(get_recipe(model=model)) == pytest.approx(0.03, rel=0.15)


@pytest.mark.parametrize("name", [name for name in RECIPES if RECIPES[name].compile])
def test_a_papers_recipe_is_watched_for_a_few_percent(name):
    cfg, small = get_recipe(name), get_recipe(name, "gpu")
    eval_sets = {"aime2024": [None] * 30, "aime2025": [None] * 30}
    line = describe_episodes(eval_sets, cfg)
    assert f"--eval-every 50 adds {'1.9%' if 'zero' in name else '3.8%'}" in line
    assert "--eval-every" not in describe_episodes(eval_sets, get_recipe(name, steps=49))
    assert (cfg.save_every, cfg.save_minutes) == (None, 60)
    assert (small.eval_every, small.save_every, small.save_minutes) == (None, 8, None)


def test_rl_alone_gets_the_models_rate_and_keeps_it(run, problems, tmp_path, capsys):
    model = save_tiny_model(tmp_path / "small", initializer_range=0.02)
    run("train.py", "--model", model, "--problems", problems, *SHORT)
    printed = capsys.readouterr().out
    assert "SFT is skipped" in printed and not (tmp_path / "out/sft").exists()
    assert "RL sees 16 of the 32 (50%) problems" in printed and "pass --steps 2." in printed
    assert "--lr 1e-06" in printed

    save_tiny_model(tmp_path / "small", initializer_range=0.5)  # a resume does not measure again
    run("train.py", "--model", model, "--problems", problems, *SHORT, "--steps", 2)
    assert json.loads((tmp_path / "out/config.json").read_text())["lr"] == 1e-6


def test_trajectories_alone_give_sft_alone(run, tiny_model, trajectories, tmp_path, capsys):
    for extra in (["--dry-run"], [], []):  # the last is a resume
        run("train.py", "--model", tiny_model, "--trajectories", trajectories, *SHORT, *extra)
        printed = capsys.readouterr().out
        assert "SFT sees 4 of the 4 (100%)" in printed
        assert "RL is skipped" in printed and "Evaluation is skipped" in printed
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"sft", "sft_metrics.jsonl", "report.html"} <= written
    assert not written & {"model", "metrics.jsonl", "eval.json"}


def test_a_dry_run_without_the_weights_prints_the_rule(run, tiny_model, problems, tmp_path, capsys):
    shutil.copytree(tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    run("train.py", "--model", "bare", "--problems", problems, "--dry-run")
    assert "--lr (5.3e-05 times the RMS of the model's weights)" in capsys.readouterr().out


def test_a_run_with_no_data_for_any_stage_is_refused(run, tiny_model, problems):
    with pytest.raises(SystemExit, match="nothing to train on.*evaluate.py"):
        run("train.py", "--model", tiny_model, "--eval-problems", problems)
    with pytest.raises(SystemExit, match="--environment needs --problems"):
        run("train.py", "--model", tiny_model, "--environment", "game.py:Game")


def test_a_thinking_model_needs_a_budget_from_the_user(run, problems, tmp_path):
    model = save_tiny_model(tmp_path / "thinker", template=qwen3_chat_template)
    assert_refused_everywhere(run, model, problems)
    run("train.py", "--model", model, "--problems", problems, "--dry-run", *SHORT)


def assert_refused_everywhere(run, model, problems):
    for command in SAMPLING_COMMANDS:
        with pytest.raises(SystemExit, match="thinks before it answers.*--max-response-tokens"):
            run(*command.format(problems).split(), "--model", model)


@pytest.mark.parametrize("command", ["train.py", "sft.py", "sft.py --recipe demo"])
def test_sft_needs_no_budget_and_its_default_is_no_choice(
    run, command, trajectories, problems, tmp_path
):
    model = save_tiny_model(tmp_path / "thinker", template=qwen3_chat_template)
    run(*command.split(), "--model", model, "--trajectories", trajectories, "--out", "out")
    assert_refused_everywhere(run, "out/sft", problems)


@pytest.mark.parametrize("origin", ["the user", "RL", "an older release"])
def test_a_thinking_model_keeps_any_other_saved_budget(tmp_path, origin):
    model = save_tiny_model(tmp_path / "thinker", template=qwen3_chat_template)
    chosen = {"max_response_tokens": 500} if origin == "the user" else {}
    cfg = get_recipe(model=model, **chosen)
    folder = tmp_path / ("model" if origin == "RL" else "sft")
    chat = load_chat(cfg)
    save_model(Policy(model, torch.float32), folder, chat, cfg, set())
    if origin == "an older release":
        saved = json.loads((folder / "nanotir.json").read_text())
        del saved["budget_is_untried"]
        (folder / "nanotir.json").write_text(json.dumps(saved))
    check_budget(chat, config_for_model(str(folder), []))


def test_a_model_keeps_its_plain_dialogue(run, tiny_model, trajectories, problems, capsys):
    flags = ["--trajectories", trajectories, "--plain-dialogue", "--out", "first"]
    run("sft.py", "--model", tiny_model, *flags)
    run("train.py", "--model", "first/sft", "--problems", problems, "--dry-run")
    assert "\nUser: What is " in capsys.readouterr().out
