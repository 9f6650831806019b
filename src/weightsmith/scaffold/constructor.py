"""Working out what a pickled module's constructor was given, by holding its source beside the pickle.

An argument is known where the constructor passes it unchanged to an attribute, to a layer of torch's that
keeps it, or to another of the project's modules that does either.
"""

import ast
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from weightsmith.checkpoints.tree import Inert, children, is_module
from weightsmith.models.pickled_model import Stored
from weightsmith.scaffold.project_code import Class, ProjectCode

_CONVOLUTION = ("in_channels", "out_channels", "kernel_size", "stride", "padding")
_RECURRENT = ("input_size", "hidden_size", "num_layers")
# The first parameters of torch's layers, each of which the layer keeps under the same name. A test holds
# this to torch, which takes seconds to import.
LAYER_PARAMETERS = {
    "Linear": ("in_features", "out_features"),
    "Embedding": ("num_embeddings", "embedding_dim"),
    "GroupNorm": ("num_groups", "num_channels"),
    "LayerNorm": ("normalized_shape", "eps"),
    "MultiheadAttention": ("embed_dim", "num_heads", "dropout"),
    "LeakyReLU": ("negative_slope",),
    "PixelShuffle": ("upscale_factor",),
    **dict.fromkeys(("Dropout", "Dropout2d"), ("p",)),
    **dict.fromkeys(("LSTM", "GRU"), _RECURRENT),
    **dict.fromkeys(("BatchNorm1d", "BatchNorm2d", "BatchNorm3d"), ("num_features", "eps")),
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"), _CONVOLUTION),
}
# Further keywords that those layers keep as they are.
_KEPT_KEYWORDS = ("groups", "dilation", "dropout", "bidirectional", "batch_first", "momentum", "affine")
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
# A constructor that calls these may read files or download, and so need more than its arguments.
_READING_CALLS = ("open", "torch.load", "torch.hub", "torch.jit.load")
_SELF_CONTAINED_LIBRARIES = ("torch", "math", "collections", "functools", "itertools", "copy", "typing")
_DEEPEST = 16


@dataclass
class Construction:
    """What is known of a constructor's call."""

    arguments: dict[str, Stored] = field(default_factory=dict)
    # Where the source and the pickle disagree, so that the class wouldn't make this model.
    mismatches: list[str] = field(default_factory=list)


def construction_of(
    source: Class, module: Inert, place: str, code: ProjectCode, depth: int = 0
) -> Construction:
    """The arguments with which `source` makes the pickled module at `place`, as far as they are stored."""
    found = Construction()
    parts = children(module)
    assignments = source.plain_assignments()
    if extra := [name for name in parts if name not in source.assigned()]:
        found.mismatches.append(f"the checkpoint has '{extra[0]}', which {source.name} doesn't set")
    if lacking := [name for name in assignments if name not in parts and name not in module.attributes]:
        found.mismatches.append(f"{source.name} sets '{lacking[0]}', which the checkpoint lacks")

    # Each expression in the constructor whose value the checkpoint has.
    known: list[tuple[ast.expr, Stored]] = []
    for name, expression in assignments.items():
        if name in parts:
            stored = Stored(_below(place, name), parts[name])
            known += _layer_arguments(source, expression, stored, code, found.mismatches, depth)
        elif name in module.attributes:
            # These come first, since a layer may have been replaced.
            known.insert(0, (expression, Stored(_below(place, name), module.attributes[name])))

    unchanged = _unchanged_parameters(source)
    for expression, stored in known:
        if isinstance(expression, ast.Name) and expression.id in unchanged and _is_data(stored.value):
            found.arguments.setdefault(expression.id, stored)
    for expression, stored in known:
        value = _evaluate(expression, found.arguments)
        if value is not None and _is_number(stored.value) and value != stored.value:
            found.mismatches.append(
                f"{source.name} would make {stored.place} {value}, and the checkpoint has {stored.value}"
            )
    return found


def outside_call(source: Class, code: ProjectCode) -> str | None:
    """A call in the constructor that may read a file or use the network, if there is one."""
    for node in ast.walk(source.constructor or source.node):
        if not isinstance(node, ast.Call):
            continue
        name = source.module.full_name(node.func)
        top = name.partition(".")[0]
        is_imported = any(top == each.partition(".")[0] for each in source.module.imports.values())
        is_library = is_imported and not (code.module(top) or code.module(name.rpartition(".")[0]))
        if name.startswith(_READING_CALLS) or (is_library and top not in _SELF_CONTAINED_LIBRARIES):
            return name
    return None


def is_namespace(value: Any) -> bool:
    """Whether this is a pickled argparse.Namespace."""
    return isinstance(value, Inert) and value.kind == "argparse.Namespace"


def _layer_arguments(
    source: Class, call: ast.expr, layer: Stored, code: ProjectCode, mismatches: list[str], depth: int
) -> Iterator[tuple[ast.expr, Stored]]:
    """The arguments of a call that makes a submodule, each with the value that the pickled one has for it."""
    if not isinstance(call, ast.Call) or not is_module(layer.value) or depth > _DEEPEST:
        return
    called = source.module.full_name(call.func)
    class_name = called.rpartition(".")[2]
    own = code.find_class(called) or code.find_class(f"{source.module.name}.{called}")
    if not (own or called.startswith("torch.nn.")) or not class_name[:1].isupper():
        return
    kind = layer.value.kind
    if kind.rpartition(".")[2] != class_name or not (own or kind.startswith("torch.nn.")):
        mismatches.append(
            f"{source.name} makes {layer.place} a {class_name}, and the checkpoint has a {kind}"
        )
        return
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return

    if own:
        inner = construction_of(own, layer.value, layer.place, code, depth + 1)
        mismatches += inner.mismatches
        for name, argument in _by_name(call, own.parameters).items():
            if name in inner.arguments:
                yield argument, inner.arguments[name]
    elif class_name == "Sequential" and "0" in children(layer.value):
        items = children(layer.value)
        if len(items) != len(call.args):
            mismatches.append(
                f"{layer.place} has {len(call.args)} layers in {source.name}, and {len(items)} here"
            )
        for argument, (name, item) in zip(call.args, items.items(), strict=False):
            stored = Stored(_below(layer.place, name), item)
            yield from _layer_arguments(source, argument, stored, code, mismatches, depth + 1)
    elif class_name in LAYER_PARAMETERS:
        kept = (*LAYER_PARAMETERS[class_name], *_KEPT_KEYWORDS)
        for name, argument in _by_name(call, LAYER_PARAMETERS[class_name]).items():
            if name in kept and name in layer.value.attributes:
                yield argument, _single(Stored(_below(layer.place, name), layer.value.attributes[name]))


def _by_name(call: ast.Call, parameters: list[str] | tuple[str, ...]) -> dict[str, ast.expr]:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return dict(zip(parameters, call.args, strict=False)) | keywords


def _single(stored: Stored) -> Stored:
    """A layer keeps a size of 3 as (3, 3)."""
    value = stored.value
    if isinstance(value, tuple) and value and all(item == value[0] for item in value):
        return Stored(f"{stored.place}/0", value[0])
    return stored


def _unchanged_parameters(source: Class) -> set[str]:
    """The constructor's parameters that it neither sets anew nor changes in place."""
    changed = set()
    for node in ast.walk(source.constructor or source.node):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                changed.add(name)
            case ast.Attribute(ast.Name(name), _, ast.Store()) | ast.Subscript(
                ast.Name(name), _, ast.Store()
            ):
                changed.add(name)
            case ast.Attribute(ast.Name(name), "append" | "extend" | "insert" | "pop" | "reverse" | "update"):
                changed.add(name)
    return set(source.parameters) - changed


def _evaluate(expression: ast.expr, arguments: dict[str, Stored]) -> float | None:
    """The number that simple arithmetic on the known arguments gives, or None."""
    match expression:
        case ast.Constant(value) if _is_number(value):
            return value  # type: ignore[return-value]
        case ast.Name(name) if name in arguments and _is_number(arguments[name].value):
            return arguments[name].value  # type: ignore[no-any-return]
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            first, second = _evaluate(left, arguments), _evaluate(right, arguments)
            if first is not None and second:
                return _ARITHMETIC[type(sign)](first, second)  # type: ignore[no-any-return]
    return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63


def _is_data(value: Any, depth: int = 0) -> bool:
    """Whether a recipe gives the constructor this very value, and not a dict or text in an object's place."""
    if depth > _DEEPEST // 4:
        return False
    if is_namespace(value) and not depth:
        value = value.attributes
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value) < 1000 and all(_is_data(item, depth + 1) for item in value)
    return isinstance(value, str | int | float | None)


def _below(place: str, name: str) -> str:
    return f"{place}/{name}".removeprefix("/")
