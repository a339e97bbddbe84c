"""Two real ranks, sharded by the real FSDP, against one."""

import math
import os
import re
import socket
import subprocess

import pytest
import torch
from helpers import LAUNCH, ROOT, Job, plain_logprobs, read_jsonl, save_tiny_model
from on_ranks import UPDATES
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nanotir.hardware import cores_per_rank


@pytest.fixture(scope="module", params=["tied", "untied"])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model = save_tiny_model(folder / "model", tie_word_embeddings=request.param == "tied")
    for ranks in (1, 2):
        Job("tests/on_ranks.py", 60, "update", model, cwd=folder, ranks=ranks).finish()
    return folder, torch.load(folder / "update-1.pt"), torch.load(folder / "update-2.pt")


def test_each_rank_holds_half_of_the_weights_and_of_the_optimizer(runs):
    _, one, two = runs
    (whole,) = one["held"]
    assert sum(two["held"]) == whole and two["held"] == pytest.approx([whole / 2] * 2, rel=0.01)


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_on_two_ranks_equals_that_on_one(runs, name):
    one, two = (run["updates"][name] for run in runs[1:])
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
    assert (one["norm"] > 0.1) == (name != "no signal")  # so the gradient was clipped


def test_bfloat16_compute_keeps_float32_state(runs):
    one, two = (run["bfloat16"] for run in runs[1:])
    assert two["dtypes"] == {"torch.float32"}
    assert 0 < (two["grad"] - one["grad"]).norm() / one["grad"].norm() < 0.1


def test_an_overflow_of_float16_on_one_rank_lowers_the_scale_on_all(runs):
    one, two = (run["float16"] for run in runs[1:])
    assert not math.isfinite(two["norms"][0]) and two["scales"] == [1024, 1024]
    assert two["norms"][1] == pytest.approx(one["norms"][1], rel=0.02)


def test_the_export_of_two_ranks_is_a_plain_model(runs):
    folder, _, two = runs
    model, report = AutoModelForCausalLM.from_pretrained(
        folder / "export-2", output_loading_info=True
    )
    assert not any(report.values())
    state = two["updates"]["unequal tokens"]["state"]
    assert all(weight.equal(state[name]) for name, weight in model.named_parameters())
    of_one = AutoModelForCausalLM.from_pretrained(folder / "export-1")
    torch.testing.assert_close(*(plain_logprobs(m, [1, 2, 3]) for m in (model, of_one)))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) != ("lm_head.weight" in state)
    assert AutoTokenizer.from_pretrained(folder / "export-2").chat_template


@pytest.mark.slow
def test_rank_0_alone_reads_the_weights_and_all_get_them_exactly(tmp_path):
    # Gemma scales its embeddings by a buffer, which no file holds.
    in_bfloat16 = save_tiny_model(tmp_path / "gemma", "gemma3_text", dtype="bfloat16")
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    with_experts = save_tiny_model(tmp_path / "moe", "qwen3_moe", **experts)
    # transformers unties a head that the config calls tied, if the file holds another.
    mislabelled = save_tiny_model(tmp_path / "untied", tie_word_embeddings=False)
    AutoConfig.from_pretrained(mislabelled, tie_word_embeddings=True).save_pretrained(mislabelled)
    models = in_bfloat16, with_experts, mislabelled
    Job("tests/on_ranks.py", 60, "load", *models, cwd=tmp_path, ranks=2).finish()


def test_all_ranks_share_a_refusal_a_nan_gradient_and_a_failed_save(tiny_model, tmp_path):
    refused = save_tiny_model(tmp_path / "bert", "bert")
    job = Job("tests/on_ranks.py", 60, "faults", tiny_model, refused, cwd=tmp_path, ranks=2)
    assert job.finish().count("this update is skipped") == 3


@pytest.mark.slow
def test_compiled_ranks_equal_the_plain_model_and_compile_once_for_all_lengths(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3")
    output = Job("tests/on_ranks.py", 180, "compiled", model, cwd=tmp_path, ranks=2).finish()
    assert int(output.partition("graphs:")[2].split()[0]) >= 5  # so the parts were compiled
    exported, start = (load_file(f"{at}/model.safetensors") for at in (tmp_path / "export", model))
    torch.testing.assert_close(exported, start, atol=0, rtol=0)


@pytest.mark.slow
def test_the_critic_is_sharded_and_learns_the_same(tiny_model, tmp_path):
    for ranks in (1, 2):
        Job("tests/on_ranks.py", 60, "critic", tiny_model, cwd=tmp_path, ranks=ranks).finish()
    one, two = (torch.load(tmp_path / f"critic-{ranks}.pt") for ranks in (1, 2))
    assert two.pop("held") == pytest.approx(one.pop("held") / 2, rel=0.01)
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
    assert any(one["rows"][0]["old_values"])


@pytest.mark.slow
def test_a_slow_rank_is_waited_for_until_the_timeout(tmp_path):
    output = Job("tests/on_ranks.py", 60, "slow", 4, cwd=tmp_path, ranks=2).finish()
    assert output == f"all have [0, 1, 2, 3, 4] cores {max(1, cores_per_rank() // 2)}\n"
    output = Job("tests/on_ranks.py", 2, "slow", 4, cwd=tmp_path, ranks=2).finish(status=1)
    assert "raise --collective-timeout" in output


def test_a_failure_on_one_rank_ends_all_with_its_message(tmp_path):
    output = Job("tests/on_ranks.py", 7200, "fail", cwd=tmp_path, ranks=2).finish(status=1)
    assert output.count("Traceback") == 1
    assert "[rank 0] ends too: ValueError: only this rank is broken" in output


@pytest.mark.slow
def test_the_8_gpu_config_starts_ranks_and_reports_a_failure(tmp_path):
    command = [*LAUNCH, "--config_file", ROOT / "accelerate_8gpu.yaml", "--num_processes", "2"]
    command += [ROOT / "tests/on_ranks.py", "7200", "fail"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0 and "ValueError: only this rank is broken" in done.stderr


@pytest.mark.slow
def test_two_launchers_as_two_machines(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [*LAUNCH, "--config_file", ROOT / "accelerate_8gpu.yaml", "--num_processes", "2"]
    launch += ["--num_machines", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    train = [ROOT / "train.py", "--size", "smoke", "--model", tiny_model, "--out", "run"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    machines = [
        subprocess.Popen([*launch, "--machine_rank", rank, *train], cwd=tmp_path, env=env)
        for rank in "01"
    ]
    assert [machine.wait(300) for machine in machines] == [0, 0]
    assert len(read_jsonl(tmp_path / "run" / "metrics.jsonl")) == 2


@pytest.mark.slow
def test_eight_ranks_have_nearly_equal_sampling_work(tiny_model, tmp_path):
    output = Job("tests/on_ranks.py", 180, "balance", tiny_model, cwd=tmp_path, ranks=8).finish()
    slowest_over_mean = re.findall(r"(?:tokens|cache_reads): (.*)", output)
    print(slowest_over_mean)
    assert len(slowest_over_mean) == 2 and max(map(float, slowest_over_mean)) <= 1.25
    assert all(step["rank_imbalance"] > 1 for step in read_jsonl(tmp_path / "run/metrics.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [[], ["--group-accuracy", 0, 1]], ids=["plain", "pool"])
def test_one_rank_and_three_sample_the_same_episodes(tiny_model, tmp_path, variant):
    flags = ["--size", "smoke", "--model", tiny_model, "--trajectories", "None", "--steps", 1]
    flags += ["--deterministic", "--dtype", "float32", "--eval-k", 2, *variant]
    flags += ["--eval-problems", ROOT / "samples/dev.jsonl", ROOT / "samples/test.jsonl"]
    for ranks in (1, 3):
        Job("train.py", *flags, "--out", ranks, cwd=tmp_path, ranks=ranks).finish()
    for name in ("eval-base", "step-0001"):
        one, three = (read_jsonl(tmp_path / f"{ranks}/episodes/{name}.jsonl") for ranks in (1, 3))
        assert [episode["tokens"] for episode in one] == [episode["tokens"] for episode in three]
        assert len({episode["response"] for episode in one}) == len(one)
