"""Classes: the samples' labels, top-1 agreement with the source model, and accuracy."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch

from weightsmith.checks.labels import Classes, column_labels, counted_labels, folder_labels
from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.data import Samples, open_data, samples_of
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.kinds.tables import read_table
from weightsmith.models.runner import ModelRunner
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.tensor import Array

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
    by_label: Counter[int] = field(default_factory=Counter)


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
        output = _class_output(spec, expected)
        return cls(output, _class_axes(spec, output, expected[output], case), labels)

    def add(self, case: Case | None, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Count the artifact's output against the source model's. The case says which labels apply."""
        if not expected.numel():
            return
        truth = None
        if self._labels and case and case.rows and not case.step:
            truth = self._labels.take(case.rows)
        labels_fit = False
        for axis, counts in self._counts.items():
            by_artifact, by_source = _predicted(actual, axis), _predicted(expected, axis)
            counts.compared += by_source.numel()
            if by_artifact.shape == by_source.shape:
                counts.agreed += int((by_artifact == by_source).sum())
            if truth is not None and by_source.squeeze().shape == truth.squeeze().shape:
                labels_fit = True
                is_counted = self._counted(truth, expected, axis)
                counts.labelled += int(is_counted.sum())
                counts.by_label.update(
                    dict(zip(*np.unique(truth[is_counted], return_counts=True), strict=True))
                )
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

    def commonest_share(self) -> float:
        """The accuracy of always answering with the commonest label."""
        labelled = [counts for counts in self._counts.values() if counts.labelled]
        return float(max((max(each.by_label.values()) / each.labelled for each in labelled), default=0))

    def _counted(self, truth: Array, expected: torch.Tensor, axis: int) -> Array:
        """Where the labels count. Raises if one is no class, and no mark for what training ignored."""
        count = None if axis == _CHOSEN else expected.shape[axis]
        is_per_sample = truth.size == len(truth)
        is_counted = counted_labels(truth, Classes(count), is_per_sample)
        if count is None and not is_per_sample and int(expected.long().max()) < 255:
            # The output doesn't say how many classes there are, and shows none as high as this.
            is_counted &= truth != 255
        return is_counted


def open_labels(model: ModelRunner) -> Samples:
    """The right class of each sample, or of each of its pixels or tokens."""
    spec, data = model.spec, list(model.inputs.data.values())
    if spec.labels is None or not data:
        raise WeightsmithError("check.accuracy_drop needs the recipe to have `labels`, and inputs with data")
    if _has_built_in_samples(model):
        raise WeightsmithError(
            "labels: the recipe has no `samples`, and the built-in ones have no classes. "
            "Name the texts, images or sounds that these labels belong to under `samples`."
        )
    classes = _classes_of(model)
    if spec.labels == "folders":
        files = next((samples.files for samples in data if samples.files), None)
        if files is None:
            raise WeightsmithError("labels: `folders` needs an input whose data is `{images: GLOB}`")
        labels = samples_of(folder_labels(files, classes), "labels")
    elif spec.samples and spec.samples.text and not spec.label_files:
        table = read_table(spec.samples.text, model.root, spec.samples.column)
        labels = samples_of(column_labels(table.column(spec.labels, "labels"), table.path, classes), "labels")
    else:
        labels = open_data(spec.labels, "labels", model.root)
    total = max(samples.shape[0] for samples in data)
    if labels.shape[0] != total:
        raise WeightsmithError(f"labels: {spec.labels} has {labels.shape[0]} of them, for {total} samples")
    if math.prod(labels.shape) == total:
        # All of them, since the samples that are compared may miss the one that shows a shifted numbering.
        _refuse_missing(labels)
        counted_labels(labels.take(range(total)), classes, is_per_sample=True)
    return labels


def _has_built_in_samples(model: ModelRunner) -> bool:
    """Whether the kind makes up the samples. Another package's kind may find real ones by its own options."""
    batches = model.inputs.batches
    if batches is None or model.spec.samples or any(samples.read for samples in model.inputs.data.values()):
        return False
    return batches.is_synthetic or not (batches.files or model.spec.label_files)


def _refuse_missing(labels: Samples) -> None:
    assert labels.read is not None
    rows = np.flatnonzero(np.isnan(labels.read(range(labels.shape[0]))))
    if rows.size:
        raise WeightsmithError(
            f"labels: there is NaN in place of a label at index {listing(map(str, rows))}. "
            "Give each sample one, or leave it out."
        )


def _classes_of(model: ModelRunner) -> Classes:
    """The number of classes, as the model's output shows it, and their names, if its kind has any."""
    example = model.example()
    outputs = model.reference(example)
    name = _class_output(model.spec, outputs)
    axes = _class_axes(model.spec, name, outputs[name], example)
    names = model.session.kind.class_names(model.module) if model.spec.kind else {}
    if len(axes) == 1 and axes != [_CHOSEN]:
        return Classes(outputs[name].shape[axes[0]], names)
    return Classes(max(names.values()) + 1 if names else None, names)


def _class_output(spec: ModelSpec, outputs: Tensors) -> str:
    declared = [name for name in outputs if spec.output(name).class_axis is not None]
    return [*declared, *outputs][0]


def _predicted(output: torch.Tensor, axis: int) -> torch.Tensor:
    if axis == _CHOSEN:
        return output
    return output.double().argmax(axis)


def _count_right(predicted: torch.Tensor, truth: Array, is_counted: Array) -> int:
    if predicted.numel() != truth.size:
        return 0
    return int((predicted.numpy(force=True).reshape(truth.shape) == truth)[is_counted].sum())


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
