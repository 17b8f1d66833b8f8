"""Facts about Python syntax that need no types."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from inspect import Parameter, Signature
from typing import Any

_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)

_FOLDED: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.LShift: operator.lshift,
    ast.Pow: operator.pow,
}

_CONTAINER = "Use a tuple, or a simt.local.array."
_LOOP = "Write a `for` loop."
_OUTSIDE = "Move it out of the kernel."
_UNSUPPORTED = {
    "Try": ("`try`", "Test for the condition with `if`."),
    "With": ("`with`", _OUTSIDE),
    "Import": ("`import`", _OUTSIDE),
    "ImportFrom": ("`import`", _OUTSIDE),
    "ClassDef": ("`class`", _OUTSIDE),
    "Delete": ("`del`", "Remove it: variables take no memory."),
    "Match": ("`match`", "Use `if` and `elif`."),
    "Nonlocal": ("`nonlocal`", "Return the new value instead."),
    "Dict": ("A dict", _CONTAINER),
    "Set": ("A set", _CONTAINER),
    "SetComp": ("A comprehension in braces", _LOOP),
    "DictComp": ("A comprehension in braces", _LOOP),
    "Yield": ("`yield`", "Write the results into an array."),
    "YieldFrom": ("`yield`", "Write the results into an array."),
}


def unsupported(node: ast.AST) -> tuple[str, str]:
    """The reason and the remedy for syntax outside the language."""
    name = type(node).__name__
    what, remedy = _UNSUPPORTED.get(name, (f"This syntax ({name})", "Rewrite the line without it."))
    return f"{what} is not part of the kernel language.", remedy


def _walk(roots: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of one function, in source order and without the insides of those it defines."""
    pending = list(reversed(roots))
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):  # Its variables are its own.
            pending += *reversed(node.ifs), node.iter
        elif not isinstance(node, ast.FunctionDef | ast.Lambda):
            pending += reversed(list(ast.iter_child_nodes(node)))


def assigned_names(roots: Sequence[ast.AST]) -> list[str]:
    names = []
    for node in _walk(roots):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef):
            names.append(node.name)
    return list(dict.fromkeys(names))


def signature(definition: ast.FunctionDef | ast.Lambda) -> Signature:
    """Its defaults are expressions."""
    spec = definition.args
    kinds: list[Any] = [Parameter.POSITIONAL_ONLY] * len(spec.posonlyargs)
    kinds += [Parameter.POSITIONAL_OR_KEYWORD] * len(spec.args)
    defaults = [None] * (len(kinds) - len(spec.defaults)) + spec.defaults
    rows = [
        *zip(spec.posonlyargs + spec.args, kinds, defaults, strict=True),
        (spec.vararg, Parameter.VAR_POSITIONAL, None),
        *[
            (x, Parameter.KEYWORD_ONLY, d)
            for x, d in zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        ],
        (spec.kwarg, Parameter.VAR_KEYWORD, None),
    ]
    return Signature(
        [Parameter(x.arg, kind, default=d or Parameter.empty) for x, kind, d in rows if x]
    )


def statements_of(definition: ast.FunctionDef | ast.Lambda) -> list[ast.stmt]:
    if isinstance(definition, ast.FunctionDef):
        return definition.body
    return [ast.copy_location(ast.Return(definition.body), definition.body)]


@lru_cache(maxsize=256)
def local_names(definition: ast.FunctionDef | ast.Lambda) -> frozenset[str]:
    return frozenset(
        [*signature(definition).parameters, *assigned_names(statements_of(definition))]
    )


def contains(statements: Sequence[ast.stmt], kinds: Any) -> bool:
    return any(isinstance(node, kinds) for node in _walk(statements))


def is_boolean(node: ast.expr) -> bool:
    if isinstance(node, ast.BoolOp):
        return all(map(is_boolean, node.values))
    return isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not)


def _always_leaves(statements: Sequence[ast.stmt]) -> bool:
    """Whether no path runs off the end of `statements`."""
    while statements and isinstance(last := statements[-1], ast.If):
        if not _always_leaves(last.body):
            return False
        statements = last.orelse
    return bool(statements) and isinstance(statements[-1], _JUMPS)


def absorb_rest(statement: ast.stmt, block: Sequence[ast.stmt], end: int) -> ast.If | None:
    """A guard with `block[end:]`, which follows it, moved to the side that can get there."""
    if not isinstance(statement, ast.If) or end == len(block):
        return None
    body, orelse = statement.body, statement.orelse
    if _always_leaves(body):
        orelse = [*orelse, *block[end:]]
    elif _always_leaves(orelse):
        body = [*body, *block[end:]]
    else:
        return None
    return ast.copy_location(ast.If(statement.test, body, orelse), statement)


def split_after_jumps(statements: Sequence[ast.stmt]) -> list[list[ast.stmt]]:
    parts: list[list[ast.stmt]] = [[]]
    for statement in statements:
        parts[-1].append(statement)
        if contains([statement], _JUMPS):
            parts.append([])
    return parts


def flatten_chain(node: ast.If) -> list[ast.stmt]:
    """`if ... elif ... else` as a row of plain `if`s, so that its length is not its depth."""
    flag = f"<no branch taken at {node.lineno}>"

    def located(new: Any) -> Any:
        return ast.copy_location(new, node)

    def set_flag(value: bool) -> ast.stmt:
        target = located(ast.Name(flag, ast.Store()))
        return located(ast.Assign([target], located(ast.Constant(value))))

    pending, row = located(ast.Name(flag, ast.Load())), [set_flag(True)]
    rest: list[ast.stmt] = [node]
    while len(rest) == 1 and isinstance(link := rest[0], ast.If):
        node, rest = link, link.orelse
        test = located(ast.BoolOp(ast.And(), [pending, node.test]))
        row.append(located(ast.If(test, [set_flag(False), *node.body], [])))
    return [*row, located(ast.If(pending, rest, []))]


def integer_literal(node: ast.expr, depth: int = 3) -> int | None:
    """The value of a short formula such as `2**64 - 1`, whose steps may not fit in 64 bits."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if depth and isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        operand = integer_literal(node.operand, depth - 1)
        return None if operand is None else -operand
    if not depth or not isinstance(node, ast.BinOp) or type(node.op) not in _FOLDED:
        return None
    left, right = integer_literal(node.left, depth - 1), integer_literal(node.right, depth - 1)
    if left is None or right is None:
        return None
    if isinstance(node.op, ast.Pow | ast.LShift) and not 0 <= right <= 64:
        return None
    return _FOLDED[type(node.op)](left, right)
