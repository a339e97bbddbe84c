"""The 95% confidence interval of a score, over the choice of problems."""

from collections.abc import Sequence

import numpy as np


def interval(scores: Sequence[float]) -> list[float]:
    """Return a 95% bootstrap interval for the mean. Pass one score a problem, not an episode."""
    rng = np.random.default_rng(0)
    values = np.asarray(scores)
    means = [rng.choice(values, len(values)).mean() for _ in range(2000)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def accuracy_interval(scores: list[float]) -> list[float]:
    """Return the interval of an accuracy, which is never narrower than the count allows.

    Resampling 0 right of 30 gives only 0. So this allows for what all the problems may have missed.
    """
    low, high = interval(scores)
    missed = 1 - 0.025 ** (1 / len(scores))  # Clopper and Pearson's bound
    return [min(low, 1 - missed), max(high, missed)]
