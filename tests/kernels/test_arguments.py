"""The kinds of value that a launch takes, and Numba's helpers for making them."""

import enum

import numpy as np
import pytest
import torch

from refluent import simt
from refluent.compiler.errors import LaunchError


@simt.jit
def square(x, y):
    i = simt.grid(1)
    y[i] = x[i] * x[i]


def test_keyword_only_parameters(device):
    @simt.jit
    def affine(x, *, scale=2.0, shift):
        x[simt.grid(1)] = x[simt.grid(1)] * scale + shift

    x = torch.ones(2, device=device)
    affine.forall(2)(x, shift=1.0)
    affine.forall(2)(x, shift=0.5, scale=10.0)
    assert x.tolist() == [30.5, 30.5]
    with pytest.raises(LaunchError, match="called wrongly"):
        affine.forall(2)(x, 1.0, 1.0)


def test_complex_numbers_and_enums(device):
    class Part(enum.Enum):
        REAL = "real"
        IMAGINARY = "imaginary"

    @simt.jit
    def part_of_square(z, part, y):
        y[0] = (z * z).real if part == Part.REAL else (z * z).imag

    y = torch.zeros(2, device=device)
    part_of_square[1, 1](2 + 3j, Part.REAL, y[:1])
    part_of_square[1, 1](np.complex64(2 + 3j), Part.IMAGINARY, y[1:])
    assert y.tolist() == [-5, 12]


def test_a_numpy_array_that_changes_before_backward():
    @simt.jit
    def times(x, factors, y):
        y[simt.grid(1)] = x[simt.grid(1)] * factors[simt.grid(1)]

    x, factors, y = torch.ones(3, requires_grad=True), np.float32([1, 2, 3]), torch.zeros(3)
    times.forall(3)(x, factors, y)
    factors[:] = 0
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_explicit_derivatives_of_a_sum_in_half_precision(device, mode):
    @simt.jit
    def total(x, y):
        simt.atomic.add(y, 0, x[simt.grid(1)])

    x, y = (torch.ones(n, dtype=torch.bfloat16, device=device) for n in (1023, 1))
    dx, dy = torch.zeros_like(x), torch.ones_like(y)
    getattr(total, mode).forall(1023)(simt.Duplicated(x, dx), simt.Duplicated(y, dy))
    assert y.item() == 1024 and dy.item() == 1
    assert dx.tolist() == [mode == "vjp"] * 1023


def test_device_arrays_follow_numpy():
    expected = np.empty((2, 3), order="F")
    array = simt.device_array((2, 3), float, order="F")
    assert (array.dtype, array.strides) == (expected.dtype, expected.strides)
    assert (array.T.shape, array.T.strides) == (expected.T.shape, expected.T.strides)
    array[0, 0] = 0.1
    assert array[0, 0] == 0.1


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x: square.vjp(x, x), r"square\.vjp\.forall"),
        (lambda x: square.forall(x)(x, x), r"x\.numel\(\)"),
        (lambda x: square.forall(x.size)(x, x), r"x\.numel\(\)"),
        (lambda x: square.forall(4)([1.0] * 4, x), r"torch\.tensor"),
        (lambda x: square.forall(4)(simt.Duplicated(x, x), x), r"kernel\.vjp"),
    ],
)
def test_a_slip_is_answered_with_the_right_form(launch, message):
    with pytest.raises(LaunchError, match=message):
        launch(torch.ones(4))


def test_a_kernel_written_as_a_method():
    class Layer:
        @simt.jit
        def clear(self, x):
            x[0] = 0

    with pytest.raises(LaunchError, match="gets no self"):
        Layer().clear[1, 1](torch.ones(1))
