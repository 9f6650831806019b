"""`check.metric`: the user's own evaluation function, run on the source model and on the artifact."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from weightsmith.checks.compare import output_error
from weightsmith.checks.verdicts import BudgetError
from weightsmith.errors import CheckError, RunError, WeightsmithError, listing
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import NamedOutputs, flatten
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.seeding import seed_everything
from weightsmith.models.targets import instantiate
from weightsmith.tracking.tracker import tracker

# Far above what another batch size does to rounding, also in float16.
_INDEPENDENT = 1e-2


class Metric:
    """The user's function with the source model's score. Make it before the artifact is loaded."""

    def __init__(self, model: ModelRunner, spec: Mapping[str, Any]) -> None:
        self._model = model
        self._function = {key: value for key, value in spec.items() if key != "max_drop"}
        self._name, self._max_drop = spec["_target_"], spec["max_drop"]
        self._calls = 0
        self._is_bare = model.remembered("returns one tensor", _returns_one_tensor)
        self._source, calls = model.remembered(
            ["score", self._function], lambda source: (self._score(source.run), self._calls)
        )
        # A function that never calls the model can't take a tolerance's place.
        self.runs_the_model = calls > 0

    def judge(self, run: Runner, is_needed: bool) -> dict[str, float]:
        """Score the artifact, and raise CheckError if it loses more than `max_drop`.

        The metric `is_needed` where no tolerance holds the artifact. It must then really run it.
        """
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

    def _score(self, run: Runner) -> float:
        model = self._model

        def predict(*positional: Any, **named: Any) -> Any:
            self._calls += 1
            tensors = _flat_inputs(model, positional, named)
            try:
                outputs = run(tensors)
            except CheckError as error:
                raise CheckError(f"check.metric can't run the artifact: {error}") from error
            if self._is_bare:
                first, *others = outputs
                # What is computed from it, such as a sentence's embedding, is there by name.
                vars(outputs[first]).update({name: outputs[name] for name in others})
                return outputs[first]
            return NamedOutputs(outputs)

        with tracker.separately():
            seed_everything(model.spec.seed)
            result = instantiate(self._function, "check.metric", predict)
        try:
            score = float(result)
        except (TypeError, ValueError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            raise WeightsmithError(f"check.metric: {self._name} returned {result!r}, not a finite number")
        return score


def _flat_inputs(model: ModelRunner, positional: tuple[Any, ...], named: dict[str, Any]) -> Tensors:
    """The graph's input tensors, from the arguments that the user's function has given the model."""
    names = [name for name, spec in model.spec.inputs.items() if not spec.is_constant]
    arguments = dict(zip(names, positional, strict=False)) | named
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in names and name not in model.tensors:
            flat.update(flatten(value, name))
        else:
            flat[name] = value
    if flat.keys() != model.tensors.keys() or len(positional) > len(arguments):
        raise WeightsmithError(f"check.metric: call the model with its inputs: {listing(model.tensors)}")
    return {
        name: torch.as_tensor(flat[name]).to(getattr(torch, spec.dtype))
        for name, spec in model.tensors.items()
    }


def _returns_one_tensor(model: ModelRunner) -> bool:
    if model.spec.output(next(iter(model.spec.outputs), "")).compare == "intermediate":
        return True
    if any(model.spec.output(name).at is not None for name in model.spec.outputs):
        return len(model.spec.outputs) == 1
    return isinstance(model.result(model.example().inputs), torch.Tensor)


def in_batches(run: Runner, source: Runner, sizes: Mapping[str, int]) -> Runner:
    """Let a metric give any number of samples to a file whose batch size is fixed.

    `sizes` has the first axis of each input where that is fixed. `source` runs the model.
    """
    proven: set[tuple[str, ...]] = set()

    def run_any(inputs: Tensors) -> Tensors:
        counts = {name: len(inputs[name]) for name in sizes if inputs[name].ndim}
        names = tuple(name for name, count in counts.items() if count != sizes[name])
        pairs = {(sizes[name], counts[name]) for name in names}
        if len(pairs) != 1:
            return run(inputs)
        size, count = pairs.pop()
        if not size or not count:
            return run(inputs)
        if names not in proven:
            _require_independence(source, inputs | {n: inputs[n][: size + 1] for n in names}, names, size)
            # One sample has no others to be mixed with.
            if count > 1:
                proven.add(names)
        return _run_split(run, inputs, names, size)

    return run_any


def _run_split(run: Runner, inputs: Tensors, names: tuple[str, ...], size: int) -> Tensors:
    count = len(inputs[names[0]])
    # The last batch is filled up with the first samples.
    batches = (torch.arange(start, start + size) % count for start in range(0, count, size))
    results = [run(inputs | {name: inputs[name][rows] for name in names}) for rows in batches]
    for name, output in results[0].items():
        if any(each[name].shape != (size, *output.shape[1:]) for each in results):
            raise RunError(f"its output '{name}' has no row for each sample")
    return {name: torch.cat([each[name] for each in results])[:count] for name in results[0]}


def _require_independence(source: Runner, inputs: Tensors, names: tuple[str, ...], size: int) -> None:
    """Refuse to cut inputs into batches if that changes the model's outputs, as it does along a time axis."""
    whole, split = source(inputs), _run_split(source, inputs, names, size)
    if any(output_error(split[name], whole[name]) > _INDEPENDENT for name in whole):
        raise RunError(
            f"the first axis of '{names[0]}' is fixed at {size}, and the model answers otherwise when it is "
            f"cut into batches. Give it {size} at a time, or make the axis dynamic."
        )
