"""Measuring a language model's logits: their error, the top-1 agreement and the KL divergence."""

import torch

from weightsmith.checks.classes import Predictions
from weightsmith.checks.compare import TOKENS_AT_A_TIME, Cosines, Divergence
from weightsmith.checks.measures import Measurements, OutputMeasure
from weightsmith.errors import CheckError, WeightsmithError

_OUTPUT = "logits"


class LogitsMeasure:
    """Running sums over the prompts, for a runtime that gives logits and doesn't take the model's inputs."""

    def __init__(self) -> None:
        self._errors = OutputMeasure(_OUTPUT)
        self._predictions = Predictions(_OUTPUT, axes=[1])
        self._cosines = Cosines(_OUTPUT)
        self._divergence = Divergence()

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Add one prompt: the artifact's logits and the source model's, each with a row for each token."""
        if not expected.isfinite().all():
            raise WeightsmithError("the source model's logits hold NaN or infinities. Check its weights.")
        if actual.shape != expected.shape or not actual.isfinite().all():
            raise CheckError("its logits hold NaN or infinities, or are not one for each token")
        for start in range(0, len(expected), TOKENS_AT_A_TIME):
            rows = slice(start, start + TOKENS_AT_A_TIME)
            self._add_rows(actual[rows].double(), expected[rows].double())

    def measurements(self, samples: int, runtime: str) -> Measurements:
        """The sums so far, as `judge` takes them. `samples` counts the texts in the prompts."""
        return Measurements(
            outputs={_OUTPUT: self._errors},
            predictions=self._predictions,
            cosines=self._cosines,
            samples=samples,
            real=True,
            divergence=self._divergence,
            runtime=runtime,
        )

    def _add_rows(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self._errors.add_values(actual, expected, places=[""], index=0, is_pooled=True)
        self._predictions.add(None, actual, expected)
        self._cosines.add(actual, expected)
        self._divergence.add(actual, expected)
