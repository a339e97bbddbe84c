"""run.py: the book-keeping around the stages. It sets up, resumes, times, evaluates and saves.

Pipeline   a whole run of train.py: its data, its model and its run folder
Run        the RL stage within it, step by step
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tqdm import tqdm, trange

from agent import load_agent, load_chat, load_toolbox
from chat import Chat
from checkpoint import Checkpoint, read_progress
from data import Problem, choose_problems, load_problems, question_key
from dry_run import dry_run
from evaluate import evaluate, split_held_out, without_stand_ins
from judge import Group, RewardOutage
from metrics import records, rollout_metrics, timed, update_metrics
from policy import LoraPolicy, Policy
from pool import Pool
from ranks import (
    RANK,
    RANKS,
    TrainingError,
    best_device,
    check_gpu,
    compute_dtype,
    gather,
    joined,
    stoppable,
)
from readers.stored import read_json_lines, write_json_lines
from recipes import Config, exit_on_bad_input, flag_name, given_settings, parse_config
from report import write_report
from rollout import Agent
from runlog import (
    RunLog,
    duration,
    episode_settings,
    printable,
    report_selection,
    results_table,
    settings_to_carry,
)
from sampler import check_model
from sft import make_examples, sft
from sweep import filter_problems
from update import Row, load_models, recompute_old_logprobs

_Sets = dict[str, list[Problem]]

_IS_COMMAND = ContextVar("is_command", default=False)  # False when a program has called us


class Run:
    """The RL stage's books. In a `with`, it resumes from the checkpoint, and any exit saves.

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
        cfg = log.as_begun(cfg)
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
        self._episodes_played = 0  # in the latest step that this process has sampled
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
        self._episodes_played = (len(groups) + len(dropped_groups)) * self._cfg.group_size
        if groups and not self._sets:  # otherwise, an evaluation has shown one
            question, episode = groups[0].problem.question, groups[0].episodes[0]
            self._log.show_first_episode(self._agent.chat, question, episode)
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
        # The policy skips an update whose gradient is not finite.
        taken = [stats for stats in work["updates"] if math.isfinite(stats["grad_norm"])]
        skipped = {"skipped_updates": len(work["updates"]) - len(taken)}
        metrics = work["metrics"] | update_metrics(taken) | skipped
        if self._episodes_played:  # a step that a stop has cut in two has no true time
            times = metrics["rollout_seconds"], metrics["update_seconds"]
            log.pace.add_step(*times, episodes=self._episodes_played)
        held_out_episodes = _evaluations_from(step, cfg) * _evaluation_size(self._sets, cfg)
        log.seconds_left = log.pace.seconds_left(cfg.steps - step, held_out_episodes)
        log.write_step(metrics)
        if self._sets and _is_due(step, cfg.eval_every):
            scores = _evaluate_policy(policy, agent, self._sets, f"step-{step:04d}", log, cfg)
            log.write_step_eval(step, scores)
        if _is_due(step, cfg.keep_every):
            _save_model(policy, log.folder / f"step-{step}", agent.chat, cfg)

        self._checkpoint.step = step
        del self._notes["work"]
        empty_steps = 0 if work["updates"] else self._notes.get("empty_steps", 0) + 1
        self._notes["empty_steps"] = empty_steps
        if empty_steps >= cfg.max_empty_steps and step < cfg.steps:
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


def _evaluations_from(first_step: int, cfg: Config) -> int:
    """Count the evaluations that follow this RL step and the later ones, and the final one."""
    return 1 + sum(_is_due(step, cfg.eval_every) for step in range(first_step, cfg.steps + 1))


def _evaluation_size(sets: _Sets, cfg: Config) -> int:
    """Count the episodes of one evaluation."""
    return cfg.eval_k * sum(len(problems[: cfg.eval_limit]) for problems in sets.values())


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
    show = partial(log.show_first_episode, agent.chat, _all_of(sets)[0].question)
    started = time.perf_counter()
    scores, episodes = evaluate(agent, sets, cfg, f"evaluate {name}", watch=show)
    log.pace.seconds_per_episode = (time.perf_counter() - started) / len(episodes)
    agent.sampler.sleep()
    log.write_episodes(f"eval-{name}", episodes)
    problems = f"{scores['problems']} problems of {', '.join(sets)}"
    tqdm.write(f"Held-out accuracy, {name}: {scores['avg']:.1%} on {problems}")
    return scores


def _save_model(policy: Policy, folder: Path, chat: Chat, cfg: Config) -> None:
    policy.save(folder, chat.tokenizer, chat.stop_ids, settings_to_carry(cfg))


def _start_of_rl(policy: Policy, chat: Chat, log: RunLog, cfg: Config) -> str:
    """Return a folder with the weights that RL starts from, for the reference and the critic."""
    if not cfg.kl_coef and cfg.advantage != "ppo":
        return cfg.model  # there is neither
    if read_progress(log.folder).get("stage") == "rl":
        for folder in (log.folder / "rl-start", log.folder / "sft"):
            if folder.exists():
                return str(folder)
    elif policy.stored_in is None:  # a program has trained the policy, and has not saved it
        _save_model(policy, log.folder / "rl-start", chat, cfg)
    return policy.stored_in or cfg.model


class Pipeline:
    """What the stages of train.py work with. `open_pipeline` makes one."""

    def __init__(self, cfg: Config, log: RunLog) -> None:
        """Read and check all the data. No weights are loaded yet, and nothing is written."""
        self.log = log
        self._cfg = cfg = without_stand_ins(log.as_begun(cfg))
        problems = _all_of(log.load("problems", cfg))
        self.eval_sets: _Sets = log.load("eval_problems", cfg)
        trajectories = _all_of(log.load("trajectories", cfg))
        held_out = _all_of(self.eval_sets)
        log.check(cfg, problems=problems, trajectories=trajectories, eval_problems=held_out)
        self._has_begun_rl = _check_progress(log, cfg)

        check_model(cfg.model, cfg.max_prompt_tokens + cfg.max_response_tokens)
        self._chat = load_chat(cfg)
        _warn_of_other_format(cfg)
        self._problems, self._own_part = _choose(problems, held_out, self._chat, cfg)
        if self._own_part:
            self.eval_sets[f"the held-out part of {cfg.problems}"] = self._own_part
        self._held_out = _all_of(self.eval_sets)
        self.sft_examples = []
        if trajectories:
            self.sft_examples = make_examples(trajectories, self._chat, _keys(self._held_out), cfg)

    def evaluate(self, stage: str) -> None:
        """Score the policy on the held-out problems, unless this stage has its scores already."""
        if not self.eval_sets or stage in self.scores:
            return
        if self.policy.stored_in != self._model_of(stage):
            print(f"warning: the scores of {stage} are gone from eval.json, and stay out of it.")
            return
        cfg = self._cfg
        if stage == "base" and cfg.base_eval_limit is not None:
            limit = min(cfg.base_eval_limit, cfg.eval_limit or cfg.base_eval_limit)
            cfg = replace(cfg, eval_limit=limit)
        self.scores[stage] = _evaluate_policy(
            self.policy, self.agent, self.eval_sets, stage, self.log, cfg
        )
        self.log.write_eval(self.scores)
        if stage != "rl":
            self._show_time_left()

    def is_done(self, stage: str) -> bool:
        """Say whether "sft" or "rl" is finished, so that a resumed run skips it."""
        if stage == "sft" and self._has_begun_rl:  # even if sft/ has been deleted since
            return True
        return Path(self._model_of(stage)).exists()

    def save(self, name: str) -> None:
        """Write the policy into the run folder, as a plain Hugging Face model."""
        _save_model(self.policy, self.log.folder / name, self._chat, self._cfg)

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
            # The rows are taken as they were written, whatever the readers have learnt since.
            rows = read_json_lines(file)
        return [Problem(r["question"], r["answer"], r["domain"], r["tests"]) for r in rows]

    def _show_time_left(self) -> None:
        """Say what an evaluation can tell of the time left, and what it cannot."""
        cfg, seconds_per_episode = self._cfg, self.log.pace.seconds_per_episode
        if seconds_per_episode is None or cfg.steps == 0:
            return
        evaluations = _evaluations_from(1, cfg)
        if self.sft_examples and "sft" not in self.scores:
            evaluations += 1
        episodes = evaluations * _evaluation_size(self.eval_sets, cfg)
        episodes += cfg.steps * cfg.problems_per_step * cfg.group_size
        episodes += (cfg.filter_k or 0) * len(self._problems)
        print(
            f"Time left: roughly {duration(episodes * seconds_per_episode)} to sample {episodes} "
            "episodes at this pace, plus the updates, which RL's first step will time."
        )

    def _model_of(self, stage: str) -> str:
        """Return where the weights are that this stage ends with."""
        if stage == "base":
            return self._cfg.model
        return str(self.log.folder / ("model" if stage == "rl" else "sft"))

    def _newest_model(self) -> str:
        for stage in ("rl", "sft"):
            if Path(self._model_of(stage)).exists():
                return self._model_of(stage)
        return self._cfg.model

    def _dry_run(self) -> None:
        sizes = [len(problems) for problems in self.eval_sets.values()]
        dry_run(self._cfg, self._chat, self._problems, self._held_out, self.sft_examples, sizes)

    def _start(self) -> None:
        """Load the sampler and the policy, and create the run folder or take it up again."""
        cfg, log = self._cfg, self.log
        self.agent = load_agent(cfg, self._chat, self._held_out)
        self.agent.sampler.sleep()
        log.start(cfg)
        if self._own_part and RANK == 0:
            write_json_lines(log.folder / "held_out.jsonl", map(asdict, self._own_part))
        self.policy = _load_policy(self._newest_model(), cfg)
        self.scores: dict[str, Any] = log.read_eval()

        threads, dtype = torch.get_num_threads(), compute_dtype(cfg.dtype)
        hardware = f"{RANKS} x {best_device()}, {threads} threads, {dtype}"
        print(f"Training {cfg.model} ({hardware}) into {log.folder}")
        print(_how_to_resume(log))
        if not self.eval_sets and not log.has_finished_rl(cfg):
            print("Time left: not known until RL has made a step.")

    def _show_results(self) -> None:
        if self.eval_sets:
            print(f"\nScores on {', '.join(self.eval_sets)}:\n{results_table(self.scores)}")
            _note_short_base(self.scores)
            _show_solved(self.log.read_episodes("eval-rl"))
        print(f"\nThe trained model is in {self.log.folder / 'model'}")
        print(f"Curves and episodes: {write_report([self.log.folder])}")


def _all_of(rows_by_source: dict[str, list[Any]]) -> list[Any]:
    return [row for rows in rows_by_source.values() for row in rows]


def _keys(problems: list[Problem]) -> set[str]:
    return {question_key(problem.question) for problem in problems}


def _choose(
    problems: list[Problem], held_out: list[Problem], chat: Chat, cfg: Config
) -> tuple[list[Problem], list[Problem]]:
    """Return the problems that RL trains on, and those that --hold-out takes from them."""

    def is_too_long(problem: Problem) -> bool:
        return len(chat.prompt(problem.question)) > cfg.max_prompt_tokens

    chosen, dropped = choose_problems(problems, _keys(held_out), is_too_long)
    report_selection(f"Problems in {cfg.problems}", len(chosen), dropped)
    return split_held_out(chosen, cfg.problems) if cfg.hold_out else (chosen, [])


def _check_progress(log: RunLog, cfg: Config) -> bool:
    """Refuse a folder that lacks what its run needs to go on. Say whether RL has begun in it."""
    if log.has_finished_rl(cfg):
        return True
    progress = read_progress(log.folder)
    has_begun_rl = progress.get("stage") == "rl"
    log.check_rewind(progress["step"] if has_begun_rl else 0)
    if not has_begun_rl:
        return False

    needed = {}
    if cfg.kl_coef and cfg.trajectories:
        needed["sft"] = "the reference model of --kl-coef"
    if cfg.lora_rank and cfg.trajectories:
        needed["sft"] = "the model that the adapter of --lora-rank adds to"
    if cfg.filter_k:
        needed["filtered.jsonl"] = "the list of problems that RL is working through"
    for name, role in needed.items():
        if not (log.folder / name).exists():
            raise ValueError(
                f"cannot resume {log.folder}: {log.folder / name} is gone, and it is {role}. "
                "Put it back, or pass a new --out."
            )
    return True


def _warn_of_other_format(cfg: Config) -> None:
    """Warn if nanotir has trained --model with another prompt or call format than this run's."""
    carried = episode_settings(cfg.model)
    for name in ("call_format", "system_prompt", "plain_dialogue", "reply_start"):
        if name in carried and carried[name] != getattr(cfg, name):
            print(
                f"warning: {cfg.model} was trained with {flag_name(name)} {carried[name]!r}, "
                f"and this run has {getattr(cfg, name)!r}."
            )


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
            with pipeline.agent.sandbox, _working(log, cfg):
                yield pipeline
            if RANK == 0:
                with _checking_input():
                    pipeline._show_results()
        except BaseException:
            if RANKS == 1:  # with more, closing would wait for ranks that may have failed
                pipeline.agent.sampler.close()
            raise
        gather(None)  # closing vLLM takes the process group down, so wait for rank 0's report
        pipeline.agent.sampler.close()


def _note_short_base(scores: dict[str, Any]) -> None:
    """Say so, if the base model was scored on fewer problems than a later stage."""
    most = max(stage_scores["problems"] for stage_scores in scores.values())
    if "base" in scores and scores["base"]["problems"] < most:
        print(
            f"The base model was scored on only {scores['base']['problems']} of the {most} "
            "problems. To score it on all, start a run with --base-eval-limit None."
        )


def _show_solved(episodes: list[dict[str, Any]]) -> None:
    """Print one solved episode, and prefer one in which the tool worked."""
    solved = [episode for episode in episodes if episode["correct"]]
    if not solved:
        print("\nNo held-out episode was solved.")
        return
    best = max(solved, key=lambda episode: any(call["ok"] for call in episode["calls"]))
    print(printable(f"\nOne solved episode:\n\n{best['question']}\n\n{best['response']}"))


def sft_alone(cfg: Config) -> None:
    """Run only the SFT stage, for the command `sft.py`. The model goes into the folder's sft/."""
    with _checking_input():
        if cfg.trajectories is None:
            raise ValueError("sft.py has nothing to train on. Pass --trajectories FILE.")
        if given_settings(sys.argv) & {"lr", "steps"}:
            raise ValueError("--lr and --steps belong to RL. Use --sft-lr and --sft-max-steps.")

    with _open_log(cfg, name="sft", script="sft") as log:
        with _checking_input():
            cfg = without_stand_ins(log.as_begun(cfg))
            trajectories = _all_of(log.load("trajectories", cfg))
            held_out = _all_of(log.load("eval_problems", cfg))
            log.check(cfg, trajectories=trajectories, eval_problems=sorted(_keys(held_out)))
            check_gpu()
            check_model(cfg.model)
            chat = Chat(cfg.model, tools=load_toolbox(cfg).schemas, **cfg.prompting())
            if cfg.hold_out:  # as train.py would, so that it can go on from this model
                problems = load_problems(cfg.problems, cfg.columns, skip_bad_rows=True)
                held_out += _choose(problems, held_out, chat, cfg)[1]
            examples = make_examples(trajectories, chat, _keys(held_out), cfg)
            if (log.folder / "sft").exists():
                print(f"SFT is finished already, in {log.folder / 'sft'}")
                return
            read_progress(log.folder)  # a damaged checkpoint shows here
            if cfg.dry_run:
                print("The data and settings are in order. train.py --dry-run shows more.")
                return
            policy = _load_policy(cfg.model, cfg)
            log.start(cfg)

        print(_how_to_resume(log))
        with _working(log, cfg):
            sft(policy, examples, cfg, log.folder)
            _save_model(policy, log.folder / "sft", chat, cfg)
        print(f"Saved in {log.folder / 'sft'}")


def _load_policy(model: str, cfg: Config) -> Policy:
    settings = (model, compute_dtype(cfg.dtype), cfg.weight_decay, cfg.gradient_checkpointing)
    try:
        if cfg.lora_rank:
            return LoraPolicy(*settings, compile=cfg.compile, lora_rank=cfg.lora_rank)
        return Policy(*settings, compile=cfg.compile)
    except SafetensorError as error:
        raise ValueError(f"the weights in {model} are damaged ({error}). Restore them.") from None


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


@contextmanager
def _working(log: RunLog, cfg: Config) -> Iterator[None]:
    """Run stages. If a signal or a foreseen error ends them, tell the user how to go on."""
    try:
        with stoppable(f"Stopped. {_how_to_resume(log)}"):
            yield
    except RewardOutage:
        log.expect_edit(str(cfg.reward_function))
        raise
    except (TrainingError, FloatingPointError, OSError) as error:
        if not _IS_COMMAND.get():
            raise
        sys.exit(f"error: {error} {_how_to_resume(log)}")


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
                if cfg.lora_rank and RANKS > 1:
                    raise ValueError("--lora-rank needs one process. Pass --num_processes 1.")
                log = RunLog(cfg.out, name, script=script)
            with log:
                yield log
    except SystemExit as exit_request:
        if _IS_COMMAND.get():
            raise
        if isinstance(exit_request.code, int):  # the run was asked to stop, and has saved
            raise KeyboardInterrupt from None
        raise RuntimeError(str(exit_request.code).removeprefix("error: ")) from None
