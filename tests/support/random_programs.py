"""Seeded step programs, including many that no cell would give, and checks element by element."""

import random

import torch
from support.step_programs import Sketch
from support.step_reference import run_reference

from refluent.recurrent.program import PerFeature, PerRow, Sequence, Weight

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# Each is continuous and does not amplify, so that rounding errors stay small over the steps.
_FORMULAS = (
    lambda a, b: (a + b).apply("tanh"),
    lambda a, b: (a.apply("sigmoid") * b, (a - b) * 0.5),
    lambda a, b: a.apply("max", b) * 0.75 - 0.25,
    lambda a, b: (a > 0).select(a, a * 0.1) * 0.5 + b * 0.25,
    lambda a, b: (a / (b * b + 2), (a * a + 1).apply("rsqrt")),
)


def random_program(seed, dtype):
    rng, sketch = random.Random(seed), Sketch(dtype)
    widths = [1, *rng.sample([2, 6, 12, 20, 32, 48, 100, 300], 2)]
    states = sketch.vectors(*rng.choices(widths, [1, 3, 2], k=rng.randint(1, 4)))
    for width in widths:
        sketch.read(width, kind=rng.choice([Sequence, Sequence, PerRow, PerFeature]))
    sketch.read(rng.choice(widths), dtype=torch.bool)

    def defined():
        return [*states, *(result for operation in sketch.body for result in operation.results)]

    def pick(widths):
        choices = [vector for vector in defined() if vector.width in widths]
        return rng.choices(choices, range(1, len(choices) + 1))[0]

    def add_map():
        first = pick(widths)
        sketch.map(rng.choice(_FORMULAS), first, pick([1, first.width]))

    def add_reduction():
        operand, kind = pick(widths), rng.choice(["sum", "max"])
        scale = 1 / operand.width
        sketch.reduce(sketch.map(lambda x: x * scale, operand) if kind == "sum" else operand, kind)

    def add_product():
        blocks = rng.choice([n for n in (1, 1, 2, 3, 4) if any(x % n == 0 for x in widths)])
        fitting = [width for width in widths if width % blocks == 0]
        operands = [pick(fitting) for _ in range(rng.randint(1, 2))]
        sketch.product(operands, *rng.choices(fitting, k=rng.randint(1, 3)), blocks=blocks)

    odds = [4, rng.choice([0, 2]), rng.choice([0, 2, 2, 2])]
    for add in rng.choices([add_map, add_reduction, add_product], odds, k=rng.randint(4, 12)):
        add()
    for state in states:
        sketch.carry(state, pick([state.width]), from_zeros=rng.random() < 0.3)
    used = {operand for operation in sketch.body for operand in operation.operands}
    sketch.write(*(vector for vector in defined() if vector not in used))
    return sketch.finish(reverse=rng.random() < 0.5)


def restride(example, tensors):
    """The same shapes, with other strides on every axis that may have them."""
    for index, (kind, tensor) in enumerate(zip(example.program.tensors, tensors, strict=True)):
        if isinstance(kind, Weight):
            yield tensor.mT.contiguous().mT
        elif isinstance(kind, Sequence):
            yield tensor.transpose(0, 1).contiguous().transpose(0, 1)
        elif isinstance(kind, PerRow) and index not in example.written:
            yield tensor[:1].expand_as(tensor)
        else:
            yield tensor


def expected_after(example, tensors, steps, batch):
    """What `tensors` hold after a run, by the float64 reference."""
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    run_reference(example.program, copies, steps, batch)
    return copies


def assert_matches(tensors, expected):
    roundings = [torch.finfo(x.dtype).eps for x in tensors if x.is_floating_point()]
    tolerance = max(8 * max(roundings), 200 * min(*roundings, torch.finfo(torch.float32).eps))
    actual = [tensor.cpu() for tensor in tensors]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def check_run(example, runner, device, steps, batch, strided=False):
    tensors = example.tensors(steps, batch, device)
    if strided:
        tensors = list(restride(example, tensors))
    expected = expected_after(example, tensors, steps, batch)
    runner(tensors, steps, batch)
    assert_matches(tensors, expected)
