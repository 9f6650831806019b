"""Example inputs: seeded random values, or samples fitted to the sizes asked for."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.data import Samples
from weightsmith.schema.model import Input
from weightsmith.tensors.tensor import Array

Tensors = dict[str, torch.Tensor]

# Attention has no agreed result for a token that may see no other, so a random mask leaves the first
# token visible. By the endings of transformers' and torch.nn's names, whose meanings are opposite.
FIRST_TOKEN = {"attention_mask": 1, "padding_mask": 0}


@dataclass(frozen=True)
class Case:
    """One set of inputs, in the recipe's order."""

    dims: dict[str, int]
    inputs: Tensors
    # The real samples in it, unchanged, by their place in the data. Any further rows only fill the batch.
    rows: tuple[int, ...] = ()
    # Above 0, its state comes from the outputs of the case before it.
    step: int = 0
    # For an input that was made to take the code another way: what is unusual about it.
    probe: str = ""

    @property
    def label(self) -> str:
        """` at batch=2`, for messages."""
        sizes = ", ".join(f"{name}={size}" for name, size in self.dims.items())
        parts = (sizes and f"at {sizes}", self.step and f"in step {self.step + 1}", self.probe)
        return "".join(f" {part}" for part in parts if part)


def shape_at(spec: Input, dims: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(dims[axis] if isinstance(axis, str) else axis for axis in spec.axes)


def filled_input(spec: Input, dims: Mapping[str, int]) -> torch.Tensor:
    number = dims[spec.fill] if isinstance(spec.fill, str) else spec.fill or 0
    return torch.full(shape_at(spec, dims), number, dtype=torch.float64).to(getattr(torch, spec.dtype))


def random_input(spec: Input, shape: tuple[int, ...], name: str, seed: int, draw: int) -> torch.Tensor:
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
        for ending, unmasked in FIRST_TOKEN.items():
            if name.endswith(ending) and shape and not spec.range:
                values[..., :1] = unmasked
    return torch.as_tensor(values).to(getattr(torch, spec.dtype))


def batch_size(samples: Samples, shape: tuple[int, ...]) -> int:
    """How many samples one input holds. With an axis more than the input, each sample is a whole one."""
    return shape[0] if len(samples.shape) == len(shape) else 1


def fit_samples(
    samples: Samples, spec: Input, shape: tuple[int, ...], name: str, rows: Sequence[int]
) -> torch.Tensor:
    """An input of these samples, wrapping around. Other named axes are cropped or repeated."""
    batch = samples.take([row % samples.shape[0] for row in rows])
    is_whole = len(samples.shape) == len(shape) + 1
    batch = batch[0] if is_whole else batch
    for axis in range(int(not is_whole), len(shape)) if batch.ndim == len(shape) else ():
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
