"""What the paper's recipe runs around the loop in train.py.

agent.py        builds an `Agent` from a `Config`
groups.py       samples and grades the episodes of some problems, on all ranks
environments.py does that with --environment, where each episode has an instance
grading.py      applies reward.py, or the user's function, to many episodes
models.py       loads the policy, and any reference model or critic
metrics.py      the numbers and the episodes that a step logs
evaluation.py   held-out scores
intervals.py    the confidence interval of a score
"""
