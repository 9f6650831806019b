"""Damage to a written artifact. Each injury edits the file and says where, or gives None if it cannot."""

import re
import zipfile

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

TENSOR_INJURIES = ("swapped", "transposed", "zeroed", "zeroed row", "rescaled")
# These change little in the first steps of a stream.
STREAM_INJURIES = ("leaky state", "capped state")
_LEAKS = (0.98, 0.99, 0.997)
_CAPS = (0.25, 0.5, 1.0)
# These change nothing in a square image with even sides.
IMAGE_INJURIES = ("pool rounding", "mixed sides")
# This changes nothing in a short sequence.
LENGTH_INJURIES = ("short positions",)
_LAST_PLACES = (63, 127, 255, 511)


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


def _hurt_safetensors(path, kind, rng, sizes):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    if changed := kind in TENSOR_INJURIES and _hurt_tensors(kind, tensors, rng):
        save_file(tensors | changed, path, metadata)
        return " ".join(changed)
    return None


_SCRIPT_EDITS = {
    "eps": (r"1\.0+1e-05", ["0.001", "0.1"]),
    "axis": (r"(?<=torch\.softmax\()(.*), -?1\)", [r"\1, -2)"]),
    "activation": (r"torch\.(relu_?|tanh|sigmoid)\(", ["torch.gelu(", "torch.hardtanh("]),
    "frozen size": (r"torch\.size\(\w+, 1\)", ["2", "6", "10"]),
    "lost state": (r"(?<=[(\[ ])(state|past)(?=[,)])", [r"torch.zeros_like(\1)"]),
    "leaky state": (r"(?<=[(\[ ])state(?=[,)])", [f"torch.mul(state, {leak})" for leak in _LEAKS]),
    "capped state": (r"(?<=[(\[ ])state(?=[,)])", [f"torch.clamp_max(state, {cap})" for cap in _CAPS]),
    "pool rounding": (r"(torch\.max_pool2d\(.*), True\)", [r"\1, False)"]),
    "mixed sides": (r"(torch\.size\(\w+), 3\)", [r"\1, 2)"]),
    "short positions": (
        r"torch\.arange\(.*\)",
        [rf"torch.clamp_max(\g<0>, {last})" for last in _LAST_PLACES],
    ),
}


def _hurt_torchscript(path, kind, rng, sizes):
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
    "pool rounding": ("MaxPool",),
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
    elif kind == "pool rounding":
        assign("ceil_mode", 0)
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


def _pass_through(graph, name, operator, operand):
    """Puts an operator between the value `name` and all the nodes that read it."""
    place = next(index for index, node in enumerate(graph.node) if name in node.input)
    for node in graph.node:
        node.input[:] = ["injured" if each == name else each for each in node.input]
    # A float32 initializer would give the injury away in a float16 file.
    value = numpy_helper.from_array(np.asarray(operand))
    graph.node.insert(place, helper.make_node("Constant", [], ["injury"], value=value))
    graph.node.insert(place + 1, helper.make_node(operator, [name, "injury"], ["injured"]))
    return f"{operator}({name}, {operand!s})"


def _hurt_state(graph, kind, rng):
    state = next((port.name for port in graph.input if port.name in ("state", "past")), None)
    if state is None:
        return None
    if kind == "capped state":
        return _pass_through(graph, state, "Min", np.float32(_pick(rng, _CAPS)))
    factor = 0 if kind == "lost state" else _pick(rng, _LEAKS)
    return _pass_through(graph, state, "Mul", np.float32(factor))


def _shorten_positions(graph, rng):
    """Positions stop counting, as they do in a table of a fixed length."""
    node = _pick(rng, (node for node in graph.node if node.op_type == "Range"))
    return node and _pass_through(graph, node.output[0], "Min", np.int64(_pick(rng, _LAST_PLACES)))


def _mix_sides(graph, rng):
    """An image's height is read in place of its width."""
    node = _pick(rng, (node for node in graph.node if node.op_type == "Shape" and not node.attribute))
    return node and _pass_through(graph, node.output[0], "Gather", np.array([0, 1, 2, 2], np.int64))


def _hurt_onnx(path, kind, rng, sizes):
    model = onnx.load(path)
    if kind in TENSOR_INJURIES:
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        changed = _hurt_tensors(kind, {name: numpy_helper.to_array(t) for name, t in stored.items()}, rng)
        for name, array in (changed or {}).items():
            stored[name].CopyFrom(numpy_helper.from_array(array, name))
        where = changed and " ".join(changed)
    elif kind in ("lost state", *STREAM_INJURIES):
        where = _hurt_state(model.graph, kind, rng)
    elif kind == "short positions":
        where = _shorten_positions(model.graph, rng)
    elif kind == "mixed sides":
        where = _mix_sides(model.graph, rng)
    else:
        where = _hurt_node(model.graph, kind, rng, sizes)
    onnx.save(model, path)
    return where


# The injuries that every subject gets.
KINDS = (
    *TENSOR_INJURIES,
    *("eps", "axis", "activation", "frozen branch", "frozen size", "frozen noise", "lost state"),
)
_BY_SUFFIX = {".safetensors": _hurt_safetensors, ".torchscript": _hurt_torchscript, ".onnx": _hurt_onnx}


def model_files(path):
    """The files of an artifact that can be injured: itself, or those in its folder."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.suffix in _BY_SUFFIX)
    return [path]


def hurt(path, kind, rng, sizes):
    """Injures an artifact, or one file in its folder. `sizes` has the example size of each dimension."""
    file = _pick(rng, model_files(path))
    where = _BY_SUFFIX[file.suffix](file, kind, rng, sizes)
    if where and file != path:
        return f"{file.name}: {where}"
    return where
