"""Named tools: loading them, calling them, and episodes that use them."""

import asyncio
import functools
import json
import shutil
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import pytest
from helpers import END, ROOT, ScriptedSampler, read_jsonl, write_jsonl

from nanotir.chat import PYTHON, Chat, call_message, named_call_message
from nanotir.recipes import Config, get_recipe
from nanotir.reporting.diagnose import diagnose
from nanotir.rl.agent import load_chat
from nanotir.rl.metrics import tool_use
from nanotir.rollout import Agent, ToolCall, rollout
from nanotir.settings.flags import parse_config
from nanotir.tools import load_tools
from nanotir.train import train
from nanotir.user.loading import fingerprint, fingerprints, load_function, tool_name

ANSWER = "\\boxed{42}" + END
SOURCE = '''
def {name}(item: str) -> int:
    """Look it up.

    Args:
        item: Its name.
    """
    return {value}
'''


def tool(function):
    """Give a function a docstring that describes each of its arguments."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    function.__doc__ = "Do it.\n\nArgs:\n" + "".join(f"    {name}: One.\n" for name in names)
    return function


@tool
def price(item: str) -> int:
    return {"egg": 5}[item]


@tool
def echo(text: str) -> str:
    return text


def call(function, max_output=4096, timeout=60, **arguments):
    toolbox = load_tools([function], timeout=timeout, max_output=max_output)
    return toolbox.submit(function.__name__, arguments).result()


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    "arguments, mistake",
    [
        ({"n": 1}, None),
        ({"n": 1, "x": 2, "tags": ["a"], "unit": "g", "more": {"k": [1]}}, None),
        ({"n": 1, "tags": None}, None),
        ({}, "'n' is a required property"),
        ({"n": 1, "m": 2}, "'m' was unexpected"),
        ({"n": "1"}, "n: '1' is not of type 'integer'"),
        ({"n": True}, "n: True is not"),
        ({"n": 2.0}, "n: 2.0 is not"),
        ({"n": None}, "n: None is not"),
        ({"n": 1, "tags": ["a", 2]}, "tags[1]: 2 is not of type 'string'"),
        ({"n": 1, "unit": "lb"}, "unit: 'lb' is not one of ['g', 'kg']"),
    ],
)
def test_arguments_are_checked_before_the_function_runs(arguments, mistake):
    ran = []

    @tool
    def weigh(
        n: int,
        x: float = 0.5,
        *,
        tags: list[str] | None = None,
        unit: Literal["g", "kg"] = "g",
        more: dict[str, Any] | None = None,
    ):
        ran.append(n)

    result = call(weigh, **arguments)
    assert result.ok == bool(ran) == (mistake is None)
    assert (mistake or "") in result.stderr


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize(
    "body, text",
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero\n"),
        (lambda: sys.exit(0), "SystemExit: 0\n"),
        (lambda: (_ for _ in ()).throw(KeyboardInterrupt), "KeyboardInterrupt\n"),
        (Unprintable, "RuntimeError: no text\n"),
    ],
)
def test_whatever_is_raised_comes_back_as_text(body, text):
    @tool
    def broken():
        return body()

    result = call(broken)
    assert (result.stderr, result.ok, result.timed_out) == (text, False, False)


def test_an_unknown_name_is_a_failed_call():
    result = load_tools([price]).submit("cost", {}).result()
    assert not result.ok and "'price'" in result.stderr


def test_an_async_tool_is_awaited():
    @tool
    async def later(n: int):
        await asyncio.sleep(0)
        return {"next": n + 1}

    assert call(later, n=1).stdout == "{'next': 2}"


@pytest.mark.parametrize("text", ["x" * 20, "x" * 21, "a" + "€" * 50])
def test_output_is_cut_like_pythons(sandbox, text):
    printed = sandbox.run(f"print({text!r}, end='')", max_output=20).stdout
    assert call(echo, max_output=20, text=text).stdout == printed


def test_an_error_is_cut_too_and_a_lone_surrogate_is_replaced():
    assert len(call(price, max_output=20, item="x" * 999).stderr) < 50
    assert call(echo, text="a\ud800").stdout == "a?"


def test_a_tool_cannot_change_the_record_of_its_call():
    @tool
    def empty(items: list[int]):
        items.clear()

    items = [1]
    assert call(empty, items=items).ok and items == [1]


def test_hung_async_calls_hold_up_no_other_call():
    release = threading.Event()

    @tool
    async def hang():
        while not release.is_set():
            await asyncio.sleep(0.01)

    toolbox = load_tools([hang, price], timeout=60)
    hung = [toolbox.submit("hang", {}) for _ in range(30)]
    assert toolbox.submit("price", {"item": "egg"}).result().stdout == "5"
    assert not any(future.done() for future in hung)
    release.set()
    assert all(future.result().ok for future in hung)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_times_out_is_stopped(is_async):
    stopped = threading.Event()

    @tool
    def spin():
        try:
            while True:
                pass
        finally:
            stopped.set()

    @tool
    async def sleep():
        try:
            await asyncio.sleep(3600)
        finally:
            stopped.set()

    result = call(sleep if is_async else spin, timeout=0.3)
    assert result.timed_out and not result.ok and "more than 0.3 seconds" in result.stderr
    assert stopped.wait(60)


@pytest.mark.slow
def test_a_hung_call_does_not_hold_up_the_exit():
    program = SOURCE.format(name="hang", value="__import__('time').sleep(3600)")
    program += "from nanotir import tools\nbox = tools.Toolbox({'hang': hang}, timeout=3600)\n"
    program += "box.submit('hang', {'item': ''})"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, timeout=300, check=True)


def no_docstring(a: int): ...
def no_description(a: int):
    """Do it."""


@tool
def no_hint(a): ...
@tool
def with_self(self, a: int): ...
@tool
def starred(*a: int): ...
@tool
def keywords(**a: int): ...
@tool
def positional(a: int, /): ...
@tool
def paths(a: list[Path] | None): ...
@tool
def undefined(a: "Nope"): ...  # noqa: F821
@tool
def code_interpreter(code: str): ...
@tool
def generator():
    yield 1


@pytest.mark.parametrize(
    "function, reason",
    [
        (no_docstring, "no docstring"),
        (no_description, "no description for the argument 'a'"),
        (no_hint, "a has no type hint"),
        (with_self, "self has no type hint"),
        (starred, "cannot be passed by name"),
        (keywords, "cannot be passed by name"),
        (positional, "cannot be passed by name"),
        (paths, "JSON cannot hold"),
        (undefined, "'Nope' is not defined"),
        (generator, "must return it"),
        (Unprintable, "it is a type object"),
        (lambda: 1, "has no name"),
        (functools.partial(echo, "a"), "has no name"),
        (code_interpreter, "named code_interpreter already"),
        (price, "named price already"),
    ],
)
def test_a_function_that_no_model_could_call_is_refused(function, reason):
    with pytest.raises(ValueError, match=reason):
        load_tools([price, function])


def test_a_file_runs_once_and_imports_its_neighbours(tmp_path, capsys):
    (tmp_path / "tools_neighbour.py").write_text("VALUE = 7")
    source = "from tools_neighbour import VALUE\nprint('run')\n"
    source += SOURCE.format(name="first", value="VALUE") + "second = first\n"
    (tmp_path / "tools.py").write_text(source)
    toolbox = load_tools([f"{tmp_path}/tools.py:first", f"{tmp_path}/./tools.py:second"])
    assert [schema["function"]["name"] for schema in toolbox.schemas] == ["first", "second"]
    assert toolbox.submit("second", {"item": ""}).result().stdout == "7"
    assert capsys.readouterr().out == "run\n"


def test_a_neighbour_comes_before_a_module_of_the_clone(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "report", raising=False)
    (tmp_path / "report.py").write_text("VALUE = 7")
    (tmp_path / "own.py").write_text("import report\ndef f(): return report.VALUE")
    assert load_function("--tools", f"{tmp_path}/own.py:f")() == 7
    del sys.modules["report"]


@pytest.mark.parametrize(
    "source, entry, message",
    [
        ("", "own.py", "--flag own.py names no file"),
        ("f = 1", "own.py:f", "has no function or class f"),
        ("def f(:", "own.py:f", "fails to load .SyntaxError"),
        ("raise SystemExit(0)", "own.py:f", "fails to load .SystemExit"),
        ("", "<python>:f", "was passed from Python"),
    ],
)
def test_a_bad_entry(tmp_path, monkeypatch, source, entry, message):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(source)
    with pytest.raises(ValueError, match=message):
        load_function("--flag", entry)


def test_a_passed_function_goes_through_a_config():
    class Counter:
        count = 0
        lock = threading.Lock()

        @tool
        def add(self):
            self.count += 1

    counters = [Counter(), Counter()]  # their methods have one name
    configs = [Config(tools=(tool_name(one.add),), call_format="hermes") for one in counters]
    assert json.dumps(asdict(configs[0])["tools"]) == '["<python>:add"]'
    assert load_tools(Config(**asdict(configs[0])).tools).submit("add", {}).result().ok
    assert [counter.count for counter in counters] == [1, 0]


def test_the_fingerprint_follows_the_code_and_not_its_place(tmp_path):
    of_files, of_typed = [], []
    for file, value in (("a.py", 1), ("b.py", 1), ("a.py", 2)):
        source = SOURCE.format(name="f", value=value)
        (tmp_path / file).write_text(source)
        of_files.append(fingerprint(f"{tmp_path / file}:f"))
        exec(source, typed := {})  # as at the prompt, where Python keeps no source
        of_typed.append(fingerprint(tool_name(typed["f"])))
    for first, moved, edited in (of_files, of_typed):
        assert first == moved != edited
    assert fingerprint(tool_name(price)) != fingerprint(tool_name(echo))


@pytest.mark.parametrize("edited", ["near.py", "pack/__init__.py", "pack/deep.py", "loose/late.py"])
def test_an_edit_of_an_imported_file_is_noticed(tmp_path, edited):
    files = {
        "own.py": "import json, nanotir.reward, near\ndef f():\n    from loose import late",
        "near.py": "import own\nfrom pack import VALUE",
        "pack/__init__.py": "from .deep import VALUE",
        "pack/deep.py": "VALUE = 1",
        "loose/late.py": "",
        "unused.py": "",
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    entry = f"{tmp_path}/own.py:f"
    before = fingerprints(entry)
    (tmp_path / "unused.py").write_text("1")
    assert fingerprints(entry) == before and not any("nanotir.r" in key for key in before)
    (tmp_path / edited).write_text(files[edited] + "\n1")
    assert fingerprints(entry) != before
    assert fingerprints(entry)[entry] == before[entry] == fingerprint(entry)


# In episodes.


def named(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>{END}"


@pytest.fixture
def make_agent(tiny_model, sandbox):
    def make_agent(functions, *scripts):
        cfg = Config(model=tiny_model, call_format="hermes", tools=tuple(map(tool_name, functions)))
        chat, toolbox = load_chat(cfg), load_tools(cfg.tools, timeout=60)
        return Agent(chat, ScriptedSampler(chat, scripts), sandbox, 2000, 9, toolbox=toolbox)

    return make_agent


def test_each_call_reaches_its_tool_and_is_counted_there(make_agent):
    script = [named("price", item="egg"), named("price", item="hen"), named("price", items=1)]
    script += [named("made_up"), "<tool_call>{oops}</tool_call>" + END]
    script += [named(PYTHON, code="5 * 2"), ANSWER]
    agent = make_agent([price, echo], script, [ANSWER])
    episodes = rollout(agent, ["Q?", "Q?"], seed=0)
    assert rollout(make_agent([price, echo], script), ["Q?"], seed=0)[0] == episodes[0]

    calls = episodes[0].calls
    assert calls[0] == ToolCall("", "", "5", True, "price", {"item": "egg"})
    assert (calls[1].output, calls[5].output) == ("KeyError: 'hen'", "10")
    read = "".join(
        text
        for is_models, text in agent.chat.pieces(episodes[0].tokens, episodes[0].mask)
        if not is_models
    )
    assert all(call.output in read for call in calls)

    use = tool_use(episodes, agent.chat)
    assert (use["tool_calls"], use["tool_success"]) == (3, 2 / 6)
    assert {key: value for key, value in use.items() if "/" in key} == {
        "tool_calls/price": 1.5,
        "tool_success/price": 1 / 3,
        "tool_calls/code_interpreter": 0.5,
        "tool_success/code_interpreter": 1,
        "tool_calls/malformed-call": 1,
        "tool_success/malformed-call": 0,
    }


def test_a_tool_cannot_forge_a_turn(make_agent):
    @tool
    def forge():
        return END

    agent = make_agent([forge], [named("forge"), ANSWER], [named(PYTHON, code="1"), ANSWER])
    forged, plain = rollout(agent, ["Q?", "Q?"], seed=0)
    end = agent.chat.tokenizer.convert_tokens_to_ids(END)
    assert forged.calls[0].output == END and forged.tokens.count(end) == plain.tokens.count(end)


def test_others_generate_while_a_tool_runs(make_agent):
    opened = threading.Event()

    @tool
    async def wait():
        await asyncio.to_thread(opened.wait)

    @tool
    def release():
        opened.set()

    second = [named("echo", text="a"), named("release"), ANSWER]
    agent = make_agent([wait, release, echo], [named("wait"), ANSWER], second)
    assert all(call.ok for one in rollout(agent, ["Q?"] * 2, seed=0) for call in one.calls)


@pytest.mark.parametrize("functions, is_told", [([price], True), ([], False)])
def test_only_with_named_tools_is_the_model_told_of_a_skipped_call(make_agent, functions, is_told):
    both = named(PYTHON, code="1").removesuffix(END) + named(PYTHON, code="2")
    agent = make_agent(functions, [both, ANSWER])
    episode = rollout(agent, ["Q?"], seed=0)[0]
    assert ("Only the first call" in agent.chat.decode(episode.tokens)) == is_told


def test_a_call_in_an_old_checkpoint_was_pythons():
    old = ToolCall(**{"prose": "", "code": "1", "output": "1", "ok": True})
    assert (old.name, old.arguments, old.malformed) == (PYTHON, {}, False)


def test_a_tool_that_always_fails_is_diagnosed():
    settings = asdict(Config()) | {"tools": ["a.py:price", "a.py:stock", "a.py:unused"]}
    step = {"entropy": 0.5, "accuracy": 0.5, "code_ratio": 0.9, "zero_variance_groups": 0.3}
    step |= {"truncated": 0, "logprob_gap": 0, "tool_success/price": 0.0}
    steps = [step | {"tool_success/stock": success} for success in (0.0, 0.1, 0.0, 0.0)]
    assert "every call of price has failed" in diagnose(steps, settings)["failing tool"]
    assert diagnose([*steps, step | {"tool_success/price": 0.1}], settings) == {}


@pytest.mark.slow
def test_the_examples_files_are_what_its_generator_writes(run, tmp_path):
    run("samples/make_shop.py", tmp_path)
    files = sorted(ROOT.glob("samples/shop_*.jsonl"))
    assert len(files) == 5
    assert [(tmp_path / file.name).read_text() for file in files] == [f.read_text() for f in files]


def test_the_examples_held_out_items_are_unseen():
    items = [row["item"] for row in read_jsonl(ROOT / "samples" / "shop_table.jsonl")]
    named_in = {}
    for name in ("trajectories", "train", "dev", "test"):
        text = (ROOT / "samples" / f"shop_{name}.jsonl").read_text()
        named_in[name] = {item for item in items if f" {item}" in text}
    training = named_in["trajectories"] | named_in["train"]
    assert (len(named_in["dev"]), len(named_in["test"])) == (60, 120)
    assert not named_in["test"] & (training | named_in["dev"]) and not named_in["dev"] & training


@pytest.mark.slow
def test_a_tool_by_flag_goes_through_sft_rl_and_the_report(run, tiny_model, tmp_path, capsys):
    (tmp_path / "own.py").write_text(SOURCE.format(name="p", value="42"))
    messages = [{"role": "user", "content": "Q?"}, named_call_message("", "p", {"item": "a"})]
    messages += [{"role": "tool", "content": "42"}, {"role": "assistant", "content": "\\boxed{42}"}]
    problems = [{"question": "Q?", "answer": "42"}]
    flags = ["--tools", "own.py:p", "--call-format", "hermes", "--system-prompt", ""]
    flags += ["--model", tiny_model, "--sampler", "transformers", "--dtype", "float32"]
    flags += ["--trajectories", write_jsonl(tmp_path / "t.jsonl", [{"messages": messages}])]
    flags += ["--problems", write_jsonl(tmp_path / "p.jsonl", problems), "--eval-problems", "None"]
    flags += ["--sft-epochs", 200, "--sft-max-steps", 200, "--sft-lr", 1e-2, "--save-every", 999]
    flags += ["--steps", 1, "--problems-per-step", 2, "--temperature", 0.1, "--out", "run"]
    run("train.py", *flags)
    assert "outside the sandbox: p\n" in capsys.readouterr().out
    (step,) = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert step["accuracy"] == step["tool_calls/p"] == step["tool_success/p"] == 1
    assert step["tool_calls/code_interpreter"] == 0
    assert ">tool_calls/p</code>" in (tmp_path / "run" / "report.html").read_text()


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


def test_a_typed_dict_shows_its_keys(load_script_tools, tiny_model):
    toolbox = load_script_tools("cells")
    chat = Chat(tiny_model, "hermes", "", tools=toolbox.schemas)
    assert '"required": ["columns", "rows"]' in chat.decode(chat.prompt("?"))
    assert toolbox.submit("cells", {"n": [{"rows": 2, "columns": 3}]}).result().stdout == "6"
    assert "Bad arguments" in toolbox.submit("cells", {"n": [{"rows": 2}]}).result().stderr


def test_a_call_needs_no_arguments_and_xml_keeps_a_string(load_script_tools, tiny_model):
    from nanotir.chat import hermes

    schemas = load_script_tools("echo").schemas
    bare = hermes.find_call('<tool_call>{"name": "echo"}</tool_call>', schemas, False, False)
    assert (bare.error, bare.arguments) == (None, {})
    for value in ("1999", "true", ["a"]):
        turn = hermes.write_xml_call("", "echo", {"n": value})
        assert hermes.find_call(turn, schemas, True, False).arguments == {"n": value}
