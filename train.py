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
                token, and `policy.step` is one update)
    minibatch   the groups of one update. A step has a few
    update      one optimizer step
    rank        one process of the run. Each GPU has one, and all run this same script

Every rank holds all the data and all the episodes, and does its share of the computing.
"""

import random
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nanotir.data import Problem, draw_problems
from nanotir.flags import run_command
from nanotir.grpo_tcr import group_advantages, policy_loss
from nanotir.packing import Row, micro_batches
from nanotir.policy import Policy
from nanotir.ranks import share
from nanotir.recipes import Config
from nanotir.reward import episode_reward
from nanotir.rl.grading import Grader, Group, Verdict, as_groups
from nanotir.rl.metrics import UpdateStats
from nanotir.rl.models import Models, score_rows
from nanotir.rl.ppo import add_token_advantages, update_critic
from nanotir.rl.shortcut import mark_idle_rows, without_idle
from nanotir.rl.variants import reference_logprobs, sequence_loss
from nanotir.rollout import Agent, Episode, rollout
from nanotir.run.folder import RunLog
from nanotir.run.pipeline import open_pipeline
from nanotir.run.steps import Run
from nanotir.sft import make_examples, sft


def train(cfg: Config, argv: Sequence[str] = ()) -> dict[str, Any]:
    """Run the stages, and return the held-out scores of each: "base", "sft" and "rl".

    If the folder `cfg.out` holds an unfinished run, that run resumes. `argv` is the command line,
    if there is one, so that the run can print how to resume it.
    """
    # This reads and checks the data, tokenizes it with `make_examples`, and loads the model.
    with open_pipeline(cfg, make_examples, argv) as pipeline:
        if cfg.dry_run:
            return {}
        cfg = pipeline.cfg  # a resumed run keeps the settings that it began with
        policy, agent, log = pipeline.policy, pipeline.agent, pipeline.log

        pipeline.evaluate("base")

        if pipeline.sft_examples:
            if not pipeline.is_done("sft"):
                sft(policy, pipeline.sft_examples, cfg, log.folder, log.track)
                pipeline.save("sft")
            pipeline.evaluate("sft")

        if not pipeline.is_done("rl"):
            train_rl(policy, agent, pipeline.rl_problems(), pipeline.eval_sets, log, cfg)
            pipeline.save("rl")
        pipeline.evaluate("rl")

        return pipeline.scores


def train_rl(
    policy: Policy,
    agent: Agent,  # holds the sampler, and the sandbox that runs the model's code
    problems: list[Problem],
    eval_sets: dict[str, list[Problem]],  # held-out problems, for evaluation only
    log: RunLog,  # the run folder
    cfg: Config,
) -> None:
    """Improve `policy` by RL. Each step works on P problems, with G episodes of each."""
    # `run` logs metrics, evaluates, saves checkpoints and resumes from them.
    with Run(policy, agent, problems, eval_sets, log, cfg, reward_terms) as run:
        if run.minibatches_left():  # the run was stopped between two updates: finish that step
            make_updates(run, cfg)

        for step in run.steps():  # 1, 2, 3, ...
            # 1. Sync. vLLM wakes up, and gets the newest weights from FSDP's shards.
            agent.sampler.load_weights(policy.weights())

            # 2. Sample G episodes of each problem, running the model's code, and grade them.
            if cfg.group_accuracy or cfg.max_age or cfg.environment:  # options, off by default
                groups = run.pool.take(step)  # `sample_groups` with those options; skip it for now
            else:
                groups = sample_groups(agent, problems, step, cfg)
            agent.sampler.sleep()  # its GPU memory goes to the trainer
            run.record_rollout(groups)

            # 3. Reward: right or wrong, plus the tool bonus, plus the overlong penalty.
            rewards = group_rewards(groups, step, cfg)  # (P, G)

            # 4. Advantage: how much better was each episode than its group?
            rows = [make_row(episode, cfg) for group in groups for episode in group.episodes]
            if cfg.advantage == "grpo":
                advantages = group_advantages(rewards)  # (P, G)
                for row, advantage in zip(rows, advantages.flatten().tolist(), strict=True):
                    row["advantages"] = [advantage if by_model else 0.0 for by_model in row["mask"]]
            else:  # PPO or Reinforce++, where each token has an advantage of its own
                add_token_advantages(run.models, rows, rewards, cfg)

            # 5. Update: make the better episodes more likely. Sampling is slow, so one rollout
            # feeds several updates. Each gets the next few whole groups, and uses them once.
            run.queue_minibatches(groups, rows)
            make_updates(run, cfg)


def sample_groups(agent: Agent, problems: list[Problem], step: int, cfg: Config) -> list[Group]:
    """Sample and grade G episodes for each of this step's P problems."""
    problems_before = (step - 1) * cfg.problems_per_step
    drawn = draw_problems(problems, problems_before, cfg.problems_per_step, cfg.seed)
    asked = [problem for problem in drawn for _ in range(cfg.group_size)]  # one for each episode

    # `share`, below, calls `sample_my_part` on each rank, then gives all ranks all the results.
    # Rank 3 of 8 gets [3::8], so a hard problem's long episodes are spread over the ranks.
    def sample_my_part(part: slice) -> list[tuple[Episode, Verdict]]:
        with Grader(asked[part], agent.sandbox, cfg) as grader:  # it calls reward.py's `grade`
            rollout(
                agent,
                [cfg.phrase(problem.question, problem.domain) for problem in asked[part]],
                seed=f"{cfg.seed} rl",
                temperature=cfg.temperature,
                # An episode's seed is from its index in the run: the same on 1 GPU and on 8.
                first_index=problems_before * cfg.group_size + part.start,
                stride=part.step,  # the number of ranks
                on_end=grader.add,  # an episode is graded while the others go on
            )
            return grader.results()

    return as_groups(drawn, share(len(asked), sample_my_part))  # all the sampling happens here


def group_rewards(groups: list[Group], step: int, cfg: Config) -> Tensor:
    """Return the reward of each episode of each group, as a (P, G) tensor."""
    rng = random.Random(f"{cfg.seed} {step}")
    table = torch.zeros(len(groups), cfg.group_size)
    for number, group in enumerate(groups):
        rewards = []
        for episode, verdict in zip(group.episodes, group.verdicts, strict=True):
            rewards.append(reward_terms(episode, verdict, cfg)["reward"])
        if cfg.shuffle_rewards:  # a control experiment, which leaves nothing to learn
            rewards = rng.sample(rewards, len(rewards))
        table[number] = torch.tensor(rewards)
    return table


def reward_terms(episode: Episode, verdict: Verdict, cfg: Config) -> dict[str, float]:
    """Return an episode's "reward", and the terms that add up to it. `run` logs them all."""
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


def make_row(episode: Episode, cfg: Config) -> Row:
    """Collect what an update needs of one episode. Each list has an entry for each token."""
    mask = episode.mask
    if cfg.mask_void and episode.stop == "no_answer":  # an option: do not train on such episodes
        mask = [0] * len(mask)
    return Row(
        tokens=episode.tokens,
        mask=mask,
        sampler_logprobs=episode.logprobs,
        old_logprobs=episode.logprobs,  # log p_old, unless --recompute-old-logprobs replaces it
    )


def make_updates(run: Run, cfg: Config) -> None:
    """Make one update from each minibatch that the step has left."""
    minibatches = run.minibatches_left()
    # To save time, `without_idle` skips idle rows: those that give no gradient. A row with
    # advantage 0 may still give one, as through a KL term. So `mark_idle_rows` tests such rows by
    # calling `backward` with made-up log-probs. The policy's own gradient is not touched.
    for rows in minibatches:
        mark_idle_rows(backward, run.models, rows, cfg)

    # Until a weight moves, r = p / p_old should be 1. With the sampler's p_old it is not quite 1,
    # as the sampler rounds differently. So the paper's recipe recomputes p_old in the trainer.
    if cfg.recompute_old_logprobs and run.is_first_update:  # a resume may begin mid-step
        # The first minibatch needs no such pass: its p_old is the p that `backward` computes.
        for rows in map(without_idle, minibatches[1:]):
            scores = score_rows(run.models.policy, rows, cfg)  # shared among ranks; no gradient
            for row, logprobs in zip(rows, scores, strict=True):
                row["old_logprobs"] = logprobs

    for rows in minibatches:
        stats = backward(run.models, rows, cfg, run.is_first_update)
        if cfg.advantage == "ppo":
            stats["value_loss"] = update_critic(run.models, rows, run.step, cfg)
        # This clips the gradient's norm, takes a step of AdamW, and zeroes the gradient.
        stats["grad_norm"] = run.models.policy.step(cfg.lr, cfg.max_grad_norm)
        run.record_update(stats)  # this minibatch is done, and `is_first_update` is now False


def backward(
    models: Models, rows: list[Row], cfg: Config, is_first_update: bool = False
) -> dict[str, float]:
    """Leave the gradient of one minibatch's loss in the policy, and return numbers for the log."""
    # A minibatch rarely fits in memory, so it is cut into micro-batches, which the ranks share.
    # All of them divide by the same N, the model's tokens in the whole minibatch. So their
    # gradients add up to that of the mean over tokens, however the rows are cut.
    total_tokens = sum(sum(row["mask"]) for row in rows)
    stats = UpdateStats(total_tokens)

    for micro in micro_batches(without_idle(rows), cfg.micro_batch_tokens):
        # Score the tokens under the current weights. `logprobs` is (B, T). So is `entropy`, for a
        # loss that asks for it; ours does not, and gets None.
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
