"""Writing an ONNX file, in this order: export or load, simplify, float16 or quantize, append, scrub, save."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import onnx_ir as ir

from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.cleanup import scrub
from weightsmith.formats.onnx.data_names import CONFIG, corrected_config
from weightsmith.formats.onnx.export import choose_export
from weightsmith.formats.onnx.initializers import (
    TrailingArrays,
    append_trailing,
    describe_trailing,
    detach_trailing,
    read_trailing,
)
from weightsmith.formats.onnx.layers import select_nodes
from weightsmith.formats.onnx.options import OnnxSettings
from weightsmith.formats.onnx.quantization.quantize import quantize, warn_of_onnxruntime_operators
from weightsmith.formats.onnx.random_ops import seed_nodes, unseed_nodes
from weightsmith.formats.onnx.runtime import Runtime
from weightsmith.formats.onnx.signature import name_ports, read_signature
from weightsmith.formats.onnx.transposed_products import shield_products
from weightsmith.formats.onnx.validation import require_distinct_names, require_one_name_each
from weightsmith.formats.runtime.export import Exportable
from weightsmith.models.runner import ModelRunner


def write_export(
    source: Exportable, settings: OnnxSettings, materials: Materials, runtime: Runtime, path: Path
) -> Details:
    """Export the model, apply the artifact's passes, and save the result at `path`."""
    options = settings.options
    arrays = read_trailing(options.initializers, materials.root)
    with _scratch_folder(path) as scratch:
        exported_path, details = choose_export(source, settings, materials, runtime, scratch / path.name)
        draft = _Draft(files.load(exported_path), details, arrays, settings, materials)
        if options.simplify or options.dtype == "float16" or options.quantize or arrays:
            # The export's session can't serve the checks, since the file gets other bytes.
            runtime.close()
            draft.apply_passes(nullcontext(source.model), scratch)
            draft.save(path)
        else:
            files.move(exported_path, path)
        return draft.report()


def write_variant(
    settings: OnnxSettings, materials: Materials, export_materials: Materials, path: Path
) -> Details:
    """Apply the artifact's passes to its parent's file, and save the result at `path`.

    `export_materials` are those of the ancestor that was exported. If that is pruned, the graph computes
    other values than the source model.
    """
    parent = materials.parent
    assert parent is not None
    own_arrays = read_trailing(settings.options.initializers, materials.root)
    model = files.load(parent.path)
    details = {key: value for key, value in parent.details.items() if key != "warnings"}
    inherited_arrays = detach_trailing(model.graph, details["initializers"])
    # The parent's arrays stay last, where its consumers look for them. The variant may replace their values.
    arrays = {name: array for name, array in own_arrays.items() if name not in inherited_arrays}
    for name, array in inherited_arrays.items():
        arrays[name] = own_arrays.get(name, array)
    _rename_ports(model.graph, settings)

    draft = _Draft(model, details, arrays, settings, materials)
    with _scratch_folder(path) as scratch:
        draft.apply_passes(export_materials.artifact_model(), scratch)
        draft.save(path)
        return draft.report()


def publish_data_file(path: Path) -> None:
    """In a library's folder: name the graph's data file as it is fetched, and list it in config.json."""
    files.rename_data_for_fetching(path)
    if content := corrected_config(path.parent):
        path.with_name(CONFIG).write_bytes(content)


class _Draft:
    """A graph on its way to the artifact's file, with the details for the manifest so far."""

    def __init__(
        self,
        model: ir.Model,
        details: Details,
        arrays: TrailingArrays,
        settings: OnnxSettings,
        materials: Materials,
    ) -> None:
        self._model = model
        self._details = details
        self._arrays = arrays
        self._settings = settings
        self._materials = materials
        self._signature = read_signature(model.graph)
        require_distinct_names([*self._signature.input_names, *self._signature.output_names, *arrays])

    def apply_passes(self, torch_model: AbstractContextManager[ModelRunner], scratch: Path) -> None:
        """Simplify, convert and quantize, as the options say.

        `torch_model` gives the model that has the graph's weights. Only float16 enters it, and only briefly.
        """
        options = self._settings.options
        seed_nodes(self._model.graph)
        if options.simplify:
            self._simplify()
        if options.dtype == "float16":
            self._convert_to_float16(torch_model, scratch)
        if options.quantize:
            self._quantize(scratch)
        unseed_nodes(self._model.graph)
        shield_products(self._model)
        # Passes infer shapes anew, and lose the names of the outputs' axes.
        for value, port in zip(self._model.graph.outputs, self._signature.outputs, strict=True):
            value.shape = ir.Shape(port.shape or ())

    def save(self, path: Path) -> None:
        append_trailing(self._model.graph, self._arrays)
        scrub(self._model, self._settings.metadata)
        files.save(self._model, path)

    def report(self) -> Details:
        """Warn of what the finished graph holds, and return its details."""
        warn_of_onnxruntime_operators(self._model, self._materials)
        return self._details | {
            "opset": self._model.opset_imports[""],
            "inputs": [port.as_data() for port in self._signature.inputs],
            "outputs": [port.as_data() for port in self._signature.outputs],
            "nodes": len(self._model.graph),
            "initializers": describe_trailing(self._arrays),
        }

    def _simplify(self) -> None:
        from weightsmith.formats.onnx.simplify import simplify

        self._materials.progress("simplifying")
        self._model = simplify(self._model)

    def _convert_to_float16(self, torch_model: AbstractContextManager[ModelRunner], scratch: Path) -> None:
        from weightsmith.formats.onnx.float16.convert import convert_to_float16, prepare_for_float16
        from weightsmith.formats.onnx.float16.keep_float32 import nodes_needing_float32

        self._materials.progress("converting to float16")
        test_inputs = self._materials.test_inputs(self._settings.dynamic)
        prepare_for_float16(self._model)
        named = select_nodes(self._model, self._materials, self._details, "keep_dtype")
        needed = nodes_needing_float32(self._model, test_inputs, torch_model, scratch / "float32.onnx")
        self._model, details = convert_to_float16(self._model, self._settings.options, named, needed)
        self._details |= details

    def _quantize(self, scratch: Path) -> None:
        self._materials.progress("quantizing")
        self._model, details = quantize(
            self._model, self._settings, self._materials, self._details, scratch / "quantized"
        )
        self._details |= details


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """A temporary folder beside `path`. That disk has room for a model, and is cleared after a kill."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder)


def _rename_ports(graph: ir.Graph, settings: OnnxSettings) -> None:
    """Apply a variant's own `input_names` and `output_names`."""
    options = settings.options
    signature = read_signature(graph)
    require_one_name_each("output", options.output_names, signature.output_names)
    input_names = options.input_names or signature.input_names
    output_names = options.output_names or signature.output_names
    require_distinct_names([*input_names, *output_names])
    name_ports(graph, input_names, output_names)
