"""Batches of real samples for a check or a calibration, spread over all the data and at their own sizes."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import cycle

import numpy as np

from weightsmith.checks.cases import Varied, free_dims, runnable_case
from weightsmith.checks.plan import Split
from weightsmith.models.data import Samples
from weightsmith.models.inputs import Case, batch_size, shape_at
from weightsmith.models.runner import ModelRunner
from weightsmith.schema.base import Data

FEW_SAMPLES = 64
MANY_SAMPLES = 1024
# The size of a batch that shows whether a file mixes its samples.
_SEVERAL = 4


def sample_cases(
    model: ModelRunner,
    most: int,
    varied: Varied = None,
    instead: Mapping[str, Data] | None = None,
    split: Split | None = None,
    together: bool = False,
) -> Iterator[Case]:
    """Batches of up to `most` of the inputs' samples in all. Without any samples, a few batches of noise.

    `instead` replaces the data of some inputs. With `split`, only that part of the samples is taken. With
    `together`, every other batch has several samples, even if the example has one.
    """
    data = model.inputs.open_data(instead or {})
    if any(spec.data and name not in data for name, spec in model.tensors.items()):
        data = model.inputs.data | data
    if not data:
        yield from _noise_cases(model)
        return

    sizes = _sample_sizes(model, data)
    dims = _dims_that_fit(model, sizes, varied)
    # Samples that are repeated to fill a fixed size are no longer real ones.
    is_stretched = any(dims[dim] > size for dim, size in sizes.items())
    rows = spread(max(samples.shape[0] for samples in data.values()), most)
    if split is not None:
        rows = rows_of_split(rows, split)

    batch = max(1, min(batch_size(data[name], shape_at(model.tensors[name], dims)) for name in data))
    batch_shapes = [(batch, dims)]
    if together and batch == 1 and (larger := _dims_for_several(model, data, dims, varied)):
        batch_shapes.append((_SEVERAL, larger))
    start = 0
    for draw, (count, batch_dims) in enumerate(cycle(batch_shapes)):
        taken = rows[start : start + count]
        if not taken:
            return
        start += count
        # A kind's samples differ in size from batch to batch, as texts do.
        of_kind = model.inputs.sample_sizes([taken[index % len(taken)] for index in range(count)])
        free = {dim: of_kind[dim] for dim in free_dims(model, varied) if dim in of_kind}
        case = model.inputs.case(batch_dims | free, draw, taken, data)
        if is_stretched:
            case = dataclasses.replace(case, rows=())
        yield case


def spread(total: int, most: int) -> list[int]:
    """Up to `most` rows out of `total`: one from each of equal parts, since data is often sorted by class.

    Its place in the part varies, or data that takes its classes in turn could give one class only.
    """
    if total <= most:
        return list(range(total))
    edges = np.arange(most + 1) * total // most
    return [int(row) for row in np.random.RandomState(0).randint(edges[:-1], edges[1:], dtype=np.int64)]


def rows_of_split(rows: list[int], split: Split) -> list[int]:
    """One of each two neighbours. Which one varies, or data that takes two classes in turn would be split."""
    coins = np.random.RandomState(0).randint(2, size=len(rows))
    return [row for place, row in enumerate(rows) if (place + coins[place // 2]) % 2 == split]


def _noise_cases(model: ModelRunner) -> Iterator[Case]:
    """As many batches at the example size as it takes to have FEW_SAMPLES."""
    dims = model.example().dims
    shapes = [shape_at(spec, dims) for spec in model.tensors.values()]
    batch = next((shape[0] for shape in shapes if shape), 1)
    for draw in range(-(-FEW_SAMPLES // max(batch, 1))):
        yield model.inputs.case(dims, draw)


def _sample_sizes(model: ModelRunner, data: Mapping[str, Samples]) -> dict[str, int]:
    """The sizes that samples from files have along named axes, other than the one that counts them."""
    sizes: dict[str, int] = {}
    for name, samples in data.items():
        if not samples.read:
            continue
        axes = model.tensors[name].axes
        if len(axes) == len(samples.shape):
            axes = axes[1:]
        for axis, size in zip(axes, samples.shape[1:], strict=False):
            if isinstance(axis, str):
                sizes[axis] = min(size, sizes.get(axis, size))
    return sizes


def _dims_that_fit(model: ModelRunner, sizes: Mapping[str, int], varied: Varied) -> dict[str, int]:
    """The samples' own sizes, as far as the file and the model take them, or else the example's."""
    example = model.example().dims
    wanted = example | {dim: sizes[dim] for dim in free_dims(model, varied) if dim in sizes}
    if wanted != example and (case := runnable_case(model, wanted)):
        return case.dims
    return example


def _dims_for_several(
    model: ModelRunner, data: Mapping[str, Samples], dims: dict[str, int], varied: Varied
) -> dict[str, int] | None:
    """The sizes of a batch of several samples, if the file and the model take one."""
    axis = next(iter(model.tensors[next(iter(data))].axes), None)
    if model.inputs.batches or not isinstance(axis, str) or axis not in free_dims(model, varied):
        return None
    larger = dims | {axis: _SEVERAL}
    if any(batch_size(data[name], shape_at(model.tensors[name], larger)) != _SEVERAL for name in data):
        return None
    case = runnable_case(model, larger)
    if case is None or case.dims[axis] != _SEVERAL:
        return None
    return case.dims
