"""--lora-rank: only the adapter trains, and all that leaves the trainer is a plain model."""

import json
import shutil
import signal

import pytest
import torch
from helpers import (
    Job,
    data_flags,
    plain_logprobs,
    read_jsonl,
    save_tiny_model,
    train_once,
    trajectory,
    whole_batch,
)
from safetensors.torch import load_file
from torch.distributed.checkpoint.filesystem import FileSystemReader
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanotir.errors import TrainingError
from nanotir.model_checks import without_weights
from nanotir.policy import LoraPolicy, Policy
from nanotir.recipes import Config, get_recipe
from nanotir.rl.models import load_models
from nanotir.run.checkpoint import Checkpoint
from nanotir.run.folder import RunFolder
from nanotir.run.memory import Workload, _memory_plan
from nanotir.settings.flags import parse_config
from nanotir.train import train_rl

TOKENS = list(range(30, 50))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def scores(policy):
    return policy.score(whole_batch(TOKENS))[0][0, 1:].detach().cpu()


def copies(policy):
    return {name: weight.clone() for name, weight in policy.weights()}


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": False}),
        ("qwen3", {}),
        ("gpt2", {"n_inner": 64}),  # its layers hold their weights transposed
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ],
)
def test_the_saved_model_is_plain_and_scores_as_the_adapter_did(tmp_path, kind, settings):
    folder = save_tiny_model(tmp_path / "base", kind, **settings)
    policy = LoraPolicy(folder, torch.float32, lora_rank=4)
    before = scores(policy)
    torch.testing.assert_close(before, scores(Policy(folder, torch.float32)))
    for _ in range(2):
        train_once(policy)
    assert (scores(policy) - before).abs().max() > 0.1

    policy.save(tmp_path / "saved", AutoTokenizer.from_pretrained(folder), [0])
    saved, base = (load_file(tmp_path / name / "model.safetensors") for name in ("saved", "base"))
    assert saved.keys() == base.keys()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(plain_logprobs(model, TOKENS), scores(policy), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_linear_layer_learns_and_the_frozen_weights_never_move(tiny_model, dtype):
    policy = LoraPolicy(tiny_model, dtype, weight_decay=0.1, lora_rank=4)
    start, first_scores = copies(policy), scores(policy)
    for _ in range(5):
        train_once(policy)
        merged = copies(policy)
    changed = {name for name in start if not start[name].equal(merged[name])}
    assert changed == {name for name in start if name.endswith("_proj.weight")}
    assert {weight.dtype for weight in merged.values()} == {dtype}
    assert {tensor.dtype for tensor in policy.state().values()} == {torch.float32}
    assert scores(policy.without_adapter()).equal(first_scores)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0.1, 1, 10])  # of the change, in gaps between a weight's values
def test_a_merge_keeps_changes_that_are_too_small_for_the_type(tiny_model, dtype, size):
    policy = LoraPolicy(tiny_model, dtype, lora_rank=4)
    start = copies(policy)
    layers = {name: policy.model.get_submodule(name.removesuffix(".weight")) for name in start}
    layers = {name: layer for name, layer in layers.items() if hasattr(layer, "lora_B")}
    torch.manual_seed(0)
    for name, layer in layers.items():
        assert start[name].equal(layer.weight)  # with no change, no weight moves
        b = layer.lora_B["default"].weight.detach().normal_()
        gap = torch.finfo(dtype).eps * start[name].float().abs().mean()
        b *= size * gap / layer.get_delta_weight("default").detach().std()

    merged = copies(policy)
    wanted = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers.values()])
    made = torch.cat([(merged[name].float() - start[name]).flatten() for name in layers])
    assert (made @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.08)

    torch.manual_seed(1)  # the caller's random numbers neither matter nor move
    random_state = torch.get_rng_state()
    torch.testing.assert_close(copies(policy), merged, atol=0, rtol=0)
    assert torch.get_rng_state().equal(random_state)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_reference_is_no_second_model_and_leaves_the_gradient_alone(tiny_model, checkpointing):
    def gradient(asks_reference):
        policy = LoraPolicy(tiny_model, torch.float32, 0.0, checkpointing, lora_rank=4)
        train_once(policy)
        reference = load_models(policy, "no such folder", Config(kl_coef=0.1)).reference
        assert reference.model is policy.model
        logprobs, _ = policy.score(whole_batch(TOKENS))
        if asks_reference:  # between the two passes, as an update does
            with torch.no_grad():
                assert (scores(reference) - logprobs[0, 1:].cpu()).abs().max() > 0.1
        policy.backward(logprobs.sum())
        return [weight.grad for weight in policy.model.parameters() if weight.requires_grad]

    torch.testing.assert_close(gradient(True), gradient(False), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_absorbing_the_adapter_is_like_saving_and_loading(tiny_model, tmp_path, dtype):
    policy = LoraPolicy(tiny_model, dtype, lora_rank=4)
    train_once(policy)
    policy.save(tmp_path / "saved", AutoTokenizer.from_pretrained(tiny_model), [0])
    policy.absorb_adapter()
    loaded = LoraPolicy(str(tmp_path / "saved"), dtype, lora_rank=4)
    torch.testing.assert_close(policy.state(), loaded.state(), atol=0, rtol=0)
    torch.testing.assert_close(copies(policy), copies(loaded), atol=0, rtol=0)


def test_an_adapter_is_not_restored_onto_other_weights(tiny_model, tmp_path):
    Checkpoint(tmp_path, "rl", LoraPolicy(tiny_model, torch.float32, lora_rank=4)).save()
    Checkpoint(
        tmp_path, "rl", LoraPolicy(tiny_model, torch.bfloat16, lora_rank=4)
    )  # the same model
    other = LoraPolicy(save_tiny_model(tmp_path / "other", seed=1), torch.float32, lora_rank=4)
    with pytest.raises(TrainingError, match="adapter for other weights"):
        Checkpoint(tmp_path, "rl", other)


def test_the_rates_rise_unless_they_are_given():
    def rates(cfg):
        return cfg.sft_lr, cfg.lr

    assert rates(Config()) == rates(parse_config(["--lora-rank", "None"])) == (1e-4, 1e-5)
    for flags in (["--lora-rank", "8"], ["--lora-rank=8"], ["--lora_rank", "8"]):
        assert rates(parse_config(flags)) == rates(get_recipe(lora_rank=8)) == (2e-3, 2e-4)
    assert rates(parse_config(["--lr", "1e-5", "--lora-rank", "8"])) == (2e-3, 1e-5)
    assert rates(get_recipe(lora_rank=8, sft_lr=1e-5)) == (1e-5, 2e-4)


def test_size_gpu_has_the_rates_of_lora_until_it_is_turned_off():
    for rank, expected in [(16, (2e-4, 3e-5)), (64, (2e-4, 3e-5)), (None, (1e-5, 1.5e-6))]:
        cfg = parse_config(["--size", "gpu", "--lora-rank", str(rank)])
        assert cfg == get_recipe(size="gpu", lora_rank=rank)
        assert (cfg.sft_lr, cfg.lr) == expected


def test_a_plain_policy_is_refused_the_rates_of_lora(tiny_model, tmp_path):
    policy, log = Policy(tiny_model, torch.float32), RunFolder(str(tmp_path / "run"), "")
    with pytest.raises(ValueError, match="pass a LoraPolicy"):
        train_rl(policy, None, [], {}, log, get_recipe(lora_rank=4))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_memory_plan_counts_the_tensors_that_there_are(tiny_model, dtype):
    policy = LoraPolicy(tiny_model, dtype, lora_rank=4)
    cfg = Config(lora_rank=4, kl_coef=0.1)
    workload = Workload(without_weights(policy.model.config), dtype, "vllm", 100, 100)
    plan = _memory_plan(workload, cfg, ranks=1)
    trained = [tensor for tensor in policy.state().values() if tensor.dim() > 0]
    assert plan["adapter, with its optimizer"] == sum(tensor.nbytes for tensor in trained)
    assert plan["frozen weights"] == sum(weight.nbytes for _, weight in policy.weights())
    assert not any("KL" in item for item in plan)


# Whole runs.


@pytest.fixture(scope="module")
def flags(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "even.py").write_text("def score(problem, episode): return episode.tokens[-1] % 2")
    solved = [trajectory(f"{letter}?") for letter in "QR"]
    words = (
        "--lora-rank 4 --kl-coef 0.01 --sampler transformers --deterministic --dtype float32 "
        "--max-response-tokens 6 --overlong-buffer 0 --sft-epochs 6 --sft-batch 1 --steps 8 "
        "--problems-per-step 2 --group-size 4 --save-every 2 --out run"
    ).split()
    words += data_flags(folder, "QRSTUV", solved)
    return [*words, "--model", tiny_model, "--reward-function", f"{folder}/even.py:score"]


def has_saved(run, stage):
    for file in run.glob("checkpoint/*[0-9]/progress.json"):
        try:
            return json.loads(file.read_text())["stage"] == stage
        except FileNotFoundError:  # a newer save has just replaced it
            pass
    return False


def test_a_killed_run_resumes_bit_for_bit(flags, tmp_path):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    Job("train.py", *flags, cwd=tmp_path).finish()
    run.rename(unbroken)
    steps = read_jsonl(unbroken / "metrics.jsonl")
    assert all(step["logprob_gap"] < 1e-4 for step in steps) and steps[-1]["kl"] > 1e-5
    (save,) = unbroken.glob("checkpoint/*")
    assert all(
        ".lora_" in name for name in FileSystemReader(save).read_metadata().state_dict_metadata
    )

    for stage in ("sft", "rl"):
        job = Job("train.py", *flags, cwd=tmp_path)
        job.wait_until(lambda stage=stage: has_saved(run, stage))
        job.ranks[0].kill()
        job.finish(status=-signal.SIGKILL)

    shutil.move(run / "sft", tmp_path / "aside")
    assert "sft is gone" in Job("train.py", *flags, cwd=tmp_path).finish(status=1)
    shutil.move(tmp_path / "aside", run / "sft")

    assert "Resuming RL" in Job("train.py", *flags, cwd=tmp_path).finish()
    for name in ("sft/model.safetensors", "model/model.safetensors", "episodes/step-0008.jsonl"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()


@pytest.mark.slow
def test_ppo_trains_an_adapter_beside_a_whole_critic(flags, tmp_path):
    Job("train.py", *flags, "--advantage", "ppo", "--steps", 4, cwd=tmp_path).finish()
    last = read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["grad_norm"] > 0 and last["value_loss"] > 0 and last["logprob_gap"] < 1e-4


@pytest.mark.slow
def test_several_ranks_are_refused_before_any_work(flags, tmp_path):
    output = Job("train.py", *flags, cwd=tmp_path, ranks=2).finish(status=1)
    assert "--lora-rank needs one process" in output and not (tmp_path / "run").exists()
