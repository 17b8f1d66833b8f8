"""A launch that is like an earlier one takes a short way, and must notice all that differs."""

import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._mode_utils import no_dispatch

import refluent as rf
from refluent import backends, simt
from refluent.compiler.dtypes import F32, F64
from refluent.runtime.replay import Replayed
from refluent.simt.auxiliary import adding_up, zeroing
from refluent.simt.differentiation import Differentiation
from refluent.simt.planner import Planner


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


@simt.jit
def scale(x, by, y):
    i = simt.grid(1)
    if i < y.size:
        y[i] = x[i] * by


@simt.jit
def power(x, n, y):
    i = simt.grid(1)
    total = 1.0
    for _ in range(n):
        total = math.sin(total * x[i])
    y[i] = total


def scaled(x, by=2.0, y=None):
    y = torch.empty_like(x, memory_format=torch.contiguous_format) if y is None else y
    scale[1, 32](x, by, y)
    return y


def warm(device):
    x = torch.randn(8, dtype=torch.float64, device=device, requires_grad=True)
    for _ in range(2):
        torch.autograd.grad(scaled(x), x, torch.ones_like(x))
    return x


def test_a_warm_launch_and_its_gradient_plan_nothing(device):
    x = warm(device)
    with (
        mock.patch.object(Planner, "plan", side_effect=AssertionError),
        mock.patch.object(Replayed, "__call__", side_effect=AssertionError),
    ):
        (gradient,) = torch.autograd.grad(scaled(x, 3.0), x, x.detach().clone())
    torch.testing.assert_close(gradient, 3 * x)


def test_the_expanded_cotangent_of_a_sum_is_replayed_too(device):
    x = warm(device)
    for _ in range(2):
        torch.autograd.grad(scaled(x).sum(), x)
    with mock.patch.object(Replayed, "__call__", side_effect=AssertionError):
        (gradient,) = torch.autograd.grad(5 * scaled(x, 3.0).sum(), x)
    assert gradient.tolist() == [15.0] * 8
    for seed in (x.detach(), torch.randn(16).to(x)[::2], x.detach()[:1].expand(8)) * 2:
        torch.testing.assert_close(torch.autograd.grad(scaled(x), x, seed)[0], 2 * seed)


def test_a_permuted_cotangent_does_not_permute_the_gradient(device):
    @simt.jit
    def triple(x, y):
        i, j = simt.grid(2)
        y[i, j] = 3 * x[i, j]

    x, seed = torch.ones(2, 3, device=device, requires_grad=True), torch.randn(3, 2, device=device)
    for _ in range(3):
        y = torch.empty_like(x)
        triple.forall(x.shape)(x, y)
        torch.testing.assert_close(torch.autograd.grad(y, x, seed.T)[0], 3 * seed.T)


def test_a_number_may_change_its_type_and_range(device):
    x = warm(device)
    numbers = 2, -2, 2**31, 2**40, 2**63 + 2**20, True, 0.5, np.float32(3), np.int64(-4), 2
    for by in numbers * 2:
        torch.testing.assert_close(scaled(x, by), x * float(by))
    for by, error in ((2**64, "`by` is an integer beyond 64 bits"), ((1.0, 2.0), "tuple")):
        with pytest.raises(rf.RefluentError, match=error):
            scaled(x, by)
    with pytest.raises(rf.LaunchError, match="called wrongly"):
        scale[1, 32](x, 2.0)


def test_a_tensor_may_change_its_shape_strides_and_type(device):
    warm(device)
    whole = torch.randn(20, dtype=torch.float64, device=device, requires_grad=True)
    for x in [whole[:8], whole[:9], whole[:16:2], whole[:1].expand(8), whole[:8].float()] * 2:
        y = scaled(x)
        torch.testing.assert_close(y, 2 * x)
        torch.testing.assert_close(torch.autograd.grad(y, x, y)[0], 4 * x)
    with pytest.raises(rf.LaunchError, match="not in its memory"):
        scaled(torch._neg_view(whole[:8]))


def test_arguments_may_come_to_overlap(device):
    warm(device)
    whole = torch.randn(16, dtype=torch.float64, device=device, requires_grad=True).clone()
    scaled(whole[:8], y=whole[8:])
    with pytest.raises(rf.DerivativeError, match="partly overlaps"):
        scaled(whole[:8], y=whole[7:15])


def test_one_tensor_may_come_twice(device):
    x, table = inputs(device, 5)
    for a, b in ((x, table), (x, x), (x, x), (x, table)):
        expected = torch.autograd.grad(reference(a, b, 1).sum(), (a, b))
        torch.testing.assert_close(torch.autograd.grad(run(a, b, 1).sum(), (a, b)), expected)


def test_pytorch_may_change_its_mode(device):
    x = warm(device)
    with torch.no_grad():
        assert not scaled(x).requires_grad
    assert scaled(x).requires_grad
    ones = torch.ones_like(x)
    with forward_ad.dual_level():
        dual = scaled(forward_ad.make_dual(x, ones), y=torch.empty_like(ones))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, 2 * ones)
    for early in (False, True):
        traced = make_fx(lambda x: scaled(x), pre_dispatch=early)(x)
        torch.testing.assert_close(traced(ones * 3), 6 * ones)
    with torch.profiler.profile() as profile:
        scaled(x).backward(ones)
    assert sum(event.name.startswith("scale") for event in profile.events()) >= 2


def test_a_global_may_change(device):
    factor = 2.0

    @simt.jit
    def times(x):
        x[simt.grid(1)] *= factor

    x = torch.ones(4, device=device)
    for factor in (2.0, 2.0, 2.0, 5.0):  # noqa: B007
        times[1, 4](x)
    assert x.tolist() == [40.0] * 4


def test_tapes_follow_the_number_that_sizes_them(device):
    x = torch.rand(32, dtype=torch.float64, device=device, requires_grad=True)
    for n in (3, 3, 9, 0, 3, 9):
        y, expected = torch.empty_like(x), x * 0 + 1
        power[1, 32](x, n, y)
        for _ in range(n):
            expected = (expected * x).sin()
        seed = torch.randn_like(x)
        torch.testing.assert_close(*(torch.autograd.grad(z, x, seed) for z in (y, expected)))


def test_the_same_cotangent_is_left_as_it_was(device):
    x = warm(device)
    for _ in range(3):
        y, seed = 3 * x, torch.ones_like(x)
        scale[1, 4](x, 2.0, y)
        (gradient,) = torch.autograd.grad(y, x, seed)
        assert gradient.tolist() == [2.0] * 4 + [3.0] * 4
        assert seed.tolist() == [1.0] * 8


def test_an_input_whose_data_was_replaced_is_refused(device):
    x, table = inputs(device, 40)
    run(x, table, 0).sum().backward()
    y = run(x, table, 0)
    table.data = table.data[:2].clone()
    with pytest.raises(rf.DerivativeError, match=r"read `table` with shape \(5,\)"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [F32, F64], ids=repr)
@pytest.mark.parametrize(("size", "count"), [(0, 8), (1, 1024), (13, 8), (2049, 64)])
@pytest.mark.parametrize("onto", [False, True])
def test_chores_zero_and_add_up_no_more_than_they_should(device, dtype, size, count, onto):
    backend, pitch = backends.device_for(device), size + 3
    zeros, totals = torch.ones(2, pitch, dtype=getattr(torch, dtype.value), device=device)
    copies = torch.randint(-9, 9, (count, pitch)).to(zeros)
    zeroing(backend, dtype, size)(zeros)
    adding_up(backend, dtype, (count, pitch), size, onto)(copies, totals)
    assert zeros.tolist() == [0] * size + [1] * 3
    assert totals.tolist() == (copies.sum(0) + onto).tolist()[:size] + [1] * 3


def test_a_launch_that_has_run_can_be_pickled(device):
    x = warm(device)
    y = torch.empty_like(x)
    pickle.loads(pickle.dumps(scale[1, 32]))(x, 2.0, y)
    torch.testing.assert_close(y, 2 * x)


def test_a_cotangent_may_be_sparse(device):
    x = warm(device)
    chosen = scaled(x).gather(0, torch.tensor([1, 1, 6], device=device), sparse_grad=True)
    assert torch.autograd.grad(chosen.sum(), x)[0].tolist() == [0, 4, 0, 0, 0, 0, 2, 0]


def test_nothing_is_recorded_where_the_recorder_would_see_nothing(device):
    layer, vendor = rf.GRU(3, 7, device=device), torch.nn.GRU(3, 7, device=device)
    vendor.load_state_dict(layer.state_dict())
    with no_dispatch():
        for shift in range(5):
            x, table = inputs(device, 57)
            found = torch.autograd.grad(run(x, table, shift), x, x)
            torch.testing.assert_close(found, torch.autograd.grad(reference(x, table, shift), x, x))
            xs = torch.randn(4, 2, 3, device=device)
            torch.testing.assert_close(layer(xs), vendor(xs), atol=2e-3, rtol=0)


@pytest.mark.parametrize("way", ["vjp", "jvp", "compiled"])
def test_other_ways_to_a_derivative_are_replayed_too(way, device):
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    with mock.patch.object(
        Differentiation, "derive", autospec=True, side_effect=Differentiation.derive
    ) as derive:
        for shift in (1, 2, 3, 4, 5, 6):
            x, table = inputs(device, 58)
            table, dx, dy = table.detach(), torch.randn_like(x), torch.randn_like(x)
            slopes = 2 * x.detach() * reference(torch.ones_like(dx), table, shift)
            expected = {"vjp": dx + slopes * dy, "jvp": slopes * dx, "compiled": slopes * dy}[way]
            if way == "compiled":
                (found,) = torch.autograd.grad(compiled(x, table, shift), x, dy)
            else:
                pairs = simt.Duplicated(x.detach(), dx), simt.Duplicated(torch.empty_like(dy), dy)
                getattr(weigh, way)[2, 32](pairs[0], table, shift, pairs[1])
                found = dx if way == "vjp" else dy
            torch.testing.assert_close(found, expected)
    assert derive.call_count <= 3
