"""Seeded step programs of any shape, including many that no traced cell would give."""

import random

import torch

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import F32, F64
from refluent.compiler.ir import Function, Value
from refluent.recurrent.program import (
    Map,
    PerFeature,
    PerRow,
    Product,
    Read,
    Reduce,
    Segment,
    Sequence,
    State,
    StepProgram,
    Vector,
    Weight,
    Write,
)
from support.step_reference import run_reference

# Each is continuous and does not amplify, so that rounding errors stay small over the steps.
FORMULAS = (
    lambda a, b: [(a + b).apply("tanh")],
    lambda a, b: [a.apply("sigmoid") * b, (a - b) * 0.5],
    lambda a, b: [a.apply("max", b) * 0.75 - 0.25],
    lambda a, b: [(a > 0).select(a, a * 0.1) * 0.5 + b * 0.25],
    lambda a, b: [a / (b * b + 2), (a * a + 1).apply("rsqrt")],
)


class Draft:
    """A step program being written, with the shape of each of its tensors."""

    def __init__(self, dtype=torch.float32, stored=None):
        self.dtype, self.stored = dtype, stored or dtype
        self.kinds, self.shapes, self.written = [], [], set()
        self.vectors, self.body, self.states = [], [], []

    def vector(self, width):
        self.vectors.append(Vector(len(self.vectors), width))
        return self.vectors[-1]

    def tensor(self, kind, *shape, written=False):
        self.kinds.append(kind)
        self.shapes.append(shape)
        if written:
            self.written.add(len(self.kinds) - 1)
        return len(self.kinds) - 1

    def segment(self, kind, width, dtype=None, written=False):
        """It has features on both sides, which a run must leave alone."""
        return Segment(self.tensor(kind(dtype or self.stored), width + 5, written=written), 3)

    def read(self, width, kind=Sequence, dtype=None):
        self.body.append(Read(self.vector(width), self.segment(kind, width, dtype)))
        return self.vectors[-1]

    def write(self, vector):
        self.body.append(Write(vector, self.segment(Sequence, vector.width, written=True)))

    def map(self, formula, *operands):
        builder = Builder()
        params = tuple(Value(F32 if self.dtype == torch.float32 else F64) for _ in operands)
        builder.block.results = tuple(x.value for x in formula(*map(builder.term, params)))
        width = max(operand.width for operand in operands)
        results = tuple(self.vector(width) for _ in builder.block.results)
        self.body.append(Map(results, operands, Function("formula", params, builder.block)))
        return results

    def reduce(self, operand, kind):
        self.body.append(Reduce(self.vector(1), operand, kind))
        return self.vectors[-1]

    def product(self, widths, operands, blocks=1):
        shape = blocks, sum(widths) // blocks, sum(x.width for x in operands) // blocks
        weight = self.tensor(Weight(self.stored), *shape)
        results = tuple(map(self.vector, widths))
        self.body.append(Product(results, tuple(operands), weight, blocks))
        return results

    def carry(self, value, next, initial=True):
        start = self.segment(PerRow, value.width) if initial else None
        final = self.segment(PerRow, value.width, written=True)
        self.states.append(State(value, next, start, final))

    def finish(self, **options):
        parts = tuple(self.kinds), tuple(self.states), tuple(self.body)
        self.program = StepProgram(*parts, self.dtype, **options)
        return self

    def tensors(self, steps, batch, device, strided=False):
        """Random tensors for a run. With `strided`, every axis that may have other strides does."""
        leading = {Sequence: (steps, batch), PerRow: (batch,)}
        tensors = []
        for index, (kind, shape) in enumerate(zip(self.kinds, self.shapes, strict=True)):
            tensor = torch.randn(*leading.get(type(kind), ()), *shape, device=device)
            if isinstance(kind, Weight):
                tensor *= 0.7 / shape[2] ** 0.5
            tensor = tensor > 0 if kind.dtype == torch.bool else tensor.to(kind.dtype)
            if strided and isinstance(kind, Weight):
                tensor = tensor.mT.contiguous().mT
            elif strided and isinstance(kind, Sequence):
                tensor = tensor.transpose(0, 1).contiguous().transpose(0, 1)
            elif strided and isinstance(kind, PerRow) and index not in self.written:
                tensor = tensor[:1].expand_as(tensor)
            tensors.append(tensor)
        return tensors

    def expected(self, tensors, steps, batch):
        """What `tensors` hold after a run, by the float64 reference."""
        copies = [tensor.cpu().clone() for tensor in tensors]
        run_reference(self.program, copies, steps, batch)
        return copies

    def assert_close(self, tensors, expected):
        tolerance = max(8 * torch.finfo(self.stored).eps, 200 * torch.finfo(self.dtype).eps)
        actual = [tensor.cpu() for tensor in tensors]
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)

    def check(self, runner, steps, batch, device, strided=False):
        tensors = self.tensors(steps, batch, device, strided)
        expected = self.expected(tensors, steps, batch)
        runner(tensors, steps, batch)
        self.assert_close(tensors, expected)


def gated(width, dtype=torch.float32, stored=None, **options):
    """A cell with two gates and one product."""
    draft = Draft(dtype, stored)
    h = draft.vector(width)
    products = draft.product([width, width], [h])
    (new,) = draft.map(
        lambda h, x, gate, z: [h + gate.apply("sigmoid") * ((x + z).apply("tanh") - h)],
        *(h, draft.read(width), *products),
    )
    draft.write(new)
    draft.carry(h, new)
    return draft.finish(**options)


def random_program(seed, dtype=torch.float32, stored=None):
    rng, draft = random.Random(seed), Draft(dtype, stored)
    widths = [1, *rng.sample([2, 6, 12, 20, 32, 48, 100, 300], 2)]
    states = [draft.vector(width) for width in rng.choices(widths, [1, 3, 2], k=rng.randint(1, 4))]
    for width in widths:
        draft.read(width, rng.choice([Sequence, Sequence, PerRow, PerFeature]))
    draft.read(rng.choice(widths), dtype=torch.bool)

    def pick(accepts=lambda width: True):
        choices = [vector for vector in draft.vectors if accepts(vector.width)]
        return rng.choices(choices, range(1, len(choices) + 1))[0]

    def add_map():
        first = pick()
        draft.map(rng.choice(FORMULAS), first, pick(lambda width: width in (1, first.width)))

    def add_reduction():
        operand, kind = pick(), rng.choice(["sum", "max"])
        if kind == "sum":
            (operand,) = draft.map(lambda x: [x * (1 / operand.width)], operand)
        draft.reduce(operand, kind)

    def add_product():
        blocks = rng.choice([n for n in (1, 1, 2, 3, 4) if any(x % n == 0 for x in widths)])
        fitting = [width for width in widths if width % blocks == 0]
        operands = [pick(fitting.__contains__) for _ in range(rng.randint(1, 2))]
        draft.product(rng.choices(fitting, k=rng.randint(1, 3)), operands, blocks)

    odds = [4, rng.choice([0, 2]), rng.choice([0, 2, 2, 2])]
    for add in rng.choices([add_map, add_reduction, add_product], odds, k=rng.randint(4, 12)):
        add()
    for state in states:
        draft.carry(state, pick(state.width.__eq__), initial=rng.random() < 0.7)
    used = {operand for operation in draft.body for operand in operation.operands}
    for vector in draft.vectors:
        if vector not in used:
            draft.write(vector)
    return draft.finish(reverse=rng.random() < 0.5)
