"""What a saved model carries beside its weights.

nanotir.json             its prompt, call format, budgets and tools
trained_questions.json   a hash of each question that it, or the model before it, was trained on
README.md                a model card, with a tool loop that needs only transformers

Other programs read the chat template and generation_config.json, so nothing of our prompt or call
format goes into those. The template is the starting model's, and `generate` gets only the stop ids.
"""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils import cached_file

from nanotir import migration
from nanotir.chat import PYTHON, Chat
from nanotir.chat.messages import tool_names
from nanotir.console import results_table
from nanotir.files import read_json_object, write_atomically, write_json_object
from nanotir.policy import Policy
from nanotir.ranks import RANK
from nanotir.recipes import Config, get_recipe
from nanotir.run.plan import check_room_to_think, has_default_budget
from nanotir.settings.fields import flag_name, tagged
from nanotir.settings.flags import parse_flags
from nanotir.settings.resolve import resolve
from nanotir.user.loading import fingerprint

_EPISODE_SETTINGS = tagged(Config, "prompt", "budget")

_CARD = Path(__file__).with_name("model_card.md.jinja")
_SCORES_HEADING = "\n## Held-out scores\n"


def save_model(policy: Policy, folder: Path, chat: Chat, cfg: Config, trained_on: set[str]) -> None:
    """Write the policy as a Hugging Face folder, with the files that are listed above."""
    settings = {name: getattr(cfg, name) for name in _EPISODE_SETTINGS}
    settings["tools"] = _hashes_by_place(cfg.tools)
    settings["environment"] = _hashes_by_place([cfg.environment] if cfg.environment else [])
    settings["dialogue"] = chat.dialogue()
    # SFT samples no episode, so its default budget says nothing of what the model needs.
    settings["budget_is_untried"] = folder.name == "sft" and has_default_budget(cfg)

    def amend(unfinished: Path) -> None:
        write_json_object(unfinished / "nanotir.json", settings)
        write_json_object(unfinished / "trained_questions.json", {"hashes": sorted(trained_on)})
        (unfinished / "README.md").write_text(_card(cfg, settings["dialogue"]), "utf-8")

    policy.save(folder, chat.tokenizer, chat.stop_ids, amend)


def _hashes_by_place(entries: Sequence[str]) -> dict[str, str]:
    """Map each "FILE.py:NAME", with its path made absolute, to a hash of that file."""
    hashes = {}
    for entry in entries:
        file, _, name = entry.rpartition(":")
        place = Path(file).resolve() if Path(file).is_file() else file
        hashes[f"{place}:{name}"] = fingerprint(entry)
    return hashes


def _card(cfg: Config, dialogue: dict[str, Any]) -> str:
    """Return a model card with no scores yet. The starting model is named without its folder."""
    template = jinja2.Template(_CARD.read_text("utf-8"), trim_blocks=True)
    card = template.render(
        model=Path(cfg.model).name,
        cfg=cfg,
        prompting=cfg.prompting(),
        dialogue=dialogue,
        tools=tool_names(dialogue["tools"]),
        python=PYTHON,
    )
    return f"{card}\n{_SCORES_HEADING}\nIt has not been scored.\n"


def write_model_card(folder: Path, cfg: Config, scores: dict[str, Any]) -> None:
    """Put the scores into a saved model's README.md. Each set is named without its folder."""
    file = folder / "README.md"
    card = file.read_text("utf-8") if file.is_file() else ""
    table = results_table({Path(name).name: one for name, one in scores["sets"].items()})
    card = card.partition(_SCORES_HEADING)[0] + _SCORES_HEADING
    card += f"\nAt temperature {cfg.eval_temperature:g} and top-p {cfg.eval_top_p:g}:\n\n"
    with write_atomically(file) as unfinished:
        unfinished.write_text(card + textwrap.indent(table, "    ") + "\n", "utf-8")


def trained_questions(model: str) -> set[str]:
    """Return the hashes of the questions that nanotir has trained `model` on, if it has."""
    try:
        file = cached_file(model, "trained_questions.json")
    except OSError:
        return set()
    return set(read_json_object(Path(file or "")).get("hashes", ()))


def episode_settings(model: str) -> dict[str, Any]:
    """Return the settings that shaped the episodes on which nanotir trained `model`, if it did."""
    saved = _record(model)
    settings = {name: saved[name] for name in _EPISODE_SETTINGS if name in saved}
    try:
        cfg = get_recipe(**settings)  # a setting that is newer than the model had its default
    except ValueError as error:
        raise ValueError(f"the nanotir.json of {model} is damaged: {error}") from None
    return {name: getattr(cfg, name) for name in _EPISODE_SETTINGS if saved}


def config_for_model(model: str, flags: Sequence[str], **settings: Any) -> Config:
    """Parse the flags of train.py. Those that shape an episode default to what `model` records.

    `settings` count as more flags.
    """
    recipe, given = parse_flags(flags)
    given |= settings | {"model": model}
    recorded = episode_settings(model)
    origin = "the model's own" if recorded else "the defaults"
    has_tools = given.get("tool", recorded.get("tool", True))
    if has_tools and "tools" not in given:
        recorded["tools"] = _recorded_code(model, "tools")
    if "environment" not in given:
        entries = _recorded_code(model, "environment")
        recorded["environment"] = entries[0] if entries else None
    cfg = resolve(recipe, given, of_model=recorded)
    if RANK == 0:
        print(f"Prompt, call format and budgets: {origin}, unless a flag sets them")
    return cfg


def check_budget(chat: Chat, cfg: Config) -> None:
    """Refuse too little room to think, unless the model's run chose that budget or did RL with it.

    `cfg` must come straight from `config_for_model`: `resolve_again` takes its budget for a flag.
    """
    saved = _record(cfg.model)
    if not saved or saved.get("budget_is_untried"):
        check_room_to_think(chat, cfg)


def _record(model: str) -> dict[str, Any]:
    """Return the contents of a model's nanotir.json, or {} if nanotir did not train it."""
    try:
        return read_json_object(Path(cached_file(model, "nanotir.json") or ""))
    except OSError:
        return migration.settings_of_model(model)


def _recorded_code(model: str, setting: str) -> tuple[str, ...]:
    """Return the "tools" or "environment" of `model`, if their files are still as they were."""
    hashes = _record(model).get(setting) or {}
    for entry, old_hash in hashes.items():
        file = Path(entry.rpartition(":")[0]).resolve()
        # A model may come from a stranger, so code that has come with it never runs unasked.
        is_users = Path(model).is_dir() and not file.is_relative_to(Path(model).resolve())
        if not (is_users and file.is_file() and fingerprint(entry) == old_hash):
            raise ValueError(
                f"{model} was trained with the {setting} {', '.join(hashes)}, since moved or "
                f"changed. Pass --{setting} FILE.py:NAME. A bare --tools gives no tools."
            )
    return tuple(hashes)


def warn_of_other_format(cfg: Config) -> None:
    """Warn of each prompt setting in which this run differs from the one that made its model."""
    recorded = episode_settings(cfg.model)
    for name in tagged(Config, "prompt"):
        if name in recorded and recorded[name] != getattr(cfg, name):
            print(
                f"warning: {cfg.model} was trained with {flag_name(name)} {recorded[name]!r}, "
                f"and this run has {getattr(cfg, name)!r}."
            )
