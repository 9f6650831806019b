"""`format: safetensors`: one file, or shards with an index as Hugging Face lays them out."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details, Layout
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import UNORDERED, Size, doc
from weightsmith.storage.digests import digest_json
from weightsmith.text import counted

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.tensor import Tensor
    from weightsmith.tensors.weights import Weights

INDEX_SUFFIX = ".index.json"


class SafetensorsOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: safetensors`."""

    metadata: Annotated[
        Annotated[dict[str, str], UNORDERED] | Literal["keep"],
        doc("Text to store in the header, or `keep` for the source's."),
    ] = {}  # noqa: RUF012
    shard_size: Annotated[Size | None, doc("Write shards of at most this size, and an index.")] = None


class SafetensorsFormat(WeightsFormat[SafetensorsOptions]):
    """Tensors only: tied ones are written once for each name, and other entries are left out."""

    options_type = SafetensorsOptions
    suffix = ".safetensors"
    is_renamable = True
    other_suffixes = (suffix + INDEX_SUFFIX,)

    def validate(self) -> None:
        super().validate()
        if self.options.shard_size == 0:
            raise WeightsmithError("shard_size can't be 0. Give a size such as 5GB, or leave the key out.")
        if self.options.shard_size is None and self.job.file.endswith(INDEX_SUFFIX):
            raise WeightsmithError(f"'{self.job.file}' is the name of an index of shards: set shard_size")
        if self.options.metadata == "keep" and self.job.spec.source == "model":
            raise WeightsmithError("metadata: keep needs a checkpoint, and the recipe has `source: model`")

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        if self.options.metadata != "keep":
            return {}
        return {"the source's metadata": digest_json(self._metadata(materials))}

    def layout(self) -> Layout:
        if not self.options.shard_size:
            return super().layout()
        index = self.job.file.removesuffix(INDEX_SUFFIX) + INDEX_SUFFIX
        return dataclasses.replace(super().layout(), main_file=index)

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.writers.safetensors import write_safetensors

        details: Details = {}
        if weights.extras:
            details["omitted"] = list(weights.extras)
        shards = self._shards(weights, path)
        for name, tensors in shards.items():
            write_safetensors(path.with_name(name), tensors, self._metadata(materials), materials.threads)
        if self.options.shard_size:
            path.write_bytes(json.dumps(_index(shards), indent=2).encode() + b"\n")
            details["shards"] = len(shards)
        return details

    def read(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "")[1]

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.checkpoints.open import open_checkpoint

        results = super().check(materials, path, details)
        shards = self._shards(self.expected(materials), path)
        if self.options.shard_size and json.loads(path.read_bytes()) != _index(shards):
            raise CheckError("read back, its index does not describe the shards")
        expected = self._metadata(materials)
        for name in shards:
            stored = dict(open_checkpoint(path.with_name(name)).metadata)
            if stored != expected:
                raise CheckError(f"read back, the metadata of {name} is {stored} and not {expected}")
        return results

    def summary(self, details: Details) -> str:
        notes = []
        if "shards" in details:
            notes.append(counted(details["shards"], "shard"))
        if "omitted" in details:
            notes.append(f"can't hold {listing(details['omitted'], 2)}")
        notes.append(super().summary(details))
        return ", ".join(filter(None, notes))

    def _metadata(self, materials: Materials) -> dict[str, str]:
        # Loaders such as transformers look for this key.
        required = {"format": "pt"}
        if self.options.metadata == "keep":
            return required | materials.source().metadata
        return required | self.options.metadata

    def _shards(self, weights: Weights, path: Path) -> dict[str, dict[str, Tensor]]:
        """Each file's tensors, filled in order. A tensor larger than `shard_size` has a shard to itself."""
        if not self.options.shard_size:
            return {path.name: dict(weights)}
        shards: list[dict[str, Tensor]] = []
        size = 0
        for name, tensor in weights.items():
            if not shards or size + tensor.nbytes > self.options.shard_size:
                shards.append({})
                size = 0
            shards[-1][name] = tensor
            size += tensor.nbytes
        stem = path.name.removesuffix(INDEX_SUFFIX).removesuffix(self.suffix)
        return {
            f"{stem}-{number:05}-of-{len(shards):05}{self.suffix}": tensors
            for number, tensors in enumerate(shards, 1)
        }


def _index(shards: dict[str, dict[str, Tensor]]) -> dict[str, Any]:
    """The content of the index file, which says which shard holds each tensor."""
    total_size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}
