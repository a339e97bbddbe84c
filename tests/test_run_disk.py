"""The room that a run needs, against what it then writes."""

import shutil
from types import SimpleNamespace

import pytest
from helpers import assert_same_model, read_jsonl
from transformers import AutoConfig

from nanotir.recipes import get_recipe
from nanotir.run.disk import _bytes_needed
from nanotir.run.folder import RunFolder


@pytest.fixture
def set_free(monkeypatch):
    def set_free(free, total=10**12):
        usage = SimpleNamespace(total=total, free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage)

    return set_free


def test_the_papers_recipe_needs_two_checkpoints_and_its_models(tmp_path):
    shape = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    shape |= {"num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True}
    AutoConfig.for_model("qwen3", **shape).save_pretrained(tmp_path / "4b")
    model_bytes = 4 * 4_022_468_096

    def needed(**settings):
        with RunFolder(str(tmp_path / "run"), "test") as folder:
            cfg = get_recipe("demyagent-4b", model=tmp_path / "4b", **settings)
            return _bytes_needed(cfg, folder)

    assert needed() == {
        "checkpoints": 6 * model_bytes,
        "models": 2 * model_bytes,
        "episodes": pytest.approx(450 * 8 * 16 * 7168 * 30),
    }
    assert needed(keep_every=50)["models"] == 11 * model_bytes
    assert needed(advantage="ppo")["checkpoints"] == 12 * model_bytes
    assert needed(save_minutes=None)["checkpoints"] == 0
    with_lora = needed(lora_rank=16, dtype="bfloat16")
    assert with_lora["models"] == model_bytes and with_lora["checkpoints"] < 0.1 * model_bytes


@pytest.mark.parametrize("script", ["train.py", "sft.py"])
def test_a_small_disk_is_refused_before_anything_is_written(
    run, tiny_model, set_free, tmp_path, script
):
    set_free(100_000)
    with pytest.raises(SystemExit, match="disk is too small.*GB free.*--out on another disk"):
        run(script, "--recipe", "smoke", "--model", tiny_model, "--out", "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("free, warns", [(100_000, True), (10**12, False)])
def test_a_dry_run_warns_of_a_small_disk(run, tiny_model, set_free, capsys, free, warns):
    set_free(free)
    run("train.py", "--recipe", "smoke", "--model", tiny_model, "--dry-run")
    assert ("a real run would be refused" in capsys.readouterr().out) == warns


def test_a_resume_needs_room_only_for_what_is_left(
    run, trouble_flags, stop_run, untroubled, set_free
):
    folder = stop_run()
    model = (folder / "sft" / "model.safetensors").stat().st_size
    set_free(2 * model)  # a second checkpoint takes three times the room of a model
    with pytest.raises(SystemExit, match="disk is too small"):
        run("train.py", *trouble_flags)
    assert len(read_jsonl(folder / "metrics.jsonl")) == 2

    set_free(4 * model)  # for that and the last model, while a new run would need twice as much
    run("train.py", *trouble_flags)
    assert_same_model(folder, untroubled)

    set_free(0)
    run("train.py", *trouble_flags)  # a finished run only shows its results
    with pytest.raises(SystemExit, match="disk is too small"):
        run("train.py", *trouble_flags, "--steps", 6)
    set_free(0, total=0)  # a file system that does not tell
    run("train.py", *trouble_flags, "--steps", 6)
