"""The two schedules that take every step program, against the float64 reference."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.chips import H100
from support.random_programs import (
    DTYPES,
    assert_matches,
    check_run,
    expected_after,
    random_program,
)
from support.step_programs import EXAMPLES, Sketch, elementwise, lstm, two_stage

from refluent.backends import cache
from refluent.recurrent.program import PerFeature, Sequence
from refluent.recurrent.schedules.cpu import CPU
from refluent.recurrent.schedules.stepwise import STEPWISE
from refluent.recurrent.schedules.stepwise.estimate import step_nanoseconds

# Off a GPU, the stepwise schedule's kernels run on the CPU back end.
WAYS = {"cpu": (CPU, "cpu"), "stepwise-emulated": (STEPWISE, "cpu")}
if torch.cuda.is_available():
    WAYS["stepwise"] = (STEPWISE, "cuda")


class Prepared:
    def __init__(self, way, example):
        schedule, device = WAYS[way]
        self.example, self.device = example, torch.device(device)
        self.runner = schedule.prepare(example.program, self.device)
        self.check = functools.partial(check_run, example, self.runner, self.device)

    def check_on(self, tensors, steps, batch):
        expected = expected_after(self.example, tensors, steps, batch)
        self.runner(tensors, steps, batch)
        assert_matches(tensors, expected)


@functools.cache
def small_lstm(way):
    return Prepared(way, lstm(20, torch.bfloat16, reverse=True))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("write", EXAMPLES)
def test_written_program(way, write):
    example = write(22, torch.float32)
    prepared = Prepared(way, example)
    assert example.error(prepared.runner, 6, 5, prepared.device) < 1e-5


@pytest.mark.parametrize(
    ("way", "seed"),
    [(way, seed) for way in WAYS for seed in range(8 if way == "stepwise-emulated" else 32)],
)
def test_random_program(way, seed):
    prepared = Prepared(way, random_program(seed, DTYPES[seed % len(DTYPES)]))
    prepared.check(steps=1, batch=1)
    prepared.check(steps=4, batch=3, strided=True)
    prepared.check(steps=6, batch=10)


@pytest.mark.parametrize("way", WAYS)
def test_new_sizes_compile_nothing(way, monkeypatch):
    prepared = small_lstm(way)
    prepared.check(steps=2, batch=1)
    monkeypatch.setattr(cache, "cached", lambda *_: pytest.fail("compiled again"))
    for batch in (*range(2, 10), 150):
        prepared.check(steps=batch % 7 + 1, batch=batch)


@pytest.mark.parametrize("way", WAYS)
def test_nan_stays_in_its_row_and_its_run(way):
    prepared, steps, batch = small_lstm(way), 6, 7
    inputs, _, outputs, *_ = tensors = prepared.example.tensors(steps, batch, prepared.device)
    inputs[3, 2] = math.nan
    prepared.check_on(tensors, steps, batch)
    assert outputs.isnan().any(2).any(0).tolist() == [row == 2 for row in range(batch)]
    prepared.check(steps, batch)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("strides", [(2**30, 80, 1), (80, 2**30, 1)], ids=["steps", "rows"])
def test_offsets_past_two_to_the_31(way, strides):
    prepared = small_lstm(way)
    tensors = prepared.example.tensors(3, 3, prepared.device)
    memory = torch.empty(2**31 + 1000, dtype=torch.bfloat16, device=prepared.device)
    for index in (0, 2):  # An input and an output.
        far = memory.as_strided(tensors[index].shape, strides, 200 * index)
        tensors[index] = far.copy_(tensors[index])
    prepared.check_on(tensors, 3, 3)


@pytest.mark.parametrize("way", WAYS)
def test_softmax_of_a_wide_row(way):
    """All of row 0 is far below zero, and row 1 has a NaN, which its maximum must show."""
    s = Sketch(torch.float32)
    (x,) = s.read(2500)
    largest = s.reduce(x, "max")
    weights = s.map(lambda x, largest: (x - largest).apply("exp"), x, largest)
    s.write(s.map(lambda a, total: a / total * 2500, weights, s.reduce(weights)), largest)
    prepared = Prepared(way, s.finish())

    tensors = prepared.example.tensors(2, 3, prepared.device)
    tensors[0][:, 0] -= 500
    tensors[0][:, 1, 1300] = math.nan
    prepared.check_on(tensors, 2, 3)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("with_product", [False, True])
def test_states_that_swap_and_a_scalar_one_that_all_features_read(way, with_product):
    s = Sketch(torch.float32)
    a, b, clock = s.vectors(300, 300, 1)
    (mixed,) = s.product([a], 300) if with_product else (a,)
    s.write(s.map(lambda x, clock: x * clock, mixed, clock))
    s.carry(a, b)
    s.carry(b, a)
    s.carry(clock, s.map(lambda clock: clock * 0.5 + 1, clock), from_zeros=True)
    Prepared(way, s.finish()).check(steps=7, batch=2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "blocks"), [(torch.float32, 2), (torch.bfloat16, 1)])
def test_long_sums_into_few_outputs(way, dtype, blocks):
    s = Sketch(dtype)
    (h,) = s.vectors(70)
    new, other = s.product([h, *s.read(610, 302)], 70, 6, blocks=blocks)
    s.write(other)
    s.carry(h, new)
    Prepared(way, s.finish()).check(steps=6, batch=3)


@pytest.mark.parametrize("way", WAYS)
def test_many_tensors(way):
    s = Sketch(torch.float32)
    terms = [s.read(3, kind=PerFeature if n % 2 else Sequence)[0] for n in range(40)]
    s.write(s.map(lambda first, *others: sum(others, first), *terms))
    Prepared(way, s.finish()).check(steps=3, batch=2)


@pytest.mark.parametrize("way", WAYS)
def test_one_runner_in_several_threads(way):
    prepared = small_lstm(way)
    prepared.check(steps=30, batch=4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda steps: prepared.check(steps, batch=4), range(20, 32)))


def test_each_refuses_the_other_kind_of_device():
    program, cpu, gpu = lstm(4, torch.float32).program, torch.device("cpu"), torch.device("cuda")
    assert CPU.refusal(program, cpu) is None
    assert "CPU" in CPU.refusal(program, gpu)
    assert STEPWISE.refusal(program, gpu) is None
    assert "GPU" in STEPWISE.refusal(program, cpu)


def test_stepwise_estimates_grow_with_stages_rows_and_precision():
    def estimate(example, batch=64):
        return step_nanoseconds(example.program, H100, batch)

    half = [write(512, torch.float16) for write in (elementwise, lstm, two_stage)]
    assert estimate(half[0]) < estimate(half[1]) < estimate(half[2])
    assert estimate(half[1], batch=1) < estimate(half[1], batch=1000)
    tf32, full = (lstm(512, torch.float32, allow_tf32=allowed) for allowed in (True, False))
    assert estimate(half[1]) < estimate(tf32) < estimate(full)
