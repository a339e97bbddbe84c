r"""reward.py: what reward does an episode get?

No learned model judges the reasoning. A program, the grader, checks the final answer, which the
model writes as \boxed{408}. DemyAgent's reward is then a sum of three terms:

    outcome    +1 if the answer is right, and -1 if it is not
    tool       in a wrong episode, +0.1 for each call, up to +0.4
    overlong   0, but falling to -1 as the response uses up the last tokens of its budget

So a short, wrong episode with two calls gets -1 + 0.2 + 0 = -0.8.
"""

import warnings
from collections.abc import Callable
from typing import Any

from nanotir.graders import is_correct, passes_tests

_SCIENCE_TOLERANCE = 0.01  # physical constants and gold answers are rounded


def episode_reward(
    outcome: float,  # outcome_reward(grade(...)), or the score from your own --reward-function
    calls: int,  # how many calls the model made, failed ones included
    length: int,  # the tokens after the prompt, tool output included
    *,
    max_length: int,
    overlong_buffer: int,
    tool_bonus: float = 0.1,
    tool_bonus_cap: float = 0.4,
    tool_bonus_when_right: bool = False,
) -> dict[str, float]:
    """Return an episode's "reward", and for the log its three terms."""
    correct = outcome >= 1
    tool = tool_reward(
        correct, calls, bonus=tool_bonus, cap=tool_bonus_cap, when_right=tool_bonus_when_right
    )
    overlong = overlong_penalty(length, max_length, overlong_buffer)
    terms = {"outcome_reward": outcome, "tool_reward": tool, "overlong_reward": overlong}
    return {"reward": sum(terms.values()), **terms}


def outcome_reward(correct: bool, wrong: float = -1.0) -> float:
    """Reward a right answer. In the ZeroTIR paper this is the whole reward, with wrong=0."""
    return 1.0 if correct else wrong


def tool_reward(
    correct: bool, calls: int, *, bonus: float = 0.1, cap: float = 0.4, when_right: bool = False
) -> float:
    """Reward calls a little, so that the model keeps trying the tool while it still fails.

    In a group where all episodes are wrong, this small term can decide the advantages. The cap
    keeps the model from making calls just for the bonus. DemyAgent's formula gives it to right
    episodes too, but its code does not, and by default we follow the code.
    """
    if correct and not when_right:
        return 0.0
    return min(cap, bonus * calls)


def overlong_penalty(length: int, max_length: int, buffer: int) -> float:
    """Penalise the last `buffer` tokens of the budget, to warn the model before it is cut off.

    With max_length 100 and buffer 20:   80 tokens -> 0,   90 tokens -> -0.5,   100 tokens -> -1
    """
    free_length = max_length - buffer
    if buffer == 0 or length <= free_length:
        return 0.0
    return -min(1.0, (length - free_length) / buffer)


def grade(
    reply: str,  # the model's last turn alone: an answer in the tool's output does not count
    answer: str,
    *,
    domain: str = "math",
    tests: Any = None,  # those of a code problem
    run: Callable[..., Any] | None = None,  # runs a program, as sandbox.py's `run_python` does
    on_failure: Callable[[str], Any] = warnings.warn,  # told when the grader itself fails
) -> bool:
    """Say whether a reply is right. RL exploits any lenience, so a doubtful one is wrong."""
    # Both checks below ignore the model's scratch work between <think> and </think>.
    # Code: the reply's last program must pass every test.
    if tests is not None:
        if run is None:
            raise ValueError("a code problem needs a sandbox. Pass run=sandbox.run_python.")
        return passes_tests(reply, tests, run)

    # Maths and science: the last \boxed{} must equal the gold answer, in any form, so 1/2
    # counts as 0.5. With finished=True, unevaluated arithmetic such as 12 * 34 is not 408.
    tolerance = _SCIENCE_TOLERANCE if domain == "science" else 0.0
    return is_correct(reply, answer, tolerance=tolerance, finished=True, on_failure=on_failure)
