"""What --size swaps into a recipe, and what replaces the demo's limits in your own run."""

from pathlib import Path
from typing import Any, Literal

SAMPLES = (Path(__file__).parent / "samples").resolve()

Size = Literal["gpu", "demo", "smoke"]

_SMOKE: dict[str, Any] = {
    "max_response_tokens": 64,
    "overlong_buffer": 16,
    "sft_max_steps": 3,
    "sft_batch": 2,
    "steps": 2,
    "problems_per_step": 2,
    "group_size": 4,
    "eval_limit": 4,
    "max_refills": 1,
    "critic_warmup": 1,
}

# For one GPU of 16 GB. Qwen2.5 has no thinking mode, so a short budget is enough for GSM8K. The
# demo's trajectories teach it the form of a call.
_ONE_GPU: dict[str, Any] = {
    "model": "Qwen/Qwen2.5-1.5B-Instruct",
    "problems": "openai/gsm8k:main:train",
    "eval_problems": ("openai/gsm8k:main:test",),
    "max_prompt_tokens": 384,
    "max_response_tokens": 384,
    "overlong_buffer": 96,
    "sampler_batch": 128,
    "sampler_memory": 0.4,
    "sft_lr": 2e-4,  # both learning rates are LoRA's
    "lr": 3e-5,
    "steps": 100,
    "problems_per_step": 16,
    "critic_lr": 1e-5,
    "critic_warmup": 5,
    "lora_rank": 16,
    "micro_batch_tokens": 2048,
    "gradient_checkpointing": True,
}

# How each size differs from the defaults of `Config`, which are the demo's.
SIZES: dict[str, dict[str, Any]] = {"gpu": _ONE_GPU, "demo": {}, "smoke": _SMOKE}

# What --size replaces in a recipe: the model, its data and prompts, budgets and learning rates.
# Every other setting is the algorithm's, and stays.
_SCALE = (
    "model trajectories problems eval_problems call_format system_prompt no_tool_prompt "
    "question_templates plain_dialogue reply_start max_prompt_tokens max_response_tokens "
    "overlong_buffer max_calls tool_timeout max_tool_output sampler_batch sampler_memory "
    "sft_epochs sft_max_steps sft_batch sft_lr sft_max_tokens steps problems_per_step group_size "
    "updates_per_step max_refills lr critic_lr critic_warmup lora_rank micro_batch_tokens "
    "gradient_checkpointing compile eval_k eval_limit eval_top_p save_every"
).split()

# What --size gives a recipe that starts from a base model. Under the paper's prompt, one this
# small is never right, so this prompt shows the format by example: once with code, once without.
_WITHOUT_CODE = "User: What is 52 + 27?\nAssistant:\n52 + 27 = 79\n\\boxed{79}</answer>"
_SMALL_BASE: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "trajectories": None,
    "problems": str(SAMPLES / "arithmetic_train.jsonl"),
    "eval_problems": (str(SAMPLES / "arithmetic_test.jsonl"),),
    "system_prompt": "The assistant may run Python, and boxes its answer.\n\n"
    "User: What is 12 * 34?\nAssistant:\n```python\nprint(12 * 34)\n```\n```output\n408\n```\n"
    "\\boxed{408}</answer>\n\n" + _WITHOUT_CODE,
    "no_tool_prompt": "The assistant boxes its answer.\n\n"
    "User: What is 12 * 34?\nAssistant:\n12 * 34 = 408\n\\boxed{408}</answer>\n\n" + _WITHOUT_CODE,
    "plain_dialogue": True,
    "max_response_tokens": 80,
    "max_calls": 2,
    "updates_per_step": 1,
    "max_refills": 1,
}

# The same for --size gpu. PPO's critic is fully fine-tuned, so 16 GB hold only 0.5B weights.
_ONE_GPU_BASE = _SMALL_BASE | _ONE_GPU | {"model": "Qwen/Qwen2.5-0.5B"}

# For docs/exercises.md. It needs no SFT and keeps no checkpoint, so it is quick and small.
EXERCISE: dict[str, Any] = _SMALL_BASE | {
    "steps": 6,
    "problems_per_step": 4,
    "updates_per_step": 2,
    "eval_limit": 48,
    "save_every": None,
}

# The demo's limits suit its own model and data. A run with any other gets these.
OWN_BUDGETS: dict[str, Any] = {
    "max_prompt_tokens": 1024,
    "max_response_tokens": 1024,
    "overlong_buffer": 256,
    "max_calls": 8,
    "sft_max_tokens": 4096,
}


def own_run_limits(recipe: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Lift the demo's limits if the `given` settings name a model or data of the user's own."""

    def is_own(setting: str) -> bool:
        sources = given.get(setting) or ()
        return not all(map(is_sample, [sources] if isinstance(sources, str) else sources))

    limits: dict[str, Any] = {}
    if is_own("trajectories") and "smoke" not in (recipe["recipe"], recipe["size"]):
        limits["sft_max_steps"] = None
    is_default = recipe["recipe"] == "demo" and recipe["size"] is None
    if is_default and any(map(is_own, ("model", "trajectories", "problems", "eval_problems"))):
        limits |= OWN_BUDGETS
        if "max_response_tokens" in given:  # the larger buffer might not fit
            del limits["overlong_buffer"]
    return limits


def scaled_down(recipe: dict[str, Any], size: str) -> dict[str, Any]:
    settings = {name: value for name, value in recipe.items() if name not in _SCALE} | SIZES[size]
    settings["size"] = size
    starts_from_base_model = recipe["plain_dialogue"]
    if starts_from_base_model and size == "gpu":
        settings.update(_ONE_GPU_BASE)
    elif starts_from_base_model:
        settings.update(_SMALL_BASE)
        settings.setdefault("steps", 8)  # it has learnt these problems after 8 steps
        settings.setdefault("problems_per_step", 6)
    if recipe["overlong_buffer"] == 0:  # the buffer's length is a budget; having none is a choice
        settings["overlong_buffer"] = 0
    return settings


def is_sample(source: str) -> bool:
    """Say whether this is one of the demo's files, as a recipe names it."""
    return Path(source).parent == SAMPLES
