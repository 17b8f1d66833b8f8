"""Loops along a thread's own line of `lines`, which is only read, and of `trail`."""

from dataclasses import dataclass

from support.random_kernels.program import Argument
from support.random_kernels.statements import under

_LAYOUTS = ("rows", "rows", "rows", "columns", "flat", "channels")


@dataclass(frozen=True)
class Lines:
    """An array with a line of `length` elements, or of as many pairs, for each thread."""

    name: str
    layout: str
    threads: int
    length: int

    @property
    def shape(self):
        return {
            "rows": (self.threads, self.length),
            "columns": (self.length, self.threads),
            "flat": (self.threads * self.length,),
            "channels": (self.threads, self.length, 2),
        }[self.layout]

    @property
    def extent(self):
        axis = int(self.layout != "columns")
        return str(self.length) if self.layout == "flat" else f"{self.name}.shape[{axis}]"

    def elements(self, place):
        indices = {
            "rows": [f"i, {place}"],
            "columns": [f"{place}, i"],
            "flat": [f"i * {self.length} + {place}"],
            "channels": [f"i, {place}, 0", f"i, {place}, 1"],
        }[self.layout]
        return [f"{self.name}[{x}]" for x in indices]


class Walks:
    """A part of the kernel's generator."""

    def draw_lines(self):
        threads, length = self.launch.threads, self.pick(11, 12, 16, 19, 24, 35)
        spare = self.pick(0, 0, 0, 2)
        self.lines = Lines("lines", self.pick(*_LAYOUTS), threads + spare, length)
        self.trail = Lines("trail", self.pick(*_LAYOUTS), threads, length + self.pick(0, 0, 1))
        layouts = *["dense"] * 4, "padded", "padded", "spaced", "transposed"
        return [
            Argument(x.name, x.shape, active=self.chance(active), layout=self.pick(*layouts))
            for x, active in ((self.lines, 0.9), (self.trail, 0.4))
        ]

    def walk(self, scope):
        if scope.trips > 2:
            return None
        step, state, extent = self.fresh("j"), self.pick(*scope.floats), self.lines.extent
        body = self.walking_step(step, state)
        if self.chance(0.15):
            body = [f"{step} += 1", *body]
            return [f"{step} = -1", *under(f"while {step} < {extent} - 1:", body)]
        ranges = *[extent] * 4, f"{extent} - 1, -1, -1", "many", f"i % 5, {extent}", "i % many"
        if self.chance(0.25):  # The compiler then knows each step, and which are skipped.
            body = under(f"if {self.between(0, 2**35)} >> {step} & 1:", body)
            loop = under(f"for {step} in range({self.lines.length // 4 * 4}):", body)
            return under(f"if {extent} == {self.lines.length}:", loop)
        if "flat" not in (self.lines.layout, self.trail.layout):  # There it is another's line.
            ranges = *ranges, "-many, n"
        return under(f"for {step} in range({self.pick(*ranges)}):", body)

    def walking_step(self, step, state):
        term = " * ".join(self.lines.elements(step))
        update = self.pick(
            f"{state} = 0.5 * {state} + 0.4 * {term}",
            f"{state} = 0.6 * math.sin({state}) * {term} + 0.1",
            f"{state} += 0.1 * {term}",
        )
        before, *_ = self.lines.elements(f"{step} - 1")
        operator, sometimes = self.pick("=", "=", "+=", "*="), f"({step} + i) % 11 != 3"
        stores = [f"{x} {operator} math.sin({state})" for x in self.trail.elements(step)]
        options = [
            (0.15, under(f"if {step} > 0:", [f"{state} += 0.05 * {before}"])),
            (0.6, under(f"if {sometimes}:", stores) if self.chance(0.3) else stores),
            (0.1, [f"{state} += 0.05 * math.sin({self.trail.elements(f'{step} // 2')[0]})"]),
            (0.3, under(f"if ({step} * 3 + i) % 17 == 16:", [self.pick("break", "continue")])),
            (0.1, [f"{state} += 0.05 * x[{step} % x.size]"]),
        ]
        parts = [[update], *(lines for chance, lines in options if self.chance(chance))]
        return [line for part in self.random.sample(parts, len(parts)) for line in part]
