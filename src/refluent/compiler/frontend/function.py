"""A Python function that kernels can call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from refluent.compiler.errors import CompileError, Position
from refluent.compiler.frontend import source
from refluent.compiler.frontend.objects import package_of
from refluent.compiler.frontend.source import Definition

Rule = TypeVar("Rule", bound=Callable[..., Any])


def _forwarded(name: str) -> property:
    return property(
        lambda self: getattr(self.py_func, name),
        lambda self, value: setattr(self.py_func, name, value),
    )


class DeviceFunction:
    """A function in the kernel language. A call from a kernel is inlined.

    Its source is captured at once, so that editing the file later changes nothing. Mistakes in it
    are reported when it is first used.
    """

    # What a reloader replaces in a function, to update it in place.
    __code__, __defaults__ = _forwarded("__code__"), _forwarded("__defaults__")
    __kwdefaults__ = _forwarded("__kwdefaults__")

    def __init__(self, py_func: Callable[..., Any]) -> None:
        if isinstance(py_func, DeviceFunction) or package_of(py_func) == "numba":
            py_func = getattr(py_func, "py_func", py_func)
        if not isinstance(py_func, FunctionType):
            raise CompileError(
                f"Only a Python function can be compiled, not a {type(py_func).__name__}.",
                remedy="Put the decorator directly above a `def`.",
            )
        functools.update_wrapper(cast(Any, self), py_func, updated=())
        self.py_func: FunctionType = py_func
        self.rule: DeviceFunction | None = None
        self.adjoint_rule: DeviceFunction | None = None
        self._lines = source.current_lines(py_func)
        self._parsed: tuple[CodeType, Definition] | None = None

    def derivative(self, rule: Rule) -> Rule:
        """Decorates this function's own derivative, which replaces that of its body.

        `rule` takes the same arguments and gives one partial for each, or `None` for a constant
        or an array. If the function returns a tuple, `rule` gives such partials for each result.

        >>> @simt.jit
        ... def quantize(x, step):
        ...     return round(x / step) * step
        >>> @quantize.derivative
        ... def straight_through(x, step):
        ...     return 1.0, None
        """
        self.rule = rule if isinstance(rule, DeviceFunction) else DeviceFunction(rule)
        self.adjoint_rule = None
        return rule

    def adjoint(self, rule: Rule) -> Rule:
        """Decorates this function's own derivative in reverse form. It serves forward mode too.

        `rule(cotangent, result, *arguments)` gives a cotangent for each argument, bare if there is
        one, or `None` for a constant. Results and arguments may be small arrays.

        >>> @simt.jit
        ... def solve(A, b):
        ...     return np.linalg.solve(A, b)
        >>> @solve.adjoint
        ... def solve_adjoint(dx, x, A, b):
        ...     db = np.linalg.solve(A.T, dx)
        ...     return -np.outer(db, x), db
        """
        self.adjoint_rule = rule if isinstance(rule, DeviceFunction) else DeviceFunction(rule)
        self.rule = None
        return rule

    @property
    def position(self) -> Position:
        code = self.py_func.__code__
        return Position(code.co_filename, code.co_firstlineno, code.co_name)

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.py_func, follow_wrapped=False)

    @property
    def definition(self) -> Definition:
        """The syntax tree of the code that the function has now."""
        code = self.py_func.__code__
        if self._parsed is None or self._parsed[0] is not code:
            self._parsed = code, self._parse(code)
        return self._parsed[1]

    def _parse(self, code: CodeType) -> Definition:
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise CompileError("A kernel cannot be `async`.", self.position, "Use a plain `def`.")
        tried: list[list[str]] = []
        for lines in source.texts(self.py_func, self._lines):
            if lines and lines not in tried:
                tried.append(lines)
                try:
                    if found := source.find_definition(code, lines):
                        return found
                except (RecursionError, MemoryError):
                    raise too_deep(self.position) from None
        if not tried:
            raise CompileError(
                f"The source of {code.co_name} cannot be found.",
                self.position,
                "Define it in a file or a notebook. Python keeps no source for code that comes "
                "from exec() or standard input.",
            )
        raise CompileError(
            f"The source of {code.co_name} does not match the function that Python loaded.",
            self.position,
            "If its file has been edited, reload the module or start Python again.",
        )


def too_deep(position: Position) -> CompileError:
    return CompileError(
        "The code is nested too deeply for Python's stack.",
        position,
        "Split long expressions into several statements.",
    )
