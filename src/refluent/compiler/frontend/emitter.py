"""The builder that one translation writes with: its options, its memory and its limits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import DType
from refluent.compiler.errors import CompileError
from refluent.compiler.frontend.bindings import Bindings
from refluent.compiler.frontend.function import DeviceFunction
from refluent.compiler.frontend.items import Item
from refluent.compiler.ir import Array, Block, Fault, Op, Value

MAX_OPERATIONS = 250_000
OPERATIONS_PER_CALL = 25  # Calls are slow to inline, and a blow-up should be refused quickly.
MAX_NESTING = 64
MAX_TUPLE = 4096


class Caller(Protocol):
    """What an operator needs of the function that it is in, to inline one of the user's methods."""

    def call(
        self, function: Item, arguments: Sequence[Item], keywords: dict[str, Item]
    ) -> Item: ...
    def method(self, item: Item, name: str) -> Item: ...
    def lift(self, obj: Any, name: str) -> Item: ...
    def attribute(self, item: Item, name: str) -> Item: ...
    def truth(self, item: Item) -> Value: ...


class Emitter(Builder):
    """`default_float` is the precision of a weak float that has to choose one on its own."""

    frame: Caller  # The function being translated.

    def __init__(
        self, default_float: DType, boundscheck: bool, debug: bool, bindings: Bindings
    ) -> None:
        super().__init__()
        self.default_float = default_float
        self.boundscheck = boundscheck
        self.debug = debug
        self.bindings = bindings
        self.spent = 0
        self.depth = 0
        self.site: tuple[Hashable, ...] = ()  # The calls and unrolled iterations that led here.
        self.arrays: dict[Hashable, Array] = {}
        self.wrappers: dict[Hashable, DeviceFunction] = {}  # Of undecorated functions.
        self.array_name = "an array"  # For the next one declared.
        self.carried: dict[Hashable, dict[str, Any]] = {}  # What each loop was found to carry.
        self.declared: list[Array] = []  # The local arrays so far.
        self.occurrences: Counter[Hashable] = Counter()
        self.sizes: set[Value] = set()  # Of the arguments, where `sizes` could have them fixed.
        self.fixed_sizes: Mapping[Value, int] = {}
        self.captured: dict[int, Any] = {}  # The items of device arrays, by their `id`.
        # The origins of small arrays that must be in memory, and of those that are found to be so.
        self.writable: frozenset[Hashable] = frozenset()
        self.written: set[Hashable] = set()
        # Arrays that were read earlier than in Python, and the origins that would avoid that.
        self.read_early: dict[Array, set[Hashable]] = defaultdict(set)
        self.twins: list[tuple[Op, Value]] = []  # Weak float32 operations and their doubles.

    def error(self, reason: str, remedy: str) -> CompileError:
        return CompileError(reason, self.position, remedy)

    def require(
        self, condition: Value, error: type[Exception], message: str, *details: Value
    ) -> None:
        """Raises `error` at run time unless `condition` holds."""
        self.check(condition, condition, Fault(error, message), *details)

    def emit(self, *arguments: Any, **keywords: Any) -> tuple[Value, ...]:
        self.spend()
        return super().emit(*arguments, **keywords)

    def spend(self, operations: int = 1) -> None:
        self.spent += operations
        if self.spent > MAX_OPERATIONS:
            raise self.error(
                f"The kernel has more than {MAX_OPERATIONS:,} operations, counting a device "
                "function's at every call.",
                "Turn repeated lines or calls into a loop, or split the kernel in two.",
            )

    @contextmanager
    def nested(self, block: Block) -> Iterator[Block]:
        """Appends to `block`, one level further in."""
        if self.depth >= MAX_NESTING:
            raise self.error(
                f"Branches, loops and calls are nested more than {MAX_NESTING} deep.",
                "Flatten the code, for instance by joining conditions with `and`.",
            )
        outer, position = self.block, self.position
        self.block, self.depth = block, self.depth + 1
        try:
            yield block
        finally:
            self.block, self.position, self.depth = outer, position, self.depth - 1

    @contextmanager
    def visiting(self, place: Hashable) -> Iterator[None]:
        """Tells this copy of some code from the others that inlining and unrolling make."""
        outer, self.site = self.site, (*self.site, place)
        try:
            yield
        finally:
            self.site = outer

    def occurrence(self, what: Hashable) -> int:
        """Counts `what` at this site, where one expression may call a method several times."""
        self.occurrences[self.site, what] += 1
        return self.occurrences[self.site, what]

    def bounded(self, elements: tuple[Any, ...]) -> tuple[Any, ...]:
        """Gives a new tuple back, unless it is too large."""
        self.limit_tuple(_size(elements))
        return elements

    def limit_tuple(self, size: int) -> None:
        if size > MAX_TUPLE:
            raise self.error(
                f"A tuple has {size:,} elements, and the limit is {MAX_TUPLE:,}.",
                "Use an array instead.",
            )


def _size(elements: tuple[Any, ...]) -> int:
    return len(elements) + sum(_size(x) for x in elements if isinstance(x, tuple))


def verbatim(text: str) -> str:
    """`text` as part of a fault's message, where braces stand for details."""
    return text.replace("{", "{{").replace("}", "}}")
