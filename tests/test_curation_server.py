"""Which servers get the key in OPENAI_API_KEY. Only a server on this machine is ever asked."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nanotir.curation.server import Server

pytest.importorskip("openai")

KEY = "sk-made-up-for-a-test"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.mark.parametrize(
    "url, named, gets_key",
    [
        ("https://api.openai.com/v1", "", True),
        ("HTTPS://API.OpenAI.com:443/v1/", "", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com:8443/v1", "", False),
        ("https://api.openai.com.teacher.example/v1", "", False),
        ("https://api.openai.com@teacher.example/v1", "", False),
        ("https://teacher.example/api.openai.com", "", False),
        ("https://teacher.example/v1", "https://teacher.example", True),
        ("http://teacher.example:80/v1", "http://teacher.example/v1\n", True),
        ("http://teacher.example/v1", "https://teacher.example/v1", False),
        ("https://teacher.example:8000/v1", "https://teacher.example:8001/v1", False),
        ("https://teacher.example/v1", "https://other.example/v1", False),
        ("https://teacher.example/v1", "https://teacher.example:port", False),
    ],
)
def test_the_key_is_for_openai_and_for_a_named_server(monkeypatch, url, named, gets_key):
    monkeypatch.setenv("OPENAI_BASE_URL", named)
    client = Server(url, {}, retries=0, timeout=1)._client  # this sends nothing
    assert (client.api_key == KEY) == gets_key


@pytest.mark.parametrize("is_named", [False, True])
def test_what_a_local_server_receives(monkeypatch, is_named):
    received = []

    class Refuses(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            received.append(str(self.headers))
            self.send_error(401)

        def do_POST(self):
            self.do_GET()

    async def ask(server):
        async with server:
            await server.turn([], [{"role": "user", "content": "Q?"}], 8, {})

    for variable in ("OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "private-value")
    with HTTPServer(("127.0.0.1", 0), Refuses) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{listener.server_port}/v1"
        if is_named:
            monkeypatch.setenv("OPENAI_BASE_URL", url)
        with pytest.raises(ConnectionError, match="Set OPENAI_API_KEY") as refusal:
            asyncio.run(ask(Server(url, {"model": "big"}, retries=0, timeout=10)))
        listener.shutdown()
    assert [KEY in headers for headers in received] == [is_named, is_named]
    assert "private-value" not in "".join(received)
    assert ("set OPENAI_BASE_URL" in str(refusal.value)) != is_named
