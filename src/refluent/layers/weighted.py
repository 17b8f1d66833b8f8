"""What layers of the form `activation(weights applied to x + bias)` have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from refluent.layers.checks import check_callable, signature
from refluent.layers.printing import spelling

Activation = Callable[[Tensor], Tensor] | None
Initializer = Callable[[Tensor], Any]
Device = torch.device | str | int | None


class Weighted(nn.Module):
    """Owns a weight, an optional bias and an optional activation."""

    weight_name = "weight"
    bias: nn.Parameter | None

    def __init__(
        self,
        weight_shape: tuple[int, ...],
        bias_shape: tuple[int, ...] | None,
        activation: Activation,
        init: Initializer,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if activation is not None:
            check_callable(name, "activation", activation)
        check_callable(name, "init", init)

        def parameter(shape: tuple[int, ...]) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.register_parameter(self.weight_name, parameter(weight_shape))
        self.register_parameter("bias", None if bias_shape is None else parameter(bias_shape))
        self.activation = activation
        self.init = init
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weight afresh with `init`, and zeroes the bias."""
        weight = getattr(self, self.weight_name)
        values = self.init(weight)
        if values is not None and values is not weight:
            if not isinstance(values, Tensor) or values.shape != weight.shape:
                raise ValueError(
                    f"{type(self).__name__} expected init to fill the tensor that it is given, or "
                    f"to return one of shape {tuple(weight.shape)}; it returned "
                    f"{tuple(values.shape) if isinstance(values, Tensor) else type(values)}."
                )
            weight.copy_(values)
        if self.bias is not None:
            self.bias.zero_()

    def activate(self, y: Tensor) -> Tensor:
        return y if self.activation is None else self.activation(y)

    def spell_arguments(self, sizes: list[str], options: list[str]) -> str:
        """The constructor's arguments, with the activation and `bias=False` in their places."""
        activation = [] if self.activation is None else [spelling(self.activation)]
        bias = ["bias=False"] if self.bias is None else []
        return ", ".join(sizes + activation + options + bias)

    def __repr__(self) -> str:
        # An activation that is a module would otherwise be listed a second time, as a child.
        return signature(self)
