"""The public names for formats and kinds of other packages. Each is imported on first use."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightsmith.checkpoints.find import find_weights
    from weightsmith.checkpoints.open import open_checkpoint
    from weightsmith.errors import CheckError, WeightsmithError
    from weightsmith.formats.base import Details, Format, Uses
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.runtime.capture import exported, traced
    from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions
    from weightsmith.formats.runtime.signature_file import SIGNATURE_FILE, read_signature, write_signature
    from weightsmith.formats.search_space import SearchSpace
    from weightsmith.formats.viewer import Contents, Viewer, zip_folder
    from weightsmith.formats.weights_format import WeightsFormat
    from weightsmith.models.batches import Batches
    from weightsmith.models.call_source import CallSource, call_source
    from weightsmith.models.graph import Graph
    from weightsmith.models.kinds.base import ModelKind, NoSignatureError, Opened, Recognized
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

# The lightest first, so that planning a recipe imports neither NumPy nor torch.
_HOMES = (
    "errors",
    "schema.base",
    "schema.artifact",
    "schema.kind",
    "schema.model",
    "models.batches",
    "models.kinds.base",
    "formats.base",
    "formats.viewer",
    "formats.search_space",
    "toolchains.toolchain",
    "formats.runtime.format",
    "formats.weights_format",
    "models.ports",
    "formats.runtime.signature_file",
    "tensors.tensor",
    "formats.materials",
    "checkpoints.open",
    "checkpoints.find",
    "models.graph",
    "models.call_source",
    "formats.runtime.capture",
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"weightsmith.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'weightsmith.plugin' has no attribute {name!r}")
