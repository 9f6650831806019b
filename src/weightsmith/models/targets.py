"""Calling the user's code: `_target_` mappings, and the errors that come out of them."""

import functools
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from weightsmith.errors import WeightsmithError, nearest
from weightsmith.models.saved_arguments import SavedValue
from weightsmith.schema.base import RESERVED_ARGUMENTS
from weightsmith.tensors.tensor import Tensor
from weightsmith.tracking.hooks.origins import is_user_code
from weightsmith.tracking.tracker import tracker


class UserCodeError(WeightsmithError):
    """The user's own code raised an exception."""


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turn an exception into a message that shows the user's frames and no others."""
    try:
        yield
    except WeightsmithError:
        raise
    except SystemExit as error:
        raise UserCodeError(f"{doing} called sys.exit({error.code!r}){user_frames(error)}") from error
    except Exception as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        raise UserCodeError(f"{doing} failed: {cause}{user_frames(error)}") from error


def user_frames(error: BaseException) -> str:
    """The last frames of the error's traceback that are in the user's code, as lines to add to a message."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_code(frame.filename)]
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
    """Call `_target_` with the other keys as plain data, making nested targets first, as Hydra does."""
    target = locate(spec["_target_"], key)
    is_recursive = spec.get("_recursive_", True)
    positional = [*first_arguments, *_argument(spec.get("_args_", []), key, is_recursive)]
    named = {
        name: _argument(value, f"{key}.{name}", is_recursive)
        for name, value in spec.items()
        if name not in RESERVED_ARGUMENTS
    }
    tracker.note_arguments([*positional, *named.values()])
    if spec.get("_partial_"):
        return functools.partial(target, *positional, **named)
    with user_code(f"{key}: calling {spec['_target_']}"):
        return target(*positional, **named)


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


def _argument(value: Any, key: str, is_recursive: bool) -> Any:
    """A recipe's value as the target gets it. With `is_recursive`, the targets in it are called."""
    if isinstance(value, SavedValue):
        return value.converted(tensor_to_torch)
    if isinstance(value, dict):
        if is_recursive and "_target_" in value:
            return instantiate(value, key)
        return {name: _argument(item, f"{key}.{name}", is_recursive) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_argument(item, key, is_recursive) for item in value]
    return value
