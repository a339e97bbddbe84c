"""sft.py: supervised fine-tuning (SFT), so that RL starts from a model that can call the tool.

RL can only strengthen what the model sometimes does already. So the model first imitates
trajectories, with the usual next-token cross-entropy. A mask picks the tokens to imitate:

    tokens   question | reasoning and call | tool output | answer and end of turn
    mask     0 0 0    | 1 1 1 1 1 1        | 0 0 0       | 1 1 1 1

train.py runs this stage. To run it alone:

    accelerate launch sft.py --model M --trajectories F --out DIR
"""

import math
import random
import sys
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

from tqdm import tqdm

from nanotir.chat import Chat
from nanotir.console import report_examples
from nanotir.data import Trajectory
from nanotir.flags import run_command
from nanotir.model_checks import check_model
from nanotir.packing import Row, micro_batches
from nanotir.policy import Policy
from nanotir.ranks import gather
from nanotir.readers.overlap import is_among
from nanotir.recipes import Config
from nanotir.reward import grade
from nanotir.run.checkpoint import Checkpoint
from nanotir.run.folder import Track
from nanotir.run.pipeline import sft_alone


def sft(
    policy: Policy, examples: list[Row], cfg: Config, folder: Path, track: Track | None = None
) -> None:
    """Fine-tune `policy` on what `make_examples` made. Checkpoints go into the run's `folder`."""
    minibatches = _shuffled_minibatches(examples, cfg)
    steps = len(minibatches)  # SFT samples nothing, so here a step is simply one update
    policy.reset_optimizer(betas=(0.9, 0.95))

    with Checkpoint(folder, "sft", policy) as checkpoint:  # its step is 0, unless we are resuming
        losses = checkpoint.notes.setdefault("losses", [])
        bar = tqdm(range(checkpoint.step, steps), desc="sft", leave=False)
        for step in bar:
            losses.append(_backward(policy, minibatches[step], cfg))
            policy.step(lr=cfg.sft_lr * _schedule(step, steps), max_grad_norm=cfg.max_grad_norm)

            bar.set_postfix(loss=losses[-1])
            if track:  # for --trackers
                track("sft", step + 1, {"loss": losses[-1]})
            checkpoint.step = step + 1
            if cfg.save_every and checkpoint.step % cfg.save_every == 0 and checkpoint.step < steps:
                checkpoint.save()

    policy.reset_optimizer()  # RL must not inherit this stage's momentum
    seen = sum(len(minibatch) for minibatch in minibatches)
    print(
        f"SFT: {steps} updates on {seen} trajectories (--sft-max-steps {cfg.sft_max_steps}); "
        f"loss {losses[0]:.2f} -> {losses[-1]:.2f}"
    )


def _backward(policy: Policy, minibatch: list[Row], cfg: Config) -> float:
    """Leave the gradient of the mean cross-entropy in `policy`, and return that loss."""
    total_tokens = sum(sum(row["mask"]) for row in minibatch)
    total_loss = 0.0
    for micro in micro_batches(minibatch, cfg.micro_batch_tokens):  # this rank's share, in pieces
        logprobs, _ = policy.score(micro.batch)  # log p of each token; 0 where its mask is 0
        loss = -logprobs.sum() / total_tokens
        policy.backward(loss)  # the gradients of the pieces add up
        total_loss += loss.item()
    return sum(gather(total_loss))  # each rank has one part of the mean, and this adds them up


def _shuffled_minibatches(examples: list[Row], cfg: Config) -> list[list[Row]]:
    rng = random.Random(cfg.seed)
    minibatches = []
    for _ in range(cfg.sft_epochs):
        shuffled = rng.sample(examples, len(examples))
        for start in range(0, len(shuffled), cfg.sft_batch):
            minibatches.append(shuffled[start : start + cfg.sft_batch])
    return minibatches[: cfg.sft_max_steps]  # too much SFT leaves RL nothing to explore


def _schedule(step: int, steps: int) -> float:
    """Scale the learning rate: up to 1 over the first 10% of the steps, then down by a cosine."""
    warmup = math.ceil(steps / 10)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def make_examples(
    trajectories: list[Trajectory],
    chat: Chat,
    held_out: Collection[str],  # the question keys of the evaluation problems
    cfg: Config,
) -> list[Row]:
    """Turn the trajectories that are worth imitating into tokens and masks."""
    context_length = check_model(cfg.model)
    max_tokens = min(cfg.sft_max_tokens, context_length)
    examples = []
    dropped: Counter[str] = Counter()
    for trajectory in tqdm(trajectories, desc="check trajectories", leave=False, delay=2):
        try:
            # These are just the tokens that an RL episode would have.
            tokens, mask = chat.encode(cfg.phrase_first_question(trajectory.messages))
        except ValueError as error:  # no episode could look like this one
            dropped[str(error)] += 1
            continue
        last = trajectory.messages[-1]
        questions = [turn["content"] for turn in trajectory.messages if turn["role"] == "user"]
        gold = None if cfg.environment else trajectory.answer  # an environment needs no answer
        if not any(mask) or (last["role"] != "assistant" and not cfg.environment):
            dropped["no final reply"] += 1
        elif gold is not None and not grade(last["content"], gold):
            dropped["the boxed answer is wrong or missing"] += 1
        elif any(is_among(question, held_out) for question in questions):
            dropped["in an evaluation set"] += 1
        elif len(tokens) > max_tokens:
            dropped[f"over {max_tokens} tokens, see --sft-max-tokens"] += 1
        else:
            examples.append(Row(tokens=tokens, mask=mask))
    report_examples(trajectories, examples, dropped, cfg)
    return examples


if __name__ == "__main__":
    run_command(partial(sft_alone, make_examples, sft), sys.argv)
