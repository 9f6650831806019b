"""Element types, under torch's names."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, slots=True)
class DType:
    """An element type. Those that NumPy lacks travel as unsigned integers with the same bits."""

    name: str
    # The NumPy dtype of a tensor's chunks.
    storage: np.dtype[Any]
    kind: Literal["float", "int", "bool", "complex"]
    # The name in a safetensors header, or None if that format lacks the type.
    safetensors: str | None

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def is_floating(self) -> bool:
        return self.kind == "float"

    @property
    def is_native(self) -> bool:
        """Whether chunks hold the values themselves, and not just their bits."""
        return self.storage.name == self.name

    def __str__(self) -> str:
        return self.name


DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        DType("float64", np.dtype("<f8"), "float", "F64"),
        DType("float32", np.dtype("<f4"), "float", "F32"),
        DType("float16", np.dtype("<f2"), "float", "F16"),
        DType("bfloat16", np.dtype("<u2"), "float", "BF16"),
        DType("float8_e4m3fn", np.dtype("u1"), "float", "F8_E4M3"),
        DType("float8_e5m2", np.dtype("u1"), "float", "F8_E5M2"),
        DType("float8_e4m3fnuz", np.dtype("u1"), "float", "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", np.dtype("u1"), "float", "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", np.dtype("u1"), "float", "F8_E8M0"),
        DType("int64", np.dtype("<i8"), "int", "I64"),
        DType("int32", np.dtype("<i4"), "int", "I32"),
        DType("int16", np.dtype("<i2"), "int", "I16"),
        DType("int8", np.dtype("i1"), "int", "I8"),
        DType("uint64", np.dtype("<u8"), "int", "U64"),
        DType("uint32", np.dtype("<u4"), "int", "U32"),
        DType("uint16", np.dtype("<u2"), "int", "U16"),
        DType("uint8", np.dtype("u1"), "int", "U8"),
        DType("bool", np.dtype("?"), "bool", "BOOL"),
        DType("complex64", np.dtype("<c8"), "complex", "C64"),
        DType("complex128", np.dtype("<c16"), "complex", None),
    )
}
FLOAT64 = DTYPES["float64"]
FLOAT32 = DTYPES["float32"]
FLOAT16 = DTYPES["float16"]
BFLOAT16 = DTYPES["bfloat16"]
INT64 = DTYPES["int64"]
