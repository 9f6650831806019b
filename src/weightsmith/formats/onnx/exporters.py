"""torch's two ONNX exporters, TorchScript and dynamo, behind one call."""

import ast
import warnings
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
from weightsmith.formats.onnx.cleanup import WRAPPER_ATTRIBUTE, restore_names
from weightsmith.formats.onnx.exporter_internals import inline_calls, withholding_weights
from weightsmith.formats.onnx.graph import name_of
from weightsmith.formats.onnx.plain_weights import fold_computed_weights
from weightsmith.formats.onnx.signature import GraphSignature, name_ports
from weightsmith.formats.onnx.spectrograms import decomposing_spectrograms
from weightsmith.formats.onnx.tied_weights import share_transposed
from weightsmith.formats.onnx.translations import (
    dynamo_translations,
    pad_dilated_convolutions,
    torchscript_translations,
)
from weightsmith.formats.onnx.transposed_products import shield_products
from weightsmith.models.graph import Graph
from weightsmith.models.ports import Port

# Above this opset, the TorchScript exporter still writes older operators, under the newer number.
LAST_TORCHSCRIPT_OPSET = 20
# dynamo has to convert its graph to any older opset, which often fails.
DYNAMO_OPSET = 18


@dataclass(frozen=True)
class ExportRequest:
    """What to export, and how."""

    graph: Graph
    signature: GraphSignature
    # The inputs at the recipe's first sizes. Unlike `graph.example`, they may have sizes of 0 and 1.
    first_inputs: tuple[torch.Tensor, ...]
    opset: int
    fold_constants: bool
    # Whether the model calls `torch.stft` or `torch.istft`.
    has_spectrograms: bool


@dataclass(frozen=True)
class ExportedModel:
    """An exporter's result. Its large weights may be the torch model's own tensors."""

    model: ir.Model
    # False if it is known that the code turned no tensor or size into a Python value.
    may_freeze: bool = True


class _Wrapper(torch.nn.Module):
    """Holds the model under a name that can be told from the model's own, and so be removed from the file."""

    def __init__(self, request: ExportRequest) -> None:
        super().__init__()
        self.add_module(WRAPPER_ATTRIBUTE, request.graph.module.model)
        self.training = False
        self._outputs = request.graph.module.outputs
        self._has_spectrograms = request.has_spectrograms

    def train(self, mode: bool = True) -> "_Wrapper":
        # Exporters switch modes, and the model is shared with other artifacts.
        return self

    # Not *inputs: torch 2.9's dynamo can't write its guards for those.
    def forward(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        if not self._has_spectrograms:
            return self._outputs(*inputs)
        with decomposing_spectrograms():
            return self._outputs(*inputs)


def run_exporter(exporter: str, request: ExportRequest, scratch: Path) -> ExportedModel:
    """Export with `torchscript` or `dynamo`, and give the graph the model's and the recipe's names."""
    scratch.mkdir(parents=True)
    if exporter == "torchscript":
        exported = _export_with_torchscript(request, scratch)
    else:
        exported = _export_with_dynamo(request, scratch)
    model = exported.model
    passes.InlinePass()(model)
    passes.IdentityEliminationPass()(model)
    passes.OutputFixPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    if request.fold_constants:
        fold_computed_weights(model)
    shield_products(model)
    restore_names(model.graph, request.graph.module.model.state_dict().keys())
    share_transposed(model.graph)
    name_ports(model.graph, request.signature.input_names, request.signature.output_names)
    return exported


def _export_with_torchscript(request: ExportRequest, scratch: Path) -> ExportedModel:
    if request.opset > LAST_TORCHSCRIPT_OPSET:
        raise CheckError(f"it has no opset above {LAST_TORCHSCRIPT_OPSET}")
    # Placeholders, since the exporter alters an input's name if it has used that name itself.
    input_names = [f"weightsmith_input_{index}" for index in range(len(request.signature.inputs))]
    # A size of 1 does this exporter no harm, but an empty tensor drops out of its graph.
    example = request.first_inputs
    if any(tensor.numel() == 0 for tensor in example):
        example = request.graph.example

    path = scratch / "model.onnx"
    tracer_warning = torch.jit.TracerWarning  # type: ignore[attr-defined]
    with (
        warnings.catch_warnings(record=True) as caught,
        withholding_weights() as withheld,
        torchscript_translations(request.opset),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=tracer_warning, module=r"(?!torch\.)")
        torch.onnx.export(
            _traceable_module(request, example),
            _wrapper_arguments(example),
            str(path),
            dynamo=False,
            opset_version=request.opset,
            input_names=input_names,
            dynamic_axes=dict(zip(input_names, request.graph.dynamic_axes(), strict=True)),
            do_constant_folding=request.fold_constants,
        )

    model = files.load(path)
    for value, _ in files.initializers(model):
        if value.name in withheld:
            weight = withheld[name_of(value)]
            value.const_value = TorchTensor(weight, value.name)
            value.shape = ir.Shape(weight.shape)
    pad_dilated_convolutions(model.graph)
    _restore_unused_inputs(model.graph, input_names, request.signature.inputs)
    return ExportedModel(model, may_freeze=any(warning.category is tracer_warning for warning in caught))


def _traceable_module(request: ExportRequest, example: tuple[torch.Tensor, ...]) -> Any:
    """The wrapped model. It is traced here if it has a scripted submodule, which the exporter won't call."""
    wrapper = _Wrapper(request)
    if not any(isinstance(module, torch.jit.ScriptModule) for module in wrapper.modules()):
        return wrapper
    traced = torch.jit.trace(wrapper, _wrapper_arguments(example), check_trace=False)  # type: ignore[no-untyped-call]
    # Otherwise the exporter changes graphs that module instances share, and a later export gets other names.
    inline_calls(traced)
    return traced


def _restore_unused_inputs(graph: ir.Graph, names: list[str], ports: list[Port]) -> None:
    """The TorchScript exporter drops the inputs that the model ignores, but callers pass them all."""
    used = {value.name: value for value in graph.inputs}
    graph.inputs.clear()
    for name, port in zip(names, ports, strict=True):
        if name in used:
            graph.inputs.append(used[name])
        else:
            dtype = ir.DataType.from_numpy(np.dtype(port.dtype))
            graph.inputs.append(ir.val(name, dtype, ir.Shape(port.shape or ())))


def _export_with_dynamo(request: ExportRequest, scratch: Path) -> ExportedModel:
    axes = request.graph.dynamic_axes()
    dynamic_shapes = (tuple(axes),) if any(axes) else None
    program: Any = torch.onnx.export(
        _Wrapper(request),
        _wrapper_arguments(request.graph.example),
        dynamo=True,
        opset_version=request.opset,
        dynamic_shapes=dynamic_shapes,
        custom_translation_table=dynamo_translations(),
        optimize=request.fold_constants,
        artifacts_dir=scratch,
        verbose=False,
    )
    model: ir.Model = program.model
    if model.opset_imports[""] != request.opset:
        from onnxscript.version_converter import convert_version

        # The exporter converts before it optimizes, and so may fail on operators that optimizing removes.
        convert_version(model, request.opset, fallback=True)
    _name_nodes_by_module(model.graph)
    _detach_from_parameters(model)
    return ExportedModel(model)


def _name_nodes_by_module(graph: ir.Graph) -> None:
    """Keep the one useful thing in dynamo's metadata: the module that each node comes from."""
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 1 and scopes[-2].startswith(f"{WRAPPER_ATTRIBUTE}."):
            node.name = f"/{scopes[-2]}/{node.op_type}"


def _detach_from_parameters(model: ir.Model) -> None:
    """dynamo's tensors hold the torch model's own parameters, whose data may be replaced later."""
    for value, tensor in files.initializers(model):
        parameter = getattr(tensor, "raw", None)
        if isinstance(parameter, torch.Tensor):
            value.const_value = type(tensor)(parameter.detach(), name=tensor.name)  # type: ignore[call-arg]


def _wrapper_arguments(inputs: tuple[torch.Tensor, ...]) -> tuple[tuple[torch.Tensor, ...]]:
    """The arguments of `_Wrapper.forward`. They are copies, since the model may write to its inputs."""
    return (tuple(tensor.clone() for tensor in inputs),)
