"""Threads that each have several elements of one axis, and threads that only nearly do."""

import math

import pytest
import torch
from support.kernels import check_derivatives, doubles, writing

from refluent import simt


@pytest.mark.parametrize("step", [2, 3, 4])
def test_interleaved_elements(device, summing, step):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        if i < y.size // 2:
            a, b, c = x[step * i], x[step * i + 1], x[step * i + 2]
            y[2 * i], y[2 * i + 1] = a * math.sin(b), b * c

    def reference(x):
        a, b, c = x.unfold(0, 3, step)[:41].T
        return torch.stack([a * b.sin(), b * c], 1)

    check_derivatives(writing(kernel[3, 16], (82,)), reference, doubles(170), device=device)


@pytest.mark.parametrize("beyond", [0, 1])
def test_parts_of_a_row(device, summing, beyond):
    @simt.jit
    def gated(x, n, y):
        row, j = simt.grid(2)
        if row < y.shape[0] and j < n + beyond:
            y[row, j] = x[row, j] * math.tanh(x[row, n + j]) + x[row, 2 * n + j] ** 2

    def run(x):
        y = x.new_zeros(5, 13 + beyond)
        gated[(2, 2), (4, 8)](x, 13, y)
        return y

    def reference(x):
        a, b, c = x.unfold(1, 13 + beyond, 13).unbind(1)
        return a * b.tanh() + c**2

    check_derivatives(run, reference, doubles(5, 41), device=device)


def test_halves_turned_in_place(device, summing):
    @simt.jit
    def turn(angles, x):
        i, half = simt.grid(1), angles.size
        if i < x.shape[0]:
            for k in range(half):
                a, b, cos, sin = x[i, k], x[i, half + k], math.cos(angles[k]), math.sin(angles[k])
                x[i, k], x[i, half + k] = a * cos - b * sin, a * sin + b * cos

    def run(angles, x):
        turn[2, 8](angles, x)
        return x

    def reference(angles, x):
        a, b, rest = x.split(len(angles), 1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], 1)

    check_derivatives(run, reference, doubles(35), doubles(11, 73), device=device)


def test_an_element_beside_a_line_that_a_loop_walks(device, summing):
    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        if i < y.size:
            state = x[i, x.shape[1] - 1]
            for k in range(x.shape[1] - 1):
                state = math.sin(state + x[i, k])
            y[i] = state

    def reference(x):
        state = x[:, -1]
        for column in x.T[:-1]:
            state = (state + column).sin()
        return state

    check_derivatives(writing(kernel[2, 8], (11,)), reference, doubles(11, 37), device=device)
