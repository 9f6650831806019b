"""Classes: the samples' labels, top-1 agreement with the source model, and accuracy."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.data import Samples, open_data, samples_of
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.kinds.samples import read_labels
from weightsmith.models.runner import ModelRunner
from weightsmith.schema.model import ModelSpec

# In place of an axis: the output holds the classes' numbers already.
_CHOSEN = -1


@dataclass
class _Counts:
    """Running counts, under the assumption that one axis holds the classes."""

    compared: int = 0
    agreed: int = 0
    labelled: int = 0
    source_right: int = 0
    artifact_right: int = 0


class Predictions:
    """Counts how the artifact's classes in one output compare with the source model's, and with the labels.

    Where several axes could hold the classes, each is counted, and the worst result is reported.
    """

    def __init__(self, output: str, axes: list[int], labels: Samples | None = None) -> None:
        self.output = output
        self._labels = labels
        self._counts = {axis: _Counts() for axis in axes}

    @classmethod
    def for_model(
        cls, spec: ModelSpec, case: Case, expected: Tensors, labels: Samples | None
    ) -> "Predictions":
        """For the output that has `class_axis`, or else for the first. One case shows its possible axes."""
        declared = [name for name in expected if spec.output(name).class_axis is not None]
        output = [*declared, *expected][0]
        return cls(output, _class_axes(spec, output, expected[output], case), labels)

    def add(self, case: Case | None, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Count the artifact's output against the source model's. The case says which labels apply."""
        if not expected.numel():
            return
        truth = None
        if self._labels and case and case.rows and not case.step:
            truth = _labels_of(self._labels, case)
        labels_fit = False
        for axis, counts in self._counts.items():
            by_artifact, by_source = _predicted(actual, axis), _predicted(expected, axis)
            counts.compared += by_source.numel()
            if by_artifact.shape == by_source.shape:
                counts.agreed += int((by_artifact == by_source).sum())
            if truth is not None and by_source.squeeze().shape == truth.squeeze().shape:
                labels_fit = True
                # Labels such as -100 and 255 mark what training ignored.
                is_counted = (truth >= 0) & (axis == _CHOSEN or truth < expected.shape[axis])
                counts.labelled += int(is_counted.sum())
                counts.source_right += _count_right(by_source, truth, is_counted)
                counts.artifact_right += _count_right(by_artifact, truth, is_counted)
        if truth is not None and not labels_fit:
            raise WeightsmithError(
                f"labels: {len(truth)} samples have labels of the shape {list(truth.shape)}, and no "
                f"axis of the output '{self.output}' {list(expected.shape)} gives such classes. "
                "It needs one with two or more classes: see class_axis."
            )

    def agreement(self) -> float | None:
        """The share of equal top-1 classes, or None if the output has no classes to choose from."""
        shares = [counts.agreed / counts.compared for counts in self._counts.values() if counts.compared]
        return min(shares, default=None)

    def accuracies(self) -> tuple[float, float] | None:
        """The source model's accuracy and the artifact's, or None if no label was counted."""
        pairs = [
            (counts.source_right / counts.labelled, counts.artifact_right / counts.labelled)
            for counts in self._counts.values()
            if counts.labelled
        ]
        return max(pairs, key=lambda pair: pair[0] - pair[1], default=None)


def open_labels(model: ModelRunner) -> Samples:
    """The right class of each sample, or of each of its pixels or tokens."""
    spec, data = model.spec, list(model.inputs.data.values())
    if spec.labels is None or not data:
        raise WeightsmithError("check.accuracy_drop needs the recipe to have `labels`, and inputs with data")
    if spec.labels == "folders":
        labels = _folder_labels(data)
    elif spec.samples and spec.samples.text and not spec.label_files:
        # `labels` names a column of the table of texts.
        class_names = model.session.kind.class_names(model.module)
        labels = samples_of(read_labels(spec.samples, spec.labels, class_names, model.root), "labels")
    else:
        labels = open_data(spec.labels, "labels", model.root)
    total = max(samples.shape[0] for samples in data)
    if labels.shape[0] != total:
        raise WeightsmithError(f"labels: {spec.labels} has {labels.shape[0]} of them, for {total} samples")
    return labels


def _folder_labels(data: list[Samples]) -> Samples:
    """As in ImageFolder, the classes are the first folders in which the images' paths differ."""
    images = [samples for samples in data if samples.files]
    if not images:
        raise WeightsmithError("labels: `folders` needs an input whose data is `{images: GLOB}`")
    folders = [PurePosixPath(file).parts[:-1] for file in images[0].files]
    for names in zip(*folders, strict=False):
        classes = {name: index for index, name in enumerate(sorted(set(names)))}
        if len(classes) > 1:
            return samples_of(np.array([classes[name] for name in names]), "labels")
    raise WeightsmithError("labels: `folders` needs the images in a folder for each class")


def _labels_of(labels: Samples, case: Case) -> torch.Tensor:
    values = labels.take(case.rows)
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        raise WeightsmithError("labels: they must be whole numbers, the index of each sample's class")
    return torch.from_numpy(values.astype(np.int64))


def _predicted(output: torch.Tensor, axis: int) -> torch.Tensor:
    if axis == _CHOSEN:
        return output
    return output.double().argmax(axis)


def _count_right(predicted: torch.Tensor, truth: torch.Tensor, is_counted: torch.Tensor) -> int:
    if predicted.numel() != truth.numel():
        return 0
    return int((predicted.reshape(truth.shape) == truth)[is_counted].sum())


def _class_axes(spec: ModelSpec, name: str, output: torch.Tensor, case: Case) -> list[int]:
    """The axes of an output that may hold its classes."""
    declared, shape = spec.output(name), output.shape
    if declared.class_axis is not None:
        if not -len(shape) <= declared.class_axis < len(shape):
            raise WeightsmithError(
                f"outputs.{name}.class_axis is {declared.class_axis}, and its shape is {list(shape)}"
            )
        axes = {declared.class_axis % len(shape)}
    elif not output.is_floating_point():
        return [_CHOSEN]
    else:
        axes = _plausible_axes(shape, [tensor.shape for tensor in case.inputs.values()])
        if len(shape) > 1:
            # The number of classes is no dynamic size.
            named = {axis for axis, size in enumerate(declared.shape or ()) if size in case.dims}
            axes = (axes - named) or axes
    return sorted(axis for axis in axes if shape[axis] > 1)


def _plausible_axes(shape: torch.Size, inputs: list[torch.Size]) -> set[int]:
    """Classes are on the second axis or on the last. The inputs' shapes may rule out one of those."""
    last = len(shape) - 1
    if not shape:
        return set()
    if len(shape) == 1:
        # An output with one score for each sample has no classes to choose from.
        is_per_sample = any(len(each) > 1 and each[0] == shape[0] for each in inputs)
        return set() if is_per_sample else {0}
    if len(shape) == 2:
        return {1}
    if len(shape) == 3:
        # An axis that an input has at the same place counts its tokens or frames.
        shared = {axis for axis in (1, 2) if any(each[axis : axis + 1] == (shape[axis],) for each in inputs)}
        return ({1, 2} - shared) or {1, 2}
    # In an image, two neighbouring axes have the input's proportions.
    sides = [pair for each in inputs if len(each) == len(shape) for pair in (each[-2:], each[1:3])]
    if any(_is_proportional(shape[-2:], pair) for pair in sides):
        return {1}
    if any(_is_proportional(shape[1:3], pair) for pair in sides):
        return {last}
    return {1, last}


def _is_proportional(first: torch.Size, second: torch.Size) -> bool:
    return min(first) > 0 and abs(first[0] * second[1] - first[1] * second[0]) <= 0.05 * first[0] * second[1]
