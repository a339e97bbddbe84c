"""What is saved is sound, has one writer, and works without nanotir."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    ASKS,
    END,
    QUESTION,
    ROOT,
    TEMPLATE,
    XML_CALL,
    ScriptedSampler,
    chatml,
    ids,
    play,
    prints,
    save_tiny_model,
    says,
    trajectory,
    write_jsonl,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nanotir.chat import Chat, call_message, named_call_message
from nanotir.errors import TrainingError
from nanotir.files import locked_folder
from nanotir.policy import Policy
from nanotir.recipes import Config, get_recipe
from nanotir.rl.agent import load_chat
from nanotir.rollout import Agent, rollout
from nanotir.run.checkpoint import Checkpoint
from nanotir.run.folder import RunFolder
from nanotir.run.saved_model import config_for_model, save_model
from nanotir.sandbox import Sandbox
from nanotir.tools import load_tools
from nanotir.train import train

FORMATS = [
    pytest.param({"call_format": name, "plain_dialogue": plain}, id=name + "-plain" * plain)
    for name in ("fenced", "hermes")
    for plain in (False, True)
]


def price(item: str, count: int) -> str:
    """Look up what some items cost.

    Args:
        item: The item's name.
        count: How many.
    """
    return f"{item!r} costs {count * 2}"


def saved(model, folder, **settings):
    """Save `model` as a run with these settings would. Return the folder and the run's `Chat`."""
    cfg = Config(model=model, **settings)
    chat = load_chat(cfg)
    save_model(Policy(model, torch.float32), folder, chat, cfg, set())
    return str(folder), chat


# What other programs read.


@pytest.mark.parametrize("template", [TEMPLATE, None, {"default": chatml(), "tool_use": TEMPLATE}])
@pytest.mark.parametrize("settings", FORMATS)
def test_the_chat_template_stays_as_it_was(tmp_path, template, settings):
    model = save_tiny_model(tmp_path / "start", template=template)
    folder, chat = saved(model, tmp_path / "saved", **settings)
    assert AutoTokenizer.from_pretrained(folder).chat_template == template
    assert load_chat(config_for_model(folder, [])).prompt("Q?") == chat.prompt("Q?")


@pytest.mark.parametrize("settings", FORMATS)
def test_generate_is_told_only_where_a_turn_ends(tiny_model, tmp_path, settings):
    folder, chat = saved(tiny_model, tmp_path / "saved", **settings)
    given = json.loads((tmp_path / "saved/generation_config.json").read_text())
    assert given.keys() == {"eos_token_id", "pad_token_id", "transformers_version"}
    assert given["eos_token_id"] == list(chat.stop_ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_instruct_2507"])
@pytest.mark.parametrize("settings", FORMATS)
def test_trl_takes_the_saved_model_with_tools(tmp_path, name, settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, chat_template_utils

    template = getattr(chat_template_utils, f"{name}_chat_template")
    model = save_tiny_model(tmp_path / "start", template=template)
    trainer = GRPOTrainer(
        model=saved(model, tmp_path / "saved", **settings)[0],
        tools=[price],
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "Q?"}]}] * 2),
        args=GRPOConfig(tmp_path / "out", max_steps=1, max_completion_length=8, bf16=False),
    )
    trainer.train()
    assert trainer.state.global_step == 1


# The model card's tool loop.


def card_script(folder):
    card = Path(folder, "README.md").read_text()
    (script,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    assert ("with no sandbox" in card) == ("subprocess" in script)
    return script


def play_card(folder, chat, turns, monkeypatch):
    """Run the card's `solve` with a model that writes these turns, and then never ends."""
    monkeypatch.chdir(folder)
    names = {"price": price}
    exec(card_script(folder), names)
    to_write = [token for turn in turns for token in ids(chat, turn)]

    def force_next_token(module, inputs, logits):
        logits[0, -1, to_write.pop(0) if to_write else ids(chat, "x")[0]] = 1e9

    names["model"].lm_head.register_forward_hook(force_next_token)
    return names["solve"]("Q?")


def check_card(model, folder, calls, sandbox, monkeypatch, last=None, **settings):
    """Check that the card's loop and a rollout make the same text of the same turns."""
    settings = {"system_prompt": "Be {brief}, it's #1.", "max_response_tokens": 1500} | settings
    folder, chat = saved(model, folder, **settings)
    cfg = Config(**settings)
    messages = [QUESTION]
    for call in calls:
        messages += [call, prints("")]
    pieces = chat.pieces(*chat.encode([*messages, says("Two.")]))
    turns = [text for by_model, text in pieces if by_model]
    turns[-1] = last or turns[-1]
    agent = Agent(
        chat,
        ScriptedSampler(chat, [turns]),
        sandbox,
        cfg.max_response_tokens,
        cfg.max_calls,
        budget_notice=cfg.budget_notice,
        toolbox=load_tools(cfg.tools),
    )
    (episode,) = rollout(agent, [cfg.phrase("Q?")], seed=0)
    assert len(episode.calls) == min(len(calls), cfg.max_calls)
    assert play_card(folder, chat, turns, monkeypatch) == chat.decode(episode.tokens)


CALLS = [call_message("So:", 'print("<é>")\n6 * 7'), call_message("", "print(1)\n1 / 0")]


@pytest.mark.parametrize("settings", FORMATS)
@pytest.mark.parametrize(
    "template",
    [TEMPLATE, chatml(), None, chatml(ASKS, XML_CALL), chatml(ASKS, opening="<think>\n")],
    ids=["declares tools", "knows no tools", "none", "xml", "opens think"],
)
def test_the_cards_loop_gives_the_training_text(tmp_path, sandbox, monkeypatch, template, settings):
    model = save_tiny_model(tmp_path / "start", template=template)
    check_card(model, tmp_path / "saved", CALLS, sandbox, monkeypatch, **settings)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_instruct_2507", "llama3_1"])
def test_also_with_a_public_template(public_data, tmp_path, sandbox, monkeypatch, name):
    template = (public_data / f"templates/{name}.jinja").read_text().replace("<|eot_id|>", END)
    model = save_tiny_model(tmp_path / "start", template=template)
    check_card(model, tmp_path / "saved", CALLS, sandbox, monkeypatch, call_format="hermes")


@pytest.mark.parametrize("template", [chatml(), chatml(ASKS, XML_CALL)], ids=["json", "xml"])
def test_also_with_a_named_tool_and_a_draft(tmp_path, sandbox, monkeypatch, template):
    model = save_tiny_model(tmp_path / "start", template=template)
    draft = "<think><tool_call>No.</tool_call></think>"
    calls = [named_call_message(draft, "price", {"item": "12", "count": 3})]
    settings = {"call_format": "hermes", "tools": (f"{__file__}:price",)}
    check_card(model, tmp_path / "saved", calls, sandbox, monkeypatch, **settings)


@pytest.mark.parametrize(
    "calls, last, settings",
    [
        (CALLS, None, {"max_calls": 1}),
        (CALLS, "```python\n1\n```\nOne." + END, {"max_calls": 2, "budget_notice": "No more."}),
        (CALLS, "Two.</answer>", {"plain_dialogue": True, "reply_start": "<think>"}),
        (CALLS, None, {"question_templates": ("math=Solve {question} now.",)}),
        ([call_message("", "def f(:")], None, {}),
        ([], None, {"tool": False}),
    ],
    ids=["too many calls", "notice", "ending", "templates", "syntax", "no tool"],
)
def test_also_with_other_settings(
    tiny_model, tmp_path, sandbox, monkeypatch, calls, last, settings
):
    check_card(tiny_model, tmp_path / "saved", calls, sandbox, monkeypatch, last, **settings)


def test_also_with_a_call_in_a_list(tiny_model, tmp_path, sandbox, monkeypatch):
    folder, chat = saved(tiny_model, tmp_path / "saved", system_prompt="")
    turns = ["1. Run:\n   ```python\n   x = 6\n   x * 7\n   ```\n", "Done." + END]
    (episode,), _ = play(chat, sandbox, turns)
    assert play_card(folder, chat, turns, monkeypatch) == chat.decode(episode.tokens)


def test_also_with_a_long_output_and_a_timeout(tiny_model, tmp_path, monkeypatch):
    calls = [call_message("", "list(range(99))"), call_message("", "while True: pass")]
    with Sandbox(1, timeout=2, max_output=80) as sandbox:
        limits = {"tool_timeout": 2, "max_tool_output": 80}
        check_card(tiny_model, tmp_path / "saved", calls, sandbox, monkeypatch, **limits)


def test_the_cards_script_runs_a_trained_model_without_nanotir(taught, tmp_path):
    model, chat, _ = taught
    call_format = "fenced" if chat.dialogue()["calls"] == "fenced" else "hermes"
    folder, _ = saved(model, tmp_path / "saved", call_format=call_format, system_prompt="")
    script = card_script(folder).replace("What is 12 * 34?", "Q?")
    script = "import sys; sys.modules['nanotir'] = None\n" + script
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    right = [chat.decode(chat.encode(trajectory(box=box).messages)[0]) for box in ("42", "43")]
    assert printed.removesuffix("\n") in right


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "linear", "factor": 2.0}])
def test_the_config_has_the_names_that_transformers_4_reads(tmp_path, scaling):
    rope = {"rope_type": "default", "rope_theta": 5e5} | scaling
    model = save_tiny_model(tmp_path / "start", rope_parameters=rope)
    folder, _ = saved(model, tmp_path / "saved")
    config = json.loads((tmp_path / "saved/config.json").read_text())
    assert config["rope_theta"] == 5e5 and config.get("rope_scaling", {}).items() >= scaling.items()
    assert AutoConfig.from_pretrained(folder).rope_parameters == rope
    tokenizer = json.loads((tmp_path / "saved/tokenizer_config.json").read_text())
    assert not isinstance(tokenizer.get("extra_special_tokens"), list)
    assert tokenizer["tokenizer_class"] != "TokenizersBackend"


def test_the_model_card(tiny_model, tmp_path):
    train(get_recipe("smoke", model=tiny_model, steps=1, out=tmp_path / "run"))
    card = (tmp_path / "run/model/README.md").read_text()
    assert all(part in card for part in (Config.system_prompt, "`fenced`", "avg@1", "--ask"))
    assert str(tmp_path.parent) not in card and str(ROOT) not in card
    assert card.count("## Held-out scores") == 1 and card_script(tmp_path / "run/model")
    # `make demo` installs the requirements into .venv, and no `nanotir` command.
    assert "    .venv/bin/python evaluate.py --model" in card and "nanotir evaluate" not in card


def test_lora_is_refused_if_it_could_not_learn_to_stop(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    end = Chat(tiny_model, "fenced", "").stop_ids[-1]
    weight = model.get_output_embeddings().weight.data
    weight[10:20] = weight[end] + 1e-4 * torch.randn(10, weight.shape[1])
    model.save_pretrained(save_tiny_model(tmp_path / "base"))
    with pytest.raises(ValueError, match="never trained on <.im_end.>.*--plain-dialogue"):
        train(get_recipe("smoke", model=tmp_path / "base", lora_rank=2, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_zeros_in_the_middle_of_a_checkpoint_are_refused(tiny_model, tmp_path):
    policy = Policy(tiny_model, torch.float32)
    Checkpoint(tmp_path, "rl", policy).save()
    (file,) = tmp_path.glob("checkpoint/1/*.distcp")
    content = file.read_bytes()
    at = content.index(policy.model.lm_head.weight.detach().numpy().tobytes()) + 2048
    file.write_bytes(content[:at] + bytes(1024) + content[at + 1024 :])
    with pytest.raises(TrainingError, match="distcp is damaged"):
        Checkpoint(tmp_path, "rl", policy)


def test_a_run_holds_its_folder_before_it_has_written_anything(tmp_path):
    out = str(tmp_path / "runs/new")
    with RunFolder(out, "a", "train") as first:
        with pytest.raises(FileExistsError, match="a run is going on"):
            RunFolder(out, "b", "train")
        first.start(Config())
    with RunFolder(out, "b", "train") as second, pytest.raises(ValueError, match="--seed was 0"):
        second.check(replace(Config(), seed=1))


def test_curate_refuses_an_output_that_another_is_writing(run, tmp_path):
    source = write_jsonl(tmp_path / "p.jsonl", [{"question": "Q?", "answer": 1}])
    with (
        locked_folder(tmp_path / ".mix.jsonl.lock", tmp_path),
        pytest.raises(SystemExit, match="a run is going on in mix.jsonl"),
    ):
        run("curate.py", "mix", source, "--out", "mix.jsonl")
    run("curate.py", "mix", source, "--out", "mix.jsonl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mix.jsonl", "p.jsonl"]
