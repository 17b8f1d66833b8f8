"""The persistent schedules, against the float64 meaning of step programs."""

from dataclasses import replace
from struct import calcsize

import pytest
import torch
from support import step_programs
from support.chips import CHIPS, H100
from support.step_programs import EXAMPLES, layer_norm_lstm, lstm, lstm_backward
from support.step_reference import run_reference

from refluent.backends import device_for, target_named
from refluent.compiler.errors import ToolchainError
from refluent.recurrent.program import Product, RowReduce, Sequence, Weight
from refluent.recurrent.schedules.chip import chip_of
from refluent.recurrent.schedules.persistent import BLOCK, CLUSTER, GRID, TILED
from refluent.recurrent.schedules.persistent.launching import (
    LoadedLayout,
    launch_all,
    parameters_of,
)
from refluent.recurrent.schedules.persistent.phases import split_into_phases
from refluent.recurrent.schedules.persistent.sliced.layout import SlicedLayout, sliced_team
from refluent.recurrent.schedules.persistent.source import write_source

SCHEDULES = {schedule.name: schedule for schedule in (BLOCK, CLUSTER, GRID, TILED)}
# Each precision's dtype, whether it allows TF32, and the relative error that it may have.
PRECISIONS = {
    "float16": (torch.float16, False, 2e-3),
    "bfloat16": (torch.bfloat16, False, 1.2e-2),
    "tf32": (torch.float32, True, 1.5e-3),
    "float32": (torch.float32, False, 2e-6),
}
CHECK_OF_PARAMETERS = """
template <int...> struct Sizes {};
template <class... Types> __device__ Sizes<sizeof(Types)...> sizes_of(void (*)(Types...));
using Expected = Sizes<%s>;
static_assert(sizeof(static_cast<Expected>(sizes_of(refluent_run_steps))));
"""


def named(value):
    return getattr(value, "__name__", None)


def example_in(precision, make, size):
    dtype, allow_tf32, tolerance = PRECISIONS[precision]
    return make(size, dtype, allow_tf32=allow_tf32, approximate=dtype.itemsize == 2), tolerance


@pytest.fixture(params=SCHEDULES)
def schedule(request, gpu):
    if reason := SCHEDULES[request.param].refusal(lstm(8, torch.float16).program, gpu):
        pytest.skip(reason)
    return SCHEDULES[request.param]


def runner_of(schedule, example, gpu):
    if reason := schedule.refusal(example.program, gpu):
        assert schedule is not GRID or chip_of(device_for(gpu)).capability < (9, 0), reason
        pytest.skip(reason)
    return schedule.prepare(example.program, gpu)


def runner_on(layout, gpu):
    loaded = LoadedLayout(layout, device_for(gpu))

    def run(*arguments):
        packs, loops, _ = loaded.launches(*arguments)
        launch_all(packs + loops)

    return run


PLACES = [
    (name, target)
    for name, schedule in SCHEDULES.items()
    for target, chip in CHIPS.items()
    if chip.capability >= schedule.capability
]


@pytest.mark.parametrize(("name", "target"), PLACES)
def test_compiles_without_a_gpu_and_fits_each_chip(name, target):
    """Each takes its own example, in its own precision."""
    schedule, chip, number = SCHEDULES[name], CHIPS[target], PLACES.index((name, target))
    precision = "float16" if name == "tiled" else list(PRECISIONS)[number % len(PRECISIONS)]
    make = layer_norm_lstm if name == "tiled" else EXAMPLES[number % len(EXAMPLES)]
    example, _ = example_in(precision, make, 24 if name == "block" else 100)
    program = example.program.with_settings(ways=1 + number % 2)
    assert schedule.refusal_on(program, chip) is None
    layout = schedule.fastest(program, chip, batch=64)
    assert layout.shared_bytes <= chip.shared_bytes
    sizes = ", ".join(str(calcsize(fields)) for fields in parameters_of(layout))
    source = write_source(layout) + CHECK_OF_PARAMETERS % sizes
    try:
        target_named(target).compiler  # noqa: B018
    except ToolchainError:
        pytest.skip("needs NVRTC")
    compiled = target_named(layout.architecture or target).compile_source(source)
    assert b"refluent_run_steps" in compiled.binary


@pytest.mark.parametrize(
    ("make", "exchanges"),
    [
        (lstm, [[Product]]),
        (lstm_backward, [[Product]]),
        (layer_norm_lstm, [[Product], [RowReduce], [RowReduce], [RowReduce], [RowReduce]]),
        (step_programs.attention, [[Product, Product, RowReduce], [RowReduce], [RowReduce]]),
        (step_programs.elementwise, [[]]),
    ],
    ids=named,
)
def test_independent_work_shares_an_exchange(make, exchanges):
    *sending, last = split_into_phases(make(16, torch.float32).program)
    assert [[type(operation) for operation in phase.sent] for phase in sending] == exchanges
    assert not last.sent


@pytest.mark.parametrize(
    ("size", "dtype", "in_cluster", "in_grid"),
    [
        (650, torch.float16, True, True),
        (512, torch.float32, True, True),
        (1024, torch.float16, False, True),
        (1024, torch.float32, False, True),
        (4096, torch.float16, False, False),
    ],
)
@pytest.mark.parametrize("make", [lstm, lstm_backward], ids=named)
def test_what_fits_an_h100(make, size, dtype, in_cluster, in_grid):
    program = make(size, dtype).program
    assert (not CLUSTER.refusal_on(program, H100)) == in_cluster
    assert (not GRID.refusal_on(program, H100)) == in_grid


def test_all_batch_sizes_share_a_few_layouts():
    program = lstm(256, torch.float16).program
    chosen = {CLUSTER.fastest(program, H100, batch).team for batch in range(1, 513)}
    assert 1 < len(chosen) <= 6


def test_refuses_the_cpu():
    assert "GPU" in CLUSTER.refusal(lstm(8, torch.float32).program, torch.device("cpu"))


def test_refuses_float64_and_weights_that_do_not_fit(schedule, gpu):
    assert "float64" in schedule.refusal(lstm(8, torch.float64).program, gpu)
    assert "fit" in schedule.refusal(lstm(16384, torch.float16).program, gpu)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("make", EXAMPLES, ids=named)
def test_matches_the_reference(schedule, gpu, make, precision):
    example, tolerance = example_in(precision, make, 28 if schedule is BLOCK else 100)
    runner = runner_of(schedule, example, gpu)
    for steps, batch in [(1, 1), (2, 8), (11, 13)]:
        assert example.error(runner, steps, batch, gpu) < tolerance


@pytest.mark.parametrize(
    ("size", "batch", "precision"),
    [(1, 3, "float32"), (20, 3000, "float32"), (256, 300, "tf32"), (650, 70, "float16")],
)
@pytest.mark.parametrize("make", [lstm, lstm_backward], ids=named)
def test_any_size_and_batch(schedule, gpu, make, size, batch, precision):
    example, tolerance = example_in(precision, make, size)
    assert example.error(runner_of(schedule, example, gpu), 6, batch, gpu) < tolerance


@pytest.mark.parametrize(
    ("size", "batch", "precision"),
    [(1150, 80, "tf32"), (1150, 80, "float16"), (2048, 128, "bfloat16"), (200, 2500, "float16")],
)
@pytest.mark.parametrize("make", [lstm, lstm_backward, layer_norm_lstm], ids=named)
@pytest.mark.parametrize("has_warpgroups", [True, False])
def test_tiles_whose_weights_stay_or_stream(gpu, has_warpgroups, make, size, batch, precision):
    example, tolerance = example_in(precision, make, size)
    chip = chip_of(device_for(gpu))
    chip = chip if has_warpgroups else replace(chip, capability=min(chip.capability, (8, 0)))
    if reason := TILED.refusal_on(example.program, chip):
        pytest.skip(reason)
    runner = runner_on(TILED.fastest(example.program, chip, batch), gpu)
    assert example.error(runner, 5, batch, gpu) < tolerance


@pytest.mark.parametrize("size", [7, 40, 64])
@pytest.mark.parametrize("make", [lstm, lstm_backward, layer_norm_lstm], ids=named)
def test_every_layout_of_one_block(gpu, make, size):
    example, tolerance = example_in("float32", make, size)
    layouts = BLOCK.layouts(example.program, chip_of(device_for(gpu)), False, 1)
    assert layouts
    for layout in layouts:
        assert example.error(runner_on(layout, gpu), 21, 5, gpu) < tolerance


@pytest.mark.parametrize(("size", "batch"), [(24, 5), (24, 700), (900, 40)])
@pytest.mark.parametrize("make", [lstm, lstm_backward], ids=named)
def test_two_ways_give_what_each_does_alone(schedule, gpu, make, size, batch):
    example = make(size, torch.float16)
    program, steps = example.program, 6
    runner_of(schedule, example, gpu)
    both = [example.tensors(steps, batch, gpu) for _ in range(2)]
    expected = [[x.double() for x in tensors] for tensors in both]
    run_reference(program, expected[0], steps, batch)
    run_reference(program.with_settings(reverse=not program.reverse), expected[1], steps, batch)
    schedule.prepare(program.with_settings(ways=2), gpu)(both[0] + both[1], steps, batch)
    for actual, wanted in zip(both, expected, strict=True):
        for n in example.written:
            assert (actual[n] - wanted[n]).norm() < 2e-3 * wanted[n].norm()


@pytest.mark.parametrize("make", [lstm_backward, step_programs.attention], ids=named)
def test_teams_with_many_rows(schedule, gpu, make):
    if schedule not in (CLUSTER, GRID):
        pytest.skip("it has no tiles of rows")
    example, tolerance = example_in("float32", make, 70)
    team = sliced_team(schedule is CLUSTER, blocks=3, count=2, tiles=2)
    phases, limit = split_into_phases(example.program), CHIPS["sm_80"].shared_bytes
    layout = SlicedLayout(example.program, phases, team, limit)
    assert example.error(runner_on(layout, gpu), 5, 77, gpu) < tolerance


def test_shares_are_rounded_only_where_pytorch_may_round_them(schedule, gpu, monkeypatch):
    sketch = step_programs.Sketch(torch.bfloat16)
    sketch.write(*sketch.product(sketch.read(*[128] * 4), 128), dtype=torch.float32)
    example = sketch.finish()
    runner = runner_of(schedule, example, gpu)
    assert example.error(runner, 3, 5, gpu) < 3e-3
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    assert example.error(runner, 3, 5, gpu) < 1e-6


def test_any_strides_and_offsets_past_32_bits(schedule, gpu):
    example = lstm(24, torch.float16)
    runner = schedule.prepare(example.program, gpu)
    plain = example.tensors(3, 2, gpu)
    plain[0] = plain[0][:1].expand_as(plain[0])
    strided = [
        tensor.mT.contiguous().mT if isinstance(kind, Weight) else tensor.clone()
        for kind, tensor in zip(example.program.tensors, plain, strict=True)
    ]
    output = min(n for n in example.written if isinstance(example.program.tensors[n], Sequence))
    strided[output] = torch.empty_strided((3, 2, 24), (24, 2**31, 1), dtype=torch.half, device=gpu)
    runner(plain, 3, 2)
    runner(strided, 3, 2)
    assert all(torch.equal(plain[n], strided[n]) for n in example.written)


@pytest.mark.parametrize("make", [layer_norm_lstm, lstm_backward], ids=named)
def test_runs_write_every_element(schedule, gpu, make):
    example = make({BLOCK: 40, TILED: 1700}.get(schedule, 100), torch.float16)
    tensors = example.tensors(3, 19, gpu)
    runner_of(schedule, example, gpu)(tensors, 3, 19)
    assert all(tensors[n].isfinite().all() for n in example.written)


def test_a_row_of_nan_spoils_no_other(schedule, gpu):
    example = layer_norm_lstm(20, torch.bfloat16)
    tensors = example.tensors(4, 5, gpu)
    tensors[0][:, 2] = torch.nan
    schedule.prepare(example.program, gpu)(tensors, 4, 5)
    last = tensors[max(example.written)]
    assert last.isnan().any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("make", [layer_norm_lstm, lstm_backward], ids=named)
def test_a_thousand_replays_give_the_same_bits(schedule, gpu, make):
    example = make(32 if schedule is BLOCK else 256, torch.bfloat16)
    runner, tensors = runner_of(schedule, example, gpu), example.tensors(16, 150, gpu)
    runner(tensors, 16, 150)
    first = {n: tensors[n].clone() for n in example.written}
    differences = torch.zeros((), dtype=torch.int64, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        runner(tensors, 16, 150)
        for n, expected in first.items():
            differences += (tensors[n] != expected).sum()
            tensors[n].zero_()
    for _ in range(1000):
        graph.replay()
    assert differences.item() == 0
