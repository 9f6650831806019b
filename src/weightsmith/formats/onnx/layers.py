"""A graph's weights and nodes, under the names that they have in the torch model.

`state_dict_names` records, in the export's details, what the graph's own names don't tell. `keep_dtype`,
`keep_int8` and `weightsmith tune` then use the model's names on any graph that is made from that export.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import torch

from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.graph import inputs_of, module_path, name_of, tensor_of
from weightsmith.formats.onnx.tied_weights import TRANSPOSED_SUFFIX
from weightsmith.models.torch_interop import tie_key
from weightsmith.transforms.select import matching

# The positions at which each of these operators takes its weights.
WEIGHT_INPUTS = {
    "Conv": (1,), "ConvTranspose": (1,), "Gemm": (1,), "MatMul": (1,), "Gather": (0,), "GatherND": (0,),
    "LSTM": (1, 2), "GRU": (1, 2), "RNN": (1, 2),
}  # fmt: skip
# These give the values of their first input in another arrangement, or some of them.
_ARRANGING = {
    "Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose",
    "Unsqueeze",
}  # fmt: skip
# In shorter rows, the scales would take much of what quantizing saves.
_NARROWEST_STACK = 8
# A key of `Value.meta`, so that a tensor is read only once. That is not saved with the model.
_HAS_MANY_VALUES = "weightsmith.has_many_values"
_MOST_SUGGESTION_CANDIDATES = 2000

_NodesByName = dict[str, set[ir.Node]]


def weights_of(model: ir.Model) -> dict[ir.Value, int]:
    """The float32 matrices, kernels and tables, with their numbers of elements. Biases are not among them."""
    weights = {}
    for value, tensor in files.initializers(model):
        is_float_matrix = tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) > 1
        if is_float_matrix and (is_layer_weight(value) or _is_table(value, tensor)):
            weights[value] = tensor.size
    return weights


def layer_nodes(value: ir.Value) -> list[ir.Node]:
    """The nodes that take this value as their weight."""
    return [node for node, position in value.uses() if position in WEIGHT_INPUTS.get(node.op_type, ())]


def is_layer_weight(value: ir.Value) -> bool:
    """Whether it is the weight of a product, a convolution, an embedding or a recurrent layer."""
    return bool(layer_nodes(value))


def is_stack(weight: ir.Value) -> bool:
    """Whether it holds several matrices that are looked up or multiplied with, as a layer's experts are."""
    shape = tensor_of(weight).shape.numpy()
    if shape[-1] < _NARROWEST_STACK:
        return False
    lookups = [node for node in weight.consumers() if indexed_axes(node, weight)]
    if math.prod(shape[:-2]) > 1:
        return bool(lookups) or _is_factor(weight)
    # Each matrix may be flattened to a row, as TorchScript's exporter does where there are two indices.
    return any(_is_factor(node.outputs[0]) for node in lookups)


def indexed_axes(node: ir.Node, table: ir.Value) -> int:
    """How many of the table's first axes the node indexes to look up whole rows. Otherwise 0."""
    if node.op_type not in ("Gather", "GatherND") or node.inputs[0] is not table:
        return 0
    if node.attributes.get_int("axis", 0) or node.attributes.get_int("batch_dims", 0):
        return 0
    if node.op_type == "Gather":
        return 1
    shape = inputs_of(node)[1].shape
    count = shape[-1] if shape else None
    if isinstance(count, int) and count < len(tensor_of(table).shape):
        return count
    return 0


def state_dict_names(model: ir.Model, state: Mapping[str, Any], folded: Mapping[str, list[str]]) -> Details:
    """The details that lead from a graph's weights to the state dict's names.

    `own_names` has that name for each weight that the exporter has renamed. `tied` has all the names of each
    tensor that has several, since a graph knows it by only one of them. `folded` has the parts of each
    parametrized weight. Each is left out if it is empty.
    """
    details: Details = {}
    if renamed := _renamed_weights(model, state):
        details["own_names"] = renamed
    if tied := _tied_names(state):
        details["tied"] = tied
    if folded:
        details["folded"] = dict(folded)
    return details


def select_nodes(
    model: ir.Model, materials: Materials, export: Details, key: Literal["keep_dtype", "keep_int8"]
) -> set[ir.Node]:
    """The nodes that this key of the artifact names. `export` has the export's details.

    A glob over tensors takes the nodes that read them. A module's name takes every node inside it.
    """
    by_tensor, by_module = _index_nodes(model, export)
    selected: set[ir.Node] = set()
    for glob in getattr(materials.options, key):
        if tensors := matching(by_tensor, [glob]):
            selected.update(*(by_tensor[name] for name in tensors))
        elif modules := matching(by_module, [glob, glob.removesuffix(".*")]):
            selected.update(*(by_module[name] for name in modules))
        elif not _is_of_another_graph(glob, materials):
            raise WeightsmithError(f"{key}: '{glob}' matches no tensor or module.{_suggest(glob, by_module)}")
    return selected


def layers_of(model: ir.Model, export: Details) -> dict[str, list[ir.Value]]:
    """Each layer's weights, by a name that `keep_dtype` takes.

    That is the module's name, unless it would select other layers too. Then it is the tensor's.
    """
    names = {value: _preferred_name(value, export) for value in weights_of(model)}
    # A tensor's last two prefixes are its module and itself.
    containers = {prefix for name in names.values() for prefix in _prefixes(name)[:-2]}
    layers: dict[str, list[ir.Value]] = {}
    for value, name in names.items():
        module, _, leaf = name.rpartition(".")
        is_whole_module = module and leaf.startswith("weight") and module not in containers
        layer = module if is_whole_module else name
        layers.setdefault(layer, []).append(value)
    return layers


def _is_factor(value: ir.Value) -> bool:
    """Whether a product takes it, in any arrangement, with an activation. A Linear's input doesn't count."""
    for node, position in value.uses():
        if node.op_type in ("MatMul", "Gemm", "Einsum"):
            if not all(other is value or other.is_initializer() for other in inputs_of(node)):
                return True
        elif node.op_type in _ARRANGING and position == 0 and any(map(_is_factor, node.outputs)):
            return True
    return False


def _is_table(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Whether it is a weight of no layer: positions that are added, or a product's left operand.

    A mask is not a table. It is told by having only two values.
    """
    is_bias = all(node.op_type in WEIGHT_INPUTS and position > 1 for node, position in value.uses())
    is_vector = sum(size > 1 for size in tensor.shape.numpy()) < 2
    if is_bias or is_vector or tensor.size == 0:
        return False
    if _HAS_MANY_VALUES not in value.meta:
        array = tensor.numpy()
        value.meta[_HAS_MANY_VALUES] = not ((array == array.min()) | (array == array.max())).all()
    return bool(value.meta[_HAS_MANY_VALUES])


def _renamed_weights(model: ir.Model, state: Mapping[str, Any]) -> dict[str, str]:
    renamed = {}
    for value in weights_of(model):
        if value.name in state:
            continue
        state_name = _find_transposed(tensor_of(value), state) or _find_by_module(value, state)
        if state_name:
            renamed[name_of(value)] = state_name
    return renamed


def _tied_names(state: Mapping[str, Any]) -> list[list[str]]:
    groups: dict[object, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        key = tie_key(tensor) if isinstance(tensor, torch.Tensor) else None
        if key:
            groups[key].append(name)
    return [names for names in groups.values() if len(names) > 1]


def _find_transposed(tensor: ir.TensorProtocol, state: Mapping[str, Any]) -> str | None:
    """The state dict's matrix that this one is the transpose of, as exporters store a Linear's weight."""
    if len(tensor.shape) != 2:
        return None
    shape = tensor.shape.numpy()[::-1]
    candidates = [name for name, entry in state.items() if getattr(entry, "shape", ()) == shape]
    if not candidates:
        return None
    first_row = tensor.numpy()[0]
    for name in candidates:
        if np.array_equal(state[name][:, 0].float().numpy(), first_row):
            return name
    return None


def _find_by_module(value: ir.Value, state: Mapping[str, Any]) -> str | None:
    """The state dict's weight of the module whose node reads this value, if just one fits."""
    node, position = next(iter(value.uses()))
    leaf = _parameter_name(node, position)
    path = module_path(node)
    name = f"{path}.{leaf}" if path else leaf
    if name in state:
        return name
    # A node's name lacks the modules that were entered by another method than `forward`.
    candidates = [state_name for state_name in state if state_name.endswith(f".{name}")]
    return candidates[0] if len(candidates) == 1 else None


def _parameter_name(node: ir.Node, position: int) -> str:
    """What the torch module calls the weight that its node takes at this position."""
    if node.op_type not in ("LSTM", "GRU", "RNN"):
        return "weight"
    # The nodes of a module's layers are named LSTM, LSTM_1 and so on.
    suffix = name_of(node).rpartition("/")[2].removeprefix(node.op_type).lstrip("_")
    layer = suffix if suffix.isdecimal() else "0"
    if position == 1:
        return f"weight_ih_l{layer}"
    return f"weight_hh_l{layer}"


def _index_nodes(model: ir.Model, export: Details) -> tuple[_NodesByName, _NodesByName]:
    """The nodes that read each tensor, and the nodes inside each module."""
    by_tensor: _NodesByName = defaultdict(set)
    by_module: _NodesByName = defaultdict(set)
    for node in model.graph.all_nodes():
        for module in _prefixes(module_path(node)):
            by_module[module].add(node)
    modules_with_nodes = set(by_module)

    for value, _ in files.initializers(model):
        names = _state_names(value, export)
        readers = _readers(value)
        by_tensor[name_of(value)] |= readers
        is_tied = len(names) > 1
        for name in names:
            for tensor in (name, *export.get("folded", {}).get(name, ())):
                by_tensor[tensor] |= readers
            for module in _prefixes(name.rpartition(".")[0]):
                # Other modules read a tied tensor too, so its readers stand in only for a module without any.
                if not is_tied or module not in modules_with_nodes:
                    by_module[module] |= readers
    return by_tensor, by_module


def _state_names(value: ir.Value, export: Details) -> list[str]:
    """An initializer's names in the state dict, or its own name if it is not there."""
    name = name_of(value).removesuffix(TRANSPOSED_SUFFIX)
    name = export.get("own_names", {}).get(name, name)
    for tied_names in export.get("tied", ()):
        if name in tied_names:
            return list(tied_names)
    return [name]


def _preferred_name(value: ir.Value, export: Details) -> str:
    """A weight's name in the state dict. For a tied one, its name in the module that reads this copy."""
    names = _state_names(value, export)
    if len(names) > 1:
        modules = {module_path(node) for node in value.consumers()}
        for name in names:
            if name.rpartition(".")[0] in modules:
                return name
    return str(export.get("own_names", {}).get(value.name, value.name))


def _readers(value: ir.Value) -> set[ir.Node]:
    """The nodes that read the value, directly or transposed."""
    readers = set(value.consumers())
    for node in value.consumers():
        if node.op_type == "Transpose":
            readers.update(node.outputs[0].consumers())
    return readers


def _is_of_another_graph(glob: str, materials: Materials) -> bool:
    """Whether the model has several graphs, and the glob matches a part of it."""
    if not materials.graph:
        return False
    names = {prefix for name in materials.model().module.state_dict() for prefix in _prefixes(name)}
    return bool(matching(names, [glob]))


def _prefixes(dotted_name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    if not dotted_name:
        return []
    parts = dotted_name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _suggest(glob: str, modules: Collection[str]) -> str:
    if not modules:
        return ""
    meant = nearest(glob.removesuffix(".*"), list(modules)[:_MOST_SUGGESTION_CANDIDATES])
    if meant:
        return f" Did you mean '{meant}'? A BatchNorm that was folded goes by its convolution's name."
    return f" The graph's modules are {listing(modules)}."
