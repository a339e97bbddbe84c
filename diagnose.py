"""diagnose.py: the known ways for a run to go wrong, read from its metrics.

Each check compares the last few steps with a limit, or with the run's start. It returns the
evidence and the flags to try, or None. The limits are rules of thumb, far enough out that the
noise of a small batch does not reach them.

Imports: the standard library.
"""

from statistics import fmean, variance
from typing import Any

_Steps = list[dict[str, Any]]  # the lines of metrics.jsonl
_Settings = dict[str, Any]  # config.json

_WINDOW = 4  # steps that a mean is taken over
_SOLVED = 0.85  # above this accuracy, low entropy and a flat reward are what success looks like


def diagnose(steps: _Steps, settings: _Settings) -> dict[str, str]:
    """What is wrong at the last of these steps, by name."""
    checks = {
        "entropy collapse": _collapse,
        "entropy runaway": _runaway,
        "tool avoidance": _avoidance,
        "stagnant reward": _stagnation,
        "groups without signal": _no_signal,
        "much truncation": _truncation,
        "sampler gap": _gap,
    }
    if len(steps) < _WINDOW:
        return {}
    return {name: found for name, check in checks.items() if (found := check(steps, settings))}


def _mean(steps: _Steps, metric: str) -> float:
    """NaN, which passes no limit, if none of the steps trained on anything."""
    return fmean([step[metric] for step in steps if step[metric] is not None] or [float("nan")])


def _first(steps: _Steps, metric: str) -> float:
    return _mean(steps[: _WINDOW // 2], metric)  # fewer, since a broken run moves at once


def _now(steps: _Steps, metric: str) -> float:
    return _mean(steps[-_WINDOW:], metric)


def _collapse(steps: _Steps, settings: _Settings) -> str | None:
    first, now, accuracy = _first(steps, "entropy"), _now(steps, "entropy"), _now(steps, "accuracy")
    if now < first / 5 and accuracy < _SOLVED:
        return (
            f"Entropy fell from {first:.2f} to {now:.2f} at {accuracy:.0%} accuracy: the model has "
            f"stopped exploring. Try an --lr below {settings['lr']}, a --clip-high above "
            f"{settings['clip_high']}, or more varied --problems."
        )
    return None


def _runaway(steps: _Steps, settings: _Settings) -> str | None:
    trained = [step for step in steps if step["entropy"] is not None]
    first, now = _mean(trained[:1], "entropy"), _now(steps, "entropy")  # one step can wreck a model
    if now > 1.5 * first + 0.3:
        return (
            f"Entropy rose from {first:.2f} to {now:.2f}: the model is drifting towards noise. Try "
            f"an --lr below {settings['lr']}, a --clip-high below {settings['clip_high']}, or "
            "--kl-coef 0.01."
        )
    return None


def _avoidance(steps: _Steps, settings: _Settings) -> str | None:
    first, now = _first(steps, "code_ratio"), _now(steps, "code_ratio")
    offered = settings["tool"] and settings["max_calls"] > 0
    if offered and now < max(0.02, first / 2) and _now(steps, "accuracy") < _SOLVED:
        return (
            f"{now:.0%} of the episodes make a call, and {first:.0%} did at first. Try SFT on real "
            f"--trajectories with more --sft-max-steps, or a --tool-bonus above "
            f"{settings['tool_bonus']}."
        )
    return None


def _stagnation(steps: _Steps, settings: _Settings) -> str | None:
    if len(steps) < 5 * _WINDOW or _now(steps, "accuracy") > _SOLVED:
        return None
    rewards, half = [step["reward"] for step in steps], len(steps) // 2
    early, late = rewards[:half], rewards[-half:]
    standard_error = ((variance(early) + variance(late)) / half) ** 0.5
    if fmean(late) - fmean(early) <= standard_error:
        return (
            f"The reward was {fmean(early):+.2f} in the first {half} steps and {fmean(late):+.2f} "
            f"in the last {half}: no gain beyond the noise. Try an --lr above {settings['lr']} "
            "(below, if it fell), or --filter-k 8."
        )
    return None


def _no_signal(steps: _Steps, settings: _Settings) -> str | None:
    equal, accuracy = _now(steps, "zero_variance_groups"), _now(steps, "accuracy")
    if equal > 0.85:
        return (
            f"In {equal:.0%} of the groups all rewards are equal, so they teach nothing. Accuracy "
            f"is {accuracy:.0%}. Try {'easier' if accuracy < 0.5 else 'harder'} --problems, "
            f"--filter-k 8, or a --group-size above {settings['group_size']}."
        )
    return None


def _truncation(steps: _Steps, settings: _Settings) -> str | None:
    if (truncated := _now(steps, "truncated")) > 0.4:
        penalty = "" if settings["overlong_buffer"] else ", or an --overlong-buffer above 0"
        return (
            f"{truncated:.0%} of the episodes run out of tokens. Try --max-response-tokens above "
            f"{settings['max_response_tokens']}{penalty}."
        )
    return None


def _gap(steps: _Steps, settings: _Settings) -> str | None:
    now = _now(steps, "logprob_gap")
    if now > (0.15 if settings["max_age"] else 0.05):  # carried episodes lag by design
        remedy = (
            f"Try a --max-age below {settings['max_age']}, or an --lr below {settings['lr']}."
            if settings["max_age"]
            else "Try --dtype float32 --sampler transformers. If the gap stays, the sampler is not "
            "getting the new weights, or the tokens change on their way to the trainer."
        )
        return (
            f"The sampler's and the trainer's log-probs differ by {now:.3f} a token, and did by "
            f"{_mean(steps[:1], 'logprob_gap'):.3f} in step 1. {remedy}"
        )
    return None
