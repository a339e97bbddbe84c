"""dry_run.py: what `train.py --dry-run` shows, in place of training.

The memory plan is worked out from the model's config; no weights are loaded. It counts tensors
only, so the verdict leaves a tenth of the card for CUDA itself and for gaps between allocations.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from agent import choose_sampler, episode_tokens
from chat import Chat
from data import Problem
from graders.answers import is_readable
from policy import LOGITS_CHUNK
from ranks import RANKS, best_device, compute_dtype, own_cores
from recipes import Config, flag_name
from sandbox import Sandbox
from vllm_sampler import cache_bytes_per_token, why_not_vllm

_SAMPLE = 200  # the most problems of a set whose answers are checked, or whose prompts are measured
_GOLDS_SHOWN = 3
_LIBRARIES = ["numpy", "scipy", "sympy", "mpmath", "networkx", "pandas", "matplotlib", "sklearn"]
_IMPORT_SECONDS = 60
_FLOAT32 = 4  # bytes
_LOGIT_BYTES = 16  # a logit, with the copies that a softmax and its gradient make of it
_GIB = 2**30
_USABLE = 0.9  # the share of a card that tensors may take
_VLLM_WORK_SPACE = _GIB  # a guess at its activations and CUDA graphs
_PYTHON = _GIB  # the interpreter, with torch and the other libraries
_ALWAYS = "= at all times"
_TRAINING = "= while training"
_SAMPLING = "= while sampling"


@dataclass(frozen=True)
class _Workload:
    """What the memory of a run depends on, apart from its settings. Lengths are in tokens."""

    model: Any  # with shapes, but no weights
    dtype: torch.dtype
    sampler: str
    longest_prompt: int
    mean_prompt: int
    example_lengths: Sequence[int] = ()  # SFT's


def dry_run(
    cfg: Config,
    chat: Chat,
    problems: list[Problem],
    held_out: list[Problem],
    examples: Sequence[tuple[list[int], list[int]]],
    set_sizes: Sequence[int] | None = None,  # if `held_out` is several sets, the size of each
) -> None:
    """Print one prompt, checks of the gold answers and the sandbox, the cost, and the memory."""
    # These two also refuse what the real run would refuse.
    longest_episode = episode_tokens(cfg, chat, held_out)
    sampler_here = choose_sampler(cfg)
    gpu_would_use_vllm = cfg.sampler == "auto" and why_not_vllm(cfg.model) is None

    prompt = chat.decode(chat.prompt(problems[0].question))
    print(f"\nOne prompt:\n\n{prompt}\n")
    _check_gold("RL", problems)
    _check_gold("held-out", held_out)
    _check_imports(_LIBRARIES)

    example_lengths = [len(tokens) for tokens, _mask in examples]
    _print_cost(cfg, len(problems), set_sizes or [len(held_out)], example_lengths)

    workload = _Workload(  # on a GPU, even where there is none
        model=_without_weights(AutoConfig.from_pretrained(cfg.model).get_text_config()),
        dtype=_planned_dtype(cfg.dtype),
        sampler="vllm" if gpu_would_use_vllm else sampler_here,
        longest_prompt=longest_episode - cfg.max_response_tokens,
        mean_prompt=round(fmean(len(chat.prompt(one.question)) for one in _sample(problems))),
        example_lengths=example_lengths,
    )
    _print_memory_plans(workload, cfg)
    if best_device() == "cpu" and sampler_here == "transformers" and RANKS == 1:
        workload_here = replace(workload, dtype=compute_dtype(cfg.dtype), sampler=sampler_here)
        _print_cpu_plan(workload_here, cfg)
    _print_verdict(workload, cfg)
    print("\nNothing was trained or written.")


def _sample(items: list[Any]) -> list[Any]:
    """Return a few of the items, in their order. They are the same each time."""
    chosen = random.Random(0).sample(range(len(items)), min(len(items), _SAMPLE))
    return [items[index] for index in sorted(chosen)]


def _check_gold(name: str, problems: list[Problem]) -> None:
    """Print how many gold answers the grader can read, and the first that it cannot."""
    answers = [problem.answer for problem in problems if problem.tests is None]
    if not answers:
        return
    sample = _sample(answers)
    unreadable = [gold for gold in sample if not is_readable(gold)]
    readable_count = len(sample) - len(unreadable)
    print(f"Gold {name} answers that the grader can read: {readable_count} of {len(sample)}")
    for gold in unreadable[:_GOLDS_SHOWN]:
        print(f"    unreadable: {gold!r:.80}")


def _check_imports(libraries: list[str]) -> None:
    """Import each library in the sandbox, and print which of them a model's code can use."""
    with Sandbox(own_cores(), _IMPORT_SECONDS) as sandbox:
        # The name goes by stdin: in the code, it would start a server that loads much more.
        calls = {name: sandbox.submit("__import__(input())", stdin=name) for name in libraries}
        working = [name for name, call in calls.items() if call.result().ok]
    missing = [name for name in libraries if name not in working]
    print("Code in the sandbox can import:", ", ".join(["the standard library", *working]))
    if missing:
        print("It cannot import:", ", ".join(missing))


# The cost.


def _print_cost(
    cfg: Config, problem_count: int, set_sizes: Sequence[int], example_lengths: Sequence[int]
) -> None:
    """Print the episodes that each stage samples, and the most tokens that they can take."""
    episodes = _episodes(cfg, problem_count, set_sizes, has_sft=bool(example_lengths))
    episodes["= in all"] = sum(episodes.values())
    print("\n" + "To sample".ljust(44) + "episodes".rjust(14) + "tokens, at most".rjust(20))
    for stage, count in episodes.items():
        if count:
            print(f"{stage:44}{count:14,}{count * cfg.max_response_tokens:20,}")

    if example_lengths:
        seen = cfg.sft_epochs * len(example_lengths)
        if cfg.sft_max_steps is not None:
            seen = min(seen, cfg.sft_max_steps * cfg.sft_batch)
        tokens = round(seen * fmean(example_lengths))
        print(f"SFT trains on about {seen:,} trajectories, or {tokens:,} tokens.")


def _episodes(
    cfg: Config, problem_count: int, set_sizes: Sequence[int], has_sft: bool
) -> dict[str, int]:
    """Count the episodes of a whole run, by what they are for."""

    def evaluation(limit: int | None) -> int:
        limits = [one for one in (limit, cfg.eval_limit) if one is not None]
        return cfg.eval_k * sum(min([size, *limits]) for size in set_sizes)

    later_evaluations = 2 if has_sft else 1
    if cfg.eval_every:
        later_evaluations += cfg.steps // cfg.eval_every
    in_rl = cfg.steps * cfg.problems_per_step * cfg.group_size
    return {
        "evaluation": evaluation(cfg.base_eval_limit) + later_evaluations * evaluation(None),
        "--filter-k": (cfg.filter_k or 0) * problem_count,
        "RL": in_rl,
        "refills for --group-accuracy, up to about": (
            cfg.max_refills * in_rl if cfg.group_accuracy else 0
        ),
    }


# The verdict.


def _print_verdict(workload: _Workload, cfg: Config) -> None:
    """Say whether the run fits on the card, and if not, which flags would make it fit."""
    if cfg.card_gb is not None:
        name, card = f"a card of {cfg.card_gb:g} GB", cfg.card_gb * 1e9
    elif best_device() == "cuda":
        properties = torch.cuda.get_device_properties()
        name, card = properties.name, properties.total_memory
    else:
        print("\nFor a verdict, name a card by its size, as in --card-gb 16.")
        return

    print(f"\nVerdict for {name}, where tensors may take {_USABLE * card / _GIB:.1f} GiB:")
    for ranks in _rank_counts(cfg):
        gpus = "1 GPU" if ranks == 1 else f"{ranks} GPUs"
        if _fits(workload, cfg, ranks, card):
            peak = _peak(workload, cfg, ranks, card) / _GIB
            print(f"On {gpus} it fits, with a peak of {peak:.1f} GiB.")
            continue
        smaller = _settings_that_fit(workload, cfg, ranks, card)
        if smaller is None:
            print(f"On {gpus} it does not fit, whatever the flags. Take a smaller --model.")
            continue
        peak = _peak(workload, smaller, ranks, card) / _GIB
        print(f"On {gpus} it does not fit. With these flags it would, at {peak:.1f} GiB:")
        print("    " + _flags_between(cfg, smaller))


def _peak(workload: _Workload, cfg: Config, ranks: int, card: float) -> float:
    """Return the most bytes that the run holds at one time, on a card of `card` bytes."""
    plan = _memory_plan(workload, cfg, ranks)
    sampling = plan[_SAMPLING]
    if workload.sampler == "vllm":  # it takes its whole share, whatever it needs
        sampling += cfg.sampler_memory * card - sum(_sampler_items(workload, cfg, ranks).values())
    return max(plan[_TRAINING], sampling)


def _fits(workload: _Workload, cfg: Config, ranks: int, card: float) -> bool:
    if workload.sampler == "vllm":
        needed = sum(_sampler_items(workload, cfg, ranks).values())
        if cfg.sampler_memory * card < needed:
            return False
    return _peak(workload, cfg, ranks, card) <= _USABLE * card


def _settings_that_fit(workload: _Workload, cfg: Config, ranks: int, card: float) -> Config | None:
    """Return the settings nearest to `cfg` that fit, or None if even the most frugal do not."""

    def fitting(changes: dict[str, Any]) -> Config | None:
        buffer = cfg.overlong_buffer * changes["max_response_tokens"] // cfg.max_response_tokens
        # vLLM's share can be too small as well as too large. The larger, the fewer episodes wait.
        for share in (cfg.sampler_memory, *(percent / 100 for percent in range(85, 0, -5))):
            changed = replace(cfg, **changes, overlong_buffer=buffer, sampler_memory=share)
            if _fits(workload, changed, ranks, card):
                return changed
        return None

    # Each list runs from the present value to the most frugal. The first three settings change
    # what is learnt, and the others only the speed.
    shortest_example = min(workload.example_lengths, default=cfg.sft_max_tokens)
    may_add_lora = ranks == 1 and not cfg.lora_rank
    choices: dict[str, list[Any]] = {
        "max_response_tokens": _halves(cfg.max_response_tokens, least=256),
        "sft_max_tokens": _halves(cfg.sft_max_tokens, least=shortest_example),
        "lora_rank": [None, 16] if may_add_lora else [cfg.lora_rank],
        "sampler_batch": _halves(cfg.sampler_batch, least=4),
        "micro_batch_tokens": _halves(cfg.micro_batch_tokens, least=256),
        "gradient_checkpointing": [cfg.gradient_checkpointing, True],
    }
    # Start with every saving, and then undo each as far as there is room, in the order above.
    chosen = {name: values[-1] for name, values in choices.items()}
    if fitting(chosen) is None:
        return None
    for name, values in choices.items():
        chosen[name] = next(value for value in values if fitting(chosen | {name: value}))
    return fitting(chosen)


def _halves(value: int, least: int) -> list[int]:
    """Return the value, its half, the half of that, and so on down to `least`."""
    values = [value]
    while values[-1] // 2 >= least:
        values.append(values[-1] // 2)
    return values


def _flags_between(cfg: Config, changed: Config) -> str:
    """Return the flags that turn `cfg` into `changed`."""
    flags = []
    for name, value in asdict(changed).items():
        if value != getattr(cfg, name):
            flags.append(flag_name(name) if value is True else f"{flag_name(name)} {value}")
    return " ".join(flags)


# The memory plan.


def _without_weights(config: Any) -> Any:
    with torch.device("meta"):  # the tensors get shapes, but no memory
        return AutoModelForCausalLM.from_config(config)


def _planned_dtype(name: str) -> torch.dtype:
    """Return the dtype that a run on a GPU would compute in."""
    if name == "auto" and best_device() != "cuda":
        print(
            "\nThere is no GPU to ask, so the plan takes --dtype auto for bfloat16, as on an A100. "
            "On a V100 or T4 it means float16, which takes the same memory."
        )
        return torch.bfloat16
    return compute_dtype(name)


def _rank_counts(cfg: Config) -> list[int]:
    """Return the numbers of GPUs to plan for: 1, 8, and as many as this run has."""
    return [1] if cfg.lora_rank else sorted({1, 8, RANKS})


def _print_memory_plans(workload: _Workload, cfg: Config) -> None:
    """Print a table with a column for each number of GPUs."""
    dtype_name = str(workload.dtype).removeprefix("torch.")
    header = f"GiB on each GPU, in {dtype_name}".ljust(62)
    plans = []
    for ranks in _rank_counts(cfg):
        header += f"{ranks} GPU".rjust(8)
        plans.append(_memory_plan(workload, cfg, ranks))

    print("\n" + header)
    for item in plans[0]:
        cells = [f"{plan[item] / _GIB:8.1f}" for plan in plans]
        print(item.ljust(62) + "".join(cells))

    if workload.sampler == "vllm":
        print(
            f"\nThat is the least for sampling. vLLM takes {cfg.sampler_memory:.0%} of the GPU "
            "(--sampler-memory), and fills the rest\nof its share with KV cache. The more that "
            "holds, the fewer episodes have to wait."
        )
    else:
        print("\nThe built-in sampler keeps its weights while training. vLLM would free them.")


def _print_cpu_plan(workload: _Workload, cfg: Config) -> None:
    """Print the peaks of a run on this CPU, whose one memory also holds what a card would not."""
    dtype_name = str(workload.dtype).removeprefix("torch.")
    print(f"\nGiB on this CPU, in {dtype_name}, with {_PYTHON / _GIB:g} for Python itself")
    for phase, size in _cpu_plan(workload, cfg).items():
        print(f"{phase:62}{size / _GIB:8.1f}")


def _cpu_plan(workload: _Workload, cfg: Config) -> dict[str, float]:
    """Return the bytes that one process with no GPU holds in each phase."""
    plan = _memory_plan(workload, cfg, ranks=1)
    merged_copy = plan["frozen weights"] if cfg.lora_rank else 0  # others save what they hold
    return {
        "while training": _PYTHON + plan[_TRAINING],
        "while sampling": _PYTHON + plan[_SAMPLING],
        "while saving the model": _PYTHON + plan[_ALWAYS] + merged_copy,
    }


def _memory_plan(workload: _Workload, cfg: Config, ranks: int) -> dict[str, float]:
    """Return the bytes that each item takes on one GPU, with the sums among them."""
    model, dtype_bytes = workload.model, workload.dtype.itemsize
    parameters = model.num_parameters()
    shard = _FLOAT32 * parameters / ranks  # one rank's slice of one float32 copy of the model
    has_critic = cfg.advantage == "ppo"

    always = {
        "weights, float32": shard,
        "optimizer": 2 * shard,  # AdamW keeps two averages for each weight
        "frozen model for the KL term": shard if cfg.kl_coef else 0,
    }
    trained = shard
    layers_in_use = _layers_in_use(model, dtype_bytes, ranks)
    if cfg.lora_rank:
        trained = _FLOAT32 * _adapter_parameters(model, cfg.lora_rank)
        always = {
            "frozen weights": dtype_bytes * parameters,
            "adapter, with its optimizer": 3 * trained,
        }
        layers_in_use = layers_in_use if has_critic else 0  # frozen weights need no cast
    if has_critic:
        always["critic, with its optimizer"] = 3 * shard

    sampling = _sampler_items(workload, cfg, ranks)
    if workload.sampler != "vllm":  # vLLM gives all its memory back while the model trains
        always["sampler's weights"] = sampling.pop("sampler's weights")

    kept_examples = [length for length in workload.example_lengths if length <= cfg.sft_max_tokens]
    longest_episode = workload.longest_prompt + cfg.max_response_tokens
    longest_row = max(longest_episode, cfg.micro_batch_tokens, *kept_examples)
    activations = _activations(model.config, cfg, dtype_bytes, longest_row)
    logits = _LOGIT_BYTES * LOGITS_CHUNK * model.config.vocab_size
    training = {
        "gradients": trained + shard if has_critic else trained,
        "layers in use": layers_in_use,
        f"activations, {longest_row} tokens": activations,
        f"logits, {LOGITS_CHUNK} tokens at a time": logits,
    }
    return {
        **always,
        _ALWAYS: sum(always.values()),
        **training,
        _TRAINING: sum(always.values()) + sum(training.values()),
        **sampling,
        _SAMPLING: sum(always.values()) + sum(sampling.values()),
    }


def _sampler_items(workload: _Workload, cfg: Config, ranks: int) -> dict[str, float]:
    """Return the bytes that the sampler needs while it samples."""
    config = workload.model.config
    token_bytes = cache_bytes_per_token(config, workload.dtype)
    weights = workload.dtype.itemsize * workload.model.num_parameters()
    if workload.sampler == "vllm":  # it makes episodes wait if its cache is full
        longest_episode = workload.longest_prompt + cfg.max_response_tokens
        return {
            "sampler's weights": weights,
            f"KV cache, one episode of {longest_episode} tokens": token_bytes * longest_episode,
            "sampler's work space": _VLLM_WORK_SPACE,
        }

    at_once = cfg.sampler_batch
    if not (cfg.eval_problems or cfg.hold_out or cfg.filter_k):  # only RL's steps are sampled
        at_once = min(at_once, math.ceil(cfg.problems_per_step / ranks) * cfg.group_size)
    tokens = workload.mean_prompt + cfg.max_response_tokens
    return {
        "sampler's weights": weights,
        f"KV cache, a batch of episodes of {tokens} tokens": token_bytes * tokens * at_once,
        "sampler's logits": _LOGIT_BYTES * at_once * config.vocab_size,
    }


def _adapter_parameters(model: Any, rank: int) -> int:
    """Count LoRA's parameters: rank * (inputs + outputs) for each matrix in the layers."""
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    matrices = [weight for weight in set(model.parameters()) - embeddings if weight.dim() == 2]
    return sum(rank * sum(matrix.shape) for matrix in matrices)


def _layers_in_use(model: Any, dtype_bytes: int, ranks: int) -> float:
    """Return the bytes of the working copies that are made of the weights, to compute with."""
    parameters = model.num_parameters()
    if ranks == 1:  # it has no slices to gather, but casts every weight
        return dtype_bytes * parameters if dtype_bytes < _FLOAT32 else 0

    in_layers = model.num_parameters(exclude_embeddings=True)
    if not model.config.tie_word_embeddings:
        in_layers -= model.get_output_embeddings().weight.numel()
    in_embeddings = parameters - in_layers
    in_one_layer = in_layers / model.config.num_hidden_layers
    # FSDP holds the embeddings and two layers whole, with their gradient and its float32 copy.
    return (in_embeddings + 2 * in_one_layer) * (2 * dtype_bytes + _FLOAT32)


def _activations(config: Any, cfg: Config, dtype_bytes: int, tokens: int) -> float:
    """Return the bytes that a forward pass over `tokens` keeps for the backward pass."""
    layers = config.num_hidden_layers
    hidden = config.hidden_size
    head_size = getattr(config, "head_dim", None)
    queries = config.num_attention_heads * head_size if head_size else hidden
    mlp = getattr(config, "intermediate_size", None) or 4 * hidden

    # Norms work in float32: two on the hidden state, and in Qwen3 on queries and keys too.
    in_norms = _FLOAT32 * (4 * hidden + 2 * queries)
    in_the_rest = dtype_bytes * (5 * hidden + 6 * queries + 4 * mlp)
    in_one_layer = in_norms + in_the_rest  # for one token
    if cfg.gradient_checkpointing:  # each layer's input, and one layer's insides with gradients
        return tokens * (_FLOAT32 * hidden * layers + 2 * in_one_layer)
    return tokens * in_one_layer * layers
