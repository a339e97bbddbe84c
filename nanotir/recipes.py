"""Every setting in one `Config`. A recipe is a value of it, and flags override that.

    python train.py --recipe grpo-tcr --size demo --steps 4    # from a shell
    cfg = get_recipe("grpo-tcr", size="demo", steps=4)         # the same, from Python

tyro turns each field of `Config` into a flag, and the docstring under it into that flag's help. To
add a setting, add a field. For one with bounds, write `setting(default, at_least=0)`.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from nanotir.sizes import EXERCISE, SAMPLES, SIZES, Size, is_sample, own_run_limits, scaled_down
from nanotir.user_code import tool_name
from nanotir.validation import check_settings, checked_value, setting


@dataclass(frozen=True, kw_only=True)
class Config:
    """Every setting of a run: SFT on tool trajectories, then RL. The defaults are the demo's.

    To start from another recipe, call `get_recipe("demyagent-4b")`. The field `recipe` is only a
    label: `Config(recipe="demyagent-4b")` still holds the demo's settings.
    """

    recipe: str = setting("demo", may_change=True)
    """The settings to start from: demo, smoke, exercise, grpo-tcr, demyagent-4b, grpo-t,
    grpo-scr, zerotir-reinforce, zerotir-ppo or zerorl."""
    size: Size | None = setting(None, may_change=True)
    """Keep the recipe's algorithm, but take a smaller model, with its data, budgets and learning
    rates: for one GPU of 16 GB, for a laptop, or for a minute's test."""
    out: str | None = setting(None, may_change=True)
    """The run folder. By default, a new one under runs/. An unfinished run in it is resumed."""
    seed: int = setting(0, at_least=0)
    """Sets the order of the data and every sampled token."""
    deterministic: bool = False
    """Make episodes wait for each other at each turn. Slower; with the transformers sampler, a
    run on a CPU then repeats bit for bit."""
    dry_run: bool = setting(False, may_change=True)
    """Check the data and settings, show a prompt, the cost and the memory plan; train nothing."""
    card_gb: float | None = setting(None, above=0, may_change=True)
    """--dry-run says whether the run fits on a GPU of this many GB. By default, on this one."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model: a Hub id or a folder."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Compute precision; auto is bfloat16 where the hardware has it, and else float16 on a GPU
    and float32 on a CPU. Weights train in float32."""
    trajectories: str | None = str(SAMPLES / "trajectories.jsonl")
    """The SFT data. None skips SFT."""
    problems: str = str(SAMPLES / "train.jsonl")
    """The RL problems."""
    eval_problems: tuple[str, ...] | None = (str(SAMPLES / "test.jsonl"),)
    """One or more held-out sets. None skips evaluation."""

    hold_out: bool = False
    """Keep a tenth of --problems out of training, and score on that in place of the demo's test
    set. It is on if you give --problems and no --eval-problems, except in the papers' recipes."""
    columns: tuple[str, ...] = ()
    """For files in an unknown layout, as in: --columns question=Task answer=Result."""
    filter_k: int | None = setting(None, at_least=2)
    """Before RL, sample each problem this many times, and drop those always or never solved."""

    tool: bool = True
    """--no-tool: nothing is run, and the model must reason in text."""
    tools: tuple[str, ...] = ()
    """FILE.py:NAME ...: your own functions, which the model may call beside Python. They run
    outside the sandbox, and bring --call-format hermes with them."""
    environment: str | None = None
    """FILE.py:CLASS. Each episode gets an instance, whose methods are its tools in place of Python,
    and whose final state is graded. By default there is then no system prompt."""
    call_format: Literal["hermes", "fenced"] = "fenced"
    """How a call is written: JSON through the chat template, or a python fence."""
    system_prompt: str = "Solve with Python. Put the answer in \\boxed{}."
    """Comes before every question."""
    no_tool_prompt: str = "Reason step by step. Put the answer in \\boxed{}."
    """Takes its place with --no-tool."""
    question_templates: tuple[str, ...] = ()
    """DOMAIN=TEXT ...: instructions around each question, for which TEXT has {question}. That of
    math serves any other domain too. A question that asks for a \\boxed{} stays as it is."""
    tool_text: tuple[str, str] | None = None
    """Other words in which the hermes format describes Python: the tool, then its argument."""
    plain_dialogue: bool = False
    """Prompt in plain text, as suits a base model. One with no chat template always gets that."""
    reply_start: str = ""
    """Written for the model at the start of its reply, as in <think>."""
    max_prompt_tokens: int = setting(512, above=0)
    """RL leaves out problems with longer prompts."""
    max_response_tokens: int = setting(144, above=0)
    """An episode's length budget, tool output included. With your own model or data, the demo's
    becomes 1024."""
    max_calls: int = setting(3, at_least=0)
    """An episode's call budget (N_max)."""
    budget_notice: str = ""
    """Tells the model that its calls are spent; it then finishes with nothing more run. Without a
    notice, one call too many ends the episode."""
    tool_timeout: float = setting(5.0, above=0)
    """Seconds that one call may run."""
    max_tool_output: int = setting(256, above=0)
    """Bytes of stdout, and of stderr, that the model sees of one call."""
    sampler: Literal["auto", "vllm", "transformers"] = setting("auto", may_change=True)
    """What generates; auto is vLLM on a GPU where it is installed, and else transformers."""
    sampler_batch: int = setting(96, above=0, may_change=True)
    """Episodes that generate at the same time, on each rank."""
    sampler_memory: float = setting(0.6, above=0, below=1, may_change=True)
    """The share of each GPU that vLLM takes while it samples."""

    sft_epochs: int = setting(1, above=0)
    """Passes over the trajectories."""
    sft_max_steps: int | None = setting(16, above=0)
    """Stop SFT after this many updates. Heavy SFT leaves RL nothing to explore. With your own
    --trajectories, there is by default no limit."""
    sft_batch: int = setting(8, above=0)
    """Trajectories per SFT update."""
    sft_lr: float = setting(1e-4, above=0)
    """Peak SFT learning rate: 10% warm-up, then cosine decay."""
    sft_max_tokens: int = setting(2048, above=0)
    """SFT leaves out longer trajectories."""

    steps: int = setting(16, at_least=0)
    """RL steps. Each is one rollout and --updates-per-step updates."""
    problems_per_step: int = setting(4, above=0)
    """Groups in a rollout (P)."""
    group_size: int = setting(8, at_least=2)
    """Episodes per problem (G)."""
    updates_per_step: int = setting(2, above=0)
    """Minibatches in a step, each for one update. The clip acts from the second on."""
    group_accuracy: tuple[float, float] | None = setting(None, at_least=0, at_most=1)
    """LOW HIGH: train only on groups whose accuracy is in this range, and sample others for the
    rest."""
    max_refills: int = setting(3, at_least=0, may_change=True)
    """With --group-accuracy, a step samples about this many more batches at most."""
    max_empty_steps: int = setting(5, above=0, may_change=True)
    """End the run when this many steps in a row have no group to train on."""
    max_age: int = setting(0, at_least=0)
    """Above 0, a step does not wait for slow episodes: they carry over, for up to this many
    steps."""
    temperature: float = setting(1.0, above=0)
    """Sampling temperature in RL."""
    advantage: Literal["grpo", "reinforce", "reinforce-baseline", "ppo"] = "grpo"
    """What a reward is compared with: see rl/ppo.py."""
    sequence_ratio: bool = False
    """One ratio and one loss term for each episode, not for each token."""
    lr: float = setting(2e-5, above=0)
    """RL learning rate, constant."""
    adam_betas: tuple[float, float] = setting((0.9, 0.999), at_least=0, below=1)
    """How slowly AdamW's two moments forget, in RL."""
    clip_low: float = setting(0.2, at_least=0, below=1)
    """How far below 1 the ratio may fall before it is clipped."""
    clip_high: float = setting(0.28, at_least=0)
    """How far above 1 the ratio may rise before it is clipped."""
    dual_clip: float | None = setting(10.0, above=1)
    """Cap on the ratio where the advantage is negative."""
    recompute_old_logprobs: bool = False
    """Take the ratio against the trainer's log-probs, not the sampler's. Costs a forward pass."""
    max_importance_weight: float = setting(2.0, at_least=1)
    """With --recompute-old-logprobs, the cap on a token's weight, trainer over sampler."""
    kl_coef: float = setting(0.0, at_least=0)
    """Weight of the KL to the model that RL started from. Above 0, a frozen copy is loaded."""
    gamma: float = setting(1.0, above=0, at_most=1)
    """PPO's discount for each token."""
    lam: float = setting(1.0, at_least=0, at_most=1)
    """PPO's lambda: 1 trusts the reward, 0 the critic."""
    critic_lr: float = setting(5e-5, above=0)
    """PPO's learning rate for the critic."""
    critic_warmup: int = setting(2, at_least=0)
    """In this many first steps, PPO trains the critic alone."""
    weight_decay: float = setting(0.01, at_least=0)
    """AdamW's, in both stages."""
    max_grad_norm: float = setting(1.0, above=0)
    """Gradient clipping, in both stages."""
    lora_rank: int | None = setting(None, above=0)
    """Freeze the model, and train a LoRA adapter of this rank, such as 16: far less memory. It
    makes the recipe's --lr and --sft-lr 20 times as high, unless you give them. --size gpu has
    it on, and None turns it off."""
    micro_batch_tokens: int = setting(640, above=0, may_change=True)
    """Tokens per forward pass. Changes memory and speed, not the gradient."""
    gradient_checkpointing: bool = setting(False, may_change=True)
    """Compute each layer again in the backward pass: a third more work, far less memory."""
    compile: bool = setting(False, may_change=True)
    """Run the update through torch.compile: a slow first pass, and faster ones after it on a
    GPU."""

    reward_function: str | None = None
    """FILE.py:NAME. NAME(problem, episode) grades in place of ours: True or False, or any number,
    where 1 or more counts as right."""
    reward_timeout: float = setting(60.0, above=0, may_change=True)
    """Seconds that --reward-function may take on one episode, which then counts as wrong."""
    wrong_reward: float = -1.0
    """The reward of a wrong answer. That of a right one is 1."""
    tool_bonus: float = setting(0.1, at_least=0)
    """Reward per call in a wrong episode. 0 turns that off."""
    tool_bonus_cap: float = setting(0.4, at_least=0)
    """The cap on an episode's tool bonus."""
    tool_bonus_when_right: bool = False
    """Give the bonus in right episodes too, as the paper's formula does."""
    overlong_buffer: int = setting(32, at_least=0)
    """The reward falls by up to 1 over this many last tokens of the budget. 0 turns that off."""
    mask_void: bool = False
    """Do not train on episodes that end with neither a call nor a boxed answer."""
    shuffle_rewards: bool = False
    """A control: shuffle the rewards within each group, so that there is nothing to learn."""

    eval_k: int = setting(1, above=0)
    """Episodes per held-out problem."""
    eval_limit: int | None = setting(None, above=0)
    """Use only the first problems of each held-out set."""
    base_eval_limit: int | None = setting(None, above=0, may_change=True)
    """Score the base model on only the first problems of each set. The demo's scores 0, so there
    this is 28, unless you change the model, the data, the prompt, the tools or the grader."""
    eval_temperature: float = setting(1.0, at_least=0)
    """The same at every stage. 0 is greedy."""
    eval_top_p: float = setting(1.0, above=0, at_most=1)
    """Nucleus sampling in evaluation; RL always samples from the whole distribution."""

    eval_every: int | None = setting(None, above=0, may_change=True)
    """Also evaluate every this many RL steps, into evals.jsonl."""
    keep_every: int | None = setting(None, above=0, may_change=True)
    """Also keep the model of every this many RL steps, as step-N/."""
    save_every: int | None = setting(8, above=0, may_change=True)
    """Write the checkpoint every this many SFT updates or RL steps. None: only on a stop."""
    accept_edits: bool = setting(False, may_change=True)
    """Resume although the file of --reward-function, --tools or --environment has been edited,
    or an older run's data is read differently today."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = setting((), may_change=True)
    """Also send the metrics to these."""
    collective_timeout: float = setting(7200.0, above=0, may_change=True)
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
            "tool_text": self.tool_text,
            "python": self.environment is None,
        }

    def phrase(self, question: str, domain: str = "math") -> str:
        """Put the instructions of --question-templates around a question."""
        templates = dict(entry.split("=", 1) for entry in self.question_templates)
        template = templates.get(domain, templates.get("math"))
        if template is None or "\\boxed" in question:
            return question
        return template.replace("{question}", question)

    def phrase_first_question(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Do the same in a trajectory that has no system message, and that ends in a box."""
        first, *rest = messages
        if first["role"] != "user" or "\\boxed" not in messages[-1]["content"]:
            return messages
        return [first | {"content": self.phrase(first["content"])}, *rest]

    @property
    def kl_in_loss(self) -> float:
        """The KL's weight in the loss. PPO and Reinforce++ take it from the reward instead."""
        return self.kl_coef if self.advantage == "grpo" else 0.0

    def __post_init__(self) -> None:
        check_settings(self)


_METHOD = (
    "Work through this problem step by step.\n\n{question}\n\nMake a plan first. If you have a "
    "tool, use it to calculate and to check, and stop calling it once you are sure."
)
_GRPO_TCR = Config(  # DemyAgent's settings, for 8 GPUs of 80 GB
    recipe="grpo-tcr",
    model="Qwen/Qwen3-4B-Instruct-2507",
    trajectories="Gen-Verse/Open-AgentRL-SFT-3K",
    problems="Gen-Verse/Open-AgentRL-30K",
    eval_problems=("Gen-Verse/Open-AgentRL-Eval:aime2024", "Gen-Verse/Open-AgentRL-Eval:aime2025"),
    call_format="hermes",
    system_prompt="",  # as in the paper, the instructions stand around the question
    no_tool_prompt="",
    question_templates=(
        f"math={_METHOD} Put the answer in \\boxed{{}}, without units.",
        f"science={_METHOD} Put the answer in \\boxed{{}}: a choice's capital letter, or a value.",
        f"code={_METHOD} End with the whole program in a python fence.",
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
    question_templates=(),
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
    "smoke": Config(recipe="smoke", **SIZES["smoke"]),
    "exercise": Config(recipe="exercise", **EXERCISE),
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

# The demo's base model scores 0, which two problems of each kind show as well as all 210 do.
_DEMO_BASE_PROBLEMS = 28
# Give one of these, and the base score may be worth measuring.
_SHAPES_BASE_SCORE = set(
    "model trajectories problems eval_problems hold_out tool tools call_format "
    "system_prompt plain_dialogue reply_start max_response_tokens eval_k eval_temperature "
    "reward_function question_templates tool_text environment".split()
)


def get_recipe(name: str = "demo", size: Size | None = None, **settings: Any) -> Config:
    """Return the `Config` that `--recipe NAME --size SIZE` gives, with `settings` as its flags.

        get_recipe("demyagent-4b", size="demo", steps=4, eval_problems=Path("test.jsonl"))

    A path does for a string, a list or a single string for a tuple, and a function for a tool. An
    unknown name, size or setting, or a value that its flag would not take, raises ValueError.
    """
    if not isinstance(name, str) or name not in RECIPES:
        raise ValueError(f"unknown recipe {name!r}. Choose from: {', '.join(RECIPES)}.")
    recipe = RECIPES[name]
    if size is not None:
        if not isinstance(size, str) or size not in SIZES:
            raise ValueError(f"unknown size {size!r}. Choose from: {', '.join(SIZES)}, or None.")
        recipe = Config(**scaled_down(asdict(recipe), size))
    if "tools" in settings:
        settings["tools"] = _tool_entries(settings["tools"])
    if callable(settings.get("environment")):
        settings["environment"] = tool_name(settings["environment"])
    types = Config.__annotations__
    changes = {name: checked_value(name, value, types) for name, value in settings.items()}
    return replace(recipe, **implied_settings(recipe, changes) | changes)


def _tool_entries(tools: Any) -> list[Any]:
    """Put a name in the place of each function, so that the settings can be saved."""
    items = tools if isinstance(tools, list | tuple) else [tools]
    return [tool_name(item) if callable(item) else item for item in items]


def implied_settings(recipe: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Return what follows from the settings that the user has `given`. A flag overrides it."""
    implied = own_run_limits(asdict(recipe), given)
    has_lora = bool(given.get("lora_rank"))
    has_only_samples = all(map(is_sample, recipe.eval_problems or ()))
    if "problems" in given and "eval_problems" not in given and has_only_samples:
        implied["hold_out"] = True
    if given.get("tools") or given.get("environment"):
        implied["call_format"] = "hermes"
    if given.get("environment"):  # a recipe's prompts and trajectories are about Python and boxes
        implied |= {"system_prompt": "", "question_templates": (), "trajectories": None}
    if "lora_rank" in given and has_lora != bool(recipe.lora_rank):
        # A new adapter needs about 20 times the learning rate of full fine-tuning.
        factor = 20 if has_lora else 1 / 20
        implied["lr"] = round(factor * recipe.lr, 12)
        implied["sft_lr"] = round(factor * recipe.sft_lr, 12)
    if recipe.recipe == "demo" and recipe.size != "gpu":
        is_unchanged = _SHAPES_BASE_SCORE.isdisjoint(given)
        implied["base_eval_limit"] = _DEMO_BASE_PROBLEMS if is_unchanged else None
    return implied
