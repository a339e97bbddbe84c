"""Let the release write the unfinished runs that tests/test_released.py resumes.

    python tests/released/make_runs.py CHECKOUT

Each run is stopped by a real SIGTERM. The release then finishes a copy of it, which gives the
result that a test expects.
"""

import json
import os
import runpy
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

HERE = Path(__file__).resolve().parent
RELEASE = Path(sys.argv[1]).resolve()
sys.dont_write_bytecode = True
sys.path[:0] = [str(RELEASE), str(RELEASE / "tests")]

from helpers import read_jsonl, save_tiny_model, trajectory, write_jsonl  # noqa: E402

import sweep  # noqa: E402
from chat import Chat  # noqa: E402
from data import Trajectory, load_problems, load_trajectories  # noqa: E402
from policy import Policy  # noqa: E402
from recipes import Config  # noqa: E402
from runlog import digest  # noqa: E402
from sft import make_examples, sft  # noqa: E402

# Every path is relative, and no setting is left to name a file in the checkout's samples/.
SHARED = (
    "--model model --problems problems.jsonl --sampler transformers --dtype float32 "
    "--deterministic --system-prompt ''"
)
COMMANDS = {
    "between_updates": f"train.py {SHARED} --trajectories trajectories.jsonl "
    "--eval-problems held_out.jsonl --sft-batch 2 --steps 3 --problems-per-step 3 --group-size 4 "
    "--updates-per-step 3 --lr 1e-3 --kl-coef 0.01 --recompute-old-logprobs --out between_updates",
    "ppo_max_age": f"train.py --recipe zerotir-ppo --size smoke {SHARED} --eval-problems None "
    "--max-age 2 --steps 4 --lr 1e-3 --critic-lr 1e-3 --out ppo_max_age",
    "filter": f"curate.py filter --recipe grpo-tcr {SHARED} --call-format fenced "
    "--max-prompt-tokens 64 --max-response-tokens 96 --overlong-buffer 0 --sampler-batch 4 "
    "--out filter/kept.jsonl",
}
# A run gets its signal once this function has returned this many times.
STOPS = {
    "between_updates": (Policy, "step", 2 + 3 + 1),  # SFT, step 1, and one update of step 2
    "ppo_max_age": (Policy, "step", 2 + 2),  # the critic and the policy, in steps 1 and 2
    "filter": (sweep, "sample_groups", 2),
}


def make_inputs(scratch):
    """Write the data, and a model that answers 42 or 43, with a call or without."""
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    start = save_tiny_model(scratch / "random", num_attention_heads=2, **shape)
    rows = [trajectory(f"{q}?", box, box) for q in "QRSTUVWX" for box in ("42", "43")]
    rows += [Trajectory([row.messages[0], row.messages[-1]], row.answer) for row in rows]
    cfg = Config(model=start, sft_epochs=250, sft_max_steps=None, sft_lr=2e-2, save_every=9999)
    chat, policy = Chat(start, "fenced", ""), Policy(start, torch.float32)
    sft(policy, make_examples(rows, chat, set(), cfg), cfg, scratch)
    policy.save(Path("model"), chat.tokenizer, chat.stop_ids)

    answers = {"Q": 42, "R": 7, "S": 43, "T": 42, "U": 42, "V": 43, "W": 42, "X": 43}
    problems = [{"question": f"{q}?", "answer": answer} for q, answer in answers.items()]
    write_jsonl(Path("problems.jsonl"), problems[:6])
    write_jsonl(Path("held_out.jsonl"), problems[6:])
    write_jsonl(Path("trajectories.jsonl"), [vars(row) for row in rows[:4]])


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
    """The model depends on the CPU and its thread count, and so does what a stop leaves undone."""

    def notes(name):
        return json.loads(Path(name, "checkpoint/1/progress.json").read_text())["notes"]

    work = notes("between_updates")["work"]
    assert work["updates"] and work["todo"]
    groups = notes("ppo_max_age")["pool"]["entries"]
    stops = [episode["stop"] for group in groups for episode in group["episodes"]]
    assert None in stops, "no episode is paused. Try another OMP_NUM_THREADS."


def keep_result(name, finished):
    """Copy what a test compares out of the folder that the release has finished."""
    finished.mkdir(parents=True)
    if name == "filter":
        shutil.copy("filter/kept.jsonl", finished)
        return
    shutil.copy(f"{name}/metrics.jsonl", finished)
    shutil.copy(f"{name}/model/model.safetensors", finished)
    responses = {}
    for file in sorted(Path(name, "episodes").iterdir()):
        responses[file.name] = [episode["response"] for episode in read_jsonl(file)]
    (finished / "responses.json").write_text(json.dumps(responses, indent=1) + "\n")


def main(scratch):
    stopped, finished = HERE / "stopped", HERE / "finished"
    for folder in (stopped, finished):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    os.chdir(stopped)
    make_inputs(scratch)
    for name, command in COMMANDS.items():
        run_and_stop(command, *STOPS[name])
    check_unfinished_work()
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=1) + "\n")

    os.chdir(shutil.copytree(stopped, scratch / "copy"))
    for name, command in COMMANDS.items():
        run(command)
        keep_result(name, finished / name)

    # A run of any recipe on the samples resumes only while they load to the same digest.
    digests = {"problems": {}, "trajectories": {}}
    for name in "train test dev teacher arithmetic_train arithmetic_test".split():
        problems = load_problems(RELEASE / "samples" / f"{name}.jsonl")
        digests["problems"][f"{name}.jsonl"] = digest(problems)
    for name in "trajectories solutions".split():
        trajectories = load_trajectories(RELEASE / "samples" / f"{name}.jsonl")
        digests["trajectories"][f"{name}.jsonl"] = digest(trajectories)
    (HERE / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
