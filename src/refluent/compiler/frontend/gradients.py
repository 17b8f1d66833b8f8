"""`simt.grad`: the derivative of a device function, taken inside a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from refluent.compiler.analysis.flow import defined_in, uses
from refluent.compiler.derivatives import inner
from refluent.compiler.errors import RefluentError
from refluent.compiler.frontend import small, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import (
    Invocation,
    Item,
    NamedFields,
    Static,
    noun,
)
from refluent.compiler.frontend.numbers import as_float, float_type, is_real, number_kind
from refluent.compiler.frontend.twins import reconcile
from refluent.compiler.ir import Block, Const, Function, Value
from refluent.compiler.operations import COLLECTIVES, OBSERVED, WRITES
from refluent.compiler.passes.rewrite import Rewriter, Values


@dataclass(frozen=True)
class DeviceGradient:
    """What `simt.grad` and `simt.value_and_grad` give."""

    function: Any
    argnums: int | tuple[int, ...]
    with_value: bool

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise RefluentError(
            "The result of simt.grad can only be called inside a kernel.",
            remedy="Outside one, use torch.func.grad.",
        )


def grad(f: Any, argnums: int | tuple[int, ...] = 0) -> DeviceGradient:
    """A device function that gives the gradient of `f`, which returns one number.

    The gradient has the form of the argument that `argnums` names: a number, a small array, or a
    tuple or dataclass of these. With a tuple of `argnums` it gives a tuple of gradients.

    >>> force = -simt.grad(energy)(x[i], stiffness)
    """
    return DeviceGradient(f, argnums, with_value=False)


def value_and_grad(f: Any, argnums: int | tuple[int, ...] = 0) -> DeviceGradient:
    """As `grad`, but the function gives `(value, gradient)`.

    >>> distance, normal = simt.value_and_grad(signed_distance)(point)
    """
    return DeviceGradient(f, argnums, with_value=True)


def traced(e: Emitter, inputs: Values, write: Callable[[], Values]) -> Function:
    """What `write` emits, as a function of `inputs`. It may also use the kernel's values."""
    declared, twins = len(e.declared), len(e.twins)
    with e.nested(Block()) as block:
        block.results = tuple(write())
    reconcile(block, e.twins[twins:])
    for op in block.walk():
        is_foreign = op.name in WRITES and op.array not in e.declared[declared:]
        if is_foreign or op.name in COLLECTIVES | OBSERVED:
            e.position = op.position
            what = f"writes to {op.array.name}" if op.array else "prints, or waits for others"
            raise e.error(
                f"A function that is differentiated inside a kernel {what}.",
                "Have it only compute its result, and move this line to its caller.",
            )
    return Function("inner", tuple(inputs), block)


def spliced(
    e: Emitter, function: Function, change: Callable[[Function], Function], arguments: Values
) -> Values:
    """Emits `change(function)`. The passes see the kernel's own values as parameters."""
    outer = dict.fromkeys(uses(function.body)).keys() - defined_in(function.body)
    stand_ins = {x: Value(x.type) for x in outer if x.op and not isinstance(x, Const)}
    changed = change(Rewriter(stand_ins).run(function))
    b = Rewriter({new: old for old, new in stand_ins.items()})
    b.bind(function.params, arguments)
    b.block, start = e.block, len(e.block.ops)
    results = b.inline(changed.body)
    e.spend(len(e.block.ops) - start)
    return results


def call(
    e: Emitter, gradient: DeviceGradient, arguments: Sequence[Item], keywords: dict[str, Item]
) -> Item:
    is_several = isinstance(gradient.argnums, tuple)
    places: Any = gradient.argnums if is_several else (gradient.argnums,)
    if not all(type(k) is int and -len(arguments) <= k < len(arguments) for k in places):
        raise e.error(
            f"argnums is {gradient.argnums!r}, and the function is given {len(arguments)} "
            "arguments by position.",
            "Give the places of those to differentiate in, counting from 0.",
        )
    places, given = [k % len(arguments) for k in places], list(arguments)
    inputs: dict[Value, Value] = {}

    def stand_in(x: Any) -> Any:
        if not is_real(number_kind(x)):
            return x
        fresh = Value(float_type(e, x))
        inputs[fresh] = as_float(e, x, fresh.type)
        return fresh

    for k in dict.fromkeys(places):
        count, arguments = len(inputs), [*arguments]
        arguments[k] = small.frozen(e, arguments[k], stand_in)
        if len(inputs) == count:
            raise e.error(
                f"A gradient is asked for in {noun(given[k])}, which holds no float.",
                "Convert it with float(), or name another argument in argnums.",
            )

    def write() -> Values:
        own = [small.thawed(e, x) if k in places else x for k, x in enumerate(arguments)]
        f = gradient.function
        is_item = isinstance(f, Static | Invocation | NamedFields)
        result = e.frame.call(f if is_item else e.frame.lift(f, "f"), own, keywords)
        if isinstance(result, tuple) or small.is_array(result):
            raise e.error(
                f"simt.grad needs a function that returns one number, not {noun(result)}.",
                "Sum the result, or take one of its elements.",
            )
        y = views.number(e, result)
        return [as_float(e, y, float_type(e, y))]

    function = traced(e, [*inputs], write)
    value, *slopes = spliced(
        e, function, lambda f: inner.with_gradient(f, [*inputs]), [*inputs.values()]
    )
    slope_of = dict(zip(inputs, slopes, strict=True))

    def slope(x: Any) -> Value:
        return e.cast(slope_of[x], x.type) if x in slope_of else Const(value.type, 0)

    found = tuple([small.thawed(e, small.frozen(e, arguments[k], slope)) for k in places])
    result = found if is_several else found[0]
    return (value, result) if gradient.with_value else result
