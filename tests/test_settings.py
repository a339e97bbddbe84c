"""nanotir/settings/: how a `Config` comes from recipes, flags, files and a stored run."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from released.interface import plain

from nanotir.data import Problem
from nanotir.migration import run_settings
from nanotir.recipes import RECIPES, Config, get_recipe, resolve_again
from nanotir.settings import implied
from nanotir.settings.fields import as_saved, changed_settings, defaults, flag_name, values
from nanotir.settings.flags import parse_config
from nanotir.settings.sizes import SAMPLES


def test_help_explains_each_flag_and_gives_the_default_of_the_recipe(capsys):
    with pytest.raises(SystemExit) as stop:
        parse_config(["--recipe", "demyagent-4b", "-h"])
    assert stop.value.code == 0
    printed = re.sub(r"\x1b\[[\d;]*m|[╭╮╰╯│─]", "", capsys.readouterr().out)  # colours and boxes
    words = " ".join(printed.split())
    assert all(flag_name(name) in words for name in defaults(Config))
    assert "--given" not in words
    assert "before it is clipped. (default: 0.315)" in words and "10% warm-up" in words


@pytest.mark.parametrize("size", [None, "gpu", "demo", "smoke"])
def test_a_recipe_is_what_the_command_line_gives(size):
    for name in RECIPES:
        flags = ["--recipe", name, "--size", str(size), "--seed", "3"]
        assert get_recipe(name, size, seed=3) == parse_config(flags)


def test_a_recipe_is_more_than_a_label():
    assert get_recipe() == Config(base_eval_limit=28)
    assert get_recipe("demyagent-4b").clip_high == 0.315
    assert Config(recipe="demyagent-4b").clip_high == Config().clip_high


def test_settings_take_the_form_that_their_flags_give():
    cfg = get_recipe(
        out=Path("run"),
        eval_problems=Path("test.jsonl"),
        trajectories=None,
        group_accuracy=[0, 0.8],
        trackers=["wandb"],
        steps=np.int64(4),
        temperature=1,
    )
    flags = "--out run --eval-problems test.jsonl --trajectories None --group-accuracy 0 0.8"
    flags += " --trackers wandb --steps 4 --temperature 1"
    assert cfg == parse_config(flags.split()) and type(cfg.steps) is int


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"name": "grpo"}, "unknown recipe 'grpo'. Choose from: demo"),
        ({"size": "tiny"}, "unknown size 'tiny'"),
        ({"recipe": "smoke"}, "first argument"),
        ({"group_sise": 4}, "Did you mean 'group_size'"),
        ({"steps": 2.5}, "steps cannot be 2.5"),
        ({"steps": True}, "steps cannot be True"),
        ({"tool": "no"}, "tool cannot be 'no'"),
        ({"advantage": "dpo"}, "advantage cannot be 'dpo'"),
        ({"group_accuracy": 0.5}, "group_accuracy cannot be 0.5"),
        ({"given": ["lr"]}, "unknown setting 'given'"),
        ({"group_size": 1}, "at least 2"),
    ],
)
def test_what_the_command_line_refuses_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        get_recipe(**arguments)


# A recipe that changes on purpose gets its new values here. The released file stays as it is.
RELEASED = json.loads((ROOT / "tests" / "released" / "interface.json").read_text())
PINNED = {
    line: RELEASED["defaults"] | changes
    for line, changes in RELEASED["recipes"].items()
    if line.endswith("gpu") or "demo" not in line
}
for pinned in PINNED.values():
    if pinned["compile"]:  # a paper's recipe at its full size
        pinned |= {"eval_every": 50, "save_every": None, "save_minutes": 60}


@pytest.mark.parametrize("line", PINNED)
def test_every_value_of_the_papers_recipes_and_of_size_gpu_is_pinned(line):
    assert PINNED[line].items() <= plain(values(parse_config(line.split())), ROOT).items()


def test_tuning_the_demo_changes_no_other_recipe():
    """Run recipes.py with other defaults for all that the demo could tune."""
    source = (ROOT / "nanotir" / "recipes.py").read_text()
    fields_end = source.index("    def prompting")
    bookkeeping = "seed|reward_timeout|collective_timeout|max_empty_steps"
    above_zero = r"[1-9]\d*|[\d.]+e-\d|\d+\.\d*[1-9]|[1-9]\d*\.0"
    tuned, numbers = re.subn(
        rf"(?m)^(    (?!{bookkeeping})\w+: .* = setting\(\s*)({above_zero}),",
        lambda found: f"{found[1]}{_another(found[2])},",
        source[:fields_end],
    )
    tuned = tuned.replace("Solve with", "Use").replace('.jsonl"', '-new.jsonl"')
    module = {"__name__": "nanotir.recipes"}
    exec(tuned + source[fields_end:], module)

    assert numbers > 30 and module["get_recipe"]().lr != get_recipe().lr
    for name in RECIPES.keys() - {"demo"}:
        for size in (None, "gpu", "smoke"):
            assert values(module["get_recipe"](name, size)) == values(get_recipe(name, size))


def _another(number):
    if number.isdigit():
        return int(number) + 1
    return float(number) * (1.1 if float(number) > 1 else 0.9)


@pytest.mark.parametrize("setting", ["model", "trajectories", "problems", "eval_problems"])
def test_the_demos_limits_belong_to_the_demo(setting):
    cfg = get_recipe(**{setting: "mine"})
    assert cfg == parse_config([f"--{setting.replace('_', '-')}", "mine"])
    assert (cfg.max_response_tokens, cfg.overlong_buffer, cfg.max_calls) == (1024, 256, 8)
    assert cfg.sft_max_steps == (None if setting == "trajectories" else 12)
    assert get_recipe(size="demo", **{setting: "mine"}).max_response_tokens == 224
    assert get_recipe(max_response_tokens=64, **{setting: "mine"}).overlong_buffer == 32


def test_the_demo_keeps_its_limits():
    cfg = get_recipe(trajectories=None, problems=Config.problems, seed=1)
    assert (cfg.max_response_tokens, cfg.sft_max_steps) == (224, 12)


@pytest.mark.parametrize(
    "line, expected",
    [
        ("", False),
        ("--problems=mine.csv", True),
        ("--problems mine.csv --eval-problems None", False),
        ("--problems mine.csv --eval_problems test.csv", False),
        ("--problems mine.csv --no-hold-out", False),
        ("--problems mine.csv --recipe demyagent-4b", False),
        ("--problems mine.csv --recipe zerorl --size demo", True),
    ],
)
def test_when_a_part_is_held_out(line, expected):
    assert parse_config(line.split()).hold_out == expected


def test_a_program_gets_the_same():
    assert get_recipe(problems="mine.csv").hold_out
    assert not get_recipe(problems="mine.csv", eval_problems=None).hold_out


@pytest.mark.parametrize(
    "flags, limit",
    [
        ("", 28),
        ("--seed 1 --steps 3", 28),
        ("--model mine", None),
        ("--model=mine --size demo", None),
        ("--model mine --base-eval-limit 5", 5),
        ("--base-eval-limit None", None),
        ("--eval-problems mine.jsonl", None),
        ("--problems mine.jsonl", None),
        ("--no-tool", None),
        *((f"--recipe {name}", None) for name in RECIPES if name != "demo"),
        *((f"--recipe {name} --size demo", None) for name in ("grpo-tcr", "zerotir-ppo")),
    ],
)
def test_only_the_demo_as_it_is_scores_its_base_on_fewer_problems(flags, limit):
    assert parse_config(flags.split()).base_eval_limit == limit


def test_only_the_recipes_for_eight_gpus_compile_unasked():
    for name in RECIPES:
        assert get_recipe(name).compile == (name not in ("demo", "smoke", "exercise"))
        assert not get_recipe(name, size="demo").compile


CODE, MATHS = Problem("Write f.", "", "code", {"test_code": "f()"}), Problem("1 + 1?", "2")


def test_the_prompt_asks_for_what_the_grader_takes():
    for_code = resolve_again(Config(), [CODE])
    for prompt in (for_code.system_prompt, for_code.no_tool_prompt):
        assert "python fence" in prompt and "boxed" not in prompt
    mixed = resolve_again(Config(), [CODE, MATHS]).system_prompt
    assert "python fence" in mixed and "boxed" in mixed
    assert resolve_again(Config(), [MATHS]) == Config()
    assert resolve_again(Config(), [CODE], stored(Config())) == Config()  # a resumed run
    assert resolve_again(Config(system_prompt="Mine."), [CODE]).system_prompt == "Mine."


@pytest.mark.parametrize(
    "cfg",
    [
        Config(),
        Config(model="mine", problems="mine.csv"),
        Config(recipe="demyagent-4b", size="gpu"),
        Config(recipe="no such recipe"),
        replace(get_recipe(), model="mine", lora_rank=4),
        replace(get_recipe(problems="mine.csv"), hold_out=False),
        get_recipe("zerorl", "gpu", lora_rank=None),
    ],
)
def test_resolving_again_leaves_a_programs_config_as_it_is(cfg):
    assert resolve_again(cfg) == cfg


def stored(cfg, without=(), **changes):
    """The settings of a run that began with `cfg`, as they read back from its config.json."""
    saved = as_saved(asdict(resolve_again(cfg)) | changes)
    return run_settings({name: saved[name] for name in saved.keys() - set(without)})


def test_a_changed_default_never_changes_a_resumed_run(monkeypatch):
    began = get_recipe(model="mine", seed=3)
    saved = stored(began)
    monkeypatch.setitem(RECIPES, "demo", Config(lr=1.0, steps=99, sampler_batch=5))
    monkeypatch.setitem(implied._LARGER_BUDGETS, "max_calls", 99)

    today = get_recipe(model="mine", seed=3)
    assert (today.lr, today.max_calls) == (1.0, 99)
    assert resolve_again(today, resumed=saved) == began
    assert resolve_again(replace(today, steps=20), resumed=saved) == replace(began, steps=20)


@pytest.mark.parametrize(
    "then, now, refusal",
    [
        ("--lr 0.5", "", "--lr was 0.5, not 1e-05"),
        ("", "--lr 0.5", "--lr was 1e-05, not 0.5"),
        ("--lr 0.5", "--lr 1e-5", "--lr was 0.5, not 1e-05"),
        ("--recipe grpo-tcr", "--recipe demyagent-4b", "--clip-high was 0.28, not 0.315"),
        ("--size smoke", "--size demo", "--sft-batch was 2, not 8"),
    ],
)
def test_a_resume_never_hides_a_change_of_flags(then, now, refusal):
    saved = stored(parse_config(then.split()))
    cfg = resolve_again(parse_config(now.split()), resumed=saved)
    assert refusal in changed_settings(saved, cfg, ignore=())


@pytest.mark.parametrize("without", [(), ("given",)], ids=["today", "released"])
def test_a_flag_for_one_start_is_not_remembered(without):
    began = get_recipe(accept_edits=True, out="a", sampler="vllm", reward_function="r.py:f")
    cfg = resolve_again(get_recipe(), resumed=stored(began, without))
    assert (cfg.accept_edits, cfg.out, cfg.sampler) == (False, None, "auto")
    assert cfg.reward_function is None


def test_a_setting_that_is_newer_than_the_run_keeps_its_default():
    cfg = get_recipe("zerotir-ppo", problems="mine.csv", hold_out=True)
    assert (cfg.adam_betas, cfg.compile) == ((0.9, 0.95), True)
    saved = stored(cfg, without=("given", "adam_betas", "compile"), sampler_memory=0.7)
    resumed = resolve_again(cfg, resumed=saved)
    assert (resumed.adam_betas, resumed.compile) == ((0.9, 0.999), False)
    assert resumed.sampler_memory == 0.7 and not changed_settings(saved, resumed, ignore=())
    flagged = get_recipe("zerotir-ppo", compile=True, sampler_memory=0.6)
    resumed = resolve_again(flagged, resumed=saved)
    assert (resumed.compile, resumed.sampler_memory) == (True, 0.6)


def test_an_old_run_that_resumes_without_its_save_every_flag_still_saves():
    old = stored(get_recipe("demyagent-4b", save_every=5), without=["save_minutes"])
    cfg = resolve_again(get_recipe("demyagent-4b"), resumed=old)
    assert (cfg.save_every, cfg.save_minutes) == (None, 60)


def test_a_run_on_the_samples_resumes_in_a_clone_that_has_moved():
    moved = {"problems": "/old/samples/train.jsonl", "eval_problems": ["/old/samples/dev.jsonl"]}
    cfg = resolve_again(get_recipe(), resumed=stored(get_recipe(), **moved))
    assert (cfg.problems, *cfg.eval_problems) == (
        str(SAMPLES / "train.jsonl"),
        str(SAMPLES / "dev.jsonl"),
    )


def test_flags_override_size_and_recipe():
    cfg = parse_config(["--recipe=smoke", "--size", "demo", "--group-size", "3"])
    assert (cfg.recipe, cfg.steps, cfg.group_size) == ("smoke", Config().steps, 3)


def test_a_run_from_before_a_setting_existed_has_its_default():
    assert changed_settings({}, Config(), ignore=()) == []
    assert changed_settings({}, Config(filter_k=4), ignore=()) == ["--filter-k was None, not 4"]


DEMO = Config()


@pytest.mark.parametrize(
    "line, trajectories, problems, eval_problems",
    [
        ("--model M", DEMO.trajectories, DEMO.problems, DEMO.eval_problems),
        ("--problems P", DEMO.trajectories, "P", None),
        ("--model M --problems P", None, "P", None),
        ("--model M --problems P --eval-problems E", None, "P", ("E",)),
        ("--model M --eval-problems E", None, None, ("E",)),
        ("--trajectories T", "T", None, None),
        ("--model M --problems P --recipe demo", DEMO.trajectories, "P", None),
        ("--trajectories T --size demo", "T", DEMO.problems, DEMO.eval_problems),
        ("--size gpu --problems P", str(SAMPLES / "trajectories.jsonl"), "P", None),
        (
            "--recipe grpo-tcr --size gpu --problems P",
            str(SAMPLES / "trajectories.jsonl"),
            "P",
            None,
        ),
        ("--environment e.py:E", None, None, None),
        ("--environment e.py:E --recipe smoke", None, None, None),
        ("--environment e.py:E --recipe grpo-tcr --problems P", None, "P", None),
    ],
)
def test_the_demos_data_joins_the_users_only_if_asked(line, trajectories, problems, eval_problems):
    cfg = parse_config(line.split())
    assert (cfg.trajectories, cfg.problems) == (trajectories, problems)
    assert cfg.eval_problems == eval_problems
    assert cfg.hold_out == (problems == "P" and eval_problems is None)
    assert resolve_again(cfg) == cfg


def test_a_papers_recipe_keeps_its_test_sets_for_the_users_problems():
    cfg = get_recipe("grpo-tcr", problems="P")
    assert cfg.eval_problems == RECIPES["grpo-tcr"].eval_problems and not cfg.hold_out


def test_the_demo_can_be_tuned_on_its_dev_set(monkeypatch):
    monkeypatch.chdir(ROOT)
    cfg = get_recipe(eval_problems="samples/dev.jsonl")
    assert cfg == replace(DEMO, eval_problems=("samples/dev.jsonl",))


@pytest.mark.parametrize(
    "line, rms, sft_lr, lr",
    [
        ("--model M", 0.187, 1e-4, 1e-5),  # as in SmolLM2-135M
        ("--model M", 0.02, 1e-5, 1e-6),  # as in Granite
        ("--model M --lora-rank 16", 0.02, 2e-4, 2e-5),
        ("--model M --size gpu", 0.187, 2e-3, 2e-4),
        ("--model M --recipe grpo-tcr --size demo", 0.02, 1e-5, 1e-6),
        ("--model M --sft-lr 1e-4", 0.02, 1e-4, 1e-6),
        ("--model M --recipe grpo-tcr", 0.187, 5e-5, 1e-6),
        ("--size gpu", 0.187, 2e-4, 3e-5),
        ("", 0.02, 1e-4, 1e-5),
    ],
)
def test_learning_rates_follow_a_model_that_they_were_not_tuned_for(line, rms, sft_lr, lr):
    cfg = resolve_again(parse_config(line.split()), weight_rms=rms)
    assert (cfg.sft_lr, cfg.lr) == (sft_lr, lr)


@pytest.mark.parametrize("lora", [[], ["--lora-rank", "16"]])
def test_a_copy_of_the_demos_model_gets_the_demos_learning_rates(lora):
    demo = parse_config(lora)
    copy = resolve_again(parse_config(["--model", "runs/demo/sft", *lora]), weight_rms=0.187)
    assert (copy.sft_lr, copy.lr) == (demo.sft_lr, demo.lr)


def test_the_users_tools_may_return_more_than_a_program_prints():
    assert get_recipe(tools="t.py:f").max_tool_output == 4096
    assert get_recipe(environment="e.py:E").max_tool_output == 4096
    assert get_recipe(tools="t.py:f", max_tool_output=99).max_tool_output == 99
