"""The inline maths, and half-precision conversions, against wider floats and PyTorch."""

import ctypes
import functools

import numpy as np
import pytest
import scipy.special
import torch
from support.cpu_toolchains import every_toolchain, toolchain

from refluent.backends.cpu import library
from refluent.backends.cpu.toolchain import load

# Each with its reference, and the error allowed in units in the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 1.5),
    "expm1": (np.expm1, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (scipy.special.expit, 3),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2.5),
    "log10": (np.log10, 2.5),
    "log1p": (np.log1p, 2),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "tan": (np.tan, 4),
    "atan": (np.arctan, 2.5),
    "erf": (scipy.special.erf, 2),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
    "pow": (np.power, 1.5),
    "atan2": (np.arctan2, 2.5),
    "hypot": (np.hypot, 0.51),
    "fmod": (np.fmod, 0),
    "round_f16": (lambda x: torch.tensor(x).float().half().double().numpy(), 0),
    "round_bf16": (lambda x: torch.tensor(x).float().bfloat16().double().numpy(), 0),
}
BINARY = ("pow", "atan2", "hypot", "fmod")

EDGES = [0, 1e-45, 1e-40, 1.18e-38, 1e-20, 6e-8, 0.5, 1, 1.5, 2, 3, 10, 87.4, 88.7, 88.73, 103.9]
EDGES += [127.9, 128, 149.5, 65519.9, 65520, 2**23 + 1, 2**24, 1e10, 3.4e38, np.inf, np.nan]

LOOPS = """
RF_EXPORT void vector_NAME(f32 *out, const f32 *x, const f32 *y, int n) {
    for (int i = 0; i < n; i += RF_LANES) rf_store_vf32(out + i, rf_NAME_vf32(VECTORS));
}
RF_EXPORT void scalar_NAME(f32 *out, const f32 *x, const f32 *y, int n) {
    for (int i = 0; i < n; i++) out[i] = rf_NAME_f32(SCALARS);
}
"""


def loops_over(name, operands):
    return (
        LOOPS.replace("NAME", name)
        .replace("VECTORS", ", ".join(f"rf_load_vf32({x} + i)" for x in operands))
        .replace("SCALARS", ", ".join(f"{x}[i]" for x in operands))
    )


@functools.cache
def compiled(toolchain_name):
    source = "".join(loops_over(name, "xy" if name in BINARY else "x") for name in FUNCTIONS)
    chosen = toolchain(toolchain_name)
    return load(chosen.compile(library.link(source, chosen.lanes), ("-O1",)))


@functools.cache
def operands():
    random, count = np.random.default_rng(0), 16384
    edges = np.array([sign * x for x in EDGES for sign in (1, -1)], np.float32)

    def samples(edge_grid):
        any_bits = random.integers(0, 2**32, count, np.uint32).view(np.float32)
        scaled = [random.uniform(-limit, limit, count) for limit in (1, 5, 110, 3e4)]
        near_one = 1 + random.normal(size=count) * 10 ** random.uniform(-7, -1, count)
        right_angles = random.integers(-13000, 13000, count) * (np.pi / 2)
        mixed = np.concatenate([np.where(np.isnan(any_bits), 0, any_bits), *scaled])
        mixed = random.permutation(np.concatenate([mixed, near_one, right_angles]))
        return np.concatenate([edge_grid.ravel(), mixed]).astype(np.float32)[: 7 * count]

    return tuple(map(samples, np.meshgrid(edges, edges)))


def evaluate(function, x, y):
    out = np.empty_like(x)
    function(*(ctypes.c_void_p(array.ctypes.data) for array in (out, x, y)), len(x))
    return out


def worst_error(actual, exact):
    """In units in the last place. NaNs, infinities and signs have to be exactly right."""
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert np.array_equal(np.signbit(actual[finite]), np.signbit(rounded[finite]))
    spacing = np.spacing(np.minimum(np.abs(rounded), np.finfo(actual.dtype).max * 0.9))
    return (np.abs(actual - exact) / spacing)[finite].max()


@every_toolchain
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy_everywhere(name, toolchain_name):
    (reference, allowed), functions = FUNCTIONS[name], compiled(toolchain_name)
    actual = evaluate(functions[f"vector_{name}"], *operands())
    np.testing.assert_array_equal(evaluate(functions[f"scalar_{name}"], *operands()), actual)
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.float64) for x in operands()[: 1 + (name in BINARY)]))
        if name == "sigmoid":  # It gives up on subnormals about where `1 / (1 + exp(-x))` does.
            exact[(exact < 2**-127) & (actual == 0)] = 0
        assert worst_error(actual, exact) <= allowed


@every_toolchain
def test_float64_accuracy_everywhere(toolchain_name):
    allowed = {"exp": 1.5, "log": 1.5, "tanh": 3, "sin": 2, "cos": 2}
    loops = "".join(loops_over(name, "x").replace("f32", "f64") for name in allowed)
    chosen, random = toolchain(toolchain_name), np.random.default_rng(0)
    functions = load(chosen.compile(library.link(loops, chosen.lanes), ("-O1",)))
    x, y = (values.astype(np.float64) for values in operands())
    edges = [
        709.78,
        709.79,
        -745.13,
        -745.14,
        -708.4,
        5e-324,
        2.2e-308,
        1.7e308,
        1e9,
        1.1e9,
        19,
        21,
    ]
    extremes = [*edges, *random.uniform(-750, 720, 1012), *2 ** random.uniform(-1074, 1023, 1024)]
    x = np.concatenate([x, y * (1 + 1e-9), random.integers(10**8, size=1024) * np.pi / 2, extremes])
    for name, most in allowed.items():
        actual = evaluate(functions[f"vector_{name}"], x, x)
        np.testing.assert_array_equal(evaluate(functions[f"scalar_{name}"], x, x), actual)
        with np.errstate(all="ignore"):
            assert worst_error(actual, getattr(np, name)(x.astype(np.longdouble))) <= most, name
