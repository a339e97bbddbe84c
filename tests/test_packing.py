"""Which episodes share a row, which rows share a pass, and which kernel attends."""

import random
from types import SimpleNamespace

import pytest
import torch
from helpers import batch_of, padded_logprobs, save_tiny_model
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import CausalBias, CausalVariant
from transformers import AutoModelForCausalLM

from nanotir import packing
from nanotir.packing import _cost, _fill, _passes, micro_batches, padded
from nanotir.policy import Policy, attention

FLASH = SDPBackend.FLASH_ATTENTION
CUDNN = SDPBackend.CUDNN_ATTENTION
EFFICIENT = SDPBackend.EFFICIENT_ATTENTION


def prefixes(sequences):
    return {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}


def random_sequences(rng, count):
    """From so few ids, they share prefixes, and some repeat or begin with a whole other one."""
    return [rng.choices([3, 4], k=rng.randint(2, 9)) for _ in range(count)]


def rows_of(sequences, max_tokens):
    order, spans = _fill(sequences, max_tokens)
    return [order[span] for span in spans]


def test_a_row_takes_episodes_that_are_not_neighbours():
    sequences = [[index] * length for index, length in enumerate([6, 7, 8, 4, 3, 2])]
    assert rows_of(sequences, 10) == [[2, 5], [1, 4], [0, 3]]


def test_a_row_prefers_the_episodes_of_its_own_group():
    one, other = [1] * 6, [2] * 6
    sequences = [[*one, 5, 5, 5], [*other, 5, 5], [*one, 6], [*other, 6]]
    assert rows_of(sequences, 17) == [[0, 2, 3], [1]]


@pytest.mark.parametrize("seed", range(20))
def test_each_episode_is_in_one_row_and_no_later_one_would_have_fitted(seed):
    rng = random.Random(seed)
    sequences, max_tokens = random_sequences(rng, seed), rng.randint(1, 30)
    rows = rows_of(sequences, max_tokens)
    assert sorted(index for row in rows for index in row) == list(range(seed))
    for number, row in enumerate(rows):
        held = [sequences[index] for index in row]
        assert len(prefixes(held)) <= max_tokens or len(held) == 1
        for later in rows[number + 1 :]:
            assert all(len(prefixes([*held, sequences[at]])) > max_tokens for at in later)


@pytest.mark.parametrize("seed", range(5))
def test_the_cost_counts_each_distinct_token_and_what_it_attends_to(seed, monkeypatch):
    monkeypatch.setattr(packing, "_PAIRS_PER_TOKEN", 4)
    sequences = random_sequences(random.Random(seed), 8)
    assert _cost(sequences) == sum(1 + (len(prefix) - 0.5) / 4 for prefix in prefixes(sequences))


def passes_of(rows, ranks):
    """Take rows as lists of lengths, and return the passes likewise."""
    lengths, spans = [], []
    for row in rows:
        spans.append(slice(len(lengths), len(lengths) + len(row)))
        lengths += row
    sequences = [[index] * length for index, length in enumerate(lengths)]
    return [[lengths[span] for span in one] for one in _passes(sequences, spans, ranks)]


def test_rows_of_like_cost_run_together_though_their_sizes_are_equal():
    rows = [[8000], [1000] * 8, [7990], [1000] * 8]
    assert passes_of(rows, 2) == [[[8000], [7990]], [[1000] * 8, [1000] * 8]]


def test_a_rank_that_would_be_left_over_gets_half_a_row_or_waits_in_the_cheapest_pass():
    assert passes_of([[9, 8, 7, 6]], 3) == [[[7, 6], [9], [8]]]
    assert passes_of([[5], [90], [80]], 2) == [[[90], [80]], [[5]]]


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_the_ranks_train_each_row_once_in_equally_many_passes(ranks, monkeypatch):
    rng = random.Random(ranks)
    rows = [
        {"tokens": tokens, "mask": [1] * len(tokens), "advantages": [rng.choice([0, 1, 1])]}
        for tokens in random_sequences(rng, 21)
    ]
    monkeypatch.setattr(packing, "RANKS", ranks)
    trained, passes = [], set()
    for rank in range(ranks):
        monkeypatch.setattr(packing, "RANK", rank)
        micros = list(micro_batches(rows, 14))
        passes.add(len(micros))
        for micro in micros:
            assert micro.rows == [rows[index] for index in micro.indices]
            for nodes, row in zip(micro.batch.nodes, micro.rows, strict=True):
                assert micro.batch.tokens[nodes][: len(row["tokens"])].tolist() == row["tokens"]
            if micro.batch.mask.any():
                trained += micro.indices
    assert len(passes) == 1 and sorted(trained) == list(range(21))


A100, H100 = (8, 0), (9, 0)


@pytest.mark.parametrize(
    "card, has_flash, new, path, expected",
    [
        (None, False, 20_000, 20_000, [FLASH]),  # a CPU
        (A100, True, 2_000, 2_500, [FLASH]),
        (A100, True, 20_000, 20_000, [FLASH]),
        (H100, True, 2_000, 2_500, [FLASH]),
        (H100, True, 15_999, 15_999, [FLASH]),
        (H100, True, 16_000, 16_000, [CUDNN, FLASH]),
        (H100, True, 16_000, 16_500, [FLASH]),
        (H100, False, 20_000, 20_000, [EFFICIENT]),  # in float32
        ((7, 5), False, 2_000, 2_500, [EFFICIENT]),  # a T4
    ],
)
def test_the_kernel_goes_by_device_and_length(monkeypatch, card, has_flash, new, path, expected):
    # These stand in for torch's answers about a card. test_gpu.py sees the real kernels run.
    monkeypatch.setattr(attention, "SDPAParams", lambda *arguments: arguments)
    monkeypatch.setattr(attention, "can_use_flash_attention", lambda _: has_flash)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card)
    queries = SimpleNamespace(is_cuda=card is not None, shape=(1, 32, new, 128))
    keys = SimpleNamespace(shape=(1, 8, path, 128))
    assert attention._choose_kernels(queries, keys, keys) == expected


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize(
    "kernels, key_heads", [([FLASH], 2), ([CUDNN, FLASH], 2), ([EFFICIENT], 4)]
)
def test_each_choice_reaches_torch_as_its_kernel_needs_and_equals_the_plain_scorer(
    qwen3, monkeypatch, kernels, key_heads, dtype, tolerance
):
    policy, calls = Policy(qwen3, dtype, gradient_checkpointing=True), []

    def attend(queries, keys, values, may_see, **options):
        assert isinstance(may_see, CausalBias) and may_see.variant == CausalVariant.LOWER_RIGHT
        assert queries.dtype == keys.dtype == values.dtype == dtype
        assert keys.shape[1] == values.shape[1] == key_heads
        assert torch.backends.cuda.cudnn_sdp_enabled() == (CUDNN in kernels)
        assert torch.backends.cuda.flash_sdp_enabled() == (FLASH in kernels)
        assert torch.backends.cuda.mem_efficient_sdp_enabled() == (EFFICIENT in kernels)
        calls.append(queries.shape[2])
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(queries, keys, values, may_see, **options)

    monkeypatch.setattr(attention, "_choose_kernels", lambda *_: kernels)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    sequences = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 20, 21], [5, 6, 7, 20, 30], [40, 41, 42]]
    batch = batch_of([(tokens, [1] * len(tokens)) for tokens in sequences])
    packed, _ = policy.score(batch)
    policy.backward(packed.sum())
    assert calls == [6, 2, 1, 3] * 4  # two layers, and the backward pass runs each again

    plain_model = AutoModelForCausalLM.from_pretrained(qwen3).to(policy.model.device)
    plain = padded_logprobs(plain_model, padded(sequences)) * batch.mask
    plain.sum().backward()
    torch.testing.assert_close(packed, plain, atol=tolerance, rtol=0)
    ours, expected = (
        torch.cat([weight.grad.flatten() for weight in model.parameters()])
        for model in (policy.model, plain_model)
    )
    assert (ours - expected).norm() < tolerance * expected.norm()


def test_a_cpu_keeps_no_table_of_scores_for_a_branch():
    queries, keys = torch.randn(1, 4, 3, 8, requires_grad=True), torch.randn(1, 2, 5, 8)
    assert "FlashAttentionForCpu" in attention._attend(queries, keys, keys, None).grad_fn.name()
