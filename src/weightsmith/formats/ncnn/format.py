"""`format: ncnn`: a .param and a .bin, converted by pnnx."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.ncnn.tools import convert, load
from weightsmith.formats.runtime.files import files_beside, find_graph_files, graph_file, graph_prefix
from weightsmith.formats.runtime.format import Dynamic, Loaded, RuntimeFormat, RuntimeOptions
from weightsmith.formats.runtime.kind_files import write_in_folder
from weightsmith.formats.viewer import Contents, Viewer
from weightsmith.schema.base import doc
from weightsmith.toolchains.toolchain import ToolCrashError, UnsupportedOperatorsError

if TYPE_CHECKING:
    from weightsmith.checks.plan import CheckPlan
    from weightsmith.formats.materials import Materials
    from weightsmith.models.graph import Graph
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.runner import Runner
    from weightsmith.toolchains.toolchain import Toolchain


# The first line of a .param.
_MAGIC = b"7767517"
# pnnx's names for what ncnn has layers for, but not with any number of axes.
_RESHAPES = {"Tensor.reshape", "Tensor.view", "Tensor.permute", "torch.transpose", "torch.unsqueeze"}


class NcnnOptions(RuntimeOptions, frozen=True, kw_only=True):
    """The keys of `format: ncnn`."""

    dynamic: Annotated[
        bool | tuple[str, ...] | None, doc("The named dimensions that take any size. Default: none.")
    ] = None


class NcnnViewer(Viewer):
    """Reads the inputs, outputs and layers in a .param. The .bin has no index, so no tensors are listed."""

    title = "an ncnn model"

    def recognizes(self, path: Path) -> bool:
        return bool(find_graph_files(path, ".param", _MAGIC))

    def contents(self, path: Path) -> Contents:
        files = find_graph_files(path, ".param", _MAGIC)
        properties = {}
        for file in files:
            for key, value in _describe_graph(file).items():
                properties[graph_prefix(file, files) + key] = value
        return Contents(properties, beside=files_beside(path, files))


class NcnnFormat(RuntimeFormat[NcnnOptions]):
    """Converts a TorchScript trace. Every size is fixed, but for those that `dynamic` lists."""

    options_type = NcnnOptions
    is_renamable = True
    viewer = NcnnViewer
    honours = frozenset({"dynamic", "dtype"})
    dtypes = ("float32", "float16")
    requires = ("ncnn", "pnnx")

    # Inputs of other sizes than the example's, if pnnx is to keep those sizes open. It is for `export`.
    _other_inputs: Tensors | None = None

    def dynamic_key(self) -> Dynamic:
        # Many models convert only at fixed sizes, and those files have fewer layers.
        return self.options.dynamic or False

    def write_graph(self, materials: Materials, path: Path) -> Details:
        if self.dynamic_dims():
            return self._write_dynamic(materials, path)
        details = super().write_graph(materials, path)
        if sizes := materials.model().example().dims:
            details["fixed_sizes"] = {dim: sizes[dim] for dim in self.job.spec.named_dims}
        return details

    def _write_dynamic(self, materials: Materials, path: Path) -> Details:
        """Write the first of pnnx's two conversions that is right at other sizes.

        Given a second set of sizes, it keeps the arithmetic on them, but has no layers for some of that.
        Given one, it makes them constants. That does no harm where they only serve to broadcast, say.
        """
        from weightsmith.formats.ncnn.sizes import SizeTrial
        from weightsmith.formats.runtime.failures import ExportError
        from weightsmith.formats.runtime.runner import running

        trial = SizeTrial(materials, self.dynamic_dims())

        def attempt(other_inputs: Tensors | None) -> Details:
            self._other_inputs = other_inputs
            details = RuntimeFormat.write_graph(self, materials, path)
            details["outputs"] = [port | {"shape": trial.shapes[port["name"]]} for port in details["outputs"]]
            return details

        def opened(details: Details) -> AbstractContextManager[Runner]:
            self.details = details
            return running(
                materials.model(), partial(self._serve, path, self.tools, half=False, rounded=False)
            )

        cause = ""
        try:
            details = attempt(trial.other_inputs())
            if trial.fault(opened(details)) is None:
                return details
        except ExportError as error:
            cause = f"With sizes that vary, {error.cause}"
        try:
            details = attempt(None)
        except ExportError as error:
            # A layer with a frozen batch can crash ncnn on the very example.
            if cause and isinstance(error.__cause__, ToolCrashError):
                raise ExportError(cause) from error
            raise
        fault = trial.fault(opened(details))
        # The checks report a file that is wrong at its own sizes too, and what the recipe accepts.
        if (
            fault is None
            or fault.code in self.options.check.accept
            or not trial.passes_example(opened(details))
        ):
            return details
        sentences = [
            f"ncnn can't take this model at any {listing(self.dynamic_dims())}: {fault.symptom}",
            "" if fault.is_explained else trial.frozen_by() or cause or self._likely_cause(materials),
            fault.remedy,
            "For several fixed sizes, add an artifact with its own `dims` for each.",
        ]
        raise CheckError(" ".join(filter(None, sentences)))

    def _likely_cause(self, materials: Materials) -> str:
        """For a file that is wrong at another size, although nothing is known to be frozen."""
        from weightsmith.formats.ncnn.sizes import modules_pooling_with_ceil_mode

        with self.exporting(materials) as source, source.model.isolated():
            modules = modules_pooling_with_ceil_mode(source.graph())
        if modules:
            return (
                "At some sizes ncnn's pooling with ceil_mode has other windows at the edge than torch's, "
                f"and it is used by {listing(modules, 3)}."
            )
        return "Either pnnx has put a size of the example into a layer, or a layer differs at this size."

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        return replace(super().check_plan(materials, path, details), rounds_scale_factors=True)

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        from weightsmith.formats.runtime.capture import trace_file

        _refuse_unusable_names([port.name for port in (*graph.inputs, *graph.outputs)])
        inputs = {port.name: tensor for port, tensor in zip(graph.inputs, graph.example, strict=True)}
        results = graph.module.outputs(*(tensor.clone() for tensor in graph.example))
        outputs = {port.name: result.detach() for port, result in zip(graph.outputs, results, strict=True)}
        param_file = self._param_file(path)
        param_file.parent.mkdir(exist_ok=True)
        write_in_folder(self.kind_files(self.materials), path)
        with trace_file(graph) as source, _explaining_limits(graph):
            batch_axes = tools.call(
                convert,
                source=source,
                path=param_file,
                half=self.is_half,
                inputs=inputs,
                outputs=outputs,
                other_inputs=self._other_inputs,
            )
        # `load` needs each output's shape, which ncnn doesn't keep exactly.
        ports = [port.as_data() | {"shape": list(outputs[port.name].shape)} for port in graph.outputs]
        return {"outputs": ports, "batch_axes": batch_axes}

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return self._serve(path, tools, half=self.is_half, rounded=False)

    def may_run_in_float16(self) -> bool:
        # ncnn does so by default on ARM and on GPUs, and can't on x86.
        return self.is_half

    def load_rounded(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return self._serve(path, tools, half=False, rounded=True)

    def summary(self, details: Details) -> str:
        parts = []
        if self.is_half:
            parts.append("float16 weights")
        if sizes := details.get("fixed_sizes"):
            parts.append("only for " + " ".join(f"{dim}={size}" for dim, size in sizes.items()))
        return ", ".join(parts)

    def _serve(
        self, path: Path, tools: Toolchain, half: bool, rounded: bool
    ) -> AbstractContextManager[Loaded]:
        return tools.serve(
            load,
            path=self._param_file(path),
            half=half,
            rounded=rounded,
            threads=self.materials.session().threads,
            batch_axes=self.details["batch_axes"],
            outputs=self.details["outputs"],
        )

    def _param_file(self, path: Path) -> Path:
        return graph_file(path, self.materials.graph, ".param")


@contextmanager
def _explaining_limits(graph: Graph) -> Iterator[None]:
    """Give the cause where the name of a layer that pnnx has left unconverted would mislead."""
    from weightsmith.formats.ncnn.sizes import modules_computing_with_sizes
    from weightsmith.formats.runtime.failures import ExportError, modules_making

    try:
        yield
    except UnsupportedOperatorsError as error:
        operators = set(error.args)
        if operators == {"pnnx.Expression"} and (modules := modules_computing_with_sizes(graph)):
            cause = f"ncnn can't compute with a size, as in `x / (h * w)`, in {listing(modules, 3)}."
            raise ExportError(cause) from None
        if operators <= _RESHAPES and (modules := modules_making(graph, lambda tensor: tensor.dim() > 5)):
            cause = f"ncnn's tensors have a batch and at most 4 axes, and {listing(modules, 3)} makes more."
            raise ExportError(cause, lacks_operator=True) from None
        raise


def _refuse_unusable_names(names: list[str]) -> None:
    for name in names:
        # A name can't hold a space, which separates the fields of a .param, or be a number, which pnnx
        # uses itself.
        if not re.fullmatch(r"(?!\d+$)\S{1,255}", name) or names.count(name) > 1:
            raise WeightsmithError(
                f"ncnn can't keep the name '{name}'. Each input and output needs a name of its own, "
                "which has no spaces and is not a number."
            )


def _describe_graph(file: Path) -> dict[str, Any]:
    """A .param's inputs and outputs, and how many layers of each type it has."""
    _, counts, *lines = file.read_text(encoding="utf-8").splitlines()
    layers = [line.split() for line in lines if line.strip()]
    declared = int(counts.split()[0])
    if len(layers) != declared:
        raise ValueError(f"{file.name} has {len(layers)} of its {declared} layers")

    inputs: list[str] = []
    produced: list[str] = []
    consumed: set[str] = set()
    layer_types: Counter[str] = Counter()
    # After its two counts, a line has the blobs that the layer reads, those that it writes, and its settings.
    for layer_type, _name, input_count, output_count, *fields in layers:
        consumed.update(fields[: int(input_count)])
        written = fields[int(input_count) :][: int(output_count)]
        if layer_type == "Input":
            inputs += written
        else:
            produced += written
            layer_types[layer_type] += 1
    outputs = [blob for blob in produced if blob not in consumed]
    return {"inputs": inputs, "outputs": outputs, "layers": dict(layer_types.most_common())}
