"""Takes `YIELD` out of machine code that has no need of it, because ptxas can forget it is there.

ptxas puts a `YIELD` in a loop that has an atomic, in case it is waiting for another lane. Lanes
that have left the loop may then run on ahead. Yet ptxas may compile what follows as if the warp had
come together again. A barrier then lets some lanes through early, and they overwrite registers that
the whole warp shares. NVRTC 12.6 to 13.5 make such code, up to Hopper.

Without the instruction a warp always comes together, so what ptxas supposed is true.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

import numpy as np

_AFFECTED = re.compile(r"sm_[789]\d[a-z]?")
# An instruction is two 64-bit words. The first starts with the opcode.
_OPCODE, YIELD, _NOP = 0xFFF, 0x946, 0x918
_CONDITION = 0xF << 23  # In the second word. A NOP has none.
_HOLDS_CODE = 4  # The flag of an ELF section.


def without_yields(binary: bytes, architecture: str) -> bytes:
    """A NOP takes the place of each, so that nothing moves. PTX is left as it is."""
    if not (_AFFECTED.fullmatch(architecture) and binary.startswith(b"\x7fELF")):
        return binary
    edited = bytearray(binary)
    for code in instructions(edited):
        found = code[:, 0] & _OPCODE == YIELD
        code[found, 0] ^= np.uint64(YIELD ^ _NOP)
        code[found, 1] &= ~np.uint64(_CONDITION)
    return bytes(edited)


def instructions(binary: bytes | bytearray) -> Iterator[np.ndarray]:
    """A view of each function's code, with a row for each instruction."""
    first, size, count = struct.unpack_from("<Q10xHH", binary, 0x28)
    for header in range(first, first + size * count, size):
        flags, start, length = struct.unpack_from("<8xQ8xQQ", binary, header)
        if flags & _HOLDS_CODE:
            yield np.frombuffer(binary, "<u8", length // 8, start).reshape(-1, 2)
