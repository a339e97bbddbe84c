r"""The graders behind reward.py. Nothing here imports the rest of the project.

    answers.py         is the last \boxed{} equal to the gold answer?
        _spelling.py   rewrites the many spellings of an answer as one
        units.py       takes the unit off a value, and converts it
        _helper.py     starts and asks the helper process, which compares expressions
        _compare.py    is the program of that process
    programs.py        does the last program pass the tests?
        _harness.py    runs in the sandbox, and keeps the program away from its tests

RL finds every way to be paid for a wrong answer, so where in doubt, the verdict is "wrong".
"""
