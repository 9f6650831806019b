"""The private names of torch that the ONNX export needs. It has no public way to do any of these things.

tests/formats/onnx/test_exporter_internals.py names each. If one is missing, the export fails and says so.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributions import Distribution
from torch.nn.utils import parametrize

from weightsmith.formats.onnx.files import LARGE_WEIGHT
from weightsmith.models.torch_internals import private_name, weight_hooks

_INFER_SHAPES = "_jit_pass_onnx_graph_shape_type_inference"
# The last pass that is given the weights before the exporter writes them.
_DEDUPLICATE_INITIALIZERS = "_jit_pass_onnx_deduplicate_initializers"


@contextmanager
def withholding_weights() -> Iterator[dict[str, torch.Tensor]]:
    """Keep large weights from the passes of the TorchScript exporter that would only copy them.

    Shape inference copies a node's weights twice, and keeps what it folds. Writing copies them four times.
    In the exported file those weights are empty, and the dict that this gives has them by name. The public
    `export_params=False` doesn't serve, since it loses the weights that the exporter has folded.
    """
    infer_shapes = private_name(f"torch._C:{_INFER_SHAPES}")
    deduplicate = private_name(f"torch._C:{_DEDUPLICATE_INITIALIZERS}")
    withheld: dict[str, torch.Tensor] = {}

    def infer_shapes_without_large_weights(graph: Any, weights: dict[str, Any], opset: int) -> None:
        # No size is computed from the values of a large float tensor.
        small = {name: weight for name, weight in weights.items() if not _is_large_float(weight)}
        infer_shapes(graph, small, opset)

    def deduplicate_and_withhold(*arguments: Any) -> dict[str, Any]:
        weights: dict[str, Any] = deduplicate(*arguments)
        for name, weight in weights.items():
            if weight.nbytes >= LARGE_WEIGHT:
                withheld[name] = weight.detach()
        return weights | {name: weight.new_empty(0) for name, weight in withheld.items()}

    setattr(torch._C, _INFER_SHAPES, infer_shapes_without_large_weights)
    setattr(torch._C, _DEDUPLICATE_INITIALIZERS, deduplicate_and_withhold)
    try:
        yield withheld
    finally:
        setattr(torch._C, _INFER_SHAPES, infer_shapes)
        setattr(torch._C, _DEDUPLICATE_INITIALIZERS, deduplicate)


def inline_calls(traced: torch.jit.ScriptModule) -> None:
    """Inline the calls in a traced module's own graph. The public `inlined_graph` is only a copy."""
    private_name("torch._C:_jit_pass_inline")(traced.graph)


def torchscript_shift(builder: Any, value: Any, bits: Any) -> Any:
    """The TorchScript exporter's own translation of `>>`. Unlike its others, it has no public name."""
    translate = private_name("torch.onnx._internal.torchscript_exporter.symbolic_opset11:__rshift_")
    return translate(builder, value, bits)


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """In the block, `torch.distributions` doesn't validate arguments. The setting has no public getter."""
    was_validating = private_name("torch.distributions:Distribution._validate_args")
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_validating)


@contextmanager
def replacing_weights(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """In the block, the module has these parameters instead of all its parametrizations and `weight_hooks`.

    torch's own functions for that can't be undone, and some overwrite the original tensors.
    """
    own_class, attributes = type(module), dict(vars(module))
    replaced = list(weight_hooks(module).values())
    hooks = module._forward_pre_hooks.items()
    try:
        module.__class__ = parametrize.type_before_parametrizations(module)
        module._forward_pre_hooks = OrderedDict((key, hook) for key, hook in hooks if hook not in replaced)
        module._parameters = dict(module._parameters)
        # A recurrent layer also keeps its weights in a list.
        vars(module).update({key: list(value) for key, value in attributes.items() if type(value) is list})
        for name, weight in weights.items():
            setattr(module, name, torch.nn.Parameter(weight, requires_grad=False))
        yield
    finally:
        module.__class__ = own_class
        vars(module).clear()
        vars(module).update(attributes)


def _is_large_float(weight: Any) -> bool:
    return isinstance(weight, torch.Tensor) and weight.is_floating_point() and weight.nbytes >= LARGE_WEIGHT
