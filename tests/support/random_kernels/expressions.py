"""Random expressions, as source. Each is atomic or in parentheses, and none can fail."""

from dataclasses import dataclass, field, replace

# How far apart two threads must be before a value, or the path taken, can differ between them.
BLOCK, WARP, THREAD = range(3)


@dataclass(frozen=True)
class Scope:
    """What the code at one point may use. The dictionaries map integers' names to their level."""

    floats: tuple[str, ...] = ()
    variables: dict[str, int] = field(default_factory=dict)
    constants: dict[str, int] = field(default_factory=dict)
    below: dict[str, int | str] = field(default_factory=dict)  # Constants that lie in range(this).
    level: int = BLOCK  # Of the path that leads here.
    trips: int = 1  # Roughly how often a thread comes here.
    depth: int = 0
    loop: tuple[int, dict] | None = None  # Its level, and the arrays' uses as it starts.
    function: tuple[int, dict] | None = None  # The same, for a device function.

    def nested(self, level, **changes):
        return replace(self, level=max(self.level, level), depth=self.depth + 1, **changes)

    def counting(self, name, level, limit=None):
        below = self.below if limit is None else self.below | {name: limit}
        return replace(self, constants=self.constants | {name: level}, below=below)


class Expressions:
    """`uses` says what may be done with each written array just now."""

    def __init__(self, random):
        self.random = random
        self.uses = {}
        self.careless = False  # Whether the next index may be out of range.

    def pick(self, *options):
        """One of the options. A function is called, and another is tried if it gives `None`."""
        while True:
            option = self.random.choice(options)
            if (result := option() if callable(option) else option) is not None:
                return result

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def literal(self):
        return f"({self.random.uniform(-1, 1):.4f})"

    # Integers.

    def name(self, scope, level):
        known = scope.constants | scope.variables
        names = [name for name, own in known.items() if own <= level]
        counters = [name for name in scope.below if name in names]
        return self.pick(*names, *counters, *counters)

    def integer(self, scope, level=THREAD, depth=2):
        if depth == 0 or self.chance(0.3):
            return self.name(scope, level) if self.chance(0.85) else f"({self.between(-7, 9)})"

        def sub():
            return self.integer(scope, level, depth - 1)

        def divisor():
            return self.pick("2", "3", "4", "7", "8", "(-2)", "(-5)", "n", "minus")

        def from_float():
            rounding = self.pick("math.floor", "math.ceil", "int", "round")
            return f"{rounding}({self.gentle(scope, level)} * 4.3 + {self.literal()})"

        return self.pick(
            lambda: f"({sub()} + {sub()})",
            lambda: f"({sub()} - {sub()})",
            lambda: f"({sub()} + {self.between(-4, 4)})",
            lambda: f"({sub()} * {self.pick('2', '3', '-1', '-2', 'n', 'minus')})",
            lambda: f"({sub()} // {divisor()})",
            lambda: f"({sub()} % {divisor()})",
            lambda: f"({sub()} {self.pick('&', '|', '^')} {sub()})",
            lambda: f"({sub()} {self.pick('>>', '<<')} {self.between(1, 3)})",
            lambda: f"{self.pick('min', 'max')}({sub()}, {sub()})",
            lambda: f"{self.pick('abs', '-', '~')}({sub()})",
            lambda: f"({sub()} if {self.condition(scope, level, 0)} else {sub()})",
            lambda: f"(({self.name(scope, level)} * 2654435761 >> {self.pick(7, 29)}) % 19)",
            lambda: f"table[{self.index(scope, 'table.size', level, depth - 1)}]",
            lambda: self.load(scope, is_float=False) if level == THREAD else None,
            from_float,
        )

    def index(self, scope, size, level=THREAD, depth=1, negative=True):
        """An index into `size` elements."""
        counters = [
            name
            for name, limit in scope.below.items()
            if scope.constants[name] <= level
            if limit == size or (type(limit) is type(size) is int and limit <= size)
        ]
        if counters and self.chance(0.7):
            counter = self.pick(*counters, counters[-1])
            return self.pick(*[counter] * 4, f"({size} - 1 - {counter})")
        if isinstance(size, int) and (size == 1 or self.chance(0.25)):
            return str(self.between(-size * negative, size - 1))
        any_ = self.integer(scope, level, depth)
        if self.careless and isinstance(size, str):
            self.careless = False
            return self.pick(any_, f"min({any_}, {size})", f"({any_} % ({size} + 1))")
        forms = [f"({any_} % {size})"] * 2 + [f"min(max({any_}, 0), {size} - 1)"]
        if negative:
            forms += [f"({any_} % -{size})", f"max(min({any_}, {size} - 1), -{size})"]
        return self.pick(*forms)

    def condition(self, scope, level=THREAD, depth=1):
        def integer():
            return self.integer(scope, level, 1)

        def order():
            return self.pick("<", "<=", ">", ">=")

        def of_floats():
            value = self.real(scope, 1) if level == THREAD else self.gentle(scope, level)
            return f"({value} {order()} {self.literal()})"

        def joined():
            a, b = (self.condition(scope, level, depth - 1) for _ in range(2))
            return self.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})")

        return self.pick(
            lambda: f"({integer()} {self.pick(order, '==', '!=')} {integer()})",
            lambda: f"({self.name(scope, level)} {order()} {self.between(-1, 6)})",
            lambda: f"({integer()} % {self.between(2, 4)} {self.pick('==', '!=')} 0)",
            lambda: f"({self.between(-3, 2)} <= {integer()} < {self.pick('n', 'many', '7')})",
            of_floats,
            of_floats,
            lambda: joined() if depth else None,
        )

    # Memory.

    def buffers(self, *kinds):
        return [buffer for buffer, use in self.uses.items() if use.kind in kinds]

    def place(self, scope, buffer):
        """An element that this thread may reach, as the array and the indices."""
        kind, detail = self.uses[buffer]
        negative = not buffer.layout.startswith("flat")
        owner = detail
        if kind != "own":
            level = self.pick(BLOCK, THREAD, THREAD)
            owner = self.index(scope, buffer.owners, level, 1, negative and buffer.space != "block")
        return buffer.place(owner, self.index(scope, buffer.width, negative=negative))

    def load(self, scope, is_float):
        buffers = [x for x in self.buffers("own", "read") if x.is_float == is_float]
        return "{}[{}]".format(*self.place(scope, self.pick(*buffers))) if buffers else None

    # Floats.

    def gentle(self, scope, level=THREAD):
        """An element of an input, which lies between -1 and 1."""

        def index(size):
            return self.index(scope, size, self.between(BLOCK, level))

        return self.pick(
            lambda: f"x[{index('x.size')}]",
            lambda: f"m[{index('m.shape[0]')}, {index('m.shape[1]')}]",
            lambda: self.pick("mine[i]", "mine[i]", "mine[-1 - i]") if level == THREAD else None,
            lambda: "p" if self.chance(0.4) else None,
        )

    def leaf(self, scope):
        return self.pick(
            lambda: self.pick(*scope.floats) if scope.floats else None,
            lambda: scope.floats[-1] if scope.floats else None,
            lambda: self.load(scope, is_float=True),
            lambda: self.load(scope, is_float=True),
            lambda: self.gentle(scope),
            lambda: (
                self.pick(self.literal, "gain", lambda: self.from_integer(scope))
                if self.chance(0.4)
                else None
            ),
        )

    def from_integer(self, scope):
        return f"({self.integer(scope, depth=1)} % 11 * 0.17)"

    def real(self, scope, depth=2):
        if depth == 0 or self.chance(0.2):
            return self.leaf(scope)

        def sub():
            return self.real(scope, depth - 1)

        def guarded():
            value = self.leaf(scope)
            function = self.pick("math.sqrt", "math.log", "0.3 / ")
            return f"({function}({value}) if {value} > 0.2137 else {sub()})"

        return self.pick(
            lambda: f"({sub()} * {sub()})",
            lambda: f"({sub()} * {sub()})",
            lambda: f"({sub()} {self.pick('+', '-')} {sub()})",
            lambda: f"({sub()} {self.pick('+', '-')} {sub()})",
            lambda: f"({sub()} / (1.5 + {sub()} ** 2))",
            lambda: self.pick(f"-({sub()})", f"abs({sub()})"),
            lambda: f"{self.pick('min', 'max')}({sub()}, {sub()})",
            lambda: f"({sub()} if {self.condition(scope, depth=0)} else {sub()})",
            lambda: self.bounded(scope, depth - 1),
            guarded,
        )

    def bounded(self, scope, depth=1):
        """A value of about 1 at most, so that loops which feed on their results stay finite."""
        value = self.real(scope, depth)
        return self.pick(
            f"math.sin({value})",
            f"math.tanh({value})",
            f"(1.0 / (1.0 + {value} ** 2))",
            f"min(max({value}, -1.1), 0.9)",
            f"(({value} + 0.3571) % {self.pick('1.0', '0.83', '-1.21')})",
        )

    def settled(self, scope):
        """A value to keep. It is at most a little more than the greatest one kept so far."""
        return self.pick(
            lambda: self.bounded(scope, 2),
            lambda: f"({self.leaf(scope)} * {self.gentle(scope)} + {self.bounded(scope)})",
            lambda: f"({self.leaf(scope)} * {self.gentle(scope)})",
            lambda: self.leaf(scope),
            lambda: self.real(scope) if scope.trips == 1 else None,
        )
