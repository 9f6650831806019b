"""What all formats that hold weights share: the cast, its report, and reading the weights back."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace

from weightsmith.checks.plan import CheckPlan
from weightsmith.formats.base import Details, Format, OptionsT
from weightsmith.models.kinds.base import ModelKind
from weightsmith.models.kinds.registry import kind_of
from weightsmith.schema.artifact import CAST_KEYS, ArtifactOptions
from weightsmith.schema.source import Source

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights
    from weightsmith.transforms.cast import CastReport


class WeightsFormat(Format[OptionsT]):
    """A format whose file holds weights. A subclass gives `write_weights` and `read`."""

    holds_weights = True
    honours = frozenset(CAST_KEYS)
    # Whether `read` also gives back the order, the ties, `_metadata` and the entries that aren't tensors.
    keeps_state_dict: ClassVar[bool] = False
    # Whether the file has the metadata of the source's safetensors header.
    keeps_header: ClassVar[bool] = False
    # Whether only a recipe with a `kind` can have it, so that `weightsmith convert` doesn't offer it.
    needs_kind: ClassVar[bool] = False

    # The cast weights and their report, which `write` keeps for `check`.
    _cast: tuple[Weights, CastReport] | None = None
    # The cast weights before `encoded`.
    _unencoded: Weights

    @abstractmethod
    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        """Write the weights, which are already cast. A tensor may be streamed more than once."""

    @abstractmethod
    def read(self, path: Path) -> Weights: ...

    def target_dtype(self) -> str | None:
        """The dtype that floating tensors are cast to, for a format that has a default."""
        return self.options.dtype

    def validate(self) -> None:
        if self.target_dtype() is None:
            self.refuse_keys(("keep_dtype", "on_overflow"), "nothing is cast without dtype")

    def libraries(self) -> tuple[str, ...]:
        return ("numpy", "numkong")

    def weights_to_write(self, materials: Materials) -> Weights:
        """The weights to cast and write."""
        return materials.weights()

    def cast_options(self, materials: Materials) -> ArtifactOptions:
        """The options whose `dtype`, `keep_dtype` and `on_overflow` are applied."""
        return replace(self.options, dtype=self.target_dtype())

    def encoded(self, weights: Weights, materials: Materials) -> Weights:
        """The tensors that the file holds for these weights, which are already cast."""
        return weights

    def read_back(self, path: Path) -> Weights:
        """The tensors in the file, as `encoded` gave them."""
        return self.read(path)

    def needs_tied_names(self, materials: Materials) -> bool:
        """Whether the file's loader wants a tied tensor of the source under each of its names."""
        spec = self.job.spec
        if spec.source == "model":
            return False
        kind = kind_of(spec)
        # A library that makes the model and loads it, as `from_pretrained` does, ties it by itself.
        return kind.needs_model or not kind.load_ties_tensors or type(kind).load is ModelKind.load

    def expected(self, materials: Materials) -> Weights:
        """The weights that the artifact should hold. Streaming them records checksums for `check`."""
        return self._cast_once(materials)[0]

    def write(self, materials: Materials, path: Path) -> Details:
        self._cast = None
        weights, report = self._cast_once(materials)
        materials.progress("writing")
        details = self.write_weights(weights, materials, path) | {"cast": report.details()}
        source = self.job.spec.source
        is_masked = isinstance(source, Source) and source.mask
        if "sparsity" not in details and (self.options.prune or is_masked):
            from weightsmith.transforms.prune import measure_sparsity

            details["sparsity"] = measure_sparsity(self._unencoded, materials.threads)
        return details

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.checks.read_back import compare_state_dicts, compare_tensors, reading_back

        expected = self.expected(materials)
        with reading_back():
            stored = self.read_back(path)
        compare_tensors(stored, expected, materials.threads)
        if self.keeps_state_dict:
            compare_state_dicts(stored, expected)
        self.check_strict_load(materials, stored)
        return {"read_back": {"tensors": len(expected)}}

    def check_strict_load(self, materials: Materials, stored: Weights) -> None:
        """Raise CheckError if a loader would miss something in the file, which holds `stored`."""
        from weightsmith.formats.strict_load import check_strict_load

        has_model = self.is_held_to_model()
        check_strict_load(materials, stored, has_model, has_model and self.needs_tied_names(materials))

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        keeps_everything = self.keeps_state_dict or not materials.weights().extras
        # A format's default dtype may have rounded the weights too.
        is_cast = self.options.dtype or details.get("cast", {}).get("error")
        is_unchanged = self.holds_weights and materials.has_source_weights and not is_cast
        return dataclasses.replace(
            super().check_plan(materials, path, details), copies_source=is_unchanged and keeps_everything
        )

    def summary(self, details: Details) -> str:
        from weightsmith.transforms.cast import describe_cast

        notes = [describe_cast(details["cast"])]
        if "sparsity" in details:
            from weightsmith.transforms.prune import describe_sparsity

            notes.insert(0, describe_sparsity(details["sparsity"]))
        return ", ".join(filter(None, notes))

    def _cast_once(self, materials: Materials) -> tuple[Weights, CastReport]:
        from weightsmith.checks.read_back import with_checksums
        from weightsmith.formats.strict_load import missing_ties
        from weightsmith.transforms.cast import cast
        from weightsmith.transforms.scales import without_scales
        from weightsmith.transforms.ties import with_names

        if self._cast is not None:
            return self._cast
        options = self.cast_options(materials)
        weights = self.weights_to_write(materials)
        # Only a file that depends on the model anyway can have what the model says.
        if self.uses().model and self.needs_tied_names(materials):
            weights = with_names(weights, missing_ties(materials, weights))
        weights, report = cast(weights, options, materials.threads)
        self._unencoded = weights
        self._cast = with_checksums(self.encoded(weights, materials)), report
        may_lose_scales = options.dtype or options.keep or options.drop
        if may_lose_scales and (problem := without_scales(materials.origin(), weights)):
            materials.warn("unfolded-scales", problem)
        return self._cast
