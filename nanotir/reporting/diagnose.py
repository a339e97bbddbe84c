"""The known ways for a run to go wrong, read from its metrics.

Each check compares the last few steps with a limit, or with the run's start. A finding gives the
evidence and the flags to try. The limits are rules of thumb, far enough out that the noise of a
small batch does not reach them.
"""

import math
from statistics import fmean, variance
from typing import Any

_Steps = list[dict[str, Any]]  # the lines of metrics.jsonl
_Settings = dict[str, Any]  # config.json
_Findings = dict[str, str]  # the text of each finding, by its name

_WINDOW = 4  # steps that a mean is taken over
_SOLVED = 0.85  # above this accuracy, low entropy and a flat reward are what success looks like


def diagnose(steps: _Steps, settings: _Settings) -> _Findings:
    """Return what is wrong at the last of these steps: the text of each finding, by its name."""
    findings: _Findings = {}
    if len(steps) >= _WINDOW:
        for check in (_check_entropy, _check_tools, _check_rewards, _check_sampling):
            findings |= check(steps, settings)
    return findings


def diagnose_sft(held_out: dict[str, Any], settings: _Settings) -> _Findings:
    """Return the finding, if there is one, for the contents of a run's sft_held_out.json."""
    if not held_out or held_out["after"] <= held_out["before"]:
        return {}
    return {
        "SFT did harm": (
            f"The loss on {held_out['trajectories']} held-out trajectories rose from "
            f"{held_out['before']:.2f} to {held_out['after']:.2f}. Start a new run with "
            f"--sft-lr {settings['sft_lr'] / 10:g}, a tenth of this one's, or with fewer "
            "--sft-epochs."
        )
    }


def _mean(steps: _Steps, metric: str) -> float:
    """Average `metric` over the steps that have it. A step that trained on nothing may not."""
    values = [step[metric] for step in steps if step[metric] is not None]
    if not values:
        return math.nan  # every comparison with NaN is false, so it passes no limit
    return fmean(values)


def _at_first(steps: _Steps, metric: str) -> float:
    """Average `metric` over the first steps: only half a window, as a broken run moves at once."""
    return _mean(steps[: _WINDOW // 2], metric)


def _now(steps: _Steps, metric: str) -> float:
    """Average `metric` over the last `_WINDOW` steps."""
    return _mean(steps[-_WINDOW:], metric)


def _check_entropy(steps: _Steps, settings: _Settings) -> _Findings:
    """Look for entropy that has collapsed before the task is solved, or that has run away."""
    findings = {}
    first = _at_first(steps, "entropy")
    now = _now(steps, "entropy")
    accuracy = _now(steps, "accuracy")
    if now < first / 5 and accuracy < _SOLVED:
        findings["entropy collapse"] = (
            f"Entropy fell from {first:.2f} to {now:.2f} at {accuracy:.0%} accuracy: the model has "
            f"stopped exploring. Try an --lr below {settings['lr']}, a --clip-high above "
            f"{settings['clip_high']}, or more varied --problems."
        )

    first = _mean(steps[:1], "entropy")  # one step can wreck a model
    if now > 1.5 * first + 0.3:
        findings["entropy runaway"] = (
            f"Entropy rose from {first:.2f} to {now:.2f}: the model is drifting towards noise. Try "
            f"an --lr below {settings['lr']}, a --clip-high below {settings['clip_high']}, or "
            "--kl-coef 0.01."
        )
    return findings


def _check_tools(steps: _Steps, settings: _Settings) -> _Findings:
    """Look for a policy that avoids its tools, and for a tool whose every call fails."""
    findings = {}
    may_call = settings["tool"] and settings["max_calls"] != 0
    first = _at_first(steps, "code_ratio")
    now = _now(steps, "code_ratio")
    calls_are_rare = now < 0.02 or now < first / 2
    if may_call and calls_are_rare and _now(steps, "accuracy") < _SOLVED:
        findings["tool avoidance"] = (
            f"{now:.0%} of the episodes make a call, and {first:.0%} did at first. Try SFT on real "
            f"--trajectories with more --sft-max-steps, or a --tool-bonus above "
            f"{settings['tool_bonus']}."
        )

    # A tool's exception goes to the model and not to the user, so a broken one would go unseen.
    failing = []
    for metric in steps[-1]:
        kind, _, name = metric.partition("/")  # a metric with no name is the mean of all tools
        recent = [step.get(metric) for step in steps[-_WINDOW:]]
        all_failed = recent == [0] * _WINDOW
        if kind == "tool_success" and name not in ("", "malformed-call") and all_failed:
            failing.append(name)
    if failing:
        findings["failing tool"] = (
            f"For {_WINDOW} steps, every call of {' and '.join(failing)} has failed. Read the "
            "errors in the report's episodes. Fix the tool, show its use in --trajectories, "
            f"or try a --tool-timeout above {settings['tool_timeout']}."
        )
    return findings


def _check_rewards(steps: _Steps, settings: _Settings) -> _Findings:
    """Look for a collapse, a reward that has not risen, and groups whose rewards are all equal."""
    findings = {}
    accuracy = _now(steps, "accuracy")
    before = _mean(steps[:-_WINDOW], "accuracy")
    if before > 0.2 and accuracy < before / 4:
        findings["accuracy collapse"] = (
            f"Accuracy fell from {before:.0%} to {accuracy:.0%}. An update has broken the model, "
            "and with so few right episodes RL is unlikely to mend it. Start a new run with an "
            f"--lr below {settings['lr']}."
        )

    if len(steps) >= 5 * _WINDOW and accuracy <= _SOLVED:
        rewards = [step["reward"] for step in steps]
        half = len(steps) // 2
        early, late = rewards[:half], rewards[-half:]
        gain = fmean(late) - fmean(early)
        standard_error = ((variance(early) + variance(late)) / half) ** 0.5
        if gain <= standard_error:
            findings["stagnant reward"] = (
                f"The reward was {fmean(early):+.2f} in the first {half} steps and "
                f"{fmean(late):+.2f} in the last {half}: no gain beyond the noise. Try an --lr "
                f"above {settings['lr']} (below, if it fell), or --filter-k 8."
            )

    all_equal = _now(steps, "zero_variance_groups")
    if all_equal > 0.85:
        difficulty = "easier" if accuracy < 0.5 else "harder"
        findings["groups without signal"] = (
            f"In {all_equal:.0%} of the groups all rewards are equal, so they teach nothing. "
            f"Accuracy is {accuracy:.0%}. Try {difficulty} --problems, --filter-k 8, or a "
            f"--group-size above {settings['group_size']}."
        )
    return findings


def _check_sampling(steps: _Steps, settings: _Settings) -> _Findings:
    """Look for many truncated episodes, and for a sampler that disagrees with the trainer."""
    findings = {}
    truncated = _now(steps, "truncated")
    if truncated > 0.4:
        remedy = f"--max-response-tokens above {settings['max_response_tokens']}"
        if not settings["overlong_buffer"]:
            remedy += ", or an --overlong-buffer above 0"
        findings["much truncation"] = (
            f"{truncated:.0%} of the episodes run out of tokens. Try {remedy}."
        )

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
        findings["sampler gap"] = (
            f"The sampler's and the trainer's log-probs differ by {now:.3f} a token, and did by "
            f"{first:.3f} in step 1. {remedy}"
        )
    return findings
