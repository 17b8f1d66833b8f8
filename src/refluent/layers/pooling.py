"""Maximum and mean pooling over any number of spatial axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refluent.layers.checks import can_inspect, shape_error, signature
from refluent.layers.geometry import Padding, PerAxis, SlidingWindow, Windowed, pad

_MAX_POOL = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
# PyTorch's three-dimensional mean has no half precision on the CPU, and refuses small inputs.
_MEAN_POOL = {1: F.avg_pool1d, 2: F.avg_pool2d}


class _Pool(Windowed):
    def __init__(
        self,
        kernel_size: Sequence[int],
        stride: PerAxis | None,
        padding: Padding,
        dilation: PerAxis,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        stride = kernel_size if stride is None else stride
        geometry = SlidingWindow.parse(name, kernel_size, stride, dilation, padding)
        if any(
            max(pair) >= span for pair, span in zip(geometry.padding, geometry.span, strict=True)
        ):
            raise ValueError(
                f"{name} expected padding smaller than its window, {geometry.span}, so that no "
                f"window holds padding alone; got {padding!r}."
            )
        self._set_geometry(geometry)
        self._span = geometry.span
        self._smallest_input = geometry.smallest_input
        # PyTorch pads without a copy, but only equally and by at most half the kernel.
        axes = zip(self.padding, self.kernel_size, strict=True)
        free = all(before == after <= size // 2 for (before, after), size in axes)
        self._free_padding = tuple(before for before, _ in self.padding) if free else None

    def _check_input(self, x: Tensor) -> None:
        if not can_inspect(self, x):
            return
        rank = len(self.kernel_size)
        if x.ndim not in (rank + 1, rank + 2):
            raise shape_error(self, f"an input of shape (N, C) or (C,) and {rank} more axes", x)
        for axis, n in enumerate(x.shape[-rank:]):
            if n < self._smallest_input[axis]:
                raise shape_error(self, f"spatial sizes of at least {self._smallest_input}", x)

    def _windows(self, padded: Tensor, axis: int) -> Tensor:
        """A view in which a new last axis runs over each window along one spatial axis."""
        windows = padded.unfold(axis - len(self.kernel_size), self._span[axis], self.stride[axis])
        return windows[..., :: self.dilation[axis]]

    def extra_repr(self) -> str:
        return ", ".join([str(self.kernel_size), *self.geometry.spell_options(self.kernel_size)])


class MaxPool(_Pool):
    """The maximum of each window of `(N, C, *sizes)`. Padding never wins.

    `kernel_size` has one entry for each spatial axis, `stride` defaults to it, and `padding` takes
    the forms that `Conv` takes.

    >>> MaxPool((2,), padding="same")(torch.tensor([[-1.0, -3.0, -2.0]]))
    tensor([[-1., -2.]])
    """

    def __init__(
        self,
        kernel_size: Sequence[int],
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        rank = len(self.kernel_size)
        integers = isinstance(x, Tensor) and not x.is_floating_point()
        pool = None if integers else _MAX_POOL.get(rank)
        if pool and self._free_padding and not self._may_step_over(x):
            return pool(x, self.kernel_size, self.stride, self._free_padding, self.dilation)
        x = pad(x, self.padding, value=_lowest_integer(x.dtype) if integers else -math.inf)
        if pool:
            return pool(x, self.kernel_size, self.stride, 0, self.dilation)
        for axis in range(rank):
            x = self._windows(x, axis).max(-1).values
        return x

    def _may_step_over(self, x: Tensor) -> bool:
        """Whether a dilated window may hold padding alone.

        With its own padding, PyTorch writes that window's gradient outside the channel.
        """
        if max(self.dilation) == 1:
            return False
        if not can_inspect(self, x):
            return True
        sizes = x.shape[-len(self.dilation) :]
        return any(n < dilation for n, dilation in zip(sizes, self.dilation, strict=True))


class MeanPool(_Pool):
    """The mean of each window of `(N, C, *sizes)`, with the geometry of `MaxPool`.

    Padding counts as zeros, unless `count_include_pad=False` leaves it out of the mean.

    >>> MeanPool((2,), padding="same")(torch.tensor([[1.0, 3.0, 5.0]]))
    tensor([[0.5000, 4.0000]])
    """

    def __init__(
        self,
        kernel_size: Sequence[int],
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation=1)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        _refuse_integers(self, x)
        if self.count_include_pad:
            return self._mean(x)
        inside = x.new_ones(1, *x.shape[-len(self.kernel_size) :])
        return self._mean(x) / self._mean(inside)

    def _mean(self, x: Tensor) -> Tensor:
        rank = len(self.kernel_size)
        pool = _MEAN_POOL.get(rank)
        if pool and self._free_padding:
            return pool(x, self.kernel_size, self.stride, self._free_padding)
        x = pad(x, self.padding)
        if pool:
            return pool(x, self.kernel_size, self.stride)
        if rank == 3 and x.dtype in (torch.float32, torch.float64):
            return F.avg_pool3d(x, self.kernel_size, self.stride)
        for axis in range(rank):
            x = self._windows(x, axis).mean(-1)
        return x

    def extra_repr(self) -> str:
        return super().extra_repr() + (
            "" if self.count_include_pad else ", count_include_pad=False"
        )


class GlobalMaxPool(nn.Module):
    """The maximum over all spatial axes, from `(N, C, *sizes)` to `(N, C, 1, ...)`.

    >>> GlobalMaxPool()(torch.randn(8, 3, 5, 7)).shape
    torch.Size([8, 3, 1, 1])
    """

    def forward(self, x: Tensor) -> Tensor:
        return x.amax(_spatial_axes(self, x), keepdim=True)


class GlobalMeanPool(nn.Module):
    """The mean over all spatial axes, from `(N, C, *sizes)` to `(N, C, 1, ...)`.

    >>> GlobalMeanPool()(torch.randn(8, 3, 5)).shape
    torch.Size([8, 3, 1])
    """

    def forward(self, x: Tensor) -> Tensor:
        _refuse_integers(self, x)
        return x.mean(_spatial_axes(self, x), keepdim=True)


def _lowest_integer(dtype: torch.dtype) -> int:
    return 0 if dtype == torch.bool else torch.iinfo(dtype).min


def _refuse_integers(layer: nn.Module, x: Tensor) -> None:
    if isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex()):
        raise TypeError(
            f"{signature(layer)} cannot hold a mean in {x.dtype}. Convert the input with x.float()."
        )


def _spatial_axes(layer: nn.Module, x: Tensor) -> list[int]:
    if can_inspect(layer, x) and x.ndim < 3:
        raise shape_error(layer, "an input of shape (N, C) and at least one more axis", x)
    return list(range(2, x.ndim))
