"""Watch one episode as it is written, for `evaluate.py --ask`."""

import sys

from nanotir.chat import Chat
from nanotir.console import printable
from nanotir.rollout import Agent, Episode, Rollout, Sampling, new_episode

_STEPS_PER_PRINT = 4
_DIM = "\x1b[2m"
_BRIGHT = "\x1b[0m"


def ask(agent: Agent, question: str, seed: int, temperature: float, top_p: float) -> Episode:
    """Sample one episode and print it as it grows. In a terminal, the model's text is bright."""
    printer = _Printer(agent.chat)
    episode = new_episode(agent.chat, question)
    loop = Rollout(agent, Sampling(seed, temperature, top_p))
    while episode.stop is None:
        loop.add(0, episode)
        for _ in range(_STEPS_PER_PRINT):
            if loop.running:
                loop.step()
        loop.pause()  # only then does the sampler hand over an unfinished turn
        printer.print_news(episode)
    tokens = f"{episode.response_length} of {agent.max_tokens}"
    print(f"\n\n[stop: {episode.stop}; calls: {len(episode.calls)}; tokens: {tokens}]")
    return episode


class _Printer:
    """Prints the part of an episode that it has not printed yet."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._printed = 0  # characters
        self._dim = _DIM if sys.stdout.isatty() else ""
        self._bright = _BRIGHT if sys.stdout.isatty() else ""

    def print_news(self, episode: Episode) -> None:
        text = ""
        for is_models, piece in self._chat.pieces(episode.tokens, episode.mask):
            text += self._bright if is_models else self._dim
            text += printable(piece)
        if episode.stop is None:
            text = text.rstrip("\ufffd")  # the next token may hold the rest of a character
        print(text[self._printed :], end=self._bright, flush=True)
        self._printed = len(text)
