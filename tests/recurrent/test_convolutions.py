"""Cells of convolutions, which are merged, split and generated, beside the loop in float64."""

import pytest
import torch
from support.recurrences import like_the_loop
from torch import nn
from torch.nn import functional as F

import refluent as rf
from refluent.shaped import library

pytestmark = pytest.mark.usefixtures("doubles")


class Gates(nn.Module):
    """Convolutions of one tensor, each with its own options. They are cropped to the state."""

    def __init__(self, rank, channels, *options):
        super().__init__()
        kind = getattr(nn, f"Conv{rank}d")
        self.gates = nn.ModuleList(kind(2 * channels, channels + k, **x) for k, x in options)

    def forward(self, x, h):
        both = torch.cat([x, h], 1)
        for gate in self.gates:
            y = F.interpolate(gate(both)[:, -h.shape[1] :], h.shape[2:])
            h = 0.5 * h + y.tanh()
        return h


SAME = {"kernel_size": 3, "padding": 1}
OPTIONS = {
    "alike": [(0, SAME), (2, SAME), (1, SAME)],
    "unlike": [(0, SAME), (0, SAME | {"bias": False}), (0, {"kernel_size": 1}), (1, SAME)],
    "strided": [(k, SAME | {"stride": 2}) for k in (0, 1)],
    "dilated": [(k, {"kernel_size": 2, "padding": 3, "dilation": 2}) for k in (0, 1)],
    "grouped": [(0, SAME | {"groups": 2})] * 2,
    "circular": [(0, SAME | {"padding_mode": "circular"})] * 2,
}


def data(rank, channels, size):
    shape = 2, channels, *range(size, size + rank)
    return torch.randn(4, *shape), torch.randn(shape)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("rank", "channels", "size"), [(1, 2, 7), (2, 16, 9)])
def test_gates(name, rank, channels, size, device):
    like_the_loop(Gates(rank, channels, *OPTIONS[name]), *data(rank, channels, size), device=device)


def test_in_three_dimensions(device):
    like_the_loop(Gates(3, 2, *OPTIONS["alike"]), *data(3, 2, 2), device=device)


def test_filters_that_are_computed_as_they_are_used(device):
    cell = Gates(2, 16, *OPTIONS["alike"])
    for gate in cell.gates:
        nn.utils.parametrizations.weight_norm(gate)
    like_the_loop(cell, *data(2, 16, 9), device=device)


def test_filters_that_the_state_changes(device):
    class Cell(Gates):
        def forward(self, x, h):
            both, (first, second) = torch.cat([x, h], 1), self.gates
            h = first(both).tanh()
            return h + F.conv2d(both, second.weight * h.mean(), second.bias, padding=1).tanh()

    like_the_loop(Cell(2, 16, (0, SAME), (0, SAME)), *data(2, 16, 9), device=device)


def test_filters_outside_autograd_get_no_gradient():
    class Cell(Gates):
        def forward(self, x, h):
            both = torch.cat([x, h], 1)
            with torch.no_grad():
                target = self.gates[1](both)
            return (self.gates[0](both) - target).tanh()

    cell = Cell(2, 16, (0, SAME), (0, SAME))
    rf.Recurrence(cell, strict=True)(*data(2, 16, 9))[0].sum().backward()
    assert [gate.weight.grad is None for gate in cell.gates] == [False, True]


def test_gates_share_a_call(monkeypatch):
    calls, invoke = [], library.invoke
    monkeypatch.setattr(library, "invoke", lambda x, ys: calls.append(x.name) or invoke(x, ys))
    xs, h = data(2, 8, 20)
    with torch.no_grad():
        rf.Recurrence(Gates(2, 8, *OPTIONS["alike"]), strict=True)(xs, h)
    assert calls.count("convolution") == len(xs)
