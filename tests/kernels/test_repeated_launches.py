"""A launch that is like an earlier one takes a short way, and must notice all that differs."""

import pytest
import torch

from refluent import simt


@simt.jit
def weigh(x, table, shift, y):
    i = simt.grid(1)
    if i < y.size:
        y[i] = table[(i + shift) % table.size] * x[i] ** 2


def run(x, table, shift, y=None):
    y = torch.empty_like(x) if y is None else y
    weigh[-(-len(x) // 32), 32](x, table, shift, y)
    return y


def reference(x, table, shift):
    return table[(torch.arange(len(x), device=x.device) + shift) % len(table)] * x**2


def inputs(device, n=4000):
    return [torch.randn(k, dtype=torch.float64, device=device, requires_grad=True) for k in (n, 5)]


def test_each_launch_keeps_its_own_numbers_and_tensors_until_backward(device):
    calls = [(*inputs(device), shift) for shift in (0, 3, 1)]
    results = [run(*call) for call in calls]
    for y, (x, table, shift) in zip(results, calls, strict=True):
        seed = torch.randn(2 * len(x), dtype=x.dtype, device=device)[::2]
        for keep in (False, True):
            found = torch.autograd.grad(y, (x, table), seed, retain_graph=True, create_graph=keep)
            expected = torch.autograd.grad(reference(x, table, shift), (x, table), seed)
            torch.testing.assert_close(found, expected)


def test_what_requires_grad_may_change(device):
    x, table = inputs(device)
    for wants in [(True, True), (False, True), (True, False), (False, False), (True, True)]:
        given = [t.requires_grad_(w) for t, w in zip((x, table), wants, strict=True)]
        y, wanted = run(*given, 2), [t for t in given if t.requires_grad]
        assert y.requires_grad == any(wants)
        if wanted:
            expected = torch.autograd.grad(reference(x, table, 2).sum(), wanted)
            torch.testing.assert_close(torch.autograd.grad(y.sum(), wanted), expected)


def test_an_output_may_become_a_view_an_input_or_a_leaf(device):
    x, table = inputs(device, 40)
    run(x, table, 1)
    whole = x.new_zeros(2, 40)
    run(x, table, 1, whole[1])
    twice = x.clone()
    run(twice, table, 1, twice)
    expected = torch.autograd.grad(reference(x, table, 1).sum(), (x, table))
    for y in (whole, twice):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, table)), expected)
    with pytest.raises(Exception, match="a leaf that requires grad"):
        run(x, table, 1, torch.zeros_like(x, requires_grad=True))


def test_an_input_that_a_later_launch_overwrites_is_kept(device):
    x, table = inputs(device, 40)
    x = x.detach()
    (expected,) = torch.autograd.grad(reference(x, table, 0).sum(), table)
    y = run(x, table, 0)
    with torch.no_grad():
        run(torch.ones_like(x), table, 0, x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), table)[0], expected)
