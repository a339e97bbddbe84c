"""The environment of the stored run v3_environment. An edit here would stop its resume."""

import random


class Counter:
    def reset(self, start, **others):
        self.total = start

    def add(self, n: int) -> int:
        """Add to the total.

        Args:
            n: How much.
        """
        self.total += n
        return self.total

    def get_reward(self):
        return (self.total % 2 == 0) + random.random() / 100
