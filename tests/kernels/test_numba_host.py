"""The rest of what Numba's programs call."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.rows import check_by_differences, in_a_kernel

from refluent import simt
from refluent.simt.random import create_xoroshiro128p_states, xoroshiro128p_next

WORD = 2**64 - 1


def advanced(a, b):
    b ^= a
    return ((a << 55 | a >> 9) ^ b ^ b << 14) & WORD, (b << 36 | b >> 28) & WORD


def test_xoroshiro_follows_its_definition():
    @simt.jit
    def draw(states, words, floats):
        i = simt.grid(1)
        words[i] = xoroshiro128p_next(states, i)
        floats[i] = simt.random.xoroshiro128p_uniform_float64(states, i)

    states = create_xoroshiro128p_states(3, seed=0)
    first = states.copy_to_host().tolist()
    assert first[0] == [0xE220A8397B1DCDAF] * 2  # SplitMix64's first output.
    assert create_xoroshiro128p_states(1, 0, 2).copy_to_host().tolist() == first[2:]
    words, floats = np.zeros(3, np.uint64), np.zeros(3)
    draw[1, 3](states, words, floats)
    assert words.tolist() == [sum(x) & WORD for x in first]
    assert floats.tolist() == [((sum(advanced(*x)) & WORD) >> 11) / 2**53 for x in first]


def test_reduce(device):
    values = np.arange(1234.0)
    assert simt.reduce(lambda a, b: a + b)(values, init=5) == values.sum() + 5
    simt.reduce(lambda a, b: max(a, b))(simt.to_device(values), 100, result := simt.device_array(1))
    assert result[0] == 99
    x = torch.rand(70, device=device, dtype=torch.float64) + 0.5
    check_by_differences(lambda x: simt.reduce(lambda a, b: a * b)(x, init=1), x)


def test_streams_events_and_pinned_arrays():
    @simt.jit
    def sine(x, y):
        np.sin(x, y)
        np.multiply(y, 2, out=y)

    start, end, stream = simt.event(), simt.event(), simt.default_stream()
    with simt.gpus[simt.select_device(0).id]:
        x = simt.pinned_array((3, 400), np.float32)
        x[:] = np.arange(400)
        y = simt.device_array_like(x)
        start.record(stream)
        sine[1, 1, stream](simt.to_device(x, stream), y)
        end.record(stream)
    end.synchronize()
    assert simt.event_elapsed_time(start, end) > 0
    np.testing.assert_allclose(y.transpose().copy_to_host(), 2 * np.sin(x.T), atol=1e-6)


def test_another_name_says_what_to_write():
    with pytest.raises(AttributeError, match=r"torch\.profiler"):
        simt.profile_start()


def test_special_functions(device):
    L = simt.libdevice

    def function(p):
        inverses = L.erfinv(2 * p - 1), L.normcdfinv(p), L.erfcinv(p * p)
        return *inverses, L.normcdf(p), L.cospi(9 * p), L.exp10(p), L.round(9 * p - 4)

    p = torch.tensor([1e-4, 0.02, 0.3, 0.5001, 0.61, 0.99], dtype=torch.float64, device=device)
    ndtri, run = torch.special.ndtri, in_a_kernel(function, (7,))
    expected = [(2 * p - 1).erfinv(), ndtri(p), -ndtri(p * p / 2) / math.sqrt(2)]
    expected += [torch.special.ndtr(p), (9 * math.pi * p).cos(), 10**p, (9 * p - 4).round()]
    torch.testing.assert_close(run(p), torch.stack(expected, 1), rtol=1e-12, atol=1e-13)
    check_by_differences(run, p[1:], order=2)


def test_bit_casts(device):
    L = simt.libdevice
    x = torch.tensor([1.5, -3.25, 1e-40], device=device)
    run = in_a_kernel(lambda x: L.int_as_float(L.float_as_int(x) ^ 0x80000001), ())
    assert torch.equal(run(x), (x.view(torch.int32) ^ -(2**31) + 1).view(torch.float32))


@pytest.mark.parametrize("attempt", range(4))
def test_threads_find_a_kernels_device_arrays_at_the_same_time(attempt):
    a, b, c = (simt.to_device(np.full(2, value)) for value in (1.0, 10.0, 100.0))

    @simt.jit
    def mix(y):
        y[0] = a[0] + 2 * b[0] + 3 * c[0]

    def mixed(_):
        mix[1, 1](y := np.zeros(1))
        return y[0]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(mixed, range(6))) == [321] * 6
    finally:
        sys.setswitchinterval(interval)


def test_a_kernel_reads_and_writes_device_arrays_by_name():
    prices, sold = simt.to_device(np.array([2.0, 3.0])), simt.to_device(np.zeros(2))

    @simt.jit
    def bill(counts, totals, *, tax=2.0):
        i = simt.grid(1)
        totals[i] = counts[i] * prices[i] * tax
        sold[i] += counts[i]

    def billed():
        totals = np.zeros(2)
        bill[1, 2](np.array([1.0, 10.0]), totals)
        return totals.tolist()

    assert billed() == [4, 60]
    prices.copy_to_device(np.array([5.0, 7.0]))
    assert billed() == [10, 140]
    prices, sold = sold, prices
    assert billed() == [4, 400]
    assert sold.copy_to_host().tolist() == [6, 17]
