"""The values that follow from other settings, or from the user's files. A flag overrides each."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from nanotir.settings.fields import Settings
from nanotir.settings.sizes import SAMPLES, SMALL

# The demo's limits suit its own model and data. A run with any other gets these.
_LARGER_BUDGETS: Settings = {
    "max_prompt_tokens": 1024,
    "max_response_tokens": 1024,
    "overlong_buffer": 256,
    "max_calls": 8,
    "sft_max_tokens": 4096,
}
_USERS_TOOL_OUTPUT = 4096  # bytes: a program prints a number, but a tool may return a whole page
_DEMO_FILES = {
    SAMPLES / f"{name}.jsonl"
    for name in ("demo_trajectories", "demo_train", "trajectories", "train", "dev", "test")
}
_SMALL_RECIPES = ("demo", "smoke", "exercise")  # all the others are the papers'
# The demo's base model scores 0, which two problems of each kind show as well as all 210 do.
_DEMO_BASE_PROBLEMS = 28
_ASKS_FOR_PROGRAM = "For a programming task, end with the whole program in a python fence."

# Adam moves each weight by about the learning rate, whatever the size of the weight. So a learning
# rate that suits one model can ruin another, whose weights are a tenth as large. These are the
# rates that were tuned for SmolLM2-135M, divided by its weights' root mean square (RMS) of 0.19.
# At twice this RL rate, the demo can collapse; see docs/results.md.
_LR_PER_RMS = {"sft_lr": 5.3e-4, "lr": 5.3e-5, "critic_lr": 2.6e-4}
_LORA_LR_FACTOR = 20  # a new adapter needs about this many times the rate of full fine-tuning


def better_defaults(recipe: Settings, given: Settings, affect_score: Collection[str]) -> Settings:
    """Return the values that suit the `given` settings better than those of the `recipe` do.

    `affect_score` names the settings that can change the base model's score.
    """
    implied = _larger_limits(recipe, given) | _without_demo_data(recipe, given)
    implied |= _evaluation_sets(recipe, given)
    if given.get("environment"):  # a recipe's prompts are about Python and boxes
        implied |= {"system_prompt": "", "question_templates": ()}

    has_lora = bool(given.get("lora_rank", recipe["lora_rank"]))
    if has_lora != bool(recipe["lora_rank"]):
        factor = _LORA_LR_FACTOR if has_lora else 1 / _LORA_LR_FACTOR
        implied["lr"] = round(factor * recipe["lr"], 12)
        implied["sft_lr"] = round(factor * recipe["sft_lr"], 12)

    is_demo = recipe["recipe"] == "demo" and recipe["size"] != "gpu"
    if is_demo and given.keys().isdisjoint(affect_score):
        implied["base_eval_limit"] = _DEMO_BASE_PROBLEMS
    return implied


def _has_own(given: Settings, *names: str) -> bool:
    """Say whether any of these settings names a model or a file that is not the demo's."""
    for name in names:
        sources = given.get(name) or ()
        for source in [sources] if isinstance(sources, str) else sources:
            if Path(source).resolve() not in _DEMO_FILES:
                return True
    return False


def _is_at_paper_size(recipe: Settings) -> bool:
    """Say whether the model, the data and the learning rates of `recipe` are those of a paper."""
    return recipe["recipe"] not in _SMALL_RECIPES and recipe["size"] is None


def _larger_limits(recipe: Settings, given: Settings) -> Settings:
    """Lift the demo's limits if the `given` settings name a model, data or tools of the user's."""
    limits: Settings = {}
    is_smoke_test = "smoke" in (recipe["recipe"], recipe["size"])
    if _has_own(given, "trajectories") and not is_smoke_test:
        limits["sft_max_steps"] = None
    if given.get("tools") or given.get("environment"):
        limits["max_tool_output"] = _USERS_TOOL_OUTPUT

    is_default = recipe["recipe"] == "demo" and recipe["size"] is None
    if is_default and _has_own(given, "model", "trajectories", "problems", "eval_problems"):
        limits |= _LARGER_BUDGETS
        if "max_response_tokens" in given:  # the larger buffer might not fit
            del limits["overlong_buffer"]
    return limits


def _without_demo_data(recipe: Settings, given: Settings) -> Settings:
    """Keep the demo's data away from the user's, unless --recipe or --size has asked for it."""
    is_asked_for = "recipe" in given or recipe["recipe"] != "demo" or recipe["size"] is not None
    if is_asked_for or not _has_own(given, "trajectories", "problems", "eval_problems"):
        return {}
    without: Settings = {"problems": None, "eval_problems": None}
    if given.get("model", recipe["model"]) != recipe["model"]:
        without["trajectories"] = None  # only the demo's own model needs these to call the tool
    return without


def _evaluation_sets(recipe: Settings, given: Settings) -> Settings:
    """Score a run on a part of the user's data, unless the user or a paper names a test set."""
    implied: Settings = {}
    is_papers_task = _is_at_paper_size(recipe) and not given.get("environment")
    papers_sets = recipe["eval_problems"] if is_papers_task else None
    lacks_test_set = given.get("problems") and "eval_problems" not in given and not papers_sets
    if given.get("hold_out", lacks_test_set):
        implied |= {"hold_out": True, "eval_problems": papers_sets}
    if _has_own(given, "trajectories"):
        implied["sft_hold_out"] = True
    return implied


def needed_by_files(settings: Settings, given: Settings, problems: Sequence[Any]) -> Settings:
    """Return what the user's tools and problems need, whatever the model was trained with."""
    needed: Settings = {}
    if given.get("tools") or given.get("environment"):  # a python fence cannot name a tool
        needed["call_format"] = "hermes"
    if given.get("environment", settings["environment"]):  # no recipe's data is about its task
        needed |= {"trajectories": None, "problems": None, "eval_problems": None}

    # The small models' prompts ask for a box, but a problem with tests is graded on a program.
    has_tests = [problem.tests is not None for problem in problems]
    for name in ("system_prompt", "no_tool_prompt"):
        if any(has_tests) and settings[name] == SMALL[name]:
            without_box, _, _ = SMALL[name].partition(" Put the answer")
            start = without_box if all(has_tests) else SMALL[name]
            needed[name] = f"{start} {_ASKS_FOR_PROGRAM}"
    return needed


def lr_per_rms(recipe: Settings, given: Settings) -> dict[str, float]:
    """Return each learning rate that follows the model, as a multiple of its weights' RMS.

    None follows it if the recipe is a paper's, or if the recipe was tuned for this very model.
    """
    if _is_at_paper_size(recipe) or given.get("model", recipe["model"]) == recipe["model"]:
        return {}
    factors = dict(_LR_PER_RMS)
    if given.get("lora_rank", recipe["lora_rank"]):  # the critic never has an adapter
        factors["sft_lr"] *= _LORA_LR_FACTOR
        factors["lr"] *= _LORA_LR_FACTOR
    return {name: factor for name, factor in factors.items() if name not in given}
