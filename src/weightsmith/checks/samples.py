"""Batches of real samples for a check or a calibration, spread over all the data and at their own sizes."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import cycle

import numpy as np

from weightsmith.checks.plan import Split
from weightsmith.checks.sizes import Varied, free_dims, range_for, runnable_case
from weightsmith.models.data import Samples
from weightsmith.models.inputs import Case, batch_size, shape_at
from weightsmith.models.runner import ModelRunner
from weightsmith.schema.base import Data

FEW_SAMPLES = 64
MANY_SAMPLES = 1024
# The size of a batch that shows whether a file mixes its samples.
_SEVERAL = 4
# Where a stream can't take all the samples, it takes runs of this many neighbours.
_RUN = 32
# Fewer samples than this are repeated, since slow state takes so long to settle.
SHORTEST_STREAM = 256


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Which samples are wanted."""

    most: int
    # Whether `most` is no wish of the recipe's, so that a kind whose samples cost much may lower it.
    is_default: bool = False
    # The steps of a stream or of generation, if not the default.
    steps: int | None = None
    # Only this part of the samples.
    split: Split | None = None
    # Whether every other batch has several samples, even if the example has one.
    together: bool = False
    # Whether a stream of the default length goes on for as long as its state keeps growing.
    until_settled: bool = False
    # Replaces the data of some inputs.
    instead: Mapping[str, Data] = dataclasses.field(default_factory=dict)


def sample_cases(
    model: ModelRunner, varied: Varied, sampling: Sampling, as_stream: bool = False
) -> Iterator[Case]:
    """Batches of the inputs' samples. Without any samples, a few batches of noise.

    With `as_stream` there is one batch for each step, and each of its rows follows that of the last batch.
    """
    instead = {name: data for name, data in sampling.instead.items() if name in model.tensors}
    data = model.inputs.open_data(instead)
    if any(spec.data and name not in data for name, spec in model.tensors.items()):
        data = model.inputs.data | data
    if not data:
        yield from _noise_cases(model, (sampling.steps or FEW_SAMPLES) if as_stream else None)
        return

    sizes = _sample_sizes(model, data)
    dims = _dims_that_fit(model, sizes, varied)
    # Samples that are repeated to fill a fixed size are no longer real ones.
    unpadded = {name: samples for name, samples in data.items() if samples.time_axis is None}
    is_stretched = any(dims[dim] > size for dim, size in _sample_sizes(model, unpadded).items())
    total = max(samples.shape[0] for samples in data.values())
    batch = max(1, min(batch_size(data[name], shape_at(model.tensors[name], dims)) for name in data))
    batch_shapes = [(batch, dims)]
    if as_stream:
        rows = _stream_rows(total, batch, sampling)
    else:
        rows = rows_of_split(spread(total, sampling.most), sampling.split)
        if sampling.together and batch == 1 and (larger := _dims_for_several(model, data, dims, varied)):
            batch_shapes.append((_SEVERAL, larger))

    start = 0
    for draw, (count, batch_dims) in enumerate(cycle(batch_shapes)):
        taken = rows[start : start + count]
        if not taken:
            return
        start += count
        # A kind's samples differ in size from batch to batch, as texts do.
        of_kind = model.inputs.sample_sizes([taken[index % len(taken)] for index in range(count)])
        case = model.inputs.case(batch_dims | _allowed(model, of_kind, varied), draw, taken, data)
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


def rows_of_split(rows: list[int], split: Split | None) -> list[int]:
    """One of each two neighbours. Which one varies, or data that takes two classes in turn would be split."""
    if split is None:
        return rows
    coins = np.random.RandomState(0).randint(2, size=len(rows))
    return [row for place, row in enumerate(rows) if (place + coins[place // 2]) % 2 == split]


def _stream_rows(total: int, batch: int, sampling: Sampling) -> list[int]:
    """The rows of each step's batch in turn. The streams of one batch start at different samples."""
    steps = sampling.steps or min(max(total, SHORTEST_STREAM), sampling.most)
    runs = spread(-(-total // _RUN), -(-steps // _RUN))
    rows = [row for run in runs for row in range(run * _RUN, min((run + 1) * _RUN, total))]
    rows = rows_of_split(rows, sampling.split) or rows
    starts = [stream * len(rows) // batch for stream in range(batch)]
    return [rows[(start + step) % len(rows)] for step in range(steps) for start in starts]


def _noise_cases(model: ModelRunner, count: int | None) -> Iterator[Case]:
    """Batches at the example size. By default, as many as it takes to have FEW_SAMPLES."""
    dims = model.example().dims
    shapes = [shape_at(spec, dims) for spec in model.tensors.values()]
    batch = next((shape[0] for shape in shapes if shape), 1)
    for draw in range(count or -(-FEW_SAMPLES // max(batch, 1))):
        yield model.inputs.case(dims, draw)


def _allowed(model: ModelRunner, sizes: Mapping[str, int], varied: Varied) -> dict[str, int]:
    """Those of the sizes that can be chosen, each moved into the range that the recipe gives it."""
    return {
        dim: range_for(model, dim).nearest(sizes[dim]) for dim in free_dims(model, varied) if dim in sizes
    }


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
    wanted = example | _allowed(model, sizes, varied)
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
    larger = dims | _allowed(model, {axis: _SEVERAL}, varied)
    if any(batch_size(data[name], shape_at(model.tensors[name], larger)) != _SEVERAL for name in data):
        return None
    case = runnable_case(model, larger)
    if case is None or case.dims[axis] != _SEVERAL:
        return None
    return case.dims
