"""A safetensors file, streamed, with bytes that depend only on content."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from weightsmith.checkpoints.writers.file import PreallocatedFile
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.batches import Pieces, map_bytes, tensor_bytes
from weightsmith.tensors.tensor import Tensor

# The official reader refuses a longer header.
LARGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
NO_BY_PRODUCTS: Mapping[str, str] = MappingProxyType({})


def write_safetensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    threads: int | None = None,
    by_products: Mapping[str, str] = NO_BY_PRODUCTS,
) -> None:
    """Write the tensors. The format has no ties, so a tied tensor is read once and written for each name.

    For a tensor's name, `by_products` may name another that costs nothing right after it, such as its scales.
    """
    starts: dict[str, int] = {}
    copies: dict[Tensor, list[int]] = {}
    end = 0
    # Gaps are forbidden, so only putting the widest elements first keeps every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name] = end
        copies.setdefault(tensor, []).append(end)
        end += tensor.nbytes
    header = _header(tensors, starts, metadata)
    following = {
        tensors[first]: tensors[second]
        for first, second in by_products.items()
        if first in tensors and second in tensors
    }
    followers = set(following.values())
    distinct = [tensor for tensor in copies if tensor not in followers]

    with PreallocatedFile(path) as file:

        def write_tensor(tensor: Tensor, pieces: Pieces) -> None:
            offset = len(header)
            for piece in pieces:
                for start in copies[tensor]:
                    file.write(start + offset, piece)
                offset += len(piece)
            if tensor in following:
                write_tensor(following[tensor], tensor_bytes(following[tensor]))

        file.write(0, header)
        map_bytes(lambda index, pieces: write_tensor(distinct[index], pieces), distinct, threads)


def _header(tensors: Mapping[str, Tensor], starts: Mapping[str, int], metadata: Mapping[str, str]) -> bytes:
    """The header's length, then its JSON, padded to a multiple of eight bytes."""
    entries: dict[str, Any] = {}
    if metadata:
        entries[_METADATA] = dict(sorted(metadata.items()))
    for name, tensor in tensors.items():
        if name == _METADATA:
            raise WeightsmithError(f"safetensors reserves the name '{name}'. Rename or drop that tensor.")
        if tensor.dtype.safetensors is None:
            raise WeightsmithError(
                f"'{name}' is {tensor.dtype}, which safetensors can't hold. Drop it, or use format torch."
            )
        offsets = [starts[name], starts[name] + tensor.nbytes]
        entries[name] = {"dtype": tensor.dtype.safetensors, "shape": tensor.shape, "data_offsets": offsets}
    try:
        text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 30, 0) : error.end + 10]
        raise WeightsmithError(f"safetensors holds only valid Unicode, and {around!r} is not") from None
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise WeightsmithError(
            f"the safetensors header would take {len(text):,} bytes, and readers accept {LARGEST_HEADER:,}. "
            "Write shards with shard_size, or use format torch."
        )
    return len(text).to_bytes(8, "little") + text
