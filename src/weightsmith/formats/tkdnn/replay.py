"""The network run from its files alone, which are read the way tkDNN reads them.

The check relies on this module sharing no layout or arithmetic with the writer in layers.py.
"""

import math
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from weightsmith.errors import CheckError, RunError
from weightsmith.formats.tkdnn.arguments import decode_argument
from weightsmith.formats.tkdnn.index import Index, Layer, Operation
from weightsmith.formats.tkdnn.trace import OVERLAY, written_arguments
from weightsmith.models.inputs import Tensors
from weightsmith.models.value_flow import tensors_in

# TKDNN_BN_MIN_EPSILON in the engine's Layer.h.
ENGINE_EPS = 1e-5


def read_array(folder: Path, file: str, shape: tuple[int, ...], dtype: str = "float32") -> torch.Tensor:
    """A whole file as a tensor. Its size must be exact, since tkDNN silently accepts one that is too long."""
    torch_dtype = getattr(torch, dtype)
    count = math.prod(shape)
    size = (folder / file).stat().st_size
    needed = count * torch_dtype.itemsize
    if size != needed:
        raise CheckError(f"{file} has {size} bytes, and should have {needed}")
    if not size:
        return torch.empty(shape, dtype=torch_dtype)
    return torch.from_file(str(folder / file), shared=False, size=count, dtype=torch_dtype).reshape(shape)


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The same as `torch.equal`. For float32, NumPy is over twice as fast."""
    if first.dtype == second.dtype == torch.float32:
        return np.array_equal(first.numpy(force=True), second.numpy(force=True))
    return torch.equal(first, second)


def read_layer(folder: Path, layer: Layer) -> Tensors:
    """The layer's arrays, found from its constructor's arguments and never from the index's offsets."""
    in_channels = layer.input_dims[1]
    out_channels = layer.output_dims[1]
    if layer.type == "DeConv2d":
        shape = in_channels, out_channels // layer.groups, *layer.kernel
    else:
        shape = out_channels, in_channels // layer.groups, *layer.kernel
    vectors = []
    if layer.additional_bias or not layer.batchnorm:
        vectors.append("bias")
    if layer.batchnorm:
        vectors += ["beta", "gamma", "mean", "variance"]
    lengths = [math.prod(shape)] + [out_channels] * len(vectors)
    weight, *rest = read_array(folder, layer.file, (sum(lengths),)).split(lengths)  # type: ignore[no-untyped-call]
    return {"weight": weight.reshape(shape), **dict(zip(vectors, rest, strict=True))}


class Replay:
    """A `Runner` that computes the outputs from the artifact's files, at the network's fixed sizes."""

    def __init__(self, folder: Path, index: Index) -> None:
        self._index = index
        # Each layer's arrays, by the name of its output.
        self.arrays = {layer.output: read_layer(folder, layer) for layer in index.layers}
        self.constants = {
            entry.value: read_array(folder, entry.file, entry.shape, entry.dtype) for entry in index.constants
        }
        # Each layer's first input and output.
        self._first_runs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        # The step after which each value can be freed. The network's outputs are never freed.
        self._last_reader = {name: step for step in index.steps for name in (*step.outputs, *step.inputs)}
        for port in index.outputs:
            self._last_reader.pop(port.value, None)

    def layer_output(self, layer: Layer, source: torch.Tensor) -> torch.Tensor:
        """Run one layer.

        Its first result is kept, because the check runs each layer alone and then the whole network, mostly
        on the same values.
        """
        if layer.output in self._first_runs:
            first_source, first_result = self._first_runs[layer.output]
            if are_equal(first_source, source):
                return first_result
        result = _run_layer(layer, self.arrays[layer.output], source)
        self._first_runs.setdefault(layer.output, (source, result))
        return result

    def __call__(self, inputs: Tensors) -> Tensors:
        for port in self._index.inputs:
            shape = inputs[port.name].shape
            if shape != port.shape:
                raise RunError(
                    f"the tkDNN network takes '{port.name}' at the fixed size {list(port.shape)}, and was "
                    f"given {list(shape)}. Give check.metric's samples that size."
                )
        return self._run(inputs)

    def _run(self, inputs: Tensors) -> Tensors:
        values = self.constants | {port.value: inputs[port.name] for port in self._index.inputs}
        with torch.no_grad():
            for step in self._index.steps:
                values.update(self._run_step(step, values))
                for name in {*step.inputs, *step.outputs}:
                    if self._last_reader.get(name) is step:
                        del values[name]
        return {port.name: values[port.value].clone() for port in self._index.outputs}

    def _run_step(self, step: Layer | Operation, values: Tensors) -> Tensors:
        try:
            if isinstance(step, Layer):
                return {step.output: self.layer_output(step, values[step.input])}
            return dict(zip(step.outputs, _run_operation(step, values), strict=True))
        except (RuntimeError, IndexError, ValueError) as error:
            raise RunError(f"the {step.type} that makes '{step.outputs[0]}' can't run: {error}") from error


def _run_layer(layer: Layer, arrays: Tensors, source: torch.Tensor) -> torch.Tensor:
    x = source.reshape(layer.input_dims)
    weight = arrays["weight"]
    bias = arrays.get("bias")
    if layer.type == "Dense":
        y = functional.linear(x.flatten(1), weight.flatten(1), bias)
    elif layer.type == "Conv2d":
        y = functional.conv2d(x, weight, bias, layer.stride, layer.padding, groups=layer.groups)
    else:
        y = functional.conv_transpose2d(x, weight, bias, layer.stride, layer.padding, groups=layer.groups)
    if layer.batchnorm:
        mean, variance, gamma, beta = (arrays[name] for name in ("mean", "variance", "gamma", "beta"))
        y = functional.batch_norm(y, mean, variance, gamma, beta, eps=ENGINE_EPS)
    return y.reshape(layer.output_shape)


def _run_operation(step: Operation, values: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    arguments = {name: decode_argument(argument, values) for name, argument in step.arguments.items()}
    if step.operator == OVERLAY:
        return [_overlay(**arguments)]
    if step.operator == "aten.view.default":
        # Whether a view is possible depends on strides, and the files keep none.
        return [arguments["self"].reshape(arguments["size"])]
    operator = attrgetter(step.operator)(torch.ops)
    for name in written_arguments(operator):
        arguments[name] = arguments[name].clone()
    return tensors_in(operator(**arguments))


def _overlay(tensors: list[torch.Tensor], offsets: list[int], strides: list[list[int]]) -> torch.Tensor:
    """The first tensor, after all have been written in turn to their places in one buffer."""
    views = list(zip(tensors, offsets, strides, strict=True))
    last = max(offset + _extent(tensor.shape, steps) for tensor, offset, steps in views)
    buffer = tensors[0].new_zeros(last + 1)
    for tensor, offset, steps in views:
        buffer.as_strided(tensor.shape, steps, offset).copy_(tensor)
    return buffer.as_strided(tensors[0].shape, strides[0], offsets[0])


def _extent(shape: torch.Size, strides: list[int]) -> int:
    """The distance in its buffer from a view's first element to its last."""
    return sum(max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True))
