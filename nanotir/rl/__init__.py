"""What RL needs beside the lesson files.

grading.py      a verdict on each episode of a batch
metrics.py      the numbers that a step logs
models.py       the policy, and any reference model or critic beside it
evaluation.py   held-out scores
sweep.py        k episodes of every problem in a file, for --filter-k and curate.py

The variants: pool.py (--group-accuracy, --max-age), ppo.py (--advantage) and variants.py
(--kl-coef, --sequence-ratio).
"""
