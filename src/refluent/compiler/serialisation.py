"""A translated kernel as one line of text, which a graph carries in place of the Python function.

The text is `refluent-ir:1:` and then JSON, compressed by zlib, which adds a checksum, in base 64.
The JSON of `y[0] = x[0] * 2`, without index checks, is:

    {"name": "double", "position": 0, "debug": false,
     "tensors": [["x", "float32", 1], ["y", "float32", 1]], "numbers": [], "arrays": [],
     "positions": [["model.py", 3, "double", null], ["model.py", 5, "double", null]],
     "attributes": [null],
     "body": [[], [["load", [["int64", 0]], ["float32"], 1, 0, 0, []],
                   ["mul", [4, ["float32", "0x1.0p+1"]], ["float32"], 1, 0, null, []],
                   ["store", [["int64", 0], 5], [], 1, 0, 1, []]], []]}

A block is `[parameters' types, operations, results]`, and an operation is `[name, operands,
results' types, position, attribute, array, blocks]`. Positions, attributes and arrays (the tensors
first) go by their places in those lists. An operand is a constant, a builtin's name, or the number
of a value, counting each tensor's sizes and strides, then the numbers, then the body's values.

Exported programs hold this text, so the names in it keep their meanings within a version.
"""

from __future__ import annotations

import base64
import builtins
import json
import math
import string
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from refluent.compiler import ir
from refluent.compiler.dtypes import BOOL, F32, F64, I64, U64, DType
from refluent.compiler.errors import CompileError, DerivativeError, Position, RaceError
from refluent.compiler.frontend.emitter import MAX_NESTING, MAX_OPERATIONS, verbatim
from refluent.compiler.frontend.intrinsics.memory import MAX_LOCAL_BYTES, MAX_SHARED_BYTES
from refluent.compiler.ir import FOREVER, Array, Block, Const, Fault, Function, Op, Space, Value
from refluent.compiler.operations import ATOMICS, SHUFFLES
from refluent.compiler.primitives import PRIMITIVES
from refluent.compiler.verify import InvalidIR, verify

FORMAT, VERSION = "refluent-ir", 1

MOST_BYTES = 2**25  # Of JSON.
_MOST_PARAMETERS = 2**14
_MOST_AXES = 64
_MOST_DETAILS = 1 + _MOST_AXES
_MOST_DEPTH = 2 * MAX_NESTING  # The front end adds loops and branches of its own to the user's.
_MOST_ARRAY_BYTES = {
    Space.LOCAL: MAX_LOCAL_BYTES,
    Space.SHARED: MAX_SHARED_BYTES,
    Space.CONSTANT: MOST_BYTES,
}

_TYPES = {x.value: x for x in (BOOL, I64, U64, F32, F64)}
_BUILTINS = {
    repr(x): x for x in (*ir.THREAD, *ir.BLOCK, *ir.BLOCK_SIZE, *ir.GRID_SIZE, ir.SHARED_BYTES)
}
_ERRORS: dict[str, type[Exception]] = {x.__name__: x for x in (RaceError, DerivativeError)} | {
    name: getattr(builtins, name)
    for name in (
        *("Exception", "AssertionError", "RuntimeError", "NotImplementedError"),
        *("TypeError", "ValueError", "LookupError", "IndexError", "KeyError"),
        *("ArithmeticError", "FloatingPointError", "OverflowError", "ZeroDivisionError"),
    )
}


class PortableKernel(NamedTuple):
    """A kernel for any layout of its `tensors`, each of which has its own sizes and strides."""

    name: str
    position: Position
    debug: bool
    tensors: tuple[Array, ...]
    numbers: tuple[Value, ...]
    body: Block

    def scalars(self) -> list[Value]:
        layouts = [size for x in self.tensors for size in (*x.shape, *(x.strides or ()))]
        return [*layouts, *self.numbers]

    def function(self) -> Function:
        return Function(self.name, (*self.tensors, *self.scalars()), self.body)


def dumps(kernel: PortableKernel) -> str:
    data = json.dumps(_Writer().kernel(kernel), separators=(",", ":")).encode()
    if len(data) > MOST_BYTES:
        raise CompileError(
            f"Kernel {kernel.name} takes {len(data):,} bytes in a graph, and the limit is "
            f"{MOST_BYTES:,}.",
            kernel.position,
            "Pass its constant arrays as tensors.",
        )
    return f"{FORMAT}:{VERSION}:{base64.b64encode(zlib.compress(data)).decode()}"


def loads(text: str) -> PortableKernel:
    """A well-formed kernel, or a `CompileError`. `passes.harden` then makes it safe to run."""
    header, _, payload = text.rpartition(":")
    format, _, version = header.partition(":")
    if format == FORMAT and version.isdecimal() and version != str(VERSION):
        raise CompileError(
            f"A kernel in this graph has format version {version[:20]}, and this Refluent reads "
            f"version {VERSION}.",
            remedy="Upgrade Refluent, or export the program again.",
        )
    try:
        _require(header == f"{FORMAT}:{VERSION}", "it does not start as a kernel does")
        _require(len(payload) <= 2 * MOST_BYTES, "it is too large")
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(payload, validate=True), MOST_BYTES + 1)
        _require(len(data) <= MOST_BYTES, "it is too large")
        _require(inflater.eof and not inflater.unused_data, "it is cut short, or runs on")
        kernel = _Reader().kernel(**json.loads(data))
        verify(kernel.function())
    except (
        *(ValueError, TypeError, LookupError, OverflowError, RecursionError),
        *(zlib.error, InvalidIR),
    ) as error:
        reason = f"it mentions an unknown {error}" if isinstance(error, KeyError) else str(error)
        raise CompileError(
            f"A kernel in this graph is damaged: {reason[:300]}",
            remedy="Copy the file again, or export the program again.",
        ) from None
    return kernel


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _typed(data: Any, cls: type) -> Any:
    _require(type(data) is cls, f"a {type(data).__name__} stands where a {cls.__name__} must")
    return data


def _list(data: Any, most: int) -> list[Any]:
    _require(len(_typed(data, list)) <= most, f"a list has more than {most:,} items")
    return data


class _Attribute(NamedTuple):
    """How an operation's `attr` becomes plain data, and comes back given the operands."""

    write: Callable[[Any], Hashable]
    read: Callable[[Any, tuple[Value, ...]], Any]


def _one_of(*choices: str | None) -> _Attribute:
    known = {choice: choice for choice in choices}
    return _Attribute(known.__getitem__, lambda data, _: known[data])


def _write_fault(fault: Fault) -> Hashable:
    """A class that is not in the list becomes its nearest base that is, and starts the message."""
    listed = next(x for x in fault.error.__mro__ if x in _ERRORS.values())
    prefix = "" if listed is fault.error else f"{verbatim(fault.error.__qualname__)}: "
    return listed.__name__, prefix + fault.message, fault.remedy, fault.required


def _read_fault(data: Any, operands: tuple[Value, ...]) -> Fault:
    error, message, remedy, required = _typed(data, list)
    # Anything but `{}` would let the message read attributes, or ask for a huge width.
    fields = [x[1:] for x in string.Formatter().parse(_typed(message, str)) if x[1] is not None]
    _require(set(fields) <= {("", "", None)}, "a message has a field that is not {}")
    _require(len(fields) <= len(operands) - 2 <= _MOST_DETAILS, "a message lacks its details")
    remedy = None if remedy is None else _typed(remedy, str)
    return Fault(_ERRORS[error], message, remedy, _typed(required, bool))


def _read_line(data: Any, _: tuple[Value, ...]) -> tuple[str | None, ...]:
    return tuple(None if piece is None else _typed(piece, str) for piece in _typed(data, list))


# Every operation that the front end writes. Any other, or any other `attr`, is an error.
PORTABLE_OPERATIONS: dict[str, _Attribute] = {
    **dict.fromkeys((*PRIMITIVES, "if", "loop"), _one_of(None)),
    **dict.fromkeys(
        ("barrier", "grid_barrier", "block_count", "warp_barrier", "ballot"), _one_of(None)
    ),
    **dict.fromkeys(("load", "store"), _one_of(None, ir.Hint.MOVING)),
    "fence": _one_of(None, ir.Hint.SYSTEM),
    "atomic": _one_of(*ATOMICS),
    "shuffle": _one_of(*SHUFFLES),
    "check": _Attribute(_write_fault, _read_fault),
    "print": _Attribute(tuple, _read_line),
}


class _Writer:
    def __init__(self) -> None:
        self.values: dict[Value, int] = {}
        self.arrays: dict[Array, int] = {}
        self.positions: dict[Hashable, int] = {}
        self.attributes: dict[Hashable, int] = {}

    def kernel(self, kernel: PortableKernel) -> dict[str, Any]:
        self.arrays = {array: place for place, array in enumerate(kernel.tensors)}
        self.define(kernel.scalars())
        position, body = self.position(kernel.position), self.block(kernel.body)
        return {
            "name": kernel.name,
            "position": position,
            "debug": kernel.debug,
            "tensors": [[x.name, x.dtype.value, x.ndim] for x in kernel.tensors],
            "numbers": [x.type.value for x in kernel.numbers],
            "arrays": [self.array(x) for x in self.arrays if x.space is not Space.GLOBAL],
            "positions": list(self.positions),
            "attributes": list(self.attributes),
            "body": body,
        }

    def array(self, array: Array) -> list[Any]:
        shape = [size.value for size in array.shape if isinstance(size, Const)]
        data = None
        if array.data is not None:
            elements = array.data.astype(array.data.dtype.newbyteorder("<"))
            data = base64.b64encode(elements.tobytes()).decode()
        return [array.name, array.dtype.value, array.space.value, shape, data]

    def position(self, position: Position) -> int:
        caller = position.caller and self.position(position.caller)
        return _place(self.positions, (position.file, position.line, position.function, caller))

    def define(self, values: Iterable[Value]) -> list[str]:
        self.values.update((x, place) for place, x in enumerate(values, len(self.values)))
        return [x.type.value for x in values]

    def operand(self, value: Value) -> Any:
        if isinstance(value, Const):
            return [value.type.value, value.value.hex() if value.type.is_float else value.value]
        return repr(value) if isinstance(value, ir.Builtin) else self.values[value]

    def block(self, block: Block) -> list[Any]:
        types, ops = self.define(block.params), [self.operation(op) for op in block.ops]
        return [types, ops, [*map(self.operand, block.results)]]

    def operation(self, op: Op) -> list[Any]:
        operands, blocks = [*map(self.operand, op.operands)], [*map(self.block, op.blocks)]
        types, position = self.define(op.results), self.position(op.position)
        attribute = _place(self.attributes, PORTABLE_OPERATIONS[op.name].write(op.attr))
        array = op.array and _place(self.arrays, op.array)
        return [op.name, operands, types, position, attribute, array, blocks]


def _place(table: dict[Any, int], item: Hashable) -> int:
    return table.setdefault(item, len(table))


class _Reader:
    """Trusts nothing. Its tables are dicts, in which a negative or a missing place is an error."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self.arrays: dict[int | None, Array | None] = {None: None}
        self.positions: dict[int, Position] = {}
        self.attributes: dict[int, Any] = {}
        self.known: dict[tuple[str, int, int], Any] = {}  # Attributes that have been read.
        self.operations = 0

    def kernel(
        self, *, name: Any, position: Any, debug: Any, tensors: Any, numbers: Any, arrays: Any,
        positions: Any, attributes: Any, body: Any,
    ) -> PortableKernel:  # fmt: skip
        parameters = tuple(self.tensor(*x) for x in _list(tensors, _MOST_PARAMETERS))
        scalars = self.define(_list(numbers, _MOST_PARAMETERS))
        declared = [self.array(*x) for x in _list(arrays, MAX_OPERATIONS)]
        self.arrays.update(enumerate([*parameters, *declared]))
        self.attributes.update(enumerate(_list(attributes, MAX_OPERATIONS)))
        self.read_positions(_list(positions, 2 * MAX_OPERATIONS))
        block = self.block(body, depth=0)
        _require(not block.params and not block.results, "its body takes or gives values")
        heading = _typed(name, str), self.positions[position], _typed(debug, bool)
        return PortableKernel(*heading, parameters, scalars, block)

    def tensor(self, name: Any, dtype: Any, ndim: Any) -> Array:
        _require(0 <= _typed(ndim, int) <= _MOST_AXES, "a tensor has too many axes")
        shape, strides = self.define([I64.value] * ndim), self.define([I64.value] * ndim)
        return Array(_typed(name, str), DType(dtype), shape, strides=strides or None)

    def array(self, name: Any, dtype: Any, space: Any, sizes: Any, data: Any) -> Array:
        shape = tuple(Const(I64, _typed(size, int)) for size in _list(sizes, _MOST_AXES))
        array = Array(_typed(name, str), DType(dtype), shape, Space(space))
        is_constant, most = array.space is Space.CONSTANT, _MOST_ARRAY_BYTES[array.space]
        if not (array.is_dynamic and sizes == [FOREVER.value]):
            _require(min(sizes, default=0) >= (not is_constant), "an array has too few elements")
            elements = math.prod(max(size, 1) for size in sizes)
            _require(elements * array.dtype.itemsize <= most, "an array is too large")
        _require((data is not None) == is_constant, "only a constant array has contents")
        if is_constant:
            stored = np.dtype(array.dtype.value).newbyteorder("<")
            flat = np.frombuffer(base64.b64decode(data, validate=True), stored)
            flat = flat.view(np.uint8) if array.dtype is BOOL else flat  # So that it is 0 or 1.
            array.data = flat.reshape(sizes).astype(array.dtype.value)
        return array

    def read_positions(self, positions: list[Any]) -> None:
        depths: dict[int | None, int] = {None: 0}
        for place, (file, line, function, caller) in enumerate(positions):
            depths[place] = depths[caller] + 1
            _require(depths[place] <= _MOST_DEPTH, "its calls are nested too deeply")
            _require(0 <= _typed(line, int) < 2**31, "a line's number is out of range")
            # In angle brackets it names no file, so that no message quotes one of this machine's.
            where = f"<{_typed(file, str)}>", line, _typed(function, str)
            self.positions[place] = Position(*where, self.positions.get(caller))

    def define(self, types: Any) -> tuple[Value, ...]:
        values = tuple(Value(_TYPES[name]) for name in _typed(types, list))
        self.values.update(enumerate(values, len(self.values)))
        return values

    def operand(self, data: Any) -> Value:
        if not isinstance(data, list):
            return _BUILTINS[data] if isinstance(data, str) else self.values[data]
        name, value = data
        if (type := _TYPES[name]).is_float:
            return Const(type, float.fromhex(value))
        return Const(type, _typed(value, bool if type is BOOL else int))

    def operands(self, data: Any) -> tuple[Value, ...]:
        return tuple(map(self.operand, _typed(data, list)))

    def block(self, data: Any, depth: int) -> Block:
        _require(depth <= _MOST_DEPTH, "its branches and loops are nested too deeply")
        types, ops, results = data
        params = self.define(types)
        ops = [self.operation(op, depth) for op in _typed(ops, list)]
        return Block(params, ops, self.operands(results))

    def operation(self, data: Any, depth: int) -> Op:
        self.operations += 1
        _require(self.operations <= MAX_OPERATIONS, "it has too many operations")
        name, operands, types, position, attribute, array, blocks = data
        op = Op(name, self.operands(operands), (), self.positions[position])
        if (key := (name, attribute, len(op.operands))) not in self.known:
            self.known[key] = PORTABLE_OPERATIONS[name].read(
                self.attributes[attribute], op.operands
            )
        op.attr, op.array = self.known[key], self.arrays[array]
        op.blocks = tuple(self.block(block, depth + 1) for block in _list(blocks, 2))
        op.results = self.define(types)
        for result in op.results:
            result.op = op
        return op
