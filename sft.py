"""sft.py: fine-tune on tool trajectories, so that RL starts from a model that can call the tool.

The loss is cross-entropy on the assistant's tokens: its reasoning, its calls and its end of turn.
The tokens come from `Chat.encode`, and are the ones that a rollout would build.

    accelerate launch sft.py --model M --trajectories F --out DIR    saves the model in DIR/sft

Imports: data, chat, reward, policy, checkpoint, ranks, recipes and runlog.
"""

import math
import random
import sys
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from tqdm import tqdm

from chat import Chat
from checkpoint import Checkpoint
from data import Trajectory, load_problems, load_trajectories, question_key
from policy import Policy, check_model, compute_dtype, pack
from ranks import gather, joined, stoppable
from recipes import Config, exit_on_bad_input, parse_config
from reward import is_correct
from runlog import RunLog, report_selection

_Example = tuple[list[int], list[int]]  # tokens, and a mask that is 1 on the assistant's


def make_examples(
    trajectories: list[Trajectory], chat: Chat, held_out: Collection[str], cfg: Config
) -> list[_Example]:
    """Encode the trajectories that are worth learning from. `held_out` holds question keys."""
    limit = min(cfg.sft_max_tokens, check_model(cfg.model))
    examples: list[_Example] = []
    dropped: Counter[str] = Counter()
    for trajectory in tqdm(trajectories, desc="check trajectories", leave=False, delay=2):
        messages, gold = trajectory.messages, trajectory.answer
        try:
            tokens, mask = chat.encode(messages)
        except ValueError as error:
            dropped[str(error)] += 1
            continue
        if not any(mask) or messages[-1]["role"] != "assistant":
            dropped["no final reply"] += 1
        elif gold is not None and not is_correct(messages[-1]["content"], gold):
            dropped["the boxed answer is wrong or missing"] += 1
        elif any(question_key(m["content"]) in held_out for m in messages if m["role"] == "user"):
            dropped["in an evaluation set"] += 1
        elif len(tokens) > limit:
            dropped[f"over {limit} tokens, see --sft-max-tokens"] += 1
        else:
            examples.append((tokens, mask))
    report_selection(f"Trajectories in {cfg.trajectories}", len(examples), dropped)
    if cfg.tool and not any(m["role"] == "tool" for one in trajectories for m in one.messages):
        print("warning: none of them has a call that we know, so SFT will not teach the tool.")
    too_long = sum(len(mask) - mask.index(1) > cfg.max_response_tokens for _, mask in examples)
    if too_long > len(examples) / 10:
        print(
            f"warning: {too_long} of them are longer than an episode may be, so a model that "
            f"imitates them gets cut off. Raise --max-response-tokens ({cfg.max_response_tokens})."
        )
    return examples


def sft(policy: Policy, examples: list[_Example], cfg: Config, folder: Path) -> None:
    """Train, from the checkpoint in the run folder `folder` if it has one."""
    rng, size = random.Random(cfg.seed), cfg.sft_batch
    epochs = [rng.sample(examples, len(examples)) for _ in range(cfg.sft_epochs)]
    updates = [epoch[i : i + size] for epoch in epochs for i in range(0, len(epoch), size)]
    updates = updates[: cfg.sft_max_steps]

    policy.reset_optimizer(betas=(0.9, 0.95))
    with Checkpoint(folder, "sft", policy) as done:
        losses = done.notes.setdefault("losses", [])
        for update in (bar := tqdm(updates[done.step :], desc="sft", leave=False)):
            total_tokens = sum(sum(mask) for _, mask in update)  # the mean is over the whole update
            own_loss = 0.0
            for batch in pack(update, cfg.micro_batch_tokens):
                logprobs, _ = policy.score(batch)
                loss = -logprobs.sum() / total_tokens
                policy.backward(loss)
                own_loss += loss.item()
            policy.step(cfg.sft_lr * _schedule(done.step, len(updates)), cfg.max_grad_norm)
            losses.append(sum(gather(own_loss)))
            bar.set_postfix(loss=losses[-1])
            done.step += 1
            if done.step % cfg.save_every == 0 and done.step < len(updates):
                done.save()
    policy.reset_optimizer()  # RL must not inherit this stage's momentum
    print(
        f"SFT: {len(updates)} updates on {sum(map(len, updates))} trajectories (--sft-max-steps "
        f"{cfg.sft_max_steps}); loss {losses[0]:.2f} -> {losses[-1]:.2f}"
    )


def _schedule(step: int, steps: int) -> float:
    """The share of the peak rate: up over the first 10% of the steps, then down along a cosine."""
    warmup = math.ceil(steps / 10)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def _main() -> None:
    with exit_on_bad_input():
        cfg = parse_config(sys.argv[1:])
        if cfg.trajectories is None:
            raise ValueError("sft.py has nothing to train on. Pass --trajectories FILE.")
        if {"--lr", "--steps"} & {word.partition("=")[0] for word in sys.argv}:
            raise ValueError("--lr and --steps belong to RL. Use --sft-lr and --sft-max-steps.")
    with joined(cfg.collective_timeout, cfg.deterministic):
        with exit_on_bad_input():
            log = RunLog(cfg.out, "sft", script="sft")
        with log:
            _run(cfg, log)


def _run(cfg: Config, log: RunLog) -> None:
    with exit_on_bad_input():
        trajectories = load_trajectories(str(cfg.trajectories), cfg.columns)
        sets = [load_problems(source, cfg.columns) for source in cfg.eval_problems or ()]
        held_out = {question_key(problem.question) for own in sets for problem in own}
        log.check(cfg, trajectories=trajectories, eval_problems=sorted(held_out))
        check_model(cfg.model)
        chat = Chat(cfg.model, **cfg.prompting())
        examples = make_examples(trajectories, chat, held_out, cfg)
        if (log.folder / "sft").exists():
            return print(f"SFT is finished already, in {log.folder / 'sft'}")
        if cfg.dry_run:
            return print("The data and settings are in order. train.py --dry-run shows more.")
        dtype = compute_dtype(cfg.dtype)
        policy = Policy(cfg.model, dtype, cfg.weight_decay, cfg.gradient_checkpointing)
        log.start(cfg)
    print(f"To resume: {log.resume_command()}")
    with stoppable(f"Stopped. To resume: {log.resume_command()}"):
        sft(policy, examples, cfg, log.folder)
        policy.save(log.folder / "sft", chat.tokenizer, chat.stop_ids)
    print(f"Saved in {log.folder / 'sft'}")


if __name__ == "__main__":
    _main()
