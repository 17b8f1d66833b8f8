import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import refluent as rf


def test_dense_is_linear_and_an_activation(device):
    linear, dense = nn.Linear(3, 4, device=device), rf.Dense(3, 4, torch.tanh, device=device)
    dense.load_state_dict(linear.state_dict())
    x = torch.randn(2, 5, 3, device=device)
    assert torch.equal(dense(x), linear(x).tanh())
    with pytest.raises(ValueError, match=r"Dense\(3, 4, tanh\).*\(\.\.\., 3\).*\(2, 3, 5\)"):
        dense(x.mT)


@pytest.mark.parametrize(
    ("layer", "fans"),
    [(lambda: rf.Dense(100, 200), 300), (lambda: rf.Conv(20, 40, (3, 3)), 9 * 60)],
)
def test_the_default_is_glorot_uniform_and_a_zero_bias(layer, fans):
    weight, bias = layer().parameters()
    bound = math.sqrt(6 / fans)
    assert 0.99 * bound < weight.abs().max() <= bound
    assert weight.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.03)
    assert not bias.any()


def test_init_fills_or_returns_the_weight():
    assert torch.equal(rf.Dense(2, 2, init=nn.init.eye_).weight, torch.eye(2))
    assert torch.equal(rf.Dense(2, 2, init=torch.ones_like).weight, torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"shape \(2, 2\); it returned \(2,\)"):
        rf.Dense(2, 2, init=lambda _: torch.ones(2))


def test_scale_lines_up_with_the_last_axes():
    scale, x = rf.Scale((3, 1), torch.neg, init=nn.init.normal_), torch.randn(2, 3, 4)
    nn.init.normal_(scale.bias)
    assert_close(scale(x), -(torch.einsum("ncl,c->ncl", x, scale.weight[:, 0]) + scale.bias))
    assert torch.equal(rf.Scale(4)(x), x)
    with pytest.raises(ValueError, match=r"Scale\(4\).*\(2, 1\)"):
        rf.Scale(4)(torch.ones(2, 1))


@pytest.mark.parametrize("sizes", [(), (3,), (3, 2), (2, 2, 2), (2, 2, 2, 2)])
def test_batch_norm_takes_any_rank(sizes, device):
    ours, theirs = rf.BatchNorm(3, device=device), nn.BatchNorm1d(3, device=device)
    x = torch.randn(4, 3, *sizes, device=device) * 2 + 1
    for training in (True, False):
        expected = theirs.train(training)(x.reshape(4, 3, -1)).reshape(x.shape)
        assert_close(ours.train(training)(x), expected)
        assert_close(ours.state_dict(), theirs.state_dict())


def test_batch_norm_is_known_to_torchs_utilities():
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(rf.Chain(rf.BatchNorm(3)))
    assert type(converted[0]) is nn.SyncBatchNorm


def test_batch_norm_names_mistakes():
    with pytest.raises(TypeError, match="next in the Chain"):
        rf.BatchNorm(3, torch.relu)
    with pytest.raises(ValueError, match=r"BatchNorm\(3\).*\(N, 3, \.\.\.\).*\(2, 4\)"):
        rf.BatchNorm(3)(torch.ones(2, 4))
    with pytest.raises(TypeError, match=r"BatchNorm\(3\) holds torch\.float32"):
        rf.BatchNorm(3)(torch.ones(2, 3).double())
    with pytest.raises(ValueError, match="more than one value a channel"):
        rf.BatchNorm(3)(torch.ones(1, 3))


def test_outputsize_computes_nothing_and_changes_nothing():
    model = rf.bf16(rf.Chain(rf.BatchNorm(3), rf.Conv(3, 8, (3, 3)), rf.MaxPool((2, 2))))
    assert rf.outputsize(model, (10**6, 3, 1026, 1026)) == (10**6, 8, 512, 512)
    assert model.training and model[0].num_batches_tracked == 0
    with pytest.raises(ValueError, match=r"BatchNorm\(3\) expected"):
        rf.outputsize(model, (1, 4, 8, 8))


def test_outputsize_takes_indices_and_gives_nests():
    model = rf.Parallel(None, nn.Embedding(9, 4), rf.Dense(3, 2))
    assert rf.outputsize(model, torch.zeros(5, dtype=torch.long), (7, 3)) == ((5, 4), (7, 2))


@pytest.mark.parametrize("init", [lambda w: w[0].zero_().sum().item() or None, lambda w: w * 0.1])
def test_an_init_that_leaves_weights_unset_is_refused(init):
    with pytest.raises(ValueError, match="set every weight"):
        rf.Dense(2, 2, init=init)


def test_dense_sees_a_pruned_or_parametrised_weight():
    x = torch.randn(4, 3)
    for change in (partial(prune.l1_unstructured, amount=0.5), parametrizations.orthogonal):
        change(dense := rf.Dense(3, 3), "weight")
        assert_close(dense(x), x @ dense.weight.T)
