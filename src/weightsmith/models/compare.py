"""How far an artifact's outputs are from the source model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.inputs import Case, Tensors
from weightsmith.models.runner import Runner

# The least that stands for infinity in a mask, and what float16 makes of it.
_MASK = 1e9
_HALF_MASK = 65504.0


class RunError(CheckError):
    """An artifact can't be run on some inputs."""


@dataclass(frozen=True)
class Comparison:
    """The worst output of one case. With a `problem`, no tolerance passes it and `error` is infinite."""

    case: Case
    output: str
    error: float
    problem: str = ""
    non_finite: bool = False

    def describe(self, tolerance: float | None) -> str:
        """The sentence for a comparison that has failed."""
        if not self.output:
            return f"it fails{self.case.label}: {self.problem.rstrip('.')}."
        limit = "" if tolerance is None else f", over the tolerance {tolerance:g}"
        problem = self.problem or f"has a relative L2 error of {self.error:.3g}{limit}"
        return f"output '{self.output}'{self.case.label} {problem}."


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 norm of the difference over that of `expected`; where that is zero, the norm alone."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    difference = float(torch.linalg.vector_norm(actual.to(wide) - expected.to(wide)))
    return difference / (float(torch.linalg.vector_norm(expected.to(wide))) or 1.0)


def compare(run: Runner, case: Case, expected: Tensors) -> Comparison:
    check_comparable(case, expected)
    try:
        actual = run(case.inputs)
    except RunError as error:
        return Comparison(case, "", math.inf, str(error))
    if list(actual) != list(expected):
        raise CheckError(f"its outputs are {list(actual)}, and the source model's {list(expected)}")
    comparisons = (_compare_output(case, name, actual[name], expected[name]) for name in expected)
    return max(comparisons, key=lambda comparison: comparison.error)


def check_comparable(case: Case, expected: Tensors) -> None:
    """A NaN in the source model's outputs is the recipe's fault, and no artifact's."""
    for name, output in expected.items():
        if output.isnan().any():
            raise WeightsmithError(
                f"the source model's output '{name}'{case.label} holds NaN, so nothing can be compared with "
                "it. Check the weights, and give the inputs a range or data that the model expects."
            )


def _compare_output(case: Case, name: str, actual: torch.Tensor, expected: torch.Tensor) -> Comparison:
    if actual.shape != expected.shape:
        problem = f"has the shape {list(actual.shape)}, and the source model's {list(expected.shape)}"
        return Comparison(case, name, math.inf, problem)
    # Masked logits would drown every other difference, so they stay out of the norms.
    if (masked := _masked(expected)).any():
        if not (actual[masked].double() * expected[masked].sign() >= _HALF_MASK).all():
            problem = "lacks the infinities or mask values that the source model's has"
            return Comparison(case, name, math.inf, problem, non_finite=bool(actual.isnan().any()))
        actual, expected = actual[~masked], expected[~masked]
    if not actual.isfinite().all():
        problem = "holds NaN or infinities that the source model's does not"
        return Comparison(case, name, math.inf, problem, non_finite=True)
    return Comparison(case, name, relative_error(actual, expected))


def _masked(output: torch.Tensor) -> torch.Tensor:
    """Infinities, and one very negative value throughout: what code writes in place of them."""
    masked = output.isinf()
    if output.is_floating_point():
        low = (output.double() <= -_MASK) & ~masked
        if low.any() and not low.all() and output[low].min() == output[low].max():
            return masked | low
    return masked


def top1_agreement(run: Runner, cases: Sequence[Case], expected: Sequence[Tensors]) -> float | None:
    """The share of equal argmaxes of the first output, or None if that has no classes to choose from."""
    agreed = total = 0
    for case, outputs in zip(cases, expected, strict=True):
        name, reference = next(iter(outputs.items()))
        # Images keep their classes in the channel axis; vectors and sequences in the last.
        axis = 1 if reference.ndim >= 4 else -1
        if reference.ndim == 0 or reference.numel() == 0 or reference.shape[axis] == 1:
            return None
        check_comparable(case, outputs)
        actual = run(case.inputs)[name]
        if problem := _compare_output(case, name, actual, reference).problem:
            raise CheckError(f"output '{name}'{case.label} {problem}")
        same = actual.double().argmax(axis) == reference.double().argmax(axis)
        agreed += int(same.sum())
        total += same.numel()
    return agreed / total
