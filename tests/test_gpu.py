"""What only a GPU can show. The models are tiny and random, so nothing is downloaded."""

import subprocess

import pytest
import torch
from helpers import LAUNCH, ROOT, batch_of, drain, gap, padded_logprobs, read_jsonl, save_tiny_model
from transformers import AutoModelForCausalLM

from nanotir.packing import padded
from nanotir.policy import Policy
from nanotir.sampler import Request, TransformersSampler, VllmSampler

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}
SAMPLERS = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]


def test_the_longest_episode_fits_where_its_logits_would_not(tmp_path):
    shape = SHAPE | {"vocab_size": 151936, "max_position_embeddings": 23040}
    policy = Policy(save_tiny_model(tmp_path, "qwen3", **shape), torch.bfloat16, 0, True)
    batch = batch_of([([1, 2] * 11520, [1] * 23040)])
    torch.cuda.reset_peak_memory_stats()
    policy.backward(policy.score(batch)[0].mean())
    assert policy.step(1e-6, 1.0) > 0
    assert torch.cuda.max_memory_allocated() < 23040 * 151936 * 4 / 4


@pytest.mark.parametrize("name", SAMPLERS)
def test_sampler_and_trainer_agree_in_bfloat16(tmp_path, name):
    model = save_tiny_model(tmp_path, "qwen3", **SHAPE)
    if name == "vllm":
        sampler = VllmSampler(model, torch.bfloat16, 512, gpu_memory=0.2)
    else:
        sampler = TransformersSampler(model, torch.bfloat16, "cuda")
    done = drain(sampler, *(Request(i, [5, 6, 7], 100, seed=i) for i in range(8)))
    sampler.close()
    batch = batch_of([([5, 6, 7, *c.tokens], [0] * 3 + [1] * 100) for c in done])
    scored = Policy(model, torch.bfloat16).score(batch)[0][batch.mask].cpu()
    assert (scored - torch.tensor([c.logprobs for c in done]).flatten()).abs().mean() < 0.05


@pytest.mark.vllm
def test_sleep_frees_memory_and_waking_brings_the_new_weights(tmp_path):
    models = [save_tiny_model(tmp_path / str(s), "qwen3", s, **SHAPE) for s in range(3)]
    sampler = VllmSampler(models[0], torch.float32, 512, gpu_memory=0.2)
    for folder in models[1:]:
        free, total = torch.cuda.mem_get_info()
        sampler.sleep()
        assert torch.cuda.mem_get_info()[0] - free > 0.1 * total
        model, request = AutoModelForCausalLM.from_pretrained(folder), Request(0, [5] * 200, 10)
        sampler.load_weights(model.cuda().named_parameters())
        assert gap(model, request, *drain(sampler, request)) < 1e-2
    sampler.close()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_launch_command_on_every_gpu_and_its_resume(tmp_path, sampler):
    model, gpus = save_tiny_model(tmp_path / "model", "qwen3", **SHAPE), torch.cuda.device_count()
    command = [*LAUNCH, *["--multi_gpu"] * (gpus > 1), "--num_processes", gpus, ROOT / "train.py"]
    command += ["--recipe", "demyagent-4b", "--size", "smoke", "--model", model, "--out", "run"]
    command += ["--sampler", sampler, "--sampler-memory", 0.2, "--gradient-checkpointing"]
    for steps in (2, 3):
        subprocess.run([*map(str, command), f"--steps={steps}"], cwd=tmp_path, check=True)
    lines = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert max(line["logprob_gap"] for line in lines) < 0.05


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "dtype, replies",
    [(torch.float32, [50, 90]), (torch.bfloat16, [50, 90]), (torch.bfloat16, [16000])],
)
def test_the_chosen_kernels_run_and_equal_the_plain_scorer(tmp_path, dtype, replies, compile):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    torch.compiler.reset()
    model = save_tiny_model(tmp_path, "qwen3", **SHAPE, max_position_embeddings=20000)
    sequences = [[5] * 30 + torch.randint(256, (length,)).tolist() for length in replies]
    batch = batch_of([(tokens, [1] * len(tokens)) for tokens in sequences])
    policy = Policy(model, dtype, gradient_checkpointing=True, compile=compile)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        packed, _ = policy.score(batch)
        policy.backward(packed.sum())

    operations = " ".join(event.key for event in profile.key_averages())
    assert "attention_math" not in operations
    assert ("efficient_attention" in operations) == (dtype == torch.float32)
    assert "cudnn_attention" not in operations or replies == [16000]

    plain_model = AutoModelForCausalLM.from_pretrained(model).cuda()
    plain = padded_logprobs(plain_model, padded(sequences)) * batch.mask
    plain.sum().backward()
    ours, expected = (
        torch.cat([weight.grad.flatten() for weight in one.parameters()])
        for one in (policy.model, plain_model)
    )
    tolerance = 1e-3 if dtype == torch.float32 else 0.05
    assert (packed - plain).abs().mean() < tolerance
    assert (ours - expected).norm() < tolerance * expected.norm()
