"""Every primitive and every array type, as vectors and as scalars, against NumPy and PyTorch."""

import functools
import itertools

import numpy as np
import pytest
import torch
from support.cpu_toolchains import every_toolchain, launch

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import BOOL, I32, I64, VALUE_TYPES, DType
from refluent.compiler.ir import Array, Const, Function
from refluent.compiler.primitives import CONVERSIONS, PRIMITIVES, evaluate

INTEGERS = [0, 1, -1, 2, 7, -7, 1000003, 2**31 - 1, -(2**31), 2**40 + 1, 2**63 - 1, -(2**63)]
FLOATS = [0, -0.0, 0.3, -0.5, 1, 2.5, -7.5, 2**31, -3e9, 1e19, np.inf, np.nan]
GANGS, SINGLE_THREADS = ((6, 1, 1), (24, 1, 1)), ((144, 1, 1), (1, 1, 1))


def operands(type):
    """Three columns that hold every pair of interesting values."""
    values = np.array(FLOATS if type.is_float else INTEGERS).astype(type.value)
    first, second = (x.ravel() for x in np.meshgrid(values, values))
    return first, second, np.roll(first, 5)


def cases(type):
    for name, primitive in PRIMITIVES.items():
        if primitive.spelling and type in primitive.accepts:
            if name not in CONVERSIONS:
                yield name, primitive.gives or type
            for result in VALUE_TYPES if name in CONVERSIONS else ():
                if result is not type and (name == "cast" or result.bits == type.bits):
                    yield name, result


def adapt(name, type, columns, apply):
    """Operands that the primitive is defined for."""
    a, b, c = columns
    if name == "select":
        return apply("lt", a, b), b, c
    if name in ("shl", "shr"):
        return a, apply("and", b, type.bits - 1)
    if name in ("quot", "rem"):
        return a, apply("select", apply("eq", b, 0), 3, b)
    if name == "below":
        return a, apply("and", b, type.limits[1])
    return columns[: PRIMITIVES[name].arity]


def in_numpy(name, *values):
    dtype = next(x.dtype for x in values[::-1] if isinstance(x, np.ndarray))
    if name == "select":
        return np.where(*values).astype(dtype)
    return PRIMITIVES[name].reference(values[0], np.array(values[1]).astype(dtype))


@functools.cache
def expected(type):
    rows = [
        zip(*adapt(name, type, operands(type), in_numpy), strict=True) for name, _ in cases(type)
    ]
    return [
        np.array([evaluate(name, result, *row) for row in table])
        for (name, result), table in zip(cases(type), rows, strict=True)
    ]


def array(dtype, size=144):
    return Array("array", dtype, (Const(I64, size),))


@every_toolchain
@pytest.mark.parametrize("type", VALUE_TYPES, ids=repr)
def test_primitives(type, toolchain_name):
    b, inputs, outputs = Builder(), [array(type) for _ in range(3)], []
    i = (b.grid_index(0).cast(I32).value,)
    columns = [b.cast(b.load(x, i), type) for x in inputs]
    for name, result in cases(type):
        outputs.append(array(result))
        value = b.primitive(name, tuple(adapt(name, type, columns, b.apply)), result)
        b.store(outputs[-1], i, b.cast(value, result.computed))
    kernel = Function("primitives", (*inputs, *outputs), b.block)
    for shape in (GANGS, SINGLE_THREADS) if toolchain_name == "native" else (GANGS,):
        results = [np.zeros_like(x) for x in expected(type)]
        launch(toolchain_name, kernel, *shape, [*operands(type), *results])
        for (name, result), actual, wanted in zip(
            cases(type), results, expected(type), strict=True
        ):
            if result.is_float and name not in CONVERSIONS:
                tolerance = 4 * np.finfo(actual.dtype).eps * (8 if "gamma" in name else 1)
                np.testing.assert_allclose(actual, wanted, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(actual, wanted, f"{name} to {result}")


def bits(tensor):
    return tensor.view(torch.uint8).numpy()


@every_toolchain
@pytest.mark.parametrize("block", [13, 1])
def test_every_array_type_under_every_kind_of_index(toolchain_name, block):
    b, size = Builder(), 39
    i = b.grid_index(0).cast(I32)
    indices = [i, (size - 1 - i).cast(I64), i.apply("rem", 100)]
    arrays, arguments, checks = [], [], []
    for dtype, index in itertools.product(DType, indices):
        wide, narrow, back = (array(x, size) for x in (dtype.computed, dtype, dtype.computed))
        b.store(narrow, (index.value,), b.load(wide, (i.value,)))
        b.store(back, (i.value,), b.load(narrow, (index.value,)))
        source = torch.randn(size, dtype=torch.float64).relu() * (1 if dtype is BOOL else 2**40)
        source = (source / 2**37 if dtype.is_float else source).to(getattr(torch, wide.dtype.value))
        stored, loaded = (
            torch.zeros(size, dtype=getattr(torch, dtype.value)),
            torch.zeros_like(source),
        )
        arrays += [wide, narrow, back]
        arguments += [bits(source), bits(stored), bits(loaded)]
        checks.append((loaded, source.to(stored.dtype).to(source.dtype)))
    kernel = Function("copies", tuple(arrays), b.block)
    launch(toolchain_name, kernel, (size // block, 1, 1), (block, 1, 1), arguments)
    for loaded, wanted in checks:
        assert loaded.tolist() == wanted.tolist()
