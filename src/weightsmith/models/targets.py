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
from weightsmith.models.code_watch import is_user_code, watch
from weightsmith.models.saved_arguments import Saved
from weightsmith.schema.base import RESERVED_ARGUMENTS
from weightsmith.tensors.tensor import Tensor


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
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_code(frame.filename)]
    here = os.getcwd() + os.sep
    return "".join(
        f'\n  File "{frame.filename.removeprefix(here)}", line {frame.lineno}, in {frame.name}'
        f"\n    {frame.line}"
        for frame in frames[-8:]
    )


def locate(path: str, key: str) -> Any:
    """The object that a dotted path names. `key` is where the recipe names it."""
    first, *rest = path.replace(":", ".").split(".")
    with user_code(f"{key}: importing {path}"):
        found = _import(first)
        if found is None:
            raise WeightsmithError(
                f"{key}: can't import {path}: there is no module '{first}'. "
                "Check the name, or add its folder to the setting project.code."
            )
        reached = first
        for part in rest:
            if hasattr(found, part):
                found = getattr(found, part)
            elif hasattr(found, "__path__") and (module := _import(f"{reached}.{part}")):
                found = module
            elif hasattr(hidden := sys.modules.get(reached), part):
                # `from .unet import unet` in a package hides the module behind its function.
                found = getattr(hidden, part)
            else:
                submodules = (module.name for module in pkgutil.iter_modules(getattr(found, "__path__", [])))
                match = nearest(part, [*dir(found), *submodules])
                hint = f" Did you mean '{reached}.{match}'?" if match else ""
                raise WeightsmithError(f"{key}: can't import {path}: '{reached}' has no '{part}'.{hint}")
            reached += f".{part}"
    watch.note_import(path)
    if not callable(found):
        raise WeightsmithError(f"{key}: {path} is not a class or a function")
    return found


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def instantiate(spec: Mapping[str, Any], key: str, *first_arguments: Any) -> Any:
    """Call `_target_` with the other keys as plain data, making nested targets first, as Hydra does."""
    target = locate(spec["_target_"], key)

    def argument(value: Any, where: str) -> Any:
        if isinstance(value, Saved):
            return value.converted(_as_argument)
        if isinstance(value, dict):
            if "_target_" in value and spec.get("_recursive_", True):
                return instantiate(value, where)
            return {name: argument(item, f"{where}.{name}") for name, item in value.items()}
        return [argument(item, where) for item in value] if isinstance(value, list | tuple) else value

    positional = [*first_arguments, *argument(spec.get("_args_", []), key)]
    named = {
        name: argument(value, f"{key}.{name}")
        for name, value in spec.items()
        if name not in RESERVED_ARGUMENTS
    }
    watch.note_arguments([*positional, *named.values()])
    if spec.get("_partial_"):
        return functools.partial(target, *positional, **named)
    with user_code(f"{key}: calling {spec['_target_']}"):
        return target(*positional, **named)


def _as_argument(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    from weightsmith.models.torch_interop import to_torch

    return to_torch(value).clone()
