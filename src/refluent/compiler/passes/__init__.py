"""Passes from IR to IR. `optimise` keeps a function's form, and `lower` readies it for a back end."""

from refluent.compiler.passes.lowering import lower, lower_scalar
from refluent.compiler.passes.pipeline import optimise

__all__ = ["lower", "lower_scalar", "optimise"]
