"""How much memory do chunked log-probs save?

    python experiments/logprob_memory.py [--tokens 8192] [--vocabulary 151936]

Runs a forward and a backward pass through `Policy.score`, and through the plain way: all logits,
log_softmax, gather. The plain way even skips the entropy. Each runs in a new process, on a
one-layer model, and reports how far its peak memory rose. The plain way needs about 15 GB.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from packing import pack  # noqa: E402
from policy import Policy  # noqa: E402


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(way: str, tokens: int, vocabulary: int) -> None:
    """Print the rise in peak memory, the seconds and the mean log-prob of one pass."""
    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=64,
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        policy = Policy(folder, torch.float32)
    token_ids = torch.randint(vocabulary, (tokens,)).tolist()
    mask = [1] * tokens
    (batch,) = pack([(token_ids, mask)], tokens)

    before = peak_bytes()
    started = time.perf_counter()
    if way == "chunked":
        logprobs = policy.score(batch)[0][batch.mask]
    else:
        logprobs = policy.model(batch.tokens[None, :-1]).logits[0].log_softmax(-1)
        logprobs = logprobs.gather(1, batch.tokens[1:, None])
    logprobs.mean().backward()
    print(peak_bytes() - before, time.perf_counter() - started, logprobs.mean().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.way:
        measure(args.way, args.tokens, args.vocabulary)
        return

    peaks = {}
    for way in ("plain", "chunked"):
        output = subprocess.check_output([sys.executable, *sys.argv, "--way", way], text=True)
        peak, seconds, mean = map(float, output.split())
        peaks[way] = peak
        print(f"{way:8}{peak / 2**30:6.2f} GiB{seconds:7.1f} s   mean log-prob {mean:.5f}")
    print(f"chunked / plain: {peaks['chunked'] / peaks['plain']:.3f}")


if __name__ == "__main__":
    main()
