"""Chat on the traits of today's templates: named tools, <think>, other call syntaxes, fences."""

import json
import random
import textwrap

import pytest
from helpers import ASKS, END, XML_CALL, chatml, ids, play, tiny_tokenizer
from transformers import GenerationConfig

from nanotir.chat import PYTHON, Call, Chat, call_message, named_call_message
from nanotir.data import load_trajectories

Q = {"role": "user", "content": "Q?"}
OUTPUT = {"role": "tool", "content": "42"}
ANSWER = {"role": "assistant", "content": "\\boxed{42}"}
JSON_CALL = "<tool_call>{{ f | tojson }}</tool_call>"


def schema(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": "Look it up.", "parameters": parameters}
    return {"type": "function", "function": function}


PRICE = schema(
    "price",
    item={"type": "string", "description": "Its name."},
    count={"type": "integer"},
    gift={"type": "boolean"},
    size={"type": "string", "enum": ["S", "L"], "nullable": True},
)


def call(code):
    function = {"name": PYTHON, "arguments": {"code": code}}
    return f"<tool_call>\n{json.dumps(function)}\n</tool_call>"


def reply(text):
    return {"role": "assistant", "content": text}


def written(chat, messages):
    return [text for by_model, text in chat.pieces(*chat.encode(messages)) if by_model]


@pytest.fixture
def make(tmp_path):
    def make(template, call_format="hermes", system_prompt="", tokens=(), **settings):
        tokenizer = tiny_tokenizer(template)
        tokenizer.add_tokens(list(tokens), special_tokens=True)
        tokenizer.save_pretrained(tmp_path)
        return Chat(str(tmp_path), call_format, system_prompt, **settings)

    return make


# Named tools, and hermes on a template that knows none.

DECLARATION = (
    'Call a tool as <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>\n'
    "code_interpreter(code: string): Run a Python program and return what it prints.\n"
    "price(item: string, count?: integer, gift?: boolean, "
    'size?: {"type": "string", "enum": ["S", "L"], "nullable": true}): Look it up. item: Its name.'
)


def test_tools_are_declared_after_the_system_prompt_or_a_trajectorys_own(make):
    chat = make(chatml(), system_prompt="Hi.", tools=[PRICE])
    assert f"system\nHi.\n\n{DECLARATION}{END}" in chat.decode(chat.prompt("Q?"))
    tokens, _ = chat.encode([{"role": "system", "content": "Own."}, Q])
    assert f"system\nOwn.\n\n{DECLARATION}{END}" in chat.decode(tokens)


@pytest.mark.parametrize("refusal", ["{{ raise_exception('No.') }}", "{% continue %}"])
def test_with_no_system_role_the_question_holds_the_declaration(make, refusal):
    chat = make(chatml(each="{% if m.role == 'system' %}" + refusal + "{% endif %}"), tools=[PRICE])
    assert chat.decode(chat.prompt("Q?")).startswith(f"<|im_start|>user\n{DECLARATION}\n\nQ?")


def test_a_template_declares_the_tools_only_if_it_shows_them_all(make):
    shows_all = make(chatml(ASKS, JSON_CALL), tools=[PRICE])
    assert DECLARATION not in shows_all.decode(shows_all.prompt("Q?"))
    shows_one = make(chatml(ASKS.replace("tools |", "tools[0] |"), JSON_CALL), tools=[PRICE])
    assert DECLARATION in shows_one.decode(shows_one.prompt("Q?"))


@pytest.mark.parametrize("template", [chatml(), None])
def test_a_saved_tokenizer_gives_the_same_prompt(make, tmp_path, template):
    chat = make(template, system_prompt="Hi.", tools=[PRICE])
    chat.tokenizer.save_pretrained(tmp_path / "saved")
    saved = Chat(str(tmp_path / "saved"), "hermes", "Hi.", tools=[PRICE])
    messages = [Q, call_message("", "1"), OUTPUT, ANSWER]
    assert saved.encode(messages) == chat.encode(messages)


@pytest.mark.parametrize(
    "template",
    [chatml(), None, chatml(ASKS, XML_CALL), chatml(ASKS, JSON_CALL, "<think>\n")],
    ids=["no tools", "plain", "xml", "opens think"],
)
def test_a_rollout_gives_the_tokens_that_sft_does(make, sandbox, template):
    chat = make(template)
    messages = [Q, call_message("Try.", "print(6 * 7)"), OUTPUT, ANSWER]
    (episode,), _ = play(chat, sandbox, written(chat, messages))
    assert (episode.tokens, episode.mask) == chat.encode(messages)


@pytest.mark.parametrize("head", ["", ASKS])
def test_with_no_tool_role_output_comes_in_a_users_turn(make, head):
    each = "{% if m.role == 'tool' %}{{ raise_exception('No.') }}{% endif %}"
    chat = make(chatml(head, each=each))
    frame = (
        f"\n<|im_start|>user\n<tool_response>\n42\n</tool_response>{END}\n<|im_start|>assistant\n"
    )
    assert chat.decode(chat.tool_reply("42")) == frame


def test_a_base_models_call_may_end_in_words_and_may_hold_them(make):
    chat = make(None)
    assert chat.find_call(call("1") + "\nUser:", ended=False).code == "1"
    paused = call("print('</answer>')").partition("')")[0]
    assert not chat.has_ending(paused) and chat.find_call(paused, ended=False) is None


@pytest.mark.parametrize("syntax", [JSON_CALL, XML_CALL])
def test_a_named_call_is_read_back_with_its_types(make, syntax):
    chat = make(chatml(ASKS, syntax), tools=[PRICE])
    arguments = {"item": "12", "count": 12, "gift": True, "size": None}
    turn, _ = written(chat, [Q, named_call_message("", "price", arguments), OUTPUT, ANSWER])
    found = chat.find_call(turn.removesuffix(END), ended=True)
    assert found == Call("", "", name="price", arguments=arguments)


def test_a_bad_named_call_is_answered_and_a_stored_one_is_dropped_by_name(make):
    chat = make(chatml(), tools=[PRICE])
    unknown = chat.find_call('<tool_call>{"name": "cost", "arguments": {}}</tool_call>', ended=True)
    assert '"code_interpreter", "price"' in unknown.error
    listed = chat.find_call('<tool_call>{"name": "price", "arguments": []}</tool_call>', ended=True)
    assert "must be an object" in listed.error and listed.name == "price"
    with pytest.raises(ValueError, match='unknown tool "cost"'):
        chat.encode([Q, named_call_message("", "cost", {}), OUTPUT, ANSWER])


def test_tools_need_hermes_and_names_of_their_own(make):
    with pytest.raises(ValueError, match="--call-format hermes"):
        make(chatml(), "fenced", tools=[PRICE])
    with pytest.raises(ValueError, match="share a name"):
        make(chatml(), tools=[schema(PYTHON)])


def test_a_second_call_in_a_turn_is_never_passed_over_in_silence(make):
    chat = make(chatml())
    first = chat.find_call(call("1") + call("2"), ended=True)
    assert first.code == "1" and "Only the first" in first.notice
    both = call_message("", "1")
    both["tool_calls"] *= 2
    with pytest.raises(ValueError, match="several calls"):
        chat.encode([Q, both, OUTPUT, OUTPUT, ANSWER])


def test_tau_bench_encodes(make, public_data, tmp_path):
    rows = json.loads((public_data / "trajectories" / "taubench_gpt4o_airline.json").read_text())
    names = set()
    for row in rows:
        while row["traj"][-1]["role"] != "assistant" or row["traj"][-1].get("tool_calls"):
            row["traj"].pop()
        names |= {message["name"] for message in row["traj"] if message["role"] == "tool"}
    (tmp_path / "cut.json").write_text(json.dumps([{"messages": row["traj"]} for row in rows]))
    chat = make(chatml(), tools=[schema(name) for name in sorted(names)])
    for trajectory in load_trajectories(str(tmp_path / "cut.json")):
        replies = [message for message in trajectory.messages if message["role"] == "assistant"]
        assert len(written(chat, trajectory.messages)) == len(replies)


@pytest.mark.parametrize("role", ["ai", "agent", "student", "critic", ""])
def test_an_unknown_role_is_refused_by_name(make, role):
    with pytest.raises(ValueError, match=f"the role '{role}'"):
        make(chatml()).encode([Q, {"role": role, "content": "x"}])


# <think>


@pytest.mark.parametrize(
    "turn, code",
    [
        (f"<think>Or {call('1')}? No.</think>\n{call('2')}", "2"),
        (f"<think>I need a <tool_call>.</think>{call('2')}", "2"),
        (f"<think>a</think>b<think>{call('1')}</think>{call('2')}", "2"),
        (f"{call('1')} No.</think>{call('2')}", "2"),
        (f"{call('2')}<think>{call('1')}</think>", "2"),
        (call("print('<think>')"), "print('<think>')"),
        (call("print('</think>')"), "print('</think>')"),
        ("<think>No <tool_call> today.</think>\\boxed{2}", None),
        (f"<think>Never closed. {call('1')}", None),
    ],
)
def test_text_in_think_is_no_hermes_call(make, turn, code):
    found = make(chatml(ASKS)).find_call(turn, ended=True)
    assert (found and (found.code, found.error, found.notice)) == (code and (code, None, ""))


@pytest.mark.parametrize(
    "opening, start", [("<think>\n", ""), ("", "<think>\n"), ["<think>\n"] * 2]
)
def test_a_think_that_we_opened(make, opening, start):
    chat = make(chatml(ASKS, opening=opening), reply_start=start)
    assert chat.find_call(f"Or {call('1')}", ended=True) is None
    assert chat.find_call(f"A <tool_call>?</think>{call('2')}", ended=True).code == "2"
    for stored in ("<think>\nEasy.\n</think>\n2", "Easy.\n</think>\n2"):
        text = chat.decode(chat.encode([Q, reply(stored)])[0])
        assert text.endswith(f"assistant\n<think>\nEasy.\n</think>\n2{END}")


SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    "template, start, thinks",
    [
        (chatml(opening="<think>\n"), "", True),
        (chatml(opening=SWITCH), "", True),
        (chatml(opening=SWITCH), "<think>\n", True),
        (chatml(opening=SWITCH), "<think>\n\n</think>\n\n", False),
        (chatml(opening="<think></think>"), "", False),
        (chatml(), "", False),
        (chatml(), "<think>", False),
        (None, "<think>", False),
    ],
)
def test_a_model_thinks_if_its_own_template_says_so(make, template, start, thinks):
    assert make(template, reply_start=start).thinks == thinks


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_instruct_2507"])
def test_of_qwens_templates_only_qwen3s_thinks(make, public_data, name):
    template = (public_data / f"templates/{name}.jinja").read_text()
    assert make(template).thinks == (name == "qwen3")


def test_a_think_that_the_template_closed_is_not_opened_again(make):
    chat = make(chatml(opening="<think></think>"), "fenced")
    assert written(chat, [Q, reply("<think>\nEasy.</think> 2")]) == [f"Easy. 2{END}"]


def test_a_stored_call_is_written_outside_think_and_a_draft_stays_text(make):
    chat = make(chatml(ASKS))
    draft = f"<think>{call('1')}</think>"
    for prose, start in [(draft, draft + "\n"), ("<think>So", "<think>So\n</think>\n\n")]:
        turn, _ = written(chat, [Q, call_message(prose, "2"), OUTPUT, ANSWER])
        assert turn == start + call("2") + END
    for unreadable in (call_message("A <tool_call>:", "2"), call_message("", "'</tool_call>'")):
        with pytest.raises(ValueError, match="could not be read back"):
            chat.encode([Q, unreadable, OUTPUT, ANSWER])


def test_a_fenced_call_runs_inside_think(make):
    chat = make(None, "fenced", reply_start="<think>")
    assert chat.find_call("So\n```python\n1\n```\n", ended=False).code == "1"
    turns = written(chat, [Q, call_message("<think>So", "1"), OUTPUT, reply("</think>42")])
    assert turns == ["So\n```python\n1\n```\n", "</think>42<|endoftext|>"]


# The template's own call, and the tokens that end a turn.


def test_an_xml_template_gets_xml_calls(make):
    chat = make(chatml(ASKS, XML_CALL))
    messages = [Q, call_message("", "if 1 < 2:\n    print('a')"), OUTPUT]
    own = chat.tokenizer.apply_chat_template(messages, tokenize=False)
    turn, _ = written(chat, [*messages, ANSWER])
    assert turn in own
    for lost in ("</parameter>", "<parameter=code>", "</function>"):
        assert lost[:10] in chat.find_call(turn.replace(lost, ""), ended=True).error


@pytest.mark.parametrize(
    "template",
    [
        chatml(ASKS, "<tool_call>{{ f.name }}<value>{{ f.arguments.code }}</value></tool_call>"),
        chatml(ASKS, JSON_CALL.replace("f |", "{'name': f.name, 'parameters': f.arguments} |")),
        chatml(ASKS, "[{{ f.name }}({{ f.arguments.code }})]"),
        chatml("{% if tools %}<tool_call>NAME<key>K</key></tool_call>{% endif %}"),
        chatml("{% if tools %}<tool_call>NAME(KEY=VALUE)</tool_call>{% endif %}"),
    ],
)
def test_another_call_syntax_is_refused_with_the_way_out(make, template):
    with pytest.raises(ValueError, match="--call-format fenced"):
        make(template)
    make(template, "fenced")


def test_the_next_roles_token_may_end_a_turn(make):
    template = ASKS + "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    chat = make(template, tokens=["<user>", "<tool>", "<assistant>"])
    pieces = chat.pieces(*chat.encode([Q, call_message("", "1"), OUTPUT, reply("ok")]))
    assert pieces[1:] == [(1, call("1") + "<tool>"), (0, "42<assistant>"), (1, "ok<user>")]
    assert chat.decode(chat.stop_ids) == "<|endoftext|><user><tool>"


def test_each_control_token_that_the_generation_config_ends_with_stops(make, tmp_path):
    chat = make(chatml(), tokens=["<stop>"])
    GenerationConfig(eos_token_id=ids(chat, "#<stop>")).save_pretrained(tmp_path)
    assert chat.decode(Chat(str(tmp_path), "fenced", "").stop_ids) == f"<|endoftext|>{END}<stop>"


# Fences.


@pytest.mark.parametrize(
    "code", ["```python\nx = 1```", "```\nx = 1\n```", "```py x = 1```", " ```python\n x = 1\n ```"]
)
def test_a_fence_around_a_hermes_calls_code_is_stripped(make, code):
    assert make(chatml()).find_call(call(code), ended=True).code == "x = 1"


def test_an_indented_fence_is_a_call_and_stops_as_any_other(make):
    chat = make(None, "fenced")
    rng = random.Random(0)
    lines = ["x = 1", "if x:\n    x = 2", "", "def f():\n    '''\n    ```\n    '''", "'</answer>'"]
    for _ in range(100):
        code = "\n".join(["y = 0", *rng.choices(lines, k=rng.randint(0, 4))])
        indent = rng.choice(["", " ", "   ", "    ", " " * 8, "\t"])
        block = textwrap.indent(f"```python\n{code}\n```\n", indent)
        turn = rng.choice(["", "1. Run:\n"]) + block
        assert chat.find_call(turn, ended=False).code == code
        assert "```python" in chat.stop_strings(turn, may_call=True)
        assert not chat.has_ending(turn) and chat.has_ending(turn + "User:")
        still_open = turn.removesuffix("```\n")
        assert chat.find_call(still_open, ended=False) is None
        assert chat.stop_strings(still_open, may_call=True) == ("```\n",)


def test_a_fence_after_a_bullet_and_a_string_at_the_margin(make):
    turn = "10. ```python\n    s = '''\nleft'''\n    ```\n"
    assert make(None, "fenced").find_call(turn, ended=False).code == "s = '''\nleft'''"


MARKUP = ["```python\n", "```python", "```", "    ```\n", "\n", " ", "1", '{"', "[", "<think>"]
MARKUP += ["</think>", "<tool_call>", "</tool_call>", "<function=", "<parameter=", "</parameter>"]


def test_repeated_markup_takes_linear_time(make):
    """A parser that searched the rest of the text again at each repeat would hang here."""
    rng = random.Random(0)
    units = MARKUP + ["".join(rng.choices(MARKUP, k=3)) for _ in range(8)] + ["x```python\n"]
    fenced, hermes, xml = make(None, "fenced"), make(None), make(chatml(ASKS, XML_CALL))
    for unit in units:
        text = unit * 100_000
        fenced.stop_strings(text, may_call=True)
        assert not hermes.has_ending(text)
        found = fenced.find_call(f"  ```python\n{text}", ended=False)
        assert found is None or "```" in unit
        found = hermes.find_call(call(f"```python{text}"), ended=True)
        assert found is None or found.error or found.code.startswith("```") or "```" in unit
        found = xml.find_call(f"<tool_call><function=f>{text}</function>", ended=True)
        assert found is None or found.error
