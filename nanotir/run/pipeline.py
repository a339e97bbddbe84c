"""A whole run of train.py or sft.py: check the input, load the model, and show the results."""

import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from nanotir import migration, ranks
from nanotir.chat import Chat
from nanotir.console import printable, results_table
from nanotir.data import Problem, Trajectory, load_problems
from nanotir.errors import FORESEEN, InputError, checking_input
from nanotir.files import read_json_lines, write_json_lines
from nanotir.flags import given_settings
from nanotir.model_checks import check_model
from nanotir.packing import Row
from nanotir.policy import Policy
from nanotir.ranks import RANK, RANKS
from nanotir.recipes import Config
from nanotir.reporting.page import write_report
from nanotir.rl.grading import RewardOutage
from nanotir.rl.models import check_can_stop, load_policy
from nanotir.rl.sweep import filter_problems
from nanotir.run import held_out, saved_model
from nanotir.run.agent import load_agent, load_chat, load_toolbox, with_prompt_for
from nanotir.run.checkpoint import read_progress
from nanotir.run.dry_run import dry_run
from nanotir.run.folder import RunLog, Track, all_rows
from nanotir.run.steps import evaluate_policy
from nanotir.sandbox import Sandbox

# These two are sft.py's `make_examples` and `sft`.
_MakeExamples = Callable[[list[Trajectory], Chat, Collection[str], Config], list[Row]]
_Sft = Callable[[Policy, list[Row], Config, Path, Track], None]


class Pipeline:
    """What the stages of train.py work with. `open_pipeline` makes one."""

    def __init__(self, cfg: Config, log: RunLog, make_examples: _MakeExamples) -> None:
        """Read and check all the data. No weights are loaded yet, and nothing is written."""
        self.log = log
        with Sandbox():  # it refuses a system on which the model's code would not be confined
            pass
        problems = all_rows(log.load("problems", cfg))
        self.eval_sets: dict[str, list[Problem]] = log.load("eval_problems", cfg)
        trajectories = all_rows(log.load("trajectories", cfg))
        self.cfg = cfg = with_prompt_for(problems + all_rows(self.eval_sets), cfg, log.saved)
        log.check(cfg)
        self._has_begun_rl = _check_progress(log, cfg)

        check_model(cfg.model, cfg.max_prompt_tokens + cfg.max_response_tokens)
        self._chat = chat = load_chat(cfg)
        saved_model.warn_of_other_format(cfg)
        log.trained_on = saved_model.trained_questions(cfg.model)
        eval_problems = all_rows(self.eval_sets)
        self._problems, self._own_part = held_out.split_problems(
            problems, eval_problems, chat, cfg, log
        )
        self.eval_sets = held_out.unseen_sets(self.eval_sets, cfg.model, log.trained_on)
        if self._own_part:
            self.eval_sets[f"the held-out part of {cfg.problems}"] = self._own_part
        self.sft_examples = []
        if trajectories:
            held_out_keys = held_out.question_keys(eval_problems + self._own_part)
            self.sft_examples = make_examples(trajectories, chat, held_out_keys, cfg)
            log.trained_on |= held_out.sft_hashes(trajectories, held_out_keys)

    def evaluate(self, stage: str) -> None:
        """Score the policy on the held-out problems, unless this stage has its scores already."""
        if not self.eval_sets or stage in self.scores:
            return
        if self.policy.stored_in != self._model_of(stage):
            print(f"warning: the scores of {stage} are gone from eval.json, and stay out of it.")
            return
        cfg = self.cfg
        if stage == "base" and cfg.base_eval_limit:
            cfg = replace(cfg, eval_limit=min(cfg.base_eval_limit, cfg.eval_limit or sys.maxsize))
        self.scores[stage] = evaluate_policy(
            self.policy, self.agent, self.eval_sets, stage, self.log, cfg
        )
        self.log.write_eval(self.scores)
        self.log.track(f"scores-{stage}", cfg.steps if stage == "rl" else 0, self.scores[stage])
        if stage != "base" and RANK == 0:
            saved_model.write_model_card(Path(self._model_of(stage)), cfg, self.scores[stage])

    def is_done(self, stage: str) -> bool:
        """Say whether "sft" or "rl" is finished, so that a resumed run skips it."""
        if stage == "sft" and self._has_begun_rl:  # even if sft/ has been deleted since
            return True
        return Path(self._model_of(stage)).exists()

    def save(self, stage: str) -> None:
        """Write the policy as a plain Hugging Face model. That marks "sft" or "rl" as done."""
        saved_model.save_model(
            self.policy, Path(self._model_of(stage)), self._chat, self.cfg, self.log.trained_on
        )
        self.policy.reset_optimizer()  # the stage is over, and the evaluation can use that memory

    def rl_problems(self) -> list[Problem]:
        """Return the problems for RL. With --filter-k, those that the policy sometimes solves."""
        cfg, file = self.cfg, self.log.folder / "filtered.jsonl"
        self.log.trained_on |= held_out.question_hashes(
            text for problem in self._problems for text in {problem.question, problem.identity}
        )
        if not cfg.filter_k:
            return self._problems
        with checking_input():
            if not file.exists():
                self.agent.sampler.load_weights(self.policy.weights())
                digest = self.log.digests["problems"]
                filter_problems(self.agent, self._problems, digest, cfg.filter_k, cfg, file)
                self.agent.sampler.sleep()
            return held_out.read_stored_problems(file)

    def _model_of(self, stage: str) -> str:
        if stage == "base":
            return self.cfg.model
        return str(self.log.folder / ("model" if stage == "rl" else "sft"))

    def _newest_model(self) -> str:
        for stage in ("rl", "sft"):
            if Path(self._model_of(stage)).exists():
                return self._model_of(stage)
        return self.cfg.model

    def _start(self) -> None:
        """Load the sampler and the policy, and begin or resume the run. A dry run only plans."""
        cfg, log = self.cfg, self.log
        if cfg.dry_run:
            dry_run(cfg, self._chat, self._problems, all_rows(self.eval_sets), self.sft_examples)
            return
        self.agent = load_agent(cfg, self._chat, all_rows(self.eval_sets))
        self.agent.sampler.sleep()
        if not log.saved:  # a refusal here leaves no folder behind
            self.policy = load_policy(cfg.model, cfg)
            check_can_stop(self.policy, self._chat)
        log.start(cfg, self.agent.sandbox.protections())
        if log.saved:  # only now, since an extended run has just moved its old model/
            self.policy = load_policy(self._newest_model(), cfg)
        if self._own_part and RANK == 0:
            write_json_lines(log.folder / "held_out.jsonl", map(asdict, self._own_part))
        self.scores: dict[str, Any] = log.read_eval()

        threads, dtype = torch.get_num_threads(), ranks.compute_dtype(cfg.dtype)
        hardware = f"{RANKS} x {ranks.best_device()}, {threads} threads, {dtype}"
        print(f"Training {cfg.model} ({hardware}) into {log.folder}")

    def _show_results(self) -> None:
        if self.eval_sets:
            print(f"\nScores on {', '.join(self.eval_sets)}:\n{results_table(self.scores)}")
            _show_solved(read_json_lines(self.log.folder / "episodes" / "eval-rl.jsonl"))
        print(f"\nThe trained model is in {self.log.folder / 'model'}")
        print(f"Curves and episodes: {write_report([self.log.folder])}")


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
    if cfg.trajectories and (cfg.kl_coef or cfg.lora_rank):
        needed["sft"] = "the model that RL began with, which --kl-coef and --lora-rank go on using"
    if cfg.filter_k:
        needed["filtered.jsonl"] = "the list of problems that RL is working through"
    for name, role in needed.items():
        if not (log.folder / name).exists():
            raise ValueError(
                f"cannot resume {log.folder}: {log.folder / name} is gone, and it is {role}. "
                "Put it back, or pass a new --out."
            )
    return True


@contextmanager
def open_pipeline(
    cfg: Config, make_examples: _MakeExamples, argv: Sequence[str]
) -> Iterator[Pipeline]:
    with _open_log(cfg, cfg.recipe, "train", argv) as (log, cfg):
        with checking_input():  # all that can be wrong with the input shows here, before any work
            pipeline = Pipeline(cfg, log, make_examples)
            pipeline._start()
        if cfg.dry_run:
            yield pipeline
            return

        try:
            with pipeline.agent.sandbox, _working(log, cfg, argv):
                yield pipeline
            if RANK == 0:
                with checking_input():
                    pipeline._show_results()
        except BaseException:
            if RANKS == 1:  # with more, closing would wait for ranks that may have failed
                pipeline.agent.sampler.close()
            raise
        ranks.gather(None)  # closing vLLM takes the process group down, so wait for rank 0's report
        pipeline.agent.sampler.close()


def _show_solved(episodes: list[dict[str, Any]]) -> None:
    solved = [episode for episode in episodes if episode["correct"]]
    if not solved:
        print("\nNo held-out episode was solved.")
        return
    best = max(solved, key=lambda episode: any(call["ok"] for call in episode["calls"]))
    print(printable(f"\nOne solved episode:\n\n{best['question']}\n\n{best['response']}"))


def sft_alone(make_examples: _MakeExamples, sft: _Sft, cfg: Config, argv: Sequence[str]) -> None:
    """Run only the SFT stage, for the command `sft.py`. The model goes into the folder's sft/."""
    if cfg.trajectories is None:
        raise InputError("sft.py has nothing to train on. Pass --trajectories FILE.")
    if given_settings(argv) & {"lr", "steps"}:
        raise InputError("--lr and --steps belong to RL. Use --sft-lr and --sft-max-steps.")

    with _open_log(cfg, "sft", "sft", argv) as (log, cfg):
        with checking_input():
            trajectories = all_rows(log.load("trajectories", cfg))
            eval_problems = all_rows(log.load("eval_problems", cfg))
            log.check(cfg)
            ranks.check_gpu()
            check_model(cfg.model)
            chat = Chat(cfg.model, tools=load_toolbox(cfg).schemas, **cfg.prompting())
            log.trained_on = saved_model.trained_questions(cfg.model)
            if cfg.hold_out:  # as train.py would, so that it can go on from this model
                problems = load_problems(
                    cfg.problems,
                    cfg.columns,
                    skip_bad_rows=True,
                    for_environment=bool(cfg.environment),
                )
                eval_problems += held_out.split_problems(problems, eval_problems, chat, cfg, log)[1]
            held_out_keys = held_out.question_keys(eval_problems)
            examples = make_examples(trajectories, chat, held_out_keys, cfg)
            log.trained_on |= held_out.sft_hashes(trajectories, held_out_keys)
            if (log.folder / "sft").exists():
                print(f"SFT is finished already, in {log.folder / 'sft'}")
                return
            read_progress(log.folder)  # a damaged checkpoint shows here
            if cfg.dry_run:
                print("The data and settings are in order. train.py --dry-run shows more.")
                return
            policy = load_policy(cfg.model, cfg)
            check_can_stop(policy, chat)
            log.start(cfg)

        with _working(log, cfg, argv):
            sft(policy, examples, cfg, log.folder, log.track)
            saved_model.save_model(policy, log.folder / "sft", chat, cfg, log.trained_on)
        print(f"Saved in {log.folder / 'sft'}")


@contextmanager
def _open_log(
    cfg: Config, name: str, script: str, argv: Sequence[str]
) -> Iterator[tuple[RunLog, Config]]:
    """Join the other ranks, and hold the run folder. Also yield the settings to go on with."""
    with ranks.joined(cfg.collective_timeout, cfg.deterministic):
        with checking_input():
            if cfg.lora_rank and RANKS > 1:
                raise ValueError("--lora-rank needs one process. Pass --num_processes 1.")
            log = RunLog(cfg.out, name, script=script)
        with log:
            cfg = migration.as_begun(log.saved, cfg, given_settings(argv))
            yield log, held_out.without_stand_ins(cfg)


@contextmanager
def _working(log: RunLog, cfg: Config, argv: Sequence[str]) -> Iterator[None]:
    """Run stages. If a signal or a foreseen error ends them, tell the user how to go on."""
    how_to_resume = f"To resume: {_resume_command(argv, log.folder)}"
    print(how_to_resume)
    try:
        with ranks.stoppable(f"Stopped. {how_to_resume}"):
            yield
    except FORESEEN as error:
        if isinstance(error, RewardOutage):
            log.expect_edit(cfg.reward_function, cfg.environment)
        error.add_note(how_to_resume)
        raise


def _resume_command(argv: Sequence[str], folder: Path) -> str:
    if not argv:
        return f"call train again, with out={str(folder)!r}"
    command = ["accelerate", "launch"]
    if RANKS > 1:
        command.append("--multi_gpu")
    command += ["--num_processes", str(RANKS)]
    if argv[0].startswith("nanotir "):  # the installed command; see __main__.py
        command += ["-m", *argv[0].split(), *argv[1:]]
    else:
        command += argv
    if "out" not in given_settings(argv):
        command += ["--out", str(folder)]
    return shlex.join(command)
