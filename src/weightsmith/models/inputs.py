"""Example inputs: seeded random values, or samples fitted to the sizes asked for."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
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

    @property
    def label(self) -> str:
        """` at batch=2`, for messages."""
        sizes = ", ".join(f"{name}={size}" for name, size in self.dims.items())
        return f" at {sizes}" if sizes else ""


def shape_at(spec: Input, dims: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(dims[axis] if isinstance(axis, str) else axis for axis in spec.shape)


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


def fit_samples(samples: Array, spec: Input, shape: tuple[int, ...], name: str, draw: int) -> torch.Tensor:
    """The `draw`th batch of the samples, wrapping around. Other named axes are cropped or repeated."""
    if samples.ndim == len(shape) + 1:
        batch, first_fitted = samples[draw % len(samples)], 0
    elif samples.ndim == len(shape):
        batch, first_fitted = samples.take(np.arange(shape[0]) + draw * shape[0], axis=0, mode="wrap"), 1
    else:
        batch, first_fitted = samples, len(shape)
    for axis in range(first_fitted, len(shape)):
        if isinstance(spec.shape[axis], str):
            batch = batch.take(np.arange(shape[axis]), axis=axis, mode="wrap")
    if batch.shape != shape:
        raise WeightsmithError(
            f"the data of '{name}' has the shape {list(samples.shape)}, which doesn't fit {list(spec.shape)}"
        )
    tensor = torch.from_numpy(np.array(batch, order="C")).to(getattr(torch, spec.dtype))
    if not tensor.is_floating_point() and not np.array_equal(tensor.numpy(), batch):
        raise WeightsmithError(f"the data of '{name}' has values that {spec.dtype} can't hold")
    return tensor


def batch_count(samples: Array, shape: tuple[int, ...]) -> int:
    """How many draws it takes to see every sample."""
    return len(samples) if samples.ndim != len(shape) else -(-len(samples) // max(shape[0], 1))
