"""Let a release write the unfinished runs and the models that tests/test_released.py opens.

    python tests/released/make_runs.py CHECKOUT

CHECKOUT is a clone at a7ad0ee, which writes format version 3. Each run is stopped by a real
SIGTERM. The release then finishes a copy of it, which gives the result that a test expects. The
folders of versions 1 and 2 came from this script as it is in 9684dcb and in a7ad0ee.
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

import torch

HERE = Path(__file__).resolve().parent
RELEASE = Path(sys.argv[1]).resolve()
sys.dont_write_bytecode = True
sys.path[:0] = [str(RELEASE), str(RELEASE / "tests")]

from helpers import read_jsonl, write_jsonl  # noqa: E402

from nanotir.chat import named_call_message  # noqa: E402
from nanotir.policy import Policy  # noqa: E402

# Every path is relative, and no setting is left to name a file in the checkout's samples/.
EXACT = "--sampler transformers --dtype float32 --deterministic"
SHARED = f"--model model --problems problems.jsonl {EXACT} --system-prompt ''"
# Two groups share each update, so that the problem that is never solved has none to itself.
BATCH = "--steps 3 --problems-per-step 6 --group-size 6 --updates-per-step 3 --lr 1e-3"
GRPO = (
    f"train.py {SHARED} --trajectories trajectories.jsonl --eval-problems held_out.jsonl "
    f"--sft-batch 2 {BATCH} --recompute-old-logprobs"
)
COUNTER = "--environment counter.py:Counter"
COMMANDS = {
    "v3_between_updates": GRPO,
    "v3_two_ranks": GRPO,
    "v3_ppo_max_age": f"train.py --recipe zerotir-ppo --size smoke {SHARED} --eval-problems None "
    "--max-age 2 --steps 4 --lr 1e-3 --critic-lr 1e-3",
    "v3_environment": f"train.py --model counter_model {COUNTER} --problems starts.jsonl {EXACT} "
    f"--eval-problems None {BATCH} --lr 1e-4",
    # The budgets, the held-out part, SFT's length and the prompt all follow from these files.
    "v3_implied": "train.py --model model --problems with_code.jsonl --trajectories "
    f"trajectories.jsonl {EXACT} --sft-epochs 150 --sft-lr 1e-2 --steps 3 --group-size 16 "
    "--lr 1e-3 --save-every 999",
}
COMMANDS = {name: f"{line} --out {name}" for name, line in COMMANDS.items()}
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]

# A run gets its signal once `Policy.step` has returned this many times.
STOPS = {
    "v3_between_updates": 2 + 3 + 1,  # SFT, step 1, and one update of step 2
    "v3_ppo_max_age": 2 + 2,  # the critic and the policy, in steps 1 and 2
    "v3_environment": 3 + 1,
    "v3_implied": 150 + 2,
}

TEACH = f"sft.py --model model {EXACT} --eval-problems None --sft-epochs 300 --sft-lr 1e-2"
TAUGHT = "--trajectories trajectories.jsonl --system-prompt Hi. --max-calls 5"
MODELS = {
    "v3_fenced_model": f"{TEACH} {TAUGHT} --call-format fenced",
    "v3_hermes_model": f"{TEACH} {TAUGHT} --call-format hermes",
    "counter_model": f"{TEACH} {COUNTER} --trajectories counting.jsonl",
}


def run(command):
    sys.argv = shlex.split(command)
    runpy.run_path(str(RELEASE / sys.argv[0]), run_name="__main__")


def run_and_stop(command, calls):
    step = Policy.step

    def counted(*args, **kwargs):
        nonlocal calls
        result = step(*args, **kwargs)
        calls -= 1
        if calls == 0:
            signal.raise_signal(signal.SIGTERM)
        return result

    with patch.object(Policy, "step", counted):
        try:
            run(command)
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM, stop.code
        else:
            raise AssertionError(f"{command} was not stopped")


def write_data(folder):
    write_jsonl(folder / "starts.jsonl", [{"question": "Go.", "start": n} for n in range(6)])
    rows = [{"question": f"{n}?", "answer": 42 + n % 2} for n in range(49)]
    rows.append({"question": "Write f.", "test_list": ["assert f() == 1"]})
    write_jsonl(folder / "with_code.jsonl", rows)


def write_models(stopped):
    rows = []
    for n in (1, 2):
        for start in range(6):
            messages = [{"role": "user", "content": "Go."}, named_call_message("", "add", {"n": n})]
            messages.append({"role": "tool", "content": str(start + n)})
            rows.append({"messages": [*messages, {"role": "assistant", "content": "Done."}]})
    write_jsonl(Path("counting.jsonl"), rows)
    for name, command in MODELS.items():
        run(f"{command} --save-every 999 --out made_{name}")
        if name == "counter_model":  # it is only a start, and this file names an absolute path
            Path(f"made_{name}/sft/nanotir.json").unlink()
            Path(f"made_{name}/sft/trained_questions.json").unlink()
        for place in (Path(name), stopped / name):
            shutil.rmtree(place, ignore_errors=True)
            shutil.copytree(f"made_{name}/sft", place)


def check_unfinished_work():
    """What a stop leaves undone depends on the draws, and so on the CPU's rounding."""
    work = torch.load("v3_between_updates/checkpoint/1/notes.pt")["work"]
    assert work["updates"] and work["todo"]
    groups = torch.load("v3_ppo_max_age/checkpoint/1/notes.pt")["pool"]["entries"]
    assert None in [episode["stop"] for group in groups for episode in group["episodes"]]


def check_every_update_has_an_advantage(name):
    """The release takes no optimizer step on a minibatch whose advantages are all 0. Ours does."""
    for file in Path(name, "episodes").glob("step-*"):
        updates = {one["group"] // 2 for one in read_jsonl(file)}
        assert updates == {one["group"] // 2 for one in read_jsonl(file) if one["advantage"]}, file


def keep_result(name, finished):
    """Copy what a test compares out of the folder that the release has finished."""
    shutil.rmtree(finished, ignore_errors=True)
    finished.mkdir(parents=True)
    shutil.copy(f"{name}/metrics.jsonl", finished)
    shutil.copy(f"{name}/model/model.safetensors", finished)
    responses = {}
    for file in sorted(Path(name, "episodes").iterdir()):
        responses[file.name] = [episode["response"] for episode in read_jsonl(file)]
    (finished / "responses.json").write_text(json.dumps(responses, indent=1) + "\n")


def main(scratch):
    stopped = HERE / "stopped"
    write_data(stopped)
    os.chdir(shutil.copytree(stopped, scratch / "copy", ignore=shutil.ignore_patterns("v3_*")))
    Path("model/generation_config.json").unlink()  # as the tests do
    write_models(stopped)
    for name, calls in STOPS.items():
        run_and_stop(COMMANDS[name], calls)
        shutil.rmtree(stopped / name, ignore_errors=True)
        shutil.copytree(name, stopped / name)
    check_unfinished_work()
    commands = json.loads(Path("commands.json").read_text()) | COMMANDS
    (stopped / "commands.json").write_text(json.dumps(commands, indent=1) + "\n")

    for name, command in COMMANDS.items():
        if name == "v3_two_ranks":
            script, *flags = shlex.split(command)
            subprocess.run([*TWO_RANKS, RELEASE / script, *flags], check=True)
        else:
            run(command)
        check_every_update_has_an_advantage(name)
        keep_result(name, HERE / "finished" / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
