"""`format: safetensors`: one file, or shards with an index as Hugging Face lays them out."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details, Format, Layout
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import UNORDERED, Size, doc
from weightsmith.storage.digests import digest_json
from weightsmith.text import counted

if TYPE_CHECKING:
    from weightsmith.checkpoints.writers.shards import Shards
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights

INDEX_SUFFIX = ".index.json"


class SafetensorsOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: safetensors`."""

    metadata: Annotated[
        Annotated[dict[str, str], UNORDERED] | Literal["keep"],
        doc("Text to add to the source's header metadata, or `keep` for that, uncorrected."),
    ] = {}  # noqa: RUF012
    drop_metadata: Annotated[tuple[str, ...], doc("Globs of the source's header entries to leave out.")] = ()
    shard_size: Annotated[Size | None, doc("Write shards of at most this size, and an index.")] = None


class SafetensorsFormat(WeightsFormat[SafetensorsOptions]):
    """Tensors only: tied ones are written once for each name, and other entries are left out."""

    options_type = SafetensorsOptions
    suffix = ".safetensors"
    is_renamable = True
    other_suffixes = (suffix + INDEX_SUFFIX,)
    keeps_header = True

    def validate(self) -> None:
        super().validate()
        if self.options.shard_size == 0:
            raise WeightsmithError("shard_size can't be 0. Give a size such as 5GB, or leave the key out.")
        if self.options.shard_size is None and self.job.file.endswith(INDEX_SUFFIX):
            raise WeightsmithError(f"'{self.job.file}' is the name of an index of shards: set shard_size")
        if self.options.metadata == "keep" and self.job.spec.source == "model":
            raise WeightsmithError("metadata: keep needs a checkpoint, and the recipe has `source: model`")

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        return {"the source's metadata": digest_json(self._inherited_metadata(materials))}

    def layout(self) -> Layout:
        if not self.options.shard_size:
            return super().layout()
        index = self.job.file.removesuffix(INDEX_SUFFIX) + INDEX_SUFFIX
        return dataclasses.replace(super().layout(), main_file=index)

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.writers.safetensors import write_safetensors
        from weightsmith.checkpoints.writers.shards import write_shards

        details: Details = {}
        if weights.extras:
            details["omitted"] = list(weights.extras)
        metadata = self._metadata(materials, weights)
        if self.options.shard_size:
            shards = self._shards(weights, path)
            write_shards(path, shards, metadata, materials.threads)
            details["shards"] = len(shards)
        else:
            write_safetensors(path, weights, metadata, materials.threads)
        return details

    def read(self, path: Path) -> Weights:
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "")[1]

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.checkpoints.open import open_checkpoint
        from weightsmith.checkpoints.writers.shards import shard_index

        results = super().check(materials, path, details)
        shards = self._shards(self.expected(materials), path)
        if self.options.shard_size and json.loads(path.read_bytes()) != shard_index(shards):
            raise CheckError("read back, its index does not describe the shards")
        expected = self._metadata(materials, self.expected(materials))
        for name in shards:
            stored = dict(open_checkpoint(path.with_name(name)).metadata)
            if stored != expected:
                raise CheckError(f"read back, the metadata of {name} is {stored} and not {expected}")
        return results

    def needs_tied_names(self, materials: Materials) -> bool:
        if not super().needs_tied_names(materials):
            return False
        # A safetensors file with one name of a tie is what `save_model` writes, and `load_model` wants.
        return not any(file.suffix == self.suffix for file in materials.source().checkpoint.files)

    def summary(self, details: Details) -> str:
        notes = []
        if "shards" in details:
            notes.append(counted(details["shards"], "shard"))
        if "omitted" in details:
            notes.append(f"can't hold {listing(details['omitted'], 2)}")
        notes.append(super().summary(details))
        return ", ".join(filter(None, notes))

    def _metadata(self, materials: Materials, weights: Weights) -> dict[str, str]:
        """The header of a file that holds these weights."""
        entries = self._inherited_metadata(materials)
        if self.options.metadata == "keep":
            return entries
        if self.job.spec.source != "model":
            for name, stored_as in materials.source().stated_ties.items():
                if stored_as not in weights and entries.get(name) == stored_as:
                    del entries[name]
        return entries | self.options.metadata

    def _inherited_metadata(self, materials: Materials) -> dict[str, str]:
        """The entries that come from the source, by way of each artifact in the chain of `from`."""
        from weightsmith.transforms.header import with_stated_dtype

        # Loaders such as transformers look for this key.
        required = {"format": "pt"}
        if self.options.metadata == "keep":
            return required | self._without_dropped(materials.source().metadata)
        entries: dict[str, str] = {}
        if self.job.spec.source != "model":
            entries |= materials.source().lasting_metadata
        chain: list[Format[Any]] = [self]
        while chain[0].parent:
            chain.insert(0, chain[0].parent)
        for format_ in chain:
            if isinstance(format_, WeightsFormat):
                entries = with_stated_dtype(entries, format_.target_dtype())
            if isinstance(format_, SafetensorsFormat):
                entries = format_._without_dropped(entries)
                if format_ is not self and format_.options.metadata != "keep":
                    entries |= format_.options.metadata
        return required | entries

    def _without_dropped(self, entries: dict[str, str]) -> dict[str, str]:
        from weightsmith.transforms.select import matching

        dropped = matching(entries, self.options.drop_metadata)
        return {key: value for key, value in entries.items() if key not in dropped}

    def _shards(self, weights: Weights, path: Path) -> Shards:
        """Each file's tensors."""
        from weightsmith.checkpoints.writers.shards import split_into_shards

        if not self.options.shard_size:
            return {path.name: dict(weights)}
        stem = path.name.removesuffix(INDEX_SUFFIX).removesuffix(self.suffix)
        return split_into_shards(weights, stem, self.options.shard_size)
