"""What the docs of the releases show still works, and what those releases stored still opens.

Commits 03d4713 (format version 1), 9684dcb (version 2, named v2_*) and a7ad0ee (version 3, named
v3_*) wrote all the data in tests/released/. If a test here fails, fix the code, not the data.
"""

import importlib
import json
import re
import shlex
import shutil
import signal

import pytest
import torch
from helpers import ROOT, TEMPLATE, Job, read_jsonl, tiny_tokenizer, write_jsonl
from released.interface import describe, plain
from safetensors.torch import load_file
from transformers import AutoTokenizer

from nanotir import data, migration
from nanotir.chat import Chat
from nanotir.data import load_problems, load_trajectories
from nanotir.policy import Policy
from nanotir.recipes import Config, resolve_again
from nanotir.run.checkpoint import Checkpoint
from nanotir.run.saved_model import config_for_model
from nanotir.settings.fields import values
from nanotir.settings.flags import parse_config

RELEASED = ROOT / "tests" / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
VERSION_1 = json.loads((RELEASED / "version1_recipes.json").read_text())
VERSION_2 = json.loads((RELEASED / "version2_recipes.json").read_text())
COMMANDS = json.loads((RELEASED / "stopped" / "commands.json").read_text())


def broken_calls(then, now):
    """Say why a call that fitted the parameters `then` might not fit those of `now`."""
    positional = then.get("positional_or_keyword", [])
    positional_now = now.get("positional_or_keyword", [])
    old = dict(_name_and_default(text) for text in positional + then.get("keyword_only", []))
    new = dict(_name_and_default(text) for text in positional_now + now.get("keyword_only", []))

    faults = [f"lost its {kind}" for kind in then if kind.startswith("var_") and kind not in now]
    if list(new)[: len(positional)] != list(old)[: len(positional)]:
        faults.append("has other positional parameters")
    elif len(positional_now) < len(positional):
        faults.append("takes fewer parameters by position")
    for name, default in old.items():
        if name not in new:
            faults.append(f"lost the parameter {name}")
        elif default and new[name] != default:
            faults.append(f"had {name}={default}, and now has {new[name] or 'no default'}")
    for name, default in new.items():
        if name not in old and not default:
            faults.append(f"requires the new parameter {name}")
    return faults


def _name_and_default(text):
    name, _, default = text.partition("=")
    return name, default


@pytest.mark.parametrize("module_name", INTERFACE["modules"])
def test_the_documented_names_keep_their_signatures_and_fields(module_name):
    module = importlib.import_module(f"nanotir.{module_name}")
    for name, then in INTERFACE["modules"][module_name].items():
        now = describe(module, name, ROOT)
        assert not broken_calls(then, now), name
        assert set(then.get("fields", ())) <= set(now.get("fields", ())), name


def values_of(cfg):
    return plain(values(cfg), ROOT)


def test_every_flag_sets_its_setting():
    for line, setting in INTERFACE["settings"].items():
        assert setting.items() <= values_of(parse_config(line.split())).items(), line


@pytest.mark.parametrize("release", [VERSION_1, VERSION_2, INTERFACE], ids=["v1", "v2", "v3"])
def test_a_run_of_any_recipe_at_any_size_resumes_with_its_values(release):
    for line, changes in release["recipes"].items():
        saved = release["defaults"] | changes
        cfg = resolve_again(parse_config(line.split()), resumed=migration.run_settings(saved))
        assert values_of(cfg) == values_of(Config()) | saved, line  # newer ones had their defaults


def test_the_samples_load_to_the_same_digests():
    """A run on samples that loaded differently would refuse to resume."""
    digests = json.loads((RELEASED / "digests.json").read_text())
    for kind, load in (("problems", load_problems), ("trajectories", load_trajectories)):
        for name, expected in digests[kind].items():
            assert (
                migration.data_digest("train", kind, load(ROOT / "samples" / name)) == expected
            ), name


@pytest.fixture
def command(run, tmp_path):
    """Run a command line in a copy of the folder in which the release's runs were stopped."""
    shutil.copytree(RELEASED / "stopped", tmp_path, dirs_exist_ok=True)
    # Version 1 sampled past the end tokens that only this file names, which was a fault.
    (tmp_path / "model" / "generation_config.json").unlink()
    on_closed_pipe = signal.getsignal(signal.SIGPIPE)
    yield lambda line: run(*shlex.split(line))
    # The scripts set these for the whole process.
    signal.signal(signal.SIGPIPE, on_closed_pipe)
    torch.use_deterministic_algorithms(False)


def a_reply(name):
    return "Done." if name == "v3_environment" else "boxed{42}"


def weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


STOPPED = ["between_updates", "ppo_max_age", "v2_between_updates", "v2_lora", "v2_ppo_max_age"]
STOPPED += ["v3_between_updates", "v3_ppo_max_age", "v3_environment", "v3_implied"]


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_reports_and_resumes_to_the_same_end(name, command, tmp_path):
    steps_before = read_jsonl(tmp_path / name / "metrics.jsonl")
    command(f"report.py {name} --out before.html")
    assert a_reply(name) in (tmp_path / "before.html").read_text()
    command(COMMANDS[name])
    # The times in these lines show that the finished steps were not done again.
    assert read_jsonl(tmp_path / name / "metrics.jsonl")[: len(steps_before)] == steps_before
    assert_same_end(tmp_path, name)
    command(COMMANDS[name])  # the folder is now in today's format, and opens again


@pytest.mark.parametrize(
    "name",
    ["v2_between_updates", "v2_lora", "v2_ppo_max_age"]
    + ["v3_between_updates", "v3_ppo_max_age", "v3_environment"],
)
def test_a_new_run_ends_as_it_did_under_the_release(name, command, tmp_path):
    shutil.rmtree(tmp_path / name)
    command(COMMANDS[name])
    assert_same_end(tmp_path, name)


@pytest.mark.slow
def test_two_ranks_end_as_they_did_under_the_release(command, tmp_path):
    Job(*shlex.split(COMMANDS["v3_two_ranks"]), cwd=tmp_path, ranks=2).finish()
    assert_same_end(tmp_path, "v3_two_ranks")


# CHANGELOG.md says how each of these has changed.
MEASURED_ANOTHER_WAY = ("entropy", "clip_fraction", "logprob_gap", "tokens_before_call")


def assert_same_end(tmp_path, name):
    folder, finished = tmp_path / name, RELEASED / "finished" / name
    steps = read_jsonl(folder / "metrics.jsonl")
    for step, expected in zip(steps, read_jsonl(finished / "metrics.jsonl"), strict=True):
        if not expected["tool_calls"]:
            del expected["tool_success"]  # it was 0, and is now None
        for key, value in expected.items():
            if isinstance(value, float):
                value = pytest.approx(value, rel=1e-2, abs=1e-5)
            is_timing = key.endswith(("_seconds", "_imbalance"))
            if not is_timing and key not in MEASURED_ANOTHER_WAY:
                assert step[key] == value, f"{key} in step {step['step']}"
    for file, responses in json.loads((finished / "responses.json").read_text()).items():
        episodes = read_jsonl(folder / "episodes" / file)
        assert [episode["response"] for episode in episodes] == responses, file

    # Another CPU rounds differently, so the weights are held to a share of how far RL moved them.
    start = folder / "sft" if (folder / "sft").exists() else tmp_path / "model"
    if name == "v3_environment":
        start = tmp_path / "counter_model"
    moved = (weights(finished) - weights(start)).norm()
    assert (weights(folder / "model") - weights(finished)).norm() < 0.01 * moved
    assert a_reply(name) in re.sub("</?span.*?>", "", (folder / "report.html").read_text())


def test_a_run_keeps_what_its_files_implied_when_the_rules_change(command, monkeypatch, tmp_path):
    monkeypatch.setattr("nanotir.settings.resolve.better_defaults", lambda *_: {})
    monkeypatch.setattr("nanotir.settings.resolve.needed_by_files", lambda *_: {})
    command(COMMANDS["v3_implied"])
    assert_same_end(tmp_path, "v3_implied")


@pytest.mark.parametrize(
    "model, call_format, prompt",
    [
        ("between_updates/sft", "fenced", ""),
        ("v2_between_updates/sft", "fenced", ""),
        ("v3_fenced_model", "fenced", "Hi."),
        ("v3_hermes_model", "hermes", "Hi."),
    ],
)
def test_a_saved_model_gives_its_prompt_and_format(command, tmp_path, model, call_format, prompt):
    command(f"evaluate.py --model {model} --problems held_out.jsonl --k 16 --out scores")
    cfg = config_for_model(model, [])
    assert (cfg.call_format, cfg.system_prompt) == (call_format, prompt)
    episodes = read_jsonl(tmp_path / "scores" / "episodes" / "eval.jsonl")
    assert any(one["correct"] and one["calls"] for one in episodes)


@pytest.mark.parametrize("call_format", ["fenced", "hermes"])
def test_retraining_version_3s_model_saves_its_original_template(command, tmp_path, call_format):
    model = f"v3_{call_format}_model"
    assert AutoTokenizer.from_pretrained(tmp_path / model).chat_template != TEMPLATE
    flags = f"--call-format {call_format} --trajectories trajectories.jsonl --out again"
    command(f"sft.py --model {model} {flags}")
    assert AutoTokenizer.from_pretrained(tmp_path / "again/sft").chat_template == TEMPLATE
    assert "sequence_bias" not in (tmp_path / "again/sft/generation_config.json").read_text()


def test_version_3s_wrapping_is_undone_among_named_templates(tmp_path):
    original = {"default": TEMPLATE, "tool_use": "{# x #}" + TEMPLATE}
    kept = json.dumps(original).replace("#", "\\u0023")
    wrapped = f"{{#- nanotir keeps the model's original template here: {kept} -#}}\nOurs."
    tiny_tokenizer(original | {"default": wrapped}).save_pretrained(tmp_path)
    assert Chat(str(tmp_path), "fenced", "").tokenizer.chat_template == original


def test_float16s_loss_scale_carries_over(command, tmp_path):
    policy = Policy(str(tmp_path / "model"), torch.float16)
    assert Checkpoint(tmp_path / "v2_float16", "rl", policy).step == 1
    assert policy.loss_scaler.state_dict()["_growth_tracker"] == 3
    command(COMMANDS["v2_float16"])
    assert len(read_jsonl(tmp_path / "v2_float16" / "metrics.jsonl")) == 3


@pytest.mark.parametrize("name", ["between_updates", "v2_between_updates"])
def test_an_old_run_asks_before_it_takes_rows_that_read_differently(command, tmp_path, name):
    _, second = read_jsonl(tmp_path / "held_out.jsonl")
    # Version 1 read this row as it reads the one that it had, with the answer 42.
    row = {"question": "W?", "solution": r"\boxed{41} and \boxed{42}"}
    write_jsonl(tmp_path / "held_out.jsonl", [row, second])
    with pytest.raises(SystemExit, match="rows of --eval-problems differ.*--accept-edits"):
        command(COMMANDS[name])
    command(COMMANDS[name] + " --accept-edits")
    assert read_jsonl(tmp_path / name / "episodes/eval-rl.jsonl")[0]["answer"] == "41, 42"

    command(COMMANDS[name])  # from now on it knows the raw rows, so any change is an edit
    write_jsonl(tmp_path / "held_out.jsonl", [{"question": "W?", "answer": 41}, second])
    with pytest.raises(SystemExit, match="--eval-problems held other rows"):
        command(COMMANDS[name] + " --accept-edits")


def test_a_new_run_resumes_after_a_reader_has_changed(command, tmp_path, monkeypatch):
    command(COMMANDS["v2_ppo_max_age"])
    read = data.problem_from_row
    monkeypatch.setattr(data, "problem_from_row", lambda row: read(row) | {"domain": "science"})
    command(COMMANDS["v2_ppo_max_age"] + " --steps 8")
    steps = read_jsonl(tmp_path / "v2_ppo_max_age" / "metrics.jsonl")
    # Groups that carried over have kept their own problems.
    assert "accuracy_math" in steps[4] and "accuracy_math" not in steps[7]


@pytest.mark.parametrize("name", ["ppo_max_age", "v2_ppo_max_age"])
def test_a_carried_group_is_never_graded_against_another_problem(command, tmp_path, name):
    problems = read_jsonl(tmp_path / "problems.jsonl")
    write_jsonl(tmp_path / "problems.jsonl", problems[1:] + problems[:1])
    command(COMMANDS[name] + " --accept-edits")
    episodes = read_jsonl(tmp_path / name / "episodes" / "step-0003.jsonl")
    assert episodes and all(one["question"] in one["pieces"][0][1] for one in episodes)


def test_a_half_done_collect_resumes_to_the_same_end(command, tmp_path, capsys):
    with pytest.raises(SystemExit, match="kept.jsonl.partial differ"):
        command(COMMANDS["v2_collect"] + " --k 9")
    command(COMMANDS["v2_collect"])
    assert "Resuming after problem 4" in capsys.readouterr().out
    expected = read_jsonl(RELEASED / "finished" / "v2_collect" / "kept.jsonl")
    assert read_jsonl(tmp_path / "v2_collect" / "kept.jsonl") == expected


def test_a_half_done_filter_resumes_to_the_same_end(command, tmp_path):
    # A filter that started again would end with the same rows, so mark one that is done.
    partial = tmp_path / "filter" / "kept.jsonl.partial"
    partial.write_text(partial.read_text().replace('"Q?"', '"Done before?"'))
    expected = read_jsonl(RELEASED / "finished" / "filter" / "kept.jsonl")
    expected[0]["question"] = "Done before?"

    command(COMMANDS["filter"])

    rows = read_jsonl(tmp_path / "filter" / "kept.jsonl")
    assert [{key: row[key] for key in expected[0]} for row in rows] == expected
    assert not partial.exists()


# The flags of train.py and sft.py are the settings. The other commands have flags of their own.
TINY = "--model model --sampler transformers --dtype float32 --system-prompt ''"


def test_evaluate_keeps_its_flags(command, tmp_path, capsys):
    command(f"evaluate.py {TINY} --problems problems.jsonl held_out.jsonl --k 3 --limit 1 --out e")
    episodes = read_jsonl(tmp_path / "e" / "episodes" / "eval.jsonl")
    assert [episode["question"] for episode in episodes] == ["Q?"] * 3 + ["W?"] * 3

    capsys.readouterr()
    command(f"evaluate.py {TINY} --ask Q?")
    assert "boxed{4" in capsys.readouterr().out


def test_sft_keeps_its_command(command, tmp_path):
    command(f"sft.py {TINY} --trajectories trajectories.jsonl --sft-max-steps 1 --out tuned")
    assert not torch.equal(weights(tmp_path / "tuned" / "sft"), weights(tmp_path / "model"))


def test_report_keeps_its_flags(command, tmp_path):
    for step, marker in ((1, "first-marker"), (2, "second-marker")):
        file = tmp_path / "ppo_max_age" / "episodes" / f"step-000{step}.jsonl"
        file.write_text(file.read_text().replace("boxed", marker))
    command("report.py between_updates ppo_max_age --steps 2 --out both.html")
    page = (tmp_path / "both.html").read_text()
    assert "between_updates" in page and "second-marker" in page and "first-marker" not in page


def test_data_keeps_its_flags(command, tmp_path, capsys):
    write_jsonl(tmp_path / "odd.jsonl", [{"Ask": "Q?", "Gold": "7"}])
    command("data.py odd.jsonl --columns question=Ask answer=Gold")
    row = json.loads(capsys.readouterr().out)
    assert row == {"question": "Q?", "answer": "7", "domain": "math", "tests": None}


def test_curate_keeps_its_flags(command, tmp_path):
    def questions(line):
        command(f"curate.py {line} --out out.jsonl")
        rows = read_jsonl(tmp_path / "out.jsonl")
        (tmp_path / "out.jsonl").unlink()
        return [row.get("question") or row["messages"][0]["content"] for row in rows]

    sampled = f"{TINY} --problems problems.jsonl --limit 1 --k 24"
    assert questions(f"filter {sampled}") == ["Q?"]
    collected = questions(f"collect {sampled}")
    assert len(collected) > 1 and set(collected) == {"Q?"}
    assert questions("rank --trajectories trajectories.jsonl --limit 2 --top 1") == ["Q?"]
    solutions = shlex.quote(str(ROOT / "samples" / "solutions.jsonl"))
    assert len(questions(f"stitch --trajectories {solutions} --limit 2")) == 2
    assert len(questions("mix problems.jsonl=3 held_out.jsonl --eval-problems None")) == 5

    # These flags reach their files: an unknown flag would end with a usage message.
    with pytest.raises(SystemExit, match="error: .*absent.jsonl"):
        questions(f"collect {sampled} --examples absent.jsonl")
    with pytest.raises(SystemExit, match="error: model has no token"):
        questions("rank --trajectories trajectories.jsonl --top 1 --prm model")
