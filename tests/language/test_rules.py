"""A device function's own derivative, and `detach`."""

import math

import pytest
import torch
from support.language import in_kernel

from refluent import simt
from refluent.compiler.errors import CompileError


def gradients(function, *columns, width=1):
    """The gradient of each result, with respect to each column."""
    out = in_kernel(function, columns, width)
    return [
        torch.autograd.grad(y.sum(), columns, retain_graph=True, materialize_grads=True)
        for y in out.T
    ]


@pytest.fixture
def x(device):
    return torch.tensor([-1.3, 0.4, 2.2], dtype=torch.float64, device=device, requires_grad=True)


def test_a_rule_gives_a_step_a_slope(x):
    @simt.jit
    def spike(v, threshold):
        return 1.0 if v > threshold else 0.0

    @spike.derivative
    def surrogate(v, threshold):
        return 1 / (1 + (v - threshold) ** 2), None

    threshold = torch.ones_like(x, requires_grad=True)
    assert in_kernel(spike, [x, threshold], 1).flatten().tolist() == [0, 0, 1]
    ((by_x, by_threshold),) = gradients(spike, x, threshold)
    torch.testing.assert_close(by_x, 1 / (1 + (x - 1) ** 2))
    assert not by_threshold.any()


def test_tuples_have_a_row_of_partials_for_each_result(x):
    @simt.jit
    def split(a, pair):
        return round(a), pair[0] * pair[1]

    split.derivative(lambda a, pair: ((1, None), (2, (a, 3))))
    (first,), (second,) = gradients(lambda v: split(v, (v, 2 * v)), x, width=2)
    torch.testing.assert_close(first, torch.ones_like(x))
    torch.testing.assert_close(second, 2 + x + 6)


def test_a_rule_may_call_its_own_function(x):
    @simt.jit
    def logistic(v):
        return 1 / (1 + math.exp(-simt.detach(v)))

    @logistic.derivative
    def slope(v):
        s = logistic(v)
        return s * (1 - s)

    assert torch.autograd.gradcheck(lambda v: in_kernel(logistic, [v], 1), [x])
    assert torch.autograd.gradgradcheck(lambda v: in_kernel(logistic, [v], 1), [x])


def test_a_rule_added_after_a_launch_is_noticed(x):
    @simt.jit
    def double(v):
        return 2 * v

    assert gradients(double, x)[0][0].tolist() == [2, 2, 2]
    double.derivative(lambda v: 5)
    assert gradients(double, x)[0][0].tolist() == [5, 5, 5]


def test_detach(x):
    ((found,),) = gradients(lambda v: v * simt.detach((v, 1))[0], x)
    torch.testing.assert_close(found, x)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda v, table: 1.0, "gives a float for a tuple of 2"),
        (lambda v, table: (1.0, 1.0), "gives a float for a 1-d array"),
        (lambda v: 1.0, "too many positional arguments"),
        (lambda v, table: (simt.atomic.add(table, 0, v), None), "rule writes to x"),
    ],
)
def test_a_rule_of_the_wrong_shape_is_refused(rule, message):
    @simt.jit
    def scaled(v, table):
        return v * table[0]

    @simt.jit
    def kernel(x):
        x[0] = scaled(x[1], x)

    scaled.derivative(rule)
    with pytest.raises(CompileError, match=message):
        kernel[1, 1](torch.ones(2))
