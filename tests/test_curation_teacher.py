"""`curate.py collect --base-url`, against a stand-in server on loopback."""

import base64
import json
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import END, Job, read_jsonl, trajectory, write_jsonl

from nanotir.chat import Chat
from nanotir.curation.server import FAILED, Server
from nanotir.curation.teacher import Teacher
from nanotir.data import Problem, load_trajectories
from nanotir.recipes import Config
from nanotir.sft import make_examples
from nanotir.tools import load_tools

KEY = "sk-made-up-for-this-test"
HANG_UP = "hang up"
TRICKLE = "trickle"
SHOP = '''
def price(item: str) -> int:
    """Look up what an item costs.

    Args:
        item: Its name.
    """
    return {"pen": 6, "cup": 7}[item]
'''


def says(content=None, calls=(), finish="stop", tokens=10, **fields):
    """A turn. Each call is a name and its arguments, as an object or as the text to send."""
    tool_calls = []
    for number, (name, arguments) in enumerate(calls):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        function = {"name": name, "arguments": text}
        tool_calls.append({"id": f"id{number}", "type": "function", "function": function})
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls, **fields}
    choice = {"message": message, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"completion_tokens": tokens}}


def python(code):
    return "code_interpreter", {"code": code}


def fails(status, message="no"):
    return status, {"error": {"message": message}}


def solves(request):
    """Compute 6 * 7, and box whatever comes back."""
    last = request["messages"][-1]
    if last["role"] == "user":
        return says(calls=[python("6 * 7")], finish="tool_calls")
    return says(f"\\boxed{{{last['content']}}}")


def question_of(request):
    return [message["content"] for message in request["messages"] if message["role"] == "user"][-1]


class StandIn(ThreadingHTTPServer):
    """Gives each question the replies in its script, and leaves all else to `otherwise`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.scripts, self.otherwise = {}, solves
        self.requests, self.authorizations, self.header_values = [], set(), set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def asked(self, question):
        return [request for request in self.requests if question_of(request) == question]

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):  # a stopped client has hung up
            super().handle_error(*_)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.authorizations.add(self.headers["Authorization"])
        self.server.header_values.update(self.headers.values())
        script = self.server.scripts.get(question_of(request))
        reply = script.pop(0) if script else self.server.otherwise(request)
        if not self.path.startswith("/v1/chat/completions"):
            reply = fails(404, "Not Found")
        if reply == HANG_UP:
            return
        if reply == TRICKLE:
            self.send_response(200)
            self.end_headers()
            while True:  # until the client hangs up
                self.wfile.write(b"\n")
                time.sleep(0.02)
        status, body, *headers = reply
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (usual | {"Retry-After-Ms": 1} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with StandIn() as server:
        yield server
        server.shutdown()


@pytest.fixture
def ask(server, sandbox, tmp_path):
    """Return the teacher's attempt at each question, without the command around it."""

    def ask(*questions, url=None, retries=3, timeout=60, k=1, **settings):
        cfg = replace(Config(call_format="hermes", sampler_batch=4), **settings)
        client = Server(url or server.url, {"model": cfg.model}, retries, timeout)
        teacher = Teacher(client, sandbox, load_tools(cfg.tools), [], cfg)
        problems = [Problem(question, "42") for question in questions]
        return [attempt for _, attempt in teacher.attempts(problems, k, tmp_path / "out")]

    return ask


def collect_flags(server, folder, *questions):
    file = write_jsonl(folder / "p.jsonl", [{"question": q, "answer": 42} for q in questions])
    return ["collect", "--base-url", server.url, "--model", "big", "--problems", file, "--out", "c"]


def saved_tries(folder):
    return len(read_jsonl(folder / "out.partial")) - 1


def test_a_problems_system_message_reaches_the_teacher_and_the_student(
    server, run, tiny_model, tmp_path
):
    flags = collect_flags(server, tmp_path)
    rows = [{"system": text, "question": "Q?", "answer": 42, "id": 7} for text in ("One.", "Two.")]
    write_jsonl(tmp_path / "p.jsonl", rows)
    run("curate.py", *flags, "--system-prompt", "Use Python.")
    sent = {request["messages"][0]["content"] for request in server.requests}
    assert sent == {"Use Python.\n\nOne.", "Use Python.\n\nTwo."}
    assert [row["row"] for row in read_jsonl("c")] == rows

    chat = Chat(tiny_model, "hermes", "Use Python.")
    tokens, _ = chat.encode(load_trajectories("c")[0].messages)
    prompt = chat.prompt("Q?", "One.")
    assert tokens[: len(prompt)] == prompt


def test_the_command_keeps_rows_that_train_and_counts_the_rest(
    server, run, tiny_model, tmp_path, capsys
):
    (tmp_path / "shop.py").write_text(SHOP)
    prices = [("price", {"item": item}) for item in ("pen", "mug", "cup")]
    works = says(calls=[python("6 * 7")])
    server.scripts = {
        "several": [
            says("Prices first.", prices, reasoning_content="Look them up."),
            says(calls=[python("```python\n6 * 7\n```")], reasoning="Multiply."),
            says("Done.</think>It is \\boxed{42}."),
        ],
        "wrong": [works, says("\\boxed{41}")],
        "only thought": [works, says("Hard to say.", reasoning="\\boxed{42}")],
        "no call": [says("\\boxed{42}")],
        "cut": [works, says("\\boxed{42}, or", finish="length")],
        "made up": [works, says("```python\n6*7\n```\n```output\n42\n```\n\\boxed{42}")],
    }
    flags = collect_flags(server, tmp_path, *server.scripts, "plain")
    flags += ["--examples", write_jsonl(tmp_path / "e.jsonl", [vars(trajectory("Shown?"))])]
    run("curate.py", *flags, "--tools", "shop.py:price", "--call-format", "fenced")

    (summary,) = [line for line in capsys.readouterr().out.splitlines() if "Episodes" in line]
    assert sorted(summary.split("; ")) == [
        "Episodes: kept 2 of 7",
        "dropped 1 (cut off, see --max-response-tokens)",
        "dropped 1 (its text would not read back, as with a made-up call and output)",
        "dropped 1 (no call that ran)",
        "dropped 2 (the answer is wrong or missing)",
    ]
    assert not (tmp_path / "c.partial").exists()

    first, second, _ = server.asked("several")
    assert (first["model"], first["max_tokens"], second["max_tokens"]) == ("big", 16384, 16374)
    assert not first.get("stream")
    assert [tool["function"]["name"] for tool in first["tools"]] == ["code_interpreter", "price"]
    _, _, shown_call, shown_output, _, _ = first["messages"]
    assert shown_call["tool_calls"][0]["function"]["arguments"] == '{"code": "6*7"}'
    assert shown_call["tool_calls"][0]["id"] == shown_output["tool_call_id"]
    calling, *outputs = second["messages"][6:]
    assert calling["reasoning_content"] == "Look them up." and len(calling["tool_calls"]) == 3
    assert [(output["tool_call_id"], output["content"]) for output in outputs] == [
        ("id0", "6"),
        ("id1", "KeyError: 'mug'"),
        ("id2", "7"),
    ]

    chat = Chat(tiny_model, "hermes", "", tools=load_tools(["shop.py:price"]).schemas)
    examples = make_examples(load_trajectories("c"), chat, set(), Config(model=tiny_model))
    assert len(examples) == 2
    call = '<tool_call>\n{"name": "%s", "arguments": {"%s": "%s"}}\n</tool_call>' + END
    assert [text for by_model, text in chat.pieces(**examples[0]) if by_model] == [
        "<think>\nLook them up.\n</think>\n\nPrices first.\n" + call % ("price", "item", "pen"),
        call % ("price", "item", "mug"),
        call % ("price", "item", "cup"),
        "<think>\nMultiply.\n</think>\n" + call % ("code_interpreter", "code", "6 * 7"),
        "<think>\nDone.\n</think>\n\nIt is \\boxed{42}." + END,
    ]


def test_a_mended_reward_function_grades_what_is_paid_for(server, run, tmp_path, capsys):
    server.otherwise = lambda request: says("Yes.")
    flags = collect_flags(server, tmp_path, "A", "B")
    flags += ["--no-tool", "--k", 2, "--reward-function", "own.py:score", "--recipe", "smoke"]
    own = "def score(problem, episode): return episode.reply == {%s: 'Yes.'}[problem.question]"
    (tmp_path / "own.py").write_text(own % "'A'")
    run("curate.py", *flags)
    assert "kept 2 of 4; dropped 2 (the grader failed)\n" in capsys.readouterr().out

    (tmp_path / "c").unlink()
    (tmp_path / "own.py").write_text(own % "problem.question")
    run("curate.py", *flags)
    printed = capsys.readouterr().out
    assert "own.py:score has changed" in printed and "Episodes: kept 4 of 4\n" in printed
    assert [(r["max_tokens"], "tools" in r) for r in server.requests] == [(64, False)] * 4


def test_passing_failures_are_tried_again(server, ask):
    _, whole = says("\\boxed{1}")
    server.scripts = {
        "429": [fails(429), fails(429)],
        "5xx": [fails(500), fails(503), (502, "<html>Bad Gateway</html>")],
        "dropped": [HANG_UP],
        "dropped midway": [(200, json.dumps(whole)[:20], ("Content-Length", 999))],
    }
    for attempt in ask(*server.scripts):
        assert (attempt.fault, len(attempt.calls), attempt.reply) == (None, 1, "\\boxed{42}")


def test_a_broken_reply_that_reports_success_is_asked_for_by_the_next_run(server, ask):
    server.scripts = {
        "half a body": [(200, json.dumps(says("\\boxed{1}")[1])[:20])],
        "an error": [(200, fails(502)[1])],
        "gave up": [says("\\boxed{4", finish="error")],
    }
    questions = list(server.scripts)
    assert [attempt.fault for attempt in ask(*questions)] == [FAILED] * 3
    assert [attempt.reply for attempt in ask(*questions)] == ["\\boxed{42}"] * 3


@pytest.mark.parametrize(
    "replies, fault",
    [
        ([says("")], FAILED),
        ([says(reasoning="Hm.")], "an empty reply"),
        ([says(finish="length")], "cut off"),
        ([says(calls=[("code_interpreter", '{"code": "6 *')], finish="length")], "cut off"),
        ([says(calls=[python("1")], tokens=224)], "cut off"),
        ([says("\\boxed{42}", tokens=225)], "cut off"),
        ([says(calls=[("code_interpreter", '{"code": "6 *')])], "a malformed call"),
        ([says(calls=[python("1"), ("code_interpreter", "[1]")])], "a malformed call"),
        ([says(calls=[python(7)])], "a malformed call"),
        ([says(calls=[("search", {})])], "a malformed call"),
        ([says(calls=[python("1")] * 4)], "too many calls"),
        ([says('<tool_call>{"name"')], "a call that the server left as text"),
        ([says(finish="content_filter")], "stopped by the server's content filter"),
        ([fails(400, "This model's maximum context length is 9")], FAILED),
        ([says(calls=[python("1")]), fails(400, "A forbidden topic")], FAILED),
    ],
)
def test_a_useless_episode_ends_at_once_with_its_cause(server, ask, replies, fault):
    server.scripts["Q"] = list(replies)
    (attempt,) = ask("Q")
    assert attempt.fault.startswith(fault)
    assert len(server.asked("Q")) == len(replies)


def test_a_lax_server_gets_its_turns_back_in_strict_form(server, ask):
    call = {"function": {"name": "code_interpreter", "arguments": {"code": "6 * 7"}}}
    message = {"content": [{"type": "text", "text": "So \ud83d"}], "tool_calls": [call, call]}
    server.scripts["Q"] = [(200, {"choices": [{"message": message}]})]
    (attempt,) = ask("Q")
    assert [(call.prose, call.output) for call in attempt.calls] == [("So ?", "42"), ("", "42")]
    *_, calling, first, second = server.requests[-1]["messages"]
    ids = [call["id"] for call in calling["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]] and ids[0] != ids[1]
    assert server.requests[-1]["max_tokens"] < 224  # though the server counted nothing


@pytest.mark.parametrize("refused", [["max_tokens"], ["max_tokens", "max_completion_tokens"]])
def test_a_limit_that_the_server_refuses_is_renamed_or_left_out(server, ask, refused):
    def picky(request):
        if any(name in request for name in refused):
            return fails(400, "max_tokens is too large for this model's context")
        return solves(request)

    server.otherwise = picky
    assert ask("Q")[0].reply == "\\boxed{42}"
    assert server.requests[-1].get("max_completion_tokens") == (214 if len(refused) == 1 else None)


def test_the_budget_notice_reaches_the_teacher_but_not_the_row(server, ask):
    (attempt,) = ask("Q", max_calls=1, budget_notice="Spent.")
    assert attempt.calls[0].output == "42"
    assert server.requests[-1]["messages"][-1]["content"] == "42\nSpent."
    assert [request.get("tool_choice") for request in server.requests] == [None, "none"]


def test_requests_run_side_by_side(server, ask):
    all_four = threading.Barrier(4, timeout=30)

    def waits(request):
        all_four.wait()
        return says("Done.")

    server.otherwise = waits
    assert [attempt.reply for attempt in ask("A", "B", k=4, retries=0)] == ["Done."] * 8


@pytest.mark.parametrize(
    "outage",
    [fails(503), fails(429), fails(400, "No credit"), HANG_UP, (200, "<html>"), (200, "")],
    ids=str,
)
def test_an_outage_records_nothing_and_the_next_run_pays_only_for_the_rest(
    server, ask, tmp_path, outage
):
    server.otherwise = lambda request: solves(request) if len(server.requests) <= 3 else outage
    with pytest.raises(ConnectionError, match="the same command resumes"):
        ask("A", "B", "C", sampler_batch=1, retries=0)
    assert saved_tries(tmp_path) == 1 and not server.asked("C")

    server.requests.clear()
    server.otherwise = solves
    assert [attempt.reply for attempt in ask("A", "B", "C")] == ["\\boxed{42}"] * 3
    assert not server.asked("A")


def test_a_problem_that_breaks_the_server_holds_up_no_other_and_is_tried_again(
    server, run, tmp_path, capsys
):
    server.scripts["bad"] = [fails(500)]
    flags = [*collect_flags(server, tmp_path, "A", "bad", "B"), "--retries", 0]
    run("curate.py", *flags)
    assert len(read_jsonl("c")) == 2 and "try the failed episodes again" in capsys.readouterr().out
    server.requests.clear()
    (tmp_path / "c").unlink()
    run("curate.py", *flags)
    assert len(read_jsonl("c")) == 3 and set(map(question_of, server.requests)) == {"bad"}
    assert not (tmp_path / "c.partial").exists()


def test_a_request_that_times_out_is_not_recorded(server, ask, tmp_path):
    over = threading.Event()
    server.otherwise = lambda request: over.wait(30) and HANG_UP
    with pytest.raises(ConnectionError, match="timed out"):
        ask("Q", retries=0, timeout=0.05)
    over.set()
    assert saved_tries(tmp_path) == 0


def test_a_resume_refuses_what_would_mix_or_lose_work(server, ask, tmp_path):
    shop = tmp_path / "shop.py"
    shop.write_text(SHOP)
    tools = (f"{shop}:price",)
    ask("A", "B", tools=tools)
    with pytest.raises(ValueError, match="--model was"):
        ask("A", "B", tools=tools, model="other")
    with pytest.raises(ValueError, match="holds episodes that these problems"):
        ask("A", tools=tools)
    shop.write_text(SHOP.replace("6", "5"))
    with pytest.raises(ValueError, match="shop.py:price has changed"):
        ask("A", "B", tools=tools)
    assert saved_tries(tmp_path) == 2


@pytest.mark.parametrize("stop, status", [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_a_stopped_command_resumes_and_never_stores_credentials(
    server, run, tmp_path, monkeypatch, stop, status
):
    over = threading.Event()

    def hangs_on_b(request):
        if question_of(request) == "B":
            over.wait(120)
        return solves(request)

    server.otherwise = hangs_on_b
    flags = collect_flags(server, tmp_path, "A", "B", "C")
    flags[2] = server.url.replace("//", f"//me:{KEY}@")
    job = Job("curate.py", *flags, cwd=tmp_path)
    progress = tmp_path / "c.partial"
    job.wait_until(lambda: progress.exists() and progress.read_text().count("\n") == 3)
    os.kill(job.ranks[0].pid, stop)
    printed = job.finish(status)
    over.set()
    assert "Traceback" not in printed and KEY not in printed + progress.read_text()

    server.requests.clear()
    run("curate.py", *flags)
    assert {question_of(request) for request in server.requests} == {"B"}
    assert [row["messages"][0]["content"] for row in read_jsonl("c")] == ["A", "B", "C"]


def test_a_wrong_key_stops_at_once_with_one_line(server, run, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.otherwise = lambda request: fails(401, f"Incorrect API key provided:\n{KEY}")
    with pytest.raises(SystemExit) as stop:
        run("curate.py", *collect_flags(server, tmp_path, *"ABC"), "--sampler-batch", 1)
    line = str(stop.value)
    assert "Incorrect API key" in line and "Set OPENAI_API_KEY" in line
    assert KEY not in line and "\n" not in line
    assert server.authorizations == {f"Bearer {KEY}"} and len(server.requests) == 1


def test_credentials_reach_the_server_and_no_file(server, ask, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    ask("A")
    ask("A", "B", url=server.url.replace("//", f"//me:{KEY}@") + f"?key={KEY}")
    basic = base64.b64encode(f"me:{KEY}".encode()).decode()
    assert server.authorizations == {f"Bearer {KEY}", f"Basic {basic}"}
    assert saved_tries(tmp_path) == 2 and KEY not in (tmp_path / "out.partial").read_text()


def test_a_wrong_model_or_path_stops_at_once_and_binds_no_later_run(server, ask):
    server.scripts["Q"] = [fails(404, "The model `bgi` does not exist.")]
    with pytest.raises(ConnectionError, match="`bgi` does not exist.*--model"):
        ask("Q", model="bgi")
    with pytest.raises(ConnectionError, match="ends in /v1"):
        ask("Q", url=server.url.removesuffix("/v1"))
    assert len(server.requests) == 2
    assert ask("Q", model="big")[0].fault is None


def test_a_url_where_nothing_listens_stops_at_once(ask):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}/v1"
        with pytest.raises(ConnectionError, match=f"the server at http://{address}: Connection"):
            ask("Q", url=f"http://me:{KEY}@{address}", retries=10**6)


@pytest.mark.parametrize("url", ["", "127.0.0.1:8000/v1", "http://", "http://127.0.0.1:port/v1"])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(ValueError, match="--base-url is no URL"):
        Server(url, {}, 0, 1)


def test_no_request_goes_to_another_server(server, ask, monkeypatch):
    with StandIn() as other:
        for variable in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(variable, other.url)
        server.otherwise = lambda request: (307, "", ("Location", f"{other.url}/chat/completions"))
        with pytest.raises(ConnectionError, match="307"):
            ask("Q")
        other.shutdown()
    assert server.requests and not other.requests


def test_without_the_client_the_error_says_what_to_install(server, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(SystemExit, match="pip install openai"):
        run("curate.py", *collect_flags(server, tmp_path, "Q"))


@pytest.mark.parametrize(
    "reply, advice",
    [(fails(400, "context deadline exceeded"), "deadline"), (fails(402), "your credit")],
)
def test_an_outage_in_disguise_keeps_the_progress(server, ask, tmp_path, reply, advice):
    server.scripts = {"second": [reply], "What is 2 + 2?": [reply]}
    with pytest.raises(ConnectionError, match=advice):
        ask("first", "second", sampler_batch=1)
    assert saved_tries(tmp_path) == 1


def test_the_timeout_is_for_the_whole_request(server, ask):
    server.scripts = {"Q": [TRICKLE]}
    (attempt,) = ask("Q", timeout=1)
    assert attempt.reply == "\\boxed{42}"


def test_another_server_gets_extra_fields_and_no_openai_account(server, run, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-mine")
    server.scripts = {"Q": [says(calls=[python("6 * 7")], reasoning_content="")]}
    run("curate.py", *collect_flags(server, tmp_path, "Q"), "--extra-body", '{"effort": "low"}')
    assert not {"org-mine", "project-mine"} & server.header_values
    assert [request["effort"] for request in server.requests] == ["low", "low"]
    assert server.requests[-1]["messages"][-2]["reasoning_content"] == ""
