import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import refluent as rf

LOSSES = [getattr(rf, name) for name in rf.losses.__all__]


def test_values_worked_by_hand():
    p, y = torch.tensor([0.5, 0.25, 1.0]), torch.tensor([1, 0, 1])
    assert rf.dice_loss(p, y).item() == pytest.approx(1 - 4 / 4.3125)
    assert rf.tversky_loss(p, y).item() == pytest.approx(1 - 2.5 / (2.5 + 0.3 * 0.25 + 0.7 * 0.5))
    assert rf.contrastive_loss(p, y, margin=2, reduction="none").tolist() == [2.25, 0.0625, 1]
    expected = 0.25 * math.log(2) - 0.0625 * math.log(0.75)
    assert rf.binary_focal_loss(p, y, reduction="sum").item() == pytest.approx(expected, rel=1e-5)


def test_focal_loss_is_discounted_cross_entropy():
    logits, labels = torch.randn(4, 3, 5), torch.randint(3, (4, 5))
    entropy = F.cross_entropy(logits, labels, reduction="none")
    expected = ((1 - torch.exp(-entropy)) ** 1.5 * entropy).mean()
    assert_close(rf.focal_loss(logits, labels, gamma=1.5, logits=True), expected)
    assert_close(rf.focal_loss(logits.softmax(1), F.one_hot(labels).mT, gamma=1.5), expected)


def test_binary_focal_loss_without_discount_is_cross_entropy():
    logits, y = torch.randn(9) * 30, torch.rand(9)
    expected = F.binary_cross_entropy_with_logits(logits, y)
    assert_close(rf.binary_focal_loss(logits, y, gamma=0, logits=True), expected)


@pytest.mark.parametrize("loss", [rf.focal_loss, rf.binary_focal_loss])
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_certainty_gives_finite_gradients(loss, gamma):
    p, y = torch.tensor([[0.0, 1.0], [1.0, 0.0]]), torch.tensor([[0, 1], [0, 1]])
    value, (grad,) = rf.value_and_gradient(lambda p: loss(p, y, gamma=gamma), p)
    assert value.isfinite() and grad.isfinite().all()


def test_a_masked_class_costs_nothing():
    logits, label = torch.tensor([[1.0, 2.0, -math.inf]]), torch.tensor([0])
    value, (grad,) = rf.value_and_gradient(lambda s: rf.focal_loss(s, label, logits=True), logits)
    assert_close(value, rf.focal_loss(logits[:, :2], label, logits=True))
    assert grad.isfinite().all()


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_agree_with_finite_differences(loss):
    p = (torch.rand(3, 4).double() * 0.8 + 0.1).requires_grad_()
    assert torch.autograd.gradcheck(loss, (p, torch.rand(3, 4).double()))


@pytest.mark.parametrize("loss", LOSSES)
def test_large_half_precision_inputs_do_not_overflow(loss, device):
    p, y = (torch.rand(2, 500, 600, device=device) * 0.9 + 0.05).half()
    assert_close(loss(p, y).double(), loss(p.double(), y.double()), rtol=1e-3, atol=0)


@pytest.mark.parametrize("loss", LOSSES)
def test_nothing_is_broadcast(loss):
    with pytest.raises(ValueError, match=rf"{loss.__name__}.*\(4, 1\), got \(4,\)"):
        loss(torch.rand(4, 1), torch.rand(4))


@pytest.mark.parametrize("loss", [rf.focal_loss, rf.binary_focal_loss])
def test_scores_given_as_probabilities_cost_nan(loss):
    assert loss(torch.tensor([[3.0, 0.5]]), torch.tensor([[1.0, 0.0]])).isnan()


@pytest.mark.parametrize("loss", LOSSES)
def test_only_tensors_are_taken(loss):
    with pytest.raises(TypeError, match="expected two tensors"):
        loss(torch.ones(2), [1, 0])
