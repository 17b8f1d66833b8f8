"""A Python function that kernels can call, and finding its source."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import tokenize
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from refluent.compiler.errors import CompileError, Position
from refluent.compiler.frontend.objects import package_of

Definition = ast.FunctionDef | ast.Lambda
Rule = TypeVar("Rule", bound=Callable[..., Any])


class DeviceFunction:
    """A function in the kernel language. A call from a kernel is inlined.

    Its source is captured at once, so that editing the file later changes nothing. Mistakes in it
    are reported when it is first used.
    """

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
        self._lines = _source_lines(py_func)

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
        return rule

    @property
    def position(self) -> Position:
        code = self.py_func.__code__
        return Position(code.co_filename, code.co_firstlineno, code.co_name)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.py_func, follow_wrapped=False)

    @functools.cached_property
    def definition(self) -> Definition:
        """The syntax tree, with the file's own line numbers."""
        code = self.py_func.__code__
        if not self._lines:
            raise CompileError(
                f"The source of {code.co_name} cannot be found.",
                self.position,
                "Define it in a file or a notebook. Python keeps no source for code that comes "
                "from exec() or standard input.",
            )
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise CompileError("A kernel cannot be `async`.", self.position, "Use a plain `def`.")
        try:
            found = _find_definition(code, self._lines)
        except (RecursionError, MemoryError):
            raise too_deep(self.position) from None
        if found is None:
            raise CompileError(
                f"The source of {code.co_name} does not match the function that Python loaded.",
                self.position,
                "If its file has been edited, import it again. Give a lambda a line of its own.",
            )
        return found


def too_deep(position: Position) -> CompileError:
    return CompileError(
        "The code is nested too deeply for Python's stack.",
        position,
        "Split long expressions into several statements.",
    )


def _source_lines(function: FunctionType) -> list[str]:
    file = function.__code__.co_filename
    try:
        return inspect.findsource(function)[0]
    except (OSError, IndexError):
        lines = linecache.getlines(file, function.__globals__)
    in_main = function.__globals__.get("__name__") == "__main__"
    if not lines and in_main and file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
    return lines


def _find_definition(code: CodeType, lines: list[str]) -> Definition | None:
    first = code.co_firstlineno
    try:
        if code.co_name != "<lambda>":
            # Parsing only the function is quicker, and a notebook's cell may not be plain Python.
            block = inspect.getblock(lines[first - 1 :])
            header = "if True:\n" if block and block[0][:1].isspace() else ""
            lines = ["\n" * (first - 1 - bool(header)), header, *block]
        with warnings.catch_warnings(action="ignore"):  # Python has warned about this text once.
            tree = ast.parse("".join(lines))
    except (SyntaxError, tokenize.TokenError):
        return None
    found = [x for x in ast.walk(tree) if isinstance(x, Definition) and _matches(x, code)]
    if len(found) > 1:
        spans = [(line, column) for line, _, column, end in code.co_positions() if end]
        found = [x for x in found if _starts_body(x, spans)]
    return found[0] if len(found) == 1 else None


def _matches(node: Definition, code: CodeType) -> bool:
    first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
    names = tuple(x.arg for x in node.args.posonlyargs + node.args.args)
    return (
        getattr(node, "name", "<lambda>") == code.co_name
        and first == code.co_firstlineno
        and names == code.co_varnames[: code.co_argcount]
    )


def _starts_body(node: Definition, spans: list[tuple[int | None, int | None]]) -> bool:
    return isinstance(node, ast.Lambda) and (node.body.lineno, node.body.col_offset) in spans
