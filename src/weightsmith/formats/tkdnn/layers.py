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
    """One of tkDNN's layers, before its values have names. network.py makes the index's `Layer` of it."""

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


class _UnsupportedLayerError(Exception):
    """A module can't be written as one of tkDNN's layers."""

    def __init__(self, module: str, reason: str) -> None:
        super().__init__(module, reason)
        self.module = module
        self.reason = reason


def find_layers(trace: Trace, model: torch.nn.Module, separate_bias: bool) -> dict[Call, WeightedLayer]:
    """The layer that each call with weights belongs to. A convolution and its BatchNorm share one.

    Raises WeightsmithError, with all the modules at fault, if anything else reads a parameter.
    """
    readers: dict[Value, list[Call]] = defaultdict(list)
    for call in trace.calls:
        for value in call.inputs:
            readers[value].append(call)

    layers: dict[Call, WeightedLayer] = {}
    problems: dict[str, str] = {}
    for call in trace.calls:
        if call in layers:
            # A BatchNorm that has been fused into its convolution.
            continue
        try:
            if not _has_fixed_weights(call):
                _refuse_parameters(call)
            elif call.type == "linear":
                layers[call] = _dense(call)
            elif call.type == "batch_norm":
                layers[call] = _lone_batchnorm(call)
            else:
                layers[call] = _convolution(call, model)
                batchnorm = _sole_batchnorm(call, readers, trace)
                if batchnorm:
                    layers[batchnorm] = layers[call]
                    _fuse(layers[call], call, batchnorm, separate_bias)
        except _UnsupportedLayerError as error:
            problems.setdefault(error.module, error.reason)
    for name, value in trace.outputs.items():
        if value.parameters:
            module = _owner(value.parameters[0])
            problems.setdefault(module, f"the output '{name}' has no path from the inputs")
    if problems:
        raise WeightsmithError(_describe_problems(problems, model))

    for layer in layers.values():
        _refuse_non_finite(layer)
    return layers


def _refuse(call: Call, reason: str) -> NoReturn:
    raise _UnsupportedLayerError(_module_of(call), reason)


def _has_fixed_weights(call: Call) -> bool:
    """Whether it is a convolution, linear or BatchNorm whose weights don't depend on the inputs."""
    if call.type not in (*_CONVOLUTIONS, "linear", "batch_norm"):
        return False
    return not any(value.varies for value in call.inputs[1:])


def _refuse_parameters(call: Call) -> None:
    names = [name for value in call.inputs for name in value.parameters]
    if names:
        raise _UnsupportedLayerError(_owner(names[0]), f"{listing(names, 2)} in {call.type}")


def _owner(tensor_name: str) -> str:
    """The name of the module that holds a parameter or buffer."""
    return tensor_name.rpartition(".")[0].partition(".parametrizations.")[0]


def _module_of(call: Call) -> str:
    """The module that holds the call's weights, which isn't always the one that runs it."""
    weight = call.arguments.get("running_mean") or call.arguments.get("weight")
    if weight is None or not weight.names:
        return call.module
    # A tied weight has several names. The one in the running module is preferred.
    local_names = [name for name in weight.names if _owner(name) == call.module]
    name: str = (local_names or weight.names)[0]
    if name.rpartition(".")[2] in ("weight", "running_mean"):
        return _owner(name)
    # A module may hold several such tensors under names of its own, and each is a layer.
    return name


def _array(call: Call, argument: str, default: float = 0.0, length: int = 0) -> torch.Tensor:
    """A tensor argument of the call. If it is None, a vector of this length, filled with `default`."""
    value: Value | None = call.arguments[argument]
    if value is None:
        return torch.full((length,), default, dtype=torch.float32)
    if value.data.dtype != torch.float32:
        _refuse(call, f"its {argument} is {str(value.data.dtype).removeprefix('torch.')}, not float32")
    return value.data.detach()


def _dense(call: Call) -> WeightedLayer:
    source = call.arguments["input"]
    weight = _array(call, "weight")
    shape = tuple(source.data.shape)
    if weight.ndim != 2 or math.prod(shape[1:-1]) != 1:
        _refuse(call, f"its input is {list(shape)}, and Dense takes one vector for each sample")
    batch = math.prod(shape[:-1])
    out_features, in_features = weight.shape
    return WeightedLayer(
        type="Dense",
        modules=(_module_of(call),),
        input=source,
        output=call.outputs[0],
        input_dims=(batch, in_features, 1, 1),
        output_dims=(batch, out_features, 1, 1),
        arrays={"weight": weight, "bias": _array(call, "bias", default=0.0, length=out_features)},
    )


def _convolution(call: Call, model: torch.nn.Module) -> WeightedLayer:
    arguments = call.arguments
    weight = _array(call, "weight")
    axes = weight.ndim - 2
    kernel = _pair(weight.shape[2:], axes, 1)
    _refuse_unsupported_settings(call, kernel, axes, model)

    padding = arguments["padding"]
    if padding == "same":
        padding = [size // 2 for size in weight.shape[2:]]
    elif padding == "valid":
        padding = [0] * axes
    layer_type: Literal["Conv2d", "DeConv2d"] = "DeConv2d" if "transpose" in call.type else "Conv2d"
    output_dims = _convolution_dims(call.outputs[0], axes)
    return WeightedLayer(
        type=layer_type,
        modules=(_module_of(call),),
        input=arguments["input"],
        output=call.outputs[0],
        input_dims=_convolution_dims(arguments["input"], axes),
        output_dims=output_dims,
        kernel=kernel,
        stride=_pair(arguments["stride"], axes, 1),
        padding=_pair(padding, axes, 0),
        groups=arguments["groups"],
        arrays={
            "weight": weight.reshape(*weight.shape[:2], *kernel),
            "bias": _array(call, "bias", default=0.0, length=output_dims[1]),
        },
    )


def _refuse_unsupported_settings(call: Call, kernel: Pair, axes: int, model: torch.nn.Module) -> None:
    arguments = call.arguments
    dilation = _pair(arguments["dilation"], axes, 1)
    if any(step != 1 and size > 1 for step, size in zip(dilation, kernel, strict=True)):
        _refuse(call, f"its dilation is {arguments['dilation']}, and tkDNN fixes it at 1")
    if any(arguments.get("output_padding", ())):
        _refuse(call, f"its output_padding is {arguments['output_padding']}, and tkDNN has none")
    padding_mode = getattr(_submodule(model, _module_of(call)), "padding_mode", "zeros")
    if padding_mode != "zeros":
        _refuse(call, f"its padding_mode is '{padding_mode}', and tkDNN's convolutions pad with zeros")
    if arguments["padding"] == "same" and any(size % 2 == 0 for size in kernel):
        _refuse(call, "padding='same' pads an even kernel on one side only, and tkDNN pads both alike")


def _pair(sizes: Any, axes: int, neutral: int) -> Pair:
    """Height and width. A 1-D convolution is a 2-D one over a single row, with `neutral` for the height."""
    if axes == 2:
        return sizes[0], sizes[-1]
    return neutral, sizes[-1]


def _convolution_dims(value: Value, axes: int) -> Dims:
    """A convolution's input or output shape as N, C, H, W."""
    shape = value.data.shape
    return math.prod(shape[: -axes - 1]), shape[-axes - 1], *_pair(shape[-axes:], axes, 1)


def _sole_batchnorm(convolution: Call, readers: dict[Value, list[Call]], trace: Trace) -> Call | None:
    """The BatchNorm that alone reads the convolution's output: fusing the two hides that output."""
    output = convolution.outputs[0]
    is_batched = output.data.ndim == convolution.arguments["weight"].data.ndim
    if len(readers[output]) != 1 or output in trace.outputs.values() or not is_batched:
        return None
    reader = readers[output][0]
    if reader.type == "batch_norm" and _has_fixed_weights(reader):
        return reader
    return None


def _fuse(layer: WeightedLayer, convolution: Call, batchnorm: Call, separate_bias: bool) -> None:
    """Add the BatchNorm to the convolution's layer."""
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
        type="Conv2d",
        modules=(_module_of(call),),
        input=source,
        output=call.outputs[0],
        input_dims=dims,
        output_dims=dims,
        groups=channels,
        arrays=arrays,
    )


def _batchnorm_arrays(call: Call) -> dict[str, torch.Tensor]:
    if call.arguments["training"]:
        _refuse(call, "it normalizes by each batch's statistics, and tkDNN only by running ones")
    mean = _array(call, "running_mean")
    variance = _array(call, "running_var")
    return {
        "beta": _array(call, "bias", default=0.0, length=len(mean)),
        "gamma": _array(call, "weight", default=1.0, length=len(mean)),
        "mean": mean,
        # With tkDNN's fixed epsilon added, this is the variance plus the model's own epsilon.
        "variance": (variance.double() + (call.arguments["eps"] - FIXED_EPS)).float(),
    }


def _refuse_non_finite(layer: WeightedLayer) -> None:
    for part, array in layer.arrays.items():
        # The sum needs no temporary array. Each element is tested only if it isn't finite, as on overflow.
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


def _describe_problems(problems: dict[str, str], model: torch.nn.Module) -> str:
    lines = []
    for name, reason in list(problems.items())[:10]:
        title = name or "the model itself"
        module = _submodule(model, name)
        if module is not None:
            title += f" ({type(module).__name__})"
        lines.append(f"  {title}: {reason}")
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
