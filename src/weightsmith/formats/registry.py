"""Finding a format by name."""

import pkgutil
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Format
from weightsmith.formats.viewer import Viewer
from weightsmith.registry import Registry
from weightsmith.schema.job import Job

BUILT_IN = {
    "torch": "weightsmith.formats.torch.format:TorchFormat",
    "safetensors": "weightsmith.formats.safetensors:SafetensorsFormat",
    "native": "weightsmith.formats.native:NativeFormat",
    "sparse": "weightsmith.formats.sparse:SparseFormat",
    "m2m": "weightsmith.formats.m2m.format:M2MFormat",
    "onnx": "weightsmith.formats.onnx.format:OnnxFormat",
    "pt2": "weightsmith.formats.pt2:Pt2Format",
    "torchscript": "weightsmith.formats.torchscript.format:TorchScriptFormat",
    "openvino": "weightsmith.formats.openvino.format:OpenvinoFormat",
    "executorch": "weightsmith.formats.executorch.format:ExecutorchFormat",
    "ncnn": "weightsmith.formats.ncnn.format:NcnnFormat",
    "litert": "weightsmith.formats.litert.format:LitertFormat",
    "gguf": "weightsmith.formats.gguf.format:GgufFormat",
    "bins": "weightsmith.formats.bins:BinsFormat",
    "tkdnn": "weightsmith.formats.tkdnn.format:TkdnnFormat",
    "bundle": "weightsmith.formats.bundle:BundleFormat",
    "command": "weightsmith.formats.command.format:CommandFormat",
}

FORMATS: Registry[Format[Any]] = Registry(
    "format", Format, "weightsmith.formats.base.Format", group="weightsmith.formats", built_in=BUILT_IN
)
format_class = FORMATS.load
format_names = FORMATS.names
installed_formats = FORMATS.installed


def format_of(job: Job) -> Format[Any]:
    """The job's format, bound to it and to the formats that it is made from."""
    parent = format_of(job.parent) if job.parent else None
    return format_class(job.format)(job, parent)


def runs_other_code(name: str) -> bool:
    """Whether writing this format runs code that is not ours, which only a worker can watch."""
    return name not in BUILT_IN or name == "command" or takes_toolchain(name)


def takes_toolchain(name: str) -> bool:
    """Whether the format's tools run in their own process, so that `project.toolchains` can say where."""
    from weightsmith.formats.runtime.format import RuntimeFormat

    format_type = format_class(name)
    return issubclass(format_type, RuntimeFormat) and bool(format_type.requires)


def viewer_of(name: str) -> Viewer:
    """The format's viewer. A missing or broken format gets the plain one, so other files still show."""
    try:
        viewer = format_class(name).viewer
    except WeightsmithError:
        return Viewer()
    viewer_type: type[Viewer] = pkgutil.resolve_name(viewer) if isinstance(viewer, str) else viewer
    return viewer_type()
