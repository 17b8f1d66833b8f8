"""Runs the printed code and the shared preludes with no GPU, watching for undefined behaviour."""

import ctypes
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ir_cases
from support.gpu_toolchains import missing

from refluent.backends import gpu
from refluent.backends.gpu.launch import layout_of
from refluent.compiler.c_printer import KERNEL_NAME, print_kernel
from refluent.compiler.dtypes import F32, F64, VALUE_TYPES, DType

PRELUDES = Path(gpu.__file__).parent
HEADERS = [
    PRELUDES / "types.cuh",
    Path(__file__).with_name("host_dialect.h"),
    PRELUDES / "scalars.cuh",
    PRELUDES / "atomics.cuh",
]
OPTIONS = (
    "-std=c++17 -shared -fPIC -w -ffp-contract=off -D__device__= -D__forceinline__=inline "
    "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow"
)
ARGUMENT_TYPES = {
    "?": ctypes.c_bool,
    "i": ctypes.c_int32,
    "q": ctypes.c_int64,
    "Q": ctypes.c_uint64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}


@pytest.fixture
def on_host(tmp_path, capfd):
    compiler = shutil.which("c++") or missing("needs a C++ compiler")

    def run(case):
        source = "\n".join([*map(Path.read_text, HEADERS), print_kernel(case.kernel)])
        command = [compiler, *OPTIONS.split(), "-xc++", "-", "-o", tmp_path / "kernel.so"]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(str(tmp_path / "kernel.so"))
        kernel = library[KERNEL_NAME]
        kernel.argtypes = [ARGUMENT_TYPES[code] for code in layout_of(case.kernel)]
        tensors, arguments = case.upload(torch.device("cpu"))
        (blocks, _, _), (threads, _, _), _ = case.geometry
        for block, thread in itertools.product(range(blocks), range(threads)):
            library.become(block, thread, threads)
            kernel(*arguments)
        assert "runtime error" not in capfd.readouterr().err
        return ir_cases.download(tensors)

    return run


@pytest.mark.parametrize("type", VALUE_TYPES, ids=repr)
def test_primitives(on_host, type):
    case = ir_cases.primitives(type)
    ir_cases.assert_same(on_host(case), case.interpreted())


@pytest.mark.parametrize("dtype", DType, ids=repr)
def test_accesses(on_host, dtype):
    case = ir_cases.accesses(dtype)
    ir_cases.assert_same(on_host(case), case.interpreted())


@pytest.mark.parametrize("type", [F32, F64], ids=repr)
def test_fmod_is_exact_next_to_multiples(on_host, type):
    results = on_host(ir_cases.near_multiples(type))
    np.testing.assert_array_equal(results["rest"], np.fmod(results["a"], results["b"]))
