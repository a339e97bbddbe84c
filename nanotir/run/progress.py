"""What goes on around the steps of `train_rl`: metrics, evaluation, checkpoints and resuming."""

import math
import time
from dataclasses import dataclass
from typing import Any, Self

from tqdm import tqdm

from nanotir import migration
from nanotir.chat import Chat
from nanotir.console import cut_off_note, mean_score
from nanotir.data import Problem
from nanotir.errors import TrainingError
from nanotir.packing import Row
from nanotir.policy import LoraPolicy, Policy
from nanotir.ranks import imbalance_since_last_call
from nanotir.recipes import Config
from nanotir.rl.evaluation import evaluate
from nanotir.rl.grading import Group, report_failures
from nanotir.rl.metrics import rollout_metrics, step_records, update_metrics
from nanotir.rl.models import load_models
from nanotir.rollout import Agent, Sampling
from nanotir.run.checkpoint import Checkpoint, is_due, read_progress
from nanotir.run.folder import RunFolder
from nanotir.run.saved_model import save_model
from nanotir.user.time_limits import note_blocked_calls_in
from nanotir.variants.pool import Pool

_Sets = dict[str, list[Problem]]


@dataclass(frozen=True)
class Updates:
    """The updates of one step. A checkpoint holds these very lists, so a stop loses none of it."""

    step: int
    todo: list[list[Row]]  # the minibatches that are left
    done: list[dict[str, float]]  # the numbers that each finished update has logged


class Progress:
    """How far RL has come. It resumes from the checkpoint. In a `with`, an early exit saves.

    The checkpoint's notes hold "pool", the groups that carry over to the next step. From
    `begin_updates` to `end_step` they also hold "work": the step's "metrics", the minibatches that
    are still "todo", and the stats of the "updates" that are done.
    """

    def __init__(
        self,
        policy: Policy,
        agent: Agent,
        problems: list[Problem],
        sampling: Sampling,
        eval_sets: _Sets,
        folder: RunFolder,
        cfg: Config,
    ) -> None:
        if isinstance(policy, LoraPolicy):
            if read_progress(folder.path).get("stage") != "rl":
                policy.absorb_adapter()  # SFT's, so that the frozen weights are where RL began
        elif cfg.lora_rank:
            raise ValueError("lora_rank is set, so pass a LoraPolicy(model, dtype, lora_rank=...).")
        self.models = load_models(policy, _start_of_rl(policy, agent.chat, folder, cfg), cfg)
        policy.set_betas(cfg.adam_betas)
        if self.models.critic is not None:
            self.models.critic.set_betas(cfg.adam_betas)
        self._agent = agent
        self._eval_sets = eval_sets
        self._folder = folder
        self._cfg = cfg
        self._checkpoint = Checkpoint(folder.path, "rl", policy, self.models.critic)
        self._notes = self._checkpoint.notes
        if "pool" in self._notes:
            migration.add_problems(self._notes["pool"], problems, agent.chat, cfg.seed)
        self.pool = Pool(agent, problems, sampling, cfg, self._notes.get("pool"))
        folder.rewind(self.steps_done)
        self._begin_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if "work" in self._notes:  # the resumed step adds its own time to this
            self._notes["work"]["metrics"]["update_seconds"] += self._lap()
        self._checkpoint.__exit__(error_type)

    @property
    def steps_done(self) -> int:
        return self._checkpoint.step

    @property
    def updates(self) -> Updates | None:
        """The updates of the step that is under way, or None if no step has come that far."""
        work = self._notes.get("work")
        return Updates(self.steps_done + 1, work["todo"], work["updates"]) if work else None

    def record_rollout(self, groups: list[Group], dropped: list[Group]) -> None:
        """Measure the step's episodes, and stop if the user's reward has failed on all of them."""
        sampled = groups + dropped
        report_failures([verdict for group in sampled for verdict in group.verdicts], self._cfg)
        self._metrics = {
            "step": self.steps_done + 1,
            "rollout_seconds": self._lap(),
            "update_seconds": 0.0,
            "rank_imbalance": imbalance_since_last_call(),
            **rollout_metrics(sampled, self._agent.chat, self._cfg),
            "trained_groups": len(groups),
            "dropped_groups": len(dropped),
            "max_age": self.pool.max_age,
        }

    def record_episodes(self, groups: list[Group], rows: list[Row]) -> None:
        """Save a few of the step's groups, with their rewards and advantages, for the report."""
        records = step_records(self._agent.chat, groups, rows)
        self._folder.write_episodes(f"step-{self.steps_done + 1:04d}", records)

    def begin_updates(self, minibatches: list[list[Row]]) -> Updates:
        """Put the step's minibatches into the notes, so that a stop from now on keeps them."""
        updates = Updates(self.steps_done + 1, todo=minibatches, done=[])
        work = {"metrics": self._metrics, "todo": updates.todo, "updates": updates.done}
        self._notes["work"] = work
        self._notes["pool"] = self.pool.state()
        return updates

    def end_step(self) -> None:
        """Write the step's metrics. Then evaluate, keep the model and save, if each is due."""
        step = self.steps_done + 1
        cfg, folder, agent, policy = self._cfg, self._folder, self._agent, self.models.policy
        work = self._notes["work"]
        work["metrics"]["update_seconds"] += self._lap()
        folder.write_step(_step_metrics(work), cfg)
        if self._eval_sets and is_due(step, cfg.eval_every):
            name = f"step-{step:04d}"
            scores = evaluate_policy(policy, agent, self._eval_sets, name, folder, cfg)
            folder.write_step_eval(step, scores)
        if is_due(step, cfg.keep_every):
            save_model(policy, folder.path / f"step-{step}", agent.chat, cfg, folder.trained_on)

        self._checkpoint.step = step
        del self._notes["work"]
        empty_steps = 0 if work["updates"] else self._notes.get("empty_steps", 0) + 1
        self._notes["empty_steps"] = empty_steps
        if empty_steps >= cfg.max_empty_steps and step < cfg.steps:
            _give_up(empty_steps, work["metrics"]["accuracy"])
        is_milestone = is_due(step, cfg.keep_every) or step == cfg.steps
        if is_milestone and cfg.saves_regularly:
            self._checkpoint.save()
        else:
            self._checkpoint.save_if_due(cfg.save_every, cfg.save_minutes)
        self._begin_step()

    def _begin_step(self) -> None:
        """Start timing a step. What came before it, such as an evaluation, does not count."""
        note_blocked_calls_in(self._folder.path / f"blocked-step-{self.steps_done + 1:04d}.jsonl")
        imbalance_since_last_call()
        self._clock = time.perf_counter()

    def _lap(self) -> float:
        """Return the seconds since the last call."""
        before = self._clock
        self._clock = time.perf_counter()
        return self._clock - before


def _step_metrics(work: dict[str, Any]) -> dict[str, Any]:
    """Return a step's line of metrics.jsonl: the numbers of its rollout and of its updates."""
    # The policy skips an update whose gradient is not finite.
    taken = [stats for stats in work["updates"] if math.isfinite(stats["grad_norm"])]
    skipped = {"skipped_updates": len(work["updates"]) - len(taken)}
    metrics = work["metrics"] | update_metrics(taken) | skipped
    metrics.setdefault("entropy", None)  # a step that an earlier release began has none
    return metrics


def _give_up(steps: int, accuracy: float) -> None:
    """End a run in which the group filter has left nothing to train on for too long."""
    raise TrainingError(
        f"for {steps} steps in a row no group was within --group-accuracy, so nothing was "
        f"learnt. The model is right {accuracy:.0%} of the time: give it "
        f"{'easier' if accuracy < 0.5 else 'harder'} problems. (If your reward is a score, each "
        "group's scores were all equal.) Or resume this run, which is saved, with more "
        "--max-refills or --max-empty-steps."
    )


def evaluate_policy(
    policy: Policy, agent: Agent, sets: _Sets, name: str, folder: RunFolder, cfg: Config
) -> dict[str, Any]:
    """Score the policy's present weights, save the episodes under `name`, and print a line."""
    note_blocked_calls_in(folder.path / f"blocked-eval-{name}.jsonl")
    agent.sampler.load_weights(policy.weights())
    scores, episodes = evaluate(agent, sets, cfg, f"evaluate {name}")
    agent.sampler.sleep()
    folder.write_episodes(f"eval-{name}", episodes)
    problems = f"{scores['problems']} problems of {', '.join(sets)}"
    line = f"Held-out accuracy, {name}: {scores['avg']:.1%}{cut_off_note(scores)} on {problems}"
    if "score" in scores:
        line += f"; mean score {mean_score(scores)}"
    tqdm.write(line)
    return scores


def _start_of_rl(policy: Policy, chat: Chat, folder: RunFolder, cfg: Config) -> str:
    """Return a folder with the weights that RL starts from, for the reference and the critic."""
    if not cfg.kl_coef and cfg.advantage != "ppo":
        return cfg.model  # there is neither
    if read_progress(folder.path).get("stage") == "rl":
        for model in (folder.path / "rl-start", folder.path / "sft"):
            if model.exists():
                return str(model)
    elif policy.stored_in is None:  # a program has trained the policy, and has not saved it
        save_model(policy, folder.path / "rl-start", chat, cfg, folder.trained_on)
    return policy.stored_in or cfg.model
