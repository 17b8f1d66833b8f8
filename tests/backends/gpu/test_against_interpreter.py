import numpy as np
import pytest
from support import ir_cases
from support.ir_cases import Case, assert_same

from refluent.compiler.dtypes import F32, F64, VALUE_TYPES, DType

BLOCKS = [(64, 1, 1), (7, 5, 3), (20, 1, 1)]


def agree(case, gpu):
    assert_same(case.launched(gpu), case.interpreted())


@pytest.mark.parametrize("type", VALUE_TYPES, ids=repr)
def test_primitives(gpu, type):
    agree(ir_cases.primitives(type), gpu)


@pytest.mark.parametrize("dtype", DType, ids=repr)
def test_accesses(gpu, dtype):
    agree(ir_cases.accesses(dtype), gpu)


@pytest.mark.parametrize("block", BLOCKS)
def test_warps(gpu, block):
    agree(ir_cases.warps(block), gpu)


@pytest.mark.parametrize("make", [ir_cases.contention, ir_cases.rotation, ir_cases.lock])
def test_cooperation(gpu, make):
    agree(make(), gpu)


@pytest.mark.parametrize("type", [F32, F64], ids=repr)
def test_fmod_is_exact_next_to_multiples(gpu, type):
    results = ir_cases.near_multiples(type).launched(gpu)
    np.testing.assert_array_equal(results["rest"], np.fmod(results["a"], results["b"]))


def test_a_product_and_a_sum_round_separately(gpu):
    case = Case()
    x = case.term(case.read(np.float32([1 + 2**-12])))
    case.write("y", (x * x - (1 + 2**-11)).value)
    assert case.launched(gpu)["y"] == 0
