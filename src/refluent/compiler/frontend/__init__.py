"""Python to IR. `translate` is the way in.

`frame`, `statements` and `expressions` walk the syntax, and `scope` and `joins` carry variables
across control flow. What an expression stands for is one of the `items`: `numbers`, `arithmetic`,
`views`, `small` and `sequences` operate on them, `methods` finds the user's own operators, and
`intrinsics` holds the functions that kernels can call.
"""

from refluent.compiler.frontend.bindings import Bindings
from refluent.compiler.frontend.function import DeviceFunction
from refluent.compiler.frontend.host import ArrayCaptured
from refluent.compiler.frontend.items import Complex, Static, rebuild
from refluent.compiler.frontend.numbers import element
from refluent.compiler.frontend.objects import as_dtype, contents, has_own_operators, sequence_class
from refluent.compiler.frontend.sizes import SizesNeeded
from refluent.compiler.frontend.translation import Argument, ComplexPairs, Flipped, Weak, translate

__all__ = [
    "Argument",
    "ArrayCaptured",
    "Bindings",
    "Complex",
    "ComplexPairs",
    "DeviceFunction",
    "Flipped",
    "SizesNeeded",
    "Static",
    "Weak",
    "as_dtype",
    "contents",
    "element",
    "has_own_operators",
    "rebuild",
    "sequence_class",
    "translate",
]
