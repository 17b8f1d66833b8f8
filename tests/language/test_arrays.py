"""Indexing, views, and local, shared and constant arrays, against NumPy."""

import numpy as np
import pytest
import torch

from refluent import simt

WEIGHTS = np.array([[1, 2, 3], [4, 5, 6]], dtype=np.int16)


def assert_as_numpy(function, *arrays, device):
    """Runs `function` as one thread, and as Python on NumPy arrays."""
    tensors = [torch.tensor(array, device=device) for array in arrays]
    simt.jit(function)[1, 1](*tensors)
    function(*arrays)
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_allclose(tensor.cpu().numpy(), array, rtol=1e-12)


def cube():
    return np.random.default_rng(0).normal(size=(3, 4, 5))


def test_indexing_and_attributes(device):
    def kernel(x, out):
        place = (2, -1)
        out[:6] = (
            x[1, 2, 3],
            x[-1][-2][0],
            x[place][1],
            x[..., 1][2, 0],
            x.T[4, 0, 1],
            x[0, None][0, 1, 1],
        )
        out[6:12] = x.size, x.ndim, len(x[0]), x.shape[-1], x[:, 1].shape[1], x.itemsize
        out[12:17] = x.ravel()[33], x[1].flat[7], x.reshape(-1, 6)[4, 5], *x[::2, 1].strides
        out[17:] = WEIGHTS[1, x.shape[0] - 1], WEIGHTS.shape[1], x.dtype.type(3) / 2

    assert_as_numpy(kernel, cube(), np.zeros(20), device=device)


def test_slices_clamp_as_pythons_do(device):
    def kernel(x, out):
        for row, start in enumerate(range(-8, 9, 2)):
            for stop in range(-8, 9):
                for k, step in enumerate(range(-3, 4, 2)):
                    for part in (x[start:stop:step], x[start::step][1:], x[:stop][::-2]):
                        for place, value in enumerate(part):
                            out[row, stop, k] += value * (place + 1) + len(part)

    assert_as_numpy(kernel, np.arange(6.0) ** 2, np.zeros((9, 17, 4)), device=device)


def test_rows_iterate_unpack_and_reduce(device):
    def kernel(x, out):
        for i, (plane, result) in enumerate(zip(x, out, strict=True)):
            a, b, c, d = plane[:, i]
            result[:4] = a * b - c * d, sum(plane[0]), min(plane[1]), max(plane[2, ::2])
            result[4:] = plane.sum(), plane.max(), np.mean(plane[3]), np.dot(plane[0], plane[1])

    assert_as_numpy(kernel, cube(), np.zeros((3, 8)), device=device)


def test_assigning_to_rows_and_slices(device):
    def kernel(x, y):
        x[0] = 1.5
        x[1, 0] = x[2, 3]
        x[2, :, 1:3] = (7, 8)
        x[1, 1, ::-1] = y
        y[1:].fill(2)
        y[0], y[-1] = y[-1], y[0]
        x[1, 2][3] *= y[0]

    assert_as_numpy(kernel, cube(), np.arange(5.0), device=device)


def test_a_variable_may_hold_any_of_several_arrays(device):
    def longer(a, b):
        if len(a) > len(b):
            return a
        return b

    def kernel(x, a, b):
        old, new, rest = a, b, x[0, 0]
        for step in range(5):
            for k in range(4):
                new[k] = old[k] + old[k - 1] * rest[0]
            old, new, rest = new, old, rest[1:]
            chosen = (a, x[1, :, 2], b, x[2, 1])[step % 4]
            longer(chosen, new)[-1] += 1

    assert_as_numpy(kernel, cube(), np.arange(4.0), np.zeros(4), device=device)


def test_an_array_may_be_assigned_further_down_its_loop(device):
    def kernel(x):
        for k, row in enumerate(x):
            if k:
                previous[0] += row[1] * np.float32("2")  # noqa: F821
            previous = row  # noqa: F841

    assert_as_numpy(kernel, cube()[0], device=device)


def test_a_0d_array_is_a_scalar_and_an_array(device):
    @simt.jit
    def kernel(gain, total, x):
        i = simt.grid(1)
        if i % 2:
            gain = 1.0
        x[i] *= gain
        simt.atomic.add(total, (), x[i])

    gain, total = torch.tensor(3.0, device=device), torch.zeros((), device=device)
    x = torch.arange(4.0, device=device)
    kernel.forall(4)(gain, total, x)
    assert (x.tolist(), total.item()) == ([0, 1, 6, 3], 10)


def test_local_arrays_are_one_for_each_call(device):
    width = 3

    @simt.jit
    def powers(x):
        result = simt.local.array(shape=(width + 1,), dtype=x.dtype)
        for k in range(len(result)):
            result[k] = x**k
        return result

    @simt.jit
    def kernel(x, y):
        i = simt.grid(1)
        a, b = powers(x[i]), powers(x[i] + 1)
        y[i] = a[3] + b[2]

    x, y = torch.rand(8, device=device), torch.empty(8, device=device)
    kernel.forall(8)(x, y)
    torch.testing.assert_close(y, x**3 + (x + 1) ** 2)


def test_dynamic_shared_arrays_start_at_the_same_byte(device):
    @simt.jit
    def kernel(x, y):
        t, n = simt.threadIdx.x, simt.blockDim.x
        values = simt.shared.array(0, simt.float32)[:n]
        places = simt.shared.array(0, np.int32)[n:]
        values[t], places[t] = x[t], n - 1 - t
        simt.syncthreads()
        y[t] = simt.shared.array(0, "float32")[places[t]] + len(places)

    x, y = torch.rand(8, device=device), torch.empty(8, device=device)
    kernel[1, 8, 0, 64](x, y)
    assert torch.equal(y, x.flip(0) + 8)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (0, IndexError, r"index -5 .* axis 1 of x, with shape \(3, 4\)"),
        (1, IndexError, r"index 2 .* a view of x, with shape \(2,\)"),
        (2, IndexError, "index 3 .* a tuple of 2"),
        (3, ZeroDivisionError, "by zero"),
        (4, ValueError, "4 elements are given where 3 are expected"),
        (5, AssertionError, "not {five}"),
        (6, LookupError, "six"),
        (7, ValueError, "step must not be zero"),
        (8, ValueError, "negative power -1"),
        (9, ValueError, "12 elements of x do not fit"),
        (10, IndexError, r"with shape \(0,\)"),
    ],
)
def test_faults_name_the_cause(device, case, error, message):
    with pytest.raises(error, match=message) as raised:
        _faulty[1, 1](torch.zeros(3, 4, device=device), case)
        simt.synchronize()
    assert f"# {case}\n" in f"{raised.value}\n"


@simt.jit
def _faulty(x, case):
    if case == 0:
        x[0, case - 5] = 1  # 0
    elif case == 1:
        x[0, :2][case + 1] = 1  # 1
    elif case == 2:
        x[0, 0] = x.shape[case + 1]  # 2
    elif case == 3:
        x[0, 0] = 1 // (case - 3)  # 3
    elif case == 4:
        _, _, x[0, 0] = x[1]  # 4
    elif case == 6:
        raise LookupError("six")  # 6
    elif case == 7:
        x[0, :: case - 7] = 1  # 7
    elif case == 8:
        x[0, 0] = 3 ** (7 - case)  # 8
    elif case == 9:
        x.reshape(case, -1)[0, 0] = 1  # 9
    elif case == 11:
        row = x[0]
    assert case != 5, "not {five}"  # 5
    row[0] = 1  # 10
