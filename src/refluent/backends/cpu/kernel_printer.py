"""Prints a kernel as C that runs one block, gang by gang: memory, checks and barriers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from string import Template
from typing import NamedTuple

from refluent.backends.cpu import library
from refluent.backends.cpu.checks import defer_checks
from refluent.backends.cpu.countdowns import align_countdowns
from refluent.backends.cpu.counts import Product
from refluent.backends.cpu.fuel import Fuel
from refluent.backends.cpu.gangs import AXIS_ORDERS, LANE, crossing_barriers, for_gangs, long_lived
from refluent.backends.cpu.neighbours import pair_neighbours
from refluent.backends.cpu.rows import split_rows
from refluent.backends.cpu.strides import CONSECUTIVE, UNIFORM, Strides
from refluent.backends.cpu.sums import group_sums
from refluent.backends.cpu.usage import SUMMABLE, Usage
from refluent.backends.cpu.vector_printer import VectorPrinter, call
from refluent.backends.cpu.waits import with_pauses
from refluent.compiler.analysis.flow import producer, uses
from refluent.compiler.analysis.neighbours import with_vectors
from refluent.compiler.dtypes import BOOL, F32, I32, I64, DType
from refluent.compiler.ir import THREAD, Array, Block, Builtin, Const, Function, Op, Space, Value

# Each use of an inlined helper takes a few milliseconds to compile.
_MOST_INLINED_MATHS = 24
_MOST_INLINED_ACCESSES = 96

# A waiting loop pauses after so many iterations without progress, or so many with it.
_IDLE_ITERATIONS, _BUSY_ITERATIONS = 8, 1024


class Specialisation(NamedTuple):
    """One of the programs that a kernel can become, each compiled when a launch first needs it."""

    axis: int | None  # Along which a gang's threads lie, or `None` for gangs of one.
    contended_sums: bool = False  # Whether an array that is only added to may be without copies.
    long_rows: tuple[Product, ...] = ()  # Those of the `row_lengths` that are long.
    meters_all: bool = False  # Whether even bounded loops must be ready to stop: see `fuel`.


def print_kernel(usage: Usage, variant: Specialisation, lanes: int) -> str:
    """A whole C program, which exports `rf_run_blocks` and `rf_frame_bytes`."""
    axis = variant.axis
    along_lanes: tuple[Value, ...] = () if axis is None else (THREAD[axis], LANE)
    given = dict.fromkeys(along_lanes, CONSECUTIVE)
    width = 1 if axis is None else lanes
    if usage.waits:
        kernel = for_gangs(with_pauses(usage.kernel, usage.waits), width)
    else:
        kernel = for_gangs(align_countdowns(usage.kernel, given), width)
    split_rows(kernel, given, variant.long_rows)
    strides = Strides(kernel.body, given)
    pair_neighbours(kernel.body, strides)
    if width > 1:
        group_sums(kernel, strides, width)
    defer_checks(kernel, strides)
    printer = _KernelPrinter(kernel, Strides(kernel.body, given), usage, variant)
    inner, middle, outer = ("xyz"[k] for k in AXIS_ORDERS[axis])
    restrict = "restrict" if usage.memory_is_exclusive else ""
    variables = printer.arguments()
    printer.body()
    source = Template(library.read("kernel.c")).substitute(
        fields="\n".join(f"    {field};" for field in printer.fields),
        restrict=restrict,
        parameters="".join(
            f",\n    {type}{restrict * type.endswith('*')} {name}" for type, name, _ in variables
        ),
        body="\n".join(printer.lines),
        unpacking="\n".join(f"    {type} {name} = {value};" for type, name, value in variables),
        arguments="".join(f", {name}" for _, name, _ in variables),
        outer=outer,
        middle=middle,
        inner=inner,
        width=width,
        barriers=printer.barriers,
        waits=int(bool(usage.waits)),
    )
    before, after = ("call.h", "launch.h"), ("waiting.c",) if usage.waits else ()
    parts = (*map(library.read, before), source, *map(library.read, after))
    source = library.link("\n\n".join(parts), lanes)
    return "\n".join([*_outlining(kernel), source, ""])


def _outlining(kernel: Function) -> Iterator[str]:
    ops = list(kernel.body.walk())
    if sum(op.name in library.MATHS for op in ops) > _MOST_INLINED_MATHS:
        yield "#define RF_MATHS RF_OUTLINE"
    if sum(op.array is not None for op in ops) > _MOST_INLINED_ACCESSES:
        yield "#define RF_ACCESS RF_OUTLINE"


def _stored(dtype: DType) -> str:
    return "u8" if dtype is BOOL else repr(dtype)


def _cast(expression: str, source: str, target: str) -> str:
    return expression if source == target else call(f"rf_cast_{source}_{target}", expression)


def _word(type: DType) -> str:
    return "real" if type.is_float else "integer"


class _KernelPrinter(VectorPrinter):
    def __init__(
        self, kernel: Function, strides: Strides, usage: Usage, variant: Specialisation
    ) -> None:
        super().__init__(strides)
        self.kernel = kernel
        self.is_gang = variant.axis is not None
        self.sharing = usage.atomic_arrays - set(() if variant.contended_sums else usage.additions)
        self.places = usage.places
        self.arrays = {array: f"a{number}" for number, array in enumerate(kernel.arrays())}
        self.used = set(uses(kernel.body))
        self.spilled = long_lived(kernel.body)
        self.crossing = crossing_barriers(kernel.body) | self.spilled
        self.fields = ["int phase"] if usage.waits else []
        self.fuel = Fuel(kernel, meters_all=variant.meters_all)
        self.barriers = sum(op.name == "barrier" for op in kernel.body.walk())
        self.pauses = len(usage.waits)
        self.phases = self.checks = self.prints = 0
        self.names[LANE] = "0ll"

    def arguments(self) -> list[tuple[str, str, str]]:
        """The type, name and value of each C variable that comes from the launch's arguments."""
        variables = []
        for argument, place in self.places.items():
            word = f"worker->arguments[{place}]"
            if isinstance(argument, Value):
                value = f"{word}.{_word(argument.type)}"
                variables.append((repr(argument.type), self.name(argument), value))
            elif name := self.arrays.get(argument):
                variables.append((f"{_stored(argument.dtype)} *", name, f"(void *){word}.address"))
                if argument in self.sharing:
                    variables.append(("bool", f"{name}_contended", f"worker->contended[{place}]"))
        return variables

    def body(self) -> None:
        for array, name in self.arrays.items():
            type = _stored(array.dtype)
            if array.space is Space.SHARED and array.offset:
                self.write(f"{type} *{name} = (void *)(shared + {self.name(array.offset)});")
            elif array.space is Space.LOCAL:
                self.fields.append(f"_Alignas(32) {type} {name}[{self.name(array.shape[0])}]")
                self.write(f"{type} *{name} = frame->{name};")
        if phases := self.barriers + self.pauses:
            with self.braces("switch (phase)"):
                for phase in range(1, phases + 1):
                    self.write(f"case {phase}: goto phase{phase};")
        self.block(self.kernel.body)

    def name(self, value: Value) -> str:
        if isinstance(value, Builtin) and value not in self.names:
            return repr(value).replace(".", "_")
        return super().name(value)

    def define(self, value: Value, expression: str) -> None:
        if value not in self.crossing:
            return super().define(value, expression)
        field = self.name(value)
        self.fields.append(f"{'volatile ' * (value in self.spilled)}{self.type(value)} {field}")
        self.names[value] = f"frame->{field}"
        self.write(f"frame->{field} = {expression};")

    def block(self, block: Block) -> None:
        for run in with_vectors(block, self.is_scattered):
            if len(run) > 1:
                self.transpose(run)
            else:
                self.operation(*run)

    def is_scattered(self, access: Op) -> bool:
        index = access.operands[0]
        is_usual = index.type is I32 and access.array.dtype is F32
        return is_usual and self.strides[index] not in (UNIFORM, CONSECUTIVE)

    def operation(self, op: Op) -> None:
        match op.name:
            case "load":
                self.load(op)
            case "load_pair":
                self.load_pair(op)
            case "add_sums":
                self.add_sums(op, op.operands[1:], "rf_fold_fours")
            case "add_products":
                self.add_sums(op, op.operands[2:], "rf_fold_products", self.vector(op.operands[1]))
            case "transpose_fours":
                self.define_fours(op.results, call("rf_transpose_fours", self.fours(op.operands)))
            case "add_rows":
                rest = self.fours(op.operands[1:]), self.mask, self.contended(op.array)
                self.write(self.indexed(op, f"add_rows_of_{len(op.operands) - 1}", *rest) + ";")
            case "store":
                self.store(op)
            case "atomic" if op.attr == "add" and op.result not in self.used:
                (self.accumulate if op.array.dtype in SUMMABLE else self.atomic)(op)
            case "atomic":
                self.atomic(op)
            case "check":
                self.check(op)
            case "barrier":
                self.phases += 1
                self.write(f"return {self.phases}; phase{self.phases}:;")
            case "pause":
                self.pause(op)
            case "progress":
                self.write(f"worker->changed |= {self.name(op.operands[0])};")
            case "gang_first":
                self.define(op.result, f"{self.name(op.operands[0])} + rf_first({self.mask})")
            case "gang_max":
                values = self.vector(op.operands[0])
                self.define(op.result, call(f"rf_greatest_v{op.result.type!r}", values, self.mask))
            case "run_below":
                self.define(op.result, call("rf_run_below", *map(self.name, op.operands)))
            case "fence":
                self.write("__atomic_thread_fence(__ATOMIC_SEQ_CST);")
            case "print":
                self.print(op)
            case _:
                super().operation(op)

    @contextmanager
    def iterations(self, op: Op, end: str | None, mask: str) -> Iterator[None]:
        work, has_bounded_loops = self.fuel.metered.get(op, (0, False))
        strip = self.fuel.strips.get(op)
        if not (strip and end):
            with super().iterations(op, end, mask):
                if work:
                    self.spend(f"{work}" + " + worker->launch->gang_work" * has_bounded_loops)
                yield
            return
        iteration = op.blocks[0].params[0]
        counter, type = self.name(iteration), self.type(iteration)
        with self.braces(f"while ({counter} < {end})"):
            left = f"{end} - {counter}"
            length = self.temporary(type, f"{left} < {strip} ? {left} : {strip}")
            self.spend(f"{length} * {work}")
            stop = self.temporary(type, f"{counter} + {length}")
            with self.braces("do", mask):
                yield
            self.write(f"while (++{counter} < {stop});")

    def spend(self, work: str) -> None:
        self.write(f"if (!RF_SPEND(*fuel, {work})) return RF_FAULT;")

    def pause(self, op: Op) -> None:
        (iteration, go_on), phase = map(self.name, op.operands), self.barriers + 1 + op.attr
        with self.braces(f"if ({go_on} && !(({iteration} + 1) & {_IDLE_ITERATIONS - 1}))"):
            changed = self.temporary("bool", "worker->changed")
            self.write(f"worker->progressed |= {changed}, worker->changed = 0;")
            with self.braces(f"if (!{changed} || !(({iteration} + 1) & {_BUSY_ITERATIONS - 1}))"):
                self.write(f"worker->paused_loop = {op.attr};")
                self.write(f"return {phase}; phase{phase}:;")

    def check(self, op: Op) -> None:
        (usual, quick), (deferred,) = op.operands, op.blocks
        value, condition, *details = deferred.results
        self.checks += 1
        self.define(op.result, self.held_as(op.result, usual))
        with self.braces(f"if (RF_UNLIKELY({self.fails(quick)}))"):
            self.block(deferred)
            with self.braces("" if condition is quick else f"if ({self.fails(condition)})"):
                lane = f"rf_first({self.mask} & ~{self.vector(condition)})"
                for place, word in enumerate([self.checks, *(self.lane(x, lane) for x in details)]):
                    self.write(f"worker->fault[{place}] = {word};")
                self.write("return RF_FAULT;")
            if value is not usual:
                self.write(f"{self.name(op.result)} = {self.held_as(op.result, value)};")

    def fails(self, condition: Value) -> str:
        if self.strides[condition] == UNIFORM:
            return f"!{self.name(condition)}"
        return f"!rf_covers({self.name(condition)}, {self.mask})"

    def load_pair(self, op: Op) -> None:
        self.declare_results(op)
        indices, results = map(self.vector, op.operands), (f"&{self.name(x)}" for x in op.results)
        gather = call("rf_gather_pairs", self.arrays[op.array], *indices, self.mask, *results)
        self.write(f"{gather};")

    def transpose(self, run: list[Op]) -> None:
        """Each lane has a run of its own, which moves four elements at a time."""
        array, index = self.arrays[run[0].array], self.vector(run[0].operands[0])
        for start in range(0, len(run), 4):
            four, where = run[start : start + 4], (f"{array} + {start}", index, self.mask)
            if run[0].name == "store":
                values = self.fours(op.operands[-1] for op in four)
                self.write(call("rf_scatter_fours", *where, values) + ";")
                continue
            self.define_fours((op.result for op in four), call("rf_gather_fours", *where))

    def add_sums(self, op: Op, values: Sequence[Value], fold: str, *factor: str) -> None:
        fours = (self.fours(values[k : k + 4]) for k in range(0, len(values), 4))
        rest = *(call(fold, four, *factor, self.mask) for four in fours), self.contended(op.array)
        self.write(call(f"rf_add_sums_of_{len(values)}", self.place(op), *rest) + ";")

    def define_fours(self, values: Iterable[Value], expression: str) -> None:
        fours = self.temporary("rf_fours", expression)
        for place, value in enumerate(values):
            self.define(value, f"{fours}.at[{place}]")

    def fours(self, values: Iterable[Value]) -> str:
        return f"(rf_fours){{{{{', '.join(map(self.vector, values))}}}}}"

    def print(self, op: Op) -> None:
        words = ", ".join(f"{{.{_word(x.type)} = {self.name(x)}}}" for x in op.operands)
        printed = call("worker->print", "worker", self.prints, f"(rf_word[]){{{words}}}")
        self.write(f"if (!{printed}) return RF_FAULT;")
        self.prints += 1

    def place(self, op: Op) -> str:
        """The address that the first lane accesses."""
        array, index = self.arrays[op.array], op.operands[0]
        match producer(index, "add"):
            # A 32-bit index never wraps, but C would still widen each one of a run by itself.
            case (base, Const(value=offset)) if (
                index.type is I32 and self.strides[base] == UNIFORM and index not in self.crossing
            ):
                return f"{array} + ((i64){self.name(base)} + {offset})"
        return f"{array} + {self.name(index)}"

    def indexed(self, op: Op, helper: str, *arguments: str) -> str:
        """A call of a helper that takes each lane's own index."""
        index = op.operands[0]
        name = f"rf_{helper}_v{_stored(op.array.dtype)}_v{index.type!r}"
        return call(name, self.arrays[op.array], self.vector(index), *arguments)

    def contended(self, array: Array) -> str:
        return f"{self.arrays[array]}_contended" if array in self.sharing else "0"

    def load(self, op: Op) -> None:
        stored, stride = _stored(op.array.dtype), self.strides[op.operands[0]]
        if stride == UNIFORM:
            raw = f"*({self.place(op)})"
        elif stride == CONSECUTIVE:
            raw = call(f"rf_load_run_v{stored}", self.place(op), self.mask)
        else:
            helpers = {0: "load_if_same", 1: "load_if_run", None: "load_if_run"}
            raw = self.indexed(op, helpers.get(stride.step, "gather"), self.mask)
        held = stored if stride == UNIFORM else f"v{stored}"
        self.define(op.result, _cast(raw, held, self.type(op.result)))

    def store(self, op: Op) -> None:
        (index, value), stored = op.operands, _stored(op.array.dtype)
        if self.strides[index] == UNIFORM:
            last = self.lane(value, f"rf_last({self.mask})")
            return self.write(f"*({self.place(op)}) = {_cast(last, repr(value.type), stored)};")
        raw = _cast(self.vector(value), f"v{value.type!r}", f"v{stored}")
        if self.strides[index] == CONSECUTIVE:
            self.write(call(f"rf_store_run_v{stored}", self.place(op), raw, self.mask) + ";")
        else:
            helper = "store_if_run" if self.strides[index].step in (1, None) else "scatter"
            self.write(self.indexed(op, helper, raw, self.mask) + ";")

    def accumulate(self, op: Op) -> None:
        """An atomic add whose result is not needed, as all those to a gradient are."""
        (index, value), stored = op.operands, _stored(op.array.dtype)
        stride, contended = self.strides[index], self.contended(op.array)
        if not self.is_gang:
            addend = _cast(self.name(value), repr(value.type), stored)
            return self.write(call(f"rf_add_one_{stored}", self.place(op), addend, contended) + ";")
        rest = _cast(self.vector(value), f"v{value.type!r}", f"v{stored}"), self.mask, contended
        if stride in (UNIFORM, CONSECUTIVE):
            helper = f"rf_add_{'run' if stride.step else 'sum'}_v{stored}"
            self.write(call(helper, self.place(op), *rest) + ";")
        else:
            helpers = {0: "add_if_same", 1: "add_if_run", None: "add_if_run"}
            self.write(self.indexed(op, helpers.get(stride.step, "add_scattered"), *rest) + ";")

    def atomic(self, op: Op) -> None:
        """Lanes take turns. Booleans are worked on as integers."""
        index, *values = op.operands
        prefix, stored = "v" * self.is_gang, repr(op.array.dtype)
        working = repr(I64 if op.result.type is BOOL else op.result.type)
        x, y = (
            _cast(self.held_as(op.result, value), self.type(op.result), prefix + working)
            for value in (values[0], values[-1])
        )
        array, after = f"({stored} *){self.arrays[op.array]}", f"rf_after_{op.attr}_{working}"
        if self.is_gang:
            helper = f"rf_atomic_v{stored}_v{index.type!r}"
            arguments = [array, self.vector(index), after, x, y, self.mask]
        else:
            helper = f"rf_atomic_{stored}"
            arguments = [f"{array} + {self.name(index)}", after, x, y]
        old = call(helper, *arguments, self.contended(op.array))
        self.define(op.result, _cast(old, prefix + working, self.type(op.result)))
