"""One call's variables, and how they cross branches and loops.

Jumps are variables too, under names that no user can write. A `return` sets three of them, and
the statements after it run only where `RUNNING` is still true.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from refluent.compiler.dtypes import I64
from refluent.compiler.frontend.carrying import carry_arrays
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.items import Item
from refluent.compiler.frontend.joins import Kind, Unread, build, flatten, join, kind_of, merge
from refluent.compiler.ir import FALSE, TRUE, Block, Const, Value

RUNNING = "<running>"  # No jump has been taken in this iteration, or outside loops in this call.
GO_ON = "<go on>"  # The innermost loop may iterate again.
BROKE = "<broke>"  # The innermost loop met a `break`, which skips its `else`.
RETURNED = "<returned>"
RESULT = "<result>"

UNINTERRUPTED: dict[str, Item] = {RUNNING: TRUE, GO_ON: TRUE, BROKE: FALSE, RETURNED: FALSE}

_MOST_PASSES = 64


def _assigned(name: str) -> str:
    """The variable that says, in a debug run, whether `name` has been assigned."""
    return f"{name} <assigned>"


class Scope:
    """The variables are a stack of layers, each holding what one open block has assigned."""

    def __init__(self, e: Emitter) -> None:
        self.e = e
        self._layers: list[dict[str, Item]] = [dict(UNINTERRUPTED)]

    def get(self, name: str) -> Any:
        """None if no path here assigns it."""
        for layer in reversed(self._layers):
            if name in layer:
                return layer[name]
        return None

    def update(self, variables: dict[str, Item]) -> None:
        self._layers[-1].update(variables)

    def assign(self, name: str, item: Item) -> None:
        self._layers[-1][name] = item
        if self.e.debug:
            self._layers[-1][_assigned(name)] = TRUE

    def is_assigned(self, name: str) -> Value:
        return self.get(_assigned(name)) or FALSE

    @contextmanager
    def _layer(self, block: Block) -> Iterator[dict[str, Item]]:
        self._layers.append({})
        try:
            with self.e.nested(block):
                yield self._layers[-1]
        finally:
            self._layers.pop()

    @contextmanager
    def private(self, names: Sequence[str]) -> Iterator[None]:
        """These names are assigned only within it, as a comprehension's are."""
        self._layers.append({})
        try:
            yield
        finally:
            own = {*names, *map(_assigned, names)}
            assigned = self._layers.pop()
            self.update({name: x for name, x in assigned.items() if name not in own})

    def branch(
        self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None
    ) -> Any:
        """An `if`. Gives what the function on the side taken gave."""
        if isinstance(condition, Const):
            return then() if condition.value else otherwise()
        blocks, layers, outcomes = (Block(), Block()), [], []
        for block, write in zip(blocks, (then, otherwise), strict=True):
            with self._layer(block) as layer:
                outcomes.append(write())
            layers.append(layer)

        def after(layer: dict[str, Item], name: str) -> Any:
            if layer.get(RETURNED) == TRUE and name != RESULT and name not in UNINTERRUPTED:
                return Unread.ANY
            return layer[name] if name in layer else self.get(name)

        pairs = {name: [after(layer, name) for layer in layers] for name in layers[0] | layers[1]}
        pairs = {name: pair for name, pair in pairs.items() if pair != [Unread.ANY] * 2}
        outcome, *merged = merge(self.e, condition, blocks, [outcomes, *pairs.values()])
        self.update(dict(zip(pairs, merged, strict=True)))
        return outcome

    def loop(
        self, place: Hashable, count: Value, names: Sequence[str], body: Callable[[Value], None]
    ) -> None:
        """A loop that carries the variables `names`. `body(iteration)` writes one iteration.

        A variable's type may widen on the way round, and then the body is written again. The types
        are remembered, so that a loop within a loop does not start from scratch each time.
        """
        e, key = self.e, (self.e.site, place)
        names = [*names, *map(_assigned, names)] if e.debug else names
        kinds: dict[str, Kind] = {name: kind_of(self.get(name)) for name in names}
        for name, kind in e.carried.get(key, {}).items():
            kinds[name] = join(kinds[name], kind)
        spent, declared, occurrences = e.spent, e.declared, e.occurrences
        for _ in range(_MOST_PASSES):
            e.spent, e.declared, e.occurrences = spent, [], occurrences.copy()
            block, found = self._iteration(key, kinds, body)
            if found == kinds:
                break
            kinds = found
        else:
            raise e.error(
                f"The types of this loop's variables still change after {_MOST_PASSES} rounds.",
                "Give each variable its final type before the loop, as in `total = float32(0)`.",
            )
        declared += e.declared
        e.declared = declared
        e.carried[key] = kinds = {name: kind for name, kind in kinds.items() if kind is not None}
        initial = [x for name, kind in kinds.items() for x in flatten(e, self.get(name), kind)]
        final = iter(e.emit("loop", (count, *initial), [x.type for x in initial], blocks=(block,)))
        self.update({name: build(kind, final) for name, kind in kinds.items()})

    def _iteration(
        self, key: Hashable, kinds: dict[str, Kind], body: Callable[[Value], None]
    ) -> tuple[Block, dict[str, Kind]]:
        """The loop's block if it carries `kinds`, and the kinds that it really needs."""
        e, block = self.e, Block()
        carried = {name: kind for name, kind in kinds.items() if kind is not None}
        with self._layer(block) as layer:
            zeros = [x for kind in carried.values() for x in flatten(e, None, kind)]
            block.params = (Value(I64), *[Value(zero.type) for zero in zeros])
            params = iter(block.params[1:])
            layer.update({name: build(kind, params) for name, kind in carried.items()})
            layer.update(UNINTERRUPTED)
            body(block.params[0])
            assigned = {name: layer[name] for name in kinds if name in layer}
            layer.update(carry_arrays(e, key, assigned, list(e.declared)))
            found = {name: join(kind, kind_of(self.get(name))) for name, kind in kinds.items()}
            if found == kinds:
                results = [x for name, k in carried.items() for x in flatten(e, layer[name], k)]
                block.results = (self.get(GO_ON), *results)
        return block, found
