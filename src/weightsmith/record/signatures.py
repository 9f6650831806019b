"""A recorded call as `call`, `inputs`, `dims` and `outputs`, and the examples to compare its artifact on."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from weightsmith.models.outputs import flatten
from weightsmith.models.torch_internals import map_leaves
from weightsmith.record.arguments import (
    Tensors,
    as_data,
    can_be_renamed,
    flat_tensors,
    layout,
    named_arguments,
    nested,
    without_defaults,
)
from weightsmith.record.axes import Declared, declared_axes, dims_key, fits, observed_axes
from weightsmith.record.draft import Either, Example, InexpressibleError
from weightsmith.record.events import Export, Run
from weightsmith.record.samples import Samples, has_content, is_constant, is_uninitialised, widened
from weightsmith.schema.model import InputDType


@dataclass
class Signature:
    keys: Any
    examples: list[Example]
    # For the artifact, if the file's names are not the recipe's.
    input_names: list[str] = field(default_factory=list)
    # What the script's own arguments to the exporter get wrong.
    mistakes: list[str] = field(default_factory=list)
    # The constants that have other values in others of the script's calls.
    varying: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Describer:
    """Describes the calls of one method."""

    samples: Samples
    # The recipe's `call`.
    call: str
    # Whether the script halved the model and its inputs, which the recipe has in float32.
    widens: bool

    def of_runs(self, runs: Sequence[Run]) -> Signature:
        """For a model that the script only ran. Axes are dynamic where the runs differ, and for the batch."""
        layouts = [layout(named_arguments(run)) for run in runs]
        counts = Counter(layouts)
        # A stream's first call often has no state yet.
        usual = max(reversed(counts), key=counts.__getitem__)
        runs = [run for run, each in zip(runs, layouts, strict=True) if each == usual]
        calls = [flat_tensors(named_arguments(run)) for run in runs]
        feeds = _feeds(runs, calls)
        variants = []
        for axes in (observed_axes(calls, runs[0].result, has_state=bool(feeds)), {}):
            keys = self._keys(named_arguments(runs[0]), calls, Declared(axes), fed=feeds.values())
            if feeds:
                keys["outputs"] = _outputs(runs[0].result, feeds)
            variants.append(keys)
        examples = [self._example(run, tensors) for run, tensors in zip(runs[:2], calls, strict=False)]
        # A constant that a call leaves out has its default there.
        varying = [
            name
            for each in counts
            for name, kind in set(each) ^ set(usual)
            if isinstance(kind, str) and kind != "None"
        ]
        return Signature(Either(*variants), examples, varying=sorted(set(varying)))

    def of_export(self, export: Export, runs: Sequence[Run]) -> Signature:
        """For an export. `runs` are the script's calls of the same method, which may have real inputs."""
        run = export.run
        assert run is not None
        given_names = list(export.options.get("input_names") or ())
        arguments = _exported_arguments(run, len(given_names))
        tensors = flat_tensors(arguments)
        names = [*given_names[: len(tensors)], *list(tensors)[len(given_names) :]]
        declared = declared_axes(run, tensors, names, export.options)
        alike = [each for each in map(named_arguments, runs) if layout(each) == layout(arguments)]
        calls = [tensors, *(each for each in map(flat_tensors, alike) if fits(each, tensors, declared.axes))]

        example = self._example(run, dict(zip(names, tensors.values(), strict=True)))
        examples = [example]
        if any(map(is_uninitialised, tensors.values())):
            examples = [_with_noise(example)]
        elif all(map(is_constant, tensors.values())):
            examples.append(_with_noise(example))
        if not can_be_renamed(run, arguments, names):
            input_names = names if names != list(tensors) else []
            return Signature(self._keys(arguments, calls, declared), examples, input_names, declared.mistakes)
        new_names = dict(zip(tensors, names, strict=True))

        def renamed(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return {new_names.get(name, name): value for name, value in by_name.items()}

        declared.axes = renamed(declared.axes)
        keys = self._keys(renamed(arguments), list(map(renamed, calls)), declared)
        return Signature(keys, examples, [], declared.mistakes)

    def _keys(
        self, arguments: dict[str, Any], calls: list[Tensors], declared: Declared, fed: Collection[str] = ()
    ) -> dict[str, Any]:
        example, axes = calls[0], declared.axes
        sizes = {dim: example[name].shape[axis] for name in axes for axis, dim in axes[name].items()}
        specs: dict[str, dict[str, Any]] = {}
        for name, tensor in self._widened(example).items():
            specs[name] = {
                "shape": [axes.get(name, {}).get(axis, size) for axis, size in enumerate(tensor.shape)]
            }
            dtype = str(tensor.dtype).removeprefix("torch.")
            if dtype not in get_args(InputDType):
                raise InexpressibleError(f"the input '{name}' is a tensor of {dtype}")
            if dtype != "float32":
                specs[name]["dtype"] = dtype
        if not specs:
            raise InexpressibleError("the call has no tensor in a tuple, a list or a dict, or by itself")
        for name, values in self.samples.keys(calls, axes, sizes, fed).items():
            specs[name] |= values
        inputs = {name: nested(value, name, specs) for name, value in arguments.items()}
        keys = {"call": self.call, "inputs": inputs, "dims": dims_key(sizes, declared.limits)}
        return {key: value for key, value in keys.items() if value}

    def _example(self, run: Run, tensors: Tensors) -> Example:
        example = Example(*as_data(run), self._widened(tensors))
        if run.result is not None:
            example.outputs = [tensor.detach() for _, tensor in flatten(run.result)]
        return example

    def _widened(self, tensors: Tensors) -> Tensors:
        if not self.widens:
            return tensors
        return {name: widened(tensor) for name, tensor in tensors.items()}


def _exported_arguments(run: Run, count_of_names: int) -> dict[str, Any]:
    """If the script names more inputs than it has tensors, the exporter made inputs of its numbers."""
    arguments = named_arguments(run, keeps_defaults=True)
    if count_of_names > len(flat_tensors(arguments)):
        numbers = {name: value for name, value in arguments.items() if type(value) in (int, float, bool)}
        arguments |= {name: torch.tensor(value) for name, value in numbers.items()}
    return without_defaults(run, arguments)


def _feeds(runs: Sequence[Run], all_tensors: Sequence[Tensors]) -> dict[str, str]:
    """For each output that was an input of the next call every time, that input."""
    results = [dict(flatten(run.result)) for run in runs]
    feeds: dict[str, str] = {}
    for path, name in itertools.product(results[0], all_tensors[0]):
        pairs = [
            (result.get(path), tensors[name])
            for result, tensors in zip(results, all_tensors[1:], strict=False)
        ]
        is_fed = all(
            given is not None and given.shape == taken.shape and torch.equal(given, taken)
            for given, taken in pairs
        )
        if pairs and is_fed and has_content([taken for _, taken in pairs]) and name not in feeds.values():
            feeds.setdefault(path, name)
    if len(feeds) == len(all_tensors[0]):
        # The model is applied again and again, and has no state beside its input.
        return {}
    return feeds


def _outputs(result: Any, feeds: Mapping[str, str]) -> dict[str, Any]:
    outputs = {}
    for path, _ in flatten(result):
        name = path.replace(".", "_") if path[:1].isalpha() else f"output_{path.replace('.', '_')}"
        outputs[name] = {"at": int(path) if path.isdigit() else path.replace(".", "/")}
        if path in feeds:
            outputs[name]["feeds"] = feeds[path]
    return outputs


def _with_noise(example: Example) -> Example:
    """The example with random floats, since zeros would pass for equal in too many files."""

    def noise(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).half().to(tensor.dtype)

    return Example(*map_leaves(torch.Tensor, noise, (example.args, example.kwargs, example.tensors)))
