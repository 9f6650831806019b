"""The order of the steps: export or load, simplify, halve or quantize, append, scrub, save."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import onnx_ir as ir

from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx import initializers as trailing
from weightsmith.formats.onnx.cleanup import scrub
from weightsmith.formats.onnx.export import choose_export
from weightsmith.formats.onnx.layers import kept_nodes
from weightsmith.formats.onnx.ports import name_ports, read_signature
from weightsmith.formats.onnx.quantization.quantize import quantize, warn_of_own_operators
from weightsmith.formats.onnx.random_ops import seed_nodes, unseed_nodes
from weightsmith.formats.onnx.runtime import Runtime
from weightsmith.formats.onnx.settings import Settings, check_count, check_distinct
from weightsmith.models.graph import Graph

Holding = Callable[[], AbstractContextManager[object]]


def write_onnx(
    make_graph: Callable[[], Graph] | None,
    settings: Settings,
    materials: Materials,
    runtime: Runtime,
    path: Path,
    holding: Holding = nullcontext,
) -> Details:
    """Without a graph, it starts from the parent's file, whose weights the model has inside `holding`."""
    options = settings.options
    arrays = trailing.read_arrays(options.initializers, materials.root)
    # On the artifacts' disk, which has room for a model, and where a killed build's debris is cleared.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        scratch = Path(folder)
        finished = None
        if make_graph is None:
            assert materials.parent is not None
            model = files.load(materials.parent.path)
            details = {key: value for key, value in materials.parent.details.items() if key != "warnings"}
            inherited = trailing.detach(model.graph, trailing.names_in_order(details["initializers"]))
            # The parent's appended initializers stay last, where its consumers look for them.
            arrays = {name: arrays[name] for name in arrays if name not in inherited} | (inherited | arrays)
            _rename_ports(settings, model.graph)
        else:
            chosen, details = choose_export(make_graph, settings, materials, runtime, scratch / path.name)
            model = files.load(chosen.path)
            if not (options.simplify or options.dtype == "float16" or options.quantize or arrays):
                finished = chosen.path
        signature = read_signature(model.graph)
        check_distinct([*(port.name for port in (*signature.inputs, *signature.outputs)), *arrays])
        if finished:
            files.move(finished, path)
        else:
            runtime.close()
            seed_nodes(model)
            model = _run_passes(settings, materials, model, details, scratch, holding)
            unseed_nodes(model)
            # Passes infer shapes anew, and lose the names of the outputs' axes.
            for value, port in zip(model.graph.outputs, signature.outputs, strict=True):
                value.shape = ir.Shape(port.shape or ())
            trailing.append(model.graph, arrays)
            scrub(model, settings.metadata)
            files.save(model, path)
        warn_of_own_operators(model, materials)
        return details | {
            "opset": model.opset_imports[""],
            "inputs": [port.as_data() for port in signature.inputs],
            "outputs": [port.as_data() for port in signature.outputs],
            "nodes": len(model.graph),
            "initializers": trailing.describe(arrays),
        }


def _run_passes(
    settings: Settings,
    materials: Materials,
    model: ir.Model,
    details: Details,
    scratch: Path,
    holding: Holding,
) -> ir.Model:
    options = settings.options
    if options.simplify:
        from weightsmith.formats.onnx.simplify import simplify

        materials.progress("simplifying")
        model = simplify(model)
    if options.dtype == "float16":
        from weightsmith.formats.onnx.half import halve
        from weightsmith.formats.onnx.precision import needing_float32

        materials.progress("converting to float16")
        trials = materials.trials(settings.dynamic)
        model, report = halve(
            model,
            options,
            lambda named: kept_nodes(named, materials, details),
            lambda named: needing_float32(named, trials, holding, scratch / "float32.onnx"),
        )
        details |= report
    if options.quantize:
        materials.progress("quantizing")
        model, report = quantize(model, settings, materials, details, scratch / "quantized")
        details |= report
    return model


def _rename_ports(settings: Settings, graph: ir.Graph) -> None:
    options, signature = settings.options, read_signature(graph)
    inputs = options.input_names or [port.name for port in signature.inputs]
    outputs = [port.name for port in signature.outputs]
    check_count("output", options.output_names, outputs)
    check_distinct([*inputs, *(options.output_names or outputs)])
    name_ports(graph, inputs, options.output_names or outputs)
