"""Passes from IR to IR. `optimise` saves work, and `lower` readies a kernel for a back end."""

from refluent.compiler.passes.lowering import lower, lower_scalar
from refluent.compiler.passes.pipeline import optimise

__all__ = ["lower", "lower_scalar", "optimise"]
