"""Translating a kernel for the arguments of one launch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from refluent.compiler.analysis.memory import written_arrays
from refluent.compiler.dtypes import F32, F64, I64
from refluent.compiler.errors import CompileError
from refluent.compiler.frontend.bindings import Bindings
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.extremes import relax_extremes
from refluent.compiler.frontend.frame import Frame
from refluent.compiler.frontend.function import DeviceFunction, too_deep
from refluent.compiler.frontend.items import (
    Item,
    NamedFields,
    Narrow,
    Slice,
    Static,
    class_of,
    rebuild,
)
from refluent.compiler.frontend.numbers import weak
from refluent.compiler.frontend.twins import reconcile
from refluent.compiler.frontend.views import as_complex, subscript, whole_array
from refluent.compiler.ir import Array, Block, Const, Value


@dataclass(frozen=True, slots=True)
class Weak:
    """A Python float, passed as a float64. It takes the precision of the data that it meets."""

    value: Value


class Flipped:
    """The class of an argument `(array, Static(signs))`: the array, with each "-" axis reversed."""


class ComplexPairs:
    """The class of an argument `(array,)`: complex numbers, whose parts are its last axis."""


Argument: TypeAlias = "Array | Value | Narrow | Weak | Static | tuple[Argument, ...]"


def translate(
    function: DeviceFunction,
    arguments: Sequence[Argument],
    *,
    boundscheck: bool = True,
    debug: bool = False,
    bindings: Bindings | None = None,
    fixed_sizes: Mapping[Value, int] | None = None,
    captured: Sequence[object] = (),
) -> Block:
    """The body of the kernel `function`, or a `CompileError`, or `sizes.SizesNeeded`.

    Keyword-only `arguments` come after the others, and last one for each `captured` device array.
    The Python values that it reads are recorded in `bindings`.
    With `debug`, reading a variable that has not been assigned is a fault. The result holds dead
    code, and the count of a loop that does not run may be negative.
    """
    has_doubles = any(array.dtype is F64 for array in _arrays(arguments))
    writable, wrappers = frozenset[Hashable](), dict[Hashable, DeviceFunction]()
    while True:
        e = Emitter(F64 if has_doubles else F32, boundscheck, debug, bindings or Bindings())
        e.position, e.writable, e.wrappers = function.position, writable, wrappers
        e.fixed_sizes = fixed_sizes or {}
        e.sizes = {size for array in _arrays(arguments) for size in array.shape}
        try:
            _execute(e, function, arguments, captured)
        except CompileError:
            if e.written <= writable:  # Else it may come from a write that was left out.
                raise
        for array in written_arrays(e.block) & e.read_early.keys():
            e.written |= e.read_early[array]
        if e.written <= writable:
            break
        writable |= e.written
    reconcile(e.block, e.twins)
    relax_extremes(e.block)
    return e.block


def _execute(
    e: Emitter, function: DeviceFunction, arguments: Sequence[Argument], captured: Sequence[object]
) -> None:
    try:
        frame = Frame(e, function)
        frame.locate(frame.definition)
        for size, known in e.fixed_sizes.items():  # A traced graph can be given other sizes.
            message = f"an axis has {{}} elements, and the kernel was traced for {known}"
            e.require(e.apply("eq", size, known), ValueError, message, size)
        items, parameters = [_item(e, x) for x in arguments], function.signature.parameters
        e.captured = {id(x): items.pop() for x in reversed(captured)}
        keywords = [name for name, x in parameters.items() if x.kind is x.KEYWORD_ONLY]
        named = {name: items.pop() for name in reversed(keywords)}
        frame.execute(frame.match_arguments(items, named))
    except RecursionError:
        raise too_deep(e.position) from None


def _arrays(arguments: Sequence[Argument]) -> Iterator[Array]:
    for argument in arguments:
        if isinstance(argument, Array):
            yield argument
        elif isinstance(argument, tuple):
            yield from _arrays(argument)


def _item(e: Emitter, argument: Argument) -> Item:
    if isinstance(argument, Array):
        return whole_array(e, argument)
    if isinstance(argument, NamedFields) and argument.cls is Flipped:
        array, signs = argument
        key = tuple(Slice(step=Const(I64, -1 if sign == "-" else 1)) for sign in signs.value)
        return replace(subscript(e, whole_array(e, array), key), name=array.name)
    if isinstance(argument, NamedFields) and argument.cls is ComplexPairs:
        return as_complex(_item(e, argument[0]))  # type: ignore[arg-type]
    if isinstance(argument, tuple):
        return rebuild(class_of(argument), [_item(e, x) for x in argument])
    return weak(e, argument.value) if isinstance(argument, Weak) else argument
