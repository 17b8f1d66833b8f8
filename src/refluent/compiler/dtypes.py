"""The types that arrays store and that values have."""

from __future__ import annotations

import string
from enum import Enum


class DType(Enum):
    """Arrays store any of these. Values are only `BOOL`, `I32`, `I64`, `U64`, `F32` or `F64`.

    The front end never makes an `I32` value; the compiler narrows to it where nothing can tell.
    Each member's value is its name in NumPy and PyTorch.
    """

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    __hash__ = object.__hash__  # Enum's own is written in Python, and types key every table.

    def __init__(self, name: str) -> None:
        self.is_float = "float" in name
        self.is_integer = "int" in name
        self.is_unsigned = name.startswith("u")
        self.bits = 8 if name == "bool" else int(name.lstrip(string.ascii_lowercase))
        self.itemsize = self.bits // 8

    @property
    def computed(self) -> DType:
        """The type of a value loaded from an array of this type."""
        if self.is_float:
            return F64 if self is F64 else F32
        return self if self in (BOOL, U64) else I64

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.is_unsigned:
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def __repr__(self) -> str:
        return self.name.lower()


BOOL, I32, I64, U64, F32, F64 = DType.BOOL, DType.I32, DType.I64, DType.U64, DType.F32, DType.F64
VALUE_TYPES = (BOOL, I32, I64, U64, F32, F64)
