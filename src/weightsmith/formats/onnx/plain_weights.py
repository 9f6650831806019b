"""Giving a graph plain weights where the model computes them, as under weight norm.

Quantizers take only stored weights, and float16 would round each step of the computation. torch's own
parametrizations are computed before the export, since ONNX lacks some of their operators. What the model's
code computes by itself is folded afterwards.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import nn
from torch.nn.utils import parametrize

from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.exporter_internals import replacing_weights
from weightsmith.formats.onnx.graph import inputs_of, subgraphs_of, tensor_of
from weightsmith.formats.onnx.layers import WEIGHT_INPUTS
from weightsmith.formats.onnx.random_ops import is_random
from weightsmith.formats.onnx.runtime import open_edited
from weightsmith.models.analysis.module_calls import ModuleCall, following_modules
from weightsmith.models.runner import ModelRunner
from weightsmith.models.saved_state import same_values
from weightsmith.models.torch_internals import weight_hooks

# For each module, the weights that it computes, by their names.
_Weights = dict[nn.Module, dict[str, torch.Tensor]]

# The suffixes of the tensors from which the hooks of weight norm, spectral norm and pruning compute a weight.
_HOOK_SUFFIXES = ("_g", "_v", "_u", "_orig", "_mask")


@contextmanager
def with_plain_weights(model: ModelRunner) -> Iterator[dict[str, list[str]]]:
    """In the block, parametrized weights are ordinary parameters. Gives the names of the parts of each."""
    weights = _fixed_weights(model)
    parts = {}
    with ExitStack() as undo:
        for path, module in list(model.module.named_modules()):
            if module not in weights:
                continue
            prefix = f"{path}." if path else ""
            for name in weights[module]:
                parts[prefix + name] = [prefix + part for part in _parts_of(module, name)]
            undo.enter_context(replacing_weights(module, weights[module]))
        yield parts


def _parts_of(module: nn.Module, name: str) -> list[str]:
    hooked = [name + suffix for suffix in _HOOK_SUFFIXES]
    return [
        key for key in module.state_dict() if key in hooked or key.startswith(f"parametrizations.{name}.")
    ]


def _fixed_weights(model: ModelRunner) -> _Weights:
    """The computed weights of the modules in which a call of the model makes no difference to them."""
    # Under another seed, so that a weight with noise comes out differently in the call.
    with model.reseeded(1), model.isolated():
        weights = {module: found for module in model.module.modules() if (found := _computed_weights(module))}
    if not weights:
        return {}
    owners = {
        parametrization: (module, name)
        for module in weights
        for name, parametrization in _parametrizations(module).items()
    }
    verdicts: dict[nn.Module, list[bool]] = defaultdict(list)

    def compare_hooked(module: nn.Module) -> None:
        for name in weight_hooks(module):
            verdicts[module].append(same_values(getattr(module, name), weights[module][name]))

    def compare(call: ModuleCall, result: Any) -> None:
        if call.module in owners and result is not None:
            module, name = owners[call.module]
            verdicts[module].append(same_values(result, weights[module][name]))
        compare_hooked(call.module)

    inputs = [tensor.clone() for tensor in model.example().inputs.values()]
    with model.isolated(), following_modules(model.module, on_leave=compare):
        model.call(*inputs)
        compare_hooked(model.module)
    return {module: weights[module] for module, results in verdicts.items() if all(results)}


def _parametrizations(module: Any) -> dict[str, nn.Module]:
    return dict(module.parametrizations) if parametrize.is_parametrized(module) else {}


def _computed_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    if isinstance(module, torch.jit.ScriptModule):
        return {}
    hooks = weight_hooks(module)
    try:
        for hook in hooks.values():
            hook(module, ())
        return {name: getattr(module, name).detach() for name in [*hooks, *_parametrizations(module)]}
    except Exception:
        # It needs something that only a call of the model provides.
        return {}


def fold_computed_weights(model: ir.Model) -> None:
    """Store each layer's weight that the graph computes from constants, unless the file would grow."""
    graph = model.graph
    constants = _constant_values(graph)
    stored: dict[object, ir.Value] = {}
    for value in _computed_layer_weights(graph, constants):
        array = _evaluate(model, value, constants)
        if array is None:
            continue
        # A layer that is called twice computes its weight twice.
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in stored:
            tensor = ir.tensor(array)
            stored[key] = ir.val(f"{value.name}_folded", tensor.dtype, array.shape, const_value=tensor)
            graph.register_initializer(stored[key])
        value.replace_all_uses_with(stored[key])
        constants.add(stored[key])
    passes.RemoveUnusedNodesPass()(model)


def _constant_values(graph: ir.Graph) -> set[ir.Value]:
    """The initializers, and what the main graph computes from nothing else."""
    constants = set(graph.initializers.values())
    for node in graph:
        if constants.issuperset(inputs_of(node)) and not is_random(node) and not subgraphs_of(node):
            constants.update(node.outputs)
    return constants


def _computed_layer_weights(graph: ir.Graph, constants: set[ir.Value]) -> list[ir.Value]:
    """The computed constants that a layer takes as its weight or, beside that, as its bias."""
    found: dict[ir.Value, None] = {}
    for node in graph.all_nodes():
        if node.op_type not in WEIGHT_INPUTS or constants.issuperset(node.outputs):
            continue
        first = WEIGHT_INPUTS[node.op_type][0]
        for value in node.inputs[first : 1 if node.op_type.startswith("Gather") else None]:
            if value in constants and value is not None and _is_computed(value):
                found[value] = None
    return list(found)


def _is_computed(value: ir.Value) -> bool:
    """A stored tensor's transpose doesn't count: tied_weights.py deals with those."""
    node = value.producer()
    if node is None or node.op_type == "Constant" or value.is_graph_output():
        return False
    return node.op_type != "Transpose" or not inputs_of(node)[0].is_initializer()


def _evaluate(model: ir.Model, value: ir.Value, constants: set[ir.Value]) -> Any:
    """The value's array. None if it is larger than the tensors that it replaces, or can't be computed."""
    sources = _sources_of(value)
    # A source that other nodes read stays in the file.
    freed = [
        source
        for source in sources
        if all(constants.issuperset(reader.outputs) for reader in source.consumers())
    ]
    room = sum(tensor_of(source).nbytes for source in freed)
    if not room or sum(tensor_of(source).nbytes for source in sources) > files.LARGEST_FILE // 2:
        return None
    graph = ir.convenience.extract(model.graph, inputs=[], outputs=[value])
    try:
        # On one thread, so that sums have the same last bits on any machine.
        session = open_edited(ir.Model(graph, ir_version=model.ir_version), Path(), threads=1)
        (array,) = session.run(None, {})
    except Exception:
        # If the nodes themselves are at fault, the check of the whole file says so.
        return None
    if array.dtype.kind != "f" or array.nbytes > room:
        return None
    return array


def _sources_of(value: ir.Value) -> list[ir.Value]:
    """The initializers that a constant is computed from."""
    seen = {value}
    pending = [value]
    while pending:
        node = pending.pop().producer()
        if node is not None:
            pending.extend(set(inputs_of(node)) - seen)
            seen.update(inputs_of(node))
    return [source for source in seen if source.is_initializer()]
