"""Check that this machine can run the paper's recipe, and print one table.

    make gpu-check [ARGS="--shape 0.6b"]

The parts are checked one by one, and then together, by two steps of train.py on all the GPUs. The
weights are random, in a real model's shape, so nothing is downloaded. The shape is the largest that
the GPU holds; on a CPU it is a toy, which shows only that this script works. Each check runs in a
process of its own. The exit status is 1 if any fails, and the last line says what was not checked.
"""

import argparse
import gc
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.integrations import sdpa_attention

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from nanotir.files import read_json_lines  # noqa: E402
from nanotir.hardware import best_device, check_gpu, compute_dtype  # noqa: E402
from nanotir.model_checks import without_weights  # noqa: E402
from nanotir.packing import Row, make_batch  # noqa: E402
from nanotir.policy import LoraPolicy, Policy  # noqa: E402
from nanotir.policy.fsdp import whole  # noqa: E402
from nanotir.process_group import joined  # noqa: E402
from nanotir.ranks import RANK, RANKS, gather  # noqa: E402
from nanotir.recipes import Config  # noqa: E402
from nanotir.rl.models import Models  # noqa: E402
from nanotir.run import memory  # noqa: E402
from nanotir.sampler import Completion, Request, TransformersSampler, VllmSampler  # noqa: E402
from nanotir.sampler.vllm_setup import why_not_vllm  # noqa: E402
from nanotir.train import backward  # noqa: E402

ON_GPU = best_device() == "cuda"
DTYPE = compute_dtype("auto")
PROCESSES = torch.cuda.device_count() if ON_GPU else 2  # the ranks of a check that has several
SIZES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim"
).split()
CFG = Config(micro_batch_tokens=8192, recompute_old_logprobs=True, gradient_checkpointing=True)
# The recipe, with less data and shorter episodes. A random model is never right, so the penalty on
# length covers most of the budget. That makes the rewards differ, and gives the update a gradient.
RECIPE_FLAGS = (
    "--recipe demyagent-4b --sampler vllm --sft-max-steps 2 --sft-batch 8 --problems-per-step 8 "
    "--group-size 4 --max-response-tokens 128 --overlong-buffer 120 --eval-limit 8 --eval-k 2"
)
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTo use {{ tools[0].function.name }}, write a <tool_call>."
    "<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Line = tuple[str, str, bool | None]  # a check, what it found, and whether that passes
Backward = Callable[[list[Row]], object]


@dataclass(frozen=True)
class Episodes:
    """One group of episodes, which share their prompt. Lengths are in tokens."""

    count: int
    prompt: int
    shortest: int
    longest: int

    def __str__(self) -> str:
        return f"{self.count} x {self.shortest:,} to {self.longest:,} tokens"


@dataclass(frozen=True)
class Shape:
    sizes: tuple[int, ...]
    shorter: Episodes
    long: Episodes
    sampled: Episodes


SHAPES = {  # Qwen3's, for GPUs of 80 and 16 GB, and one for a CPU
    "4b": Shape(
        (151936, 2560, 9728, 36, 32, 8, 128),
        Episodes(8, 500, 1500, 3500),
        Episodes(2, 500, 16000, 20000),
        Episodes(48, 230, 128, 128),
    ),
    "0.6b": Shape(
        (151936, 1024, 3072, 28, 16, 8, 128),
        Episodes(8, 250, 150, 600),
        Episodes(1, 250, 5200, 5400),
        Episodes(48, 230, 128, 128),
    ),
    "toy": Shape(
        (1024, 64, 128, 2, 2, 1, 32),
        Episodes(4, 20, 10, 40),
        Episodes(2, 20, 100, 200),
        Episodes(8, 20, 8, 8),
    ),
}


# Models and data.


def byte_tokenizer() -> Any:
    """Make a chat tokenizer that has a token for each byte, and so needs no vocabulary file."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def save_models(folder: Path, shape: Shape) -> None:
    """Save the models of the checks. All have the shape's widths, and most only two layers."""
    save_random_model(folder / "whole", shape)
    save_random_model(folder / "thin", shape, num_hidden_layers=2)
    save_random_model(folder / "other", shape, seed=1, num_hidden_layers=2)
    # With so few tokens to choose from, a random model often ends its turn.
    save_random_model(folder / "chat", shape, num_hidden_layers=2, vocab_size=len(byte_tokenizer()))


def save_random_model(folder: Path, shape: Shape, seed: int = 0, **changes: int) -> None:
    sizes = dict(zip(SIZES, shape.sizes, strict=True)) | changes
    config = AutoConfig.for_model(
        "qwen3", tie_word_embeddings=True, max_position_embeddings=40960, **sizes
    )
    torch.manual_seed(seed)
    with torch.device(best_device()):
        AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def load_plain(folder: Path, dtype: torch.dtype) -> Any:
    """Load a model for transformers alone to run. A process should load these in one dtype only."""
    if dtype != torch.bfloat16:
        # transformers leaves shared key heads to the flash kernel. In float32, or on a GPU with no
        # bfloat16, there is none, and torch would keep every attention score: 34 GiB a copy for a
        # long episode. With the keys repeated for each head, the memory-efficient kernel runs.
        sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)
    model.gradient_checkpointing_enable()
    return model.to(best_device()).train()


def make_rows(episodes: Episodes, seed: int) -> list[Row]:
    """Make random episodes, whose advantage is 1."""
    rng = random.Random(seed)
    prompt = rng.choices(range(1024), k=episodes.prompt)
    rows = []
    for _ in range(episodes.count):
        length = rng.randint(episodes.shortest, episodes.longest)
        mask = [0] * len(prompt) + [1] * length
        row = Row(
            tokens=prompt + rng.choices(range(1024), k=length),
            mask=mask,
            advantages=[float(by_model) for by_model in mask],
            sampler_logprobs=[-1000.0] * len(mask),  # so that every importance weight is at its cap
        )
        rows.append(row)
    return rows


def plain_logprobs(model: Any, tokens: list[int], start: int) -> torch.Tensor:
    """Score `tokens[start:]` with transformers alone, which makes all logits at once."""
    ids = torch.tensor(tokens, device=best_device())
    logits = model(ids[None], use_cache=False).logits[0, start - 1 : -1]
    return -torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none")


def plain_backward(model: Any, rows: list[Row]) -> None:
    """Leave the gradient of the mean cross-entropy in a plain model, with one episode a pass."""
    total_tokens = sum(sum(row["mask"]) for row in rows)
    for row in rows:
        logprobs = plain_logprobs(model, row["tokens"], row["mask"].index(1))
        (-logprobs.sum() / total_tokens).backward()


def our_backward(policy: Policy, rows: list[Row]) -> None:
    """Run a real update's backward pass. At a ratio and a weight of 1, it has that gradient too."""
    backward(Models(policy), rows, replace(CFG, max_importance_weight=1), is_first_update=True)


def clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


# The checks. `folder` holds the models of `save_models`.


def take_gradient(model: Any) -> torch.Tensor:
    gradient = torch.cat([whole(weight.grad).flatten() for weight in model.parameters()])
    model.zero_grad()
    return gradient


def gradient_errors(
    folder: Path, name: str, dtype: torch.dtype, groups: list[Episodes], compile: bool = False
) -> Iterator[Line]:
    """Compare the update's gradient with that of plain transformers in float32."""
    plain = load_plain(folder / "thin", torch.float32)
    policy = Policy(str(folder / "thin"), dtype, gradient_checkpointing=True, compile=compile)
    for episodes in groups:
        rows = make_rows(episodes, seed=0)
        plain_backward(plain, rows)
        our_backward(policy, rows)
        expected = take_gradient(plain)
        ours = take_gradient(policy.model) / policy.loss_scaler.get_scale()
        error = float((ours - expected).norm() / expected.norm())
        limit = 1e-3 if dtype == torch.float32 else 0.05
        yield f"gradient, {name}, {episodes}", f"off by {error:.1e} of its norm", error < limit


def kernels(folder: Path, shape: Shape) -> Iterator[Line]:
    yield from gradient_errors(folder, "float32", torch.float32, [shape.shorter])
    if torch.bfloat16 == DTYPE:
        yield from gradient_errors(folder, "bfloat16", DTYPE, [shape.shorter, shape.long])
    yield from gradient_errors(folder, "float16", torch.float16, [shape.shorter])


def compilation(folder: Path, shape: Shape) -> Iterator[Line]:
    yield from gradient_errors(folder, "compiled", DTYPE, [shape.shorter, shape.long], compile=True)


def sharding(folder: Path, shape: Shape) -> Iterator[Line]:
    name = f"{RANKS} ranks over {'NCCL' if ON_GPU else 'gloo'}"
    yield from gradient_errors(folder, name, DTYPE, [shape.shorter])


def lora(folder: Path, shape: Shape) -> Iterator[Line]:
    """Train an adapter, and compare its merged weights in a sampler with the trainer's."""
    policy = LoraPolicy(str(folder / "thin"), DTYPE, gradient_checkpointing=True, lora_rank=16)
    rows = make_rows(shape.shorter, seed=0)[:1]

    def mean_logprob() -> float:
        batch = make_batch(rows)
        return policy.score(batch)[0][batch.mask].mean().item()

    before = mean_logprob()
    for _ in range(3):
        our_backward(policy, rows)
        policy.step(lr=1e-3, max_grad_norm=1.0)
    gain = mean_logprob() - before
    yield "LoRA, three updates", f"log-probs rise by {gain:.3f}", gain > 0

    sampler = TransformersSampler(str(folder / "thin"), DTYPE, best_device())
    sampler.load_weights(policy.weights())
    gap = logprob_gap(sampler, policy, shape.sampled)
    yield "LoRA, merged into the sampler", f"log-prob gap {gap:.4f}", gap < 0.05


def sample(sampler: Any, episodes: Episodes, seed: int) -> tuple[list[int], list[Completion]]:
    """Continue one random prompt many times."""
    prompt = random.Random(seed).choices(range(1024), k=episodes.prompt)
    for index in range(episodes.count):
        sampler.add(Request(index, prompt, episodes.longest, seed=index))
    completions = []
    while sampler.busy():
        completions += sampler.step()
    return prompt, completions


@torch.no_grad()
def logprob_gap(sampler: Any, policy: Policy, episodes: Episodes) -> float:
    prompt, completions = sample(sampler, episodes, seed=0)
    mask = [0] * len(prompt) + [1] * episodes.longest
    batch = make_batch([Row(tokens=prompt + one.tokens, mask=mask) for one in completions])
    scored = policy.score(batch)[0][batch.mask].cpu()
    sampled = torch.tensor([one.logprobs for one in completions]).flatten()
    return float((scored - sampled).abs().mean())


def start_vllm(folder: Path, shape: Shape, share: float) -> VllmSampler:
    max_tokens = shape.sampled.prompt + shape.sampled.longest + 1
    return VllmSampler(str(folder), DTYPE, max_tokens, shape.sampled.count, share)


def vllm(folder: Path, shape: Shape) -> Iterator[Line]:
    """Put the engine to sleep, and wake it with another model's weights."""
    sampler = start_vllm(folder / "thin", shape, share=0.3)
    free_before = torch.cuda.mem_get_info()[0] if ON_GPU else 0
    sampler.sleep()
    if ON_GPU:
        free, total = torch.cuda.mem_get_info()
        freed = (free - free_before) / total
        yield "vLLM's sleep", f"frees {freed:.0%} of the GPU, and was given 30%", freed > 0.15
    policy = Policy(str(folder / "other"), DTYPE)
    sampler.load_weights(policy.weights())
    gap = logprob_gap(sampler, policy, shape.sampled)
    yield "vLLM, after a weight sync", f"log-prob gap {gap:.4f}", gap < 0.05
    sampler.close()


def sampling_speed(folder: Path, shape: Shape) -> Iterator[Line]:
    episodes = shape.sampled

    def generate(model: Any, seed: int) -> None:
        prompt = random.Random(seed).choices(range(1024), k=episodes.prompt)
        ids = torch.tensor([prompt] * episodes.count, device=best_device())
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": episodes.longest}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    def rate(run: Callable[[int], object]) -> float:
        run(0)
        started = clock()
        run(1)
        return episodes.count * episodes.longest / (clock() - started)

    def line(name: str, sampler: Any) -> Line:
        ours = rate(partial(sample, sampler, episodes))
        sampler.close()
        found = f"{ours:,.0f} tokens/s, {ours / plain:.2f} times `generate`"
        return f"{name}, {episodes.count} x {episodes.longest} tokens", found, None

    model = folder / "whole"
    plain = rate(partial(generate, load_plain(model, DTYPE).eval()))
    yield line("built-in sampler", TransformersSampler(str(model), DTYPE, best_device()))
    free_memory()
    obstacle = why_not_vllm(str(model))
    if obstacle:
        yield "vLLM's speed", obstacle, False
    else:
        yield line("vLLM", start_vllm(model, shape, share=0.5))


def tokens_per_second(run: Backward, episodes: Episodes) -> float:
    """Time the forward and backward passes, after a warm-up on other lengths."""
    run(make_rows(episodes, seed=0))
    rows = make_rows(episodes, seed=1)
    started = clock()
    run(rows)
    return sum(sum(row["mask"]) for row in rows) / (clock() - started)


def update_speed(folder: Path, shape: Shape) -> Iterator[Line]:
    """Plain transformers keeps weights and gradients in the compute dtype, and we in float32."""
    plain_rates = {}
    plain = partial(plain_backward, load_plain(folder / "whole", DTYPE))
    for episodes in (shape.shorter, shape.long):
        rates = []
        for with_cudnn in (False, True):  # it gets the faster of torch's two attention kernels
            torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
            rates.append(tokens_per_second(plain, episodes))
        plain_rates[episodes] = max(rates)
    torch.backends.cuda.enable_cudnn_sdp(False)
    del plain

    for compile in (False, True):
        free_memory()
        policy = Policy(str(folder / "whole"), DTYPE, gradient_checkpointing=True, compile=compile)
        for episodes, plain_rate in plain_rates.items():
            rate = tokens_per_second(partial(our_backward, policy), episodes)
            found = f"{rate:,.0f} tokens/s, {rate / plain_rate:.2f} times plain transformers"
            yield f"update, {'compiled, ' * compile}{episodes}", found, None
        del policy


def memory_plan(folder: Path, shape: Shape) -> Iterator[Line]:
    """Compare the dry run's plan with the peak of two updates. AdamW's state is in the second."""
    episodes = shape.shorter
    cfg = replace(CFG, max_response_tokens=episodes.longest)
    model = without_weights(AutoConfig.from_pretrained(folder / "whole"))
    workload = memory.Workload(model, DTYPE, "vllm", episodes.prompt, episodes.prompt)
    planned = memory._memory_plan(workload, cfg, ranks=1)["= while training"] / 2**30
    if not ON_GPU:
        yield "memory while training", f"{planned:.1f} GiB planned; a CPU's is not measured", None
        return
    if planned > 0.9 * torch.cuda.mem_get_info()[1] / 2**30:  # one GPU cannot train this shape
        layers = model.config.num_hidden_layers // 2
        save_random_model(folder / "whole", shape, num_hidden_layers=layers)
        yield from memory_plan(folder, shape)  # no later check uses this model, so it may change
        return
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    policy = Policy(str(folder / "whole"), DTYPE, gradient_checkpointing=True)
    for seed in range(2):
        our_backward(policy, make_rows(episodes, seed))
        policy.step(lr=1e-6, max_grad_norm=1.0)
    peak = torch.cuda.max_memory_allocated() / 2**30
    name = f"memory while training, {model.config.num_hidden_layers} layers"
    yield name, f"{peak:.1f} GiB at the peak, {planned:.1f} planned", peak < planned / 0.9


def recipe(folder: Path) -> Iterator[Line]:
    """Launch train.py as for the paper's run: for SFT and one RL step, and again for a second.

    The recipe turns on compilation, and a launch on several ranks turns on FSDP.
    """
    run, samples = folder / "run", ROOT / "samples"
    command: list[object] = [sys.executable, "-m", "accelerate.commands.launch"]
    if PROCESSES > 1:
        command += ["--config_file", ROOT / "accelerate_8gpu.yaml"]
    command += ["--num_processes", PROCESSES, ROOT / "train.py", *RECIPE_FLAGS.split()]
    command += ["--model", folder / "chat", "--trajectories", samples / "trajectories.jsonl"]
    command += ["--problems", samples / "train.jsonl", "--eval-problems", samples / "test.jsonl"]
    name = f"the recipe on {PROCESSES} x {best_device()}"

    run_quietly([*command, "--out", run, "--steps", 1])
    saves = [save.name for save in run.glob("checkpoint/*")]
    yield f"{name}: SFT, an RL step and a save", f"checkpoints {saves}", saves == ["1"]
    output = run_quietly([*command, "--out", run, "--steps", 2])
    steps = read_json_lines(run / "metrics.jsonl")
    has_resumed = "Resuming RL after step 1" in output and len(steps) == 2
    yield f"{name}: a resume", f"the log has {len(steps)} steps", has_resumed
    norms = [step["grad_norm"] for step in steps]
    has_gradient = all(norm is not None and 0 < norm < math.inf for norm in norms)
    yield f"{name}: the gradient", f"norms {norms}", has_gradient
    gap = max(step["logprob_gap"] for step in steps)
    yield f"{name}: vLLM against the trainer", f"log-prob gap {gap:.4f}", gap < 0.05


PARTS = [kernels, compilation, lora, vllm, sharding, update_speed, sampling_speed, memory_plan]
NAMES = [check.__name__ for check in (*PARTS, recipe)]


# Running them.


def run_here(name: str, folder: Path, shape: Shape) -> None:
    """Run one check in this process, and append its lines to a file as they come."""
    with joined(timeout=600):
        for line in globals()[name](folder, shape):
            if RANK == 0:
                with open(folder / f"{name}.jsonl", "a") as file:
                    print(json.dumps(line), file=file)
        gather(None)


def run_quietly(command: list[object]) -> str:
    """Run a command and return its output. If it fails, show the end of that output, and raise."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        print(done.stdout[-10_000:], file=sys.stderr)  # the launcher's report follows the cause
        raise ChildProcessError(f"it ended with status {done.returncode}; see above")
    return done.stdout


def run_part(name: str, folder: Path, shape_name: str) -> Iterator[Line]:
    """Run one of the `PARTS` in a new process, so that a crash or a full GPU spoils no other."""
    command: list[object] = [sys.executable]
    if name == "sharding":
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", PROCESSES]
    try:
        run_quietly([*command, __file__, "--shape", shape_name, "--inside", folder, "--only", name])
    finally:  # the lines from before a crash count too
        yield from read_json_lines(folder / f"{name}.jsonl")


def run_check(name: str, folder: Path, shape_name: str) -> Iterator[Line]:
    """Yield the lines of one check. A crash, or a vLLM that it needs and lacks, fails the check."""
    obstacle = why_not_vllm(str(folder / "thin"))
    if obstacle and name in ("vllm", "recipe"):
        yield name, obstacle, False
    elif name != "sharding" or PROCESSES > 1:
        try:
            yield from recipe(folder) if name == "recipe" else run_part(name, folder, shape_name)
        except ChildProcessError as error:
            yield name, str(error), False


def last_line(failed: list[str], chosen: list[str]) -> str:
    """Give the verdict, and say what it does not cover."""
    unchecked = [name for name in NAMES if name not in chosen]
    if not ON_GPU:
        unchecked.insert(0, "anything on a GPU (this ran on the CPU)")
    elif PROCESSES == 1:
        unchecked.insert(0, "FSDP and NCCL (there is one GPU)")
    unchecked += ["the real model and data", "a model's tool calls", "the recipe at full size"]
    verdict = f"FAILED: {', '.join(failed)}." if failed else "No check failed."
    return f"{verdict} Not checked: {'; '.join(unchecked)}."


def largest_shape() -> str:
    if not ON_GPU:
        return "toy"
    return "4b" if torch.cuda.get_device_properties().total_memory > 70e9 else "0.6b"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", choices=SHAPES, default=largest_shape())
    parser.add_argument("--only", choices=NAMES, nargs="+", default=NAMES)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    transformers.logging.disable_progress_bar()
    if args.inside:
        run_here(args.only[0], args.inside, shape)
        return

    try:
        check_gpu()  # or a GPU that torch cannot use would pass, as a CPU
    except ValueError as error:
        sys.exit(f"error: {error}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if ON_GPU else "CPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{device}, {versions} in {sys.prefix}, {DTYPE}, shape {args.shape}\n")
    print("| Check | Found | Passes |\n|---|---|---|", flush=True)
    failed = []
    with tempfile.TemporaryDirectory() as place:
        save_models(Path(place), shape)
        free_memory()
        for name in filter(args.only.__contains__, NAMES):
            for check, found, passes in run_check(name, Path(place), args.shape):
                verdict = {True: "yes", False: "**NO**", None: ""}[passes]
                print(f"| {check} | {found} | {verdict} |", flush=True)
                if passes is False and name not in failed:
                    failed.append(name)
    print(f"\n{last_line(failed, args.only)}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
