"""Translating statements, and turning jumps into structured control flow."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial

from refluent.compiler.dtypes import I64
from refluent.compiler.frontend import methods, sequences, small, syntax, views
from refluent.compiler.frontend.emitter import Emitter, verbatim
from refluent.compiler.frontend.expressions import Expressions
from refluent.compiler.frontend.items import NONE, UNSET, ArrayView, Item, List, Small, Static, noun
from refluent.compiler.frontend.joins import select
from refluent.compiler.frontend.scope import (
    BROKE,
    GO_ON,
    RESULT,
    RETURNED,
    RUNNING,
    UNINTERRUPTED,
)
from refluent.compiler.ir import FALSE, FOREVER, TRUE, Const, Value

# Up to this depth, what follows a guard or an `elif` is nested within it, which tells later passes
# the most. Deeper in, it is laid out in a row and flags say what runs.
_NESTED_GUARDS = 16

_LEFT: dict[str, Item] = {RUNNING: FALSE, GO_ON: FALSE, RETURNED: TRUE}


class Statements(Expressions):
    """`locals` are the function's parameters and the names that it assigns."""

    def __init__(self, e: Emitter, locals: frozenset[str]) -> None:
        super().__init__(e)
        self.locals = locals
        self.loops = 0  # How many are open.

    def run(self, statements: Sequence[ast.stmt]) -> None:
        """Translates a block, given that it starts."""
        for k, statement in enumerate(statements, start=1):
            may_nest = self.e.depth < _NESTED_GUARDS
            if may_nest and (guard := syntax.absorb_rest(statement, statements, k)):
                self.visit(guard)
                return
            self.visit(statement)
            if self.scope.get(RUNNING) != TRUE:
                rest = statements[k:]
                for part in [rest] if may_nest else syntax.split_after_jumps(rest):
                    self._resume(part)
                return

    def _resume(self, statements: Sequence[ast.stmt]) -> None:
        """Translates statements that run only if no jump has been taken."""

        def resumed() -> None:
            self.scope.update(UNINTERRUPTED)
            self.run(statements)

        def skipped() -> None:
            self.scope.update({RUNNING: FALSE} if self.loops else _LEFT)

        if statements:
            self.scope.branch(self.scope.get(RUNNING), resumed, skipped)

    def _expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _pass(self, node: ast.Pass) -> None:
        pass

    def _functiondef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise self.e.error(
                "A function inside a kernel cannot have a decorator.",
                "Remove the decorator, or define the function outside the kernel.",
            )
        self.scope.assign(node.name, self.closure(node))

    def _assign(self, node: ast.Assign) -> None:
        first = node.targets[0]
        self.e.array_name = first.id if isinstance(first, ast.Name) else "an array"
        item = self.visit(node.value)
        for target in node.targets:
            self.bind(target, item)

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign(ast.Assign([node.target], node.value))

    def _augassign(self, node: ast.AugAssign) -> None:
        def updated(old: Item) -> Item:
            return self.operate(node.op, old, self.visit(node.value), in_place=True)

        if isinstance(node.target, ast.Name):
            new = updated(old := self.read(node.target.id))
            if isinstance(old, Small):
                self.e.written |= old.origins
            elif isinstance(old, ArrayView) and old.shape:
                self._update(old, new)
            else:
                self.scope.assign(node.target.id, new)
        elif isinstance(place := self._place(node.target), ArrayView):
            self._update(place, updated(views.element_or_row(self.e, place)))
        elif place:
            self._set_item(place, updated(sequences.subscript(self.e, *place)))

    def _update(self, place: ArrayView, new: Item) -> None:
        e = self.e
        is_whole = not any(window.root.dtype.is_float for window in place.windows)
        if isinstance(new, Small) and is_whole and small.dtype_of(e, new.elements).is_float:
            raise e.error(
                f"{place.name} holds integers, and cannot be updated with floats.",
                "Make it an array of floats, as np.zeros(3) is.",
            )
        views.store(e, place, new)

    def bind(self, target: ast.expr, item: Item) -> None:
        if isinstance(target, ast.Name):
            self.scope.assign(target.id, item)
        elif isinstance(target, ast.Tuple | ast.List):
            for inner, element in zip(target.elts, self._unpack(target.elts, item), strict=True):
                self.bind(inner.value if isinstance(inner, ast.Starred) else inner, element)
        elif isinstance(place := self._place(target), ArrayView):
            views.store(self.e, place, item)
        elif place:
            self._set_item(place, item)

    def _set_item(self, place: tuple[Item, Item], item: Item) -> None:
        methods.special(self.e, place[0], "__setitem__", place[1], item)

    def _unpack(self, targets: list[ast.expr], item: Item) -> Sequence[Item]:
        star = next((k for k, x in enumerate(targets) if isinstance(x, ast.Starred)), None)
        if star is None:
            return sequences.elements(self.e, item, len(targets))
        elements = sequences.elements(self.e, item)
        end = len(elements) - (len(targets) - star - 1)
        if end < star:
            raise self.e.error("There are too few values to unpack.", "Give fewer variables.")
        return (*elements[:star], List(elements[star:end]), *elements[end:])

    def _place(self, target: ast.expr) -> ArrayView | tuple[Item, Item] | None:
        """Where an assignment writes: part of an array, or a user's object and a key."""
        if not isinstance(target, ast.Subscript):
            raise self.e.error(
                "A kernel cannot assign to an attribute.", "Use a variable or an array's element."
            )
        if isinstance(array := self.visit(target.value), Small):
            self.e.written |= array.origins
            return None
        if array is UNSET and self.loops:  # If a later line assigns it, the loop is written again.
            self.e.require(FALSE, IndexError, "this array has not been assigned")
            return None
        if methods.overrides(self.e, array, "__setitem__"):
            return array, self.visit(target.slice)
        if not isinstance(array, ArrayView):
            raise self.e.error(
                f"Only the elements of an array can be assigned to, and this is {noun(array)}.",
                "For a list or a tuple that changes, use np.array(it).",
            )
        key = sequences.array_key(self.e, self.visit(target.slice))
        parts = key if isinstance(key, tuple) else (key,)
        if any(map(small.is_array, parts)):
            raise self.e.error(
                "An array cannot choose the elements to assign to.",
                "Loop over the indices. To take them as one index, write a[tuple(index)].",
            )
        return views.subscript(self.e, array, key)

    def _if(self, node: ast.If) -> None:
        is_chain = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
        if is_chain and self.e.depth >= _NESTED_GUARDS:
            self.run(syntax.flatten_chain(node))
            return
        condition = self.test(node.test)
        self.scope.branch(condition, partial(self.run, node.body), partial(self.run, node.orelse))

    def _while(self, node: ast.While) -> None:
        def iteration(_: Value) -> None:
            finish = partial(self.scope.update, {GO_ON: FALSE})
            self.scope.branch(self.test(node.test), partial(self.run, node.body), finish)

        self._loop(node, [node.test, *node.body], FOREVER, iteration)

    def _for(self, node: ast.For) -> None:
        source = sequences.series(self.e, self.visit(node.iter))

        def iteration(k: Value) -> None:
            self.bind(node.target, source.at(k))
            self.run(node.body)

        if source.unrolled and isinstance(source.count, Const):
            self._unroll(node, source.count.value, iteration)
        else:
            self._loop(node, [node.target, *node.body], source.count, iteration)

    def _loop(
        self,
        node: ast.For | ast.While,
        parts: list[ast.AST],
        count: Value,
        iteration: Callable[[Value], None],
    ) -> None:
        names = syntax.assigned_names(parts)
        if syntax.contains(node.body, (ast.Return, ast.Raise)):
            names += [RETURNED, RESULT]
        if node.orelse:
            names.append(BROKE)
        self.loops += 1
        self.scope.loop(node, count, names, iteration)
        self.loops -= 1
        self._after_loop(node)

    def _unroll(self, node: ast.For, count: int, iteration: Callable[[Value], None]) -> None:
        def copy(k: int) -> None:
            self.scope.update(UNINTERRUPTED)
            with self.e.visiting((node, k)):
                iteration(Const(I64, k))

        self.loops += 1
        for k in range(count):
            self.scope.branch(self.scope.get(GO_ON), partial(copy, k))
        self.loops -= 1
        self._after_loop(node)

    def _after_loop(self, node: ast.For | ast.While) -> None:
        returned, broke = self.scope.get(RETURNED), self.scope.get(BROKE)
        running = self.e.apply("not", returned)
        self.scope.update({RUNNING: running, GO_ON: running, BROKE: FALSE})
        if node.orelse:
            finished = select(self.e, broke, FALSE, running)
            self.scope.branch(finished, partial(self._else_of_loop, node.orelse))

    def _else_of_loop(self, statements: list[ast.stmt]) -> None:
        self.scope.update(UNINTERRUPTED)
        self.run(statements)

    def _break(self, node: ast.Break) -> None:
        self.scope.update({RUNNING: FALSE, GO_ON: FALSE, BROKE: TRUE})

    def _continue(self, node: ast.Continue) -> None:
        self.scope.update({RUNNING: FALSE})

    def _return(self, node: ast.Return) -> None:
        if node.value and (result := self.visit(node.value)) != NONE:
            self.give(result)
        self.scope.update(_LEFT)

    def give(self, result: Item) -> None:
        self.scope.update({RESULT: result})

    def _assert(self, node: ast.Assert) -> None:
        message = self._message(node.msg) if node.msg else "an assertion failed"
        self.e.require(self.test(node.test), AssertionError, message)

    def _raise(self, node: ast.Raise) -> None:
        called = node.exc if isinstance(node.exc, ast.Call) else None
        raised = called.func if called else node.exc
        error = self.visit(raised) if raised else NONE
        if not isinstance(error, Static) or not _takes_a_message(error.value):
            raise self.e.error(
                "A kernel can only raise an exception class that takes a message.",
                'Write, for instance, `raise ValueError("the reason")`.',
            )
        message = self._message(called.args[0]) if called and called.args else "raised"
        self.e.require(FALSE, error.value, message)
        self.scope.update(_LEFT)

    def _message(self, node: ast.expr) -> str:
        """A string if it is known now, or else the text of the expression."""
        item = self.visit(node) if isinstance(node, ast.Constant | ast.Name) else NONE
        text = item.value if isinstance(item, Static) else None
        return verbatim(text if isinstance(text, str) else ast.unparse(node))

    def _global(self, node: ast.Global) -> None:
        for name in node.names:
            if name in self.locals:
                raise self.e.error(
                    f"A kernel cannot assign to the global `{name}`.",
                    "Pass a tensor, and write the value into it.",
                )


def _takes_a_message(error: object) -> bool:
    if not isinstance(error, type) or not issubclass(error, Exception):
        return False
    try:
        error("a message")
    except Exception:
        return False
    return True
