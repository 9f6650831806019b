"""Entries of a checkpoint as data that `torch.load(weights_only=True)` accepts."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.pickles.numpy_objects import ARRAY_MAKERS, SCALAR_MAKERS, decode
from weightsmith.checkpoints.references import MISSING, ConfigNode, Unresolved
from weightsmith.checkpoints.search.state_dicts import Flattener
from weightsmith.checkpoints.tree import Global, Inert, Unreadable, is_module
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Tensor

# OmegaConf's nodes that convert what their reference leads to. Structured configs have them.
_TYPED_NODES = ("StringNode", "IntegerNode", "FloatNode", "BooleanNode")


def refuse_references(error: Unresolved) -> str:
    """Raise the error, unless the value is `???`. That is how a config says "not given" as plain data too."""
    if error.node.value != MISSING:
        raise error
    return MISSING


def to_plain(value: Any, if_unresolved: Callable[[Unresolved], Any] = refuse_references) -> Any:
    """Convert to None, bool, int, float, str, bytes, list, tuple, dict and lazy tensors, and nothing else.

    An object becomes the dict of its attributes. A reference back to something that holds it becomes None.
    OmegaConf's references are followed. Where one can't be, `if_unresolved` raises or gives a stand-in.
    """
    try:
        return _Converter(if_unresolved).convert(value)
    except Malformed as flaw:
        raise WeightsmithError(f"an entry can't be copied: {flaw}") from None


def is_omegaconf(value: Any) -> bool:
    """Whether this is one of OmegaConf's pickled containers or values."""
    if not isinstance(value, Inert) or not value.kind.startswith("omegaconf."):
        return False
    return "_content" in value.attributes or "_val" in value.attributes


class PickledNode(ConfigNode):
    """A node of a config in a checkpoint: one of OmegaConf's, or plain data that was dumped from one."""

    def __init__(self, saved: Any, parent: ConfigNode | None = None, name: Any = "") -> None:
        self._saved = saved
        # The node for a union of types wraps another.
        for _ in range(2):
            if is_omegaconf(saved):
                saved = saved.attributes.get("_content", saved.attributes.get("_val"))
        super().__init__(saved, parent, name)

    @classmethod
    def in_its_config(cls, saved: Inert) -> "PickledNode":
        """An OmegaConf node below its parents, which are pickled with it and hold the rest of the config."""
        lineage: list[Any] = [saved]
        while is_omegaconf(parent := lineage[-1].attributes.get("_parent")):
            if parent in lineage or len(lineage) > limits.NESTING:
                break
            lineage.append(parent)
        node = cls(lineage.pop())
        for each in reversed(lineage):
            metadata = each.attributes.get("_metadata")
            name = metadata.attributes.get("key") if isinstance(metadata, Inert) else None
            node = cls(each, node, name if isinstance(name, str | int) else "?")
        return node

    def make_child(self, item: Any, name: Any) -> ConfigNode:
        if is_omegaconf(item) and not is_omegaconf(self._saved):
            return self.in_its_config(item)
        return super().make_child(item, name)

    def root_for(self, name: str) -> ConfigNode:
        if not is_omegaconf(self._saved):
            # A dump doesn't say where it starts: it may be one entry among the hyperparameters.
            for node in reversed(self.lineage()):
                if name in node.children:
                    return node
        return super().root_for(name)

    def scalar(self) -> Any:
        return to_plain(self.value)

    def converted(self, target: ConfigNode) -> ConfigNode:
        import omegaconf

        kind = self._saved.kind.rpartition(".")[2] if is_omegaconf(self._saved) else ""
        if kind not in _TYPED_NODES:
            return target
        try:
            return self.result(getattr(omegaconf, kind)().validate_and_convert(target.scalar()))
        except (omegaconf.ValidationError, OverflowError):
            raise Unresolved(self, f"which leads to a value that its {kind} can't hold") from None


class _Converter:
    """One conversion, held to the limits on size and depth."""

    def __init__(self, if_unresolved: Callable[[Unresolved], Any]) -> None:
        self._if_unresolved = if_unresolved
        # The ids of the containers that hold the value being converted.
        self._ancestors: set[int] = set()
        self._values = 0
        self._bytes = 0
        self._flattener = Flattener()

    def convert(self, value: Any) -> Any:
        if is_omegaconf(value):
            value = PickledNode.in_its_config(value)
        if isinstance(value, ConfigNode):
            return self._config(value)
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
        with self._inside(value):
            return self._container(value)

    @contextmanager
    def _inside(self, container: Any) -> Iterator[None]:
        if len(self._ancestors) > limits.NESTING:
            raise limits.PastLimit(limits.NESTING, "levels of nesting")
        self._ancestors.add(id(container))
        try:
            yield
        finally:
            self._ancestors.remove(id(container))

    def _config(self, node: ConfigNode) -> Any:
        try:
            target = node.target()
        except Unresolved as error:
            return self._if_unresolved(error)
        if id(target.value) in self._ancestors and target is not node:
            return self._if_unresolved(Unresolved(node, "which leads back to itself"))
        if id(target.value) in self._ancestors:
            return None
        if not target.children:
            # Anything that a node wraps counts as a level, since a pickle can make a node wrap itself.
            with self._inside(target):
                return self.convert(target.value)
        self._count(1, 0)
        with self._inside(target.value):
            entries = self._container(target.children)
        if isinstance(target.value, dict):
            return entries
        if isinstance(target.value, tuple):
            return tuple(entries.values())
        return list(entries.values())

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
