"""--tools through the commands: a run, its resume, and the model that it leaves."""

import json
import shutil

import pytest
from helpers import read_jsonl, write_jsonl

from nanotir.chat import call_message, named_call_message
from nanotir.data import Problem
from nanotir.recipes import get_recipe
from nanotir.rl.grading import judge
from nanotir.rollout import Episode, ToolCall
from nanotir.settings.flags import parse_config
from nanotir.train import train

SHOP = '''
def price(item: str) -> int:
    """Look up a price.

    Args:
        item: Its name.
    """
    return 7
'''
QUICK = "--size smoke --sampler transformers --max-response-tokens 4 --overlong-buffer 0".split()


def test_tools_bring_the_hermes_format():
    assert parse_config(["--tools", "shop.py:price"]).call_format == "hermes"
    assert parse_config(["--tools", "--seed", "1"]).call_format == "fenced"
    assert get_recipe(tools="shop.py:price").call_format == "hermes"
    with pytest.raises(ValueError, match="Pass --call-format hermes"):
        parse_config(["--tools", "shop.py:price", "--call-format", "fenced"])


def test_a_run_and_its_model_know_their_tools(run, tiny_model, tmp_path, capsys):
    (tmp_path / "shop.py").write_text(SHOP)
    messages = [
        {"role": "user", "content": "Q?"},
        named_call_message("", "price", {"item": "fig"}),
        {"role": "tool", "content": "7"},
        call_message("", "7"),
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "7"},
    ]
    write_jsonl(tmp_path / "sft.jsonl", [{"messages": messages}])
    flags = [*QUICK, "--model", tiny_model, "--tools", "shop.py:price"]
    flags += ["--trajectories", "sft.jsonl"]
    run("sft.py", *flags, "--out", "alone")
    run("train.py", *flags, "--out", "run")
    assert capsys.readouterr().out.count("sft.jsonl: kept 1 of 1") == 2

    shutil.copytree(tmp_path / "run" / "model", tmp_path / "copy")
    evaluate = ["evaluate.py", "--model", "copy", "--limit", 1, "--sampler", "transformers"]
    run(*evaluate)
    assert "outside the sandbox: price" in capsys.readouterr().out

    (tmp_path / "shop.py").write_text(SHOP.replace("7", "8"))
    with pytest.raises(SystemExit, match="shop.py:price has changed"):
        run("train.py", *flags, "--out", "run")
    with pytest.raises(SystemExit, match="moved or changed. Pass --tools"):
        run(*evaluate)
    run(*evaluate, "--tools", "shop.py:price")

    # Code that comes with a model is not run unasked.
    (tmp_path / "copy" / "shop.py").write_text(SHOP)
    file = tmp_path / "copy" / "nanotir.json"
    file.write_text(file.read_text().replace("/shop.py", "/copy/shop.py"))
    with pytest.raises(SystemExit, match="Pass --tools"):
        run(*evaluate)


def test_a_program_passes_functions(tiny_model, tmp_path):
    def stock(item: str) -> int:
        """Count what is left.

        Args:
            item: Its name.
        """
        return len(item)

    settings = {"sampler": "transformers", "max_response_tokens": 20, "trajectories": None}
    cfg = get_recipe("smoke", model=tiny_model, out=tmp_path, tools=[stock], **settings)
    assert train(cfg) == train(cfg)
    assert json.loads((tmp_path / "config.json").read_text())["tools"] == ["<python>:stock"]
    assert read_jsonl(tmp_path / "metrics.jsonl")[-1]["step"] == 2


def test_the_last_program_is_graded_although_another_tool_came_after_it(sandbox):
    calls = [ToolCall("", "def f(): return 7", "", True), ToolCall("", "", "7", True, "price")]
    problem = Problem("Q?", "", "code", {"test_code": "assert f() == 7"})
    assert judge(problem, Episode(calls=calls, reply="Done."), sandbox).correct
