"""Traced convolutions, linear layers and BatchNorms as tkDNN's layers: their arguments and their arrays."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.tkdnn.index import Pair
from weightsmith.formats.tkdnn.trace import Call, Trace, Value

# What tkDNN adds to every variance, whatever the model was trained with.
FIXED_EPS = 1e-5

Dims = tuple[int, int, int, int]
_CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")


@dataclass
class WeightedLayer:
    type: Literal["Conv2d", "DeConv2d", "Dense"]
    # The first names the file; a second is the BatchNorm.
    modules: tuple[str, ...]
    input: Value
    output: Value
    input_dims: Dims
    output_dims: Dims
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    groups: int = 1
    # In the file's order.
    arrays: dict[str, torch.Tensor] = field(default_factory=dict)


def find_layers(trace: Trace, model: torch.nn.Module, separate_bias: bool) -> dict[Call, WeightedLayer]:
    """The layer that each call with weights belongs to. Refuses whatever else reads a parameter."""
    readers: dict[Value, list[Call]] = defaultdict(list)
    for call in trace.calls:
        for value in call.inputs:
            readers[value].append(call)
    layers: dict[Call, WeightedLayer] = {}
    problems: dict[str, str] = {}
    for call in trace.calls:
        try:
            if call in layers:
                continue
            if not _has_fixed_weights(call):
                _refuse_parameters(call, call.inputs)
            elif call.type == "linear":
                layers[call] = _dense(call)
            elif call.type == "batch_norm":
                layers[call] = _lone_batchnorm(call)
            else:
                layers[call] = _convolution(call, model)
                if batchnorm := _sole_batchnorm(call, readers, trace):
                    layers[batchnorm] = layers[call]
                    _fuse(layers[call], call, batchnorm, separate_bias)
        except _Inexpressible as problem:
            problems.setdefault(*problem.args)
    for name, value in trace.outputs.items():
        if value.parameters:
            problems.setdefault(
                _owner(value.parameters[0]), f"the output '{name}' has no path from the inputs"
            )
    if problems:
        raise WeightsmithError(_describe(problems, model))
    for layer in layers.values():
        _refuse_non_finite(layer)
    return layers


class _Inexpressible(Exception):
    """A module's name, and why it can't be written as one of tkDNN's layers."""


def _refuse(call: Call, reason: str) -> NoReturn:
    raise _Inexpressible(_module_of(call), reason)


def _has_fixed_weights(call: Call) -> bool:
    if call.type not in (*_CONVOLUTIONS, "linear", "batch_norm"):
        return False
    return not any(value.varies for value in call.inputs[1:])


def _refuse_parameters(call: Call, values: list[Value]) -> None:
    if names := [name for value in values for name in value.parameters]:
        raise _Inexpressible(_owner(names[0]), f"{listing(names, 2)} in {call.type}")


def _owner(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0].partition(".parametrizations.")[0]


def _module_of(call: Call) -> str:
    """The module that holds the call's weights, which isn't always the one that runs it."""
    weight = call.arguments.get("running_mean") or call.arguments.get("weight")
    if weight is None or not weight.names:
        return call.module
    name: str = next((name for name in weight.names if _owner(name) == call.module), weight.names[0])
    return _owner(name) if name.rpartition(".")[2] in ("weight", "running_mean") else name


def _array(call: Call, argument: str, default: float | None = None, length: int = 0) -> torch.Tensor:
    value: Value | None = call.arguments[argument]
    if value is None:
        return torch.full((length,), default or 0.0, dtype=torch.float32)
    if value.data.dtype != torch.float32:
        _refuse(call, f"its {argument} is {str(value.data.dtype).removeprefix('torch.')}, not float32")
    return value.data.detach()


def _dense(call: Call) -> WeightedLayer:
    source, weight = call.arguments["input"], _array(call, "weight")
    shape = tuple(source.data.shape)
    if weight.ndim != 2 or math.prod(shape[1:-1]) != 1:
        _refuse(call, f"its input is {list(shape)}, and Dense takes one vector for each sample")
    batch, (outputs, inputs) = math.prod(shape[:-1]), weight.shape
    return WeightedLayer(
        "Dense",
        (_module_of(call),),
        source,
        call.outputs[0],
        (batch, inputs, 1, 1),
        (batch, outputs, 1, 1),
        arrays={"weight": weight, "bias": _array(call, "bias", 0, outputs)},
    )


def _convolution(call: Call, model: torch.nn.Module) -> WeightedLayer:
    arguments, weight, name = call.arguments, _array(call, "weight"), _module_of(call)
    axes = weight.ndim - 2
    kernel = _pair(weight.shape[2:], axes, 1)
    if any(
        step != 1 and size > 1
        for step, size in zip(_pair(arguments["dilation"], axes, 1), kernel, strict=True)
    ):
        _refuse(call, f"its dilation is {arguments['dilation']}, and tkDNN fixes it at 1")
    if any(arguments.get("output_padding", ())):
        _refuse(call, f"its output_padding is {arguments['output_padding']}, and tkDNN has none")
    if (mode := getattr(_submodule(model, name), "padding_mode", "zeros")) != "zeros":
        _refuse(call, f"its padding_mode is '{mode}', and tkDNN's convolutions pad with zeros")
    padding = arguments["padding"]
    if padding == "same" and not all(size % 2 for size in kernel):
        _refuse(call, "padding='same' pads an even kernel on one side only, and tkDNN pads both alike")
    if isinstance(padding, str):
        padding = [size // 2 if padding == "same" else 0 for size in weight.shape[2:]]
    output_dims = _convolution_dims(call.outputs[0], axes)
    return WeightedLayer(
        "DeConv2d" if "transpose" in call.type else "Conv2d",
        (name,),
        arguments["input"],
        call.outputs[0],
        _convolution_dims(arguments["input"], axes),
        output_dims,
        kernel,
        _pair(arguments["stride"], axes, 1),
        _pair(padding, axes, 0),
        arguments["groups"],
        {
            "weight": weight.reshape(*weight.shape[:2], *kernel),
            "bias": _array(call, "bias", 0, output_dims[1]),
        },
    )


def _pair(sizes: Any, axes: int, neutral: int) -> Pair:
    """Height and width. A 1-D convolution is a 2-D one over a single row."""
    return (sizes[0] if axes == 2 else neutral), sizes[-1]


def _convolution_dims(value: Value, axes: int) -> Dims:
    shape = value.data.shape
    return math.prod(shape[: -axes - 1]), shape[-axes - 1], *_pair(shape[-axes:], axes, 1)


def _sole_batchnorm(convolution: Call, readers: dict[Value, list[Call]], trace: Trace) -> Call | None:
    """The BatchNorm that alone reads the convolution's output: fusing the two hides that output."""
    output = convolution.outputs[0]
    batched = output.data.ndim == convolution.arguments["weight"].data.ndim
    if len(readers[output]) != 1 or output in trace.outputs.values() or not batched:
        return None
    reader = readers[output][0]
    return reader if reader.type == "batch_norm" and _has_fixed_weights(reader) else None


def _fuse(layer: WeightedLayer, convolution: Call, batchnorm: Call, separate_bias: bool) -> None:
    statistics = _batchnorm_arrays(batchnorm)
    # DeConv2d has no additional_bias, so there the bias is always folded.
    if convolution.arguments["bias"] is None or not separate_bias or layer.type == "DeConv2d":
        statistics["mean"] = statistics["mean"] - layer.arrays.pop("bias")
    layer.arrays |= statistics
    layer.modules += (_module_of(batchnorm),)
    layer.output = batchnorm.outputs[0]


def _lone_batchnorm(call: Call) -> WeightedLayer:
    """tkDNN has no BatchNorm of its own, so it follows a 1x1 depthwise convolution that changes nothing."""
    source = call.arguments["input"]
    batch, channels, *rest = source.data.shape
    dims = batch, channels, math.prod(rest[:-1]), math.prod(rest[-1:])
    arrays = {"weight": torch.ones(channels, 1, 1, 1, dtype=torch.float32), **_batchnorm_arrays(call)}
    return WeightedLayer(
        "Conv2d", (_module_of(call),), source, call.outputs[0], dims, dims, groups=channels, arrays=arrays
    )


def _batchnorm_arrays(call: Call) -> dict[str, torch.Tensor]:
    if call.arguments["training"]:
        _refuse(call, "it normalizes by each batch's statistics, and tkDNN only by running ones")
    mean, variance = _array(call, "running_mean"), _array(call, "running_var")
    return {
        "beta": _array(call, "bias", 0, len(mean)),
        "gamma": _array(call, "weight", 1, len(mean)),
        "mean": mean,
        "variance": (variance.double() + (call.arguments["eps"] - FIXED_EPS)).float(),
    }


def _refuse_non_finite(layer: WeightedLayer) -> None:
    for part, array in layer.arrays.items():
        # One pass and no temporary array, for all but a sum that overflows.
        if not math.isfinite(array.sum()) and not array.isfinite().all():
            raise WeightsmithError(
                f"the {part} of the layer '{' + '.join(layer.modules)}' holds NaN or infinities. Either the "
                "checkpoint does, or keep or drop removed a tensor that the model needs."
            )


def _submodule(model: torch.nn.Module, name: str) -> torch.nn.Module | None:
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def _describe(problems: dict[str, str], model: torch.nn.Module) -> str:
    lines = []
    for name, reason in list(problems.items())[:10]:
        module = _submodule(model, name)
        kind = "" if module is None else f" ({type(module).__name__})"
        lines.append(f"  {name or 'the model itself'}{kind}: {reason}")
    if len(problems) > len(lines):
        lines.append(f"  and {len(problems) - len(lines)} more")
    remedy = "Change them, export a part of the model with `call`, or use format bins for the raw tensors."
    return "\n".join(
        [
            "only tkDNN's Conv2d, DeConv2d and Dense are written, and they can't express these layers:",
            *lines,
            f"  {remedy}",
        ]
    )
