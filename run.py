"""run.py: the book-keeping around the stages. It sets up, resumes, times, evaluates and saves.

Pipeline   a whole run of train.py: its data, its model and its run folder
Run        the RL stage within it, step by step
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from tqdm import tqdm, trange

from agent import load_agent, load_chat
from chat import Chat
from checkpoint import Checkpoint
from data import Problem, choose_problems, load_problems, load_trajectories, question_key
from dry_run import dry_run
from evaluate import evaluate, load_sets
from judge import Group
from metrics import records, rollout_metrics, timed, update_metrics
from policy import Policy
from pool import Pool
from ranks import RANK, RANKS, best_device, compute_dtype, joined, stoppable
from recipes import Config, exit_on_bad_input, parse_config
from report import write_report
from rollout import Agent
from runlog import RunLog, report_selection, results_table
from sampler import check_model
from sft import make_examples, sft
from sweep import filter_problems
from update import Row, load_models, recompute_old_logprobs

_Sets = dict[str, list[Problem]]

_IS_COMMAND = ContextVar("is_command", default=False)  # False when a program has called us


class Run:
    """The RL stage's books. In a `with`, it resumes from the checkpoint, and a stop saves.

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
    ) -> None:
        self.models = load_models(policy, _newest_model(log, cfg), cfg)
        self._agent = agent
        self._sets = sets
        self._log = log
        self._cfg = cfg
        self._checkpoint = Checkpoint(log.folder, "rl", policy, self.models.critic)
        self._notes = self._checkpoint.notes
        self._pool = Pool(agent, problems, cfg, self._notes.get("pool"))
        log.rewind(self._checkpoint.step)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._checkpoint.__exit__(error_type)

    def steps(self) -> Iterator[int]:
        """Yield the number of each step that is left. After each, log, evaluate and save."""
        first = self._checkpoint.step + 1
        for step in trange(first, self._cfg.steps + 1, desc="rl", leave=False):
            yield step
            self._end_step(step)

    def sample_groups(self, step: int) -> list[Group]:
        """Play and grade the step's episodes, with the policy's newest weights."""
        if "work" in self._notes:  # a stop came after this step's sampling, and kept its rows
            return []
        self._metrics: dict[str, Any] = {"step": step, "rollout_seconds": 0, "update_seconds": 0}
        with timed(self._metrics, "rollout_seconds"):
            self._agent.sampler.load_weights(self.models.policy.weights())
            groups, dropped_groups, counts = self._pool.take(step)
            self._agent.sampler.sleep()
        self._metrics |= rollout_metrics(groups + dropped_groups, self._cfg) | counts
        self._sampled_at = time.perf_counter()
        return groups

    def minibatches(self, groups: list[Group], rows: list[Row]) -> Iterator[list[Row]]:
        """Yield the rows of each update that is left in this step. `record` each one's result."""
        if "work" not in self._notes:
            self._plan_updates(groups, rows)
        work = self._notes["work"]
        with timed(work["metrics"], "update_seconds"):
            if self._cfg.recompute_old_logprobs and not work["updates"]:
                recompute_old_logprobs(self.models.policy, work["todo"], self._cfg)
            yield from list(work["todo"])

    def record(self, stats: dict[str, float]) -> None:
        """Note that an update is done."""
        work = self._notes["work"]
        work["updates"].append(stats)
        del work["todo"][0]

    def _plan_updates(self, groups: list[Group], rows: list[Row]) -> None:
        """Log the step's episodes, and put all that its updates need into the notes."""
        cfg, metrics = self._cfg, self._metrics
        metrics["update_seconds"] = time.perf_counter() - self._sampled_at  # on the advantages
        episodes = records(self._agent.chat, groups, rows, cfg)
        self._log.write_episodes(f"step-{metrics['step']:04d}", episodes)
        self._notes["work"] = {"metrics": metrics, "todo": _split(rows, cfg), "updates": []}
        self._notes["pool"] = self._pool.state()

    def _end_step(self, step: int) -> None:
        cfg, log, agent, policy = self._cfg, self._log, self._agent, self.models.policy
        work = self._notes["work"]
        log.write_step(work["metrics"] | update_metrics(work["updates"]))
        if self._sets and _is_due(step, cfg.eval_every):
            scores = _evaluate_policy(policy, agent, self._sets, f"step-{step:04d}", log, cfg)
            log.write_step_eval(step, scores)
        if _is_due(step, cfg.keep_every):
            policy.save(log.folder / f"step-{step}", agent.chat.tokenizer, agent.chat.stop_ids)

        self._checkpoint.step = step
        del self._notes["work"]
        empty_steps = 0 if work["updates"] else self._notes.get("empty_steps", 0) + 1
        self._notes["empty_steps"] = empty_steps
        if empty_steps >= cfg.max_empty_steps and step < cfg.steps:
            self._checkpoint.save()
            _give_up(empty_steps, work["metrics"]["accuracy"])
        if _is_due(step, cfg.save_every) or _is_due(step, cfg.keep_every) or step == cfg.steps:
            self._checkpoint.save()


def _split(rows: list[Row], cfg: Config) -> list[list[Row]]:
    """Share a step's rows out among its updates. A group stays whole."""
    indices_by_group = torch.arange(len(rows)).view(-1, cfg.group_size)  # (P, G)
    minibatches = []
    for indices in indices_by_group.tensor_split(cfg.updates_per_step):
        if len(indices) > 0:
            minibatches.append([rows[index] for index in indices.flatten().tolist()])
    return minibatches


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _give_up(steps: int, accuracy: float) -> None:
    sys.exit(
        f"error: for {steps} steps in a row no group was within --group-accuracy, so nothing was "
        f"learnt. The model is right {accuracy:.0%} of the time: give it "
        f"{'easier' if accuracy < 0.5 else 'harder'} problems. Or resume this run, which is "
        "saved, with more --max-refills or --max-empty-steps."
    )


def _evaluate_policy(
    policy: Policy, agent: Agent, sets: _Sets, name: str, log: RunLog, cfg: Config
) -> dict[str, Any]:
    agent.sampler.load_weights(policy.weights())
    scores, episodes = evaluate(agent, sets, cfg, f"evaluate {name}")
    agent.sampler.sleep()
    log.write_episodes(f"eval-{name}", episodes)
    tqdm.write(f"Held-out accuracy, {name}: {scores['avg']:.1%}")
    return scores


def _newest_model(log: RunLog, cfg: Config) -> str:
    """Return the model that the last finished stage left."""
    for name in ("model", "sft"):
        if (log.folder / name).exists():
            return str(log.folder / name)
    return cfg.model


class Pipeline:
    """What the stages of train.py work with. `open_pipeline` makes one."""

    def __init__(self, cfg: Config, log: RunLog) -> None:
        """Read and check all the data. No weights are loaded yet, and nothing is written."""
        self.log = log
        self._cfg = cfg
        problems = load_problems(cfg.problems, cfg.columns)
        self.eval_sets = load_sets(cfg)
        trajectories = load_trajectories(cfg.trajectories, cfg.columns) if cfg.trajectories else []
        self._held_out = [problem for one_set in self.eval_sets.values() for problem in one_set]
        log.check(cfg, problems=problems, trajectories=trajectories, eval_problems=self._held_out)

        self._chat = load_chat(cfg)
        held_out_keys = {question_key(problem.question) for problem in self._held_out}
        self._problems, dropped = choose_problems(problems, held_out_keys, self._is_too_long)
        report_selection(f"Problems in {cfg.problems}", len(self._problems), dropped)
        self.sft_examples = []
        if trajectories:
            self.sft_examples = make_examples(trajectories, self._chat, held_out_keys, cfg)

    def evaluate(self, stage: str) -> None:
        """Score the policy on the held-out problems, unless this stage has its scores already."""
        if self.eval_sets and stage not in self.scores:
            self.scores[stage] = _evaluate_policy(
                self.policy, self.agent, self.eval_sets, stage, self.log, self._cfg
            )
            self.log.write_eval(self.scores)

    def has_saved(self, name: str) -> bool:
        """Say whether the run folder holds this model, and so its stage is finished."""
        return (self.log.folder / name).exists()

    def save(self, name: str) -> None:
        """Write the policy into the run folder, as a plain Hugging Face model."""
        self.policy.save(self.log.folder / name, self._chat.tokenizer, self._chat.stop_ids)

    def rl_problems(self) -> list[Problem]:
        """Return the problems for RL. With --filter-k, those that the policy sometimes solves."""
        if not self._cfg.filter_k:
            return self._problems
        file = self.log.folder / "filtered.jsonl"
        with _checking_input():
            if not file.exists():
                self.agent.sampler.load_weights(self.policy.weights())
                filter_problems(self.agent, self._problems, self._cfg.filter_k, self._cfg, file)
                self.agent.sampler.sleep()
            return load_problems(file)

    def _is_too_long(self, problem: Problem) -> bool:
        return len(self._chat.prompt(problem.question)) > self._cfg.max_prompt_tokens

    def _dry_run(self) -> None:
        dry_run(self._cfg, self._chat, self._problems, self._held_out, self.sft_examples)

    def _start(self) -> None:
        """Load the sampler and the policy, and create the run folder or take it up again."""
        cfg, log = self._cfg, self.log
        self.agent = load_agent(cfg, self._chat, self._held_out)
        self.agent.sampler.sleep()
        log.start(cfg)
        self.policy = _load_policy(_newest_model(log, cfg), cfg)
        self.scores: dict[str, Any] = log.read_eval()

        threads, dtype = torch.get_num_threads(), compute_dtype(cfg.dtype)
        hardware = f"{RANKS} x {best_device()}, {threads} threads, {dtype}"
        print(f"Training {cfg.model} ({hardware}) into {log.folder}")
        print(_how_to_resume(log))

    def _show_results(self) -> None:
        if self.eval_sets:
            print(f"\n{results_table(self.scores)}")
            _show_solved(self.log.read_episodes("eval-rl"))
        print(f"\nThe trained model is in {self.log.folder / 'model'}")
        print(f"Curves and episodes: {write_report([self.log.folder])}")


@contextmanager
def open_pipeline(cfg: Config) -> Iterator[Pipeline]:
    """Set a run up, let the block do its stages, and then show the results."""
    with _open_log(cfg, name=cfg.recipe, script="train") as log:
        with _checking_input():  # all that can be wrong with the input shows here, before any work
            pipeline = Pipeline(cfg, log)
            if cfg.dry_run:
                pipeline._dry_run()
            else:
                pipeline._start()
        if cfg.dry_run:
            yield pipeline
            return

        try:
            with pipeline.agent.sandbox, stoppable(f"Stopped. {_how_to_resume(log)}"):
                yield pipeline
            if RANK == 0:
                pipeline._show_results()
        except BaseException:
            if RANKS == 1:  # with more, closing would wait for ranks that may have failed
                pipeline.agent.sampler.close()
            raise
        pipeline.agent.sampler.close()


def _show_solved(episodes: list[dict[str, Any]]) -> None:
    """Print one solved episode, and prefer one in which the tool worked."""
    solved = [episode for episode in episodes if episode["correct"]]
    if not solved:
        print("\nNo held-out episode was solved.")
        return
    best = max(solved, key=lambda episode: any(call["ok"] for call in episode["calls"]))
    print(f"\nOne solved episode:\n\n{best['question']}\n\n{best['response']}")


def sft_alone(cfg: Config) -> None:
    """Run only the SFT stage, for the command `sft.py`. The model goes into the folder's sft/."""
    with _checking_input():
        if cfg.trajectories is None:
            raise ValueError("sft.py has nothing to train on. Pass --trajectories FILE.")
        flags = {word.partition("=")[0] for word in sys.argv}
        if "--lr" in flags or "--steps" in flags:
            raise ValueError("--lr and --steps belong to RL. Use --sft-lr and --sft-max-steps.")

    with _open_log(cfg, name="sft", script="sft") as log:
        folder = log.folder / "sft"
        with _checking_input():
            trajectories = load_trajectories(cfg.trajectories, cfg.columns)
            held_out_keys: set[str] = set()
            for problems in load_sets(cfg).values():
                held_out_keys.update(question_key(problem.question) for problem in problems)
            log.check(cfg, trajectories=trajectories, eval_problems=sorted(held_out_keys))
            check_model(cfg.model)
            chat = Chat(cfg.model, **cfg.prompting())
            examples = make_examples(trajectories, chat, held_out_keys, cfg)
            if folder.exists():
                print(f"SFT is finished already, in {folder}")
                return
            if cfg.dry_run:
                print("The data and settings are in order. train.py --dry-run shows more.")
                return
            policy = _load_policy(cfg.model, cfg)
            log.start(cfg)

        print(_how_to_resume(log))
        with stoppable(f"Stopped. {_how_to_resume(log)}"):
            sft(policy, examples, cfg, log.folder)
            policy.save(folder, chat.tokenizer, chat.stop_ids)
        print(f"Saved in {folder}")


def _load_policy(model: str, cfg: Config) -> Policy:
    return Policy(model, compute_dtype(cfg.dtype), cfg.weight_decay, cfg.gradient_checkpointing)


# A command and a calling program want different things of an error: one line and an exit status,
# or an exception to catch.


def run_as_command(main: Callable[[Config], Any]) -> None:
    """Call `main` with the settings that the command line gives."""
    with exit_on_bad_input():
        cfg = parse_config(sys.argv[1:])
    before = _IS_COMMAND.set(True)
    try:
        main(cfg)
    finally:
        _IS_COMMAND.reset(before)


def _checking_input() -> AbstractContextManager[None]:
    return exit_on_bad_input() if _IS_COMMAND.get() else nullcontext()


def _how_to_resume(log: RunLog) -> str:
    if _IS_COMMAND.get():
        return f"To resume: {log.resume_command()}"
    return f"To resume: call train again, with out={str(log.folder)!r}"


@contextmanager
def _open_log(cfg: Config, name: str, script: str) -> Iterator[RunLog]:
    """Join the other ranks, and hold the run folder."""
    try:
        with joined(cfg.collective_timeout, cfg.deterministic):
            with _checking_input():
                log = RunLog(cfg.out, name, script=script)
            with log:
                yield log
    except SystemExit as exit_request:
        if _IS_COMMAND.get():
            raise
        if isinstance(exit_request.code, int):  # the run was asked to stop, and has saved
            raise KeyboardInterrupt from None
        raise RuntimeError(str(exit_request.code).removeprefix("error: ")) from None
