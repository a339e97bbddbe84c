"""How fast is the built-in sampler, beside plain transformers?

    python experiments/sampler_rate.py [--shape qwen3-0.6b] [--layers 2]

The weights are random, in the shape of a real model, so nothing is downloaded. Two tables:

    prompt   take up one long prompt and draw a token, beside one plain forward pass
    sample   continue groups of eight requests that share a prompt, beside `generate`

Each figure comes from a new process, after a warm-up. Memory is the rise of the peak above the
loaded model. A GPU is timed by the clock, and a CPU in CPU seconds, summed over its threads.
"""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, logging

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from nanotir.ranks import best_device, compute_dtype  # noqa: E402
from nanotir.sampler import Request, TransformersSampler  # noqa: E402

FIELDS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim vocab_size"
).split()
SHAPES = {
    "smollm2-135m": ("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936),
}
DEVICE = best_device()
DTYPE = compute_dtype("auto")
GROUP_SIZE = 8

Prompts = list[list[int]]


def save_random_model(folder: str, shape: str, layers: int | None) -> None:
    kind, *sizes = SHAPES[shape]
    settings = dict(zip(FIELDS, sizes, strict=True))
    if layers is not None:
        settings["num_hidden_layers"] = layers
    config = AutoConfig.for_model(
        kind, tie_word_embeddings=True, max_position_embeddings=2**17, eos_token_id=None, **settings
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))  # the sampler loads one, but decodes nothing
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def random_prompts(requests: int, length: int) -> Prompts:
    """Return prompts that are the same within a group, and have the first token in common."""
    return [
        [0, *random.Random(index // GROUP_SIZE).choices(range(1000), k=length - 1)]
        for index in range(requests)
    ]


def run_sampler(sampler: TransformersSampler, prompts: Prompts, new_tokens: int) -> None:
    for index, prompt in enumerate(prompts):
        sampler.add(Request(index, prompt, new_tokens, seed=index))
    while sampler.busy():
        sampler.step()
    sampler.sleep()  # the next call must not find these prompts in the cache


@torch.inference_mode()
def run_plain(model: Any, prompts: Prompts, new_tokens: int) -> None:
    tokens = torch.tensor(prompts, device=DEVICE)
    if new_tokens == 1:
        model(input_ids=tokens, use_cache=True, logits_to_keep=1)
    else:
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            do_sample=True,
            top_k=0,
            max_new_tokens=new_tokens,
        )


def cost_on_gpu(work: Callable[[], None]) -> tuple[float, int]:
    """Return the seconds that `work` takes, and the bytes by which it raises the peak memory."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started, torch.cuda.max_memory_allocated() - before


def cost_on_cpu(work: Callable[[], None]) -> tuple[float, int]:
    """Return the same for a CPU. The system's own peak will not do: loading may have set it."""
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    work()
    done.set()
    return time.process_time() - started, max(sizes) - sizes[0]


def measure(folder: str, way: str, prompts: Prompts, new_tokens: int) -> tuple[float, int]:
    """Load the model for one way of sampling, and return the seconds and bytes of one run."""
    logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a plan for each new length
    if way == "plain":
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE)
        run = partial(run_plain, model.to(DEVICE))
    else:
        run = partial(run_sampler, TransformersSampler(folder, DTYPE, DEVICE, len(prompts)))
    run([prompts[0][:16]], 2)
    cost = cost_on_gpu if DEVICE == "cuda" else cost_on_cpu
    return cost(partial(run, prompts, new_tokens))


def print_row(title: str, folder: str, prompts: Prompts, new_tokens: int) -> None:
    costs = []
    for way in ("plain", "sampler"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            costs.append(process.submit(measure, folder, way, prompts, new_tokens).result())
    (plain_seconds, plain_bytes), (seconds, size) = costs
    print(
        f"| {title} | {plain_seconds:.2f} s | {seconds:.2f} s | {seconds / plain_seconds:.2f} "
        f"| {plain_bytes / 2**20:,.0f} MiB | {size / 2**20:,.0f} MiB "
        f"| {size / max(plain_bytes, 1):.2f} |",
        flush=True,
    )


def print_header(title: str, plain: str) -> None:
    print(f"\n| {title} | {plain} | Sampler | Ratio | {plain} | Sampler | Ratio |")
    print("|---" * 7 + "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_shape = "qwen3-0.6b" if DEVICE == "cuda" else "smollm2-135m"
    parser.add_argument("--shape", choices=SHAPES, default=default_shape)
    parser.add_argument("--layers", type=int, help="fewer layers than the real model has")
    parser.add_argument("--long-prompts", type=int, nargs="*", default=[6000, 16000])
    parser.add_argument("--requests", type=int, nargs="*", default=[8, 48])
    parser.add_argument("--prompt-tokens", type=int, default=230)
    parser.add_argument("--new-tokens", type=int, default=512 if DEVICE == "cuda" else 64)
    args = parser.parse_args()

    logging.disable_progress_bar()
    hardware = f"a CPU, threads: {torch.get_num_threads()}"
    if DEVICE == "cuda":
        hardware = torch.cuda.get_device_name()
    print(f"{args.shape}, layers: {args.layers or 'all'}, {DTYPE}, on {hardware}")
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder, args.shape, args.layers)
        print_header("Prompt tokens", "Forward pass")
        for length in args.long_prompts:
            print_row(f"{length:,}", folder, random_prompts(1, length), new_tokens=1)
        print_header(f"Requests of {args.prompt_tokens} + {args.new_tokens} tokens", "`generate`")
        for requests in args.requests:
            prompts = random_prompts(requests, args.prompt_tokens)
            print_row(str(requests), folder, prompts, args.new_tokens)


if __name__ == "__main__":
    main()
