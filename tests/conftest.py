import os
import runpy
import signal
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    SCRIPT_TOOLS,
    TROUBLED_REWARD,
    Job,
    data_flags,
    read_jsonl,
    save_tiny_model,
    trajectory,
    write_jsonl,
)

from nanotir.chat import Chat
from nanotir.data import load_problems
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.sandbox import Sandbox
from nanotir.sft import make_examples, sft
from nanotir.tools import load_tools


def pytest_configure():
    # Under nohup, runs would find SIGHUP ignored and leave it so. An idle handler spares them that.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda _number, _frame: None)
    # A shell starts a background job with SIGINT ignored, but some tests press Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("vllm") and find_spec("vllm") is None:
        pytest.skip("needs vLLM: make test-vllm")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session", params=["fenced", "hermes"])
def taught(request, tiny_model, tmp_path_factory):
    """The tiny model after SFT: it calls the tool, then answers 42 or 43."""
    cfg = Config(model=tiny_model, sft_epochs=250, sft_max_steps=None, sft_lr=1e-2)
    chat, policy = Chat(tiny_model, request.param, ""), Policy(tiny_model, torch.float32)
    rows = [trajectory(box=box, gold=box) for box in ("42", "43")]
    folder = tmp_path_factory.mktemp("taught") / "sft"
    sft(policy, make_examples(rows, chat, set(), cfg), replace(cfg, save_every=999), folder.parent)
    policy.save(folder, chat.tokenizer, chat.stop_ids)
    return str(folder), chat, policy


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run a script in this process, which saves importing torch again."""

    def run(script, *flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *map(str, flags)])
        runpy.run_path(str(ROOT / script), run_name="__main__")

    return run


@pytest.fixture(params=["fenced", "hermes"])
def chat(request, tiny_model):
    chat = Chat(tiny_model, request.param, "Use Python.")
    chat.format = request.param
    return chat


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox(workers=2) as sandbox:
        yield sandbox


@pytest.fixture
def public_data():
    root = os.environ.get("NANOTIR_TEST_DATA")
    if not root:
        pytest.skip("NANOTIR_TEST_DATA does not name a folder with the public data files")
    return Path(root).resolve() / "data"


@pytest.fixture
def load_row(tmp_path):
    def load_row(**row):
        (problem,) = load_problems(write_jsonl(tmp_path / "p.jsonl", [{"question": "Q"} | row]))
        return problem

    return load_row


@pytest.fixture(scope="session")
def trouble_flags(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    words = (
        "--sampler transformers --deterministic --dtype float32 --max-response-tokens 6 "
        "--overlong-buffer 0 --steps 5 --problems-per-step 2 --group-size 4 --lr 1e-3 "
        "--save-every 99 --reward-function mine.py:score --out run"
    ).split()
    words += data_flags(folder, "QRSTUV", [trajectory()])
    return [*words, "--model", tiny_model]


@pytest.fixture(scope="session")
def untroubled(trouble_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("untroubled")
    (folder / "mine.py").write_text(TROUBLED_REWARD)
    Job("train.py", *trouble_flags, cwd=folder).finish()
    assert any(step["grad_norm"] for step in read_jsonl(folder / "run" / "metrics.jsonl")[2:])
    return folder / "run"


@pytest.fixture
def one_thread():
    """Round as `untroubled` does, whose Job has one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def trouble(tmp_path, one_thread):
    (tmp_path / "mine.py").write_text(TROUBLED_REWARD)
    return tmp_path / "trouble"


@pytest.fixture
def stop_run(run, trouble_flags, trouble):
    """Start a run, and stop it in its third RL step."""

    def stop_run(*more_flags):
        trouble.write_text("signal.raise_signal(signal.SIGTERM)")
        with pytest.raises(SystemExit, match="143"):
            run("train.py", *trouble_flags, *more_flags)
        trouble.unlink()
        return trouble.parent / "run"

    return stop_run


@pytest.fixture
def policy(tiny_model):
    return Policy(tiny_model, torch.float32)


@pytest.fixture
def load_script_tools(tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT_TOOLS)
    return lambda *names, **options: load_tools(
        [f"{tmp_path}/mine.py:{name}" for name in names], **options
    )
