"""Recognise a question again, however it was typed, and whatever instructions stand around it."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

Seen = set[tuple[str, ...]]  # what `mark_as_seen` has noted of some problems

# White space, and the marks that LaTeX puts around maths: $ \( \) \[ \]
_SPACES_AND_MATHS_MARKS = re.compile(r"\s|\$|\\[()\[\]]")
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|\n+")
_SAYS_HOW_TO_ANSWER = re.compile(r"\\boxed|step.by.step|final answer", re.IGNORECASE)
# Open-AgentRL's instructions, which are too long to be found sentence by sentence.
_WRAPPER = re.compile(
    r"\AAnalyze and solve the following \w+ problem step by step[^\n]*\n\n"
    r"|\nThe tool could be used for more precise.*",
    re.DOTALL,
)
_MOST_ADDED_SENTENCES = 3  # at each end of a question


def question_key(question: str) -> str:
    """Reduce a question to a key, so that "What is $2+3$?" and "what is 2 + 3?" count as one."""
    return "".join(_sentences(question))


def inner_keys(question: str) -> set[str]:
    """Return the keys of a question, and of each that it would be with its outer sentences gone."""
    sentences = _sentences(question)
    cuts = range(_MOST_ADDED_SENTENCES + 1)
    ends = [len(sentences) - cut for cut in cuts]
    return {"".join(sentences[start:end]) for start in cuts for end in ends if start < end}


def is_among(question: str, keys: Collection[str]) -> bool:
    """Say whether a question is one of those with these keys, or is one with sentences added."""
    return bool(keys) and any(key in keys for key in inner_keys(question))


def is_held_out(problem: Any, keys: Collection[str]) -> bool:
    """Say whether a `Problem` is one of the evaluation problems, which have these keys."""
    return any(is_among(text, keys) for text in {problem.question, identity(problem)})


def is_repeat(problem: Any, seen: Seen) -> bool:
    """Say whether a `Problem` was seen: its text, or its question retyped with the same answer."""
    return not seen.isdisjoint(_marks(problem))


def mark_as_seen(problem: Any, seen: Seen) -> None:
    seen |= _marks(problem)


def _marks(problem: Any) -> Seen:
    """Return a problem's text, and its key with its answer. A repeat shares one of the two.

    The key alone would not do: "1 2/3" and "12/3" have the same key, but not the same answer.
    """
    text = identity(problem)
    return {(" ".join(text.split()),), (question_key(text), problem.answer)}


def identity(problem: Any) -> str:
    """Return the text that tells a `Problem` from all others, which is usually its question.

    An environment's problems may all have one question, so there it is a hash of the whole row.
    """
    if problem.domain != "environment":
        return problem.question
    return hashlib.sha256(json.dumps(problem.row, sort_keys=True).encode()).hexdigest()


def squeezed(text: str) -> str:
    """Drop a text's spacing, letter case and maths marks."""
    return _SPACES_AND_MATHS_MARKS.sub("", unicodedata.normalize("NFC", text).casefold())


def _sentences(question: str) -> list[str]:
    """Return the squeezed sentences, without any that only says how to answer."""
    sentences = _SENTENCE_END.split(_WRAPPER.sub("", question).strip())
    asked = [
        one for one in sentences if re.search(r"\d", one) or not _SAYS_HOW_TO_ANSWER.search(one)
    ]
    return [squeezed(sentence) for sentence in asked or sentences]
