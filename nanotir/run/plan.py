"""What a run is about to do: its learning rates, its stages, and how much data each will see."""

import math
from collections.abc import Sequence

from transformers import AutoModelForCausalLM

from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.model_checks import naming_damaged_weights
from nanotir.packing import Row
from nanotir.recipes import Config
from nanotir.run.sft_progress import split_examples
from nanotir.settings.fields import flag_name

_RMS_STRIDE = 101  # reading only every so many rows of a matrix keeps a large model quick
_TOKENS_TO_THINK = 4096  # a thinking model seldom gets to its answer in fewer


def weight_rms(cfg: Config) -> float | None:
    """Return the root mean square of the weights in the model's layers.

    A dry run downloads no weights, and gets None if they are not here.
    """
    try:
        with naming_damaged_weights(cfg.model):
            model = AutoModelForCausalLM.from_pretrained(
                cfg.model, dtype="auto", local_files_only=cfg.dry_run, use_kernels=False
            )
    except OSError:
        if cfg.dry_run:
            return None
        raise
    # Embeddings and norms are left out. They have scales of their own, which differ by family.
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    matrices = [one for one in model.parameters() if one.ndim > 1 and one not in embeddings]
    squares = 0.0
    for matrix in matrices:
        sample = matrix.detach().flatten(end_dim=-2)[::_RMS_STRIDE]
        squares += sample.float().square().mean().item() * matrix.numel()
    rms = math.sqrt(squares / sum(matrix.numel() for matrix in matrices))
    if not math.isfinite(rms):
        raise ValueError(f"the weights in {cfg.model} are damaged: not finite. Restore them.")
    return rms


def has_default_budget(cfg: Config) -> bool:
    """Say whether nobody chose the length of an episode, by its flag or by a smoke test."""
    return "max_response_tokens" not in cfg.given and "smoke" not in (cfg.recipe, cfg.size)


def check_room_to_think(chat: Chat, cfg: Config) -> None:
    """Refuse a default budget in which a thinking model would be cut off in every episode."""
    if chat.thinks and has_default_budget(cfg) and cfg.max_response_tokens < _TOKENS_TO_THINK:
        raise ValueError(
            f"{cfg.model} thinks before it answers, and the default of {cfg.max_response_tokens} "
            "tokens would cut its episodes off. Pass a budget, as in --max-response-tokens 8192 "
            "--overlong-buffer 2048."
        )


def describe_sft(examples: Sequence[Row], cfg: Config, lr_rule: dict[str, float]) -> str:
    """Describe the SFT stage. `lr_rule` has the learning rates that are not known yet."""
    if not examples:
        return "SFT is skipped, since there are no --trajectories."
    trained, held_out = split_examples(list(examples), cfg)
    seen = len(trained)
    if cfg.sft_max_steps:
        seen = min(seen, cfg.sft_max_steps * cfg.sft_batch)
    line = f"SFT sees {_share(seen, len(trained))} trajectories of {cfg.trajectories}"
    if held_out:
        line += f", and holds out {len(held_out)} more"
    flags = _as_flags(cfg, lr_rule, "sft_epochs", "sft_max_steps", "sft_batch", "sft_lr")
    return f"{line}.\n    {flags}"


def describe_rl(problems: Sequence[Problem], cfg: Config, lr_rule: dict[str, float]) -> str:
    """Describe the RL stage. A filter may pass over some of the problems that are counted here."""
    if not problems:
        return "RL is skipped, since there are no --problems."
    seen = min(len(problems), cfg.steps * cfg.problems_per_step)
    line = f"RL sees {_share(seen, len(problems))} problems of {cfg.problems}."
    if seen < len(problems):
        line += f" To see all, pass --steps {math.ceil(len(problems) / cfg.problems_per_step)}."
    flags = _as_flags(cfg, lr_rule, "steps", "problems_per_step", "group_size", "lr")
    return f"{line}\n    {flags}"


def describe_episodes(eval_sets: dict[str, list[Problem]], cfg: Config) -> str:
    """Describe what the run is scored on, and the budgets of an episode."""
    line = "Evaluation is skipped, since there are no --eval-problems."
    if eval_sets:
        line = f"Scores are on {', '.join(eval_sets)}."
    if eval_sets and cfg.problems and cfg.eval_every and cfg.eval_every <= cfg.steps:
        evaluated = cfg.steps // cfg.eval_every * evaluation_episodes(eval_sets, cfg)
        extra = evaluated / (cfg.steps * cfg.problems_per_step * cfg.group_size)
        line += f"\n--eval-every {cfg.eval_every} adds {extra:.1%} to the episodes that RL samples."
    budgets = ("max_prompt_tokens", "max_response_tokens", "max_calls", "max_tool_output")
    return f"{line}\nAn episode has these budgets:\n    {_as_flags(cfg, {}, *budgets)}"


def evaluation_episodes(eval_sets: dict[str, list[Problem]], cfg: Config) -> int:
    """Return how many episodes one evaluation samples."""
    return cfg.eval_k * sum(len(problems[: cfg.eval_limit]) for problems in eval_sets.values())


def _share(part: int, whole: int) -> str:
    return f"{part:,} of the {whole:,} ({100 * part / whole:.3g}%)"


def _as_flags(cfg: Config, lr_rule: dict[str, float], *names: str) -> str:
    """Write settings as flags, wherever each value has come from."""
    words = []
    for name in names:
        value = getattr(cfg, name)
        if name in lr_rule:
            value = f"({lr_rule[name]:g} times the RMS of the model's weights)"
        words.append(f"{flag_name(name)} {value}")
    return " ".join(words)
