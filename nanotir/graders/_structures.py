"""_structures.py: compare answers that have parts, such as lists, points, unions and equations.

Each rule takes two answers apart and sends the parts back through `same_structure`, until single
values are left. A rule returns None for answers that are not of its kind.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ._latex import INEQUALITY, NAME, bracket_pairs, split_outside_brackets
from ._numbers import is_decimal
from ._spelling import respell
from ._text import differ_only_in_spacing, same_text

_Same = Callable[[str, str], bool]

_OR = r",? ?(?:\\text\{,? ?or ?\}|(?<= )or(?= ))"
_AND = r",? ?(?:\\text\{,? ?and ?\}|(?<= )and(?= ))"
_LABELLED = re.compile(rf"(?P<name>{NAME}) [ ]? (= | \\in(?![a-z])) (?P<value>.+)", re.VERBOSE)
_SET_BUILDER = re.compile(
    r"""
    \\\{ [ ]? (?P<variable>[a-z]) [ ]? (\\in [ ]? (\\mathbb\{R\} | \\text\{R\} | R))? [ ]?
    (\| | : | \\mid | \\vert) (?P<condition>.+) \\\}
    """,
    re.VERBOSE,
)
_USUAL_COORDINATES = ("xyz", "abcd", "pqr", "uv")
_SET = r"\{\}"


def same_structure(given: str, gold: str, same_value: _Same) -> bool:
    """Say whether two answers match part for part. `same_value` compares single values."""

    def same_part(given_part: str, gold_part: str) -> bool:
        return same_structure(respell(given_part), respell(gold_part), same_value)

    verdict = same_text(given, gold)
    if verdict is not None:
        return verdict
    for rule in (_same_condition, _same_labelled, _same_union, _same_collection, _same_ratio):
        verdict = rule(given, gold, same_part)
        if verdict is not None:
            return verdict
    return same_value(given, gold)


def single_values(answer: str) -> list[str]:
    r"""Return the innermost parts of an answer: x = (1, \pm 2) holds 1, +2, 1 and -2."""
    label, value = _split_label(answer)
    collection = _read_collection(answer)
    if builder := _SET_BUILDER.fullmatch(answer):
        parts = [builder["condition"]]
    elif label:
        parts = [value]
    elif collection.has_parts:
        parts = collection.entries
    else:
        return [answer]
    return [value for part in parts for value in single_values(respell(part))]


def _same_condition(given: str, gold: str, same: _Same) -> bool | None:
    r"""Read a set of real numbers as its condition: \{t \mid t > 5\} is t > 5."""
    given_set = _SET_BUILDER.fullmatch(given)
    gold_set = _SET_BUILDER.fullmatch(gold)
    if not (given_set or gold_set):
        return None
    if given_set:  # its variable is a dummy, so it may take the name that the gold set uses
        variable = gold_set["variable"] if gold_set else given_set["variable"]
        given = _condition(given_set, variable)
    if gold_set:
        gold = _condition(gold_set, gold_set["variable"])
    return bool(given and gold) and same(given, gold)


def _condition(builder: re.Match[str], name: str) -> str:
    """Return a set's condition with its variable renamed, or "" if that would change the set."""
    variable = builder["variable"]
    letters = re.findall(r"\\[A-Za-z]+|\bor\b|\band\b|.", builder["condition"])
    if variable not in letters or (name != variable and name in letters):
        return ""
    return "".join(name if letter == variable else letter for letter in letters)


def _same_labelled(given: str, gold: str, same: _Same) -> bool | None:
    """Take off a label: x = 6 is 6, but not y = 6. An equation, as a + b = 7, has no label."""
    given_label, given_value = _split_label(given)
    gold_label, gold_value = _split_label(gold)
    if given_label and gold_label:
        if given_label == gold_label:
            return same(given_value, gold_value)
        return None  # y = 2x may still be x = y/2
    if given_label and not _is_equation(gold):
        return same(given_value, gold)
    if gold_label and not _is_equation(given):
        return same(given, gold_value)
    if gold_label and is_decimal(gold_value):  # 2x = 6 has yet to be solved for x = 3
        return differ_only_in_spacing(given, f"{gold_value}={gold_label}")
    return None


def _split_label(answer: str) -> tuple[str, str]:
    """Split x = 6 into "x" and "6". An answer with no label, or a list, comes back whole."""
    labelled = _LABELLED.fullmatch(answer)
    if labelled is None or len(_split_list(answer)) > 1:
        return "", answer
    name = re.sub(r"\\text|[{} ]", "", labelled["name"])
    return name, labelled["value"].strip()


def _is_equation(answer: str) -> bool:
    """Say whether an answer is one equation, and not a list such as x = 1, y = 2."""
    has_equals_sign = len(split_outside_brackets(answer, "=")) > 1
    return has_equals_sign and not _read_collection(answer).has_parts


def _same_union(given: str, gold: str, same: _Same) -> bool | None:
    r"""Match the pieces of a union in any order: x = 7 or x < 3 is (-\infty, 3) \cup \{7\}."""
    if r"\cup" not in given + gold:
        return None
    given_pieces = split_outside_brackets(given, rf"\\cup|{_OR}")
    gold_pieces = split_outside_brackets(gold, rf"\\cup|{_OR}")
    if len(given_pieces) > 1 and _match_in_any_order(given_pieces, gold_pieces, same):
        return True
    return None  # other pieces may still make up the same set


def _same_ratio(given: str, gold: str, same: _Same) -> bool | None:
    """Match a ratio of three terms or more in order. As a quotient, 1:2:3 would equal 1:3:2."""
    given_terms = split_outside_brackets(given, ":")
    gold_terms = split_outside_brackets(gold, ":")
    if max(len(given_terms), len(gold_terms)) < 3:
        return None
    return _match_in_order(given_terms, gold_terms, same)


# Collections: lists, sets, points and intervals.


@dataclass(frozen=True)
class _Collection:
    """An answer read as entries between brackets. `has_or` says that "or" joins the entries."""

    brackets: str  # "()", "(]", _SET and so on, or "" for a bare list
    entries: list[str]
    has_or: bool = False

    @property
    def has_parts(self) -> bool:
        """Say whether this is more than a single bare value."""
        return bool(self.brackets) or len(self.entries) > 1

    @property
    def labels(self) -> list[str]:
        """Return each entry's label, such as the x of x = 3, or "" where it has none."""
        return [_split_label(entry)[0] for entry in self.entries]

    @property
    def names_coordinates(self) -> bool:
        """Say whether each entry has a label of its own, as in x = 3, y = 8."""
        labels = self.labels
        return all(labels) and len(set(labels)) == len(labels) > 1


def _same_collection(given: str, gold: str, same: _Same) -> bool | None:
    """Match the entries of a list or set in any order, and those of a point in order."""
    gold_list = _read_collection(gold)
    given_list = _read_collection(given, expect_list=len(gold_list.entries) > 1)
    if not (given_list.has_parts or gold_list.has_parts):
        return None
    if given_list.brackets == _SET and _is_lone_value(given_list):
        return same(given_list.entries[0], gold)
    if gold_list.brackets == _SET and _is_lone_value(gold_list):
        return same(given, gold_list.entries[0])
    if not (given_list.has_parts and gold_list.has_parts):
        whole = given_list if given_list.has_parts else gold_list
        may_be_interval = len(whole.entries) == 2 and whole.brackets not in ("", _SET)
        return None if may_be_interval else False  # (1, 6] may still be 1 < x \le 6

    only_one_has_or = given_list.has_or != gold_list.has_or
    if only_one_has_or and _or_matters(given_list, gold_list):
        return False
    if given_list.names_coordinates and gold_list.names_coordinates:
        return _match_in_any_order(given_list.entries, gold_list.entries, same)
    if _is_unordered(given_list) and _is_unordered(gold_list):
        return _match_in_any_order(given_list.entries, gold_list.entries, same)

    given_point = _as_point(given_list)
    gold_point = _as_point(gold_list)
    if not (given_point and gold_point and _brackets_agree(given_point, gold_point)):
        return False
    return _match_in_order(given_point.entries, gold_point.entries, same)


def _read_collection(answer: str, expect_list: bool = False) -> _Collection:
    """Read an answer's brackets and entries. A single value is a bare list of one."""
    if is_decimal(answer) and not expect_list:  # 1,250 is one number
        return _Collection("", [answer])
    answer = _label_coordinates(answer)
    entries = _split_list(answer)
    has_or = len(split_outside_brackets(answer, _OR)) > 1
    if len(entries) > 1:
        was_only_commas = len(split_outside_brackets(answer, f"{_OR}|{_AND}")) == 1
        is_set = not was_only_commas or r"\pm" in answer  # -2 or 2 is not the interval (-2, 2)
        return _Collection(_SET if is_set else "", _share_label(entries), has_or)

    for opening, closing in bracket_pairs(answer):
        if opening.start() == 0 and closing.end() == len(answer):
            brackets = (opening[0] + closing[0]).replace(r"\langle\rangle", "()")
            inside = answer[opening.end() : closing.start()].strip()
            entries = _split_list(inside, keep_thousands=False)
            if brackets == _SET or len(entries) > 1:
                return _Collection(brackets, entries)
    return _Collection("", [answer])


def _split_list(text: str, keep_thousands: bool = True) -> list[str]:
    r"""Split a bare list into its entries: 4, 1 \pm \sqrt{2} has three."""
    comma = ","
    if keep_thousands and _marks_thousands(text):
        comma = r"(?<!\d),|,(?!\d{3}(?!\d))"
    entries = split_outside_brackets(text, f"{_OR}|{_AND}|;|{comma}")
    return [value for entry in entries for value in _expand_plus_minus(entry)]


def _marks_thousands(text: str) -> bool:
    """Say whether a tight comma is part of a number, as in "x = 1,250" and "1,250, 3,000"."""
    has_other_separator = re.search(", |;| or | and ", text)
    has_unit = re.search(r"[$€£%]|\\text|\\circ$|\d ?[a-z]{2}", text)
    is_labelled_number = is_decimal(text.split("=")[-1].strip()) and text.count("=") == 1
    return bool(has_other_separator or has_unit or is_labelled_number)


def _expand_plus_minus(entry: str) -> list[str]:
    r"""Write 1 \pm x as 1 + x and 1 - x.

    An entry with two \pm signs may mean two values or four, so it is left as it is.
    """
    if entry.count(r"\pm") != 1 or r"\{" in entry:  # a set expands its own entries
        return [entry]
    plus = entry.replace(r"\pm", "+").replace(r"\mp", "-")
    minus = entry.replace(r"\pm", "-").replace(r"\mp", "+")
    return [plus, minus]


def _share_label(entries: list[str]) -> list[str]:
    """Give the label of n = 3, 5, 8 to each entry."""
    first, *others = entries
    labelled = _LABELLED.fullmatch(first)
    if labelled is None or any(re.search(rf"=|\\in|{INEQUALITY}", entry) for entry in others):
        return entries
    return [first, *(f"{labelled['name']} = {entry}" for entry in others)]


def _label_coordinates(answer: str) -> str:
    """Move names into a point: (x, y) = (2, 5) becomes (x = 2, y = 5)."""
    named = re.fullmatch(r"\((?P<names>[^()]+,[^()]+)\) ?= ?(?P<points>\(.+\))", answer)
    if named is None:
        return answer
    names = [name.strip() for name in named["names"].split(",")]
    points = []
    for point in split_outside_brackets(named["points"], f"{_OR}|{_AND}|[,;]"):
        point = point.split("=")[-1].strip()  # a later point may repeat the names
        values = split_outside_brackets(point[1:-1], ",")
        if len(values) != len(names):
            return answer
        labelled = [f"{name} = {value}" for name, value in zip(names, values, strict=True)]
        points.append(", ".join(labelled))
    return ", ".join(f"({point})" for point in points)


def _is_lone_value(collection: _Collection) -> bool:
    r"""Say whether a set holds one value, which may stand for it: \{7\}, but not \{\emptyset\}."""
    first, *others = collection.entries
    return not others and not first.startswith((r"\{", r"\emptyset", "["))


def _or_matters(*collections: _Collection) -> bool:
    """Say whether "or" differs from a comma. It does in x > 1 or x < 3, but not in 1 or 3."""
    for collection in collections:
        if re.search(INEQUALITY, " ".join(collection.entries)):
            return True
        if len({label[:1] for label in collection.labels if label}) > 1:
            return True
    return False


def _is_unordered(collection: _Collection) -> bool:
    """Say whether the entries may come in any order.

    They may in 3, 8 and in x_1 = 3, x_2 = 8. But x = 3, y = 8 are the coordinates of a point.
    """
    unknowns = {label.split("_")[0] for label in collection.labels}
    names_unknowns = collection.names_coordinates and len(unknowns) > 1
    return collection.brackets in ("", _SET) and not names_unknowns


def _as_point(collection: _Collection) -> _Collection | None:
    """Put coordinates in order: y = 3, x = 8 is (8, 3). Return None if they have no sure order."""
    labels = [label.lstrip("\\") for label in collection.labels]
    if not collection.names_coordinates:
        if collection.brackets == _SET or any(labels):
            return None
        return collection

    by_label = {_split_label(entry)[0].lstrip("\\"): entry for entry in collection.entries}
    letters = {label.split("_")[0] for label in labels}
    if len(letters) == 1 or any(letters <= set(usual) for usual in _USUAL_COORDINATES):
        return _Collection("()", [by_label[label] for label in sorted(labels)])
    if collection.brackets == "()" or labels == sorted(labels):
        return _Collection("()", collection.entries)
    return None


def _brackets_agree(given: _Collection, gold: _Collection) -> bool:
    """Accept 1, 2 for (1, 2), and [1, 2, 3] for (1, 2, 3). But [1, 2] may be an interval."""
    brackets = {given.brackets, gold.brackets}
    if len(gold.entries) > 2:
        return brackets <= {"", "()", "[]"}
    return len(brackets) == 1 or brackets == {"", "()"}


def _match_in_order(given: list[str], gold: list[str], same: _Same) -> bool:
    return len(given) == len(gold) and all(map(same, given, gold))


def _match_in_any_order(given: list[str], gold: list[str], same: _Same) -> bool:
    """Pair each entry with a gold entry of its own, so that 3, 7, 7 is not 3, 3, 7."""
    if len(given) != len(gold):
        return False
    unmatched = list(gold)
    for entry in given:
        if entry in unmatched:
            unmatched.remove(entry)
            continue
        partner = next((other for other in unmatched if same(entry, other)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True
