"""`simplify`, through onnxslim."""

import onnx_ir as ir

from weightsmith.errors import WeightsmithError, missing_extra


def simplify(model: ir.Model) -> ir.Model:
    try:
        import onnxslim
    except ImportError:
        raise missing_extra("simplify", "onnxslim", "simplify") from None
    try:
        simpler = ir.from_proto(onnxslim.slim(ir.to_proto(ir.external_data.load_to_model(model))))
    except Exception as error:
        raise WeightsmithError(
            f"simplify: onnxslim fails on this graph ({error!r}). Leave it out."
        ) from error
    assert isinstance(simpler, ir.Model)
    # It drops the inputs that nothing reads, and callers pass them all the same.
    kept = {value.name: value for value in simpler.graph.inputs}
    simpler.graph.inputs.clear()
    simpler.graph.inputs.extend(
        kept.get(value.name) or ir.Value(name=value.name, type=value.type, shape=value.shape)
        for value in model.graph.inputs
    )
    return simpler
