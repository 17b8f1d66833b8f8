"""Small forms of the kernels in which random testing found a fault."""

import math

import pytest
import torch
from support.kernels import check_derivatives, doubles, writing

from refluent import simt
from refluent.compiler.errors import DerivativeError, RaceError


def test_a_while_loop_that_reads_one_element_again_is_no_spin_wait(device):
    @simt.jit
    def powers(x, y):
        t = simt.threadIdx.x
        tile, count = simt.shared.array(4, simt.float64), simt.shared.array(1, simt.int32)
        tile[t], count[0] = x[t], 3
        simt.syncthreads()
        k = 0
        while k < count[0]:
            y[t] += tile[0] * tile[k]
            k += 1

    run = writing(powers[1, 4])
    check_derivatives(run, lambda x: (x[0] * x[:3].sum()).expand(4), doubles(4), device=device)


def test_a_spin_wait_is_still_refused():
    @simt.jit
    def relay(x, ready, y):
        i = simt.grid(1)
        tries = 0
        while ready[i] == 0:
            tries += 1
        y[i + 1] = y[i] * x[i] + tries
        ready[i + 1] = 1

    x, y = doubles(1).requires_grad_(), doubles(2)
    relay[1, 1](x, torch.tensor([1, 0]), y)
    with pytest.raises(DerivativeError, match="no barrier"):
        y.sum().backward()


def test_taking_a_slot_does_not_make_later_reads_unordered(device):
    @simt.jit
    def compact(x, counter, y):
        t = simt.threadIdx.x
        tile = simt.shared.array(4, simt.float64)
        tile[t] = x[t]
        simt.syncthreads()
        slot = simt.atomic.add(counter, 0, 1)
        y[slot] = math.sin(tile[3 - t])

    def run(x):
        y = torch.empty_like(x)
        compact[1, 4](x, torch.zeros(1, dtype=torch.int32, device=device), y)
        return y.sort().values

    check_derivatives(run, lambda x: x.sin().sort().values, doubles(4), device=device)


def test_a_store_on_the_way_to_returning_comes_before_the_barrier(device):
    @simt.jit
    def broadcast(x, y):
        t = simt.threadIdx.x
        first = simt.shared.array(1, simt.float64)
        if not t > 0:
            first[0] = x[0] * x[0]
            return
        simt.syncthreads()
        y[t - 1] = first[0] * x[t]

    run = writing(broadcast[1, 5], shape=4)
    check_derivatives(run, lambda x: x[0] ** 2 * x[1:], doubles(5), device=device)


def test_a_store_and_a_neighbours_load_that_cannot_meet_are_no_race(device):
    @simt.jit
    def either(x, y, mode):
        t = simt.threadIdx.x
        if mode < 1:
            x[t] = y[t]
        else:
            y[t] = x[t + 1]

    def run(x):
        y = x.new_zeros(4)
        either[1, 4](x, y, 1)
        return y

    check_derivatives(run, lambda x: x[1:], doubles(5), device=device)


def test_threads_that_take_their_work_from_a_counter(device):
    """The journal and the reverse pass's tapes count the same loop, but differ in length."""

    @simt.jit
    def work(x, y, counter):
        while True:
            job = simt.atomic.add(counter, 0, 1)
            if job >= x.size:
                break
            y[job] = y[job] * x[job] + 1

    def run(x, y):
        work[2, 8](x, y, torch.zeros(1, dtype=torch.int32, device=device))
        return y

    check_derivatives(run, lambda x, y: y * x + 1, doubles(40), doubles(40), device=device)


def test_summing_what_threads_have_packed_into_shared_memory(device):
    @simt.jit
    def pack_and_sum(x, y):
        i = simt.grid(1)
        packed, count = simt.shared.array(8, simt.float64), simt.shared.array(1, simt.int32)
        count[0] = 0
        simt.syncthreads()
        if x[i] > 0:
            packed[simt.atomic.add(count, 0, 1)] = x[i]
        simt.syncthreads()
        for k in range(count[0]):
            y[i] += packed[k] * x[i]

    run = writing(pack_and_sum[1, 8])
    check_derivatives(run, lambda x: x.relu().sum() * x, doubles(8), device=device)


def test_a_shuffle_does_not_order_memory():
    @simt.jit(debug=True)
    def swap(x):
        t = simt.threadIdx.x
        other = x[t ^ 1]
        simt.shfl_sync(0xFFFFFFFF, other, 0)
        x[t] = other

    with pytest.raises(RaceError):
        swap[1, 2](doubles(2))


def test_a_tangent_may_need_an_input_that_the_gradient_does_not(device):
    @simt.jit
    def double_and_flag(x, flags, y):
        i = simt.grid(1)
        y[i, 0] = 2 * x[i]
        if flags[i] > 0:
            y[i, 1] = 1.0

    def reference(x, flags):
        return torch.stack((2 * x, flags.to(x.dtype)), 1)

    run = writing(double_and_flag.forall(4), shape=(4, 2))
    check_derivatives(run, reference, doubles(4), torch.tensor([0, 1, 1, 0]), device=device)


def test_an_array_whose_only_store_is_optimised_away_keeps_its_gradient(device):
    @simt.jit
    def never_clears(x, y):
        i = simt.grid(1)
        if i < 0:
            x[i] = 0.0
        y[i] = x[i] * x[i]

    def run(x):
        y = torch.empty_like(x)
        never_clears.forall(4)(x, y)
        return x, y

    check_derivatives(run, lambda x: (x, x * x), doubles(4), device=device)


def test_exchanging_an_element_for_an_equal_value_passes_the_gradient(device):
    @simt.jit
    def swap_pairs(x, y):
        i = simt.grid(1)
        simt.atomic.exch(y, i ^ 1, x[i])

    def run(x):
        y = x.detach()[[1, 0, 3, 2]]
        swap_pairs.forall(4)(x, y)
        return y

    check_derivatives(run, lambda x: x[[1, 0, 3, 2]], doubles(4), device=device)


def test_an_element_that_is_raised_and_then_lowered_to_where_it_was(device):
    @simt.jit
    def there_and_back(x, y, seen):
        i = simt.grid(1)
        old = y[i ^ 1]
        simt.atomic.max(y, i ^ 1, x[i] + 3)
        seen[i] = y[i ^ 1]
        simt.atomic.min(y, i ^ 1, old)

    def run(x, y):
        seen = torch.empty_like(x)
        there_and_back.forall(4)(x, y, seen)
        return y, seen

    check_derivatives(run, lambda x, y: (y, x + 3), doubles(4), doubles(4), device=device)


def test_updating_slots_that_are_taken_in_a_loop(device):
    @simt.jit
    def emit(x, counter, y, each):
        for k in range(each):
            slot = simt.atomic.add(counter, 0, 1)
            y[slot] = x[simt.grid(1)]
            for _ in range(k):
                y[slot] *= y[slot]

    def run(x):
        y = x.new_empty(6)
        emit.forall(3)(x, torch.zeros(1, dtype=torch.int32, device=device), y, 2)
        return y.sort().values

    check_derivatives(run, lambda x: torch.cat((x, x * x)).sort().values, doubles(3), device=device)


def test_rereading_a_half_precision_slot_that_a_counter_gave(device):
    @simt.jit
    def compact(x, counter, slots):
        slot = simt.atomic.add(counter, 0, 1)
        slots[slot] = x[simt.grid(1)]
        slots[slot] *= 3

    x = torch.ones(5, device=device, requires_grad=True)
    slots = torch.zeros(5, dtype=torch.bfloat16, device=device)
    compact.forall(5)(x, torch.zeros(1, dtype=torch.int64, device=device), slots)
    assert torch.autograd.grad(slots.sum(), x)[0].tolist() == [3] * 5


def test_debugging_keeps_arguments_that_overlap_together(device):
    @simt.jit(debug=True)
    def carry(later, whole, flag, nothing):
        for i in range(later.size):
            later[i] += whole[i] + flag[0] + nothing.size

    whole = torch.ones(6, device=device)
    flag = torch.ones(3, dtype=torch.uint8, device=device)[1:]
    carry[1, 1](whole[2:], whole[1:], flag, whole[:0])
    assert whole.tolist() == [1, 1, 3, 5, 7, 9]
