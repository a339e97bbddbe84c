"""What --size swaps into a recipe: a smaller model, with its data, budgets and learning rates.

`--size demo` takes the demo's values, which are the defaults of `Config`. Every other size states
its own, so that tuning the demo leaves it as it is.
"""

from pathlib import Path
from typing import Any, Literal, get_args

from nanotir.settings.fields import Settings, defaults, tagged

SAMPLES = (Path(__file__).parent.parent / "samples").resolve()

Size = Literal["gpu", "demo", "smoke"]
SIZES = get_args(Size)

# A small instruction-tuned model on word problems. The tables below are changes to this one.
SMALL: Settings = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "trajectories": str(SAMPLES / "trajectories.jsonl"),
    "problems": str(SAMPLES / "train.jsonl"),
    "eval_problems": (str(SAMPLES / "test.jsonl"),),
    "call_format": "fenced",
    "system_prompt": "Solve with Python. Put the answer in \\boxed{}.",
    "no_tool_prompt": "Reason step by step. Put the answer in \\boxed{}.",
    "max_prompt_tokens": 512,
    "max_response_tokens": 144,
    "overlong_buffer": 32,
    "max_calls": 3,
    "tool_timeout": 5.0,
    "max_tool_output": 256,
    "sampler_batch": 96,
    "sampler_memory": 0.6,
    "sft_epochs": 1,
    "sft_max_steps": 16,
    "sft_batch": 8,
    "sft_lr": 1e-4,
    "sft_max_tokens": 2048,
    "steps": 16,
    "problems_per_step": 4,
    "group_size": 8,
    "updates_per_step": 2,
    "max_refills": 3,
    "lr": 2e-5,
    "critic_lr": 5e-5,
    "critic_warmup": 2,
    "micro_batch_tokens": 640,
    "eval_k": 1,
    "eval_top_p": 1.0,
    "save_every": 8,
}

SMOKE: Settings = SMALL | {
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
# sample trajectories teach it the form of a call.
_ONE_GPU: Settings = {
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

# For a recipe that starts from a base model. Under the paper's prompt, a base model this small is
# never right. So this prompt shows the format by example: once with code, and once without.
_WITHOUT_CODE = "User: What is 52 + 27?\nAssistant:\n52 + 27 = 79\n\\boxed{79}</answer>"
_BASE_MODEL: Settings = {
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
SMALL_BASE_MODEL = SMALL | _BASE_MODEL

_FOR_CHAT_MODELS: dict[str, Settings] = {"gpu": SMALL | _ONE_GPU, "demo": {}, "smoke": SMOKE}
_FOR_BASE_MODELS: dict[str, Settings] = {
    # PPO's critic is fully fine-tuned, so 16 GB hold only 0.5B weights.
    "gpu": SMALL_BASE_MODEL | _ONE_GPU | {"model": "Qwen/Qwen2.5-0.5B"},
    "demo": SMALL_BASE_MODEL | {"steps": 8, "problems_per_step": 6},  # enough to learn arithmetic
    "smoke": SMOKE | _BASE_MODEL,
}


def size_settings(recipe: Any, size: str) -> Settings:
    """Return what `size` changes in `recipe`: every setting that has the tag `scaled`."""
    settings = {name: defaults(recipe)[name] for name in tagged(recipe, "scaled")}
    starts_from_base_model = recipe.plain_dialogue
    settings |= _FOR_BASE_MODELS[size] if starts_from_base_model else _FOR_CHAT_MODELS[size]
    if recipe.overlong_buffer == 0:  # the buffer's length is a budget, but having none is a choice
        settings["overlong_buffer"] = 0
    return settings
