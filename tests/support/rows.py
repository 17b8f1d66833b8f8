"""Runs a function of small arrays in a kernel, with a thread for each row of its arguments."""

import numpy as np
import torch

from refluent import simt


def in_a_kernel(function, shape, **options):
    @simt.jit(**options)
    def unary(a, y):
        i = simt.grid(1)
        y[i] = function(a[i])

    @simt.jit(**options)
    def binary(a, b, y):
        i = simt.grid(1)
        y[i] = function(a[i], b[i])

    def run(*inputs):
        y = inputs[0].new_empty(len(inputs[0]), *shape)
        (unary, binary)[len(inputs) - 1].forall(len(y))(*(x.clone() for x in inputs), y)
        return y

    return run


def as_python(function, *inputs):
    rows = zip(*(x.detach().cpu().numpy().copy() for x in inputs), strict=True)
    return torch.as_tensor(np.array([function(*row) for row in rows])).to(inputs[0])


def check_by_differences(run, *inputs, order=1, tolerance=1e-6):
    """Each order of derivative along one direction, against differences of the order before."""
    directions = [torch.randn_like(x) for x in inputs]
    weights = torch.randn_like(run(*inputs))

    def derivative(k, step):
        moved = [
            (x + step * v).detach().requires_grad_()
            for x, v in zip(inputs, directions, strict=True)
        ]
        value = (run(*moved) * weights).real.sum()
        for left in reversed(range(k)):
            found = torch.autograd.grad(value, moved, create_graph=left > 0, materialize_grads=True)
            value = sum((g.conj() * v).real.sum() for g, v in zip(found, directions, strict=True))
        return value.detach()

    for k in range(order):
        expected = (derivative(k, 1e-6) - derivative(k, -1e-6)) / 2e-6
        torch.testing.assert_close(derivative(k + 1, 0), expected, rtol=tolerance, atol=tolerance)


def check_rows(function, *inputs, reference=None, order=1, device="cpu"):
    inputs = [x.to(device) for x in inputs]
    expected = as_python(reference or function, *inputs)
    run = in_a_kernel(function, expected.shape[1:])
    torch.testing.assert_close(run(*inputs), expected, rtol=1e-10, atol=1e-10, equal_nan=True)
    check_by_differences(run, *inputs, order=order)
    return run
