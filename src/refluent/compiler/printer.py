"""The IR as text, for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from refluent.compiler.ir import Array, Block, Builtin, Const, Fault, Function, Op, Space, Value


def format_function(function: Function) -> str:
    return "\n".join(_Printer().function(function))


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Value | Array, int] = {}

    def name(self, item: Value | Array) -> str:
        if isinstance(item, Const | Builtin):
            return repr(item)
        number = self.numbers.setdefault(item, len(self.numbers))
        return f"@{item.name}.{number}" if isinstance(item, Array) else f"%{number}"

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def declare(self, items: Iterable[Value | Array]) -> str:
        return ", ".join(f"{self.name(item)}: {self.type(item)}" for item in items)

    def type(self, item: Value | Array) -> str:
        if isinstance(item, Value):
            return repr(item.type)
        return f"{item.dtype!r}[{'dynamic' if item.is_dynamic else self.names(item.shape)}]"

    def function(self, function: Function) -> Iterator[str]:
        yield f"function {function.name}({self.declare(function.params)}):"
        for array in function.arrays():
            if array.space is not Space.GLOBAL:
                yield f"  {array.space.value} {self.declare([array])}"
        yield from self.block(function.body, "  ")

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            target = f"{self.declare(op.results)} = " if op.results else ""
            yield f"{indent}{target}{self.operation(op)}  # line {op.position.line}"
            for index, inner in enumerate(op.blocks):
                if inner.ops or inner.results:
                    label = ("then", "else")[index] if op.name == "if" else "body"
                    yield f"{indent}  {label}({self.declare(inner.params)}):"
                    yield from self.block(inner, indent + "    ")
        if block.results:
            yield f"{indent}yield {self.names(block.results)}"

    def operation(self, op: Op) -> str:
        attr = op.attr.error.__name__ if isinstance(op.attr, Fault) else op.attr
        head = f"{op.name}<{attr}>" if isinstance(attr, str | tuple) else op.name
        if op.array is None:
            return f"{head} {self.names(op.operands)}".rstrip()
        place = f"{self.name(op.array)}[{self.names(op.indices)}]"
        return f"{head} {place} {self.names(op.operands[op.array.ndim :])}".rstrip()
