"""Seeded loops that mix 64-bit counters with values that the compiler keeps in 32 bits."""

import random

import pytest
from support.language import assert_as_python, define

RANGES = ["range(a, b, s)", "range(b, a, -2)", "range(a + 7)", "reversed(range(a, b, s))"]
SHORT_RANGES = ["range(3, 100, 3)", "range(40, -9, -1)", "range(min(b, 33))", "range(b & 15)"]
TERMS = ["j * k", "k * k", "(j & 255) * k", "j % 7 * j", "min(k, 9) * j", "max(j, -3) - 5 * k"]
TERMS += ["(3 * k + 3) * (b - 2 * k)", "(a - 2 * j) * (5 * k + 1)"]
# Under a guard, a counter that has no limit is narrowed too.
GUARDS = ["True", "True", "0 <= k < 33", "-9 < j < 30", "0 <= k < 20 and 0 <= j < 50"]


def program(seed):
    pick, lines = random.Random(seed).choice, ["def kernel(a, b, s):", "    t = u = 0"]
    for _ in range(3):
        first, second = pick(RANGES), pick(RANGES + SHORT_RANGES * 2)
        pairs = pick([f"zip({first}, {second})", f"enumerate({second}, {pick([0, 1, 'a'])})"])
        lines += [f"    for {pick(['j, k', 'k, j'])} in {pairs}:"]
        lines += [f"        if {pick(GUARDS)}:", f"            t += {pick(TERMS)}"]
        lines += [f"        u = u // 2 + {pick(TERMS)}"] * pick([0, 1])
    return "\n".join([*lines, "    return t, u\n"])


@pytest.mark.parametrize("seed", range(8))
def test_they_give_what_python_does(device, seed):
    values = [-25, 0, 4], [-6, 0, 9, 41], [-3, 1, 2]
    assert_as_python(define(program(seed)), *values, device=device)
