import zipfile
from typing import Annotated

from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc


class NpzOptions(ArtifactOptions, frozen=True, kw_only=True):
    compress: Annotated[bool, doc("Deflate each array.")] = False


class NpzFormat(WeightsFormat[NpzOptions]):
    options_type = NpzOptions
    suffix = ".npz"

    def write_weights(self, weights, materials, path):
        import numpy as np

        with zipfile.ZipFile(path, "w") as archive:
            for name, tensor in weights.items():
                # A ZipInfo of our own has a fixed date, so the bytes depend only on the content.
                member = zipfile.ZipInfo(f"{name}.npy")
                member.compress_type = zipfile.ZIP_DEFLATED if self.options.compress else zipfile.ZIP_STORED
                with archive.open(member, "w") as file:
                    np.lib.format.write_array(file, tensor.array())
        return {"compressed": self.options.compress}

    def read(self, path):
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), "/")[1]
