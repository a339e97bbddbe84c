"""train.py: the whole pipeline, and the reinforcement learning (RL) loop.

    accelerate launch train.py [--recipe NAME] [--help]

A model that can run Python need not do arithmetic in its head. It learns that in two stages:

    SFT   Supervised fine-tuning. The model imitates solved examples, and so learns how to call
          the tool. See sft.py.
    RL    The model attempts problems by itself, and learns from which attempts went well.

The recipe is from the paper DemyAgent. A second paper, ZeroTIR, skips SFT and has some variants.
TIR stands for tool-integrated reasoning. These words recur in every file:

    call        a request from the model to a tool, which replies. Usually it is Python code
    policy      the model that is being trained
    sampler     the inference engine: a copy of the policy that generates fast, with no gradients
    episode     one attempt at one problem: the model's reasoning, its code, the output, its answer
    group       the G episodes of one problem
    reward      one number that says how good an episode was
    advantage   how much better that reward was than the others in its group
    step        one round of RL: sample P groups, then learn from them. (`sampler.step` is one
                token for each running episode, and `policy.step` is one update)
    minibatch   the groups of one update. A step has a few
    update      one optimizer step
    row         what an update needs of one episode: its tokens, mask, log-probs and advantages
    rank        one process of the run. Each GPU has one, and all run this same script

Every rank holds all the data and all the episodes, and does its share of the computing.
"""

import random
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

from nanotir.data import Problem, draw_problems
from nanotir.grpo_tcr import group_advantages, policy_loss
from nanotir.packing import Row, micro_batches
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.reward import episode_reward
from nanotir.rl.grading import Group, Verdict
from nanotir.rl.groups import sample_groups
from nanotir.rl.metrics import UpdateStats
from nanotir.rl.models import Models, score_rows
from nanotir.rollout import Agent, Episode, Sampling
from nanotir.run.folder import RunFolder
from nanotir.run.progress import Progress, Updates
from nanotir.run.setup import open_run
from nanotir.settings.flags import run_command
from nanotir.sft import make_examples, sft
from nanotir.variants.failures import handle_failures
from nanotir.variants.losses import reference_logprobs, sequence_loss
from nanotir.variants.ppo import add_token_advantages, update_critic


def train(cfg: Config, argv: Sequence[str] = ()) -> dict[str, Any]:
    """Run the stages, and return the held-out scores of each: "base", "sft" and "rl".

    If the folder `cfg.out` holds an unfinished run, that run resumes. `argv` is the command line,
    if there is one, so that the run can print how to resume it.
    """
    with open_run(cfg, argv) as run:  # reads and checks the data; nothing is written yet
        examples = make_examples(run.trajectories, run.chat, run.held_out_keys, run.cfg)
        cfg = run.plan(examples)  # prints the stages, and returns the final settings
        if cfg.dry_run:
            run.show_dry_run(examples)
            return {}

        with run.started():  # loads the policy and the sampler
            run.evaluate("base")

            if examples:
                if not run.is_done("sft"):
                    sft(run.policy, examples, cfg, run.folder.path, run.folder.track)
                    run.save_model("sft")
                run.evaluate("sft")

            if cfg.problems:
                if not run.is_done("rl"):
                    problems = run.rl_problems()
                    train_rl(run.policy, run.agent, problems, run.eval_sets, run.folder, cfg)
                    run.save_model("rl")
                run.evaluate("rl")

        return run.scores


def train_rl(
    policy: Policy,
    agent: Agent,  # holds the sampler, and the sandbox that runs the model's code
    problems: list[Problem],
    eval_sets: dict[str, list[Problem]],  # held-out problems, for evaluation only
    folder: RunFolder,  # where the metrics and the checkpoints go
    cfg: Config,
) -> None:
    """Improve `policy` by RL. Each step works on P problems, with G episodes of each."""
    P, G = cfg.problems_per_step, cfg.group_size
    sampling = Sampling(seed=f"{cfg.seed} rl", temperature=cfg.temperature)

    # `progress` loads the checkpoint if there is one, and saves one if the run is stopped.
    with Progress(policy, agent, problems, sampling, eval_sets, folder, cfg) as progress:
        models = progress.models  # the policy, and in other recipes a reference model or a critic
        if progress.updates is not None:  # the run was stopped between two updates of a step
            make_updates(models, progress.updates, cfg)
            progress.end_step()

        for step in trange(progress.steps_done + 1, cfg.steps + 1, desc="rl", leave=False):
            # 1. Sync. The sampler wakes up, and gets the newest weights from the trainer.
            agent.sampler.load_weights(policy.weights())

            # 2. Sample G episodes of each problem, running the model's code, and grade them.
            if cfg.group_accuracy or cfg.max_age:  # ZeroTIR drops some groups, or carries them over
                groups, dropped = progress.pool.take(step)
            else:
                problems_before = (step - 1) * P
                drawn = draw_problems(problems, problems_before, P, cfg.seed)
                groups = sample_groups(agent, drawn, G, sampling, cfg, problems_before)
                dropped = []
            agent.sampler.sleep()  # its GPU memory goes to the trainer

            # 3. Reward: right or wrong, plus a tool bonus if wrong, plus the overlong penalty.
            for group in groups + dropped:  # a dropped group is only logged
                for episode, verdict in zip(group.episodes, group.verdicts, strict=True):
                    group.reward_terms.append(reward_terms(episode, verdict, cfg))
            progress.record_rollout(groups, dropped)
            rewards = reward_table(groups, step, cfg)  # (P, G)

            # 4. Advantage: how much better was each episode than its group?
            rows = [make_row(episode, cfg) for group in groups for episode in group.episodes]
            if cfg.reward_function or cfg.environment:  # your own code may fail on an episode
                handle_failures(groups, rows, rewards)  # edits its mask and reward in place
            if cfg.has_token_advantages:  # ZeroTIR's Reinforce++ or PPO
                add_token_advantages(models, rows, rewards, cfg)
            else:
                advantages = group_advantages(rewards)  # (P, G)
                for row, advantage in zip(rows, advantages.flatten().tolist(), strict=True):
                    row["advantages"] = [advantage if by_model else 0.0 for by_model in row["mask"]]
            progress.record_episodes(groups, rows)

            # 5. Update: make the better episodes more likely. Sampling is slow, so one rollout
            # feeds several updates. Each update has its own minibatch, and uses it once.
            updates = progress.begin_updates(split_into_minibatches(rows, cfg))
            make_updates(models, updates, cfg)

            progress.end_step()  # writes the metrics; evaluates and saves, when that is due


def reward_terms(episode: Episode, verdict: Verdict, cfg: Config) -> dict[str, float]:
    """Return an episode's "reward", and the terms that add up to it. All of them are logged."""
    return episode_reward(
        outcome=verdict.outcome,  # +1 if the grader found the answer right, and -1 if not
        calls=len(episode.calls),
        length=episode.response_length,
        max_length=cfg.max_response_tokens,
        overlong_buffer=cfg.overlong_buffer,
        # A score from your own reward or environment gets no bonus, which could change its ranking.
        tool_bonus=0 if verdict.is_score else cfg.tool_bonus,
        tool_bonus_cap=cfg.tool_bonus_cap,
        tool_bonus_when_right=cfg.tool_bonus_when_right,
    )


def reward_table(groups: list[Group], step: int, cfg: Config) -> Tensor:
    """Collect the rewards that the groups hold into one (P, G) tensor."""
    table = [[terms["reward"] for terms in group.reward_terms] for group in groups]
    if cfg.shuffle_rewards:  # a control experiment, which leaves nothing to learn
        rng = random.Random(f"{cfg.seed} {step}")
        table = [rng.sample(rewards, len(rewards)) for rewards in table]
    return torch.tensor(table, dtype=torch.float32).view(len(groups), cfg.group_size)


def make_row(episode: Episode, cfg: Config) -> Row:
    """Collect what an update needs of one episode. Each list has an entry for each token."""
    mask = list(episode.mask)  # a copy, so that editing a row leaves the episode as it is
    if cfg.mask_void and episode.stop == "no_answer":  # an option: do not train on such episodes
        mask = [0] * len(mask)
    return Row(
        tokens=list(episode.tokens),
        mask=mask,
        sampler_logprobs=list(episode.logprobs),
        # log p_old starts as the sampler's. `make_updates` explains when the trainer's is used.
        old_logprobs=list(episode.logprobs),
    )


def split_into_minibatches(rows: list[Row], cfg: Config) -> list[list[Row]]:
    """Split a step's rows into one minibatch for each update. A group stays whole."""
    row_numbers = torch.arange(len(rows)).view(-1, cfg.group_size)  # (P, G)
    minibatches = []
    for some_groups in row_numbers.tensor_split(cfg.updates_per_step):
        if len(some_groups) > 0:  # ZeroTIR's filter may leave fewer groups than updates
            minibatches.append([rows[number] for number in some_groups.flatten().tolist()])
    return minibatches


def make_updates(models: Models, updates: Updates, cfg: Config) -> None:
    """Make one update from each minibatch in `updates.todo`."""
    # The loss uses the ratio r = p / p_old: a token's probability now, over that at the step's
    # start. Until a weight moves, r should be 1. If p_old comes from the sampler, which rounds
    # differently, r is not quite 1. So the paper's recipe recomputes p_old in the trainer.
    if cfg.recompute_old_logprobs and not updates.done:  # a resume may begin mid-step
        # Score the later minibatches now, before a weight moves. The first minibatch needs no
        # extra pass: `backward` ignores its "old_logprobs", and takes its own p for p_old.
        for rows in updates.todo[1:]:
            scores = score_rows(models.policy, rows, cfg)  # a forward pass with no gradient
            for row, logprobs in zip(rows, scores, strict=True):
                row["old_logprobs"] = logprobs

    while updates.todo:
        rows = updates.todo[0]
        stats = backward(models, rows, cfg, is_first_update=not updates.done)
        if cfg.advantage == "ppo":
            stats["value_loss"] = update_critic(models, rows, updates.step, cfg)
        # This clips the gradient's norm, takes a step of AdamW, and zeroes the gradient.
        stats["grad_norm"] = models.policy.step(cfg.lr, cfg.max_grad_norm)
        # Only now do the rows leave `todo`, so a run that is stopped before this does them again.
        updates.todo.pop(0)
        updates.done.append(stats)


def backward(
    models: Models, rows: list[Row], cfg: Config, is_first_update: bool = False
) -> dict[str, float]:
    """Leave the gradient of one minibatch's loss in the policy, and return numbers for the log."""
    # A minibatch rarely fits in memory, so it is cut into micro-batches, which the ranks share.
    # All of them divide by the same N (`total_tokens`): how many tokens the model wrote in the
    # minibatch. So their gradients add up to that of the mean over tokens, however rows are cut.
    total_tokens = sum(sum(row["mask"]) for row in rows)
    stats = UpdateStats(total_tokens)

    # `micro_batches` yields this rank's share. It is also where Ctrl-C stops all ranks together.
    for micro in micro_batches(rows, cfg.micro_batch_tokens):
        # Score the tokens under the current weights. `logprobs` is (B, T).
        # `entropy` is None, since our loss does not use it. With with_entropy=True, it is (B, T).
        logprobs, entropy = models.policy.score(micro.batch, cfg.temperature, with_entropy=False)

        if cfg.recompute_old_logprobs and is_first_update:
            old_logprobs = logprobs.detach()  # the weights have not moved since sampling
        else:
            old_logprobs = micro.column("old_logprobs")  # that field of the rows, as (B, T)

        if cfg.sequence_ratio:  # a variant with one ratio for each episode
            loss, loss_stats = sequence_loss(logprobs, old_logprobs, micro, rows, cfg)
        else:
            loss, loss_stats = policy_loss(
                logprobs=logprobs,
                old_logprobs=old_logprobs,
                advantages=micro.column("advantages"),
                mask=micro.batch.mask,
                clip_low=cfg.clip_low,
                clip_high=cfg.clip_high,
                dual_clip=cfg.dual_clip,
                total_tokens=total_tokens,
                sampler_logprobs=micro.column("sampler_logprobs"),
                max_weight=cfg.max_importance_weight,
                ref_logprobs=reference_logprobs(models, micro, cfg),  # None without --kl-coef
                kl_coef=cfg.kl_in_loss,  # --kl-coef, or 0 where the KL is in the reward
            )

        models.policy.backward(loss)  # adds to the gradient so far; see policy/fsdp.py
        stats.add(micro, logprobs, loss_stats)

    return stats.over_all_ranks()


if __name__ == "__main__":
    run_command(train, sys.argv)  # turns the flags into a Config, and an error into one line
