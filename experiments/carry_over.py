"""How much does --max-age gain when one episode in ten takes ten times as long?

    python experiments/carry_over.py [--slow tool length] [--tokens 16] [flags of train.py]

The real loop, sampler, sandbox and update run; only where an episode ends is scripted. Each samples
--tokens tokens. With "length", a slow one samples ten times as many. With "tool", each then makes
a call, and a slow one's call sleeps for nine times what a rollout with no slow episode takes.
Rewards are random, so that every group is trained on.
"""

import argparse
import contextlib
import io
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from agent import load_agent, load_chat  # noqa: E402
from data import Problem  # noqa: E402
from policy import Policy  # noqa: E402
from ranks import (
    compute_dtype,  # noqa: E402
    joined,  # noqa: E402
)
from readers.stored import read_json_lines  # noqa: E402
from recipes import Config, parse_config  # noqa: E402
from rollout import Agent, Episode  # noqa: E402
from runlog import RunLog  # noqa: E402
from sampler import Completion, Request  # noqa: E402
from sandbox import Sandbox  # noqa: E402
from train import train_rl  # noqa: E402

PROBLEMS = [Problem(f"Tell story {number}.", "1") for number in range(100, 1000)]


def reward(_problem: Problem, episode: Episode) -> bool:
    """Toss a coin that depends only on the episode's tokens."""
    return random.Random(str(episode.tokens)).random() < 0.5


class Paced:
    """Wraps a sampler, and decides when each episode makes its call and ends."""

    def __init__(self, agent: Agent, slow: str, tokens: int, sleep: float) -> None:
        self.inner = agent.sampler
        self.chat = agent.chat
        self.slow = slow
        self.tokens = tokens
        self.sleep_seconds = sleep
        self.prompt_length = len(agent.chat.prompt(PROBLEMS[0].question))
        self.endings: dict[int, list[int]] = {}

    def add(self, request: Request) -> None:
        is_slow = random.Random(request.id).random() < 0.1
        length = self.tokens
        if is_slow and self.slow == "length":
            length *= 10
        left = self.prompt_length + length - len(request.tokens)

        if self.slow == "tool" and left > 0:
            seconds = self.sleep_seconds if is_slow else 0
            call = f"\n```python\nimport time; time.sleep({seconds:.1f})\n```\n"
            self.endings[request.id] = self.chat.tokenizer.encode(call, add_special_tokens=False)
        else:
            self.endings[request.id] = [self.chat.stop_ids[0]]
        self.inner.add(replace(request, max_tokens=max(1, left), stop_ids=(), stop_strings=()))

    def step(self) -> list[Completion]:
        done = self.inner.step()
        for completion in done:
            ending = self.endings[completion.id]
            completion.tokens.extend(ending)
            completion.logprobs.extend([-1.0] * len(ending))
        return done

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def run(agent: Agent, paced: Any, cfg: Config) -> list[dict[str, Any]]:
    """Train with the paced sampler, and return each step's metrics."""
    policy = Policy(cfg.model, compute_dtype(cfg.dtype))
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox(workers=32, timeout=3600) as sandbox,  # a sleeping call must not hold up others
        contextlib.redirect_stdout(io.StringIO()),
        RunLog(folder, "") as log,
    ):
        log.start(cfg)
        train_rl(policy, replace(agent, sampler=paced, sandbox=sandbox), PROBLEMS, {}, log, cfg)
        return read_json_lines(Path(folder, "metrics.jsonl"))


def compare(agent: Agent, slow: str, tokens: int, cfg: Config) -> None:
    """Print the tokens trained on in a second, without carry-over and with it."""
    usual = run(agent, Paced(agent, "tool", tokens, 0), replace(cfg, steps=2, max_age=0))
    sleep = 9 * usual[-1]["rollout_seconds"]
    rates = []
    for max_age in (0, cfg.max_age):
        steps = run(agent, Paced(agent, slow, tokens, sleep), replace(cfg, max_age=max_age))
        trained = sum(step["trained_tokens"] for step in steps)
        rollout = sum(step["rollout_seconds"] for step in steps)
        update = sum(step["update_seconds"] for step in steps)
        rates.append(trained / (rollout + update))
        print(
            f"slow {slow}, --max-age {max_age}: {trained} tokens in {rollout:.0f} s of rollout and "
            f"{update:.0f} s of update, {rates[-1]:.1f} a second, {rates[-1] / rates[0]:.2f} times",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    kinds = ["tool", "length"]
    parser.add_argument("--slow", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--tokens", type=int, default=16)
    args, flags = parser.parse_known_args()
    defaults: dict[str, Any] = {
        "steps": 10,
        "problems_per_step": 4,
        "updates_per_step": 1,
        "max_age": 3,
        "max_response_tokens": 10 * args.tokens + 99,
        "lr": 1e-7,
        "save_every": 999,
        "reward_function": f"{__file__}:reward",
    }
    cfg = parse_config(flags, defaults)
    with joined(cfg.collective_timeout):
        agent = load_agent(cfg, load_chat(cfg))
        with agent.sandbox:
            for slow in args.slow:
                compare(agent, slow, args.tokens, cfg)
        agent.sampler.close()


if __name__ == "__main__":
    main()
