"""`format: m2m`: the layout of sparse YOLO, which runs each convolution as a sparse matrix product."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.storage.digests import digest_json
from weightsmith.text import counted

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.runner import Runner
    from weightsmith.tensors.weights import Weights


class M2MOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: m2m`."""

    except_: Annotated[tuple[str, ...], doc("Globs of the convolutions' tensors that stay dense.")] = (
        msgspec.field(name="except", default=())
    )
    only_masked: Annotated[bool, doc("Leave dense the convolutions that the source has no mask for.")] = False


class M2MFormat(WeightsFormat[M2MOptions]):
    """A torch state dict in which each convolution's weight is a matrix's values and indices."""

    options_type = M2MOptions
    suffix = ".pt"
    is_renamable = True
    # The file has no shapes, so the model's weights can't be had from it alone.
    holds_weights = False

    def validate(self) -> None:
        super().validate()
        if self.job.spec.prepare:
            raise WeightsmithError(
                "m2m's matrices are run as they are stored, so `prepare` would never reach them. Build it in "
                "a recipe without `prepare`, or prepare the model in its constructor, with `source: model`."
            )

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        # A mask of ones changes no tensor, and still decides where its convolution goes.
        if not self.options.only_masked:
            return {}
        return {"the set of masked tensors": digest_json(sorted(materials.source().masked))}

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.writers.torch import write_torch
        from weightsmith.formats.m2m.layout import matrix_names, to_m2m
        from weightsmith.transforms.prune import count_all_zeros, sparsity_of

        names = self._convolutions(weights, materials)
        zeros = count_all_zeros(weights, materials.threads)
        non_zeros = {name: weights[name].size - zeros[weights[name]].total for name in names}
        stored = to_m2m(weights, non_zeros)
        write_torch(path, stored, materials.threads)

        sparsity = sparsity_of(weights, zeros)
        for name, tensor in weights.items():
            sparsity["tensors"][name] |= {"encoding": "dense", "size": tensor.nbytes}
        for name in names:
            size = sum(stored[part].nbytes for part in matrix_names(name))
            sparsity["tensors"][name] |= {"encoding": "m2m", "size": size}
        sparsity |= {"size": stored.nbytes, "dense_size": weights.nbytes}
        shapes = {name: list(weights[name].shape) for name in names}
        details: Details = {"sparsity": sparsity, "shapes": shapes}
        if weights.extras:
            details["omitted"] = list(weights.extras)
        return details

    def read(self, path: Path) -> Weights:
        """The tensors as the file names them."""
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "")[1]

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.checks.read_back import compare_tensors, reading_back
        from weightsmith.formats.m2m.check import check_convolutions
        from weightsmith.formats.m2m.layout import from_m2m, without_negative_zeros

        expected = self.expected(materials)
        names = self._convolutions(expected, materials)
        if details["shapes"] != {name: list(expected[name].shape) for name in names}:
            raise CheckError("the shapes for its manifest are not those of the convolutions")
        with reading_back():
            stored = self.read(path)
        if list(stored) != sorted(stored):
            raise CheckError("read back, its keys are not sorted")
        restored = from_m2m(stored, details["shapes"])
        check_convolutions(stored, {name: expected[name] for name in names}, materials.threads)
        kernels = {name: without_negative_zeros(expected[name]) for name in names}
        compare_tensors(restored, expected.with_tensors({**expected, **kernels}), materials.threads)
        self.check_strict_load(materials, stored)
        return {"read_back": {"tensors": len(stored)}, "convolutions": {"run": len(names)}}

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        from weightsmith.formats.m2m.layout import from_m2m
        from weightsmith.formats.m2m.run import MatrixConvolutions
        from weightsmith.tensors.weights import Weights

        stored = self.read(path)
        source = materials.weights()
        weights = Weights(from_m2m(stored, details["shapes"]), source.metadata, source.extras)
        with materials.model_with(weights) as model:
            yield MatrixConvolutions(model, stored, details["shapes"]).run

    def summary(self, details: Details) -> str:
        summary = f"{counted(len(details['shapes']), 'convolution')}, {super().summary(details)}"
        if "omitted" in details:
            summary += f", can't hold {listing(details['omitted'], 2)}"
        return summary

    def _convolutions(self, weights: Weights, materials: Materials) -> list[str]:
        from weightsmith.formats.m2m.layout import convolutions

        masked = materials.source().masked if self.options.only_masked else None
        return convolutions(weights, self.options.except_, masked)
