"""Wording the failures of the exporters and of ONNX's tools: the cause, and the model's module."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
import torch

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.onnx.cleanup import WRAPPER_ATTRIBUTE
from weightsmith.formats.onnx.graph import module_in_name, name_of
from weightsmith.models.analysis.module_calls import ModuleCall
from weightsmith.models.targets import user_frames
from weightsmith.toolchains.wording import as_sentence, gist

# How onnxruntime and onnx's checker name a node.
_NODE_IN_MESSAGE = re.compile(r"(?:with name '|Name:'|node name: |Name: |Node \()([^'),\s]+)")
# An error code, and the C++ source line and signature that raised it.
_CPP_DETAILS = re.compile(
    r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?(?:was false\. |\) )(?=[A-Z])"
)
# What the exporters add to a cause: a dump of the graph, and a request for a report.
_EXPORTERS_APPENDIX = re.compile(r"\s*(\[Caused by the value|Please feel free to request).*", re.DOTALL)


class ToolFailure(CheckError):
    """An exporter, onnx's checker or onnxruntime fails. Whoever knows the artifact's keys adds the remedy."""

    def __init__(self, message: str, module: str = "", remedy: str = "") -> None:
        """`remedy` is a change to the model's code, where the cause suggests one."""
        super().__init__(message)
        self.cause = message
        self.module = module
        self.remedy = remedy
        # What the message ends with.
        self.advice = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}".strip()


def tool_failure(failure: str, error: Exception) -> ToolFailure:
    """For an error of onnxruntime or of onnx's checker. `failure` says what could not be done."""
    node = _NODE_IN_MESSAGE.search(str(error))
    module = _module_of_node(node[1]) if node else ""
    where = f", {in_module(module)}" if node else ""
    remedy = ""
    if type(error).__name__ == "NotImplemented":
        remedy = (
            "onnxruntime lacks that operator for this dtype: compute it in float32, or integers in int64."
        )
    return ToolFailure(f"{failure}{where}: {cause_of(error)}", module, remedy)


def cause_of(error: BaseException) -> str:
    """A library's message, shortened to whole sentences."""
    text = _EXPORTERS_APPENDIX.sub("", _CPP_DETAILS.sub("", str(error).strip()))
    return as_sentence(gist(text) or type(error).__name__)


def in_module(module: str) -> str:
    """Words for a place in the model, given the module's dotted name."""
    return f"in module '{module}'" if module else "in the model's own code"


def failing_module(error: BaseException, graph: ir.Graph) -> str | None:
    """The module of the graph's node that a tool in Python was working on, if its frames show one."""
    names = {name_of(node) for node in graph.all_nodes()} - {""}
    for value in _local_values(error):
        name = getattr(value, "name", None) if hasattr(value, "op") or hasattr(value, "op_type") else None
        if isinstance(name, str) and name in names:
            return _module_of_node(name)
    return None


@contextmanager
def explaining_exporter(model: torch.nn.Module) -> Iterator[None]:
    """Turn an exporter's error into a ToolFailure."""
    try:
        yield
    except (WeightsmithError, OSError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        root = _causes(error)[-1]
        call = _exported_module(error, model)
        where = f"in {call}: " if call else ""
        message = f"{where}{type(root).__name__}: {cause_of(root)}{user_frames(root)}"
        raise ToolFailure(message, call.name if call else "", _remedy_in_code(root)) from error


def _remedy_in_code(error: BaseException) -> str:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    if isinstance(error, GuardOnDataDependentSymNode):
        return "The code branches on a tensor's values: use torch.where or torch.cond for that."
    return ""


def _exported_module(error: BaseException, model: torch.nn.Module) -> ModuleCall | None:
    """The module that was running, or whose operator an exporter was translating."""
    modules = dict(model.named_modules())
    names = {id(module): name for name, module in modules.items()}
    for value in _local_values(error):
        name = names.get(id(value))
        if isinstance(value, torch.fx.Node) and value.meta.get("nn_module_stack"):
            *_, (path, _) = value.meta["nn_module_stack"].values()
            name = path.removeprefix(WRAPPER_ATTRIBUTE).lstrip(".")
        elif isinstance(value, torch.Node) and value.scopeName():
            # Each scope is a class and an attribute, as in `torch.nn.modules.conv.Conv2d::conv`.
            scopes = [scope.partition("::")[2] for scope in value.scopeName().split("/")]
            path = module_in_name("/".join(["", *filter(None, scopes), ""]))
            name = _completed(path.removeprefix(WRAPPER_ATTRIBUTE).lstrip("."), modules)
        if name is not None and name in modules:
            return ModuleCall(name, modules[name])
    return None


def _completed(path: str, modules: dict[str, torch.nn.Module]) -> str | None:
    """A trace's path lacks the modules that were entered by another method than `forward`."""
    if path in modules:
        return path
    return next((name for name in modules if name.endswith(f".{path}")), None)


def _module_of_node(name: str) -> str:
    module = module_in_name(name)
    # onnxruntime appends to the name of a node that it fuses.
    outer, _, last = module.rpartition(".")
    return outer if onnx.defs.has(last) else module


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    return chain


def _local_values(error: BaseException) -> Iterator[Any]:
    """The variables of the frames that an error has passed, from the innermost of its root cause outwards."""
    for cause in reversed(_causes(error)):
        for frame, _ in reversed(list(traceback.walk_tb(cause.__traceback__))):
            yield from list(frame.f_locals.values())
