"""Top-1 agreement and accuracy, along the axis that holds the classes."""

from collections import Counter

import torch

from weightsmith.checks.samples import labels_of
from weightsmith.errors import WeightsmithError
from weightsmith.models.data import Samples
from weightsmith.models.inputs import Case, Tensors
from weightsmith.schema.model import ModelSpec

# For an output that holds the classes' numbers already.
_CHOSEN = -1


class Predictions:
    """Running counts for the output that has `class_axis`, or else the first."""

    def __init__(self, spec: ModelSpec, case: Case, expected: Tensors, labels: Samples | None) -> None:
        declared = [name for name in expected if spec.output(name).class_axis is not None]
        self.output = [*declared, *expected][0]
        self._axes = _class_axes(spec, self.output, expected[self.output], case)
        self._labels = labels
        self._counts: Counter[tuple[str, int]] = Counter()

    def add(self, case: Case, actual: torch.Tensor, expected: torch.Tensor) -> None:
        if not expected.numel():
            return
        truth = labels_of(self._labels, case) if self._labels and case.rows and not case.step else None
        fitting = False
        for axis in self._axes:
            ours, theirs = (
                each if axis == _CHOSEN else each.double().argmax(axis) for each in (actual, expected)
            )
            self._counts["agreed", axis] += int((ours == theirs).sum()) if ours.shape == theirs.shape else 0
            self._counts["compared", axis] += theirs.numel()
            if truth is not None and theirs.squeeze().shape == truth.squeeze().shape:
                fitting = True
                # Labels such as -100 and 255 mark what training ignored.
                counted = (truth >= 0) & (axis == _CHOSEN or truth < expected.shape[axis])
                self._counts["labelled", axis] += int(counted.sum())
                for side, predicted in (("artifact", ours), ("source", theirs)):
                    if predicted.numel() == truth.numel():
                        self._counts[side, axis] += int(
                            (predicted.reshape(truth.shape) == truth)[counted].sum()
                        )
        if truth is not None and not fitting:
            raise WeightsmithError(
                f"labels: {len(truth)} samples have labels of the shape {list(truth.shape)}, and no "
                f"axis of the output '{self.output}' {list(expected.shape)} gives such classes. "
                "It needs one with two or more classes: see class_axis."
            )

    def agreement(self) -> float | None:
        """None if the output has no classes to choose from."""
        axes = [axis for axis in self._axes if self._counts["compared", axis]]
        return min((self._counts["agreed", a] / self._counts["compared", a] for a in axes), default=None)

    def accuracies(self) -> tuple[float, float] | None:
        """The source's and the artifact's."""
        found = [
            (self._counts["source", axis] / total, self._counts["artifact", axis] / total)
            for axis in self._axes
            if (total := self._counts["labelled", axis])
        ]
        return max(found, key=lambda pair: pair[0] - pair[1], default=None)


def _class_axes(spec: ModelSpec, name: str, output: torch.Tensor, case: Case) -> list[int]:
    declared, shape = spec.output(name), output.shape
    if declared.class_axis is not None:
        if not -len(shape) <= declared.class_axis < len(shape):
            raise WeightsmithError(
                f"outputs.{name}.class_axis is {declared.class_axis}, and its shape is {list(shape)}"
            )
        return [declared.class_axis % len(shape)] if shape[declared.class_axis] > 1 else []
    if not output.is_floating_point():
        return [_CHOSEN]
    inputs = [tensor.shape for tensor in case.inputs.values()]
    if len(shape) == 1:
        # An output with one score for each sample has no classes to choose from.
        return [0] if shape[0] > 1 and all(len(each) < 2 or each[0] != shape[0] for each in inputs) else []
    possible = {1, len(shape) - 1} if shape else set()
    if len(possible) == 2 and len(shape) > 3:
        # In a picture, two neighbouring axes have the input's proportions.
        pictures = [each for each in inputs if len(each) == len(shape)]
        if any(_is_proportional(shape[-2:], pair) for each in pictures for pair in (each[-2:], each[1:3])):
            possible = {1}
        elif any(_is_proportional(shape[1:3], pair) for each in pictures for pair in (each[-2:], each[1:3])):
            possible = {len(shape) - 1}
    elif len(possible) == 2:
        # An axis that an input has at the same place counts its tokens or frames.
        possible -= {a for a in possible if any(each[a : a + 1] == shape[a : a + 1] for each in inputs)}
        possible = possible or {1, 2}
    named = {axis for axis, size in enumerate(declared.shape or ()) if size in case.dims}
    return sorted(axis for axis in (possible - named or possible) if shape[axis] > 1)


def _is_proportional(first: torch.Size, second: torch.Size) -> bool:
    return min(first) > 0 and abs(first[0] * second[1] - first[1] * second[0]) <= 0.05 * first[0] * second[1]
