"""_choices.py: compare the answers to a multiple-choice question.

A reply may follow its letter with the option's text, as in "B. salt and water". The grader does
not see the options, so it checks only that this text neither offers another nor takes one back.
"""

import re

from ._spelling import respell

_GOLD_CHOICE = re.compile(r"\(?(?P<letter>[A-Ja-e])\)?")
_GIVEN_CHOICE = re.compile(
    r"""
    ( (?i: option | choice ) [ ] )?
    \(? (?P<letter> [A-Ja-e] )                      # f, g and h are more often variables
    ( \) | ( [.:] | \)[.:]? ) [ ] (?P<text> .* ) )?
    """,
    re.VERBOSE,
)
_TAKES_BACK = re.compile(  # "wrong", "or maybe the next", "salt, but I am not sure"
    r"""
      ^\W* ( or | and | (is[ ])? (wrong | incorrect) | is[ ]not[ ](it | right | correct) )\b
    | \b( (the | my | correct | right | final | true)[ ]answer | maybe | perhaps | not[ ]sure
        | on[ ]second[ ]thoughts? | scratch[ ]that
        | no,?[ ]wait | (this | that | which)[ ]is[ ](wrong | incorrect | not[ ](right | correct))
      )\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
_GROUP_OF_OPTIONS = re.compile(  # "Both A and B", "either (a) or (b)"
    r"""
    ( (both | either | neither | only) [ ] )?
    \(?[A-J]\)? ( (, | ,?[ ](and | n?or | &)) [ ]? \(?[A-J]\b\)? )+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_OFFERED_LETTER = re.compile(  # the C of "salt or C", "no, (C)" and "salt C. water"
    r"""
      (?i: \b( or | also | not | but | actually | rather | instead | possibly | probably
             | option | choice | choose | pick | mean | be | it's | it[ ]is
           ) [,:]? [ ] \(? (?P<after_word> [A-HJ] ) ) (?= [.:),;] | $ | [ ](is | too | or)\b )
    | ( ^/? | [,.] ([ ][a-z]+){0,2} | [ ]/ | \band | \b(?i:no); )
      [ ]? \(? \b (?P<at_end> [A-HJ] ) \)? ( [ ]is[ ]\w+ )? $
    | (?<! from ) (?<! \bof ) (?<! \bin ) [ ] \(? (?P<as_label> [A-HJ] ) [.:)] [ ]  # not E. coli
    """,
    re.VERBOSE,
)
_LABEL_BEFORE_VALUE = re.compile(  # the (D) of \text{(D) } 36
    r"(\\text\{)? [ ]? ( \([A-J]\)[.:]? | [A-J][.:)] ) (?(1) [ ]?\}[ ]? | [ ] ) (?! [-+][ ] )",
    re.VERBOSE,
)


def same_choice(given: str, gold: str) -> bool | None:
    """Compare two options' letters, or return None unless both answers name an option.

    Both (c) and "C. ethanol" name the option C.
    """
    gold_choice = _GOLD_CHOICE.fullmatch(_without_fonts(gold))
    given_choice = _GIVEN_CHOICE.fullmatch(_without_fonts(given))
    if not (given_choice and gold_choice):
        return None
    if len(given) == len(gold) == 1 and gold.islower():  # b may be a variable, which differs from B
        return given == gold
    letter = given_choice["letter"].upper()
    if letter != gold_choice["letter"].upper():
        return False
    return not _is_hedged(letter, given_choice["text"] or "")


def strip_choice_labels(given: str, gold: str) -> tuple[str, str]:
    r"""Return the two answers without the parts that should not be compared.

    An answer such as \text{(D) } 36 has both a letter and a value. The other answer decides which
    of the two counts.
    """
    given_label, given_value = _split_label(given)
    gold_label, gold_value = _split_label(gold)
    if _GOLD_CHOICE.fullmatch(_without_fonts(gold)):
        return given, gold
    if not gold_label:
        return given_value, gold
    if not gold_label.startswith("("):  # the "E." of "E. coli" is not a label
        return given, gold
    if _GOLD_CHOICE.fullmatch(_without_fonts(given)):
        return given, gold_label
    if given_label and given_label.strip("().:") != gold_label.strip("().:"):
        return given, gold
    return given_value, gold_value


def _split_label(answer: str) -> tuple[str, str]:
    """Split "(D) 36" into "(D)" and "36". The label is "" if there is none, or nothing follows."""
    label = _LABEL_BEFORE_VALUE.match(answer)
    if label is None or label.end() == len(answer):
        return "", answer
    return label[2], respell(answer[label.end() :])


def _without_fonts(text: str) -> str:
    r"""Drop \text and all braces: \text{(C)}12 becomes (C) 12."""
    words = " ".join(re.sub(r"\\text\{|[{}]", " ", text).split())
    return re.sub(r"^(\(?) ?(\w) ?([.:)])", r"\1\2\3", words).rstrip(".")


def _is_hedged(letter: str, text: str) -> bool:
    """Say whether the text after an option's letter takes it back or offers a second option."""
    if _TAKES_BACK.search(text):
        return True
    text = _strip_group_of_options(letter, text)
    for offer in _OFFERED_LETTER.finditer(text):
        offered = offer["after_word"] or offer["at_end"] or offer["as_label"]
        if offered.upper() != letter:
            return True
    return False


def _strip_group_of_options(letter: str, text: str) -> str:
    """Drop the "A and B" of "D. A and B", an option that is made of the ones before it."""
    group = _GROUP_OF_OPTIONS.match(text)
    if group is None:
        return text
    members = re.findall(r"\b[A-J]\b", group[0].upper())
    if max(members) >= letter:
        return text
    return text[group.end() :]
