"""How fast is the update, beside plain transformers?

    python experiments/update_rate.py [--shape 4b] [--workloads mid long]

Times the forward and backward passes, with gradient checkpointing and no optimizer step, after a
warm-up on other lengths. The weights are random, in a real model's shape, so nothing is
downloaded. The default needs about 45 GiB of GPU memory, and 8 GB in the temporary folder. Under
`accelerate launch`, each rank adds its own episodes, and the rates are for one rank.

Plain transformers takes one episode a pass, makes all logits at once, holds weights and gradients
in the compute dtype, works out no entropy, and talks to no other rank.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from nanotir.packing import Row  # noqa: E402
from nanotir.policy import Policy  # noqa: E402
from nanotir.ranks import RANK, RANKS, best_device, compute_dtype, gather, joined  # noqa: E402
from nanotir.recipes import Config  # noqa: E402
from nanotir.rl.models import Models  # noqa: E402
from nanotir.train import backward  # noqa: E402

SIZES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim"
).split()
SHAPES = {  # Qwen3's, and one that a CPU can run
    "4b": (151936, 2560, 9728, 36, 32, 8, 128),
    "0.6b": (151936, 1024, 3072, 28, 16, 8, 128),
    "tiny": (1024, 128, 384, 2, 4, 2, 32),
}
MICRO_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Workload:
    groups: int  # on each rank
    group_size: int
    prompt_tokens: int
    shortest_reply: int
    longest_reply: int


WORKLOADS = {
    "toy": Workload(1, 4, 20, 10, 40),
    "short": Workload(4, 8, 250, 150, 600),
    "mid": Workload(1, 8, 500, 1500, 3500),
    "long": Workload(1, 2, 500, 16000, 20000),
}

Backward = Callable[[list[Row]], object]


def make_rows(workload: Workload, vocabulary: int, seed: int) -> list[Row]:
    """Make the random episodes of all ranks. Those of a group share their prompt."""
    rng = random.Random(seed)
    rows = []
    for _ in range(workload.groups * RANKS):
        prompt = rng.choices(range(vocabulary), k=workload.prompt_tokens)
        for _ in range(workload.group_size):
            length = rng.randint(workload.shortest_reply, workload.longest_reply)
            mask = [0] * len(prompt) + [1] * length
            row = Row(
                tokens=prompt + rng.choices(range(vocabulary), k=length),
                mask=mask,
                advantages=[0.5 * is_model_token for is_model_token in mask],
                sampler_logprobs=[0.0] * len(mask),
            )
            rows.append(row)
    return rows


def useful_flop(config: Any, workload: Workload, rows: list[Row]) -> float:
    """Count the operations for each distinct token and its attention, but no recomputation."""
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).num_parameters()
    prompt = workload.prompt_tokens
    tokens = workload.groups * RANKS * prompt
    pairs = workload.groups * RANKS * prompt**2 / 2
    for row in rows:
        tokens += len(row["tokens"]) - prompt
        pairs += (len(row["tokens"]) ** 2 - prompt**2) / 2
    queries = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return 6 * weights * tokens + 12 * queries * pairs


def clock() -> float:
    """Wait for the GPU and for the other ranks, and return the time."""
    if best_device() == "cuda":
        torch.cuda.synchronize()
    gather(None)
    return time.perf_counter()


def matrix_rate(dtype: torch.dtype) -> float:
    """Return the operations a second of large matrix products."""
    size = 8192 if best_device() == "cuda" else 512
    matrix = torch.randn(size, size, dtype=dtype, device=best_device())
    torch.mm(matrix, matrix)
    started = clock()
    for _ in range(20):
        torch.mm(matrix, matrix)
    return 20 * 2 * size**3 / (clock() - started)


def random_model(config: Any, dtype: torch.dtype) -> Any:
    with torch.device(best_device()):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def load_plain(config: Any, dtype: torch.dtype, cudnn: bool) -> Backward:
    """Return the backward pass that transformers alone would take."""
    model = random_model(config, dtype).train()
    model.gradient_checkpointing_enable()

    def plain_backward(rows: list[Row]) -> None:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)  # torch's own default is to allow it
        for row in rows[RANK::RANKS]:
            tokens = torch.tensor(row["tokens"], device=best_device())
            logits = model(tokens[None], use_cache=False).logits[0]
            torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]).backward()

    return plain_backward


def load_ours(folder: str, dtype: torch.dtype, compile: bool) -> Backward:
    """Return the backward pass of a run's update."""
    policy = Policy(folder, dtype, gradient_checkpointing=True, compile=compile)
    cfg = Config(micro_batch_tokens=MICRO_BATCH_TOKENS, recompute_old_logprobs=True)
    return partial(backward, Models(policy), cfg=cfg, is_first_update=True)


def measure(run: Backward, config: Any, workload: Workload, peak_rate: float) -> str:
    """Return a cell of the table."""
    on_gpu = best_device() == "cuda"
    rows = make_rows(workload, config.vocab_size, seed=1)
    try:
        run(make_rows(workload, config.vocab_size, seed=0))
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        started = clock()
        run(rows)
    except torch.OutOfMemoryError:
        if RANKS > 1:  # the other ranks would wait for this one
            raise
        return "out of memory"
    rank_seconds = (clock() - started) * RANKS

    trained_tokens = sum(sum(row["mask"]) for row in rows)
    share = useful_flop(config, workload, rows) / rank_seconds / peak_rate
    cell = f"{trained_tokens / rank_seconds:,.0f} ({share:.0%})"
    if on_gpu:
        cell += f", {torch.cuda.max_memory_allocated() / 2**30:.0f} GiB"
    return cell


def print_table(args: argparse.Namespace, folder: str) -> None:
    dtype = compute_dtype(args.dtype)
    sizes = dict(zip(SIZES, SHAPES[args.shape], strict=True))
    config = AutoConfig.for_model(
        "qwen3", tie_word_embeddings=True, max_position_embeddings=40960, **sizes
    )
    if RANK == 0:  # no other rank reads weights
        random_model(config, dtype).save_pretrained(folder)

    variants = {"plain transformers": partial(load_plain, config, dtype, cudnn=False)}
    if best_device() == "cuda":
        variants["plain, with cuDNN allowed"] = partial(load_plain, config, dtype, cudnn=True)
    variants["nanotir"] = partial(load_ours, folder, dtype, compile=False)
    if args.compile:
        variants["nanotir --compile"] = partial(load_ours, folder, dtype, compile=True)

    peak_rate = matrix_rate(dtype)
    device = torch.cuda.get_device_name() if best_device() == "cuda" else "CPU"
    print(f"{RANKS} x {device}, torch {torch.__version__}, {dtype}, shape {args.shape}")
    print(
        f"Trained tokens a second, and useful work as a share of {peak_rate / 1e12:.3g} TFLOP/s\n"
    )
    workloads = [WORKLOADS[name] for name in args.workloads]
    titles = [
        f"{one.groups * one.group_size} episodes of {one.shortest_reply:,} to {one.longest_reply:,}"
        for one in workloads
    ]
    print("| Variant |", " | ".join(titles), "|")
    print("|---" * (1 + len(titles)) + "|")
    for name, load in variants.items():
        gc.collect()  # the variant before must give its memory back
        run = load()
        cells = [measure(run, config, workload, peak_rate) for workload in workloads]
        del run
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", choices=SHAPES, default="4b")
    parser.add_argument("--workloads", choices=WORKLOADS, nargs="+", default=["mid", "long"])
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if best_device() != "cuda" and args.shape == "4b":
        parser.error("the shape 4b needs a GPU. On a CPU, try --shape tiny --workloads short.")

    logging.disable_progress_bar()
    with joined(timeout=3600), tempfile.TemporaryDirectory() as folder:
        print_table(args, folder)


if __name__ == "__main__":
    main()
