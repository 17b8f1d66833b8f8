"""Identities between primitives. None changes a floating-point result, so replays stay exact."""

from __future__ import annotations

import math

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.intervals import within
from refluent.compiler.analysis.ranges import Ranges
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import BOOL, F32, F64, DType
from refluent.compiler.ir import FALSE, TRUE, Const, Value

COMMUTATIVE = frozenset({"add", "mul", "scale", "and", "or", "xor", "eq", "ne"})


def simpler(
    b: Builder, ranges: Ranges, name: str, operands: tuple[Value, ...], type: DType
) -> Value | None:
    """Something simpler than this primitive, if there is. A lone constant operand comes last."""
    if name == "select":
        return _select(b, *operands)
    if name == "cast":
        return _cast(b, ranges, operands[0], type)
    if name in ("neg", "not") and (inner := producer(operands[0], name)):
        return inner[0]
    if name == "neg" and (factors := producer(operands[0], "scale")):
        return b.apply("scale", b.apply("neg", factors[0]), factors[1])  # Which can join a sum.
    if len(operands) != 2:
        return None
    x, y = operands
    constant = y.value if isinstance(y, Const) else None
    if x.type is BOOL:
        return _logic(name, x, y)
    if x.type.is_float:
        return None if constant is None else _float(b, name, x, constant)
    return _compare(ranges, name, x, y) or _integer(b, ranges, name, x, y, constant)


def _select(b: Builder, condition: Value, x: Value, y: Value) -> Value | None:
    if isinstance(condition, Const):
        return x if condition.value else y
    if x == y:
        return x
    if inner := producer(condition, "not"):
        return b.apply("select", inner[0], y, x)
    if (inner := producer(y, "select")) and inner[0] is condition:
        return b.apply("select", condition, x, inner[2])
    if y == FALSE or x == TRUE:
        return b.apply("and", condition, x) if y == FALSE else b.apply("or", condition, y)
    if x == FALSE and y == TRUE:
        return b.apply("not", condition)
    return None


def _cast(b: Builder, ranges: Ranges, x: Value, to: DType) -> Value | None:
    """Skips an earlier conversion that lost nothing."""
    if x.type is to:
        return x
    for source in producer(x, "cast"):
        if source.type.is_integer and x.type.is_integer:
            if within(ranges.interval(source), x.type.limits):
                return b.cast(source, to)
        elif source.type is BOOL or (source.type, x.type) == (F32, F64):
            return b.cast(source, to)
    return None


def _logic(name: str, x: Value, y: Value) -> Value | None:
    if name in ("and", "or") and (x == y or isinstance(y, Const)):
        return y if y == Const(BOOL, name == "or") else x
    return x if name == "xor" and y == FALSE else None


def _float(b: Builder, name: str, x: Value, constant: float) -> Value | None:
    if name in ("mul", "div", "scale") and abs(constant) == 1:
        return x if constant > 0 else b.apply("neg", x)
    if name == "scale" and constant == 0:
        return Const(x.type, 0)
    if name == "div" and abs(math.frexp(constant)[0]) == 0.5 and 1e-30 < abs(constant) < 1e30:
        return b.apply("mul", x, 1 / constant)
    return None


def _compare(ranges: Ranges, name: str, x: Value, y: Value) -> Value | None:
    if name in ("lt", "le"):
        strict = int(name == "lt")
        if ranges.at_most(x, y, strict):
            return TRUE
        return FALSE if ranges.at_most(y, x, 1 - strict) else None
    if name in ("eq", "ne") and (x is y or ranges.at_most(x, y, 1) or ranges.at_most(y, x, 1)):
        return Const(BOOL, (x is y) == (name == "eq"))
    if name == "below" and ranges.not_negative(x) and ranges.at_most(x, y, 1):
        return TRUE
    return None


def _integer(
    b: Builder, ranges: Ranges, name: str, x: Value, y: Value, constant: int | None
) -> Value | None:
    match name, constant:
        case ("add" | "sub" | "or" | "xor" | "shl" | "shr", 0) | ("mul" | "floordiv" | "quot", 1):
            return x
        case ("mul" | "and", 0) | ("mod" | "rem", 1):
            return Const(x.type, 0)
        case "sub", int():
            return b.apply("add", x, -constant)
        case "add", int() if (inner := producer(x, "add")) and isinstance(inner[1], Const):
            return b.apply("add", inner[0], inner[1].value + constant)
        case "add", None if (parts := producer(y, "mod")) and (product := producer(x, "mul")):
            is_quotient = producer(product[0], "floordiv") == parts and product[1] == parts[1]
            return parts[0] if is_quotient else None
        case "sub", None if x is y:
            return Const(x.type, 0)
        case "sub", None if (inner := producer(y, "sub")) and inner[0] is x:
            return inner[1]
        case "and", int() if ranges.not_negative(x) and constant & (constant + 1) == 0:
            return x if ranges.interval(x)[1] <= constant else None
        case "wrap", _ if ranges.not_negative(x):
            return x
        case "wrap", _ if ranges.interval(x)[1] < 0:
            return b.apply("add", x, y)
        case "min" | "max", _:
            for low, high in ((x, y), (y, x)):
                either = producer(low, "max") or (low,)
                if ranges.at_most(low, high) or all(ranges.at_most(z, high) for z in either):
                    return low if name == "min" else high
        case "mod" | "floordiv", _ if ranges.not_negative(x) and ranges.at_most(x, y, 1):
            return x if name == "mod" else Const(x.type, 0)
    return None
