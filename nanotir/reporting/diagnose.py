"""The known ways for a run to go wrong, read from its metrics.

Each check compares the last few steps with a limit, or with the run's start. It returns the
evidence and the flags to try, or None. The limits are rules of thumb, far enough out that the
noise of a small batch does not reach them.
"""

import math
from statistics import fmean, variance
from typing import Any

_Steps = list[dict[str, Any]]  # the lines of metrics.jsonl
_Settings = dict[str, Any]  # config.json

_WINDOW = 4  # steps that a mean is taken over
_SOLVED = 0.85  # above this accuracy, low entropy and a flat reward are what success looks like


def diagnose(steps: _Steps, settings: _Settings) -> dict[str, str]:
    """Return what is wrong at the last of these steps: the text of each finding, by its name."""
    if len(steps) < _WINDOW:
        return {}
    checks = {
        "entropy collapse": _entropy_collapse,
        "entropy runaway": _entropy_runaway,
        "tool avoidance": _tool_avoidance,
        "failing tool": _failing_tool,
        "stagnant reward": _stagnant_reward,
        "groups without signal": _groups_without_signal,
        "much truncation": _much_truncation,
        "sampler gap": _sampler_gap,
    }
    findings = {}
    for name, check in checks.items():
        finding = check(steps, settings)
        if finding is not None:
            findings[name] = finding
    return findings


def _mean(steps: _Steps, metric: str) -> float:
    """Average `metric` over the steps that have it. One that trained on nothing may not."""
    values = [step[metric] for step in steps if step[metric] is not None]
    if not values:
        return math.nan  # every comparison with NaN is false, so it passes no limit
    return fmean(values)


def _at_first(steps: _Steps, metric: str) -> float:
    """Average `metric` over the first steps: only half a window, as a broken run moves at once."""
    return _mean(steps[: _WINDOW // 2], metric)


def _now(steps: _Steps, metric: str) -> float:
    """Average `metric` over the last steps."""
    return _mean(steps[-_WINDOW:], metric)


def _entropy_collapse(steps: _Steps, settings: _Settings) -> str | None:
    first = _at_first(steps, "entropy")
    now = _now(steps, "entropy")
    accuracy = _now(steps, "accuracy")
    if now < first / 5 and accuracy < _SOLVED:
        return (
            f"Entropy fell from {first:.2f} to {now:.2f} at {accuracy:.0%} accuracy: the model has "
            f"stopped exploring. Try an --lr below {settings['lr']}, a --clip-high above "
            f"{settings['clip_high']}, or more varied --problems."
        )
    return None


def _entropy_runaway(steps: _Steps, settings: _Settings) -> str | None:
    # One step can wreck a model, so the start is only the first step that trained.
    trained_steps = [step for step in steps if step["entropy"] is not None]
    first = _mean(trained_steps[:1], "entropy")
    now = _now(steps, "entropy")
    if now > 1.5 * first + 0.3:
        return (
            f"Entropy rose from {first:.2f} to {now:.2f}: the model is drifting towards noise. Try "
            f"an --lr below {settings['lr']}, a --clip-high below {settings['clip_high']}, or "
            "--kl-coef 0.01."
        )
    return None


def _tool_avoidance(steps: _Steps, settings: _Settings) -> str | None:
    if not settings["tool"] or settings["max_calls"] == 0:
        return None
    first = _at_first(steps, "code_ratio")
    now = _now(steps, "code_ratio")
    calls_are_rare = now < 0.02 or now < first / 2
    if calls_are_rare and _now(steps, "accuracy") < _SOLVED:
        return (
            f"{now:.0%} of the episodes make a call, and {first:.0%} did at first. Try SFT on real "
            f"--trajectories with more --sft-max-steps, or a --tool-bonus above "
            f"{settings['tool_bonus']}."
        )
    return None


def _failing_tool(steps: _Steps, settings: _Settings) -> str | None:
    # A tool's exception goes to the model and not to the user, so a broken one would go unseen.
    failing = []
    for metric in steps[-1]:
        kind, _, name = metric.partition("/")
        successes = [step.get(metric) for step in steps[-_WINDOW:]]
        if kind == "tool_success" and successes == [0] * _WINDOW and name != "malformed-call":
            failing.append(name)
    if failing:
        return (
            f"For {_WINDOW} steps, every call of {' and '.join(failing)} has failed. Read the "
            "errors in the report's episodes. Fix the tool, show its use in --trajectories, "
            f"or try a --tool-timeout above {settings['tool_timeout']}."
        )
    return None


def _stagnant_reward(steps: _Steps, settings: _Settings) -> str | None:
    if len(steps) < 5 * _WINDOW or _now(steps, "accuracy") > _SOLVED:
        return None
    rewards = [step["reward"] for step in steps]
    half = len(steps) // 2
    early, late = rewards[:half], rewards[-half:]
    gain = fmean(late) - fmean(early)
    standard_error = ((variance(early) + variance(late)) / half) ** 0.5
    if gain <= standard_error:
        return (
            f"The reward was {fmean(early):+.2f} in the first {half} steps and {fmean(late):+.2f} "
            f"in the last {half}: no gain beyond the noise. Try an --lr above {settings['lr']} "
            "(below, if it fell), or --filter-k 8."
        )
    return None


def _groups_without_signal(steps: _Steps, settings: _Settings) -> str | None:
    all_equal = _now(steps, "zero_variance_groups")
    accuracy = _now(steps, "accuracy")
    if all_equal > 0.85:
        difficulty = "easier" if accuracy < 0.5 else "harder"
        return (
            f"In {all_equal:.0%} of the groups all rewards are equal, so they teach nothing. "
            f"Accuracy is {accuracy:.0%}. Try {difficulty} --problems, --filter-k 8, or a "
            f"--group-size above {settings['group_size']}."
        )
    return None


def _much_truncation(steps: _Steps, settings: _Settings) -> str | None:
    truncated = _now(steps, "truncated")
    if truncated > 0.4:
        remedy = f"--max-response-tokens above {settings['max_response_tokens']}"
        if not settings["overlong_buffer"]:
            remedy += ", or an --overlong-buffer above 0"
        return f"{truncated:.0%} of the episodes run out of tokens. Try {remedy}."
    return None


def _sampler_gap(steps: _Steps, settings: _Settings) -> str | None:
    if settings["max_age"]:
        limit = 0.15  # episodes that carry over lag behind the weights by design
        remedy = f"Try a --max-age below {settings['max_age']}, or an --lr below {settings['lr']}."
    else:
        limit = 0.05
        remedy = (
            "Try --dtype float32 --sampler transformers. If the gap stays, the sampler is not "
            "getting the new weights, or the tokens change on their way to the trainer."
        )
    first = _mean(steps[:1], "logprob_gap")
    now = _now(steps, "logprob_gap")
    if now > limit:
        return (
            f"The sampler's and the trainer's log-probs differ by {now:.3f} a token, and did by "
            f"{first:.3f} in step 1. {remedy}"
        )
    return None
