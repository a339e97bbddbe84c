"""grpo_tcr.py: the advantages and the loss."""

import math

import pytest
import torch

from nanotir.grpo_tcr import group_advantages, policy_loss


def loss_of(ratios, advantages, mask=None, **options):
    logprobs = torch.tensor(ratios).log().requires_grad_()
    mask = torch.ones_like(logprobs) if mask is None else torch.tensor(mask)
    loss, stats = policy_loss(
        logprobs, torch.zeros_like(logprobs), torch.tensor(advantages), mask, **options
    )
    loss.backward()
    return loss.item(), stats, logprobs.grad


def test_advantages_use_each_groups_mean_and_sample_std():
    rewards = torch.tensor([[1, 0.5, -0.8, -1.6], [1, 0, 0, 0], [1, 1, 1, 1]])
    expected = [[1.0295, 0.6093, -0.4832, -1.1556], [1.5, -0.5, -0.5, -0.5], [0, 0, 0, 0]]
    torch.testing.assert_close(group_advantages(rewards), torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [1, 7, 8])
def test_equal_rewards_give_exactly_zero(size):
    assert group_advantages(torch.full((1, size), 0.35)).tolist() == [[0.0] * size]


@pytest.mark.parametrize(
    "ratio, advantage, expected, clipped",
    [
        (1.5, 1.0, -1.28, True),
        (1.25, 1.0, -1.25, False),
        (0.5, 1.0, -0.5, False),
        (0.5, -1.0, 0.8, True),
        (1.5, -1.0, 1.5, False),
        (20.0, -1.0, 10.0, True),
    ],
)
def test_clip(ratio, advantage, expected, clipped):
    loss, stats, grad = loss_of([[ratio]], [advantage], clip_low=0.2, clip_high=0.28)
    assert loss == pytest.approx(expected, abs=1e-4)
    assert stats["clip_fraction"] == clipped
    assert grad.item() == pytest.approx(0 if clipped else expected, abs=1e-4)


def test_dual_clip_can_be_turned_off():
    assert loss_of([[20.0]], [-1.0], dual_clip=None)[0] == pytest.approx(20)


def test_kl():
    reference = torch.tensor([[math.log(0.25)]])
    loss, stats, _ = loss_of([[0.5]], [0.0], ref_logprobs=reference, kl_coef=2.0)
    assert (stats["kl"], loss) == pytest.approx((0.1931, 0.3863), abs=1e-4)
    with pytest.raises(ValueError, match="ref_logprobs"):
        loss_of([[0.5]], [0.0], kl_coef=2.0)


@pytest.mark.parametrize("advantages", [[1.0, -1.0], [[1.0] * 3, [-1.0] * 3]])
def test_the_mean_is_over_tokens_not_episodes(advantages):
    loss, _, _ = loss_of([[1.5, 1.0, 0.9], [0.5, 9.0, 9.0]], advantages, [[1, 1, 1], [1, 0, 0]])
    assert loss == pytest.approx(-0.595, abs=1e-4)


def test_micro_batch_losses_add_up():
    first = loss_of([[1.5, 1.0, 0.9]], [1.0], total_tokens=4)[0]
    assert first + loss_of([[0.5]], [-1.0], total_tokens=4)[0] == pytest.approx(-0.595, abs=1e-4)


@pytest.mark.parametrize("junk", [-200.0, math.nan, -math.inf])
def test_masked_tokens_get_no_gradient_whatever_they_hold(junk):
    logprobs, old = torch.zeros(1, 2, requires_grad=True), torch.tensor([[0.0, junk]])
    mask = torch.tensor([[1, 0]])
    policy_loss(logprobs, old, torch.ones(1), mask, ref_logprobs=old, kl_coef=1.0)[0].backward()
    assert logprobs.grad.tolist() == [[-1.0, 0.0]]


def test_an_empty_mask_gives_zero():
    loss, _, grad = loss_of([[1.5]], [1.0], [[0]])
    assert (loss, grad.item()) == (0, 0)
