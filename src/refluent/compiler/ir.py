"""The intermediate representation: typed SSA with structured control flow.

A `Function` describes one thread. `operations.py` lists what it can do.

A loop's block takes `(iteration, *carried)` and gives `(go_on, *carried)`. It runs at most `count`
times, counting from 0, and stops early once `go_on` is false. A `while` has the count `FOREVER`,
unless `passes.whiles` finds its real one.

Indices are never negative and never checked by the access: they come out of a `check`, so that
the access depends on it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any, NamedTuple

import numpy as np

from refluent.compiler.dtypes import BOOL, F32, I64, DType
from refluent.compiler.errors import GENERATED, Position, describe

WARP = 32
MOST_THREADS = 1024  # In a block.
LEAST_SHARED_BYTES = 48 * 1024  # What a block can have on every GPU.
TAPE = "<tape>"  # The name of every tape, which no array of a user's can have.


class Hint(StrEnum):
    """The attributes that carry no data."""

    SYSTEM = "system"  # Of a fence that the host and other devices also observe.
    MOVING = "moving"  # Of a load and a store that copy an element, which need not have been set.
    CLEARING = "clearing"  # Of a store in a loop that zeroes its whole array.
    SCRATCH = "scratch"  # Of a store that comes before each read of what it stores.
    STREAMING = "streaming"  # Of a short loop that only loads and computes: loads can run ahead.
    NOT_VERSIONED = "not versioned"  # Of a loop that runs too little to be worth a leaner copy.
    BY_ALL = "by all"  # Of an `if` with a barrier, whose first side even inactive threads run.
    NO_WRAP = "no wrap"  # Of 32-bit arithmetic that cannot overflow.
    NORMAL = "normal"  # Of an `rsqrt` whose operand is never subnormal.


class Vectorised(NamedTuple):
    """The attribute of `length` loads, or stores, that a back end may make one instruction."""

    length: int


class Residents(NamedTuple):
    """The attribute of a loop that may use the registers of so many `threads` on a processor."""

    threads: int


Number = bool | int | float


class Value:
    """A scalar that is assigned once: a parameter, or a result of `op`."""

    __slots__ = ("op", "type")

    def __init__(self, type: DType, op: Op | None = None) -> None:
        self.type = type
        self.op = op


class Const(Value):
    """A constant, usable anywhere. Equal ones compare and hash as equal."""

    __slots__ = ("_key", "value")

    def __init__(self, type: DType, value: Number) -> None:
        super().__init__(type)
        self.value: Any = _representable(type, value)
        self._key = (type, float.hex(self.value) if type.is_float else self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{self.value}:{self.type!r}"


def _representable(type: DType, value: Number) -> Number:
    if type is BOOL:
        return bool(value)
    if type.is_integer:
        low = type.limits[0]
        return (int(value) - low) % 2**type.bits + low
    if type is F32 and value not in (0, 1):
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    return float(value)


TRUE, FALSE = Const(BOOL, True), Const(BOOL, False)
FOREVER = Const(I64, I64.limits[1])


class Builtin(Value):
    """A fact about the launch, usable anywhere. Each is one of the objects below."""

    __slots__ = ("axis", "kind")

    def __init__(self, kind: str, axis: int = 0) -> None:
        super().__init__(I64)
        self.kind = kind
        self.axis = axis

    def __repr__(self) -> str:
        return f"{self.kind}.{'xyz'[self.axis]}"


THREAD, BLOCK, BLOCK_SIZE, GRID_SIZE = (
    tuple(Builtin(kind, axis) for axis in range(3))
    for kind in ("thread", "block", "block_size", "grid_size")
)
SHARED_BYTES = Builtin("shared_bytes")  # The dynamic shared memory that the user asked for.
_ANY_LAUNCH: dict[Value, tuple[int, int]] = {
    **dict.fromkeys(THREAD, (0, MOST_THREADS - 1)),
    **dict.fromkeys(BLOCK_SIZE, (1, MOST_THREADS)),
    **dict.fromkeys((*BLOCK, SHARED_BYTES), (0, FOREVER.value)),
    **dict.fromkeys(GRID_SIZE, (1, FOREVER.value)),
}


class Space(Enum):
    """Where an array lives, and so which threads see it."""

    GLOBAL = "global"  # A parameter of the function.
    SHARED = "shared"  # One for each block.
    LOCAL = "local"  # One for each thread.
    CONSTANT = "constant"  # Read only; holds `data`.


@dataclass(eq=False, slots=True)
class Array:
    """A buffer. Rows and slices are the front end's business: accesses always index the whole.

    `name` is for messages only. Sizes and strides (in elements) are constants or parameters, and
    no strides means row-major. A shared array whose shape is `(FOREVER,)` is dynamic: all the
    user's dynamic arrays start at the same byte, and have `SHARED_BYTES` between them. Lowering
    gives each shared array its `offset`, in bytes, into the block's one buffer.

    Distinct global arrays never overlap one that is written, unless both are marked `aliased`.
    Offsets into a `large` array may need more than 31 bits.
    """

    name: str
    dtype: DType
    shape: tuple[Value, ...]
    space: Space = Space.GLOBAL
    strides: tuple[Value, ...] | None = None
    data: np.ndarray | None = None
    offset: Value | None = None
    shadow_of: Array | None = None
    aliased: bool = False
    large: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def original(self) -> Array:
        """The kernel's own array that this is a shadow of, at any remove, or else itself."""
        return self.shadow_of.original if self.shadow_of else self

    @property
    def is_dynamic(self) -> bool:
        return self.space is Space.SHARED and self.shape == (FOREVER,)


@dataclass(frozen=True, slots=True)
class Fault:
    """What a failed `check` raises. `message` has a `{}` for each of its integer details.

    A check that is not `required` may be dropped when nothing uses its result.
    """

    error: type[Exception]
    message: str
    remedy: str | None = None
    required: bool = True

    def exception(self, kernel: str, position: Position, details: list[int]) -> Exception:
        reason = f"{self.message.format(*details)} (in kernel {kernel})"
        return self.error(describe(reason, position, self.remedy))


@dataclass(eq=False)
class Lengths:
    """A loop's label: the most iterations in one run of it, and in all of a thread's runs."""

    run: Value = field(default_factory=lambda: Value(I64))
    overall: Value = field(default_factory=lambda: Value(I64))


@dataclass(eq=False, slots=True)
class Op:
    """One operation. Its entry in `operations.py` says what each name takes and gives."""

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...] = ()
    position: Position = GENERATED
    attr: Any = None
    array: Any = None  # An `Array` for the accesses.
    blocks: tuple[Block, ...] = ()

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.operands[: self.array.ndim]


@dataclass(eq=False, slots=True)
class Block:
    """A sequence of operations. It sees the values of the blocks around it."""

    params: tuple[Value, ...] = ()
    ops: list[Op] = field(default_factory=list)
    results: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        """Every operation in program order, each before those nested in it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(eq=False, slots=True)
class Function:
    """A kernel, or a scalar function if its body has results. `name` is for messages only.

    `bounds` holds the least and greatest value that a launch may give an integer parameter or a
    builtin.
    """

    name: str
    params: tuple[Any, ...]  # Each an `Array` or a `Value`.
    body: Block
    bounds: dict[Value, tuple[int, int]] = field(default_factory=dict)

    def arrays(self) -> list[Array]:
        """The arrays that it accesses, in order of first use."""
        return list(dict.fromkeys(op.array for op in self.body.walk() if op.array))

    def fixed_values(self) -> dict[Value, Value]:
        """The parameters and builtins that are the same in every launch."""
        return {x: Const(x.type, low) for x, (low, high) in self.bounds.items() if low == high}

    def launch_bounds(self) -> dict[Value, tuple[int, int]]:
        """`bounds`, and the widest possible for each builtin that they leave out."""
        return _ANY_LAUNCH | self.bounds

    def has_whole_warps(self) -> bool:
        """Whether its blocks are known to be a multiple of a warp."""
        return math.prod(self.fixed_block() or [1]) % WARP == 0

    def fixed_block(self) -> tuple[int, ...] | None:
        """The block's size, if every launch has the same."""
        low, high = zip(*(self.launch_bounds()[size] for size in BLOCK_SIZE), strict=True)
        return low if low == high else None
