"""Whatever the source, the front end gives valid IR or an error that quotes the user's line."""

import ast
import math
import random
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch
from support.language import define

from refluent import simt
from refluent.compiler.dtypes import F32, F64, I64, DType
from refluent.compiler.errors import CompileError, RaceError
from refluent.compiler.frontend import DeviceFunction, SizesNeeded, Weak, translate
from refluent.compiler.frontend.intrinsics import FUNCTIONS, Intrinsic
from refluent.compiler.ir import Array, Function, Value
from refluent.compiler.verify import verify

GLOBALS = {"math": math, "np": np, "torch": torch, "TABLE": np.ones(3), "TENSOR": torch.ones(3)}
GLOBALS["CALLABLE"] = {name: Intrinsic(name) for name in FUNCTIONS}


def translated(source, debug=False):
    """The IR of `kernel(x, m, n, s)`: a float vector, an int matrix, an int and a float."""
    x = Array("x", F32, (Value(I64),))
    m = Array("m", DType.I32, (Value(I64), Value(I64)))
    n, s = Value(I64), Value(F64)
    function, arguments = DeviceFunction(define(source, **GLOBALS)), [x, m, n, Weak(s)]
    try:
        body = translate(function, arguments, debug=debug)
    except SizesNeeded:
        sizes = dict(zip((*x.shape, *m.shape), (3, 2, 4), strict=True))
        body = translate(function, arguments, debug=debug, fixed_sizes=sizes)
    return verify(Function("kernel", (x, m, n, s, *x.shape, *m.shape), body))


def kernel_of(body):
    return f"def kernel(x, m, n, s):\n{textwrap.indent(body, '    ')}\n"


MISTAKES = {
    "try: pass\nexcept ValueError: pass": "`try` is not part",
    "a = np.stack(())": "nothing to join",
    "x[0] = m @ m": "no matrix product",
    "return n": "cannot return a value",
    "x[s] = 1": "index must be an integer",
    "x[0] = s >> 1": "operand of >> must be an integer",
    "x[0, 0] = 1": "Too many indices: x is 1-d",
    "x[0] = m[0] * 2": r"not an array of shape \(4,\)",
    "x[0] = x.size(0)": "Only a function can be called",
    "x[0] = x.shape[1]": "Index 1 is out of range for a tuple of 1",
    "x[0] = x.numel()": "no attribute `numel`",
    "x[0] = nn": "(?s)`nn` is not defined.*Did you mean `n`",
    "simt.syncthread()": "Did you mean `syncthreads`",
    "x[0] = torch.sin(s)": "Use math.sin",
    "x[0] = x[1].sqrt()": "Use math.sqrt",
    "a = np.zeros(n)": "size must be a constant",
    "x[0] = np.random.rand()": "simt.random.uniform",
    "x[0] = TENSOR[0]": "not one of the kernel's arguments",
    "TABLE[0] = 1": "constant array",
    "a = [0, 0]; a[0] = 1": r"use np.array\(it\)",
    "a, b = 1, 2, 3": "3 values cannot be unpacked into 2",
    "a = simt.shared.array(n, simt.float32)": "constant integer.* only known at run time",
    "a = simt.local.array(10**6, simt.float32)": "4,000,000 bytes",
    "a = simt.local.array(3, 'real')": "dtype is needed",
    "a = simt.local.array(3)": r"Call simt.local.array\(shape, dtype",
    "simt.atomic.add(x[0], 1, 1)": "array is needed",
    "simt.atomic.add(m, 0, 1)": "needs one element",
    "simt.atomic.xor(x, 0, 1)": "does not work on x",
    "i = simt.grid(4)": "cannot have 4 axes",
    "x[1:] = x[:-1]": "may overlap",
    "x[0] = m[:, ::2].ravel()[0]": "evenly spaced",
    "a = x if n else 1.0": "1-d array on one path and a number on another",
    "kernel(x, m, n, s)": "no recursion",
    "n %= 2**64": "does not fit in 64",
    "global TABLE; TABLE = 1": "cannot assign to the global",
    "a = (0,) * 10**9": "1,000,000,000 elements",
}


@pytest.mark.parametrize(("body", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_quoted_with_a_remedy(body, message):
    with pytest.raises(CompileError, match=message) as raised:
        translated(kernel_of(body))
    *_, place, quoted, remedy = str(raised.value).splitlines()
    assert place.endswith("line 2, in kernel")
    assert quoted.strip() == body.splitlines()[0]
    assert remedy.endswith((".", "?"))


def test_a_mistake_in_a_device_function_shows_the_call_too():
    with pytest.raises(CompileError, match=r"(?s)x\[0\] = first\(n\).*in first.*return a\[0\]"):
        translated("def first(a):\n    return a[0]\n" + kernel_of("x[0] = first(n)"))


def test_a_name_may_be_reused_for_another_type():
    translated(kernel_of("a = x\nfor k in range(n):\n    a = (k, s)\n    x[k] = a[1]\na = 1"))


def test_inlining_that_blows_up_is_refused():
    levels = [f"def f{k + 1}(v):\n    return f{k}(v) + f{k}(v)\n" for k in range(40)]
    with pytest.raises(CompileError, match="more than 250,000 operations"):
        translated("f0 = abs\n" + "".join(levels) + kernel_of("x[0] = f40(x[0])"))


def test_nesting_is_limited():
    def nest(depth):
        return kernel_of(
            "".join(f"{' ' * k}if n > {k}:\n" for k in range(depth)) + " " * depth + "n = 1"
        )

    translated(nest(64))
    with pytest.raises(CompileError, match="nested more than 64 deep"):
        translated(nest(65))


def test_long_expressions():
    translated(kernel_of("x[0] = " + " + ".join(["x[1]"] * 600)))
    with pytest.raises(CompileError, match="nested too deeply"):
        translated(kernel_of("x[0] = " + "-" * (sys.getrecursionlimit() * 3 // 5) + "s"))


def test_deep_loops_are_not_translated_exponentially_often():
    heads = "".join(f"{' ' * k}t{k} = 0\n{' ' * k}for i{k} in range(n):\n" for k in range(18))
    tails = "".join(f"{' ' * (k + 1)}t{k} += t{k + 1}\n" for k in reversed(range(18)))
    translated(kernel_of(f"t18 = x[0]\n{heads}{tails}x[0] = t0"))


def test_debug_reports_a_read_before_assignment():
    @simt.jit(debug=True)
    def kernel(x):
        for k in range(len(x)):
            if x[k] > 0:
                last = x[k]
            x[k] = last

    kernel[1, 1](x := torch.tensor([2.0, -1.0]))
    assert x.tolist() == [2, 2]
    with pytest.raises(RaceError, match=r"(?s)`last` is read before it is assigned.*x\[k\] = last"):
        kernel[1, 1](torch.tensor([-1.0, 2.0]))


SPECIMEN = """
@simt.jit
def blend(a, b, weight=0.5):
    if a > b:
        return a, b
    return a * weight + b ** 2, math.floor(b) % 3

@blend.derivative
def slopes(a, b, weight):
    return (weight, 2 * b, None), (None, 1, None)

def kernel(x, m, n, s):
    i, j = simt.grid(2)
    tile = simt.shared.array((2, 4), dtype=simt.float32)
    own = simt.local.array(3, x.dtype)
    if i >= x.size or not 0 <= j < m.shape[1]:
        return
    own[:] = 0
    old, new, total = tile[0], x[1:n:2], 0
    for k, (u, v) in enumerate(zip(m[i], TABLE)):
        if u in (1, 2) and v is not None:
            continue
        total += max(u / 2, v, s) if k else np.float32(u << k)
        old, new = new, old
        while total > 1:
            total, rest = blend(total, new[-1])
            if simt.syncthreads_or(rest):
                break
        else:
            z = complex(total, s) * 1j
    for step in (1, 2.5, True):
        own[int(step)] -= simt.shfl_down_sync(-1, total, 1) // step
    pick = lambda row, at=0: row[at] or abs(z)
    assert n != 0, "empty"
    print("total", total, (n, s))
    simt.atomic.add(m, (i, j), round(pick(old)) + len(range(n, 0, -2)))
    m[j, ...], _ = m.T.shape[n], simt.random.uniform(n, i) + own.reshape(1, -1).sum()
"""

ODD_VALUES = (
    *("None", "()", "''", "b'a'", "...", "1e400", "2**63", "-2**63", "0", "-1", "[x, m]"),
    *("{}", "x[None]", "x[::0]", "(*x,)", "int", "np", "simt.atomic", "range(s)", "x.sum"),
    *("kernel", "TENSOR", "(yield)", "np.uint64(n)", "((), (1, x))", "zip((), x)", "unset"),
    *("x", "m", "n", "s", "x[0]", "m[0]", "n > 0", "math.floor(x[0])", "round(s)", "1j", "(n, s)"),
    *("np.ones(3) * s", "np.eye(3) * s", "np.zeros((2, 3))", "np.zeros(0)", "(x, x)", "m[:, :2]"),
)
ODDITIES = [ast.parse(text, mode="eval").body for text in ODD_VALUES]


def _nodes(tree):
    return [node for function in tree.body for line in function.body for node in ast.walk(line)]


def _slots(node):
    """Each place in `node` that holds a child, as a container and a key."""
    for field, value in ast.iter_fields(node):
        if isinstance(value, list):
            yield from ((value, k) for k in range(len(value)))
        else:
            yield vars(node), field


DONORS = _nodes(ast.parse(SPECIMEN)) + ODDITIES * 3


def mutant(rng):
    """The specimen, with a node or two replaced by others of their family."""
    tree = ast.parse(SPECIMEN)
    families = ast.expr | ast.stmt | ast.operator | ast.cmpop
    slots = [(x, k) for node in _nodes(tree) for x, k in _slots(node) if isinstance(x[k], families)]
    for holder, key in rng.sample(slots, rng.randint(1, 2)):
        family = type(holder[key]).__base__
        holder[key] = rng.choice([node for node in DONORS if isinstance(node, family)])
    return ast.unparse(tree) + "\n"


def odd_call(rng):
    """A kernel that gives some function of the language arguments at random."""
    arguments = ", ".join(rng.choices(ODD_VALUES, k=rng.choice([1, 1, 1, 2, 2, 2, 3, 3, 4])))
    call = f"CALLABLE[{rng.choice(list(FUNCTIONS))!r}]({arguments})"
    return kernel_of(f"result = {call} if n else {call}")


def outcomes_of(sources):
    outcomes = []
    for k, source in enumerate(sources):
        try:
            with warnings.catch_warnings(action="ignore"):
                translated(source, debug=k % 4 == 0)
            outcomes.append("valid")
        except SyntaxError:
            continue
        except CompileError as error:
            assert error.position.file.startswith("<cell"), source
            assert len(str(error).splitlines()) >= 4, source
            outcomes.append("refused")
    return outcomes


def test_mutated_sources_give_valid_ir_or_a_compile_error():
    translated(SPECIMEN)
    outcomes = outcomes_of(mutant(random.Random(seed)) for seed in range(100))
    assert min(outcomes.count("valid"), outcomes.count("refused")) > 10


def test_odd_arguments_give_valid_ir_or_a_compile_error():
    outcomes = outcomes_of(odd_call(random.Random(seed)) for seed in range(800))
    assert min(outcomes.count("valid"), outcomes.count("refused")) > 40
