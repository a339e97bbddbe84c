"""When are two rows the same problem? Training, the hold-out, evaluation and `mix` all ask here.

    a repeat   the same question, however it was typed. Training takes it once, and evaluation takes
               its episodes as more samples of one problem
    a twin     a repeat, or a rewording with the same answer. A problem and its twins stay on one
               side of a split, or evaluation would be a test of memory

An environment's problem is its whole row. Another seed or state makes it another problem.
"""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, pairwise
from typing import Any

from .questions import without_instruction

Seen = set[tuple[str, ...]]  # what `mark_as_seen` has noted of some problems
A_TWIN = "nearly one in an evaluation set"  # as a reason to drop a problem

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
_MOST_REWORDINGS = 4  # text that more problems share may be an instruction

# What changes no word: a LaTeX command, the comma of 1,000, and the end of 5.0.
_SPELLING = re.compile(r"\\[a-zA-Z]+|(?<=\d),(?=\d{3})|(?<=\d)\.0+(?!\d)")
_HYPHEN = re.compile(r"(?<=[a-z]{2})-|-(?=[a-z]{2})")  # beside a word, so not a minus sign
# A number, an operator, a word, or one character of Chinese or Japanese, which have no spaces.
_WORD = re.compile(r"\d+(?:\.\d+)?|[-+*/]|[^\W\d_\u3040-\u9fff]+|[\u3040-\u9fff]")


def question_key(question: str) -> str:
    """Reduce a question to a key, so that "What is $2+3$?" and "what is 2 + 3?" count as one."""
    return "".join(_sentences(question))


def wording_key(question: str, answer: str) -> str:
    """Return a key that also ignores punctuation. That can change a sum, so it has the answer."""
    return "".join(_words(question)) + f"\n{answer}"


def question_keys(problems: Sequence[Any], others: Sequence[Any] = ()) -> set[str]:
    """Return the keys by which training data is checked against these evaluation `Problem`s."""
    return set().union(*keys_of_each(problems, others))


def keys_of_each(problems: Sequence[Any], others: Sequence[Any] = ()) -> list[set[str]]:
    """Return each `Problem`'s keys: its identity's, and its question's if that names only it.

    A question does not name one problem if another has it too, here or among the `others`.
    """
    identities = defaultdict(set)
    for problem in [*problems, *others]:
        identities[problem.question].add(identity(problem))
    keys = []
    for problem in problems:
        texts = {identity(problem)}
        if len(identities[problem.question]) == 1:
            texts.add(problem.question)
        keys.append({question_key(text) for text in texts})
    return keys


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
    return any(is_among(text, keys) for text in known_by(problem))


def shows_held_out(trajectory: Any, keys: Collection[str]) -> bool:
    """Say whether a `Trajectory` works on one of the evaluation problems, which have these keys."""
    return any(is_among(text, keys) for text in asked_in(trajectory))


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


def group_repeats(problems: Sequence[Any]) -> list[list[int]]:
    """Return the places of each distinct `Problem` in a list. For A, B, A: [[0, 2], [1]].

    Rows whose answers differ stay apart, since their episodes are not graded alike.
    """
    places = defaultdict(list)
    for place, problem in enumerate(problems):
        places[question_key(identity(problem)), problem.answer].append(place)
    return list(places.values())


def identity(problem: Any) -> str:
    """Return the text that tells a `Problem` from all others, which is usually its question.

    An environment's problems may all have one question, so there it is a hash of the whole row.
    """
    if problem.domain == "environment":
        return _row_hash(problem.row)
    return f"{problem.system}\n{problem.question}" if problem.system else problem.question


def _row_hash(row: Any) -> str:
    return hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest()


def known_by(problem: Any) -> set[str]:
    """Return the texts by which a `Problem` is recognised among those of another source."""
    if problem.domain == "environment":
        return {identity(problem)}
    return {identity(problem), problem.question}


def asked_in(trajectory: Any) -> list[str]:
    """Return a `Trajectory`'s questions, and the identity of any environment's row in it."""
    texts = [turn["content"] for turn in trajectory.messages if turn["role"] == "user"]
    columns = trajectory.row or {}
    if columns.get("domain") == "environment" and "row" in columns:  # as curate.py writes them
        texts.append(_row_hash(columns["row"]))
    return texts


class Twins:
    """Finds the twins in a list of `Problem`s without repeats. Problems are given by their places.

    Two problems are twins if they have the same answer, and share over half of the phrases of the
    one that has fewer. A phrase is two words in a row. One that many problems have does not count:
    it comes from a template or an instruction, which two different problems can share.
    """

    def __init__(self, problems: Sequence[Any]) -> None:
        self._problems = problems
        self._texts = _own_texts(problems)
        sharers = defaultdict(list)
        for place, problem in enumerate(problems):
            for phrase in _phrases(problem, self._texts[place]):
                sharers[phrase].append(place)
        many = min(max(len(problems) // 20, 20), 200)  # 5% of them, within bounds
        many = min(many, max(len(problems) // 2, _MOST_REWORDINGS))  # half of a small file
        self._sharers = {phrase: own for phrase, own in sharers.items() if len(own) <= many}
        self._sizes = Counter(chain.from_iterable(self._sharers.values()))

    def of(self, place: int) -> set[int]:
        """Return a problem and its twins."""
        problem = self._problems[place]
        shared: Counter[int] = Counter()
        for phrase in _phrases(problem, self._texts[place]):
            shared.update(self._sharers.get(phrase, ()))

        enough = 0.5 if problem.answer else 0.8  # a code problem has only its words to go by
        twins = {place}
        for other, count in shared.items():
            is_reworded = count > enough * min(self._sizes[place], self._sizes[other])
            if is_reworded and problem.answer == self._problems[other].answer:
                twins.add(other)
        return twins

    def family(self, place: int) -> set[int]:
        """Return a problem with its twins, their twins, and so on."""
        family = {place}
        waiting = [place]
        while waiting:
            new = self.of(waiting.pop()) - family
            family |= new
            waiting += new
        return family


def without_twins(problems: Sequence[Any], held_out: Sequence[Any]) -> list[Any]:
    """Return those of some distinct `Problem`s that are no twin of one that is held out."""
    if not problems or not held_out:
        return list(problems)
    everything = [*problems, *(held_out[first] for first, *_ in group_repeats(held_out))]
    twins = Twins(everything)
    found = set().union(*map(twins.of, range(len(problems), len(everything))))
    return [problem for place, problem in enumerate(problems) if place not in found]


def _own_texts(problems: Sequence[Any]) -> list[str]:
    """Return what each `Problem` asks, without its system message and its instruction.

    An instruction may be typed into the questions, as sentences that recur and have no number.
    """
    questions = [without_instruction(one.question, one.row) for one in problems]
    split = [_SENTENCE_END.split(question) for question in questions]
    counts = Counter(chain.from_iterable(map(set, split)))
    common = {one for one, count in counts.items() if count > _MOST_REWORDINGS}
    instructions = {one for one in common if not re.search(r"\d", one)}
    return [" ".join(one for one in sentences if one not in instructions) for sentences in split]


def _phrases(problem: Any, own_text: str) -> set[int]:
    """Return a hash of each two words in a row of a problem's own text, and of all its words."""
    if problem.domain == "environment":
        return set()
    return {hash(_words(problem.question)), *map(hash, pairwise(_words(own_text)))}


def _words(text: str) -> tuple[str, ...]:
    plain = _SPELLING.sub("", text).casefold()
    return tuple(_WORD.findall(_HYPHEN.sub(" ", plain)))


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
