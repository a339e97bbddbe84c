"""Every setting in one `Config`. A recipe is a value of it, and flags override that.

    python train.py --recipe grpo-tcr --size demo --steps 4    # from a shell
    cfg = get_recipe("grpo-tcr", size="demo", steps=4)         # the same, from Python

tyro turns each field of `Config` into a flag, and the docstring under it into that flag's help. To
add a setting, add a field. To give it bounds or tags, write `setting(3, at_least=0, budget=True)`.
settings/fields.py explains the tags, and settings/resolve.py says which value of a setting wins.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tyro.conf import Suppress

from nanotir.settings.checks import check_settings, checked_value
from nanotir.settings.fields import Settings, setting
from nanotir.settings.implied import lr_per_rms
from nanotir.settings.resolve import as_flags, at_size, resolve
from nanotir.settings.sizes import SAMPLES, SIZES, SMALL_BASE_MODEL, SMOKE, Size
from nanotir.user.loading import tool_name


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
    seed: int = setting(0, at_least=0, sampling=True)
    """Sets the order of the data and every sampled token."""
    deterministic: bool = False
    """Make episodes wait for each other at each turn. Slower; with the transformers sampler, a
    run on a CPU then repeats bit for bit."""
    dry_run: bool = setting(False, may_change=True)
    """Check the data and settings, show a prompt, the cost and the memory plan; train nothing."""
    card_gb: float | None = setting(None, above=0, may_change=True)
    """--dry-run says whether the run fits on a GPU of this many GB. By default, on this one."""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", sampling=True, scoring=True, scaled=True
    )
    """A Hugging Face model: a Hub id or a folder."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", sampling=True)
    """Compute precision; auto is bfloat16 where the hardware has it, and else float16 on a GPU
    and float32 on a CPU. Weights train in float32."""
    trajectories: str | None = setting(
        str(SAMPLES / "demo_trajectories.jsonl"), scoring=True, scaled=True
    )
    """The SFT data. None skips SFT."""
    problems: str | None = setting(str(SAMPLES / "demo_train.jsonl"), scoring=True, scaled=True)
    """The RL problems. None skips RL. If you give any data of your own, the demo's files are not
    used, unless you also give --recipe or --size. The demo's model keeps its trajectories."""
    eval_problems: tuple[str, ...] | None = setting(
        (str(SAMPLES / "test.jsonl"),), scoring=True, scaled=True
    )
    """One or more held-out sets. None skips evaluation."""

    hold_out: bool = setting(False, scoring=True)
    """Keep a tenth of --problems out of training, and score on that in place of the demo's test
    set. It is on if you give --problems and no --eval-problems, except in the papers' recipes."""
    columns: tuple[str, ...] = ()
    """For files in an unknown layout, as in: --columns question=Task answer=Result."""
    filter_k: int | None = setting(None, at_least=2)
    """Before RL, sample each problem this many times, and drop those always or never solved.
    If your reward is a score, drop those that always get the same score."""

    tool: bool = setting(True, prompt=True)
    """--no-tool: nothing is run, and the model must reason in text."""
    tools: tuple[str, ...] = setting((), sampling=True, scoring=True)
    """FILE.py:NAME ...: your own functions, which the model may call beside Python. They run
    outside the sandbox, and bring --call-format hermes with them."""
    environment: str | None = setting(None, sampling=True, scoring=True)
    """FILE.py:CLASS. Each episode gets an instance, whose methods are its tools in place of Python,
    and whose final state is graded. By default there is then no system prompt."""
    call_format: Literal["hermes", "fenced"] = setting("fenced", prompt=True, scaled=True)
    """How a call is written: JSON through the chat template, or a python fence."""
    system_prompt: str = setting(
        "Solve with Python. Put the answer in \\boxed{}.", prompt=True, scaled=True
    )
    """Comes before every question."""
    no_tool_prompt: str = setting(
        "Reason step by step. Put the answer in \\boxed{}.", prompt=True, scaled=True
    )
    """Takes its place with --no-tool."""
    question_templates: tuple[str, ...] = setting((), prompt=True, scaled=True)
    """DOMAIN=TEXT ...: instructions around each question, for which TEXT has {question}. That of
    math serves any other domain too. A question that asks for a \\boxed{} stays as it is."""
    tool_text: tuple[str, str] | None = setting(None, prompt=True)
    """Other words in which the hermes format describes Python: the tool, then its argument."""
    plain_dialogue: bool = setting(False, prompt=True, scaled=True)
    """Prompt in plain text, as suits a base model. One with no chat template always gets that."""
    reply_start: str = setting("", prompt=True, scaled=True)
    """Written for the model at the start of its reply, as in <think>."""
    max_prompt_tokens: int = setting(512, above=0, budget=True, scaled=True)
    """RL leaves out problems with longer prompts."""
    max_response_tokens: int = setting(224, above=0, budget=True, scaled=True)
    """An episode's length budget, tool output included. With your own model or data, the demo's
    becomes 1024."""
    max_calls: int = setting(3, at_least=0, budget=True, scaled=True)
    """An episode's call budget (N_max)."""
    budget_notice: str = setting("", prompt=True)
    """Tells the model that its calls are spent; it then finishes with nothing more run. Without a
    notice, one call too many ends the episode."""
    tool_timeout: float = setting(5.0, above=0, budget=True, scaled=True)
    """Seconds that one call may run."""
    max_tool_output: int = setting(256, above=0, budget=True, scaled=True)
    """Bytes of stdout, and of stderr, that the model sees of one call. With --tools or
    --environment, the default is 4096."""
    sampler: Literal["auto", "vllm", "transformers"] = setting("auto", may_change=True)
    """What generates; auto is vLLM on a GPU where it is installed, and else transformers."""
    sampler_batch: int = setting(96, above=0, may_change=True, scaled=True)
    """Episodes that generate at the same time, on each rank."""
    sampler_memory: float = setting(0.6, above=0, below=1, may_change=True, scaled=True)
    """The share of each GPU that vLLM takes while it samples."""

    sft_epochs: int = setting(1, above=0, scaled=True)
    """Passes over the trajectories."""
    sft_max_steps: int | None = setting(12, above=0, scaled=True)
    """Stop SFT after this many updates. Heavy SFT leaves RL nothing to explore. With your own
    --trajectories, there is by default no limit."""
    sft_batch: int = setting(8, above=0, scaled=True)
    """Trajectories per SFT update."""
    sft_lr: float = setting(1e-4, above=0, scaled=True)
    """Peak SFT learning rate: 10% warm-up, then cosine decay. With your own --model, the default
    follows the size of the model's weights, except in the papers' recipes."""
    sft_max_tokens: int = setting(2048, above=0, scaled=True)
    """SFT leaves out longer trajectories."""
    sft_hold_out: bool = False
    """Keep a few trajectories out of SFT, and print their loss before and after. It is on for your
    own --trajectories."""

    steps: int = setting(16, at_least=0, scaled=True)
    """RL steps. Each is one rollout and --updates-per-step updates."""
    problems_per_step: int = setting(16, above=0, scaled=True)
    """Groups in a rollout (P)."""
    group_size: int = setting(4, at_least=2, scaled=True)
    """Episodes per problem (G)."""
    updates_per_step: int = setting(2, above=0, scaled=True)
    """Minibatches in a step, each for one update. The clip acts from the second on."""
    group_accuracy: tuple[float, float] | None = setting(None, at_least=0, at_most=1)
    """LOW HIGH: train only on groups whose accuracy is in this range, and sample others for the
    rest. If your reward is a score, train on the groups whose scores differ."""
    max_refills: int = setting(3, at_least=0, may_change=True, scaled=True)
    """With --group-accuracy, a step samples about this many more batches at most."""
    max_empty_steps: int = setting(5, above=0, may_change=True)
    """End the run when this many steps in a row have no group to train on."""
    max_age: int = setting(0, at_least=0)
    """Above 0, a step does not wait for slow episodes: they carry over, for up to this many
    steps."""
    temperature: float = setting(1.0, above=0, sampling=True)
    """Sampling temperature in RL."""
    advantage: Literal["grpo", "reinforce", "reinforce-baseline", "ppo"] = "grpo"
    """What a reward is compared with: see variants/ppo.py."""
    sequence_ratio: bool = False
    """One ratio and one loss term for each episode, not for each token."""
    lr: float = setting(1e-5, above=0, scaled=True)
    """RL learning rate, constant. Like --sft-lr, it follows your own --model by default."""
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
    critic_lr: float = setting(5e-5, above=0, scaled=True)
    """PPO's learning rate for the critic."""
    critic_warmup: int = setting(2, at_least=0, scaled=True)
    """In this many first steps, PPO trains the critic alone."""
    weight_decay: float = setting(0.01, at_least=0)
    """AdamW's, in both stages."""
    max_grad_norm: float = setting(1.0, above=0)
    """Gradient clipping, in both stages."""
    lora_rank: int | None = setting(None, above=0, scaled=True)
    """Freeze the model, and train a LoRA adapter of this rank, such as 16: far less memory. It
    makes the recipe's --lr and --sft-lr 20 times as high, unless you give them. --size gpu has
    it on, and None turns it off."""
    micro_batch_tokens: int = setting(640, above=0, may_change=True, scaled=True)
    """Tokens per forward pass. Changes memory and speed, not the gradient."""
    gradient_checkpointing: bool = setting(False, may_change=True, scaled=True)
    """Compute each layer again in the backward pass: a third more work, far less memory."""
    compile: bool = setting(False, may_change=True, scaled=True)
    """Run the update through torch.compile: a slow first pass, and faster ones after it on a
    GPU."""

    reward_function: str | None = setting(None, sampling=True, scoring=True)
    """FILE.py:NAME. NAME(problem, episode) grades in place of ours: True or False, or any number,
    where 1 or more counts as right."""
    reward_timeout: float = setting(60.0, above=0, may_change=True)
    """Seconds that your reward or `reset` may take on one episode. RL leaves out a slower one."""
    wrong_reward: float = -1.0
    """The reward of a wrong answer. That of a right one is 1."""
    tool_bonus: float = setting(0.1, at_least=0)
    """Reward per call in a wrong episode. 0 turns that off."""
    tool_bonus_cap: float = setting(0.4, at_least=0)
    """The cap on an episode's tool bonus."""
    tool_bonus_when_right: bool = False
    """Give the bonus in right episodes too, as the paper's formula does."""
    overlong_buffer: int = setting(32, at_least=0, budget=True, scaled=True)
    """The reward falls by up to 1 over this many last tokens of the budget. 0 turns that off."""
    mask_void: bool = False
    """Do not train on episodes that end with neither a call nor a boxed answer."""
    shuffle_rewards: bool = False
    """A control: shuffle the rewards within each group, so that there is nothing to learn."""

    eval_k: int = setting(1, above=0, scoring=True, scaled=True)
    """Episodes per held-out problem."""
    eval_limit: int | None = setting(None, above=0, scaled=True)
    """Use only the first problems of each held-out set."""
    base_eval_limit: int | None = setting(None, above=0, may_change=True)
    """Score the base model on only the first problems of each set. The demo's scores 0, so there
    this is 28, unless you change the model, the data, the prompt, the tools or the grader."""
    eval_temperature: float = setting(1.0, at_least=0, scoring=True)
    """The same at every stage. 0 is greedy."""
    eval_top_p: float = setting(1.0, above=0, at_most=1, scaled=True)
    """Nucleus sampling in evaluation; RL always samples from the whole distribution."""

    eval_every: int | None = setting(None, above=0, may_change=True, scaled=True)
    """Also evaluate every this many RL steps, into evals.jsonl."""
    keep_every: int | None = setting(None, above=0, may_change=True)
    """Also keep the model of every this many RL steps, as step-N/."""
    save_every: int | None = setting(8, above=0, may_change=True, scaled=True)
    """Write the checkpoint every this many SFT updates or RL steps."""
    save_minutes: float | None = setting(None, above=0, may_change=True, scaled=True)
    """Write the checkpoint often enough that a kill loses at most about this many minutes. If this
    and --save-every are both None, only a stop writes it."""
    accept_edits: bool = setting(False, may_change=True)
    """Resume although the file of --reward-function, --tools or --environment has been edited,
    or an older run's data is read differently today."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = setting((), may_change=True)
    """Also send the metrics to these."""
    collective_timeout: float = setting(7200.0, above=0, may_change=True)
    """Seconds that a rank waits for the slowest one."""

    given: Suppress[tuple[str, ...]] = field(default=(), compare=False, repr=False)
    """Not a flag: the names of the settings that the user gave. All the others are defaults."""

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
        """Phrase the question of a trajectory that has no system message and ends in a box."""
        first, *rest = messages
        if first["role"] != "user" or "\\boxed" not in messages[-1]["content"]:
            return messages
        return [first | {"content": self.phrase(first["content"])}, *rest]

    @property
    def has_token_advantages(self) -> bool:
        """Whether each token gets an advantage of its own, as in Reinforce++ and PPO."""
        return self.advantage in ("reinforce", "reinforce-baseline", "ppo")

    @property
    def kl_in_loss(self) -> float:
        """The KL's weight in the loss. Reinforce++ and PPO put the KL in the reward instead."""
        return 0.0 if self.has_token_advantages else self.kl_coef

    @property
    def saves_regularly(self) -> bool:
        """Whether the run writes checkpoints as it goes, and not only when it is stopped."""
        return self.save_every is not None or self.save_minutes is not None

    def __post_init__(self) -> None:
        check_settings(self)


# The defaults of `Config` are the demo's, and are tuned for it. So every other recipe states its
# own values, and takes from the defaults only what is switched off. This is GRPO-TCR's algorithm.
_ALGORITHM: Settings = {
    "temperature": 1.0,
    "advantage": "grpo",
    "adam_betas": (0.9, 0.999),
    "clip_low": 0.2,
    "clip_high": 0.28,
    "dual_clip": 10.0,
    "max_importance_weight": 2.0,
    "gamma": 1.0,
    "lam": 1.0,
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
    "wrong_reward": -1.0,
    "tool_bonus": 0.1,
    "tool_bonus_cap": 0.4,
    "eval_temperature": 1.0,
}
_METHOD = (
    "Work through this problem step by step.\n\n{question}\n\nMake a plan first. If you have a "
    "tool, use it to calculate and to check, and stop calling it once you are sure."
)
_GRPO_TCR = Config(  # DemyAgent's settings, for 8 GPUs of 80 GB
    **_ALGORITHM,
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
    max_tool_output=256,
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
    max_refills=3,
    lr=1e-6,
    critic_lr=5e-5,
    critic_warmup=2,
    recompute_old_logprobs=True,
    micro_batch_tokens=8192,
    gradient_checkpointing=True,
    compile=True,
    eval_k=32,
    eval_top_p=0.6,
    eval_every=50,  # an evaluation samples as many episodes as two steps do
    save_every=None,  # an SFT update takes seconds and an RL step many minutes, so go by the clock
    save_minutes=60.0,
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
_EXERCISE = replace(  # for docs/exercises.md: no SFT and no checkpoint, so it is quick and small
    Config(**_ALGORITHM, **SMALL_BASE_MODEL),
    recipe="exercise",
    steps=6,
    updates_per_step=2,
    eval_limit=48,
    save_every=None,
)
RECIPES = {
    "demo": Config(),
    "smoke": Config(recipe="smoke", **_ALGORITHM, **SMOKE),
    "exercise": _EXERCISE,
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


def get_recipe(name: str = "demo", size: Size | None = None, **settings: Any) -> Config:
    """Return the `Config` that `--recipe NAME --size SIZE` gives, with `settings` as its flags.

        get_recipe("demyagent-4b", size="demo", steps=4, eval_problems=Path("test.jsonl"))

    A path does for a string, a list or a single string for a tuple, and a function for a tool. An
    unknown name, size or setting, or a value that its flag would not take, raises ValueError.
    """
    if not isinstance(name, str) or name not in RECIPES:
        raise ValueError(f"unknown recipe {name!r}. Choose from: {', '.join(RECIPES)}.")
    if size is not None and size not in SIZES:
        raise ValueError(f"unknown size {size!r}. Choose from: {', '.join(SIZES)}, or None.")
    if "recipe" in settings:
        raise ValueError("give the recipe as the first argument, as in get_recipe('grpo-tcr').")
    if "tools" in settings:
        settings["tools"] = _tool_entries(settings["tools"])
    if callable(settings.get("environment")):
        settings["environment"] = tool_name(settings["environment"])
    if size is not None:
        settings["size"] = size
    given = {key: checked_value(key, value, Config) for key, value in settings.items()}
    return resolve(RECIPES[name], given)


def _tool_entries(tools: Any) -> list[Any]:
    """Put a name in the place of each function, so that the settings can be saved."""
    items = tools if isinstance(tools, list | tuple) else [tools]
    return [tool_name(item) if callable(item) else item for item in items]


def resolve_again(
    cfg: Config,
    problems: Sequence[Any] = (),
    resumed: Settings | None = None,
    weight_rms: float | None = None,
    of_model: Settings | None = None,
) -> Config:
    """Resolve `cfg` once more, with what is known only after the user's files have been read."""
    recipe = RECIPES.get(cfg.recipe, RECIPES["demo"])
    given = as_flags(cfg, recipe)
    return resolve(
        recipe, given, of_model=of_model, problems=problems, resumed=resumed, weight_rms=weight_rms
    )


def lr_rule(cfg: Config) -> dict[str, float]:
    """Return each learning rate that follows the model, as a multiple of its weights' RMS."""
    recipe = RECIPES.get(cfg.recipe, RECIPES["demo"])
    return lr_per_rms(at_size(recipe, cfg.size), as_flags(cfg, recipe))
