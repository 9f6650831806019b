"""`check.metric`: the user's own evaluation function, run on the source model and on the artifact."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from weightsmith.checks.verdicts import BudgetError
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.code_watch import watch
from weightsmith.models.outputs import NamedOutputs, flatten
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.seeding import seed_everything
from weightsmith.models.targets import instantiate


class Metric:
    """Made before the artifact is loaded, since it scores the source model."""

    def __init__(self, model: ModelRunner, spec: Mapping[str, Any]) -> None:
        self._model = model
        self._function = {key: value for key, value in spec.items() if key != "max_drop"}
        self._name, self._max_drop = spec["_target_"], spec["max_drop"]
        self._calls = 0
        self._is_bare = model.remembered("returns one tensor", self._returns_one_tensor)
        self._source, calls = model.remembered(
            ["score", self._function], lambda: (self._score(model.run), self._calls)
        )
        # A function that never calls the model can't take a tolerance's place.
        self.runs_the_model = calls > 0

    def judge(self, run: Runner, is_needed: bool) -> dict[str, float]:
        """It `is_needed` where no tolerance holds the artifact."""
        self._calls = 0
        score = self._score(run)
        if is_needed and not self._calls:
            raise CheckError(
                f"check.metric: {self._name} never called its first argument, which runs the artifact, "
                "so its score says nothing about it"
            )
        # The margin keeps 0.97 - 0.96 within a max_drop of 0.01.
        if self._source - score > self._max_drop + 1e-12:
            raise BudgetError(
                f"{self._name} falls from {self._source:.6g} to {score:.6g}, "
                f"by more than check.metric.max_drop ({self._max_drop})"
            )
        return {"source": self._source, "artifact": score, "max_drop": self._max_drop}

    def _returns_one_tensor(self) -> bool:
        model = self._model
        if any(model.spec.output(name).at is not None for name in model.spec.outputs):
            return len(model.spec.outputs) == 1
        return isinstance(model.result(model.example().inputs), torch.Tensor)

    def _score(self, run: Runner) -> float:
        model = self._model
        names = [name for name, spec in model.spec.inputs.items() if not spec.is_constant]

        def predict(*positional: Any, **named: Any) -> Any:
            self._calls += 1
            given = dict(zip(names, positional, strict=False)) | named
            flat: dict[str, Any] = {}
            for name, value in given.items():
                is_nested = name in names and name not in model.tensors
                flat |= dict(flatten(value, name)) if is_nested else {name: value}
            if flat.keys() != model.tensors.keys() or len(positional) > len(given):
                raise WeightsmithError(
                    f"check.metric: call the model with its inputs: {listing(model.tensors)}"
                )
            tensors = {
                n: torch.as_tensor(flat[n]).to(getattr(torch, s.dtype)) for n, s in model.tensors.items()
            }
            try:
                outputs = run(tensors)
            except CheckError as error:
                raise CheckError(f"check.metric can't run the artifact: {error}") from error
            return next(iter(outputs.values())) if self._is_bare else NamedOutputs(outputs)

        with watch.separately():
            seed_everything(model.spec.seed)
            result = instantiate(self._function, "check.metric", predict)
        try:
            score = float(result)
        except (TypeError, ValueError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            raise WeightsmithError(f"check.metric: {self._name} returned {result!r}, not a finite number")
        return score
