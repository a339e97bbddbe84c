"""Refuse settings that cannot work, and say how to fix them."""

import contextlib
import difflib
import inspect
import math
import operator
import os
import re
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from nanotir.settings.fields import defaults, flag_name

if TYPE_CHECKING:
    from nanotir.recipes import Config

_ALL_ITEMS = CollectionCheckStrategy.ALL_ITEMS
_BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}


def check_settings(cfg: "Config") -> None:
    """Raise ValueError if a number is out of its bounds, or two settings do not go together."""
    for one in fields(cfg):
        value = getattr(cfg, one.name)
        for item in value if isinstance(value, tuple | list) else [value]:
            if isinstance(item, int | float):
                _check_number(flag_name(one.name), item, one.metadata.get("bounds", {}))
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
    _require(
        cfg.card_gb is None or cfg.dry_run,
        "--card-gb names a GPU for a dry run, and limits nothing. Add --dry-run.",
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
    _require(
        not cfg.environment or (cfg.tool and cfg.call_format == "hermes" and not cfg.max_age),
        "--environment does not work with --no-tool, --call-format fenced or --max-age.",
    )
    highest_bonus = cfg.tool_bonus_cap if cfg.tool_bonus else 0
    _require(
        cfg.wrong_reward + highest_bonus < 1,
        "--wrong-reward plus --tool-bonus-cap rewards a wrong answer like a right one. "
        "Keep their sum below 1.",
    )
    has_token_terms = cfg.advantage == "ppo" or cfg.kl_coef > 0
    _require(
        not (cfg.sequence_ratio and has_token_terms),
        "PPO's advantages and the KL are per token, so --sequence-ratio cannot use them. Pass "
        "--no-sequence-ratio, or --advantage grpo --kl-coef 0.",
    )
    low, high = cfg.group_accuracy or (0, 1)
    accuracies = [right / cfg.group_size for right in range(cfg.group_size + 1)]
    _require(
        any(low <= accuracy <= high for accuracy in accuracies),
        f"no group of {cfg.group_size} can have an accuracy from {low} to {high}. Pass "
        "--group-accuracy two shares, as in 0.01 0.8.",
    )


def _check_number(flag: str, value: float, bounds: dict[str, float]) -> None:
    _require(math.isfinite(value), f"{flag} is {value}. Pass a finite number.")
    for kind, bound in bounds.items():
        wanted = f"{kind.replace('_', ' ')} {bound}"
        _require(_BOUNDS[kind](value, bound), f"{flag} is {value}. Pass a number that is {wanted}.")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def checked_value(name: str, value: Any, config: type["Config"]) -> Any:
    """Return `value` in the form that the flag of the setting `name` would give, or refuse it."""
    types = {setting: config.__annotations__[setting] for setting in defaults(config)}
    if name not in types:
        similar = difflib.get_close_matches(name, types, n=1)
        hint = f"Did you mean {similar[0]!r}?" if similar else "The fields of Config list them."
        raise ValueError(f"unknown setting {name!r}. {hint}")
    plain = _as_plain(value)
    for candidate in (plain, (plain,)):  # a single item does for a tuple
        with contextlib.suppress(TypeCheckError):
            check_type(candidate, types[name], collection_check_strategy=_ALL_ITEMS)
            if types[name] is bool or not isinstance(candidate, bool):  # to Python, True is an int
                return candidate
    expected = inspect.formatannotation(types[name])
    raise ValueError(f"{name} cannot be {value!r}. It takes {expected}.")


def _as_plain(value: Any) -> Any:
    """Turn lists into tuples, paths into strings, and numpy's numbers into Python's."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value
