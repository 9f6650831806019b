"""Entries of a checkpoint as data that `torch.load(weights_only=True)` accepts."""

import math
from collections.abc import Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.pickles.numpy_objects import ARRAY_MAKERS, SCALAR_MAKERS, decode
from weightsmith.checkpoints.search.state_dicts import Flattener
from weightsmith.checkpoints.tree import Global, Inert, Unreadable, is_module
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Tensor


def to_plain(value: Any) -> Any:
    """Convert to None, bool, int, float, str, bytes, list, tuple, dict and lazy tensors, and nothing else.

    An object becomes the dict of its attributes. A reference back to something that holds it becomes None.
    """
    try:
        return _Converter().convert(value)
    except Malformed as flaw:
        raise WeightsmithError(f"an entry can't be copied: {flaw}") from None


class _Converter:
    """One conversion, held to the limits on size and depth."""

    def __init__(self) -> None:
        # The ids of the containers that hold the value being converted.
        self._ancestors: set[int] = set()
        self._values = 0
        self._bytes = 0
        self._flattener = Flattener()

    def convert(self, value: Any) -> Any:
        if isinstance(value, str | bytes):
            self._count(1, len(value))
            return value
        self._count(1, 0)
        if value is None or isinstance(value, bool | int | float | Tensor):
            return value
        if isinstance(value, Global):
            return self.convert(value.name)
        if isinstance(value, Unreadable):
            raise Malformed(f"a tensor in it {value.reason}")
        if id(value) in self._ancestors:
            return None
        if len(self._ancestors) > limits.NESTING:
            raise limits.PastLimit(limits.NESTING, "levels of nesting")
        self._ancestors.add(id(value))
        try:
            return self._container(value)
        finally:
            self._ancestors.remove(id(value))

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
        kind = value.kind
        arguments = value.arguments
        attributes = value.attributes
        if kind in SCALAR_MAKERS and len(arguments) == 2:
            dtype, data = arguments
            return self._numpy(data, dtype, shape=(), fortran=False)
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
        if arguments:
            return _from_arguments(kind, self.convert(arguments))
        if value.state is not None:
            return self.convert(value.state)
        return {}

    def _numpy(self, data: Any, dtype: Any, shape: Any, fortran: bool) -> Any:
        array = decode(data, dtype, shape, fortran)
        if array is None:
            # An array of objects has them in a flat list.
            items = self.convert(data)
            if shape == () and isinstance(items, list) and items:
                return items[0]
            return items
        self._count(math.prod(size or 1 for size in array.shape), array.nbytes)
        if array.dtype.kind == "c":
            # A complex scalar becomes a pair, and an array of them is left out.
            if array.ndim:
                return None
            return float(array.real), float(array.imag)
        if array.dtype.kind == "U":
            _require_unicode(array)
        return array.tolist()

    def _sorted(self, elements: Iterable[Any]) -> list[Any]:
        """A set's elements in a fixed order. They are pickled in one that depends on the hash seed."""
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
        if "Windows" in kind:
            return str(PureWindowsPath(*arguments))
        return str(PurePosixPath(*arguments))
    if kind == "torch.device":
        return ":".join(map(str, arguments))
    if kind == "numpy.dtype":
        return arguments[0]
    if kind == "builtins.getattr" and len(arguments) == 2:
        # An enum's member by name, or a nested class.
        return arguments[1]
    first = arguments[0]
    if kind in ("datetime.datetime", "datetime.date") and isinstance(first, bytes) and len(first) in (4, 10):
        return _iso_date(first)
    if len(arguments) == 1:
        return first
    return arguments


def _iso_date(packed: bytes) -> str:
    """ISO 8601 for the 4 bytes that a date is pickled as, or the 10 of a datetime."""
    year = int.from_bytes(packed[:2], "big")
    month, day = packed[2:4]
    if len(packed) == 4:
        return f"{year:04}-{month:02}-{day:02}"
    hour, minute, second = packed[4:7]
    # The month's top bit is the datetime's `fold`.
    return f"{year:04}-{month & 127:02}-{day:02}T{hour:02}:{minute:02}:{second:02}"


def _hashable(key: Any) -> Any:
    """A converted value in a form that can be a dict's key."""
    if isinstance(key, list | tuple):
        return tuple(map(_hashable, key))
    if isinstance(key, dict | Tensor):
        return repr(key)
    return key
