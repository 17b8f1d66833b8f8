import numpy as np
import pytest
from support import ir_cases
from support.ir_cases import Case, integer

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import F32, F64, I64, DType
from refluent.compiler.errors import Position, RaceError
from refluent.compiler.interpreter import call, interpret
from refluent.compiler.ir import FOREVER, TRUE, Array, Const, Function, Space, Value

FIRST = [integer(0)]


def at_line(case, line):
    case.position = Position("user.py", line, "example")
    return case


def test_a_scalar_function_with_a_long_while_loop():
    b, start = Builder(), Value(I64)

    def collatz(_, n, steps):
        n = b.term(n)
        following = (n & 1).eq(0).select(n // 2, 3 * n + 1)
        return following.ne(1).value, following.value, b.apply("add", steps, 1)

    b.block.results = b.loop(FOREVER, (start, integer(0)), collatz)
    assert call(Function("collatz", (start,), b.block), 27) == (1, 111)


def test_the_kernels_strides_decide_the_element():
    b, step = Builder(), Value(I64)
    x = Array("x", F64, (integer(3), integer(2)), strides=(integer(1), step))
    y = Array("y", F64, (integer(3), integer(2)))
    place = b.grid_index(0).value, b.grid_index(1).value
    b.store(y, place, b.load(x, place))
    source, copy = np.arange(8.0).reshape(2, 4)[:, 1:].T, np.zeros((3, 2))
    interpret(Function("copy", (x, y, step), b.block), (3, 1, 1), (1, 2, 1), 0, [source, copy, 4])
    np.testing.assert_array_equal(copy, source)


def test_stores_round_and_wrap():
    case = Case()
    for dtype, value in [(DType.BF16, Const(F32, 1.01171875)), (DType.I8, integer(200))]:
        array = case.array(repr(dtype), ir_cases.edge_values(dtype)[:1], dtype)
        case.store(array, FIRST, value)
    assert case.interpreted() == {"bf16": 1.015625, "i8": -56}


def test_contended_atomics_all_count():
    results = ir_cases.contention().interpreted(debug=True)
    assert results.pop("largest") == 191
    assert results.pop("bool").all()
    assert all((counts == 48).all() for counts in results.values())


def test_barriers_in_a_loop():
    results = ir_cases.rotation().interpreted(debug=True)
    start = np.arange(128).reshape(2, 64)
    np.testing.assert_array_equal(results["first"], -np.roll(start, -2, 1).ravel())
    np.testing.assert_array_equal(results["second"], np.roll(start, -3, 1).ravel())


def test_threads_that_skip_a_branch_take_no_part_in_it():
    case = Case(1, (40, 1, 1))

    def inside():
        (votes,), (count,) = (
            case.emit("ballot", [TRUE], [I64]),
            case.emit("block_count", [TRUE], [I64]),
        )
        return votes, count, case.shuffle("down", case.i.value, integer(1))

    results = case.branch((case.i < 3).value, inside, lambda: FIRST * 3)
    for name, value in zip(("votes", "count", "next"), results, strict=True):
        case.write(name, value)
    case.write("after", case.shuffle("down", case.i.value, integer(1)))
    found = {name: x.tolist() for name, x in case.interpreted().items()}
    assert (found["votes"][0], found["count"][0], found["next"][:4]) == (7, 3, [1, 2, 2, 0])
    assert found["after"] == [*range(1, 32), 31, *range(33, 40), 39]


def test_a_lock_orders_accesses_only_with_fences():
    assert ir_cases.lock().interpreted(debug=True)["counter"] == 24
    with pytest.raises(RaceError, match="threadfence"):
        ir_cases.lock(fenced=False).interpreted(debug=True)


def test_a_block_can_wait_for_a_later_one():
    case = Case(3, (2, 1, 1))
    arrived = case.array("arrived", np.zeros(1, np.int64))
    case.atomic("add", arrived, FIRST, integer(1))
    case.spin_while(lambda: case.apply("lt", case.atomic("add", arrived, FIRST, integer(0)), 6))
    assert case.interpreted(debug=True)["arrived"] == 6


def test_a_failed_check_raises_its_fault():
    with pytest.raises(IndexError, match=r"is not below 70 \(in kernel example\)"):
        ir_cases.guarded(70).interpreted()


@pytest.mark.parametrize("index", [-1, 1])
def test_an_unchecked_index_cannot_leave_its_array(index):
    case = Case()
    case.load(case.array("x", np.zeros(1)), [integer(index)])
    with pytest.raises(IndexError, match="outside `x`"):
        case.interpreted()


def two_accesses(first, second, between=None, blocks=1, threads=2):
    """The first thread accesses an element at line 10, and then the last does at line 20."""
    case = Case(blocks, (threads, 1, 1))
    x = case.array("x", np.zeros(1, np.int64))
    accesses = {
        "load": lambda: case.load(x, FIRST),
        "store": lambda: case.store(x, FIRST, (case.i + 1).value),
        "store same": lambda: case.store(x, FIRST, integer(5)),
        "atomic": lambda: case.atomic("add", x, FIRST, integer(1)),
    }
    at_line(case, 10).branch(case.i.eq(0).value, lambda: accesses[first]() and ())
    if between:
        case.emit(between)
    at_line(case, 20).branch(case.i.eq(case.threads - 1).value, lambda: accesses[second]() and ())
    return case


@pytest.mark.parametrize("second", ["load", "store", "atomic"])
@pytest.mark.parametrize("first", ["load", "store", "atomic"])
def test_races_name_both_lines_and_a_barrier_mends_them(first, second):
    two_accesses(first, second, "barrier").interpreted(debug=True)
    if first == second != "store":
        two_accesses(first, second).interpreted(debug=True)
        return
    with pytest.raises(RaceError, match=r"(?s)`x\[0\]`: thread \(0, .*line 10.*\(1, 0, 0.*line 20"):
        two_accesses(first, second).interpreted(debug=True)


def test_barriers_order_only_the_threads_that_they_join():
    two_accesses("store", "load", "warp_barrier", threads=32).interpreted(debug=True)
    for case in (
        two_accesses("store", "load", "warp_barrier", threads=33),
        two_accesses("store", "load", "barrier", blocks=2),
    ):
        with pytest.raises(RaceError, match="Data race"):
            case.interpreted(debug=True)


def test_storing_the_same_value_is_no_race():
    two_accesses("store same", "store same").interpreted(debug=True)


def test_a_missing_second_barrier_is_found_even_if_the_values_repeat():
    case = Case(1, (4, 1, 1))
    tile = case.shared(F32, 4)
    case.geometry = *case.geometry[:2], 16

    def step(_):
        case.store(tile, [case.i.value], Const(F32, 1))
        case.emit("barrier")
        case.load(tile, [(case.i ^ 1).value])

    case.repeat(integer(2), step)
    with pytest.raises(RaceError, match="Data race"):
        case.interpreted(debug=True)


@pytest.mark.parametrize("space", [Space.SHARED, Space.LOCAL])
def test_reading_unset_memory(space):
    case, scratch = Case(), Array("scratch", F32, (integer(2),), space)
    case.store(scratch, FIRST, Const(F32, 1))
    case.load(scratch, FIRST)
    at_line(case, 7).load(scratch, [integer(1)])
    with pytest.raises(RaceError, match=rf"(?s)Unset {space.value}.*`scratch\[1\]`.*line 7"):
        case.interpreted(debug=True)


def test_mismatched_barriers():
    case = Case(1, (2, 1, 1))
    case.branch(case.i.eq(0).value, lambda: at_line(case, 3).emit("barrier"))
    at_line(case, 5).emit("barrier")
    with pytest.raises(RaceError, match=r"(?s)Mismatched barriers.*line 3.*line 5"):
        case.interpreted(debug=True)


def test_print(capsys):
    case = Case(1, (2, 1, 1))
    case.emit("print", [case.i.value, Const(F32, 0.1)], attr=("thread ", None, ": ", None))
    case.interpreted()
    assert capsys.readouterr().out == "thread 0: 0.1\nthread 1: 0.1\n"
