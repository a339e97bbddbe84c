"""What both sides of speed.py work on, and how each reports a step.

A problem is a chain of one or four additions, and the model learns a hermes call for each.
It begins each turn with words picked at random, so the episodes of a group part ways at once.
"""

import json
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from nanotir.chat import Chat, call_message  # noqa: E402
from nanotir.data import Problem  # noqa: E402
from nanotir.hardware import compute_dtype  # noqa: E402
from nanotir.packing import Row  # noqa: E402
from nanotir.policy import Policy  # noqa: E402
from nanotir.recipes import Config  # noqa: E402
from nanotir.sft import sft  # noqa: E402

WORKLOADS = {"one-call": 1, "four-call": 4}
WORDS = "red big new old top low net sum raw end mid odd".split()


def solved(calls: int, rng: random.Random) -> tuple[Problem, list[dict[str, Any]]]:
    """Return a random chain of additions, and the messages that solve it with a call for each."""
    value = rng.randint(10, 99)
    terms = [rng.randint(10, 99) for _ in range(calls)]
    question = f"Start with {value}. " + " ".join(f"Add {term}." for term in terms)
    question += " Use one call." if calls == 1 else " Use four calls, one for each step."
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    for number, term in enumerate(terms, 1):
        prose = " ".join(rng.sample(WORDS, rng.randint(1, 3)))
        messages.append(call_message(f"{prose} {number}", f"{value}+{term}"))
        value += term
        messages.append({"role": "tool", "content": str(value)})
    messages.append({"role": "assistant", "content": f"\\boxed{{{value}}}"})
    return Problem(question, str(value)), messages


def problems(calls: int) -> list[Problem]:
    rng = random.Random(1)
    return [solved(calls, rng)[0] for _ in range(1000)]


def settings(cfg: Config, calls: int) -> Config:
    """Return `cfg` with the budgets for a workload of this many calls."""
    # The overlong term spans the whole budget, so that rewards differ and no group is skipped.
    budget = 85 * calls + 20
    return replace(cfg, max_calls=calls, max_response_tokens=budget, overlong_buffer=budget - 1)


def teach(cfg: Config, folder: Path) -> None:
    """Run a short SFT under Qwen2.5's chat template, which TRL can parse calls from."""
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer = Chat(cfg.model, "fenced", "").tokenizer
    tokenizer.chat_template = qwen2_5_chat_template
    tokenizer.save_pretrained(folder / "tokenizer")
    chat = Chat(str(folder / "tokenizer"), "hermes", cfg.system_prompt)

    rng = random.Random(0)
    examples = []
    for number in range(cfg.sft_batch * (cfg.sft_max_steps or 1)):
        calls = 1 if number % 2 == 0 else 4
        _, messages = solved(calls, rng)
        tokens, mask = chat.encode(messages)
        examples.append(Row(tokens=tokens, mask=mask))
    policy = Policy(cfg.model, compute_dtype(cfg.dtype))
    sft(policy, examples, cfg, folder)
    policy.save(folder / "sft", tokenizer, chat.stop_ids)


def clock() -> float:
    """Return the time in seconds, once the GPU has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


class Meter:
    """Adds up one step's seconds and counts. Between steps it waits for its turn."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.totals: Counter[str] = Counter()
        self.started = 0.0

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function`, so that its seconds add to the total called `name`."""

        def wrapper(*args: Any, **options: Any) -> Any:
            started = clock()
            result = function(*args, **options)
            self.totals.update({name: clock() - started})
            return result

        return wrapper

    def wait(self, result: Any = None) -> None:
        """Send `result`, and wait for the next turn. Exit if there is none."""
        self.connection.send(result)
        if not self.connection.recv():
            sys.exit()
        self.totals = Counter()
        self.started = clock()

    def report(self) -> None:
        """Send the figures of the step that has just ended, and wait for the next turn."""
        step = {"seconds": clock() - self.started, "peak_gib": peak_gib(), **self.totals}
        self.wait(json.loads(json.dumps(step)))
