"""Example inputs: seeded random values, or samples fitted to the sizes asked for."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.data import Samples
from weightsmith.schema.model import Input
from weightsmith.tensors.tensor import Array

Tensors = dict[str, torch.Tensor]

# The value that leaves a token visible, by the ending of a mask's name: transformers' masks and torch.nn's
# have opposite meanings.
UNMASKED_VALUES = {"attention_mask": 1, "padding_mask": 0}


@dataclass(frozen=True)
class Case:
    """One set of inputs, in the recipe's order."""

    dims: dict[str, int]
    inputs: Tensors
    # The real samples in it, unchanged, by their place in the data. Any further rows only fill the batch.
    rows: tuple[int, ...] = ()
    # Above 0, its state comes from the outputs of the case before it.
    step: int = 0
    # Whether its samples have been in the stream before, which goes on until its state has settled.
    is_repeat: bool = False
    # For an input that was made to take the code another way: what is unusual about it.
    probe: str = ""
    # For a probe: the code of the finding if the artifact is wrong there.
    finding: str = ""
    # For a probe at a size too small to be of use: the dimension. A file may refuse it, but not be wrong.
    tiny_dim: str = ""
    # The inputs that are outputs of another graph, each with the key of that graph's case and the output.
    received: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """` at batch=2`, for messages."""
        label = ""
        if self.dims:
            label += " at " + ", ".join(f"{name}={size}" for name, size in self.dims.items())
        if self.step:
            label += f" in step {self.step + 1}"
        if self.probe:
            label += f" {self.probe}"
        return label


def shape_at(spec: Input, dims: Mapping[str, int]) -> tuple[int, ...]:
    """The input's shape, with these sizes for its named axes."""
    return tuple(dims[axis] if isinstance(axis, str) else axis for axis in spec.axes)


def filled_input(spec: Input, dims: Mapping[str, int]) -> torch.Tensor:
    """An input with `fill` in every element: a number, or the size of a named axis."""
    number = spec.fill or 0
    if isinstance(number, str):
        number = dims[number]
    return torch.full(shape_at(spec, dims), number, dtype=torch.float64).to(getattr(torch, spec.dtype))


def random_input(spec: Input, shape: tuple[int, ...], name: str, seed: int, draw: int) -> torch.Tensor:
    """Random values in the input's `range`. Without one, floats are normal and the others are 0 or 1."""
    # RandomState, because NumPy promises that its streams never change.
    generator = np.random.RandomState([seed, zlib.crc32(name.encode()), draw])
    values: Array
    if "float" in spec.dtype and spec.range:
        values = generator.uniform(spec.range[0], spec.range[1], size=shape)
    elif "float" in spec.dtype:
        values = generator.normal(size=shape)
    else:
        low, high = (int(bound) for bound in spec.range or (0, 2))
        values = generator.randint(low, max(high, low + 1), size=shape, dtype=np.int64)
        # Attention has no agreed result for a token that may see no other, so a mask shows the first token.
        for ending, unmasked in UNMASKED_VALUES.items():
            if name.endswith(ending) and shape and not spec.range:
                values[..., :1] = unmasked
    return torch.as_tensor(values).to(getattr(torch, spec.dtype))


def batch_size(samples: Samples, shape: tuple[int, ...]) -> int:
    """How many samples one input holds. With an axis more than the input, each sample is a whole one."""
    if len(samples.shape) == len(shape):
        return shape[0]
    return 1


def fit_samples(
    samples: Samples,
    spec: Input,
    shape: tuple[int, ...],
    name: str,
    rows: Sequence[int],
    is_padded: bool = False,
) -> torch.Tensor:
    """An input made of the samples at `rows`, which wrap around. Other named axes are cropped or repeated.

    With `is_padded`, a sound stays the one that it is: silence lengthens it.
    """
    batch = samples.take([row % samples.shape[0] for row in rows])
    if is_padded and samples.time_axis is not None:
        axis = samples.time_axis - batch.ndim
        margins = [(0, 0)] * batch.ndim
        margins[axis] = (0, max(shape[axis] - batch.shape[axis], 0))
        batch = np.pad(batch, margins)
    first_free_axis = 1
    if len(samples.shape) == len(shape) + 1:
        # Each sample is a whole input, so its first axis is not one of samples.
        batch = batch[0]
        first_free_axis = 0
    if batch.ndim == len(shape):
        for axis in range(first_free_axis, len(shape)):
            if isinstance(spec.axes[axis], str) and batch.shape[axis] != shape[axis]:
                batch = batch.take(np.arange(shape[axis]), axis=axis, mode="wrap")
    if batch.shape != shape:
        raise WeightsmithError(
            f"the data of '{name}' has the shape {list(samples.shape)}, which doesn't fit {list(spec.axes)}"
        )
    tensor = torch.from_numpy(np.array(batch, order="C")).to(getattr(torch, spec.dtype))
    if not tensor.is_floating_point() and not np.array_equal(tensor.numpy(), batch):
        raise WeightsmithError(f"the data of '{name}' has values that {spec.dtype} can't hold")
    return tensor
