"""`{_checkpoint_: args/width}`: a model's arguments that are stored in its checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import entry, inside, is_mapping, plain_entry
from weightsmith.errors import WeightsmithError
from weightsmith.schema.base import RESERVED_ARGUMENTS
from weightsmith.schema.model import ModelSpec
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.tensor import Tensor
from weightsmith.transforms.source import LoadedSource

# Hydra and Lightning's command line save these among the arguments. A checkpoint never chooses what is run.
_NOT_ARGUMENTS = (*RESERVED_ARGUMENTS, "_instantiator", "_class_path")


@dataclass(frozen=True)
class Saved:
    """A container or tensor from a checkpoint. It is passed on as data, even if it holds a `_target_`."""

    data: Any

    def converted(self, leaf: Callable[[Any], Any]) -> Any:
        """A copy, with `leaf` applied to each key and to each value that is no container."""

        def convert(value: Any) -> Any:
            if isinstance(value, dict):
                return {leaf(key): convert(item) for key, item in value.items()}
            return type(value)(map(convert, value)) if isinstance(value, list | tuple) else leaf(value)

        return convert(self.data)


def spec_with_saved_arguments(spec: ModelSpec, source: Callable[[], LoadedSource]) -> ModelSpec:
    """The spec that the model is made from. It is for this process only: `Saved` is not sent to another."""
    return replace(spec, model=with_saved_arguments(spec.model, lambda: source().checkpoint))


def with_saved_arguments(model: Any, checkpoint: Callable[[], Checkpoint], key: str = "model") -> Any:
    """The recipe's `model` with each `_checkpoint_` replaced. Without one, nothing is opened."""
    if isinstance(model, list | tuple):
        return [with_saved_arguments(item, checkpoint, f"{key}[{index}]") for index, item in enumerate(model)]
    if not isinstance(model, Mapping):
        return model
    if "_checkpoint_" in model:
        return _read(key, lambda: _saved(entry(checkpoint(), model["_checkpoint_"])))
    written = {
        name: with_saved_arguments(item, checkpoint, f"{key}.{name}")
        for name, item in model.items()
        if name != "_kwargs_"
    }
    if "_kwargs_" not in model:
        return written
    place = model["_kwargs_"]["_checkpoint_"]
    node = _read(f"{key}._kwargs_", lambda: _mapping_at(checkpoint(), place))
    return written | {
        name: _read(f"{key}.{name}", lambda item=item: _saved(item))  # type: ignore[misc]
        for name, item in node.items()
        if name not in written and name not in _NOT_ARGUMENTS
    }


def as_json(model: Any) -> Any:
    """What `with_saved_arguments` gave, as data that JSON can hold and that differs when it does."""
    if isinstance(model, Saved):
        return model.converted(_json_value)
    if isinstance(model, Mapping):
        return {name: as_json(item) for name, item in model.items()}
    return [as_json(item) for item in model] if isinstance(model, list) else model


def _json_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)} {tensor_digest(value)[:16]}"
    return value if isinstance(value, str | int | float | None) else repr(value)


def _saved(node: Any) -> Any:
    value = plain_entry(node)
    return value if isinstance(value, str | int | float | None) else Saved(value)


def _mapping_at(checkpoint: Checkpoint, place: str) -> Mapping[str, Any]:
    if not is_mapping(node := entry(checkpoint, place)):
        raise WeightsmithError(f"expected a mapping of arguments, and '{place}' is {plain_entry(node)!r:.60}")
    return inside(node)


def _read(key: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except WeightsmithError as error:
        raise WeightsmithError(f"{key}: {error}") from None
