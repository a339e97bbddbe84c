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
    episode = new_episode(agent.chat, question)
    loop = Rollout(agent, Sampling(seed, temperature, top_p))
    printed = 0  # characters
    while episode.stop is None:
        loop.add(0, episode)
        for _ in range(_STEPS_PER_PRINT):
            if loop.running:
                loop.step()
        loop.pause()  # only then does the sampler hand over an unfinished turn
        text = _text_so_far(agent.chat, episode)
        print(text[printed:], end=_BRIGHT if sys.stdout.isatty() else "", flush=True)
        printed = len(text)
    tokens = f"{episode.response_length} of {agent.max_tokens}"
    print(f"\n\n[stop: {episode.stop}; calls: {len(episode.calls)}; tokens: {tokens}]")
    return episode


def _text_so_far(chat: Chat, episode: Episode) -> str:
    text = ""
    for is_models, piece in chat.pieces(episode.tokens, episode.mask):
        if sys.stdout.isatty():
            text += _BRIGHT if is_models else _DIM
        text += printable(piece)
    if episode.stop is None:
        return text.rstrip("\ufffd")  # the next token may hold the rest of a character
    return text
