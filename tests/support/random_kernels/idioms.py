"""Whole kernels of five kinds, whose optimisations almost any other statement would prevent."""

import torch
from support.random_kernels.program import NUMBERS, Argument, Launch, Program
from support.random_kernels.statements import under


def idiom(random):
    kinds = _table, _table, _lattice, _ray, _stencil, _recurrence, _recurrence
    launch, arguments, lines = random.choice(kinds)(random)
    header = f"def kernel({', '.join((*(x.name for x in arguments), *NUMBERS))}):"
    source = "\n".join(("@simt.jit", *under(header, lines), ""))
    may_race = "syncthreads" in source  # Its gradient is then compared with finite differences.
    dtype = torch.float64 if may_race else random.choice((torch.float64, torch.float32))
    return Program(source, launch, tuple(arguments), dtype, may_race=may_race)


def _table(random):
    """A block fills a table row by row. Some of these race, by their rows or their barrier."""
    width, blocks = random.choice((7, 32, 40)), random.choice((1, 2))
    read, write = random.choice(
        [("s", "s + 1"), ("n - s", "n - s - 1"), ("s % 2", "(s + 1) % 2"), ("s - 1 & 3", "s & 3")]
        * 3
        + [("s", "s"), ("s % 2", "(s + 2) % 2"), ("s % 3", "(s + 1) % 2"), ("s - 6", "s")]
        + [("(s + t) % 2", "(s + t + 1) % 2"), ("s & 2", "s + 1 & 2")]
    )
    columns = ["t", f"(t + 1) % {width}", f"picks[t] % {width}", f"(3 * t + s) % {width}"]
    a, b = (
        f"table[{random.choice(['b'] * 12 + ['0'])}, {read}, {x}]"
        for x in random.sample(columns, 2)
    )
    b = random.choice((b, f"({b} if picks[t] > -4 else 0.5)"))
    step = [
        f"v = math.sin({a}) * weights[s, t] + 0.4 * {b}",
        f"table[b, {write}, t] {random.choice(('=', '=', '+='))} v",
    ]
    for place in sorted(random.choice(([0], [0], [2], [2], [1], [0, 1], [1, 2])), reverse=True):
        step.insert(place, "simt.syncthreads()")
    loop = under("for s in range(n):", step)
    lines = under("for again in range(2):", loop) if random.random() < 0.2 else loop
    arguments = [
        Argument("weights", (5, width), active=True),
        Argument("picks", (width,), is_float=False),
        Argument("table", (blocks, 6, width), active=random.random() < 0.5),
    ]
    names = "b, t = simt.blockIdx.x, simt.threadIdx.x"
    return Launch((blocks,), (width,)), arguments, [names, *lines]


def _lattice(random):
    """A block fills a table by diagonals of either kind. Some read the one that is being filled."""
    row = random.choice(("d - u", "d + u - 6"))
    steps = [(-1, 0), (-1, 0), (0, -1), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 0)]
    a, b = (f"table[b, t + {1 + i}, u + {1 + j}]" for i, j in random.sample(steps, 2))
    store = f"table[b, t + 1, u + 1] = math.sin({a}) * weights[t, u] + 0.4 * {b}"
    step = [
        [f"t = {row}", *under("if 0 <= t < 4 + picks[b] % 2:", [store])],
        ["simt.syncthreads()"],
    ]
    random.shuffle(step)
    lines = ["b, u = simt.blockIdx.x, simt.threadIdx.x"]
    count = random.choice(("many", "picks[b] + 6"))
    lines += under(f"for d in range({count}):", [*step[0], *step[1]])
    lines.append(f"result[b, u] = table[b, {random.randint(1, 5)}, 7 - u]")
    arguments = [
        Argument("weights", (5, 7), active=True),
        Argument("picks", (2,), is_float=False),
        Argument("table", (2, 7, 9), active=random.random() < 0.5),
        Argument("result", (2, 7)),
    ]
    return Launch((2,), (7,)), arguments, lines


def _recurrence(random):
    """Each thread has a vector of state, and the block shares each step's coefficients."""
    width, size = random.choice((7, 32, 64)), random.choice((3, 7, 7, 20))
    size, columns = min(size, width), random.choice((2, 9))
    step = [
        "simt.syncthreads()",
        *under(f"if t < {size}:", ["row[t] = weights[s, t]"]),
        "simt.syncthreads()",
        "v, total = inputs[b, s, t], 0.0",
        *under(
            f"for j in range({size}):",
            [
                "total += 0.2 * row[j] * state[j]",
                f"state[j] = 0.5 * state[j] * row[j] + 0.4 * v * row[(j + {width // 32}) % {size}]",
            ],
        ),
    ]
    if random.random() < 0.6:  # A tile that is changed in place, or carried over, and then read.
        each, sometimes = f"for j in range({columns}):", random.choice(("(s + j) % 3", "j", "True"))
        fill = under(each, [f"tile[t, j] {random.choice(('=', '=', '+='))} v * row[j % {size}]"])
        change = under(f"if {sometimes}:", ["tile[t, j] = math.sin(tile[t, j] + total)"])
        step += [*fill, *under(each, change), "simt.syncthreads()"]
        step += under(each, [f"total += 0.1 * v * tile[(t + {random.randint(0, 1)}) % {width}, j]"])
    if width % 32 == 0 and random.random() < 0.5:
        step.append("total *= 1 + math.sin(simt.shfl_xor_sync(-1, total, 3))")
    count = random.choice(("n", "picks[b]", "picks[b]", "picks[0]"))
    lines = [
        "b, t = simt.blockIdx.x, simt.threadIdx.x",
        f"row = simt.shared.array({size}, weights.dtype)",
        f"tile = simt.shared.array(({width}, {columns}), weights.dtype)",
        f"state = simt.local.array({size}, weights.dtype)",
        *under(f"for j in range({size}):", ["state[j] = 0.1 * j"]),
    ]
    if any("+= v" in line for line in step):
        lines += under(f"for j in range({columns}):", ["tile[t, j] = 0.0"])
    lines += under(f"for s in range({count}):", [*step, "result[b, s, t] = math.sin(total)"])
    arguments = [
        Argument("weights", (9, size), active=True),
        Argument("inputs", (2, 9, width), active=random.random() < 0.8),
        Argument("picks", (2,), is_float=False),
        Argument("result", (2, 9, width)),
    ]
    return Launch((2,), (width,)), arguments, lines


def _ray(random):
    """Each thread walks its own line, and stops when its data says so."""
    threads, length, by_rows = (
        random.choice((13, 37, 64)),
        random.choice((9, 24)),
        random.random() < 0.5,
    )
    at, shape = ("[i, s]", (threads, length)) if by_rows else ("[s, i]", (length, threads))
    count = random.choice([f"lines.shape[{int(by_rows)}]"] * 3 + ["n", "i % 9", f"{length} + n"])
    step = [
        [f"total += light * lines{at} * other{at}", f"light *= 0.8 + 0.2 * lines{at}"],
        under(f"if light < {random.choice((0.2137, 0.5137))}:", ["break"]),
    ]
    random.shuffle(step)
    body = under(f"if s < {length}:", [*step[0], *step[1]])
    lines = ["light, total = 1.0, 0.0", *under(f"for s in range({count}):", body)]
    lines = under(f"if i < {threads - random.choice((0, 2))}:", [*lines, "result[i] = total"])
    arguments = [Argument(name, shape, active=True) for name in ("lines", "other")]
    launch = Launch((2,), (32,))
    return launch, [*arguments, Argument("result", (threads,))], ["i = simt.grid(1)", *lines]


def _stencil(random):
    """A polynomial of neighbouring elements, with no loop."""
    size, reach = random.choice((30, 64)), random.choice((0, 1))

    def product():
        places = (f"i + {random.randint(-reach, reach)}" for _ in range(random.randint(2, 4)))
        return " * ".join(f"{random.choice(('first', 'second'))}[{x}]" for x in places)

    terms = [random.choice(("{}", "math.sin({})", "max({}, 0.0137)")) for _ in range(3)]
    store = f"result[i] = {' + '.join(x.format(product()) for x in terms)}"
    lines = ["i = simt.grid(1)", *under(f"if {reach} <= i < first.size - {reach}:", [store])]
    arguments = [Argument(name, (size,), active=True) for name in ("first", "second")]
    return Launch((2,), (32,)), [*arguments, Argument("result", (size,))], lines
