"""One call of a function: finding its names, and inlining what it calls in turn."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from refluent.compiler.errors import CompileError, Position, RaceError
from refluent.compiler.frontend import (
    adjoints,
    arithmetic,
    attributes,
    gradients,
    host,
    methods,
    rules,
    sequences,
    small,
    syntax,
    ufuncs,
)
from refluent.compiler.frontend.emitter import OPERATIONS_PER_CALL, Emitter
from refluent.compiler.frontend.function import DeviceFunction
from refluent.compiler.frontend.intrinsics import (
    FUNCTIONS,
    Intrinsic,
    Routine,
    is_elementwise,
    substitute,
)
from refluent.compiler.frontend.intrinsics.python import to_float
from refluent.compiler.frontend.items import (
    NONE,
    UNSET,
    ZERO,
    Invocation,
    Item,
    Static,
    noun,
    rebuild,
)
from refluent.compiler.frontend.numbers import cast, constant_integer
from refluent.compiler.frontend.objects import (
    MISSING,
    as_dtype,
    is_overridden,
    python_function,
    qualified_name,
)
from refluent.compiler.frontend.scope import RESULT
from refluent.compiler.frontend.source import Definition
from refluent.compiler.frontend.statements import Statements
from refluent.compiler.frontend.views import number
from refluent.compiler.ir import Block, Value

Keywords = dict[str, Item]

_signature = cache(inspect.signature)


@dataclass(frozen=True, eq=False)
class Closure:
    """A `def` or a `lambda` inside a kernel."""

    definition: Definition
    parent: Frame
    defaults: dict[str, Item]


class Frame(Statements):
    """`function` gives the globals. The body is its own, or that of a `closure` within it."""

    def __init__(
        self,
        e: Emitter,
        function: DeviceFunction,
        caller: Frame | None = None,
        closure: Closure | None = None,
    ) -> None:
        if not isinstance(function, Routine):  # A reloader may give the function other code.
            e.bindings.watch(
                function.py_func, "code", partial(getattr, function.py_func, "__code__")
            )
        definition = closure.definition if closure else function.definition
        self.body = syntax.statements_of(definition)
        super().__init__(e, syntax.local_names(definition))
        self.function, self.definition = function, definition
        self.name: str = getattr(definition, "name", "<lambda>")
        self.caller = caller
        self.parent: Frame | None = closure.parent if closure else None
        self.started = e.spent
        self.called_at = e.position if caller else None
        self.finished = False
        self._positions: dict[int, Position] = {}

    def execute(self, arguments: Keywords) -> Item:
        for name, item in arguments.items():
            self.scope.assign(name, item)
        self.e.frame = self
        self.run(self.body)
        self.e.frame = self.caller or self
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
            found = e.bindings.watch(space, name, partial(space.get, name, MISSING))
            found = getattr(builtins, name, MISSING) if found is MISSING else found
        if found is MISSING:
            known = [*self.locals, *function.__globals__, *dir(builtins)]
            raise e.error(f"`{name}` is not defined.", host.suggestion(name, known))
        return host.lift(e, found, name)

    def method(self, item: Item, name: str) -> Item:
        return attributes.method(self.e, item, name)

    def attribute(self, item: Item, name: str) -> Item:
        return attributes.attribute(self.e, item, name)

    def lift(self, obj: Any, name: str) -> Item:
        return host.lift(self.e, obj, name)

    def truth(self, item: Item) -> Value:
        return arithmetic.truth(self.e, item)

    def closure(self, node: Definition) -> Item:
        parameters = syntax.signature(node).parameters.values()
        defaults = {x.name: self.visit(x.default) for x in parameters if x.default is not x.empty}
        return Static(Closure(node, self, defaults))

    def call(self, function: Item, arguments: Sequence[Item], keywords: Keywords) -> Item:
        e = self.e
        if isinstance(function, Invocation):
            return self.call(Static(function.function), (*function.arguments, *arguments), keywords)
        if (result := self._call_object(function, arguments, keywords)) is not None:
            return result
        if not isinstance(function, Static):
            remedy = "Remove the brackets: an array's size, shape and ndim are attributes."
            raise e.error(f"Only a function can be called, and this is {noun(function)}.", remedy)
        obj = function.value
        if obj is super:
            return self._super(arguments)
        if obj is iter and self.name == "__iter__" and len(arguments) == 1:
            return sequences.series(e, arguments[0])  # Elsewhere it would have to keep its place.
        name = obj.path if isinstance(obj, Intrinsic) else qualified_name(obj)
        if obj is gradients.grad or obj is gradients.value_and_grad:
            return self._gradient_of(obj, *arguments, **keywords)
        if name in FUNCTIONS and is_elementwise(name):
            return ufuncs.call(e, self._call_intrinsic, name, arguments, keywords)
        if name in FUNCTIONS:
            return self._call_intrinsic(name, FUNCTIONS[name], arguments, keywords)
        if not isinstance(obj, str) and (dtype := as_dtype(obj)):
            if len(arguments) != 1 or keywords:
                raise e.error("A cast takes one number.", f"Write {dtype.value}(x).")
            (x,) = arguments
            if small.is_array(x):
                return FUNCTIONS["numpy.array"](e, x, function)
            return cast(e, number(e, to_float(e, x) if isinstance(x, Static) else x), dtype)
        if isinstance(obj, type) and issubclass(obj, tuple):
            return self._construct(obj, arguments, keywords)
        if isinstance(obj, type) and dataclasses.is_dataclass(obj):
            return self._construct_dataclass(obj, arguments, keywords)
        if isinstance(obj, FunctionType) and str(obj.__module__).startswith("namedtuple_"):
            return self._fill_fields(obj, arguments, keywords)
        if plain := python_function(obj):
            return self._call_device_function(_wrapped(plain, e), arguments, keywords)
        raise e.error(
            f"A kernel cannot call {noun(function)}.",
            substitute(name) or "Write it as a device function, or compute it before the launch.",
        )

    def _call_object(
        self, function: Item, arguments: Sequence[Item], keywords: Keywords
    ) -> Item | None:
        """Calls the user's own code, unless it is a plain function."""
        obj = function.value if isinstance(function, Static) else None
        if isinstance(obj, DeviceFunction):
            return self._call_device_function(obj, arguments, keywords)
        if isinstance(obj, gradients.DeviceGradient):
            return gradients.call(self.e, obj, arguments, keywords)
        if isinstance(obj, Closure):
            return self._call_closure(obj, arguments, keywords)
        if isinstance(obj, MethodType):
            receiver = self.lift(obj.__self__, obj.__name__)
            return self.call(Static(obj.__func__), (receiver, *arguments), keywords)
        if methods.overrides(self.e, function, "__call__") and not inspect.isroutine(obj):
            return self.call(self.method(function, "__call__"), arguments, keywords)
        return None

    def _construct(self, cls: type, arguments: Sequence[Item], keywords: Keywords) -> Item:
        new = methods.lookup(self.e, cls, "__new__")
        new = new.__func__ if isinstance(new, staticmethod) else new
        record = self.call(Static(new), (Static(cls), *arguments), keywords)
        if is_overridden(cls, "__init__"):
            self.call(self.method(record, "__init__"), arguments, keywords)
        return record

    def _construct_dataclass(self, cls: Any, arguments: Sequence[Item], keywords: Keywords) -> Item:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        signature = inspect.signature(cls)
        if is_overridden(cls, "__init__") or signature.parameters.keys() != fields.keys():
            raise self.e.error(
                f"A kernel can make a {cls.__name__} only if it takes exactly its fields.",
                "Make it outside the kernel, or remove its __init__ and any init=False.",
            )

        def default(name: str) -> Item:
            factory = fields[name].default_factory
            if factory is dataclasses.MISSING:
                return self.lift(fields[name].default, name)
            return self.call(Static(factory), (), {})

        given = self._match(cls.__name__, signature, arguments, keywords, default)
        record = self.e.bounded(rebuild(cls, [given[name] for name in fields]))
        methods.special(self.e, record, "__post_init__")
        return record

    def _gradient_of(self, make: Any, /, f: Item = NONE, argnums: Item = ZERO) -> Item:
        role = "Each of argnums"
        if isinstance(argnums, tuple):
            return Static(make(f, tuple([constant_integer(self.e, x, role) for x in argnums])))
        return Static(make(f, constant_integer(self.e, argnums, role)))

    def _fill_fields(
        self, new: FunctionType, arguments: Sequence[Item], keywords: Keywords
    ) -> Item:
        """The `__new__` that `namedtuple` writes."""
        if not arguments or not isinstance(cls := arguments[0], Static):
            raise self.e.error("`__new__` takes the class first.", "Pass `cls`.")
        _, *fields = inspect.signature(new).parameters.values()
        signature, default = inspect.Signature(fields), partial(self._default, new)
        given = self._match(cls.value.__name__, signature, arguments[1:], keywords, default)
        return self.e.bounded(rebuild(cls.value, given.values()))

    def _super(self, arguments: Sequence[Item]) -> Item:
        if not arguments and "__class__" in self.function.py_func.__code__.co_freevars:
            first = list(syntax.signature(self.definition).parameters)[:1]
            arguments = [self.read(name) for name in ("__class__", *first)]
        if len(arguments) != 2 or not isinstance(cls := arguments[0], Static):
            raise self.e.error("super() only works in a method.", "Call the base's method by name.")
        return Static(attributes.Super(cls.value, arguments[1]))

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
        if isinstance(result, Invocation):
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
        frame, signature = (
            Frame(self.e, parent.function, self, closure),
            syntax.signature(definition),
        )
        given = self._match(
            frame.name, signature, arguments, keywords, closure.defaults.__getitem__
        )
        return self._inline(frame, given)

    def _call_device_function(
        self, function: DeviceFunction, arguments: Sequence[Item], keywords: Keywords
    ) -> Item:
        e = self.e
        frame = Frame(e, function, self)
        given = frame.match_arguments(arguments, keywords)
        if isinstance(function, Routine):
            return self._inline(frame, given, may_recur=True)
        if e.bindings.watch(function, "adjoint", partial(getattr, function, "adjoint_rule")):
            return self._call_with_adjoint(frame, given)
        result = self._inline(frame, given)
        rule = e.bindings.watch(function, "rule", partial(getattr, function, "rule"))
        if rule is None:
            return result
        values = tuple(given.values())
        if not rules.may_unfold(e, [x.started for x in self._stack() if x.function is rule]):
            return rules.attach_unknown(e, result, values)
        frame = Frame(e, rule, self)
        start, declared = len(e.block.ops), len(e.declared)
        with e.visiting("rule"):
            slopes = self._inline(frame, frame.match_arguments(values, {}), may_recur=True)
        outer = e.position
        frame.locate(rule.definition)
        body = Block(ops=e.block.ops[start:])
        result = rules.attach(e, result, values, slopes, body, e.declared[declared:])
        e.position = outer
        return result

    def _call_with_adjoint(self, frame: Frame, given: Keywords) -> Item:
        rule = frame.function.adjoint_rule
        assert rule is not None

        def apply(*arguments: Item) -> Item:
            inner = Frame(self.e, rule, self)
            with self.e.visiting(("adjoint", self.e.occurrence("adjoint"))):
                return self._inline(inner, inner.match_arguments(arguments, {}), may_recur=True)

        start, depth = len(self.e.block.ops), sum(x.function is rule for x in self._stack())
        result = self._inline(frame, given)
        body = Block(ops=self.e.block.ops[start:])
        return adjoints.attach(self.e, result, tuple(given.values()), body, apply, depth)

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
        default = partial(self._default, self.function.py_func)
        return self._match(self.name, self.function.signature, arguments, keywords, default)

    def _default(self, function: FunctionType, name: str) -> Item:
        watch, code = self.e.bindings.watch, function.__code__
        if name in (positional := code.co_varnames[: code.co_argcount]):
            defaults = watch(function, "defaults", partial(getattr, function, "__defaults__"))
            return self.lift(defaults[positional.index(name) - len(positional)], name)
        found = watch(function, ("default", name), lambda: (function.__kwdefaults__ or {})[name])
        return self.lift(found, name)

    def _match(
        self,
        name: str,
        signature: inspect.Signature,
        arguments: Sequence[Item],
        keywords: Keywords,
        default: Callable[[str], Item],
    ) -> Keywords:
        parameters = list(signature.parameters.values())
        if any(x.kind is x.VAR_KEYWORD for x in parameters):
            raise self.e.error(f"{name} takes `**` arguments.", "Name each parameter.")
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as mismatch:
            raise self._mismatch(name, parameters, mismatch) from None
        given = {x.name: () for x in parameters if x.kind is x.VAR_POSITIONAL} | bound.arguments
        return {x.name: given[x.name] if x.name in given else default(x.name) for x in parameters}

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
        return MISSING


def _wrapped(function: FunctionType, e: Emitter) -> DeviceFunction:
    """One wrapper for each plain function, so that recursion is noticed."""
    if function not in e.wrappers:
        e.wrappers[function] = DeviceFunction(function)
    return e.wrappers[function]
