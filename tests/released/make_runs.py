"""Let a release write the unfinished runs that tests/test_released.py resumes.

    python tests/released/make_runs.py CHECKOUT

CHECKOUT is a clone at 9684dcb, which writes format version 2. Each run is stopped by a real
SIGTERM. The release then finishes a copy of it, which gives the result that a test expects. The
model, the data and the runs of version 1 came from this script as it is in that commit.
"""

import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

HERE = Path(__file__).resolve().parent
RELEASE = Path(sys.argv[1]).resolve()
sys.dont_write_bytecode = True
sys.path[:0] = [str(RELEASE), str(RELEASE / "tests")]

from helpers import read_jsonl  # noqa: E402

import sweep  # noqa: E402
from policy import Policy  # noqa: E402
from readers.arrays import read_npz  # noqa: E402

# Every path is relative, and no setting is left to name a file in the checkout's samples/.
SHARED = (
    "--model model --problems problems.jsonl --sampler transformers --dtype float32 "
    "--deterministic --system-prompt ''"
)
GRPO = (
    f"train.py {SHARED} --trajectories trajectories.jsonl --eval-problems held_out.jsonl "
    "--sft-batch 2 --steps 3 --problems-per-step 3 --group-size 4 --updates-per-step 3 --lr 1e-3"
)
COMMANDS = {
    "v2_between_updates": f"{GRPO} --kl-coef 0.01 --recompute-old-logprobs",
    "v2_lora": f"{GRPO} --lora-rank 4 --kl-coef 0.01 --sft-lr 1e-3",
    "v2_ppo_max_age": f"train.py --recipe zerotir-ppo --size smoke {SHARED} --eval-problems None "
    "--max-age 2 --steps 4 --lr 1e-3 --critic-lr 1e-3",
    "v2_float16": f"{GRPO} --trajectories None --eval-problems None --dtype float16",
    "v2_collect": f"curate.py collect {SHARED} --k 8 --sampler-batch 4",
    "v2_two_ranks": f"{GRPO} --recompute-old-logprobs",
}
COMMANDS = {name: f"{line} --out {name}" for name, line in COMMANDS.items()}
COMMANDS["v2_collect"] += "/kept.jsonl"
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]

# A run gets its signal once this function has returned this many times.
STOPS = {
    "v2_between_updates": (Policy, "step", 2 + 3 + 1),  # SFT, step 1, and one update of step 2
    "v2_lora": (Policy, "step", 2 + 3 + 1),
    "v2_ppo_max_age": (Policy, "step", 2 + 2),  # the critic and the policy, in steps 1 and 2
    "v2_float16": (Policy, "step", 3),
    "v2_collect": (sweep, "sample_groups", 2),
}


def run(command):
    sys.argv = shlex.split(command)
    runpy.run_path(str(RELEASE / sys.argv[0]), run_name="__main__")


def run_and_stop(command, owner, name, calls):
    function = getattr(owner, name)

    def counted(*args, **kwargs):
        nonlocal calls
        result = function(*args, **kwargs)
        calls -= 1
        if calls == 0:
            signal.raise_signal(signal.SIGTERM)
        return result

    with patch.object(owner, name, counted):
        try:
            run(command)
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM, stop.code
        else:
            raise AssertionError(f"{command} was not stopped")


def check_unfinished_work():
    """What a stop leaves undone depends on the draws, and so on the CPU's rounding."""
    work = read_npz(Path("v2_between_updates/checkpoint/1/notes.npz"))["work"]
    assert work["updates"] and work["todo"]
    groups = read_npz(Path("v2_ppo_max_age/checkpoint/1/notes.npz"))["pool"]["entries"]
    assert None in [episode["stop"] for group in groups for episode in group["episodes"]]


def keep_result(name, finished):
    """Copy what a test compares out of the folder that the release has finished."""
    shutil.rmtree(finished, ignore_errors=True)
    finished.mkdir(parents=True)
    if name == "v2_collect":
        shutil.copy(f"{name}/kept.jsonl", finished)
        return
    shutil.copy(f"{name}/metrics.jsonl", finished)
    shutil.copy(f"{name}/model/model.safetensors", finished)
    responses = {}
    for file in sorted(Path(name, "episodes").iterdir()):
        responses[file.name] = [episode["response"] for episode in read_jsonl(file)]
    (finished / "responses.json").write_text(json.dumps(responses, indent=1) + "\n")


def main(scratch):
    stopped = HERE / "stopped"
    os.chdir(shutil.copytree(stopped, scratch / "copy", ignore=shutil.ignore_patterns("v2_*")))
    Path("model/generation_config.json").unlink()  # as the tests do
    for name, stop in STOPS.items():
        run_and_stop(COMMANDS[name], *stop)
        shutil.rmtree(stopped / name, ignore_errors=True)
        shutil.copytree(name, stopped / name)
    check_unfinished_work()
    commands = json.loads(Path("commands.json").read_text()) | COMMANDS
    (stopped / "commands.json").write_text(json.dumps(commands, indent=1) + "\n")

    for name, command in COMMANDS.items():
        if name == "v2_two_ranks":
            script, *flags = shlex.split(command)
            subprocess.run([*TWO_RANKS, RELEASE / script, *flags], check=True)
        else:
            run(command)
        if name != "v2_float16":  # its draws differ from one CPU to the next
            keep_result(name, HERE / "finished" / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
