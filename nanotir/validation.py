"""Refuse settings that cannot work, and say how to fix them."""

import contextlib
import difflib
import inspect
import json
import math
import os
import re
from collections.abc import Collection
from dataclasses import asdict
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

if TYPE_CHECKING:
    from nanotir.recipes import Config

_MAY_BE_ZERO = set(
    "seed steps max_calls clip_low clip_high kl_coef weight_decay tool_bonus tool_bonus_cap "
    "overlong_buffer eval_temperature max_refills max_age lam critic_warmup wrong_reward".split()
)

# What a resumed run may change: these decide how the work is done and reported, not what it is.
_FREE_ON_RESUME = (
    "recipe size out dry_run sampler sampler_batch sampler_memory micro_batch_tokens trackers "
    "gradient_checkpointing eval_every keep_every save_every collective_timeout max_refills "
    "max_empty_steps reward_timeout accept_edits base_eval_limit compile card_gb"
).split()


def check_settings(cfg: "Config") -> None:
    """Raise a ValueError for a value that is out of range, or for two that do not go together."""
    for name, value in asdict(cfg).items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            _check_number(name, value)
    _require(
        cfg.group_size >= 2,
        "GRPO learns by comparing episodes of one problem. Pass --group-size 2 or more.",
    )
    _require(
        cfg.updates_per_step <= cfg.problems_per_step,
        f"--updates-per-step {cfg.updates_per_step} is more than --problems-per-step "
        f"{cfg.problems_per_step}, so an update would be empty. Lower the first.",
    )
    _require(
        cfg.overlong_buffer < cfg.max_response_tokens,
        f"--overlong-buffer {cfg.overlong_buffer} fills all of --max-response-tokens "
        f"{cfg.max_response_tokens}. Lower the first or raise the second.",
    )
    _require(cfg.clip_low < 1, "--clip-low is a distance below 1. Pass less than 1, as in 0.2.")
    _require(cfg.dual_clip is None or cfg.dual_clip > 1, "--dual-clip must be above 1, or None.")
    _require(cfg.filter_k != 1, "one sample is always or never right. Pass --filter-k 2 or more.")
    _require(
        cfg.card_gb is None or cfg.dry_run,
        "--card-gb names a GPU for a dry run, and limits nothing. Add --dry-run.",
    )
    _require(cfg.sampler_memory < 1, "--sampler-memory is a share. Pass less than 1.")
    _require(
        cfg.max_importance_weight >= 1,
        "--max-importance-weight below 1 would shrink every token's loss. Pass 1 or more.",
    )
    _require(
        all(0 <= beta < 1 for beta in cfg.adam_betas),
        "--adam-betas are two numbers from 0 to below 1, as in 0.9 0.999.",
    )
    _require(
        all(isinstance(tool, str) for tool in cfg.tools),
        "Config takes tools as FILE.py:NAME. Pass functions to get_recipe(tools=[...]).",
    )
    _require(
        not (cfg.tools and cfg.tool and cfg.call_format == "fenced"),
        "a python fence cannot name one of the --tools. Pass --call-format hermes.",
    )
    _require(
        all(re.match(r"(?s)\w+=.*\{question\}", entry) for entry in cfg.question_templates),
        "write each of --question-templates as DOMAIN=TEXT, as in 'math={question} Box it.'",
    )
    _require(cfg.eval_top_p <= 1, "--eval-top-p is a probability. Pass 1 or less.")
    highest_bonus = cfg.tool_bonus_cap if cfg.tool_bonus else 0
    _require(
        cfg.wrong_reward + highest_bonus < 1,
        "--wrong-reward plus --tool-bonus-cap rewards a wrong answer like a right one. "
        "Keep their sum below 1.",
    )
    _require(max(cfg.gamma, cfg.lam) <= 1, "--gamma and --lam go from 0 to 1. Pass 1 or less.")
    has_token_terms = cfg.advantage == "ppo" or cfg.kl_coef > 0
    _require(
        not (cfg.sequence_ratio and has_token_terms),
        "PPO's advantages and the KL are per token, so --sequence-ratio cannot use them. Pass "
        "--no-sequence-ratio, or --advantage grpo --kl-coef 0.",
    )
    low, high = cfg.group_accuracy or (0, 1)
    accuracies = [right / cfg.group_size for right in range(cfg.group_size + 1)]
    is_reachable = any(low <= accuracy <= high for accuracy in accuracies)
    _require(
        low >= 0 and high <= 1 and is_reachable,
        f"no group of {cfg.group_size} can have an accuracy from {low} to {high}. Pass "
        "--group-accuracy two shares, as in 0.01 0.8.",
    )


def _check_number(name: str, value: float) -> None:
    """Refuse a number that is not finite or, for most settings, not above 0."""
    flag = flag_name(name)
    _require(math.isfinite(value), f"{flag} is {value}. Pass a finite number.")
    if name != "wrong_reward":
        _require(value >= 0, f"{flag} is {value}. It cannot be negative.")
    if name not in _MAY_BE_ZERO:
        _require(value != 0, f"{flag} is 0. Pass more than 0.")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def flag_name(setting: str) -> str:
    """Return the flag of a setting: group_size gives --group-size."""
    return "--" + setting.replace("_", "-")


def checked_value(setting: str, value: Any, types: dict[str, Any]) -> Any:
    """Return `value` in the form that the flag of `setting` would give, or refuse it."""
    if setting == "recipe":
        raise ValueError(f"give the recipe as the first argument: get_recipe({value!r}).")
    if setting not in types:
        similar = difflib.get_close_matches(setting, types, n=1)
        hint = f"Did you mean {similar[0]!r}?" if similar else "The fields of Config list them."
        raise ValueError(f"unknown setting {setting!r}. {hint}")
    try:
        return _convert(value, types[setting])
    except TypeError:
        expected = inspect.formatannotation(types[setting])
        raise ValueError(f"{setting} cannot be {value!r}. It takes {expected}.") from None


def _convert(value: Any, expected: Any) -> Any:
    """Return `value` as the type `expected`. Raise TypeError if it does not fit."""
    if isinstance(value, os.PathLike) and expected is str:
        return os.fspath(value)

    # For tuple[str, ...], the kind is tuple and the parts are (str, ...).
    kind, parts = get_origin(expected), get_args(expected)
    if kind in (Union, UnionType):
        for alternative in parts:
            with contextlib.suppress(TypeError):
                return _convert(value, alternative)
        raise TypeError
    if kind is tuple:
        return _convert_tuple(value, parts)
    if kind is Literal and value not in parts:
        raise TypeError
    if expected in (int, float):
        numbers = Integral if expected is int else Real  # these take in numpy's numbers too
        if isinstance(value, bool) or not isinstance(value, numbers):
            raise TypeError
        return expected(value)
    if expected in (str, bool, NoneType) and not isinstance(value, expected):
        raise TypeError
    return value


def _convert_tuple(value: Any, item_types: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a list, a tuple or a single item as a tuple of `item_types`."""
    items = value if isinstance(value, list | tuple) else [value]
    if item_types[-1] is Ellipsis:  # any number of items
        item_types = item_types[:1] * len(items)
    if len(items) != len(item_types):
        raise TypeError
    return tuple(map(_convert, items, item_types))


def changed_settings(saved: dict[str, Any], cfg: "Config", ignore: Collection[str]) -> list[str]:
    """Describe each setting that keeps `cfg` from resuming the run that `saved` describes."""
    # A setting may be newer than the run, which then had its default.
    old_settings = as_saved(asdict(type(cfg)()) | saved)
    changed = []
    for name, new in as_saved(asdict(cfg)).items():
        old = old_settings[name]
        if new == old or name in _FREE_ON_RESUME or name in ignore:
            continue
        if name == "steps" and new > old:  # a run may be extended
            continue
        changed.append(f"{flag_name(name)} was {old!r}, not {new!r}")
    return changed


def as_saved(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` as they read back from JSON, where a tuple is a list."""
    return json.loads(json.dumps(settings))
