"""Kernels from real work, beside PyTorch in float64."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support.kernels import leaving_residuals

from refluent.simt import taping

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import mpm
from kernel_workloads import workload
from more_kernels import WORK


def results(function, leaves):
    y = function()
    seed = torch.arange(y.numel(), device=y.device).cos().to(y.dtype).view_as(y)
    return y, *torch.autograd.grad(y, leaves, seed)


@pytest.mark.parametrize("name", WORK)
def test_values_and_gradients(name, device, monkeypatch):
    monkeypatch.setitem(taping.MOST_BYTES, device.type, 0)
    monkeypatch.setitem(taping.SMALL_SHARE, device.type, 0)
    make, sizes, *_ = WORK[name]
    ours, plain, leaves = make(device, torch.float64, *sizes)
    for found, expected in zip(results(ours, leaves), results(plain, leaves), strict=True):
        assert (found - expected).norm() <= 1e-9 * expected.norm()


@pytest.mark.parametrize("name", ["scan", "attention_by_tiles", "rnnt"])
def test_gradients_from_residuals(name, device):
    make, sizes, *_ = WORK[name]
    ours, plain, leaves = make(device, torch.float64, *sizes)
    with leaving_residuals():
        for found, expected in zip(results(ours, leaves), results(plain, leaves), strict=True):
            assert (found - expected).norm() <= 1e-9 * expected.norm()


def test_a_transducer_whose_paths_all_tie(device):
    ours, plain, leaves = WORK["rnnt"][0](device, torch.float64, 2, 9, 5)
    for x in leaves:
        x.detach().fill_(-0.5)
    torch.testing.assert_close(results(ours, leaves), results(plain, leaves))


@pytest.mark.parametrize("name", ["splat", "lookup"])
def test_a_gradient_repeats_to_the_bit(name, gpu):
    if name == "splat":
        ours, _, leaves = WORK[name][0](gpu, torch.float32, *WORK[name][2])
    else:
        work = workload(name, gpu)
        ours, leaves = partial(work.refluent, *work.inputs), work.inputs
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (results(ours, leaves)[-1] for _ in range(10))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, x) for x in others)


def test_the_material_point_solver_with_small_arrays(device):
    ours, plain, leaves = mpm.with_arrays(device, torch.float64, *WORK["mpm"][1])
    for found, expected in zip(results(ours, leaves), results(plain, leaves), strict=True):
        assert (found - expected).norm() <= 1e-9 * expected.norm()
