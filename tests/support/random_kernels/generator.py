"""From a seed to a whole kernel.

Each kernel gets only some of the kinds of statement and array. Most optimisations apply only where
something is absent, so kernels that had everything would never meet them.
"""

from random import Random

import torch
from support.random_kernels.blending import Blending
from support.random_kernels.expressions import BLOCK, THREAD, WARP, Scope
from support.random_kernels.idioms import idiom
from support.random_kernels.lookups import Lookups
from support.random_kernels.memory import Buffer
from support.random_kernels.program import NUMBERS, UNUSED_SLOT, Argument, Launch, Program
from support.random_kernels.statements import SLOTS_PER_THREAD, Statements, names_in, under
from support.random_kernels.vectors import Vectors
from support.random_kernels.walks import Walks

_FORALLS = [Launch(shape) for shape in ((1,), (13,), (37,), (5, 3), (3, 9), (2, 3, 4))]
_BLOCKS = [
    Launch(grid, block)
    for grid, blocks in {
        (1,): ((32,), (40,), (64,), (8, 8), (16, 4), (2, 32)),
        (2,): ((7,), (8,), (16,), (33,), (4, 4), (8, 2), (2, 3, 2)),
        (3,): ((1,), (4,), (12,)),
        (2, 2): ((5,), (3, 2), (4, 2)),
        (1, 2): ((2, 8), (5, 3)),
        (64,): ((1,),),
    }.items()
    for block in blocks
]

# The weight of each kind of statement, and the chance that a kernel has that kind at all.
_ANYWHERE = {
    "assign": (3, 1),
    "write": (4, 1),
    "assign_integer": (2, 0.6),
    "guarded_load": (1, 0.3),
    "branch": (3, 0.8),
    "for_loop": (3, 0.75),
    "while_loop": (2, 0.4),
    "jump": (3, 0.6),
    "early_return": (1.5, 0.4),
    "call": (1.5, 0.3),
    "take_slot": (1.5, 0.12),
    "pair_sum": (4, 0.25),
    "stencil": (6, 0.2),
}
_IN_BLOCKS = {
    "barrier": (3, 0.6),
    "exchange": (3, 0.6),
    "tree": (1.5, 0.2),
    "tiled_loop": (4, 0.25),
    "shuffle": (3, 0.25),
    "warp_exchange": (2, 0.12),
    "vote": (1, 0.15),
}


def generate(seed):
    random = Random(seed)
    if Random(f"idiom in {seed}").random() < 0.12:
        return idiom(random)
    launch = random.choice(_FORALLS if random.random() < 0.25 else _BLOCKS)
    kinds = _ANYWHERE | (_IN_BLOCKS if launch.block else {})
    weights = {kind: weight for kind, (weight, chance) in kinds.items() if random.random() < chance}
    if Random(f"walk in {seed}").random() < 0.3:  # Drawn apart, so that other seeds stay the same.
        weights["walk"] = sum(weights.values()) / 2
    if Random(f"vectors in {seed}").random() < 0.25:
        weights["vectors"] = sum(weights.values()) / 6
    if Random(f"blend in {seed}").random() < 0.15:
        weights["blend"] = sum(weights.values()) / 3
        launch = Random(seed).choice([launch, Launch((1,), (32,))]) if launch.block else launch
    if Random(f"lookup in {seed}").random() < 0.2:
        weights["lookup"] = sum(weights.values()) / 4
    return _Kernel(random, launch, weights).program()


class _Kernel(Statements, Blending, Lookups, Vectors, Walks):
    def program(self):
        dtype = self.pick(torch.float64, torch.float64, torch.float32)
        self.careless = self.chance(0.03)
        unchecked = not self.careless and self.chance(0.15)
        buffers = self.draw_buffers()
        arguments = self.draw_arguments(buffers)
        arguments += self.draw_lines() if "walk" in self.weights else []
        arguments += self.draw_rows() if "blend" in self.weights else []
        arguments += self.draw_bank() if "lookup" in self.weights else []
        self.arrays = list(dict.fromkeys(x.name for x in (*arguments, *buffers)))
        lines, scope = self.coordinates()
        start = [line for buffer in buffers for line in self.declare(buffer, scope)]
        variables, scope = self.variables(scope)
        self.uses = {buffer: buffer.draw_use(self.random) for buffer in buffers}
        body = self.body(scope)
        start += self.declarations
        if any("shared" in line for line in start):
            start.append("simt.syncthreads()")
        lines += start + variables + body

        arguments = [x for x in arguments if x.name in names_in(lines)]
        header = f"def kernel({', '.join((*(x.name for x in arguments), *NUMBERS))}):"
        decorator = "@simt.jit(boundscheck=False)" if unchecked else "@simt.jit"
        real = f"REAL = simt.{str(dtype).removeprefix('torch.')}"
        source = "\n".join((real, *self.functions, decorator, *under(header, lines), ""))
        return Program(source, self.launch, tuple(arguments), dtype)

    def body(self, scope):
        # Threads that skip the whole body, barriers and all, go straight on to return.
        guarded = self.may_have_returned = self.return_level == THREAD and self.chance(0.15)
        guard, lines = f"if {self.pick(self.condition(scope), 'i < mine.size - 3')}:", []
        while self.budget > 0:
            lines += self.statement(scope)
        factors = [self.gentle(scope) for _ in scope.floats]
        terms = [f"math.atan({x}) * {by}" for x, by in zip(scope.floats, factors, strict=True)]
        terms += [f"{name} % 7 * 0.1" for name in scope.variables]
        terms += [self.load(scope, is_float=True) or "0.0"]
        lines.append(f"result[i] = {' + '.join(self.random.sample(terms, len(terms) - 2))}")
        return under(guard, lines) if guarded else lines

    def coordinates(self):
        """Names the thread: `i` in the launch and, if there are blocks, `t` in the block `b`."""
        grid, block = self.launch.grid, self.launch.block
        constants = dict.fromkeys(("n", "many", "minus"), BLOCK) | {"i": THREAD}
        rank = len(self.launch.extents)
        axes = ["gx", "gy", "gz"][:rank]
        lines = [f"{', '.join(axes)} = simt.grid({rank})"]
        flat = "gx"
        for axis in range(1, rank):
            flat = f"({flat}) * {self.launch.extents[axis]} + {axes[axis]}"
        lines.append(f"i = {flat}")
        constants |= dict.fromkeys(axes, THREAD)
        if not block:
            return lines, Scope(constants=constants, level=THREAD)
        thread = [
            "tx",
            "ty * simt.blockDim.x",
            "simt.threadIdx.z * simt.blockDim.x * simt.blockDim.y",
        ]
        lines += [
            "tx, ty = simt.threadIdx.x, simt.threadIdx.y",
            f"t = {' + '.join(thread[: len(block)][::-1])}",
            f"b = {'simt.blockIdx.y * simt.gridDim.x + ' * (len(grid) - 1)}simt.blockIdx.x",
            "warp = t // 32",
        ]
        constants |= {"tx": THREAD, "ty": THREAD, "t": THREAD, "b": BLOCK, "warp": WARP}
        return lines, Scope(constants=constants, below={"t": self.launch.block_threads})

    def variables(self, scope):
        floats = tuple(f"v{k}" for k in range(self.between(2, 3)))
        integers = {"k0": THREAD, "k1": self.level()}
        starts = ("0", "0.0", "1.0", "mine[i]", *[lambda: self.gentle(scope)] * 3)
        lines = [f"{name} = {self.pick(*starts)}" for name in floats]
        lines += [f"{name} = {self.integer(scope, x, 1)}" for name, x in integers.items()]
        lines += ["taken = 0"] * ("take_slot" in self.weights)
        return lines, Scope(floats, integers, scope.constants, scope.below, scope.level)

    def draw_buffers(self):
        spaces = ["global"] * self.between(1, 2) + ["local"] * self.chance(0.35)
        if self.weights.keys() & {"barrier", "exchange", "tree"}:
            spaces += [self.pick("shared", "shared", "block") for _ in range(self.between(1, 2))]
        return [self.draw_buffer(space) for space in spaces]

    def draw_buffer(self, space):
        launch = self.launch
        owners = {"local": 1, "global": launch.threads}.get(space, launch.block_threads)
        width, layout = self.pick(1, 1, 2, 3), "plain"
        if space == "local":
            width = self.pick(2, 3, 5)
        elif width > 1:
            layout = self.pick("rows", "row views", "columns", "flat rows", "flat columns")
        elif space == "shared" and len(launch.block) == 2:
            layout = self.pick("tile", "plain")
        return Buffer(
            self.fresh(space[0] * 2),
            space,
            owners,
            launch.threads if space == "block" else owners,
            width,
            layout,
            is_float=self.chance(0.88),
            atomics=self.pick(("add",), ("add",), ("max",), ("min",), ("max", "min")),
            row=launch.block[0] if launch.block else 0,
        )

    def declare(self, buffer, scope):
        """Makes a local or shared array, and sets all of it."""
        if buffer.space not in ("local", "shared"):
            return []
        shape, dtype = buffer.shape, "REAL" if buffer.is_float else "simt.int64"
        value = self.pick("0.0", self.gentle(scope)) if buffer.is_float else "i % 5"
        make = f"{buffer.name} = simt.{buffer.space}.array({shape}, {dtype})"
        is_flat_shared = buffer.space == "shared" and len(shape) == 1
        if is_flat_shared and not self.launch.shared_bytes and self.chance(0.2):
            self.launch = Launch(self.launch.grid, self.launch.block, 8 * shape[0])
            make = f"{buffer.name} = simt.shared.array(0, {dtype})[:{shape[0]}]"
        fill = f"{buffer.element('t', 'cell')} = {value} * (cell + 1)"
        return [make, *under(f"for cell in range({buffer.width}):", [fill])]

    def draw_arguments(self, buffers):
        def argument(name, shape, is_float=True, active=0.8):
            layout = self.pick(*["dense"] * 6, "spaced", "transposed")
            return Argument(name, shape, is_float, is_float and self.chance(active), layout)

        threads, extents = self.launch.threads, self.launch.extents
        slots = (threads * SLOTS_PER_THREAD,)
        return [
            argument("x", (self.between(8, 13),), active=1),
            argument("m", (self.between(9, 11), 3)),
            argument("mine", (threads,)),
            argument("p", ()),
            argument(
                "field", (*(max(1, n + self.pick(0, 0, -1, 2)) for n in extents), 2), active=1
            ),
            argument("table", (self.between(2, 9),), is_float=False),
            argument("result", (threads,), active=0.3),
            *(
                argument(x.name, x.shape, x.is_float, active=0.5)
                for x in buffers
                if x.space in ("global", "block")
            ),
            argument("slots", slots, active=0.3),
            Argument("keys", slots, is_float=False, fill=UNUSED_SLOT),
            Argument("counter", (1,), is_float=False, fill=0),
        ]
