"""What `train.py --dry-run` shows."""

import re
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import batch_of, save_tiny_model, trajectory, write_jsonl
from transformers import AutoConfig

from nanotir.model_checks import without_weights
from nanotir.policy import LoraPolicy, Policy
from nanotir.recipes import RECIPES, Config, get_recipe
from nanotir.run.cost import describe_cost
from nanotir.run.memory import Workload, _activations, _memory_plan, planned_dtype, print_verdict
from nanotir.settings.flags import parse_config

SHAPE_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
SHAPE_NAMES += " num_key_value_heads head_dim"
SHAPES = {  # from each model's published config
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", 2560, 9728, 36, 32, 8, 128),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 1536, 8960, 28, 12, 2, 128),
    "Qwen/Qwen2.5-0.5B": ("qwen2", 896, 4864, 24, 14, 2, 64),
}
PAPERS = [name for name in RECIPES if name != "smoke"]
T4 = 15 * 2**30


@cache
def empty_model(name):
    kind, *numbers = SHAPES[name]
    shape = dict(zip(SHAPE_NAMES.split(), numbers, strict=True))
    config = AutoConfig.for_model(kind, vocab_size=151936, tie_word_embeddings=True, **shape)
    return without_weights(config)


def workload(cfg, sampler, example_lengths=()):
    """Every prompt is as long as the recipe allows."""
    prompt = cfg.max_prompt_tokens
    example_lengths = [length for length in example_lengths if length <= cfg.sft_max_tokens]
    return Workload(empty_model(cfg.model), torch.float16, sampler, prompt, prompt, example_lengths)


def test_a_dry_run_needs_no_weights_and_writes_nothing(run, tmp_path, capsys):
    model = save_tiny_model(tmp_path / "model")
    Path(model, "model.safetensors").unlink()
    rows = [{"question": "One?", "answer": "1"}, {"question": "Two?", "answer": "{2"}]
    problems = write_jsonl(tmp_path / "p.jsonl", rows)
    flags = ["--recipe", "demyagent-4b", "--size", "demo", "--model", model, "--problems", problems]
    run("train.py", *flags, "--dry-run")
    printed = capsys.readouterr().out
    assert "<|im_start|>user\nOne?" in printed
    assert "RL answers that the grader can read: 1 of 2\n    unreadable: '{2'" in printed
    assert all(part in printed for part in ("weights", "optimizer", "activations", "KV cache"))
    assert re.search("under 1 GPU-hour.*\n.*GB free.\nUsable cores: .*\nCompiler: not", printed)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "p.jsonl"]


def test_it_counts_the_episodes_and_names_imports_that_would_fail(
    run, tiny_model, tmp_path, capsys
):
    row = vars(trajectory())
    code = "import json\nfrom no_such_solver.api import solve\nimport nor_this as it"
    row["messages"][1]["tool_calls"][0]["function"]["arguments"]["code"] = code
    flags = ["--recipe", "smoke", "--model", tiny_model, "--dry-run", "--steps", 3]
    flags += ["--trajectories", write_jsonl(tmp_path / "sft.jsonl", [row] * 2)]
    for call_format in ("fenced", "hermes"):
        run("train.py", *flags, "--call-format", call_format)
        printed = capsys.readouterr().out
        assert "RL trains on 24 episodes, of at most 1,536 tokens" in printed
        missing = re.findall(r"2 trajectories import (\w+), which is not installed", printed)
        assert sorted(missing) == ["no_such_solver", "nor_this"]


def test_it_shows_a_missing_compiler_and_goes_on(run, tiny_model, tmp_path, capsys):
    torch.compiler.reset()
    no_compiler = {"cpp.cxx": (None, str(tmp_path / "none")), "force_disable_caches": True}
    with torch._inductor.config.patch(no_compiler):
        run("train.py", "--recipe", "smoke", "--model", tiny_model, "--compile", "--dry-run")
    assert re.search(r"(?s)warning: .*C\+\+ compiler.*Nothing was trained", capsys.readouterr().out)


def gpu_hours(**settings):
    """Prompts have 300 tokens, and SFT has 3,000 trajectories of 6,000 tokens."""
    cfg = get_recipe("demyagent-4b", **settings)
    load = Workload(empty_model(cfg.model), torch.bfloat16, "vllm", 2560, 300, [6000] * 3000)
    found = re.search(r"not measured: (\S+) to (\S+) GPU-hours", describe_cost(load, cfg, 60 * 32))
    return [float(number.replace(",", "")) for number in found.groups()]


def test_the_gpu_hours_of_the_papers_recipe():
    # With episodes of 3,072 tokens, a step's 8 GPUs read the weights 20,480 times each, and 1,024
    # episodes read their caches: (8 * 20480 * 8.04e9 + 1024 * 3072 * 3372 * 147456) / 1.428e12 =
    # 2,018 s. The update is 4.75 * 1024 * 3372 * (8.04e9 + 0.99e9) / 1.092e14 = 1,357 s. So 450
    # steps take 422 hours. SFT adds 9 hours, and 12 evaluations add 10.
    assert gpu_hours() == [440, 1300]
    assert gpu_hours(problems=None)[0] == 11  # SFT, and two evaluations
    low, high = gpu_hours(group_accuracy=(0.1, 0.9))
    assert low == 440 and high > 2 * 1300


def test_the_plan_for_qwen3_4b():
    cfg = RECIPES["demyagent-4b"]
    plan = _memory_plan(workload(cfg, "vllm"), cfg, ranks=8)
    assert plan["weights, float32"] == plan["optimizer"] / 2 == 4 * 4_022_468_096 / 8
    assert plan["KV cache, one episode of 23040 tokens"] == 23040 * 36 * 2 * 8 * 128 * 2


def test_no_sampler_holds_memory_while_training():
    cfg = RECIPES["demyagent-4b"]
    vllm, built_in = (_memory_plan(workload(cfg, one), cfg, 8) for one in ("vllm", "transformers"))
    assert built_in["= while training"] == vllm["= while training"]


def verdict(capsys, flags, sampler):
    cfg = parse_config([*flags, "--dry-run"])
    print_verdict(workload(cfg, sampler, [300, 900, 30000]), cfg)
    return capsys.readouterr().out


@pytest.mark.parametrize("sampler", ["vllm", "transformers"])
@pytest.mark.parametrize("recipe", PAPERS)
def test_every_recipe_fits_on_a_t4_at_size_gpu(capsys, recipe, sampler):
    flags = ["--recipe", recipe, "--size", "gpu", "--card-gb", "16"]
    assert "On 1 GPU it fits" in verdict(capsys, flags, sampler)


def test_a_verdict_names_the_flag_that_makes_the_run_fit(capsys):
    flags = "--size gpu --no-gradient-checkpointing --micro-batch-tokens 8192 --card-gb 16".split()
    assert re.search("does not fit.*--gradient-checkpointing", verdict(capsys, flags, "vllm"))
    assert "it fits" in verdict(capsys, [*flags, "--gradient-checkpointing"], "vllm")


def test_too_small_a_share_for_vllm_does_not_fit_either(capsys):
    printed = verdict(capsys, "--size gpu --sampler-memory 0.1 --card-gb 16".split(), "vllm")
    least = float(re.search(r"vLLM needs a --sampler-memory above (0.\d+)", printed)[1])
    flags = f"--size gpu --sampler-memory {least + 0.01} --card-gb 16".split()
    assert "it fits" in verdict(capsys, flags, "vllm")


def test_a_verdict_for_one_card_and_for_eight(capsys):
    printed = verdict(capsys, "--recipe demyagent-4b --card-gb 80".split(), "vllm")
    assert "On 1 GPU it does not fit" in printed and "On 8 GPUs it fits" in printed


def test_the_verdict_is_for_this_card_unless_another_is_named(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "name a GPU" in verdict(capsys, ["--size", "gpu"], "vllm")
    card = SimpleNamespace(name="Tesla T4", total_memory=T4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    assert "Tesla T4, where tensors may take 13.5 GiB" in verdict(capsys, ["--size", "gpu"], "vllm")
    with pytest.raises(ValueError, match="Add --dry-run"):
        parse_config(["--card-gb", "16"])


@pytest.mark.parametrize(
    "has_gpu, has_bfloat16, expected",
    [(True, True, torch.bfloat16), (True, False, torch.float16), (False, False, torch.bfloat16)],
)
def test_the_card_says_what_auto_means(monkeypatch, has_gpu, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    assert planned_dtype("auto") == expected


@pytest.mark.parametrize(
    "kind, slack", [(Policy, 1.35), (partial(LoraPolicy, lora_rank=4), 1.4)], ids=["full", "lora"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_activation_estimate_is_close_to_what_autograd_keeps(tmp_path, dtype, kind, slack):
    shape = {"hidden_size": 80, "intermediate_size": 304, "head_dim": 32, "num_key_value_heads": 1}
    policy = kind(save_tiny_model(tmp_path, "qwen3", num_hidden_layers=8, **shape), dtype)

    def kept_bytes(length):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        batch = batch_of([([1] * length, [0, 1] + [0] * (length - 2))])
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            policy.score(batch)
        return sum(kept.values())

    estimate = _activations(policy.model.config, Config(), dtype.itemsize, 100)
    assert 1 <= estimate / (kept_bytes(200) - kept_bytes(100)) < slack  # the weights cancel out
