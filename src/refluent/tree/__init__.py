"""Nests of modules, containers and optimisers: mapping over them, moving them and casting them."""

from refluent.tree.mapping import fmap
from refluent.tree.transfers import bf16, cpu, f16, f32, f64, gpu, to

__all__ = ["bf16", "cpu", "f16", "f32", "f64", "fmap", "gpu", "to"]
