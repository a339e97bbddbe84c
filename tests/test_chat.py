import random

import pytest
from helpers import END, call_text, ids, play, save_tiny_model

from nanotir.chat import Chat, call_message
from nanotir.chat.messages import python_tool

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
