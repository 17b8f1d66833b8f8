"""Makes a failing kernel smaller while it keeps failing in the same way."""

import ast
import copy
from dataclasses import replace

from support.random_kernels.checks import Disagreement


def shrink(program, check):
    """`check(program, only=stage)` raises `Disagreement`. A race fails at another stage."""

    def failure(candidate, only=None):
        try:
            check(candidate, only=only)
        except Disagreement as error:
            return error.stage, type(error.__cause__)
        except Exception:  # It is no longer a valid kernel, even as Python.
            pass
        return None

    original, tree = failure(program), ast.parse(program.source)
    for edits in (_statement_edits, _statement_edits, _expression_edits, _statement_edits):
        number = 0
        while number < len(edits(tree)):
            trial = copy.deepcopy(tree)
            edits(trial)[number]()
            candidate = replace(program, source=ast.unparse(trial) + "\n")
            if failure(candidate, only=original[0]) == original:
                program, tree = candidate, trial
            else:
                number += 1
    return program


def _statement_edits(tree):
    """Drops a statement, or puts its body in its place."""
    edits = []
    for node in ast.walk(tree):
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            for place, statement in list(enumerate(block if isinstance(block, list) else ()))[::-1]:
                if isinstance(statement, ast.Pass):
                    continue
                edits.append(_splicing(block, place, [] if len(block) > 1 else [ast.Pass()]))
                if isinstance(statement, ast.If | ast.For | ast.While):
                    edits.append(_splicing(block, place, statement.body))
    return edits


def _splicing(block, place, statements):
    return lambda: block.__setitem__(slice(place, place + 1), statements)


def _expression_edits(tree):
    """Puts one of an expression's operands in its place."""
    edits = []
    for node in ast.walk(tree):
        for field, value in ast.iter_fields(node):
            for place, child in enumerate(value if isinstance(value, list) else [value]):
                for operand in _operands(child):
                    if isinstance(value, list):
                        edits.append(_splicing(value, place, [operand]))
                    else:
                        edits.append(lambda n=node, f=field, x=operand: setattr(n, f, x))
    return edits


def _operands(node):
    match node:
        case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
            return [left, right]
        case ast.BoolOp(_, operands) | ast.Call(ast.Name("min" | "max" | "abs"), operands):
            return operands
        case ast.UnaryOp(_, operand) | ast.Call(ast.Attribute(ast.Name("math")), [operand]):
            return [operand]
        case ast.Subscript(_, ast.BinOp() | ast.Call() | ast.Tuple(), ast.Load()):
            return [ast.parse("x[0]", mode="eval").body]
    return []
