"""_latex.py: tell the parts of an answer apart: its brackets, its names and its words."""

import re
from collections.abc import Iterator
from itertools import pairwise

# What may stand before "=" to label a value: x, k_{\min}, f(3), \Delta T, \angle ABC, \text{Area}.
NAME = r"""
    (?: \\angle [ ]? [A-Z]{1,3}
      | (?: \\Delta [ ]? )?
        (?: [A-Za-zα-ω]
          | \\(?:text|vec|hat|bar|overline)\{[A-Za-z ]+\}
          | \\(?!sin|cos|tan|cot|sec|csc|arc|log|ln|exp)[A-Za-z]+
        )
        '*
        (?: _\w | _\\[a-z]+ | _\{ (?: [^{}] | \{[^{}]*\} )* \} )?
        (?: \( [\w, ]+ \) )?
    )
"""
INEQUALITY = r"[<>]|\\[lgn]eq?(?![a-z])"

_OPENING = r"\\\{ | \\langle | \\begin | [(\[{]"
_CLOSING = r"\\\} | \\rangle | \\end | [)\]}]"
_BRACKET = re.compile(rf"(?P<opening>{_OPENING}) | (?P<closing>{_CLOSING})", re.VERBOSE)
_BRACE = re.compile(r"\\.|[{}]")  # `\\.` steps over an escaped brace


def closing_brace(text: str) -> int | None:
    """Return the index of the brace that closes one opened just before the text, or None."""
    depth = 1
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return brace.start()
    return None


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at a pattern, but not inside brackets: "(1, 2), 3" at "," gives "(1, 2)" and "3"."""
    parts = []
    start = 0
    depth = 0
    for found in re.finditer(f"(?P<separator>{separator})|(?x:{_BRACKET.pattern})", text):
        if found["opening"]:
            depth += 1
        elif found["closing"]:
            depth -= 1
        elif depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def bracket_pairs(text: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    """Yield each opening bracket with the one that closes it, inner pairs first."""
    unclosed = []
    for bracket in _BRACKET.finditer(text):
        if bracket["opening"]:
            unclosed.append(bracket)
        elif unclosed:
            yield unclosed.pop(), bracket


def is_word(letters: str) -> bool:
    """Tell a word, such as "apples", from a product of variables, such as "mgh" or "abcd"."""
    letters = letters.lower()
    has_vowel = re.search("[aeiou]|[^x]y$", letters)
    follows_on = [ord(second) == ord(first) + 1 for first, second in pairwise(letters)]
    runs_through_alphabet = sum(follows_on) > len(follows_on) / 2
    return bool(has_vowel) and not runs_through_alphabet


def has_prose(text: str) -> bool:
    r"""Say whether an expression holds words, as 0 \text{ or more} does, but not v_{\text{max}}."""
    subscript = r"_\{([^{}]|\{[^{}]*\})*\}"
    environment = r"\\(begin|end|operatorname)\{\w+\}(\{[lcr|]+\})?"
    text = re.sub(f"{subscript}|{environment}", " ", text)
    if re.search(r"\\text\{[^{}]*[a-z]{2}", text):
        return True
    long_words = re.findall(r"(?<![\\A-Za-z])[A-Za-z][a-z]{3,}", text)
    word_pairs = re.findall(r"(?<![\\A-Za-z])([A-Za-z][a-z]+) (?=([a-z]{2,}))", text)  # "it is"
    if any(is_word(word) for word in long_words):
        return True
    return any(is_word(first) and is_word(second) for first, second in word_pairs)
