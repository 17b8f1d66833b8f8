"""What a kernel takes from the Python around it: constants, sources, and Numba's objects."""

import enum
import math
import types

import numpy as np
import pytest
import torch
from support.language import define
from support.scripts import run_python

from refluent import simt
from refluent.compiler.errors import CompileError, RefluentError

SCALE = 2


class Mode(enum.IntEnum):
    PLAIN, SHIFTED = 0, 10


def test_changed_constants_are_noticed(device, monkeypatch):
    settings, options = types.SimpleNamespace(gain=1.0), {"mode": Mode.PLAIN}
    table, offsets, helper = np.ones(2), [0, 0], lambda v: v

    @simt.jit
    def kernel(y):
        i = simt.grid(1)
        y[i] = helper(SCALE * settings.gain * table[i] + offsets[i] + options["mode"])

    def result():
        y = torch.empty(2, device=device)
        kernel.forall(2)(y)
        return y.tolist()

    assert result() == [2, 2]
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result() == [3, 3]
    settings.gain = 2.0
    assert result() == [6, 6]
    table[1] = 2
    assert result() == [6, 12]
    offsets[0] = 1
    assert result() == [7, 12]
    options["mode"] = Mode.SHIFTED
    assert result() == [17, 22]
    helper = operator_neg
    assert result() == [-17, -22]


def operator_neg(v):
    return -v


def test_a_kernel_keeps_the_source_it_was_defined_with(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(source := "@simt.jit\ndef kernel(y):\n    y[0] = 1\n")
    namespace = {"simt": simt}
    exec(compile(source, str(path), "exec"), namespace)
    path.write_text("# Gone.\n")
    namespace["kernel"][1, 1](y := torch.zeros(1))
    assert y.item() == 1


def test_an_indented_kernel_may_hold_text_at_the_margin():
    source = 'if True:\n  def kernel(y):\n    """A\nnote."""\n# More.\n    y[0] = (1 +\n2)\n'
    simt.jit(define(source))[1, 1](y := torch.zeros(1))
    assert y.item() == 3


def test_a_kernel_from_the_command_line():
    script = (
        "from refluent.compiler.frontend import DeviceFunction, translate\n"
        "def kernel():\n    print(1)\n"
        "print(translate(DeviceFunction(kernel), []).ops[0].name)"
    )
    assert run_python("-c", script, "extra").stdout == "print\n"


def test_a_function_without_source_is_refused_at_first_use():
    namespace = {}
    exec("def kernel(y):\n    y[0] = 1", namespace)
    kernel = simt.jit(namespace["kernel"])
    with pytest.raises(CompileError, match="source of kernel cannot be found"):
        kernel[1, 1](torch.zeros(1))


def test_the_languages_names_refuse_to_run_in_python():
    with pytest.raises(RefluentError, match=r"simt\.atomic\.add can only be used inside a kernel"):
        simt.atomic.add(torch.zeros(1), 0, 1)
    assert simt.float32(0.1) == np.float32(0.1)


def test_numbas_types_helpers_and_names(device):
    numba = pytest.importorskip("numba")
    from numba import cuda
    from numba.cuda import libdevice, syncthreads, threadIdx
    from numba.np.unsafe.ndarray import to_fixed_tuple

    @numba.njit
    def total(row):
        result = numba.float32(0)
        for k in numba.prange(len(row)):
            result += row[k]
        return result

    @cuda.jit(device=True)
    def softplus(v):
        return math.log1p(libdevice.fast_expf(v))

    @simt.jit(numba.void(numba.float32[:, :], numba.float32[:]), fastmath=True)
    def kernel(x: "float32[:, :]", y):  # noqa: F821
        sums = cuda.shared.array(4, dtype=numba.types.float32)
        i: int = cuda.grid(1)
        sums[threadIdx.x] = total(to_fixed_tuple(x[i], 3))
        syncthreads()
        cuda.atomic.add(y, i, softplus(sums[numba.int32(3 - cuda.laneid)]) * cuda.warpsize)

    x, y = torch.rand(4, 3, device=device), torch.zeros(4, device=device)
    kernel[1, 4](x, y)
    torch.testing.assert_close(y, torch.nn.functional.softplus(x.sum(1).flip(0)) * 32)
