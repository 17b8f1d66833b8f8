"""Rewrites that only GPUs get, each of which must leave every result as it was."""

import math

import pytest
import torch
from support.gpu_toolchains import installed_target

from refluent import simt

EDGES = [0.0, -0.0, 1e-45, 1e-39, 2e-38, 2**-100, 1e-20, 1.0, -3.0, 1e20, 2**126, 3e38]
EDGES += [math.inf, -math.inf, math.nan]


@simt.jit
def last_of(a, b, quotients, roots):
    i = simt.grid(1)
    quotient = root = 0.0
    for j in range(a.shape[0]):
        quotient = a[j, i] / b[j, i]
    for j in range(a.shape[0]):
        root = math.sqrt(a[j, i])
    quotients[i], roots[i] = quotient, root


def any_floats(count):
    return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32).view(torch.float32)


def assert_same_bits(found, expected):
    found = found.cpu()
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(x[~x.isnan()].view(torch.int32) for x in (found, expected)))


def test_divisions_and_roots_in_a_short_loop_are_correctly_rounded(device):
    edges = torch.cartesian_prod(*[torch.tensor(EDGES)] * 2).T
    a, b = (torch.cat((x, any_floats(2**16), torch.randn(2**16))) for x in edges)
    arguments = [x.to(device) for x in (a[None], b[None], *torch.empty(2, len(a)))]
    last_of.forall(len(a))(*arguments)
    assert_same_bits(arguments[2], (a.double() / b.double()).float())
    assert_same_bits(arguments[3], a.double().sqrt().float())


def test_a_quotient_that_is_only_compared_or_finds_an_element(device):
    @simt.jit(boundscheck=False)
    def kernel(a, table, y):
        count = total = 0.0
        for j in range(a.size):
            count += 1.0 if a[j] / a[0] > 1.5 else 0.0
        for j in range(a.size):
            total += table[int(a[j] / a[0])]
        y[0], y[1] = count, total

    a = torch.tensor([1.0, 2.0, 3.0], device=device) * 2.0**-120
    y = torch.empty(2, device=device)
    kernel.forall(1)(a, torch.tensor([1e3, 1.0, 10.0, 100.0], device=device), y)
    assert y.tolist() == [2.0, 111.0]


@simt.jit
def deposit(places, amounts, totals):
    i = simt.grid(1)
    if i < places.size and amounts[i] != 3:
        simt.atomic.add(totals, places[i], amounts[i])
        simt.atomic.add(totals, places[i] + 1, 100 * amounts[i])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("block", "most"), [(64, 2), (64, 40), (7, 2), (45, 2)])
def test_adds_to_adjacent_elements_with_some_lanes_absent(device, dtype, block, most):
    places = torch.randint(-50, 49, (1000,), device=device)
    amounts = torch.randint(1, most + 1, (1000,), device=device).to(dtype)
    totals = amounts.new_zeros(50)
    deposit[1000 // block + 1, block](places, amounts, totals)
    kept, expected = amounts * (amounts != 3), torch.zeros_like(totals)
    expected.index_add_(0, places % 50, kept).index_add_(0, (places + 1) % 50, 100 * kept)
    assert torch.equal(totals, expected)


def deposit_rows(channels):
    @simt.jit
    def kernel(places, amounts, totals):
        i = simt.grid(1)
        if i < places.size and amounts[i, 0] != 3:
            for c in range(channels):
                simt.atomic.add(totals, (places[i], c), amounts[i, c])
                simt.atomic.add(totals, (places[i] + 1, c), 2 * amounts[i, c])

    return kernel


@pytest.mark.parametrize(("channels", "skipped"), [(2, 0), (3, 0), (4, 0), (4, 1), (4, 2), (7, 0)])
@pytest.mark.parametrize("rows", [5, 200_000])
def test_adds_to_all_the_channels_of_a_row_at_any_alignment(device, channels, skipped, rows):
    places = torch.randint(-rows, rows - 1, (20_001,), device=device)
    amounts = torch.randint(1, 5, (len(places), channels), device=device).float()
    memory = amounts.new_zeros(skipped + rows * channels + 4)
    totals = memory[skipped:-4].view(rows, channels)
    deposit_rows(channels).forall(len(places))(places, amounts, totals)
    kept, expected = amounts * (amounts[:, :1] != 3), torch.zeros_like(totals)
    expected.index_add_(0, places % rows, kept).index_add_(0, (places + 1) % rows, 2 * kept)
    assert torch.equal(totals, expected)
    assert memory.sum() == expected.sum()


@pytest.mark.parametrize("name", ["uint8", "int8", "uint32", "int32"])
def test_channels_whose_indices_wrap_round_are_not_adjacent(name, device):
    narrow, bits = getattr(simt, name), torch.iinfo(getattr(torch, name)).bits

    @simt.jit
    def kernel(places, totals):
        for c in range(4):
            simt.atomic.add(totals, narrow(places[simt.grid(1)] * 4 + 2 + c), 1.0 + c)

    places = torch.arange(0 if name == "uint32" else -1, 63) + (1 << bits - 2)
    totals, expected = torch.zeros(256, device=device), torch.zeros(256)
    kernel.forall(len(places))(places.to(device), totals)
    for c in range(4):
        expected.index_add_(0, (places * 4 + 2 + c) % 256, torch.full((len(places),), 1.0 + c))
    assert torch.equal(totals.cpu(), expected)


def test_a_row_of_channels_takes_one_add():
    installed_target("sm_90")
    arguments = torch.ones(9, dtype=torch.int64), torch.ones(9, 4), torch.ones(20, 4)
    body = deposit_rows(4).compile(*arguments, target="sm_90").source.split("RF_KERNEL void")[-1]
    assert [line.count(",") for line in body.splitlines() if "rf_add_" in line] == [8, 8]
    assert "rf_add_rows_of_4" in deposit_rows(4).compile(*arguments).source


def test_an_add_does_not_wait_past_a_read(device):
    @simt.jit
    def kernel(places, totals):
        k = places[0]
        simt.atomic.add(totals, k, 1.0)
        simt.atomic.add(totals, k + 1, totals[k])

    totals = torch.ones(3, device=device)
    kernel.forall(1)(torch.tensor([1], device=device), totals)
    assert totals.tolist() == [1.0, 2.0, 3.0]


def test_these_kernels_do_get_the_rewrites():
    installed_target("sm_90")
    rows, row, places = torch.ones(1, 4), torch.ones(4), torch.ones(4, dtype=torch.int64)
    for kernel, arguments, names in (
        (
            last_of,
            (rows, rows.clone(), row, row.clone()),
            ("rf_speculative_div", "rf_speculative_sqrt"),
        ),
        (deposit, (places, row, row.clone()), ("rf_add_pair",)),
    ):
        body = kernel.compile(*arguments, target="sm_90").source.split("RF_KERNEL void")[-1]
        assert all(name in body for name in names)


def test_a_skipped_iteration_may_divide_by_zero_or_name_a_missing_element(device, summing):
    @simt.jit
    def kernel(p, gain, y):
        i, total = simt.grid(1), 0.0
        for j in range(p.size):
            if j != i:
                total += gain[i] / (p[i] - p[j])
        for j in range(p.size):
            if j == 0:
                continue
            total += p[j - 1] / j
        for j in range(p.size):
            if p[j] < 0:
                total += gain[i + 1000]
        y[i] = total

    def reference(p, gain):
        others = ~torch.eye(len(p), dtype=torch.bool, device=device)
        gaps = (p[:, None] - p)[others].view(len(p), -1)
        return (gain[:, None] / gaps).sum(1) + (p[:-1] / torch.arange(1, len(p)).to(p)).sum()

    p, gain = torch.arange(192.0, device=device) + 0.5, torch.rand(192, device=device)
    inputs, y, seed = (
        [x.requires_grad_() for x in (p, gain)],
        torch.empty_like(p),
        torch.randn_like(p),
    )
    kernel[3, 64](*inputs, y)
    expected = reference(*(x.double() for x in inputs)).float()
    found, wanted = ((z, *torch.autograd.grad(z, inputs, seed)) for z in (y, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError, match="gain"):
        kernel[3, 64](p.detach() - 1, gain.detach(), y.detach())
        simt.synchronize()
