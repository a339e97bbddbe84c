"""train.py: the whole pipeline. Start reading at `train_rl`.

    evaluate -> SFT on trajectories -> evaluate -> (filter) -> RL on problems -> evaluate

    accelerate launch train.py [--recipe NAME] [--help for every other flag]

One RL step:

    problems -> rollout -> groups of episodes -> rewards -> advantages -> loss -> policy -> sampler

Every rank runs all of this. Run the same command with the same --out, and it goes on from the
last checkpoint.

Imports: everything else.
"""

import sys
from collections import Counter
from typing import Any

import torch
from tqdm import tqdm, trange

from advantages import make_rows
from chat import Chat
from checkpoint import Checkpoint
from data import Problem, load_problems, load_trajectories, question_key
from dry_run import dry_run
from evaluate import evaluate, load_agent, load_chat, load_sets
from metrics import records, rollout_metrics, timed, update_metrics
from policy import Policy, compute_dtype
from pool import Pool
from ranks import RANK, RANKS, best_device, joined, stoppable
from recipes import Config, exit_on_bad_input, parse_config
from report import write_report
from rollout import Agent
from runlog import RunLog, report_selection, results_table
from sft import make_examples, sft
from sweep import filter_problems
from update import Row, load_models, recompute_old_logprobs, update

_Sets = dict[str, list[Problem]]


def train_rl(
    policy: Policy, agent: Agent, problems: list[Problem], sets: _Sets, log: RunLog, cfg: Config
) -> None:
    """Every algorithm's loop, from the weights that `policy` was loaded or fine-tuned to."""
    models = load_models(policy, _newest_model(log, cfg), cfg)
    with Checkpoint(log.folder, "rl", policy, models.critic) as done:
        log.rewind(done.step)
        pool = Pool(agent, problems, cfg, done.notes.get("pool"))
        for step in trange(done.step + 1, cfg.steps + 1, desc="rl", leave=False):
            work = done.notes.get("work")  # left by a stop between this step's updates
            if work is None:
                metrics: dict[str, Any] = {"step": step}

                # 1. Try each of P problems G times with the newest weights, and grade each try.
                with timed(metrics, "rollout_seconds"):
                    agent.sampler.load_weights(policy.weights())
                    batch, dropped, counts = pool.take(step)
                    agent.sampler.sleep()

                # 2. Compare each episode's reward with the others'. That is its advantage.
                with timed(metrics, "update_seconds"):
                    rows = make_rows(models, batch, step, cfg)

                log.write_episodes(f"step-{step:04d}", records(agent.chat, batch, rows, cfg))
                metrics |= rollout_metrics(batch + dropped, cfg) | counts
                work = {"metrics": metrics, "todo": _deal(rows, cfg), "updates": []}
                done.notes.update(work=work, pool=pool.state())

            # 3. Make the better episodes more likely. After the first update the policy is no
            # longer the one that sampled them, and the clip bounds how far it goes on stale data.
            with timed(work["metrics"], "update_seconds"):
                if cfg.recompute_old_logprobs and not work["updates"]:
                    recompute_old_logprobs(policy, work["todo"], cfg)
                while work["todo"]:
                    work["updates"].append(update(models, work["todo"][0], step, cfg))
                    del work["todo"][0]

            log.write_step(work["metrics"] | update_metrics(work["updates"]))
            _end_step(done, policy, agent, sets, log, cfg)


def _deal(rows: list[Row], cfg: Config) -> list[list[Row]]:
    """The rows of each update. A group stays whole."""
    shares = torch.arange(len(rows)).view(-1, cfg.group_size).tensor_split(cfg.updates_per_step)
    return [[rows[index] for index in share.flatten()] for share in shares if len(share)]


def _end_step(
    done: Checkpoint, policy: Policy, agent: Agent, sets: _Sets, log: RunLog, cfg: Config
) -> None:
    """Evaluate and save, where that is due."""
    step, notes = done.step + 1, done.notes
    if _is_due(step, cfg.eval_every) and sets:
        log.write_step_eval(step, _measure(policy, agent, sets, f"step-{step:04d}", log, cfg))
    if _is_due(step, cfg.keep_every):
        policy.save(log.folder / f"step-{step}", agent.chat.tokenizer, agent.chat.stop_ids)
    done.step, work = step, notes.pop("work")
    notes["empty_steps"] = 0 if work["updates"] else notes.get("empty_steps", 0) + 1
    if notes["empty_steps"] >= cfg.max_empty_steps and step < cfg.steps:
        done.save()
        _give_up(notes["empty_steps"], work["metrics"]["accuracy"])
    if _is_due(step, cfg.save_every) or _is_due(step, cfg.keep_every) or step == cfg.steps:
        done.save()


def _give_up(steps: int, accuracy: float) -> None:
    sys.exit(
        f"error: for {steps} steps in a row no group was within --group-accuracy, so nothing was "
        f"learnt. The model is right {accuracy:.0%} of the time: give it "
        f"{'easier' if accuracy < 0.5 else 'harder'} problems. Or resume this run, which is "
        "saved, with more --max-refills or --max-empty-steps."
    )


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _measure(
    policy: Policy, agent: Agent, sets: _Sets, name: str, log: RunLog, cfg: Config
) -> dict[str, Any]:
    agent.sampler.load_weights(policy.weights())
    scores, records = evaluate(agent, sets, cfg, f"evaluate {name}")
    agent.sampler.sleep()
    log.write_episodes(f"eval-{name}", records)
    tqdm.write(f"Held-out accuracy, {name}: {scores['avg']:.1%}")
    return scores


def _newest_model(log: RunLog, cfg: Config) -> str:
    """The model that the last finished stage left."""
    saved = [log.folder / name for name in ("model", "sft") if (log.folder / name).exists()]
    return str(saved[0]) if saved else cfg.model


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


def _filtered(
    policy: Policy, agent: Agent, problems: list[Problem], k: int, log: RunLog, cfg: Config
) -> list[Problem]:
    file = log.folder / "filtered.jsonl"
    with exit_on_bad_input():
        if not file.exists():
            agent.sampler.load_weights(policy.weights())
            filter_problems(agent, problems, k, cfg, file)
            agent.sampler.sleep()
        return load_problems(file)


def _show_solved(log: RunLog) -> None:
    solved = [record for record in log.read_episodes("eval-rl") if record["correct"]]
    if not solved:
        print("\nNo held-out episode was solved.")
        return
    best = max(solved, key=lambda record: any(call["ok"] for call in record["calls"]))
    print(f"\nOne solved episode:\n\n{best['question']}\n\n{best['response']}")


def _run(cfg: Config, log: RunLog) -> None:
    with exit_on_bad_input():  # all that can be wrong with the input shows here, before any work
        problems, sets = load_problems(cfg.problems, cfg.columns), load_sets(cfg)
        trajectories = load_trajectories(cfg.trajectories, cfg.columns) if cfg.trajectories else []
        held_out = [problem for own in sets.values() for problem in own]
        log.check(cfg, problems=problems, trajectories=trajectories, eval_problems=held_out)
        chat, keys = load_chat(cfg), {question_key(problem.question) for problem in held_out}
        problems = _choose_problems(problems, chat, keys, cfg)
        examples = make_examples(trajectories, chat, keys, cfg) if trajectories else []
        if cfg.dry_run:
            return dry_run(cfg, chat, problems, held_out, examples)
        agent, dtype = load_agent(cfg, chat, held_out), compute_dtype(cfg.dtype)
        agent.sampler.sleep()
        log.start(cfg)
        start = _newest_model(log, cfg)
        policy = Policy(start, dtype, cfg.weight_decay, cfg.gradient_checkpointing)
    hardware = f"{RANKS} x {best_device()}, {torch.get_num_threads()} threads, {dtype}"
    print(f"Training {cfg.model} ({hardware}) into {log.folder}")
    print(f"To resume: {log.resume_command()}")
    scores = log.read_eval()

    def measure(stage: str) -> None:
        if sets and stage not in scores:
            scores[stage] = _measure(policy, agent, sets, stage, log, cfg)
            log.write_eval(scores)

    with agent.sandbox, stoppable(f"Stopped. To resume: {log.resume_command()}"):
        measure("base")
        if examples:
            if not (log.folder / "sft").exists():
                sft(policy, examples, cfg, log.folder)
                policy.save(log.folder / "sft", chat.tokenizer, chat.stop_ids)
            measure("sft")
        if not (log.folder / "model").exists():
            if cfg.filter_k:
                problems = _filtered(policy, agent, problems, cfg.filter_k, log, cfg)
            train_rl(policy, agent, problems, sets, log, cfg)
            policy.save(log.folder / "model", chat.tokenizer, chat.stop_ids)
        measure("rl")
    if sets and RANK == 0:
        print(f"\n{results_table(scores)}")
        _show_solved(log)
    print(f"\nThe trained model is in {log.folder / 'model'}")
    if RANK == 0:
        print(f"Curves and episodes: {write_report([log.folder])}")
    agent.sampler.close()


def _main() -> None:
    with exit_on_bad_input():
        cfg = parse_config(sys.argv[1:])
    with joined(cfg.collective_timeout, cfg.deterministic):
        with exit_on_bad_input():
            log = RunLog(cfg.out, cfg.recipe, script="train")
        with log:
            _run(cfg, log)


if __name__ == "__main__":
    _main()
