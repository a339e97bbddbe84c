"""What a run of train.py and a run of sft.py share: its folder, its settings and its model."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nanotir import migration
from nanotir.chat import Chat
from nanotir.data import Problem, Trajectory
from nanotir.errors import FORESEEN, checking_input
from nanotir.hardware import RANKS_HERE
from nanotir.policy import Policy
from nanotir.process_group import joined
from nanotir.ranks import RANKS, stoppable
from nanotir.recipes import Config, lr_rule, resolve_again
from nanotir.rl.grading import RewardOutage
from nanotir.run import held_out, saved_model
from nanotir.run.folder import RunFolder
from nanotir.run.plan import weight_rms
from nanotir.stopping import saving


@contextmanager
def open_folder(cfg: Config, name: str, script: str) -> Iterator[RunFolder]:
    """Join the other ranks, and hold the run folder for this block."""
    with joined(cfg.collective_timeout, cfg.deterministic):
        with checking_input():
            if cfg.lora_rank and RANKS > 1:
                raise ValueError("--lora-rank needs one process. Pass --num_processes 1.")
            folder = RunFolder(cfg.out, name, script=script)
        with folder:
            yield folder


class BaseRun:
    """A run whose folder is open. `Run` and `SftRun` read their data, and fill in these fields."""

    chat: Chat
    trajectories: list[Trajectory]
    held_out_keys: set[str]  # of the questions that SFT must leave out
    policy: Policy  # loaded only once the run has started

    def __init__(self, cfg: Config, argv: Sequence[str], folder: RunFolder) -> None:
        self.folder = folder
        self._argv = argv
        self._asked = cfg  # the settings before any file was read
        self._resumed = migration.run_settings(folder.saved)
        # A model that has learnt the plain dialogue never saw the chat template that it carries.
        is_plain = saved_model.episode_settings(cfg.model).get("plain_dialogue")
        self._of_model = {"plain_dialogue": True} if is_plain else {}
        self.cfg = self._resolve()

    @saving()
    def save_model(self, stage: str) -> None:
        """Write the policy as a plain Hugging Face model. That marks "sft" or "rl" as done."""
        place = Path(self._model_of(stage))
        saved_model.save_model(self.policy, place, self.chat, self.cfg, self.folder.trained_on)
        self.policy.reset_optimizer()  # the stage is over, and the evaluation can use that memory

    def _resolve(self, problems: Sequence[Problem] = (), rms: float | None = None) -> Config:
        """Return the settings, given what is known so far of the user's files and weights."""
        return resolve_again(self._asked, problems, self._resumed, rms, self._of_model)

    def _fit_learning_rates(self, problems: Sequence[Problem] = ()) -> dict[str, float]:
        """Make the learning rates follow the model. If its weights are not here, return the rule.

        This comes after every check of the data, since it may download the weights.
        """
        rule = {} if self._resumed else lr_rule(self._asked)  # a resumed run keeps its own
        rms = weight_rms(self.cfg) if rule else None
        if rms is None:
            return rule
        print(f"The learning rates follow the RMS of the model's weights, which is {rms:.3g}.")
        self.cfg = self._resolve(problems, rms)
        return {}

    def _model_of(self, stage: str) -> str:
        """Return where the weights of "base", "sft" or "rl" are, or will be."""
        if stage == "base":
            return self.cfg.model
        return str(self.folder.path / ("model" if stage == "rl" else "sft"))

    def _hold_out_of_sft(self, problems: list[Problem], rl_problems: list[Problem]) -> None:
        """Keep these evaluation problems out of SFT, and note the questions that SFT may see."""
        keys = held_out.keys_for_sft(self.trajectories, problems, rl_problems, self.folder)
        self.held_out_keys = keys
        self.folder.trained_on |= held_out.sft_hashes(self.trajectories, self.held_out_keys)

    @contextmanager
    def _resumable(self) -> Iterator[None]:
        """Run stages. If a signal or a foreseen error ends them, tell the user how to go on."""
        how_to_resume = f"To resume: {_resume_command(self._argv, self.cfg, self.folder.path)}"
        print(how_to_resume)
        try:
            with stoppable(f"Stopped. {how_to_resume}"):
                yield
        except FORESEEN as error:
            if isinstance(error, RewardOutage):
                self.folder.expect_edit(self.cfg.reward_function, self.cfg.environment)
            error.add_note(how_to_resume)
            raise


def _resume_command(argv: Sequence[str], cfg: Config, folder: Path) -> str:
    """Return the command line that takes this run up again, on as many ranks."""
    if not argv:
        return f"call train again, with out={str(folder)!r}"
    if RANKS > RANKS_HERE:  # each machine's launcher has flags of its own
        return f"repeat the command on every machine, with --out {shlex.quote(str(folder))}"
    command = ["accelerate", "launch"]
    if RANKS > 1:  # a container ends with its launcher, so that should wait for the save
        command = ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT=900", *command, "--multi_gpu"]
    command += ["--num_processes", str(RANKS)]
    if argv[0].startswith("nanotir "):  # the installed command; see __main__.py
        command += ["-m", *argv[0].split(), *argv[1:]]
    else:
        command += argv
    if cfg.out is None:
        command += ["--out", str(folder)]
    return shlex.join(command)
