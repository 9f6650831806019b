"""Calling the user's code: `_target_` mappings, and the errors that come out of them."""

import functools
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoints.references import escaped, literal
from weightsmith.errors import WeightsmithError, nearest, suggestion
from weightsmith.models.saved_arguments import SavedValue
from weightsmith.schema.base import RESERVED_ARGUMENTS
from weightsmith.tensors.tensor import Tensor
from weightsmith.tracking.hooks.origins import is_user_code
from weightsmith.tracking.tracker import tracker

# Hydra's values for `_convert_`. Without structured configs, all but the first mean dicts and lists.
_CONVERSIONS = ("none", "partial", "object", "all")


class UserCodeError(WeightsmithError):
    """The user's own code raised an exception."""


@contextmanager
def user_code(doing: str, hint: Callable[[Exception], str] = lambda error: "") -> Iterator[None]:
    """Turn an exception into a message that shows the user's frames and no others. `hint` adds to it."""
    try:
        yield
    except WeightsmithError:
        raise
    except SystemExit as error:
        raise UserCodeError(f"{doing} called sys.exit({error.code!r}){user_frames(error)}") from error
    except Exception as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        raise UserCodeError(f"{doing} failed: {cause}{hint(error)}{user_frames(error)}") from error


def user_frames(error: BaseException) -> str:
    """The last frames of the error's traceback that are in the user's code, as lines to add to a message."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_code(frame.filename)]
    # While a call is traced, cpu_only.py repeats its last frames.
    frames = list({(frame.filename, frame.lineno): frame for frame in frames}.values())
    here = os.getcwd() + os.sep
    return "".join(
        f'\n  File "{frame.filename.removeprefix(here)}", line {frame.lineno}, in {frame.name}'
        f"\n    {frame.line}"
        for frame in frames[-8:]
    )


def locate(path: str, key: str) -> Any:
    """The class or function that a dotted path names. `key` is where the recipe names it."""
    with user_code(f"{key}: importing {path}"):
        target = _resolve(path, f"{key}: can't import {path}")
    tracker.note_import(path)
    if not callable(target):
        raise WeightsmithError(f"{key}: {path} is not a class or a function")
    return target


def instantiate(spec: Mapping[str, Any], key: str, *first_arguments: Any) -> Any:
    """Call `_target_` with the other keys, making nested targets first, as Hydra does.

    Unlike Hydra, it passes dicts and lists unless `_convert_: none` asks for OmegaConf's containers.
    """
    return _call(spec, key, _Mode(), first_arguments)


def call_with(function: Callable[..., Any], name: str, arguments: Mapping[str, Any], key: str) -> Any:
    """As `instantiate`, for a function that is at hand. `name` is for messages."""
    return _call_function(function, name, arguments, key, _Mode(), ())


def tensor_to_torch(value: Any) -> Any:
    """One of our tensors as a new one of torch's, and any other value as it is."""
    if not isinstance(value, Tensor):
        return value
    from weightsmith.models.torch_interop import to_torch

    return to_torch(value).clone()


def _resolve(path: str, failure: str) -> Any:
    """Follow a dotted path through modules and attributes. An error's message starts with `failure`."""
    reached, *parts = path.replace(":", ".").split(".")
    current = _import_if_present(reached)
    if current is None:
        raise WeightsmithError(
            f"{failure}: there is no module '{reached}'. "
            "Check the name, or add its folder to the setting project.code."
        )
    for part in parts:
        if hasattr(current, part):
            current = getattr(current, part)
        elif hasattr(current, "__path__") and (submodule := _import_if_present(f"{reached}.{part}")):
            current = submodule
        elif hasattr(sys.modules.get(reached), part):
            # `from .unet import unet` in a package hides the module behind its function.
            current = getattr(sys.modules[reached], part)
        else:
            message = f"{failure}: '{reached}' has no '{part}'."
            if match := nearest(part, _member_names(current)):
                message += f" Did you mean '{reached}.{match}'?"
            raise WeightsmithError(message)
        reached += f".{part}"
    return current


def _member_names(owner: Any) -> list[str]:
    """An object's attributes, and for a package its submodules too."""
    submodules = pkgutil.iter_modules(getattr(owner, "__path__", []))
    return [*dir(owner), *(module.name for module in submodules)]


def _import_if_present(name: str) -> Any:
    """The module, or None if there is no such module. Errors from inside it are raised."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


@dataclass(frozen=True)
class _Mode:
    """`_recursive_` and `_convert_`, which a mapping hands down to all that is in it."""

    is_recursive: bool = True
    passes_configs: bool = False

    def inside(self, mapping: Mapping[str, Any], key: str) -> "_Mode":
        """The mode for what the mapping holds."""
        is_recursive = bool(mapping.get("_recursive_", self.is_recursive))
        if mapping.get("_convert_") is None:
            return _Mode(is_recursive, self.passes_configs)
        conversion = str(mapping["_convert_"]).lower()
        if conversion not in _CONVERSIONS:
            raise WeightsmithError(
                f"{key}._convert_: '{conversion}' is not allowed.{suggestion(conversion, _CONVERSIONS)}"
            )
        return _Mode(is_recursive, conversion == "none")


def _call(spec: Mapping[str, Any], key: str, mode: _Mode, first_arguments: Sequence[Any] = ()) -> Any:
    return _call_function(locate(spec["_target_"], key), spec["_target_"], spec, key, mode, first_arguments)


def _call_function(
    target: Callable[..., Any],
    target_name: str,
    spec: Mapping[str, Any],
    key: str,
    mode: _Mode,
    first_arguments: Sequence[Any],
) -> Any:
    mode = mode.inside(spec, key)

    def argument(value: Any, key: str) -> Any:
        return _argument(value, key, mode, calls_targets=mode.is_recursive)

    positional = [*first_arguments, *(argument(value, key) for value in spec.get("_args_", ()))]
    named = {
        name: argument(value, f"{key}.{name}")
        for name, value in spec.items()
        if name not in RESERVED_ARGUMENTS
    }
    tracker.note_arguments([*positional, *named.values()])
    # The first arguments are those that a partial waits for, such as an optimizer's parameters.
    if spec.get("_partial_") and not first_arguments:
        return functools.partial(target, *positional, **named)
    with user_code(f"{key}: calling {target_name}", _config_hint):
        return target(*positional, **named)


def _argument(value: Any, key: str, mode: _Mode, calls_targets: bool) -> Any:
    """A recipe's value as the target gets it."""
    if isinstance(value, SavedValue):
        value = value.converted(tensor_to_torch)
        if mode.passes_configs and isinstance(value, dict | list):
            return _as_config(escaped(value))
        return value
    if isinstance(value, dict):
        if calls_targets and "_target_" in value:
            return _call(value, key, mode)
        if calls_targets:
            mode = mode.inside(value, key)
        value = {name: _argument(item, f"{key}.{name}", mode, calls_targets) for name, item in value.items()}
    elif isinstance(value, list | tuple):
        value = [_argument(item, key, mode, calls_targets) for item in value]
    else:
        return value
    if not mode.passes_configs:
        return value
    tracker.note_arguments([value])
    # Only its own texts are escaped: the containers in it have been through here.
    if isinstance(value, dict):
        return _as_config({name: _escaped_text(item) for name, item in value.items()})
    return _as_config([_escaped_text(item) for item in value])


def _escaped_text(value: Any) -> Any:
    if isinstance(value, str):
        return literal(value)
    return value


def _as_config(data: dict[Any, Any] | list[Any]) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.create(data, flags={"allow_objects": True})


def _config_hint(error: Exception) -> str:
    """The remedy if code that was written for Hydra has read `config.width` from a dict."""
    if isinstance(error, AttributeError) and type(error.obj) is dict:
        return ". If it expects OmegaConf's containers, as Hydra passes, write `_convert_: none` beside it."
    return ""
