"""Operators, `math` and the rules of precision, against Python and NumPy."""

import math
import operator

import numpy as np
import pytest
import torch
from support.language import assert_as_python, in_kernel

from refluent import simt

INTEGERS = [-(2**40) - 3, -7, -2, -1, 1, 2, 5, 2**31 + 1]
FLOATS = [-7.5, -2.0, -0.3, 0.5, 1.5, 2.5, 6.0]


def test_integer_operators(device):
    def results(a, b):
        return (
            *(a + b, a - b, a * (b % 1000), a // b, a % b, -a, +a, abs(a), *divmod(a, b)),
            *(a & b, a | b, a ^ b, ~a, a << 3, a >> 2, a >> (b % 100), 1 << (b % 60)),
            *((a % 9) ** 3, (a % 5 - 2) ** (b % 20), 2 ** (b % 50), (-1) ** (b % 7), a**0),
            *(min(a, b), max(a, b, 0), min((a, b, 3)), round(a), round(a * 5, -1), 2**63 - 1),
            *(a.bit_length(), operator.sub(a, b), (a < b) + (a < 0), math.floor(a)),
        )

    assert_as_python(results, INTEGERS, INTEGERS, device=device, dtype=torch.int64)


def test_float_operators(device):
    def results(a, b, n):
        return (
            *(a + b, a - b, a * b, a / b, a // b, a % b, -a, abs(a), *divmod(a, b), n / 7, a % n),
            *(
                a**2,
                a**-3,
                a**3.0,
                abs(a) ** 0.5,
                abs(a) ** b,
                a**n,
                2.0**n,
                n**-1,
                a**0,
                pow(a, 5),
            ),
            *(round(a), round(a * 1.07, 1), round(a * 100, -2), round(2.675, 2), int(a), float(n)),
            *(min(a, b), max(a, n), math.floor(a) % n, math.ceil(a) // n, math.trunc(a) * n - 1),
        )

    assert_as_python(results, FLOATS, FLOATS, [-3, 2], device=device)


def test_logic_and_comparisons(device):
    def results(a, b):
        return (
            *(a < b, a <= b, a > b, a >= b, a == b, a != b, 0 <= a < b, -1 < a <= b != 2),
            *(a and b, a or b, not a, (a and b) or 7, a > 0 and b, a if b else -1.5, bool(b)),
            *(a != 0 and 6 // a > b, a == 0 or 6 % a == 0, a in (1, 2), b not in [0.0, 2.5]),
            *(a in range(-2, 3, 2), (a, b) == (2, 2), (a, b) < (0, 1), (a < b) is True, a is None),
            *((a > 0) & (b > 0), (a > 0) ^ (b > 0), any((a, b)), all((a, b))),
        )

    assert_as_python(results, [-2, 0, 1, 2], [-1.0, 0.0, 2.0, 2.5, math.nan], device=device)


def test_math_of_floats(device):
    def results(x, y):
        u, p = x / 8, abs(x)
        return (
            *(math.acos(u), math.asin(u), math.atan(x), math.atan2(x, y), math.acosh(1 + p)),
            *(math.asinh(x), math.atanh(u), math.cos(x), math.sin(x), math.tan(x), math.cosh(x)),
            *(math.sinh(x), math.tanh(x), math.exp(x), math.exp2(x), math.expm1(x), math.log(p)),
            *(math.log(p, 3), math.log2(p), math.log10(p), math.log1p(p), math.sqrt(p)),
            *(math.cbrt(x), math.erf(x), math.erfc(x), math.gamma(p), math.lgamma(p), math.fabs(x)),
            *(math.pow(p, y), math.hypot(x, y, 1), math.copysign(x, y), math.fmod(x, y)),
            *(math.remainder(x, y), math.degrees(x), math.radians(x), math.pi, math.e, math.tau),
            *(*math.modf(x), *math.frexp(x), math.ldexp(x, -3), math.dist((x, y), (1, 2))),
            *((math.nextafter(x, y) - x) * 1e16, math.ulp(x) * 1e16, math.isclose(x, y + 1e-12)),
            *(math.fsum((1e20, x, -1e20)), math.prod((x, y, 2)), sum((x, y), 1)),
        )

    assert_as_python(results, FLOATS, [-2.0, 0.7], device=device)


def test_math_at_the_edges(device):
    def results(x):
        mantissa, exponent = math.frexp(x)
        return (
            *(math.isnan(x), math.isinf(x), math.isfinite(x), mantissa, exponent, *math.modf(x)),
            *(math.ldexp(mantissa, exponent) == x, x == float("inf"), math.ulp(x)),
        )

    edges = [0.0, 5e-324, 2.0**-1022, 8 - 2.0**-50, 8.0, 1.7e308, -math.inf, math.inf, math.nan]
    assert_as_python(results, edges, device=device)


def test_math_of_integers(device):
    def results(n, k):
        return (
            *(math.gcd(n, k), math.gcd(-n, 12, k), math.lcm(n, k), math.comb(n, k)),
            *(math.perm(n, k % 4), math.factorial(k), math.isqrt(n), math.isqrt(n**10)),
        )

    assert_as_python(results, [0, 1, 18, 62], [0, 4, 20], device=device, dtype=torch.int64)


def test_numpy_functions_of_scalars(device):
    def results(x, y):
        return (
            *(np.sin(x), np.arctan2(x, y), np.abs(x), np.sign(x), np.square(x), np.floor(x)),
            *(np.maximum(x, y), np.minimum(x, y), np.fmax(x, y), np.fmin(x, y), np.rint(x)),
            *(np.clip(x, -1, 1), np.clip(x, None, 0), np.logaddexp(x, 1), np.isnan(y), np.pi),
            *(np.mod(x, 2), np.logical_xor(x > 0, y > 0), np.finfo(np.float32).eps * 1e7),
        )

    assert_as_python(results, [-2.5, 0.0, 1.5], [1.0, math.nan], device=device)


def test_complex_numbers(device):
    def results(x, y):
        z, c = 0, complex(x, y)
        for _ in range(3):
            z = z * z + c
        w = (z - 1j) / c.conjugate() ** 2 * 2
        return z.real, z.imag, w.real, w.imag, abs(w), z == c

    assert_as_python(results, [-0.5, 0.25], [0.0, 0.75], device=device)


def test_casts_wrap_and_round_as_numpy_does(device):
    def results(n, x):
        return (
            *(np.int8(n), np.uint8(n), torch.int16(n), simt.uint16(n), np.int32(n), np.uint32(n)),
            *(np.float16(x), torch.bfloat16(x), simt.float32(x), np.int64(x), np.bool_(n)),
        )

    n, x = torch.tensor([-(2**33) - 129, 0, 40_000]), torch.tensor([0.1, -2.7, 999.9]).double()
    found = in_kernel(results, [n.to(device), x.to(device)], 11).cpu()
    integers = [n.numpy().astype(t) for t in ("i1", "u1", "i2", "u2", "i4", "u4")]
    expected = [*integers, x.half(), x.bfloat16(), x.float(), x.long(), n.bool()]
    assert found.T.tolist() == [column.tolist() for column in expected]


def test_unsigned_data_stays_unsigned(device):
    def results(u):
        return u >> 60, u // 3 % 1000, u > -1, u == -1, (u * 0x9E3779B97F4A7C15) >> 40

    values = [5, 2**63 + 11, 2**64 - 1]
    found = in_kernel(results, [torch.tensor(values, dtype=torch.uint64).to(device)], 5)
    expected = [[*results(u)[:4], (u * 0x9E3779B97F4A7C15) % 2**64 >> 40] for u in values]
    assert found.tolist() == expected


def test_bit_counting(device):
    def results(n):
        return (
            simt.popc(n),
            simt.clz(n),
            simt.clz(np.int32(n)),
            simt.ffs(n),
            simt.brev(np.uint32(n)),
        )

    values = [0, 1, 12, 2**31 + 256]
    found = in_kernel(results, [torch.tensor(values, device=device)], 5)
    for n, row in zip(values, found.tolist(), strict=True):
        length, reverse = n.bit_length(), int(f"{n:032b}"[::-1], 2)
        assert row == [n.bit_count(), 64 - length, 32 - length, (n & -n).bit_length(), reverse]
    narrow = torch.tensor([-1], dtype=torch.int16, device=device)
    assert in_kernel(results, [narrow], 5).tolist() == [[16, 0, 0, 1, 2**32 - 1]]


TABLE = np.array([0.1, 0.7])
ROOT = np.sqrt(2.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weak_floats_take_the_precision_of_the_data(device, dtype):
    @simt.jit
    def kernel(x, scale, out):
        i = simt.grid(1)
        total = 0
        for _ in range(2):
            total += x[i]
        out[i] = (
            x[i] * 0.1,
            x[i] * scale,
            x[i] * (i / 3),
            x[i] * ROOT,
            x[i] * TABLE[i % 2],
            total / 3,
        )

    x = torch.rand(64, dtype=dtype, device=device)
    out = torch.empty(64, 6, dtype=torch.float64, device=device)
    kernel.forall(64)(x, 0.3, out)
    x, i = x.cpu().numpy(), np.arange(64)
    third, table = (i / 3).astype(x.dtype), TABLE[i % 2].astype(x.dtype)
    expected = [x * 0.1, x * 0.3, x * third, x * float(ROOT), x * table, (x + x) / 3]
    assert out.T.tolist() == [column.tolist() for column in expected]


def test_index_arithmetic_is_done_in_float64(device):
    def results(i):
        return int(i / 1920), math.floor(i * 0.001), i / 3 > 11184810.5

    assert_as_python(
        results, [1920 * 17477 - 1, 2**25 - 1, 2**40], device=device, dtype=torch.int64
    )


def test_a_weak_float_agrees_with_the_test_made_on_it(device):
    def results(i):
        gap = (i + 0.7) - i - 0.69999999
        u = (i * 2**24 - 1) / 2**24
        return math.sqrt(gap) if gap > 0 else -1.0, math.floor(u) + u % 1

    found = in_kernel(results, [torch.arange(1, 40, device=device)], 2, torch.float32)
    expected = torch.tensor([results(i) for i in range(1, 40)])
    torch.testing.assert_close(found.cpu(), expected)


def test_rounded_floats_keep_infinities_and_nan(device):
    def results(x):
        return math.floor(x), math.ceil(x) + 1, 2 * round(x), -abs(math.floor(x)), math.floor(x) / 2

    x = torch.tensor([-math.inf, math.inf, math.nan, 1e30, -2.5], device=device)
    expected = [x.floor(), x.ceil() + 1, 2 * x.round(), -x.floor().abs(), x.floor() / 2]
    found = in_kernel(results, [x], 5, torch.float32)
    torch.testing.assert_close(found.T, torch.stack(expected), equal_nan=True)


def test_arithmetic_on_rounded_floats_is_exact(device):
    def results(x):
        return (math.floor(x) * 1_000_003 + 1) % 7, math.floor(x) + 2**25 + 1 - 2**25

    found = in_kernel(results, [torch.tensor([1234.5], device=device)], 2, torch.float32)
    assert found.tolist() == [list(results(1234.5))]


def test_the_neighbours_of_a_huge_rounded_float_are_out_of_range(device):
    def results(x):
        k = math.floor(x)
        return k >= 0 and k + 1 < 8, k - 1 >= 0 and k < 8, min(max(1 + k, 0), 7)

    assert_as_python(results, [-1e30, 3.5, 1e30], device=device, dtype=torch.int64)
