"""A first launch starts few collections, and leaves the collector as its user set it."""

import gc

import pytest
import torch

from refluent import simt
from refluent.compiler.errors import LaunchError
from refluent.compiler.garbage import collecting_rarely


@pytest.fixture(autouse=True)
def _restored_threshold():
    usual = gc.get_threshold()
    yield
    gc.set_threshold(*usual)


def square(x, y):
    i = simt.grid(1)
    y[i] = x[i] * x[i]


def test_a_first_launch_starts_at_most_two_collections():
    kernel, x, y = simt.jit(square), torch.rand(8, requires_grad=True), torch.empty(8)
    launch, phases = kernel.forall(8), []
    gc.set_threshold(100)
    gc.collect(0)
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    try:
        launch(x, y)
    finally:
        gc.callbacks.pop()
    assert phases.count("start") <= 2


@pytest.mark.parametrize("threshold", [(0, 10, 10), (555, 7, 9), (10**6, 10, 10)])
def test_a_launch_leaves_the_threshold_alone_even_if_it_fails(threshold):
    gc.set_threshold(*threshold)
    threshold = gc.get_threshold()
    simt.jit(square).forall(8)(torch.rand(8), torch.empty(8))
    with pytest.raises(LaunchError):
        simt.jit(square).forall(8)(torch.rand(8), torch.empty(8, device="meta"))
    assert gc.get_threshold() == threshold


def test_two_threads_may_finish_in_either_order():
    usual, first, second = gc.get_threshold(), collecting_rarely(), collecting_rarely()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == usual
