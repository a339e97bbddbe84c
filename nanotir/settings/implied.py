"""The values that follow from other settings, or from the user's files. A flag overrides each."""

from collections.abc import Collection, Sequence
from typing import Any

from nanotir.settings.fields import Settings
from nanotir.settings.sizes import SMALL, is_sample

# The demo's limits suit its own model and data. A run with any other gets these.
_LARGER_BUDGETS: Settings = {
    "max_prompt_tokens": 1024,
    "max_response_tokens": 1024,
    "overlong_buffer": 256,
    "max_calls": 8,
    "sft_max_tokens": 4096,
}
# The demo's base model scores 0, which two problems of each kind show as well as all 210 do.
_DEMO_BASE_PROBLEMS = 28
_LORA_LR_FACTOR = 20  # a new adapter needs about this many times the rate of full fine-tuning
_ASKS_FOR_PROGRAM = "For a programming task, end with the whole program in a python fence."


def better_defaults(recipe: Settings, given: Settings, affect_score: Collection[str]) -> Settings:
    """Return the values that suit the `given` settings better than those of the `recipe` do.

    `affect_score` names the settings that can change the base model's score.
    """
    implied = _larger_limits(recipe, given) | _evaluation_sets(recipe, given)
    if given.get("environment"):  # a recipe's prompts and trajectories are about Python and boxes
        implied |= {"system_prompt": "", "question_templates": (), "trajectories": None}

    has_lora = bool(given.get("lora_rank", recipe["lora_rank"]))
    if has_lora != bool(recipe["lora_rank"]):
        factor = _LORA_LR_FACTOR if has_lora else 1 / _LORA_LR_FACTOR
        implied["lr"] = round(factor * recipe["lr"], 12)
        implied["sft_lr"] = round(factor * recipe["sft_lr"], 12)

    is_demo = recipe["recipe"] == "demo" and recipe["size"] != "gpu"
    if is_demo and given.keys().isdisjoint(affect_score):
        implied["base_eval_limit"] = _DEMO_BASE_PROBLEMS
    return implied


def _larger_limits(recipe: Settings, given: Settings) -> Settings:
    """Lift the demo's limits if the `given` settings name a model or data of the user's."""

    def is_users(name: str) -> bool:
        sources = given.get(name) or ()
        if isinstance(sources, str):
            sources = [sources]
        return not all(is_sample(source) for source in sources)

    limits: Settings = {}
    is_smoke_test = "smoke" in (recipe["recipe"], recipe["size"])
    if is_users("trajectories") and not is_smoke_test:
        limits["sft_max_steps"] = None

    is_default = recipe["recipe"] == "demo" and recipe["size"] is None
    if is_default and any(map(is_users, ("model", "trajectories", "problems", "eval_problems"))):
        limits |= _LARGER_BUDGETS
        if "max_response_tokens" in given:  # the larger buffer might not fit
            del limits["overlong_buffer"]
    return limits


def _evaluation_sets(recipe: Settings, given: Settings) -> Settings:
    """Score a run on a part of the user's problems, and not on a sample test set."""
    real_sets = tuple(source for source in recipe["eval_problems"] or () if not is_sample(source))
    lacks_test_set = "problems" in given and "eval_problems" not in given and not real_sets
    if given.get("hold_out", lacks_test_set):
        return {"hold_out": True, "eval_problems": real_sets or None}
    return {}


def needed_by_files(settings: Settings, given: Settings, problems: Sequence[Any]) -> Settings:
    """Return what the user's tools and problems need, whatever the model was trained with."""
    needed: Settings = {}
    if given.get("tools") or given.get("environment"):  # a python fence cannot name a tool
        needed["call_format"] = "hermes"

    # The small models' prompts ask for a box, but a problem with tests is graded on a program.
    has_tests = [problem.tests is not None for problem in problems]
    for name in ("system_prompt", "no_tool_prompt"):
        if any(has_tests) and settings[name] == SMALL[name]:
            without_box, _, _ = SMALL[name].partition(" Put the answer")
            start = without_box if all(has_tests) else SMALL[name]
            needed[name] = f"{start} {_ASKS_FOR_PROGRAM}"
    return needed
