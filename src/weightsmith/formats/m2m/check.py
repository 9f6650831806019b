"""Runs each stored matrix as a convolution, without torch, against the convolution that it replaces."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from weightsmith.checks.read_back import reading_back
from weightsmith.errors import CheckError
from weightsmith.formats.m2m.layout import matrix_entries, matrix_names
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import CHUNK, Array, Tensor, rechunk
from weightsmith.tensors.weights import Weights
from weightsmith.threads import parallel_map

# Both sides sum the same products in float64, in different orders.
_TOLERANCE = 1e-9
# The height and width of the output.
_SIDE = 2


def check_convolutions(stored: Weights, kernels: Mapping[str, Tensor], threads: int | None) -> None:
    """Raise CheckError if a matrix in `stored` and its kernel give different outputs on a random image."""

    def check(name: str) -> None:
        kernel = kernels[name]
        _, channels, height, width = kernel.shape
        image = np.random.default_rng(0).standard_normal((channels, height + _SIDE - 1, width + _SIDE - 1))
        expected = _convolve(kernel, image)
        with reading_back():
            actual = _multiply(stored, name, kernel.shape, image)
        error = np.abs(actual - expected).max()
        peak = np.abs(expected).max()
        if error > _TOLERANCE * peak:
            raise CheckError(
                f"run as a convolution, the matrix for '{name}' is off by {error:.3g} "
                f"in outputs of up to {peak:.3g}"
            )

    parallel_map(check, kernels, threads)


def _convolve(kernel: Tensor, image: Array) -> Array:
    """The convolution by its definition, which never flattens a filter as the matrix does."""
    windows = sliding_window_view(image, kernel.shape[2:], axis=(1, 2))
    filter_size = kernel.size // kernel.shape[0]
    outputs = []
    for block in rechunk(kernel.chunks(), filter_size * max(CHUNK // filter_size, 1)):
        filters = _numbers(block, kernel.dtype).reshape(-1, *kernel.shape[1:])
        outputs.append(np.einsum("ocij,cyxij->oyx", filters, windows, optimize=True))
    return np.concatenate(outputs)


def _multiply(stored: Weights, name: str, shape: tuple[int, ...], image: Array) -> Array:
    """The convolution as the consumer computes it: the sparse matrix times each flattened patch."""
    output = np.zeros((shape[0], _SIDE, _SIDE))
    patches = {
        (y, x): image[:, y : y + shape[2], x : x + shape[3]].ravel() for y, x in np.ndindex(_SIDE, _SIDE)
    }
    values_name, _ = matrix_names(name)
    for rows, columns, chunk in matrix_entries(stored, name, shape):
        numbers = _numbers(chunk, stored[values_name].dtype)
        for (y, x), patch in patches.items():
            output[:, y, x] += np.bincount(rows, numbers * patch[columns], shape[0])
    return output


@np.errstate(invalid="ignore")
def _numbers(chunk: Array, dtype: DType) -> Array:
    """The values as float64, with 1 in place of NaN, infinities and huge numbers.

    One NaN would hide its whole filter. The comparison of bits that follows covers such values.
    """
    numbers = values(chunk, dtype).astype(np.float64)
    numbers[~(np.abs(numbers) < 1e150)] = 1
    return numbers
