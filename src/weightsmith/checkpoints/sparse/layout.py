"""What a sparse file's header says, and the parts that each encoding stores. See docs/formats/sparse.md."""

import math
from typing import Annotated, Literal

import msgspec

from weightsmith.tensors.dtypes import DTYPES, DType

FORMAT = "weightsmith.sparse"
VERSION = 1
# A few bytes can declare a tensor of any size, and every reader would then stream zeros for ever.
MOST_ELEMENTS = 1 << 40
MOST_DIMENSIONS = 64

Encoding = Literal["dense", "bitmask", "csr", "coo"]
BYTE = DTYPES["uint8"]


class TensorLayout(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One name in the header's `tensors`."""

    encoding: Literal[Encoding, "tied"]
    shape: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=0, le=MOST_ELEMENTS)], ...],
        msgspec.Meta(max_length=MOST_DIMENSIONS),
    ]
    # For a tie, the earlier name that has the data.
    to: str | None = None


def part_name(name: str, part: str) -> str:
    """The name under which the file stores one part of an encoded tensor."""
    return f"{name}:{part}"


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns that CSR sees: the first axis by the rest, or one row for a vector."""
    if len(shape) > 1:
        return shape[0], math.prod(shape[1:])
    return 1, math.prod(shape)


def plane_length(size: int) -> int:
    """The bytes in a plane of one bit per element."""
    return (size + 7) // 8


def index_parts(encoding: Encoding, shape: tuple[int, ...], count: int) -> dict[str, tuple[DType, int]]:
    """The dtype and length of each part that says where `count` stored values go."""
    size = math.prod(shape)
    if encoding == "bitmask":
        return {"mask": (BYTE, plane_length(size))}
    if encoding == "coo":
        return {"positions": (_narrowest(size - 1), count)}
    rows, columns = as_matrix(shape)
    return {"row_ends": (_narrowest(count), rows), "columns": (_narrowest(columns - 1), count)}


def _narrowest(largest: int) -> DType:
    """The smallest unsigned dtype that holds `largest`."""
    for width in (8, 16, 32):
        if largest < 1 << width:
            return DTYPES[f"uint{width}"]
    return DTYPES["uint64"]
