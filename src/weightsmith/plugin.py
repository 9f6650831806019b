"""The public names for formats and kinds of other packages. docs/reference/python.md describes them."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightsmith.checkpoints.find import find_weights
    from weightsmith.checkpoints.open import open_checkpoint
    from weightsmith.errors import CheckError, WeightsmithError
    from weightsmith.formats.base import Details, Format, Uses
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.runtime.capture import exported, traced
    from weightsmith.formats.runtime.files import SIGNATURE_FILE, read_signature, write_signature
    from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
    from weightsmith.formats.search_space import SearchSpace
    from weightsmith.formats.viewer import Contents, Viewer, zip_folder
    from weightsmith.formats.weights_format import WeightsFormat
    from weightsmith.models.graph import CallSource, Graph, call_source
    from weightsmith.models.kinds.base import Batches, ModelKind, NoSignatureError, Opened, Recognized
    from weightsmith.models.kinds.side_files import SIDE_FILES
    from weightsmith.models.ports import Port
    from weightsmith.schema.artifact import ArtifactOptions
    from weightsmith.schema.base import doc
    from weightsmith.schema.kind import FROM_KIND, KindOptions
    from weightsmith.schema.model import GraphSpec, Input, Output
    from weightsmith.tensors.dtypes import DTYPES
    from weightsmith.tensors.tensor import StreamTensor
    from weightsmith.tensors.weights import Weights
    from weightsmith.toolchains.toolchain import Toolchain

__all__ = [
    "DTYPES",
    "FROM_KIND",
    "SIDE_FILES",
    "SIGNATURE_FILE",
    "ArtifactOptions",
    "Batches",
    "CallSource",
    "CheckError",
    "Contents",
    "Details",
    "Format",
    "Graph",
    "GraphSpec",
    "Input",
    "KindOptions",
    "Loaded",
    "Materials",
    "ModelKind",
    "NoSignatureError",
    "Opened",
    "Output",
    "Port",
    "Recognized",
    "RuntimeFormat",
    "RuntimeOptions",
    "SearchSpace",
    "StreamTensor",
    "Toolchain",
    "Uses",
    "Viewer",
    "Weights",
    "WeightsFormat",
    "WeightsmithError",
    "call_source",
    "doc",
    "exported",
    "find_weights",
    "open_checkpoint",
    "read_signature",
    "traced",
    "write_signature",
    "zip_folder",
]

# Where each name is. They are imported on first use, so that planning imports neither NumPy nor torch.
_MODULES = {
    "weightsmith.checkpoints.find": ("find_weights",),
    "weightsmith.checkpoints.open": ("open_checkpoint",),
    "weightsmith.errors": ("CheckError", "WeightsmithError"),
    "weightsmith.formats.base": ("Details", "Format", "Uses"),
    "weightsmith.formats.materials": ("Materials",),
    "weightsmith.formats.runtime.capture": ("exported", "traced"),
    "weightsmith.formats.runtime.files": ("SIGNATURE_FILE", "read_signature", "write_signature"),
    "weightsmith.formats.runtime.format": ("Loaded", "RuntimeFormat", "RuntimeOptions"),
    "weightsmith.formats.search_space": ("SearchSpace",),
    "weightsmith.formats.viewer": ("Contents", "Viewer", "zip_folder"),
    "weightsmith.formats.weights_format": ("WeightsFormat",),
    "weightsmith.models.graph": ("CallSource", "Graph", "call_source"),
    "weightsmith.models.kinds.base": ("Batches", "ModelKind", "NoSignatureError", "Opened", "Recognized"),
    "weightsmith.models.kinds.side_files": ("SIDE_FILES",),
    "weightsmith.models.ports": ("Port",),
    "weightsmith.schema.artifact": ("ArtifactOptions",),
    "weightsmith.schema.base": ("doc",),
    "weightsmith.schema.kind": ("FROM_KIND", "KindOptions"),
    "weightsmith.schema.model": ("GraphSpec", "Input", "Output"),
    "weightsmith.tensors.dtypes": ("DTYPES",),
    "weightsmith.tensors.tensor": ("StreamTensor",),
    "weightsmith.tensors.weights": ("Weights",),
    "weightsmith.toolchains.toolchain": ("Toolchain",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'weightsmith.plugin' has no attribute {name!r}")
