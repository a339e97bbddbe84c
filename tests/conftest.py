import os
import runpy
import signal
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import ROOT, save_tiny_model, trajectory

from nanotir.chat import Chat
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.sandbox import Sandbox
from nanotir.sft import make_examples, sft


def pytest_configure():
    # Under nohup, runs would find SIGHUP ignored and leave it so. An idle handler spares them that.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda _number, _frame: None)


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
