"""train.py: the whole pipeline. Start reading at `train_rl`.

    evaluate -> SFT on trajectories -> evaluate -> RL on problems -> evaluate

    accelerate launch train.py [--recipe demo|smoke] [--help for every other flag]

One RL step:

    problems -> rollout -> episodes -> rewards -> advantages -> loss -> policy -> sampler

Imports: everything else.
"""

import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

from chat import Chat
from data import Problem, load_problems, load_trajectories, question_key
from evaluate import evaluate, load_agent, load_sets, sample_groups, tool_use
from grpo_tcr import group_advantages, policy_loss
from policy import Policy, best_device, compute_dtype, pack, padded, prepare_process
from recipes import Config, exit_on_bad_input, parse_config
from reward import is_correct, outcome_reward, overlong_penalty, tool_reward
from rollout import Agent, Episode
from runlog import RunLog, episode_record, report_selection, results_table
from sft import make_examples, sft

_GROUPS_SAVED = 8  # of each step, in episodes/


def train_rl(
    policy: Policy, agent: Agent, problems: list[Problem], log: RunLog, cfg: Config
) -> None:
    """GRPO-TCR. The sampler must already hold the policy's weights."""
    reference = policy.frozen_copy() if cfg.kl_coef else None
    stream = _shuffled_forever(problems, cfg.seed)
    for step in trange(1, cfg.steps + 1, desc="rl", leave=False):
        # Try each of P problems G times.
        started = time.perf_counter()
        chosen = list(islice(stream, cfg.problems_per_step))
        groups = sample_groups(
            agent, chosen, cfg.group_size, seed=f"{cfg.seed} {step}", temperature=cfg.temperature
        )

        # Judge each episode against the others of its group.
        grades = [[_grade(problem, e, cfg) for e in episodes] for problem, episodes in groups]
        rewards = torch.tensor([[grade["reward"] for grade in group] for group in grades])  # (P, G)
        if cfg.shuffle_rewards:
            rewards = rewards.gather(1, torch.rand(rewards.shape).argsort(1))
        advantages = group_advantages(rewards)  # (P, G)
        sampled = time.perf_counter()

        # Make the better episodes more likely. After the first update the policy is no longer
        # the one that sampled them, and the clip bounds how far it goes on stale data.
        updates = []
        for share in torch.arange(len(groups)).tensor_split(cfg.updates_per_step):
            episodes = [episode for index in share for episode in groups[index][1]]
            stats = _backward(policy, reference, episodes, advantages[share].flatten(), cfg)
            updates.append(stats | {"grad_norm": policy.step(cfg.lr, cfg.max_grad_norm)})
        agent.sampler.load_weights(policy.weights())

        trained = time.perf_counter()
        seconds = {"rollout_seconds": sampled - started, "update_seconds": trained - sampled}
        log.write_step({"step": step, **_metrics(groups, grades, advantages, updates), **seconds})
        log.write_episodes(f"step-{step:04d}", _records(agent.chat, groups, grades, advantages))


def _grade(problem: Problem, episode: Episode, cfg: Config) -> dict[str, float]:
    correct = is_correct(episode.reply, problem.answer)
    terms = {
        "outcome_reward": outcome_reward(correct),
        "tool_reward": tool_reward(
            correct,
            len(episode.calls),
            bonus=cfg.tool_bonus,
            cap=cfg.tool_bonus_cap,
            when_right=cfg.tool_bonus_when_right,
        ),
        "overlong_reward": overlong_penalty(
            episode.response_length, cfg.max_response_tokens, cfg.overlong_buffer
        ),
    }
    return {"reward": sum(terms.values()), "accuracy": float(correct), **terms}


def _backward(
    policy: Policy,
    reference: Policy | None,
    episodes: list[Episode],
    advantages: Tensor,  # one for each episode
    cfg: Config,
) -> dict[str, float]:
    """Build up the gradient of one update, a micro-batch at a time. Stats are means over tokens."""
    total_tokens = sum(sum(_loss_mask(episode, cfg)) for episode in episodes)
    stats: dict[str, float] = defaultdict(float, tokens=total_tokens)
    # A zero advantage gives no gradient: those episodes count in the mean, but skip the backward.
    for learns in (True, False):
        rows = [
            (episode, advantage)
            for episode, advantage in zip(episodes, advantages.tolist(), strict=True)
            if learns == bool(advantage or reference)
        ]
        sequences = [(episode.tokens, _loss_mask(episode, cfg)) for episode, _ in rows]
        for batch in pack(sequences, cfg.micro_batch_tokens):
            old_logprobs = padded([episode.logprobs for episode, _ in rows[batch.span]])
            with torch.set_grad_enabled(learns):
                logprobs, entropy = policy.score(batch, cfg.temperature)
            loss, loss_stats = policy_loss(
                logprobs,
                old_logprobs,
                padded([[advantage] for _, advantage in rows[batch.span]]),
                batch.mask,
                clip_low=cfg.clip_low,
                clip_high=cfg.clip_high,
                dual_clip=cfg.dual_clip,
                ref_logprobs=reference.score(batch, cfg.temperature)[0] if reference else None,
                kl_coef=cfg.kl_coef,
                total_tokens=total_tokens,
            )
            if learns:
                loss.backward()
            gap = (logprobs - old_logprobs)[batch.mask].abs()
            stats["logprob_gap"] += gap.sum().item() / max(1, total_tokens)
            stats["entropy"] += entropy.sum().item() / max(1, total_tokens)
            for name, value in loss_stats.items():
                stats[name] += value
    return stats


def _loss_mask(episode: Episode, cfg: Config) -> list[int]:
    void = cfg.mask_void and episode.stop == "no_answer"
    return [0] * len(episode.mask) if void else episode.mask


def _metrics(
    groups: list[tuple[Problem, list[Episode]]],
    grades: list[list[dict[str, float]]],
    advantages: Tensor,
    updates: list[dict[str, float]],
) -> dict[str, Any]:
    tokens = [update["tokens"] or 1e-9 for update in updates]  # as weights, never all 0
    return {
        **{name: fmean(g[name] for group in grades for g in group) for name in grades[0][0]},
        **tool_use([episode for _, episodes in groups for episode in episodes]),
        **{n: fmean([u[n] for u in updates], tokens) for n in ("entropy", "clip_fraction", "kl")},
        "zero_variance_groups": (advantages == 0).all(1).float().mean().item(),
        "logprob_gap": updates[0]["logprob_gap"],  # later updates see weights that have moved
        "grad_norm": fmean(update["grad_norm"] for update in updates),
    }


def _records(
    chat: Chat,
    groups: list[tuple[Problem, list[Episode]]],
    grades: list[list[dict[str, float]]],
    advantages: Tensor,
) -> Iterator[dict[str, Any]]:
    for group, (problem, episodes) in enumerate(groups[:_GROUPS_SAVED]):
        for index, (episode, grade) in enumerate(zip(episodes, grades[group], strict=True)):
            record = episode_record(chat, problem, episode, bool(grade["accuracy"]))
            yield record | grade | {"group": group, "advantage": advantages[group, index].item()}


def _shuffled_forever(problems: list[Problem], seed: int) -> Iterator[Problem]:
    for epoch in count():
        yield from random.Random(f"{seed} {epoch}").sample(problems, len(problems))


def _choose_problems(
    problems: list[Problem], chat: Chat, held_out: set[str], cfg: Config
) -> list[Problem]:
    kept: dict[str, Problem] = {}
    dropped: Counter[str] = Counter()
    for problem in problems:
        key = question_key(problem.question)
        if key in held_out:
            dropped["in an evaluation set"] += 1
        elif key in kept:
            dropped["repeated"] += 1
        elif len(chat.prompt(problem.question)) > cfg.max_prompt_tokens:
            dropped["over --max-prompt-tokens"] += 1
        else:
            kept[key] = problem
    report_selection(f"Problems in {cfg.problems}", len(kept), dropped)
    return list(kept.values())


def _show_solved(records: list[dict[str, Any]]) -> None:
    solved = [record for record in records if record["correct"]]
    if not solved:
        print("\nNo held-out episode was solved.")
        return
    best = max(solved, key=lambda record: any(call["ok"] for call in record["calls"]))
    print(f"\nOne solved episode:\n\n{best['question']}\n\n{best['response']}")


def _main() -> None:
    with exit_on_bad_input():  # all that can be wrong with the input shows here, before any work
        prepare_process()
        cfg = parse_config(sys.argv[1:])
        log = RunLog(cfg.out, cfg.recipe)
        problems, sets = load_problems(cfg.problems), load_sets(cfg)
        trajectories = None if cfg.trajectories is None else load_trajectories(cfg.trajectories)
        agent = load_agent(cfg)
        held_out = {question_key(problem.question) for own in sets.values() for problem in own}
        problems = _choose_problems(problems, agent.chat, held_out, cfg)
        examples = make_examples(trajectories, agent.chat, held_out, cfg) if trajectories else None
        dtype = compute_dtype(cfg.dtype)
        policy = Policy(cfg.model, dtype, cfg.weight_decay)
        log.start(cfg)
    hardware = f"{best_device()}, {torch.get_num_threads()} threads, {dtype}"
    print(f"Training {cfg.model} ({hardware}) into {log.folder}")
    torch.manual_seed(cfg.seed)
    scores: dict[str, Any] = {}

    def measure(stage: str) -> list[dict[str, Any]]:
        if not sets:
            return []
        scores[stage], records = evaluate(agent, sets, cfg, f"evaluate {stage}")
        log.write_eval(scores)
        log.write_episodes(f"eval-{stage}", records)
        print(f"Held-out accuracy, {stage}: {scores[stage]['avg']:.1%}")
        return records

    with agent.sandbox:
        measure("base")
        if examples:
            sft(policy, examples, cfg)
            policy.save(log.folder / "sft", agent.chat.tokenizer, agent.chat.stop_ids)
            agent.sampler.load_weights(policy.weights())
            measure("sft")
        train_rl(policy, agent, problems, log, cfg)
        policy.save(log.folder / "model", agent.chat.tokenizer, agent.chat.stop_ids)
        records = measure("rl")
    if sets:
        print(f"\n{results_table(scores)}")
        _show_solved(records)
    print(f"\nThe trained model is in {log.folder / 'model'}")


if __name__ == "__main__":
    _main()
