"""Write the forward pass; get it differentiated, fused and fast inside PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from refluent import _operators  # noqa: F401
from refluent.compiler.errors import (
    CompileError,
    DerivativeError,
    LaunchError,
    RaceError,
    RefluentError,
    ToolchainError,
)
from refluent.gradients import gradient, jacobian, value_and_gradient
from refluent.layers import (
    BatchNorm,
    Chain,
    Conv,
    ConvTranspose,
    CrossCor,
    Dense,
    GlobalMaxPool,
    GlobalMeanPool,
    Maxout,
    MaxPool,
    MeanPool,
    Parallel,
    Scale,
    SkipConnection,
    last_state,
    outputs,
    outputsize,
)
from refluent.losses import binary_focal_loss, contrastive_loss, dice_loss, focal_loss, tversky_loss
from refluent.saving import LoadError, load, save
from refluent.training import (
    EarlyStopping,
    History,
    NonFiniteError,
    Run,
    every_epoch,
    throttle,
    train,
)
from refluent.tree import bf16, cpu, f16, f32, f64, fmap, gpu, to

if TYPE_CHECKING:
    from refluent import simt
    from refluent.recurrent import (
        GRU,
        LSTM,
        RNN,
        Bidirectional,
        FusionError,
        FusionWarning,
        Recurrence,
        RecurrenceError,
        restore_recurrent,
        swap_recurrent,
    )

__version__ = "0.2.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Bidirectional",
    "Chain",
    "CompileError",
    "Conv",
    "ConvTranspose",
    "CrossCor",
    "Dense",
    "DerivativeError",
    "EarlyStopping",
    "FusionError",
    "FusionWarning",
    "GlobalMaxPool",
    "GlobalMeanPool",
    "History",
    "LaunchError",
    "LoadError",
    "MaxPool",
    "Maxout",
    "MeanPool",
    "NonFiniteError",
    "Parallel",
    "RaceError",
    "Recurrence",
    "RecurrenceError",
    "RefluentError",
    "Run",
    "Scale",
    "SkipConnection",
    "ToolchainError",
    "bf16",
    "binary_focal_loss",
    "contrastive_loss",
    "cpu",
    "dice_loss",
    "every_epoch",
    "f16",
    "f32",
    "f64",
    "fmap",
    "focal_loss",
    "gpu",
    "gradient",
    "jacobian",
    "last_state",
    "load",
    "outputs",
    "outputsize",
    "restore_recurrent",
    "save",
    "simt",
    "swap_recurrent",
    "throttle",
    "to",
    "train",
    "tversky_loss",
    "value_and_gradient",
]


def __getattr__(name: str) -> Any:
    """Kernels and recurrence bring the compiler with them, so they load when first used."""
    if name not in __all__:
        raise AttributeError(f"module 'refluent' has no attribute {name!r}")
    if name == "simt":
        return import_module("refluent.simt")
    return globals().setdefault(name, getattr(import_module("refluent.recurrent"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
