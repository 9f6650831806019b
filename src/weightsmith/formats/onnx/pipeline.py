"""The order of the steps: export or load, simplify, halve or quantize, append, scrub, save."""

import tempfile
from pathlib import Path

import onnx_ir as ir

from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files, trailing
from weightsmith.formats.onnx.choice import choose_export
from weightsmith.formats.onnx.format import OnnxFormat, check_count, check_distinct
from weightsmith.formats.onnx.ports import name_ports, read_signature
from weightsmith.formats.onnx.scrub import scrub


def write_onnx(format_: OnnxFormat, materials: Materials, path: Path) -> Details:
    options = format_.options
    arrays = trailing.read_arrays(options.initializers, materials.root)
    # On the artifacts' disk, which has room for a model, and where a killed build's debris is cleared.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        scratch = Path(folder)
        finished = None
        if format_.base and materials.parent:
            model, details = files.load(materials.parent.path), dict(materials.parent.details)
            inherited = trailing.detach(model.graph, trailing.names_in_order(details["initializers"]))
            # The export's own stay last, where its consumers look for them.
            arrays = {name: arrays[name] for name in arrays if name not in inherited} | (inherited | arrays)
            _rename_ports(format_, model.graph)
        else:
            chosen, details = choose_export(format_, materials, scratch / path.name)
            model = chosen.model
            if not (options.simplify or options.dtype == "float16" or options.quantize or arrays):
                finished = chosen.path
        signature = read_signature(model.graph)
        check_distinct([*(port.name for port in (*signature.inputs, *signature.outputs)), *arrays])
        if finished:
            files.move(finished, path)
        else:
            format_.runtime.close()
            model = _run_passes(format_, materials, model, details, scratch)
            # Passes infer shapes anew, and lose the names of the outputs' axes.
            for value, port in zip(model.graph.outputs, signature.outputs, strict=True):
                value.shape = ir.Shape(port.shape or ())
            trailing.append(model.graph, arrays)
            scrub(model, format_.metadata)
            files.save(model, path)
        return details | {
            "opset": model.opset_imports[""],
            "inputs": [port.as_data() for port in signature.inputs],
            "outputs": [port.as_data() for port in signature.outputs],
            "nodes": len(model.graph),
            "initializers": trailing.describe(arrays),
        }


def _run_passes(
    format_: OnnxFormat, materials: Materials, model: ir.Model, details: Details, scratch: Path
) -> ir.Model:
    options = format_.options
    if options.simplify:
        from weightsmith.formats.onnx.simplify import simplify

        materials.progress("simplifying")
        model = simplify(model)
    if options.dtype == "float16":
        from weightsmith.formats.onnx.half import halve

        materials.progress("converting to float16")
        model, report = halve(model, options)
        details |= report
    if options.quantize:
        from weightsmith.formats.onnx.quantize import quantize

        materials.progress("quantizing")
        model, report = quantize(model, options, materials, scratch / "quantized")
        details |= report
    return model


def _rename_ports(format_: OnnxFormat, graph: ir.Graph) -> None:
    options, signature = format_.options, read_signature(graph)
    inputs = options.input_names or [port.name for port in signature.inputs]
    outputs = [port.name for port in signature.outputs]
    check_count("output", options.output_names, outputs)
    check_distinct([*inputs, *(options.output_names or outputs)])
    name_ports(graph, inputs, options.output_names or outputs)
