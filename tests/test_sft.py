"""sft.py: its examples, its schedule and its command."""

import json

import pytest
from helpers import plain_logprobs, read_jsonl, trajectory, write_jsonl
from transformers import AutoModelForCausalLM

from nanotir.chat import Chat
from nanotir.data import Trajectory, load_trajectories
from nanotir.readers.overlap import question_key
from nanotir.recipes import Config, get_recipe
from nanotir.run.sft_progress import split_examples
from nanotir.sft import make_examples, sft


def test_sft_refuses_the_rl_rate(run):
    with pytest.raises(SystemExit, match="--sft-lr"):
        run("sft.py", "--lr=1e-5")


def test_sft_then_evaluate_then_collect(run, tiny_model, tmp_path):
    reply = "```python\n6*7\n```\n```output\n42\n```\n\\boxed{42}"
    rows = [{"question": "Q?", "response": reply, "answer": 42}]
    one = write_jsonl(tmp_path / "one.jsonl", rows)
    two = write_jsonl(tmp_path / "two.jsonl", [{"question": "Q?", "answer": a} for a in (42, 41)])
    heavy = "--sft-epochs 150 --sft-max-steps None --sft-lr 1e-2 --save-every 99".split()
    heavy += ["--dtype", "float32"]
    style = ["--system-prompt", "", "--call-format", "hermes"]  # which the next two must pick up
    run("sft.py", "--model", tiny_model, "--trajectories", one, "--out", "a", *heavy, *style)

    flags = ["--model", "a/sft", "--k", 2, "--eval-temperature", 0]
    run("evaluate.py", *flags, "--problems", one, two, "--out", "b")
    scores = json.loads((tmp_path / "b" / "eval.json").read_text())
    assert (scores["avg"], scores["problems"]) == (0.5, 2)
    assert [own["avg"] for own in scores["sets"].values()] == [1, 0.5]

    collect = ["collect", "--model", "a/sft", "--problems", two, "--out", "c.jsonl"]
    run("curate.py", *collect, "--temperature", 0.1)
    with pytest.raises(SystemExit, match="never overwritten"):
        run("curate.py", *collect)
    assert load_trajectories(tmp_path / "c.jsonl") == load_trajectories(one)


def test_a_question_gets_the_template_of_its_domain_in_rl_and_in_sft(tiny_model):
    templates = ["math=M {question} \\boxed{}", "code=C {question}"]
    cfg = get_recipe(model=tiny_model, question_templates=templates, system_prompt="")
    assert [cfg.phrase("{x}", domain) for domain in ("physics", "code")] == [
        "M {x} \\boxed{}",
        "C {x}",
    ]
    chat = Chat(tiny_model, **cfg.prompting())
    (example,) = make_examples([trajectory()], chat, set(), cfg)
    assert chat.decode(example["tokens"]).startswith(chat.decode(chat.prompt("M Q? \\boxed{}")))
    with pytest.raises(ValueError, match="DOMAIN=TEXT"):
        get_recipe(question_templates="math=no place for it")

    worded = Chat(tiny_model, "hermes", "", plain=True, tool_text=("Runs it.", "The code."))
    assert "code_interpreter(code: string): Runs it." in worded.decode(worded.prompt("Q?"))


def test_sft_counts_what_it_drops(chat, tiny_model, capsys):
    good = trajectory()
    rows = [
        good,
        trajectory(gold=None),
        trajectory(box=r"6 \times 7"),
        trajectory(box="41"),
        trajectory("held  OUT"),
    ]
    rows += [trajectory("x" * 500), Trajectory(good.messages[:1]), Trajectory(good.messages[1:])]
    cfg = Config(model=tiny_model, sft_max_tokens=400)
    examples = make_examples(rows, chat, {question_key("Held out")}, cfg)
    printed = capsys.readouterr().out
    assert [(row["tokens"], row["mask"]) for row in examples] == [chat.encode(good.messages)] * 2
    assert "kept 2 of 8" in printed and printed.count("dropped 1 ") == 4
    assert "dropped 2 (the boxed answer is wrong" in printed


def test_sft_warms_up_and_then_decays(policy, tmp_path, monkeypatch):
    rates = []
    monkeypatch.setattr(policy, "step", lambda lr, max_grad_norm: rates.append(lr))
    cfg = Config(sft_epochs=20, sft_max_steps=None, sft_lr=4.0, save_every=99)
    sft(policy, [{"tokens": [1, 2], "mask": [0, 1]}], cfg, tmp_path)
    assert [rates[step] for step in (0, 1, 2, 11)] == pytest.approx([2, 4, 4, 2])


def test_a_question_is_held_out_with_all_its_trajectories_or_not_at_all(tiny_model):
    cfg = get_recipe(model=tiny_model, trajectories="mine")
    rows = [trajectory(f"Q{n}?", box, box) for n in range(30) for box in ("1", "2")]
    examples = make_examples(rows, Chat(tiny_model, **cfg.prompting()), set(), cfg)
    trained, held_out = split_examples(examples, cfg)
    assert (len(trained), len(held_out)) == (54, 6)
    places = [examples.index(example) for example in held_out]
    assert len({place // 2 for place in places}) == 3
    assert split_examples(examples[:38], cfg)[1] == []  # too few questions
    assert split_examples(examples, get_recipe())[1] == []  # the demo trains on all of its own


@pytest.mark.parametrize("lr, helps", [(1e-2, True), (10, False)])
def test_sft_shows_whether_it_helped(run, tiny_model, tmp_path, capsys, lr, helps):
    rows = [trajectory(f"Q{n}?") for n in range(20)]
    file = write_jsonl(tmp_path / "mine.jsonl", map(vars, rows))
    flags = ["--sft-lr", lr, "--dtype", "float32", "--out", "out"]
    run("sft.py", "--model", tiny_model, "--trajectories", file, *flags)
    printed = capsys.readouterr().out
    result = json.loads((tmp_path / "out/sft_held_out.json").read_text())
    assert [line["step"] for line in read_jsonl(tmp_path / "out/sft_metrics.jsonl")] == [1, 2, 3]
    assert "18 of the 18" in printed

    cfg = get_recipe(model=tiny_model, trajectories="mine")
    examples = make_examples(rows, Chat(tiny_model, **cfg.prompting()), set(), cfg)
    _, held_out = split_examples(examples, cfg)
    for when, folder in (("before", tiny_model), ("after", tmp_path / "out/sft")):
        model = AutoModelForCausalLM.from_pretrained(folder).eval()
        losses = []
        for example in held_out:
            logprobs = plain_logprobs(model, example["tokens"]).tolist()
            pairs = zip(logprobs, example["mask"][1:], strict=True)
            losses += [-logprob for logprob, by_model in pairs if by_model]
        assert result[when] == pytest.approx(sum(losses) / len(losses), rel=1e-3)
    assert (result["after"] < result["before"]) == helps
    assert ("SFT did harm" in printed and "--sft-lr 1," in printed) != helps
