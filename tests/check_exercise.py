"""Check an edit from docs/exercises.md: python tests/check_exercise.py NAME

Runs one real RL step on a tiny model, with scripted episodes, and compares the gradient with the
value that the exercise works out by hand.
"""

import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from helpers import END, ScriptedSampler, plain_logprobs, read_jsonl, save_tiny_model
from pytest import approx

from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.policy import Policy
from nanotir.recipes import get_recipe
from nanotir.rollout import Agent
from nanotir.run.folder import RunFolder
from nanotir.sandbox import Sandbox
from nanotir.train import train_rl

# The tiny model has a token for each character.
RIGHT = ["```python\nx\n```\n", r"\boxed{1}" + END]  # 16 tokens in a failed call, and then 10
WRONG = [r"\boxed{2}" + END]  # 10 tokens
N = 36
A = 1 / math.sqrt(2)  # the rewards are 1 and -1, so their std is the root of 2


class Sampler(ScriptedSampler):
    """Reports the log-probs with which each token has the given ratio."""

    def __init__(self, chat, scripts, model, ratio):
        super().__init__(chat, scripts)
        self.model, self.ratio = model, ratio

    @torch.no_grad()
    def complete(self, request):
        completion = super().complete(request)
        logprobs = plain_logprobs(self.model, request.tokens + completion.tokens)
        completion.logprobs[:] = (
            logprobs[len(request.tokens) - 1 :] - math.log(self.ratio)
        ).tolist()
        return completion

    def load_weights(self, weights):
        pass

    def sleep(self):
        pass


class WatchedPolicy(Policy):
    """Keeps what it has scored, with the gradient that the loss gives it."""

    def score(self, batch, *arguments, **options):
        self.mask, self.scores = batch.mask, super().score(batch, *arguments, **options)
        for tensor in self.scores:
            if tensor is not None:
                tensor.retain_grad()
        return self.scores


def one_step(scripts=(RIGHT, WRONG), ratio=1.0, **settings):
    """Return the step's metrics, and the loss's gradient for each log-prob and entropy."""
    shape = {"steps": 1, "problems_per_step": 1, "group_size": 2, "updates_per_step": 1}
    shape |= {"max_response_tokens": 500, "micro_batch_tokens": 4096, "save_every": None}
    with tempfile.TemporaryDirectory() as folder, Sandbox(workers=1) as sandbox:
        model = save_tiny_model(Path(folder) / "model", attention_dropout=0.0)
        cfg = get_recipe(model=model, size="demo", **shape, **settings)
        chat, policy = Chat(model, **cfg.prompting()), WatchedPolicy(model, torch.float32)
        sampler = Sampler(chat, scripts, policy.model, ratio)
        agent = Agent(chat, sampler, sandbox, cfg.max_response_tokens, cfg.max_calls)
        with RunFolder(f"{folder}/run", "") as run_folder:
            run_folder.start(cfg)
            train_rl(policy, agent, [Problem("Q?", "1")], {}, run_folder, cfg)
        (metrics,) = read_jsonl(run_folder.path / "metrics.jsonl")

    longest_first = policy.mask.sum(dim=1).argsort(descending=True)
    logprobs, entropy = (
        None if tensor is None else tensor.grad[longest_first][policy.mask[longest_first]].tolist()
        for tensor in policy.scores
    )
    return SimpleNamespace(metrics=metrics, logprobs=logprobs, entropy=entropy)


def expect(what, found, wanted):
    if found != approx(wanted, rel=1e-3, abs=1e-7):
        sys.exit(f"{what} is\n{found}\nand should be\n{wanted}")


def expect_gradient(step, on_call, on_right_answer, on_wrong_answer):
    wanted = [on_call] * 16 + [on_right_answer] * 10 + [on_wrong_answer] * 10
    expect("the gradient of the log-probs", step.logprobs, wanted)


def baseline():
    expect_gradient(one_step(), -A / N, -A / N, A / N)
    expect_gradient(one_step(ratio=1.5), 0, 0, 1.5 * A / N)


def brevity():
    metrics = one_step().metrics
    expect("brevity_reward", metrics.get("brevity_reward"), -0.002 * metrics["response_tokens"])
    expect("reward", metrics["reward"], metrics["brevity_reward"])


def dr_grpo():
    step = one_step(dr_grpo=True)
    expect_gradient(step, -1 / 1000, -1 / 1000, 1 / 1000)
    expect("advantage_size", step.metrics.get("advantage_size"), 1)


def cispo():
    step = one_step(ratio=1.5, cispo=True)
    expect_gradient(step, -1.28 * A / N, -1.28 * A / N, 1.28 * A / N)
    expect("capped_fraction", step.metrics.get("capped_fraction"), 1)
    expect_gradient(one_step(ratio=1.1, cispo=True), -1.1 * A / N, -1.1 * A / N, 1.1 * A / N)


def entropy():
    step = one_step((WRONG, WRONG), entropy_coef=0.2)
    expect("the gradient of the entropies", step.entropy, [-0.2 / 20] * 20)
    expect("that of the log-probs", step.logprobs, [0] * 20)
    expect("whether the weights have a gradient", step.metrics["grad_norm"] > 0, True)
    expect("whether exact_entropy is logged", step.metrics.get("exact_entropy", 0) > 0, True)


def turn_penalty():
    step = one_step(turn_penalty=0.5)
    expect_gradient(step, -(A - 0.5) / N, -A / N, A / N)
    expect("failed_turns", step.metrics.get("failed_turns"), 0.5)


def mask():
    expect("whether logprob_gap is large", one_step().metrics["logprob_gap"] > 0.05, True)


CHECKS = {
    check.__name__: check
    for check in (baseline, brevity, dr_grpo, cispo, entropy, turn_penalty, mask)
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in CHECKS:
        sys.exit(f"error: name one check of: {', '.join(CHECKS)}.")
    try:
        CHECKS[sys.argv[1]]()
    except ValueError as error:  # the exercise's setting is not there yet
        sys.exit(f"error: {error}")
    print("Right.")
