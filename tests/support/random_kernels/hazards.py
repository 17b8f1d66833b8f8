"""Gives some generated kernels scatters, races, half-precision outputs and partial overlaps.

Like `variations`, it draws from a generator of its own.
"""

import ast
import re
from dataclasses import replace
from random import Random

import torch
from support.random_kernels.program import Argument

_WRITTEN = re.compile(r"(result|trail|slots|gg\d+|bb\d+)$")
_SHARED = re.compile(r"(\w+) = simt\.shared\.array\(\(?([1-9]\d*)|(\w+) = simt\.shared.*\[:(\d+)\]")
_BARRIERS = ("simt.syncthreads()", "simt.syncwarp()")


def add_hazards(program, seed):
    random = Random(f"hazards in {seed}")
    if random.random() < 0.35:
        program = _scattered(program, random)
    if program.dtype is torch.float64 and random.random() < 0.3:
        return _racing(program, random)
    if program.dtype is torch.float32 and random.random() < 0.3:
        program = _with_half_outputs(program, random)
    overlaps = random.random() < 0.1 and not program.may_race
    return _overlapping(program, random) if overlaps else program


def _rewritten(program, tree, **changes):
    return replace(program, source=ast.unparse(ast.fix_missing_locations(tree)) + "\n", **changes)


def _lengths(program):
    """The first axis of each array that threads have in common and write."""
    lengths = {x.name: x.shape[0] for x in program.arguments if _WRITTEN.match(x.name)}
    lengths.pop("slots", None)  # It is compared in the order of its keys.
    for found in _SHARED.finditer(program.source):
        name, length = filter(None, found.groups())
        lengths[name] = int(length)
    return lengths


def _first_indices(tree, name):
    """For each access to an array, a function that replaces its first index by a function of it."""

    def replacing(holder, field):
        def apply(template):
            index = getattr(holder, field) if isinstance(field, str) else holder[field]
            first = index.elts[0] if isinstance(index, ast.Tuple) else index
            new = ast.parse(template.format(ast.unparse(first)), mode="eval").body
            if isinstance(index, ast.Tuple):
                index.elts[0] = new
            elif isinstance(field, str):
                setattr(holder, field, new)
            else:
                holder[field] = new

        return apply

    names = name, f"{name}_again"
    for node in list(ast.walk(tree)):
        match node:
            case ast.Subscript(ast.Name(found)) if found in names:
                yield replacing(node, "slice")
            case ast.Call(ast.Attribute(ast.Attribute(attr="atomic")), [ast.Name(found), *_]):
                if found in names:
                    yield replacing(node.args, 1)


def _scattered(program, random):
    """Arrays are indexed through a permutation, so that only a run shows whose an element is."""
    tree, orders = ast.parse(program.source), []
    functions = [x for x in tree.body if isinstance(x, ast.FunctionDef)]
    for name, length in _lengths(program).items():
        if random.random() < 0.6:
            orders.append(Argument(f"{name}_order", (length,), is_float=False, repeats=0))
            for apply in reversed(list(_first_indices(tree, name))):  # Inner accesses first.
                apply(f"{name}_order[{{}}]")
    for function in functions:
        function.args.args[:0] = [ast.arg(x.name) for x in orders]
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func).startswith("helper"):
            call.args[:0] = [ast.Name(x.name, ast.Load()) for x in orders]
    return _rewritten(program, tree, arguments=(*orders, *program.arguments))


def _racing(program, random):
    """Makes one of the usual mistakes, which may or may not come to a race."""
    tree, arguments = ast.parse(program.source), list(program.arguments)
    blocks = [getattr(x, part, None) for x in ast.walk(tree) for part in ("body", "orelse")]
    places = [(x, k) for x in blocks if isinstance(x, list) for k in range(len(x))]
    texts = [ast.unparse(block[k]) if isinstance(block[k], ast.Expr) else "" for block, k in places]
    barriers = [place for place, text in zip(places, texts, strict=True) if text in _BARRIERS]
    sums = [x for x, text in zip(places, texts, strict=True) if text.startswith("simt.atomic.add")]
    orders = [k for k, x in enumerate(arguments) if x.repeats == 0 and x.shape[0] > 1]
    indices = [(x, n) for name, n in _lengths(program).items() for x in _first_indices(tree, name)]
    mistakes = [x for x in (barriers, barriers, sums, orders, indices) if x]
    mistake = random.choice(mistakes)
    chosen = random.choice(mistake)
    if mistake is barriers:
        block, k = chosen
        block[k] = ast.parse(random.choice(("pass", "pass", "simt.syncwarp()"))).body[0]
    elif mistake is sums:
        block, k = chosen
        array, index, value = map(ast.unparse, block[k].value.args)
        block[k] = ast.parse(f"{array}[{index}] += {value}").body[0]
    elif mistake is orders:
        arguments[chosen] = replace(arguments[chosen], repeats=1)
    else:
        apply, length = chosen
        apply(random.choice(("({}) // 2", f"(({{}}) + 1) % {length}", f"({{}}) % {length} % 33")))
    return _rewritten(program, tree, arguments=tuple(arguments), may_race=True)


def _with_half_outputs(program, random):
    halves = {x.half for x in program.arguments} - {None}
    half = halves.pop() if halves else random.choice((torch.float16, torch.bfloat16))

    def narrowed(x):
        if not (x.is_float and _WRITTEN.match(x.name) and random.random() < 0.7):
            return x
        # With atomics, a launch works on a float32 copy.
        has_atomics = re.search(rf"atomic\.\w+\({x.name}(_again)?\b", program.source)
        return replace(x, half=half, rounds_stores=not has_atomics)

    return replace(program, arguments=tuple(map(narrowed, program.arguments)))


def _overlapping(program, random):
    """Written arrays are also reached through an argument that starts one row earlier."""
    # Atomics on an overlapping array of halves are refused outright.
    allowed = [x.name for x in program.arguments if not x.half or x.rounds_stores]
    written = [name for name in allowed if _WRITTEN.match(name)]
    names = [x for x in written if x == "result" or random.random() < 0.5]
    tree = ast.parse(program.source)
    kernel = tree.body[-1]
    for node in ast.walk(kernel):
        if isinstance(node, ast.Name) and node.id in names and random.random() < 0.5:
            node.id += "_part"
    kernel.body[:0] = [ast.parse(f"{x}_part = {x}_whole[1:]").body[0] for x in names]
    kernel.args.args += [ast.arg(f"{x}_whole") for x in names]
    arguments = [replace(x, layout="part") if x.name in names else x for x in program.arguments]
    return _rewritten(program, tree, arguments=tuple(arguments))
