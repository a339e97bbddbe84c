"""_text.py: compare times of day and words.

Maths would misread these, and take "listen" for a product equal to "silent". The answers here
have been respelled.
"""

import re

from ._latex import is_word

_MAX_WORDS = 6  # a longer gold answer is a sentence, which no reply will match
_TIME_OF_DAY = re.compile(r"0?(?P<time>\d\d?:[0-5]\d) ?(?P<am_pm>[ap]m)?")  # 4:30 or 04:30 pm
_WORDS = re.compile(
    r"""
      no | up
    | (?!infinity) [a-z]{2} [a-z ']+   # three letters or more, since xy is a product
    | [a-z]{5,} [ ] \d+ (st|nd|rd|th)? # march 3
    """,
    re.VERBOSE,
)
_SYNONYMS = {"true": "yes", "false": "no"}


def same_text(given: str, gold: str) -> bool | None:
    """Compare the answers as text, or return None if they must be compared by value."""
    given = _as_plain_text(given)
    gold = _as_plain_text(gold)
    if differ_only_in_spacing(given, gold):
        return True

    given = _fold(given)
    gold = _fold(gold)
    given_time = _TIME_OF_DAY.fullmatch(given)
    gold_time = _TIME_OF_DAY.fullmatch(gold)
    if given_time and gold_time:
        return _same_time_of_day(given_time, gold_time)
    if re.search("[=,]", given + gold):  # a label or a list, which must be taken apart first
        return None
    if _WORDS.fullmatch(given) or _WORDS.fullmatch(gold):
        return _same_words(given, gold)
    return None


def is_short_text(answer: str) -> bool:
    """Say whether an answer is a time of day or a few words."""
    text = _fold(_as_plain_text(answer))
    if _TIME_OF_DAY.fullmatch(text):
        return True
    return bool(_WORDS.fullmatch(text)) and len(text.split()) <= _MAX_WORDS


def differ_only_in_spacing(given: str, gold: str) -> bool:
    """Accept x + 1 for x+1. A space between digits counts, since 1 2 is not 12."""
    idle_space = r"(?<!\d) | (?!\d)"
    return re.sub(idle_space, "", given) == re.sub(idle_space, "", gold)


def _as_plain_text(text: str) -> str:
    r"""Unwrap every \text: 4:30 \text{ p.m.} becomes 4:30 p.m."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text)
    return " ".join(text.split())


def _same_time_of_day(given: re.Match[str], gold: re.Match[str]) -> bool:
    """Compare times of day: 04:30 P.M. is 4:30 pm. Only a gold answer's am or pm must match."""
    if gold["am_pm"] and gold["am_pm"] != given["am_pm"]:
        return False
    return given["time"] == gold["time"]


def _same_words(given: str, gold: str) -> bool:
    """Compare words letter by letter: "East" is "east" but not "seat", and "True" is "yes"."""
    given = _SYNONYMS.get(given, given).replace(" ", "")
    gold = _SYNONYMS.get(gold, gold).replace(" ", "")
    if gold != "no" and not is_word(gold):  # the case of variables counts: MgH is not mgh
        return False
    return given == gold


def _fold(text: str) -> str:
    """Drop letter case and full stops: P.M. becomes pm."""
    return text.casefold().replace(".", "")
