"""Python to IR. `translate` is the way in.

`frame`, `statements` and `expressions` walk the syntax, and `scope` and `joins` carry variables
across control flow. What an expression stands for is one of the `items`: `numbers`, `arithmetic`,
`views` and `sequences` operate on them, and `intrinsics` holds the functions that kernels can call.
"""

from refluent.compiler.frontend.bindings import Bindings
from refluent.compiler.frontend.function import DeviceFunction
from refluent.compiler.frontend.items import Complex, Static
from refluent.compiler.frontend.objects import as_dtype
from refluent.compiler.frontend.translation import Argument, Weak, translate

__all__ = [
    "Argument",
    "Bindings",
    "Complex",
    "DeviceFunction",
    "Static",
    "Weak",
    "as_dtype",
    "translate",
]
