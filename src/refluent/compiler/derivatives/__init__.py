"""Derivatives, from IR to IR: so every back end has them, and they compose."""

from refluent.compiler.derivatives.family import Derived, Family, Kind, Role
from refluent.compiler.derivatives.reverse import pullback

__all__ = ["Derived", "Family", "Kind", "Role", "pullback"]
