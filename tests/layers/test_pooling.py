import random
import warnings

import numpy as np
import pytest
import torch
from support.convolutions import padding_pairs, spans
from torch.testing import assert_close

import refluent as rf


def with_numpy(reduce, fill, x, options):
    """Pools with NumPy's sliding windows; `fill` is NaN for padding that does not count."""
    rank = len(options["kernel_size"])
    pairs = [(0, 0), (0, 0), *padding_pairs(options)]
    padded = np.pad(x.cpu().double().numpy(), pairs, constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans(options), range(2, 2 + rank))
    steps = [slice(None, None, step) for step in (*options["stride"], *options["dilation"])]
    with warnings.catch_warnings(action="error"):
        return torch.tensor(reduce(windows[(..., *steps)], tuple(range(-rank, 0))))


def random_case(rng, device, dilated):
    rank = rng.randint(1, 4)
    options = {
        "kernel_size": [rng.randint(1, 3) for _ in range(rank)],
        "stride": [rng.randint(1, 3) for _ in range(rank)],
        "dilation": [rng.randint(1, 2) if dilated else 1 for _ in range(rank)],
    }
    pairs = [(rng.randrange(span), rng.randrange(span)) for span in spans(options)]
    options["padding"] = rng.choice(["same", "valid", pairs, [before for before, _ in pairs]])
    axes = zip(spans(options), padding_pairs(options), strict=True)
    sizes = [max(1, span - sum(pair)) + rng.randint(0, 3) for span, pair in axes]
    return options, torch.randn(2, 2, *sizes, device=device) - 3


def test_max_pooling_agrees_with_numpy(device):
    rng = random.Random(0)
    for _ in range(150):
        options, x = random_case(rng, device, dilated=True)
        pool = rf.MaxPool(**options)
        expected = with_numpy(np.max, -np.inf, x, options)
        assert_close(pool(x).cpu().double(), expected, msg=str(pool))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count_include_pad", [True, False])
def test_mean_pooling_agrees_with_numpy(count_include_pad, dtype, device):
    rng = random.Random(1)
    for _ in range(60):
        options, x = random_case(rng, device, dilated=False)
        expected = with_numpy(np.nanmean, 0 if count_include_pad else np.nan, x.to(dtype), options)
        del options["dilation"]
        pool = rf.MeanPool(**options, count_include_pad=count_include_pad)
        assert_close(pool(x.to(dtype)).cpu(), expected.to(dtype), msg=str(pool))


@pytest.mark.parametrize("pool_type", [rf.MaxPool, rf.MeanPool])
@pytest.mark.parametrize("rank", [2, 4])
def test_gradients_agree_with_finite_differences(pool_type, rank):
    x = torch.randn(1, 1, *[3] * rank, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(pool_type((2,) * rank, padding="same"), x)


def test_integers_keep_their_values():
    x = torch.tensor([[-(2**60) - 1, -7, -5]])
    assert rf.MaxPool((2,), padding="same")(x).tolist() == [[-(2**60) - 1, -5]]


def test_global_pooling_keeps_its_axes():
    x = torch.randn(2, 3, 4, 5, 2)
    assert_close(rf.GlobalMeanPool()(x), torch.nn.AdaptiveAvgPool3d(1)(x))
    assert_close(rf.GlobalMaxPool()(x), torch.nn.AdaptiveMaxPool3d(1)(x))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"MaxPool .*ambiguous"):
        rf.MaxPool(2)
    with pytest.raises(ValueError, match="padding smaller than its window"):
        rf.MeanPool((2,), padding=2)
    with pytest.raises(ValueError, match=r"MaxPool\(\(2, 2\)\).*at least \(2, 2\).*\(1, 1, 1, 4\)"):
        rf.MaxPool((2, 2))(torch.ones(1, 1, 1, 4))
    with pytest.raises(ValueError, match=r"GlobalMeanPool.*\(2, 3\)"):
        rf.GlobalMeanPool()(torch.ones(2, 3))


def test_a_dilated_window_of_padding_alone_sends_no_gradient(device):
    x = torch.randn(2, 3, 1, 1, device=device, requires_grad=True)
    y = rf.MaxPool((2, 2), stride=1, padding=1, dilation=2)(x)
    assert y.isneginf().all() and not torch.autograd.grad(y.sum(), x)[0].any()


@pytest.mark.parametrize("layer", [rf.MeanPool((2,)), rf.GlobalMeanPool()])
def test_a_mean_of_integers_is_refused(layer):
    with pytest.raises(TypeError, match="float"):
        layer(torch.ones(1, 1, 4, dtype=torch.int64))
