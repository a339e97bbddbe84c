"""A whole run of train.py: check the input, load the model, and show the results."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from nanotir.console import printable, results_table
from nanotir.curation.sweep import filter_problems
from nanotir.data import Problem
from nanotir.errors import checking_input
from nanotir.files import read_json_lines, write_json_lines
from nanotir.hardware import best_device, compute_dtype
from nanotir.model_checks import check_model
from nanotir.packing import Row
from nanotir.ranks import RANK, RANKS, gather
from nanotir.recipes import Config
from nanotir.reporting.page import write_report
from nanotir.rl.agent import load_agent, load_chat, load_toolbox
from nanotir.rl.models import check_can_stop, load_policy
from nanotir.run import held_out, saved_model
from nanotir.run.base import BaseRun, open_folder
from nanotir.run.checkpoint import read_progress
from nanotir.run.disk import check_disk
from nanotir.run.dry_run import dry_run
from nanotir.run.folder import RunFolder, all_rows
from nanotir.run.plan import check_room_to_think, describe_episodes, describe_rl, describe_sft
from nanotir.run.progress import evaluate_policy
from nanotir.sandbox import Sandbox


@contextmanager
def open_run(cfg: Config, argv: Sequence[str]) -> Iterator["Run"]:
    """Hold the run folder for this block, and yield the run with its data read and checked."""
    with open_folder(cfg, name=cfg.recipe, script="train") as folder:
        with checking_input():
            run = Run(cfg, argv, folder)
        yield run


class Run(BaseRun):
    """What the stages of train.py work with. `open_run` makes one."""

    def __init__(self, cfg: Config, argv: Sequence[str], folder: RunFolder) -> None:
        """Read and check all the data. No weights are loaded yet, and nothing is written."""
        super().__init__(cfg, argv, folder)
        with Sandbox():  # it refuses a system on which the model's code would not be confined
            pass
        problems = all_rows(folder.load("problems", self.cfg))
        eval_sets = folder.load("eval_problems", self.cfg)
        eval_problems = all_rows(eval_sets)
        self.trajectories = all_rows(folder.load("trajectories", self.cfg))
        _check_has_data(self.cfg)
        self._all_problems = problems + eval_problems
        self.cfg = cfg = self._resolve(self._all_problems)
        load_toolbox(cfg)  # first, since the check for edits follows what that adds to sys.path
        folder.check(cfg)
        self._has_begun_rl = _check_progress(folder, cfg)

        check_model(cfg.model, cfg.max_prompt_tokens + cfg.max_response_tokens)
        self.chat = load_chat(cfg)
        samples_episodes = cfg.problems or cfg.eval_problems
        if samples_episodes and not folder.saved:
            check_room_to_think(self.chat, cfg)
        saved_model.warn_of_other_format(cfg)
        folder.trained_on = saved_model.trained_questions(cfg.model)
        self._problems: list[Problem] = []
        self._held_out_part: list[Problem] = []
        if cfg.problems:
            self._problems, self._held_out_part = held_out.split_problems(
                problems, eval_problems, self.chat, cfg, folder
            )
        self.eval_sets = held_out.unseen_sets(eval_sets, cfg.model, folder.trained_on)
        if self._held_out_part:
            self.eval_sets[f"the held-out part of {cfg.problems}"] = self._held_out_part
        self._hold_out_of_sft(eval_problems + self._held_out_part, self._problems)

    def plan(self, examples: list[Row]) -> Config:
        """Settle the learning rates, print what each stage will do, and return the settings."""
        with checking_input():
            unknown_rates = self._fit_learning_rates(self._all_problems)
        cfg = self.cfg
        print(f"\nRecipe: {cfg.recipe}" + (f", at --size {cfg.size}" if cfg.size else ""))
        print(describe_sft(examples, cfg, unknown_rates))
        print(describe_rl(self._problems, cfg, unknown_rates))
        print(describe_episodes(self.eval_sets, cfg) + "\n")
        return cfg

    def show_dry_run(self, examples: list[Row]) -> None:
        """For --dry-run: show a prompt, and what the run needs in time, disk and memory."""
        with checking_input():
            dry_run(self.cfg, self.chat, self._problems, self.eval_sets, examples, self.folder)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Begin or resume the run. A signal stops this block safely. After it, show the results."""
        with checking_input():
            check_disk(self.cfg, self.folder)
            self._load()
        try:
            with self.agent.sandbox, self._resumable():
                yield
            if RANK == 0:
                with checking_input():
                    self._show_results()
        except BaseException:
            if RANKS == 1:  # with more, closing would wait for ranks that may have failed
                self.agent.sampler.close()
            raise
        gather(None)  # closing vLLM takes the process group down, so wait for rank 0's report
        self.agent.sampler.close()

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
            self.policy, self.agent, self.eval_sets, stage, self.folder, cfg
        )
        self.folder.write_eval(self.scores)
        self.folder.track(f"scores-{stage}", cfg.steps if stage == "rl" else 0, self.scores[stage])
        if stage != "base" and RANK == 0:
            saved_model.write_model_card(Path(self._model_of(stage)), cfg, self.scores[stage])

    def is_done(self, stage: str) -> bool:
        """Say whether "sft" or "rl" is finished, so that a resumed run skips it."""
        if stage == "sft" and self._has_begun_rl:  # even if sft/ has been deleted since
            return True
        return Path(self._model_of(stage)).exists()

    def rl_problems(self) -> list[Problem]:
        """Return the problems for RL. With --filter-k, those that the policy sometimes solves."""
        cfg, file = self.cfg, self.folder.path / "filtered.jsonl"
        self.folder.trained_on |= held_out.rl_hashes(self._problems)
        if not cfg.filter_k:
            return self._problems
        with checking_input():
            if not file.exists():
                self.agent.sampler.load_weights(self.policy.weights())
                digest = self.folder.digests["problems"]
                filter_problems(self.agent, self._problems, digest, cfg.filter_k, cfg, file)
                self.agent.sampler.sleep()
            return held_out.read_stored_problems(file)

    def _newest_model(self) -> str:
        """Return where the weights of the last finished stage are."""
        for stage in ("rl", "sft"):
            if Path(self._model_of(stage)).exists():
                return self._model_of(stage)
        return self.cfg.model

    def _load(self) -> None:
        """Load the sampler and the policy, and write the run's settings into its folder."""
        cfg, folder = self.cfg, self.folder
        self.agent = load_agent(cfg, self.chat, all_rows(self.eval_sets))
        self.agent.sampler.sleep()
        if not folder.saved:  # a refusal here leaves no folder behind
            self.policy = load_policy(cfg.model, cfg)
            check_can_stop(self.policy, self.chat)
        folder.start(cfg, self.agent.sandbox.protections())
        if folder.saved:  # only now, since an extended run has just moved its old model/
            self.policy = load_policy(self._newest_model(), cfg)
        if self._held_out_part and RANK == 0:
            write_json_lines(folder.path / "held_out.jsonl", map(asdict, self._held_out_part))
        self.scores: dict[str, Any] = folder.read_eval()

        threads, dtype = torch.get_num_threads(), compute_dtype(cfg.dtype)
        hardware = f"{RANKS} x {best_device()}, {threads} threads, {dtype}"
        print(f"Training {cfg.model} ({hardware}) into {folder.path}")

    def _show_results(self) -> None:
        """Print the scores and a solved episode, and write the report."""
        last_stage = "rl" if self.cfg.problems else "sft"
        if self.eval_sets:
            print(f"\nScores on {', '.join(self.eval_sets)}:\n{results_table(self.scores)}")
            _show_solved(read_json_lines(self.folder.path / f"episodes/eval-{last_stage}.jsonl"))
        print(f"\nThe trained model is in {self._model_of(last_stage)}")
        print(f"Curves and episodes: {write_report([self.folder.path])}")


def _check_has_data(cfg: Config) -> None:
    """Refuse a run that has no data for any stage, or an environment that has no rows."""
    if cfg.environment and not cfg.problems:
        raise ValueError(
            "--environment needs --problems: a file with a row for each task, which `reset` gets. "
            'If `reset` makes up its own task, write rows such as {"seed": 1} and {"seed": 2}.'
        )
    if not (cfg.trajectories or cfg.problems):
        raise ValueError(
            "there is nothing to train on. Pass --problems or --trajectories, or --recipe demo for "
            "the demo's data. To score a model without training it, use evaluate.py."
        )


def _check_progress(folder: RunFolder, cfg: Config) -> bool:
    """Refuse a folder that lacks what its run needs to go on. Say whether RL has begun in it."""
    if folder.has_finished_rl(cfg):
        return True
    progress = read_progress(folder.path)
    has_begun_rl = progress.get("stage") == "rl"
    folder.check_rewind(progress["step"] if has_begun_rl else 0)
    if not has_begun_rl:
        return False

    needed = {}
    if cfg.trajectories and (cfg.kl_coef or cfg.lora_rank):
        needed["sft"] = "the model that RL began with, which --kl-coef and --lora-rank go on using"
    if cfg.filter_k:
        needed["filtered.jsonl"] = "the list of problems that RL is working through"
    for name, role in needed.items():
        if not (folder.path / name).exists():
            raise ValueError(
                f"cannot resume {folder.path}: {folder.path / name} is gone, and it is {role}. "
                "Put it back, or pass a new --out."
            )
    return True


def _show_solved(episodes: list[dict[str, Any]]) -> None:
    """Print one right episode, and if possible one with a call that ran."""
    solved = [episode for episode in episodes if episode["correct"]]
    if not solved:
        print("\nNo held-out episode was solved.")
        return
    best = max(solved, key=lambda episode: any(call["ok"] for call in episode["calls"]))
    print(printable(f"\nOne solved episode:\n\n{best['question']}\n\n{best['response']}"))
