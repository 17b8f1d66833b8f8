"""What the analysis claims of two stores, against the elements that plain Python reaches."""

import itertools
from collections import Counter
from random import Random

import torch
from support.language import define

from refluent import simt
from refluent.compiler.analysis.ownership import Ownership
from refluent.simt.geometry import Request

THREADS, SIZE = 8, 500
SOURCE = """
def kernel(x, table, n, m):
    i = grid(1)
    t = table[i]
    for k in range({}):
        if {}:
            x[{}, {}] = 1.0
        if {}:
            x[{}, {}] = 2.0
"""
TABLE = [3, 0, 2, 2, 5, 1, 0, 4]
GUARDS = (
    *("i < n", "i < n", "i <= n", "i >= n", "i > n", "2 * i < n", "i < m", "i < 3", "i >= 3"),
    *("n <= i < 2 * n", "i + k < n", "0 <= t < n", "i < t < n", "i < n and k == 0", "k < n"),
    *("i < t", "i < t", "i + 1 < t"),
)
BASES = (
    *("i", "i", "2 * i", "3 * i", "n - 1 - i", "2 * i + n", "4 * i + 2 * k", "i + k", "t", "i % 4"),
    *("i % n", "i % m", "i // n * n + i % n", "i // n * m + i % n", "i // m * n + i % n"),
)
ROWS = "0", "0", "0", "i // n", "i // n", "i // m", "t"
OFFSETS = "0", "0", "1", "-1", "2", "3", "n", "n", "n - 1", "2 * n", "m", "2 * m + 1", "k", "t"


def draw(random):
    guard, row, base = map(random.choice, (GUARDS, ROWS, BASES))
    parts = [random.choice(("1", "1", "m"))]
    for _ in range(2):
        parts.append(random.choice((*[guard] * 4, f"not ({guard})", random.choice(GUARDS))))
        parts.append(row if random.random() < 0.9 else random.choice(ROWS))
        start = base if random.random() < 0.8 else random.choice(BASES)
        parts.append(f"{start} + {random.choice(OFFSETS)}")
    return SOURCE.format(*parts)


def claims(source):
    kernel = simt.jit(define(source, grid=simt.grid))
    arguments = [torch.empty(SIZE, SIZE), torch.tensor(TABLE), 1, 1]
    function = kernel.planner.plan(Request.checked(2, 4, 0, False), arguments).variant.function
    stores = [op for op in function.body.walk() if op.name == "store"]
    sides = ([op for op in stores if op.operands[-1].value == value] for value in (1, 2))
    ownership = Ownership(function)
    return {
        "apart": all(itertools.starmap(ownership.never_meet, itertools.product(*sides))),
        "private": ownership.private(stores),
        "distinct": ownership.distinct(stores),
    }


class Recorder(list):
    thread = 0

    def __setitem__(self, index, value):
        self.append((tuple(k % SIZE for k in index), value, self.thread))


def truths(source):
    x, held = Recorder(), dict.fromkeys(("apart", "private", "distinct"), True)
    kernel = define(source, grid=lambda _: x.thread)
    for n, m in itertools.product(range(10), range(5)):
        x.clear()
        try:
            for x.thread in range(THREADS):
                kernel(x, TABLE, n, m)
        except ZeroDivisionError:
            continue
        elements = len({element for element, _, _ in x})
        held["apart"] &= elements == len({(element, value) for element, value, _ in x})
        held["private"] &= elements == len({(element, thread) for element, _, thread in x})
        held["distinct"] &= elements == len(x)
    return held


def test_every_claim_holds():
    made, refuted = Counter(), Counter()
    for seed in range(600):
        source = draw(Random(seed))
        claimed, true = claims(source), truths(source)
        assert not [name for name in claimed if claimed[name] and not true[name]], source
        made.update(name for name in claimed if claimed[name])
        refuted.update(name for name in true if not true[name])
    assert all(made[name] >= 10 and refuted[name] >= 10 for name in claimed)
