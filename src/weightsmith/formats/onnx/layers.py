"""A graph's weights, and the nodes that the model's own names stand for."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.names import module_path
from weightsmith.formats.onnx.tied_weights import TRANSPOSED
from weightsmith.models.torch_interop import tie_key
from weightsmith.transforms.select import matching

# Where each of these operators takes its weights.
WEIGHT_INPUTS = {
    "Conv": (1,), "ConvTranspose": (1,), "Gemm": (1,), "MatMul": (1,), "Gather": (0,),
    "LSTM": (1, 2), "GRU": (1, 2), "RNN": (1, 2),
}  # fmt: skip
# A note on a value, so that its tensor is read only once. Such notes are not saved.
_HAS_MANY_VALUES = "weightsmith.has_many_values"


def weights_of(model: ir.Model) -> dict[ir.Value, int]:
    """The float32 matrices, kernels and tables, with their numbers of elements. Biases are not among them."""
    return {
        value: tensor.size
        for value, tensor in files.initializers(model)
        if tensor.dtype == ir.DataType.FLOAT
        and len(tensor.shape) > 1
        and (is_weight(value) or _is_table(value, tensor))
    }


def _is_table(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Such as positions that are added, or a matrix that multiplies from the left. A mask is none."""
    is_bias = all(node.op_type in WEIGHT_INPUTS and position > 1 for node, position in value.uses())
    if is_bias or sum(size > 1 for size in tensor.shape.numpy()) < 2 or not tensor.size:
        return False
    if _HAS_MANY_VALUES not in value.meta:
        array = tensor.numpy()
        value.meta[_HAS_MANY_VALUES] = not ((array == array.min()) | (array == array.max())).all()
    return bool(value.meta[_HAS_MANY_VALUES])


def is_weight(value: ir.Value) -> bool:
    return any(position in WEIGHT_INPUTS.get(node.op_type, ()) for node, position in value.uses())


def names_in(model: ir.Model, state: Mapping[str, Any]) -> Details:
    """The details that lead from a graph's weights to the state dict's names."""
    found = {"own_names": _own_names(model, state), "tied": _tied_names(state)}
    return {key: names for key, names in found.items() if names}


def _own_names(model: ir.Model, state: Mapping[str, Any]) -> dict[str, str]:
    """The state dict's name for each weight that the exporter made another name up for."""
    found = {}
    for value in weights_of(model):
        if value.name not in state and (name := _by_values(value, state) or _by_module(value, state)):
            found[value.name or ""] = name
    return found


def _tied_names(state: Mapping[str, Any]) -> list[list[str]]:
    """The names of each tensor that has several. A graph knows it by only one of them."""
    names: dict[object, list[str]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and (key := tie_key(tensor)):
            names.setdefault(key, []).append(name)
    return [group for group in names.values() if len(group) > 1]


def _by_values(value: ir.Value, state: Mapping[str, Any]) -> str | None:
    """Exporters store a Linear's weight transposed."""
    assert value.const_value is not None
    shape = value.const_value.shape.numpy()[::-1]
    alike = [name for name, each in state.items() if len(shape) == 2 and getattr(each, "shape", ()) == shape]
    row = value.const_value.numpy()[0] if alike else ()
    return next((name for name in alike if np.array_equal(state[name][:, 0].float().numpy(), row)), None)


def _by_module(value: ir.Value, state: Mapping[str, Any]) -> str | None:
    """A node's name lacks the modules that were entered by another method than `forward`."""
    node, position = next(iter(value.uses()))
    path = module_path(node.name or "")
    leaf = "weight"
    if node.op_type in ("LSTM", "GRU", "RNN"):
        # The nodes of a module's layers are named LSTM, LSTM_1 and so on.
        layer = (node.name or "").rpartition("/")[2].removeprefix(node.op_type).lstrip("_")
        leaf += f"_{'ih' if position == 1 else 'hh'}_l{layer if layer.isdecimal() else 0}"
    ending = f".{path}.{leaf}" if path else f".{leaf}"
    names = [name for name in state if f".{name}".endswith(ending)]
    return ending[1:] if ending[1:] in names else names[0] if len(names) == 1 else None


def kept_nodes(
    model: ir.Model, materials: Materials, export: Details, key: str = "keep_dtype"
) -> set[ir.Node]:
    """The nodes that the artifact's `key` names. `export` is the details of the export.

    A glob over tensors takes the nodes that read them. A module's name takes every node inside it.
    """
    readers: dict[str, set[ir.Node]] = {}
    inside: dict[str, set[ir.Node]] = {}
    for node in model.graph.all_nodes():
        for module in _enclosing(module_path(node.name or "")):
            inside.setdefault(module, set()).add(node)
    with_nodes = set(inside)
    for value, _ in files.initializers(model):
        names, nodes = _names_of(value, export), _readers(value)
        for name in {value.name or "", *names}:
            readers.setdefault(name, set()).update(nodes)
        for module in {module for name in names for module in _enclosing(name.rpartition(".")[0])}:
            # Other modules read a tied tensor too.
            if len(names) == 1 or module not in with_nodes:
                inside.setdefault(module, set()).update(nodes)
    kept: set[ir.Node] = set()
    for glob in getattr(materials.options, key):
        if tensors := matching(readers, [glob]):
            kept.update(*(readers[name] for name in tensors))
        elif modules := matching(inside, [glob, glob.removesuffix(".*")]):
            kept.update(*(inside[name] for name in modules))
        elif not _is_of_another_graph(glob, materials):
            raise WeightsmithError(f"{key}: '{glob}' matches no tensor or module.{_hint(glob, inside)}")
    return kept


def _names_of(value: ir.Value, export: Details) -> list[str]:
    """In the state dict, if it is there."""
    name = (value.name or "").removesuffix(TRANSPOSED)
    name = export.get("own_names", {}).get(name, name)
    return next((group for group in export.get("tied", ()) if name in group), [name])


def _readers(value: ir.Value) -> set[ir.Node]:
    transposed = (node.outputs[0] for node in value.consumers() if node.op_type == "Transpose")
    return {node for each in (value, *transposed) for node in each.consumers()}


def _is_of_another_graph(glob: str, materials: Materials) -> bool:
    if not materials.graph:
        return False
    names = {part for name in materials.model().module.state_dict() for part in _enclosing(name)}
    return bool(matching(names, [glob]))


def layers_of(model: ir.Model, export: Details) -> dict[str, list[ir.Value]]:
    """Each layer's weights, by a name that `keep_dtype` takes."""
    names = {value: _layers_own_name(value, export) for value in weights_of(model)}
    containers = {outer for name in names.values() for outer in _enclosing(name)[:-2]}
    layers: dict[str, list[ir.Value]] = {}
    for value, name in names.items():
        module, _, leaf = name.rpartition(".")
        is_whole = module and leaf.startswith("weight") and module not in containers
        layers.setdefault(module if is_whole else name, []).append(value)
    return layers


def _layers_own_name(value: ir.Value, export: Details) -> str:
    names, modules = _names_of(value, export), {module_path(node.name or "") for node in value.consumers()}
    if len(names) > 1 and (own := [name for name in names if name.rpartition(".")[0] in modules]):
        return own[0]
    return str(export.get("own_names", {}).get(value.name, value.name))


def _enclosing(module: str) -> list[str]:
    parts = module.split(".") if module else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _hint(glob: str, modules: Iterable[str]) -> str:
    if meant := nearest(glob.removesuffix(".*"), list(modules)[:2000]):
        return f" Did you mean '{meant}'? A BatchNorm that was folded goes by its convolution's name."
    return f" The graph's modules are {listing(modules)}." if modules else ""
