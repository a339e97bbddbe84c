"""Reads saved episodes, and cuts their text into spans for the page to shade.

At the paper's size, one evaluation saves about a gigabyte. So only the head of each line is parsed,
which holds the problem and the verdict. Just the episodes that the page shows are read in full.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]  # an episode as `episode_record` saves it, or only its head

_END_OF_HEAD = b', "grader_failure": '
_SURE = 0.9  # a token with a lower probability gets a span of its own
# These two keep the page small. A shaded token can take 60 bytes.
_TOKENS_OF_A_STEP = 16_000
_TOKENS_OF_AN_EPISODE = 1_000
_CHARACTERS_OF_A_TOKEN = 4  # roughly, for episodes that were saved without each token's text


@dataclass
class Span:
    """A stretch of an episode that has one look."""

    text: str
    kind: str  # "up", "down" or "flat" by the advantage; "written" without one; "masked"; "gap"
    probability: float = 1.0


def read_heads(file: Path) -> list[Record]:
    """Return the head of each episode in a file, with its "place", which `read_whole` needs."""
    if not file.is_file():
        return []
    heads = []
    offset = 0
    with open(file, "rb", buffering=2**22) as stream:
        for number, line in enumerate(stream, 1):
            try:
                if not line.isspace():
                    heads.append(_parse_head(line) | {"place": (file, offset)})
            except ValueError:
                raise ValueError(f"{file} is damaged from line {number} on. Fix it.") from None
            offset += len(line)
    return heads


def _parse_head(line: bytes) -> Record:
    try:
        return json.loads(line[: line.index(_END_OF_HEAD)] + b"}")
    except ValueError:  # the line was edited, or the problem has a column of that name
        return json.loads(line)


def read_whole(head: Record) -> Record:
    """Read the rest of an episode, and add its "spans" and its "least_sure" span, if it has one."""
    file, offset = head["place"]
    with open(file, "rb") as stream:
        stream.seek(offset)
        episode = json.loads(stream.readline())
    spans = _token_spans(episode) if "token_texts" in episode else _piece_spans(episode)
    unsure = [span for span in spans if span.probability < _SURE]
    least_sure = min(unsure, key=lambda span: span.probability, default=None)
    return episode | {"spans": spans, "least_sure": least_sure}


def read_groups(file: Path, group_size: int) -> list[list[Record]]:
    """Read as many of a step's groups as fit. The most evenly right and wrong come first."""
    heads = read_heads(file)
    saved = [heads[start : start + group_size] for start in range(0, len(heads), group_size)]
    saved.sort(key=lambda group: abs(sum(head["correct"] for head in group) - len(group) / 2))
    groups: list[list[Record]] = []
    tokens = 0
    for group in saved:
        episodes = [read_whole(head) for head in group]
        for number, episode in enumerate(episodes, 1):
            episode["number"] = number
            tokens += min(len(episode["tokens"]) - episode["prompt_length"], _TOKENS_OF_AN_EPISODE)
        if groups and tokens > _TOKENS_OF_A_STEP:
            break
        groups.append(episodes)
    return groups


def _kind(episode: Record, by_model: int, advantage: float | None) -> str:
    """Say what RL did with some of an episode's text. It may leave out a whole episode."""
    if not (by_model and episode.get("trained", True)):
        return "masked"
    if advantage is None:
        return "written"
    if advantage == 0:
        return "flat"
    return "up" if advantage > 0 else "down"


def _token_spans(episode: Record) -> list[Span]:
    """Cut the response into unsure tokens and the stretches between them."""
    texts = episode["token_texts"]
    advantages = episode.get("token_advantages") or [episode["advantage"]] * len(texts)
    positions = range(episode["prompt_length"], len(texts))
    left_out = positions[_TOKENS_OF_AN_EPISODE // 2 : -_TOKENS_OF_AN_EPISODE // 2]
    spans: list[Span] = []
    logprob = 0.0
    for position in positions:
        if position in left_out:
            if position == left_out.start:
                spans.append(Span(f"{len(left_out):,} tokens are not shown", "gap"))
            continue
        logprob += episode["logprobs"][position]
        if not texts[position]:  # the character goes on in the next token, so they are shown as one
            continue
        kind = _kind(episode, episode["mask"][position], advantages[position])
        span = Span(texts[position], kind, math.exp(logprob))
        logprob = 0.0
        if (
            spans
            and spans[-1].kind == kind
            and min(spans[-1].probability, span.probability) >= _SURE
        ):
            spans[-1].text += span.text
        else:
            spans.append(span)
    return spans


def _piece_spans(episode: Record) -> list[Span]:
    """Cut the response where its author changes. Evaluations and older runs save no more."""
    _prompt, *pieces = episode["pieces"]
    # Each piece gets the same room, so that every call and its output can be seen.
    room = _TOKENS_OF_AN_EPISODE * _CHARACTERS_OF_A_TOKEN // max(1, len(pieces))
    spans = []
    for by_model, text in pieces:
        kind = _kind(episode, by_model, episode.get("advantage"))
        if len(text) <= room:
            spans.append(Span(text, kind))
        else:
            spans.append(Span(text[: room // 2], kind))
            spans.append(Span(f"{len(text) - room:,} characters are not shown", "gap"))
            spans.append(Span(text[-room // 2 :], kind))
    return spans
