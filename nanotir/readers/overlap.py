"""Recognise a question again, however it was typed, and whatever instructions stand around it."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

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


def repeat_marks(question: str, answer: str) -> set[tuple[str, ...]]:
    """Return what a repeat has one of. "1 2/3" and "12/3" share a key, but not their answer."""
    return {(" ".join(question.split()),), (question_key(question), answer)}


def row_hash(row: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest()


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
