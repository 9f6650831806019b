"""Entries of a checkpoint as data that `torch.load(weights_only=True)` accepts."""

import math
from collections.abc import Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.inert import Global, Inert, Unreadable
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.pickles.numpy_objects import ARRAY_MAKERS, SCALAR_MAKERS, decode
from weightsmith.checkpoints.search.state_dicts import Flattener
from weightsmith.checkpoints.tree import is_module
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Tensor


def to_plain(value: Any) -> Any:
    """None, bool, int, float, str, bytes, list, tuple, dict and lazy tensors, and nothing else.

    An object becomes the dict of its attributes. A reference back to something that holds it becomes None.
    """
    try:
        return _Converter().convert(value)
    except Malformed as flaw:
        raise WeightsmithError(f"an entry can't be copied: {flaw}") from None


class _Converter:
    def __init__(self) -> None:
        self._open: set[int] = set()
        self._values = 0
        self._bytes = 0
        self._flattener = Flattener()

    def convert(self, value: Any) -> Any:
        self._count(1, len(value) if isinstance(value, str | bytes) else 0)
        if value is None or isinstance(value, bool | int | float | str | bytes | Tensor):
            return value
        if isinstance(value, Global):
            return self.convert(value.name)
        if isinstance(value, Unreadable):
            raise Malformed(f"a tensor in it {value.reason}")
        if id(value) in self._open:
            return None
        if len(self._open) > limits.NESTING:
            raise limits.PastLimit(limits.NESTING, "levels of nesting")
        self._open.add(id(value))
        try:
            return self._container(value)
        finally:
            self._open.remove(id(value))

    def _count(self, values: int, size: int) -> None:
        self._values += values
        self._bytes += size
        if self._values > limits.PLAIN_VALUES:
            raise limits.PastLimit(limits.PLAIN_VALUES, "values")
        if self._bytes > limits.DESCRIPTION_BYTES:
            raise limits.PastLimit(limits.DESCRIPTION_BYTES, "bytes of text")

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {_hashable(self.convert(key)): self.convert(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.convert(item) for item in value]
        if isinstance(value, tuple):
            return tuple([self.convert(item) for item in value])
        if isinstance(value, Inert):
            return self._object(value)
        raise Malformed("it holds a bare storage, which is not a tensor")

    def _object(self, value: Inert) -> Any:
        kind, arguments, attributes = value.kind, value.arguments, value.attributes
        if kind in SCALAR_MAKERS and len(arguments) == 2:
            return self._numpy(arguments[1], arguments[0], (), False)
        if kind in ARRAY_MAKERS and isinstance(value.state, tuple) and len(value.state) == 5:
            _, shape, dtype, fortran, data = value.state
            return self._numpy(data, dtype, shape, bool(fortran))
        if kind == "_io.BytesIO" and isinstance(value.state, tuple) and value.state:
            return self.convert(value.state[0])
        if kind == "builtins.set":
            return self._sorted(value.elements or ())
        if kind.startswith("omegaconf.") and ("_content" in attributes or "_val" in attributes):
            return self.convert(attributes.get("_content", attributes.get("_val")))
        if is_module(value):
            return self.convert(self._flattener.entries(value, ""))
        for content in (value.items, value.elements):
            if content is not None:
                return self.convert(content)
        if attributes:
            return self.convert(attributes)
        if not arguments:
            return self.convert(value.state) if value.state is not None else {}
        return _from_arguments(kind, self.convert(arguments))

    def _numpy(self, data: Any, dtype: Any, shape: Any, fortran: bool) -> Any:
        array = decode(data, dtype, shape, "F" if fortran else "C")
        if array is None:
            # An array of objects has them in a flat list.
            items = self.convert(data)
            return items[0] if shape == () and isinstance(items, list) and items else items
        self._count(math.prod(size or 1 for size in array.shape), array.nbytes)
        if array.dtype.kind == "c":
            return (float(array.real), float(array.imag)) if not array.ndim else None
        if array.dtype.kind == "U":
            _require_unicode(array)
        return array.tolist()

    def _sorted(self, elements: Iterable[Any]) -> list[Any]:
        """A set is pickled in an order that depends on the hash seed."""
        items = [self.convert(element) for element in elements]
        if all(isinstance(item, int | float) for item in items):
            return sorted(items)
        return sorted(items, key=repr)


def _require_unicode(array: Any) -> None:
    codes = array.reshape(-1).view(array.dtype.byteorder + "u4")
    if ((codes > 0x10FFFF) | ((codes >= 0xD800) & (codes < 0xE000))).any():
        raise Malformed("it holds a NumPy string that is not Unicode")


def _from_arguments(kind: str, arguments: tuple[Any, ...]) -> Any:
    """Objects that are pickled as a call: paths, devices, dates, enums, named tuples."""
    if kind.startswith("pathlib.") and all(isinstance(part, str) for part in arguments):
        return str((PureWindowsPath if "Windows" in kind else PurePosixPath)(*arguments))
    if kind == "torch.device":
        return ":".join(map(str, arguments))
    if kind == "numpy.dtype":
        return arguments[0]
    if kind == "builtins.getattr" and len(arguments) == 2:
        # An enum's member by name, or a nested class.
        return arguments[1]
    if kind in ("datetime.datetime", "datetime.date") and isinstance(raw := arguments[0], bytes):
        if len(raw) == 4:
            return "{:04}-{:02}-{:02}".format(raw[0] << 8 | raw[1], *raw[2:])
        if len(raw) == 10:
            return "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(raw[0] << 8 | raw[1], raw[2] & 127, *raw[3:7])
    return arguments[0] if len(arguments) == 1 else arguments


def _hashable(key: Any) -> Any:
    if isinstance(key, list | tuple):
        return tuple(map(_hashable, key))
    return repr(key) if isinstance(key, dict | Tensor) else key
