"""Launches spread over threads, faults, locks and memory of awkward sizes."""

import ctypes
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from refluent import simt
from refluent.backends.cpu import partition
from refluent.backends.cpu.threads import address, parallel_for, runtime
from refluent.backends.cpu.toolchain import find_toolchain

MANY = 200_003


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["torch's threads", "its own threads"])
def any_pool(request):
    openmp = ctypes.c_void_p.in_dll(runtime(find_toolchain()), "rf_openmp")
    shared = openmp.value
    if request.param == "its own threads":
        openmp.value = None
    yield
    openmp.value = shared


@simt.jit
def histogram(keys, weights, totals):
    i = simt.grid(1)
    if i < keys.size:
        simt.atomic.add(totals, keys[i], weights[i])


def summed(keys, weights, totals):
    histogram.forall(len(keys))(keys, weights, totals)
    return totals


@pytest.mark.usefixtures("any_pool")
def test_tasks_run_on_separate_threads():
    seen = {}
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(
        lambda _, index: (seen.setdefault(index, threading.get_native_id()), None)[1]
    )
    parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    parallel(parallel_for())(address(task), None, 3)
    assert sorted(seen) == [0, 1, 2]
    assert len(set(seen.values())) == 3


@pytest.mark.usefixtures("any_pool")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64])
@pytest.mark.parametrize(("bins", "stride"), [(5, 1), (100_001, 1), (5, 2)])
def test_no_addition_is_lost(dtype, bins, stride):
    """Contiguous sums get copies, and the strided ones atomics."""
    keys, weights = torch.randint(bins, (MANY,)), torch.randint(-3, 4, (MANY,)).to(dtype)
    for _ in range(2):  # The second launch reuses the copies.
        memory = torch.ones(bins, stride, dtype=dtype)
        expected = memory.clone()
        expected[:, 0].index_add_(0, keys, weights)
        summed(keys, weights, memory[:, 0])
        assert torch.equal(memory, expected)


def test_a_long_float32_sum_stays_accurate():
    weights = torch.full((2**22,), 0.1)
    total = summed(torch.zeros(2**22, dtype=torch.int64), weights, torch.zeros(1))
    assert total.item() == pytest.approx(weights.double().sum().item(), rel=1e-4)


@simt.jit
def fill_boxes(sides, image):
    i = simt.grid(1)
    for row in range(sides[i, 0]):
        for column in range(sides[i, 1]):
            simt.atomic.add(image, i + row + column, 1.0)


def test_short_loops_of_unknown_length_get_few_copies(monkeypatch):
    splits = []
    monkeypatch.setattr(
        "refluent.backends.cpu.launch.partition",
        lambda *arguments: splits.append(partition.partition(*arguments)) or splits[-1],
    )
    image = torch.zeros(MANY)
    fill_boxes.forall(MANY)(torch.ones(MANY, 2, dtype=torch.int64), image)
    assert image.eq(1).all()
    assert [(x.parts, len(x.copied)) for x in splits] == [(3, 1)]


@pytest.mark.parametrize("room_for_copies", [2**30, 0])
def test_deterministic_sums_repeat_to_the_bit(monkeypatch, room_for_copies):
    monkeypatch.setattr(partition, "_MOST_COPIED_BYTES", room_for_copies)
    keys, weights = torch.randint(50, (MANY,)), torch.randn(MANY)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = [summed(keys, weights, torch.zeros(50)) for _ in range(6)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)


def test_the_first_fault_is_raised_and_leaves_no_trace():
    keys, weights = torch.zeros(MANY, dtype=torch.int64), torch.ones(MANY)
    keys[[70_001, 70_002, 150_000]] = torch.tensor([-(2**40), 77, 99])
    with pytest.raises(IndexError, match=str(-(2**40))):
        summed(keys, weights, torch.zeros(4))
    assert summed(keys * 0, weights, torch.zeros(4)).tolist() == [MANY, 0, 0, 0]


def test_python_threads_launch_at_once():
    keys, weights = torch.randint(9, (MANY,)), torch.ones(MANY)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: summed(keys, weights, torch.zeros(9)), range(6))
    assert all(result.tolist() == keys.bincount().tolist() for result in results)


@simt.jit
def count_under_lock(mutex, counts, slots):
    while simt.atomic.cas(mutex, 0, 0, 1) != 0:
        pass
    simt.threadfence()
    counts[slots[simt.grid(1)]] += 1
    simt.threadfence()
    simt.atomic.exch(mutex, 0, 0)


def test_a_spin_lock_excludes_and_its_holder_may_fail():
    mutex, counts = torch.zeros(2, 1, dtype=torch.int32)
    slots = torch.zeros(64 * 64, dtype=torch.int64)
    count_under_lock[64, 64](mutex, counts, slots)
    assert counts.item() == len(slots)
    slots[3000] = 1
    with pytest.raises(IndexError):
        count_under_lock[64, 64](mutex, counts, slots)


@pytest.mark.parametrize("block", [(8, 4, 2), (2, 16, 1), (1, 2, 5), (1, 1, 1)])
def test_every_thread_runs_once_whatever_the_axis(block):
    @simt.jit
    def visit(counts):
        i, j, k = simt.grid(3)
        counts[i, j, k] += 1 + i + 1000 * j + 1000_000 * k

    grid = (7, 11, 300)
    sizes = [blocks * threads for blocks, threads in zip(grid, block, strict=True)]
    counts = torch.zeros(sizes, dtype=torch.int64)
    visit[grid, block](counts)
    i, j, k = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    assert torch.equal(counts, 1 + i + 1000 * j + 1000_000 * k)


def test_local_and_shared_arrays_larger_than_the_stack():
    """Each thread has half a megabyte, and all of them need theirs at once."""
    size, threads = 2**17, 64

    @simt.jit
    def far_ends(places, y):
        mine = simt.local.array(size, simt.float32)
        ours = simt.shared.array(size * 24, simt.float32)
        i = simt.threadIdx.x
        mine[places[i]] = ours[places[i] * 24] = i
        simt.syncthreads()
        y[i] = mine[places[i]] + 100 * ours[places[threads - 1 - i] * 24]

    y, i = torch.empty(threads), torch.arange(threads)
    far_ends[1, threads](size - 1 - i * 2000, y)
    assert torch.equal(y, i + 100.0 * i.flip(0))


def between_unmapped_pages(dtype):
    """A tensor that fills one page, whose neighbours may not be touched."""
    memory = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    page = torch.frombuffer(memory, dtype=torch.uint8)[mmap.PAGESIZE : 2 * mmap.PAGESIZE]
    for offset in (-mmap.PAGESIZE, mmap.PAGESIZE):
        start = ctypes.c_void_p(page.data_ptr() + offset)
        assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return page.view(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_idle_lanes_touch_no_memory(dtype):
    @simt.jit
    def shifted(x, keys, y, totals):
        i = simt.grid(1) - 3
        if 0 <= i < x.size:
            y[i] = x[i] + x[keys[i]] + x[keys[i] + 1]
            simt.atomic.add(totals, i, x[i])

    x, y, totals = (between_unmapped_pages(dtype) for _ in range(3))
    x.copy_(torch.randint(9, x.shape))
    keys = torch.randint(len(x) - 1, x.shape).index_fill(
        0, torch.tensor([0, len(x) - 1]), len(x) - 2
    )
    shifted.forall(len(x) + 20)(x, keys, y, totals)
    assert torch.equal(y, x + x[keys] + x[keys + 1])
    assert torch.equal(totals, x)


def test_prints_reach_python_in_order(capsys):
    @simt.jit
    def announce(x):
        i = simt.grid(1)
        print("100%", i, x[i], i == 1)

    announce[2, 1](torch.tensor([0.5, -2.0]))
    assert capsys.readouterr().out == "100% 0 0.500000 False\n100% 1 -2.000000 True\n"


@simt.jit
def coordinates(shaped, y):
    i = simt.grid(1)
    height, width = shaped.shape
    if i < y.shape[0]:
        before = i - 45
        y[i, 0], y[i, 1], y[i, 2] = i // (height * width), i // width % height, i % width
        y[i, 3], y[i, 4] = before // width, before % width


@simt.jit
def coordinates_of_fixed_shape(y):
    i = simt.grid(1)
    if i < y.shape[0]:
        before = i - 45
        y[i, 0], y[i, 1], y[i, 2] = i // 38, i // 19 % 2, i % 19
        y[i, 3], y[i, 4] = before // 16, before % 16


@pytest.mark.parametrize("width", [1, 3, 17, 64, None])
def test_flat_indices_are_cut_into_rows_and_columns(width):
    y, i = torch.empty(300, 5, dtype=torch.int64), torch.arange(300)
    if width:
        coordinates[4, 77](torch.empty(2, width), y)
    else:
        coordinates_of_fixed_shape[4, 77](y)
    width, other = (width, width) if width else (19, 16)
    columns = i // (2 * width), i // width % 2, i % width, (i - 45) // other, (i - 45) % other
    assert torch.equal(y, torch.stack(columns, 1))
