"""Safetensors shards with an index, named as Hugging Face's libraries name them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.writers.safetensors import NO_BY_PRODUCTS, write_safetensors
from weightsmith.progress import counted_map
from weightsmith.tensors.tensor import Tensor

# Each file's tensors, by the file's name.
Shards = dict[str, dict[str, Tensor]]

_SHARD_SIZE = 5 * 10**9


def split_into_shards(tensors: Mapping[str, Tensor], stem: str, shard_size: int) -> Shards:
    """The shards, filled in order. A tensor larger than `shard_size` has one to itself."""
    shards: list[dict[str, Tensor]] = []
    size = 0
    for name, tensor in tensors.items():
        if not shards or size + tensor.nbytes > shard_size:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return {
        f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)
    }


def write_shards(
    index: Path,
    shards: Shards,
    metadata: Mapping[str, str],
    threads: int | None,
    by_products: Mapping[str, str] = NO_BY_PRODUCTS,
) -> None:
    """Write the index, and the shards beside it. The other arguments are those of `write_safetensors`."""

    def write_shard(name: str) -> None:
        write_safetensors(index.with_name(name), shards[name], metadata, threads, by_products)

    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in shards.values()]
    counted_map(write_shard, list(shards), sizes, threads=1)
    index.write_bytes(json.dumps(shard_index(shards), indent=2).encode() + b"\n")


def write_customary(
    folder: Path,
    stem: str,
    variant: str | None,
    tensors: Mapping[str, Tensor],
    shard_size: int | None,
    threads: int | None,
    by_products: Mapping[str, str] = NO_BY_PRODUCTS,
) -> int:
    """Write STEM.safetensors, or its shards, as transformers and diffusers do. Returns how many files."""
    tag = f".{variant}" if variant else ""
    metadata = {"format": "pt"}
    folder.mkdir(parents=True, exist_ok=True)
    shards = split_into_shards(tensors, stem + tag, shard_size or _SHARD_SIZE)
    if len(shards) <= 1:
        write_safetensors(folder / f"{stem}{tag}.safetensors", tensors, metadata, threads, by_products)
        return 1
    write_shards(folder / f"{stem}.safetensors.index{tag}.json", shards, metadata, threads, by_products)
    return len(shards)


def shard_index(shards: Shards) -> dict[str, Any]:
    """The content of the index file, which says which shard holds each tensor."""
    total_size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}
