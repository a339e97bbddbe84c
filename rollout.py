"""rollout.py: let the model work on problems, running its code as it goes.

An episode is one growing list of token ids with two authors:

    tokens   prompt | call    | tool output | answer
    mask     0 0 0  | 1 1 1 1 | 0 0 0       | 1 1

Only the model's tokens are trained on. Training on tool output would teach it to make results up.
Ids are appended and never rebuilt from text: encoding decoded text can split a word differently,
and the model would be trained on tokens that it did not sample.

Episodes do not wait for each other. While one runs its code, the others go on generating. So tool
timing decides who shares a batch, and with it the last bits of the logits. A `deterministic` agent
waits at each turn instead.

Imports: chat.py for the call format; sampler.py to generate; sandbox.py to run code.
"""

import random
from collections.abc import Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Literal

from tqdm import tqdm

from chat import Call, Chat
from sampler import Completion, Request, Sampler
from sandbox import Result, Sandbox

Stop = Literal[
    "answer",  # the model ended its reply with a boxed answer or a program
    "no_answer",  # it ended its reply with neither of those, and no call
    "calls",  # it made a call after its last allowed one, and there is no budget notice
    "length",  # the token budget ran out
    "unknown_token",  # it sampled an id that the tokenizer lacks (output layers are often padded)
]


@dataclass(frozen=True)
class Agent:
    """All that an episode needs: a model, a tool and a budget."""

    chat: Chat
    sampler: Sampler
    sandbox: Sandbox
    max_tokens: int  # for the whole response, tool output included
    max_calls: int
    deterministic: bool = False
    # Follows the last allowed call's output. The model then finishes with nothing more run.
    budget_notice: str = ""


@dataclass(frozen=True)
class ToolCall:
    prose: str  # what the model wrote before the call
    code: str
    output: str
    ok: bool


@dataclass
class Episode:
    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)  # 1 where the model wrote the token
    logprobs: list[float] = field(default_factory=list)  # the sampler's; 0 where the mask is 0
    prompt_length: int = 0
    calls: list[ToolCall] = field(default_factory=list)
    reply: str = ""  # what the model wrote after the last tool output; this is what gets graded
    stop: Stop | None = None

    @property
    def response_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def _append(self, tokens: list[int], logprobs: list[float] | None = None) -> None:
        """Tokens that come with log-probs are the model's own."""
        self.tokens += tokens
        self.mask += [int(logprobs is not None)] * len(tokens)
        self.logprobs += logprobs or [0.0] * len(tokens)


def new_episode(chat: Chat, question: str) -> Episode:
    episode = Episode()
    episode._append(chat.prompt(question))
    episode.prompt_length = len(episode.tokens)
    return episode


def rollout(
    agent: Agent,
    questions: Sequence[str],
    *,
    seed: int | str,
    temperature: float = 1.0,
    top_p: float = 1.0,
    progress: str | None = None,
    first_index: int = 0,
) -> list[Episode]:
    """One episode for each question, in order. `progress` is the title of a progress bar."""
    episodes = [new_episode(agent.chat, question) for question in questions]
    loop = Rollout(agent, seed, temperature, top_p)
    for index, episode in enumerate(episodes, first_index):
        loop.add(index, episode)
    with tqdm(desc=progress, total=len(episodes), leave=False, disable=progress is None) as bar:
        while loop.running:
            loop.step()
            bar.update(len(episodes) - len(loop.running) - bar.n)
    return episodes


class Rollout:
    """Episodes under way. Each one's draws depend on `seed` and on its index."""

    def __init__(self, agent: Agent, seed: int | str, temperature: float, top_p: float) -> None:
        self.running: dict[int, Episode] = {}
        self._agent, self._seed, self._sampling = agent, seed, (temperature, top_p)
        self._calls: dict[int, tuple[Call, Future[Result]]] = {}

    def add(self, index: int, episode: Episode) -> None:
        """Start a new episode, or take up a paused one. It grows in place."""
        self.running[index] = episode
        self._go_on(index)

    def step(self) -> None:
        """Generate a token for all who can, and hand out the tool's results that have come."""
        agent = self._agent
        if agent.sampler.busy():
            for completion in agent.sampler.step():
                _take_tokens(agent.chat, self.running[completion.id], completion)
                self._go_on(completion.id)
            if agent.deterministic:
                return
        else:  # wait for the tool only when there is nothing to generate
            results = [result for _, result in self._calls.values()]
            wait(results, None, ALL_COMPLETED if agent.deterministic else FIRST_COMPLETED)
        for index in [index for index, (_, result) in self._calls.items() if result.done()]:
            call, result = self._calls.pop(index)
            _take_output(agent, self.running[index], call, result.result())
            self._go_on(index)

    def pause(self) -> None:
        """Free the sampler. Calls run on, and are picked up when their episodes are added again."""
        for completion in self._agent.sampler.pause():
            _take_tokens(self._agent.chat, self.running[completion.id], completion)
        self.running = {}

    def _go_on(self, index: int) -> None:
        """End the episode, run its call, or ask the model for more."""
        agent, chat, episode = self._agent, self._agent.chat, self.running[index]
        spent, room = len(episode.calls) >= agent.max_calls, _room(agent, episode)
        may_call = not (spent and agent.budget_notice)
        call = chat.find_call(episode.reply, ended=_ended_turn(chat, episode)) if may_call else None
        episode.stop = episode.stop or _stop_reason(chat, episode, call, spent, room)
        if episode.stop:
            del self.running[index]
        elif call is None:
            seed = random.Random(f"{self._seed} {index} {len(episode.tokens)}").getrandbits(63)
            stops = chat.stop_ids, chat.stop_strings(episode.reply, may_call=may_call)
            agent.sampler.add(Request(index, episode.tokens, room, *self._sampling, *stops, seed))
        elif index not in self._calls:
            self._calls[index] = call, _start(agent.sandbox, call)


def _stop_reason(
    chat: Chat, episode: Episode, call: Call | None, spent: bool, room: int
) -> Stop | None:
    if call is None and (_ended_turn(chat, episode) or chat.has_ending(episode.reply)):
        answered = "\\boxed" in episode.reply or "```python" in episode.reply
        return "answer" if answered else "no_answer"
    if room == 0:
        return "length"
    return "calls" if call and spent else None


def _room(agent: Agent, episode: Episode) -> int:
    return agent.max_tokens - episode.response_length


def _ended_turn(chat: Chat, episode: Episode) -> bool:
    return bool(episode.mask[-1]) and episode.tokens[-1] in chat.stop_ids


def _take_tokens(chat: Chat, episode: Episode, completion: Completion) -> None:
    """Append what the model wrote. A character can span two completions, so decode the turn."""
    episode._append(completion.tokens, completion.logprobs)
    if max(completion.tokens, default=0) >= len(chat.tokenizer):
        episode.stop = "unknown_token"
        return
    turn = episode.tokens[len(episode.mask) - episode.mask[::-1].index(0) :]
    episode.reply = chat.decode(turn[:-1] if _ended_turn(chat, episode) else turn)


def _start(sandbox: Sandbox, call: Call) -> Future[Result]:
    if call.error is None:
        return sandbox.submit(call.code)
    refusal: Future[Result] = Future()  # a malformed call is answered like code that failed
    refusal.set_result(Result(stdout="", stderr=call.error, ok=False, timed_out=False))
    return refusal


def _take_output(agent: Agent, episode: Episode, call: Call, result: Result) -> None:
    """Append the tool's output, errors included, as far as the budget allows."""
    output = (result.stdout + result.stderr).rstrip()
    episode.calls.append(ToolCall(call.prose, call.code, output, result.ok))
    episode.reply = ""
    if len(episode.calls) == agent.max_calls and agent.budget_notice:
        output += "\n" + agent.budget_notice
    episode._append(agent.chat.tool_reply(output)[: _room(agent, episode)])
