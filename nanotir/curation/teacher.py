"""Episodes from a teacher on an OpenAI-compatible server, for `curate.py collect`.

The loop is that of rollout.py, in messages and not in tokens. The server writes each turn, and its
calls run here. So no weights and no tokenizer are needed.

Each episode costs money, so it goes into the progress file as soon as it ends, and is graded later.
A request that fails is no fault of the teacher's: its episode is not recorded, and is played again
by the next run. Neither the URL nor the key is ever recorded.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanotir.chat.messages import PYTHON, checked_arguments, python_tool, system_messages
from nanotir.curation.server import FAILED, Fault, Message, Server, Turn, calls_as_sent
from nanotir.curation.sweep import ProgressFile
from nanotir.data import Problem
from nanotir.files import Digest
from nanotir.ranks import stop_if_asked
from nanotir.readers.overlap import identity
from nanotir.recipes import Config
from nanotir.rollout import ToolCall
from nanotir.sandbox import Sandbox
from nanotir.tools import Toolbox

# These replace the demo's settings, whose small budget would cut off any teacher worth paying for.
DEFAULTS = {
    "max_response_tokens": 16384,
    "max_calls": 15,
    "tool_timeout": 30.0,
    "max_tool_output": 2048,
    "sampler_batch": 32,
}

# Why an episode is of no use, whatever its answer. Local episodes can have the first three too.
CUT_OFF = "cut off, see --max-response-tokens"
TOO_MANY_CALLS = "too many calls, see --max-calls"
MALFORMED_CALL = "a malformed call"
_CALL_AS_TEXT = "a call that the server left as text, see its tool parser"
_FILTERED = "stopped by the server's content filter"
_EMPTY = "an empty reply"
FAULTS_OF_THE_SERVER = (_CALL_AS_TEXT, _EMPTY, FAILED)


@dataclass
class Attempt:
    """One attempt at one problem. `reasoning` and `reply` make up its last turn."""

    calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""
    reply: str = ""
    fault: str | None = None  # why it is of no use


def with_reasoning(reasoning: str, text: str) -> str:
    """Return a turn as a reasoning model writes it, with any reasoning first in <think> tags."""
    if not reasoning:
        return text
    return f"<think>\n{reasoning}\n</think>\n\n{text}"


class Teacher:
    """A model on a server, with the tools and the budgets that it works under.

    `examples` are the messages of solved problems, shown before each question.
    """

    def __init__(
        self,
        server: Server,
        sandbox: Sandbox,
        toolbox: Toolbox,
        examples: Sequence[Message],
        cfg: Config,
    ) -> None:
        self._server = server
        self._sandbox = sandbox
        self._toolbox = toolbox
        self._cfg = cfg
        self._tools = [python_tool(cfg.tool_text), *toolbox.schemas] if cfg.tool else []
        self._system_prompt = cfg.prompting()["system_prompt"]
        self._examples = _as_sent(examples)
        self._tool_names = [tool["function"]["name"] for tool in self._tools]
        for message in examples:
            for call in message.get("tool_calls", ()):
                if (name := call["function"]["name"]) not in self._tool_names:
                    raise ValueError(f"--examples calls {name}. Check --tools and --no-tool.")

    def attempts(self, problems: list[Problem], k: int, out: Path) -> list[tuple[Problem, Attempt]]:
        """Return k attempts at each problem. Those that OUT.partial holds are not sampled again."""
        planned = {}
        for problem in problems:
            for number in range(k):
                planned[f"{Digest([identity(problem)])} {number}"] = problem

        # The file holds no grades, so the reward function may change without sampling again.
        inputs = str(Digest(["teacher", system_messages(self._system_prompt) + self._examples]))
        progress = ProgressFile(out, self._cfg, inputs, former_inputs=inputs, holds_grades=False)
        finished = {entry["try"]: _restored(entry["attempt"]) for entry in progress.entries}
        if not finished.keys() <= planned.keys():
            progress.refuse("it holds episodes that these problems, --limit and --k leave out")
        if finished:
            print(f"Resuming after {len(finished)} of {len(planned)} episodes")

        waiting = {key: problem for key, problem in planned.items() if key not in finished}
        if waiting:
            finished |= asyncio.run(self._play_all(waiting, progress))
        return [(problem, finished[key]) for key, problem in planned.items()]

    async def _play_all(
        self, planned: dict[str, Problem], progress: ProgressFile
    ) -> dict[str, Attempt]:
        """Run --sampler-batch episodes at a time, and record each as it ends."""
        finished: dict[str, Attempt] = {}
        faults: Counter[str] = Counter()
        outages: list[ConnectionError] = []

        async def work(queue: Iterator[tuple[str, Problem]]) -> None:
            """Run episodes from the shared queue, until it is empty or the server is down."""
            for key, problem in queue:
                try:
                    attempt = await self._play(problem)
                except Fault as fault:
                    attempt = Attempt(fault=str(fault))
                    faults[str(fault)] += 1
                    bar.set_postfix(faults)
                except ConnectionError as error:
                    outages.append(error)
                    return
                # A fault of the server is not recorded, so that the next run tries again.
                if attempt.fault not in FAULTS_OF_THE_SERVER:
                    progress.append({"try": key, "attempt": asdict(attempt)})
                finished[key] = attempt
                bar.update()
                if outages:  # Start no more. Those under way are paid for, so they go on.
                    return

        async with self._server:
            with tqdm(desc="teacher", total=len(planned), leave=False, delay=2) as bar:
                queue = iter(planned.items())  # The workers share it.
                await _until_stopped([work(queue) for _ in range(self._cfg.sampler_batch)])

        if outages:
            message = str(outages[0])
            if progress.entries:
                message += " Finished episodes are saved, and the same command resumes."
            raise ConnectionError(message)
        return finished

    async def _play(self, problem: Problem) -> Attempt:
        """Ask for a turn, run its calls, append their outputs, and go round again."""
        cfg = self._cfg
        opening = system_messages(self._system_prompt, problem.system) + self._examples
        question = cfg.phrase(problem.question, problem.domain)
        messages: list[Message] = [{"role": "user", "content": question}]
        calls: list[ToolCall] = []
        tokens_left = cfg.max_response_tokens
        while tokens_left > 0:
            options = self._tool_options(calls_made=len(calls))
            turn = await self._server.turn(opening, messages, tokens_left, options)
            tokens_left -= turn.tokens
            _check_whole(turn, tokens_left)
            requested = turn.message.get("tool_calls", [])
            if not requested:
                return Attempt(calls, turn.reasoning, turn.text)

            # An episode with a malformed call, or one too many, is never kept. So it ends here.
            parsed = [self._name_and_arguments(call["function"]) for call in requested]
            if len(calls) + len(requested) > cfg.max_calls:
                raise Fault(TOO_MANY_CALLS)

            # SFT takes one call a turn, so several are recorded as if made one after the other.
            messages.append(turn.message)
            prose = with_reasoning(turn.reasoning, turn.text).rstrip()
            for call, (name, arguments) in zip(requested, parsed, strict=True):
                calls.append(await self._run(prose, name, arguments))
                prose = ""
                output = calls[-1].output
                if cfg.budget_notice and len(calls) == cfg.max_calls:
                    output += "\n" + cfg.budget_notice
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
        raise Fault(CUT_OFF)

    def _tool_options(self, calls_made: int) -> dict[str, Any]:
        """Return the request's tool fields. Once the budget notice is sent, they forbid calls."""
        if not self._tools:
            return {}
        if self._cfg.budget_notice and calls_made >= self._cfg.max_calls:
            return {"tools": self._tools, "tool_choice": "none"}
        return {"tools": self._tools}

    def _name_and_arguments(self, function: Message) -> tuple[str, dict[str, Any]]:
        """Read a call, or end the episode if a student could not be taught to make it."""
        name = function.get("name", "")
        if name not in self._tool_names:
            raise Fault(MALFORMED_CALL)
        try:
            arguments = json.loads(function["arguments"], strict=False)  # allow raw newlines
            return name, checked_arguments(name, arguments)
        except (ValueError, RecursionError):
            raise Fault(MALFORMED_CALL) from None

    async def _run(self, prose: str, name: str, arguments: dict[str, Any]) -> ToolCall:
        """Run one call, while the other episodes go on."""
        if name == PYTHON:
            code = arguments["code"]
            arguments = {}
            future = self._sandbox.submit(code)
        else:
            code = ""
            future = self._toolbox.submit(name, arguments)
        result = await asyncio.wrap_future(future)
        output = (result.stdout + result.stderr).rstrip()
        return ToolCall(prose, code, output, result.ok, name=name, arguments=arguments)


def _check_whole(turn: Turn, tokens_left: int) -> None:
    """Raise a `Fault` unless this turn is a complete reply, or a complete set of calls."""
    if turn.finish_reason == "length" or tokens_left < 0:
        raise Fault(CUT_OFF)
    if turn.finish_reason == "content_filter":
        raise Fault(_FILTERED)
    if "<tool_call>" in turn.text:
        raise Fault(_CALL_AS_TEXT)
    if not turn.text and "tool_calls" not in turn.message:
        raise Fault(_EMPTY)


async def _until_stopped(coroutines: list[Any]) -> None:
    """Run these side by side, and look out for Ctrl-C or SIGTERM while they wait."""
    running = {asyncio.create_task(coroutine) for coroutine in coroutines}
    try:
        while running:
            stop_if_asked()
            done, running = await asyncio.wait(running, timeout=0.1)
            await asyncio.gather(*done)  # raises what they raised
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def _restored(saved: dict[str, Any]) -> Attempt:
    """Rebuild an attempt from its entry in the progress file."""
    calls = [ToolCall(**call) for call in saved["calls"]]
    return Attempt(calls, saved["reasoning"], saved["reply"], saved["fault"])


def _as_sent(examples: Sequence[Message]) -> list[Message]:
    """Give each call of these messages an id, which its output repeats, as the API demands."""
    sent = []
    unanswered_ids: list[str] = []
    for number, example in enumerate(examples):
        message = dict(example)
        if "tool_calls" in message:
            message["tool_calls"] = calls_as_sent(message["tool_calls"], f"e{number:04}")
            unanswered_ids = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool":
            if not unanswered_ids:
                raise ValueError("--examples has a tool's output that follows no call. Fix it.")
            message["tool_call_id"] = unanswered_ids.pop(0)
        sent.append(message)
    return sent
