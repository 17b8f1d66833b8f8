"""After a loop with an atomic, all the lanes of a warp reach a barrier before any passes it."""

import math

import numpy as np
import pytest
import torch
from support.gpu_toolchains import installed_target

from refluent import simt
from refluent.backends.cuda import yields

THREADS = 64


@simt.jit
def no_wait(state):
    pass


@simt.jit
def take_a_lock(state):
    while simt.atomic.cas(state, 0, 0, 1) != 0:
        pass
    state[1] += 1
    simt.threadfence()
    simt.atomic.exch(state, 0, 0)


@simt.jit
def take_turns(state):
    ticket = simt.atomic.add(state, 0, 1)
    for _ in range(10**9):
        if simt.atomic.add(state, 1, 0) == ticket:
            break
    simt.atomic.add(state, 1, 1)


def rotating(wait):
    """Lanes leave the minimum's swap loop one by one, and the sine branches before the barrier."""

    @simt.jit
    def kernel(x, least, state, y):
        tile, t = simt.shared.array(THREADS, x.dtype), simt.threadIdx.x
        wait(state)
        for row in range(x.shape[0]):
            value = x[row, t]
            simt.atomic.min(least, row, value)
            tile[t] = math.sin(value)
            simt.syncthreads()
            y[row, t] = tile[(t + 1) % THREADS]
            simt.syncthreads()

    return kernel


def arguments(device):
    x = torch.rand(50, THREADS, dtype=torch.float64, device=device).sort(descending=True).values
    return x, x.new_ones(50), torch.zeros(2, dtype=torch.int32, device=device), torch.empty_like(x)


def code_of(binary):
    return np.concatenate([*yields.instructions(binary)])


def yields_in(binary):
    return code_of(binary)[:, 0] & 0xFFF == yields.YIELD


@pytest.mark.parametrize("wait", [no_wait, take_a_lock, take_turns])
def test_no_lane_passes_a_barrier_early(wait, device):
    if wait is not no_wait and device.type == "cuda" and torch.version.hip:
        pytest.skip("the lanes of a wavefront cannot wait for each other")
    x, least, state, y = arguments(device)
    rotating(wait)[1, THREADS](x, least, state, y)
    torch.testing.assert_close(y, x.sin().roll(-1, 1))
    assert torch.equal(least, x.amin(1))
    assert state[1] == (0 if wait is no_wait else THREADS)


@pytest.mark.parametrize("name", ["sm_75", "sm_80", "sm_90"])
def test_only_the_yields_change(name, monkeypatch):
    target = installed_target(name)
    edited = rotating(no_wait).compile(*arguments("cpu"), target=name).binary
    monkeypatch.setattr(type(target), "never_waiting", lambda _, compiled: compiled)
    whole = rotating(no_wait).compile(*arguments("cpu"), target=name).binary
    found = yields_in(whole)
    assert found.any() and not yields_in(edited).any()
    assert (found == (code_of(edited) != code_of(whole)).any(1)).all()
    assert sum(a != b for a, b in zip(edited, whole, strict=True)) <= 3 * found.sum()


@pytest.mark.parametrize("wait", [take_a_lock, take_turns])
def test_threads_that_wait_for_each_other_still_yield(wait):
    installed_target("sm_90")
    assert yields_in(rotating(wait).compile(*arguments("cpu"), target="sm_90").binary).any()
