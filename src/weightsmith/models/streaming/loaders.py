"""Making the loaders of torch and safetensors give streamed tensors to a model's library.

They still open each file themselves, and refuse a bad one. Only the values come from our readers, later.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.tree import children, holds_tensors
from weightsmith.errors import WeightsmithError
from weightsmith.models.streaming.tensor import (
    CannotStreamError,
    StreamedTensor,
    deferring,
    is_deferring,
    streamed,
)
from weightsmith.tensors.tensor import Tensor


@contextmanager
def streaming(arbitrary_seed: int) -> Iterator[None]:
    """Around the making of a model: the large tensors that are made or loaded in the block are streamed.

    For `arbitrary_seed`, see `deferring`.
    """
    _wrap_safe_open()
    with (
        _replaced(torch, "load", partial(_load, torch.load)),
        _replaced(torch.nn.Parameter, "__new__", partial(_new_parameter, torch.nn.Parameter.__new__)),
        _replaced(StreamedTensor, "__new__", partial(_new_of_its_type, StreamedTensor.__new__)),
        deferring(arbitrary_seed),
    ):
        yield


@contextmanager
def _replaced(owner: object, name: str, function: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _new_parameter(new: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """`Parameter.__new__`. For a streamed tensor torch ignores `cls`, on which a model's code may branch."""
    parameter = new(cls, *args, **kwargs)
    if isinstance(parameter, StreamedTensor) and cls is not torch.nn.Parameter:
        raise CannotStreamError(f"makes a large weight of the class {cls.__name__}")
    return parameter


def _new_of_its_type(new: Any, cls: type, data: Any, *args: Any, **kwargs: Any) -> Any:
    """`StreamedTensor.__new__`. accelerate remakes a parameter by calling its type with other data."""
    if isinstance(data, torch.Tensor):
        return torch.nn.Parameter(data, kwargs.get("requires_grad", True))
    return new(cls, data, *args, **kwargs)


@cache
def _wrap_safe_open() -> None:
    """Libraries import it by name, perhaps only later. So it stays wrapped, also outside a block."""
    if importlib.util.find_spec("safetensors") is None:
        return
    original: Any = importlib.import_module("safetensors").safe_open

    def safe_open(filename: Any, framework: str, *args: Any, **kwargs: Any) -> Any:
        if is_deferring() and framework in ("pt", "torch", "pytorch"):
            return _OpenFile(original(filename, framework), filename)
        return original(filename, framework, *args, **kwargs)

    for name in ("safetensors", "safetensors.torch", "transformers.modeling_utils"):
        if name in sys.modules:
            vars(sys.modules[name])["safe_open"] = safe_open


class _OpenFile:
    """What `safetensors.safe_open` returns, with streamed tensors."""

    def __init__(self, opened: Any, path: str) -> None:
        self._opened = opened
        self._tensors = children(open_checkpoint(Path(path).resolve()).tree)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        return streamed(self._tensors[name])

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._opened.get_slice(name), self.get_tensor(name))


class _Slice:
    def __init__(self, of_library: Any, tensor: torch.Tensor) -> None:
        self.get_dtype = of_library.get_dtype
        self.get_shape = of_library.get_shape
        self._tensor = tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index]


def _load(torch_load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`torch.load`. It loads a file without the tensors' values, and each gets those at its place in ours."""
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "path", getattr(f, "name", None))
    if not (is_deferring() and isinstance(path, str | os.PathLike)) or map_location == "meta":
        return torch_load(f, map_location, *args, **kwargs)
    loaded = torch_load(path, "meta", *args, **kwargs | {"mmap": False})
    try:
        return _with_values(loaded, open_checkpoint(Path(path).resolve()).tree, {})
    except (LookupError, WeightsmithError):
        # Some of its tensors are inside objects, as in a whole module.
        return torch_load(f, map_location, *args, **kwargs)


def _with_values(loaded: Any, ours: Any, seen: dict[Tensor, torch.Tensor]) -> Any:
    """`loaded`, with a streamed tensor for each one without values. Containers are changed in place."""
    if isinstance(loaded, torch.Tensor):
        if not isinstance(ours, Tensor) or loaded.shape != ours.shape:
            raise LookupError
        if ours not in seen:
            seen[ours] = streamed(ours)
        return seen[ours]
    if not isinstance(loaded, dict | list | tuple):
        if not isinstance(loaded, np.ndarray | np.generic) and holds_tensors(ours):
            raise LookupError
        return loaded
    inside = children(ours)
    keys = list(loaded) if isinstance(loaded, dict) else range(len(loaded))
    values = {key: _with_values(loaded[key], inside.get(str(key)), seen) for key in keys}
    changed = {key: value for key, value in values.items() if value is not loaded[key]}
    if isinstance(loaded, tuple):
        return tuple(values.values()) if changed else loaded
    for key, value in changed.items():
        loaded[key] = value
    return loaded
