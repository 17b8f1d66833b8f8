"""Lowered IR as C++ for one GPU thread.

The text is the same for every vendor: what differs is behind the `rf_` names, which the back ends'
preludes define. Nothing that a user wrote reaches it, except the text of a `print`, as bytes.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.analysis.neighbours import (
    grouped_adds,
    looks_even,
    with_vectors,
)
from refluent.compiler.analysis.waiting import is_volatile
from refluent.compiler.dtypes import BOOL, F32, F64, I32, I64, U64, DType
from refluent.compiler.ir import (
    FOREVER,
    TRUE,
    Array,
    Block,
    Builtin,
    Const,
    Function,
    Hint,
    Op,
    Space,
    Value,
)
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.primitives import CONVERSIONS, PRIMITIVES

KERNEL_NAME = "rf_kernel"

_BUILTINS = {
    "thread": "threadIdx",
    "block": "blockIdx",
    "block_size": "blockDim",
    "grid_size": "gridDim",
}
_WRAPPING = frozenset({"add", "sub", "mul", "neg", "shl"})  # C++ leaves their overflow undefined.
_OWN_VERSIONS = {"fmod": "rf_fmod"}
APPROXIMATIONS = {name: f"rf_fast_{name}" for name in ("tanh", "sigmoid", "exp", "div")}
APPROXIMATIONS["approx_div"] = APPROXIMATIONS["div"]
_PRINTF_FORMATS = {BOOL: "%s", I32: "%d", I64: "%lld", U64: "%llu", F32: "%.7g", F64: "%.16g"}
_STREAM_UNROLL = 16
_MOST_PRINTF_VALUES = 32


def print_kernel(kernel: Function) -> str:
    """A lowered kernel, named `KERNEL_NAME`. Of the shuffles it knows only `index`.

    If it has `checks`, it takes a `Faults` before its own parameters.
    """
    return _Printer(kernel, _OWN_VERSIONS).kernel()


def print_function(function: Function, name: str, *, approximate: Collection[str] = ()) -> str:
    """A lowered scalar function as `void name(parameters..., results&...)`, always inlined.

    `approximate` names those of `APPROXIMATIONS` that it may use in float32. That of `tanh` may be
    off by 2**-11, which suits work that ends in half precision, and the others by about 2**-19.
    """
    spellings = _OWN_VERSIONS | {name: APPROXIMATIONS[name] for name in approximate}
    return _Printer(function, spellings).scalar_function(name)


def checks(kernel: Function) -> list[Op]:
    """The kernel's checks. A failed one reports its place in this list."""
    return [op for op in kernel.body.walk() if op.name == "check"]


def type_name(dtype: DType) -> str:
    return {F32: "float", F64: "double"}.get(dtype) or repr(dtype)


def _literal(constant: Const) -> str:
    type, value = constant.type, constant.value
    if type is BOOL:
        return "true" if value else "false"
    if type.is_float and not math.isfinite(value):
        bits = np.array(value, type.value).view(f"u{type.itemsize}")
        return f"rf_bitcast<{type_name(type)}>(u{type.bits}({int(bits):#x}))"
    if type.is_float:
        text = f"{np.float32(value)!s}f" if type is F32 else repr(value)
    else:
        suffix = {I32: "", I64: "LL", U64: "ULL"}[type]
        is_least = value == type.limits[0] < 0  # Its magnitude is not a literal of the type.
        text = f"{value + 1}{suffix} - 1" if is_least else f"{value}{suffix}"
    return f"({text})" if text.startswith("-") else text


def _builtin(builtin: Builtin, type: DType) -> str:
    return f"{type_name(type)}({_BUILTINS[builtin.kind]}.{'xyz'[builtin.axis]})"


class _Printer:
    def __init__(self, function: Function, spellings: Mapping[str, str]) -> None:
        self.function = function
        self.spellings = spellings
        self.names: dict[Value | Array, str] = {}
        self.lines: list[str] = []
        self.depth = 0
        self.source_line = 0
        self.check_numbers = {op: number for number, op in enumerate(checks(function))}

        kinds = {op.name for op in function.body.walk()}
        changing = written(function.body)
        visible = [array for array in function.arrays() if array.space is not Space.LOCAL]
        self.written = {array for array in visible if storage(array) in changing}
        self.is_volatile = is_volatile(function)
        self.communicates = self.is_volatile or not kinds.isdisjoint(COLLECTIVES)
        self.groups = {} if self.is_volatile else grouped_adds(function)

    def kernel(self) -> str:
        parameters = ["const Faults faults"] if self.check_numbers else []
        parameters += map(self.parameter, self.function.params)
        arrays = self.function.arrays()
        for array in arrays:
            if array.space is Space.CONSTANT:
                self.constant_data(array)
        with self.definition(f"RF_KERNEL void {KERNEL_NAME}", parameters):
            if any(array.space is Space.SHARED for array in arrays):
                self.write("extern __shared__ __attribute__((aligned(16))) char shared[];")
            for array in arrays:
                self.declare_array(array)
            self.block(self.function.body)
        return "\n".join(self.lines) + "\n"

    def scalar_function(self, name: str) -> str:
        body = self.function.body
        outputs = [f"result{number}" for number in range(len(body.results))]
        parameters = [self.parameter(parameter) for parameter in self.function.params]
        parameters += [
            f"{type_name(x.type)}& {y}" for x, y in zip(body.results, outputs, strict=True)
        ]
        with self.definition(f"RF_INLINE void {name}", parameters):
            self.block(body)
            self.assign(outputs, body.results)
        return "\n".join(self.lines) + "\n"

    # Text

    def write(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.write(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.write("}")

    @contextmanager
    def definition(self, head: str, parameters: list[str]) -> Iterator[None]:
        with self.braces(head + "(" + ",".join(f"\n    {text}" for text in parameters) + ")"):
            yield

    def name(self, item: Value | Array) -> str:
        if isinstance(item, Const):
            return _literal(item)
        if isinstance(item, Builtin):
            return _builtin(item, I64)
        if item not in self.names:
            self.names[item] = f"{'a' if isinstance(item, Array) else 'v'}{len(self.names)}"
        return self.names[item]

    def call(self, function: str, *arguments: str | Value) -> str:
        texts = (x if isinstance(x, str) else self.name(x) for x in arguments)
        return f"{function}({', '.join(texts)})"

    def typed(self, value: Value) -> str:
        return f"{type_name(value.type)} {self.name(value)}"

    def define(self, value: Value, expression: str) -> None:
        # Not `const`: clang tries to evaluate those, in time exponential in a chain's length.
        self.write(f"{self.typed(value)} = {expression};")

    def assign(self, targets: Iterable[str], values: Iterable[Value]) -> None:
        for target, value in zip(targets, values, strict=True):
            self.write(f"{target} = {self.name(value)};")

    # Memory

    def pointer_type(self, array: Array) -> str:
        if array not in self.written:
            return f"const {type_name(array.dtype)}*"
        return f"{'volatile ' if self.is_volatile else ''}{type_name(array.dtype)}*"

    def parameter(self, item: Value | Array) -> str:
        if isinstance(item, Value):
            return f"const {self.typed(item)}"
        # `restrict` would also promise that no other thread changes it during a barrier.
        is_shared = item.aliased or (item in self.written and self.communicates)
        restrict = "" if is_shared else " __restrict__"
        return f"{self.pointer_type(item)}{restrict} {self.name(item)}"

    def constant_data(self, array: Array) -> None:
        """The elements go as bits, which spell every type, and NaN too."""
        assert array.data is not None
        bits = np.ascontiguousarray(array.data).view(f"u{array.dtype.itemsize}").ravel().tolist()
        self.write(f"static __device__ const u{array.dtype.bits} {self.name(array)}_bits[] = {{")
        for line in textwrap.wrap(", ".join(map(hex, bits or [0])), 96):
            self.write(f"  {line}")
        self.write("};")

    def declare_array(self, array: Array) -> None:
        name, pointer = self.name(array), self.pointer_type(array)
        if array.space is Space.LOCAL:
            (size,) = array.shape
            assert isinstance(size, Const)
            self.write(f"{type_name(array.dtype)} {name}[{max(size.value, 1)}];")
        elif array.space is Space.CONSTANT:
            self.write(f"{pointer} const {name} = ({pointer}){name}_bits;")
        elif array.space is Space.SHARED:
            assert array.offset is not None and array.offset.op is None
            self.write(f"{pointer} const {name} = ({pointer})(shared + {self.name(array.offset)});")

    def element(self, op: Op) -> str:
        return f"{self.name(op.array)}[{self.name(op.operands[0])}]"

    def loaded(self, load: Op, element: str) -> None:
        is_narrow = load.array.dtype is not load.result.type
        self.define(load.result, self.call("rf_widen", element) if is_narrow else element)

    def stored(self, store: Op) -> str:
        dtype, value = store.array.dtype, store.operands[-1]
        narrowed = self.call(f"rf_narrow<{type_name(dtype)}>", value)
        return self.name(value) if dtype is value.type else narrowed

    def whole_vector(self, run: list[Op]) -> None:
        first, length = run[0], len(run)
        if first.name == "load":
            name = f"{self.name(first.result)}_run"
            self.write(f"const auto {name} = rf_load_run<{length}>(&{self.element(first)});")
            for place, load in enumerate(run):
                self.loaded(load, f"{name}.at[{place}]")
        else:
            values = ", ".join(map(self.stored, run))
            self.write(f"rf_store_run<{length}>(&{self.element(first)}, {{{{{values}}}}});")

    def access(self, op: Op) -> None:
        array, element, values = op.array, self.element(op), op.operands[1:]
        if op.name == "load":
            self.loaded(op, element)
        elif op.name == "store":
            self.write(f"{element} = {self.stored(op)};")
        elif group := self.groups.get(op):
            is_aligned = len(group) == 4 or looks_even(group[0].operands[0])
            helper = "rf_add_channels" if is_aligned else "rf_add_pair"
            operands = (x for add in group for x in add.operands)
            self.write(f"{self.call(helper, self.name(array), *operands)};")
        elif op not in self.groups:
            function = "rf_update" if array.space is Space.LOCAL else "rf_atomic"
            cast = f"({type_name(array.dtype)}*)" if self.is_volatile else ""
            address = f"{cast}&{element}"
            self.define(
                op.result, self.call(function, f"rf::{op.attr.title()}()", address, *values)
            )

    # Operations

    def block(self, block: Block) -> None:
        for run in with_vectors(block, lambda _: not self.is_volatile):
            if (line := run[0].position.line) not in (0, self.source_line):
                self.source_line = line
                self.write(f"// line {line}")
            if len(run) > 1:
                self.whole_vector(run)
            else:
                self.operation(*run)

    def operation(self, op: Op) -> None:
        match op.name:
            case name if name in PRIMITIVES:
                self.define(op.result, self.primitive(op))
            case "load" | "store" | "atomic":
                self.access(op)
            case "prefetch":
                self.write(f"rf_prefetch((const void*)&{self.element(op)});")
            case "check":
                self.check(op)
            case "if":
                self.branch(op)
            case "loop":
                self.loop(op)
            case "print":
                self.printf(op)
            case "fence" if op.attr == Hint.SYSTEM:
                self.write("rf_system_fence();")
            case name if op.results:
                assert name != "shuffle" or op.attr == "index"
                self.define(op.result, self.call(f"rf_{name}", *op.operands))
            case name:
                self.write(f"rf_{name}();")

    def primitive(self, op: Op) -> str:
        spelling = self.spellings.get(op.name) or PRIMITIVES[op.name].spelling
        assert spelling is not None, f"lowering should have expanded {op.name}"
        operands, type = [self.name(x) for x in op.operands], op.result.type
        if op.name == "select":
            return "{} ? {} : {}".format(*operands)
        if op.name == "cast" and type is I32 and isinstance(op.operands[0], Builtin):
            return _builtin(op.operands[0], I32)
        if op.name in CONVERSIONS:
            return self.call(f"{spelling}<{type_name(type)}>", *operands)
        if op.name in _WRAPPING and type in (I32, I64) and not op.attr:
            return self.call(f"rf_{op.name}", *operands)
        if op.name == "rsqrt" and op.attr:
            return self.call("rf_rsqrt_of_normal", *operands)
        if not spelling.isidentifier():
            return f" {spelling} ".join(operands) if len(operands) == 2 else spelling + operands[0]
        is_single = type is F32 and not spelling.startswith("rf_")
        return self.call(f"{spelling}f" if is_single else spelling, *operands)

    def check(self, op: Op) -> None:
        value, condition, *details = op.operands
        report = self.call("rf_fail", "faults", str(self.check_numbers[op]), *details)
        self.write(f"if (RF_UNLIKELY(!{self.name(condition)})) return {report};")
        self.names[op.result] = self.name(value)

    def branch(self, op: Op) -> None:
        for result in op.results:
            self.write(f"{self.typed(result)};")
        for head, block in zip((self.call("if ", *op.operands), "else"), op.blocks, strict=True):
            if head != "else" or block.ops or block.results:
                with self.braces(head):
                    self.block(block)
                    self.assign(map(self.name, op.results), block.results)

    def loop(self, op: Op) -> None:
        (count, *initial), (body,) = op.operands, op.blocks
        (iteration, *carried), (go_on, *following) = body.params, body.results
        for result, value in zip(op.results, initial, strict=True):
            self.write(f"{self.typed(result)} = {self.name(value)};")
        counter = self.name(iteration)
        test = "" if count == FOREVER else f"{counter} < {self.name(count)}"
        if op.attr == Hint.STREAMING:
            self.write(f"#pragma unroll {_STREAM_UNROLL}")
        with self.braces(f"for ({self.typed(iteration)} = 0; {test}; ++{counter})"):
            if count == FOREVER and self.check_numbers and self.communicates:
                self.write(f"if (rf_abandoned(faults, {counter})) return;")
            for value, result in zip(carried, op.results, strict=True):
                self.define(value, self.name(result))
            self.block(body)
            self.assign(map(self.name, op.results), following)
            if go_on != TRUE:
                self.write(f"if (!{self.name(go_on)}) break;")

    def printf(self, op: Op) -> None:
        values = iter(op.operands)
        template = ""
        arguments: list[str] = []
        for piece in (*op.attr, "\n"):
            if piece is not None:
                text = piece.replace("%", "%%").replace("\0", "").encode(errors="replace")
                template += "".join(f"\\{byte:03o}" for byte in text)
                continue
            if len(arguments) == _MOST_PRINTF_VALUES:
                self.write(self.call("printf", f'"{template}"', *arguments) + ";")
                template, arguments = "", []
            value = next(values)
            template += _PRINTF_FORMATS[value.type]
            name = self.name(value)
            arguments.append(f'{name} ? "True" : "False"' if value.type is BOOL else name)
        self.write(self.call("printf", f'"{template}"', *arguments) + ";")
