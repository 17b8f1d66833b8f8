"""Translating expressions."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from refluent.compiler.dtypes import BOOL
from refluent.compiler.frontend import arithmetic, host, sequences, syntax
from refluent.compiler.frontend.attributes import attribute
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import NONE, Item, List, Series, Slice, Static, Text
from refluent.compiler.frontend.numbers import literal
from refluent.compiler.frontend.scope import Scope
from refluent.compiler.ir import FALSE, TRUE, Block, Const, Value
from refluent.compiler.primitives import PRIMITIVES

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.LShift: "shl", ast.RShift: "shr", ast.MatMult: "matmul",
}  # fmt: skip
_UNARY: dict[type, str] = {ast.UAdd: "pos", ast.USub: "neg", ast.Invert: "not"}
_COMPARISONS: dict[type, str] = {
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip


class Expressions(ABC):
    """The method `_name_of_node` translates a node of that class."""

    def __init__(self, e: Emitter) -> None:
        self.e = e
        self.scope = Scope(e)

    @abstractmethod
    def locate(self, node: ast.expr | ast.stmt) -> None:
        """Makes the line of `node` the position of operations and errors."""

    @abstractmethod
    def read(self, name: str) -> Item: ...

    @abstractmethod
    def call(
        self, function: Item, arguments: Sequence[Item], keywords: dict[str, Item]
    ) -> Item: ...

    @abstractmethod
    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Item: ...

    @abstractmethod
    def bind(self, target: ast.expr, item: Item) -> None: ...

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        e, outer = self.e, self.e.position
        self.locate(node)
        e.spend()
        translate = getattr(self, f"_{type(node).__name__.lower()}", None)
        if translate is None:
            raise e.error(*syntax.unsupported(node))
        result = translate(node)
        e.position = outer
        return result

    def test(self, node: ast.expr) -> Value:
        """Whether `node` is true. Here `and` and `or` need not keep their operands' values."""
        if not isinstance(node, ast.BoolOp):
            return arithmetic.truth(self.e, self.visit(node))
        result = self.test(node.values[0])
        for operand in node.values[1:]:
            name = "and" if isinstance(node.op, ast.And) else "or"
            result = self._short_circuit(name, result, operand, self.test)
        return result

    def _short_circuit(
        self, name: str, left: Value, node: ast.expr, right: Callable[[ast.expr], Value]
    ) -> Value:
        """`left and right(node)`, or `or`: a plain operation if the right side has no effect."""
        e, settled = self.e, FALSE if name == "and" else TRUE
        if isinstance(left, Const) or syntax.assigned_names([node]):
            sides = [lambda: right(node), lambda: settled]
            return self.scope.branch(left, *(sides if name == "and" else sides[::-1]))
        with e.nested(Block()) as block:
            block.results = (right(node),)
        if all(op.name in PRIMITIVES for op in block.ops):
            e.block.ops += block.ops
            return settled if block.results == (settled,) else e.apply(name, left, *block.results)
        blocks = (block, Block(results=(settled,)))
        return e.emit("if", (left,), (BOOL,), blocks=blocks if name == "and" else blocks[::-1])[0]

    def operate(
        self, operator: ast.operator, left: Item, right: Item, in_place: bool = False
    ) -> Item:
        return arithmetic.binary(self.e, _OPERATORS[type(operator)], left, right, in_place)

    def spread(self, nodes: Sequence[ast.expr]) -> tuple[Item, ...]:
        """The items of a tuple or of a call's arguments, with each `*x` expanded."""
        items: list[Item] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += sequences.elements(self.e, self.visit(node.value))
            else:
                items.append(self.visit(node))
        return self.e.bounded(tuple(items))

    def _constant(self, node: ast.Constant) -> Item:
        return host.lift(self.e, node.value, "a constant")

    def _name(self, node: ast.Name) -> Item:
        return self.read(node.id)

    def _namedexpr(self, node: ast.NamedExpr) -> Item:
        self.scope.assign(node.target.id, item := self.visit(node.value))
        return item

    def _tuple(self, node: ast.Tuple) -> Item:
        return self.spread(node.elts)

    def _list(self, node: ast.List) -> Item:
        return List(self.spread(node.elts))

    def _joinedstr(self, node: ast.JoinedStr) -> Item:
        raise self.e.error(
            "An f-string can only be given to print().", "Use a plain string, or print(a, b, ...)."
        )

    def _attribute(self, node: ast.Attribute) -> Item:
        return attribute(self.e, self.visit(node.value), node.attr)

    def _slice(self, node: ast.Slice) -> Item:
        return Slice(*[self.visit(x) if x else NONE for x in (node.lower, node.upper, node.step)])

    def _subscript(self, node: ast.Subscript) -> Item:
        item, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(item, Static) and isinstance(item.value, dict):
            return host.entry(self.e, item.value, key)
        return sequences.subscript(self.e, item, key)

    def _listcomp(self, node: ast.ListComp | ast.GeneratorExp) -> Item:
        """Unrolled. A generator's length need not be known, if it has one plain `for`."""
        e, first = self.e, node.generators[0]
        names = syntax.assigned_names([x.target for x in node.generators])
        source = sequences.series(e, self.visit(first.iter))

        def elements(depth: int, source: Item) -> Iterator[Item]:
            clause, is_last = node.generators[depth], depth + 1 == len(node.generators)
            for k, item in enumerate(sequences.elements(e, source)):
                with e.visiting((clause, k)):
                    self.bind(clause.target, item)
                    if not all(map(self._constant_test, clause.ifs)):
                        continue
                    if is_last:
                        yield self.visit(node.elt)
                    else:
                        yield from elements(depth + 1, self.visit(node.generators[depth + 1].iter))

        def element(k: Value) -> Item:
            with self.scope.private(names):
                self.bind(first.target, source.at(k))
                return self.visit(node.elt)

        is_plain = (
            isinstance(node, ast.GeneratorExp) and len(node.generators) == 1 and not first.ifs
        )
        if is_plain and not isinstance(source.count, Const):
            return Series(source.count, element)
        with self.scope.private(names):
            return e.bounded(List(elements(0, source)))

    _generatorexp = _listcomp

    def _constant_test(self, node: ast.expr) -> bool:
        if not isinstance(holds := self.test(node), Const):
            raise self.e.error(
                "The length of a comprehension must be known while compiling.",
                "Move the test into the element, as in `x if keep else 0`.",
            )
        return bool(holds.value)

    def _unaryop(self, node: ast.UnaryOp) -> Item:
        if isinstance(node.op, ast.Not):
            return self.e.apply("not", self.test(node.operand))
        if (value := syntax.integer_literal(node)) is not None:
            return literal(self.e, value)
        return arithmetic.unary(self.e, _UNARY[type(node.op)], self.visit(node.operand))

    def _binop(self, node: ast.BinOp) -> Item:
        chain: list[ast.BinOp] = []  # A long sum leans left, and is walked without recursion.
        first: ast.expr = node
        while (value := syntax.integer_literal(first)) is None and isinstance(first, ast.BinOp):
            chain.append(first)
            first = first.left
        result = self.visit(first) if value is None else literal(self.e, value)
        for link in reversed(chain):
            result = self.operate(link.op, result, self.visit(link.right))
        return result

    def _boolop(self, node: ast.BoolOp) -> Item:
        result = self.visit(node.values[0])
        for operand in node.values[1:]:
            result = self._keep_or_evaluate(node.op, result, operand)
        return result

    def _keep_or_evaluate(self, operator: ast.boolop, left: Item, right: ast.expr) -> Item:
        condition, is_and = arithmetic.truth(self.e, left), isinstance(operator, ast.And)
        if isinstance(left, Value) and left.type is BOOL and syntax.is_boolean(right):
            return self._short_circuit("and" if is_and else "or", condition, right, self.test)
        sides = [lambda: self.visit(right), lambda: left]
        result = self.scope.branch(condition, *(sides if is_and else sides[::-1]))
        return sequences.usable(self.e, result, "This expression")

    def _ifexp(self, node: ast.IfExp) -> Item:
        condition = self.test(node.test)
        result = self.scope.branch(
            condition, lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        )
        return sequences.usable(self.e, result, "This expression")

    def _compare(self, node: ast.Compare) -> Item:
        if len(node.ops) == 1:
            return self._link(node.ops[0], self.visit(node.left), self.visit(node.comparators[0]))

        def links_from(k: int, left: Item) -> Value:
            right = self.visit(node.comparators[k])
            holds = arithmetic.truth(self.e, self._link(node.ops[k], left, right))
            if k + 1 == len(node.ops):
                return holds
            return self._short_circuit("and", holds, node, lambda _: links_from(k + 1, right))

        return links_from(0, self.visit(node.left))

    def _link(self, operator: ast.cmpop, left: Item, right: Item) -> Item:
        if type(operator) in _COMPARISONS:
            return arithmetic.comparison(self.e, _COMPARISONS[type(operator)], left, right)
        if isinstance(operator, ast.In | ast.NotIn):
            holds = arithmetic.contains(self.e, right, left)
        else:
            holds = arithmetic.identical(self.e, left, right)
        return self.e.apply("not", holds) if isinstance(operator, ast.NotIn | ast.IsNot) else holds

    def _lambda(self, node: ast.Lambda) -> Item:
        return self.closure(node)

    def _call(self, node: ast.Call) -> Item:
        function = self.visit(node.func)
        if isinstance(function, Static) and function.value is print:
            arguments = tuple(self._printed(argument) for argument in node.args)
        else:
            arguments = self.spread(node.args)
        keywords = {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise self.e.error("`**` cannot pass arguments in a kernel.", "Name each one.")
            keywords[keyword.arg] = self.visit(keyword.value)
        with self.e.visiting(node):
            return self.call(function, arguments, keywords)

    def _printed(self, node: ast.expr) -> Item:
        """An argument of `print`, where an f-string is a `Text` of its parts."""
        if not isinstance(node, ast.JoinedStr):
            return self.visit(node)
        parts = [x.value if isinstance(x, ast.FormattedValue) else x for x in node.values]
        return Text(map(self.visit, parts))
