"""The table of all operations: each one's effects, type rule and attribute.

The pure ones come from `primitives`, which also has their values and derivatives. `op.attr` holds
an operation's attribute: one of the values that its entry lists, or an instance of a listed class.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from typing import Any

from refluent.compiler.dtypes import BOOL, F32, I32, I64, DType
from refluent.compiler.ir import Array, Fault, Hint, Lengths, Op, Residents, Space, Vectorised
from refluent.compiler.primitives import CONVERSIONS, PRIMITIVES, Primitive

Types = list[DType]
TypeRule = Callable[[Op, Types, Types], bool]  # From the operands' types, and the results'.

# `max` and `min` ignore a NaN operand and keep a stored one; `nanmax` and `nanmin` replace it.
# `inc` and `dec` wrap at the operand, as CUDA's do.
_INTEGER_ATOMICS = ("and", "or", "xor", "inc", "dec")
ATOMICS = ("add", "max", "min", "nanmax", "nanmin", *_INTEGER_ATOMICS, "exch", "cas")

# The lane read is `n % 32`, `lane - n`, `lane + n` or `lane ^ n`. Where that is outside the warp or
# the block, a thread gets its own value.
SHUFFLES = ("index", "up", "down", "xor")


class Effect(Flag):
    """What an operation does besides giving its results."""

    NONE = 0
    READS = auto()  # `op.array`.
    WRITES = auto()
    WAITS_FOR_WARP = auto()
    WAITS_FOR_BLOCK = auto()  # For those of its threads that are still running.
    FAILS = auto()
    OBSERVED = auto()  # By the host, or by other threads.


@dataclass(frozen=True, slots=True)
class Operation:
    is_well_typed: TypeRule
    effects: Effect = Effect.NONE
    attributes: tuple[Any, ...] = (None,)
    blocks: int = 0

    def accepts(self, attribute: Any) -> bool:
        return any(
            isinstance(attribute, x) if isinstance(x, type) else attribute == x
            for x in self.attributes
        )


def _signature(*takes: DType, gives: DType | None = None) -> TypeRule:
    return lambda op, given, made: given == [*takes] and made == [gives] * bool(gives)


def _primitive(primitive: Primitive, op: Op, takes: Types, gives: Types) -> bool:
    if len(takes) != primitive.arity or len(gives) != 1 or takes[-1] not in primitive.accepts:
        return False
    if op.name in CONVERSIONS:
        return op.name == "cast" or takes[0].bits == gives[0].bits
    first = BOOL if op.name == "select" else takes[-1]
    same = takes == [first, *[takes[-1]] * (len(takes) - 1)]
    return same and gives == [primitive.gives or takes[-1]]


def _access(values: int, results: int, op: Op, takes: Types, gives: Types) -> bool:
    array, element = op.array, [op.array.dtype.computed]
    indices = takes[: array.ndim]
    if len(indices) != array.ndim or not set(indices) <= {I32, I64}:
        return False
    is_allowed = not (values and array.space is Space.CONSTANT)
    return is_allowed and takes[array.ndim :] == element * values and gives == element * results


def _atomic(op: Op, takes: Types, gives: Types) -> bool:
    is_allowed = not (op.array.dtype.is_float and op.attr in _INTEGER_ATOMICS)
    return is_allowed and _access(1 + (op.attr == "cas"), 1, op, takes, gives)


def _check(op: Op, takes: Types, gives: Types) -> bool:
    return gives == takes[:1] and takes[1:2] == [BOOL] and all(x.is_integer for x in takes[2:])


def _if(op: Op, takes: Types, gives: Types) -> bool:
    agree = all(not side.params and [x.type for x in side.results] == gives for side in op.blocks)
    return takes == [BOOL] and agree


def _loop(op: Op, takes: Types, gives: Types) -> bool:
    params, results = ([x.type for x in xs] for xs in (op.blocks[0].params, op.blocks[0].results))
    is_counted = takes[:1] in ([I32], [I64])
    return is_counted and params == takes and results == [BOOL, *gives] and gives == takes[1:]


def _value_and_integer(op: Op, takes: Types, gives: Types) -> bool:
    return takes[1:] in ([I32], [I64]) and gives == takes[:1]


def _same(op: Op, takes: Types, gives: Types) -> bool:
    return len(takes) == 1 and gives == takes


def _print(op: Op, takes: Types, gives: Types) -> bool:
    return not gives and op.attr.count(None) == len(takes)


_OF_PRIMITIVE = (None, Hint.NO_WRAP, Hint.NORMAL)
_OF_ACCESS = (None, Hint.MOVING, Hint.CLEARING, Hint.SCRATCH, Vectorised)
_OF_LOOP = (None, Lengths, Residents, Hint.STREAMING, Hint.NOT_VERSIONED)
# A barrier with a set of arrays is there for those alone, and goes when their last write does.
_OF_BARRIER = (None, frozenset)
_FOR_WARP, _FOR_BLOCK = Effect.WAITS_FOR_WARP, Effect.WAITS_FOR_BLOCK

OPERATIONS: dict[str, Operation] = {
    **{
        k: Operation(partial(_primitive, x), attributes=_OF_PRIMITIVE)
        for k, x in PRIMITIVES.items()
    },
    # (indices) -> the element, widened to `dtype.computed`.
    "load": Operation(partial(_access, 0, 1), Effect.READS, _OF_ACCESS),
    # (indices, value), which is rounded or wrapped to the array's type.
    "store": Operation(partial(_access, 1, 0), Effect.WRITES, _OF_ACCESS),
    # (indices, value) -> the old value. `cas` takes the expected value, and then the new one.
    "atomic": Operation(_atomic, Effect.READS | Effect.WRITES, ATOMICS),
    # (value, condition, details) -> the value. It stops the thread unless the condition holds.
    "check": Operation(_check, Effect.FAILS, (Fault,)),
    # (condition) -> the results of `blocks[0]` if it holds, and else of `blocks[1]`.
    "if": Operation(_if, attributes=(None, Hint.BY_ALL), blocks=2),
    # (count, initial values) -> the final values. `ir.py` describes its block.
    "loop": Operation(_loop, attributes=_OF_LOOP, blocks=1),
    "barrier": Operation(_signature(), _FOR_BLOCK, _OF_BARRIER),
    # For every thread of the launch. `passes.grid_barriers` replaces it.
    "grid_barrier": Operation(_signature(), _FOR_BLOCK, _OF_BARRIER),
    # (condition) -> in how many of the block's threads it holds.
    "block_count": Operation(_signature(BOOL, gives=I64), _FOR_BLOCK, _OF_BARRIER),
    "warp_barrier": Operation(_signature(), _FOR_WARP, _OF_BARRIER),
    # (condition) -> an integer whose bit `k` is set if it holds in lane `k`.
    "ballot": Operation(_signature(BOOL, gives=I64), _FOR_WARP, _OF_BARRIER),
    # (value, n) -> another lane's value.
    "shuffle": Operation(_value_and_integer, _FOR_WARP, SHUFFLES),
    # Orders this thread's accesses, as the device sees them or as the whole system does.
    "fence": Operation(_signature(), Effect.OBSERVED, (None, Hint.SYSTEM)),
    # (values). The attribute has the line's pieces: text, or None for the next value.
    "print": Operation(_print, Effect.OBSERVED, (tuple,)),
    # In derivatives: (value, position) -> the value, which goes on the tape in the attribute.
    "keep": Operation(_value_and_integer, attributes=(Array,)),
    # (indices): a hint that the element will be loaded.
    "prefetch": Operation(partial(_access, 0, 0), Effect.READS | Effect.OBSERVED),
    # After `passes.versioning`: the primitive's result, or NaN for rare operands.
    "speculative_div": Operation(_signature(F32, F32, gives=F32)),
    "speculative_sqrt": Operation(_signature(F32, gives=F32)),
    # (value) -> the same, but no compiler can tell. So what follows from it is computed anew.
    "opaque": Operation(_same),
    # The rest are for the CPU, which runs a gang of threads in the lanes of a SIMD register.
    # (value) -> that of the first running lane, or the greatest of the running lanes'.
    "gang_first": Operation(_same),
    "gang_max": Operation(_same),
    # (consecutive indices, size) -> whether those of all running lanes are in bounds.
    "run_below": Operation(lambda op, takes, gives: takes == [I32, I32] and gives == [BOOL]),
    # (index, index) -> both elements, which are likely to be adjacent.
    "load_pair": Operation(lambda op, takes, gives: gives == [F32, F32], Effect.READS),
    # (index, four or eight values): adds their sums over the lanes, from that element on.
    "add_sums": Operation(lambda op, takes, gives: set(takes[1:]) == {F32}, Effect.WRITES),
    # (four values) -> within each group of four lanes, those of its first lane, its second...
    "transpose_fours": Operation(lambda op, takes, gives: takes == gives == [F32] * 4),
    # (index, factor, one or two transposed fours): as `add_sums` of the values times the factor.
    "add_products": Operation(lambda op, takes, gives: set(takes[1:]) == {F32}, Effect.WRITES),
    # (index, two or four values): each lane adds its own, to its element and those that follow.
    "add_rows": Operation(lambda op, takes, gives: set(takes[1:]) == {F32}, Effect.WRITES),
    # (iteration, go on), in the waiting loop that the attribute numbers: lets other gangs run.
    "pause": Operation(lambda op, takes, gives: takes[1:] == [BOOL], Effect.OBSERVED, (int,)),
    # (condition): if it holds, a waiting loop has changed something, so it is no deadlock.
    "progress": Operation(_signature(BOOL), Effect.OBSERVED),
}


def having(effects: Effect) -> frozenset[str]:
    """The names of the operations with any of these effects."""
    return frozenset(name for name, entry in OPERATIONS.items() if entry.effects & effects)


READS, WRITES, OBSERVED = having(Effect.READS), having(Effect.WRITES), having(Effect.OBSERVED)
ACCESSES = READS | WRITES
WARP_COLLECTIVES, BLOCK_COLLECTIVES = having(_FOR_WARP), having(_FOR_BLOCK)
COLLECTIVES = WARP_COLLECTIVES | BLOCK_COLLECTIVES
# They can be run again or left out: they change nothing and wait for nobody.
REPEATABLE = frozenset(OPERATIONS) - WRITES - OBSERVED - COLLECTIVES
