"""What `train.py --dry-run` shows, in place of training."""

import random
import re
from collections import Counter
from statistics import fmean
from typing import Any

from transformers import AutoConfig

from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.graders import is_readable
from nanotir.hardware import RANKS_HERE, cores_per_rank
from nanotir.model_checks import without_weights
from nanotir.packing import Row
from nanotir.policy.scorer import check_compiler
from nanotir.recipes import Config
from nanotir.rl.agent import choose_sampler, episode_tokens
from nanotir.run.cost import describe_cost
from nanotir.run.disk import describe_disk, has_room
from nanotir.run.folder import RunFolder, all_rows
from nanotir.run.memory import Workload, planned_dtype, print_memory_plans, print_verdict
from nanotir.run.plan import evaluation_episodes
from nanotir.sampler.vllm_setup import why_not_vllm
from nanotir.sandbox import Sandbox

_SAMPLE = 200  # the most problems of a set whose answers are checked, or whose prompts are measured
_GOLDS_SHOWN = 3
# In a hermes call, the code is a JSON string, so a line may also begin after a quote or a "\n".
_IMPORT = re.compile(r'(?:^|\\n|": ")\s*(?:import (\w+)|from (\w+)[\w.]* import )', re.MULTILINE)


def dry_run(
    cfg: Config,
    chat: Chat,
    problems: list[Problem],
    eval_sets: dict[str, list[Problem]],
    examples: list[Row],
    folder: RunFolder,
) -> None:
    """Show a prompt, check the gold answers and the imports, and print what the run needs."""
    held_out = all_rows(eval_sets)
    # These two also refuse what the real run would refuse.
    longest_episode = episode_tokens(cfg, chat, held_out)
    sampler_here = choose_sampler(cfg)
    gpu_would_use_vllm = cfg.sampler == "auto" and why_not_vllm(cfg.model) is None

    prompts = []
    for problem in _sample(problems or held_out):
        prompts.append(chat.prompt(cfg.phrase(problem.question, problem.domain), problem.system))
    if not prompts:  # the run has only SFT
        prompts = [one["tokens"][: one["mask"].index(1)] for one in _sample(examples)]
    print(f"\nOne prompt:\n\n{chat.decode(prompts[0])}\n")
    if cfg.environment:
        print("In each episode, any text that `reset` returns is added to the question.\n")
    _check_gold("RL", problems)
    _check_gold("held-out", held_out)
    _check_imports([chat.decode(example["tokens"]) for example in examples])

    example_lengths = [len(example["tokens"]) for example in examples]
    episodes = cfg.steps * cfg.problems_per_step * cfg.group_size if problems else 0
    tokens = episodes * cfg.max_response_tokens
    print(f"\nRL trains on {episodes:,} episodes, of at most {tokens:,} tokens in all.")

    workload = Workload(  # on a GPU, even where there is none
        model=without_weights(AutoConfig.from_pretrained(cfg.model).get_text_config()),
        dtype=planned_dtype(cfg.dtype),
        sampler="vllm" if gpu_would_use_vllm else sampler_here,
        longest_prompt=longest_episode - cfg.max_response_tokens,
        mean_prompt=round(fmean(map(len, prompts))),
        example_lengths=example_lengths,
    )
    print(describe_cost(workload, cfg, evaluation_episodes(eval_sets, cfg)))
    print(describe_disk(cfg, folder))
    if not has_room(cfg, folder):
        print("warning: that disk is too small, so a real run would be refused.")
    cores = cores_per_rank() * RANKS_HERE
    print(f"Usable cores: {cores}. The ranks share them, and a core runs one call at a time.")
    print(_describe_compiler(cfg, sampler_here))
    print_memory_plans(workload, cfg)
    print_verdict(workload, cfg)
    print("\nNothing was trained or written.")


def _describe_compiler(cfg: Config, sampler: str) -> str:
    """Try the compiler. A failure is only shown, since the run may be meant for another machine."""
    if not cfg.compile and sampler != "vllm":  # on a GPU, vLLM always compiles
        return "Compiler: not needed."
    try:
        check_compiler()
    except ValueError as error:
        return f"warning: {error}"
    return "Compiler: it works here."


def _sample(items: list[Any]) -> list[Any]:
    """Return a few of the items, in their order. They are the same each time."""
    chosen = random.Random(0).sample(range(len(items)), min(len(items), _SAMPLE))
    return [items[index] for index in sorted(chosen)]


def _check_gold(name: str, problems: list[Problem]) -> None:
    """Say how many of a sample of the gold answers the grader can read."""
    answers = [one.answer for one in problems if one.answer and one.domain != "environment"]
    if not answers:
        return
    sample = _sample(answers)
    unreadable = [gold for gold in sample if not is_readable(gold)]
    readable_count = len(sample) - len(unreadable)
    print(f"Gold {name} answers that the grader can read: {readable_count} of {len(sample)}")
    for gold in unreadable[:_GOLDS_SHOWN]:
        print(f"    unreadable: {gold!r:.80}")


def _check_imports(trajectories: list[str]) -> None:
    """Name the packages that SFT would teach the model to import, and that the sandbox lacks."""
    uses: Counter[str] = Counter()
    for text in trajectories:
        uses.update({plain or after_from for plain, after_from in _IMPORT.findall(text)})
    with Sandbox(timeout=60) as sandbox:
        for name, count in uses.most_common():
            if "No module named" in sandbox.run(f"import {name}").stderr:
                print(f"warning: {count} trajectories import {name}, which is not installed.")
