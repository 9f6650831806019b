"""An operator's arguments as strict JSON, and back."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.formats.tkdnn.trace import Call, Value


def encode_arguments(call: Call, name_of: Callable[[Value], str]) -> dict[str, Any]:
    """The call's arguments by name. What JSON has no type for becomes an object with one key."""

    def encode(argument: Any) -> Any:
        match argument:
            case Value():
                return {"value": name_of(argument)}
            case list():
                return [encode(item) for item in argument]
            case float() if not math.isfinite(argument):
                return {"float": str(argument)}
            case None | bool() | int() | float() | str():
                return argument
            case torch.device():
                return argument.type
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(argument).removeprefix("torch.")}
        raise WeightsmithError(
            f"'{call.module or 'the model'}' passes a {type(argument).__name__} to {call.type}, "
            "which a tkDNN network can't describe"
        )

    return {name: encode(argument) for name, argument in call.arguments.items()}


def decode_argument(argument: Any, values: Mapping[str, torch.Tensor]) -> Any:
    """One encoded argument as torch takes it. `values` has the tensors by name."""
    match argument:
        case list():
            return [decode_argument(item, values) for item in argument]
        case {"value": name}:
            return values[name]
        case {"float": text}:
            return float(text)
        case {"torch": name}:
            return getattr(torch, name)
    return argument
