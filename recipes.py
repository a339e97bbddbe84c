"""recipes.py: every setting in one `Config`. A recipe is a value of it, and flags override that.

    python train.py --recipe grpo-tcr --size demo --steps 4    # from a shell
    cfg = get_recipe("grpo-tcr", size="demo", steps=4)         # the same, from Python

tyro turns each field of `Config` into a flag, and the docstring under it into that flag's help. To
add a setting, add a field.
"""

import ast
import contextlib
import dataclasses
import difflib
import inspect
import json
import math
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, make_dataclass, replace
from itertools import pairwise
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import tyro

_SAMPLES = Path(__file__).resolve().parent / "samples"

_Size = Literal["gpu", "demo", "smoke"]


def _added(default: Any) -> Any:
    """Make a field keyword-only, so that it moves no positional argument of an earlier release."""
    return dataclasses.field(default=default, kw_only=True)


@dataclass(frozen=True)
class Config:
    """Every setting of a run: SFT on tool trajectories, then RL. The defaults are the demo's.

    To start from another recipe, call `get_recipe("demyagent-4b")`. The field `recipe` is only a
    label: `Config(recipe="demyagent-4b")` still holds the demo's settings.
    """

    recipe: str = "demo"
    """The settings to start from: demo, smoke, grpo-tcr, demyagent-4b, grpo-t, grpo-scr,
    zerotir-reinforce, zerotir-ppo or zerorl."""
    size: _Size | None = None
    """Keep the recipe's algorithm, but take a smaller model, with its data, budgets and rates: for
    one GPU of 16 GB, for a laptop, or for a minute's test."""
    out: str | None = None
    """The run folder. By default, a new one under runs/. An unfinished run in it is resumed."""
    seed: int = 0
    """Sets the order of the data and every sampled token."""
    deterministic: bool = False
    """Make episodes wait for each other at each turn. Slower; with the transformers sampler, a
    run on a CPU then repeats bit for bit."""
    dry_run: bool = False
    """Check the data and settings, show a prompt, the cost and the memory plan; train nothing."""
    card_gb: float | None = _added(None)
    """--dry-run says whether the run fits on a GPU of this many GB. By default, on this one."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model: a Hub id or a folder."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Compute precision; auto is bfloat16 where the hardware has it, and else float16 on a GPU
    and float32 on a CPU. Weights train in float32."""
    trajectories: str | None = str(_SAMPLES / "trajectories.jsonl")
    """The SFT data. None skips SFT."""
    problems: str = str(_SAMPLES / "train.jsonl")
    """The RL problems."""
    eval_problems: tuple[str, ...] | None = (str(_SAMPLES / "test.jsonl"),)
    """One or more held-out sets. None skips evaluation."""

    hold_out: bool = _added(False)
    """Keep a tenth of --problems out of training, and score on that in place of the demo's test
    set. It is on if you give --problems and no --eval-problems, except in the papers' recipes."""
    columns: tuple[str, ...] = ()
    """For files in an unknown layout, as in: --columns question=Task answer=Result."""
    filter_k: int | None = None
    """Before RL, try each problem this many times, and drop those always or never solved."""

    tool: bool = True
    """--no-tool: nothing is run, and the model must reason in text."""
    tools: tuple[str, ...] = _added(())
    """FILE.py:NAME ...: your own functions, which the model may call beside Python. They run
    outside the sandbox, and bring --call-format hermes with them."""
    call_format: Literal["hermes", "fenced"] = "fenced"
    """How a call is written: JSON through the chat template, or a python fence."""
    system_prompt: str = "Solve with Python. Put the answer in \\boxed{}."
    """Comes before every question."""
    no_tool_prompt: str = "Reason step by step. Put the answer in \\boxed{}."
    """Takes its place with --no-tool."""
    plain_dialogue: bool = False
    """Prompt in plain text, as suits a base model. One with no chat template always gets that."""
    reply_start: str = ""
    """Written for the model at the start of its reply, as in <think>."""
    max_prompt_tokens: int = 512
    """RL leaves out problems with longer prompts."""
    max_response_tokens: int = 144
    """An episode's length budget, tool output included."""
    max_calls: int = 3
    """An episode's call budget (N_max)."""
    budget_notice: str = ""
    """Tells the model that its calls are spent; it then finishes with nothing more run. Without a
    notice, one call too many ends the episode."""
    tool_timeout: float = 5.0
    """Seconds that one call may run."""
    max_tool_output: int = 256
    """Bytes of stdout, and of stderr, that the model sees of one call."""
    sampler: Literal["auto", "vllm", "transformers"] = "auto"
    """What generates; auto is vLLM on a GPU where it is installed, and else transformers."""
    sampler_batch: int = 96
    """Episodes that generate at the same time, on each rank."""
    sampler_memory: float = 0.6
    """The share of each GPU that vLLM takes while it samples."""

    sft_epochs: int = 1
    """Passes over the trajectories."""
    sft_max_steps: int | None = 16
    """Stop SFT after this many updates. Heavy SFT leaves RL nothing to explore."""
    sft_batch: int = 8
    """Trajectories per SFT update."""
    sft_lr: float = 1e-4
    """Peak SFT learning rate: 10% warm-up, then cosine decay."""
    sft_max_tokens: int = 2048
    """SFT leaves out longer trajectories."""

    steps: int = 16
    """RL steps. Each is one rollout and --updates-per-step updates."""
    problems_per_step: int = 6
    """Groups in a rollout (P)."""
    group_size: int = 8
    """Episodes per problem (G)."""
    updates_per_step: int = 2
    """The groups are dealt into this many updates. The clip acts from the second on."""
    group_accuracy: tuple[float, float] | None = None
    """LOW HIGH: train only on groups whose accuracy is in this range, and sample others for the
    rest."""
    max_refills: int = 3
    """With --group-accuracy, a step samples about this many more batches at most."""
    max_empty_steps: int = 5
    """End the run when this many steps in a row have no group to train on."""
    max_age: int = 0
    """Above 0, a step does not wait for slow episodes: they carry over, for up to this many
    steps."""
    temperature: float = 1.0
    """Sampling temperature in RL."""
    advantage: Literal["grpo", "reinforce", "reinforce-baseline", "ppo"] = "grpo"
    """What a reward is compared with: see ppo.py."""
    sequence_ratio: bool = False
    """One ratio and one loss term for each episode, not for each token."""
    lr: float = 2e-5
    """RL learning rate, constant."""
    adam_betas: tuple[float, float] = _added((0.9, 0.999))
    """How slowly AdamW's two averages forget, in RL."""
    clip_low: float = 0.2
    """How far below 1 the ratio may fall before it is clipped."""
    clip_high: float = 0.28
    """How far above 1 the ratio may rise before it is clipped."""
    dual_clip: float | None = 10.0
    """Cap on the ratio where the advantage is negative."""
    recompute_old_logprobs: bool = False
    """Take the ratio against the trainer's log-probs, not the sampler's. Costs a forward pass."""
    max_importance_weight: float = 2.0
    """With --recompute-old-logprobs, the cap on a token's weight, trainer over sampler."""
    kl_coef: float = 0.0
    """Weight of the KL to the model that RL started from. Above 0, a frozen copy is loaded."""
    gamma: float = 1.0
    """PPO's discount for each token."""
    lam: float = 1.0
    """PPO's lambda: 1 trusts the reward, 0 the critic."""
    critic_lr: float = 5e-5
    """PPO's learning rate for the critic."""
    critic_warmup: int = 2
    """In this many first steps, PPO trains the critic alone."""
    weight_decay: float = 0.01
    """AdamW's, in both stages."""
    max_grad_norm: float = 1.0
    """Gradient clipping, in both stages."""
    lora_rank: int | None = _added(None)
    """Freeze the model, and train a LoRA adapter of this rank, such as 16: far less memory. It
    makes the recipe's --lr and --sft-lr 20 times as high, unless you give them. --size gpu has
    it on, and None turns it off."""
    micro_batch_tokens: int = 640
    """Tokens per forward pass. Changes memory and speed, not the gradient."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass: a third more work, far less memory."""
    compile: bool = _added(False)
    """Run the update through torch.compile: a slow first pass, and faster ones after it on a
    GPU."""

    reward_function: str | None = None
    """FILE.py:NAME. NAME(problem, episode) grades in place of ours: True or False, or any number,
    where 1 or more counts as right."""
    reward_timeout: float = _added(60.0)
    """Seconds that --reward-function may take on one episode, which then counts as wrong."""
    wrong_reward: float = -1.0
    """What a wrong answer earns. A right one earns 1."""
    tool_bonus: float = 0.1
    """Reward per call in a wrong episode. 0 turns that off."""
    tool_bonus_cap: float = 0.4
    """The most that calls can earn."""
    tool_bonus_when_right: bool = False
    """Pay the bonus in right episodes too, as the paper's formula does."""
    overlong_buffer: int = 32
    """The reward falls by up to 1 over this many last tokens of the budget. 0 turns that off."""
    mask_void: bool = False
    """Do not train on episodes that end with neither a call nor a boxed answer."""
    shuffle_rewards: bool = False
    """A control: shuffle the rewards within each group, so that there is nothing to learn."""

    eval_k: int = 1
    """Episodes per held-out problem."""
    eval_limit: int | None = None
    """Use only the first problems of each held-out set."""
    base_eval_limit: int | None = _added(None)
    """Score the base model on only the first problems of each set. The demo's scores 0, so there
    this is 28, unless you change the model, the data, the prompt, the tools or the grader."""
    eval_temperature: float = 1.0
    """The same at every stage. 0 is greedy."""
    eval_top_p: float = 1.0
    """Nucleus sampling in evaluation; RL always samples from the whole distribution."""

    eval_every: int | None = None
    """Also evaluate every this many RL steps, into evals.jsonl."""
    keep_every: int | None = None
    """Also keep the model of every this many RL steps, as step-N/."""
    save_every: int = 8
    """Write the checkpoint every this many SFT updates or RL steps."""
    accept_edits: bool = _added(False)
    """Resume although a file of --reward-function or --tools has been edited."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics to these."""
    collective_timeout: float = 7200.0
    """Seconds that a rank waits for the slowest one."""

    def prompting(self) -> dict[str, Any]:
        """Return the arguments of `Chat` that these settings ask for."""
        system_prompt = self.system_prompt if self.tool else self.no_tool_prompt
        if self.tool and self.max_calls == 0 and self.budget_notice:  # spent from the start
            system_prompt += "\n\n" + self.budget_notice
        return {
            "call_format": self.call_format if self.tool else "none",
            "system_prompt": system_prompt,
            "plain": self.plain_dialogue,
            "reply_start": self.reply_start,
        }

    def __post_init__(self) -> None:
        """Refuse settings that cannot work, and say how to mend them."""
        for name, value in asdict(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                _check_number(name, value)
        _require(
            self.group_size >= 2,
            "GRPO learns by comparing episodes of one problem. Pass --group-size 2 or more.",
        )
        _require(
            self.updates_per_step <= self.problems_per_step,
            f"--updates-per-step {self.updates_per_step} is more than --problems-per-step "
            f"{self.problems_per_step}, so an update would be empty. Lower the first.",
        )
        _require(
            self.overlong_buffer < self.max_response_tokens,
            f"--overlong-buffer {self.overlong_buffer} fills all of --max-response-tokens "
            f"{self.max_response_tokens}. Lower the first or raise the second.",
        )
        _require(
            self.clip_low < 1, "--clip-low is a distance below 1. Pass less than 1, as in 0.2."
        )
        _require(
            self.dual_clip is None or self.dual_clip > 1, "--dual-clip must be above 1, or None."
        )
        _require(self.filter_k != 1, "one try is always or never right. Pass --filter-k 2 or more.")
        _require(
            self.card_gb is None or self.dry_run,
            "--card-gb names a card for a dry run, and limits nothing. Add --dry-run.",
        )
        _require(self.sampler_memory < 1, "--sampler-memory is a share. Pass less than 1.")
        _require(
            self.max_importance_weight >= 1,
            "--max-importance-weight below 1 would shrink every token's loss. Pass 1 or more.",
        )
        _require(
            all(0 <= beta < 1 for beta in self.adam_betas),
            "--adam-betas are two numbers from 0 to below 1, as in 0.9 0.999.",
        )
        _require(
            all(isinstance(tool, str) for tool in self.tools),
            "Config takes tools as FILE.py:NAME. Pass functions to get_recipe(tools=[...]).",
        )
        _require(
            not (self.tools and self.tool and self.call_format == "fenced"),
            "a python fence cannot name one of the --tools. Pass --call-format hermes.",
        )
        _require(self.eval_top_p <= 1, "--eval-top-p is a probability. Pass 1 or less.")
        highest_bonus = self.tool_bonus_cap if self.tool_bonus else 0
        _require(
            self.wrong_reward + highest_bonus < 1,
            "--wrong-reward plus --tool-bonus-cap pays a wrong answer as well as a right one. "
            "Keep their sum below 1.",
        )
        _require(
            max(self.gamma, self.lam) <= 1, "--gamma and --lam go from 0 to 1. Pass 1 or less."
        )
        has_token_terms = self.advantage == "ppo" or self.kl_coef > 0
        _require(
            not (self.sequence_ratio and has_token_terms),
            "PPO's advantages and the KL are per token, so --sequence-ratio cannot use them. Pass "
            "--no-sequence-ratio, or --advantage grpo --kl-coef 0.",
        )
        low, high = self.group_accuracy or (0, 1)
        accuracies = [right / self.group_size for right in range(self.group_size + 1)]
        is_reachable = any(low <= accuracy <= high for accuracy in accuracies)
        _require(
            low >= 0 and high <= 1 and is_reachable,
            f"no group of {self.group_size} can have an accuracy from {low} to {high}. Pass "
            "--group-accuracy two shares, as in 0.01 0.8.",
        )


_MAY_BE_ZERO = set(
    "seed steps max_calls clip_low clip_high kl_coef weight_decay tool_bonus tool_bonus_cap "
    "overlong_buffer eval_temperature max_refills max_age lam critic_warmup wrong_reward".split()
)


def _check_number(name: str, value: float) -> None:
    """Refuse a number that is not finite or, for most settings, not above 0."""
    flag = flag_name(name)
    _require(math.isfinite(value), f"{flag} is {value}. Pass a finite number.")
    if name != "wrong_reward":
        _require(value >= 0, f"{flag} is {value}. It cannot be negative.")
    if name not in _MAY_BE_ZERO:
        _require(value != 0, f"{flag} is 0. Pass more than 0.")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def flag_name(setting: str) -> str:
    """Return the flag of a setting: group_size gives --group-size."""
    return "--" + setting.replace("_", "-")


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
_GRPO_TCR = Config(  # DemyAgent's settings, for 8 GPUs of 80 GB
    recipe="grpo-tcr",
    model="Qwen/Qwen3-4B-Instruct-2507",
    trajectories="Gen-Verse/Open-AgentRL-SFT-3K",
    problems="Gen-Verse/Open-AgentRL-30K",
    eval_problems=("Gen-Verse/Open-AgentRL-Eval:aime2024", "Gen-Verse/Open-AgentRL-Eval:aime2025"),
    call_format="hermes",
    system_prompt=(
        "Work step by step. Make a plan first, then use the tool to calculate and to check. Once "
        "you are sure, stop calling it and put the answer in \\boxed{}, without units. For a "
        "multiple-choice question, box the capital letter. For a programming task, end with the "
        "whole program in a python fence."
    ),
    max_prompt_tokens=2560,
    max_response_tokens=20480,
    overlong_buffer=4096,
    max_calls=15,
    tool_timeout=30.0,
    sampler_batch=128,
    sampler_memory=0.75,
    sft_epochs=5,
    sft_max_steps=None,
    sft_batch=32,
    sft_lr=5e-5,
    sft_max_tokens=32768,
    steps=450,
    problems_per_step=64,
    group_size=16,
    updates_per_step=4,
    lr=1e-6,
    recompute_old_logprobs=True,
    micro_batch_tokens=8192,
    gradient_checkpointing=True,
    compile=True,
    eval_k=32,
    eval_top_p=0.6,
    save_every=10,
)
_ZEROTIR_PROMPT = (
    "A user asks a question, and an assistant solves it. The assistant reasons inside <think> "
    "</think>, then gives the answer as <answer> \\boxed{...} </answer>."
)
_ZEROTIR = replace(  # ZeroTIR's settings, from its code
    _GRPO_TCR,
    recipe="zerotir-reinforce",
    model="Qwen/Qwen2.5-7B",
    trajectories=None,
    problems="Open-Reasoner-Zero/orz_math_57k_collection",
    call_format="fenced",
    system_prompt=_ZEROTIR_PROMPT
    + " It may run Python: a ```python block is run, and what it prints comes back in an "
    "```output block.",
    no_tool_prompt=_ZEROTIR_PROMPT,
    plain_dialogue=True,
    reply_start="<think>",
    max_prompt_tokens=1024,
    max_response_tokens=16000,
    overlong_buffer=0,
    max_calls=2,
    budget_notice="No calls are left.",
    tool_timeout=20.0,
    max_tool_output=1536,
    sampler_memory=0.6,
    problems_per_step=128,
    updates_per_step=1,
    group_accuracy=(0.01, 0.8),  # at least one right
    advantage="reinforce-baseline",
    adam_betas=(0.9, 0.95),
    dual_clip=None,
    critic_lr=5e-6,
    critic_warmup=10,
    weight_decay=0.0,
    wrong_reward=0.0,
    tool_bonus=0.0,
)
RECIPES = {
    "demo": Config(),
    "smoke": Config(recipe="smoke", **_SMOKE),
    "grpo-tcr": _GRPO_TCR,
    "demyagent-4b": replace(_GRPO_TCR, recipe="demyagent-4b", clip_high=0.315),
    "grpo-t": replace(
        _GRPO_TCR,
        recipe="grpo-t",
        clip_high=0.2,
        kl_coef=0.001,
        max_response_tokens=16384,
        overlong_buffer=0,
    ),
    "grpo-scr": replace(
        _GRPO_TCR,
        recipe="grpo-scr",
        sequence_ratio=True,
        clip_low=0.0003,
        clip_high=0.0004,
        dual_clip=None,
    ),
    "zerotir-reinforce": _ZEROTIR,
    "zerotir-ppo": replace(_ZEROTIR, recipe="zerotir-ppo", advantage="ppo"),
    "zerorl": replace(_ZEROTIR, recipe="zerorl", tool=False),
}

# For one card of 16 GB. Qwen2.5 has no thinking mode, so a short budget is enough for GSM8K. The
# demo's trajectories teach it the form of a call.
_ONE_GPU = Config(
    model="Qwen/Qwen2.5-1.5B-Instruct",
    problems="openai/gsm8k:main:train",
    eval_problems=("openai/gsm8k:main:test",),
    max_prompt_tokens=384,
    max_response_tokens=384,
    overlong_buffer=96,
    sampler_batch=128,
    sampler_memory=0.4,
    sft_lr=2e-4,  # both rates are LoRA's
    lr=3e-5,
    steps=100,
    problems_per_step=16,
    critic_lr=1e-5,
    critic_warmup=5,
    lora_rank=16,
    micro_batch_tokens=2048,
    gradient_checkpointing=True,
)
_SIZES = {"gpu": _ONE_GPU, "demo": RECIPES["demo"], "smoke": RECIPES["smoke"]}

# What --size keeps of a recipe.
_ALGORITHM = (
    "recipe temperature clip_low clip_high dual_clip kl_coef weight_decay max_grad_norm "
    "tool_bonus tool_bonus_cap tool_bonus_when_right mask_void recompute_old_logprobs "
    "max_importance_weight tool advantage sequence_ratio gamma lam wrong_reward group_accuracy "
    "max_age budget_notice adam_betas"
).split()

# What --size gives a recipe that starts from a base model. Under the paper's prompt, one this
# small is never right, so this prompt shows the format by example: once with code, once without.
_WITHOUT_CODE = "User: What is 52 + 27?\nAssistant:\n52 + 27 = 79\n\\boxed{79}</answer>"
_SMALL_BASE: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "trajectories": None,
    "problems": str(_SAMPLES / "arithmetic_train.jsonl"),
    "eval_problems": (str(_SAMPLES / "arithmetic_test.jsonl"),),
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

# The same for --size gpu. PPO's critic trains whole, which on 16 GB leaves room for 0.5B weights.
_ONE_GPU_BASE: dict[str, Any] = {
    "model": "Qwen/Qwen2.5-0.5B",
    "trajectories": None,
    "system_prompt": _SMALL_BASE["system_prompt"],
    "no_tool_prompt": _SMALL_BASE["no_tool_prompt"],
    "plain_dialogue": True,
    "max_calls": 2,
    "updates_per_step": 1,
    "max_refills": 1,
}

# What a resumed run may change: these decide how the work is done and reported, not what it is.
_FREE_ON_RESUME = (
    "recipe size out dry_run sampler sampler_batch sampler_memory micro_batch_tokens trackers "
    "gradient_checkpointing eval_every keep_every save_every collective_timeout max_refills "
    "max_empty_steps reward_timeout accept_edits base_eval_limit compile card_gb"
).split()

# Recipes once gave these values, and now give others. A run that began with one of them keeps it.
_FORMER_VALUES = {
    "hold_out": False,
    "adam_betas": (0.9, 0.999),
    "sampler_memory": 0.6,
    "base_eval_limit": None,
    "compile": False,
}

# The demo's base model scores 0, which two problems of each kind show as well as all 210 do.
_DEMO_BASE_PROBLEMS = 28
# Give one of these, and the base score may be worth measuring. "no_tool" is the flag --no-tool.
_SHAPES_BASE_SCORE = set(
    "model trajectories problems eval_problems hold_out tool no_tool tools call_format "
    "system_prompt plain_dialogue reply_start max_response_tokens eval_k eval_temperature "
    "reward_function".split()
)


def get_recipe(name: str = "demo", size: _Size | None = None, **settings: Any) -> Config:
    """Return the `Config` that `--recipe NAME --size SIZE` gives, with `settings` as its flags.

        get_recipe("demyagent-4b", size="demo", steps=4, eval_problems=Path("test.jsonl"))

    A path does for a string, a list or a single string for a tuple, and a function for a tool. An
    unknown name, size or setting, or a value that its flag would not take, raises ValueError.
    """
    if not isinstance(name, str) or name not in RECIPES:
        raise ValueError(f"unknown recipe {name!r}. Choose from: {', '.join(RECIPES)}.")
    recipe = RECIPES[name]
    if size is not None:
        if not isinstance(size, str) or size not in _SIZES:
            raise ValueError(f"unknown size {size!r}. Choose from: {', '.join(_SIZES)}, or None.")
        recipe = _scaled_down(recipe, size)
    if "tools" in settings:
        settings["tools"] = _tool_entries(settings["tools"])
    changes = {setting: _checked_value(setting, value) for setting, value in settings.items()}
    has_tools, has_lora = bool(changes.get("tools")), bool(changes.get("lora_rank"))
    implied = _implied(recipe, given=changes, has_tools=has_tools, has_lora=has_lora)
    return replace(recipe, **implied | changes)


def _tool_entries(tools: Any) -> list[Any]:
    """Put a name in the place of each function, so that the settings can be saved."""
    from tools import tool_name  # it imports transformers, which --help and the report do without

    items = tools if isinstance(tools, list | tuple) else [tools]
    return [tool_name(item) if callable(item) else item for item in items]


def _implied(
    recipe: Config, given: Collection[str], *, has_tools: bool, has_lora: bool
) -> dict[str, Any]:
    """Return what follows from the settings that the user has `given`. A flag overrides it."""
    implied: dict[str, Any] = {}
    has_only_samples = all(map(is_sample, recipe.eval_problems or ()))
    if "problems" in given and "eval_problems" not in given and has_only_samples:
        implied["hold_out"] = True
    if has_tools:
        implied["call_format"] = "hermes"
    if "lora_rank" in given and has_lora != bool(recipe.lora_rank):
        # A new adapter moves the model as fast as all weights do at about a 20th of its rate.
        factor = 20 if has_lora else 1 / 20
        implied["lr"] = round(factor * recipe.lr, 12)
        implied["sft_lr"] = round(factor * recipe.sft_lr, 12)
    if recipe.recipe == "demo" and recipe.size != "gpu":
        is_unchanged = _SHAPES_BASE_SCORE.isdisjoint(given)
        implied["base_eval_limit"] = _DEMO_BASE_PROBLEMS if is_unchanged else None
    return implied


def is_sample(source: str) -> bool:
    """Say whether this is one of the demo's files, as a recipe names it."""
    return Path(source).parent == _SAMPLES


def _scaled_down(recipe: Config, size: str) -> Config:
    """Return the algorithm of `recipe` with the model, data, budgets and rates of `size`."""
    small = _SIZES[size]
    changes = {name: getattr(recipe, name) for name in _ALGORITHM}
    changes["size"] = size
    starts_from_base_model = recipe.plain_dialogue
    if starts_from_base_model and size == "gpu":
        changes.update(_ONE_GPU_BASE)
    elif starts_from_base_model:
        changes.update(_SMALL_BASE)
        changes["steps"] = min(8, small.steps)  # it has learnt these problems after 8 steps
    if recipe.overlong_buffer == 0:  # the buffer's length is a budget; having none is a choice
        changes["overlong_buffer"] = 0
    return replace(small, **changes)


def _checked_value(setting: str, value: Any) -> Any:
    """Return `value` in the form that the flag of `setting` would give, or refuse it."""
    types = {field.name: field.type for field in fields(Config)}
    if setting == "recipe":
        raise ValueError(f"give the recipe as the first argument: get_recipe({value!r}).")
    if setting not in types:
        similar = difflib.get_close_matches(setting, types, n=1)
        hint = f"Did you mean {similar[0]!r}?" if similar else "The fields of Config list them."
        raise ValueError(f"unknown setting {setting!r}. {hint}")
    try:
        return _convert(value, types[setting])
    except TypeError:
        expected = inspect.formatannotation(types[setting])
        raise ValueError(f"{setting} cannot be {value!r}. It takes {expected}.") from None


def _convert(value: Any, expected: Any) -> Any:
    """Return `value` as the type `expected`. Raise TypeError if it does not fit."""
    if isinstance(value, os.PathLike) and expected is str:
        return os.fspath(value)

    # For tuple[str, ...], the kind is tuple and the parts are (str, ...).
    kind, parts = get_origin(expected), get_args(expected)
    if kind in (Union, UnionType):
        for alternative in parts:
            with contextlib.suppress(TypeError):
                return _convert(value, alternative)
        raise TypeError
    if kind is tuple:
        return _convert_tuple(value, parts)
    if kind is Literal and value not in parts:
        raise TypeError
    if expected in (int, float):
        numbers = Integral if expected is int else Real  # these take in numpy's numbers too
        if isinstance(value, bool) or not isinstance(value, numbers):
            raise TypeError
        return expected(value)
    if expected in (str, bool, NoneType) and not isinstance(value, expected):
        raise TypeError
    return value


def _convert_tuple(value: Any, item_types: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a list, a tuple or a single item as a tuple of `item_types`."""
    items = value if isinstance(value, list | tuple) else [value]
    if item_types[-1] is Ellipsis:  # any number of items
        item_types = item_types[:1] * len(items)
    if len(items) != len(item_types):
        raise TypeError
    return tuple(map(_convert, items, item_types))


def parse_config(argv: Sequence[str], defaults: dict[str, Any] | None = None) -> Config:
    """Return the recipe that `argv` names, overridden by `defaults` and then by the other flags."""
    name = _flag_value(argv, "--recipe") or "demo"
    size: Any = _flag_value(argv, "--size")
    if size not in _SIZES:
        size = None  # tyro, below, reads "None" and refuses any other word
    recipe = get_recipe(name, size)
    has_tools = not (_flag_value(argv, "--tools") or "--").startswith("--")
    has_lora = _flag_value(argv, "--lora-rank") not in (None, "None")
    implied = _implied(recipe, given_settings(argv), has_tools=has_tools, has_lora=has_lora)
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


def as_begun(saved: dict[str, Any], cfg: Config) -> Config:
    """Return `cfg`, less the changes that its recipe has had since the run `saved` began."""
    if not saved:
        return cfg
    recipe = get_recipe(cfg.recipe, cfg.size) if cfg.recipe in RECIPES else Config()
    kept: dict[str, Any] = {}
    for name, former in _as_saved(_FORMER_VALUES).items():
        # Where hold_out is implied, it differs from the recipe's although nobody chose it.
        differs = name != "hold_out" and getattr(cfg, name) != getattr(recipe, name)
        is_users_choice = differs or name in given_settings(sys.argv)
        if saved.get(name, former) == former and not is_users_choice:
            kept[name] = _FORMER_VALUES[name]
    return replace(cfg, **kept)


def changed_settings(saved: dict[str, Any], cfg: Config, ignore: Collection[str]) -> list[str]:
    """Describe each setting that keeps `cfg` from resuming the run that `saved` describes."""
    # A setting may be newer than the run, which then had its default.
    old_settings = _as_saved(asdict(Config()) | saved)
    changed = []
    for name, new in _as_saved(asdict(cfg)).items():
        old = old_settings[name]
        if new == old or name in _FREE_ON_RESUME or name in ignore:
            continue
        if name == "steps" and new > old:  # a run may be extended
            continue
        changed.append(f"{flag_name(name)} was {old!r}, not {new!r}")
    return changed


def _as_saved(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` as they read back from JSON, where a tuple is a list."""
    return json.loads(json.dumps(settings))


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Exit with one line and no traceback on an error that is the user's to fix, as in set-up."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
