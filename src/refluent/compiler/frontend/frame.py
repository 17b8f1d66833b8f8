"""One call of a function: finding its names, and inlining what it calls in turn."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any

from refluent.compiler.errors import CompileError, Position, RaceError
from refluent.compiler.frontend import host, rules, sequences, syntax
from refluent.compiler.frontend.emitter import OPERATIONS_PER_CALL, Emitter
from refluent.compiler.frontend.function import Definition, DeviceFunction
from refluent.compiler.frontend.intrinsics import FUNCTIONS, Intrinsic, Routine, substitute
from refluent.compiler.frontend.intrinsics.python import to_float
from refluent.compiler.frontend.items import NONE, UNSET, Call, Item, Static, noun, rebuild
from refluent.compiler.frontend.numbers import cast
from refluent.compiler.frontend.objects import as_dtype, python_function, qualified_name
from refluent.compiler.frontend.scope import RESULT
from refluent.compiler.frontend.statements import Statements
from refluent.compiler.frontend.views import number
from refluent.compiler.ir import Block

Keywords = dict[str, Item]

_MISSING = object()
_signature = cache(inspect.signature)


@dataclass(frozen=True, eq=False)
class Closure:
    """A `def` or a `lambda` inside a kernel."""

    definition: Definition
    parent: Frame
    defaults: dict[str, Item]


class Frame(Statements):
    """`function` gives the globals. `definition` is its own, or that of a closure in `parent`."""

    def __init__(
        self,
        e: Emitter,
        function: DeviceFunction,
        definition: Definition,
        caller: Frame | None = None,
        parent: Frame | None = None,
    ) -> None:
        self.body = syntax.statements_of(definition)
        super().__init__(e, syntax.local_names(definition))
        self.function, self.definition = function, definition
        self.name: str = getattr(definition, "name", "<lambda>")
        self.caller, self.parent = caller, parent
        self.called_at = e.position if caller else None
        self.finished = False
        self._positions: dict[int, Position] = {}

    def execute(self, arguments: Keywords) -> Item:
        for name, item in arguments.items():
            self.scope.assign(name, item)
        self.run(self.body)
        self.finished = True
        result = self.scope.get(RESULT)
        subject = f"The result of {self.name}"
        return NONE if result is None else sequences.usable(self.e, result, subject)

    def give(self, result: Item) -> None:
        if self.caller is None:
            raise self.e.error(
                "A kernel cannot return a value.", "Write it into an array that is passed in."
            )
        super().give(result)

    def locate(self, node: ast.expr | ast.stmt) -> None:
        if isinstance(self.function, Routine):
            return  # The user's line says more than ours.
        if node.lineno not in self._positions:
            file = self.function.py_func.__code__.co_filename
            self._positions[node.lineno] = Position(file, node.lineno, self.name, self.called_at)
        self.e.position = self._positions[node.lineno]

    def read(self, name: str) -> Item:
        item = self.scope.get(name)
        if item is None and name not in self.locals:
            return self.parent.read(name) if self.parent else self._free_variable(name)
        if self.e.debug:
            message = f"`{name}` is read before it is assigned"
            self.e.require(self.scope.is_assigned(name), RaceError, message)
        return UNSET if item is None else sequences.usable(self.e, item, f"`{name}`")

    def _free_variable(self, name: str) -> Item:
        e, function = self.e, self.function.py_func
        if name in function.__code__.co_freevars:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            found = e.bindings.watch(cell, name, partial(_contents, cell))
        else:
            space = function.__globals__
            found = e.bindings.watch(space, name, partial(space.get, name, _MISSING))
            found = getattr(builtins, name, _MISSING) if found is _MISSING else found
        if found is _MISSING:
            known = [*self.locals, *function.__globals__, *dir(builtins)]
            raise e.error(f"`{name}` is not defined.", host.suggestion(name, known))
        return host.lift(e, found, name)

    def closure(self, node: Definition) -> Item:
        parameters = syntax.signature(node).parameters.values()
        defaults = {x.name: self.visit(x.default) for x in parameters if x.default is not x.empty}
        return Static(Closure(node, self, defaults))

    def call(self, function: Item, arguments: Sequence[Item], keywords: Keywords) -> Item:
        e = self.e
        if isinstance(function, Call):
            return self.call(Static(function.function), (*function.arguments, *arguments), keywords)
        if not isinstance(function, Static):
            remedy = "Remove the brackets: an array's size, shape and ndim are attributes."
            raise e.error(f"Only a function can be called, and this is {noun(function)}.", remedy)
        obj = function.value
        if isinstance(obj, DeviceFunction):
            return self._call_device_function(obj, arguments, keywords)
        if isinstance(obj, Closure):
            return self._call_closure(obj, arguments, keywords)
        name = obj.path if isinstance(obj, Intrinsic) else qualified_name(obj)
        if name in FUNCTIONS:
            return self._call_intrinsic(name, FUNCTIONS[name], arguments, keywords)
        if not isinstance(obj, str) and (dtype := as_dtype(obj)):
            if len(arguments) != 1 or keywords:
                raise e.error("A cast takes one number.", f"Write {dtype.value}(x).")
            (x,) = arguments
            return cast(e, number(e, to_float(e, x) if isinstance(x, Static) else x), dtype)
        if isinstance(obj, type) and issubclass(obj, tuple) and hasattr(obj, "_fields"):
            given = self._match(obj.__name__, inspect.signature(obj), arguments, keywords)
            return e.bounded(rebuild(obj, given.values()))
        if plain := python_function(obj):
            return self._call_device_function(_wrapped(plain, e), arguments, keywords)
        raise e.error(
            f"A kernel cannot call {noun(function)}.",
            substitute(name) or "Write it as a device function, or compute it before the launch.",
        )

    def _call_intrinsic(
        self, name: str, write: Callable[..., Any], arguments: Sequence[Item], keywords: Keywords
    ) -> Item:
        if isinstance(write, Routine):
            return self._call_device_function(write, arguments, keywords)
        try:
            _signature(write).bind(self.e, *arguments, **keywords)
        except TypeError as mismatch:
            parameters = list(_signature(write).parameters.values())[1:]
            raise self._mismatch(name, parameters, mismatch) from None
        result = write(self.e, *arguments, **keywords)
        if isinstance(result, Call):
            return self.call(result, (), {})
        return NONE if result is None else result

    def _call_closure(
        self, closure: Closure, arguments: Sequence[Item], keywords: Keywords
    ) -> Item:
        parent, definition = closure.parent, closure.definition
        if parent.finished:
            raise self.e.error(
                f"This function is called after {parent.name}, which defined it, has returned.",
                "Define it outside the kernel, and pass it what it needs.",
            )
        frame = Frame(self.e, parent.function, definition, self, parent)
        given = self._match(
            frame.name, syntax.signature(definition), arguments, keywords, closure.defaults
        )
        return self._inline(frame, given)

    def _call_device_function(
        self, function: DeviceFunction, arguments: Sequence[Item], keywords: Keywords
    ) -> Item:
        e = self.e
        frame = Frame(e, function, function.definition, self)
        given = frame.match_arguments(arguments, keywords)
        if isinstance(function, Routine):
            return self._inline(frame, given, may_recur=True)
        result = self._inline(frame, given)
        rule = e.bindings.watch(function, "rule", partial(getattr, function, "rule"))
        if rule is None:
            return result
        values = tuple(given.values())
        if sum(x.function is rule for x in self._stack()) >= rules.HIGHEST_ORDER:
            return rules.attach_unknown(e, result, values)
        frame = Frame(e, rule, rule.definition, self)
        start = len(e.block.ops)
        with e.visiting("rule"):
            slopes = self._inline(frame, frame.match_arguments(values, {}), may_recur=True)
        outer = e.position
        frame.locate(rule.definition)
        result = rules.attach(e, result, values, slopes, Block(ops=e.block.ops[start:]))
        e.position = outer
        return result

    def _stack(self) -> list[Frame]:
        return [self, *self.caller._stack()] if self.caller else [self]

    def _inline(self, frame: Frame, arguments: Keywords, may_recur: bool = False) -> Item:
        e = self.e
        if not may_recur and any(x.definition is frame.definition for x in self._stack()):
            raise e.error(
                f"{frame.name} calls itself, and kernels have no recursion.",
                "Use a loop, with a simt.local.array as the stack if it needs one.",
            )
        e.spend(OPERATIONS_PER_CALL)
        with e.nested(e.block):
            return frame.execute(arguments)

    def match_arguments(self, arguments: Sequence[Item], keywords: Keywords) -> Keywords:
        """An item for each parameter of this frame's function."""
        return self._match(self.name, self.function.signature, arguments, keywords)

    def _match(
        self,
        name: str,
        signature: inspect.Signature,
        arguments: Sequence[Item],
        keywords: Keywords,
        defaults: Keywords | None = None,
    ) -> Keywords:
        parameters = list(signature.parameters.values())
        if any(x.kind is x.VAR_KEYWORD for x in parameters):
            raise self.e.error(f"{name} takes `**` arguments.", "Name each parameter.")
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as mismatch:
            raise self._mismatch(name, parameters, mismatch) from None

        def default(parameter: inspect.Parameter) -> Item:
            if parameter.kind is parameter.VAR_POSITIONAL:
                return ()
            return host.lift(self.e, parameter.default, parameter.name)

        given = (defaults or {}) | bound.arguments
        return {x.name: given[x.name] if x.name in given else default(x) for x in parameters}

    def _mismatch(
        self, name: str, parameters: list[inspect.Parameter], mismatch: TypeError
    ) -> CompileError:
        name = name.removeprefix("builtins.").removeprefix("method")
        usage = ", ".join("*" * (x.kind is x.VAR_POSITIONAL) + x.name for x in parameters)
        return self.e.error(f"Wrong arguments for {name}: {mismatch}.", f"Call {name}({usage}).")


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _wrapped(function: FunctionType, e: Emitter) -> DeviceFunction:
    """One wrapper for each plain function, so that recursion is noticed."""
    if function not in e.wrappers:
        e.wrappers[function] = DeviceFunction(function)
    return e.wrappers[function]
