"""What can be checked with each vendor's compiler and no GPU."""

import os

import numpy as np
import pytest
import torch
from support import ir_cases
from support.gpu_toolchains import amd_metadata, assert_launcher_fits, installed_target
from support.ir_cases import Case, assert_same
from support.scripts import run_python

from refluent.backends import device_for, target_named
from refluent.backends.gpu.lanes import map_to_hardware
from refluent.backends.gpu.target import symbol_of
from refluent.backends.hip.libraries import find_rocm_library
from refluent.compiler.builder import Builder
from refluent.compiler.c_printer import APPROXIMATIONS, print_function, print_kernel
from refluent.compiler.dtypes import F32, F64, VALUE_TYPES, DType
from refluent.compiler.errors import LaunchError, ToolchainError
from refluent.compiler.ir import Function, Value

VENDORS = ["sm_90", "gfx942"]


def all_in_one(cases):
    """One kernel that does all that the cases do, which is quicker to compile."""
    merged = Case()
    for case in cases:
        merged.block.ops += case.block.ops
        merged.arguments |= case.arguments
    return merged.kernel


def assert_compiles(kernel, name):
    target = installed_target(name)
    binary = target.compile(kernel).binary
    assert binary.startswith(b"\x7fELF")
    assert symbol_of(kernel).encode() in binary
    if name.startswith("gfx"):
        assert_launcher_fits(kernel, target, amd_metadata(binary)[symbol_of(kernel)])


@pytest.mark.parametrize("name", VENDORS)
def test_every_primitive_compiles(name):
    assert_compiles(all_in_one(map(ir_cases.primitives, VALUE_TYPES)), name)


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("dtypes", [list(DType)[:7], list(DType)[7:]], ids=["first", "second"])
def test_every_atomic_compiles(name, dtypes):
    assert_compiles(all_in_one(map(ir_cases.accesses, dtypes)), name)


@pytest.mark.parametrize("name", [*VENDORS, "sm_75", "gfx90a:sramecc+:xnack-", "gfx1100"])
def test_cooperation_and_half_precision_compile(name):
    cases = ir_cases.warps((64, 1, 1)), ir_cases.contention(), ir_cases.lock(), ir_cases.guarded(1)
    assert_compiles(all_in_one([*cases, ir_cases.rotation()]), name)


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("type", [F32, F64], ids=repr)
def test_scalar_functions_compile_exactly_and_approximately(name, type):
    b, x = Builder(), Value(type)
    b.block.results = (
        b.apply("div", b.apply("tanh", x), b.apply("exp", x)),
        b.apply("sigmoid", x),
    )
    function = Function("cell", (x,), b.block)
    exact, fast = (
        print_function(function, "f"),
        print_function(function, "g", approximate=APPROXIMATIONS),
    )
    assert ("rf_fast" in exact, fast.count("rf_fast")) == (False, 4)
    pointer = {F32: "float*", F64: "double*"}[type]
    kernel = f"RF_KERNEL void k({pointer} x) {{ f(x[0], x[1], x[2]); g(x[3], x[4], x[5]); }}"
    assert installed_target(name).compile_source(exact + fast + kernel).binary


@pytest.mark.parametrize("name", VENDORS)
def test_names_and_text_never_become_code(name):
    case, text = Case(), '"); oops(); /* %n é \\\n'
    case.write(text, case.read(np.zeros(1)))
    case.emit("print", [case.i.value] * 40, attr=(text, *[None] * 40))
    kernel = Function(text, case.kernel.params, case.block)
    assert "oops" not in print_kernel(kernel)
    assert_compiles(kernel, name)


def test_a_long_chain_of_choices_compiles_for_amd():
    installed_target("gfx942")
    script = """
import numpy as np
from support.ir_cases import Case
from refluent.backends import target_named
case = Case()
x = a = b = case.term(case.read(np.zeros(1, np.int64)))
for k in range(80):
    a, b = x.eq(k).select(b + 1, a), (x < k).select(a, b)
case.write("a", a.value)
target_named("gfx942").compile(case.kernel)
"""
    run_python("-c", script)  # In a process of its own, which can be stopped if it takes for ever.


def test_only_memory_that_nobody_else_changes_is_restricted():
    quiet = print_kernel(ir_cases.primitives(DType.BOOL).kernel)
    assert "const bool* __restrict__" in quiet
    assert "volatile" not in quiet
    locked = print_kernel(ir_cases.lock(fenced=False).kernel)
    assert "volatile i64*" in locked
    assert "__restrict__" not in locked
    case = Case()
    case.write("y", case.read(np.zeros(1)))
    for array in case.arguments:
        array.aliased = True
    assert "__restrict__" not in print_kernel(case.kernel)


@pytest.mark.parametrize("lanes", [32, 64])
@pytest.mark.parametrize("block", [(128, 1, 1), (7, 5, 3), (40, 1, 1)])
def test_warps_mean_the_same_on_hardware_of_either_width(block, lanes):
    case = ir_cases.warps(block)
    expected = case.interpreted()
    assert_same(case.interpreted(map_to_hardware(case.kernel, lanes), lanes=lanes), expected)
    if lanes == 64:
        with pytest.raises(AssertionError):
            assert_same(case.interpreted(lanes=lanes), expected)


@pytest.mark.parametrize(("known", "unknown"), [("sm_90", "sm_12x"), ("gfx942", "gfx9999:xnack-")])
def test_an_unknown_architecture_is_an_error(known, unknown):
    installed_target(known)
    with pytest.raises(ToolchainError, match=f"(?s)does not know the architecture.*{known}"):
        target_named(unknown).compile(ir_cases.lock().kernel)


def test_other_processors_are_refused():
    with pytest.raises(ToolchainError, match="no target named 'tpu'"):
        target_named("tpu")
    with pytest.raises(LaunchError, match="cannot run code on mps"):
        device_for(torch.device("mps"))


@pytest.mark.skipif(bool(torch.version.hip), reason="PyTorch brings its own ROCm")
def test_a_missing_rocm_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"(?s)hiprtc.*not found.*ROCM_PATH"):
        find_rocm_library("hiprtc")


def test_pytorchs_rocm_comes_before_the_systems(monkeypatch, tmp_path):
    for place in ("torch", "system"):
        (tmp_path / place / "lib").mkdir(parents=True)
        (tmp_path / place / "lib" / "libhiprtc.so.7").touch()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch" / "__init__.py"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "system"))
    assert find_rocm_library("hiprtc").parents[1].name == "torch"


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="there is an AMD GPU")
def test_the_hip_runtime_loads_and_says_that_there_is_no_gpu():
    libraries = installed_target("gfx942").compiler.path.parent  # With the libstdc++ that it needs.
    script = """
import pytest, torch
from refluent.backends import device_for
from refluent.compiler.errors import ToolchainError
torch.version.hip = "6.3"
with pytest.raises(ToolchainError, match="HIP finds no AMD GPU: no ROCm-capable device"):
    device_for(torch.device("cuda", 0))
"""
    run_python("-c", script, LD_LIBRARY_PATH=str(libraries))
