"""From a command line to a `Config`."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import tyro

from nanotir.errors import checking_input, exit_on_error
from nanotir.recipes import Config, get_recipe, implied_settings
from nanotir.sizes import SIZES

_HELP = "SFT on tool trajectories, then RL. The defaults shown are those of --recipe."


def run_command(main: Callable[[Config, Sequence[str]], Any], argv: Sequence[str]) -> None:
    """Call `main` with the settings that a command line gives, and with that command line."""
    with exit_on_error():
        with checking_input():
            cfg = parse_config(argv[1:])
        main(cfg, argv)


def parse_config(argv: Sequence[str], defaults: dict[str, Any] | None = None) -> Config:
    """Return the recipe that `argv` names, overridden by `defaults` and then by the other flags."""
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--recipe", nargs="?")
    first.add_argument("--size", nargs="?")
    named, _ = first.parse_known_args(argv)
    size = named.size if named.size in SIZES else None  # tyro reads "None", and refuses the rest
    recipe = get_recipe(named.recipe or "demo", size)
    shown = _Unchecked(**asdict(recipe))
    parsed = asdict(tyro.cli(_Unchecked, args=list(argv), default=shown, description=_HELP))
    given = {setting: parsed[setting] for setting in given_settings(argv)}
    implied = implied_settings(recipe, given)
    settings = implied | (defaults or {})
    if "call_format" in implied:  # --tools needs it, whatever a model was trained with
        settings["call_format"] = implied["call_format"]
    return Config(**parsed | settings | given)


class _Unchecked(Config):
    """What tyro builds. It would catch the checks' one-line errors and draw a box around them."""

    def __post_init__(self) -> None:
        pass


def given_settings(argv: Sequence[str]) -> set[str]:
    flags = [word.partition("=")[0] for word in argv if word.startswith("--")]
    names = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    names |= {name.removeprefix("no_") for name in names}  # --no-tool sets `tool`
    return names & Config.__annotations__.keys()
