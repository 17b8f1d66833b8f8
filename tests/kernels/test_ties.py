"""Smooth functions that are written in pieces have their true derivatives where the pieces meet."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.kernels import check_derivatives, elementwise

from refluent import simt

exp, log1p = math.exp, math.log1p


def softplus_of_first(a, b):
    return F.softplus(a) + b


SPELLINGS = {
    "logaddexp": (lambda a, b: max(a, b) + log1p(exp(-abs(a - b))), torch.logaddexp),
    "the other difference": (lambda a, b: max(a, b) + log1p(exp(-abs(b - a))), torch.logaddexp),
    "by the minimum": (lambda a, b: max(a, b) + log1p(exp(min(a, b) - max(a, b))), torch.logaddexp),
    "by a branch": (lambda a, b: (a if a > b else b) + log1p(exp(-abs(a - b))), torch.logaddexp),
    "by a weak test": (
        lambda a, b: (a if a >= b else b) + log1p(exp(-abs(a - b))),
        torch.logaddexp,
    ),
    "by NumPy": (lambda a, b: np.maximum(a, b) + log1p(exp(-np.abs(a - b))), torch.logaddexp),
    "both by NumPy": (lambda a, b: np.maximum(a, b) * np.minimum(a, b), torch.mul),
    "soft minimum": (
        lambda a, b: min(a, b) - log1p(exp(-math.fabs(a - b))),
        lambda a, b: -torch.logaddexp(-a, -b),
    ),
    "sorted": (lambda a, b: min(a, b) * max(a, b), torch.mul),
    "softplus": (lambda a, b: max(a, 0) + log1p(exp(-abs(a))) + b, softplus_of_first),
    "zero first": (lambda a, b: max(0.0, a) + log1p(exp(-abs(a))) + b, softplus_of_first),
    "negated": (lambda a, b: a + max(-a, 0) + log1p(exp(-abs(a))) + b, softplus_of_first),
    "two halves": (lambda a, b: (max(0.0, a) + min(0.0, a)) * b, torch.mul),
    "shifted": (
        lambda a, b: max(a, 0.5) + log1p(exp(-abs(a - 0.5))) + b,
        lambda a, b: F.softplus(a - 0.5) + 0.5 + b,
    ),
    "a temperature of either sign": (
        lambda a, b: max(a, 0) + log1p(exp(-abs((b + 1) * a))) / abs(b + 1),
        lambda a, b: F.softplus((b + 1).abs() * a) / (b + 1).abs(),
    ),
    "cross-entropy": (
        lambda a, b: max(a, 0) - a * b + log1p(exp(-abs(a))),
        lambda a, b: F.softplus(a) - a * b,
    ),
}

# These have no second derivative where their pieces meet.
ONCE_SMOOTH = {
    "ELU": (lambda a, b: max(0.0, a) + min(0.0, exp(a) - 1) + b, lambda a, b: F.elu(a) + b),
    "ELU, bounds last": (
        lambda a, b: max(a, 0.0) + min(math.expm1(a), 0.0) + b,
        lambda a, b: F.elu(a) + b,
    ),
    "ELU plus one": (lambda a, b: max(a, 0) + min(1, exp(a)) + b, lambda a, b: F.elu(a) + 1 + b),
    "CELU": (
        lambda a, b: max(0, a) + min(0, 0.5 * (exp(a / 0.5) - 1)) + b,
        lambda a, b: F.celu(a, 0.5) + b,
    ),
    "CELU of a learnt width": (
        lambda a, b: max(0, a) + min(0, (b + 2) * (exp(a / (b + 2)) - 1)),
        lambda a, b: torch.where(a > 0, a, (b + 2) * torch.expm1(a / (b + 2))),
    ),
    "SELU of a learnt scale": (
        lambda a, b: max(0, (b + 2) * a) + min(0, (b + 2) * (exp(a) - 1)),
        lambda a, b: (b + 2) * F.elu(a),
    ),
    "halves of a product of either sign": (
        lambda a, b: max(0, (b + 1) * a) + min(0, (2 * b + 2) * a) / 2,
        lambda a, b: (b + 1) * a,
    ),
    "a logarithm above one": (
        lambda a, b: min(1, a + 2.5) + max(0, math.log(a + 2.5)) + b,
        lambda a, b: torch.where(a < -1.5, a + 2.5, 1 + (a + 2.5).log()) + b,
    ),
}


def points():
    return torch.cartesian_prod(*[torch.tensor([-1.5, -0.0, 0.0, 0.5]).double()] * 2).T.contiguous()


@pytest.mark.parametrize("name", SPELLINGS | ONCE_SMOOTH)
def test_a_function_in_pieces(name, device):
    function, reference = (SPELLINGS | ONCE_SMOOTH)[name]
    run = elementwise(function)
    check_derivatives(run, reference, *points(), device=device, smooth=name in SPELLINGS)


def test_a_gradient_within_a_kernel(device):
    slope = simt.grad(simt.jit(SPELLINGS["logaddexp"][0]))
    a, b = points().to(device)
    torch.testing.assert_close(elementwise(lambda a, b: slope(a, b))(a, b), (a - b).sigmoid())


def test_a_lone_kink_has_the_slope_that_it_has_in_pytorch(device):
    x, y = (torch.zeros(2, device=device, requires_grad=True) for _ in "xy")
    elementwise(lambda x, y: abs(x) + max(y + 1, 1))(x, y).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([0, 0], [1, 1])


def test_a_weight_of_zero_makes_a_lone_kink(device):
    x, w = torch.tensor([[2.0, -2.0], [0.0, 0.0]], device=device)
    w.requires_grad_()
    elementwise(lambda x, w: max(x, 0) + abs(w * x))(x, w).sum().backward()
    assert w.grad.tolist() == [0, 0]


def test_rectifiers_that_share_a_factor_have_the_slopes_that_they_have_in_pytorch(device):
    def plain(x, w):
        return (w * x).relu() + ((-1 - w) * x).relu()

    run = elementwise(lambda x, w: max(0, w * x) + max(0, (-1 - w) * x))
    check_derivatives(run, plain, *points(), device=device, smooth=False)


def test_a_choice_in_a_branch_that_has_ended_is_no_guide(device):
    def gated(x, w):
        y = 0.0
        if w > 0.25:
            y = np.maximum(exp(w) * x, 0.0) / exp(w)
        elif w < -1:
            y = max(x, 0)
        else:
            y = (x + abs(x)) / 2
        return y + log1p(exp(-abs(x)))

    run = elementwise(gated)
    check_derivatives(run, lambda x, w: F.softplus(x) + 0 * w, *points(), device=device)


def test_a_factor_may_be_loaded_after_the_choice_that_follows_it(device):
    @simt.jit
    def halved(x, w, y):
        i = simt.grid(1)
        size = abs(x[i]) / 2
        product = w[i] * x[i]
        y[i] = (product if product > 0 else 0.0) - abs(w[i]) * size

    x, y = torch.zeros(2, device=device, requires_grad=True), torch.empty(2, device=device)
    halved[1, 2](x, torch.tensor([2.0, -2.0], device=device), y)
    y.sum().backward()
    assert x.grad.tolist() == [1, -1]


def test_pieces_of_a_product_agree_when_either_factor_is_zero(device):
    def gated(x, w):
        return max(x * w, 0) + log1p(exp(-abs(x * w))) + max(x, 0) ** 2

    def plain(x, w):
        return F.softplus(x * w) + x.relu() ** 2

    check_derivatives(elementwise(gated), plain, *points(), device=device, smooth=False)


def by_a_branch(z, b):
    return ((abs(b) * z if abs(b) * z > 0 else 0.0) + log1p(exp(-abs(z * b)))) / abs(b)


def by_a_later_branch(z, b):
    total = log1p(exp(-abs(z) * math.sqrt(b * b)))
    if -abs(b) * z < 0:
        total += abs(b) * z
    return total / abs(b)


PRODUCTS = {
    "two products": lambda z, b: (max(0, abs(b) * z) + log1p(exp(-abs(z * b)))) / abs(b),
    "two, bound last": lambda z, b: (max(abs(b) * z, 0) + log1p(exp(-abs(z * b)))) / abs(b),
    "two, by NumPy": lambda z, b: (np.maximum(abs(b) * z, 0.0) + log1p(exp(-abs(z * b)))) / abs(b),
    "a bare factor": lambda z, b: (max(0, abs(b) * z) + log1p(exp(-abs(z) * abs(b)))) / abs(b),
    "by a branch": by_a_branch,
    "by a later branch": by_a_later_branch,
    "bound last": lambda z, beta: max(z, 0) + log1p(exp(-abs(beta * z))) / abs(beta),
    "bound first": lambda z, beta: max(0, z) + log1p(exp(-abs(beta * z))) / abs(beta),
    "by the minimum": lambda z, beta: z - min(0, z) + log1p(exp(-abs(z * beta))) / abs(beta),
    "commuted": lambda z, b: (max(0, abs(b) * z) + log1p(exp(-abs(z * abs(b))))) / abs(b),
}
OTHER_CHOICES = {
    "none": (lambda x, w: x, lambda x, w: x),
    "the first factor": (lambda x, w: max(x, 0) ** 2, lambda x, w: x.relu() ** 2),
    "the other side": (lambda x, w: min(0, x) ** 2, lambda x, w: (-x).relu() ** 2),
    "both factors": (
        lambda x, w: min(x, 0) ** 2 + max(0, w) ** 2,
        lambda x, w: (-x).relu() ** 2 + w.relu() ** 2,
    ),
}


@pytest.mark.parametrize("other", OTHER_CHOICES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_pieces_of_a_scaled_product_beside_choices_about_its_factors(name, other, device):
    softplus, (choice, plain_choice) = simt.jit(PRODUCTS[name]), OTHER_CHOICES[other]
    choice = simt.jit(choice)

    def plain(x, w, beta):
        return F.softplus(beta.abs() * x * w) / beta.abs() + plain_choice(x, w)

    run = elementwise(lambda x, w, beta: softplus(x * w, beta) + choice(x, w))
    beta = torch.tensor([-2.0, 0.5]).double().repeat_interleave(16)
    check_derivatives(run, plain, *points().repeat(1, 2), beta, device=device, smooth=False)
