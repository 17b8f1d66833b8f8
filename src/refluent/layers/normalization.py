"""Batch normalisation for inputs of any rank."""

import torch
from torch import Tensor

from refluent._torch_private import AnyRankBatchNorm
from refluent.layers.checks import can_inspect, check_placement, integer, shape_error
from refluent.layers.weighted import Device


class BatchNorm(AnyRankBatchNorm):
    """Normalises each channel of `(N, num_features, ...)` over all the other axes.

    It is `torch.nn.BatchNormNd` for any N: the same options, `state_dict` and results.

    >>> BatchNorm(3)(torch.randn(8, 3, 2, 2, 2, 2)).shape
    torch.Size([8, 3, 2, 2, 2, 2])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # `SyncBatchNorm.convert_sync_batchnorm` would drop an activation without a word.
        if callable(eps):
            raise TypeError(
                "BatchNorm takes no activation. Put it next in the Chain: "
                f"Chain(BatchNorm({num_features}), torch.relu)."
            )
        features = integer("BatchNorm", "num_features", num_features)
        super().__init__(features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if can_inspect(self, x):
            if x.ndim < 2 or x.shape[1] != self.num_features:
                raise shape_error(self, f"an input of shape (N, {self.num_features}, ...)", x)
            if self.training and x.numel() == self.num_features:
                raise shape_error(self, "more than one value a channel until eval() is called", x)
            stored = self.running_mean if self.weight is None else self.weight
            if stored is not None:
                check_placement(self, x, stored, takes_halves=True)
            if x.ndim > 5:  # Vendor libraries stop at three spatial axes.
                return super().forward(x.flatten(2)).reshape(x.shape)
        return super().forward(x)

    def extra_repr(self) -> str:
        defaults = {"eps": 1e-5, "momentum": 0.1, "affine": True, "track_running_stats": True}
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        options = [f"{name}={getattr(self, name)}" for name in changed]
        return ", ".join([str(self.num_features), *options])
