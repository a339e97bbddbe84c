"""`resolve`: the one place that decides the value of each setting."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanotir.settings.checks import checked_value
from nanotir.settings.fields import Settings, defaults, tagged, values
from nanotir.settings.implied import better_defaults, lr_per_rms, needed_by_files
from nanotir.settings.sizes import SAMPLES, size_settings

if TYPE_CHECKING:
    from nanotir.recipes import Config


def resolve(
    recipe: "Config",
    given: Settings,  # the user's flags, --size among them
    *,
    of_model: Settings | None = None,  # what a saved model records, or what a teacher needs
    problems: Sequence[Any] = (),  # the user's problems, once they have been read
    resumed: Settings | None = None,  # the stored settings of the run that is being resumed
    weight_rms: float | None = None,  # the size of the model's weights, once that is known
) -> "Config":
    """Return the `Config` of a run. Each step below overrides the steps before it."""
    settings = _merge(recipe, given, of_model or {}, problems, resumed or {}, weight_rms)
    return replace(recipe, **settings, given=tuple(sorted(given)))


def _merge(
    recipe: "Config",
    given: Settings,
    of_model: Settings,
    problems: Sequence[Any],
    resumed: Settings,
    weight_rms: float | None = None,
) -> Settings:
    # 1. The recipe, and 2. the size.
    settings = at_size(recipe, given.get("size"))
    lr_factors = lr_per_rms(settings, given)

    # 3. Defaults that suit the flags better, such as larger budgets for a model of your own.
    settings |= better_defaults(settings, given, tagged(recipe, "prompt", "budget", "scoring"))

    # 4. What a saved model records: the prompt and the budgets that it was trained with.
    settings |= of_model

    # 5. What the user's files need, such as a prompt that asks for a program, or learning rates
    # that suit the model's weights. Those are rounded to one digit, as in 1e-05.
    settings |= needed_by_files(settings, given, problems)
    if weight_rms:
        for name, factor in lr_factors.items():
            settings[name] = float(f"{factor * weight_rms:.0e}")

    # 6. The defaults that a resumed run began with. A later release may have changed them.
    settings |= _defaults_at_start(resumed, settings | given, recipe)

    # 7. The flags.
    return settings | given


def at_size(recipe: "Config", size: str | None) -> Settings:
    """Return the settings of a recipe, with those that `size` swaps in."""
    if not size:
        return values(recipe)
    return values(recipe) | size_settings(recipe, size) | {"size": size}


def _defaults_at_start(resumed: Settings, today: Settings, recipe: "Config") -> Settings:
    """Return the settings of a stored run that no flag gave.

    A setting that a flag gave is left out, so it has today's default unless the flag is repeated.
    Under another recipe or size, all are left out. `RunFolder.check` then judges any difference.
    """
    if any(resumed.get(label, today[label]) != today[label] for label in ("recipe", "size")):
        return {}
    kept = {}
    for name in defaults(recipe):
        if name in resumed and name not in resumed["given"]:
            kept[name] = checked_value(name, _with_todays_samples(resumed[name]), type(recipe))
    return kept


def _with_todays_samples(value: Any) -> Any:
    """Point a stored path into samples/ at this copy of nanotir, which may have moved since."""
    if isinstance(value, list):
        return [_with_todays_samples(item) for item in value]
    if isinstance(value, str) and Path(value).parent.name == "samples":
        sample = SAMPLES / Path(value).name
        return str(sample) if sample.is_file() else value
    return value


def as_flags(cfg: "Config", recipe: "Config") -> Settings:
    """Return the `given` settings from which `resolve` makes `cfg`.

    `cfg.given` names most of them. A program may have set more, with `Config(...)` or `replace`.
    """
    given = {name: getattr(cfg, name) for name in cfg.given}
    while True:
        resolved = _merge(recipe, given, of_model={}, problems=(), resumed={})
        edits = {name: value for name, value in values(cfg).items() if value != resolved[name]}
        if not edits:
            return given
        given |= edits
