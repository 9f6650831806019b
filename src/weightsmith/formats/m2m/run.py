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
    """Steps in at `conv2d` itself, so that subclasses keep their own padding and whatever else they do."""

    def __init__(self, model: ModelRunner, stored: Weights, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        self._model = model
        self._matrices: dict[int, tuple[str, torch.Tensor]] = {}
        self._grouped: str | None = None
        state = model.module.state_dict(keep_vars=True)
        for name in shapes.keys() & state.keys():
            values, indices = (to_torch(stored[key]) for key in matrix_names(name))
            size = shapes[name][0], math.prod(shapes[name][1:])
            matrix = torch.sparse_coo_tensor(indices, values.double(), size, check_invariants=True)
            self._matrices[id(state[name])] = name, matrix.coalesce()

    def run(self, inputs: Tensors) -> Tensors:
        with self:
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
        return (self._conv2d if function is torch.conv2d else function)(*args, **(kwargs or {}))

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
        name, matrix = self._matrices.get(id(weight), (None, None))
        if matrix is None or groups != 1:
            self._grouped = self._grouped or name
            return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
        kernel, stride, dilation = weight.shape[2:], _pair(stride), _pair(dilation)
        spans = [step * (length - 1) for step, length in zip(dilation, kernel, strict=True)]
        totals = (
            spans if padding == "same" else [2 * side for side in _pair(0 if padding == "valid" else padding)]
        )
        margins = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        images = functional.pad(input if input.dim() == 4 else input[None], margins)
        sides = [(images.shape[2 + axis] - spans[axis] - 1) // stride[axis] + 1 for axis in (0, 1)]
        precise = torch.float64 if input.dtype == torch.float64 else torch.float32
        matrix = matrix.to(precise)
        products = [
            torch.sparse.mm(matrix, functional.unfold(image.to(precise), kernel, dilation, 0, stride))
            for image in images
        ]
        output = torch.stack(products).reshape(*input.shape[:-3], -1, *sides).to(input.dtype)
        return output if bias is None else output + bias[:, None, None]


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
