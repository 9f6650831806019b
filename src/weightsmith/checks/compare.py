"""How far one output of an artifact is from the source model's."""

import math
from dataclasses import dataclass

import torch

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.saved_state import same_values

DROPPED_HINT = (
    "Dropped tensors are set to NaN in this check, or changed if they hold integers: "
    "the model needs one that keep or drop removes. If its constructor makes that tensor right, "
    "name it in load.allow_missing."
)
# From this size on, a mask's value stands for infinity. The second limit is the same for float16.
_MASK = 1e9
_HALF_MASK = 65504.0
# Less than this is rounding, in a file in float32.
_NO_EFFECT = 1e-6


@dataclass(frozen=True)
class Difference:
    """With a `problem`, no tolerance passes it and `error` is infinite."""

    output: str
    error: float
    # The case's place among the cases, and words for it such as ` at batch=2`.
    index: int = 0
    where: str = ""
    problem: str = ""
    measure: str = "a relative L2 error"

    def describe(self, tolerance: float | None) -> str:
        """The sentence for a comparison that has failed."""
        if not self.output:
            return f"it fails{self.where}: {self.problem.rstrip('.')}."
        limit = "" if tolerance is None else f", over the tolerance {tolerance:g}"
        problem = self.problem or f"has {self.measure} of {self.error:.3g}{limit}"
        return f"output '{self.output}'{self.where} {problem}."


class MismatchError(CheckError):
    """Two outputs can't be measured against each other."""


class ShapeError(MismatchError):
    def __init__(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        super().__init__(f"has the shape {list(actual.shape)}, and the source model's {list(expected.shape)}")


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 norm of the difference over that of `expected`; where that is zero, the norm alone."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    difference = float(torch.linalg.vector_norm(actual.to(wide) - expected.to(wide)))
    return difference / (float(torch.linalg.vector_norm(expected.to(wide))) or 1.0)


def output_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative error outside masks, or infinity if the two can't be compared."""
    try:
        return relative_error(*comparable(actual, expected))
    except MismatchError:
        return math.inf


def outputs_differ(first: Tensors, second: Tensors, by: float = _NO_EFFECT) -> bool:
    return first.keys() != second.keys() or any(
        not same_values(first[name], second[name]) and output_error(first[name], second[name]) > by
        for name in first
    )


def comparable(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as finite float64. Masked logits would drown every other difference, so they become zeros."""
    if actual.shape != expected.shape:
        raise ShapeError(actual, expected)
    if expected.is_complex():
        actual, expected = torch.view_as_real(actual.to(expected.dtype)), torch.view_as_real(expected)
    actual, expected = actual.double(), expected.double()
    if expected.numel() and float(expected.abs().max()) >= _MASK and (masked := _masked(expected)).any():
        if not (actual[masked] * expected[masked].sign() >= _HALF_MASK).all():
            raise MismatchError("lacks the infinities or mask values that the source model's has")
        actual, expected = actual.masked_fill(masked, 0), expected.masked_fill(masked, 0)
    if not actual.sum().isfinite():
        raise MismatchError("holds NaN or infinities that the source model's does not")
    return actual, expected


def check_comparable(case: Case, expected: Tensors, of_source: bool = True) -> None:
    """A NaN in the source model's outputs is the recipe's fault, and no artifact's."""
    for name, output in expected.items():
        if not output.isnan().any():
            continue
        if not of_source:
            raise WeightsmithError(f"with this artifact's weights, output '{name}' holds NaN. {DROPPED_HINT}")
        raise WeightsmithError(
            f"the source model's output '{name}'{case.label} holds NaN, so nothing can be compared with "
            "it. Check the weights, and give the inputs a range or data that the model expects."
        )


def _masked(output: torch.Tensor) -> torch.Tensor:
    """Infinities, and one very negative value throughout: what code writes in place of them."""
    masked = output.isinf()
    low = (output <= -_MASK) & ~masked
    if low.any() and not low.all() and output[low].min() == output[low].max():
        return masked | low
    return masked
