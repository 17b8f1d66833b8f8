"""Loops that only pick, against the same Python run on float64 tensors under autograd."""

import math

import pytest
import torch

from refluent import simt

ROWS, LENGTH = 5, 12


def nearest(x, w, i):
    least = math.inf
    for j in range(w.shape[0]):
        least = min(least, (x[i, j] - w[j]) ** 2)
    return least


def last_of_the_greatest(x, w, i):
    most, payload = -1.0 * w[0], x[i, 0]
    for j in range(w.shape[0]):
        if x[i, j] >= most:
            most, payload = x[i, j], w[j] * w[j]
    return most * payload


def ties_go_to_the_first_operand(x, w, i):
    early, late = x[i, 0], x[i, 0]
    for j in range(w.shape[0]):
        early, late = max(early, x[i, j]), max(x[i, j], late)
    return early * early + w[0] * late


def nothing_is_picked(x, w, i):
    least = w[i] - 9
    for j in range(w.shape[0]):
        least = min(least, x[i, j])
    return least * least


def first_beyond(x, w, i):
    found, j = w[0], 0
    while j < w.shape[0]:
        j += 2
        if j == i:
            continue
        if x[i, j - 1] > 1:
            found = x[i, j - 1] * w[j - 2]
            break
    return found


def over_two_axes(x, w, i):
    most = -math.inf
    for a in range(x.shape[0]):
        if a != i:
            for b in range(w.shape[0]):
                most = max(most, x[a, b] * w[b] - x[i, b] * x[i, b])
    return most


def least_of_sums(x, w, i):
    least = 1e9
    for a in range(x.shape[0]):
        total = 0.0
        for b in range(w.shape[0]):
            total += (x[a, b] - w[b] * i) ** 2
        least = min(total, least)
    return least


def runner_up(x, w, i):
    first = second = 9.0
    for j in range(w.shape[0]):
        if x[i, j] * w[j] < first:
            first, second = x[i, j] * w[j], first
    return first * second


def picks_from_its_own_past(x, w, i):
    most = w[0]
    for j in range(w.shape[0]):
        most = max(most, 0.5 * most + x[i, j] * w[j])
    return most


def picks_and_sums(x, w, i):
    most, total = w[0], 0.0
    for j in range(w.shape[0]):
        most = max(most, x[i, j])
        total += most * w[j]
    return total


PICKING = (
    nearest,
    last_of_the_greatest,
    ties_go_to_the_first_operand,
    nothing_is_picked,
    first_beyond,
    over_two_axes,
    least_of_sums,
)
DOING_MORE = (runner_up, picks_from_its_own_past, picks_and_sums)


def kernel_of(function):
    @simt.jit
    def kernel(x, w, y):
        i = simt.grid(1)
        y[i] = function(x, w, i)

    return kernel


def derivatives(y, inputs):
    """The values, the gradient of a weighted sum, and the gradient of that gradient's norm."""
    weights = torch.arange(1, ROWS + 1).to(y)
    options = {"create_graph": True, "materialize_grads": True}
    first = torch.autograd.grad(y, inputs, weights, **options)
    second = torch.autograd.grad(sum(x.square().sum() for x in first), inputs, **options)
    return [x.cpu() for x in (y, *first, *second)]


@pytest.mark.parametrize("function", PICKING + DOING_MORE)
def test_derivatives_follow_the_pick_among_many_ties(function, device, summing):
    x, w = torch.randint(3, (ROWS, LENGTH)).double(), torch.randint(1, 4, (LENGTH,)).double()
    inputs = x.requires_grad_(), w.requires_grad_()
    expected = torch.stack([function(x, w, i) for i in range(ROWS)])
    y = torch.empty_like(expected, device=device)
    kernel_of(function).forall(ROWS)(x.to(device), w.to(device), y)
    torch.testing.assert_close(derivatives(y, inputs), derivatives(expected, inputs))


@pytest.mark.parametrize("function", PICKING + DOING_MORE)
def test_only_a_loop_that_does_more_needs_a_tape(function):
    tensors = torch.ones(ROWS, LENGTH), torch.ones(LENGTH), torch.ones(ROWS)
    code = kernel_of(function).compile(*(simt.Duplicated(x, x) for x in tensors), mode="vjp")
    assert ("tape" in code.ir) == (function in DOING_MORE)


def test_a_nan_or_a_pole_that_is_not_picked_leaves_no_trace(device):
    def least_root(x, w, i):
        most = -1.0
        for j in range(w.shape[0]):
            most = max(most, math.sqrt(x[i, j]) * w[j])
        return most

    x = torch.tensor([[0.0, math.nan, 4.0] + [0.0] * 9], device=device, requires_grad=True)
    y = torch.empty(1, device=device)
    kernel_of(least_root).forall(1)(x, torch.ones(LENGTH, device=device), y)
    assert torch.autograd.grad(y, x)[0].tolist() == [[0, 0, 0.25] + [0] * 9]
