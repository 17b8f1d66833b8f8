"""Gives some generated kernels infinities, half precision, one tensor under two names, and more.

It draws from a generator of its own, so that a seed's plain kernel stays the same.
"""

import ast
import re
from dataclasses import replace
from functools import cache
from random import Random

import torch
from support.random_kernels.hazards import add_hazards

INPUTS = ("x", "m", "field", "lines")
_SOFT_BORDER = "(0.6 * {0} + 0.4 * math.exp(-({0} ** 2 + (math.inf if {0} > 0.2137 else 0.0))))"
_HARD_BORDER = "min({0}, math.inf if {0} < 0.4137 else 0.25)"
_BETWEEN = "(0.55 * x[({0}) % (x.size - 1)] + 0.4 * x[({0}) % (x.size - 1) + 1])"
_PICKS = (
    "{best} = min({best}, found)",
    "{best} = max(math.sin(found), {best})",
    "if found < {best}: {best}, {other} = found, math.sin(found + {j})",
    "if found > 0.0137: {other} = math.sin(found)",
    "if found > 0.1137: {best} = found; break",
    "if {j} == i % 5: continue\nif found > {best}: {best} = found",
    "for turn in range(n + 7): {best} = min({best}, math.sin(found + turn))",
    "if found < {best}: {best}, {other} = found, {best}",
)


def vary(program, seed):
    random, tree = Random(f"variations of {seed}"), ast.parse(program.source)
    for kind, chance in ((_Infinities, 0.15), (_Interpolation, 0.2), (_Sums, 0.4)):
        if random.random() < chance:
            kind(random).visit(tree.body[-1])
    twins, arguments = (), program.arguments
    if random.random() < 0.2:
        twins = tuple(x.name for x in arguments if x.shape and random.random() < 0.5)
        _Twins(random, twins).visit(tree.body[-1])
        tree.body[-1].args.args += [ast.arg(f"{name}_again") for name in twins]
    if program.dtype is torch.float32 and random.random() < 0.3:
        half = random.choice((torch.float16, torch.bfloat16))
        arguments = tuple(replace(x, half=half) if x.name in INPUTS else x for x in arguments)
    if (apart := Random(f"searches in {seed}")).random() < 0.3:
        _Searches(apart).visit(tree.body[-1])
    if (apart := Random(f"whiles in {seed}")).random() < 0.3:
        _Whiles(apart).visit(tree)
    varied = replace(program, source=ast.unparse(tree) + "\n", arguments=arguments, twins=twins)
    return add_hazards(varied, seed)


def _parsed(template, *nodes):
    return ast.parse(template.format(*map(ast.unparse, nodes))).body[0]


class _Variation(ast.NodeTransformer):
    def __init__(self, random):
        self.random = random


class _OfLoads(_Variation):
    """Loads that read alike change alike, so that a guard goes on protecting its root."""

    def __init__(self, random):
        super().__init__(random)
        self.replacement = cache(self.draw_replacement)

    def visit_Subscript(self, load):
        return ast.parse(self.replacement(ast.unparse(load))).body[0].value

    def draw_replacement(self, text):
        load = ast.parse(text).body[0].value
        is_input = isinstance(load.value, ast.Name) and load.value.id in self.names
        # Threads that store to one element must go on agreeing on its value.
        is_agreed = re.search(r"\bo\d", text)
        is_number = ":" not in text and (not text.startswith("m[") or hasattr(load.slice, "elts"))
        is_chosen = is_input and is_number and not is_agreed and self.random.random() < 0.3
        return self.instead_of(load) if is_chosen else text


class _Infinities(_OfLoads):
    names = INPUTS

    def instead_of(self, load):
        return self.random.choice((_SOFT_BORDER, _HARD_BORDER)).format(ast.unparse(load))


class _Interpolation(_OfLoads):
    names = ("x",)

    def instead_of(self, load):
        return _BETWEEN.format(ast.unparse(load.slice))


class _Sums(_Variation):
    """A loop that only adds to a variable gets a division and a root, or skips an iteration."""

    def visit_For(self, node):
        self.generic_visit(node)
        match node.body:
            case [ast.AugAssign(ast.Name(name), ast.Add(), term) as add] if name[0] in "uv":
                if self.random.random() < 0.5:
                    add.value = _parsed("({0}) / math.sqrt(1.0 + ({0}) ** 2)", term).value
                counter, skipped = node.target, self.random.choice(("i % 7", "n", "0"))
                node.body = self.random.choice(
                    (
                        [add],
                        [_parsed(f"if {{}} != {skipped}: {{}}", counter, add)],
                        [_parsed(f"if {{}} == {skipped}: continue", counter), add],
                    )
                )
        return node


class _Searches(_Variation):
    """After a loop that adds to a variable comes one that picks among the same terms."""

    def visit_For(self, node):
        self.generic_visit(node)
        match node.body[0]:
            case ast.AugAssign(ast.Name("v0" | "v1" as best), ast.Add(), term):
                other = "v1" if best == "v0" else "v0"
                names = {"best": best, "other": other, "j": ast.unparse(node.target)}
                steps = self.random.sample(_PICKS, self.random.choice((1, 1, 2)))
                body = "\n".join((f"found = {ast.unparse(term)}", *steps)).format(**names)
                search = ast.For(node.target, node.iter, ast.parse(body).body, [], lineno=0)
                return [node, search]
        return node


class _Whiles(_Variation):
    """A loop over a range with a constant step is written with `while`."""

    def visit_For(self, node):
        self.generic_visit(node)
        given = [ast.unparse(x) for x in getattr(node.iter, "args", ())]
        start, stop, step = ("0", *given, "1") if len(given) == 1 else (*given, "1", "", "")[:3]
        is_range = ast.unparse(node.iter).startswith("range(") and re.fullmatch(r"-?\d+", step)
        if not is_range or self.random.random() < 0.3:
            return node
        j, (less, slack) = ast.unparse(node.target), ("<", 1) if int(step) > 0 else (">", -1)
        test = self.random.choice((f"{j}_at {less} {j}_end", f"{j}_at {less}= {j}_end - {slack}"))
        head = self.random.choice((f"while {test}:", f"while True:\n if not {test}: break"))
        lines = f"{j}_at, {j}_end = {start}, {stop}", head, f" {j} = {j}_at", f" {j}_at += {step}"
        first, loop = ast.parse("\n".join(lines)).body
        may_skip = any(isinstance(x, ast.Continue) for x in ast.walk(node))
        place = len(loop.body) - (not may_skip)
        loop.body[place:place] = node.body
        return [first, loop]


class _Twins(_Variation):
    def __init__(self, random, names):
        super().__init__(random)
        self.names = names

    def visit_Name(self, node):
        is_chosen = node.id in self.names and self.random.random() < 0.5
        return ast.Name(f"{node.id}_again", node.ctx) if is_chosen else node
