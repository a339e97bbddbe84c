"""ask.py: watch one episode as it is written, for `evaluate.py --ask`.

Imports: rollout.py.
"""

import re
import sys

from rollout import Agent, Episode, Rollout, new_episode

_STEPS_PER_PRINT = 4
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # these could drive the terminal


def ask(agent: Agent, question: str, seed: int, temperature: float, top_p: float) -> Episode:
    """In a terminal, the model's own tokens are bright and all others are dim."""
    episode, loop = new_episode(agent.chat, question), Rollout(agent, seed, temperature, top_p)
    dim, bright = ("\x1b[2m", "\x1b[0m") if sys.stdout.isatty() else ("", "")
    shown = 0
    while not episode.stop:
        loop.add(0, episode)
        for _ in range(_STEPS_PER_PRINT):
            loop.step()
        loop.pause()  # which makes the sampler hand over what it has
        pieces = agent.chat.pieces(episode.tokens, episode.mask)
        text = "".join((bright if own else dim) + _CONTROL.sub("?", part) for own, part in pieces)
        if not episode.stop:
            text = text.rstrip("\ufffd")  # the next token may hold the rest of a character
        print(text[shown:], end=bright, flush=True)
        shown = len(text)
    counts = f"calls: {len(episode.calls)}; tokens: {episode.response_length} of {agent.max_tokens}"
    print(f"\n\n[stop: {episode.stop}; {counts}]")
    return episode
