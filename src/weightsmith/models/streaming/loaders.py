"""Making the loaders of torch and safetensors give streamed tensors to a model's library.

They still open each file themselves, and refuse a bad one. Only the values come from our readers, later.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.tree import children
from weightsmith.models.streaming.tensor import deferring, streamed
from weightsmith.tensors.tensor import Tensor

_torch_load = torch.load


@contextmanager
def streaming(arbitrary_seed: int) -> Iterator[None]:
    """Around the making of a model: the large tensors that are made or loaded in the block are streamed.

    For `arbitrary_seed`, see `deferring`.
    """
    with ExitStack() as stack:
        stack.enter_context(_replaced(torch, "load", _load))
        if safetensors := sys.modules.get("safetensors"):
            safe_open = safetensors.safe_open
            # Libraries import it by name.
            for name in ("safetensors.torch", "transformers.modeling_utils"):
                if name in sys.modules:
                    opener = lambda path, *args, **kwargs: _OpenFile(safe_open(path, "pt"), path)  # noqa: E731
                    stack.enter_context(_replaced(sys.modules[name], "safe_open", opener))
        stack.enter_context(deferring(arbitrary_seed))
        yield


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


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
        self.get_values = tensor.__getitem__

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.get_values(index)


def _load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`torch.load`. It loads a file without the tensors' values, and each gets those at its place in ours."""
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "path", getattr(f, "name", None))
    if isinstance(f, io.BytesIO) or not isinstance(path, str | os.PathLike) or map_location == "meta":
        return _torch_load(f, map_location, *args, **kwargs)
    loaded = _torch_load(path, "meta", *args, **kwargs | {"mmap": False})
    try:
        return _with_values(loaded, open_checkpoint(Path(path).resolve()).tree, {})
    except LookupError:
        # It holds more than containers and tensors, such as a whole module.
        return _torch_load(f, map_location, *args, **kwargs)


def _with_values(loaded: Any, ours: Any, seen: dict[Tensor, torch.Tensor]) -> Any:
    """`loaded`, with a streamed tensor for each one without values. Containers are changed in place."""
    if isinstance(loaded, torch.Tensor):
        if not isinstance(ours, Tensor) or loaded.shape != ours.shape:
            raise LookupError
        if ours not in seen:
            seen[ours] = streamed(ours)
        return seen[ours]
    if isinstance(loaded, torch.nn.Module):
        raise LookupError
    if not isinstance(loaded, dict | list | tuple):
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
