"""Branches, loops, jumps and calls, against the same functions run by Python."""

import collections
import random

import pytest
import torch
from support.language import assert_as_python, define, in_kernel

from refluent import simt

Point = collections.namedtuple("Point", "x y")


def test_ranges(device):
    def results(a, b, step):
        count = total = backwards = 0
        last = -99
        for last in range(a, b, step):
            count += 1
            total += last
            last += 100
        for k, j in enumerate(reversed(range(a, b, step)), 1):
            backwards += k * j
        for j, k in zip(range(b, a, -2), range(3, 100, 3), strict=False):
            total += j * k
        return count, total, last, backwards, len(range(a, b, step)), sum(range(b))

    assert_as_python(results, [-5, 0, 4], [-6, 0, 4, 9], [-3, -1, 1, 2], device=device)


def test_break_continue_and_else(device):
    def results(n, limit):
        total, found = 0, -1
        for i in range(n):
            if i % 3 == 1:
                continue
            j = i
            while (j := j - 1) > 0:
                if j == limit:
                    break
                total += j
            else:
                total += 0.5
                continue
            if total > 20:
                found = i
                break
        else:
            total = -total
        return total, found

    assert_as_python(results, range(12), [0, 2, 5], device=device)


def test_return_from_anywhere(device):
    def search(n, target):
        if n < 0:
            return -1, 0
        for i in range(n):
            for j in (1, 2, 3):
                while True:
                    if i * j == target:
                        return i, j / 2
                    break
                if i + j > 7:
                    if target > 10:
                        return -2, j
                    break
        return -3, n

    assert_as_python(search, [-1, 0, 3, 9], [0, 4, 6, 7, 50], device=device)


def test_variables_widen_around_nested_loops(device):
    def results(x, n):
        a = b = c = flag = False
        for _ in range(n):
            for _ in range(2):
                a, b, c = b, c, c + x
            flag += 1
        return a, b, c, flag

    assert_as_python(results, [0.25], [0, 1, 3], device=device)


def test_a_variable_not_yet_assigned_reads_as_zero(device):
    def results(x):
        if x > 0:
            positive = x
        total = 0
        for _ in range(3):
            total += previous[1]  # noqa: F821
            previous = (0, x)  # noqa: F841
        return positive, total

    found = in_kernel(results, [torch.tensor([-1.5, 2.5], device=device)], 2)
    assert found.tolist() == [[0, -3], [2.5, 5]]


def test_tuples(device):
    def results(i, x):
        t = (x, 2, i)
        (a, b), *rest, c = (t[:2], *t[::-1], 5)
        point = Point(y=x, x=i) if i else Point(1, 2)
        for dx, dy in [(0, 1), (1, 0.5)]:
            point = Point(point.x + dx, point[1] + dy)
        return a, b, *rest, c, t[i], t[-1], len(t * 2 + (1,)), point.x, point.y

    assert_as_python(results, [-3, 0, 1, 2], [0.5], device=device)


def test_calls(device):
    def affine(x, scale=2, *more, shift=0.5):
        return x * scale + shift + sum(more)

    def twice(f, x):
        return f(f(x))

    def results(x):
        def bump(y, by=x):
            return y + by + offset

        offset = 1
        first = bump(1)
        offset = 10
        calls = affine(x), affine(x, shift=1, scale=3), affine(*(x, 1, 2, 3))
        return *calls, first, bump(1, 2), twice(affine, x), twice(lambda y: y * x, 3)

    assert_as_python(results, [-1.0, 2.5], device=device)


def test_conditions_known_at_compile_time_prune_the_other_side(device):
    @simt.jit
    def kernel(x, bias, mode, y):
        i = simt.grid(1)
        value = x[i, 0] if x.ndim == 2 else x[i]
        if bias is not None and x.dtype == torch.float32:
            value += bias[i]
        y[i] = -value if mode == "negate" else value

    x, y = torch.rand(4, device=device), torch.empty(4, device=device)
    kernel.forall(4)(x, None, "negate", y)
    assert torch.equal(y, -x)
    kernel.forall(4)(x[:, None], x, "keep", y)
    assert torch.equal(y, 2 * x)


@pytest.mark.parametrize(
    "link",
    [
        "    if n == {k}:\n        return {k} * 2, total\n    total += 1\n",
        "    if n > 0:\n        if n == {k}:\n            return {k}, total\n    total += 1\n",
        "    elif n == {k}:\n        total = {k} * 3\n",
    ],
    ids=["guards", "inner guards", "elif"],
)
def test_chains_longer_than_the_nesting_limit(device, link):
    links = "".join(link.format(k=k) for k in range(80))
    head = "def chain(n):\n    total = 0\n    if n < 0:\n        total = -1\n"
    chain = define(f"{head}{links}    return -1, total\n", "chain")
    assert_as_python(chain, [-1, 0, 15, 16, 17, 79, 80], device=device)


def _random_block(rng, depth, in_loop):
    lines = []
    for _ in range(rng.randint(1, 3)):
        name, other = rng.sample("abc", 2)
        test = f"({name} + {rng.randint(0, 5)}) % {rng.randint(2, 4)} < 1"
        choice = rng.random()
        if depth and choice < 0.6:
            head = rng.choice(
                [f"if {test}:"] * 3
                + [f"for {name} in range(int({other}) % 4):", f"for {name} in (1, {other}):"]
                + [f"while (fuel := fuel - 1) > 0 and not {test}:"]
            )
            body = _random_block(rng, depth - 1, in_loop or not head.startswith("if"))
            lines += [head, *body]
            if rng.random() < 0.4:
                lines += ["else:", *_random_block(rng, depth - 1, in_loop)]
        elif depth < 3 and choice > 0.8:
            lines.append(rng.choice(["return a, b, c", *["break", "continue"] * 2 * in_loop]))
        else:
            lines.append(f"{name} = ({name} + {other} * 3 + {rng.choice([1, 2, 0.5])}) % 11")
    return [f"    {line}" for line in lines]


def random_function(seed):
    rng = random.Random(seed)
    body = [line for _ in range(3) for line in _random_block(rng, 3, in_loop=False)]
    lines = ["def jumps(a, b):", "    c, fuel = 0, 12", *body, "    return c, b, a", ""]
    return define("\n".join(lines), "jumps")


@pytest.mark.parametrize("seed", range(8))
def test_random_nests_of_jumps(device, seed):
    assert_as_python(random_function(seed), range(6), range(6), device=device)


def test_range_truncates_a_float_as_numba_does(device):
    found = in_kernel(lambda n: len(range(n / 2)), [torch.tensor([7], device=device)], 1)
    assert found.item() == 3
