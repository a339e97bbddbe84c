import sys

import pytest
from helpers import END, ScriptedSampler, call_text, save_tiny_model

from nanotir.recipes import Config
from nanotir.rollout import Agent, rollout
from nanotir.run.agent import load_agent, load_chat
from nanotir.run.ask import ask
from nanotir.sampler import Completion


def test_one_episode_is_shown_and_nothing_is_saved(run, taught, tmp_path, capsys):
    model, chat, _ = taught
    flags = ["--system-prompt", "", "--call-format", "hermes" if chat._hermes else "fenced"]
    flags += ["--eval-temperature", 0, "--sampler", "transformers", "--dtype", "float32"]
    run("evaluate.py", "--model", model, "--ask", "Q?", *flags)
    printed = capsys.readouterr().out
    start = chat.decode(chat.prompt("Q?"))
    assert printed.count(start) == printed.count("6*7") == printed.count("\\boxed{4") == 1
    assert chat.decode(chat.tool_reply("42")) in printed and "[stop: answer; calls: 1;" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sampler", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_its_pauses_change_no_greedy_token(tmp_path, sampler):
    model = save_tiny_model(tmp_path, head_dim=32)
    cfg = Config(model=model, sampler=sampler, dtype="float32", max_response_tokens=40)
    agent = load_agent(cfg, load_chat(cfg))
    with agent.sandbox:
        live = ask(agent, "Q?", 0, 0.0, 1.0)
        (whole,) = rollout(agent, ["Q?"], seed=0, temperature=0.0)
    agent.sampler.close()
    assert live.tokens == whole.tokens and live.response_length == 40


class Trickle(ScriptedSampler):
    """Gives a token a step, and notes what has been printed by then."""

    def __init__(self, chat, text, capsys):
        super().__init__(chat, [])
        self.left = chat.tokenizer.encode(text, add_special_tokens=False)
        self.capsys, self.printed = capsys, []

    def complete(self, request):
        self.printed.append(self.capsys.readouterr().out)
        return Completion(request.id, [self.left.pop(0)], [-1.0], "paused")

    def pause(self):
        self.queue = []
        return []


def test_it_is_live_keeps_characters_whole_and_lets_no_escape_through(
    chat, sandbox, capsys, monkeypatch
):
    call = call_text(chat, "print(chr(27) + '[2J')", "€€€€€\n")
    sampler = Trickle(chat, f"{call}done{END}", capsys)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    episode = ask(Agent(chat, sampler, sandbox, 500, 1), "Q?", 0, 1.0, 1.0)
    assert "€" in "".join(sampler.printed[:12])
    printed = "".join(sampler.printed) + capsys.readouterr().out
    plain = printed.replace("\x1b[2m", "").replace("\x1b[0m", "")
    assert plain.startswith(chat.decode(episode.tokens).replace("\x1b", "?")) and "?[2J" in plain
    assert printed.count("\x1b[2m") >= 2  # the prompt and the tool's output


@pytest.mark.parametrize(
    "flags, message", [([" "], "needs a question"), (["Q?", "--out", "x"], "saves nothing")]
)
def test_bad_input(run, tiny_model, flags, message):
    with pytest.raises(SystemExit, match=message):
        run("evaluate.py", "--model", tiny_model, "--ask", *flags)
