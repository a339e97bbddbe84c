"""A saved model's nanotir.json, which carries its prompt, call format, budgets and tools."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from nanotir import migration
from nanotir.chat import Chat
from nanotir.files import read_json_object
from nanotir.flags import given_settings, parse_config
from nanotir.policy import Policy
from nanotir.ranks import RANK
from nanotir.recipes import Config, get_recipe
from nanotir.user_code import fingerprint
from nanotir.validation import flag_name

_EPISODE_SETTINGS = (
    "call_format system_prompt max_prompt_tokens max_response_tokens overlong_buffer max_calls "
    "tool_timeout max_tool_output tool no_tool_prompt plain_dialogue reply_start budget_notice"
).split()


def save_model(policy: Policy, folder: Path, chat: Chat, cfg: Config) -> None:
    """Write a plain Hugging Face folder, with the settings that shaped the policy's episodes."""
    settings = {name: getattr(cfg, name) for name in _EPISODE_SETTINGS}
    settings["tools"] = {}  # the hash of each one's file, by "FILE.py:NAME"
    for entry in cfg.tools:
        file, _, name = entry.rpartition(":")
        place = Path(file).resolve() if Path(file).is_file() else file
        settings["tools"][f"{place}:{name}"] = fingerprint(entry)
    policy.save(folder, chat.tokenizer, chat.stop_ids, settings)


def episode_settings(model: str) -> dict[str, Any]:
    """Return the settings that shaped the episodes on which nanotir trained `model`, if it did."""
    saved = _carried(model)
    settings = {name: saved[name] for name in _EPISODE_SETTINGS if name in saved}
    try:
        get_recipe(**settings)
    except ValueError as error:
        raise ValueError(f"the nanotir.json of {model} is damaged: {error}") from None
    return settings


def config_for_model(model: str, flags: Sequence[str]) -> Config:
    """Parse the flags of train.py. Those that shape an episode default to what `model` carries."""
    carried = episode_settings(model)
    cfg = replace(parse_config(flags, carried), model=model)
    if cfg.tool and "tools" not in given_settings(flags):
        cfg = replace(cfg, tools=_carried_tools(model))
    if RANK == 0:
        origin = "the model's own" if carried else f"those of --recipe {cfg.recipe}"
        print(f"Prompt, call format and budgets: {origin}, unless a flag sets them")
    return cfg


def _carried(model: str) -> dict[str, Any]:
    try:
        return read_json_object(Path(cached_file(model, "nanotir.json") or ""))
    except OSError:
        return migration.settings_of_model(model)


def _carried_tools(model: str) -> tuple[str, ...]:
    """Return the tools that `model` was trained with, if their files are still as they were."""
    hashes = _carried(model).get("tools", {})
    for entry, old_hash in hashes.items():
        file = Path(entry.rpartition(":")[0]).resolve()
        # A model may come from a stranger, so code that has come with it never runs unasked.
        is_users = Path(model).is_dir() and not file.is_relative_to(Path(model).resolve())
        if not (is_users and file.is_file() and fingerprint(entry) == old_hash):
            raise ValueError(
                f"{model} was trained with the tools {', '.join(hashes)}, which have moved or "
                "changed. Name them with --tools FILE.py:NAME, or pass a bare --tools for none."
            )
    return tuple(hashes)


def warn_of_other_format(cfg: Config) -> None:
    """Warn if nanotir has trained --model with another prompt or call format than this run's."""
    carried = episode_settings(cfg.model)
    for name in ("call_format", "system_prompt", "plain_dialogue", "reply_start"):
        if name in carried and carried[name] != getattr(cfg, name):
            print(
                f"warning: {cfg.model} was trained with {flag_name(name)} {carried[name]!r}, "
                f"and this run has {getattr(cfg, name)!r}."
            )
