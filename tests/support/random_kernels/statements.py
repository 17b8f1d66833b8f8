"""Random statements. Each method gives lines of source, or `None` where it would not be safe."""

import itertools
import re
from dataclasses import replace

from support.random_kernels.expressions import BLOCK, THREAD, WARP, Expressions
from support.random_kernels.memory import Use

SLOTS_PER_THREAD = 3

_MOST_TRIPS = 30
_MOST_DEPTH = 4
_FULL_MASK = "0xFFFFFFFF"


def under(header, lines):
    return [header, *(f"    {line}" for line in lines or ["pass"])]


def names_in(lines):
    return set(re.findall(r"(?<![.\w])[a-z]\w*", "\n".join(lines)))


class Statements(Expressions):
    """`weights` says how likely each kind of statement is, by the name of its method."""

    def __init__(self, random, launch, weights):
        super().__init__(random)
        self.launch = launch
        self.weights = weights
        self.budget = self.pick(2, 4, 6, 8, 11, 15)  # The statements still to write.
        self.arrays = []  # Every array's name.
        self.functions = []  # The lines of the device functions.
        self.declarations = []
        self.may_have_returned = False
        self._numbers = itertools.count()
        # A shuffle has no meaning once the lane that it reads has returned.
        self.return_level = WARP if "shuffle" in weights else THREAD

    def fresh(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def level(self):
        return self.pick(BLOCK, BLOCK, WARP, THREAD, THREAD) if self.launch.block else THREAD

    def statement(self, scope):
        self.budget -= 1
        while True:
            (kind,) = self.random.choices(list(self.weights), list(self.weights.values()))
            if lines := getattr(self, kind)(scope):
                return lines

    def block(self, scope, uses=None):
        """Ends with the arrays in the `uses` given, or else as they began."""
        uses, lines = uses or dict(self.uses), []
        if self.chance(0.3):
            name = self.fresh("u")
            lines.append(f"{name} = {self.settled(scope)}")
            scope = replace(scope, floats=(*scope.floats, name))
        for _ in range(self.between(1, 4) if self.budget > 0 else 1):
            lines += self.statement(scope)
        return lines + self.change_uses(uses)

    def can_nest(self, scope, trips=1):
        return self.budget > 0 and scope.depth < _MOST_DEPTH and scope.trips * trips <= _MOST_TRIPS

    # Variables.

    def update(self, scope, target):
        return self.pick(
            lambda: f"{target} = {self.settled(scope)}",
            lambda: f"{target} {self.pick('+=', '-=')} {self.bounded(scope)}",
            lambda: f"{target} += {self.gentle(scope)} * {self.bounded(scope, 0)}",
            lambda: f"{target} *= {self.bounded(scope, 0)}",
            lambda: f"{target} = {target} * {self.gentle(scope)} + {self.bounded(scope)}",
            lambda: f"{target} = {self.pick('min', 'max')}({target}, {self.settled(scope)})",
        )

    def assign(self, scope):
        a, b = self.random.sample(scope.floats, 2)
        if self.chance(0.12):
            return [f"{a}, {b} = {b}, {self.pick(a, lambda: self.settled(scope))}"]
        return [self.update(scope, a)]

    def assign_integer(self, scope):
        names = [name for name, level in scope.variables.items() if level >= scope.level]
        name = self.pick(*names)
        value = self.integer(scope, scope.variables[name])
        step = self.pick("1", "2", "n", "minus", f"{value} % 3")
        return [self.pick(f"{name} = {value} % 23 - 9", f"{name} += {step}", f"{name} -= {step}")]

    # Memory.

    def atomic(self, scope, buffer):
        value = self.bounded(scope) if buffer.is_float else f"{self.integer(scope)} % 17 - 8"
        array, indices = self.place(scope, buffer)
        kind, detail = self.uses[buffer]
        name = detail if kind == "atomic" else self.pick(*buffer.atomics)
        return f"simt.atomic.{name}({array}, ({indices}), {value})"

    def write(self, scope, buffer=None):
        buffers = self.buffers("own", "leader", "atomic", "agree")
        buffer = buffer or self.pick(*buffers)
        kind, detail = self.uses[buffer]
        if kind == "agree":
            owner = self.fresh("o")
            choose = f"{owner} = {self.index(scope, buffer.owners, negative=False)}"
            return [choose, f"{buffer.element(owner, 0)} = {detail.format(owner)}"]
        if kind == "atomic" or (kind == "own" and buffer.space != "local" and self.chance(0.1)):
            return [self.atomic(scope, buffer)]
        target = "{}[{}]".format(*self.place(scope, buffer))
        line = f"{target} {self.pick('=', '+=')} {self.integer(scope)} % 13 - 6"
        if buffer.is_float:
            line = f"{target} = {self.settled(scope)}"
            line = line if self.chance(0.4) else self.update(scope, target)
        return under(f"if {detail}:", [line]) if kind == "leader" else [line]

    def guarded_load(self, scope):
        index = self.fresh("o")
        test = self.pick("0 <= {0} < x.size", "-x.size <= {0} < x.size", "abs({0}) < x.size")
        add = f"{self.pick(*scope.floats)} += x[{index}] * {self.bounded(scope, 0)}"
        return [f"{index} = {self.integer(scope)}", *under(f"if {test.format(index)}:", [add])]

    def take_slot(self, scope):
        if scope.function:
            return None
        lines = [
            "slot = simt.atomic.add(counter, 0, 1)",
            f"keys[slot] = i * {SLOTS_PER_THREAD} + taken",
            f"slots[slot] = {self.settled(scope)}",
            "taken += 1",
            *[f"slots[slot] *= {self.bounded(scope)}"] * self.chance(0.3),
        ]
        return under(f"if taken < {SLOTS_PER_THREAD} and {self.condition(scope)}:", lines)

    # Control flow.

    def branch(self, scope):
        if not self.can_nest(scope):
            return None
        level = self.level()
        lines = []
        for word in self.pick(["if"], ["if", "else"], ["if", "elif", "else"], ["if"]):
            test = "" if word == "else" else f" {self.condition(scope, level)}"
            lines += under(f"{word}{test}:", self.block(scope.nested(level)))
        return lines

    def loop_range(self, scope, level):
        """The arguments of a `range`, its typical length, and what its values stay under."""

        def any_range():
            start, span = self.integer(scope, level, 1), self.integer(scope, level, 1)
            step = self.pick("1", "2", "3", "-1", "-2", "minus", "n")
            return f"{start}, {start} + ({span} % 6 - 1) * {step} + 1, {step}", 3, None

        count = self.pick(1, 2, 3, 4, 9)
        return self.pick(
            (str(count), count, count),
            (f"{count - 1}, -1, -1", count, count),
            ("n", 5, "n"),
            ("m.shape[1]", 3, "m.shape[1]"),
            ("x.size", 10, "x.size"),
            lambda: (f"{self.integer(scope, level, 1)} % 5", 3, 4),
            lambda: (
                f"{self.integer(scope, level, 1)} % 4, x.size, {self.pick(3, 'n')}",
                3,
                "x.size",
            ),
            any_range,
        )

    def loop_scope(self, scope, level, trips):
        level = max(level, scope.level)
        return scope.nested(level, trips=scope.trips * trips, loop=(level, dict(self.uses)))

    def for_loop(self, scope):
        level, name = self.level(), self.fresh("j")
        arguments, trips, limit = self.loop_range(scope, self.between(BLOCK, level))
        if not self.can_nest(scope, trips):
            return None
        inner = self.loop_scope(scope, level, trips).counting(name, level, limit)
        return under(f"for {name} in range({arguments}):", self.block(inner))

    def while_loop(self, scope):
        if not self.can_nest(scope, 4):
            return None
        level, name, limit = self.level(), self.fresh("j"), self.pick("3", "4", "n")
        inner = self.loop_scope(scope, level, 4).counting(name, level)
        test = f"{name} < {limit}"
        if self.chance(0.6):
            test += f" and ({name} < 1 or {self.condition(inner, level)})"
        body = [f"{name} += 1", *self.block(inner)]
        if self.chance(0.3):
            test, body = "True", [*under(f"if not ({test}):", ["break"]), *body]
        return [f"{name} = 0", *under(f"while {test}:", body)]

    def leave(self, scope, word, level, uses=None):
        if scope.level > level or uses not in (None, self.uses):
            return None
        last = self.write(scope) if self.chance(0.4) else []
        condition = f"{self.condition(scope, level, 0)} and {self.condition(scope, level, 0)}"
        if self.chance(0.25):
            condition = f"not {self.condition(scope, level)}"
        return under(f"if {condition}:", [*last, word])

    def jump(self, scope):
        return scope.loop and self.leave(scope, self.pick("break", "continue"), *scope.loop)

    def early_return(self, scope):
        if scope.function:
            return self.leave(scope, f"return {self.results(scope)}", *scope.function)
        self.may_have_returned = True
        if self.return_level == THREAD and self.chance(0.3):
            return under(f"if i >= mine.size - {self.between(1, 9)}:", ["return"])
        return self.leave(scope, "return", self.return_level)

    def results(self, scope):
        return f"{self.settled(scope)}, {self.pick(*scope.floats)}"

    def call(self, scope):
        if not self.can_nest(scope):
            return None
        level = max(self.level(), scope.level)
        inner = scope.nested(level, loop=None, function=(level, dict(self.uses)))
        body = [*self.block(inner), f"return {self.results(inner)}"]
        known = (*self.arrays, "gain", *scope.floats, *scope.variables, *scope.constants)
        call = f"{self.fresh('helper')}({', '.join(x for x in known if x in names_in(body))})"
        decorator = self.pick("@simt.jit", "@simt.jit(device=True)")
        self.functions += [decorator, *under(f"def {call}:", body)]
        return [f"{', '.join(self.random.sample(scope.floats, 2))} = {call}"]

    # Threads together.

    def change_uses(self, uses):
        changed, self.uses = uses != self.uses, dict(uses)
        return ["simt.syncthreads()"] * changed

    def barrier(self, scope):
        if scope.level != BLOCK:
            return None
        counted = f"simt.syncthreads_{self.pick('count', 'or', 'and')}({self.condition(scope)})"
        self.uses = {
            buffer: use if buffer.space == "global" else buffer.draw_use(self.random)
            for buffer, use in self.uses.items()
        }
        if self.chance(0.15):
            return [f"{self.pick(*scope.variables)} = {counted}"]
        return ["simt.syncthreads()"]

    def exchange(self, scope):
        """Threads write an array, and then read what the others wrote."""
        buffers = [x for x in self.uses if x.space in ("shared", "block") and x.is_float]
        if scope.level != BLOCK or not buffers:
            return None
        buffer = self.pick(*buffers)
        while (use := buffer.draw_use(self.random)).kind == "read":
            pass
        lines = self.change_uses(self.uses | {buffer: use}) + self.write(scope, buffer)
        lines += self.change_uses(self.uses | {buffer: Use("read")})
        value = "{}[{}]".format(*self.place(scope, buffer))
        return [*lines, f"{self.pick(*scope.floats)} += math.sin({value}) * {self.gentle(scope)}"]

    def tree(self, scope):
        """A reduction or a scan."""
        buffers = [x for x in self.uses if x.space in ("shared", "block") and x.is_float]
        if scope.level != BLOCK or not buffers or not self.can_nest(scope, 5):
            return None
        buffer, gap, threads = self.pick(*buffers), self.fresh("gap"), self.launch.block_threads
        mine, before, after = (buffer.element(x, 0) for x in ("t", f"(t - {gap})", f"(t + {gap})"))
        combine = self.pick("0.5 * ({} + {})", "max({}, {})", "math.sin({}) * {}").format
        if self.chance(0.6):
            step = under(f"if t < {gap}:", [f"{mine} = {combine(mine, after)}"])
            body = [*step, "simt.syncthreads()", f"{gap} //= 2"]
            loop = [f"{gap} = {threads // 2}", *under(f"while {gap} > 0:", body)]
        else:
            read = f"other = {before} if t >= {gap} else 0.0"
            write = f"{mine} = {combine('other', mine)}"
            body = [read, "simt.syncthreads()", write, "simt.syncthreads()", f"{gap} *= 2"]
            loop = [f"{gap} = 1", *under(f"while {gap} < {threads}:", body)]
        self.uses[buffer] = Use("read")
        result = f"{self.pick(*scope.floats)} += math.sin({buffer.element(self.pick('0', 't'), 0)})"
        return ["simt.syncthreads()", *loop, result]

    def shuffle(self, scope):
        if scope.level > WARP:
            return None
        target, value = self.pick(*scope.floats), self.settled(scope)
        kind = self.pick("shfl", "shfl_up", "shfl_down", "shfl_xor")
        lane = self.pick("1", "2", "16", f"{self.integer(scope, self.level(), 1)} % 32")
        return [
            f"{target} = simt.{kind}_sync({_FULL_MASK}, {value}, {lane}) * {self.gentle(scope)}"
        ]

    def warp_exchange(self, scope):
        """Lanes pass values through shared memory, with no more than `syncwarp` between them."""
        if scope.level > WARP or scope.function:
            return None
        name, threads = self.fresh("lanes"), self.launch.block_threads
        self.declarations += [f"{name} = simt.shared.array({threads}, REAL)", f"{name}[t] = 0.5"]
        partner = f"min(t ^ {self.between(1, 31)}, {threads - 1})"
        return [
            f"{name}[t] = {self.settled(scope)}",
            "simt.syncwarp()",
            f"{self.pick(*scope.floats)} += math.sin({name}[{partner}]) * {self.gentle(scope)}",
            "simt.syncwarp()",
        ]

    def vote(self, scope):
        if scope.level > WARP:
            return None
        name = self.pick(*(name for name, level in scope.variables.items() if level >= WARP))
        return [f"{name} = simt.ballot_sync({_FULL_MASK}, {self.condition(scope)}) % 29"]

    # Loops whose derivatives the compiler rearranges.

    def stencil(self, scope):
        """Reads `field`, which has two planes, at the thread's place plus small steps."""
        axes, lines = ("gx", "gy", "gz")[: len(self.launch.extents)], []
        for _ in range(self.between(1, 3)):
            places = [f"{axis} + {self.pick(0, 0, 1, -1, 2)}" for axis in axes]
            inside = " and ".join(f"0 <= {x} < field.shape[{k}]" for k, x in enumerate(places))
            element = f"field[{', '.join(places)}, {self.between(0, 1)}]"
            term = self.pick(element, f"{element} * {self.gentle(scope)}", f"math.sin({element})")
            lines += under(f"if {inside}:", [f"{self.pick(*scope.floats)} += {term}"])
        return lines

    def sum_over(self, scope, name, count, element):
        """A loop in which many threads read one element at a time."""
        inner = scope.nested(THREAD, trips=_MOST_TRIPS).counting(name, BLOCK, count)
        total, *others = self.random.sample(scope.floats, len(scope.floats))
        inner = replace(inner, floats=tuple(others))
        other = self.leaf(inner)
        term = self.pick(
            f"{element} * {other}",
            f"math.sin({element} - {other})",
            f"{element} / (1.0 + ({element} - {other}) ** 2)",
        )
        body = [f"{total} += {term}"]
        if self.chance(0.35):
            body = under(f"if {self.condition(inner)}:", body)
        if self.chance(0.25):
            body += self.statement(replace(inner, floats=scope.floats, loop=(THREAD, self.uses)))
        return [*under(f"for {name} in range({count}):", body), f"{total} = math.atan({total})"]

    def pair_sum(self, scope):
        if not self.can_nest(scope, 10):
            return None
        name = self.fresh("j")
        row = self.pick(*(x for x in ("tx", "ty", "b", "gx", "n") if x in scope.constants))
        count, element = self.pick(
            ("x.size", f"x[{name}]"),
            ("many", f"x[{name} - 4]"),
            (9, f"m[{name}, {row} % m.shape[1]]"),
            ("m.shape[0]", f"m[{name}, {self.between(-1, 2)}]"),
            ("many", f"x[({name} + {row}) % x.size]"),
            (self.pick("n - 4", "n - 2", 17, "many * 3"), f"x[{name} % x.size]"),
        )
        return self.sum_over(scope, name, count, element)

    def tiled_loop(self, scope):
        """A shared array that is filled anew in each iteration."""
        if scope.level != BLOCK or scope.function or not self.can_nest(scope, 10):
            return None
        tile, outer, name = self.fresh("tile"), self.fresh("j"), self.fresh("j")
        threads = self.launch.block_threads
        shape, mine, count, element = threads, "t", min(threads, self.pick(4, 9)), name
        if len(self.launch.block) == 2:
            columns, rows = self.launch.block
            shape, mine = (rows, columns), "ty, tx"
            count, element = self.pick((columns, f"ty, {name}"), (rows, f"{name}, tx"))
        declaration = [f"{tile} = simt.shared.array({shape}, REAL)"]
        if self.may_have_returned or (scope.loop and "early_return" in self.weights):
            declaration.append(f"{tile}[{mine}] = 0.25")  # In case its thread has returned.
        self.declarations += declaration
        inner = scope.nested(BLOCK, trips=_MOST_TRIPS, loop=None).counting(outer, BLOCK, 3)
        fill = [f"{tile}[{mine}] = {self.random.choice((self.gentle, self.settled))(inner)}"]
        if self.chance(0.4):
            padding = under("else:", [f"{tile}[{mine}] = 0.0"])
            fill = under(f"if {self.condition(inner)}:", fill) + padding
        use = self.sum_over(inner, name, count, f"{tile}[{element}]")
        if self.chance(0.3):
            use = under(f"if {self.condition(inner)}:", use)
        body = [*fill, "simt.syncthreads()", *use, "simt.syncthreads()"]
        body = body[-1:] + body[:-1] if self.chance(0.3) else body
        return under(f"for {outer} in range({self.pick('2', 'n - 2', 'b % 3 + 1')}):", body)
