"""Batches of real samples, spread over all the data and as they are, and their labels."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import cycle
from pathlib import PurePosixPath

import numpy as np
import torch

from weightsmith.checks.sizes import Varied, free_dims, runnable_case
from weightsmith.errors import WeightsmithError
from weightsmith.models.data import Samples, open_data, samples_of
from weightsmith.models.inputs import Case, batch_size, shape_at
from weightsmith.models.kinds.samples import read_labels
from weightsmith.models.runner import ModelRunner
from weightsmith.schema.base import Data

FEW_SAMPLES = 64
MANY_SAMPLES = 1024
_SEVERAL = 4


def sample_cases(
    model: ModelRunner,
    most: int,
    varied: Varied = None,
    instead: Mapping[str, Data] | None = None,
    half: int | None = None,
    together: bool = False,
) -> Iterator[Case]:
    """Up to `most` of the inputs' samples, or of the data given `instead`. Without any, a few of noise.

    With `together`, every other batch has several samples, even if the example has one.
    """
    data = model.open_data(instead) if instead else {}
    if any(spec.data and name not in data for name, spec in model.tensors.items()):
        data = model.data | data
    dims = model.example().dims
    if not data:
        batch = next((shape[0] for spec in model.tensors.values() if (shape := shape_at(spec, dims))), 1)
        yield from (model.case(dims, draw) for draw in range(-(-FEW_SAMPLES // max(batch, 1))))
        return
    own = _own_sizes(model, {name: samples for name, samples in data.items() if samples.read})
    as_they_are = dims | {dim: own[dim] for dim in free_dims(model, varied) if dim in own}
    if as_they_are != dims and (found := runnable_case(model, as_they_are)):
        dims = found.dims
    is_stretched = any(dims[dim] > size for dim, size in own.items())
    total = max(samples.shape[0] for samples in data.values())
    batch = max(1, min(batch_size(data[name], shape_at(model.tensors[name], dims)) for name in data))
    rows = spread(total, most) if half is None else half_of(spread(total, most), half)
    batches = [(batch, dims)]
    if together and batch == 1 and (larger := _with_several(model, data, dims, varied)):
        batches.append((_SEVERAL, larger))
    start = 0
    for draw, (count, its_dims) in enumerate(cycle(batches)):
        if not (taken := rows[start : start + count]):
            return
        start += count
        sizes = model.own_sizes([taken[n % len(taken)] for n in range(count)])
        free = {dim: sizes[dim] for dim in free_dims(model, varied) if dim in sizes}
        case = model.case(its_dims | free, draw, taken, data)
        yield dataclasses.replace(case, rows=()) if is_stretched else case


def _with_several(
    model: ModelRunner, data: Mapping[str, Samples], dims: dict[str, int], varied: Varied
) -> dict[str, int] | None:
    """The sizes of a batch of several samples, if the file and the model take one."""
    axis = next(iter(model.tensors[next(iter(data))].axes), None)
    if model.batches or not isinstance(axis, str) or axis not in free_dims(model, varied):
        return None
    larger = dims | {axis: _SEVERAL}
    if any(batch_size(data[name], shape_at(model.tensors[name], larger)) != _SEVERAL for name in data):
        return None
    found = runnable_case(model, larger)
    return found.dims if found and found.dims[axis] == _SEVERAL else None


def spread(total: int, most: int) -> list[int]:
    """One row from each of `most` equal parts, since data is often sorted by class.

    Its place in the part varies, or data that takes its classes in turn could give one class only.
    """
    if total <= most:
        return list(range(total))
    edges = np.arange(most + 1) * total // most
    return [int(row) for row in np.random.RandomState(0).randint(edges[:-1], edges[1:], dtype=np.int64)]


def half_of(rows: list[int], half: int) -> list[int]:
    """One of each two neighbours. Which one varies, or data that takes two classes in turn would be split."""
    coins = np.random.RandomState(0).randint(2, size=len(rows))
    return [row for place, row in enumerate(rows) if (place + coins[place // 2]) % 2 == half]


def _own_sizes(model: ModelRunner, data: Mapping[str, Samples]) -> dict[str, int]:
    """The sizes that the samples have along named axes, other than the one that counts them."""
    sizes: dict[str, int] = {}
    for name, samples in data.items():
        axes = model.tensors[name].axes
        inner = axes[1:] if len(axes) == len(samples.shape) else axes
        for axis, size in zip(inner, samples.shape[1:], strict=False):
            if isinstance(axis, str):
                sizes[axis] = min(size, sizes.get(axis, size))
    return sizes


def open_labels(model: ModelRunner) -> Samples:
    """The right class of each sample, or of each of its pixels or tokens."""
    given, data = model.spec.labels, list(model.data.values())
    if given is None or not data:
        raise WeightsmithError("check.accuracy_drop needs the recipe to have `labels`, and inputs with data")
    if given == "folders":
        labels = _folder_labels(next((samples for samples in data if samples.files), None))
    elif (files := model.spec.samples) and files.text and not model.spec.label_files:
        classes = model.session.kind.class_names(model.module)
        labels = samples_of(read_labels(files, given, classes, model.root), "labels")
    else:
        labels = open_data(given, "labels", model.root)
    total = max(samples.shape[0] for samples in data)
    if labels.shape[0] != total:
        raise WeightsmithError(f"labels: {given} has {labels.shape[0]} of them, for {total} samples")
    return labels


def labels_of(labels: Samples, case: Case) -> torch.Tensor:
    found = labels.take(case.rows)
    if found.dtype.kind == "f" and (found != np.round(found)).any():
        raise WeightsmithError("labels: they must be whole numbers, the index of each sample's class")
    return torch.from_numpy(found.astype(np.int64))


def _folder_labels(images: Samples | None) -> Samples:
    if images is None:
        raise WeightsmithError("labels: `folders` needs an input whose data is `{images: GLOB}`")
    paths = [PurePosixPath(file).parts[:-1] for file in images.files]
    # As in ImageFolder, the classes are the first folders in which the paths differ, empty ones aside.
    depth = next((n for n, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), None)
    if depth is None:
        raise WeightsmithError("labels: `folders` needs the images in a folder for each class")
    classes = {name: index for index, name in enumerate(sorted({path[depth] for path in paths}))}
    return samples_of(np.array([classes[path[depth]] for path in paths]), "labels")
