"""What train.slurm decides. Two small scripts stand in for the launcher and for scontrol."""

import os
import subprocess

import pytest
from helpers import ROOT

# It signals the batch script as Slurm would, and takes a while to save.
STOPPED = "trap 'sleep 0.3; echo saved; exit 1' TERM; sleep 0.3; kill -{} $PPID; sleep 0.5"
SAVES = STOPPED.format("USR1")
CANCELLED = STOPPED.format("TERM $$")
CANCELLED_IN_THE_SAVE = SAVES.replace("echo saved", "kill $PPID; sleep 0.3")


@pytest.mark.parametrize(
    "launcher, seconds, printed, status",
    [
        ('echo "${@: -4}"', 600, "--out runs/slurm-7 --seed 1\n", 0),
        ("exit 3", 600, "", 3),
        (SAVES, 600, "saved\nrequeue 7\n", 0),
        (SAVES.replace("exit 1", "exit 0"), 600, "saved\n", 0),
        (CANCELLED, 600, "saved\n", 1),
        (CANCELLED_IN_THE_SAVE, 600, "", 143),
        (SAVES, 0, "saved\nerror: the signal", 1),
    ],
    ids=["finished", "failed", "out of time", "just in time", "cancelled", "late cancel", "short"],
)
def test_only_a_run_that_ran_out_of_time_is_requeued(tmp_path, launcher, seconds, printed, status):
    for name, body in {"accelerate": launcher, "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    variables["SECONDS"] = str(seconds)  # bash counts on from this
    with open(tmp_path / "log", "w") as log:  # unlike a pipe, this does not wait for the launcher
        command = ["bash", ROOT / "train.slurm", "--seed", "1"]
        job = subprocess.run(command, env=variables, stdout=log, stderr=log)
    output = (tmp_path / "log").read_text()
    assert (output.partition(" to stop")[0], job.returncode) == (printed, status)
