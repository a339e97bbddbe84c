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
from collections.abc import Collection, Sequence
from pathlib import Path

from tqdm import tqdm

from nanotir.chat import Chat
from nanotir.console import report_examples
from nanotir.data import Trajectory
from nanotir.model_checks import check_model
from nanotir.packing import Row, micro_batches
from nanotir.policy import Policy
from nanotir.ranks import sum_over_ranks
from nanotir.readers.overlap import shows_held_out
from nanotir.recipes import Config
from nanotir.reward import grade
from nanotir.run.sft_progress import SftProgress, split_examples
from nanotir.run.sft_setup import open_sft_run
from nanotir.run.trackers import Track
from nanotir.settings.flags import run_command


def sft(
    policy: Policy,
    examples: list[Row],  # from `make_examples`, below
    cfg: Config,
    folder: Path,  # where the checkpoints go
    track: Track | None = None,  # for --trackers: sends each loss to TensorBoard or W&B
) -> None:
    """Fine-tune `policy` on the examples. SFT samples nothing, so here a step is one update."""
    # A few of your own trajectories are set aside, so that their loss shows whether SFT helps.
    trained, validation = split_examples(examples, cfg)
    minibatches = _shuffled_minibatches(trained, cfg)
    steps = len(minibatches)
    policy.reset_optimizer(betas=(0.9, 0.95))

    # `progress` loads the checkpoint if there is one, and saves one if the run is stopped.
    with SftProgress(policy, steps, validation, cfg, folder, track) as progress:
        for step in range(progress.steps_done, steps):
            loss = _backward(policy, minibatches[step], cfg)
            policy.step(lr=cfg.sft_lr * _schedule(step, steps), max_grad_norm=cfg.max_grad_norm)
            progress.end_step(loss)  # shows the loss; saves, when that is due
        progress.show_result()

    policy.reset_optimizer()  # RL must not inherit this stage's momentum


def _backward(policy: Policy, minibatch: list[Row], cfg: Config) -> float:
    """Leave the gradient of the mean cross-entropy in `policy`, and return that loss."""
    total_tokens = sum(sum(row["mask"]) for row in minibatch)
    total_loss = 0.0
    for micro in micro_batches(minibatch, cfg.micro_batch_tokens):  # this rank's share, in pieces
        logprobs, _ = policy.score(micro.batch)  # log p of each token; 0 where its mask is 0
        loss = -logprobs.sum() / total_tokens
        policy.backward(loss)  # the gradients of the pieces add up
        total_loss += loss.item()
    return sum_over_ranks(total_loss)  # each rank has computed one part of the mean


def _shuffled_minibatches(examples: list[Row], cfg: Config) -> list[list[Row]]:
    """Return the minibatch of every step. Each epoch has the examples in a new order."""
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
    held_out: Collection[str],  # the evaluation questions, without case or spacing
    cfg: Config,
) -> list[Row]:
    """Turn the trajectories that are worth imitating into tokens and masks."""
    if not trajectories:  # this run has no SFT stage
        return []
    context_length = check_model(cfg.model)
    max_tokens = min(cfg.sft_max_tokens, context_length)
    examples = []
    dropped: Counter[str] = Counter()
    for trajectory in tqdm(trajectories, desc="check trajectories", leave=False, delay=2):
        try:
            # These tokens have the same layout and mask as those of an RL episode.
            tokens, mask = chat.encode(cfg.phrase_first_question(trajectory.messages))
        except ValueError as error:  # no episode could look like this one
            dropped[str(error)] += 1
            continue
        reason = _why_not_imitated(trajectory, mask, held_out, cfg)
        if reason is not None:
            dropped[reason] += 1
        elif len(tokens) > max_tokens:
            dropped[f"over {max_tokens} tokens, see --sft-max-tokens"] += 1
        else:
            examples.append(Row(tokens=tokens, mask=mask))
    report_examples(trajectories, examples, dropped, cfg)
    return examples


def _why_not_imitated(
    trajectory: Trajectory, mask: list[int], held_out: Collection[str], cfg: Config
) -> str | None:
    """Say why SFT should leave a trajectory out, or return None if it is fit to learn from."""
    if not any(mask):
        return "no final reply"
    if shows_held_out(trajectory, held_out):
        return "in an evaluation set"
    if cfg.environment:  # its task may end with a call, and needs no boxed answer
        return None

    last = trajectory.messages[-1]
    if last["role"] != "assistant":
        return "no final reply"
    if trajectory.answer is not None and not grade(last["content"], trajectory.answer):
        return "the boxed answer is wrong or missing"
    return None


def sft_alone(cfg: Config, argv: Sequence[str]) -> None:
    """Run only this stage, as the command `sft.py` does. The model goes into the folder's sft/."""
    with open_sft_run(cfg, argv) as run:
        examples = make_examples(run.trajectories, run.chat, run.held_out_keys, run.cfg)
        cfg = run.plan(examples)  # prints the plan, and returns the final settings
        if run.has_work():  # it has none if it is finished already, or is a dry run
            with run.started():
                sft(run.policy, examples, cfg, run.folder.path, run.folder.track)
                run.save_model("sft")


if __name__ == "__main__":
    run_command(sft_alone, sys.argv)
