"""Messages become tokens, and a call that one format writes is read back."""

import json
import random

import pytest
from helpers import END, QUESTION, call_text, ids, play, prints, save_tiny_model, says, write_jsonl

from nanotir.chat import Chat, call_message
from nanotir.chat.messages import python_tool
from nanotir.data import load_trajectories

MESSAGES = [
    {"role": "user", "content": "Q?"},
    call_message("<think>\nFirst.\n</think>\n\nTry.", "print(6 * 7)"),
    {"role": "tool", "content": "42"},
    call_message("<think>\nSecond.\n</think>\n\nCheck.", 'print("ab")'),
    {"role": "tool", "content": "ab"},
    {"role": "assistant", "content": "<think>\nThird.\n</think>\n\n\\boxed{42}"},
]


def turns(chat):
    return [
        call_text(chat, "print(6 * 7)", MESSAGES[1]["content"] + "\n"),
        call_text(chat, 'print("ab")', MESSAGES[3]["content"] + "\n"),
        MESSAGES[5]["content"] + END,
    ]


def trained_text(chat, tokens, mask):
    return chat.decode([token for token, by_model in zip(tokens, mask, strict=True) if by_model])


def test_sft_builds_the_tokens_of_a_rollout(chat, sandbox):
    (episode,), _ = play(chat, sandbox, turns(chat))
    assert chat.encode(MESSAGES) == (episode.tokens, episode.mask)
    assert trained_text(chat, episode.tokens, episode.mask) == "".join(turns(chat))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_instruct_2507"])
def test_qwen_templates(public_data, tmp_path, sandbox, name):
    template = (public_data / "templates" / f"{name}.jinja").read_text()
    chat = Chat(save_tiny_model(tmp_path, template=template), "hermes", "")
    chat.format = "hermes"
    tokens, mask = chat.encode(MESSAGES)
    whole = chat.tokenizer.apply_chat_template(MESSAGES, tools=[python_tool()], tokenize=False)
    assert tokens == ids(chat, whole.removesuffix("\n"))
    assert trained_text(chat, tokens, mask) == "".join(turns(chat))
    (episode,), _ = play(chat, sandbox, turns(chat))
    assert (episode.tokens, episode.mask) == (tokens, mask)

    # Qwen3's template would drop the earlier reasoning here.
    longer, _ = chat.encode([*MESSAGES, {"role": "user", "content": "More?"}])
    follow_up = f"\n<|im_start|>user\nMore?{END}\n<|im_start|>assistant\n"
    assert longer == tokens + ids(chat, follow_up)


def test_a_written_call_is_found_again(chat):
    rng = random.Random(0)
    pieces = ["x", " ", "\n", '"', "\\", "{", "}", "é", "`", "print(1)"]
    for _ in range(200):
        prose, code = ("".join(rng.choices(pieces, k=rng.randint(0, 8))) for _ in range(2))
        if "```" in prose + code:
            continue
        call = chat.find_call(
            chat._write_turn(call_message(prose, code)), ended=chat.format == "hermes"
        )
        assert (call.prose, call.code, call.error) == (prose, code, None)


def test_a_fence_inside_a_hermes_call_is_stripped(tiny_model):
    chat = Chat(tiny_model, "hermes", "")
    chat.format = "hermes"
    assert (
        chat.find_call(call_text(chat, "```python\nprint(1)\n```"), ended=True).code == "print(1)"
    )


def test_printed_control_tokens_stay_text(chat):
    added = chat.tokenizer.get_added_vocab()

    def controls(output):
        return [token for token in chat.tool_reply(output) if token in added.values()]

    assert controls("".join(added) * 2) == controls("plain")


@pytest.mark.parametrize(
    "order, note",
    [
        ([1, 2], "At turn 1: expected system or question, found call."),
        ([0, 2, 5], "At turn 2: expected call or answer or end, found output."),
        ([0, 1, 5], "At turn 3: expected output, found answer."),
        ([0, 1], "At turn 3: expected output, found end."),
        ([0, 1, 2, 0], "At turn 4: expected call or answer or end, found question."),
    ],
)
def test_a_turn_out_of_order_is_refused_and_named(chat, order, note):
    with pytest.raises(ValueError, match="not in the order") as refusal:
        chat.encode([MESSAGES[i] for i in order])
    assert refusal.value.__notes__ == [note]


def test_a_template_that_refuses_a_system_message_gets_a_clear_error(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}"
        "{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    with pytest.raises(ValueError, match="No system"):
        Chat(save_tiny_model(tmp_path, template=template), "fenced", "Hi.").prompt("Q?")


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


@pytest.mark.parametrize(
    "second, output, is_kept",
    [
        ("print(x + 1)", "3", False),
        ("x += 1", "", False),
        ("print(math.pi)", "3.14", False),
        ("print(x + 1)", "NameError: name 'x' is not defined", True),
        ("x = 5\nprint(x)", "5", True),
        ("print([x for x in 'ab'])", "['a', 'b']", True),
    ],
)
def test_calls_may_not_share_variables(chat, second, output, is_kept):
    first = [call_message("", "import math\nx = 2"), prints("")]
    messages = [QUESTION, *first, call_message("", second), prints(output), says("Done.")]
    if is_kept:
        assert any(chat.encode(messages)[1])
    else:
        with pytest.raises(ValueError, match="earlier call's variables"):
            chat.encode(messages)


def test_a_draft_that_rl_would_run_is_refused(tiny_model):
    fenced, hermes = Chat(tiny_model, "fenced", ""), Chat(tiny_model, "hermes", "")
    draft = "<think>\nPerhaps:\n```python\nprint(1)\n```\nNo.\n</think>\n"
    for turns in ([call_message(draft, "2"), prints("2"), says("2")], [says(draft + "2")]):
        assert any(hermes.encode([QUESTION, *turns])[1])
        with pytest.raises(ValueError, match="RL would run it"):
            fenced.encode([QUESTION, *turns])
    tokens, _ = fenced.encode(
        [QUESTION, says("```python\nprint(1)\n```\n")]
    )  # a program as the answer
    assert fenced.decode(tokens).endswith("```<|im_end|>")
