r"""The graders behind reward.py. Nothing here imports the rest of the project.

    answers.py         is the last \boxed{} equal to the gold answer?
        _boxes.py      finds that box, and any that stand right before it
        _spelling.py   rewrites the many spellings of an answer as one
        _choices.py    compares the letters of options
        _text.py       compares times of day and words
        _structures.py takes lists, points, unions and labels apart
        _values.py     compares the single values that are left
        units.py       takes the unit off a value, and converts it
        _numbers.py    reads plain numbers, and says which are rounded
        _latex.py      finds brackets, names and words, for all of these
        _helper.py     starts and asks the helper process, which compares expressions
        _compare.py    is the program of that process
    programs.py        does the last program pass the tests?
        _fences.py     finds that program among the fences of a reply
        _harness.py    runs in the sandbox, and keeps the program away from its tests
    _thoughts.py       takes the drafts inside <think> out of a reply, for both graders

RL finds every way to be rewarded for a wrong answer, so where in doubt, the verdict is "wrong".
"""

from .answers import final_answer, is_correct, is_readable, same_answer
from .programs import passes_tests

__all__ = ["final_answer", "is_correct", "is_readable", "passes_tests", "same_answer"]
