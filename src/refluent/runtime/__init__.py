"""Makes a call that is like an earlier one cost the host almost nothing.

The code that launches a kernel or runs a layer is written once, for any arguments. `Recorder`
watches it run, and keeps what it did as data: a `Record` of guards, allocations, PyTorch's
operations and launches. `codegen` turns that into a straight-line function for later calls.

PyTorch's operations are seen by themselves. The recorded code must report everything else:

- work outside PyTorch, with `call`, which takes tensors, each `address` and each `variable`;
- a setting that it consults, with `assume`, and a number that it decides on, with `fix`;
- that it depends on something else, such as a tensor's values, with `decline`.

Outside a recording, these only do the work.
"""

from refluent.runtime.recorder import (
    address,
    assume,
    call,
    decline,
    fix,
    is_capturing,
    is_recording,
    paused,
    variable,
)

__all__ = [
    "address",
    "assume",
    "call",
    "decline",
    "fix",
    "is_capturing",
    "is_recording",
    "paused",
    "variable",
]
