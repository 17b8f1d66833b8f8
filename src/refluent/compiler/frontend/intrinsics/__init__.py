"""The functions and values that kernels can use, by qualified name. Each module adds its own."""

from refluent.compiler.frontend.intrinsics import (  # noqa: F401
    arrays,
    bits,
    classes,
    collectives,
    libdevice,
    linear_algebra,
    mathematics,
    memory,
    python,
    quaternions,
    random,
    routines,
    spectral,
    statistics,
    threads,
    xoroshiro,
)
from refluent.compiler.frontend.intrinsics.registry import (
    FUNCTIONS,
    VALUES,
    Intrinsic,
    Routine,
    is_elementwise,
    is_intrinsic,
    substitute,
)

__all__ = [
    "FUNCTIONS",
    "VALUES",
    "Intrinsic",
    "Routine",
    "is_elementwise",
    "is_intrinsic",
    "substitute",
]
