"""A recorded call as `call`, `inputs`, `dims` and `outputs`, with its real inputs as samples."""

import inspect
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from weightsmith.models.outputs import flatten
from weightsmith.models.torch_internals import map_leaves
from weightsmith.models.value_flow import tensors_in
from weightsmith.record.draft import Either, Example, InexpressibleError
from weightsmith.record.events import Export, Run
from weightsmith.record.history import unwrapped
from weightsmith.record.snapshots import fingerprint
from weightsmith.record.values import plain
from weightsmith.schema.dims import derive
from weightsmith.schema.model import InputDType

Tensors = dict[str, torch.Tensor]
# The names of the dynamic axes, by tensor and axis.
Axes = dict[str, dict[int, str]]

_MOST_SAMPLES = 64


@dataclass
class Signature:
    keys: Any
    examples: list[Example]
    # For the artifact, if the file's names are not the recipe's.
    input_names: list[str] = field(default_factory=list)
    # What the script's own arguments to the exporter get wrong.
    mistakes: list[str] = field(default_factory=list)


class Signatures:
    """Describes calls, and collects the files of their samples."""

    def __init__(self, draws: Sequence[tuple[int, list[float]]], root: Path, folder: str) -> None:
        self.files: dict[str, bytes] = {}
        self._draws = draws
        self._root = root
        self._folder = folder

    def of_runs(self, runs: Sequence[Run], call: str, widens: bool) -> Signature:
        """For a model that the script only ran. Axes are dynamic where the runs differ, and for the batch.

        `widens` says that the script halved the model and its inputs, which the recipe has in float32.
        """
        calls = [(run, _named_arguments(run.module, run)) for run in runs]
        layouts = Counter(_layout(arguments) for _, arguments in calls)
        # A stream's first call often has no state yet.
        usual = max(reversed(layouts), key=layouts.__getitem__)
        calls = [(run, arguments) for run, arguments in calls if _layout(arguments) == usual]
        run, arguments = calls[0]
        all_tensors = [_tensors(each) for _, each in calls]
        feeds = _feeds([each for each, _ in calls], all_tensors)
        outputs = _outputs(run.result, feeds)
        variants = []
        for axes in (_observed_axes(all_tensors, run.result, has_state=bool(feeds)), {}):
            keys = self._keys(call, arguments, all_tensors, axes, {}, widens, fed=feeds.values())
            variants.append(keys | ({"outputs": outputs} if outputs else {}))
        examples = [
            _example(each, tensors, widens, with_outputs=True)
            for (each, _), tensors in zip(calls[:2], all_tensors, strict=False)
        ]
        return Signature(Either(*variants), examples)

    def of_export(self, export: Export, runs: Sequence[Run], call: str, widens: bool) -> Signature:
        """For an export. `runs` are the script's calls of the same method, which may have real inputs."""
        run, options = export.run, export.options
        assert run is not None
        arguments = _named_arguments(run.module, run, keeps_defaults=True)
        names = list(options.get("input_names") or ())
        if len(names) > len(_tensors(arguments)):
            # The exporter has made inputs of the numbers too.
            arguments = {
                name: torch.tensor(value) if type(value) in (int, float, bool) else value
                for name, value in arguments.items()
            }
        arguments = _without_defaults(run.module, run.method, arguments)
        own_names = list(_tensors(arguments))
        names = [*names[: len(own_names)], *own_names[len(names) :]]
        axes, ranges, mistakes = _declared_axes(
            run, arguments, dict(zip(names, own_names, strict=True)), options
        )

        all_tensors = [_tensors(arguments)]
        for other in runs:
            others = _named_arguments(run.module, other)
            if _layout(others) == _layout(arguments) and _fits(_tensors(others), all_tensors[0], axes):
                all_tensors.append(_tensors(others))
        examples = [_example(run, all_tensors[0], widens)]
        if all(_is_constant(each) for each in all_tensors[0].values()):
            examples.append(_with_noise(examples[0]))
        if _can_be_renamed(run, arguments, names):
            renamed = dict(zip(own_names, names, strict=True))
            arguments = {renamed.get(name, name): value for name, value in arguments.items()}
            all_tensors = [{renamed[name]: value for name, value in each.items()} for each in all_tensors]
            axes = {renamed[name]: value for name, value in axes.items()}
            own_names = names
        for example in examples:
            example.tensors = dict(zip(names, example.tensors.values(), strict=True))
        keys = self._keys(call, arguments, all_tensors, axes, ranges, widens)
        return Signature(keys, examples, names if names != own_names else [], mistakes)

    def _keys(
        self,
        call: str,
        arguments: dict[str, Any],
        all_tensors: list[Tensors],
        axes: Axes,
        ranges: Mapping[str, dict[str, int]],
        widens: bool,
        fed: Collection[str] = (),
    ) -> dict[str, Any]:
        example = all_tensors[0]
        real = [each for each in all_tensors if self._is_real(each, fed) and _fits(each, example, axes)]
        # A benchmark repeats its input.
        real = list(
            {tuple(map(fingerprint, each.values())): each for each in _of_one_size(real, axes)}.values()
        )
        sizes = {dim: example[name].shape[axis] for name in axes for axis, dim in axes[name].items()}
        specs = {}
        for name, tensor in example.items():
            spec: dict[str, Any] = {
                "shape": [axes.get(name, {}).get(axis, size) for axis, size in enumerate(tensor.shape)]
            }
            dtype = str(_widened(tensor, widens).dtype).removeprefix("torch.")
            if dtype not in get_args(InputDType):
                raise InexpressibleError(f"the input '{name}' is a tensor of {dtype}")
            if dtype != "float32":
                spec["dtype"] = dtype
            seen = [each[name] for each in real or all_tensors]
            if name in fed:
                spec["fill"] = 0
            elif real and not self._is_noise(seen[0]) and _has_content(seen):
                spec["data"] = self._stored(
                    name, [_widened(each, True) for each in seen], is_batch=0 in axes.get(name, {})
                )
            else:
                spec |= _made_up([each[name] for each in all_tensors], sizes, self._is_noise(tensor))
            specs[name] = spec
        keys: dict[str, Any] = {"call": call} if call else {}
        keys["inputs"] = {name: _nested(value, name, specs) for name, value in arguments.items()}
        if dims := _dims(sizes, ranges):
            keys["dims"] = dims
        return keys

    def _is_real(self, tensors: Tensors, fed: Collection[str]) -> bool:
        """Whether the call has an input that is neither made up nor state."""
        given = [tensor for name, tensor in tensors.items() if name not in fed and _has_content([tensor])]
        return any(not self._is_noise(tensor) for tensor in given)

    def _is_noise(self, tensor: torch.Tensor) -> bool:
        """Whether the script drew it at random. It may have scaled or cast it since."""
        head = tensor.reshape(-1)[:64].double().numpy()
        if not np.isfinite(head).all():
            return True
        for size, values in self._draws:
            drawn = np.array(values, dtype=np.complex128).real
            if size != tensor.numel():
                continue
            if np.allclose(drawn, head, rtol=1e-2):
                return True
            if size > 3 and drawn.std() and head.std() and abs(np.corrcoef(drawn, head)[0, 1]) > 0.999:
                return True
        return False

    def _stored(self, name: str, tensors: list[torch.Tensor], is_batch: bool) -> str:
        """Keep the samples, and return their path. Without a batch axis each call's input is one sample."""
        if tensors[0].dim() and (is_batch or len(tensors[0]) == 1):
            samples = torch.cat(tensors)
        else:
            samples = torch.stack(tensors)
        file = io.BytesIO()
        np.save(file, samples[:_MOST_SAMPLES].numpy())
        stem = re.sub(r"[^\w.-]", "_", name)
        for number in itertools.count(1):
            path = f"{self._folder}/{stem}{f'_{number}' if number > 1 else ''}.npy"
            # An earlier recording may have left other samples under this name.
            existing = self._root / path
            if existing.is_file() and existing.read_bytes() != file.getvalue():
                continue
            if self.files.setdefault(path, file.getvalue()) == file.getvalue():
                break
        return path


def _signature(module: torch.nn.Module, method: str) -> inspect.Signature:
    try:
        return inspect.signature(getattr(unwrapped(module), method or "forward"))
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def _named_arguments(module: torch.nn.Module, run: Run, keeps_defaults: bool = False) -> dict[str, Any]:
    """A run's arguments in the order of the parameters, under names that a recipe binds to the same."""
    signature = _signature(module, run.method)
    try:
        bound = signature.bind(*run.args, **run.kwargs)
    except TypeError as error:
        raise InexpressibleError(f"the arguments don't fit the model's signature: {error}") from None
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            arguments |= {f"{name}_{index}": item for index, item in enumerate(value)}
        elif kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= value
        else:
            arguments[name] = value
    if keeps_defaults:
        return arguments
    return _without_defaults(module, run.method, arguments)


def _without_defaults(module: torch.nn.Module, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = _signature(module, method).parameters
    if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        return arguments
    defaults = {name: repr(each.default) for name, each in parameters.items()}
    return {
        name: value
        for name, value in arguments.items()
        if tensors_in(value) or repr(value) != defaults.get(name)
    }


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items()}
    return {str(index): item for index, item in enumerate(value)}


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) or not tensors_in(value):
        yield name, value
        return
    for key, item in _children(value).items():
        yield from _leaves(item, f"{name}.{key}")


def _tensors(arguments: Mapping[str, Any]) -> Tensors:
    leaves = (leaf for name, value in arguments.items() for leaf in _leaves(value, name))
    return {name: value for name, value in leaves if isinstance(value, torch.Tensor)}


def _layout(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """Equal for calls that one signature can describe."""
    leaves = (leaf for name, value in arguments.items() for leaf in _leaves(value, name))
    return tuple(
        (name, (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else repr(value))
        for name, value in leaves
    )


def _nested(value: Any, name: str, specs: Mapping[str, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return specs[name]
    if not tensors_in(value):
        try:
            return {"value": plain(value)}
        except InexpressibleError as error:
            raise InexpressibleError(f"the input '{name}' is {error}") from None
    items = {key: _nested(item, f"{name}.{key}", specs) for key, item in _children(value).items()}
    if isinstance(value, dict):
        return {"dict": items}
    return {"list" if isinstance(value, list) else "tuple": list(items.values())}


def _can_be_renamed(run: Run, arguments: Mapping[str, Any], names: Sequence[str]) -> bool:
    """Whether inputs with the file's names would still reach the same parameters."""
    own = list(_tensors(arguments))
    parameters = _signature(run.module, run.method).parameters
    if own != list(parameters)[: len(own)] or any(
        each.kind is each.KEYWORD_ONLY for each in parameters.values()
    ):
        return False
    pairs = zip(own, names, strict=True)
    return all(
        new == old or (new.isidentifier() and new not in parameters and new not in arguments)
        for old, new in pairs
    )


def _widened(tensor: torch.Tensor, widens: bool) -> torch.Tensor:
    if widens and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor


def _is_constant(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.reshape(-1)[0]).all())


def _has_content(tensors: list[torch.Tensor]) -> bool:
    """Whether they are more than one number, as zeros and a mask of ones are not."""
    return not _is_constant(torch.cat([tensor.reshape(-1) for tensor in tensors]))


def _made_up(tensors: list[torch.Tensor], sizes: Mapping[str, int], is_noise: bool) -> dict[str, Any]:
    """The keys that give values like these."""
    values = torch.cat([tensor.reshape(-1) for tensor in tensors]).double()
    if not values.numel() or not values.isfinite().all():
        return {}
    low, high = values.min().item(), values.max().item()
    is_float = tensors[0].is_floating_point()
    if low == high and not (is_noise and is_float):
        # A length goes with its axis.
        lengths = [
            dim for dim, size in sizes.items() if size == low > 1 and not is_float and tensors[0].dim() < 2
        ]
        if len(lengths) == 1:
            return {"fill": lengths[0]}
        return {"fill": int(low) if low == int(low) else low}
    if not is_float:
        return {"range": [int(low), int(high) + 1]}
    if low >= 0:
        return {"range": [0, int(np.ceil(high))]}
    return {}


def _of_one_size(calls: list[Tensors], axes: Axes) -> list[Tensors]:
    """The calls whose inputs fit in one array each.

    A model's only input is cropped to its smallest size. With others, such as lengths, that could be wrong.
    """

    def sample_shapes(tensors: Tensors) -> tuple[Any, ...]:
        return tuple(tensor.shape[0 in axes.get(name, {}) :] for name, tensor in tensors.items())

    shapes = Counter(map(sample_shapes, calls))
    if len(shapes) < 2:
        return calls
    if len(calls[0]) > 1:
        return [each for each in calls if sample_shapes(each) == shapes.most_common(1)[0][0]]
    smallest = map(min, zip(*(shape for (shape,) in shapes), strict=True))
    window: Any = (..., *map(slice, smallest))
    return [{name: tensor[window] for name, tensor in each.items()} for each in calls]


def _fits(tensors: Tensors, example: Tensors, axes: Axes) -> bool:
    for name, tensor in tensors.items():
        for axis, (size, fixed) in enumerate(zip(tensor.shape, example[name].shape, strict=True)):
            if size != fixed and axis not in axes.get(name, {}):
                return False
    return True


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
        if pairs and is_fed and _has_content([taken for _, taken in pairs]) and name not in feeds.values():
            feeds.setdefault(path, name)
    if len(feeds) == len(all_tensors[0]):
        # The model is applied again and again, and has no state beside its input.
        return {}
    return feeds


def _outputs(result: Any, feeds: Mapping[str, str]) -> dict[str, Any]:
    if not feeds:
        return {}
    outputs = {}
    for path, _ in flatten(result):
        name = path.replace(".", "_") if path[:1].isalpha() else f"output_{path.replace('.', '_')}"
        outputs[name] = {"at": int(path) if path.isdigit() else path.replace(".", "/")}
        if path in feeds:
            outputs[name]["feeds"] = feeds[path]
    return outputs


def _observed_axes(all_tensors: Sequence[Tensors], result: Any, has_state: bool) -> Axes:
    """Axes whose sizes went together in all runs get one name. A first axis that all share is the batch."""
    example = all_tensors[0]
    firsts = {tensor.shape[:1] for tensor in (*example.values(), *dict(flatten(result)).values())}
    has_batch = len(firsts) == 1 and not has_state and any(tensor.dim() > 1 for tensor in example.values())
    numbers: dict[tuple[Any, ...], int] = {}
    varying: dict[tuple[str, int], int] = {}
    for name, tensor in example.items():
        seen: Counter[tuple[int, ...]] = Counter()
        for axis in range(has_batch, tensor.dim()):
            sizes = tuple(each[name].shape[axis] for each in all_tensors)
            if len(set(sizes)) > 1:
                # The sides of square pictures are still two dimensions.
                seen[sizes] += 1
                varying[name, axis] = numbers.setdefault((sizes, seen[sizes]), len(numbers))
    names = [f"size_{number + 1}" for number in range(len(numbers))]
    if len(numbers) == 1:
        names = ["length"]
    elif len(numbers) == 2 and any(varying.get((name, axis + 1)) == 1 for name, axis in varying):
        names = ["height", "width"]
    axes: Axes = {name: {0: "batch"} if has_batch else {} for name in example}
    for (name, axis), number in varying.items():
        axes[name][axis] = names[number]
    return axes


def _declared_axes(
    run: Run, arguments: Mapping[str, Any], by_file_name: Mapping[str, str], options: Mapping[str, Any]
) -> tuple[Axes, dict[str, dict[str, int]], list[str]]:
    """What `dynamic_axes` or `dynamic_shapes` say, the limits of the dimensions, and what is wrong there."""
    tensors = _tensors(arguments)
    declared: dict[str, Any] = {}
    mistakes = []
    for name, entry in (options.get("dynamic_axes") or {}).items():
        if name in by_file_name:
            declared[by_file_name[name]] = entry if isinstance(entry, Mapping) else dict.fromkeys(entry, True)
        elif name not in (options.get("output_names") or ()):
            mistakes.append(
                f"dynamic_axes names '{name}', which is neither an input nor an output, so it has no effect."
            )
    if (shapes := options.get("dynamic_shapes")) is not None:
        given = _named_arguments(run.module, run, keeps_defaults=True)
        if hasattr(shapes, "dynamic_shapes"):
            raise InexpressibleError("dynamic_shapes is an object, and not a dict or a tuple")
        if not isinstance(shapes, Mapping):
            shapes = dict(zip(given, shapes, strict=False))
        for name, entry in shapes.items():
            name = name if name in given else by_file_name.get(name, name)
            declared |= _by_tensor(entry, given.get(name), name)

    axes: Axes = {}
    sizes: dict[str, int] = {}
    ranges: dict[str, dict[str, int]] = {}
    for name, entry in declared.items():
        for axis, dim in entry.items():
            is_static = dim is None or type(dim) is int or dim == torch.export.Dim.STATIC
            if is_static or not -tensors[name].dim() <= axis < tensors[name].dim():
                continue
            axis %= tensors[name].dim()
            label = (
                dim
                if isinstance(dim, str)
                else getattr(dim, "__name__", "batch" if axis == 0 else f"axis_{axis}")
            )
            root = getattr(dim, "root", dim)
            if root is dim:
                label = _identifier(label)
            if sizes.setdefault(label, tensors[name].shape[axis]) != tensors[name].shape[axis]:
                label = f"{_identifier(name)}_{axis}"
            axes.setdefault(name, {})[axis] = label
            limits = {key: getattr(root, key, None) for key in ("min", "max")}
            ranges[label if root is dim else root.__name__] = {
                key: size for key, size in limits.items() if type(size) is int and size > 1
            }
    return axes, ranges, mistakes


def _by_tensor(entry: Any, value: Any, name: str) -> dict[str, Mapping[int, Any]]:
    """An argument's entry in `dynamic_shapes`, which is nested as the argument is."""
    if entry is None or not tensors_in(value):
        return {}
    if isinstance(value, torch.Tensor):
        return {name: entry if isinstance(entry, Mapping) else dict(enumerate(entry))}
    found: dict[str, Mapping[int, Any]] = {}
    for key, item in _children(entry).items():
        found |= _by_tensor(item, _children(value).get(key), f"{name}.{key}")
    return found


def _dims(sizes: Mapping[str, int], ranges: Mapping[str, dict[str, int]]) -> dict[str, Any]:
    named = {dim: size for dim, size in sizes.items() if dim.isidentifier()}
    for dim in ranges:
        # It stands only in an expression such as `2*n`.
        for expression, size in sizes.items() if dim not in sizes and dim not in named else ():
            if dim in re.findall(r"\w+", expression):
                named[dim] = next(
                    each
                    for each in itertools.count()
                    if derive({"size": expression}, {dim: each})["size"] >= size
                )
    dims: dict[str, Any] = {}
    for dim, size in named.items():
        if ranges.get(dim):
            dims[dim] = {"size": size, **ranges[dim]}
        elif (dim, size) != ("batch", 1):
            dims[dim] = size
    return dims


def _identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_")
    if name.isidentifier():
        return name
    return f"dim_{name}"


def _example(run: Run, tensors: Tensors, widens: bool, with_outputs: bool = False) -> Example:
    example = Example(*_as_data(run), {name: _widened(tensor, widens) for name, tensor in tensors.items()})
    if with_outputs:
        example.outputs = [tensor.detach() for _, tensor in flatten(run.result)]
    return example


def _as_data(run: Run) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments in Python's own containers, since the script's classes don't leave its process."""

    def data(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [data(item) for item in value]
        if isinstance(value, tuple):
            return tuple(data(item) for item in value)
        return value if isinstance(value, torch.Tensor) else plain(value)

    return data(run.args), data(run.kwargs)


def _with_noise(example: Example) -> Example:
    """The example with random floats, since zeros would pass for equal in too many files."""

    def noise(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).half().to(tensor.dtype)

    return Example(*map_leaves(torch.Tensor, noise, (example.args, example.kwargs, example.tensors)))
