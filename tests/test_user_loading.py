"""user/loading.py: a resume notices an edit in a folder that the user's code puts on sys.path."""

import pytest
from helpers import Job, trajectory, write_jsonl

REWARD = """
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "lib"))
import helper
def reward(problem, episode):
    return helper.SCORE
"""


@pytest.mark.parametrize("script", ["train.py", "sft.py"])
def test_an_edit_in_an_added_folder_needs_accept_edits(tiny_model, tmp_path, script):
    files = {"own/reward.py": REWARD, "own/helper.py": "# hidden", "lib/helper.py": "SCORE = 1"}
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    write_jsonl(tmp_path / "t.jsonl", [vars(trajectory())])
    flags = "--trajectories t.jsonl --reward-function own/reward.py:reward --out run".split()

    def start(*more):
        return Job(script, "--model", tiny_model, *flags, *more, cwd=tmp_path)

    start().finish()
    start().finish()
    (tmp_path / "lib/helper.py").write_text("SCORE = -1")
    assert "helper (imported by own/reward.py:reward) has changed" in start().finish(status=1)
    start("--accept-edits").finish()
