"""What RL does with an episode on which the user's own code has failed.

The failure has no score, and --wrong-reward cannot stand in for one: among scores such as -5, a
reward of -1 would be the best of its group. So there are two cases:

    `reset` or the reward fails     The episode is void. It says nothing about the policy, so it
                                    gets no gradient, and no statistic counts it
    the model's call of an          The policy may have caused that, and must not escape a bad
    environment's method times out  score by it. So no episode of its group gets a lower reward
"""

import math

from torch import Tensor

from nanotir.packing import Row
from nanotir.rl.grading import Group


def handle_failures(groups: list[Group], rows: list[Row], rewards: Tensor) -> None:
    """Edit the rows and the (P, G) rewards in place. A void episode's reward becomes NaN."""
    remaining_rows = iter(rows)
    for group, group_rewards in zip(groups, rewards, strict=True):
        counted = group_rewards[[not verdict.is_void for verdict in group.verdicts]]
        for place, verdict in enumerate(group.verdicts):
            row = next(remaining_rows)
            if verdict.is_void:
                group_rewards[place] = math.nan
                row["mask"] = [0] * len(row["mask"])
            elif verdict.failure:
                group_rewards[place] = counted.min()
