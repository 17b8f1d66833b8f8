"""Runs a generated kernel's source as Python, with nothing of Refluent's.

Each thread is a generator that yields at barriers and warp operations. Floats are `Dual`s, and
arrays are NumPy arrays of objects, in which an element that was never set is `None`.
"""

import ast
import itertools
import operator
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from support.random_kernels.duals import MATH, NUMPY, Dual, dual, greatest, least

_WARP = 32
_MOST_ITERATIONS = 500_000
_WAITING = ("syncthreads", "syncwarp", "shfl", "ballot")


def run_as_python(program, arrays):
    """Changes `arrays`, which holds each argument by name."""
    tree = ast.fix_missing_locations(_Coroutines().visit(ast.parse(program.source)))
    launch, simt = program.launch, _Simt(program.launch)
    names = {"simt": simt, "math": MATH, "Dual": Dual, "min": least, "max": greatest}
    names["np"] = NUMPY
    exec(compile(tree, "<reference>", "exec"), names)
    given = {name: x if x.ndim else x.item() for name, x in arrays.items()}
    for x in program.arguments:
        if x.rounds_stores:
            given[x.name] = given[x.name].view(_Rounding[x.half])
    arguments = program.passed(given, lambda x: Dual(x) if isinstance(x, float) else x, _Whole)
    for simt.blockIdx in _coordinates(launch.grid if launch.block else ()):
        simt.shared_arrays = {}
        places = _coordinates(launch.block or launch.grid)
        _run_block(simt, places, [names["kernel"](*arguments) for _ in places])


class _Rounding(np.ndarray):
    """`_Rounding[dtype]` is an array whose stores round to that type."""

    def __class_getitem__(cls, half):
        return type("Rounding", (cls,), {"half": half})

    def __setitem__(self, index, number):
        number = dual(number)
        rounded = torch.tensor(number.value, dtype=torch.float32).to(self.half).item()
        super().__setitem__(index, Dual(rounded, number.tangent))


class _Whole:
    """Stands for an array of which a kernel uses only `whole[1:]`."""

    def __init__(self, part):
        self.part = part

    def __getitem__(self, rows):
        assert rows == slice(1, None)
        return self.part


def _triple(numbers):
    return SimpleNamespace(**dict(zip("xyz", (*numbers, 1, 1, 1), strict=False)))


def _coordinates(shape):
    ranges = [range(size) for size in (*shape, 1, 1, 1)[:3]]
    return [_triple(place[::-1]) for place in itertools.product(*ranges[::-1])]


def _run_block(simt, places, threads):
    answers, waiting = dict.fromkeys(range(len(threads))), {}
    while answers:
        for thread, answer in answers.items():
            simt.threadIdx = places[thread]
            try:
                waiting[thread] = threads[thread].send(answer)
            except StopIteration:
                waiting.pop(thread, None)
        in_warps = {k: ask for k, ask in waiting.items() if not ask[0].startswith("syncthreads")}
        answers = {thread: _answer(thread, waiting, len(threads)) for thread in in_warps or waiting}


def _answer(thread, waiting, count):
    name, *operands = waiting[thread]
    first, lane = thread - thread % _WARP, thread % _WARP
    if name in ("syncthreads", "syncwarp"):
        return None
    if name.startswith("syncthreads"):
        votes = [bool(vote) for _, vote in waiting.values()]
        return int({"count": sum, "or": any, "and": all}[name.split("_")[1]](votes))
    if name == "ballot_sync":
        votes = sum(1 << k for k in range(_WARP) if first + k in waiting and waiting[first + k][2])
        return votes - (votes >> 31 << 32)  # An int32, as in Numba.
    _, value, n = operands
    source = {"sync": n % _WARP, "up": lane - n, "down": lane + n, "xor": lane ^ n}[
        name.split("_")[1]
    ]
    return waiting[first + source][2] if 0 <= source < min(_WARP, count - first) else value


class _Coroutines(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        node.decorator_list = []
        node.body.insert(0, ast.parse("yield from ()").body[0])
        return node

    def visit_While(self, node):
        """Shrinking can take away what ends a loop."""
        self.generic_visit(node)
        node.body.insert(0, ast.parse("next(simt.fuel)").body[0])
        return node

    def visit_Constant(self, node):
        is_float = isinstance(node.value, float)
        return ast.Call(ast.Name("Dual", ast.Load()), [node], []) if is_float else node

    def visit_Call(self, node):
        self.generic_visit(node)
        name = ast.unparse(node.func).removeprefix("simt.")
        if name == "shared.array":
            node.args.append(ast.Constant(node.lineno))
        if name.startswith(_WAITING):
            return ast.Yield(ast.Tuple([ast.Constant(name), *node.args], ast.Load()))
        return ast.YieldFrom(node) if name.startswith("helper") else node


def _atomic(combine, array, index, value):
    old = array[index]
    array[index] = combine(old, value)
    return old


class _Simt:
    """What the running thread sees as `simt`."""

    float32 = float64 = int64 = None
    local = SimpleNamespace(array=lambda shape, dtype: np.empty(shape, object))
    atomic = SimpleNamespace(
        add=partial(_atomic, operator.add),
        max=partial(_atomic, greatest),
        min=partial(_atomic, least),
    )

    def __init__(self, launch):
        self.blockDim, self.gridDim = _triple(launch.block), _triple(launch.grid)
        self.shared = SimpleNamespace(array=self.shared_array)
        self.fuel = iter(range(_MOST_ITERATIONS))
        self.dynamic_size = launch.shared_bytes // 8

    def shared_array(self, shape, dtype, line):
        return self.shared_arrays.setdefault(line, np.empty(shape or self.dynamic_size, object))

    def grid(self, rank):
        axes = (vars(x).values() for x in (self.blockIdx, self.blockDim, self.threadIdx))
        place = [block * size + thread for block, size, thread in zip(*axes, strict=True)]
        return place[0] if rank == 1 else tuple(place[:rank])
