"""Finding a format by name."""

import pkgutil
from functools import cache
from typing import Any

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.formats.base import Format
from weightsmith.formats.viewer import Viewer
from weightsmith.schema.job import Job

ENTRY_POINT_GROUP = "weightsmith.formats"

BUILT_IN = {
    "torch": "weightsmith.formats.torch.format:TorchFormat",
    "safetensors": "weightsmith.formats.safetensors:SafetensorsFormat",
    "native": "weightsmith.formats.native:NativeFormat",
    "sparse": "weightsmith.formats.sparse:SparseFormat",
    "m2m": "weightsmith.formats.m2m.format:M2MFormat",
    "onnx": "weightsmith.formats.onnx.format:OnnxFormat",
    "pt2": "weightsmith.formats.pt2.format:Pt2Format",
    "torchscript": "weightsmith.formats.torchscript.format:TorchScriptFormat",
    "openvino": "weightsmith.formats.openvino.format:OpenvinoFormat",
    "executorch": "weightsmith.formats.executorch.format:ExecutorchFormat",
    "ncnn": "weightsmith.formats.ncnn.format:NcnnFormat",
    "litert": "weightsmith.formats.litert.format:LitertFormat",
    "gguf": "weightsmith.formats.gguf.format:GgufFormat",
    "bins": "weightsmith.formats.bins:BinsFormat",
    "tkdnn": "weightsmith.formats.tkdnn.format:TkdnnFormat",
    "bundle": "weightsmith.formats.bundle:BundleFormat",
    "command": "weightsmith.formats.command:CommandFormat",
}


@cache
def installed_formats() -> dict[str, tuple[str, str]]:
    """Other packages' formats: each name's `module:Class` and distribution."""
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: (point.value, point.dist.name if point.dist else "") for point in points}


@cache
def format_class(name: str) -> type[Format[Any]]:
    if name in BUILT_IN:
        found: type[Format[Any]] = pkgutil.resolve_name(BUILT_IN[name])
        return found
    if name not in installed_formats():
        raise WeightsmithError(f"unknown format '{name}'.{suggestion(name, format_names())}")
    location = installed_formats()[name][0]
    try:
        found = pkgutil.resolve_name(location)
    except (Exception, SystemExit) as error:
        raise WeightsmithError(f"the format '{name}' ({location}) fails to import: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Format)):
        raise WeightsmithError(f"the format '{name}' ({location}) is not a weightsmith.formats.base.Format")
    return found


def runs_other_code(name: str) -> bool:
    """Whether writing this format runs code that is not ours, which only a worker can watch."""
    return name not in BUILT_IN or name == "command" or takes_toolchain(name)


def takes_toolchain(name: str) -> bool:
    """Whether its tools run in a process of their own, so that `project.toolchains` can say where."""
    from weightsmith.formats.runtime.format import RuntimeFormat

    return issubclass(found := format_class(name), RuntimeFormat) and bool(found.requires)


def format_of(job: Job) -> Format[Any]:
    """The job's format, bound to it and to the formats that it is made from."""
    return format_class(job.format)(job, format_of(job.parent) if job.parent else None)


def format_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *installed_formats()]))


def viewer_of(name: str) -> Viewer:
    """A format that is missing or broken has the plain one: it should not keep other files from view."""
    try:
        viewer = format_class(name).viewer
    except WeightsmithError:
        return Viewer()
    found: type[Viewer] = pkgutil.resolve_name(viewer) if isinstance(viewer, str) else viewer
    return found()
