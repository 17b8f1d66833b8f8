"""Batch normalisation for inputs of any rank."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from refluent._torch_private import (
    AnyRankBatchNorm,
    jit_trace,
    module_tables,
    vendor_library_enabled,
)
from refluent.layers.checks import (
    can_inspect,
    check_placement,
    explain_failure,
    integer,
    shape_error,
)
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
        if not (eps >= 0 and (momentum is None or 0 <= momentum <= 1)):
            raise ValueError(
                "BatchNorm expected eps of at least 0, and momentum from 0 to 1 or None; got "
                f"eps={eps} and momentum={momentum}."
            )
        features = integer("BatchNorm", "num_features", num_features)
        super().__init__(features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if type(x) is Tensor and not is_dynamo_compiling():
            try:
                if (y := self._usual_case(x)) is not None:
                    return y
            except RuntimeError:
                explain_failure(self._check_input, x)
                raise
        if can_inspect(self, x):
            self._check_input(x)
            if x.ndim > 5:  # Vendor libraries stop at three spatial axes.
                return super().forward(x.flatten(2)).reshape(x.shape)
        return super().forward(x)

    def _usual_case(self, x: Tensor) -> Tensor | None:
        """The result for the default options, spared the base class's lookups. Otherwise None."""
        parameters, buffers, _ = module_tables(self)
        try:
            weight, bias = parameters["weight"], parameters["bias"]
            mean, variance = buffers["running_mean"], buffers["running_var"]
            count = buffers["num_batches_tracked"]
        except KeyError:  # A parametrisation or a wrapper has taken one over.
            return None
        training, momentum, eps = self.training, self.momentum, self.eps
        if mean is None or count is None or not (momentum and eps and self.track_running_stats):
            return None
        if not (1 < x.ndim < 6 and x.device == mean.device):
            return None
        if jit_trace() or x.numel() <= self.num_features:
            return None
        y = torch.batch_norm(
            x, weight, bias, mean, variance, training, momentum, eps, vendor_library_enabled()
        )
        if training:
            count.add_(1)
        return y

    def _check_input(self, x: Tensor) -> None:
        if x.ndim < 2 or x.shape[1] != self.num_features:
            lacks_batch = x.ndim and x.shape[0] == self.num_features
            remedy = "If it has no batch axis, add one." if lacks_batch else ""
            raise shape_error(self, f"an input of shape (N, {self.num_features}, ...)", x, remedy)
        if self.training and x.numel() == self.num_features:
            remedy = "If an epoch's last batch is this small, give the loader drop_last=True."
            expected = "more than one value a channel until eval() is called"
            raise shape_error(self, expected, x, remedy)
        stored = self.running_mean if self.weight is None else self.weight
        if stored is not None:
            check_placement(self, x, stored, takes_halves=True)

    def extra_repr(self) -> str:
        defaults = {"eps": 1e-5, "momentum": 0.1, "affine": True, "track_running_stats": True}
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        options = [f"{name}={getattr(self, name)}" for name in changed]
        return ", ".join([str(self.num_features), *options])
