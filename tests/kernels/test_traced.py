"""Kernels in compiled and traced graphs: each derivative is right or refused."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from refluent import simt
from refluent.compiler.errors import DerivativeError


@simt.jit
def wave(x, weight, y):
    i = simt.grid(1)
    y[i] = math.sin(x[i] * weight[i])


@simt.jit
def wave_in_place(x, weight):
    i = simt.grid(1)
    x[i] = math.sin(x[i] * weight[i])


def waved(x, weight):
    y = torch.empty_like(x)
    wave.forall(len(x))(x, weight, y)
    return y


def overwriting_an_input(x, weight):
    wave_in_place.forall(len(x))(x, weight)
    return x * 2


def overwriting_what_was_read(x, weight):
    y = waved(x, weight)
    wave.forall(len(x))(y, weight, x)
    return x * 2


def compiled_gradients(function, x, weight):
    torch.compiler.reset()
    result = torch.compile(function, fullgraph=True)(x * 1, weight)
    return torch.autograd.grad(result.sum(), (x, weight))


def test_a_compiled_graph_that_overwrites_its_input(device):
    x, weight = (torch.randn(8, device=device, requires_grad=True) for _ in range(2))
    expected = torch.autograd.grad(2 * (x * weight).sin().sum(), (x, weight))
    torch.testing.assert_close(compiled_gradients(overwriting_an_input, x, weight), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compiled_gradients(overwriting_what_was_read, x, weight)


def tangent(function, x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, weight), weight)).tangent


def curvature(function, x, weight):
    (slope,) = torch.autograd.grad(function(x, weight).sum(), x, create_graph=True)
    return torch.autograd.grad((slope * x).sum(), x)


def in_the_weight(function, x, weight):
    return torch.autograd.grad(function(x, weight.requires_grad_()).sum(), weight)


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (tangent, "no forward mode"),
        (curvature, "no second derivative"),
        (in_the_weight, "only for what required one"),
    ],
)
def test_derivatives_that_a_traced_graph_lacks(derivative, message):
    x, weight = torch.randn(8, requires_grad=True), torch.randn(8)
    with pytest.raises(DerivativeError, match=f"kernel wave .*{message}"):
        derivative(make_fx(waved)(x, weight), x, weight)


def test_linearize_does_not_leave_the_launch_out():
    with pytest.raises(DerivativeError, match="cannot record kernel wave"):
        torch.func.linearize(lambda x: waved(x, x), torch.randn(8))
