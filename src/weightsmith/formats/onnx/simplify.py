"""`simplify`, through onnxslim."""

import onnx_ir as ir

from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.random_ops import is_random


def simplify(model: ir.Model) -> ir.Model:
    try:
        import onnxslim
    except ImportError:
        raise missing_extra("simplify", "onnxslim", "simplify") from None
    inputs = list(model.graph.inputs)
    hidden = _hide_largest(model)
    _keep_from_folding(model.graph)
    try:
        proto = onnxslim.slim(ir.to_proto(ir.external_data.load_to_model(model)))
    except Exception as error:
        raise WeightsmithError(
            f"simplify: onnxslim fails on this graph ({error!r}). Leave it out."
        ) from error
    simpler = ir.serde.deserialize_model(proto)
    for node in filter(is_random, simpler.graph.all_nodes()):
        node.resize_inputs(len(node.inputs) - 1)
    kept = {value.name: value for value in simpler.graph.inputs}
    # It drops the inputs that nothing reads, and callers pass them all the same.
    simpler.graph.inputs.clear()
    simpler.graph.inputs.extend(
        kept.get(value.name) or ir.Value(name=value.name, type=value.type, shape=value.shape)
        for value in inputs
    )
    for name, tensor in hidden.items():
        if name in kept:
            kept[name].const_value = tensor
            simpler.graph.register_initializer(kept[name])
    return simpler


def _keep_from_folding(graph: ir.Graph) -> None:
    """onnxslim would freeze noise of a fixed shape, so each random node gets an unknown last input."""
    if nodes := [node for node in graph.all_nodes() if is_random(node)]:
        graph.inputs.append(unknown := ir.val("weightsmith_unknown", ir.DataType.FLOAT, ir.Shape([1])))
        for node in nodes:
            node.resize_inputs(len(node.inputs) + 1)
            node.replace_input_with(len(node.inputs) - 1, unknown)


def _hide_largest(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """onnxslim serializes the model, so weights that don't fit in a file pass through it as inputs."""
    graph, hidden = model.graph, {}
    # Folding needs some room too.
    excess = files.size_bound(model) - files.LARGEST_FILE * 3 // 4
    for value, tensor in sorted(files.initializers(model), key=lambda pair: -pair[1].nbytes):
        if excess > 0 and value.graph is graph and tensor.nbytes >= files.SMALLEST_EXTERNAL:
            hidden[value.name or ""] = tensor
            del graph.initializers[value.name or ""]
            value.const_value, value.shape, value.dtype = None, ir.Shape(tensor.shape.numpy()), tensor.dtype
            graph.inputs.append(value)
            excess -= tensor.nbytes
    return hidden
