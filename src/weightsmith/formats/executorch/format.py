"""`format: executorch`: a .pte program, lowered to XNNPACK or left to the portable kernels."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.executorch.tools import convert, load
from weightsmith.formats.runtime.files import FlatTable, has_identifier
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat, RuntimeOptions, port_names
from weightsmith.formats.runtime.kind_files import folder_ending, write_in_folder
from weightsmith.formats.viewer import Contents, Viewer
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.base import doc
from weightsmith.schema.dims import SizeError, derive
from weightsmith.toolchains.toolchain import ToolError

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.graph import Graph
    from weightsmith.toolchains.toolchain import Toolchain


# The program's name, where the artifact is a folder.
_PROGRAM = "model.pte"
# How ExecuTorch's verifier names an operator, and the types for which it has none.
_REFUSED_DTYPES = re.compile(r"mismatched dtypes:\s+Operator: <\w+: ([\w.]+)>.* with args: \{(.*)\}")
# The numbers of types and fields below are those of ExecuTorch's program.fbs.
_DTYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    11: "bool",
    15: "bfloat16",
}
_TENSOR_VALUE = 5
# The name of a method, of a delegate or of an operator, and the text of a string.
_NAME = 0
_PROGRAM_METHODS = 1
_METHOD_VALUES = 2
_METHOD_INPUTS = 3
_METHOD_OUTPUTS = 4
_METHOD_OPERATORS = 6
_METHOD_DELEGATES = 7
_VALUE_TYPE = 0
_VALUE_CONTENT = 1
_TENSOR_DTYPE = 0
_TENSOR_SHAPE = 2
_TENSOR_DYNAMISM = 8


class ExecutorchOptions(RuntimeOptions, frozen=True, kw_only=True):
    """The keys of `format: executorch`."""

    backend: Annotated[Literal["xnnpack", "portable"], doc("The kernels that run it.")] = "xnnpack"


class ExecutorchViewer(Viewer):
    """Reads a .pte file's signature, backends and operators, without ExecuTorch."""

    title = "an ExecuTorch program"

    def recognizes(self, path: Path) -> bool:
        return has_identifier(path, b"ET12")

    def contents(self, path: Path) -> Contents:
        methods = {method.text(_NAME): method for method in FlatTable.root(path).tables(_PROGRAM_METHODS)}
        main = methods.get("forward") or next(iter(methods.values()))
        properties = {
            "methods": list(methods),
            "inputs": _describe_ports(main, _METHOD_INPUTS, methods.get("input_names")),
            "outputs": _describe_ports(main, _METHOD_OUTPUTS, methods.get("output_names")),
            "backends": sorted({delegate.text(_NAME) for delegate in main.tables(_METHOD_DELEGATES)}),
            "operators": sorted({operator.text(_NAME) for operator in main.tables(_METHOD_OPERATORS)}),
        }
        return Contents({key: value for key, value in properties.items() if value})

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        return [f"{options['backend']} kernels"]


class ExecutorchFormat(RuntimeFormat[ExecutorchOptions]):
    """Lowers a torch.export program. Each dynamic dimension gets an upper bound."""

    options_type = ExecutorchOptions
    suffix = ".pte"
    is_renamable = True
    viewer = ExecutorchViewer
    honours = frozenset({"dynamic", *CAST_KEYS})
    dtypes = ("float32", "float16")
    requires = ("executorch",)

    # The largest size of each dynamic dimension. `write_graph` sets it for `export`.
    _bounds: dict[str, int]

    @property
    def is_library_folder(self) -> bool:
        """Whether it is a folder with the program and metadata, under a name that its kind knows."""
        ending = folder_ending(self.job)
        return bool(ending) and self.job.file.endswith(ending)

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        # A new name needs no build, unless it makes a folder of the file.
        layout = {"its layout": "folder"} if self.is_library_folder else {}
        return super().fingerprint(materials) | layout

    def libraries(self) -> tuple[str, ...]:
        return ("executorch", "numpy", "torch")

    def workarounds(self) -> dict[str, dict[str, Any]]:
        found = super().workarounds()
        if self.options.backend != "portable":
            found["with `backend: portable`, which is slower"] = {"backend": "portable"}
        return found

    def write_graph(self, materials: Materials, path: Path) -> Details:
        self._bounds = self._largest_sizes(materials)
        return super().write_graph(materials, path) | {"bounds": self._bounds}

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        from weightsmith.formats.runtime.capture import program_file

        if self.is_library_folder:
            path.mkdir(exist_ok=True)
            write_in_folder(self.kind_files(self.materials), path)
        graph, details = self.cast(graph)
        # `forward` takes its inputs by position, so methods of their own give the names.
        names = {
            "input_names": json.dumps([port.name for port in graph.inputs]),
            "output_names": json.dumps([port.name for port in graph.outputs]),
        }
        with program_file(graph, self._bounds) as source, _explaining_dtypes(graph):
            declined, fixed = tools.call(
                convert, source=source, path=_program_in(path), backend=self.options.backend, names=names
            )
        self._refuse_fixed_axes(graph, fixed)
        if declined:
            return details | {"portable_operators": declined}
        return details

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return tools.serve(load, path=_program_in(path), output_names=port_names(self.details["outputs"]))

    def check_kind_files(self, materials: Materials, path: Path) -> None:
        if self.is_library_folder:
            super().check_kind_files(materials, path)

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        return replace(super().check_plan(materials, path, details), largest_sizes=details["bounds"])

    def summary(self, details: Details) -> str:
        # The line has the declared ranges already.
        declared = [dim for dim, limits in details.get("size_ranges", {}).items() if "max" in limits]
        bounds = (f"{dim} up to {size}" for dim, size in details["bounds"].items() if dim not in declared)
        backend: str = self.options.backend
        if declined := details.get("portable_operators"):
            backend += f" (portable: {' '.join(declined)})"
        return ", ".join(filter(None, [backend, super().summary(details), *bounds]))

    def _refuse_fixed_axes(self, graph: Graph, fixed: list[list[int]]) -> None:
        """Lowering breaks operators into simpler ones, and silently fixes a size that this loops over."""
        import torch

        lost = []
        for axes, indices in zip(graph.dynamic_axes(), fixed, strict=True):
            lost += [name for index, name in axes.items() if index in indices and name not in lost]
        if not lost:
            return
        message = f"executorch has fixed the size of {listing(lost)} while lowering the graph."
        modules = graph.module.model.named_modules()
        recurrent = [
            f"'{name}' ({type(each).__name__})"
            for name, each in modules
            if isinstance(each, torch.nn.RNNBase)
        ]
        if recurrent:
            message += f" It has no recurrent layers, and writes out each step of {listing(recurrent, 3)}."
        kept = [dim for dim in self.dynamic_dims() if dim not in lost]
        value = f"[{', '.join(kept)}]" if kept else "false"
        raise CheckError(f"{message} Set `dynamic: {value}`.")

    def _largest_sizes(self, materials: Materials) -> dict[str, int]:
        """Memory is planned ahead, so an axis needs a bound: its `max`, or the largest checked size."""
        from weightsmith.checks.cases import Cases
        from weightsmith.checks.samples import Sampling

        dynamic = self.dynamic_dims()
        if not dynamic:
            return {}
        inputs = materials.test_inputs(dynamic)
        checked = [case.dims for case in islice(inputs.sample_inputs(Sampling(1, steps=1)), 1)]
        # Each step adds to a state that grows.
        checked += [case.dims for case in Cases(inputs.model, dynamic, inputs.usual).outlines]
        largest = {dim: max(sizes[dim] for sizes in checked) for dim in dynamic}
        if declared := {dim: each.max for dim, each in self.size_ranges().items() if each.max is not None}:
            # An axis such as `past + new` has to hold the largest sizes of its operands together.
            dims = self.job.spec.dims
            operands = {
                dim: size for dim, size in (checked[-1] | largest).items() if not isinstance(dims[dim], str)
            }
            with suppress(SizeError):
                derived = derive(dims, operands | declared)
                largest = {dim: max(size, derived[dim]) for dim, size in largest.items()}
            largest |= declared
        # torch.export assumes sizes of 2 or more.
        return {dim: max(2, size) for dim, size in largest.items()}


def _program_in(path: Path) -> Path:
    """The file itself, or the program in a library's folder."""
    return path / _PROGRAM if path.is_dir() else path


def _describe_ports(method: FlatTable, field: int, names_method: FlatTable | None) -> list[str]:
    """A line for each input or output. Without the method that gives their names, they are numbered."""
    values = method.tables(_METHOD_VALUES)
    ports = [values[index] for index in method.array(field, "<i4")]
    names = range(len(ports))
    if names_method:
        constant = names_method.tables(_METHOD_VALUES)[0].table(_VALUE_CONTENT)
        names = json.loads(constant.text(_NAME))
    return [_describe_port(name, port) for name, port in zip(names, ports, strict=False)]


def _describe_port(name: object, value: FlatTable) -> str:
    if value.number(_VALUE_TYPE, size=1) != _TENSOR_VALUE:
        return f"{name}: no tensor"
    tensor = value.table(_VALUE_CONTENT)
    dtype = _DTYPES.get(tensor.number(_TENSOR_DTYPE, size=1), "?")
    shape = tensor.array(_TENSOR_SHAPE, "<i4").tolist()
    if tensor.number(_TENSOR_DYNAMISM, size=1):
        return f"{name}: {dtype} up to {shape}"
    return f"{name}: {dtype} {shape}"


@contextmanager
def _explaining_dtypes(graph: Graph) -> Iterator[None]:
    """Name the modules where ExecuTorch has an operator, but not for the types that it is given."""
    from weightsmith.formats.runtime.failures import ExportError, modules_making, modules_using

    try:
        yield
    except ToolError as error:
        refused = _REFUSED_DTYPES.search(error.full_message)
        if refused is None:
            raise
        operator, dtypes = refused[1], dict.fromkeys(re.findall(r"torch\.(\w+)", refused[2]))
        if any(dtype.startswith("complex") for dtype in dtypes):
            cause = f"executorch doesn't support {operator} on complex tensors"
            if modules := modules_making(graph, lambda tensor: tensor.is_complex()):
                cause += f", which are made in {listing(modules, 3)}"
            raise ExportError(f"{cause}.", lacks_operator=True) from None
        cause = f"executorch doesn't support {operator} with {listing(dtypes)}"
        if modules := modules_using(graph, operator):
            cause += f", used by {listing(modules, 3)}"
        raise ExportError(f"{cause}.") from None
