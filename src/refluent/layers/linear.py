"""Affine layers on the last axes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refluent.layers.checks import check_placement, integer, shape_error
from refluent.layers.weighted import Activation, Device, Initializer, Weighted


class Dense(Weighted):
    """`activation(x @ weight.T + bias)`, from `(..., in_features)` to `(..., out_features)`.

    Its `state_dict` is `torch.nn.Linear`'s. `init` fills the weight; the bias starts at zero.

    >>> Dense(4, 2, torch.relu)(torch.ones(5, 4)).shape
    torch.Size([5, 2])
    """

    weight: nn.Parameter
    _checks_first = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = None,
        *,
        bias: bool = True,
        init: Initializer = nn.init.xavier_uniform_,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        inputs = integer("Dense", "in_features", in_features)
        outputs = integer("Dense", "out_features", out_features)
        bias_shape = (outputs,) if bias else None
        super().__init__((outputs, inputs), bias_shape, activation, init, device, dtype)
        self.in_features = inputs
        self.out_features = outputs

    def _check_input(self, x: Tensor, weight: Tensor) -> None:
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            remedy = "rf.outputsize finds the width that earlier layers give."
            if x.shape[1:].numel() == self.in_features:
                remedy = "Put torch.nn.Flatten() before it."
            raise shape_error(self, f"an input of shape (..., {self.in_features})", x, remedy)
        check_placement(self, x, weight)

    def _transform(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def extra_repr(self) -> str:
        return self.spell_arguments([str(self.in_features), str(self.out_features)], [])


class Scale(Weighted):
    """`activation(x * weight + bias)`, elementwise, with a weight of `shape` that starts at one.

    The weight lines up with the input's last axes, and is repeated along those where its size is 1:
    `Scale((C, 1, 1))` scales the channels of `(N, C, H, W)`.

    >>> Scale(3)(torch.ones(5, 3)).shape
    torch.Size([5, 3])
    """

    weight: nn.Parameter

    def __init__(
        self,
        shape: int | Sequence[int],
        activation: Activation = None,
        *,
        bias: bool = True,
        init: Initializer = nn.init.ones_,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = shape if isinstance(shape, Sequence) else [shape]
        shape = tuple(integer("Scale", "shape", size) for size in sizes)
        super().__init__(shape, shape if bias else None, activation, init, device, dtype)
        self.shape = shape

    def _check_input(self, x: Tensor, weight: Tensor) -> None:
        sizes = zip(reversed(self.shape), reversed(x.shape), strict=False)
        if x.ndim < len(self.shape) or any(own not in (1, given) for own, given in sizes):
            raise shape_error(self, f"an input whose last axes match {self.shape}", x)
        check_placement(self, x, weight)

    def _transform(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return x * weight if bias is None else x * weight + bias

    def extra_repr(self) -> str:
        return self.spell_arguments(
            [str(self.shape[0] if len(self.shape) == 1 else self.shape)], []
        )
