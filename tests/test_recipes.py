"""Each recipe runs, resumes and learns, on a tiny model that has no chat template."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import Job, read_jsonl, save_tiny_model, trajectory, write_jsonl
from safetensors.torch import load_file

from nanotir.chat import Chat
from nanotir.data import Trajectory
from nanotir.policy import Policy
from nanotir.recipes import RECIPES, Config, get_recipe
from nanotir.settings.flags import parse_config
from nanotir.sft import make_examples, sft

PAPERS = [name for name in RECIPES if name not in ("demo", "smoke")]
VARIANTS = ["zerotir-reinforce --advantage reinforce --kl-coef 0.01", "zerotir-ppo --max-age 2"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The model answers 42, 43 or 44, with a call or without. 42 is right."""
    folder = tmp_path_factory.mktemp("base")
    model = save_tiny_model(folder / "random", template=None)
    rows = [trajectory(box=box, gold=box) for box in ("42", "43", "44")]
    rows += [Trajectory(row.messages[::3], row.answer) for row in rows]
    cfg = Config(model=model, sft_epochs=250, sft_max_steps=None, sft_lr=1e-2, save_every=999)
    chat, policy = Chat(model, "fenced", ""), Policy(model, torch.float32)
    sft(policy, make_examples(rows, chat, set(), cfg), cfg, folder)
    chat.tokenizer.chat_template = None
    policy.save(folder / "model", chat.tokenizer, chat.stop_ids)
    problems = write_jsonl(folder / "problems.jsonl", [{"question": "Q?", "answer": 42}])
    words = "--size smoke --sampler transformers --dtype float32 --deterministic --lr 1e-3"
    words += " --critic-lr 3e-3 --trajectories None --eval-problems None"
    words += f" --model {folder / 'model'} --problems {problems}"
    return [*words.split(), "--system-prompt", "", "--no-tool-prompt", ""]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", PAPERS + VARIANTS)
def test_it_improves_the_reward(run, flags, tmp_path, recipe):
    more = "--steps 14 --group-size 12 --max-empty-steps 99 --save-every 99 --out run".split()
    run("train.py", "--recipe", *recipe.split(), *flags, *more)
    steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    first, last = (sum(step["reward"] for step in end) / 3 for end in (steps[:3], steps[-3:]))
    assert last > first + 0.25, [step["reward"] for step in steps]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("recipe", PAPERS + VARIANTS)
def test_a_resumed_run_equals_an_unbroken_one(flags, tmp_path, recipe, ranks):
    def train(*command):
        return Job("train.py", *command, cwd=tmp_path, ranks=ranks).finish()

    check_resuming(train, recipe, flags, tmp_path)


def test_ppo_resumes_with_its_critic_and_its_carried_episodes(run, flags, tmp_path, capsys):
    def train(*command):
        run("train.py", *command)
        return capsys.readouterr().out

    check_resuming(train, "zerotir-ppo --max-age 2", flags, tmp_path)


def check_resuming(train, recipe, flags, folder):
    """Three steps in one go must equal two steps and then a third."""
    command = ["--recipe", *recipe.split(), *flags, "--lr", 1e-4]
    train(*command, "--out", "whole", "--steps", 3)
    train(*command, "--out", "resumed", "--steps", 2)
    assert "Resuming RL after step 2" in train(*command, "--out", "resumed", "--steps", 3)
    runs = folder / "whole", folder / "resumed"
    whole, resumed = (read_jsonl(run / "metrics.jsonl") for run in runs)
    for line in whole + resumed:
        del line["rollout_seconds"], line["update_seconds"], line["rank_imbalance"]
    assert whole == resumed and whole[-1]["grad_norm"] > 0
    assert ("value_loss" in whole[-1]) == ("ppo" in recipe)
    weights = (load_file(run / "model" / "model.safetensors") for run in runs)
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_empty_steps_warn_are_logged_and_then_end_the_run(run, flags, tmp_path, capsys):
    wrong = write_jsonl(tmp_path / "wrong.jsonl", [{"question": "Q?", "answer": 7}])
    command = ["--recipe", "zerotir-ppo", *flags, "--problems", wrong, "--steps", 4, "--out", "run"]
    with pytest.raises(SystemExit, match="3 steps in a row .* easier problems"):
        run("train.py", *command, "--max-empty-steps", 3)
    assert capsys.readouterr().out.count("has only 0 of 2 groups") == 3
    run("train.py", *command, "--max-empty-steps", 4)  # a last step ends the run as usual
    steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [(s["step"], s["dropped_groups"], s["grad_norm"]) for s in steps] == [
        (step, 4, None) for step in (1, 2, 3, 4)
    ]


def test_scaling_metrics_and_evaluating_the_export(run, flags, tmp_path):
    more = "--steps 1 --group-size 16 --group-accuracy None --out run".split()
    run("train.py", "--recipe", "zerotir-reinforce", *flags, *more)
    (step,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    episodes = read_jsonl(tmp_path / "run" / "episodes" / "step-0001.jsonl")
    assert {episode["reward"] for episode in episodes} == {0, 1}
    for name, has_code in [("accuracy_with_code", True), ("accuracy_without_code", False)]:
        right = [e["correct"] for e in episodes if bool(e["calls"]) == has_code]
        assert step[name] == pytest.approx(sum(right) / len(right))
    run("evaluate.py", "--model", "run/model", "--limit", 1, "--out", "scores")
    config = json.loads((tmp_path / "scores" / "config.json").read_text())
    assert (config["plain_dialogue"], config["budget_notice"]) == (True, "No calls are left.")


@pytest.mark.parametrize("recipe", ["demyagent-4b", "zerotir-ppo"])
def test_size_gpu_runs_in_float16(run, flags, tmp_path, recipe):
    less = "--size gpu --dtype float16 --steps 2 --problems-per-step 2 --critic-warmup 1"
    less += " --max-response-tokens 64 --overlong-buffer 0 --lr 1e-4 --out run"
    run("train.py", "--recipe", recipe, *flags, *less.split())
    last = read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["grad_norm"] > 0 and 0 < last["logprob_gap"] < 0.01


def test_size_gpu_keeps_the_algorithm_and_scores_the_whole_test_set():
    for name in ["demo", *PAPERS]:
        paper, cfg = RECIPES[name], get_recipe(name, "gpu")
        assert (cfg.clip_high, cfg.advantage) == (paper.clip_high, paper.advantage)
        assert cfg.model.startswith("Qwen/") and cfg.eval_problems == ("openai/gsm8k:main:test",)
        assert cfg.model.endswith("Instruct") == bool(cfg.trajectories) != paper.plain_dialogue
        assert cfg.base_eval_limit is None and cfg.eval_limit is None


def test_a_smaller_size_adds_no_overlong_penalty_to_a_recipe_that_has_none():
    assert get_recipe("grpo-t", size="demo").overlong_buffer == 0
    assert get_recipe("grpo-tcr", size="demo").overlong_buffer == Config().overlong_buffer


@pytest.mark.parametrize("name", ["zerotir-reinforce", "zerotir-ppo", "zerorl"])
def test_zerotir_starts_from_a_base_model_at_any_size(name):
    paper, small = RECIPES[name], parse_config(["--recipe", name, "--size", "demo"])
    assert (paper.model, small.model) == ("Qwen/Qwen2.5-7B", "HuggingFaceTB/SmolLM2-135M")
    assert "orz_math_57k" in paper.problems and paper.advantage == small.advantage != "grpo"
    for cfg in (paper, small):
        assert (cfg.trajectories, cfg.wrong_reward, cfg.tool_bonus) == (None, 0, 0)
        assert ("python" in cfg.prompting()["system_prompt"]) == (name != "zerorl")
        spent = replace(cfg, max_calls=0).prompting()["system_prompt"]
        assert spent.endswith(cfg.budget_notice) == (name != "zerorl")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--group-accuracy 0.8 0.2", "no group of 4"),
        ("--group-accuracy 0.01 0.1", "no group of 4"),
        ("--group-accuracy 20 80", "at most 1"),
        ("--sequence-ratio --advantage ppo", "--no-sequence-ratio"),
        ("--sequence-ratio --kl-coef 0.1", "--no-sequence-ratio"),
        ("--wrong-reward 0.7", "sum below 1"),
        ("--lam 2", "at most 1"),
        ("--max-age -1", "at least 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        parse_config(flags.split())
