"""What all formats that hold weights share: the cast, its report, and reading the weights back."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from weightsmith.formats.base import Details, Format, OptionsT
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.source import Source

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights
    from weightsmith.transforms.cast import CastReport


class WeightsFormat(Format[OptionsT]):
    """A subclass gives `write_weights` and `read`."""

    holds_weights = True
    honours = frozenset(CAST_KEYS)
    # Whether `read` also gives back the order, the ties, `_metadata` and the entries that aren't tensors.
    keeps_state_dict: ClassVar[bool] = False
    # Whether only a recipe with a `kind` can have it, so that `weightsmith convert` doesn't offer it.
    needs_kind: ClassVar[bool] = False

    _cast: tuple[Weights, CastReport] | None = None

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

    def held(self, materials: Materials) -> Weights:
        """The weights to cast and write."""
        return materials.weights()

    def expected(self, materials: Materials) -> Weights:
        """The weights that the artifact should hold. Streaming them notes checksums for `check`."""
        return self._cast_once(materials)[0]

    def write(self, materials: Materials, path: Path) -> Details:
        self._cast = None
        weights, report = self._cast_once(materials)
        materials.progress("writing")
        details = self.write_weights(weights, materials, path) | {"cast": report.details()}
        source = self.job.spec.source
        if "sparsity" not in details and (self.options.prune or (isinstance(source, Source) and source.mask)):
            from weightsmith.transforms.sparsity import measure_sparsity

            details["sparsity"] = measure_sparsity(weights, materials.threads)
        return details

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.checks.read_back import compare_state_dicts, compare_tensors, reading_back

        expected = self.expected(materials)
        with reading_back():
            found = self.read(path)
        compare_tensors(found, expected, materials.threads)
        if self.keeps_state_dict:
            compare_state_dicts(found, expected)
        return {"read_back": {"tensors": len(expected)}}

    def copies_the_source(self, materials: Materials) -> bool:
        whole = self.keeps_state_dict or not materials.weights().extras
        return self.holds_weights and materials.has_source_weights and not self.options.dtype and whole

    def summary(self, details: Details) -> str:
        from weightsmith.transforms.cast import describe_cast

        notes = [describe_cast(details["cast"])]
        if "sparsity" in details:
            from weightsmith.transforms.sparsity import describe_sparsity

            notes.insert(0, describe_sparsity(details["sparsity"]))
        return ", ".join(filter(None, notes))

    def _cast_once(self, materials: Materials) -> tuple[Weights, CastReport]:
        from msgspec.structs import replace

        from weightsmith.checks.read_back import with_checksums
        from weightsmith.transforms.cast import cast
        from weightsmith.transforms.scales import cast_without_scales

        if self._cast is None:
            options = replace(self.options, dtype=self.target_dtype())
            weights, report = cast(self.held(materials), options, materials.threads)
            self._cast = with_checksums(weights), report
            if options.dtype and (problem := cast_without_scales(materials.origin(), weights)):
                materials.warn("unfolded-scales", problem)
        return self._cast
