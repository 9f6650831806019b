"""A call's dynamic axes: those that the script declares, or those whose sizes vary between its runs."""

import contextlib
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from weightsmith.models.outputs import flatten
from weightsmith.models.value_flow import tensors_in
from weightsmith.record.arguments import Tensors, children, named_arguments
from weightsmith.record.draft import InexpressibleError
from weightsmith.record.events import Run
from weightsmith.schema.arithmetic import names_in, size_of

# The names of the dynamic axes, by tensor and axis. A name may be an expression such as `2*n`.
Axes = dict[str, dict[int, str]]


@dataclass
class Declared:
    axes: Axes = field(default_factory=dict)
    # Each dimension's `min` and `max`, as far as the script sets them.
    limits: dict[str, dict[str, int]] = field(default_factory=dict)
    mistakes: list[str] = field(default_factory=list)


def declared_axes(
    run: Run, tensors: Tensors, file_names: Sequence[str], options: Mapping[str, Any]
) -> Declared:
    """What an export's `dynamic_axes` or `dynamic_shapes` say. `file_names` are those of its `tensors`."""
    declared = Declared()
    by_file_name = dict(zip(file_names, tensors, strict=True))
    entries = _dynamic_shapes(run, options.get("dynamic_shapes"), by_file_name)
    for name, entry in (options.get("dynamic_axes") or {}).items():
        if name in by_file_name:
            entries[by_file_name[name]] = entry if isinstance(entry, Mapping) else dict.fromkeys(entry, True)
        elif name not in (options.get("output_names") or ()):
            text = f"dynamic_axes names '{name}', which is neither an input nor an output, and has no effect."
            declared.mistakes.append(text)
    sizes: dict[str, int] = {}
    for name, entry in entries.items():
        shape = tensors[name].shape
        for given_axis, dim in entry.items():
            is_static = dim is None or type(dim) is int or dim == torch.export.Dim.STATIC
            if is_static or not -len(shape) <= given_axis < len(shape):
                continue
            axis = given_axis % len(shape)
            label = _label(dim, axis)
            if sizes.setdefault(label, shape[axis]) != shape[axis]:
                label = f"{_identifier(name)}_{axis}"
            declared.axes.setdefault(name, {})[axis] = label
            declared.limits[next(iter(names_in(label)))] = _limits(getattr(dim, "root", dim))
    return declared


def observed_axes(all_tensors: Sequence[Tensors], result: Any, has_state: bool) -> Axes:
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


def fits(tensors: Tensors, example: Tensors, axes: Axes) -> bool:
    for name, tensor in tensors.items():
        for axis, (size, fixed) in enumerate(zip(tensor.shape, example[name].shape, strict=True)):
            if size != fixed and axis not in axes.get(name, {}):
                return False
    return True


def dims_key(sizes: Mapping[str, int], limits: Mapping[str, dict[str, int]]) -> dict[str, Any]:
    """The recipe's `dims`, from the example's size along each dynamic axis."""
    named = {label: size for label, size in sizes.items() if label.isidentifier()}
    for label, size in sizes.items():
        (dim,) = names_in(label)
        if dim not in named:
            named[dim] = _solved(label, dim, size)
    dims: dict[str, Any] = {}
    for dim, size in named.items():
        if limits.get(dim):
            dims[dim] = {"size": size, **limits[dim]}
        elif (dim, size) != ("batch", 1):
            dims[dim] = size
    return dims


def _solved(expression: str, dim: str, size: int) -> int:
    """The dimension's size at which the expression has this one. torch's expressions only increase."""
    for candidate in itertools.count():
        with contextlib.suppress(ValueError):
            if size_of(expression, {dim: candidate}) >= size:
                break
    return candidate


def _dynamic_shapes(run: Run, shapes: Any, by_file_name: Mapping[str, str]) -> dict[str, Mapping[int, Any]]:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping | list | tuple):
        raise InexpressibleError("dynamic_shapes is an object, and not a dict or a tuple")
    given = named_arguments(run, keeps_defaults=True)
    if not isinstance(shapes, Mapping):
        shapes = dict(zip(given, shapes, strict=False))
    entries: dict[str, Mapping[int, Any]] = {}
    for key, entry in shapes.items():
        name = key if key in given else by_file_name.get(key, key)
        entries |= _by_tensor(entry, given.get(name), name)
    return entries


def _by_tensor(entry: Any, value: Any, name: str) -> dict[str, Mapping[int, Any]]:
    """An argument's entry in `dynamic_shapes`, which is nested as the argument is."""
    if entry is None or not tensors_in(value):
        return {}
    if isinstance(value, torch.Tensor):
        return {name: entry if isinstance(entry, Mapping) else dict(enumerate(entry))}
    found: dict[str, Mapping[int, Any]] = {}
    for key, item in children(entry).items():
        found |= _by_tensor(item, children(value).get(key), f"{name}.{key}")
    return found


def _label(dim: Any, axis: int) -> str:
    """The name of a text, of a `Dim`, or of an axis that is only said to be dynamic."""
    if isinstance(dim, str):
        return _identifier(dim)
    if hasattr(dim, "root"):
        return str(dim.__name__)
    return _identifier(getattr(dim, "__name__", f"axis_{axis}" if axis else "batch"))


def _limits(dim: Any) -> dict[str, int]:
    limits = {key: getattr(dim, key, None) for key in ("min", "max")}
    return {key: size for key, size in limits.items() if type(size) is int and size > 1}


def _identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_")
    if name.isidentifier() and not keyword.iskeyword(name):
        return name
    return f"dim_{name}"
