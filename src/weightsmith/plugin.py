"""The public names for formats of other packages. Each is imported on first use."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightsmith.checkpoints.find import find_weights
    from weightsmith.checkpoints.open import open_checkpoint
    from weightsmith.errors import CheckError, WeightsmithError
    from weightsmith.formats.base import Details, Format, Uses
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.runtime.format import RuntimeFormat, RuntimeOptions
    from weightsmith.formats.viewer import Contents, Viewer
    from weightsmith.formats.weights_format import WeightsFormat
    from weightsmith.models.graph import Graph
    from weightsmith.models.ports import Port
    from weightsmith.schema.artifact import ArtifactOptions
    from weightsmith.schema.base import doc
    from weightsmith.tensors.weights import Weights
    from weightsmith.toolchains.toolchain import Toolchain

__all__ = [
    "ArtifactOptions",
    "CheckError",
    "Contents",
    "Details",
    "Format",
    "Graph",
    "Materials",
    "Port",
    "RuntimeFormat",
    "RuntimeOptions",
    "Toolchain",
    "Uses",
    "Viewer",
    "Weights",
    "WeightsFormat",
    "WeightsmithError",
    "doc",
    "find_weights",
    "open_checkpoint",
]

# The lightest first, so that planning a recipe imports neither NumPy nor torch.
_HOMES = (
    "errors",
    "schema.base",
    "schema.artifact",
    "formats.base",
    "formats.viewer",
    "formats.runtime.format",
    "formats.weights_format",
    "models.ports",
    "formats.materials",
    "checkpoints.open",
    "checkpoints.find",
    "models.graph",
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"weightsmith.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'weightsmith.plugin' has no attribute {name!r}")
