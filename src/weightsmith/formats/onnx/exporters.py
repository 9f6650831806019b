"""torch's two exporters behind one call."""

import ast
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnx_ir.tensor_adapters import TorchTensor

from weightsmith.errors import CheckError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.names import ROOT, restore_names
from weightsmith.formats.onnx.ports import Signature, name_ports
from weightsmith.formats.onnx.tied_weights import share_transposed
from weightsmith.models.graph import Graph

# Above this opset, the TorchScript exporter still writes older operators, under the newer number.
LAST_TORCHSCRIPT_OPSET = 20


@dataclass(frozen=True)
class Request:
    graph: Graph
    # The graph's ports under their names in the file.
    signature: Signature
    # The inputs at the recipe's first sizes.
    first: tuple[torch.Tensor, ...]
    opset: int
    fold_constants: bool


@dataclass(frozen=True)
class Export:
    model: ir.Model
    # False if it is known that the code turned no tensor or size into a Python value.
    may_freeze: bool = True


class _Traced(torch.nn.Module):
    """The graph under a name that can be told from the model's own, and so be taken out of the file."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.add_module(ROOT, graph.module.model)
        self.training = False
        self._outputs = graph.module.outputs

    def train(self, mode: bool = True) -> "_Traced":
        # Exporters switch modes, and the model is shared with other artifacts.
        return self

    # Not *inputs: torch 2.9's dynamo can't write its guards for those.
    def forward(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return self._outputs(*inputs)


def export(exporter: str, request: Request, scratch: Path) -> Export:
    scratch.mkdir(parents=True)
    made = _EXPORTERS[exporter](request, scratch)
    graph = made.model.graph
    passes.InlinePass()(made.model)
    passes.IdentityEliminationPass()(made.model)
    passes.OutputFixPass()(made.model)
    passes.RemoveUnusedNodesPass()(made.model)
    restore_names(graph, request.graph.module.model.state_dict().keys())
    share_transposed(graph)
    signature = request.signature
    name_ports(graph, [port.name for port in signature.inputs], [port.name for port in signature.outputs])
    return made


def _torchscript(request: Request, scratch: Path) -> Export:
    if request.opset > LAST_TORCHSCRIPT_OPSET:
        raise CheckError(f"it has no opset above {LAST_TORCHSCRIPT_OPSET}")
    # Stand-ins, since the exporter alters a name that it has used itself.
    names = [f"weightsmith_input_{index}" for index in range(len(request.signature.inputs))]
    # A size of 1 does this exporter no harm, but an empty tensor drops out of its graph.
    example = request.first if all(tensor.numel() for tensor in request.first) else request.graph.example
    with warnings.catch_warnings(record=True) as caught, _withholding_weights() as withheld:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=torch.jit.TracerWarning, module=r"(?!torch\.)")  # type: ignore[attr-defined]
        traced: Any = _Traced(request.graph)
        if any(isinstance(module, torch.jit.ScriptModule) for module in traced.modules()):
            # The exporter's own tracing refuses to call a scripted submodule.
            traced = torch.jit.trace(traced, _arguments(example), check_trace=False)  # type: ignore[no-untyped-call]
            # Otherwise the exporter changes graphs that module instances share, and a later export gets other
            # names.
            torch._C._jit_pass_inline(traced.graph)
        torch.onnx.export(
            traced,
            _arguments(example),
            str(scratch / "model.onnx"),
            dynamo=False,
            opset_version=request.opset,
            input_names=names,
            dynamic_axes=dict(zip(names, request.graph.dynamic_axes(), strict=True)),
            do_constant_folding=request.fold_constants,
        )
    model = files.load(scratch / "model.onnx")
    for value, _ in files.initializers(model):
        if (weight := withheld.get(value.name or "")) is not None:
            value.const_value, value.shape = TorchTensor(weight, value.name), ir.Shape(weight.shape)
    # It drops the inputs that the model ignores, and callers pass them all the same.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, port in zip(names, request.signature.inputs, strict=True):
        dtype = ir.DataType.from_numpy(np.dtype(port.dtype))
        unused = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(port.shape or ()))
        model.graph.inputs.append(kept.get(name, unused))
    return Export(model, any(each.category.__name__ == "TracerWarning" for each in caught))


@contextmanager
def _withholding_weights() -> Iterator[dict[str, torch.Tensor]]:
    """Keeps the weights from the passes that would only copy them, and gives them by name.

    Shape inference copies a node's weights twice, and keeps what it folds. Writing copies them four times.
    """
    core: Any = torch._C
    infer = core._jit_pass_onnx_graph_shape_type_inference
    last_pass, withheld = core._jit_pass_onnx_deduplicate_initializers, {}

    def infer_from_types(graph: Any, weights: dict[str, Any], opset: int) -> None:
        infer(graph, {name: each for name, each in weights.items() if not _gives_no_shape(each)}, opset)

    def withhold(*arguments: Any) -> dict[str, Any]:
        weights: dict[str, Any] = last_pass(*arguments)
        withheld.update(
            {n: each.detach() for n, each in weights.items() if each.nbytes >= files.SMALLEST_LEFT}
        )
        return weights | {name: each.new_empty(0) for name, each in withheld.items()}

    core._jit_pass_onnx_graph_shape_type_inference = infer_from_types
    core._jit_pass_onnx_deduplicate_initializers = withhold
    try:
        yield withheld
    finally:
        core._jit_pass_onnx_graph_shape_type_inference = infer
        core._jit_pass_onnx_deduplicate_initializers = last_pass


def _gives_no_shape(weight: Any) -> bool:
    """No size is computed from the values of a large weight."""
    is_float = isinstance(weight, torch.Tensor) and weight.is_floating_point()
    return is_float and weight.nbytes >= files.SMALLEST_LEFT


def _dynamo(request: Request, scratch: Path) -> Export:
    axes = request.graph.dynamic_axes()
    program: Any = torch.onnx.export(
        _Traced(request.graph),
        _arguments(request.graph.example),
        dynamo=True,
        opset_version=request.opset,
        dynamic_shapes=(tuple(axes),) if any(axes) else None,
        optimize=request.fold_constants,
        artifacts_dir=scratch,
        verbose=False,
    )
    model: ir.Model = program.model
    if model.opset_imports[""] != request.opset:
        from onnxscript.version_converter import convert_version

        # It converts before it optimizes, and so stumbles over operators that are gone by now.
        convert_version(model, request.opset, fallback=True)
    for node in model.graph.all_nodes():
        # The one thing worth keeping from its metadata: the module that each node comes from.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 1 and scopes[-2].startswith(f"{ROOT}."):
            node.name = f"/{scopes[-2]}/{node.op_type}"
    for value, tensor in files.initializers(model):
        # Its tensors are the model's own parameters, which may be holding other weights for now.
        if isinstance(raw := getattr(tensor, "raw", None), torch.Tensor):
            value.const_value = type(tensor)(raw.detach(), name=tensor.name)  # type: ignore[call-arg]
    return Export(model)


def _arguments(inputs: tuple[torch.Tensor, ...]) -> tuple[tuple[torch.Tensor, ...]]:
    """Copies, since the model may write to its inputs."""
    return (tuple(tensor.clone() for tensor in inputs),)


_EXPORTERS: dict[str, Callable[[Request, Path], Export]] = {"torchscript": _torchscript, "dynamo": _dynamo}
