"""Seeded properties of the call parsers: what one format writes, every other reads back."""

import json
import random

import pytest
from helpers import END, write_jsonl

from nanotir.chat import call_message
from nanotir.data import load_trajectories

PIECES = [
    "x",
    "é",
    " = ",
    '"',
    "'",
    "\\",
    "\n",
    "\n    ",
    "{",
    "}",
    "`",
    "<",
    ">",
    "\\n",
    "\t",
    "1",
]


def text(rng):
    return "a" + "".join(rng.choices(PIECES, k=rng.randint(0, 12))).replace("```", "") + "z"


def conversation(rng):
    rounds = [(text(rng), text(rng), text(rng)) for _ in range(rng.randint(1, 4))]
    turns = [m for p, c, o in rounds for m in (call_message(p, c), {"role": "tool", "content": o})]
    question, reply = {"role": "user", "content": "Q"}, {"role": "assistant", "content": text(rng)}
    return rounds, [question, *turns, reply]


@pytest.mark.parametrize("seed", range(25))
def test_every_stored_format_gives_the_same_messages(tmp_path, seed):
    rounds, messages = conversation(random.Random(seed))
    fenced = "{}\n```python\n{}\n```\n```output\n{}\n```\n"
    retool = "{}\n<code>\n```python\n{}\n```\n</code>\n<interpreter>{}</interpreter>\n\n"
    rows = [{"messages": messages}]
    for form in (fenced, retool):
        reply = "".join(form.format(*parts) for parts in rounds) + messages[-1]["content"]
        rows.append({"question": "Q", "response": reply})
    share_gpt = [("human", "Q")]
    for prose, code, output in rounds:
        call = json.dumps({"name": "code_interpreter", "arguments": {"code": code}})
        share_gpt += [("gpt", f"{prose}\n<tool_call>{call}</tool_call>"), ("observation", output)]
    share_gpt.append(("gpt", messages[-1]["content"]))
    rows.append({"conversations": [{"from": who, "value": said} for who, said in share_gpt]})
    loaded = load_trajectories(write_jsonl(tmp_path / "t.jsonl", rows))
    assert [trajectory.messages for trajectory in loaded] == [messages] * 4


def test_a_rollout_finds_the_call_that_sft_wrote(chat):
    rng = random.Random(0)
    for _ in range(300):
        prose, code = text(rng), text(rng)
        written = chat._write_turn(call_message(prose, code))
        call = chat.find_call(written.removesuffix(END), ended=written.endswith(END))
        assert (call.prose, call.code, call.error) == (prose, code, None)


def test_a_damaged_call_never_raises_and_a_cut_one_never_runs(chat):
    rng = random.Random(0)
    for _ in range(300):
        written = chat._write_turn(call_message(text(rng), text(rng))).removesuffix(END).rstrip()
        cut, ended = rng.randrange(len(written) - 1), chat.format == "hermes"
        call = chat.find_call(written[:cut], ended=ended)
        assert call is None or call.error
        call = chat.find_call(written[:cut] + rng.choice(PIECES) + written[cut + 1 :], ended=ended)
        assert call is None or isinstance(call.code, str)
