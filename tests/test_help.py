"""The two ways to a `Config`: `get_recipe`, and the command line with its --help."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from nanotir.flags import parse_config
from nanotir.recipes import RECIPES, Config, get_recipe
from nanotir.validation import flag_name


def test_help_explains_each_flag_and_gives_the_default_of_the_recipe(capsys):
    with pytest.raises(SystemExit) as stop:
        parse_config(["--recipe", "demyagent-4b", "-h"])
    assert stop.value.code == 0
    printed = re.sub(r"\x1b\[[\d;]*m|[╭╮╰╯│─]", "", capsys.readouterr().out)  # colours and boxes
    words = " ".join(printed.split())
    assert all(flag_name(field.name) in words for field in fields(Config))
    assert "before it is clipped. (default: 0.315)" in words and "10% warm-up" in words


@pytest.mark.parametrize("size", [None, "gpu", "demo", "smoke"])
def test_a_recipe_is_what_the_command_line_gives(size):
    for name in RECIPES:
        flags = ["--recipe", name, "--size", str(size), "--seed", "3"]
        assert get_recipe(name, size, seed=3) == parse_config(flags)


def test_a_recipe_is_more_than_a_label():
    assert get_recipe() == Config(base_eval_limit=28)
    assert get_recipe("demyagent-4b").clip_high == 0.315
    assert Config(recipe="demyagent-4b").clip_high == Config().clip_high


def test_settings_take_the_form_that_their_flags_give():
    cfg = get_recipe(
        out=Path("run"),
        eval_problems=Path("test.jsonl"),
        trajectories=None,
        group_accuracy=[0, 0.8],
        trackers=["wandb"],
        steps=np.int64(4),
        temperature=1,
    )
    flags = "--out run --eval-problems test.jsonl --trajectories None --group-accuracy 0 0.8"
    flags += " --trackers wandb --steps 4 --temperature 1"
    assert cfg == parse_config(flags.split()) and type(cfg.steps) is int


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"name": "grpo"}, "unknown recipe 'grpo'. Choose from: demo"),
        ({"size": "tiny"}, "unknown size 'tiny'"),
        ({"recipe": "smoke"}, "first argument"),
        ({"group_sise": 4}, "Did you mean 'group_size'"),
        ({"steps": 2.5}, "steps cannot be 2.5"),
        ({"steps": True}, "steps cannot be True"),
        ({"tool": "no"}, "tool cannot be 'no'"),
        ({"advantage": "dpo"}, "advantage cannot be 'dpo'"),
        ({"group_accuracy": 0.5}, "group_accuracy cannot be 0.5"),
        ({"group_size": 1}, "at least 2"),
    ],
)
def test_what_the_command_line_refuses_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        get_recipe(**arguments)
