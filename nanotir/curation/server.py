"""An OpenAI-compatible server: how to get one turn from it, and what its failures mean."""

import asyncio
import json
import os
import ssl
import sys
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import SplitResult, parse_qsl, urlsplit

from tqdm import tqdm

Message = dict[str, Any]

FAILED = "the server failed on it"  # the cause of a `Fault`

_KEY_VARIABLE = "OPENAI_API_KEY"
_OWNER_VARIABLE = "OPENAI_BASE_URL"  # the server that the key is meant for, if not OpenAI's
_OPENAI = "https://api.openai.com"
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_SERVER_GAVE_UP = ("error", "abort", "insufficient_system_resource")  # values of finish_reason
_CHARACTERS_PER_TOKEN = 4  # for a server that does not count


@dataclass(frozen=True)
class Turn:
    """What the teacher wrote in answer to one request."""

    message: Message  # in the server's own form, to be sent back with the next request
    reasoning: str
    text: str
    tokens: int
    finish_reason: str | None


class Fault(Exception):
    """An episode has ended and cannot be used. The message is the cause to count it under."""


class _NoCompletion(Exception):
    """The server reported success, and sent no turn."""


class Server:
    """One model at one URL. Requests are made inside `async with`.

    The client tries a request again, up to `retries` times and ever more slowly, after a 429, a
    5xx, a lost connection or `timeout` seconds.
    """

    def __init__(
        self, base_url: str, settings: dict[str, Any], retries: int, timeout: float
    ) -> None:
        try:
            import openai  # not at the top, because it is an optional extra
        except ImportError:
            raise ValueError(
                "--base-url needs the package openai. Run `pip install openai`, or install "
                "nanotir with its extra `teacher`."
            ) from None
        self._openai = openai
        self._settings = settings  # the arguments of every request

        url = _checked_url(base_url)
        self._gets_key = _is_at(url, _OPENAI) or _is_at(url, os.environ.get(_OWNER_VARIABLE, ""))
        key = os.environ.get(_KEY_VARIABLE, "").strip() if self._gets_key else ""
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"{_KEY_VARIABLE} holds characters that no key has. Set it again.")
        query = dict(parse_qsl(url.query))
        host = url.netloc.rpartition("@")[2]
        self.address = f"{url.scheme}://{host}{url.path}"  # the part that may be printed
        credentials = [key, url.password or url.username or "", *query.values()]
        self._secrets = [secret for secret in credentials if len(secret) > 3]

        # openai builds on httpx or on httpx2, depending on its version. Its base class says which.
        base_class = openai.DefaultAsyncHttpxClient.__mro__[1]
        httpx = sys.modules[base_class.__module__]

        class Connection(openai.DefaultAsyncHttpxClient):
            """An HTTP client whose timeout covers a whole request."""

            async def send(self, *arguments: Any, **options: Any) -> Any:
                # The client's own timeout is for each read, and a server may trickle for ever.
                options["stream"] = False
                try:
                    return await asyncio.wait_for(super().send(*arguments, **options), timeout)
                except TimeoutError:
                    raise httpx.ReadTimeout("over --request-timeout") from None

        # The client would send any server the OpenAI account that the environment names.
        private = [] if _is_at(url, _OPENAI) else ["OpenAI-Organization", "OpenAI-Project"]
        # A redirect, or a proxy from the environment, would take the problems to another host.
        connection = Connection(
            follow_redirects=False, trust_env=False, verify=ssl.create_default_context()
        )
        self._client = openai.AsyncOpenAI(
            base_url=url._replace(query="", fragment="").geturl(),
            default_query=query,
            default_headers=dict.fromkeys(private, cast(str, openai.Omit())),
            api_key=key or "none",  # The client wants one, though a local server may not.
            max_retries=retries,
            timeout=openai.Timeout(timeout, connect=10),
            http_client=connection,
        )

    async def __aenter__(self) -> None:
        """Stop at once if nothing listens at the URL. A turn would go through all its retries."""
        try:
            await self._client.with_options(max_retries=0, timeout=10).get("/models", cast_to=str)
        except self._openai.APIError as error:
            # Any reply will do, since not every server lists its models.
            if type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):
                await self._client.close()
                raise self._outage(error) from None

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def turn(
        self,
        opening: list[Message],  # what all episodes start with
        messages: list[Message],
        max_tokens: int,
        options: dict[str, Any],
    ) -> Turn:
        """Return the teacher's next turn.

        Raise Fault if the server fails on this episode, and ConnectionError if it would on any.
        """
        try:
            return await self._ask(self._client, opening + messages, max_tokens, options)
        except (self._openai.APIError, _NoCompletion) as error:
            failure = error
        if getattr(failure, "status_code", None) in (401, 402, 404):
            raise self._outage(failure)

        # A 400 may mean a forbidden topic, or that the credit is used up. To tell whether this
        # episode is to blame, ask about something harmless.
        impatient = self._client.with_options(max_retries=min(2, self._client.max_retries))
        harmless = {"role": "user", "content": "What is 2 + 2?"}
        try:
            await self._ask(impatient, [*opening, harmless], 16, options)
        except (self._openai.APIError, _NoCompletion):
            raise self._outage(failure) from None
        tqdm.write(f"warning: the server failed on an episode: {self._describe(failure)}")
        raise Fault(FAILED)

    async def _ask(
        self, client: Any, messages: list[Message], max_tokens: int, options: dict[str, Any]
    ) -> Turn:
        """Get a turn, with one request and the client's own retries."""
        request = self._settings | options | {"messages": messages}
        body = await self._post(client, request, max_tokens)
        return _read_turn(body, id_prefix=f"t{len(messages):04}")

    async def _post(self, client: Any, request: dict[str, Any], max_tokens: int) -> str:
        """Send a request with its limit on tokens, and return the body of the reply."""
        create = client.chat.completions.with_raw_response.create
        # The limit has two names, and a server may refuse one of them.
        for name in ("max_tokens", "max_completion_tokens"):
            try:
                return (await create(**request, **{name: max_tokens})).text
            except (self._openai.BadRequestError, self._openai.UnprocessableEntityError) as error:
                if "token" not in str(error):
                    raise
        # It may also refuse a limit above its own, which then does the job.
        return (await create(**request)).text

    def _outage(self, error: Exception) -> ConnectionError:
        """Return the error that stops the command, with the likeliest fix for this status code."""
        status = getattr(error, "status_code", None)
        if status in (401, 403):
            advice = f"Set {_KEY_VARIABLE} to a key that it accepts."
            if not self._gets_key:
                advice += f" It gets that key only if you also set {_OWNER_VARIABLE} to its URL."
        elif status == 402:
            advice = "Check your credit."
        elif status == 429:
            advice = "Check your quota, or lower --sampler-batch."
        elif status in (400, 422):
            advice = (
                "Check --model and --extra-body, and that the server has tool calls switched on."
            )
        else:
            advice = "Check the server, --model and --base-url, which often ends in /v1."
        return ConnectionError(f"the server at {self.address}: {self._describe(error)}. {advice}")

    def _describe(self, error: Exception) -> str:
        """Return an error's text, short and without credentials. Some servers repeat the key."""
        text = f"{error} {error.__cause__ or ''}"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:300].rstrip(".")


def _checked_url(base_url: str) -> SplitResult:
    """Split a URL into its parts. The error does not quote it, since it may hold a password."""
    try:
        url = urlsplit(base_url)
        is_usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:  # such as a port that is no number
        is_usable = False
    if not is_usable or not base_url.isprintable():
        raise ValueError("--base-url is no URL. Write it as in http://127.0.0.1:8000/v1.")
    return url


def _is_at(url: SplitResult, server: str) -> bool:
    """Say whether a URL has the same scheme, host and port as the URL `server`."""
    try:
        other = _checked_url(server.strip())
    except ValueError:
        return False
    usual_port = 443 if url.scheme == "https" else 80
    is_same_port = (url.port or usual_port) == (other.port or usual_port)
    return url.scheme == other.scheme and url.hostname == other.hostname and is_same_port


def _read_turn(body: str, id_prefix: str) -> Turn:
    """Read the body of a chat completion as a turn, or raise `_NoCompletion`."""
    try:
        # Half of a surrogate pair could not be sent back, so it becomes "?".
        encoded = json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace")
        completion = json.loads(encoded)
        (choice, *_) = completion["choices"]
        # Servers refuse their own empty fields, but DeepSeek demands its empty reasoning back.
        message = {
            name: value
            for name, value in choice["message"].items()
            if value or (value == "" and name in _REASONING_FIELDS)
        }
        message |= {"role": "assistant", "content": message.get("content", "")}
        if "tool_calls" in message:
            message["tool_calls"] = calls_as_sent(message["tool_calls"], id_prefix)
        reasoning, text = _reasoning_and_text(message)
        written = f"{reasoning}{text}{message.get('tool_calls', '')}"
        estimate = len(written) // _CHARACTERS_PER_TOKEN
        usage = completion.get("usage") or {}
        tokens = int(usage.get("completion_tokens") or estimate)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _NoCompletion(f"no usable reply: {body}") from None

    finish_reason = choice.get("finish_reason")
    has_cause = finish_reason in ("length", "content_filter")
    is_empty = not (reasoning or text or "tool_calls" in message or has_cause)
    if is_empty or finish_reason in _SERVER_GAVE_UP:
        raise _NoCompletion(f"no usable reply: {body}")
    return Turn(message, reasoning, text, tokens, finish_reason)


def _reasoning_and_text(message: Message) -> tuple[str, str]:
    """Return a message's reasoning and its visible reply, wherever the server has put them."""
    text = message["content"]
    if isinstance(text, list):  # in parts
        text = "".join(part.get("text", "") for part in text)
    for name in _REASONING_FIELDS:
        if message.get(name):
            return message[name].strip(), text.strip()
    # A server with no reasoning parser leaves it in the text, often without the opening tag.
    reasoning, _, text = text.rpartition("</think>")
    return reasoning.strip().removeprefix("<think>").strip(), text.strip()


def calls_as_sent(calls: list[Message], id_prefix: str) -> list[Message]:
    """Return calls in the API's strict form: each has an id, and its arguments as JSON text."""
    sent = []
    for number, call in enumerate(calls):
        arguments = call["function"].get("arguments") or "{}"
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call_id = call.get("id") or f"{id_prefix}{number:04}"  # Mistral wants nine characters
        function = call["function"] | {"arguments": arguments}
        sent.append(call | {"id": call_id, "type": "function", "function": function})
    return sent
