"""From a command line to a `Config`."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import tyro

from nanotir.errors import checking_input, exit_on_error
from nanotir.process_group import outlive_launcher
from nanotir.recipes import RECIPES, Config, get_recipe
from nanotir.settings.fields import Settings, defaults, values
from nanotir.settings.resolve import resolve
from nanotir.settings.sizes import SIZES

_HELP = "SFT on tool trajectories, then RL. The defaults shown are those of --recipe."


def run_command(main: Callable[[Config, Sequence[str]], Any], argv: Sequence[str]) -> None:
    """Call `main` with the settings that a command line gives, and with that command line."""
    outlive_launcher()  # so that a stop has time to save
    with exit_on_error():
        with checking_input():
            cfg = parse_config(argv[1:])
        main(cfg, argv)


def parse_config(argv: Sequence[str]) -> Config:
    """Return the `Config` that the flags in `argv` give."""
    return resolve(*parse_flags(argv))


def parse_flags(argv: Sequence[str]) -> tuple[Config, Settings]:
    """Return the recipe that `argv` names, and the value of each setting that it gives."""
    # The recipe and the size come first, so that --help can show their values as the defaults.
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--recipe", nargs="?")
    first.add_argument("--size", nargs="?")
    named, _ = first.parse_known_args(argv)
    name = named.recipe or "demo"
    size = named.size if named.size in SIZES else None  # tyro reads "None", and refuses the rest

    shown = _Unchecked(**values(get_recipe(name, size)))
    parsed = tyro.cli(_Unchecked, args=list(argv), default=shown, description=_HELP)
    return RECIPES[name], {setting: getattr(parsed, setting) for setting in _names_in(argv)}


class _Unchecked(Config):
    """What tyro builds. It would catch the checks' one-line errors and draw a box around them."""

    def __post_init__(self) -> None:
        pass


def _names_in(argv: Sequence[str]) -> set[str]:
    """Return the names of the settings whose flags are in `argv`."""
    flags = [word.partition("=")[0] for word in argv if word.startswith("--")]
    names = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    names |= {name.removeprefix("no_") for name in names}  # --no-tool sets `tool`
    return names & defaults(Config).keys()
