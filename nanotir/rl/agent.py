"""Build an `Agent` (its chat format, sampler, sandbox and tools) from a `Config`.

    agent = load_agent(cfg, load_chat(cfg))

Every stage that samples episodes starts here.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from nanotir.chat import Chat
from nanotir.data import Problem, load_trajectories
from nanotir.hardware import best_device, check_gpu, compute_dtype, cores_per_rank
from nanotir.model_checks import check_model
from nanotir.policy.scorer import check_compiler
from nanotir.ranks import RANK
from nanotir.readers.overlap import question_keys, shows_held_out
from nanotir.recipes import Config
from nanotir.rl.grading import load_reward
from nanotir.rollout import Agent
from nanotir.sampler import Sampler, TransformersSampler, VllmSampler
from nanotir.sampler.vllm_setup import why_not_vllm
from nanotir.sandbox import Sandbox
from nanotir.tools import Toolbox, load_tools
from nanotir.user.environment import declared_tools


def load_examples(source: str | None, scored: Sequence[Problem] = ()) -> list[dict[str, Any]]:
    """Load trajectories as few-shot examples for a prompt, without their system messages.

    An example that solves one of the `scored` problems would give its answer away, and is refused.
    """
    if not source:
        return []
    messages = []
    keys = question_keys(scored)
    for number, example in enumerate(load_trajectories(source), 1):
        if shows_held_out(example, keys):
            raise ValueError(f"example {number} of {source} solves a problem to score. Remove it.")
        messages += [message for message in example.messages if message["role"] != "system"]
    return messages


def load_chat(cfg: Config, examples: Sequence[dict[str, Any]] = ()) -> Chat:
    """Load the tokenizer and the prompt format. That is quick, and needs no weights."""
    check_gpu()
    check_model(cfg.model, cfg.max_prompt_tokens + cfg.max_response_tokens, packed=False)
    schemas = load_toolbox(cfg).schemas
    return Chat(cfg.model, examples=examples, tools=schemas, **cfg.prompting())


def load_toolbox(cfg: Config) -> Toolbox:
    """Load all the user's code, so that a mistake shows before any long work. Return its tools."""
    methods = declared_tools(cfg.environment, not cfg.reward_function) if cfg.environment else None
    entries = cfg.tools if cfg.tool else ()
    toolbox = load_tools(
        entries, timeout=cfg.tool_timeout, max_output=cfg.max_tool_output, methods=methods
    )
    load_reward(cfg)  # last, so that a file that it shares with a tool runs on the tools' thread
    return toolbox


def load_agent(cfg: Config, chat: Chat, problems: Iterable[Problem] = ()) -> Agent:
    """Start the sampler and the sandbox. Pass any `problems` that exceed --max-prompt-tokens."""
    toolbox = load_toolbox(cfg)
    sandbox = start_sandbox(cfg, toolbox)  # before the sampler, which is slow to load
    sampler = _load_sampler(cfg, episode_tokens(cfg, chat, problems))
    return Agent(
        chat,
        sampler,
        sandbox,
        max_tokens=cfg.max_response_tokens,
        max_calls=cfg.max_calls,
        deterministic=cfg.deterministic,
        budget_notice=cfg.budget_notice,
        toolbox=toolbox,
    )


def start_sandbox(cfg: Config, toolbox: Toolbox) -> Sandbox:
    """Start the sandbox, and print what it guards and which tools run outside it."""
    sandbox = Sandbox(cores_per_rank(), cfg.tool_timeout, max_output=cfg.max_tool_output)
    guards = [name for name, is_on in sandbox.protections().items() if is_on]
    print("Sandbox guards:", ", ".join(guards) or "none")
    if toolbox.names:
        print("Tools that run outside the sandbox:", ", ".join(toolbox.names))
    return sandbox


def episode_tokens(cfg: Config, chat: Chat, problems: Iterable[Problem]) -> int:
    """Return the most tokens that an episode can take, and check that the model can hold them."""
    longest_prompt = cfg.max_prompt_tokens
    for problem in problems:  # evaluation leaves out no prompt for its length
        question = cfg.phrase(problem.question, problem.domain)
        longest_prompt = max(longest_prompt, len(chat.prompt(question, problem.system)))
    tokens = longest_prompt + cfg.max_response_tokens
    check_model(cfg.model, tokens, packed=False)
    return tokens


def choose_sampler(cfg: Config) -> str:
    """Return "vllm" or "transformers", and print which it is."""
    is_faster = best_device() != "cuda" and _can_be_packed(cfg)  # than vLLM, on a CPU
    if cfg.sampler == "transformers" or (cfg.sampler == "auto" and is_faster):
        print("Sampler: transformers")
        return "transformers"
    obstacle = why_not_vllm(cfg.model)
    if obstacle and cfg.sampler == "vllm":
        raise ValueError(f"{obstacle}. Or pass --sampler transformers.")
    if obstacle:
        print(f"Sampler: transformers ({obstacle})")
        return "transformers"
    if best_device() == "cuda":
        check_compiler()  # vLLM builds its kernels with Triton, even under --no-compile
    print("Sampler: vllm")
    if cfg.deterministic:
        print("warning: --deterministic is exact only with --sampler transformers.")
    return "vllm"


def _can_be_packed(cfg: Config) -> bool:
    """Say whether the built-in sampler, which packs sequences, can run this model."""
    try:
        check_model(cfg.model, cfg.max_prompt_tokens + cfg.max_response_tokens)
    except ValueError:
        return False
    return True


def _load_sampler(cfg: Config, max_tokens: int) -> Sampler:
    dtype = compute_dtype(cfg.dtype)
    if choose_sampler(cfg) == "vllm":
        seed = cfg.seed + RANK
        return VllmSampler(
            cfg.model, dtype, max_tokens, cfg.sampler_batch, cfg.sampler_memory, seed
        )
    check_model(cfg.model, max_tokens)
    return TransformersSampler(cfg.model, dtype, best_device(), cfg.sampler_batch)
