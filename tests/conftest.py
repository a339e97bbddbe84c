import os
from pathlib import Path

import pytest
from helpers import save_tiny_model

from chat import Chat
from sandbox import Sandbox


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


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
