"""One thread, as a generator that stops wherever it must wait for others."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

from refluent.compiler.errors import DerivativeError, describe
from refluent.compiler.interpreter.memory import Storage
from refluent.compiler.interpreter.races import Clock, RaceDetector
from refluent.compiler.ir import FOREVER, Array, Block, Const, Function, Op, Value
from refluent.compiler.operations import ACCESSES, COLLECTIVES
from refluent.compiler.primitives import PRIMITIVES, evaluate, scalar

_TURN = 16  # The iterations after which a `while` lets others run, as it may be waiting for them.

# It yields a collective with its operands and is sent the result, or yields `None` to pause.
Steps = Generator[tuple[Op, list[Any]] | None, Any, list[Any]]


class Environment(dict[Value, Any]):
    """NumPy scalars, by the value that they stand for."""

    def __missing__(self, constant: Const) -> Any:
        value = self[constant] = scalar(constant.type, constant.value)
        return value


class Thread:
    """`loops` holds each loop that it is in, with the iteration."""

    def __init__(
        self,
        function: Function,
        values: Environment,
        buffer_for: Callable[[Array, Thread], Storage],
        detector: RaceDetector | None = None,
        name: str = "",
    ) -> None:
        self.function = function
        self.values = values
        self.buffer_for = buffer_for
        self.detector = detector
        self.clock = Clock(name)
        self.buffers: dict[Array, Storage] = {}
        self.loops: list[tuple[Op, int]] = []

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> Steps:
        values = self.values
        values.update(zip(block.params, arguments, strict=True))
        for op in block.ops:
            operands = [values[operand] for operand in op.operands]
            if op.name in PRIMITIVES:
                values[op.result] = evaluate(op.name, op.result.type, *operands)
                continue
            if op.name == "if":
                results = yield from self.run(op.blocks[0 if operands[0] else 1])
            elif op.name == "loop":
                results = yield from self.loop(op, *operands)
            elif op.name in COLLECTIVES:
                result = yield op, operands
                results = [scalar(value.type, result) for value in op.results]
            elif op.name in ACCESSES:
                results = self.access(op, operands)
            else:
                results = self.effect(op, operands)
            values.update(zip(op.results, results, strict=True))
        return [values[result] for result in block.results]

    def loop(self, op: Op, count: Any, *initial: Any) -> Steps:
        carried, is_while = list(initial), op.operands[0] == FOREVER
        for iteration in range(count):
            self.loops.append((op, iteration))
            go_on, *carried = yield from self.run(op.blocks[0], [type(count)(iteration), *carried])
            self.loops.pop()
            if not go_on:
                break
            if is_while and iteration % _TURN == _TURN - 1:
                yield None
        return carried

    def access(self, op: Op, operands: list[Any]) -> list[Any]:
        array = op.array
        if array not in self.buffers:
            self.buffers[array] = self.buffer_for(array, self)
        buffer, values = self.buffers[array], operands[array.ndim :]
        offset = self.offset(array, operands[: array.ndim])
        if not 0 <= offset < len(buffer.elements):
            reason = (
                f"An unchecked index is outside `{array.name}` (in kernel {self.function.name})"
            )
            raise IndexError(describe(reason, op.position, "Turn `boundscheck` on to find it."))
        before = buffer.elements[offset]
        if op.name == "load":
            results = [buffer.load(offset)]
        elif op.name == "atomic":
            results = [buffer.atomic(op.attr, offset, *values)]
        else:
            results = []
            buffer.store(offset, *values)
        if self.detector:
            changed = before.tobytes() != buffer.elements[offset].tobytes()
            indices = [int(index) for index in operands[: array.ndim]]
            self.detector.access(self.clock, op, indices, buffer, offset, changed)
        return results

    def offset(self, array: Array, indices: list[Any]) -> int:
        if array.strides is not None:
            strides = (int(self.values[stride]) for stride in array.strides)
            return sum(int(index) * stride for index, stride in zip(indices, strides, strict=True))
        offset = int(indices[0]) if indices else 0
        for index, size in zip(indices[1:], array.shape[1:], strict=True):
            offset = offset * int(self.values[size]) + int(index)
        return offset

    def effect(self, op: Op, operands: list[Any]) -> list[Any]:
        if op.name == "check":
            value, holds, *details = operands
            # A launch drops the checks that only a rule's coefficients depend on.
            if not holds and (op.attr.required or op.attr.error is not DerivativeError):
                raise op.attr.exception(self.function.name, op.position, list(map(int, details)))
            return [value]
        if op.name == "opaque":
            return operands
        if op.name == "print":
            texts = map(str, operands)
            print("".join(next(texts) if piece is None else piece for piece in op.attr))
        else:
            assert op.name in ("fence", "prefetch"), f"unknown operation {op.name}"
        return []
