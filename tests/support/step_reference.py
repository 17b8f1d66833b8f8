"""The meaning of a step program, in plain float64 PyTorch: the reference for every schedule."""

import torch

from refluent.compiler.ir import Const
from refluent.compiler.passes.flatten import lower_scalar
from refluent.recurrent.program import Map, Product, Read, RowReduce, Sequence, Write

# The primitives that PyTorch has under another name. It has most others under the same.
_IN_PYTORCH = {
    "approx_div": torch.div,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "select": torch.where,
    "rint": torch.round,
    "fma": lambda a, b, c: a * b + c,
    "round_f16": lambda x: x.half().double(),
    "round_bf16": lambda x: x.bfloat16().double(),
}


def run_reference(program, tensors, steps, batch):
    """Do what a schedule's runner does, writing into `tensors`."""
    device = tensors[0].device

    def view(segment, vector, t=None):
        tensor = tensors[segment.tensor]
        if isinstance(program.tensors[segment.tensor], Sequence):
            tensor = tensor[t]
        return tensor.narrow(-1, segment.offset, vector.width)

    def initial(state):
        if state.initial is None:
            return torch.zeros(batch, state.value.width, dtype=torch.float64, device=device)
        return view(state.initial, state.value).double()

    functions = [operation.function for operation in program.body if isinstance(operation, Map)]
    scalar = {function: lower_scalar(function) for function in functions}
    carried = {state.value: initial(state) for state in program.states}
    for t in reversed(range(steps)) if program.reverse else range(steps):
        values = dict(carried)
        for operation in program.body:
            operands = [values[vector] for vector in operation.operands]
            match operation:
                case Read(result, source):
                    results = [view(source, result, t).double()]
                case Write(operand, target):
                    view(target, operand, t).copy_(operands[0])
                    results = []
                case Product():
                    results = _product(operation, operands, tensors[operation.weight].double())
                case Map(function=function):
                    results = _evaluate(scalar[function], operands, device)
                case RowReduce(kind="sum"):
                    results = [operands[0].sum(1, keepdim=True)]
                case RowReduce(kind="max"):
                    results = [operands[0].amax(1, keepdim=True)]
            for vector, result in zip(operation.results, results, strict=True):
                values[vector] = result.expand(batch, vector.width)
        carried = {state.value: values[state.next] for state in program.states}
    for state in program.states:
        if state.final is not None:
            view(state.final, state.value).copy_(carried[state.value])


def _product(product, operands, weight):
    joined = torch.cat([operand.unflatten(1, (product.blocks, -1)) for operand in operands], 2)
    outputs = torch.einsum("bni,noi->bno", joined, weight)
    widths = [result.width // product.blocks for result in product.results]
    return [part.flatten(1) for part in outputs.split(widths, 2)]


def _evaluate(function, operands, device):
    """A scalar function without branches or loops, applied to whole tensors."""
    values = dict(zip(function.params, operands, strict=True))

    def dtype_of(value):
        return torch.float64 if value.type.is_float else getattr(torch, value.type.value)

    def tensor(value):
        if isinstance(value, Const) and value not in values:
            values[value] = torch.full((), value.value, dtype=dtype_of(value), device=device)
        return values[value]

    for op in function.body.ops:
        arguments = [tensor(operand) for operand in op.operands]
        if op.name == "cast":
            values[op.result] = arguments[0].to(dtype_of(op.result))
        else:
            values[op.result] = (_IN_PYTORCH.get(op.name) or getattr(torch, op.name))(*arguments)
    return [tensor(result) for result in function.body.results]
