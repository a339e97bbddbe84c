"""The policy, the reference and the critic that an RL run loads."""

import pytest
import torch
from helpers import read_jsonl, trajectory

from nanotir.data import Problem
from nanotir.policy import Policy
from nanotir.policy import model as policy
from nanotir.recipes import get_recipe
from nanotir.rl.agent import load_agent, load_chat
from nanotir.rl.models import load_models, load_policy
from nanotir.run.folder import RunFolder
from nanotir.sft import make_examples, sft
from nanotir.train import train_rl


def test_the_reference_is_the_policy_that_rl_was_given(tiny_model, tmp_path):
    settings = {"max_response_tokens": 6, "overlong_buffer": 0, "sft_lr": 0.01, "kl_coef": 0.1}
    settings |= {"model": tiny_model, "sampler": "transformers", "dtype": "float32"}
    for steps in (1, 2):  # the second call resumes
        cfg = get_recipe("smoke", steps=steps, lr=1e-7, **settings)
        policy, chat = Policy(tiny_model, torch.float32), load_chat(cfg)
        with RunFolder(str(tmp_path), "mine", script="mine") as log:
            log.start(cfg)
            if steps == 1:
                sft(policy, make_examples([trajectory()], chat, set(), cfg), cfg, log.path)
            agent = load_agent(cfg, chat)
            with agent.sandbox:
                train_rl(policy, agent, [Problem("Q?", "1")], {}, log, cfg)
    assert [step["kl"] < 1e-6 for step in read_jsonl(tmp_path / "metrics.jsonl")] == [True, True]


def test_rl_steps_with_the_recipes_betas(run, trouble_flags, trouble, monkeypatch):
    seen, step = [], torch.optim.AdamW.step

    def watched_step(optimizer):
        seen.append(optimizer.param_groups[0]["betas"])
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched_step)
    run(
        "train.py",
        *trouble_flags,
        "--steps",
        1,
        "--advantage",
        "ppo",
        "--critic-warmup",
        0,
        "--adam-betas",
        0.8,
        0.7,
    )
    assert seen == [(0.9, 0.95)] + [(0.8, 0.7)] * 4  # SFT, then policy and critic twice


@pytest.mark.parametrize("is_on", [False, True])
def test_compile_reaches_the_policy_the_reference_and_the_critic(tiny_model, monkeypatch, is_on):
    compiled = []
    monkeypatch.setattr(policy, "check_compiler", lambda: None)
    monkeypatch.setattr(policy, "compile_parts", lambda *parts: compiled.append(parts))
    cfg = get_recipe(advantage="ppo", kl_coef=0.1, compile=is_on)
    load_models(load_policy(tiny_model, cfg), tiny_model, cfg)
    assert len(compiled) == 3 * is_on
