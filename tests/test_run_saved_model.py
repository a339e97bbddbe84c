"""What is saved is sound, has one writer, and works without nanotir."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import ASKS, ROOT, XML_CALL, chatml, save_tiny_model, trajectory, write_jsonl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nanotir.chat import Chat, call_message, named_call_message
from nanotir.errors import TrainingError
from nanotir.files import locked_folder
from nanotir.policy import Policy
from nanotir.recipes import Config, get_recipe
from nanotir.run.checkpoint import Checkpoint
from nanotir.run.folder import RunFolder
from nanotir.run.saved_model import save_model
from nanotir.tools import load_tools
from nanotir.train import train

SCHEMAS = load_tools([f"{ROOT}/samples/shop.py:price"]).schemas


def saved(model, chat, folder):
    save_model(Policy(model, torch.float32), folder, chat, Config(), set())
    return str(folder)


def check_template(model, folder, call_format, **options):
    tools = SCHEMAS if call_format == "hermes" else ()
    chat = Chat(model, call_format, "Be {brief}, it's #1.", tools=tools, **options)
    tokenizer = AutoTokenizer.from_pretrained(saved(model, chat, folder))
    call = named_call_message("", "price", {"item": "café"}) if tools else call_message("", "1")
    turns = [{"role": "user", "content": "Q?"}, call, {"role": "tool", "content": "1"}]
    turns += [call_message("So:", 'print("<2>")'), {"role": "tool", "content": "<2>"}]
    turns += [{"role": "assistant", "content": "Two."}, {"role": "user", "content": "Sure?"}]
    for system in ([], [{"role": "system", "content": "Mine."}]):
        last = [{"role": "assistant", "content": "Yes."}]
        trained = chat.decode(chat.encode(system + turns + last)[0])
        for count in (1, 3, 5, 7):
            text = tokenizer.apply_chat_template(
                system + turns[:count], tools=tools, add_generation_prompt=True, tokenize=False
            )
            assert trained.startswith(text)
        assert trained.removeprefix(text).startswith("Yes.")
    assert tokenizer.apply_chat_template(
        turns[:1], add_generation_prompt=True, return_dict=False
    ) == chat.prompt("Q?")
    # nanotir itself still reads the model's own template, and so can take another prompt.
    prompts = [Chat(one, "fenced", "Other.", **options).prompt("Q?") for one in (model, folder)]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("call_format", ["fenced", "hermes"])
def test_the_chat_template_gives_the_training_text(tiny_model, tmp_path, call_format, plain):
    check_template(tiny_model, tmp_path / "saved", call_format, plain=plain)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_instruct_2507"])
def test_so_does_a_template_that_knows_calls(public_data, tmp_path, name):
    template = (public_data / f"templates/{name}.jinja").read_text()
    model = save_tiny_model(tmp_path / "qwen", template=template)
    check_template(model, tmp_path / "saved", "hermes")

    options = {"tools": load_tools([f"{ROOT}/samples/shop.py:stock"]).schemas, "tokenize": False}
    tokenizers = map(AutoTokenizer.from_pretrained, (model, tmp_path / "saved"))
    question = [{"role": "user", "content": "Q?"}]
    before, after = (one.apply_chat_template(question, **options) for one in tokenizers)
    assert before == after  # other tools get the model's own template


def test_and_one_that_writes_calls_in_xml(tmp_path):
    model = save_tiny_model(tmp_path / "xml", template=chatml(ASKS, XML_CALL))
    check_template(model, tmp_path / "saved", "hermes")


def test_plain_generate_stops_at_a_call_and_goes_on_after_its_output(taught, tmp_path):
    model, chat, _ = taught
    folder = saved(model, chat, tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    messages = trajectory().messages
    replies = []
    for count in (1, 3):
        inputs = tokenizer.apply_chat_template(
            messages[:count], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        replies.append(tokenizer.decode(tokens[:-1]))
    assert replies[0].endswith(("```\n", "</tool_call>")) and "output" not in replies[0]
    assert "\\boxed{4" in replies[1]


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "linear", "factor": 2.0}])
def test_the_config_has_the_names_that_transformers_4_reads(tmp_path, scaling):
    rope = {"rope_type": "default", "rope_theta": 5e5} | scaling
    model = save_tiny_model(tmp_path / "start", rope_parameters=rope)
    folder = saved(model, Chat(model, "fenced", ""), tmp_path / "saved")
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
