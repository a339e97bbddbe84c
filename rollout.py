r"""rollout.py: let the model work on a problem, and run its code as it goes.

Sampling episodes is called a rollout. An episode is one growing list of token ids, and its mask
says who wrote each of them. In the demo, a call is a fenced block of Python:

    mask 0   the prompt          What is 12 * 34?
    mask 1   a call              ```python
                                 print(12 * 34)
                                 ```
    mask 0   the tool's output   408
    mask 1   the answer          It is \boxed{408}.<end token>

Only the model's tokens, with mask 1, get a gradient. Training on tool output would teach the
model to make results up. Each unbroken stretch of the model's tokens is called a turn.

Ids are appended and never rebuilt from text. Decoding and encoding again can split a word
differently, and the model would then be trained on tokens that it did not sample.

`run_episode` is the loop of one episode. `Rollout`, at the end, drives many such loops at once.
"""

import random
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from tqdm import tqdm

from nanotir.chat import PYTHON, Call, Chat
from nanotir.sampler import Completion, Request, Sampler
from nanotir.sandbox import Result, Sandbox
from nanotir.tools import Toolbox

# Why an episode ended. Whatever the reason, its `reply` is graded, and by default the episode is
# trained on. (If tool output has used up the budget, the reply is empty, and so is wrong.)
Stop = Literal[
    "answer",  # the model finished, with a \boxed{} answer or a program
    "no_answer",  # it finished with neither
    "done",  # with --environment: its tools say that the task is over
    "calls",  # it wrote a call after using up max_calls; that call is not run
    "length",  # it ran out of tokens
    "unknown_token",  # it sampled an id past the vocabulary (output layers are often padded)
]


@dataclass(frozen=True)
class Agent:
    """All that an episode needs: a model, its tools and a budget."""

    chat: Chat  # turns text into tokens, and finds a call in the model's text
    sampler: Sampler  # generates tokens
    sandbox: Sandbox  # runs code
    max_tokens: int  # for all that follows the prompt, tool output included
    max_calls: int
    deterministic: bool = False  # see `Rollout.step`
    budget_notice: str = ""  # if set, this text tells the model when its calls are used up
    toolbox: Toolbox = field(default_factory=Toolbox)  # runs other tools than Python, if any


@dataclass(frozen=True)
class Sampling:
    """How the tokens of a rollout are drawn."""

    seed: int | str
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass(frozen=True)
class ToolCall:
    """The record of a call, and of the reply that it got."""

    prose: str  # what the model wrote before the call
    code: str
    output: str
    ok: bool
    name: str = PYTHON  # which tool was called; see nanotir/tools.py for adding others
    arguments: dict[str, Any] = field(default_factory=dict)  # another tool takes these, not code
    malformed: bool = False  # the call could not be read, so nothing ran


@dataclass
class Episode:
    """One attempt at one problem. The first three lists have an entry for each token."""

    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # log p when sampled; 0 where mask is 0
    prompt_length: int = 0
    calls: list[ToolCall] = field(default_factory=list)
    reply: str = ""  # the text of the model's current turn; the last turn is what gets graded
    stop: Stop | None = None  # None while the episode goes on
    observation: str = ""  # with --environment: the text that the environment adds to the question

    @property
    def response_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def turns(self) -> list[range]:
        """Return the positions of each turn's tokens. `calls[n]` is the call of turn n, if any."""
        turns = []
        start = 0
        for by_model, stretch in groupby(self.mask):  # each stretch of equal values
            end = start + len(list(stretch))
            if by_model:
                turns.append(range(start, end))
            start = end
        return turns


def run_episode(
    agent: Agent, episode: Episode, index: int, sampling: Sampling
) -> Generator[Request | Call, Any, None]:
    """Grow one episode to its end. Each round looks at the episode, and does what it needs next.

    If the model's turn holds a whole call, the call runs. Otherwise the model generates more.
    All state is in `episode`, so an episode can be paused, and go on in a later step (--max-age).

    This is a generator. At each `yield` it hands `Rollout` a job and waits, while the other
    episodes go on. `Rollout` then sends back the job's result, which is the value of the `yield`.
    """
    while True:
        call = _find_call(agent, episode)  # a new episode has none yet
        episode.stop = _stop_reason(agent, episode, call)
        if episode.stop is not None:
            return
        if call is None:
            completion = yield _next_request(agent, episode, index, sampling)  # for the sampler
            _append_completion(agent, episode, completion)  # mask 1
        else:
            result = yield call  # for the sandbox
            _append_output(agent, episode, call, result)  # mask 0


def new_episode(chat: Chat, question: str, system: str = "") -> Episode:
    """Start an episode that holds only its prompt."""
    prompt = chat.prompt(question, system)
    episode = Episode(prompt_length=len(prompt))
    _append_masked(episode, prompt)
    return episode


def _next_request(agent: Agent, episode: Episode, index: int, sampling: Sampling) -> Request:
    """Describe what the sampler should continue, and where it should stop."""
    # Each request gets a seed of its own, or all the episodes of a group would be the same.
    seed = random.Random(f"{sampling.seed} {index} {len(episode.tokens)}").getrandbits(63)
    # In the fenced format, the sampler stops at each fence, in case that closes a call. If it only
    # opened one, `run_episode` asks the sampler to continue. A hermes call stops at the end token.
    may_call = _looks_for_calls(agent, episode)
    stop_strings = agent.chat.stop_strings(episode.reply, may_call=may_call)
    return Request(
        id=index,
        tokens=episode.tokens,
        max_tokens=_tokens_left(agent, episode),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        stop_ids=agent.chat.stop_ids,  # the end token (EOS)
        stop_strings=stop_strings,
        seed=seed,
    )


def _append_completion(agent: Agent, episode: Episode, completion: Completion) -> None:
    """Append what the model wrote, with mask 1, and bring `episode.reply` up to date."""
    episode.tokens += completion.tokens
    episode.mask += [1] * len(completion.tokens)
    episode.logprobs += completion.logprobs

    if max(completion.tokens) >= len(agent.chat.tokenizer):
        episode.stop = "unknown_token"
        return
    turn = episode.tokens[episode.turns()[-1].start :]  # it may span several completions
    if _wrote_end_token(agent, episode):
        turn = turn[:-1]  # that token is no part of the text
    episode.reply = agent.chat.decode(turn)


def _find_call(agent: Agent, episode: Episode) -> Call | None:
    """Return the call in the model's current turn, if it holds a whole one.

    `chat` searches the turn's text, in one of two formats:

        fenced   a ```python block, closed by ``` and a newline. Its content is the code
        hermes   <tool_call>{"name": "code_interpreter", "arguments": {"code": ...}}</tool_call>,
                 and then the end token. This is the paper's format
    """
    if not _looks_for_calls(agent, episode):
        return None
    return agent.chat.find_call(episode.reply, ended=_wrote_end_token(agent, episode))


def _stop_reason(agent: Agent, episode: Episode, call: Call | None) -> Stop | None:
    """Say why the episode ends here, or return None if it goes on."""
    if episode.stop is not None:
        return episode.stop
    if agent.toolbox.done:
        return "done"
    # A model with no chat training has no end token, and finishes in words such as "</answer>".
    has_finished = _wrote_end_token(agent, episode) or agent.chat.has_ending(episode.reply)
    if has_finished and call is None:
        # A final python block counts as an answer, since that is what a coding problem asks for.
        # An environment is graded on its state, and needs no answer.
        has_answer = "\\boxed" in episode.reply or "```python" in episode.reply
        return "answer" if has_answer or agent.toolbox.has_state else "no_answer"
    if _tokens_left(agent, episode) == 0:
        return "length"
    if call is not None and len(episode.calls) >= agent.max_calls:
        return "calls"
    return None


def _append_output(agent: Agent, episode: Episode, call: Call, result: Result) -> None:
    """Append the tool's output, with mask 0.

    Code that fails or times out does not end the episode, and counts as a call like any other.
    The error is its output: the model reads it, and may try again.
    """
    output = (result.stdout + result.stderr).rstrip()
    record = ToolCall(
        prose=call.prose,
        code=call.code,
        output=output,
        ok=result.ok,
        name=call.name,
        arguments=call.arguments,
        malformed=call.error is not None,
    )
    episode.calls.append(record)
    episode.reply = ""  # a new turn begins
    # Only a turn's first call runs. With extra tools, tell the model that the rest were ignored.
    if call.notice and agent.toolbox.names:
        output += "\n" + call.notice
    if agent.budget_notice and len(episode.calls) == agent.max_calls:
        output += "\n" + agent.budget_notice
    tokens = agent.chat.tool_reply(output)  # an ```output block, or a `tool` message in hermes
    _append_masked(episode, tokens[: _tokens_left(agent, episode)])


def _append_masked(episode: Episode, tokens: list[int]) -> None:
    """Append tokens that the model did not write, with mask 0."""
    episode.tokens += tokens
    episode.mask += [0] * len(tokens)
    episode.logprobs += [0.0] * len(tokens)


def _tokens_left(agent: Agent, episode: Episode) -> int:
    return agent.max_tokens - episode.response_length


def _wrote_end_token(agent: Agent, episode: Episode) -> bool:
    return episode.mask[-1] == 1 and episode.tokens[-1] in agent.chat.stop_ids


def _looks_for_calls(agent: Agent, episode: Episode) -> bool:
    """Say whether code in the model's text still counts as a call."""
    if not agent.budget_notice:  # the default: one call too many then ends the episode
        return True
    return len(episode.calls) < agent.max_calls  # after the notice, code is only text


# Many episodes at once. One episode would leave a GPU nearly idle, and wholly idle while its code
# runs. So the sampler works on all episodes together, and none waits for another one's code.


def rollout(
    agent: Agent,
    questions: Sequence[str],
    *,
    seed: int | str,
    temperature: float = 1.0,
    top_p: float = 1.0,
    progress: str | None = None,  # the title of a progress bar
    indices: Sequence[int] = (),  # each episode's index goes into its seed; by default 0, 1, 2, ...
    on_end: Callable[[int, Episode], None] | None = None,  # on_end(place in `questions`, episode)
    systems: Sequence[str] = (),  # each question's own system message, if they have any
    toolboxes: Sequence[Toolbox] = (),  # with --environment: one for each episode
) -> list[Episode]:
    """Sample one episode for each question, and return them in that order."""
    episodes = []
    driver = Rollout(agent, Sampling(seed, temperature, top_p))
    unfinished = {}  # from each episode's index to its place in `episodes`
    for place, question in enumerate(questions):
        episode = new_episode(agent.chat, question, systems[place] if systems else "")
        episodes.append(episode)
        index = indices[place] if indices else place
        unfinished[index] = place
        driver.add(index, episode, toolboxes[place] if toolboxes else None)

    with tqdm(desc=progress, total=len(episodes), leave=False, disable=progress is None) as bar:
        while unfinished:
            driver.step()
            just_ended = unfinished.keys() - driver.running.keys()
            for index in just_ended:
                place = unfinished.pop(index)
                bar.update()
                if on_end:
                    on_end(place, episodes[place])
    return episodes


@dataclass
class _Running:
    """An episode that has not ended yet."""

    episode: Episode
    loop: Generator[Request | Call, Any, None]  # its `run_episode`, which is waiting at a `yield`
    toolbox: Toolbox
    pending: Future[Result] | None = None  # the result of its call, while one is running


class Rollout:
    """Drives the episodes under way. Each is waiting either for the sampler or for its call."""

    def __init__(self, agent: Agent, sampling: Sampling) -> None:
        self._agent = agent
        self._sampling = sampling
        self.running: dict[int, _Running] = {}  # by the episode's index

    def add(self, index: int, episode: Episode, toolbox: Toolbox | None = None) -> None:
        """Start a new episode, or take up a paused one. It grows in place."""
        agent = replace(self._agent, toolbox=toolbox) if toolbox else self._agent
        loop = run_episode(agent, episode, index, self._sampling)
        # With --max-age, the call of a paused episode may still be running. Keep it.
        pending = self.running[index].pending if index in self.running else None
        self.running[index] = _Running(episode, loop, agent.toolbox, pending)
        self._resume(index, None)  # sending None starts a generator

    def step(self) -> None:
        """Generate a token for each episode that wants one, and hand out what has finished."""
        agent = self._agent
        if agent.sampler.busy():
            for completion in agent.sampler.step():  # the requests that this token has finished
                self._resume(completion.id, completion)
            # With --deterministic, tool outputs wait until the sampler is idle and all are ready.
            # Timing then cannot decide which episodes share a batch, so a run repeats exactly.
            if agent.deterministic:
                return
        else:  # every episode is waiting for its call
            results = [running.pending for running in self.running.values() if running.pending]
            wait(results, return_when=ALL_COMPLETED if agent.deterministic else FIRST_COMPLETED)

        for index, running in list(self.running.items()):
            if running.pending and running.pending.done():
                result = running.pending.result()
                running.pending = None
                self._resume(index, result)

    def pause(self) -> None:
        """For --max-age: stop generating. In a later step, `add` takes each episode up again."""
        for completion in self._agent.sampler.pause():
            if completion.tokens:
                _append_completion(self._agent, self.running[completion.id].episode, completion)

    def _resume(self, index: int, result: Completion | Result | None) -> None:
        """Send a result into an episode's `run_episode`, and start the job that it yields next."""
        running = self.running[index]
        try:
            job = running.loop.send(result)
        except StopIteration:  # `run_episode` has returned
            del self.running[index]
            return
        if isinstance(job, Request):
            self._agent.sampler.add(job)
        elif running.pending is None:  # after a pause, the call is running already
            running.pending = _start_call(self._agent.sandbox, running.toolbox, job)


def _start_call(sandbox: Sandbox, toolbox: Toolbox, call: Call) -> Future[Result]:
    """Start the call in the background. The future will hold its result."""
    if call.error is not None:
        # A malformed call (broken JSON, an unknown tool) is answered at once, like failed code.
        refusal: Future[Result] = Future()
        refusal.set_result(Result(stdout="", stderr=call.error, ok=False, timed_out=False))
        return refusal
    if call.name == PYTHON:
        return sandbox.submit(call.code)
    return toolbox.submit(call.name, call.arguments)
