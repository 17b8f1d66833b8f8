"""The shape of a model's result, found without computing it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from refluent.tree import fmap, to
from refluent.tree.nest import Nest


def outputsize(model: Callable[..., Any], *inputs: Sequence[int] | Tensor) -> Any:
    """The shape of `model(*inputs)`, or a nest of shapes if the result is a nest.

    Each input is a shape, batch axis included, or a tensor that lends its shape and dtype (which
    is the way to give indices). A copy of the model runs on the meta device in evaluation mode.

    >>> outputsize(Chain(Conv(3, 8, (3, 3)), MaxPool((2, 2))), (16, 3, 32, 32))
    torch.Size([16, 8, 15, 15])
    """
    shadow = to(model, "meta")
    nest = Nest(shadow)
    for module in nest.instances(nn.Module):
        module.eval()
    dtypes = [tensor.dtype for tensor in nest.tensors() if tensor.is_floating_point()]
    # In a half-precision model, only the normalisation layers are wider than the input.
    dtype = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())
    with torch.no_grad(), torch.device("meta"):
        stand_ins = [_stand_in(x, dtype) for x in inputs]
        try:
            result = shadow(*stand_ins)
        except RuntimeError as error:
            error.add_note(
                "outputsize runs the model on floating-point tensors that have no values. For "
                "indices, pass a tensor in place of the shape"
            )
            raise
    return fmap(lambda tensor: tensor.shape, result)


def _stand_in(x: Sequence[int] | Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Tensor):
        return x.to("meta")
    if not isinstance(x, Sequence):
        raise TypeError(
            f"outputsize expected each input as a shape such as (1, 3, 32, 32), got {x!r}."
        )
    return torch.empty(tuple(x), dtype=dtype)
