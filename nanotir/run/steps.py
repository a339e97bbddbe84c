"""What goes on around the steps of `train_rl`: metrics, evaluation, checkpoints and resuming."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm, trange

from nanotir import migration
from nanotir.chat import Chat
from nanotir.console import cut_off_note
from nanotir.data import Problem
from nanotir.errors import TrainingError
from nanotir.packing import Row
from nanotir.policy import LoraPolicy, Policy
from nanotir.ranks import take_imbalance
from nanotir.recipes import Config
from nanotir.rl.evaluation import evaluate
from nanotir.rl.grading import Group, report_failures
from nanotir.rl.metrics import RewardTerms, rollout_metrics, step_records, update_metrics
from nanotir.rl.models import load_models
from nanotir.rl.pool import Pool
from nanotir.rollout import Agent
from nanotir.run.checkpoint import Checkpoint, read_progress
from nanotir.run.folder import RunLog
from nanotir.run.saved_model import save_model

_Sets = dict[str, list[Problem]]


class Run:
    """The state of the RL stage. In a `with`, it resumes from the checkpoint, and any exit saves.

    The checkpoint's notes hold "pool", the groups that carry over to the next step. From a step's
    sampling to its end they also hold "work": its "metrics", the minibatches still "todo", and the
    stats of the "updates" that are done. So a stop between two updates loses nothing.
    """

    def __init__(
        self,
        policy: Policy,
        agent: Agent,
        problems: list[Problem],
        sets: _Sets,
        log: RunLog,
        cfg: Config,
        reward_terms: RewardTerms,
    ) -> None:
        if isinstance(policy, LoraPolicy):
            if read_progress(log.folder).get("stage") != "rl":
                policy.absorb_adapter()  # SFT's, so that the frozen weights are where RL began
        elif cfg.lora_rank:
            raise ValueError("lora_rank is set, so pass a LoraPolicy(model, dtype, lora_rank=...).")
        self.models = load_models(policy, _start_of_rl(policy, agent.chat, log, cfg), cfg)
        policy.set_betas(cfg.adam_betas)
        if self.models.critic is not None:
            self.models.critic.set_betas(cfg.adam_betas)
        self._agent = agent
        self._sets = sets
        self._log = log
        self._cfg = cfg
        self._checkpoint = Checkpoint(log.folder, "rl", policy, self.models.critic)
        self._notes = self._checkpoint.notes
        self._reward_terms = reward_terms
        self._clock = time.perf_counter()
        if "pool" in self._notes:
            migration.add_problems(self._notes["pool"], problems, agent.chat, cfg.seed)
        self.pool = Pool(agent, problems, cfg, self._notes.get("pool"))
        log.rewind(self._checkpoint.step)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._checkpoint.__exit__(error_type)

    @property
    def step(self) -> int:
        return self._checkpoint.step + 1

    @property
    def is_first_update(self) -> bool:
        """Whether the weights are still those with which this step began."""
        return not self._notes["work"]["updates"]

    def steps(self) -> Iterator[int]:
        """Yield the number of each step that is left. After each, log, evaluate and save."""
        if "work" in self._notes:  # a stop had cut this step in two
            self._end_step(self.step)
        for step in trange(self.step, self._cfg.steps + 1, desc="rl", leave=False):
            self._lap()
            take_imbalance()  # an evaluation's does not count
            yield step
            self._end_step(step)

    def record_rollout(self, groups: list[Group]) -> None:
        """Measure the step's episodes, with any that the group filter has dropped."""
        cfg, sampled = self._cfg, groups + self.pool.dropped
        report_failures([verdict for group in sampled for verdict in group.verdicts], cfg)
        self._metrics = {
            "step": self.step,
            "rollout_seconds": self._lap(),
            "update_seconds": 0.0,
            "rank_imbalance": take_imbalance(),
            **rollout_metrics(sampled, self._reward_terms, cfg),
            "trained_groups": len(groups),
            "dropped_groups": len(self.pool.dropped),
            "max_age": self.pool.max_age,
        }

    def queue_minibatches(self, groups: list[Group], rows: list[Row]) -> None:
        """Log the step's episodes, and split their rows among its updates."""
        records = step_records(self._agent.chat, groups, rows, self._reward_terms, self._cfg)
        self._log.write_episodes(f"step-{self.step:04d}", records)
        todo = _split(rows, self._cfg)
        self._notes["work"] = {"metrics": self._metrics, "todo": todo, "updates": []}
        self._notes["pool"] = self.pool.state()

    def minibatches_left(self) -> list[list[Row]]:
        return list(self._notes["work"]["todo"]) if "work" in self._notes else []

    def record_update(self, stats: dict[str, float]) -> None:
        work = self._notes["work"]
        work["metrics"]["update_seconds"] += self._lap()
        work["updates"].append(stats)
        del work["todo"][0]

    def _lap(self) -> float:
        """Return the seconds since the last call."""
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before

    def _end_step(self, step: int) -> None:
        cfg, log, agent, policy = self._cfg, self._log, self._agent, self.models.policy
        work = self._notes["work"]
        # The policy skips an update whose gradient is not finite.
        taken = [stats for stats in work["updates"] if math.isfinite(stats["grad_norm"])]
        skipped = {"skipped_updates": len(work["updates"]) - len(taken)}
        metrics = work["metrics"] | update_metrics(taken) | skipped
        metrics.setdefault("entropy", None)  # earlier releases measured it in the updates
        log.write_step(metrics, cfg)
        if self._sets and _is_due(step, cfg.eval_every):
            scores = evaluate_policy(policy, agent, self._sets, f"step-{step:04d}", log, cfg)
            log.write_step_eval(step, scores)
        if _is_due(step, cfg.keep_every):
            save_model(policy, log.folder / f"step-{step}", agent.chat, cfg, log.trained_on)

        self._checkpoint.step = step
        del self._notes["work"]
        empty_steps = 0 if work["updates"] else self._notes.get("empty_steps", 0) + 1
        self._notes["empty_steps"] = empty_steps
        if empty_steps >= cfg.max_empty_steps and step < cfg.steps:
            _give_up(empty_steps, work["metrics"]["accuracy"])
        is_milestone = _is_due(step, cfg.keep_every) or step == cfg.steps
        if cfg.save_every and (_is_due(step, cfg.save_every) or is_milestone):
            self._checkpoint.save()


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _split(rows: list[Row], cfg: Config) -> list[list[Row]]:
    """Split a step's rows into minibatches. A group stays whole."""
    indices_by_group = torch.arange(len(rows)).view(-1, cfg.group_size)  # (P, G)
    minibatches = []
    for indices in indices_by_group.tensor_split(cfg.updates_per_step):
        if len(indices) > 0:
            minibatches.append([rows[index] for index in indices.flatten().tolist()])
    return minibatches


def _give_up(steps: int, accuracy: float) -> None:
    raise TrainingError(
        f"for {steps} steps in a row no group was within --group-accuracy, so nothing was "
        f"learnt. The model is right {accuracy:.0%} of the time: give it "
        f"{'easier' if accuracy < 0.5 else 'harder'} problems. Or resume this run, which is "
        "saved, with more --max-refills or --max-empty-steps."
    )


def evaluate_policy(
    policy: Policy, agent: Agent, sets: _Sets, name: str, log: RunLog, cfg: Config
) -> dict[str, Any]:
    agent.sampler.load_weights(policy.weights())
    scores, episodes = evaluate(agent, sets, cfg, f"evaluate {name}")
    agent.sampler.sleep()
    log.write_episodes(f"eval-{name}", episodes)
    problems = f"{scores['problems']} problems of {', '.join(sets)}"
    tqdm.write(
        f"Held-out accuracy, {name}: {scores['avg']:.1%}{cut_off_note(scores)} on {problems}"
    )
    return scores


def _start_of_rl(policy: Policy, chat: Chat, log: RunLog, cfg: Config) -> str:
    """Return a folder with the weights that RL starts from, for the reference and the critic."""
    if not cfg.kl_coef and cfg.advantage != "ppo":
        return cfg.model  # there is neither
    if read_progress(log.folder).get("stage") == "rl":
        for folder in (log.folder / "rl-start", log.folder / "sft"):
            if folder.exists():
                return str(folder)
    elif policy.stored_in is None:  # a program has trained the policy, and has not saved it
        save_model(policy, log.folder / "rl-start", chat, cfg, log.trained_on)
    return policy.stored_in or cfg.model
