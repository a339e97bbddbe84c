"""A run of sft.py, which has the SFT stage alone: no sampler, no sandbox and no evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nanotir.chat import Chat
from nanotir.data import Problem, load_problems
from nanotir.errors import InputError, checking_input
from nanotir.hardware import check_gpu
from nanotir.model_checks import check_model
from nanotir.packing import Row
from nanotir.recipes import Config
from nanotir.rl.agent import load_toolbox
from nanotir.rl.models import check_can_stop, load_policy
from nanotir.run import held_out, saved_model
from nanotir.run.base import BaseRun, open_folder
from nanotir.run.checkpoint import read_progress
from nanotir.run.disk import check_disk
from nanotir.run.folder import RunFolder, all_rows
from nanotir.run.plan import describe_sft


class SftRun(BaseRun):
    """What sft.py's command works with. `open_sft_run` makes one."""

    def __init__(self, cfg: Config, argv: Sequence[str], folder: RunFolder) -> None:
        """Read and check all the data. No weights are loaded yet, and nothing is written."""
        super().__init__(cfg, argv, folder)
        cfg = self.cfg
        self.trajectories = all_rows(folder.load("trajectories", cfg))
        eval_problems = all_rows(folder.load("eval_problems", cfg))
        toolbox = load_toolbox(cfg)  # first, since the check for edits follows its sys.path
        folder.check(cfg)
        check_gpu()
        check_model(cfg.model)
        self.chat = Chat(cfg.model, tools=toolbox.schemas, **cfg.prompting())
        folder.trained_on = saved_model.trained_questions(cfg.model)
        rl_problems: list[Problem] = []
        if cfg.hold_out and cfg.problems:  # as train.py would, so that it can go on from this model
            problems = load_problems(
                cfg.problems, cfg.columns, skip_bad_rows=True, for_environment=bool(cfg.environment)
            )
            rl_problems, part = held_out.split_problems(
                problems, eval_problems, self.chat, cfg, folder
            )
            eval_problems += part
        self._hold_out_of_sft(eval_problems, rl_problems)

    def plan(self, examples: list[Row]) -> Config:
        """Settle the learning rate, print what SFT will do, and return the final settings."""
        with checking_input():
            unknown_rates = self._fit_learning_rates()
        print(describe_sft(examples, self.cfg, unknown_rates))
        return self.cfg

    def has_work(self) -> bool:
        """Say whether there is anything to train. If not, print why."""
        if (self.folder.path / "sft").exists():
            print(f"SFT is finished already, in {self._model_of('sft')}")
            return False
        with checking_input():
            read_progress(self.folder.path)  # a damaged checkpoint shows here
        if self.cfg.dry_run:
            print("The data and settings are in order. train.py --dry-run shows more.")
            return False
        return True

    @contextmanager
    def started(self) -> Iterator[None]:
        """Load the policy, and begin or resume the run. In this block, a signal stops it safely."""
        with checking_input():
            check_disk(replace(self.cfg, problems=None), self.folder)  # this run has no RL
            self.policy = load_policy(self.cfg.model, self.cfg)
            check_can_stop(self.policy, self.chat)
            self.folder.start(self.cfg)
        with self._resumable():
            yield
        print(f"Saved in {self._model_of('sft')}")


@contextmanager
def open_sft_run(cfg: Config, argv: Sequence[str]) -> Iterator[SftRun]:
    """Hold the run folder for this block, and yield the run with its data read and checked."""
    if cfg.trajectories is None:
        raise InputError("sft.py has nothing to train on. Pass --trajectories FILE.")
    if "lr" in cfg.given or "steps" in cfg.given:
        raise InputError("--lr and --steps belong to RL. Use --sft-lr and --sft-max-steps.")
    with open_folder(cfg, name="sft", script="sft") as folder:
        with checking_input():
            run = SftRun(cfg, argv, folder)
        yield run
