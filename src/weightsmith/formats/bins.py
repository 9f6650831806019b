"""`format: bins`: one headerless file for each tensor, for programs that have no parser at all."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.storage.paths import files_under

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights


class BinsFormat(WeightsFormat[ArtifactOptions]):
    """A folder with a raw file for each tensor, and an index."""

    is_renamable = True

    def target_dtype(self) -> str:
        # The files have no header, so their dtype must not depend on how the checkpoint was saved.
        return self.options.dtype or "float32"

    def needs_tied_names(self, materials: Materials) -> bool:
        # Its consumer opens the files that it wants, and has no strict load.
        return False

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        from weightsmith.checkpoints.bins import write_bins

        write_bins(weights, path, materials.threads)
        return {"tensors": len(weights), "left_out": list(weights.extras)}

    def read(self, path: Path) -> Weights:
        from weightsmith.checkpoints.bins import open_bins
        from weightsmith.tensors.weights import Weights

        return Weights(open_bins(path).tree)

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.checkpoints.bins import INDEX_FILE, bins_files, file_name

        results = super().check(materials, path, details)
        # Reading back used the index, but consumers use the files' names, so those are checked too.
        names = [INDEX_FILE, *map(file_name, self.read(path))]
        misnamed = [name for name, file in zip(names, bins_files(path), strict=True) if path / name != file]
        unexpected = sorted(set(files_under(path)) - set(names))
        wrong = misnamed + unexpected
        if wrong:
            raise CheckError(f"its files are not one for each tensor, under its name: {listing(wrong)}")
        return results
