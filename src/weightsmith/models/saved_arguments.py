"""`{_checkpoint_: args/width}`: a model's arguments that are stored in its checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import entry, inside, is_mapping, plain_entry
from weightsmith.checkpoints.references import Unresolved
from weightsmith.errors import WeightsmithError
from weightsmith.schema.base import RESERVED_ARGUMENTS
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.tensor import Tensor
from weightsmith.transforms.source import LoadedSource

# Hydra and Lightning's command line save these among the arguments. A checkpoint never chooses what is run.
NOT_ARGUMENTS = (*RESERVED_ARGUMENTS, "_instantiator", "_class_path")


@dataclass(frozen=True)
class SavedValue:
    """A container or tensor from a checkpoint. It is passed on as data, even if it holds a `_target_`."""

    data: Any

    def converted(self, leaf: Callable[[Any], Any]) -> Any:
        """A copy, with `leaf` applied to each key and to each value that is no container."""

        def convert(value: Any) -> Any:
            if isinstance(value, dict):
                return {leaf(key): convert(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(map(convert, value))
            return leaf(value)

        return convert(self.data)


def saved_value(value: Any) -> Any:
    """A checkpoint's value as an argument: a scalar as it is, and anything else as a `SavedValue`."""
    if isinstance(value, str | int | float | None):
        return value
    return SavedValue(value)


def spec_with_saved_arguments(spec: ModelSpec, source: Callable[[], LoadedSource]) -> ModelSpec:
    """The spec that the model is made from. It may hold a `SavedValue`, so it stays in this process."""
    model = with_saved_arguments(spec.model, lambda: source().checkpoint)
    steps = with_saved_arguments(spec.prepare, lambda: source().checkpoint, "prepare")
    return replace(spec, model=model, prepare=tuple(steps))


def with_saved_arguments(model: Any, checkpoint: Callable[[], Checkpoint], key: str = "model") -> Any:
    """The recipe's `model` with each `_checkpoint_` replaced. Without one, nothing is opened."""
    if isinstance(model, list | tuple):
        return [with_saved_arguments(item, checkpoint, f"{key}[{index}]") for index, item in enumerate(model)]
    if not isinstance(model, Mapping):
        return model
    if "_checkpoint_" in model:
        with _errors_at(key):
            return saved_value(plain_entry(entry(checkpoint(), model["_checkpoint_"])))
    arguments = {
        name: with_saved_arguments(item, checkpoint, f"{key}.{name}")
        for name, item in model.items()
        if name != "_kwargs_"
    }
    if "_kwargs_" not in model:
        return arguments
    with _errors_at(f"{key}._kwargs_"):
        saved = _mapping_at(checkpoint(), model["_kwargs_"]["_checkpoint_"])
    for name, node in saved.items():
        if name not in arguments and name not in NOT_ARGUMENTS:
            with _errors_at(f"{key}.{name}"):
                arguments[name] = saved_value(plain_entry(node))
    return arguments


def as_json(model: Any) -> Any:
    """What `with_saved_arguments` gave, as JSON data that changes whenever the arguments do."""
    if isinstance(model, SavedValue):
        return model.converted(_json_value)
    if isinstance(model, Mapping):
        return {name: as_json(item) for name, item in model.items()}
    if isinstance(model, list):
        return [as_json(item) for item in model]
    return model


def _json_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)} {tensor_digest(value)[:16]}"
    if isinstance(value, str | int | float | None):
        return value
    return repr(value)


def _mapping_at(checkpoint: Checkpoint, place: str) -> Mapping[str, Any]:
    node = entry(checkpoint, place)
    if not is_mapping(node):
        raise WeightsmithError(f"expected a mapping of arguments, and '{place}' is {plain_entry(node)!r:.60}")
    return inside(node)


@contextmanager
def _errors_at(key: str) -> Iterator[None]:
    """Put the recipe's key before the message of an error in the block."""
    try:
        yield
    except Unresolved as error:
        raise WeightsmithError(
            f"{key}: in the checkpoint, {error}. Write that value in the recipe: "
            "a key beside `_kwargs_: {_checkpoint_: PLACE}` replaces the saved one, at any depth."
        ) from None
    except WeightsmithError as error:
        raise WeightsmithError(f"{key}: {error}") from None
