"""The tags and bounds of a setting. Code asks for settings by tag, and keeps no list of names."""

import json
from collections.abc import Collection
from dataclasses import field, fields
from typing import Any

Settings = dict[str, Any]  # values of fields of `Config`, by name


def setting(
    default: Any,
    *,
    prompt: bool = False,
    budget: bool = False,
    sampling: bool = False,
    scoring: bool = False,
    scaled: bool = False,
    may_change: bool = False,
    **bounds: float,
) -> Any:
    """Make a field of `Config`. The bounds are `above`, `at_least`, `below` and `at_most`.

    A field with no tag is a flag, is saved in the run folder, must stay the same on a resume, and
    is kept by --size. Each tag adds to that, or makes an exception:

        prompt       It shapes what the model reads or writes. A saved model records it, and
                     training that model with another value gives a warning.
        budget       It limits an episode. A saved model records it.
        sampling     It decides which episodes curate.py gets, as the prompt and the budgets do.
                     So curate.py resumes only with the same value.
        scoring      It can change the base model's score, as the prompt and the budgets can.
        scaled       It belongs to a model and its data, not to the algorithm. --size replaces it.
        may_change   It decides how the work is done, not what the work is. A resume may change it.
    """
    tags = {
        "prompt": prompt,
        "budget": budget,
        "sampling": sampling,
        "scoring": scoring,
        "scaled": scaled,
        "may_change": may_change,
    }
    return field(default=default, metadata=tags | {"bounds": bounds})


def tagged(config: Any, *tags: str) -> list[str]:
    """Return the names of the settings that have any of these tags."""
    return [one.name for one in fields(config) if any(one.metadata.get(tag) for tag in tags)]


def defaults(config: Any) -> Settings:
    """Return the default of every setting. `Config.given` is a record, and no setting."""
    return {one.name: one.default for one in fields(config) if one.name != "given"}


def values(cfg: Any) -> Settings:
    """Return the value of every setting."""
    return {name: getattr(cfg, name) for name in defaults(cfg)}


def flag_name(name: str) -> str:
    """Return the flag of a setting: group_size gives --group-size."""
    return "--" + name.replace("_", "-")


def changed_settings(saved: Settings, cfg: Any, ignore: Collection[str]) -> list[str]:
    """Describe each setting that keeps `cfg` from resuming the run that `saved` describes."""
    old_settings = fixed_settings(saved, cfg)
    changed = []
    for name, new in fixed_settings(values(cfg), cfg).items():
        old = old_settings[name]
        is_extended = name == "steps" and new > old
        if new != old and name not in ignore and not is_extended:
            changed.append(f"{flag_name(name)} was {old!r}, not {new!r}")
    return changed


def fixed_settings(saved: Settings, config: Any) -> Settings:
    """Return the settings that make a run what it is. One newer than the run had its default."""
    may_change = tagged(config, "may_change")
    fixed = {}
    for name, default in defaults(config).items():
        if name not in may_change:
            fixed[name] = saved.get(name, default)
    return as_saved(fixed)


def as_saved(settings: Settings) -> Settings:
    """Return `settings` as they read back from JSON, where a tuple is a list."""
    return json.loads(json.dumps(settings))
