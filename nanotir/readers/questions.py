"""Find a row's question, and write it out with its instruction, story, choices and unit."""

import re
from typing import Any

from .answers import read_answer
from .columns import RawRow, as_text, get_field, lookup, missing_field_error, parse_if_json

CHOICE_LETTERS = "ABCDEFGHIJ"

# What data sets write around a question, often for another form of answer. Our prompt replaces it.
_INSTRUCTION_PATTERNS = [
    # A first paragraph that says how to answer.
    r"\ASolve the following math problem step by step\. The last line[^\n]*\n\n",
    # Everything up to ReTool's heading for the question.
    r"\A.*?\*user question:\*\n",
    # A closing reminder, and everything after it.
    r"\n+Remember to (put your answer on its own line|place the final answer in the last part).*",
    # One sentence, wherever it stands.
    r"(Please reason|Let's think) step by step,? and (put|output) (your|the) final answer \w+ "
    r"(\\boxed\{\}|\"####\")\.?",
    # Other line breaks stay. Stepping over a whole run of them keeps the search linear.
    r"(?P<kept>\n+)",
]
_INSTRUCTIONS = re.compile("|".join(_INSTRUCTION_PATTERNS), re.DOTALL)
_INSTRUCTION_WORDS = ("step by step", "Remember", "*user")  # each pattern has one


def read_question(row: RawRow, choices: list[str], unit: str) -> str:
    """Return the question as the model will see it, with these choices and this unit."""
    question = strip_instructions(question_as_written(row)).strip()
    if not question and not read_instruction(row):
        raise missing_field_error("question", row)

    # SVAMP and ASDiv keep the story apart from the question about it.
    story = as_text(get_field(row, "context")).strip()
    if story:
        question = f"{story} {question}"
    question = with_instruction(row, question)

    for letter, choice in zip(CHOICE_LETTERS, choices, strict=False):
        question += f"\n{letter}. {choice}"

    if unit:
        question += f"\nGive the answer in {unit}."
    return question


def question_as_written(row: RawRow) -> str:
    """Return a row's question. If that is a list of turns, return the user's one message."""
    asked = [text for role, text in _turns(row) if role != "system"]
    if len(asked) != 1:
        raise ValueError(f"the prompt has {len(asked)} turns. A problem is one user message.")
    return asked[0]


def read_system(row: RawRow) -> str:
    """Return a problem's own system message, from a column or from its list of turns, or ""."""
    texts = [_optional_text(row, "system")]
    texts += [text for role, text in _turns(row) if role == "system"]
    return "\n\n".join(dict.fromkeys(text for text in texts if text.strip()))


def read_instruction(row: RawRow) -> str:
    """Return what Alpaca's layout keeps apart from the question: what to do with it."""
    return strip_instructions(_optional_text(row, "instruction")).strip()


def with_instruction(row: RawRow, question: str) -> str:
    """Put the row's instruction before its question, unless the question has it already."""
    instruction = read_instruction(row)
    if instruction in question:
        return question
    return f"{instruction}\n\n{question}".rstrip()


def without_instruction(question: str, row: RawRow | None) -> str:
    """Undo `with_instruction`, given the row that a `Problem` keeps."""
    columns = {name.strip().lower(): cell for name, cell in (row or {}).items()}
    return question.removeprefix(f"{read_instruction(columns)}\n\n")


def _optional_text(row: RawRow, field: str) -> str:
    """Return a field that most rows lack. Only text counts, and not pandas' empty cell, NaN."""
    value = get_field(row, field)
    return as_text(value) if isinstance(value, str) else ""


def _turns(row: RawRow) -> list[tuple[str, str]]:
    """Return the role and the text of each turn of a row's question. A plain text is one turn."""
    question = lookup(row, "question.stem") or get_field(row, "question")  # ARC has a stem
    stored_turns = parse_if_json(question)
    if not (isinstance(stored_turns, list) and stored_turns and isinstance(stored_turns[0], dict)):
        return [("user", as_text(question))]
    turns = []
    for turn in stored_turns:
        role = lookup(turn, "role") or lookup(turn, "from")
        text = as_text(lookup(turn, "content") or lookup(turn, "value"))
        turns.append(("system" if role == "developer" else role, text))
    return turns


def strip_instructions(question: str) -> str:
    """Remove the instructions that a data set has put around a question."""
    # The pattern is slow, and few questions have any of its words.
    if any(words in question for words in _INSTRUCTION_WORDS):
        return _INSTRUCTIONS.sub(r"\g<kept>", question)
    return question


def read_choices(row: RawRow) -> list[str]:
    """Return the texts of a multiple-choice question's choices. Other questions have none."""
    choices = parse_if_json(get_field(row, "choices"))
    if choices:
        return _choice_texts(choices)

    # Or they are in the columns A, B, C and so on, of which at least those three are filled.
    if any(row.get(name) in (None, "") for name in "abc"):
        return []
    cells = [row.get(name) for name in CHOICE_LETTERS.lower()]
    cells = [cell for cell in cells if cell not in (None, "")]
    if _are_choices(cells, row):
        return _choice_texts(cells)
    return []


def _choice_texts(choices: Any) -> list[str]:
    """Return choices as a list of texts without labels, from any form that they are stored in."""
    if isinstance(choices, dict):  # ARC's {"text": [...]}, or {"A": ..., "B": ...}
        choices = choices.get("text") or list(choices.values())
    if isinstance(choices, str) and choices.startswith(("A", "(A")):  # "A) 12 B) 15 C) 18"
        choices = re.split(r"\s+(?=\(?[B-J][.)] )", choices)
    if not isinstance(choices, list) or len(choices) > len(CHOICE_LETTERS):
        raise ValueError(f"the choices must be a list of up to ten, not {choices!r:.60}.")

    texts = []
    for choice in choices:
        text = choice.get("text") if isinstance(choice, dict) else choice
        texts.append(str(text).strip())
    return _strip_labels(texts)


def _are_choices(cells: list[Any], row: RawRow) -> bool:
    """Tell choices in the columns A, B, C from the numbers a, b, c that a problem was made from."""
    texts = [str(cell).strip() for cell in cells]
    answer = read_answer(row) or ""
    is_letter = re.fullmatch(r"\(?[A-Ja-j]\)?", answer)
    are_all_words = all(re.search(r"[^\W\d]", text) for text in texts)  # each has a letter
    has_long_word = any(re.search(r"[^\W\d]{3}", text) for text in texts)
    if is_letter or are_all_words or has_long_word:
        return True
    if answer in [str(index) for index in range(len(cells))]:
        raise ValueError(
            f"the answer {answer} may be a value, or the index of a choice in the columns A, B, C. "
            "Give the choice's letter, or rename those columns."
        )
    question = str(get_field(row, "question"))
    return answer in texts and not all(text in question for text in texts)


def _strip_labels(choices: list[str]) -> list[str]:
    """Remove a leading "A.", "A)" or "(A)" from the choices, if every one of them has its label."""
    unlabelled = []
    for letter, choice in zip(CHOICE_LETTERS, choices, strict=False):
        label = re.match(rf"\(?{letter}[.)] ?", choice)
        if label is None:
            return choices
        unlabelled.append(choice[label.end() :])
    return unlabelled
