"""What the compiler is meant to prove, read from the IR of a kernel and of its reverse."""

import math

import pytest
import torch

from refluent import simt
from refluent.compiler.builder import Builder
from refluent.compiler.capabilities import GPU
from refluent.compiler.dtypes import F32, I32, I64
from refluent.compiler.ir import Array, Const, Function, Value, Vectorised
from refluent.compiler.passes.swizzle import swizzle_blocks
from refluent.compiler.pipeline import arrange_accesses, lower
from refluent.compiler.verify import InvalidIR, verify
from refluent.simt.geometry import Request


def compiled(function, blocks, threads, *shapes):
    """The kernel and its family of derivatives, in all but the last argument."""
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    plan = simt.jit(function).planner.plan(Request.checked(blocks, threads, 0, False), tensors)
    return plan.variant.function, plan.variant.family(tuple(x for _, x in plan.arrays[:-1]))


def count(function, name, array=None):
    ops = (op for op in function.body.walk() if op.name == name)
    return sum(array is None or op.array.name == array for op in ops)


def test_a_guarded_stencil_needs_no_checks_and_no_zeroed_gradient():
    def stencil(u, y):
        i = simt.grid(1)
        if 0 < i < u.size - 1:
            y[i] = u[i - 1] * u[i + 1]

    kernel, family = compiled(stencil, 4, 32, 100, 100)
    assert count(kernel, "check") == count(kernel, "wrap") == 0
    (coverage,) = family.gradient().coverages.values()
    assert coverage.is_whole((100,), (128, 1, 1))
    assert not coverage.is_whole((129,), (128, 1, 1))


def test_a_gradient_that_threads_walk_along_needs_no_zeroing():
    def march(x, y):
        i = simt.grid(1)
        if i < y.size:
            total = 0.0
            for t in range(x.shape[1]):
                total += x[i, t, 0] * x[i, t, 1]
                if total > 1:
                    break
            y[i] = total

    (coverage,) = compiled(march, 4, 32, (100, 9, 2), 100)[1].gradient().coverages.values()
    assert coverage.is_whole((100, 9, 2), (128, 1, 1))
    assert not coverage.is_whole((100, 9, 3), (128, 1, 1))
    assert not coverage.is_whole((129, 9, 2), (128, 1, 1))


def test_a_sum_needs_no_tape_and_a_product_one():
    def total(x, y):
        i = simt.grid(1)
        s = 0.0
        for j in range(x.shape[1]):
            s += math.sin(x[i, j])
        y[i] = s

    def product(x, y):
        i = simt.grid(1)
        s = 1.0
        for j in range(x.shape[1]):
            s *= x[i, j]
        y[i] = s

    for function, tapes in ((total, 0), (product, 1)):
        reverse = compiled(function, 1, 32, (32, 9), 32)[1].gradient().function
        assert (count(reverse, "store", "<tape>"), count(reverse, "atomic")) == (tapes, 0)


def test_atomics_appear_only_when_the_launch_repeats_an_index():
    def copy(x, y):
        for i in range(simt.grid(1), x.size, simt.gridsize(1)):
            y[i] = x[i]

    for threads, atomics in ((32, 0), ((32, 2), 2)):
        kernel, family = compiled(copy, 2, threads, 100, 100)
        assert count(kernel, "check") == 0
        assert count(family.gradient().function, "atomic") == atomics


def test_several_elements_of_one_axis_can_be_a_threads_own():
    def interleaved(x, y):
        i = simt.grid(1)
        y[2 * i], y[2 * i + 1] = x[3 * i] * x[3 * i + 1], x[3 * i + 2]

    def halves(x, y):
        i, n = simt.grid(1), x.size // 2
        if i < n:
            y[i], y[n + i] = x[i] * x[i + n], x[i]

    def divided(x, y):
        i, n = simt.grid(1), x.size // 2
        y[i // n * n + i % n] = x[i]

    def overlapping(x, y):
        i, n = simt.grid(1), x.size // 2
        if i <= n:
            y[i] = x[i] * x[i + n]

    for function, atomics in ((interleaved, 0), (halves, 0), (divided, 0), (overlapping, 2)):
        reverse = compiled(function, 2, 32, 200, 200)[1].gradient().function
        assert count(reverse, "atomic") == atomics


def test_a_row_and_a_column_cut_from_one_index_are_a_threads_own():
    def gated(x, y):
        row, column = simt.grid(1) // y.shape[1], simt.grid(1) % y.shape[1]
        y[row, column] = x[row, column] * x[row, column + y.shape[1]]

    reverse = compiled(gated, 2, 32, (50, 100), (50, 50))[1].gradient().function
    assert count(reverse, "atomic") == 0


def test_a_linear_update_saves_nothing():
    def accumulate(x, y):
        y[simt.grid(1)] += 2 * x[simt.grid(1)]

    assert compiled(accumulate, 1, 8, 8, 8)[1].needed_inputs == []


def test_adds_to_one_address_leave_the_loop_that_all_threads_run():
    def matvec(a, x, y):
        i = simt.grid(1)
        s = 0.0
        for j in range(x.size):
            s += a[j, i] * x[j]
        y[i] = s

    reverse = compiled(matvec, 2, 64, (50, 128), 50, 128)[1].gradient().function
    assert "exchange" not in [array.name for array in reverse.arrays()]
    assert "exchange" in [array.name for array in arrange_accesses(reverse, GPU).arrays()]


def test_a_long_loop_reads_from_tiles_only_what_is_the_same_for_all_threads():
    def weigh(a, x, y):
        i = simt.grid(1)
        if i < y.size:
            s = 0.0
            for j in range(x.shape[1]):
                s += a[j, i] * x[simt.blockIdx.y, j] + y[j]
            y[i] = s

    staged = arrange_accesses(compiled(weigh, (2, 3), 64, (50, 128), (3, 50), 128)[0], GPU)
    assert [array.name for array in staged.arrays()].count("tile") == 1


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda b, x: b.emit("add", (x, Const(I64, 1)), (F32,)), "ill-typed"),
        (lambda b, x: b.apply("neg", Value(F32)), "out of scope"),
        (lambda b, x: b.store(Array("a", F32, ()), (), x), "not a parameter"),
    ],
)
def test_the_verifier_rejects(write, message):
    b, x = Builder(), Value(F32)
    write(b, x)
    with pytest.raises(InvalidIR, match=message):
        verify(Function("f", (x,), b.block))


def test_a_loop_with_a_small_limit_counts_in_32_bits():
    def limited(x, y):
        for k in range(min(int(x[0]), 33)):
            y[0] += 3 * k

    lowered = lower(compiled(limited, 1, 1, 1, 1)[0], GPU).kernel
    assert {op.operands[0].type for op in lowered.body.walk() if op.name == "loop"} == {I32}


def test_what_a_branch_in_a_loop_loads_alike_has_its_gradient_summed_in_a_register():
    def repel(p, y):
        i, total = simt.grid(1), 0.0
        for j in range(y.size):
            if j != i:
                total += p[i] * p[j]
        y[i] = total

    _, family = compiled(repel, 4, 32, 100, 100)
    (loop,) = (op for op in family.gradient().function.body.walk() if op.name == "loop")
    assert sum(op.name == "atomic" for op in loop.blocks[0].walk()) == 1


def test_a_pair_sum_over_coordinates_and_into_memory_is_one_loop_in_registers():
    def attract(p, y):
        i = simt.grid(1)
        for j in range(p.shape[0]):
            for k in range(p.shape[1]):
                if j != i:
                    y[i, k] += p[j, k] - p[i, k]

    kernel, _ = compiled(attract, 4, 32, (128, 12), (128, 12))
    (loop,) = (op for op in kernel.body.walk() if op.name == "loop")
    assert [op.array.name for op in loop.blocks[0].walk() if op.array] == ["p"] * 12


def test_all_channels_of_a_row_move_in_one_vector():
    def blend(x, y):
        i, total = simt.grid(1), 0.0
        for t in range(x.shape[1]):
            total += x[i, t, 0] * x[i, t, 1] + x[i, t, 2]
        y[i] = total

    kernel = arrange_accesses(compiled(blend, 4, 32, (128, 50, 3), 128)[0], GPU)
    assert {op.attr.length for op in kernel.body.walk() if isinstance(op.attr, Vectorised)} == {48}


def test_only_a_grid_whose_columns_share_their_loads_is_swizzled():
    def product(a, b, y):
        j, i = simt.grid(2)
        for k in range(a.shape[1]):
            y[i, j] += a[i, k] * b[k, j]

    def smooth(a, b, y):
        j, i = simt.grid(2)
        for k in range(b.size):
            y[i, j] += a[i, j + k] * b[k]

    for function, b, expected in ((product, (9, 64), True), (smooth, 9, False)):
        kernel, _ = compiled(function, (8, 8), (8, 8), (64, 99), b, (64, 64))
        assert (swizzle_blocks(kernel) is not kernel) == expected


def test_a_derivative_keeps_every_check_that_it_relies_on():
    """On a GPU it may be launched before anyone has seen that the kernel failed."""

    def kernel(p, y):
        i = simt.grid(1)
        y[i] = p[i, 2] + 0
        y[i] = p[i, 1] ** 2

    _, family = compiled(kernel, 4, 32, (128, 3), 128)
    (load,) = (
        op
        for op in family.gradient().function.body.walk()
        if op.name == "load" and op.array.name == "p"
    )
    assert [index.op and index.op.name for index in load.indices] == ["check", "check"]
