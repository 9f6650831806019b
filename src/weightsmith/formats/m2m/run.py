"""Runs a model with an m2m file's matrices in place of its convolutions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from weightsmith.errors import CheckError
from weightsmith.formats.m2m.layout import matrix_names
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner
from weightsmith.models.torch_interop import to_torch
from weightsmith.tensors.weights import Weights


class MatrixConvolutions(TorchFunctionMode):
    """Computes the model's convolutions as sparse matrix products.

    It replaces the function `conv2d`, so that subclasses keep their own padding and whatever else they do.
    """

    def __init__(self, model: ModelRunner, stored: Weights, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        self._model = model
        # Each convolution's name and matrix, by the id of its weight.
        self._matrices: dict[int, tuple[str, torch.Tensor]] = {}
        # The name of the first grouped convolution that has run.
        self._grouped: str | None = None
        state = model.module.state_dict(keep_vars=True)
        for name in shapes.keys() & state.keys():
            values, indices = (to_torch(stored[key]) for key in matrix_names(name))
            size = shapes[name][0], math.prod(shapes[name][1:])
            matrix = torch.sparse_coo_tensor(indices, values.double(), size, check_invariants=True)
            self._matrices[id(state[name])] = name, matrix.coalesce()

    def run(self, inputs: Tensors) -> Tensors:
        """The model's outputs, computed with the matrices."""
        with self._model.instance.placement.for_any_inputs(), self:
            outputs = self._model.run(inputs)
        # Raised here, and not inside the model, where it would read as a fault of the user's code.
        if self._grouped:
            raise CheckError(
                f"'{self._grouped}' is a grouped convolution, which one matrix product can't compute. "
                "Name it in except."
            )
        return outputs

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.conv2d:
            function = self._conv2d
        return function(*args, **(kwargs or {}))

    def _conv2d(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> torch.Tensor:
        if id(weight) in self._matrices:
            name, matrix = self._matrices[id(weight)]
            if groups == 1:
                output = _convolve(input, matrix, weight.shape[2:], _pair(stride), padding, _pair(dilation))
                if bias is not None:
                    output = output + bias[:, None, None]
                return output
            self._grouped = self._grouped or name
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _convolve(
    input: torch.Tensor,
    matrix: torch.Tensor,
    kernel: Sequence[int],
    stride: tuple[int, int],
    padding: Any,
    dilation: tuple[int, int],
) -> torch.Tensor:
    """The matrix times the unfolded patches of each image."""
    # On each axis, the distance from the kernel's first element to its last.
    spans = [step * (length - 1) for step, length in zip(dilation, kernel, strict=True)]
    images = input if input.dim() == 4 else input[None]
    images = functional.pad(images, _margins(padding, spans))
    output_size = [(images.shape[2 + axis] - spans[axis] - 1) // stride[axis] + 1 for axis in (0, 1)]

    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    matrix = matrix.to(dtype)
    products = []
    for image in images:
        patches = functional.unfold(image.to(dtype), tuple(kernel), dilation, 0, stride)
        products.append(torch.sparse.mm(matrix, patches))
    return torch.stack(products).reshape(*input.shape[:-3], -1, *output_size).to(input.dtype)


def _margins(padding: Any, spans: list[int]) -> list[int]:
    """The padding of `conv2d` as `functional.pad` takes it: left, right, top and bottom."""
    if padding == "valid":
        return [0, 0, 0, 0]
    if padding == "same":
        height, width = spans
        return [width // 2, width - width // 2, height // 2, height - height // 2]
    height, width = _pair(padding)
    return [width, width, height, height]


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    if isinstance(value, int):
        return value, value
    return value[0], value[-1]
