"""Lets `check.metric` give any number of samples to a file whose batch size is fixed."""

from collections.abc import Mapping

import torch

from weightsmith.checks.compare import output_error
from weightsmith.errors import RunError
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import Runner

# Far above what another batch size does to rounding, also in float16.
_INDEPENDENT = 1e-2


def in_batches(run: Runner, source: Runner, sizes: Mapping[str, int]) -> Runner:
    """`sizes` has the first axis of each input where that is fixed. `source` runs the model."""
    proven: set[tuple[str, ...]] = set()

    def run_any(inputs: Tensors) -> Tensors:
        counts = {name: len(inputs[name]) for name in sizes if inputs[name].ndim}
        names = tuple(name for name, count in counts.items() if count != sizes[name])
        pairs = {(sizes[name], counts[name]) for name in names}
        if len(pairs) != 1 or 0 in (pair := pairs.pop()):
            return run(inputs)
        size, count = pair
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
    """The first axis may be time, or the model may mix its samples: the score would then be another's."""
    whole, split = source(inputs), _run_split(source, inputs, names, size)
    if any(output_error(split[name], whole[name]) > _INDEPENDENT for name in whole):
        raise RunError(
            f"the first axis of '{names[0]}' is fixed at {size}, and the model answers otherwise when it is "
            f"cut into batches. Give it {size} at a time, or make the axis dynamic."
        )
