"""torch's two exporters behind one call."""

import ast
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.names import ROOT, restore_names
from weightsmith.formats.onnx.ports import Signature, name_ports
from weightsmith.formats.onnx.ties import share_transposed
from weightsmith.models.inputs import Case
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import UserCodeError, user_code, user_frames

# Past it, the TorchScript exporter writes older operators under the newer number.
LAST_TORCHSCRIPT_OPSET = 20


@dataclass(frozen=True)
class Request:
    model: ModelRunner
    signature: Signature
    # The example first.
    cases: list[Case]
    opset: int
    fold_constants: bool

    def dynamic_axes(self) -> list[dict[int, str]]:
        return [
            {index: axis for index, axis in enumerate(port.shape or ()) if isinstance(axis, str)}
            for port in self.signature.inputs
        ]


@dataclass(frozen=True)
class Export:
    model: ir.Model
    # Whether the code turned tensors into Python values, which a trace keeps as they were.
    froze_values: bool = False


class _Traced(torch.nn.Module):
    """The model as exporters want it: a tuple of tensors in, and a flat one out."""

    def __init__(self, model: ModelRunner) -> None:
        super().__init__()
        self.add_module(ROOT, model.module)
        self.training = False
        self._driver = model

    def train(self, mode: bool = True) -> "_Traced":
        # Exporters switch modes, and the model is shared with other artifacts.
        return self

    # Not *inputs: torch 2.9's dynamo can't write its guards for those.
    def forward(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        result = self._driver.call(*inputs)
        return tuple(name_outputs(result, list(self._driver.spec.outputs)).values())


def export(exporter: str, request: Request, scratch: Path) -> Export:
    """Raises CheckError where this exporter can't do it."""
    scratch.mkdir(parents=True)
    try:
        with request.model.isolated(), user_code("the export"):
            made = _EXPORTERS[exporter](request, scratch)
    except UserCodeError as error:
        raise CheckError(_brief(error)) from error
    graph = made.model.graph
    passes.InlinePass()(made.model)
    passes.IdentityEliminationPass()(made.model)
    passes.OutputFixPass()(made.model)
    passes.RemoveUnusedNodesPass()(made.model)
    restore_names(graph, request.model.module.state_dict().keys())
    share_transposed(graph)
    signature = request.signature
    name_ports(graph, [port.name for port in signature.inputs], [port.name for port in signature.outputs])
    return made


def _torchscript(request: Request, scratch: Path) -> Export:
    if request.opset > LAST_TORCHSCRIPT_OPSET:
        raise CheckError(f"it has no opset above {LAST_TORCHSCRIPT_OPSET}")
    # Stand-ins, since the exporter alters a name that it has used itself.
    names = [f"weightsmith_input_{index}" for index in range(len(request.signature.inputs))]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=torch.jit.TracerWarning, module=r"(?!torch\.)")  # type: ignore[attr-defined]
        traced: Any = _Traced(request.model)
        if any(isinstance(module, torch.jit.ScriptModule) for module in traced.modules()):
            # The exporter's own tracing refuses to call a scripted submodule.
            traced = torch.jit.trace(traced, _arguments(request.cases[0]), check_trace=False)  # type: ignore[no-untyped-call]
            # Else the exporter inlines in the graphs that instances share, and names differ the next time.
            torch._C._jit_pass_inline(traced.graph)
        torch.onnx.export(
            traced,
            _arguments(request.cases[0]),
            str(scratch / "model.onnx"),
            dynamo=False,
            opset_version=request.opset,
            input_names=names,
            dynamic_axes=dict(zip(names, request.dynamic_axes(), strict=True)),
            do_constant_folding=request.fold_constants,
        )
    model = files.load(scratch / "model.onnx")
    # It drops the inputs that the model ignores, and callers pass them all the same.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, port in zip(names, request.signature.inputs, strict=True):
        dtype = ir.DataType.from_numpy(np.dtype(port.dtype))
        unused = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(port.shape or ()))
        model.graph.inputs.append(kept.get(name, unused))
    return Export(model, any(each.category.__name__ == "TracerWarning" for each in caught))


def _dynamo(request: Request, scratch: Path) -> Export:
    axes = request.dynamic_axes()
    # It takes a size of 1 for a fixed one.
    case = min(request.cases, key=lambda case: sum(case.dims[d] == 1 for each in axes for d in each.values()))
    program: Any = torch.onnx.export(
        _Traced(request.model),
        _arguments(case),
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


def _arguments(case: Case) -> tuple[tuple[torch.Tensor, ...]]:
    """Copies, since the model may write to its inputs."""
    return (tuple(tensor.clone() for tensor in case.inputs.values()),)


_EXPORTERS: dict[str, Callable[[Request, Path], Export]] = {"torchscript": _torchscript, "dynamo": _dynamo}


def _brief(error: WeightsmithError) -> str:
    """The cause in a line, and the user's frames. Exporters' own messages run to pages."""
    cause: BaseException = error.__cause__ or error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    lines = re.sub(r"\x1b\[[\d;]*m", "", str(cause)).strip().splitlines() or [""]
    return f"{type(cause).__name__}: {lines[0][:400]}{user_frames(cause)}"
