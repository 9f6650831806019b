"""The key `simplify`, which runs onnxslim."""

import onnx_ir as ir

from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.failures import cause_of, failing_module, in_module
from weightsmith.formats.onnx.graph import name_of
from weightsmith.formats.onnx.random_ops import random_nodes


def simplify(model: ir.Model) -> ir.Model:
    """A simplified model with the same inputs. The given one is of no use afterwards."""
    try:
        import onnxslim
    except ImportError:
        raise missing_extra("simplify", "onnxslim", "simplify") from None
    inputs = list(model.graph.inputs)
    withheld = _withhold_largest_weights(model)
    _protect_random_nodes(model.graph)
    try:
        proto = onnxslim.slim(ir.to_proto(ir.external_data.load_to_model(model)))
    except Exception as error:
        module = failing_module(error, model.graph)
        where = "on this graph" if module is None else in_module(module)
        raise WeightsmithError(
            f"simplify: onnxslim fails {where}: {type(error).__name__}: {cause_of(error)} "
            "Remove `simplify`: the file is right without it."
        ) from error

    simplified = ir.serde.deserialize_model(proto)
    for node in random_nodes(simplified.graph):
        node.resize_inputs(len(node.inputs) - 1)
    _restore_inputs(simplified.graph, inputs, withheld)
    return simplified


def _withhold_largest_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Turn weights into inputs until the model fits in one protobuf, which onnxslim needs. Returns them."""
    graph = model.graph
    withheld = {}
    # Folding needs some room too.
    excess = files.size_bound(model) - files.LARGEST_FILE * 3 // 4
    largest_first = sorted(files.initializers(model), key=lambda pair: -pair[1].nbytes)
    for value, tensor in largest_first:
        if excess > 0 and value.graph is graph and tensor.nbytes >= files.SMALLEST_EXTERNAL:
            withheld[name_of(value)] = tensor
            del graph.initializers[name_of(value)]
            value.const_value = None
            value.shape = ir.Shape(tensor.shape.numpy())
            value.dtype = tensor.dtype
            graph.inputs.append(value)
            excess -= tensor.nbytes
    return withheld


def _protect_random_nodes(graph: ir.Graph) -> None:
    """Give each random node an unknown last input. onnxslim would fold one whose shape is fixed."""
    nodes = random_nodes(graph)
    if not nodes:
        return
    unknown = ir.val("weightsmith_unknown", ir.DataType.FLOAT, ir.Shape([1]))
    graph.inputs.append(unknown)
    for node in nodes:
        node.resize_inputs(len(node.inputs) + 1)
        node.replace_input_with(len(node.inputs) - 1, unknown)


def _restore_inputs(graph: ir.Graph, inputs: list[ir.Value], withheld: dict[str, ir.TensorProtocol]) -> None:
    """Give the simplified graph the original's inputs, and make the withheld weights initializers again."""
    remaining = {value.name: value for value in graph.inputs}
    graph.inputs.clear()
    for value in inputs:
        if value.name in remaining:
            graph.inputs.append(remaining[value.name])
        else:
            # onnxslim drops the inputs that nothing reads, but callers pass them all the same.
            graph.inputs.append(ir.Value(name=value.name, type=value.type, shape=value.shape))
    for name, tensor in withheld.items():
        if name in remaining:
            remaining[name].const_value = tensor
            graph.register_initializer(remaining[name])
