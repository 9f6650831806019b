"""Damage to a written artifact. Each injury edits the file and says where, or gives None if it cannot."""

import re
import zipfile

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from safetensors.numpy import load_file, save_file

TENSOR_INJURIES = ("swapped", "transposed", "zeroed", "zeroed row", "rescaled")


def _pick(rng, choices):
    choices = list(choices)
    return choices[rng.integers(len(choices))] if choices else None


def _hurt_tensors(kind, tensors, rng):
    """The changed tensors by name."""
    tensors = {
        name: array
        for name, array in sorted(tensors.items())
        if array.dtype not in (np.int64, np.int32, bool) and array.any()
    }
    if kind == "swapped":
        pairs = [
            (a, b)
            for a, x in tensors.items()
            for b, y in tensors.items()
            if a < b and (x.shape, x.dtype) == (y.shape, y.dtype) and (x != y).any()
        ]
        pair = _pick(rng, pairs)
        return pair and {pair[0]: tensors[pair[1]], pair[1]: tensors[pair[0]]}
    rank = {"transposed": 2, "zeroed row": 1}.get(kind, 0)
    name = _pick(rng, (name for name, array in tensors.items() if sum(n > 1 for n in array.shape) >= rank))
    if name is None:
        return None
    array = tensors[name].copy()
    if kind == "transposed":
        array = array.T.reshape(array.shape)
    elif kind == "zeroed row":
        array[rng.integers(len(array))] = 0
    else:
        factor = 0 if kind == "zeroed" else _pick(rng, [0.5, 0.9, 0.97, 1.03, 1.1, 2])
        array = np.asarray(array * factor).astype(array.dtype)
    return {name: array.copy(order="C")}


def hurt_safetensors(path, kind, rng, sizes):
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    if changed := kind in TENSOR_INJURIES and _hurt_tensors(kind, tensors, rng):
        save_file(tensors | changed, path)
        return " ".join(changed)
    return None


_SCRIPT_EDITS = {
    "eps": (r"1\.0+1e-05", ["0.001", "0.1"]),
    "axis": (r"(?<=torch\.softmax\()(.*), -?1\)", [r"\1, -2)"]),
    "activation": (r"torch\.(relu_?|tanh|sigmoid)\(", ["torch.gelu(", "torch.hardtanh("]),
    "frozen size": (r"torch\.size\(\w+, 1\)", ["2", "6", "10"]),
    "lost state": (r"(?<=[(\[ ])(state|past)(?=[,)])", [r"torch.zeros_like(\1)"]),
}


def hurt_torchscript(path, kind, rng, sizes):
    if kind in TENSOR_INJURIES:
        module = torch.jit.load(path)
        tensors = module.state_dict()
        changed = _hurt_tensors(kind, {name: tensor.numpy().copy() for name, tensor in tensors.items()}, rng)
        for name, array in (changed or {}).items():
            tensors[name].copy_(torch.from_numpy(array))
        module.save(path)
        return changed and " ".join(changed)
    if kind not in _SCRIPT_EDITS:
        return None
    pattern, replacements = _SCRIPT_EDITS[kind]
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    code = {name: content.decode() for name, content in members.items() if name.endswith(".py")}
    place = _pick(rng, ((name, match) for name, text in code.items() for match in re.finditer(pattern, text)))
    if place is None:
        return None
    name, match = place
    new = match.expand(_pick(rng, replacements))
    members[name] = code[name][: match.start()] + new + code[name][match.end() :]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return f"{match[0]} to {new}"


_OPERATORS = {
    "eps": ("LayerNormalization", "InstanceNormalization", "BatchNormalization"),
    "axis": ("Softmax", "LayerNormalization"),
    "activation": ("Relu", "Tanh", "Sigmoid"),
    "frozen branch": ("Greater", "Less"),
    "frozen size": ("Shape",),
    "frozen noise": ("RandomNormalLike", "RandomNormal"),
}


def _hurt_node(graph, kind, rng, sizes):
    shapes = {port.name: port.type.tensor_type.shape.dim for port in graph.input}
    nodes = [node for node in graph.node if node.op_type in _OPERATORS[kind]]
    node = _pick(rng, (node for node in nodes if kind != "frozen size" or node.input[0] in shapes))
    if node is None:
        return None

    def assign(name, value):
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])

    if kind == "eps":
        assign("epsilon", _pick(rng, [1e-3, 1e-1]))
    elif kind == "axis":
        assign("axis", -2)
    elif kind == "frozen noise":
        # onnxruntime aborts the process at a scale of 0.
        assign("scale", _pick(rng, [1e-6, 0.5]))
    elif kind == "activation":
        node.op_type = _pick(rng, ["Elu", "LeakyRelu", "HardSigmoid", "Softplus"])
    elif kind == "frozen branch":
        # Nothing is greater or less than itself.
        node.input[1] = node.input[0]
    else:
        shape = [dim.dim_value or sizes.get(dim.dim_param, 2) for dim in shapes[node.input[0]]]
        value = numpy_helper.from_array(np.array(shape, np.int64))
        node.CopyFrom(helper.make_node("Constant", [], node.output, node.name, value=value))
    return node.name or node.op_type


def _lose_state(graph):
    state = next((port.name for port in graph.input if port.name in ("state", "past")), None)
    if state:
        for node in graph.node:
            node.input[:] = ["forgotten" if name == state else name for name in node.input]
        graph.node.insert(0, helper.make_node("Sub", [state, state], ["forgotten"]))
    return state


def hurt_onnx(path, kind, rng, sizes):
    model = onnx.load(path)
    if kind in TENSOR_INJURIES:
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        changed = _hurt_tensors(kind, {name: numpy_helper.to_array(t) for name, t in stored.items()}, rng)
        for name, array in (changed or {}).items():
            stored[name].CopyFrom(numpy_helper.from_array(array, name))
        where = changed and " ".join(changed)
    else:
        where = (
            _lose_state(model.graph) if kind == "lost state" else _hurt_node(model.graph, kind, rng, sizes)
        )
    onnx.save(model, path)
    return where


KINDS = (*TENSOR_INJURIES, *_OPERATORS, "lost state")
BY_SUFFIX = {".safetensors": hurt_safetensors, ".torchscript": hurt_torchscript, ".onnx": hurt_onnx}
