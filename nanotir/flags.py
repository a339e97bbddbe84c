"""From a command line to a `Config`, and --help."""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, make_dataclass
from itertools import pairwise
from typing import Annotated, Any

import tyro

from nanotir.errors import checking_input, exit_on_error
from nanotir.recipes import Config, get_recipe, implied_settings
from nanotir.sizes import SIZES


def run_command(main: Callable[[Config, Sequence[str]], Any], argv: Sequence[str]) -> None:
    """Call `main` with the settings that a command line gives, and with that command line."""
    with exit_on_error():
        with checking_input():
            cfg = parse_config(argv[1:])
        main(cfg, argv)


def parse_config(argv: Sequence[str], defaults: dict[str, Any] | None = None) -> Config:
    """Return the recipe that `argv` names, overridden by `defaults` and then by the other flags."""
    name = _flag_value(argv, "--recipe") or "demo"
    size: Any = _flag_value(argv, "--size")
    if size not in SIZES:
        size = None  # tyro, below, reads "None" and refuses any other word
    recipe = get_recipe(name, size)
    has_tools = not (_flag_value(argv, "--tools") or "--").startswith("--")
    has_lora = _flag_value(argv, "--lora-rank") not in (None, "None")
    given = given_settings(argv)
    implied = implied_settings(recipe, given, has_tools=has_tools, has_lora=has_lora)
    settings = asdict(recipe) | (defaults or {}) | implied
    if "--help" in argv or "-h" in argv:
        _exit_with_help(settings)
    parsed = tyro.cli(_Unchecked, args=list(argv), default=_Unchecked(**settings))
    return Config(**asdict(parsed))


class _Unchecked(Config):
    """What tyro builds. It would catch the checks' one-line errors and draw a box around them."""

    def __post_init__(self) -> None:
        pass


def given_settings(argv: Sequence[str]) -> set[str]:
    """Return the names of the settings that have a flag in `argv`."""
    flags = [word.partition("=")[0] for word in argv if word.startswith("--")]
    return {flag.removeprefix("--").replace("-", "_") for flag in flags}


def _flag_value(argv: Sequence[str], flag: str) -> str | None:
    """Return the last value given as `flag VALUE` or `flag=VALUE`, if there is one."""
    words = []
    for argument in argv:
        words += argument.split("=", 1)
    value = None
    for word, next_word in pairwise(words):
        if word.replace("_", "-") == flag:  # tyro takes both spellings
            value = next_word
    return value


# --help shows these flags first.
_MAIN_FLAGS = (
    "recipe size model trajectories problems eval_problems steps max_response_tokens out dry_run"
).split()

# The other flags follow in the order of `Config`. A section starts at each of these fields and runs
# up to the next, so a new field shows beside its neighbours.
_HELP_SECTIONS = {
    "hold_out": "data",
    "tool": "episode",
    "sampler": "sampler",
    "sft_epochs": "SFT",
    "steps": "RL rollout",
    "advantage": "RL update",
    "weight_decay": "SFT and RL",
    "reward_function": "reward",
    "eval_k": "evaluation",
    "keep_every": "saving and logging",
}


def _exit_with_help(defaults: dict[str, Any]) -> None:
    """Print every flag with its default, in sections, and exit."""
    # tyro draws a box for each nested dataclass, so each section becomes one.
    docstrings = _field_docstrings()
    sections: dict[str, list[tuple[str, Any]]] = {"main": []}
    section = "general"
    for field in fields(Config):
        section = _HELP_SECTIONS.get(field.name, section)
        flag = tyro.conf.arg(help=docstrings.get(field.name), default=defaults[field.name])
        title = "main" if field.name in _MAIN_FLAGS else section
        sections.setdefault(title, []).append((field.name, Annotated[field.type, flag]))
    sections["main"].sort(key=lambda entry: _MAIN_FLAGS.index(entry[0]))

    boxes: list[tuple[str, Any]] = []
    for number, (title, flags) in enumerate(sections.items()):
        box = make_dataclass("Section", flags, namespace={"__doc__": " "})
        boxes.append((f"section_{number}", Annotated[box, tyro.conf.arg(name=title)]))
    tyro.cli(
        make_dataclass("Help", boxes),
        args=["--help"],
        description="SFT on tool trajectories, then RL. The defaults shown are those of --recipe.",
        config=[tyro.conf.OmitArgPrefixes],
    )


def _field_docstrings() -> dict[str, str]:
    """Return the string under each field of `Config`. Only the source holds these."""
    class_body = ast.parse(inspect.getsource(Config)).body[0].body  # type: ignore[attr-defined]
    docstrings = {}
    for statement, following in pairwise(class_body):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            words = ast.literal_eval(following.value).split()
            docstrings[ast.unparse(statement.target)] = " ".join(words)
    return docstrings
