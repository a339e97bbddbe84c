"""Grading, metrics and evaluation for the RL loop, and the variants that flags turn on."""
