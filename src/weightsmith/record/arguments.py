"""The arguments of a model's call, under the names that a recipe gives them: `state.0`, `batch.image`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from weightsmith.models.value_flow import tensors_in
from weightsmith.record.draft import InexpressibleError
from weightsmith.record.events import Run
from weightsmith.record.history import unwrapped
from weightsmith.record.values import plain

Tensors = dict[str, torch.Tensor]


def named_arguments(run: Run, keeps_defaults: bool = False) -> dict[str, Any]:
    """A run's arguments in the order of the parameters, under names that a recipe binds to the same."""
    signature = _signature(run)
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
    return without_defaults(run, arguments)


def without_defaults(run: Run, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = _signature(run).parameters
    if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        return arguments
    defaults = {name: repr(each.default) for name, each in parameters.items()}
    return {
        name: value
        for name, value in arguments.items()
        if tensors_in(value) or repr(value) != defaults.get(name)
    }


def can_be_renamed(run: Run, arguments: Mapping[str, Any], names: Sequence[str]) -> bool:
    """Whether inputs with the file's names would still reach the same parameters."""
    own = list(flat_tensors(arguments))
    parameters = _signature(run).parameters
    if own != list(parameters)[: len(own)] or any(
        each.kind is each.KEYWORD_ONLY for each in parameters.values()
    ):
        return False
    pairs = zip(own, names, strict=True)
    return all(
        new == old or (new.isidentifier() and new not in parameters and new not in arguments)
        for old, new in pairs
    )


def flat_tensors(arguments: Mapping[str, Any]) -> Tensors:
    leaves = (leaf for name, value in arguments.items() for leaf in _leaves(value, name))
    return {name: value for name, value in leaves if isinstance(value, torch.Tensor)}


def layout(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """Equal for calls that one signature can describe."""
    leaves = (leaf for name, value in arguments.items() for leaf in _leaves(value, name))
    return tuple(
        (name, (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else repr(value))
        for name, value in leaves
    )


def nested(value: Any, name: str, specs: Mapping[str, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return specs[name]
    if not tensors_in(value):
        try:
            return {"value": plain(value)}
        except InexpressibleError as error:
            raise InexpressibleError(f"the input '{name}' is {error}") from None
    items = {key: nested(item, f"{name}.{key}", specs) for key, item in children(value).items()}
    if isinstance(value, dict):
        return {"dict": items}
    return {"list" if isinstance(value, list) else "tuple": list(items.values())}


def as_data(run: Run) -> tuple[tuple[Any, ...], dict[str, Any]]:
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


def children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items()}
    return {str(index): item for index, item in enumerate(value)}


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) or not tensors_in(value):
        yield name, value
        return
    for key, item in children(value).items():
        yield from _leaves(item, f"{name}.{key}")


def _signature(run: Run) -> inspect.Signature:
    try:
        return inspect.signature(getattr(unwrapped(run.module), run.method or "forward"))
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)
