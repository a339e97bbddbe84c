r"""reward.py: is the answer right, and what reward does the episode earn?

DemyAgent's reward is a sum of three terms:

    outcome    +1 if the answer is right, else -1
    tool       +0.1 a call, up to 0.4, so a wrong try with the tool beats one without
    overlong   0, falling to -1 as the response uses the last tokens of its budget

`is_correct` grades the last \boxed{}, and `passes_tests` the last program. Give them the model's
final turn only: a box in tool output is not the model's answer.
"""

from graders.answers import accepted_answers, final_answer, is_correct, same_answer
from graders.programs import passes_tests

__all__ = [
    "accepted_answers",
    "final_answer",
    "is_correct",
    "outcome_reward",
    "overlong_penalty",
    "passes_tests",
    "same_answer",
    "tool_reward",
]


def outcome_reward(correct: bool, wrong: float = -1.0) -> float:
    """ZeroTIR's whole reward is this, with wrong=0."""
    return 1.0 if correct else wrong


def tool_reward(
    correct: bool, calls: int, *, bonus: float = 0.1, cap: float = 0.4, when_right: bool = False
) -> float:
    """min(cap, bonus * calls). The paper's formula pays it always; its code, only when wrong."""
    return min(cap, bonus * calls) if when_right or not correct else 0.0


def overlong_penalty(length: int, max_length: int, buffer: int) -> float:
    """clip((max_length - buffer - length) / buffer, -1, 0). A buffer of 0 turns it off."""
    if buffer == 0:
        return 0.0
    return max(-1.0, min(0.0, (max_length - buffer - length) / buffer))
